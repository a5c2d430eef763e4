"""Folders of checkpoints, on a disk or behind an fsspec URL.

On a disk, a rename commits a checkpoint. Elsewhere there may be none, so the manifest does:
it is written last and removed first, and a folder without one does not count.
"""

import contextlib
import itertools
import logging
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from upath import UPath

from evtrain.errors import CheckpointError, ConfigurationError, EvtrainError, describe, require
from evtrain.files import remove_if_possible

logger = logging.getLogger("evtrain")

MANIFEST, MODEL, TRAINED, STATE = "manifest.json", "model.pt", "trained.pt", "state.pt"
SET_ASIDE = "set-aside"

_LITTER = (".DS_Store", "._", ".nfs")  # left by file systems, not by people
_NAME = re.compile(r"step-(\d{8,})(?:\.(\d+))?")
_FILE = re.compile(r"trained\.pt|(model|state)(-\d+)?\.pt")
_LEFTOVER = re.compile(r"\.step-[\d.]+(-\w+)?\.(partial|old)")


def locate(where: Any) -> Path:
    """A `Path`, or for a URL a `UPath`, which has the same methods."""
    if not isinstance(where, str | os.PathLike | UPath) or where == "":
        raise ConfigurationError(f"Expected a path or a URL, got {where!r}.")
    if isinstance(where, UPath) or "://" in str(where):
        if str(where).startswith("s3://"):
            require("An s3:// URL", "s3", "s3fs")
        try:
            remote: Any = UPath(where)
            if remote.protocol not in ("", "file", "local"):
                if re.search(r"[*?[]", remote.path):
                    raise ValueError("fsspec would read its *, ? or [ as a pattern.")
                remote.fs  # noqa: B018  # imports the driver, which may be missing
                return remote  # type: ignore[no-any-return]
        except (ImportError, ValueError) as error:
            raise ConfigurationError(f"Cannot use the URL {where}: {error}") from error
        where = remote.path
    return Path(where).expanduser().absolute()


def is_local(path: Path) -> bool:
    return not isinstance(path, UPath)


def piece_of(file: str, rank: int) -> str:
    """The file that holds one rank's pieces of the sharded tensors in `file`."""
    return file.replace(".", f"-{rank:05d}.")


def is_data_file(name: str) -> bool:
    return _FILE.fullmatch(name) is not None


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


def check_writable(directory: Path, check_seen: Callable[[Path], object]) -> None:
    """Better to fail now than at the first save."""
    with reaching(directory):
        _make(directory)
        probe = directory / f".probe-{uuid.uuid4().hex[:8]}"
        try:
            probe.write_bytes(b"evtrain")
            check_seen(probe)
        except BaseException:
            remove_if_possible(probe)
            raise
        probe.unlink()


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
            with contextlib.suppress(Exception):  # `make_ready` gets it next time
                _remove(destination)
            raise
        return
    staging = _hidden(destination, "partial")
    staging.mkdir(parents=True)
    try:
        yield staging
        _sync(staging)
        rename(staging, destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _hidden(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}-{uuid.uuid4().hex[:8]}.{suffix}")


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


def _remove(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # the user may have moved it away
        if isinstance(folder, UPath):
            (folder / MANIFEST).unlink(missing_ok=True)
            folder.fs.rm(folder.path, recursive=True)
        elif folder.is_symlink():
            folder.unlink()
        else:
            shutil.rmtree(folder.rename(_hidden(folder, "old")))


def discard(folder: Path) -> bool:
    """Remove a checkpoint if that can be done. The run goes on either way."""
    try:
        if not _is_ours(folder):
            raise PermissionError("it holds other files too")
        if is_local(folder) and folder.exists() and not folder.stat().st_mode & stat.S_IWUSR:
            raise PermissionError("it is read-only")
        _remove(folder)
    except OSError as error:
        logger.warning("The old checkpoint %s is not removed: %s.", folder, error)
        return False
    return True


def set_aside(folder: Path) -> Path:
    """Move a checkpoint out of the run's way, to where nothing removes it."""
    names = itertools.chain([folder.name], (f"{folder.name}-{n}" for n in itertools.count(2)))
    targets = (folder.parent / SET_ASIDE / name for name in names)
    target = next(each for each in targets if not each.exists())
    if isinstance(folder, UPath):
        _make(target)
        for file in sorted(children(folder), key=lambda file: file.name == MANIFEST):
            folder.fs.mv(f"{folder.path}/{file.name}", f"{target.path}/{file.name}")
        _remove(folder)
    else:
        _make(target.parent)
        folder.rename(target)
    return target


def make_ready(directory: Path, committed: set[str]) -> None:
    """Before a run's first save. Removes what a killed writer left."""
    if is_local(directory) and not committed:  # the folder is new itself
        with contextlib.suppress(PermissionError):
            _sync(directory.parent)
    for path in children(directory):
        if _LEFTOVER.fullmatch(path.name) and is_local(path):
            shutil.rmtree(path, ignore_errors=True)
        elif _NAME.fullmatch(path.name) and path.name not in committed:
            discard(path)


def _is_ours(folder: Path) -> bool:
    names = {file.name for file in children(folder) if not file.name.startswith(_LITTER)}
    return all(map(is_data_file, names - {MANIFEST}))
