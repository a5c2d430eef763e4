"""Folders of checkpoints, on a disk or behind an fsspec URL.

On a disk, a rename commits a checkpoint. Elsewhere there may be none, so the manifest does:
it is written last and removed first, and a folder without one does not count.
"""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upath import UPath

from evtrain.errors import CheckpointError, ConfigurationError, EvtrainError, describe

MANIFEST = "manifest.json"
SET_ASIDE = "set-aside"

_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_LEFTOVER = re.compile(r"\.step-[\d.]+\.(partial|old)")
_FILES = {"model.pt", "trained.pt", "state.pt"}


def locate(where: Any) -> Path:
    """A `Path`, or for a URL a `UPath`, which has the same methods."""
    if not isinstance(where, str | os.PathLike | UPath) or where == "":
        raise ConfigurationError(f"Expected a path or a URL, got {where!r}.")
    if isinstance(where, UPath) or "://" in str(where):
        try:
            remote: Any = UPath(where)
            if remote.protocol not in ("", "file", "local"):
                remote.fs  # noqa: B018  # imports the driver, which may be missing
                return remote  # type: ignore[no-any-return]
        except (ImportError, ValueError) as error:
            raise ConfigurationError(f"Cannot use the URL {where}: {error}") from error
        where = remote.path
    return Path(where).expanduser().absolute()


def is_local(path: Path) -> bool:
    return not isinstance(path, UPath)


def name_for(step: int, revision: int = 0) -> str:
    return f"step-{step:08d}" + (f".{revision}" if revision else "")


def order(path: Path) -> tuple[int, int]:
    """The step and the revision in a checkpoint's name."""
    match = _NAME.fullmatch(path.name)
    assert match is not None
    return int(match[1]), int(match[2] or 0)


@contextlib.contextmanager
def reaching(place: Path) -> Iterator[None]:
    """Each driver has errors of its own."""
    try:
        yield
    except EvtrainError:
        raise
    except Exception as error:
        raise CheckpointError(f"Could not reach {place}. {describe(error)}") from error


def children(directory: Path) -> list[Path]:
    if isinstance(directory, UPath):
        directory.fs.invalidate_cache()
    try:
        return list(directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def listing(directory: Path) -> list[Path]:
    """The committed checkpoints, oldest first."""
    with reaching(directory):
        if isinstance(directory, UPath):
            directory.fs.invalidate_cache()
            found = [path.parent for path in directory.glob(f"step-*/{MANIFEST}")]
        else:
            found = children(directory)
    return sorted((path for path in found if _NAME.fullmatch(path.name)), key=order)


def check_writable(directory: Path) -> None:
    """Better to fail now than at the first save."""
    if not is_local(directory):
        with reaching(directory):
            _make(directory)
            (directory / ".probe").write_bytes(b"evtrain")
            (directory / ".probe").unlink()


def _make(folder: Path) -> None:
    from upath.implementations.cloud import CloudPath

    if not isinstance(folder, CloudPath):  # it has no folders, and would make a misspelt bucket
        folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def committing(destination: Path) -> Iterator[Path]:
    """Gives the folder to fill. Afterwards `destination` is whole, or is not there."""
    if not is_local(destination):
        _make(destination)
        try:
            yield destination
        except BaseException:
            with contextlib.suppress(Exception):  # the next sweep gets it
                remove(destination)
            raise
        return
    staging = destination.with_name(f".{destination.name}.partial")
    if not destination.parent.exists():
        destination.parent.mkdir(parents=True)
        _sync(destination.parent.parent)
    staging.mkdir()
    try:
        yield staging
        _sync(staging)
        rename(staging, destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def rename(folder: Path, destination: Path) -> None:
    folder.rename(destination)
    _sync(destination.parent)


def _sync(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # the user may have moved it away
        if isinstance(folder, UPath):
            (folder / MANIFEST).unlink(missing_ok=True)
            folder.fs.rm(folder.path, recursive=True)
        elif folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")))


def set_aside(folder: Path) -> Path:
    """Move a checkpoint out of the run's way, to where nothing removes it."""
    names = itertools.chain([folder.name], (f"{folder.name}-{n}" for n in itertools.count(2)))
    targets = (folder.parent / SET_ASIDE / name for name in names)
    target = next(each for each in targets if not each.exists())
    if isinstance(folder, UPath):
        _make(target)
        for file in sorted(children(folder), key=lambda file: file.name == MANIFEST):
            folder.fs.mv(f"{folder.path}/{file.name}", f"{target.path}/{file.name}")
        remove(folder)
    else:
        _make(target.parent)
        folder.rename(target)
    return target


def sweep(directory: Path) -> None:
    """Remove what a killed writer left."""
    committed = {path.name for path in listing(directory)}
    for path in children(directory):
        if _LEFTOVER.fullmatch(path.name) and is_local(path):
            shutil.rmtree(path)
        elif _NAME.fullmatch(path.name) and path.name not in committed and _is_ours(path):
            remove(path)


def _is_ours(folder: Path) -> bool:
    return {file.name for file in children(folder)} <= _FILES
