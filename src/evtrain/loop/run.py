"""The live state that hooks and steps can see."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain.data.position import Position
from evtrain.device import rng
from evtrain.device.precision import LossScaling
from evtrain.device.tensors import map_leaves
from evtrain.errors import ConfigurationError, EvtrainError
from evtrain.loop.optimization import Optimization
from evtrain.loop.weights import Switches
from evtrain.metrics.recorder import Tally
from evtrain.values import Metrics

if TYPE_CHECKING:
    from evtrain.loop.session import Session
    from evtrain.loop.update import Updater

COUNTERS = (
    "epoch",
    "iter",
    "step",
    "batches_in_epoch",
    "skipped_steps",
    "validations",
    "validation_due",
    "validated_at",
    "looked_at",
    "elapsed_s",
)


class Run:
    """A trainer's live state. It lasts from one verb to the next; hooks get it as `run`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.epoch = 0  # the index of the current epoch, and so the number completed
        self.iter = 0  # training batches completed
        self.step = 0  # updates completed
        self.skipped_steps = 0
        self.total_steps: int | None = None
        self.stage: str | None = None
        self.loader: str | None = None
        self.sanity = False
        self.device = torch.device("cpu")
        self.rank, self.world_size = 0, 1
        self.batch: Any = None
        self.outputs: Mapping[str, Any] = {}

        # The rest belongs to the loop.
        self.batches_in_epoch = 0
        self.epoch_length: int | None = None
        self.seeded = False
        self.position = Position()
        self.overfit_start: dict[str, Any] | None = None  # the random state that chose the batches
        self.validation_data: list[Any] = []
        self.validations = 0
        self.validation_due = False
        self.validated_at: tuple[int, int] | None = None  # epoch, iter; of a scheduled one
        self.looked_at: int | None = None  # iter; of any validation
        self.rate_changes = 0
        self.elapsed_s = 0.0
        self.tally = Tally()
        self.terms: dict[str, Any] = {}  # what the ranks have agreed on, see `Reduction`
        self.latest: dict[str, float] = {}
        self.switches = Switches(model)
        self.trained_weights: dict[str, Tensor] = {}  # while an average stands in the model
        self.optimization: Optimization | None = None
        self.scaling: LossScaling | None = None
        self.session: Session | None = None
        self.updater: Updater | None = None
        self.traced_logs: Any = None  # the latest `ev.log` from compiled code, and those before
        self._before_detour: dict[str, Any] | None = None

    @property
    def optimizers(self) -> Mapping[str, Optimizer]:
        """The optimizers by name. One that was given no name is `"default"`."""
        return self.optimization.optimizers if self.optimization else {}

    @property
    def optimizer(self) -> Optimizer:
        if len(self.optimizers) != 1:
            raise ConfigurationError(
                f"run.optimizer needs exactly one optimizer, and there are "
                f"{len(self.optimizers)}. Use run.optimizers[name]."
            )
        return next(iter(self.optimizers.values()))

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of every metric. On CUDA, reading this waits for the device."""
        if self.session is None:
            return Metrics(dict(self.latest))
        self.session.readout.settle()
        return Metrics(dict(self.session.recorder.latest))

    def apply(self, name: str | None = None) -> None:
        """Inside `update`: clip the gradients of this optimizer, or of all, and step."""
        if self.updater is None:
            raise EvtrainError("run.apply() works only inside an `update` function.")
        self.updater.apply(name)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's `value`, in order, with its tensors on the CPU. All ranks have to call it."""
        if self.session is None:
            raise EvtrainError("run.gather() works only inside a step or a hook.")
        return self.session.ranks.exchange(map_leaves(value, _host_copy), "run.gather()")

    def agreed_metrics(self) -> Mapping[str, float]:
        """For a decision that all ranks must share. A hook may have logged on one of them only."""
        metrics = self.metrics
        if self.session is None or self.world_size == 1:
            return metrics
        return ChainMap(*self.session.ranks.exchange(dict(metrics), "reading a monitored metric"))

    @property
    def revision(self) -> tuple[int, ...]:
        """Changes whenever there is something new to save."""
        return self.epoch, self.iter, self.validations, self.rate_changes

    def generators(self) -> rng.Generators:
        """All but the training data's own, which are part of the position in it."""
        return {
            **rng.global_generators(self.device),
            **rng.model_generators(self.model),
            **rng.data_generators(self.validation_data, "validation"),
        }

    @contextlib.contextmanager
    def detour(self, others: rng.Generators) -> Iterator[None]:
        """Work whose draws leave no trace. A save inside it holds the state from before it."""
        outer, own = self._before_detour, self.generators()
        with rng.forked({**others, **own}) as states:
            try:
                if self.session is not None and self.session.control.saver is not None:
                    self._before_detour = outer or self._passing({n: states[n] for n in own})
                yield
            finally:
                self._before_detour = outer

    def _passing(self, random: dict[str, Any]) -> dict[str, Any]:
        """The state that a detour disturbs."""
        data = self.position.state_dict(self.batches_in_epoch)
        return {"random": random, "data": data, "switches": self.switches.state_dict()}

    def state_dict(self) -> dict[str, Any]:
        """The loop's own state. Checkpoints add that of the model, optimizers and hooks."""
        may_be_over = self.epoch_length in (None, self.batches_in_epoch)
        with self.detour({}) if self.tally.objects.live else contextlib.nullcontext():  # some draw
            exchange = self.session.exchange_metrics if self.session else None
            objects = self.tally.objects.state_dict(self.model, may_be_over, exchange)
        return {
            **({"metric_objects": objects} if objects else {}),
            **({"terms": self.terms} if self.terms else {}),
            "counters": {name: getattr(self, name) for name in COUNTERS},
            "tally": self.tally.state_dict(),
            "scalers": self.scaling.state_dict() if self.scaling else {},
            "overfit_start": self.overfit_start,
            **(self._before_detour or self._passing(rng.read(self.generators()))),
        }


def _host_copy(leaf: Any) -> Any:
    """A copy, because a view would travel with all of its storage."""
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf
