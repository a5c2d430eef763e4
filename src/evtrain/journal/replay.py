"""`ev.replay`: a journal's events, to iterate over or to feed to subscribers."""

import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import anyio.to_thread

from evtrain.bus.aio import EventLoopHost
from evtrain.bus.core import Bus
from evtrain.bus.delivery import Delivery
from evtrain.bus.routes import interest
from evtrain.bus.subscriber import Subscriber, SubscriberStats, Subscription
from evtrain.errors import ConfigurationError, SubscriberError, describe
from evtrain.events import (
    BUILT_IN,
    UNRECORDED,
    AfterRun,
    BeforeRun,
    Event,
    UnknownEvent,
    event_types,
    read_event,
    type_names,
)
from evtrain.files import is_in_use
from evtrain.journal.reader import Reader, Record


class Selection:
    """The recorded events that a reader asks for: those of these types, or all, after `since`."""

    def __init__(self, types: tuple[type[Event], ...], since: int) -> None:
        self.types = interest(types or (Event,)).types
        self.since = since
        if type(since) is not int or since < 0:
            raise ConfigurationError(f"since must be an event's seq, or 0 for all, got {since!r}.")
        for cls in self.types:
            if issubclass(cls, UNRECORDED):
                raise ConfigurationError(
                    f"{cls.__name__} is not in the journal. The After*Iter events are, and "
                    "AfterTrainIter has the learning rates too."
                )

    def each(self, records: list[Record]) -> Iterator[Event]:
        known, types = event_types(), self.types
        wanted = {name for name, _, _ in records}
        wanted = {name for name in wanted if issubclass(known.get(name, UnknownEvent), types)}
        return (read_event(name, line) for name, _, line in records if name in wanted)

    def built_in_names(self) -> set[str] | None:
        """`None` if events of the user's may be among those wanted."""
        if not all(cls in BUILT_IN.values() for cls in self.types):
            return None
        return type_names(*self.types)


class Replay:
    """What `ev.replay` returns. Each `for` or `async for` reads the journal afresh."""

    def __init__(self, log_dir: Path, selection: Selection) -> None:
        self._log_dir, self._selection = log_dir, selection
        Reader(log_dir, selection.since)  # a wrong folder is refused at the call

    def _batches(self) -> Iterator[list[Event]]:
        return ([*self._selection.each(records)] for records in self._records())

    def _records(self) -> Iterator[list[Record]]:
        yield from iter(Reader(self._log_dir, self._selection.since).read, None)

    def __iter__(self) -> Iterator[Event]:
        for records in self._records():
            yield from self._selection.each(records)

    async def __aiter__(self) -> AsyncIterator[Event]:
        batches = self._batches()
        while (batch := await anyio.to_thread.run_sync(next, batches, None)) is not None:
            for event in batch:
                yield event

    def feed(self, *subscribers: Subscriber) -> dict[str, SubscriberStats]:
        """Deliver the events as a run would. A subscriber's failure raises `SubscriberError`."""
        bus = Bus()
        bus.inbox.close()
        subscriptions = [Subscription.of(each) for each in subscribers]
        delivery = Delivery(bus, EventLoopHost(borrowed=False))
        try:
            delivery.start(subscriptions)
            for batch in self._whole_runs():
                bus.queue(batch)
                delivery.drain()
                for actor in delivery.actors:
                    if (error := actor.take_error()) is not None:
                        raise SubscriberError(f"{actor.name} failed: {describe(error)}") from error
        finally:
            statistics = delivery.close()
        return statistics

    def _whole_runs(self) -> Iterator[list[Event]]:
        """Subscribers clean up at `AfterRun`, which a killed or running verb has not written."""
        unended: Event | None = None
        for batch in self._batches():
            whole: list[Event] = []
            for event in batch:
                if isinstance(event, BeforeRun):
                    whole += [_ending(unended, killed=True)] if unended else []
                    unended = event = event.model_copy(update={"log_dir": str(self._log_dir)})
                elif unended:
                    unended = None if isinstance(event, AfterRun) else event
                whole.append(event)
            yield whole
        if unended:
            yield [_ending(unended, killed=not is_in_use(self._log_dir))]


def _ending(last: Event, killed: bool) -> AfterRun:
    stamp = last.model_dump(include=Event.model_fields.keys() - {"type"})
    if killed:
        return AfterRun(**stamp, status="failed", error="The process was killed.")
    return AfterRun(**stamp, status="stopped")


def replay(log_dir: str | os.PathLike[str], *types: type[Event], since: int = 0) -> Replay:
    """The events in a run's journal, or those of these types, after the `seq` given as `since`."""
    return Replay(Path(log_dir).expanduser().absolute(), Selection(types, since))
