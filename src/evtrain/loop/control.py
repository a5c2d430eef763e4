"""The step boundary: where commands, time limits, back-pressure and saves take effect."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from queue import Empty
from typing import TYPE_CHECKING, Any, Protocol

from evtrain.bus.inbox import Ticket
from evtrain.commands import Pause, Resume, Save, ScaleLearningRate, Stop, Validate
from evtrain.data.feed import Feed
from evtrain.errors import ConfigurationError, describe
from evtrain.events import CommandApplied, Phase

if TYPE_CHECKING:
    from evtrain.loop.session import Session

logger = logging.getLogger("evtrain")

PAUSED_POLL_S = 0.1  # for `max_time`; a command wakes the loop at once
CONGESTED_POLL_S = 0.002


class Saver(Protocol):
    """What the loop needs of checkpointing. All of it is called where the state is whole."""

    def is_due(self) -> bool:
        """By the count of steps."""

    def is_overdue(self) -> bool:
        """By this process's clock."""

    def save_if_due(self) -> None: ...

    def save(self) -> Future[Path]: ...

    def save_if_changed(self) -> None: ...

    def finish(self, save_first: bool) -> None: ...


class Resumption(Protocol):
    """A checkpoint that has been loaded into the run."""

    @property
    def origin(self) -> str: ...

    def reinstate(self) -> None:
        """Call it where the saved run stood: the hooks of the opening events have run again."""


class Control:
    def __init__(self, session: "Session") -> None:
        self.stopping = False
        self.has_parted = False  # from the other ranks, as the verb ends
        self.served_at = 0.0  # when the loop last came by, or was paused
        self.saver: Saver | None = None
        self.validate: Callable[[], bool] | None = None  # says whether the pass was whole
        self._session = session
        self._bus = session.bus
        self._queue = session.bus.inbox.queue
        self._paused = self._pause_lifted = False
        self._verdict: Exception | None = None
        self._started: float | None = None  # when the run would have begun, had it never stopped
        self._deadline = math.inf

    def start_clock(self) -> None:
        """`max_time` is a total, like the other limits."""
        self._started = time.monotonic() - self._session.run.elapsed_s
        if (limit := self._session.settings.max_time) is not None:
            self._deadline = self._started + limit.total_seconds()
            self.stopping |= time.monotonic() >= self._deadline

    def read_clock(self) -> None:
        if self._started is not None:
            self._session.run.elapsed_s = time.monotonic() - self._started

    def fail_once_saved(self, error: Exception) -> None:
        self.stopping, self._verdict = True, self._verdict or error

    def stop_or_raise(self, error: Exception) -> None:
        """Reading data has failed. If a signal explains that, the run stops as usual."""
        if self._session.signals.received is None:
            raise error
        logger.warning("After the signal, the data could not be read. %s", describe(error))
        self.stopping = True

    def check(self) -> None:
        """Raise if another thread has failed the run."""
        if self._bus.inbox.error is not None:
            raise self._bus.inbox.error

    def paced(
        self, feed: Feed, idle: Callable[[Any], None], at_most: int | None = None
    ) -> Iterator[Any]:
        """An evaluation's batches, with commands served between them. A stop ends them.

        `idle(batch)` is for a rank that has none left, and has to keep up with the others.
        """
        for batch in itertools.islice(feed.batches(), at_most):
            self.serve()
            if self.stopping:
                return
            yield batch

    def serve_alone(self) -> None:
        """Where the ranks are not in step."""
        self.serve()

    def boundary(self) -> None:
        if self.saver is not None:
            if not self._queue.empty():  # a rate that a hook has just changed belongs in the save
                self.serve(waits=False)
            self.saver.save_if_due()
        self.serve()

    def serve(self, waits: bool = True) -> None:
        """Apply waiting commands, and stay here while paused or held up by a full mailbox."""
        now = self.served_at = time.monotonic()
        while True:
            if now >= self._deadline:
                self.stopping = True
            if not self._queue.empty():
                wait_s = 0.0
            elif self.stopping or not waits:
                return
            elif self._paused and not self._pause_lifted:
                wait_s = PAUSED_POLL_S
            elif self._bus.blocking and self._bus.congested():
                wait_s = CONGESTED_POLL_S
            else:
                return
            item = None
            phase: Phase = "paused" if self._paused else "subscribers" if wait_s else "other"
            with contextlib.suppress(Empty), self._session.stopwatch.during(phase):
                item = self._queue.get(timeout=wait_s)
            if isinstance(item, BaseException):
                raise item
            if item is not None:
                self._serve_ticket(item)
            now = time.monotonic()
            if self._paused:
                self.served_at = now

    def _serve_ticket(self, ticket: Ticket) -> None:
        step = self._session.run.step
        try:
            outcome = self._apply(ticket)
        except BaseException as error:
            ticket.reject(f"the run failed: {describe(error)}")
            raise
        if isinstance(outcome, str):
            ticket.reject(outcome)
            return
        try:  # first, so that whoever holds the outcome can find the event
            self._session.emit(CommandApplied, command=ticket.command)
        finally:
            if outcome is None:
                ticket.accept(step)
            else:
                outcome.add_done_callback(lambda saved: _resolve_save(ticket, step, saved))

    def _apply(self, ticket: Ticket) -> str | Future[Path] | None:
        """Returns why the command is rejected, the write that it waits for, or nothing."""
        run = self._session.run
        match ticket.command:
            case Stop(reason=reason):
                self.stopping = True
                if reason == "SIGINT":
                    logger.warning("Stopping at step %d. Ctrl-C again leaves at once.", run.step)
            case Pause():
                self._paused = True
            case Resume():
                self._paused = False
            case _ if self._session.verb != "fit":
                return f"{self._session.verb} is running, and this command needs a fit"
            case Save():
                return self.saver.save() if self.saver else "checkpoints are switched off"
            case Validate():
                return self._validate_now()
            case ScaleLearningRate() if ticket.repeated:
                return "its hook has run for this epoch before, so the rates have it already"
            case ScaleLearningRate(factor=factor, optimizer=name):
                assert run.optimization is not None
                try:
                    run.optimization.scale_rates(factor, name)
                except ConfigurationError as error:
                    return str(error)
                run.rate_changes += 1
            case unknown:
                return f"{type(unknown).__name__} is not a command that the loop knows"
        return None

    def _validate_now(self) -> str | None:
        if self.validate is None:
            return "fit has no validation data"
        if self._session.run.stage != "train":
            return "a validation is running already"
        self._pause_lifted = self._paused  # or a paused run would hold this validation too
        whole = self.validate()
        self._pause_lifted = False
        if whole and self.saver:
            self.saver.save_if_due()  # these very weights may be the best so far
        return None if whole else "the run was stopped first"

    def finish(self) -> None:
        """Save the final state, unless the run failed part-way, and wait for the writer."""
        self.read_clock()
        if self.saver is not None:
            self.saver.finish(save_first=self._session.error is None)
        if self._verdict is not None:
            raise self._verdict


def _resolve_save(ticket: Ticket, step: int, saved: Future[Path]) -> None:
    if (error := saved.exception()) is not None:
        ticket.reject(describe(error))
    else:
        ticket.accept(step, str(saved.result()))
