"""A mailbox's overflow on disk."""

import logging
import pickle
import tempfile
import threading
from typing import IO, NamedTuple

from evtrain.errors import describe
from evtrain.events import Event

logger = logging.getLogger("evtrain")


class Extent(NamedTuple):
    offset: int
    size: int


class SpillFile:
    """Batches of events in a nameless file that only this process can read.

    The file exists only while something in it is unread.
    """

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._file: IO[bytes] | None = None
        self._end = 0
        self._unread = 0
        self._warned = False
        self._lock = threading.Lock()

    def write(self, events: list[Event]) -> Extent | None:
        """Store `events`, or return `None` if they have to stay in memory."""
        try:
            data = pickle.dumps(events, pickle.HIGHEST_PROTOCOL)
            with self._lock:
                if self._file is None:
                    # Unbuffered, so that a forked loader worker inherits nothing to write.
                    self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                self._file.seek(self._end)
                if self._file.write(data) != len(data):
                    raise OSError("the disk is full")
                self._end += len(data)
                self._unread += 1
                return Extent(self._end - len(data), len(data))
        except Exception as error:  # a full disk, or an event class that pickle cannot name
            if not self._warned:
                self._warned = True
                logger.warning(
                    "%s's backlog stays in memory: it cannot go to disk (%s).",
                    self._owner,
                    describe(error),
                )
            return None

    def read(self, extent: Extent) -> list[Event]:
        with self._lock:
            if self._file is None:  # closed meanwhile
                return []
            self._file.seek(extent.offset)
            data = self._file.read(extent.size)
            self._unread -= 1
            if not self._unread:
                self._close()
        events: list[Event] = pickle.loads(data)
        return events

    def close(self) -> None:
        with self._lock:
            self._close()

    def __del__(self) -> None:
        self._close()  # a stream that nobody read to its end

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._end, self._unread = None, 0, 0
