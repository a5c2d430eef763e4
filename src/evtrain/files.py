"""Files in a run's folder: logs that grow a batch at a time, whole files, and the lock."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

LOCK = ".lock"
_MAX_BUFFER_BYTES = 1 << 20


def is_in_use(log_dir: Path) -> bool:
    """Whether a verb is running there. Looking holds the lock for an instant."""
    import fcntl

    try:
        with (log_dir / LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def remove_if_possible(path: Path) -> None:
    """For tidying up, which must not add an error of its own on a disk that has gone bad."""
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Afterwards `path` is whole, or is as it was. A failure leaves no other file."""
    staged = path.with_name(f".{path.name}-{uuid.uuid4().hex[:8]}.partial")  # ranks may race
    try:
        with open(staged, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    finally:
        remove_if_possible(staged)


class AppendFile:
    """The file is open only while a batch is written, so no handle is left to leak or fork."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.written = 0
        self.failed = False
        self._buffer = bytearray()

    def append(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= _MAX_BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write what is buffered. After a failure the next call goes on from the same byte."""
        if not self._buffer:
            return
        try:
            if not self.written:
                self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                while self._buffer:
                    count = file.write(self._buffer)
                    del self._buffer[:count]
                    self.written += count
        finally:
            self.failed = bool(self._buffer)
