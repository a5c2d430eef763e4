"""The message hub: scalar histories and the latest facts of a run."""

import math
import threading
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evtrain import events
from evtrain.bus.routes import on
from evtrain.bus.subscriber import BUILT_IN_PATIENCE_S, Subscriber
from evtrain.errors import suggest
from evtrain.values import as_dict

MAX_WINDOW = 10_000
_MISSING: Any = object()


class ScalarHistory:
    """One metric's values. The last `MAX_WINDOW` are kept, and a summary of the earlier ones."""

    def __init__(self) -> None:
        self._recent = array("d")
        self._folded = 0
        self._earlier: dict[Callable[[Sequence[float]], float], list[float]] = {
            reduce: [] for reduce in (sum, _lowest, _highest)
        }
        self._lock = threading.Lock()

    def append(self, value: float) -> None:
        self._recent.append(value)
        if len(self._recent) >= 2 * MAX_WINDOW:
            with self._lock:
                old = self._recent[:-MAX_WINDOW]
                del self._recent[: len(old)]
                self._folded += len(old)
                for reduce, summary in self._earlier.items():
                    summary[:] = [reduce([*summary, *old])]

    def __len__(self) -> int:
        return self._folded + len(self._recent)

    def current(self) -> float:
        return self._recent[-1]

    def mean(self, window: int | None = None) -> float:
        """The mean of the last `window` values, or of all."""
        total, count = self._reduce(sum, window)
        return total / count

    def min(self, window: int | None = None) -> float:
        return self._reduce(_lowest, window)[0]

    def max(self, window: int | None = None) -> float:
        return self._reduce(_highest, window)[0]

    def _reduce(
        self, reduce: Callable[[Sequence[float]], float], window: int | None
    ) -> tuple[float, int]:
        if window is not None and not (1 <= window <= MAX_WINDOW or window >= len(self)):
            raise ValueError(f"window must be from 1 to {MAX_WINDOW}, or None, got {window}.")
        with self._lock:
            if window is not None and window < len(self):
                return reduce(self._recent[-window:]), window
            recent = self._recent[:]
            return reduce([*self._earlier[reduce], *recent]), self._folded + len(recent)


def _lowest(values: Sequence[float]) -> float:
    # With a NaN among them, `min` would answer by where it stands.
    return math.nan if any(map(math.isnan, values)) else min(values)


def _highest(values: Sequence[float]) -> float:
    return -_lowest([-value for value in values])


class MessageHub(Subscriber):
    """`trainer.hub`. It lags the loop a little: `await trainer.flush()` brings it up to date."""

    patience_s = BUILT_IN_PATIENCE_S
    ranks = "all"

    def __init__(self) -> None:
        self._info: dict[str, Any] = {}
        self._scalars: dict[str, ScalarHistory] = {}
        self._has_rates = False  # of this batch, from a `BeforeTrainIter` that may not come

    @property
    def scalar_names(self) -> list[str]:
        return list(self._scalars)

    def get_info(self, key: str, default: Any = _MISSING) -> Any:
        value = self._info.get(key, default)
        if value is _MISSING:
            raise KeyError(f"{key} is not found in the hub. {suggest(key, list(self._info))}")
        return value

    def update_info(self, key: str, value: Any) -> None:
        self._info[key] = value

    def get_scalar(self, name: str) -> ScalarHistory:
        if name not in self._scalars:
            raise KeyError(f"{name} is not found in the hub. {suggest(name, self.scalar_names)}")
        return self._scalars[name]

    def update_scalar(self, name: str, value: float) -> None:
        self.update_scalars({name: float(value)})

    def update_scalars(self, values: Mapping[str, float]) -> None:
        scalars = self._scalars
        for name, value in values.items():
            if (history := scalars.get(name)) is not None:
                history.append(value)
            else:  # filled first, so that a reader never finds it empty
                history = ScalarHistory()
                history.append(value)
                scalars[name] = history

    @on(events.BeforeTrain)
    def before_train(self, event: events.BeforeTrain) -> None:
        facts = {"epoch", "iter", "step", "max_epochs", "max_steps", "max_iters", "total_steps"}
        self._info.update(event.model_dump(include=facts))
        if event.resumed_from is not None:  # what the hub has may be of steps now rolled back
            own = ("train/", "val/", "test/", *event.metrics)
            self._scalars = {n: each for n, each in self._scalars.items() if not n.startswith(own)}
            self.update_scalars(event.metrics)
        if event.dataset_meta is None:
            self._info.pop("dataset_meta", None)
        else:
            self._info["dataset_meta"] = event.dataset_meta

    @on(events.BeforeTrainEpoch)
    def before_train_epoch(self, event: events.BeforeTrainEpoch) -> None:
        self._info["epoch"] = event.epoch

    @on(events.BeforeTrainIter)
    def before_train_iter(self, event: events.BeforeTrainIter) -> None:
        self._info["iter"] = event.iter
        self._has_rates = True
        if event.updated:
            self.update_scalars(as_dict(event.learning_rates))

    @on(events.AfterTrainIter)
    def after_train_iter(self, event: events.AfterTrainIter) -> None:
        self._info["iter"], self._info["step"] = event.iter, event.step
        if event.updated:
            self.update_scalars(as_dict(event.metrics))
            if not self._has_rates:
                self.update_scalars(as_dict(event.learning_rates))
        self._has_rates = False

    @on(events.AfterTrainEpoch, events.AfterValEpoch, events.AfterTestEpoch, events.MetricsLogged)
    def after_epoch(self, event: Any) -> None:
        if not getattr(event, "sanity", False):
            self.update_scalars(event.metrics)
