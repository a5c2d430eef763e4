"""Between plain Python values and OmegaConf's nodes, with nothing resolved on the way."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from omegaconf import AnyNode, Container, DictConfig, ListConfig, Node, OmegaConf, TupleConfig
from omegaconf.errors import OmegaConfBaseException

from evtrain.errors import ConfigurationError
from evtrain.values import MAX_NESTING

TARGET = "_target_"
_FLAGS = {"allow_objects": True}


def _prepared(value: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise ConfigurationError(
            f"A config is nested more than {MAX_NESTING} levels deep, or contains itself."
        )
    if type(value) is dict:
        return {key: _prepared(item, depth + 1) for key, item in value.items()}
    if type(value) is OrderedDict and all(isinstance(key, str) for key in value):
        return _prepared({TARGET: OrderedDict, **value}, depth)  # as `nn.Sequential` wants one
    if type(value) in (list, tuple):
        return type(value)(_prepared(item, depth + 1) for item in value)
    if (
        isinstance(value, type)
        or dataclasses.is_dataclass(value)
        or hasattr(value, "__attrs_attrs__")
    ):
        node = AnyNode(None, flags=_FLAGS)  # given it directly, OmegaConf would make a dict of it
        vars(node)["_val"] = value
        return node
    return value


def to_config(content: dict[Any, Any]) -> DictConfig:
    try:
        return DictConfig(_prepared(content), flags=_FLAGS)
    except OmegaConfBaseException as error:
        raise ConfigurationError(f"{error.full_key or 'A key'}: {first_line(error)}") from None


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def is_container(node: Any) -> bool:
    """A typed node may hold `None` or an interpolation in place of its content."""
    return isinstance(node, Container) and isinstance(node._value(), dict | list | tuple)


def children(node: Node) -> dict[Any, Node]:
    content = node._value()
    return content if isinstance(content, dict) else dict(enumerate(content))


def descendants(node: Node, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Node]]:
    yield path, node
    if is_container(node):
        for key, child in children(node).items():
            yield from descendants(child, (*path, key))


def record_type(node: Node) -> type | None:
    """The dataclass that OmegaConf took apart, where one was assigned to a key."""
    kind = node._metadata.object_type if isinstance(node, DictConfig) else None
    return kind if isinstance(kind, type) and dataclasses.is_dataclass(kind) else None


def is_call(node: Node) -> bool:
    return is_container(node) and (TARGET in children(node) or record_type(node) is not None)


def same_shape(node: Node, items: dict[Any, Any]) -> Any:
    """A dict, list or tuple of `items`, as `node` is."""
    if isinstance(node, ListConfig | TupleConfig):
        return (list if isinstance(node, ListConfig) else tuple)(items.values())
    return items


def unresolved(node: Node) -> Any:
    if not is_container(node):
        return node._value()
    items = {key: unresolved(child) for key, child in children(node).items()}
    return same_shape(node, {TARGET: kind, **items} if (kind := record_type(node)) else items)


def key_of(node: Node) -> str:
    parent = node._get_parent()
    return "" if parent is None else f"{key_of(parent)}.{node._key()}".lstrip(".")


@dataclasses.dataclass
class Notes:
    """What is known of a loaded config beside its content."""

    # The file that set each key. "" has the one that was loaded.
    origins: dict[str, str] = dataclasses.field(default_factory=dict)
    read: set[str] = dataclasses.field(default_factory=set)  # variables that Python code has used
    environment: set[str] = dataclasses.field(default_factory=set)  # and those that it names


def notes_of(node: Node) -> Notes:
    root: Any = node if node._get_parent() is None else node._get_root()
    cache: Any = OmegaConf.get_cache(root) if OmegaConf.is_config(root) else {}
    notes: Notes = cache.setdefault("evtrain", {}).setdefault("notes", Notes())
    return notes


def place_of(node: Node) -> str:
    key = known = key_of(node)
    files = notes_of(node).origins
    while known and known not in files:
        known = known.rpartition(".")[0]
    return ": ".join(filter(None, [files.get(known), key])) or "The config"


def problem(node: Node, text: str) -> ConfigurationError:
    return ConfigurationError(f"{place_of(node)}: {text}")
