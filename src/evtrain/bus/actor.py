"""Delivery from one mailbox to its subscriber's handlers."""

import contextvars
import inspect
import threading
import time
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import anyio

from evtrain.bus.mailbox import Mailbox
from evtrain.bus.subscriber import Service, Subscriber
from evtrain.errors import describe

if TYPE_CHECKING:
    from evtrain.bus.delivery import Delivery

current_actor: contextvars.ContextVar["Actor | None"] = contextvars.ContextVar(
    "evtrain_actor", default=None
)

_CALLS_IN_A_TURN = 256  # handlers that never await must not starve the event loop

_Call = tuple[Callable[..., Any], tuple[Any, ...]]


class Actor:
    """A thread that calls one subscriber's handlers, one at a time and in order.

    The thread waits and reads the disk. When a handler returns an awaitable, the event loop
    takes over for as long as the following handlers are `async def` too, so a hand-over is
    paid once a batch and not once an event.
    """

    def __init__(self, mailbox: Mailbox, delivery: "Delivery") -> None:
        self.delivery = delivery
        self.mailbox = mailbox
        self.name = mailbox.subscription.name
        self.stats = mailbox.stats
        self.flushing = False
        self.competes = True  # with training, for the GIL
        self.starting_until = 0.0  # before then, a drain does not take it to be stuck
        self._in_hand = 0  # events taken from the mailbox and not yet handled
        self._event_failed = False
        self._error: BaseException | None = None
        self._marker: Future[None] | None = None
        self._lock = threading.Lock()
        self._async_handlers = {
            id(route.function)
            for route in mailbox.subscription.table.routes
            if inspect.iscoroutinefunction(route.function)
        }
        self.thread = threading.Thread(target=self._serve, name=f"evtrain-{self.name}", daemon=True)
        self._start_error: Exception | None = None
        try:
            self._start()
        except Exception as error:  # reported from the thread, which has to wait for `BeforeRun`
            self._start_error = error

    def _start(self) -> None:
        if isinstance(owner := self.mailbox.subscription.owner, Service):
            owner.start(self.delivery)

    def _finish(self) -> None:
        if isinstance(owner := self.mailbox.subscription.owner, Service):
            owner.stop()

    def take_error(self) -> BaseException | None:
        """The first error since this was last asked."""
        error, self._error = self._error, None
        return error

    def fail_for_good(self, error: Exception) -> None:
        self._error = self._error or error
        self.stats.error = self.stats.error or describe(error)
        self.delivery.report(self, error)  # first: a drain ends when its marker is passed
        self.abandon()

    def join(self, timeout_s: float) -> None:
        has_to_stop = isinstance(self.mailbox.subscription.owner, Service)
        if self.thread.is_alive() and (has_to_stop or not self.stats.abandoned):
            self.thread.join(timeout_s)

    def abandon(self) -> None:
        """Give up on the subscriber. The event in its hands counts as dropped."""
        with self._lock:
            self.stats.abandoned = True
            self.mailbox.count_dropped(self._in_hand)
            self._in_hand = 0
        self.mailbox.close()
        self._pass_marker()

    def stop(self) -> None:
        """Have the thread end. It is still busy only if a drain was interrupted."""
        if self._in_hand or self.mailbox.backlog:
            self.abandon()
        self.mailbox.close()

    def _serve(self) -> None:
        current_actor.set(self)
        if self._start_error is not None:
            self.fail_for_good(self._start_error)
            return
        while not self.mailbox.closed:
            self.mailbox.arrival().result()
            try:
                self.mailbox.refill()
            except Exception as error:  # the backlog is unreadable, and order is promised
                self._fail(error)
                self.mailbox.close()
            self._deliver_waiting()
        self._finish()

    def _deliver_waiting(self) -> None:
        started, cpu, competed = time.perf_counter(), time.thread_time(), self.competes
        self._deliver(self._calls())
        self.stats.seconds += time.perf_counter() - started
        self._count_cpu(cpu, competed)

    def _count_cpu(self, since: float, competed: bool) -> None:
        self.stats.cpu_seconds += time.thread_time() - since if competed else 0.0

    def _calls(self) -> Iterator[_Call]:
        """The calls to make for what is in memory. Each is accounted for when it returns."""
        mailbox, stats = self.mailbox, self.stats
        table, owner = mailbox.subscription.table, mailbox.subscription.owner
        settle = [(owner.caught_up, ())] if isinstance(owner, Subscriber) else []
        unsettled = False
        while (item := mailbox.pop()) is not None:
            if type(item) is Future:
                self._marker = item
                yield from settle
                unsettled = False
                self._pass_marker()
                continue
            event: Any = item
            self._in_hand, self._event_failed, unsettled = 1, False, True
            for target in table[type(event)]:
                if not stats.abandoned and (not target.intervals or target.takes(event)):
                    yield target.function, (event,)
            with self._lock:
                self._in_hand = 0
                if stats.abandoned:
                    return
                if self._event_failed:
                    stats.failed += 1
                else:
                    stats.delivered += 1
        if unsettled and not mailbox.closed:
            yield from settle

    def _deliver(self, calls: Iterator[_Call]) -> None:
        call = next(calls, None)
        while call is not None:
            try:
                result = call[0](*call[1])
                if result is not None and inspect.isawaitable(result):
                    call = self.delivery.host.call(self._metered, result, calls)
                    continue
            except BaseException as error:  # SystemExit too: it would end this thread silently
                self._fail(error)
            call = next(calls, None)

    @types.coroutine
    def _metered(
        self, first: Awaitable[Any], calls: Iterator[_Call]
    ) -> Generator[Any, Any, _Call | None]:
        """`_deliver_async`, timed between its waits: during one, the loop works for others."""
        turn, answer = self._deliver_async(first, calls), None
        resume: Callable[[Any], Any] = turn.send
        while True:
            cpu, competed = time.thread_time(), self.competes
            try:
                request = resume(answer)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]
            finally:
                self._count_cpu(cpu, competed)
            try:
                resume, answer = turn.send, (yield request)
            except BaseException as error:
                resume, answer = turn.throw, error

    async def _deliver_async(self, first: Awaitable[Any], calls: Iterator[_Call]) -> _Call | None:
        """Await `first` and the async calls that follow. Return the next call to make."""
        call: _Call | None = (lambda: first, ())
        count = 0
        while call is not None and (count == 0 or id(call[0]) in self._async_handlers):
            try:
                await call[0](*call[1])
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:  # SystemExit would end the shared event loop
                self._fail(error)
            count += 1
            call = next(calls, None)
            if count == _CALLS_IN_A_TURN:
                break
        return call

    def _pass_marker(self) -> None:
        with self._lock:
            marker, self._marker = self._marker, None
        if marker is not None:
            marker.set_result(None)

    def _fail(self, error: BaseException) -> None:
        self._event_failed, self._error = True, self._error or error
        if self.stats.error is None and not self.stats.abandoned:
            self.stats.error = describe(error)
            self.delivery.report(self, error)
