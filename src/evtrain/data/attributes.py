"""What a sampler or a stream keeps from pass to pass: counters, and orders shuffled in place."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from evtrain.data.sources import parts_of

_MAX_ITEMS = 2_000_000  # more are the data itself, and too slow to compare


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
        self._at_first = {key: copy.copy(_unshared(value)) for key, value in self._all().items()}

    def _all(self) -> dict[tuple[str, str], Any]:
        pairs = ((role, each) for role, owner in self._owners.items() for each in owner.items())
        return {(role, name): value for role, (name, value) in pairs if _is_order(value)}

    def changed(self) -> dict[tuple[str, str], Any]:
        now = self._all().items()
        return {k: copy.copy(_unshared(x)) for k, x in now if not _same(x, self._at_first.get(k))}

    def restore(self, changed: dict[tuple[str, str], Any]) -> None:
        now = self._all()
        for (role, name), value in (self._at_first | changed).items():
            if role in self._owners and not _same(value, now.get((role, name))):
                self._owners[role][name] = copy.copy(_unshared(value))


def _is_order(value: Any) -> bool:
    kind = type(value)
    if kind is list:
        return len(value) <= _MAX_ITEMS and {int, str}.issuperset(map(type, value))
    if kind is Tensor:
        is_small = value.ndim == 1 and len(value) <= _MAX_ITEMS
        return is_small and value.is_cpu and value.dtype == torch.int64
    if kind is np.ndarray:
        return bool(value.ndim == 1 and len(value) <= _MAX_ITEMS and value.dtype.kind == "i")
    return kind is int


def _unshared(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _same(value: Any, other: Any) -> bool:
    if type(value) is not type(other):
        return False
    return bool(value == other if type(value) in (int, list) else np.array_equal(value, other))
