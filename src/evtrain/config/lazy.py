"""`ev.LazyCall`, and keeping a call that Python code uses twice from becoming two.

OmegaConf copies a node that it is given. So each new node notes where its parts came from, and
`shared` turns the copies that still stand for one thing into references.
"""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from omegaconf import DictConfig, Node

from evtrain.config.nodes import (
    TARGET,
    children,
    descendants,
    is_call,
    is_container,
    to_config,
    unresolved,
)
from evtrain.errors import ConfigurationError

_Path = tuple[Any, ...]
_USES = "_evtrain_uses"  # in a node's own `__dict__`, so that a copy of the node starts without
# A job has one of each, however it is passed around or edited afterwards.
_SINGULAR = "model", "optimizer", "scheduler", "trainer", "checkpoint", "logger"


class _Use(NamedTuple):
    path: _Path
    original: Node
    as_it_was: Any  # its content when it was copied to `path`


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
    config = to_config(content)
    vars(config)[_USES] = [*_uses(content, ())]
    return config


def _uses(value: Any, path: _Path) -> Iterator[_Use]:
    if isinstance(value, Node):
        calls = ((at, node) for at, node in descendants(value) if is_call(node))
        yield from (_Use((*path, *at), node, unresolved(node)) for at, node in calls)
        yield from (use._replace(path=(*path, *use.path)) for use in vars(value).get(_USES, ()))
    elif type(value) in (dict, list, tuple):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _uses(item, (*path, key))


def shared(node: Any) -> Any:
    """The node, or its place in a copy of its config in which repeats are references."""
    root, place = node, ()
    while (parent := root._get_parent()) is not None:
        root, place = parent, (root._key(), *place)  # type: ignore[assignment]
    by_original = defaultdict(list)
    for use in sorted(vars(root).get(_USES, ()), key=lambda use: len(use.path)):
        by_original[id(use.original)].append(use)
    if not (groups := [group for group in by_original.values() if group[1:]]):
        return node
    config, apart = copy.deepcopy(root), set[_Path]()
    for group in groups:
        uses = [use for use in group if is_call(_find(config, use.path))]
        if not (is_singular := bool(uses) and uses[0].path[-1] in _SINGULAR):
            uses = [use for use in uses if apart.isdisjoint(_prefixes(use.path))]
        for use in uses[1:]:
            if _is_same_thing(config, uses, use, is_singular):
                _refer(config, use.path, uses[0].path)
            else:
                apart.add(use.path)
    return node if (found := _find(config, place)) is None else found


def _prefixes(path: _Path) -> Iterator[_Path]:
    return (path[:depth] for depth in range(len(path)))


def _is_equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except (ValueError, RuntimeError):  # different arrays
        return False


def _is_same_thing(config: Node, uses: list[_Use], use: _Use, is_singular: bool) -> bool:
    home, content = uses[0], unresolved(_find(config, use.path))
    if any(
        len(dots) > len(path)  # it means something else in each place
        for path, node in descendants(home.original)
        if isinstance(text := node._value(), str)
        for dots in re.findall(r"\$\{\s*(\.+)", text)
    ):
        return False
    if is_singular:
        return all(_is_equal(content, each.as_it_was) for each in (use, uses[1]))
    others = (each.path for each in uses if each.path != use.path)
    fills_a_list = any(type(use.path[_fork(use.path, other)]) is int for other in others)
    return not fills_a_list and _is_equal(content, unresolved(_find(config, home.path)))


def _fork(path: _Path, other: _Path) -> int:
    pairs = enumerate(itertools.zip_longest(path[:-1], other))
    return next((depth for depth, (a, b) in pairs if a != b), len(path) - 1)


def _find(node: Any, path: _Path) -> Any:
    for key in path:
        if not is_container(node) or key not in children(node):
            return None
        node = children(node)[key]
    return node


def _refer(config: Node, path: _Path, home: _Path) -> None:
    if path[: len(home)] != home:
        depth = _fork(path, home)
        route = ".".join(str(key).replace(".", r"\.") for key in home[depth:])
        _find(config, path)._set_value(f"${{{'.' * (len(path) - depth)}{route}}}")
