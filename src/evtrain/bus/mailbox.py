"""One subscriber's queue, and what happens when it is full."""

import threading
from collections import deque
from concurrent.futures import Future

from evtrain.bus.spill import Extent, SpillFile
from evtrain.bus.subscriber import SubscriberStats, Subscription
from evtrain.events import Event

# A marker is resolved by the reader when it gets there. It is not counted or dropped.
Marker = Future[None]
Item = Event | Marker


class Mailbox:
    """A queue with one writer at a time, which never waits, and one reader.

    Oldest first, items sit in `_spared`, `_items`, then `_overflow`. Disk is never touched
    under the lock, because the reader may be an event loop.
    """

    def __init__(self, subscription: Subscription, after_seq: int) -> None:
        self.subscription = subscription
        self.stats = SubscriberStats()
        self.backlog = 0
        self.closed = self.unsubscribed = False
        self.after_seq = after_seq
        self.until_seq: int | None = None
        self._spared: deque[Item] = deque()  # what "drop_oldest" came to and may not drop
        self._items: deque[Item] = deque()
        self._overflow: deque[Extent | list[Event] | list[Marker]] = deque()
        self._spill = SpillFile(subscription.name)
        self._arrival: Future[None] | None = None
        self._next_wake = 0.0
        self._lock = threading.Lock()

    def wanted(self, events: list[Event]) -> list[Event]:
        """Those of `events` that the subscriber asked for, and was subscribed for."""
        if self.unsubscribed:
            return []
        table = self.subscription.table
        events = [event for event in events if table[type(event)]]
        if any(route.every_n_steps > 1 for route in table.routes):
            events = [
                event
                for event in events
                if any(target.takes(event) for target in table[type(event)])
            ]
        if events and events[0].seq <= self.after_seq:
            events = [event for event in events if event.seq > self.after_seq]
        if self.until_seq is not None:
            events = [event for event in events if event.seq <= self.until_seq]
        return events

    def put(self, events: list[Event]) -> None:
        capacity, overflow = self.subscription.capacity, self.subscription.overflow
        room = len(events)
        if overflow == "spill":  # the reader can only make more room after this look
            room = 0 if self._overflow else max(0, capacity - len(self._items))
        chunks = [events[start : start + capacity] for start in range(room, len(events), capacity)]
        spilled = [] if self.closed else [self._spill.write(chunk) or chunk for chunk in chunks]
        with self._lock:
            if self.closed:
                self.stats.dropped += 0 if self.unsubscribed else len(events)
                self._spill.close()
                return
            self._items.extend(events[:room])
            self._overflow.extend(spilled)
            self.backlog += len(events)
            while overflow == "drop_oldest" and len(self._items) > capacity:
                oldest = self._items.popleft()
                if isinstance(oldest, Event) and oldest.frequent:
                    self.stats.dropped += 1
                    self.backlog -= 1
                else:
                    self._spared.append(oldest)
            self.stats.peak_lag = max(self.stats.peak_lag, self.backlog)

    def announce(self, now: float, early_s: float) -> None:
        """Wake the reader for what has been put, unless it is content to wait."""
        if self.backlog and now + early_s >= self._next_wake:
            self._next_wake = now + self.subscription.patience_s
            self._wake_reader()

    def count_dropped(self, count: int) -> None:
        with self._lock:
            self.stats.dropped += count

    def mark(self) -> Marker:
        """A future that is done once the reader has dealt with everything put so far."""
        marker: Marker = Future()
        with self._lock:
            if self.closed:
                marker.set_result(None)
            elif self._overflow:
                self._overflow.append([marker])
            else:
                self._items.append(marker)
        self._wake_reader()
        return marker

    def pop(self) -> Item | None:
        """The oldest item in memory. After `None`, wait for `arrival()` and `refill()`."""
        with self._lock:
            queue = self._spared or self._items
            if not queue:
                return None
            item = queue.popleft()
            if type(item) is not Future:
                self.backlog -= 1
            return item

    def peek(self) -> Event | None:
        with self._lock:
            return next((x for x in (*self._spared, *self._items) if isinstance(x, Event)), None)

    @property
    def spilled(self) -> bool:
        return bool(self._overflow)

    def refill(self) -> None:
        """Bring the oldest overflow back, if memory is empty."""
        with self._lock:
            if self._items or not self._overflow:
                return
            chunk = self._overflow[0]  # stays in place, so that newer events queue behind it
        items = self._spill.read(chunk) if isinstance(chunk, Extent) else chunk
        with self._lock:
            if not self.closed:
                self._items.extend(items)
                self._overflow.popleft()

    def arrival(self) -> Future[None]:
        """A future that is done once there is something to read, or the mailbox is closed."""
        arrival: Future[None] = Future()
        with self._lock:
            if self._spared or self._items or self._overflow or self.closed:
                arrival.set_result(None)
            else:
                self._arrival = arrival
        return arrival

    def unsubscribe(self) -> None:
        """Close at the reader's own wish: what is left is unwanted, not dropped."""
        self.unsubscribed = True
        self.close()

    def close(self) -> None:
        """Count what is left as dropped, and release whoever waits."""
        with self._lock:
            self.closed = True
            self.stats.dropped += 0 if self.unsubscribed else self.backlog
            self.backlog = 0
            left: list[Item] = [*self._spared, *self._items]
            left += [item for chunk in self._overflow if isinstance(chunk, list) for item in chunk]
            for queue in (self._spared, self._items, self._overflow):
                queue.clear()
        self._spill.close()
        for item in left:
            if isinstance(item, Future):
                item.set_result(None)
        self._wake_reader()

    def _wake_reader(self) -> None:
        with self._lock:
            arrival, self._arrival = self._arrival, None
        if arrival is not None:
            arrival.set_result(None)
