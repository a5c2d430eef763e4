"""`key=value` from the shell."""

import re
from typing import Any, NamedTuple

from omegaconf import DictConfig, Node, TupleConfig
from omegaconf.errors import OmegaConfBaseException

from evtrain.config import yaml_text
from evtrain.config.building import Builder, keywords_of
from evtrain.config.nodes import (
    TARGET,
    children,
    first_line,
    is_call,
    is_container,
    key_of,
    notes_of,
)
from evtrain.config.references import References, is_reference
from evtrain.errors import ConfigurationError, suggest
from evtrain.values import MAX_NESTING


class Override(NamedTuple):
    text: str
    sign: str  # "+" adds a key, and "~" removes one
    key: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Override":
        match = re.fullmatch(r"\s*(\+{0,2}|~)([^=+~\s][^=]*?)\s*(?:(=)(.*))?", str(text), re.DOTALL)
        if match is None or not (match[3] or match[1] == "~"):
            raise ConfigurationError(
                f"The override {text!r} is not of the form key=value, as in optimizer.lr=1e-3."
            )
        return cls(text, match[1][:1], match[2], (match[4] or "").strip())

    @property
    def parts(self) -> list[str]:
        return re.findall(r"[^.\[\]]+", self.key) or [self.key]

    def parsed_value(self, replaced: Any, file: str) -> Any:
        value, source = self.value, f"{file}: the override of {self.key}"
        if value.startswith(("[", "{", "'", '"')):
            return yaml_text.parse(value, source)
        is_word = value.lower() in ("yes", "no", "on", "off") and not isinstance(replaced, bool)
        if is_word or not re.fullmatch(r"[-+]?[\w.][\w.+-]*", value):
            return value
        return None if value == "None" else yaml_text.parse(value, source)


def apply(config: DictConfig, override: Override) -> Node | None:
    """Returns the node that it has set."""

    notes = notes_of(config)
    file = notes.origins.get("", "The config")

    def refusal(text: str) -> ConfigurationError:
        return ConfigurationError(f"{file}: cannot override {override.key}. {text}")

    if override.key in notes.read and not is_container(children(config).get(override.key, config)):
        raise refusal(
            "It is a Python variable whose value has been used already. Override the keys that "
            f'got it, or write "${{{override.key}}}" in their place.'
        )
    if len(override.parts) > MAX_NESTING:
        raise refusal(f"It is nested more than {MAX_NESTING} levels deep.")
    parent: Any = config
    for index, part in enumerate(override.parts):
        is_last = index == len(override.parts) - 1
        if is_reference(parent):  # so that it reaches everything else that refers there
            parent = References().follow(parent)
        if not is_container(parent):
            raise refusal(f"{key_of(parent)} is a single value, and has no {part!r}.")
        keys = {str(key): key for key in children(parent)}
        key = keys.get(part, part)
        if part not in keys:
            known = {*keys, *(_keywords(parent) if is_last else ())}
            may_add = override.sign == "+" or (part in known and override.sign != "~")
            if not may_add or not isinstance(parent, DictConfig):
                advice = " Write +key=value to add one." * isinstance(parent, DictConfig)
                raise refusal(f"There is no key {part!r}. {suggest(part, known)}{advice}")
        try:
            if is_last and override.sign == "~":
                del parent[key]
                return None
            if is_last:
                replaced = children(parent)[key]._value() if part in keys else None
                _set(parent, key, override.parsed_value(replaced, file))
            elif part not in keys:
                parent[key] = {}
        except OmegaConfBaseException as error:
            raise refusal(first_line(error)) from None
        parent = children(parent)[key]
    notes.origins[key_of(parent)] = f"{file}, as overridden"
    return parent  # type: ignore[no-any-return]


def _keywords(node: Node) -> set[str]:
    """A call may be given any argument that its target names."""
    if not is_call(node):
        return set()
    target = Builder().target_of(node)
    return {"_partial_", *(keywords_of(target)[0] if target else ())}


def _set(parent: Any, key: Any, value: Any) -> None:
    old = children(parent).get(key)
    if isinstance(value, dict) and TARGET not in value and isinstance(old, DictConfig):
        for name, item in value.items():  # a mapping is merged, and a call replaces
            _set(old, name, item)
    elif isinstance(parent, TupleConfig):
        old._set_value(value)  # type: ignore[union-attr]
    else:
        parent[key] = (
            tuple(value) if isinstance(old, TupleConfig) and type(value) is list else value
        )
