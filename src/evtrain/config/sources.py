"""One config file, as plain content."""

import ast
import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

from omegaconf import OmegaConf

from evtrain.config import yaml_text
from evtrain.config.lazy import join, shared
from evtrain.config.nodes import Notes, unresolved
from evtrain.config.python_files import run_file
from evtrain.config.secrets import variables_named
from evtrain.errors import ConfigurationError

MAX_BYTES = 1 << 20
SUFFIXES = ".yaml", ".yml", ".py"

_DATA = str, int, float, type(None), dict, list, tuple, PurePath


def importable_from(folder: Path) -> None:
    if folder.is_dir():
        with contextlib.suppress(ValueError):
            sys.path.remove(str(folder))
        sys.path.insert(0, str(folder))


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ConfigurationError as error:
        raise ConfigurationError(f"{path}: {error}") from None


def read(path: Path, parts: Collection[str], notes: Notes) -> tuple[str, dict[Any, Any]]:
    """Its text, if it is YAML, and its content. Of Python's objects, those named in `parts`."""
    if path.suffix.lower() not in (*SUFFIXES, ".json"):
        raise ConfigurationError(f"{path} is not a config: its name must end in .yaml or .py.")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigurationError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB.")
        text = "" if path.suffix.lower() == ".py" else data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigurationError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigurationError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if path.suffix.lower() == ".py":
        return text, _run(path, parts, notes)
    if not isinstance(content := yaml_text.parse(text, str(path)), dict | None):
        raise ConfigurationError(f"{path} must hold keys and values, as in `model: ...`.")
    return text, content or {}


def _run(path: Path, parts: Collection[str], notes: Notes) -> Any:
    importable_from(path.parent)
    before = dict(os.environ)
    module = run_file(path)
    package = module.__name__.partition(".")[0]
    modules = (each for name, each in [*sys.modules.items()] if name.startswith(f"{package}."))
    files = filter(None, (getattr(each, "__file__", None) for each in modules))
    syntax = [node for file in files for node in ast.walk(ast.parse(Path(file).read_bytes()))]
    texts = {x.value for x in syntax if isinstance(x, ast.Constant) and isinstance(x.value, str)}
    notes.environment |= {n for n in variables_named(texts) if before.get(n) == os.environ[n]}
    notes.read |= {x.id for x in syntax if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)}

    def belongs(name: str, value: Any) -> bool:
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
        is_data = isinstance(value, _DATA) or is_record or OmegaConf.is_config(value)
        is_part = name in parts and not isinstance(value, ModuleType | logging.Logger)
        return not name.startswith("_") and (is_data or is_part)

    with naming(path):
        return unresolved(shared(join({k: v for k, v in vars(module).items() if belongs(k, v)})))
