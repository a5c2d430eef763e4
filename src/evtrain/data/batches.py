"""How many samples a batch holds."""

import dataclasses
from collections.abc import Mapping, Sized
from typing import Any

from torch import Tensor


def batch_size(batch: Any) -> int:
    """The length of the batch's first array or list of records, or 1 if it has none."""
    if type(batch) in (tuple, list) and batch and type(batch[0]) is Tensor and batch[0].ndim:
        return batch[0].shape[0]  # what a DataLoader nearly always gives
    level = [batch]
    # Breadth first: in `([image, ...], [target, ...])` the lists count the samples, and an
    # image's first dimension does not.
    while level:
        for value in level:
            if shape := getattr(value, "shape", None):
                return int(shape[0])
        for value in level:
            if _holds_samples(value, nested=value is not batch):
                return len(value)
        level = [part for value in level for part in _parts(value)]
    return 1


def _holds_samples(value: Any, nested: bool) -> bool:
    """Whether `value` has one item for each sample, and not one for each field of the batch."""
    if isinstance(value, Mapping | str | bytes) or hasattr(value, "shape"):
        return False
    if not isinstance(value, list | tuple):
        return isinstance(value, Sized)
    if not value:
        return False
    first = value[0]
    if isinstance(first, Tensor):
        kinds = {(item.ndim, item.dtype) if isinstance(item, Tensor) else None for item in value}
        return nested and len(kinds) == 1
    if isinstance(first, Mapping):  # with different keys they are fields: `(inputs, labels)`
        return all(isinstance(item, Mapping) and item.keys() == first.keys() for item in value)
    if isinstance(first, list):  # token ids that are not padded yet
        return nested and all(isinstance(item, list) and _are_plain(item[:1]) for item in value)
    if isinstance(first, tuple):  # a collate function that returns the samples as they are
        return isinstance(value, list) and all(isinstance(item, tuple) for item in value)
    return _are_plain(value)


def _are_plain(items: Any) -> bool:
    return all(isinstance(item, str | bytes | int | float) for item in items)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(value) if isinstance(value, list | tuple) else []
