"""The journal as Server-Sent Events. New records are read and framed once for all clients."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from pathlib import Path

import anyio

from evtrain.errors import JournalError
from evtrain.journal.reader import Reader, Record, latest_segment_seq

Names = frozenset[str] | None  # the types that a client wants; `None` for all

_POLL_S = 0.005
_IDLE_POLL_S = 0.025
_KEEP_ALIVE_S = 10.0
_RECENT_BYTES = 4 << 20


def _frames(records: list[Record], names: Names, since: int) -> bytes:
    return b"".join(
        b"id: %d\nevent: %b\ndata: %b\n\n" % (seq, name.encode("unicode_escape"), line)
        for name, seq, line in records
        if seq > since and (names is None or name in names)
    )


class _Batch:
    def __init__(self, records: list[Record], after_seq: int, last_seq: int) -> None:
        self.after_seq, self.last_seq = after_seq, last_seq
        self.size = sum(len(record.line) for record in records)
        self._records = records
        self._framed: dict[Names, bytes] = {}

    def frames(self, names: Names, since: int) -> bytes:
        if since > self.after_seq:
            return _frames(self._records, names, since)
        if names not in self._framed:
            self._framed[names] = _frames(self._records, names, since)
        return self._framed[names]


class Feed:
    """Nothing is queued for a client: it has a place, and one that falls behind reads the files."""

    def __init__(self, log_dir: Path, is_alive: Callable[[], bool]) -> None:
        self.streams = 0
        self.ended = self.killed = False
        self.turn = anyio.Lock()  # for long reads, so that live events wait for one at most
        self._log_dir, self._is_alive = log_dir, is_alive
        self._reader = Reader(log_dir, latest_segment_seq(log_dir))
        self._recent: deque[_Batch] = deque()
        self._recent_bytes = 0
        self._changed = anyio.Event()
        self._next_check = 0.0
        self._damage: JournalError | None = None

    @property
    def position(self) -> int:
        return self._reader.position

    async def follow(self) -> None:
        while True:
            with contextlib.suppress(OSError, JournalError):  # the first may pass
                self.poll()
            await anyio.sleep(_POLL_S if self.streams else _IDLE_POLL_S)

    def poll(self) -> None:
        if self._damage is None:
            try:
                return self._read_on()
            except JournalError as error:
                self._damage = error
                self._changed.set()
        raise self._damage.with_traceback(None)

    def _read_on(self) -> None:
        reader, start = self._reader, self.position
        checks = self.killed or time.monotonic() >= self._next_check
        gone = checks and not self._is_alive()  # before reading, or its last lines could be missed
        after_seq, fits = start, reader.new_fits
        while (records := reader.read()) is not None:
            if reader.new_fits != fits:  # it may have rolled recent records back
                self._recent, self._recent_bytes, fits = deque(), 0, reader.new_fits
            if records:
                self._keep(_Batch(records, after_seq, reader.position))
                after_seq = reader.position
        self.ended, self.killed = reader.ended, gone and not reader.ended
        if checks:
            self._next_check = time.monotonic() + 1.0
        if checks or reader.position != start:
            self._changed.set()
            self._changed = anyio.Event()

    def _keep(self, batch: _Batch) -> None:
        self._recent.append(batch)
        self._recent_bytes += batch.size
        while self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= self._recent.popleft().size

    def _recent_frames(self, names: Names, since: int) -> bytes:
        unseen = [*itertools.takewhile(lambda b: b.last_seq > since, reversed(self._recent))]
        return b"".join(batch.frames(names, since) for batch in reversed(unseen))

    async def reach(self, seq: int) -> None:
        self.poll()
        while self.position < seq:
            await anyio.sleep(_POLL_S)
            self.poll()

    async def stream(self, names: Names, since: int) -> AsyncGenerator[bytes]:
        """Frames for what follows `since`, until the journal ends."""
        spoke_at = time.monotonic()
        while since < self.position or not (self.ended or self.killed):
            if self._damage is not None:
                self.poll()
            if since >= self.position:
                await self._changed.wait()
            elif self._recent and since >= self._recent[0].after_seq:
                frames, since = self._recent_frames(names, since), self.position
                if frames:
                    yield frames
                    spoke_at = time.monotonic()
            else:
                reader, goal = Reader(self._log_dir, since), self.position
                while reader.position < goal:
                    async with self.turn:
                        records = reader.read()
                    if records is None:
                        break
                    yield _frames(records, names, since)
                since = max(reader.position, goal)
            if time.monotonic() - spoke_at >= _KEEP_ALIVE_S:
                yield b":\n\n"
                spoke_at = time.monotonic()
