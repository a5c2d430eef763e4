"""The files of one checkpoint. docs/checkpoint-format.md describes them."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from evtrain.checkpoint import codec
from evtrain.checkpoint.places import MANIFEST, MODEL, STATE, is_data_file, is_local
from evtrain.errors import CheckpointError, DamagedCheckpointError, describe
from evtrain.loop.monitor import Mode, rank
from evtrain.values import Float

FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 16 << 20
_BLOCK_BYTES = 8 << 20

Writer = Callable[[IO[bytes]], object]


class FileEntry(BaseModel):
    bytes: int
    sha256: str


class Score(BaseModel):
    monitor: str
    mode: Mode
    value: float

    @property
    def rank(self) -> float:
        return rank(self.value, self.mode)


class Manifest(BaseModel):
    format: Literal["evtrain"] = "evtrain"
    format_version: int = FORMAT_VERSION
    run_id: str = ""
    epoch: NonNegativeInt
    iter: NonNegativeInt
    step: NonNegativeInt
    world_size: PositiveInt = 1
    seq: NonNegativeInt = 0  # of the last event before the snapshot
    metrics: dict[str, Float]
    score: Score | None = None
    permanent: bool = False
    left_out: list[str] = []
    files: dict[str, FileEntry] = {}
    sha256: str = ""

    @property
    def weights(self) -> list[FileEntry]:
        return [entry for name, entry in sorted(self.files.items()) if name.startswith("model")]


def _checksum(fields: dict[str, Any]) -> str:
    """Of the values and not the text, so that other line ends do not count as damage."""
    text = json.dumps({**fields, "sha256": ""}, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


class _Hashing:
    """Hashes what is written through it, and gives up when the save is abandoned."""

    def __init__(self, file: IO[bytes], abandoned: threading.Event) -> None:
        self.size, self.hash = 0, hashlib.sha256()
        self.flush = file.flush
        self._file, self._abandoned = file, abandoned

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _BLOCK_BYTES):
            if self._abandoned.is_set():
                raise InterruptedError("the save was abandoned")
            self.hash.update(block := view[start : start + _BLOCK_BYTES])
            self._file.write(block)
        self.size += len(view)
        return len(view)


def saver_of(content: Any) -> Writer:
    def save(file: IO[bytes]) -> None:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # On a failed write torch raises again as it closes the archive, hiding the cause.
            raise (error.__context__ or error) from None

    return save


def write(path: Path, writer: Writer, abandoned: threading.Event) -> FileEntry:
    with path.open("wb") as file:
        hashing: Any = _Hashing(file, abandoned)
        writer(hashing)
        if is_local(path):
            file.flush()
            os.fsync(file.fileno())
    return FileEntry(bytes=hashing.size, sha256=hashing.hash.hexdigest())


def write_all(
    writers: Mapping[str, Writer], abandoned: threading.Event, folder: Path
) -> dict[str, FileEntry]:
    return {name: write(folder / name, each, abandoned) for name, each in writers.items()}


def seal(folder: Path, manifest: Manifest, abandoned: threading.Event) -> Manifest:
    """Write the manifest, once the files are there. Returns it with its own checksum."""
    fields = manifest.model_dump(mode="json")
    fields["sha256"] = _checksum(fields)
    text = json.dumps(fields, indent=2).encode()
    write(folder / MANIFEST, lambda file: file.write(text), abandoned)
    return Manifest.model_validate(fields)


@dataclass(frozen=True)
class Saved:
    """A checkpoint whose manifest has been read and checked."""

    path: Path
    manifest: Manifest

    @property
    def rank(self) -> float:
        return self.manifest.score.rank if self.manifest.score else math.inf

    def check_sizes(self) -> None:
        """Finds a lost or truncated file without reading any."""
        for name, entry in self.manifest.files.items():
            with _opened(self.path, name) as file:
                self._check_size(name, entry, file)

    def _check_size(self, name: str, entry: FileEntry, file: IO[bytes]) -> None:
        if (size := file.seek(0, os.SEEK_END)) != entry.bytes:
            fault = "is truncated" if size < entry.bytes else "has grown"
            raise _damage(self.path, f"{name} {fault}, to {size:,} of {entry.bytes:,} bytes")

    @classmethod
    def at(cls, path: Path) -> "Saved":
        with _opened(path, MANIFEST) as file:
            text = file.read(MAX_MANIFEST_BYTES + 1)
        if len(text) > MAX_MANIFEST_BYTES:
            raise _damage(path, f"{MANIFEST} is larger than {MAX_MANIFEST_BYTES >> 20} MB")
        try:
            fields = json.loads(text)
            checksum = _checksum(fields) if isinstance(fields, dict) else None
        except (ValueError, RecursionError) as error:
            raise _damage(path, f"{MANIFEST} is not JSON ({error})") from None
        if not isinstance(fields, dict) or fields.get("format") != "evtrain":
            raise DamagedCheckpointError(
                f"{path} is not an evtrain checkpoint: its {MANIFEST} is another program's, or is "
                "damaged."
            )
        version = fields.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has the newer format version {version}, and this evtrain reads up to "
                f"{FORMAT_VERSION}. Upgrade evtrain."
            )
        if fields.get("sha256") != checksum:
            raise _damage(path, f"{MANIFEST} does not match its checksum")
        try:
            manifest = Manifest.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise _damage(path, f"{MANIFEST} has a wrong {field}: {first['msg']}") from None
        for name in itertools.filterfalse(is_data_file, manifest.files):
            raise _damage(path, f"{MANIFEST} lists {name!r}, which is no file of a checkpoint")
        if not {MODEL, STATE} <= manifest.files.keys():
            raise _damage(path, f"{MANIFEST} does not list {MODEL} and {STATE}")
        return cls(path, manifest)

    @contextlib.contextmanager
    def _verified(self, name: str) -> Iterator[IO[bytes]]:
        entry = self.manifest.files[name]
        with contextlib.ExitStack() as scope:
            file: Any = scope.enter_context(_opened(self.path, name))
            if not is_local(self.path):  # or it would be fetched twice
                remote, file = file, scope.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(remote, file, _BLOCK_BYTES)
            self._check_size(name, entry, file)
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != entry.sha256:
                raise _damage(self.path, f"{name} does not match its checksum")
            file.seek(0)
            yield file

    def load(self, name: str, device: torch.device | None = None, mapped: bool = False) -> Any:
        """The contents of one file, or nothing for one that this checkpoint does not have.

        `mapped` tensors take no memory of their own, but hold the file open: only copy from them.
        """
        if name not in self.manifest.files:
            return {}
        with self._verified(name) as file:
            # Torch maps only by name. This one, Linux's, is sure to be of the verified file.
            alias = Path(f"/proc/self/fd/{file.fileno()}")
            mapped = mapped and alias.exists()
            source = alias if mapped else file
            content = torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
            return codec.decode(content, device or torch.device("cpu"))

    def copier_of(self, name: str) -> Writer:
        def copy(target: IO[bytes]) -> None:
            with self._verified(name) as file:
                shutil.copyfileobj(file, target, _BLOCK_BYTES)

        return copy


@contextlib.contextmanager
def _opened(folder: Path, name: str) -> Iterator[IO[bytes]]:
    """A file that is missing is damage. A network or a permission that fails is not."""
    try:
        with (folder / name).open("rb") as file:
            yield file
    except (FileNotFoundError, NotADirectoryError):
        raise _damage(folder, f"{name} is missing") from None
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"Could not read {folder / name}. {describe(error)}") from error


def _damage(path: Path, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {path} is damaged: {problem}.")
