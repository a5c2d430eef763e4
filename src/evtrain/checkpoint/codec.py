"""State as `torch.load(weights_only=True)` accepts it, and back.

What it would refuse becomes a dict with the key `TAG`. What cannot is refused when saving:
to learn of it when resuming would be too late.
"""

from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evtrain.device.shards import is_sharded
from evtrain.errors import CheckpointError
from evtrain.values import MAX_NESTING

TAG = "__evtrain__"

_PLAIN = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (int, float, list, dict, set, str)}
_FACTORY_NAMES = {factory: name for name, factory in _FACTORIES.items()}


def encode(value: Any, copy: Callable[[Tensor], Any], path: tuple[Any, ...]) -> Any:
    """A deep copy. `path` names `value` in an error."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return copy(value)
    if len(path) > MAX_NESTING:
        raise _refusal(path[:4], f"is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, Mapping):
        mapping: Any = kind() if kind in (OrderedDict, Counter) else {}
        for key, item in value.items():
            mapping[_key(key, path)] = encode(item, copy, (*path, key))
        if kind is OrderedDict and hasattr(value, "_metadata"):  # the versions of modules
            mapping._metadata = encode(value._metadata, copy, path)
        if isinstance(value, defaultdict):
            if value.default_factory not in _FACTORY_NAMES:
                raise _refusal(path, "is a defaultdict with a factory of its own")
            return {
                TAG: "defaultdict",
                "items": mapping,
                "of": _FACTORY_NAMES[value.default_factory],
            }
        return mapping
    if isinstance(value, set | frozenset):
        return {_key(item, path) for item in value}
    if isinstance(value, list | tuple | deque):
        items = list(value)
        if not _PLAIN.issuperset(map(type, items)):
            items = [encode(item, copy, (*path, index)) for index, item in enumerate(items)]
        if isinstance(value, deque):
            return {TAG: "deque", "items": items, "maxlen": value.maxlen}
        if hasattr(value, "_fields"):
            fields = dict(zip(value._fields, items, strict=True))
            return {TAG: "namedtuple", "name": kind.__name__, "fields": fields}
        return tuple(items) if isinstance(value, tuple) else items
    return _encode_other(value, path)


def _encode_other(value: Any, path: tuple[Any, ...]) -> Any:
    if isinstance(value, np.generic) and type(value.item()) in _PLAIN:
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufcSUmM":
        data = _as_tensor(value.tobytes())
        return {TAG: "ndarray", "bytes": data, "dtype": value.dtype.str, "shape": value.shape}
    if isinstance(value, bytes | bytearray):
        return {TAG: "bytes", "bytes": _as_tensor(value)}
    if isinstance(value, PurePath):
        return {TAG: "path", "text": str(value)}
    if isinstance(value, range):
        return {TAG: "range", "items": [value.start, value.stop, value.step]}
    raise _refusal(path, f"is a {type(value).__name__}")


def _as_tensor(data: bytes | bytearray) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def _key(key: Any, path: tuple[Any, ...]) -> Any:
    if isinstance(key, tuple):
        return tuple(_key(part, path) for part in key)
    key = key.item() if isinstance(key, np.generic) else key
    if type(key) not in _PLAIN:
        raise _refusal(path, f"has a {type(key).__name__} as a key")
    return key


def _refusal(path: tuple[Any, ...], problem: str) -> CheckpointError:
    where = path[0] + "".join(f"[{part!r}]" for part in path[1:])
    return CheckpointError(
        f"{where} {problem}, which cannot be saved. Have its state_dict() or get_extra_state() "
        "give tensors, arrays, numbers and text, in lists and dicts."
    )


def on_device(leaf: Any) -> Any:
    """Marks a tensor that has to come back on the accelerator."""
    is_there = isinstance(leaf, Tensor) and not (leaf.is_cpu or is_sharded(leaf))
    return {TAG: "device", "tensor": leaf} if is_there else leaf


def decode(value: Any, device: torch.device) -> Any:
    """Dicts are changed in place."""
    if type(value) in (list, tuple) and not _PLAIN.issuperset(map(type, value)):
        return type(value)(decode(item, device) for item in value)
    if not isinstance(value, dict):
        return value
    for key, item in value.items():
        value[key] = decode(item, device)
    match value.get(TAG):
        case "ndarray":
            return value["bytes"].numpy().view(value["dtype"]).reshape(value["shape"]).copy()
        case "bytes":
            return value["bytes"].numpy().tobytes()
        case "deque":
            return deque(value["items"], value["maxlen"])
        case "namedtuple":
            return namedtuple(value["name"], value["fields"], rename=True)(
                *value["fields"].values()
            )
        case "defaultdict":
            return defaultdict(_FACTORIES[value["of"]], value["items"])
        case "path":
            return Path(value["text"])
        case "range":
            return range(*value["items"])
        case "device":
            return value["tensor"].to(device)
    return value
