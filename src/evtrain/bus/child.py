"""A helper process of one run, from the trainer's side. `parent.py` is the other side."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from evtrain.bus.core import Bus
from evtrain.commands import Command

POLL_S = 0.25


class Child:
    """Runs `module` in a new interpreter, which never imports the user's script.

    A message is a name and arguments for one of `handlers`. Commands are passed to the bus.
    `idle` is called whenever the process has been quiet for a moment, and `ended` when it is gone.
    """

    def __init__(
        self,
        module: str,
        bus: Bus,
        handlers: Mapping[str, Callable[..., object]],
        ended: Callable[[str], object],
        idle: Callable[[], object] = lambda: None,
        shared_fds: Sequence[int] = (),
    ) -> None:
        self._bus, self._ended, self._idle = bus, ended, idle
        self._handlers = {**handlers, "command": self._command}
        self._outbox: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        self._line, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *shared_fds),
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for the trainer, which then drains this
            )
        self._sender = threading.Thread(target=self._send_all, name="evtrain-send", daemon=True)
        self._receiver = threading.Thread(target=self._receive, name="evtrain-receive", daemon=True)
        self._sender.start()
        self._receiver.start()

    def send(self, *message: Any) -> None:
        """It never waits, so the training thread may call it."""
        self._outbox.put(message)

    def stop(self, grace_s: float) -> None:
        """Give the process a while to leave, then kill it and whatever it has started."""
        self._receiver.join(grace_s)
        if self._receiver.is_alive():
            self._kill()
            self._receiver.join()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _send_all(self) -> None:
        with contextlib.suppress(OSError):  # the receiver reports a process that is gone
            while (message := self._outbox.get()) is not None:
                self._line.send(message)

    def _receive(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while (waiting := self._line.poll(POLL_S)) or self._process.poll() is None:
                    if waiting:
                        name, *arguments = self._line.recv()
                        self._handlers[name](*arguments)
                    self._idle()
        finally:
            self._kill()
            code = self._process.wait()
            self._outbox.put(None)
            self._sender.join()
            self._line.close()
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            self._ended(f"its process ended ({how})")

    def _command(self, number: int, command: Command) -> None:
        ticket = self._bus.inbox.send(command)
        ticket.add_done_callback(
            lambda outcome: self.send("outcome", number, outcome, self._bus.seq)
        )
