"""The trainer, as its helper process sees it. `child.py` is the other side."""

import contextlib
import itertools
import os
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from evtrain.bus.forks import STOPS, reset_signals_in_children
from evtrain.bus.inbox import Inbox, Ticket
from evtrain.commands import Command

_POLL_S = 0.05


def _be_ordinary() -> None:
    """A handler's own workers must obey `terminate`, and must not print through the trainer."""
    for number in STOPS:
        signal.signal(number, signal.SIG_DFL)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


class Parent(Inbox):
    """An inbox whose commands go to the trainer's process."""

    def __init__(self) -> None:
        super().__init__()
        self.seq = 0  # of the trainer's bus, when it last settled a command
        descriptor, self._pid = map(int, sys.argv[1:])
        os.set_inheritable(descriptor, False)
        self._line: Connection[Any, Any] = Connection(descriptor)
        self._lock = threading.RLock()
        self.last_rites = contextlib.ExitStack()  # for when the trainer has been killed
        self._numbers = itertools.count()
        self._tickets: dict[int, Ticket] = {}
        # Schedulers signal every process of a job, and the run needs this one to its end.
        for number in STOPS:
            signal.signal(number, lambda *_: None)
        reset_signals_in_children(_be_ordinary)

    def tell(self, *message: Any) -> None:
        with self._lock, contextlib.suppress(OSError):  # `listen` notices that it is gone
            self._line.send(message)

    def send(self, command: Command) -> Ticket:
        number, ticket = next(self._numbers), Ticket(command)
        self._tickets[number] = ticket
        self.tell("command", number, command)
        return ticket

    def listen(self) -> Iterator[tuple[Any, ...]]:
        """Each message, and an empty one now and then. This process dies with the trainer."""
        with contextlib.suppress(EOFError, OSError):
            # A forked loader worker may hold the trainer's end open.
            while os.getppid() == self._pid:
                match self._line.recv() if self._line.poll(_POLL_S) else ():
                    case "outcome", number, outcome, seq:
                        self.seq = seq
                        self._tickets.pop(number).resolve(outcome)
                    case message:
                        yield message
        self._perish()

    def _perish(self) -> NoReturn:
        with contextlib.suppress(OSError):
            self.last_rites.close()
        os.killpg(0, signal.SIGKILL)  # the group is this process and what it has started
        raise SystemExit(1)
