"""The subscriber that writes the journal."""

import contextlib
from pathlib import Path
from typing import Any

from evtrain.bus.routes import on
from evtrain.bus.subscriber import BUILT_IN_PATIENCE_S, Subscriber
from evtrain.errors import JournalError
from evtrain.events import UNRECORDED, Event, to_json
from evtrain.files import AppendFile
from evtrain.journal.segments import FOLDER, Header, Origin, Segment, Stamp, listing

SEGMENT_BYTES = 4 << 20
# A killed process may have shown events that it never wrote. Their numbers are not used again.
_SEQ_GAP_AFTER_A_KILL = 1_000_000


class _Last(Stamp):
    status: Any = None  # of an `AfterRun`


def _last_event(segment: Segment) -> _Last | None:
    for line in reversed(segment.read().split(b"\n")):
        with contextlib.suppress(ValueError):  # torn, damaged, or the header
            return _Last.model_validate_json(line)
    return None


class Journal(Subscriber):
    """One verb's part of a folder's journal. Making it only reads; `begin` writes."""

    patience_s = BUILT_IN_PATIENCE_S
    precedes_checkpoints = True

    def __init__(self, log_dir: Path, verb: str) -> None:
        self.log_dir = log_dir
        self.seq = 0  # the highest that has been used
        self._verb = verb
        self._number = 0
        self._last_fit: _Last | None = None
        self._uncompressed: list[Segment] = []
        try:
            self._look_back()
        except (JournalError, OSError) as error:
            raise JournalError(
                f"{str(error).removesuffix('.')}. To run here, move it away or set journal=False."
            ) from None

    def _look_back(self) -> None:
        for segment in listing(self.log_dir / FOLDER):
            self._number = self._number or segment.number
            self._uncompressed += [segment] if segment.path.exists() else []
            if (header := segment.header()) is None or (self.seq and header.verb != "fit"):
                continue
            last = _last_event(segment)
            gap = 0 if last and last.type == "after_run" else _SEQ_GAP_AFTER_A_KILL
            self.seq = self.seq or (last.seq if last else header.after_seq) + gap
            if header.verb == "fit" or self._verb != "fit":
                self._last_fit = last
                return

    def try_to_complete(self) -> None:
        """After its verb: write what a full disk held back, unless another has gone on since."""
        if self.is_behind and not Segment(self.log_dir / FOLDER, self._number + 1).exists():
            with contextlib.suppress(OSError):
                # If not even the file could be made, another may have taken its number.
                if self._file.written or not (self._segment.exists() and self._segment.read(0, 1)):
                    self._file.flush()

    @property
    def is_behind(self) -> bool:
        """Whether the latest write failed."""
        return self._file.failed

    def origin(self, epoch: int, iter: int, seq: int) -> Origin:
        """For a fit that goes on from these counters, which stood at `seq`."""
        last = self._last_fit
        has_ended = last and last.type == "after_run" and last.status != "failed"
        if last and has_ended and (last.epoch, last.iter) == (epoch, iter):
            seq = last.seq  # what followed its final save is not done again
        return Origin(iter=iter, seq=seq if iter else 0)

    def begin(self, seq: int, origin: Origin | None = None) -> None:
        self.seq = max(self.seq, seq)
        with contextlib.suppress(OSError):  # the header is kept, and the next write reports it
            self._next_segment(origin)

    def _next_segment(self, origin: Origin | None = None) -> None:
        self._number += 1
        self._segment = Segment(self.log_dir / FOLDER, self._number)
        self._file = AppendFile(self._segment.path)
        header = Header(verb=self._verb, after_seq=self.seq, origin=origin)
        self._file.append(header.model_dump_json().encode() + b"\n")
        self._file.flush()

    @on(Event, without=UNRECORDED)
    def record(self, event: Event) -> None:
        try:
            if self._file.written >= SEGMENT_BYTES:
                self._file.flush()  # readers take a segment to be whole once the next exists
                self._uncompressed.append(self._segment)
                self._next_segment()
        finally:
            self.seq = event.seq
            self._file.append(to_json(event) + b"\n")

    def caught_up(self) -> None:
        self._file.flush()
        while self._uncompressed:
            self._uncompressed.pop().compress()
