"""Files in a run's folder: logs that grow a batch at a time, and the lock."""

from pathlib import Path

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
