"""torchmetrics objects. The step updates them; the trainer computes, resets and saves them."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evtrain.device.tensors import map_leaves
from evtrain.errors import ConfigurationError

_State = dict[str, dict[str, Any]]  # for each `Metric` inside an object, by its path
Exchange = Callable[[Any], list[Any]]  # from this rank's value to those of all ranks
_MAX_VALUES = 1000


def is_metric(value: object) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


def _walk(module: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Not `named_modules`, which hashes them: a metric's hash fails on some states."""
    if module is not None and id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in module._modules.items():
            yield from _walk(child, f"{path}.{name}".lstrip("."), seen)


def metrics_in(model: Any) -> dict[str, Any]:
    """By path, with those inside others."""
    if "torchmetrics" not in sys.modules:
        return {}
    return {path: each for path, each in _walk(model, "", set()) if is_metric(each)}


def _parts(metric: Any) -> dict[str, Any]:
    found = metrics_in(metric)
    for each in found.values():
        if not hasattr(each, "_defaults"):
            each.values(copy_state=False)  # a collection updates one member of each group only
    return {path: each for path, each in found.items() if hasattr(each, "_defaults")}


def _read(metric: Any) -> _State:
    def copy(state: Any) -> Any:
        if isinstance(state, Tensor):
            return state.detach().clone()
        return list(state) if isinstance(state, list) else state

    def names(part: Any) -> list[str]:
        """Some keep a count or an extreme outside of their states."""
        own = (k for k, x in vars(part).items() if type(x) is (int if k[0] == "_" else Tensor))
        return [*part._defaults, *own]

    parts = _parts(metric).items()
    return {path: {name: copy(getattr(x, name)) for name in names(x)} for path, x in parts}


def _write(metric: Any, state: _State) -> None:
    for path, part in _parts(metric).items():
        part._computed = part._forward_cache = None
        for name, value in state[path].items():
            setattr(part, name, value)


def _placed(metric: Any, state: _State) -> _State:
    """From a checkpoint, on the metric's device."""

    def move(device: Any, leaf: Any) -> Any:
        return leaf.to(device, copy=True) if isinstance(leaf, Tensor) else leaf

    return {p: map_leaves(state[p], partial(move, x.device)) for p, x in _parts(metric).items()}


def _merged(metric: Any, states: list[_State]) -> _State:
    """As the library joins the states of several processes."""
    states, merged = [_placed(metric, state) for state in states], _State()
    states = [x for x in states if any(p["_update_count"] for p in x.values())] or states
    for path, part in _parts(metric).items():
        values = merged[path] = dict(states[-1][path])
        values["_update_count"] = sum(state[path]["_update_count"] for state in states)
        for name, reduce in part._reductions.items():
            pieces = [state[path][name] for state in states]
            if isinstance(pieces[0], list):
                values[name] = [item for piece in pieces for item in piece]
            else:
                values[name] = reduce(torch.stack(pieces)) if reduce else torch.stack(pieces)
    return merged


@contextlib.contextmanager
def preserved(metrics: Iterable[Any]) -> Iterator[None]:
    states = [(metric, _read(metric)) for metric in metrics]
    try:
        yield
    finally:
        for metric, state in states:
            _write(metric, state)


@contextlib.contextmanager
def _unsynced(metric: Any) -> Iterator[None]:
    """The library's own collectives would wait for ever for a rank that has no such object."""
    before = [(part, part._to_sync) for part in _parts(metric).values()]
    try:
        for part, _ in before:
            part._to_sync = False
        yield
    finally:
        for part, syncs in before:
            part._to_sync = syncs


def _on_host(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf


def scalars_of(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    """A dict's keys and a vector's indices become `name/key`."""
    if isinstance(result, Tensor) and result.numel() == 1:
        yield name, result
    elif isinstance(result, Tensor) and (result.ndim > 1 or len(result) > _MAX_VALUES):
        raise ConfigurationError(
            f"The metric {name} gives a tensor of shape {tuple(result.shape)}, and not numbers for "
            "a curve. Compute it in an AfterValEpoch hook, and log an ev.Image."
        )
    elif isinstance(result, Mapping | list | tuple | Tensor):
        for key, item in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from scalars_of(f"{name}/{key}", item)
    elif result is not None:
        yield name, result


def take_batch_value(metric: Any) -> Any:
    """What calling it has just returned. After a mere `update` there is nothing."""
    if hasattr(metric, "_forward_cache"):
        value, metric._forward_cache = metric._forward_cache, None
        return value
    return {name: take_batch_value(member) for name, member in metric.items(copy_state=False)}


class MetricObjects:
    """Those that a stage has logged in this epoch."""

    def __init__(self) -> None:
        self.live: dict[str, Any] = {}
        self.unreported: set[str] = set()  # logged with `on_epoch=False`
        self.known: dict[int, Any] = {}  # all that the run has logged, in any stage
        # From a checkpoint. One outside the model is known only once it is logged, and so updated.
        self._earlier: dict[str, list[_State]] = {}
        self._results: dict[str, dict[str, float]] = {}
        self._aside: dict[int, _State] = {}  # the states of those that serve another purpose now

    def add(self, name: str, metric: Any, reported: bool) -> None:
        self.live[name] = self.known[id(metric)] = metric
        if not reported:
            self.unreported.add(name)

    def compute(self, exchange: Exchange | None = None) -> dict[str, float]:
        """The values so far. This waits for the device."""
        names = sorted(self.live.keys() - self.unreported)
        if exchange is None:
            self._results |= {name: self._compute(name, self._changed(name)) for name in names}
        else:  # a rank that had no batch has no object, and gets the values from the others
            held = {name: self._states(name, self.live[name]) for name in names}
            ranks = exchange(map_leaves(self._earlier | held, _on_host))
            joined = {n: [x for rank in ranks for x in rank.get(n, ())] for n in names}
            own: dict[str, dict[str, float]] = {}
            try:
                own = {name: self._compute(name, states) for name, states in joined.items()}
            finally:
                for results in reversed(exchange(own)) if any(ranks) else ():
                    self._results |= results
        return {key: x for _, each in sorted(self._results.items()) for key, x in each.items()}

    def _states(self, name: str, metric: Any) -> list[_State]:
        return [*self._earlier.get(name, ()), self._aside.get(id(metric)) or _read(metric)]

    def _changed(self, name: str) -> list[_State]:
        """Nothing if the object itself has all that counts."""
        metric = self.live[name]
        is_apart = name in self._earlier or id(metric) in self._aside
        return self._states(name, metric) if is_apart else []

    def _compute(self, name: str, states: list[_State]) -> dict[str, float]:
        metric = self.live[name]
        with preserved([metric]), _unsynced(metric):  # computing changes some
            if states:
                _write(
                    metric, _merged(metric, states) if states[1:] else _placed(metric, states[0])
                )
            return {key: float(x) for key, x in scalars_of(name, metric.compute())}

    def reset(self) -> None:
        """What has been computed is kept."""
        while self.live:
            self.live.popitem()[1].reset()

    def end_epoch(self) -> None:
        self.reset()
        self._earlier, self._results, self._aside = {}, {}, {}

    def remember(self) -> Callable[[], None]:
        """Returns the way back to this moment."""
        states = {id(metric): _read(metric) for metric in self.live.values()}

        def go_back() -> None:
            for metric in self.live.values():
                _write(metric, states[id(metric)]) if id(metric) in states else metric.reset()

        return go_back

    @contextlib.contextmanager
    def parked(self, model: Any) -> Iterator[None]:
        """Evaluation may use the same objects, through the same step."""
        inside = metrics_in(model).values()
        # A wrapper does not count its updates.
        held = (x for x in inside if x._modules or getattr(x, "_update_count", 0))
        used = [*({id(each): each for each in held} | self.known).values()]
        before = self._aside
        with preserved(used):
            self._aside = {id(x): _read(x) for x in self.live.values()} | before
            for metric in used:
                metric.reset()
            try:
                yield
            finally:
                self._aside = before

    def put_aside(self) -> None:
        """As a fit ends inside an epoch. Whatever uses the objects next finds them empty."""
        self._aside = {id(x): _read(x) for x in self.live.values()} | self._aside
        for metric in self.live.values():
            metric.reset()

    def take_up(self) -> None:
        for metric in self.live.values():
            if id(metric) in self._aside:
                _write(metric, _placed(metric, self._aside[id(metric)]))
        self._aside = {}

    def state_dict(
        self, model: Any, may_be_over: bool, exchange: Exchange | None
    ) -> dict[str, Any]:
        """Empty if there are none. `may_be_over` says that no batch may be left to log them."""
        paths = {id(each): path for path, each in metrics_in(model).items()} if self.live else {}
        homes = {name: paths[id(x)] for name, x in self.live.items() if id(x) in paths}
        if may_be_over and (exchange or self.live.keys() - homes.keys()):
            # Part of an epoch may be too little to compute on.
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                self.compute(exchange)
        if not (self.live or self._earlier):
            return {}
        states = self._earlier | {name: self._states(name, x) for name, x in self.live.items()}
        return {
            "states": states,
            "results": self._results,
            "homes": homes,
            "unreported": self.unreported,
        }

    def load_state_dict(self, state: dict[str, Any], model: Any) -> None:
        self.end_epoch()
        self._earlier, self._results = dict(state.get("states", {})), state.get("results", {})
        self.unreported, inside = set(state.get("unreported", ())), metrics_in(model)
        for name, path in state.get("homes", {}).items():
            if path in inside and len(self._earlier[name]) == 1:
                self.add(name, inside[path], name not in self.unreported)
                self._aside[id(inside[path])] = self._earlier.pop(name)[0]
