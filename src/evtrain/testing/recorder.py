"""A subscriber that keeps every event, and can be waited on."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import anyio

from evtrain.bus.aio import completion
from evtrain.bus.routes import interest, on
from evtrain.bus.subscriber import Subscriber
from evtrain.events import AfterRun, Event

E = TypeVar("E", bound=Event)


class Recorder(Subscriber):
    """Keeps every event in `events`. A test can wait for one."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._arrival: Future[None] | None = None
        self._lock = threading.Lock()

    @on(Event)
    def record(self, event: Event) -> None:
        with self._lock:
            self.events.append(event)
            arrival, self._arrival = self._arrival, None
        if arrival is not None:
            arrival.set_result(None)

    def of(self, cls: type[E]) -> list[E]:
        """The events of this class so far."""
        return [event for event in self.events if isinstance(event, cls)]

    async def wait_for(
        self,
        cls: type[E],
        predicate: Callable[[E], object] = lambda event: True,
        *,
        timeout: float = 10.0,  # noqa: ASYNC109
    ) -> E:
        """The first such event, past or future. `TimeoutError` says what came instead."""
        interest([cls])
        seen = 0
        with anyio.move_on_after(timeout):
            while True:
                with self._lock:
                    new, seen = self.events[seen:], len(self.events)
                    arrival = self._arrival = self._arrival or Future()
                for event in new:
                    if isinstance(event, cls) and predicate(event):
                        return event
                await completion(arrival)
        counts = Counter(type(event).__name__ for event in self.events)
        recorded = ", ".join(f"{count} {name}" for name, count in counts.items()) or "nothing"
        errors = "".join(f" A run failed: {e.error}" for e in self.of(AfterRun) if e.error)
        raise TimeoutError(
            f"No matching {cls.__name__} came in {timeout:g} s. Recorded: {recorded}.{errors}"
        )
