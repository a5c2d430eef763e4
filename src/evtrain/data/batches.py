"""How many samples a batch holds, and whether they count."""

import dataclasses
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

from torch import Tensor


class Filler(NamedTuple):
    """Another rank's batch, which keeps this one in step through a short last round."""

    batch: Any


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
            if holds_samples(value, nested=value is not batch):
                return len(value)
        level = [part for value in level for part in _parts(value)]
    return 1


def holds_samples(value: Any, nested: bool = False) -> bool:
    """Whether `value` has one item for each sample, and not one for each field of the batch."""
    if isinstance(value, Mapping | str | bytes) or hasattr(value, "shape"):
        return False
    if not isinstance(value, list | tuple):
        return isinstance(value, Sized)
    if not value or hasattr(value, "_fields"):
        return False
    first = value[0]
    if isinstance(first, Tensor):
        return nested and len(_kinds(value)) == 1
    if isinstance(first, Mapping) or dataclasses.is_dataclass(first):
        # A batch that is a tuple of records has them as its fields: `(queries, documents)`.
        return (nested or isinstance(value, list)) and _are_alike(value)
    if isinstance(first, list):  # token ids that are not padded yet
        return nested and all(isinstance(item, list) and _are_plain(item[:1]) for item in value)
    if isinstance(first, tuple):  # a collate function that returns the samples as they are
        rows = isinstance(value, list) and all(isinstance(item, tuple) for item in value)
        return rows and not _are_columns(value)
    return _are_plain(value)


def _kinds(items: Any) -> frozenset[object]:
    return frozenset((x.ndim, x.dtype) if isinstance(x, Tensor) else type(x) for x in items)


def _are_alike(records: Any) -> bool:
    """Unlike `[inputs, labels]`. Some may lack a key, as an image with no boxes does."""
    first = records[0]
    if not isinstance(first, Mapping):
        return len(_kinds(records)) == 1
    leading = next(iter(first), None)
    return all(
        isinstance(item, Mapping)
        and (next(iter(item), None) == leading or item.keys() == first.keys())
        for item in records
    )


def _are_columns(tuples: Any) -> bool:
    """As from `list(zip(*samples))`: each holds one kind of thing, and not all the same kind."""
    kinds = {_kinds(each) for each in tuples}
    return (
        len(kinds) > 1 and all(len(each) == 1 for each in kinds) and len({*map(len, tuples)}) == 1
    )


def _are_plain(items: Any) -> bool:
    return all(isinstance(item, str | bytes | int | float) for item in items)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(value) if isinstance(value, list | tuple) else []
