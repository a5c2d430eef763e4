"""The vocabulary: every event that a run publishes."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, ValidationError

from evtrain.commands import AnyCommand, Stop
from evtrain.errors import ConfigurationError, suggest
from evtrain.values import Float, Message, Metrics, plain

Status = Literal["finished", "stopped", "preempted", "failed"]
Phase = Literal[
    "data", "step", "update", "hooks", "validation", "checkpoints", "subscribers", "paused", "other"
]
Verb = Literal["fit", "validate", "test", "predict"]

# Editors see a mapping of floats; what is stored is always a read-only `Metrics`.
_Numbers = Annotated[
    Mapping[str, float],
    GetPydanticSchema(Metrics.__get_pydantic_core_schema__),
]

_types: dict[str, type["Event"]] = {}


class Event(Message):
    """The base of all events. Subclass it for your own and send them with `ev.publish`."""

    # Per-step and user events: they wait for the bus's next round, and may be dropped.
    frequent: ClassVar[bool] = True

    seq: int = 0
    time: float = 0.0
    rank: int = 0
    epoch: int = 0
    iter: int = 0
    step: int = 0

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        for name in Event.model_fields.keys() - {"type"}:
            if cls.model_fields[name].annotation is not Event.model_fields[name].annotation:
                raise ConfigurationError(
                    f"Every event has the field {name!r}. Give {cls.__name__}'s own another name."
                )
        if not cls.__name__.startswith("_"):
            register(cls)

    def falls_on(self, every_n_steps: int) -> bool:
        """Whether a handler with this `every_n_steps` gets the event."""
        return not self.frequent or self.step % every_n_steps == 0


def register(cls: type[Event]) -> None:
    name = cls.model_fields["type"].default
    if name in _types and _types[name].__module__ == __name__:
        raise ConfigurationError(
            f"{name!r} is the type of a built-in event. Give {cls.__name__} another name."
        )
    _types[name] = cls


register(Event)


def event_types() -> dict[str, type[Event]]:
    """The event classes that this process has defined, by their `type`."""
    return dict(_types)


def type_names(*classes: type[Event]) -> set[str]:
    return {cls.model_fields["type"].default for cls in classes}


def to_json(event: Event, exclude: set[str] | None = None) -> bytes:
    """One line that `read_event` takes. A field of no known kind is made plain."""
    return event.__pydantic_serializer__.to_json(
        event, exclude=exclude, by_alias=True, round_trip=True, fallback=plain
    )


def read_event(name: str, line: str | bytes, must_fit: bool = False) -> Event:
    """An event that another process wrote, whose class this one may lack or define otherwise."""
    event: Event
    try:
        event = _types.get(name, UnknownEvent).__pydantic_validator__.validate_json(line)
    except ValidationError as error:
        if must_fit:
            raise ConfigurationError(f"The event {name} does not survive JSON. {error}") from None
        event = UnknownEvent.model_validate_json(line)
    return event


def parse_event(data: str | bytes | Mapping[str, Any]) -> Event:
    """The typed event for its JSON text, or for that text once decoded."""
    try:
        fields = data if isinstance(data, Mapping) else json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"The event is not JSON: {error}.") from None
    name = fields.get("type") if isinstance(fields, Mapping) else None
    if not isinstance(name, str) or name not in _types:
        raise ConfigurationError(f"There is no event of type {name!r}. {suggest(name, _types)}")
    try:
        if isinstance(data, Mapping):
            return _types[name].model_validate(dict(data))
        return _types[name].model_validate_json(data)
    except ValidationError as error:
        raise ConfigurationError(f"The event {name} does not fit its class. {error}") from None


class UnknownEvent(Event):
    """A recorded event whose class is not defined here. Its fields are attributes."""

    model_config = ConfigDict(extra="allow")

    type: str = "unknown_event"


class _Rare(Event):
    frequent = False


class _Measured(Event):
    metrics: _Numbers = Field(default_factory=dict, validate_default=True)
    prog_bar: tuple[str, ...] = ()  # the names that a progress bar should show


class _Iteration(Event):
    batch_idx: int = 0
    loader: str | None = None
    updated: bool = False


class _TrainIteration(_Iteration):
    updated: bool = True
    learning_rates: _Numbers = Field(default_factory=dict, validate_default=True)


class _Epoch(_Rare):
    total_batches: int | None = None


class _Validation(Event):
    sanity: bool = False
    scheduled: bool = True  # False if the `val_every_*` settings did not call for it


class _LeadsToUpdate(Event):
    def falls_on(self, every_n_steps: int) -> bool:
        return (self.step + 1) % every_n_steps == 0


class _Rates(BaseModel):
    model_config = ConfigDict(frozen=True)

    steps_per_second: float = 0.0
    samples_per_second: float = 0.0
    tokens_per_second: float | None = None  # of the step's "weight", if it returns one


class Timing(_Rates):
    """A verb's seconds by phase and by hook, and its rates over all but the pauses."""

    seconds: dict[Phase, float] = {}
    hooks: dict[str, float] = {}


class BeforeRun(_Rare):
    """The first event of every verb."""

    verb: Verb = "fit"
    log_dir: str | None = None
    log_every_n_steps: int = 1
    fast_dev_run: bool = False
    outdated: bool = False  # a validation of weights from before the folder's newest checkpoint
    replayed: bool = False  # fed from a journal, with the journal's folder as `log_dir`
    hparams: dict[Any, Any] = Field(default_factory=dict)


class AfterRun(_Rare):
    """The last event of every verb, however it ended."""

    status: Status = "finished"
    error: str | None = None


class BeforeTrain(_Rare, _Measured):
    """Training begins. A limit is `None` where there is none or it cannot be known.

    After a resume, `metrics` holds the latest values as the checkpoint had them.
    """

    max_epochs: int | None = None
    max_steps: int | None = None
    max_iters: int | None = None
    total_steps: int | None = None
    dataset_meta: dict[Any, Any] | None = None
    resumed_from: str | None = None


class AfterTrain(_Rare):
    """Training reached its limit or was stopped."""


class BeforeTrainEpoch(_Epoch):
    """An epoch begins, or goes on from `batch_idx`. `val_batches` are still to come in it."""

    batch_idx: int = 0
    val_batches: int | None = 0


class AfterTrainEpoch(_Epoch, _Measured):
    """An epoch and its validation ended, or were cut short (`complete` is false)."""

    complete: bool = True


class BeforeTrainIter(_TrainIteration, _LeadsToUpdate):
    """A training batch is on the device. `updated` says whether it closes its window."""


class AfterTrainIter(_TrainIteration, _Measured):
    """A training batch is done. `metrics` are means over the accumulation window so far."""

    def falls_on(self, every_n_steps: int) -> bool:
        return self.updated and self.step % every_n_steps == 0


class BeforeUpdate(_LeadsToUpdate):
    """Gradients are whole and unscaled, not yet clipped. `optimizer` is `None` for all."""

    optimizer: str | None = None


class AfterUpdate(Event):
    """Optimizers and per-step schedulers have stepped, and `step` counts it."""


class BeforeVal(_Rare, _Validation):
    """A validation begins."""


class AfterVal(_Rare, _Validation):
    """A validation ended, whole or stopped."""


class BeforeValEpoch(_Epoch, _Validation):
    """The pass over all validation loaders begins."""


class AfterValEpoch(_Epoch, _Validation, _Measured):
    """The means over all validation loaders. A pass that was stopped has none."""


class BeforeValIter(_Iteration, _Validation):
    """A validation batch is on the device."""


class AfterValIter(_Iteration, _Validation, _Measured):
    """A validation batch is done."""


class BeforeTest(_Rare):
    """A test begins."""


class AfterTest(_Rare):
    """A test ended, whole or stopped."""


class BeforeTestEpoch(_Epoch):
    """The pass over all test loaders begins."""


class AfterTestEpoch(_Epoch, _Measured):
    """The means over all test loaders. A pass that was stopped has none."""


class BeforeTestIter(_Iteration):
    """A test batch is on the device."""


class AfterTestIter(_Iteration, _Measured):
    """A test batch is done."""


class MetricsLogged(_Measured):
    """Scalars that a hook logged after the event they could have travelled with."""

    per_step: bool = False


class MediaLogged(_Rare):
    """An image, a histogram or a text from `ev.log`. Only the fields of its `kind` are set."""

    name: str = ""
    kind: Literal["image", "histogram", "text"] = "text"
    text: str = ""
    png: bytes = Field(default=b"", repr=False)
    height: int = 0
    width: int = 0
    edges: tuple[float, ...] = ()
    counts: tuple[int, ...] = ()


class CheckpointSaved(_Rare):
    """A checkpoint is whole on disk. The counters are the checkpoint's own."""

    path: str = ""
    best: bool = False


class DataReplayed(_Rare):
    """To find its place, a source has been read again for `done` of `total` batches."""

    done: int = 0
    total: int = 0


class CommandApplied(_Rare):
    """A command took effect."""

    command: AnyCommand = Stop()


class SubscriberFailed(_Rare):
    """A subscriber raised for the first time in this run, or was abandoned."""

    subscriber: str = ""
    error: str = ""
    traceback: str = ""


class NonFiniteLoss(_Rare):
    """A loss was NaN or infinite after `step` updates. Unless `skipped`, the run fails."""

    loss: Float = float("nan")
    skipped: bool = False


class Throughput(_Rare, _Rates):
    """The rates of training over the last few seconds."""


class Stalled(_Rare):
    """No step has ended for `seconds`. `stack` is the training thread's."""

    seconds: float = 0.0
    stack: str = ""


BUILT_IN = MappingProxyType(
    {k: cls for k, cls in _types.items() if cls not in (Event, UnknownEvent)}
)
# The journal leaves these out, so that they need not even be built.
UNRECORDED = BeforeTrainIter, BeforeValIter, BeforeTestIter, BeforeUpdate, AfterUpdate
