"""The curves as a table."""

import contextlib
import csv
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from evtrain import events
from evtrain.errors import ConfigurationError
from evtrain.files import AppendFile
from evtrain.subscribers.trackers.batching import BatchingTracker, Row
from evtrain.values import local_only

_AXES = ["step", "time"]
_Filter = Callable[[float, Iterator[str]], bool]  # given a row's step and its filled columns


def _heading(name: str) -> str:
    """A text that no spreadsheet evaluates, and that no other name has."""
    is_marked = name.lstrip(" ").startswith(tuple("=+-@\t\r\n'")) or name in _AXES
    return f"'{name}" if is_marked else name


def _line(cells: Iterable[str]) -> str:
    # Before Python 3.13, `csv.writer` leaves a CR unquoted where lines end in LF.
    quoted = (c if {*c}.isdisjoint(',"\r\n') else '"' + c.replace('"', '""') + '"' for c in cells)
    return ",".join(quoted) + "\n"


def _records(path: Path) -> Iterator[list[str]]:
    """The header and the whole rows."""

    def whole(lines: Iterable[str]) -> Iterator[str]:
        previous = ""
        for line in lines:
            # A spreadsheet ends lines in CRLF, and may leave the last one open. A kill tore ours.
            if line.endswith(("\n", "\r")) or not previous or previous.endswith("\r\n"):
                yield line
            previous = line

    if path.exists():
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from filter(any, csv.reader(whole(file)))


def _ends_as_written(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(-2, os.SEEK_END)
        return re.fullmatch(rb"[^\r]\n", file.read()) is not None
    return False


class CSVLogger(BatchingTracker):
    """Writes the scalars to `path`, by default `metrics.csv` in the run's folder."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self._given = None if path is None else Path(local_only(path)).expanduser().resolve()
        if self._given and self._given.is_dir():
            raise ConfigurationError(f"CSVLogger needs a file's path, but {path} is a folder.")
        self.path = self._given
        self._file: AppendFile | None = None
        self._headings: list[str] = []
        self._columns: dict[str, int] = {}  # by name, for those seen in this verb
        self._resumed_at: int | None = None

    def _open(self, event: events.BeforeRun) -> None:
        self._file, self._columns, is_fit = None, {}, event.verb == "fit"
        if self._given is None and event.log_dir:
            self.path = Path(event.log_dir, "metrics.csv")
        # Without the TensorBoard logger and the journal, only a fit has a folder.
        if self.path is None or (is_fit and not (self._given or event.log_dir)):
            raise ConfigurationError(
                "This run has no folder for metrics.csv. Pass a path, as in "
                'ev.CSVLogger("metrics.csv"), or leave the journal on.'
            )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._resumed_at = event.step if is_fit else None
        last_step = event.step if is_fit else math.inf
        try:
            self._headings = next(_records(self.path), _AXES)
            if self._headings[:2] != _AXES:
                raise ValueError("its first columns are not step and time")
            if is_fit or not _ends_as_written(self.path):
                self._rewrite(self.path, [], lambda step, _: step <= last_step)
        except (ValueError, csv.Error) as error:
            raise ConfigurationError(
                f"Cannot add to {self.path}: {error}. Save it as UTF-8 with commas, or move it."
            ) from error
        self._file = AppendFile(self.path)

    def _write(self, rows: list[Row]) -> None:
        if self._file is None:
            return
        self._file.flush()  # what a failure left, which has the columns of that time
        self._make_room(self._file.path, rows)
        lines = []
        for step, time, scalars in rows:
            cells = [str(step), f"{time:.3f}"] + [""] * (len(self._headings) - 2)
            for name, value in scalars.items():
                cells[self._columns[name]] = repr(value)
            lines.append(",".join(cells) + "\n")
        rows.clear()  # from here on the file's buffer has them, should this call be repeated
        self._file.append("".join(lines).encode())
        self._file.flush()

    def _make_room(self, path: Path, rows: list[Row]) -> None:
        """One pass over the file for all of a batch's new names, and none if there are none."""
        names = {n: _heading(n) for row in rows for n in row.scalars if n not in self._columns}
        added = [heading for heading in names.values() if heading not in self._headings]
        # A validation that followed the checkpoint at its step is run again.
        at_start = (name for row in rows if row.step == self._resumed_at for name in row.scalars)
        again = {names[name] for name in at_start if name in names}
        if added or again:
            self._rewrite(path, added, lambda s, c: s != self._resumed_at or again.isdisjoint(c))
        self._columns |= {name: self._headings.index(heading) for name, heading in names.items()}

    def _rewrite(self, path: Path, added: list[str], keeps: _Filter) -> None:
        headings, draft = self._headings + added, path.with_name(f".{path.name}.new")
        records = _records(path)
        next(records, None)
        # Excel reads accents only after a BOM, which plain readers would put into the first name.
        encoding = "utf-8" if "".join(headings).isascii() else "utf-8-sig"
        try:
            with draft.open("w", encoding=encoding, newline="") as file:
                file.write(_line(headings))
                writer = csv.writer(file, lineterminator="\n")
                for cells in records:
                    if keeps(float(cells[0]), itertools.compress(headings, cells)):
                        writer.writerow(cells + [""] * (len(headings) - len(cells)))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self._headings = headings
