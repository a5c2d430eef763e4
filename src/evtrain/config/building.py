"""`ev.instantiate`: check every call, then make each once."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

from omegaconf import DictConfig, Node, OmegaConf

from evtrain.config.lazy import join, shared
from evtrain.config.names import locate
from evtrain.config.nodes import (
    TARGET,
    children,
    is_call,
    is_container,
    place_of,
    problem,
    record_type,
    same_shape,
)
from evtrain.config.references import References
from evtrain.errors import ConfigurationError, closest, suggest

_OPTIONS = TARGET, "_args_", "_partial_", "_recursive_", "_convert_"


class Section(dict[Any, Any]):
    """A dict, for code that checks. It has attributes too, for code that expects Hydra's nodes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _Style(NamedTuple):
    recursive: bool = True
    plain_dicts: bool = False


def _signature(target: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(target)
    except (ValueError, TypeError):  # a built-in that does not say
        return None


def keywords_of(target: Callable[..., Any]) -> tuple[set[str], bool]:
    """The keywords that `target` names, and whether it takes others too."""
    if (signature := _signature(target)) is None:
        return set(), True
    names, is_open = set[str](), False
    for each in signature.parameters.values():
        if each.kind is each.VAR_KEYWORD and typing.get_origin(each.annotation) is typing.Unpack:
            names.update(getattr(typing.get_args(each.annotation)[0], "__annotations__", ()))
        elif each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            names.add(each.name)
        else:
            is_open |= each.kind is each.VAR_KEYWORD
    return names, is_open


class Builder:
    """Everything that one builder makes shares what is referred to twice."""

    def __init__(self) -> None:
        self.references = References()
        self._built: dict[int, tuple[Node, Any]] = {}
        self._checked: set[int] = set()

    def target_of(self, call: Node) -> Any:
        """`None` if it is itself the result of a call."""
        if TARGET not in children(call):
            return record_type(call)
        given = self.references.follow(children(call)[TARGET])
        if is_container(given):
            if TARGET in children(given):
                return None
            target = record_type(given)  # a dataclass that was assigned
        else:
            target = given._value()
        try:
            target = locate(target) if isinstance(target, str) else target
        except ConfigurationError as error:
            raise problem(given, str(error)) from error.__cause__
        if not callable(target):
            raise problem(given, f"{given._value()!r} cannot be called.")
        return target

    def _option(self, call: Node, name: str, extra: dict[str, Any], default: Any) -> Any:
        if name in extra or name not in children(call):
            return extra.get(name, default)
        value = self.references.follow(children(call)[name])._value()
        if type(value) is not type(default):
            raise problem(children(call)[name], f"must be a {type(default).__name__}.")
        return value

    def _style(self, call: Node, extra: dict[str, Any], outer: _Style) -> _Style:
        convert = self._option(call, "_convert_", extra, "all" if outer.plain_dicts else "none")
        return _Style(self._option(call, "_recursive_", extra, True), convert != "none")

    def _parts(self, call: Node, extra: dict[str, Any]) -> tuple[list[Node], dict[Any, Node]]:
        named = {k: v for k, v in children(call).items() if k not in _OPTIONS and k not in extra}
        if "_args_" not in children(call) or "_args_" in extra:
            return [], named
        listed = self.references.follow(children(call)["_args_"])
        if not is_container(listed) or isinstance(listed, DictConfig):
            raise problem(listed, "must be a list.")
        return [*children(listed).values()], named

    def check(self, node: Node, /, **extra: Any) -> None:
        """Import the targets and try the arguments against them, without calling any."""
        node = self.references.follow(node)
        if not is_container(node) or id(node) in self._checked:
            return
        self._checked.add(id(node))
        inner = [*children(node).values()]
        if is_call(node):
            positional, named = self._parts(node, extra)
            if (target := self.target_of(node)) is None:
                self.check(children(node)[TARGET])
            else:
                self._check_arguments(node, target, positional, named, extra)
            inner = [*positional, *named.values()]
        elif isinstance(node, DictConfig):
            for key in children(node):
                if str(key).startswith("_") and closest(key, [TARGET], cutoff=0.85):
                    raise problem(children(node)[key], f"did you mean {TARGET!r}?")
        if self._style(node, extra, _Style()).recursive:
            self.references.survey(node)
            for each in inner:
                self.check(each)

    def _check_arguments(
        self,
        call: Node,
        target: Callable[..., Any],
        positional: list[Node],
        named: dict[Any, Node],
        extra: dict[str, Any],
    ) -> None:
        name, (known, is_open) = getattr(target, "__name__", "It"), keywords_of(target)
        keywords = [*named, *(key for key in extra if key not in _OPTIONS)]
        for key in keywords:
            is_option = str(key).startswith("_") and closest(key, _OPTIONS, cutoff=0.85)
            if key not in known and (is_option or not is_open or not isinstance(key, str)):
                hint = suggest(key, _OPTIONS if is_option else known)
                raise problem(named.get(key, call), f"{name} takes no argument {key!r}. {hint}")
        if (signature := _signature(target)) is not None:
            is_partial = self._option(call, "_partial_", extra, False)
            bind = signature.bind_partial if is_partial else signature.bind
            try:
                bind(*extra.get("_args_", positional), **dict.fromkeys(keywords))
            except TypeError as error:
                raise problem(call, f"{name}: {error}.") from None

    def build(self, node: Node, /, _outer: _Style = _Style(), **extra: Any) -> Any:  # noqa: B008
        """`extra` are arguments for the outermost call, or items for the outermost mapping."""
        node = self.references.follow(node)
        if not is_container(node):
            return _value_of(node)
        if id(node) in self._built:
            return self._built[id(node)][1]
        style = self._style(node, extra, _outer)

        def part(child: Node) -> Any:
            if style.recursive:
                return self.build(child, style)
            found = self.references.follow(child)
            return found if is_container(found) else _value_of(found)

        given = {key: value for key, value in extra.items() if key not in _OPTIONS}
        if not is_call(node):
            items = {
                key: part(child) for key, child in children(node).items() if key not in _OPTIONS
            }
            return same_shape(node, (dict if style.plain_dicts else Section)(items | given))
        target = self.target_of(node) or self.build(children(node)[TARGET], style)
        positional, named = self._parts(node, extra)
        args = extra.get("_args_") or [part(each) for each in positional]
        kwargs = {key: part(each) for key, each in named.items()} | given
        try:
            if self._option(node, "_partial_", extra, False):
                made = functools.partial(target, *args, **kwargs)
            else:
                made = target(*args, **kwargs)
        except Exception as error:
            error.add_note(f"While building {place_of(node)}")
            raise
        self._built[id(node)] = node, made
        return made


def _value_of(node: Node) -> Any:
    """Through its parent, which undoes OmegaConf's escapes."""
    value, parent = node._value(), node._get_parent()
    is_escaped = isinstance(value, str) and value.endswith("\\???") and parent is not None
    return parent[node._key()] if is_escaped else value  # type: ignore[index]


def instantiate(config: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make the calls in `config`, through lists and dicts. Anything else comes back as it is.

    `args` and `kwargs` go to the outermost call, as may `_partial_` and `_recursive_`.
    """
    builder, nodes = Builder(), list[Node]()
    extra = {**kwargs, "_args_": args} if args else kwargs

    def plan(value: Any, extra: dict[str, Any]) -> Callable[[], Any] | None:
        if type(value) is dict and TARGET in value:
            value = join(value)
        if OmegaConf.is_config(value):
            nodes.append(value := shared(value))  # kept, because the builder goes by identity
            builder.check(value, **extra)
            return functools.partial(builder.build, value, **extra)
        if type(value) not in (dict, list, tuple) or not extra.get("_recursive_", True):
            return None
        items = value if type(value) is dict else dict(enumerate(value))
        if not (plans := {k: made for k, item in items.items() if (made := plan(item, {}))}):
            return None

        def build() -> Any:
            built = items | {key: each() for key, each in plans.items()}
            return built if type(value) is dict else type(value)(built.values())

        return build

    return config if (planned := plan(config, extra)) is None else planned()
