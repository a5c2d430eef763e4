"""`ev.LazyCall`, and keeping a call that Python code uses twice from becoming two."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from omegaconf import DictConfig, Node

from evtrain.config.nodes import TARGET, children, descendants, is_call, to_config, unresolved
from evtrain.errors import ConfigurationError

_Path = tuple[Any, ...]
_USES = "_evtrain_uses"  # in a node's own `__dict__`, so that a copy of the node starts without


class _Use(NamedTuple):
    path: _Path
    original: Node
    as_it_was: Any  # its content when it was copied to `path`; `None` if it stands there itself


class LazyCall:
    """`LazyCall(f)(x=1)` is an editable node for the call `f(x=1)`, which `instantiate` makes."""

    def __init__(self, target: Callable[..., Any] | str | DictConfig) -> None:
        if not (callable(target) or isinstance(target, str) or is_call(target)):
            raise ConfigurationError(
                f"LazyCall takes a callable, its dotted name, or a lazy call, got {target!r}."
            )
        self._target = target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return join({TARGET: self._target, **({"_args_": list(args)} if args else {}), **kwargs})


def join(content: dict[str, Any]) -> DictConfig:
    """A node of `content`. OmegaConf copies what it is given, so repeats become references."""
    config = to_config(content)
    by_original = defaultdict(list)
    for use in _uses(content, ()):
        by_original[id(use.original)].append(use)
    groups = (sorted(group, key=lambda use: len(use.path)) for group in by_original.values())
    kept, templates = list[_Use](), set[_Path]()
    for group in sorted(groups, key=lambda group: len(group[0].path)):
        uses = [
            use
            for use in group
            if _find(config, use.path) is not None
            and templates.isdisjoint(use.path[:depth] for depth in range(len(use.path)))
        ]
        if uses[1:] and not _is_one_thing(uses):
            templates.update(use.path for use in uses)
        elif uses:
            home = uses[0]
            kept.append(home._replace(as_it_was=home.as_it_was or unresolved(home.original)))
            for use in uses[1:]:
                _refer(config, use, home.path)
    vars(config)[_USES] = kept
    return config


def _uses(value: Any, path: _Path) -> Iterator[_Use]:
    if isinstance(value, Node):
        standing = {at: node for at, node in descendants(value) if is_call(node)}
        yield from (_Use((*path, *at), node, None) for at, node in standing.items())
        for use in vars(value).get(_USES, ()):
            if use.path in standing and _is_equal(unresolved(standing[use.path]), use.as_it_was):
                yield use._replace(path=(*path, *use.path))
    elif type(value) in (dict, list, tuple):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _uses(item, (*path, key))


def _is_equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except (ValueError, RuntimeError):  # different arrays
        return False


def _is_one_thing(uses: list[_Use]) -> bool:
    """It is a template if it was edited between uses, fills a list, or depends on its place."""
    states = [use.as_it_was for use in uses if use.as_it_was is not None]
    lists = [use.path[:-1] for use in uses if type(use.path[-1]) is int]
    looks_outside = any(
        len(dots) > len(path)
        for path, node in descendants(uses[0].original)
        if isinstance(text := node._value(), str)
        for dots in re.findall(r"\$\{\s*(\.+)", text)
    )
    is_unchanged = all(_is_equal(state, states[0]) for state in states)
    return is_unchanged and len(lists) == len(set(lists)) and not looks_outside


def _find(node: Any, path: _Path) -> Any:
    for key in path:
        if not isinstance(node._value(), dict | list | tuple) or key not in children(node):
            return None
        node = children(node)[key]
    return node if is_call(node) else None


def _refer(config: DictConfig, use: _Use, home: _Path) -> None:
    if (node := _find(config, use.path)) is None or use.path == home:
        return
    shared = next(n for n, (a, b) in enumerate(zip(use.path, home, strict=False)) if a != b)
    route = ".".join(str(key).replace(".", r"\.") for key in home[shared:])
    node._set_value(f"${{{'.' * (len(use.path) - shared)}{route}}}")
