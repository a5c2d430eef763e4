"""`ev.replay`: a journal's events, to iterate over or to feed to subscribers."""

import functools
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import anyio.to_thread

from evtrain.bus.aio import EventLoopHost
from evtrain.bus.core import Bus
from evtrain.bus.delivery import Delivery
from evtrain.bus.routes import interest
from evtrain.bus.stream import Resumable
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
        self._wants = functools.cache(self._is_wanted)
        if type(since) is not int or since < 0:
            raise ConfigurationError(f"since must be an event's seq, or 0 for all, got {since!r}.")
        for cls in self.types:
            if issubclass(cls, UNRECORDED):
                raise ConfigurationError(
                    f"{cls.__name__} is not in the journal. The After*Iter events are, and "
                    "AfterTrainIter has the learning rates too."
                )

    def each(self, records: list[Record]) -> Iterator[Event]:
        return (read_event(name, line) for name, _, line in records if self._wants(name))

    def _is_wanted(self, name: str) -> bool:
        return issubclass(event_types().get(name, UnknownEvent), self.types)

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

    def _records(self, since: int) -> Iterator[list[Record]]:
        yield from iter(Reader(self._log_dir, since).read, None)

    def __iter__(self) -> Iterator[Event]:
        for records in self._records(self._selection.since):
            yield from self._selection.each(records)

    def __aiter__(self) -> AsyncIterator[Event]:
        return Resumable(self.after, self._selection.since)

    async def after(self, since: int) -> AsyncGenerator[Event]:
        batches = self._records(since)
        while (records := await anyio.to_thread.run_sync(next, batches, None)) is not None:
            for event in self._selection.each(records):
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
        """Subscribers set up at `BeforeRun` and clean up at `AfterRun`, so each verb has both."""
        since = self._selection.since
        selection = Selection((*self._selection.types, BeforeRun, AfterRun), since)
        opening = last = None  # the verb's `BeforeRun` while it is held back; its latest record
        for records in self._records(0):
            whole: list[Event] = []
            for record in records:
                if record.type == "before_run":
                    whole += [_ending(last, killed=True)] if last and not opening else []
                    opening, last = record, record
                if opening and last and record.seq > since:
                    fields = {**_stamp(last), "log_dir": str(self._log_dir), "replayed": True}
                    whole.append(opening.event().model_copy(update=fields))
                    opening = None
                if record.seq > since and record.type != "before_run":
                    whole += selection.each([record])
                opening, last = (None, None) if record.type == "after_run" else (opening, record)
            yield whole
        if last and not opening:
            yield [_ending(last, killed=not is_in_use(self._log_dir))]


def _stamp(record: Record) -> dict[str, Any]:
    return record.event().model_dump(include=Event.model_fields.keys() - {"type"})


def _ending(last: Record, killed: bool) -> AfterRun:
    if killed:
        return AfterRun(**_stamp(last), status="failed", error="The process was killed.")
    return AfterRun(**_stamp(last), status="stopped")


def replay(log_dir: str | os.PathLike[str], *types: type[Event], since: int = 0) -> Replay:
    """The events in a run's journal, or those of these types, after the `seq` given as `since`."""
    return Replay(Path(log_dir).expanduser().absolute(), Selection(types, since))
