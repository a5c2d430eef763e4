"""Putting a checkpoint into a live run. Whatever does not fit is found before anything changes."""

import contextlib
import copy
import logging
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from evtrain.checkpoint import shards
from evtrain.checkpoint.contents import RANKS, name_parameters
from evtrain.checkpoint.format import Saved
from evtrain.checkpoint.optimizers import check_optimizers, load_optimizers
from evtrain.checkpoint.places import MODEL, STATE, TRAINED
from evtrain.checkpoint.schedulers import load_scheduler, scheduler_state
from evtrain.device import rng
from evtrain.device.shards import laid_out_like
from evtrain.distributed.strategy import draw_apart
from evtrain.errors import CheckpointError, ConfigurationError, describe, some, suggest
from evtrain.events import BeforeRun, BeforeTrain, BeforeTrainEpoch
from evtrain.loop.session import Session
from evtrain.loop.weights import live_state, own_state, plain_naming
from evtrain.metrics.means import Means

logger = logging.getLogger("evtrain")

Part = Literal["optimizer", "scheduler", "hooks", "data"]


def parts_left_out(given: Part | Collection[Part]) -> set[str]:
    parts = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    for part in parts:
        if part not in get_args(Part):
            hint = suggest(part, get_args(Part))
            raise ConfigurationError(f"resume_without has no part {part!r}. {hint}")
    return set(map(str, parts))


def check_model(model: nn.Module, saved: Saved, weights: Mapping[str, Any]) -> None:
    live, problems = live_state(model), []
    if extra := [name for name in weights if name not in live]:
        problems.append(f"it has {some(extra)}, which this model lacks")
    known = {*weights, *saved.manifest.left_out}
    if missing := [name for name in live if name not in known]:
        problems.append(f"it lacks {some(missing)}")
    pairs = ((name, live.get(name), value) for name, value in weights.items())
    if reshaped := [
        f"{name} is {tuple(value.shape)} there and {tuple(own.shape)} here"
        for name, own, value in pairs
        if isinstance(own, nn.Parameter) and not is_lazy(own) and own.shape != value.shape
    ]:
        problems.append(some(reshaped))
    if problems:
        raise CheckpointError(f"{saved.path} is for another model: {'; '.join(problems)}.")


def only_copies(model: nn.Module) -> bool:
    """Whether loading is sure to leave it with nothing that it was given."""
    ways = "load_state_dict", "_load_from_state_dict", "set_extra_state"
    methods = (getattr(cls, way) for cls in {*map(type, model.modules())} for way in ways)
    return (
        all(method.__module__.startswith("torch.nn.") for method in methods)
        and not any(each._load_state_dict_pre_hooks for each in model.modules())
        # A copy of one shares its scales.
        and not any(each.is_quantized for each in (*model.parameters(), *model.buffers()))
    )


def load_model(model: nn.Module, saved: Saved, weights: Mapping[str, Any]) -> None:
    """Buffers go first, and can be put back: only their modules know which shapes will do."""
    live, plain = own_state(model), plain_naming(model)
    versions = getattr(weights, "_metadata", {})

    def load(source: Mapping[str, Any], names: list[str]) -> None:
        state: Any = OrderedDict((n, laid_out_like(source[plain(n)], live[n])) for n in names)
        own = getattr(live, "_metadata", {}).items()
        state._metadata = {name: versions.get(plain(name), version) for name, version in own}
        model.load_state_dict(state, strict=False)

    names = [name for name in live if plain(name) in weights]
    buffers = [n for n in names if not isinstance(live[n], nn.Parameter) and not is_lazy(live[n])]
    backup = {plain(name): _copy_of(live[name]) for name in buffers}
    try:
        if not any(map(is_lazy, live.values())):  # a lazy module wants all of its parts at once
            load(weights, buffers)
    except Exception as error:
        load(backup, buffers)
        raise CheckpointError(f"{saved.path} is for another model. {describe(error)}") from error
    load(weights, names)


def _copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _own_part(state: dict[str, Any], rank: int, size: int) -> dict[str, Any]:
    """On another number of ranks, the first carries on the epoch's sums of all."""
    others = state.pop(RANKS, [])
    if len(others) + 1 == size:
        own = {"metric_objects": {}, **others[rank - 1]} if rank else {}
        return state | own | {"hooks": state["hooks"] | own.get("hooks", {})}
    # One process shuffles with the global generators, and several with a stream that they share.
    if not others:
        state["data"]["shuffling"] = dict(state["random"])
    elif size == 1:
        shuffling = state["data"]["shuffling"]
        state["random"] |= {name: shuffling[name] for name in ("python", "numpy", "torch")}
    parts = [] if rank else [state, *others]
    objects = [part["metric_objects"] for part in parts if "metric_objects" in part]
    joined: dict[str, list[Any]] = {}
    for name, states in (pair for each in objects for pair in each["states"].items()):
        joined.setdefault(name, []).extend(states)
    return state | {
        "tally": state["tally"] | {"means": Means.joined(x["tally"]["means"] for x in parts).sums},
        "metric_objects": objects[0] | {"states": joined} if objects else {},
    }


class Resumption:
    """Making one reads and verifies the files. `apply` changes the run."""

    def __init__(self, session: Session, without: set[str], saved: Saved) -> None:
        self.saved = saved
        self._session, self._run, self._without = session, session.run, without
        mesh = session.sharding.mesh if session.sharding else None
        mapped = only_copies(session.run.model)
        self.weights, trained = shards.load(saved, [MODEL, TRAINED], mesh, mapped=mapped).values()
        self.weights.update(trained)
        self._is_resized = saved.manifest.world_size != session.ranks.size
        state = shards.load(saved, [STATE], mesh, session.run.device)[STATE]
        self._state = _own_part(state, session.ranks.rank, session.ranks.size)
        self._reapplies = False

    @property
    def origin(self) -> str:
        return str(self.saved.path)

    @contextlib.contextmanager
    def previewed(self) -> Iterator[None]:
        """What planning has to see. A saved scheduler is built as it was: for the whole run."""
        check_model(self._run.model, self.saved, self.weights)
        shown = {"overfit_start": self._state["overfit_start"]}
        if "scheduler" in self._without:
            shown |= self._state["counters"]
        before = {name: getattr(self._run, name) for name in shown}
        vars(self._run).update(shown)
        try:
            yield
        finally:
            vars(self._run).update(before)

    def apply(self) -> None:
        run, state, hooks = self._run, self._state, self._session.hooks
        self._check()
        self._reapplies = any(hooks.table[x] for x in (BeforeRun, BeforeTrain, BeforeTrainEpoch))
        self._load_objects(copy.deepcopy(state) if self._reapplies else state, not self._reapplies)
        vars(run).update(state["counters"], overfit_start=state["overfit_start"], seeded=True)
        run.terms = state.get("terms", {})
        run.latest.clear()
        run.latest.update(self.saved.manifest.metrics)
        run.tally.load_state_dict(state["tally"])
        run.tally.objects.load_state_dict(state.get("metric_objects", {}), run.model)
        run.position.load_state_dict(None if "data" in self._without else state["data"])
        if run.scaling is not None:
            run.scaling.load_state_dict(state["scalers"])
        if "hooks" not in self._without and (unused := [*state["hooks"].keys() - hooks.stateful()]):
            logger.warning("This trainer has no hook for the saved state of %s.", some(unused))
        if self._is_resized:
            logger.warning(
                "%s was saved by %d ranks, and this job has %d. It goes on from the same point in "
                "the data, or the same count if the script shards it, with other random numbers "
                "than an unbroken run and with rank 0's hook state.",
                *(self.origin, self.saved.manifest.world_size, run.world_size),
            )
        logger.info("Resuming from %s at step %d.", self.origin, run.step)

    def reinstate(self) -> None:
        run, state = self._run, self._state
        if self._reapplies:
            self._load_objects(state, final=True)
        run.switches.load_state_dict(state["switches"])
        rng.restore(run.generators(), state["random"])
        if self._is_resized:
            draw_apart(self._session.ranks, run.device)
        self.weights = self._state = {}

    def _check(self) -> None:
        optimization, state = self._run.optimization, self._state
        assert optimization is not None
        own = [type(each.scheduler).__name__ for each in optimization.schedules]
        if "scheduler" not in self._without and own != state["scheduler_classes"]:
            raise CheckpointError(
                f"{self.origin} has the schedulers {state['scheduler_classes']}, and this trainer "
                f'has {own}. Pass resume_without="scheduler" to start the schedule afresh.'
            )
        check_optimizers(self._run, state, self._without, self.origin)

    def _load_objects(self, state: dict[str, Any], final: bool) -> None:
        run, without = self._run, self._without
        assert run.optimization is not None
        with contextlib.ExitStack() as undo:

            def load(what: str, loader: Callable[[Any], object], saved: Any, before: Any) -> None:
                undo.callback(loader, copy.deepcopy(before))
                try:
                    loader(saved)
                except Exception as error:
                    problem = f"{what} refuses its state in {self.origin}. {describe(error)}"
                    raise CheckpointError(problem) from error

            for name, hook in self._session.hooks.stateful().items():
                if "hooks" not in without and name in state["hooks"]:
                    load(name, hook.load_state_dict, state["hooks"][name], hook.state_dict())
            for index, schedule in enumerate(run.optimization.schedules):
                if "scheduler" not in without:
                    each, saved = schedule.scheduler, state["schedulers"][index]
                    loader = partial(load_scheduler, each)
                    load(type(each).__name__, loader, saved, scheduler_state(each))
            load_optimizers(run, state, self.weights, without, final, undo)
            load_model(run.model, self.saved, self.weights)
            undo.pop_all()
        with torch.no_grad():
            for name, each in name_parameters(run.optimizers, live_state(run.model))[1].items():
                if name in state["outside"] and state["outside"][name].shape == each.shape:
                    each.copy_(state["outside"][name])
