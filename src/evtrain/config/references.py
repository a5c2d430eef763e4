"""Following `${...}` to the very node that is meant, within limits."""

import re
from typing import Any, NamedTuple

from omegaconf import MISSING, AnyNode, Node
from omegaconf.errors import OmegaConfBaseException

from evtrain.config.names import IMPORT
from evtrain.config.nodes import (
    children,
    descendants,
    first_line,
    is_call,
    is_container,
    key_of,
    problem,
    unresolved,
)
from evtrain.errors import ConfigurationError, suggest

MAX_EXPANSION = 1_000_000  # values and characters
MAX_CHAIN = 100

_KEY = re.compile(r"(?<!\\)\$\{\s*(\.*)([^${}:\\\s'\"]+)\s*\}")
_RESOLVER = re.compile(r"(?<!\\)\$\{\s*([\w.-]+)\s*:")


def keys_in(text: str) -> list[tuple[str, str]]:
    """Each reference's leading dots, and the rest of its key."""
    return _KEY.findall(text)


def has_own_resolver(text: str) -> bool:
    return any(not name.startswith(("oc.", IMPORT)) for name in _RESOLVER.findall(text))


class Survey(NamedTuple):
    """Of a node with all that it refers to."""

    size: int
    has_call: bool
    reads_environment: bool
    is_computed: bool  # by a resolver, or with a key that is itself a reference


def is_reference(node: Node) -> bool:
    return isinstance(text := node._value(), str) and "${" in text


class References:
    """One look at a config, which must not change meanwhile."""

    def __init__(self) -> None:
        self._surveys: dict[int, tuple[Node, Survey]] = {}  # the node, so that its id stays its own
        self._under_way: dict[int, Node] = {}

    def has_reached(self, node: Node) -> bool:
        """Whether a survey has come to the node or to a part of it."""
        return any(id(each) in self._surveys for _, each in descendants(node))

    def survey(self, node: Node) -> Survey:
        """It refuses a cycle, a missing key, and what would expand without measure."""
        if id(node) in self._surveys:
            return self._surveys[id(node)][1]
        if id(node) in self._under_way:
            chain = [*self._under_way.values()][[*self._under_way].index(id(node)) :]
            route = " -> ".join(key_of(each) for each in (*chain, node))
            raise problem(chain[-1], f"references form a cycle: {route}.")
        if len(self._under_way) > MAX_CHAIN:
            raise problem(node, f"references and nesting go more than {MAX_CHAIN} levels deep.")
        self._under_way[id(node)] = node
        try:
            survey = self._measure(node)
        finally:
            del self._under_way[id(node)]
        if survey.size > MAX_EXPANSION:
            raise problem(node, f"it expands to more than {MAX_EXPANSION:,} values and characters.")
        self._surveys[id(node)] = node, survey
        return survey

    def _measure(self, node: Node) -> Survey:
        text, resolvers = node._value() if isinstance(node._value(), str) else "", []
        is_computed = False
        if is_container(node):
            parts = [self.survey(child) for child in children(node).values()]
            size = sum(part.size for part in parts)
        else:
            keys, resolvers = _KEY.findall(text), _RESOLVER.findall(text)
            parts = [self.survey(self._lookup(node, *key)) for key in keys]
            is_shared = _KEY.fullmatch(text) and parts[0].has_call  # built once, saved as it stands
            size = len(text) + (0 if is_shared else sum(part.size for part in parts))
            is_plain = text.count("${") == len(keys) + len(resolvers)
            is_computed = not is_plain or not {*resolvers} <= {"oc.env", "oc.decode", IMPORT}
        return Survey(
            size + 1,
            is_call(node) or any(part.has_call for part in parts),
            "oc.env" in resolvers or any(part.reads_environment for part in parts),
            is_computed or any(part.is_computed for part in parts),
        )

    def _lookup(self, asker: Node, dots: str, route: str) -> Node:
        found: Any = asker if dots else asker._get_root()
        for _ in dots:
            if (found := found._get_parent()) is None:
                raise problem(asker, f"{asker._value()} leads out of the config.")
        for part in re.findall(r"[^.\[\]]+", route):
            if is_reference(found):
                found = self.follow(found)
            content = found._value() if is_container(found) else {}
            if isinstance(content, dict) and part in content:
                found = content[part]
                continue
            known = {str(k): v for k, v in children(found).items()} if content else {}
            if re.fullmatch(r"-\d+", part) and part not in known:
                part = str(len(known) + int(part))
            if part not in known:
                hint = suggest(part, known)
                raise problem(asker, f"{asker._value()} refers to no key: {part!r}. {hint}")
            found = known[part]
        return found  # type: ignore[no-any-return]

    def gives(self, node: Node | None, text: str, value: Any) -> bool:
        """Whether `text`, in the place of `node`, would resolve to `value`."""
        if node is None:
            return False
        try:
            probe = AnyNode(text, key=node._key(), parent=node._get_parent())
            return bool(unresolved(self.follow(probe)) == value)
        except (ConfigurationError, OmegaConfBaseException):
            return False

    def follow(self, node: Node) -> Node:
        """The node itself, the one that it refers to, or a new one for a computed value."""
        while is_reference(node):
            self.survey(node)
            if key := _KEY.fullmatch(node._value()):
                node = self._lookup(node, *key.groups())
                continue
            try:
                return node._dereference_node()
            except OmegaConfBaseException as error:
                reason = re.sub(
                    r"^.* raised while resolving interpolation: ", "", first_line(error)
                )
                raise problem(node, f"cannot resolve {node._value()}: {reason}") from None
        if isinstance(node._value(), str) and node._value() == MISSING and node._is_missing():
            raise problem(node, f"it has no value yet. Give one, as in {key_of(node)}=...")
        return node
