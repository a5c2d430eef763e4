"""The part of `trainer.events(since=)` that was published before its mailbox existed."""

import math
from collections.abc import AsyncIterator, Callable

import anyio.lowlevel

from evtrain.bus.aio import completion
from evtrain.bus.core import Bus
from evtrain.bus.mailbox import Mailbox
from evtrain.errors import ConfigurationError, JournalError
from evtrain.events import AfterRun, Event
from evtrain.journal.replay import Replay, Selection
from evtrain.journal.writer import Journal

NO_JOURNAL = "events(since=) reads the journal, which is switched off. Remove journal=False."


async def history(
    bus: Bus,
    selection: Selection,
    latest_journal: Callable[[], Journal | None],
    mailbox: Mailbox,
    in_run: bool,
) -> AsyncIterator[Event]:
    """If the trainer's run is over and no other has begun, it also closes the mailbox."""
    until: float = mailbox.after_seq
    if not in_run:
        await anyio.lowlevel.checkpoint()  # an `afit` task that was just made gets to begin
        if bus.ended and not mailbox.backlog:
            until = math.inf
            mailbox.unsubscribe()
        else:  # only now is it known which folder the run has, and where its `seq` starts
            await completion(mailbox.arrival())
            if (first := mailbox.peek()) is None or isinstance(first, AfterRun):
                return  # closed meanwhile, or the run was refused
            until = first.seq - 1
    if (journal := latest_journal()) is None:
        raise ConfigurationError(NO_JOURNAL)
    if (delivery := bus.delivery) is not None:
        await completion(bus.dispatched())
        for actor in delivery.actors_of(journal):
            await completion(actor.mailbox.mark())
    if journal.is_behind:
        raise JournalError(f"The journal in {journal.log_dir} could not be written to its end.")
    async for event in Replay(journal.log_dir, selection):
        if event.seq > until:
            return
        yield event
