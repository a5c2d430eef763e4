"""Reading a journal, also while it grows, without the steps that were rolled back."""

from pathlib import Path
from typing import NamedTuple

from evtrain import events
from evtrain.errors import JournalError
from evtrain.journal.segments import FOLDER, Origin, Segment, Stamp, fields_of, listing

_CHUNK_BYTES = 1 << 16  # larger batches outlive young collections and set off full ones

# These tell of the process and not of the training, so no resume undoes them.
_NEVER_UNDONE = events.type_names(
    events.BeforeRun,
    events.AfterRun,
    events.BeforeTrain,
    events.AfterTrain,
    events.CommandApplied,
    events.SubscriberFailed,
    events.Stalled,
)


class Record(NamedTuple):
    type: str
    seq: int
    line: bytes

    def event(self) -> events.Event:
        return events.read_event(self.type, self.line)


def _is_undone(stamp: Stamp, origin: Origin) -> bool:
    name, batches = stamp.type, stamp.iter
    if batches <= origin.iter and stamp.seq <= origin.seq:
        return False
    is_the_origins_own = name == "checkpoint_saved" and batches == origin.iter
    return name not in _NEVER_UNDONE and not is_the_origins_own


def has_journal(log_dir: Path) -> bool:
    return any(listing(log_dir / FOLDER))


def latest_segment_seq(log_dir: Path) -> int:
    headers = (segment.header() for segment in listing(log_dir / FOLDER))
    return next((header.after_seq for header in headers if header), 0)


class Reader:
    """The records after `since`. It holds no file open, so it needs no closing."""

    def __init__(self, log_dir: Path, since: int = 0) -> None:
        self.position = since  # no record up to this `seq` is still to come
        self.ended = False  # whether the last line read is an `AfterRun`
        self.new_fits = 0  # those that began after the reader was made
        self._last_seq = 0
        self._folder = log_dir / FOLDER
        self._ahead: list[tuple[Segment, Origin | None]] = []  # the next one last
        origin = None
        if not (segments := [*listing(self._folder)]):
            raise JournalError(
                f"{log_dir} has no journal. Name a run's own folder, such as runs/version_0."
            )
        self._newest = segments[0].number
        for segment in segments:
            header = segment.header()
            self._ahead.append((segment, origin if header and header.verb == "fit" else None))
            if header and header.after_seq < since:
                break
            # Fits that began after the origin are side branches: their own origin does not count.
            if header and header.origin and (origin is None or header.after_seq < origin.seq):
                batches = min(header.origin.iter, (origin or header.origin).iter)
                origin = Origin(iter=batches, seq=header.origin.seq)
        self._open(*self._ahead.pop())

    def _open(self, segment: Segment, origin: Origin | None) -> None:
        self._segment, self._origin = segment, origin
        self._offset, self._line_number, self._rest = 0, 0, b""
        self.ended = False

    def read(self) -> list[Record] | None:
        """The next few records, which may be none, or `None` at the journal's present end."""
        if (records := self._read_on()) is not None:
            return records
        if not self._ahead:
            following = Segment(self._folder, self._segment.number + 1)
            if following.exists():
                self._ahead.append((following, None))
                return []  # this segment may have grown before that one was made
            return None
        if self._ahead[-1][0].number != self._segment.number + 1:
            raise JournalError(f"The segment after {self._segment} is missing.")
        self._open(*self._ahead.pop())
        return []

    def _read_on(self) -> list[Record] | None:
        if chunk := self._segment.read(self._offset, _CHUNK_BYTES):
            self._offset += len(chunk)
            *lines, self._rest = (self._rest + chunk).split(b"\n")
        elif self._rest and fields_of(self._rest):  # whole but for its line end
            lines, self._rest = [self._rest], b""
        else:
            return None
        if lines and not self._line_number:
            header = self._segment.header()
            self.new_fits += bool(header and header.origin and self._segment.number > self._newest)
            self._line_number, lines = 1, lines[1:]
        return self._records(lines)

    def _records(self, lines: list[bytes]) -> list[Record]:
        records, origin = [], self._origin
        for line in lines:
            self._line_number += 1
            if not (line := line.strip()):
                continue
            try:
                stamp: Stamp = Stamp.__pydantic_validator__.validate_json(line)
            except ValueError:
                raise self._damage(f"is not an event: {line[:60]!r}. Remove that line") from None
            if (seq := stamp.seq) <= self._last_seq:  # or one wrong digit could hide all the rest
                raise self._damage(
                    f"has seq {seq}, and the event before it {self._last_seq}. Remove the wrong one"
                )
            self._last_seq, self.ended = seq, stamp.type == "after_run"
            if seq > self.position:
                self.position = seq
                if origin is None or not _is_undone(stamp, origin):
                    records.append(Record(stamp.type, seq, line))
        return records

    def _damage(self, what: str) -> JournalError:
        return JournalError(f"Line {self._line_number} of {self._segment} {what} to read the rest.")
