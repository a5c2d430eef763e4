"""Holding a signal back until the fit has finished its step and saved."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from evtrain.commands import Command, Stop

_STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


class _Claim(NamedTuple):
    previous: Any
    holders: list["Signals"]  # several `afit`s can share a process


_claims: dict[int, _Claim] = {}


class Signals:
    """What one fit has been sent. Python runs handlers on the main thread only."""

    def __init__(self, send: Callable[[Command], object], holds: bool) -> None:
        self.received: int | None = None
        self.hurried = False  # by a second Ctrl-C
        self.saved = False  # from then on, nothing is gained by holding Ctrl-C back
        self._send, self._holds = send, holds
        self._interrupted = False
        self._undo = contextlib.ExitStack()

    @property
    def preempted(self) -> bool:
        return self.received not in (None, signal.SIGINT)

    @contextlib.contextmanager
    def held(self, blocks_caller: bool) -> Iterator[None]:
        """Afterwards the signal takes its course: its earlier handler, or the exit."""
        previous = {}
        with self._undo:
            if self._holds and threading.current_thread() is threading.main_thread():
                for number in _STOPS:
                    if _is_ours_to_take(number, blocks_caller):
                        previous[number] = self._claim(number)
            yield
        if self.received is not None:
            if callable(handler := previous[self.received]):
                handler(self.received, None)  # Ctrl-C's raises `KeyboardInterrupt`
            if self.preempted:
                raise SystemExit(128 + self.received)

    def _claim(self, number: int) -> Any:
        if number not in _claims:
            _claims[number] = _Claim(signal.getsignal(number), [])
            signal.signal(number, _handle)
        _claims[number].holders.append(self)
        self._undo.callback(self._release, number)
        return _claims[number].previous

    def _release(self, number: int) -> None:
        if (claim := _claims.get(number)) is not None:  # a forked child has none
            if claim.holders == [self]:
                if signal.getsignal(number) is _handle:
                    signal.signal(number, claim.previous)
                del _claims[number]
            claim.holders.remove(self)

    def note(self, number: int) -> None:
        if number == signal.SIGINT:
            if self._interrupted or self.saved:
                self.hurried = True
                raise KeyboardInterrupt
            self._interrupted = True
        if self.received is None:
            self._mute_dead_workers()
            self._send(Stop(reason=signal.Signals(number).name))
        if not self.preempted:
            self.received = number

    def _mute_dead_workers(self) -> None:
        """Where the signal kills loader workers, torch would raise in the step or the save."""
        handler = signal.getsignal(signal.SIGCHLD) if os.name == "posix" else None
        if getattr(handler, "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, lambda number, frame: None)
            self._undo.callback(signal.signal, signal.SIGCHLD, handler)


def _is_ours_to_take(number: int, blocks_caller: bool) -> bool:
    """A server that awaits `afit` keeps its handlers, and SIGUSR1 may have another meaning."""
    handler = _claims[number].previous if number in _claims else signal.getsignal(number)
    if handler in (signal.SIG_DFL, signal.default_int_handler):
        return handler is signal.default_int_handler or number != signal.SIGINT
    return callable(handler) and blocks_caller and number in (signal.SIGINT, signal.SIGTERM)


def _handle(number: int, frame: FrameType | None) -> None:
    for holder in list(_claims[number].holders) if number in _claims else ():
        holder.note(number)


def _after_fork() -> None:
    if not _claims:
        return
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
    if hasattr(signal, "sigwaitinfo") and any(
        name.endswith("LoaderIter.__init__") for name in callers
    ):
        # Schedulers signal every process of a job, and the fit needs its workers to the end.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()
    for number, claim in _claims.items():
        signal.signal(number, claim.previous)
    _claims.clear()


def _obey_only(parent: int) -> None:
    """The parent ends its workers with SIGTERM, and would wait for ever for one that ignored it."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent and os.getppid() == parent:
        pass
    os._exit(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
