"""The bus: one FIFO in, one mailbox for each subscriber out."""

import dataclasses
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from evtrain.bus.inbox import Inbox
from evtrain.bus.mailbox import Mailbox
from evtrain.bus.routes import Interest, Route, RouteTable, is_same
from evtrain.bus.shipping import pack
from evtrain.bus.subscriber import BUILT_IN_PATIENCE_S, Overflow, Subscription
from evtrain.errors import ConfigurationError, describe
from evtrain.events import AfterRun, BeforeRun, Event

if TYPE_CHECKING:
    from evtrain.bus.delivery import Delivery

logger = logging.getLogger("evtrain")

E = TypeVar("E", bound=Event)

# Waking a thread costs more than a small model's step, so frequent events travel in rounds.
ROUND_S = 0.02
_ROUND_PER_MAILBOX_S = 0.002  # so that waking many subscribers does not fill the round
# In a longer round, events live to set off full garbage collections, which take 0.2 s beside torch.
_ROUND_EVENTS = 512
_ROUND_EVENTS_PER_MAILBOX = 32


class Counters(Protocol):
    @property
    def epoch(self) -> int: ...
    @property
    def iter(self) -> int: ...
    @property
    def step(self) -> int: ...


@dataclasses.dataclass(slots=True)
class Gate:
    """Holds back all later events until `ready()`. `release()` may give one of its own."""

    ready: Callable[[], bool]
    release: Callable[[], Event | None]


_Unbuilt = tuple[type[Event], dict[str, Any]]


class Bus:
    """A trainer's subscriptions and its FIFO. During a run, a `Delivery` serves them."""

    def __init__(self) -> None:
        self.inbox = Inbox()
        self.counters: Counters = SimpleNamespace(epoch=0, iter=0, step=0)
        self.delivery: Delivery | None = None
        self.subscriptions: list[Subscription] = []
        self.seq = self.rank = 0
        self.ended = False  # from a run's `AfterRun` until the next is claimed
        self.wake = threading.Event()
        self.lock = threading.RLock()  # it keeps the FIFO in `seq` order
        self._dispatch_lock = threading.RLock()
        self._fifo: deque[Event | _Unbuilt | Gate | Future[None]] = deque()
        self._early: list[Event] = []
        self.set_mailboxes([])

    # Subscribing

    def set_mailboxes(self, mailboxes: list[Mailbox]) -> None:
        """Replace the list, which other threads may be reading, and all that follows from it."""
        self.mailboxes = [box for box in mailboxes if not box.unsubscribed]
        active = [box for box in self.mailboxes if box.until_seq is None]
        self.listeners = RouteTable(r for box in active for r in box.subscription.demands)
        prompt = (box.subscription for box in active if not box.subscription.patience_s)
        self._prompt = RouteTable(route for each in prompt for route in each.table.routes)
        self.blocking = [box for box in active if box.subscription.overflow == "block"]
        patience_s = min((box.subscription.patience_s for box in active), default=0.0)
        wanted_s = max(ROUND_S, patience_s, _ROUND_PER_MAILBOX_S * len(active))
        self.round_s = min(wanted_s, BUILT_IN_PATIENCE_S)
        self._round_events = max(_ROUND_EVENTS, _ROUND_EVENTS_PER_MAILBOX * len(active))

    def subscribe(self, subscription: Subscription) -> None:
        if subscription.process:
            pack(subscription)  # to refuse it now. Each run takes a copy as it begins.
        with self.lock:
            self.subscriptions.append(subscription)
            if self.delivery is not None and not self.ended:
                self.delivery.add(subscription)

    def unsubscribe(self, owner: object) -> bool:
        with self.lock:
            found = [each for each in self.subscriptions if is_same(each.owner, owner)]
            for subscription in found:
                self.subscriptions.remove(subscription)
                if self.delivery is not None:
                    self.delivery.retire(subscription)
        return bool(found)

    def listen(self, wanted: Interest, capacity: int, overflow: Overflow) -> Mailbox:
        """A mailbox without an actor, for the current run or the next, with both of its ends."""
        routes = [Route(_unused, *wanted), Route(_unused, (BeforeRun, AfterRun), 1)]
        with self.lock:
            mailbox = Mailbox(Subscription(None, "events", routes, capacity, overflow), self.seq)
            self.set_mailboxes([*self.mailboxes, mailbox])
        return mailbox

    # Between runs

    def open(self) -> None:
        """Take commands and events for the run that is about to begin."""
        with self.lock:
            self.ended = False
            self.inbox.open()

    @property
    def has_early(self) -> bool:
        return bool(self._early)

    def publish_early(self) -> None:
        with self.lock:
            early, self._early = self._early, []
            for event in early:
                self._publish(event)

    def refuse(self, error: BaseException) -> None:
        """The run could not begin. End the streams and tickets that were waiting for it."""
        with self._dispatch_lock, self.lock:
            self.emit(AfterRun, {"status": "failed", "error": describe(error)})
            self.dispatch()
            self.ended = True
            self.set_mailboxes([])
        self.inbox.close()

    def detach(self) -> None:
        """In a forked child, which has none of the threads: behave as a run that has ended."""
        self.lock, self.ended, self.delivery = threading.RLock(), True, None
        self.set_mailboxes([])
        self.inbox = Inbox()
        self.inbox.close()

    # Publishing

    def build(self, cls: type[E], fields: dict[str, Any]) -> E:
        """An event with the next `seq` and the current counters, unless `fields` has others."""
        with self.lock:
            event: E = cls.__pydantic_validator__.validate_python(self._stamp(fields))
        return event

    def emit(self, cls: type[E], fields: dict[str, Any]) -> E:
        with self.lock:
            event = self.build(cls, fields)
            self._enqueue(event)
        return event

    def post(self, cls: type[Event], fields: dict[str, Any]) -> None:
        """As `emit`, for the loop's own events, but the dispatcher builds the event.

        Between two steps the processor's caches are cold, so building is cheaper in a batch.
        So `fields` must hold nothing that changes afterwards.
        """
        with self.lock:
            self._fifo.append((cls, self._stamp(fields)))
        if not cls.frequent and self._prompt[cls]:  # the others would sleep on anyway
            self.wake.set()

    def emit_later(
        self,
        cls: type[Event],
        ready: Callable[[], bool],
        fields: Callable[[], dict[str, Any]],
        **known: Any,
    ) -> None:
        """Keep an event's place in the order. The dispatcher builds it once `ready()`."""
        with self.lock:
            stamp = self._stamp(known)
            self.hold(Gate(ready, lambda: cls(**stamp, **fields())))

    def hold(self, gate: Gate) -> None:
        self._fifo.append(gate)

    def publish(self, event: Event) -> None:
        """Queue a copy of `event` that has its `seq`, and the counters that it left unset."""
        check_publishable(event)
        if self.lock._is_owned():  # type: ignore[attr-defined]
            self._early.append(event)  # a signal's handler, which would overtake what it interrupts
            return
        with self.lock:
            self._publish(event)

    def _publish(self, event: Event) -> None:
        if self.ended:
            logger.warning("%s was published after the run had ended.", type(event).__name__)
        elif self.delivery is None:
            self._early.append(event)
            return
        if self.listeners[type(event)]:
            self._enqueue(self.stamped(event))

    def stamped(self, event: Event) -> Event:
        given = event.model_fields_set - {"seq"}
        return event.model_copy(update={k: v for k, v in self._stamp({}).items() if k not in given})

    def queue(self, events: Sequence[Event]) -> None:
        """Take events that have their `seq` already, where there is no loop to make them."""
        if events:
            with self.lock:
                self.counters, self.seq = events[-1], max(self.seq, events[-1].seq)
                self._fifo.extend(events)

    def _stamp(self, fields: dict[str, Any]) -> dict[str, Any]:
        counters = self.counters
        self.seq += 1
        if not self.seq % self._round_events:
            self.wake.set()
        return {
            "seq": self.seq,
            "time": time.time(),
            "rank": self.rank,
            "epoch": counters.epoch,
            "iter": counters.iter,
            "step": counters.step,
            **fields,
        }

    def _enqueue(self, event: Event) -> None:
        if not self.ended:
            self._fifo.append(event)
            if not event.frequent:
                self.wake.set()
        elif self.delivery is not None:  # nothing follows `AfterRun`
            for actor in self.delivery.actors:
                actor.mailbox.count_dropped(len(actor.mailbox.wanted([event])))

    # Fan-out

    def dispatch(self) -> None:
        """Move events to the mailboxes, up to the first gate that is still shut.

        An error here, such as a device's, fails the run. It must not end the dispatcher.
        """
        with self._dispatch_lock:
            fifo, events, reached = self._fifo, list[Event](), list[Future[None]]()
            for _ in range(len(fifo)):
                item = fifo[0]
                try:
                    if type(item) is tuple:
                        events.append(item[0].__pydantic_validator__.validate_python(item[1]))
                    elif type(item) is Gate:
                        if not item.ready():
                            break
                        if (released := item.release()) is not None:
                            events.append(released)
                    elif type(item) is Future:
                        reached.append(item)
                    else:
                        events.append(item)  # type: ignore[arg-type]
                except Exception as error:
                    self.inbox.fail(error)
                fifo.popleft()
            now, is_full = time.monotonic(), 2 * len(events) >= self._round_events
            for mailbox in self.mailboxes:
                try:
                    if events and (wanted := mailbox.wanted(events)):
                        mailbox.put(wanted)
                except Exception as error:
                    self.inbox.fail(error)
                mailbox.announce(now, early_s=BUILT_IN_PATIENCE_S * is_full)
            for future in reached:
                future.set_result(None)

    def dispatched(self) -> Future[None]:
        """A future that is done once everything published so far is in the mailboxes."""
        future: Future[None] = Future()
        with self.lock:
            if self.delivery is None:
                future.set_result(None)
            else:
                self._fifo.append(future)
                self.wake.set()
        return future

    def discard(self) -> None:
        """Empty the FIFO of what an interrupted run left behind a gate."""
        with self._dispatch_lock:
            self._fifo = deque(item for item in self._fifo if type(item) is Future)
            self.dispatch()

    def congested(self) -> bool:
        """Whether a mailbox with `overflow="block"` is full."""
        self.dispatch()
        return any(
            box.backlog >= box.subscription.capacity for box in self.blocking if not box.closed
        )


def check_publishable(event: object) -> None:
    if not isinstance(event, Event) or isinstance(event, BeforeRun | AfterRun):
        raise ConfigurationError(
            f"Cannot publish {event!r}. Pass an instance of your own ev.Event subclass."
        )


def _unused(event: Event) -> None:
    """A stream's routes only select: its reader pulls the events."""
