"""Commands on their way to the training thread."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from evtrain.bus.aio import completion
from evtrain.commands import Command, Outcome, check_command


class Ticket:
    """A sent command. Await it, or call `result()`, for its `Outcome`."""

    def __init__(self, command: Command) -> None:
        self.command = check_command(command)
        self.repeated = False
        self._outcome: Future[Outcome] = Future()

    def done(self) -> bool:
        return self._outcome.done()

    def result(self, timeout: float | None = None) -> Outcome:
        """Block until the command is applied or rejected. In a hook, that would be forever."""
        return self._outcome.result(timeout)

    def __await__(self) -> Generator[Any, None, Outcome]:
        yield from completion(self._outcome).__await__()
        return self._outcome.result()

    def add_done_callback(self, callback: Callable[[Outcome], object]) -> None:
        """It may be called on the training thread, so it must not wait."""
        self._outcome.add_done_callback(lambda done: callback(done.result()))

    def resolve(self, outcome: Outcome) -> None:
        self._outcome.set_result(outcome)

    def accept(self, step: int, detail: str = "") -> None:
        self.resolve(Outcome(status="applied", step=step, detail=detail))

    def reject(self, reason: str) -> None:
        self.resolve(Outcome(status="rejected", detail=reason))


class Inbox:
    """Tickets, and errors from other threads that must fail the run.

    `send` takes no lock, so a signal handler may call it. Commands sent before the first run
    wait for it; between runs they are rejected, so that a late `Stop` cannot end the next.
    """

    def __init__(self) -> None:
        self.queue: SimpleQueue[Ticket | BaseException] = SimpleQueue()
        self.repeating: int | None = None  # the thread whose hooks are running for a second time
        self._accepting = True
        self._errors: list[BaseException] = []

    def send(self, command: Command) -> Ticket:
        ticket = Ticket(command)
        ticket.repeated = self.repeating == threading.get_ident()
        self.queue.put(ticket)
        if not self._accepting:
            self.close()
        return ticket

    def fail(self, error: BaseException) -> None:
        """Have the training thread raise `error` at its next boundary, or as the run ends."""
        self._errors.append(error)
        self.queue.put(error)

    @property
    def error(self) -> BaseException | None:
        return self._errors[0] if self._errors else None

    def open(self) -> None:
        if not self._accepting:
            self.close()
        self._errors.clear()
        self.repeating = None
        self._accepting = True

    def close(self) -> None:
        self._accepting = False
        while True:
            try:
                item = self.queue.get_nowait()
            except Empty:
                return
            if isinstance(item, Ticket):
                item.reject("the run has ended")
