"""`ev.load_config`: a file, those that it builds on, and overrides."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from evtrain.config import overrides as overriding
from evtrain.config import sources
from evtrain.config.defaults import Composer, merge
from evtrain.config.names import name_for
from evtrain.config.nodes import TARGET, descendants, notes_of, to_config
from evtrain.config.overrides import Override
from evtrain.errors import ConfigurationError, suggest

# Of a Python file's objects that are not plain data, such as its imports, only these belong.
PARTS = "model", "optimizer", "scheduler", "step", "val_step", "update", "train", "val", "test"
_MAX_PASSES = 5


def _content(path: Path, overrides: list[Override], parts: Collection[str]) -> tuple[Composer, Any]:
    options = [each for each in overrides if not each.value.startswith("{")]
    given = {each.key: each.value for each in options if not each.sign}
    added = [each for each in options if each.sign == "+" and _is_group(path.parent / each.key)]
    choices: dict[str, Any] = given
    for _ in range(_MAX_PASSES):  # a later file may override an earlier one's choice
        composer = Composer(path, choices, parts)
        content = composer.compose(path)
        for each in added:
            content = merge(content, composer.entry({each.key: each.value}, path))
        wanted = {group: option for group, (option, _) in composer.overridden.items()} | given
        if choices == (choices := wanted):
            break
    for group, (_, file) in composer.overridden.items():
        if group not in composer.groups:
            hint = suggest(group, composer.groups)
            raise ConfigurationError(f"{file}: defaults: no group {group!r} to override. {hint}")
    return composer, content


def _is_group(folder: Path) -> bool:
    return os.path.isdir(folder) and any(folder.glob("*.y*ml"))  # noqa: PTH112


def compose(
    path: str | os.PathLike[str], texts: Iterable[str], parts: Collection[str] = PARTS
) -> tuple[DictConfig, list[Override]]:
    """The files' content, and those overrides that did not choose among files."""
    if isinstance(texts, str):
        raise ConfigurationError(f"overrides must be a list, as in [{texts!r}].")
    path = Path(path).expanduser().resolve()
    with sources.naming(path):
        overrides = [Override.parse(text) for text in texts]
    sources.importable_from(path.parent)
    composer, content = _content(path, overrides, parts)
    if not content:
        raise ConfigurationError(f"{path} is empty: it sets no key.")
    content.pop("hydra", None)
    with sources.naming(path):
        config = to_config(content)
    for at, node in descendants(config):
        if at[-1:] == (TARGET,) and callable(target := node._value()):  # as it is once saved
            node._set_value(name_for(target) or target)
    composer.notes.origins[""] = str(path)
    vars(notes_of(config)).update(vars(composer.notes))
    chose = (each for each in overrides if each.key in composer.groups and each.sign != "~")
    used = {each for each in chose if not each.value.startswith("{")}
    return config, [each for each in overrides if each not in used]


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Any:
    """A YAML or Python file as an OmegaConf node, with `key=value` overrides. It may run code."""
    config, rest = compose(path, overrides)
    for override in rest:
        overriding.apply(config, override)
    return config
