"""How many samples a batch holds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def batch_size(batch: Any) -> int:
    """The length of the batch's first array or list of records, or 1 if it has none."""
    if type(batch) in (tuple, list) and batch and type(batch[0]) is Tensor and batch[0].ndim:
        return batch[0].shape[0]  # what a DataLoader nearly always gives
    level = [batch]
    # Breadth first: in `([image, ...], [target, ...])` the targets count the samples, and an
    # image's first dimension does not.
    while level:
        for value in level:
            if shape := getattr(value, "shape", None):
                return int(shape[0])
            if isinstance(value, list | tuple) and value and _are_records(value):
                return len(value)
        level = [part for value in level for part in _parts(value)]
    return 1


def _are_records(items: Any) -> bool:
    if all(isinstance(item, str | bytes | int | float) for item in items):
        return True
    # Mappings with different keys are the fields of one batch: `(inputs, labels)`.
    return all(isinstance(item, Mapping) and item.keys() == items[0].keys() for item in items)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(value) if isinstance(value, list | tuple) else []
