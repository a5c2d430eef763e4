"""Bars that suit where they are shown, and that share a terminal with `print` and logging."""

import io
import os
import re
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, TextIO

from tqdm import tqdm

from evtrain.bus.stdio import swap_stream

if TYPE_CHECKING:
    Tqdm = tqdm[Any]
else:
    Tqdm = tqdm

_LINE_EVERY_S = 10.0
_FRAME_AT_LEAST_EVERY_S = 0.5

_lock = threading.RLock()


class _Bar(Tqdm):
    """It is drawn by `draw_bars`: of the frames for a round of events, one would be seen."""

    is_stale = False
    _overdue_at = 0.0
    monitor_interval = 0  # tqdm's monitor is a thread that never ends
    _lock = _lock  # and its own lock is a semaphore, which may start a helper process

    def refresh(self, nolock: bool = False, lock_args: Any = None) -> None:
        self.is_stale = True
        if time.monotonic() >= _Bar._overdue_at:  # its subscriber may never catch up
            self.draw()

    def draw(self) -> None:
        self.is_stale, _Bar._overdue_at = False, time.monotonic() + _FRAME_AT_LEAST_EVERY_S
        super().refresh()


def _open_bars() -> list[_Bar]:
    bars: list[Tqdm] = list(_Bar._instances)  # type: ignore[attr-defined]
    return [bar for bar in bars if isinstance(bar, _Bar) and hasattr(bar, "start_t")]


def draw_bars() -> None:
    with _lock:
        for bar in _open_bars():
            if bar.is_stale:
                bar.draw()


class _LineBar(_Bar):
    """For pipes and log files: a timed line now and then, and one at the end."""

    def __init__(self, stream: TextIO, **options: Any) -> None:
        self._stream = stream
        self._due = time.monotonic() + _LINE_EVERY_S
        super().__init__(file=io.StringIO(), ncols=0, position=0, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        now, closing = time.monotonic(), self.disable
        if msg is None and (closing or now >= self._due):
            self._due = now + _LINE_EVERY_S
            self._stream.write(f"{time.strftime('%H:%M:%S')} {self}\n")
            self._stream.flush()


def _is_notebook(stream: object) -> bool:
    return type(stream).__module__.startswith("ipykernel")


def make_bar(description: str, nested: bool) -> Tqdm:
    """A bar on stderr. A `nested` one stands below another and goes when it is done."""
    stream = sys.stderr.stream if isinstance(sys.stderr, _AboveBars) else sys.stderr
    # `miniters=1`: without tqdm's monitor, a bar tuned to fast batches would freeze on slow ones.
    options: dict[str, Any] = {"desc": description, "leave": not nested, "miniters": 1}
    if _is_notebook(stream):
        # A notebook follows carriage returns but cannot move up a line.
        return _Bar(file=io.StringIO() if nested else stream, position=0, ncols=100, **options)
    if stream is not None and stream.isatty():
        return _Bar(file=stream, dynamic_ncols=True, **options)
    return _LineBar(stream or io.StringIO(), **options)


class _AboveBars:
    """A terminal stream that writes whole lines above the bars."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self._unfinished = ""

    def write(self, text: str) -> int:
        with _lock:
            lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
            if newline:
                self._write_above(lines + newline)
            # With cursor movements it is someone else's bar, which no newline must follow.
            if re.search(r"\r|\x1b\[\d*[A-D]", self._unfinished) or not _open_bars():
                self.release()
        return len(text)

    def flush(self) -> None:
        with _lock:
            if self._unfinished:  # a prompt, perhaps: it gets a line of its own
                self.write("\n")
            self.stream.flush()

    def release(self) -> None:
        self.stream.write(self._unfinished)
        self._unfinished = ""

    def _write_above(self, lines: str) -> None:
        bars = _open_bars()
        for bar in bars:
            bar.clear(nolock=True)
            bar.fp.flush()
        self.stream.write(lines)
        self.stream.flush()
        for bar in bars:
            bar.draw()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class SharedTerminal:
    """While it is open, stdout, stderr and logging handlers on a terminal write above bars."""

    def __init__(self) -> None:
        self._wrappers = {
            name: _AboveBars(stream)
            for name in ("stdout", "stderr")
            if isinstance(stream := getattr(sys, name), io.TextIOWrapper) and stream.isatty()
        }
        if _is_notebook(sys.stderr):  # which shows stdout apart from the bars
            self._wrappers["stderr"] = _AboveBars(sys.stderr)
        for name, wrapper in self._wrappers.items():
            swap_stream(name, wrapper.stream, wrapper)

    def close(self) -> None:
        with _lock:
            for name, wrapper in self._wrappers.items():
                swap_stream(name, wrapper, wrapper.stream)
                wrapper.release()


def _renew_lock() -> None:
    """A forked worker must not wait for a lock that the bars' thread held, or draw our bars."""
    global _lock
    _lock = _Bar._lock = threading.RLock()
    for bar in list(_Bar._instances):  # type: ignore[attr-defined]
        bar.disable = bar.disable or isinstance(bar, _Bar)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
