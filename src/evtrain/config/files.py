"""`ev.load_config`: YAML and Python files, and the files that they build on."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from omegaconf import DictConfig, OmegaConf

from evtrain.config import overrides as overriding
from evtrain.config import secrets, yaml_text
from evtrain.config.lazy import join
from evtrain.config.names import name_for
from evtrain.config.nodes import TARGET, descendants, origins, to_config, unresolved
from evtrain.config.overrides import Override
from evtrain.config.python_files import run_file
from evtrain.errors import ConfigurationError, suggest

MAX_BYTES = 1 << 20
MAX_FILES = 100
SEARCH_PATH = "_path_"
SUFFIXES = ".yaml", ".yml", ".py"

_DATA = str, int, float, type(None), dict, list, tuple, PurePath
# Of a Python file's other objects, such as its imports, only these belong to the config.
_PARTS = "model", "optimizer", "scheduler", "step", "val_step", "update", "train", "val", "test"


def _merge(base: Any, top: Any) -> Any:
    if type(base) is dict and type(top) is dict:
        return base | {key: _merge(base.get(key), value) for key, value in top.items()}
    return base if base is not None and isinstance(top, str) and top == "???" else top


def _importable_from(folder: Path) -> None:
    if folder.is_dir() and str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


class _Composer:
    """Hydra's `defaults` list: other files, or one option from a folder of them."""

    def __init__(self, root: Path, choices: dict[str, str]) -> None:
        self._root = root
        self.choices = dict(choices)  # by group. Overrides come first, then `override` entries.
        self.groups: set[str] = set()
        self.origins: dict[str, str] = {}
        self.variables: set[str] = set()
        self._open: list[Path] = []
        self._files_read = 0

    def compose(self, path: Path, group: str = "", package: str = "", placed: bool = False) -> Any:
        if path in self._open:
            route = " -> ".join(each.name for each in (*self._open, path))
            raise ConfigurationError(f"{self._open[-1]}: defaults form a cycle: {route}.")
        self._files_read += 1
        if self._files_read > MAX_FILES:
            raise ConfigurationError(f"{self._open[0]}: it builds on more than {MAX_FILES} files.")
        self._open.append(path)
        text, content = self._read(path)
        if not placed and (header := re.match(r"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)", text)):
            package = header[1].replace("_group_", group.replace("/", ".")).removeprefix("_global_")
        for folder in content.pop(SEARCH_PATH, ()):
            _importable_from(path.parent / str(folder))
        entries = content.pop("defaults") if type(content.get("defaults")) is list else []
        for key in reversed([*filter(None, package.split("."))]):
            content = {key: content}
        for entry in entries:
            self._note_override(entry, group)
        merged: Any = {}
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                self._note_origins(content, "", path)
            merged = _merge(
                merged, content if entry == "_self_" else self._entry(entry, group, package)
            )
        self._open.pop()
        return merged

    def compose_with(self, path: Path, overrides: list[Override]) -> Any:
        """`+group=option` adds a file at the end."""
        content = self.compose(path)
        for _, sign, group, option in overrides:
            if sign == "+" and re.fullmatch(r"[\w/-]+", option):
                names = (self._root / group / f"{option}{suffix}" for suffix in SUFFIXES)
                if found := next((name for name in names if name.is_file()), None):
                    content = _merge(content, self.compose(found, group, group.replace("/", ".")))
                    self.groups.add(group)
        return content

    def _note_origins(self, content: Any, prefix: str, path: Path) -> None:
        for key, value in content.items() if type(content) is dict else ():
            self.origins[f"{prefix}{key}"] = str(path)
            self._note_origins(value, f"{prefix}{key}.", path)

    def _note_override(self, entry: Any, group: str) -> None:
        for key, option in entry.items() if type(entry) is dict else ():
            if str(key).startswith("override "):
                self.choices.setdefault(_within(group, key.split()[-1]), option)

    def _entry(self, entry: Any, group: str, package: str) -> Any:
        here = self._open[-1]
        options: Any
        if isinstance(entry, str):
            file, at, given = entry.partition("@")
            words, (name, _, options) = [], file.rpartition("/")
            name = name or "/" * file.startswith("/")
        elif type(entry) is dict and len(entry) == 1:
            ((key, options),) = entry.items()
            *words, last = str(key).split() or [""]
            name, at, given = last.partition("@")
            choice = _within(group, last)
            self.groups.add(choice)
            options = self.choices.get(choice, options)
        else:
            raise ConfigurationError(
                f"{here}: defaults: {entry!r} is not a file or `group: option`."
            )
        inner = _within(group, name)
        if "override" in words or inner.split("/")[0] == "hydra" or options in (None, "null"):
            return {}
        # A path such as ../base is another file for this same place, and not a group.
        below = given if at else "" if name.startswith(".") else name.strip("/").replace("/", ".")
        place = (
            below.removeprefix("_global_") if below.startswith("_global_") else f"{package}.{below}"
        )
        folder = self._root / inner
        merged: Any = {}
        for option in options if type(options) is list else [options]:
            names = (folder / f"{option}{suffix}" for suffix in ("", *SUFFIXES))
            if found := next((each for each in names if each.is_file()), None):
                part = self.compose(found.resolve(), inner, place.replace("_here_", ""), bool(at))
                merged = _merge(merged, part)
            elif "optional" not in words:
                known = [each.stem for each in folder.glob("*") if each.suffix in SUFFIXES]
                hint = suggest(option, known)
                raise ConfigurationError(f"{here}: defaults: {folder} has no {option!r}. {hint}")
        return merged

    def _read(self, path: Path) -> tuple[str, dict[Any, Any]]:
        if path.suffix not in (*SUFFIXES, ".json"):
            raise ConfigurationError(f"{path} is not a config: its name must end in .yaml or .py.")
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise ConfigurationError(
                    f"{path} is larger than the limit of {MAX_BYTES >> 20} MB."
                )
            text = "" if path.suffix == ".py" else data.decode("utf-8-sig")
        except OSError as error:
            raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError as error:
            raise ConfigurationError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
        content = self._run(path) if path.suffix == ".py" else yaml_text.parse(text, str(path))
        if not isinstance(content, dict | None):
            raise ConfigurationError(f"{path} must hold keys and values, as in `model: ...`.")
        return text, content or {}

    def _run(self, path: Path) -> Any:
        _importable_from(path.parent)
        module = run_file(path)
        root = module.__name__.partition(".")[0]
        for name, each in [*sys.modules.items()]:
            if name.startswith(f"{root}.") and (file := getattr(each, "__file__", None)):
                self.variables |= secrets.names_in(Path(file).read_text("latin-1"))
        with _naming(path):
            return unresolved(join({k: v for k, v in vars(module).items() if _is_part(k, v)}))


def _is_part(name: str, value: Any) -> bool:
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    is_data = isinstance(value, _DATA) or is_record or OmegaConf.is_config(value)
    return not name.startswith("_") and (
        is_data or (name in _PARTS and type(value) is not type(os))
    )


def _within(group: str, name: str) -> str:
    return name.strip("/") if name.startswith("/") else f"{group}/{name}".strip("/")


@contextlib.contextmanager
def _naming(path: Path) -> Any:
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f"{path}: {error}") from None


def compose(
    path: str | os.PathLike[str], texts: Iterable[str]
) -> tuple[DictConfig, list[Override]]:
    """The files' content, and those overrides that did not choose among files."""
    if isinstance(texts, str):
        raise ConfigurationError(f"overrides must be a list, as in [{texts!r}].")
    path = Path(path).expanduser().resolve()
    with _naming(path):
        overrides = [Override.parse(text) for text in texts]
    _importable_from(path.parent)
    choices, content = {each.key: each.value for each in overrides if not each.sign}, None
    while content is None:
        composer = _Composer(path.parent, choices)
        content = composer.compose_with(path, overrides)
        if composer.choices != choices:  # a later file has overridden an earlier one's choice
            choices, content = composer.choices, None
    content.pop("hydra", None)
    environment = secrets.Environment(composer.variables)
    with _naming(path):
        config = to_config(content)
    for at, node in descendants(config):
        if isinstance(value := node._value(), str):
            if (reference := environment.as_reference(value)) != value:
                node._set_value(reference)
        elif at[-1:] == (TARGET,) and callable(value):  # as it would be once saved
            node._set_value(name_for(value) or value)
    origins(config).update(composer.origins, **{"": str(path)})
    return config, [
        each for each in overrides if each.key not in composer.groups or each.sign == "~"
    ]


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Any:
    """A YAML or Python file as an OmegaConf node, with `key=value` overrides. It may run code."""
    config, rest = compose(path, overrides)
    for override in rest:
        overriding.apply(config, override)
    return config
