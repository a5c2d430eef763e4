"""The bus: one FIFO in, one mailbox for each subscriber out."""

import dataclasses
import itertools
import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import anyio

from evtrain.bus.actor import Actor, current_actor
from evtrain.bus.aio import EventLoopHost, completion
from evtrain.bus.drain import POLL_S, Drain
from evtrain.bus.inbox import Inbox
from evtrain.bus.mailbox import Mailbox
from evtrain.bus.routes import Interest, Route, RouteTable
from evtrain.bus.stream import EventStream
from evtrain.bus.subscriber import BUILT_IN_PATIENCE_S, Overflow, SubscriberStats, Subscription
from evtrain.errors import ConfigurationError, SubscriberError, describe
from evtrain.events import AfterRun, BeforeRun, Event, SubscriberFailed

logger = logging.getLogger("evtrain")

E = TypeVar("E", bound=Event)

# Waking a thread costs more than a small model's step, so frequent events travel in rounds.
ROUND_S = 0.02
# `AfterRun` waits this long for laggards, so that their failures and events precede it.
_GRACE_S = 1.0


class Counters(Protocol):
    epoch: int
    iter: int
    step: int


@dataclasses.dataclass
class _Unstarted:
    epoch: int = 0
    iter: int = 0
    step: int = 0


@dataclasses.dataclass(slots=True)
class Gate:
    """Holds back all later events until `ready()`. `release()` may give one of its own."""

    ready: Callable[[], bool]
    release: Callable[[], Event | None]


_Unbuilt = tuple[type[Event], dict[str, Any]]


class Bus:
    """A trainer's subscriptions and, between `open` and `close`, the threads that serve them.

    Publishing only appends to the FIFO. A dispatcher thread does the fan-out, and not the
    event loop, so that a handler which blocks the loop cannot hold up plain subscribers.
    """

    def __init__(self) -> None:
        self.inbox = Inbox()
        self.counters: Counters = _Unstarted()
        self.listeners = RouteTable(())
        self.blocking: list[Mailbox] = []
        self._subscriptions: list[Subscription] = []
        self._mailboxes: list[Mailbox] = []  # of this run, or streams that wait for the next
        self._actors: list[Actor] = []
        self._host: EventLoopHost | None = None  # set while a run is open
        self._fifo: deque[Event | _Unbuilt | Gate | Future[None]] = deque()
        self._early: list[Event] = []
        self._seq = self._last_seq = 0
        self._ended = False
        self._timeout_s, self._round_s = 0.0, ROUND_S
        self._dispatcher: threading.Thread | None = None
        self._wake = threading.Event()
        # Reentrant, because a signal handler may publish. It keeps the FIFO in `seq` order.
        self._lock = threading.RLock()
        self._dispatch_lock = threading.RLock()

    # Subscribing

    def subscribe(self, subscription: Subscription) -> None:
        with self._lock:
            self._subscriptions.append(subscription)
            if self._host is not None and not self._ended:
                self._start_actor(subscription, self._host)
            self._reroute()

    def unsubscribe(self, owner: object) -> bool:
        """What is already published still arrives, unless a handler removes itself."""
        with self._lock:
            # Compared by equality, because each look-up of a method makes a new object.
            found = [each for each in self._subscriptions if each.owner == owner]
            self._subscriptions = [each for each in self._subscriptions if each not in found]
            for actor in self._actors:
                if actor.mailbox.subscription in found:
                    actor.mailbox.until_seq = self._seq
                    if actor is current_actor.get():
                        actor.mailbox.unsubscribe()
            self._reroute()
        return bool(found)

    def stream(self, wanted: Interest, capacity: int, overflow: Overflow) -> EventStream:
        routes = [Route(_unused, (*wanted.types, AfterRun), 1)]
        subscription = Subscription(None, "events", routes, capacity, overflow)
        with self._lock:
            mailbox = Mailbox(subscription, self._seq)
            self._mailboxes = [*self._mailboxes, mailbox]
            self._reroute()
        return EventStream(mailbox, wanted.types)

    def _start_actor(self, subscription: Subscription, host: EventLoopHost) -> None:
        actor = Actor(Mailbox(subscription, self._seq), host, self)
        self._actors = [*self._actors, actor]
        self._mailboxes = [*self._mailboxes, actor.mailbox]
        actor.thread.start()

    def _reroute(self) -> None:
        active = [box for box in self._mailboxes if box.until_seq is None]
        self.listeners = RouteTable(r for box in active for r in box.subscription.table.routes)
        patience_s = min((box.subscription.patience_s for box in active), default=0.0)
        self._round_s = min(max(ROUND_S, patience_s), BUILT_IN_PATIENCE_S)
        self.blocking = [box for box in active if box.subscription.overflow == "block"]

    # Publishing

    def build(self, cls: type[E], fields: dict[str, Any]) -> E:
        """An event with the next `seq` and the current counters, unless `fields` has others."""
        with self._lock:
            event: E = cls.__pydantic_validator__.validate_python(self._stamp(fields))
        return event

    def emit(self, cls: type[E], fields: dict[str, Any]) -> E:
        with self._lock:
            event = self.build(cls, fields)
            self._enqueue(event)
        return event

    def post(self, cls: type[Event], fields: dict[str, Any]) -> None:
        """As `emit`, for the loop's own events, but the dispatcher builds the event.

        Between two steps the processor's caches are cold, and building costs three times what
        it does in a batch.
        """
        with self._lock:
            self._fifo.append((cls, self._stamp(fields)))
        if not cls.frequent:
            self._wake.set()

    def emit_later(
        self,
        cls: type[Event],
        ready: Callable[[], bool],
        fields: Callable[[], dict[str, Any]],
        **known: Any,
    ) -> None:
        """Keep an event's place in the order. The dispatcher builds it once `ready()`."""
        with self._lock:
            stamp = self._stamp(known)
            self.hold(Gate(ready, lambda: cls(**stamp, **fields())))

    def hold(self, gate: Gate) -> None:
        self._fifo.append(gate)

    def publish(self, event: Event) -> None:
        """Queue a copy of `event` that has its `seq`, and the counters that it left unset."""
        if not isinstance(event, Event) or isinstance(event, BeforeRun | AfterRun):
            raise ConfigurationError(
                f"Cannot publish {event!r}. Pass an instance of your own ev.Event subclass."
            )
        with self._lock:
            if self._ended:
                logger.warning("%s was published after the run had ended.", type(event).__name__)
            elif self._host is None:
                self._early.append(event)
                return
            if self.listeners[type(event)]:
                given = event.model_fields_set - {"seq"}
                stamp = {key: value for key, value in self._stamp({}).items() if key not in given}
                self._enqueue(event.model_copy(update=stamp))

    def _stamp(self, fields: dict[str, Any]) -> dict[str, Any]:
        counters = self.counters
        self._seq += 1
        return {
            "seq": self._seq,
            "time": time.time(),
            "epoch": counters.epoch,
            "iter": counters.iter,
            "step": counters.step,
            **fields,
        }

    def _enqueue(self, event: Event) -> None:
        if self._ended:  # nothing follows `AfterRun`
            for actor in self._actors:
                actor.mailbox.count_dropped(len(actor.mailbox.wanted([event])))
            return
        self._fifo.append(event)
        if not event.frequent:
            self._wake.set()

    # Fan-out

    def dispatch(self) -> None:
        """Move events to the mailboxes, up to the first gate that is still shut."""
        with self._dispatch_lock:
            fifo, events, reached = self._fifo, list[Event](), list[Future[None]]()
            for _ in range(len(fifo)):
                item = fifo[0]
                if type(item) is tuple:
                    events.append(item[0].__pydantic_validator__.validate_python(item[1]))
                elif type(item) is Gate:
                    try:
                        if not item.ready():
                            break
                        if (released := item.release()) is not None:
                            events.append(released)
                    except Exception as error:  # how an asynchronous device error shows
                        self.inbox.fail(error)
                elif type(item) is Future:
                    reached.append(item)
                else:
                    events.append(item)  # type: ignore[arg-type]
                fifo.popleft()
            now = time.monotonic()
            for mailbox in self._mailboxes:
                if events and (wanted := mailbox.wanted(events)):
                    mailbox.put(wanted)
                mailbox.announce(now)
            for future in reached:
                future.set_result(None)

    def congested(self) -> bool:
        """Whether a mailbox with `overflow="block"` is full."""
        self.dispatch()
        return any(
            box.backlog >= box.subscription.capacity for box in self.blocking if not box.closed
        )

    def _dispatch_rounds(self) -> None:
        while self._host is not None:
            self._wake.wait(self._round_s)
            self._wake.clear()
            self.dispatch()

    def _dispatched(self) -> Future[None]:
        """A future that is done once everything published so far is in the mailboxes."""
        future: Future[None] = Future()
        with self._lock:
            if self._host is None:
                future.set_result(None)
            else:
                self._fifo.append(future)
                self._wake.set()
        return future

    async def flush(self) -> None:
        caller = current_actor.get()
        if caller is not None:
            caller.flushing = True  # nobody may wait for an actor that waits for the others
        try:
            await completion(self._dispatched())
            markers = {actor: actor.mailbox.mark() for actor in self._actors}
            for unfinished in Drain(self._timeout_s, self._give_up).pending(markers, caller):
                with anyio.move_on_after(POLL_S):
                    await completion(unfinished[0])
        finally:
            if caller is not None:
                caller.flushing = False

    # One run

    def open(self) -> None:
        """Take commands and events for the run that is about to begin."""
        with self._lock:
            self._ended = False
            self.inbox.open()

    def begin(
        self,
        host: EventLoopHost,
        counters: Counters,
        drain_timeout_s: float,
        built_in: Iterable[Subscription],
        fields: dict[str, Any],
    ) -> BeforeRun:
        """Publish `BeforeRun`, then what was waiting for it, and start the threads."""
        with self._lock:
            self._host, self.counters, self._timeout_s = host, counters, drain_timeout_s
            self._dispatcher = threading.Thread(
                target=self._dispatch_rounds, name="evtrain-bus", daemon=True
            )
            self._dispatcher.start()
            for subscription in (*built_in, *self._subscriptions):
                self._start_actor(subscription, host)
            self._reroute()
            event = self.emit(BeforeRun, fields)
            early, self._early = self._early, []
            for each in early:
                self.publish(each)
        return event

    def refuse(self, error: BaseException) -> None:
        """The run could not begin. End the streams and tickets that were waiting for it."""
        with self._lock:
            event = self.build(AfterRun, {"status": "failed", "error": describe(error)})
            streams, self._mailboxes = self._mailboxes, []
            self._ended = True
        for mailbox in streams:
            mailbox.put([event])
            mailbox.announce(time.monotonic())
        self.inbox.close()

    def settle(self) -> None:
        """Before `AfterRun`: wait wholly for critical subscribers, and briefly for the rest."""
        self.inbox.close()
        self._dispatched().result()
        markers = {actor: actor.mailbox.mark() for actor in self._actors}
        critical = {a: marker for a, marker in markers.items() if a.mailbox.subscription.critical}
        self._drain = Drain(self._timeout_s, self._give_up)
        self._drain.wait(markers, _GRACE_S)
        self._drain.wait(critical)

    def end(self, fields: dict[str, Any]) -> None:
        """Publish `AfterRun` and drain."""
        with self._lock:
            self._last_seq = self.emit(AfterRun, fields).seq
            self._ended = True
        self._dispatched().result()
        self._drain.wait({actor: actor.mailbox.mark() for actor in self._actors})

    def close(self) -> dict[str, SubscriberStats]:
        """End the threads. What an interrupted drain left is counted as dropped."""
        with self._lock:
            host, self._host = self._host, None
            actors, self._actors = self._actors, []
            self._ended = True
        assert host is not None
        self.inbox.close()
        self._wake.set()
        if self._dispatcher is not None:
            self._dispatcher.join()
        self.dispatch()
        for actor in actors:
            actor.stop()
        host.close(min(self._timeout_s, _GRACE_S))
        with self._lock:
            served = [actor.mailbox for actor in actors]
            self._mailboxes = [
                box
                for box in self._mailboxes
                if box not in served and not box.closed and box.after_seq >= self._last_seq
            ]
            self._reroute()
        return _statistics(actors)

    def detach(self) -> None:
        """In a forked child, which has none of the threads: behave as a run that has ended."""
        self._lock, self._ended, self._actors = threading.RLock(), True, []
        self.inbox = Inbox()
        self.inbox.close()

    def _give_up(self, actor: Actor) -> None:
        actor.abandon()
        error = TimeoutError(
            f"abandoned after no progress for {self._timeout_s:g} s. "
            "Raise `drain_timeout` if one event may take that long."
        )
        actor.stats.error = actor.stats.error or describe(error)
        self.report(actor, error)

    def report(self, actor: Actor, error: BaseException) -> None:
        logger.error("The subscriber %s failed.", actor.name, exc_info=error)
        trace = "".join(traceback.format_exception(error))
        fields = {"subscriber": actor.name, "error": describe(error), "traceback": trace}
        self.emit(SubscriberFailed, fields)
        if actor.mailbox.subscription.critical:
            failure = SubscriberError(
                f"The critical subscriber {actor.name} failed: {describe(error)}"
            )
            failure.__cause__ = error
            self.inbox.fail(failure)


def _statistics(actors: Iterable[Actor]) -> dict[str, SubscriberStats]:
    by_name: dict[str, SubscriberStats] = {}
    for actor in actors:
        names = itertools.chain([actor.name], (f"{actor.name}#{n}" for n in itertools.count(2)))
        name = next(name for name in names if name not in by_name)
        by_name[name] = dataclasses.replace(actor.stats)
        if actor.stats.dropped:
            logger.warning("%s missed %d events.", name, actor.stats.dropped)
    return by_name


def _unused(event: Event) -> None:
    """A stream's routes only select: its reader pulls the events."""
