"""Logs that grow a batch at a time."""

from pathlib import Path

_MAX_BUFFER_BYTES = 1 << 20


class AppendFile:
    """The file is open only while a batch is written, so no handle is left to leak or fork."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.written = 0
        self._buffer = bytearray()

    def append(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= _MAX_BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        """Write what is buffered. After a failure the next call goes on from the same byte."""
        if not self._buffer:
            return
        with self.path.open("ab", buffering=0) as file:
            while self._buffer:
                count = file.write(self._buffer)
                del self._buffer[:count]
                self.written += count
