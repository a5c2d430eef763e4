"""The real bus and mailboxes, with a test in place of the training loop."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import CancelledError
from typing import Any, Self, TypeVar

import anyio
import anyio.from_thread
import anyio.to_thread
from anyio.lowlevel import current_token

from evtrain.bus.core import Bus
from evtrain.bus.delivery import Delivery
from evtrain.bus.inbox import Inbox, Ticket
from evtrain.bus.routes import Handler, interest
from evtrain.bus.subscriber import Subscriber, Subscription
from evtrain.commands import Command, Stop
from evtrain.errors import ConfigurationError, EvtrainError
from evtrain.events import AfterTrain, AfterTrainEpoch, AfterTrainIter, CommandApplied, Event
from evtrain.testing.recorder import Recorder
from evtrain.testing.script import Values, scripted_run

T = TypeVar("T")

_ADVICE = "End the test with `await harness.drain()`."


class _TestsLoop:
    """Async handlers run on the test's own loop, so they can use its queues and clients."""

    def __init__(self) -> None:
        try:
            self._token = current_token()
        except anyio.NoEventLoopError:
            raise EvtrainError(
                "A harness needs an event loop. Make the test `async def`."
            ) from None
        self._running: set[anyio.CancelScope] = set()

    def call(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        async def run() -> list[T]:
            """Empty if the loop's end has cancelled it. To raise would fail the test twice."""
            with anyio.CancelScope() as scope:
                self._running.add(scope)
                try:
                    return [await function(*args)]
                except anyio.get_cancelled_exc_class():
                    if not scope.cancel_called:
                        return []
                    raise
                finally:
                    self._running.remove(scope)
            raise EvtrainError("The harness was closed.")

        with contextlib.suppress(CancelledError, anyio.RunFinishedError):
            for result in anyio.from_thread.run(run, token=self._token):
                return result
        raise EvtrainError(f"The test's event loop ended before its handlers. {_ADVICE}")

    def close(self, timeout_s: float) -> None:
        for scope in [*self._running]:
            self._token.try_run_sync_soon(scope.cancel)


class _ObligingInbox(Inbox):
    def __init__(self, bus: Bus) -> None:
        super().__init__()
        self.commands: list[Command] = []
        self._bus = bus

    def send(self, command: Command) -> Ticket:
        ticket = Ticket(command)
        self.commands.append(command)
        self._bus.emit(CommandApplied, {"command": command})
        ticket.accept(self._bus.counters.step)
        return ticket


class _Published:
    """Await it to drain."""

    def __init__(self, harness: "Harness") -> None:
        self._harness = harness

    def __await__(self) -> Generator[Any, None, None]:
        return self._harness.drain().__await__()


class Harness:
    """Delivers the events that a test publishes to its subscribers, and raises what they raise.

    Use it with `async with`, or take the `harness` fixture. Every command counts as applied.
    """

    def __init__(self, *subscribers: Subscriber, drain_timeout: float = 10.0) -> None:
        self.recorder = Recorder()
        self._bus = Bus()
        self._inbox = self._bus.inbox = _ObligingInbox(self._bus)
        self._timeout_s = drain_timeout
        self._delivery: Delivery | None = None
        for subscriber in (*subscribers, self.recorder):
            self.subscribe(subscriber)

    @property
    def commands(self) -> list[Command]:
        """Those that subscribers have sent, in order."""
        return self._inbox.commands

    @property
    def events(self) -> list[Event]:
        """Everything that was published, by the test or by a subscriber, as of the last drain."""
        return self.recorder.events

    def subscribe(self, subscriber: Subscriber) -> None:
        """As on a trainer."""
        self._bus.subscribe(Subscription.of(subscriber))

    def on(
        self, *types: type[Event], every_n_steps: int = 1, process: bool = False
    ) -> Callable[[Handler], Handler]:
        """As `trainer.on`."""
        wanted = interest(types, every_n_steps)

        def add(handler: Handler) -> Handler:
            self._bus.subscribe(Subscription.of_function(handler, wanted, process=process))
            return handler

        return add

    def publish(self, *events: Event) -> Awaitable[None]:
        """Counters that an event leaves unset are those of the one before. Awaiting drains."""
        bus = self._started().bus
        for event in events:
            if not isinstance(event, Event):
                raise ConfigurationError(f"Expected an event such as ev.AfterRun(), got {event!r}.")
            with bus.lock:
                bus.queue([bus.stamped(event)])
        bus.wake.set()
        return _Published(self)

    async def drain(self) -> None:
        """Wait until every event, and every one that they lead to, is handled."""
        await anyio.to_thread.run_sync(self._started().drain, abandon_on_cancel=True)
        self._raise_errors()

    async def run(
        self, train: Sequence[Values], val: Sequence[Values] = (), **options: Any
    ) -> None:
        """Play `scripted_run`. It drains after each step, so a `Stop` ends it at that very step."""
        earlier = len(self.commands)

        def stopped() -> bool:
            return any(isinstance(each, Stop) for each in self.commands[earlier:])

        for event in scripted_run(train, val, **options, stopped=stopped):
            self.publish(event)
            if isinstance(event, AfterTrainIter | AfterTrainEpoch | AfterTrain):
                await self.drain()
        await self.drain()

    async def __aenter__(self) -> Self:
        self._started()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                await self.drain()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(functools.partial(self.close, check=False))

    def close(self, check: bool = True) -> None:
        """End the threads. With `check`, raise what no drain has, or that events were left over."""
        left = 0
        if (delivery := self._delivery) is not None and not self._bus.ended:
            delivery.wait_for(lambda subscription: check)
            behind = [actor for actor in delivery.actors if not actor.stats.abandoned]
            delivery.close()
            left = sum(actor.stats.dropped for actor in behind)
        self._bus.ended = True
        if check:
            self._raise_errors()
            if left:
                raise EvtrainError(f"{left} events were never handled. {_ADVICE}")

    def _started(self) -> Delivery:
        if self._bus.ended:
            raise EvtrainError("This harness is closed. Make another.")
        if self._delivery is None:
            self._delivery = Delivery(self._bus, _TestsLoop(), self._timeout_s)
            self._delivery.start(())
        return self._delivery

    def _raise_errors(self) -> None:
        actors = self._delivery.actors if self._delivery else ()
        errors = [error for actor in actors if (error := actor.take_error()) is not None]
        if errors:
            raise errors[0] if len(errors) == 1 else BaseExceptionGroup("Handlers failed", errors)
