"""What a sampler or a stream keeps from pass to pass: counters, and orders shuffled in place."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from evtrain.data.sources import parts_of

_MAX_ITEMS = 2_000_000  # more are the data itself, and too slow to compare

Values = dict[tuple[str, str], Any]  # by the owner's role and the attribute's name


class Attributes:
    """Only those that have changed are saved. The others are the script's to choose again."""

    def __init__(self, source: Any) -> None:
        self._owners = {
            role: vars(part)
            for role, part in parts_of(source).items()
            if type(part).__dictoffset__
            and not isinstance(part, DataLoader)
            and (role != "dataset" or isinstance(part, IterableDataset))
        }
        self._at_first = self._at_start = self._copies()
        self._at_close: Values | None = None
        self._changed: set[tuple[str, str]] = set()

    def _live(self) -> Values:
        pairs = ((role, each) for role, owner in self._owners.items() for each in owner.items())
        return {(role, name): value for role, (name, value) in pairs if _is_followed(value)}

    def _copies(self) -> Values:
        return {key: _copy(value) for key, value in self._live().items()}

    def _differing(self, then: Values) -> Values:
        return {k: _copy(x) for k, x in self._live().items() if not _same(x, then.get(k))}

    def begin_pass(self) -> None:
        self._at_start, self._at_close = self._copies(), None

    def close(self) -> None:
        self._at_close = self._copies()

    def state_dict(self) -> dict[str, Values]:
        self._changed.update(self._differing(self._at_first))
        now = {key: _copy(value) for key, value in self._live().items() if key in self._changed}
        return {
            "start": {k: x for k, x in self._at_start.items() if k in self._changed},
            "now": now,
        }

    def load(self, state: dict[str, Values]) -> Values:
        """Returns the values to end with: what the script has set between two fits stands."""
        self._changed.update(state["start"], state["now"])
        self._at_start = self._at_start | state["start"]
        edits = {} if self._at_close is None else self._differing(self._at_close)
        self._at_close = None
        return state["now"] | edits

    def restore(self, values: Values) -> None:
        for (role, name), value in values.items():
            owner = self._owners.get(role, {})
            live = owner.get(name)
            if type(live) is list and type(value) is list:  # in place: a hook may hold it too
                live[:] = value if _is_followed(live) else live
            elif not _same(value, live) and (live is None or _is_followed(live)):
                owner[name] = _copy(value)


def _is_followed(value: Any) -> bool:
    kind = type(value)
    if kind is list:
        return len(value) <= _MAX_ITEMS and {int, str}.issuperset(map(type, value))
    if kind is Tensor:
        is_small = value.ndim == 1 and len(value) <= _MAX_ITEMS
        return is_small and value.is_cpu and value.dtype == torch.int64
    if kind is np.ndarray:
        return bool(value.ndim == 1 and len(value) <= _MAX_ITEMS and value.dtype.kind == "i")
    return kind in (int, float)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _same(value: Any, other: Any) -> bool:
    if type(value) is not type(other):
        return False
    is_array = isinstance(value, Tensor | np.ndarray)
    return bool(np.array_equal(value, other) if is_array else value == other)
