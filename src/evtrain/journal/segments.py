"""The journal's files. docs/journal.md describes them."""

import codecs
import gzip
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from evtrain.errors import JournalError, describe
from evtrain.files import replacing

FORMAT_VERSION = 1
FOLDER = "journal"
_MAX_HEADER_BYTES = 4096
_NAME = re.compile(r"((?:[1-9]\d*)?\d{6})\.jsonl(?:\.gz)?", re.ASCII)


class Origin(BaseModel):
    """The state that a fit goes on from: its batch count, and the last event that led to it."""

    iter: int
    seq: int


class Header(BaseModel):
    """A segment's first line. Only the first segment of a fit has an `origin`."""

    type: Literal["journal"] = "journal"
    format_version: int = FORMAT_VERSION
    verb: str
    after_seq: int
    origin: Origin | None = None


class Stamp(BaseModel):
    """What every event's line has. With this much, it can be read as an `UnknownEvent`."""

    type: str
    seq: int
    time: float = 0.0
    rank: int = 0
    epoch: int = 0
    iter: int = 0
    step: int = 0


def fields_of(line: bytes) -> dict[str, Any] | None:
    """The line's JSON object, unless it is torn or damaged."""
    try:
        fields = from_json(line.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return None
    return fields if type(fields) is dict else None


class Segment:
    """One numbered file, which is compressed once a later one exists."""

    def __init__(self, folder: Path, number: int) -> None:
        self.number = number
        self.path = folder / f"{number:06d}.jsonl"
        self._packed = folder / f"{number:06d}.jsonl.gz"
        self._unpacked: bytes | None = None

    def __str__(self) -> str:
        return str(self.path if self.path.exists() else self._packed)

    def exists(self) -> bool:
        return self.path.exists() or self._packed.exists()  # in the order that `compress` allows

    def read(self, offset: int = 0, size: int = -1) -> bytes:
        if self._unpacked is None:
            try:
                with self.path.open("rb") as file:
                    file.seek(offset)
                    return file.read(size)
            except FileNotFoundError:
                self._unpacked = self._unpack()
        return self._unpacked[offset : None if size < 0 else offset + size]

    def _unpack(self, size: int = -1) -> bytes:
        try:
            with gzip.open(self._packed) as file:
                return file.read(size)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise JournalError(f"{self} is damaged. {describe(error)}") from None

    def header(self) -> Header | None:
        """`None` if the writer has not got that far, or never did."""
        try:
            with self.path.open("rb") as file:
                start = file.read(_MAX_HEADER_BYTES)
        except FileNotFoundError:
            start = self._unpack(_MAX_HEADER_BYTES)
        line, newline, _ = start.partition(b"\n")
        fields = fields_of(line)
        if fields is None and not newline:
            return None
        version = (fields or {}).get("format_version")
        if type(version) is int and version > FORMAT_VERSION:
            raise JournalError(
                f"{self} has format version {version}, and this evtrain reads up to "
                f"{FORMAT_VERSION}. Upgrade evtrain."
            )
        try:
            return Header.model_validate(fields)
        except ValidationError:
            raise JournalError(f"{self} does not begin with a journal's header.") from None

    def compress(self) -> None:
        with replacing(self._packed) as file:
            file.write(gzip.compress(self.path.read_bytes(), compresslevel=1))
        self.path.unlink()


def listing(folder: Path) -> Iterator[Segment]:
    """The newest first."""
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208
    numbers = {int(match[1]) for match in map(_NAME.fullmatch, names) if match}
    return (Segment(folder, number) for number in sorted(numbers, reverse=True))
