"""A config as YAML that gives the same objects in another process."""

import contextlib
import dataclasses
import functools
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

from omegaconf import MISSING, Node, OmegaConf

from evtrain.config import yaml_text
from evtrain.config.files import SEARCH_PATH
from evtrain.config.lazy import join
from evtrain.config.names import IMPORT, name_for
from evtrain.config.nodes import TARGET, children, is_container, problem, record_type, same_shape
from evtrain.config.references import References, is_reference
from evtrain.config.secrets import Environment
from evtrain.errors import ConfigurationError


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda match: f"{match[1] * 2}\\${{", text)


def _as_call(thing: Any) -> dict[str, Any] | None:
    """The call that makes an equal object."""
    if isinstance(thing, functools.partial):
        listed = {"_args_": [*thing.args]} if thing.args else {}
        return {TARGET: thing.func, "_partial_": True, **listed, **thing.keywords}
    if isinstance(thing, tuple) and hasattr(thing, "_asdict"):
        return {TARGET: type(thing), **thing._asdict()}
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

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._references = References()
        self._environment = Environment()

    def render(self, node: Node, is_target: bool = False) -> Any:
        if is_container(node):
            items = {
                key: self.render(child, key == TARGET) for key, child in children(node).items()
            }
            if kind := record_type(node):
                target = self._value(kind, node, is_target=True)
                return target if is_target else {TARGET: target, **items}
            return same_shape(node, items)
        value = node._value()
        if isinstance(value, str) and value.endswith(MISSING):
            return value
        if is_reference(node):
            survey = self._references.survey(node)
            if survey.has_call or survey.reads_environment:
                return value
            if (found := self._references.follow(node))._get_parent() and is_container(found):
                inlined = self.render(found)
                return value if self._references.survey(found).has_call else inlined
            value = found._value()
        return self._value(value, node, is_target)

    def _value(self, value: Any, node: Node, is_target: bool = False) -> Any:
        if isinstance(value, Node):
            return self.render(value)
        if type(value) is str:
            if is_target:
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


def _folders_of(modules: set[str]) -> list[str]:
    """Where the user's own code is, which a later process would not find by itself."""
    installed = {Path(path) for path in sysconfig.get_paths().values()}
    folders: dict[str, None] = {}
    for entry in map(Path, sys.path):
        folder = entry.absolute()
        is_own = folder.name != "site-packages" and installed.isdisjoint([folder, *folder.parents])
        names = (name for name in modules if name.isidentifier() and name != "evtrain")
        if is_own and any((folder / n).is_dir() or (folder / f"{n}.py").exists() for n in names):
            folders[str(folder)] = None
    return [*folders]


def config_text(config: Any) -> str:
    if type(config) is dict:
        config = join(config)
    if not OmegaConf.is_dict(config):
        raise ConfigurationError(f"Expected a config, got {config!r:.80}.")
    renderer = Renderer()
    content = renderer.render(config)
    folders = _folders_of(renderer.modules)
    return yaml_text.dump(content | ({SEARCH_PATH: folders} if folders else {}))


def save_config(config: Any, path: str | os.PathLike[str]) -> None:
    """Write it as YAML. If some key cannot be saved, that is named and nothing is written."""
    Path(path).expanduser().write_text(config_text(config), encoding="utf-8")
