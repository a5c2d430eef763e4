"""Running a Python config, whose relative imports name other config files."""

import contextlib
import importlib
import itertools
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from evtrain.errors import ConfigurationError, describe

PACKAGE = "_evtrain_config_"

_numbers = itertools.count()
_latest: dict[str, ModuleType] = {}  # by file


@contextlib.contextmanager
def _no_bytecode() -> Iterator[None]:
    """It would miss an edit of the same length within the same second."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _module(name: str, **attributes: object) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(attributes)
    return module


def run_file(path: Path) -> ModuleType:
    """Each run has packages of its own, so the files that it builds on are run afresh too."""
    package = root = f"{PACKAGE}{next(_numbers)}"
    for folder in reversed(path.parents):
        package += f".{folder.name.replace('.', '_')}" if folder.name else ""
        _module(package, __path__=[str(folder)])
    name = f"{package}.{path.stem.replace('.', '_')}"
    module = _module(name, __file__=str(path), __package__=package)
    importlib.invalidate_caches()
    try:
        with _no_bytecode():
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        text = describe(error).replace(f"{package}.", "")
        raise ConfigurationError(f"{path}{''.join(where[-1:])}: {text}") from error
    ours = (each for name, each in [*sys.modules.items()] if name.startswith(f"{root}."))
    _latest.update({each.__file__: each for each in ours if getattr(each, "__file__", None)})  # type: ignore[misc]
    return module


def module_at(path: Path) -> ModuleType:
    return _latest.get(str(path)) or run_file(path)
