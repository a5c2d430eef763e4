"""Holding a signal back until the fit has finished its step and saved."""

import contextlib
import functools
import mmap
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data._utils import signal_handling

from evtrain.bus.forks import STOPS, reset_signals_in_children
from evtrain.commands import Command, Stop


class _Claim(NamedTuple):
    previous: Any
    holders: list["Signals"]  # several `afit`s can share a process


_claims: dict[int, _Claim] = {}


@functools.cache
def _fitting(pid: int) -> mmap.mmap:
    """Whether that process has claims, in a byte that the workers it forks can see."""
    return mmap.mmap(-1, 1)


class Signals:
    """What one fit has been sent. Python runs handlers on the main thread only."""

    def __init__(self, send: Callable[[Command], object], holds: bool) -> None:
        self.received: int | None = None
        self.hurried = False  # by a second Ctrl-C
        self.saved = False  # from then on, nothing is gained by holding Ctrl-C back
        self.blocks_caller = True
        self._send, self._holds = send, holds
        self.taken: set[int] = set()
        self._interrupted = False
        self._undo = contextlib.ExitStack()

    @property
    def preempted(self) -> bool:
        return self.received not in (None, signal.SIGINT)

    @contextlib.contextmanager
    def held(self, blocks_caller: bool) -> Iterator[None]:
        """Afterwards the signal takes its course: its earlier handler, or the exit."""
        previous, self.blocks_caller = {}, blocks_caller
        with self._undo:
            if self._holds and threading.current_thread() is threading.main_thread():
                for number in STOPS:
                    if _is_ours_to_take(number, blocks_caller):
                        self.taken.add(number)
                    if number in self.taken or (number == signal.SIGINT and callable(_own(number))):
                        previous[number] = self._claim(number)
            yield
        if self.hurried:
            raise KeyboardInterrupt
        if self.received is not None:
            if callable(handler := previous.get(self.received)):
                handler(self.received, None)  # Ctrl-C's raises `KeyboardInterrupt`
            if self.preempted:
                raise SystemExit(128 + self.received)

    def _claim(self, number: int) -> Any:
        if number not in _claims:
            _claims[number] = _Claim(signal.getsignal(number), [])
            signal.signal(number, _handle)
            _fitting(os.getpid())[0] = True
        _claims[number].holders.append(self)
        self._undo.callback(self._release, number)
        return _claims[number].previous

    def _release(self, number: int) -> None:
        if (claim := _claims.get(number)) is not None:  # a forked child has none
            if claim.holders == [self]:
                if signal.getsignal(number) is _handle:
                    signal.signal(number, claim.previous)
                del _claims[number]
                _fitting(os.getpid())[0] = bool(_claims)
            claim.holders.remove(self)

    def note(self, number: int) -> None:
        if number == signal.SIGINT:
            if self._interrupted or self.saved:
                raise KeyboardInterrupt
            self._interrupted = True
        if self.received is None:
            self._mute_dead_workers()
            self._send(Stop(reason=signal.Signals(number).name))
        self.adopt(number)

    def adopt(self, number: int) -> None:
        """Also for another rank's signal, or this rank would go on with the script alone."""
        if not self.preempted:
            self.received = number

    def _mute_dead_workers(self) -> None:
        """Where the signal kills loader workers, torch would raise in the step or the save."""
        handler = signal.getsignal(signal.SIGCHLD) if os.name == "posix" else None
        if getattr(handler, "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, lambda number, frame: None)
            self._undo.callback(signal.signal, signal.SIGCHLD, handler)


def _own(number: int) -> Any:
    """The program's own handler."""
    return _claims[number].previous if number in _claims else signal.getsignal(number)


def _is_ours_to_take(number: int, blocks_caller: bool) -> bool:
    """A server that awaits `afit` keeps its handlers, and SIGUSR1 may have another meaning."""
    handler = _own(number)
    if handler in (signal.SIG_DFL, signal.default_int_handler):
        return handler is signal.default_int_handler or number != signal.SIGINT
    return callable(handler) and blocks_caller and number in (signal.SIGINT, signal.SIGTERM)


def _handle(number: int, frame: FrameType | None) -> None:
    if (claim := _claims.get(number)) is None:
        return
    try:
        takers = [holder for holder in claim.holders if number in holder.taken]
        for holder in takers:
            holder.note(number)
        if not takers:  # as asyncio's, which cancels `afit` the first time and raises the second
            claim.previous(number, frame)
    except KeyboardInterrupt:
        # Raised inside an event loop's own code, it can leave a task asleep for good. So `afit`
        # raises it, unless it has had its chance already: something blocks that loop.
        is_put_off = not any(each.blocks_caller or each.hurried for each in claim.holders)
        for holder in claim.holders:
            holder.hurried = True
        if not is_put_off:
            raise


def _after_fork() -> None:
    if not _claims:
        return
    for number, claim in _claims.items():
        signal.signal(number, claim.previous)
    _claims.clear()
    # Schedulers signal every process of a job, and the fit needs its loader workers to the end.
    # A worker sets its handlers first of all, so ours have to be set from there.
    set_handlers = signal_handling._set_worker_signal_handlers  # type: ignore[attr-defined]
    parent = os.getppid()

    def set_both() -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
        set_handlers()
        for number in STOPS:
            signal.signal(number, functools.partial(_leave_unless_needed, parent))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    signal_handling._set_worker_signal_handlers = set_both  # type: ignore[attr-defined]


def _leave_unless_needed(parent: int, number: int, frame: FrameType | None) -> None:
    """Not ignored, or the parent would wait for ever for a worker that it ends as it exits."""
    if os.getppid() != parent or not _fitting(parent)[0]:
        os._exit(0)


reset_signals_in_children(_after_fork)
