"""torchmetrics objects. The step updates them; the trainer computes, resets and saves them."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from evtrain.errors import ConfigurationError

# For each `Metric` inside an object, by its path: its states, and how often it was updated.
_State = dict[str, tuple[dict[str, Any], int]]


def is_metric(value: object) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


def _parts(metric: Any) -> dict[str, Any]:
    for module in metric.modules():
        if not hasattr(module, "_defaults") and is_metric(module):
            module.values(copy_state=False)  # a collection updates one member of each group only
    return {path: each for path, each in metric.named_modules() if hasattr(each, "_defaults")}


def _read(metric: Any) -> _State:
    def copy(state: Any) -> Any:
        return list(state) if isinstance(state, list) else state.detach().clone()

    return {
        path: ({name: copy(getattr(part, name)) for name in part._defaults}, part._update_count)
        for path, part in _parts(metric).items()
    }


def _write(metric: Any, state: _State) -> None:
    for path, part in _parts(metric).items():
        values, part._update_count = state[path]
        part._computed = None
        for name, value in values.items():
            setattr(part, name, value)


def _merged(metric: Any, states: list[_State]) -> _State:
    """As the library joins the states of several processes."""
    merged: _State = {}
    for path, part in _parts(metric).items():
        values = {}
        for name, reduce in part._reductions.items():
            pieces = [state[path][0][name] for state in states]
            whole: Any
            if isinstance(pieces[0], Tensor):
                whole = torch.stack([piece.to(part.device) for piece in pieces])
            else:
                items = (item for piece in pieces for item in piece)
                whole = [x.to(part.device) if isinstance(x, Tensor) else x for x in items]
            values[name] = reduce(whole) if reduce and len(whole) else whole
        merged[path] = values, sum(state[path][1] for state in states)
    return merged


def scalars_of(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    """A dict's keys and a vector's indices become `name/key`."""
    if isinstance(result, Tensor) and result.numel() == 1:
        yield name, result
    elif isinstance(result, Tensor) and result.ndim > 1:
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
        # From a checkpoint. An object is known only once it is logged, and so updated, again.
        self._earlier: dict[str, list[_State]] = {}
        self._results: dict[str, dict[str, float]] = {}
        self._parked: dict[int, _State] = {}

    def compute(self) -> dict[str, float]:
        """The values so far. This waits for the device."""
        self._results |= {name: self._compute(name, metric) for name, metric in self.live.items()}
        return {key: x for values in self._results.values() for key, x in values.items()}

    def _states(self, name: str, metric: Any) -> list[_State]:
        return [*self._earlier.get(name, ()), self._parked.get(id(metric)) or _read(metric)]

    def _compute(self, name: str, metric: Any) -> dict[str, float]:
        with contextlib.ExitStack() as undo:
            if name in self._earlier or id(metric) in self._parked:
                states = self._states(name, metric)
                undo.callback(_write, metric, _read(metric))
                _write(metric, _merged(metric, states) if states[1:] else states[0])
            return {key: float(x) for key, x in scalars_of(name, metric.compute())}

    def reset(self) -> None:
        """What has been computed is kept."""
        while self.live:
            self.live.popitem()[1].reset()

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        """Validation may use the same objects, through the same step."""
        metrics = {id(metric): metric for metric in self.live.values()}
        self._parked = {key: _read(metric) for key, metric in metrics.items()}
        for metric in metrics.values():
            metric.reset()
        try:
            yield
        finally:
            for key, metric in metrics.items():
                _write(metric, self._parked.pop(key))

    def state_dict(self) -> dict[str, Any]:
        """Empty if there are none."""
        # For a resume that finds no batch left. Part of an epoch may be too little to compute on.
        if self.live:
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                self.compute()
        states = self._earlier | {name: self._states(name, x) for name, x in self.live.items()}
        return {"states": states, "results": self._results} if states else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self._earlier, self._results = state.get("states", {}), state.get("results", {})
