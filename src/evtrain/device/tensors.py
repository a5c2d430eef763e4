"""Walking the containers that batches, outputs and state dicts come in."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of `value` in the same container types, with `convert` applied to the rest."""
    if isinstance(value, Tensor | PackedSequence):  # the latter keeps a part on the CPU
        return convert(value)
    if isinstance(value, tuple):
        items = [map_leaves(item, convert) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list):
        return [map_leaves(item, convert) for item in value]
    if isinstance(value, dict | UserDict):  # a copy of another mapping may share its storage
        mapping = copy.copy(value)  # keeps a subclass and its attributes
        for key, item in value.items():
            mapping[key] = map_leaves(item, convert)
        return mapping
    if isinstance(value, Mapping):
        return {key: map_leaves(item, convert) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            # Not `setattr`: the dataclass may be frozen.
            object.__setattr__(record, field.name, map_leaves(getattr(value, field.name), convert))
        return record
    return convert(value)


def raw_bytes(tensor: Tensor) -> Any:
    """A dense tensor's values, as a NumPy array of bytes."""
    # `contiguous` would leave a lone value its stride, which `view` refuses.
    packed = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    return packed.flatten().view(torch.uint8).numpy()
