"""Events as an async iterator."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Self

import anyio.to_thread

from evtrain.bus.aio import completion
from evtrain.bus.mailbox import Mailbox
from evtrain.events import AfterRun, Event


class Resumable:
    """Events after a `seq`. A cancelled read ends a generator, so the next one opens another."""

    def __init__(self, events_after: Callable[[int], AsyncGenerator[Event]], since: int) -> None:
        self._events_after, self._since = events_after, since
        self._events = events_after(since)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        try:
            event = await anext(self._events)
        except StopAsyncIteration:
            raise
        except BaseException:
            self._events = self._events_after(self._since)
            raise
        self._since = event.seq
        return event

    async def aclose(self) -> None:
        await self._events.aclose()


class EventStream:
    """One run's events, from when the stream was made until `AfterRun`.

    The run never waits for a stream's reader to finish, so it can also be read afterwards.
    Closing the stream, or dropping the last reference to it, unsubscribes.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        types: tuple[type[Event], ...],
        since: int = 0,
        history: AsyncIterator[Event] | None = None,
    ) -> None:
        self.stats = mailbox.stats
        self._mailbox = mailbox
        self._types, self._since, self._history = types, since, history

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        mailbox = self._mailbox
        if self._history is not None:
            if (earlier := await anext(self._history, None)) is not None:
                self.stats.delivered += 1
                return earlier
            self._history = None
        while not mailbox.closed:
            event = mailbox.pop()
            if isinstance(event, AfterRun):
                mailbox.unsubscribe()
            if isinstance(event, self._types) and event.seq > self._since:
                self.stats.delivered += 1
                return event
            if mailbox.spilled:
                await anyio.to_thread.run_sync(mailbox.refill)
            else:
                await completion(mailbox.arrival())
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._history = None
        self._mailbox.unsubscribe()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        # The collector may run this while the mailbox's lock is held, so it takes none.
        self._mailbox.closed = self._mailbox.unsubscribed = True
