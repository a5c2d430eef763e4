"""A config as YAML that gives the same objects in another process."""

import contextlib
import dataclasses
import functools
import math
import os
import re
from pathlib import Path
from typing import Any

from omegaconf import MISSING, Node, OmegaConf

from evtrain.config import provenance, yaml_text
from evtrain.config.lazy import join, shared
from evtrain.config.names import IMPORT, name_for
from evtrain.config.nodes import (
    TARGET,
    children,
    descendants,
    is_container,
    key_of,
    notes_of,
    problem,
    record_type,
    same_shape,
)
from evtrain.config.references import References, has_own_resolver, is_reference, keys_in
from evtrain.config.secrets import Environment, variables_named
from evtrain.errors import ConfigurationError

_MAX_ELEMENTS = 4096  # of a tensor, such as class weights


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda match: f"{match[1] * 2}\\${{", text)


def _as_call(thing: Any) -> dict[str, Any] | None:
    """The call that makes an equal object."""
    if isinstance(thing, functools.partial):
        listed = {"_args_": [*thing.args]} if thing.args else {}
        return {TARGET: thing.func, "_partial_": True, **listed, **thing.keywords}
    if isinstance(thing, tuple) and hasattr(thing, "_asdict"):
        return {TARGET: type(thing), **thing._asdict()}
    library = type(thing).__module__
    if type(thing).__name__ in ("Tensor", "ndarray") and math.prod(thing.shape) <= _MAX_ELEMENTS:
        maker, dtype = (
            ("tensor", thing.dtype) if library == "torch" else ("array", str(thing.dtype))
        )
        return {TARGET: f"{library}.{maker}", "_args_": [thing.tolist()], "dtype": dtype}
    if isinstance(thing, Path):
        return {TARGET: Path, "_args_": [str(thing)]}
    kind: Any = type(thing)
    if hasattr(kind, "__dataclass_fields__"):
        fields = {f.name: getattr(thing, f.name) for f in dataclasses.fields(thing) if f.init}
        with contextlib.suppress(Exception):  # `__post_init__` may change them once more
            if dataclasses.astuple(kind(**fields)) == dataclasses.astuple(thing):
                return {TARGET: type(thing), **fields}
    elif kind.__reduce__ is not object.__reduce__:  # a set, a range, a device
        with contextlib.suppress(TypeError):
            maker, args, *state = thing.__reduce__()
            if isinstance(maker, type) and not any(state):
                return {TARGET: maker, "_args_": [*args]}
    return None


class Renderer:
    """Resolves all but the references to calls, which share, and those to the environment."""

    def __init__(self, config: Node) -> None:
        self.modules: set[str] = set()
        self.resolved: dict[str, str] = {}  # the references that stood at these keys
        self._config, self._references = config, References()
        values = (node._value() for _, node in descendants(config._get_root()))
        named = variables_named({each for each in values if isinstance(each, str) and "${" in each})
        self._hides_computed = bool(named)  # they could lead to one of those
        self._environment = Environment(notes_of(config).environment)
        # All first: to resolve those just under the limit, before one over it, takes minutes.
        for _, node in descendants(config):
            if is_reference(node) and not node._value().endswith(MISSING):
                self._references.survey(node)
        self.content = self._render(config)

    def _render(self, node: Node, is_target: bool = False) -> Any:
        if is_container(node):
            items = {}
            for key, child in children(node).items():
                if type(key) not in (str, int, float, bool):
                    raise problem(node, f"its key {key!r} cannot be saved. Use text or a number.")
                items[key] = self._render(child, key == TARGET)
            if kind := record_type(node):
                target = self._value(kind, node, is_target=True)
                return target if is_target else {TARGET: target, **items}
            return same_shape(node, items)
        value = node._value()
        if isinstance(value, str) and value.endswith(MISSING):
            return value
        if not is_reference(node):
            return self._value(value, node, is_target)
        survey = self._references.survey(node)
        is_private = survey.reads_environment or (survey.is_computed and self._hides_computed)
        if not (is_private or survey.has_call):
            found = self._references.follow(node)
            if not (is_container(found) and self._references.survey(found).has_call):
                if keys_in(value) and not has_own_resolver(value):
                    self.resolved[key_of(node)] = value
                return self._value(
                    found if is_container(found) else found._value(), node, is_target
                )
        self._check_stays_inside(node)
        return self._environment.as_reference(value)

    def _check_stays_inside(self, node: Node) -> None:
        if top := key_of(self._config):
            depth = key_of(node).count(".") - top.count(".")
            if not all(0 < len(dots) <= depth for dots, _ in keys_in(node._value())):
                raise problem(
                    node, f"{node._value()} needs more than {top}. Save the whole config."
                )

    def _value(self, value: Any, node: Node, is_target: bool = False) -> Any:
        if isinstance(value, Node):
            return self._render(value)
        if type(value) is str:
            if re.fullmatch(r"\w+(\.\w+)+", value):
                self.modules.add(value.partition(".")[0])
            return self._environment.as_reference(_escaped(value))
        if value is None or type(value) in (bool, int, float, bytes):
            return value
        if type(value) is dict:
            return {key: self._value(item, node, key == TARGET) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._value(item, node) for item in value)
        if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
            return self._value(value.item(), node)
        if (name := name_for(value)) is not None:
            self.modules.add(name.partition(".")[0])
            quoted = name if re.fullmatch(r"[\w.]+", name) else repr(name)
            return name if is_target else f"${{{IMPORT}:{quoted}}}"
        if not isinstance(value, type) and (call := _as_call(value)) is not None:
            return self._value(call, node)
        what = getattr(value, "__qualname__", None) or f"This {type(value).__name__}"
        raise problem(
            node,
            f"{what} cannot be saved, because another process could not make it. Use a LazyCall, "
            "or a function or class from the top level of a config or an importable module.",
        )


def config_text(config: Any, folder: Path | None = None) -> str:
    """With `folder`, as a file there, which says where it came from."""
    if type(config) is dict:
        config = join(config)
    if not OmegaConf.is_dict(config):
        raise ConfigurationError(f"Expected a config, got {config!r:.80}.")
    return text_of(Renderer(shared(config)), folder)


def text_of(rendered: Renderer, folder: Path | None) -> str:
    if folder is None:
        return yaml_text.dump(rendered.content)
    modules = provenance.own_folders(rendered.modules)
    saved = provenance.Provenance(
        folder=str(folder.resolve()), modules=modules, references=rendered.resolved
    )
    return yaml_text.dump(rendered.content | {provenance.KEY: saved.model_dump()})


def save_config(config: Any, path: str | os.PathLike[str]) -> None:
    """Write it as YAML. If some key cannot be saved, that is named and nothing is written."""
    path = Path(path).expanduser()
    path.write_text(config_text(config, path.parent), encoding="utf-8")
