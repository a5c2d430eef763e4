"""The part of `trainer.events(since=)` that was published before its mailbox existed."""

import math
from collections.abc import AsyncGenerator, Callable

import anyio.lowlevel

from evtrain.bus.aio import completion
from evtrain.bus.core import Bus
from evtrain.bus.mailbox import Mailbox
from evtrain.errors import ConfigurationError, JournalError
from evtrain.events import BeforeRun, Event
from evtrain.journal.replay import Replay, Selection
from evtrain.journal.writer import Journal

NO_JOURNAL = (
    "events(since=) reads the journal, which is switched off. Remove journal=False, or with "
    "several ranks ask on rank 0."
)


class History:
    """If the trainer's run is over and no other has begun, it also closes the mailbox."""

    def __init__(
        self,
        bus: Bus,
        mailbox: Mailbox,
        selection: Selection,
        latest_journal: Callable[[], Journal | None],
    ) -> None:
        self._bus, self._mailbox, self._selection = bus, mailbox, selection
        self._latest_journal = latest_journal
        self._journal = latest_journal()
        in_run = bus.delivery is not None and not bus.ended
        self._until: float | None = mailbox.after_seq if in_run else None

    async def _find_end(self) -> float:
        bus, mailbox = self._bus, self._mailbox
        await anyio.lowlevel.checkpoint()  # an `afit` task that was just made gets to begin
        if bus.ended and not mailbox.backlog:
            mailbox.unsubscribe()
            return math.inf
        # Only now is it known which folder the run has, and where its `seq` starts.
        await completion(mailbox.arrival())
        if not isinstance(first := mailbox.peek(), BeforeRun):
            return 0  # closed meanwhile, or the run was refused
        if self._journal is None or str(self._journal.log_dir) != first.log_dir:
            self._journal = self._latest_journal()
        return first.seq - 1

    async def after(self, since: int) -> AsyncGenerator[Event]:
        if self._until is None:
            self._until = await self._find_end()
            if not self._until and not isinstance(self._mailbox.peek(), BeforeRun):
                return
        if (journal := self._journal) is None:
            raise ConfigurationError(NO_JOURNAL)
        if (delivery := self._bus.delivery) is not None:
            await completion(self._bus.dispatched())
            for actor in delivery.actors_of(journal):
                await completion(actor.mailbox.mark())
        if journal.is_behind:
            raise JournalError(f"The journal in {journal.log_dir} could not be written to its end.")
        async for event in Replay(journal.log_dir, self._selection).after(since):
            if event.seq > self._until:
                return
            yield event
