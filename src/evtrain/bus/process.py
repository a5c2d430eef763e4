"""A subscriber with `process=True`, from the trainer's side. `worker.py` is its process."""

import contextlib
import pickle
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TYPE_CHECKING

from evtrain.bus.actor import Actor
from evtrain.bus.child import Child
from evtrain.bus.mailbox import Mailbox
from evtrain.bus.shipping import pack, pack_event_types
from evtrain.errors import ConfigurationError, SubscriberError
from evtrain.events import read_event, to_json

if TYPE_CHECKING:
    from evtrain.bus.delivery import Delivery

_BATCH_EVENTS = 256
_START_S = 60.0
_EXIT_S = 5.0


class ProcessActor(Actor):
    """Hands over a batch at a time. The backlog stays in the mailbox, under its own rules."""

    def __init__(self, mailbox: Mailbox, delivery: "Delivery") -> None:
        self._child: Child | None = None
        self._answers: SimpleQueue[None] = SimpleQueue()
        self._counted = 0, 0  # delivered and failed, by the process's own count
        super().__init__(mailbox, delivery)

    def _start(self) -> None:
        subscription = self.mailbox.subscription
        packed = pack(subscription), pack_event_types(subscription)
        handlers: dict[str, Callable[..., object]] = {
            "ready": lambda: setattr(self, "starting_until", 0.0),
            "progress": self._progress,
            "error": self._raised,
            "publish": self._publish,
            "write": self._write,
        }
        self._child = Child("evtrain.bus.worker", self.delivery.bus, handlers, self._ended)
        self.starting_until = time.monotonic() + _START_S
        self._child.send("begin", *packed)

    def _finish(self) -> None:
        if self._child is not None:
            self._child.send("end")
            self._child.stop(0 if self.stats.abandoned else _EXIT_S)

    def abandon(self) -> None:
        super().abandon()
        self._answers.put(None)

    def join(self, timeout_s: float) -> None:
        if self.thread.is_alive():
            self.thread.join()  # it runs none of the user's code, and ends with the process

    def _deliver_waiting(self) -> None:
        assert self._child is not None
        lines: list[tuple[str, bytes]] = []
        while len(lines) < _BATCH_EVENTS and (item := self.mailbox.pop()) is not None:
            if isinstance(item, Future):
                self._marker = item
                break
            try:
                lines.append((item.type, to_json(item)))
            except ValueError as error:
                self.stats.failed += 1
                self._fail(error)
        with self._lock:
            self._in_hand = len(lines)
        if lines and not self.stats.abandoned:
            self._child.send("events", lines)
            self._answers.get()
        self._pass_marker()

    def _progress(self, delivered: int, failed: int, seconds: float, batch_done: bool) -> None:
        with self._lock:
            if not self.stats.abandoned:
                before, self._counted = self._counted, (delivered, failed)
                self.stats.delivered += delivered - before[0]
                self.stats.failed += failed - before[1]
                self.stats.seconds = seconds
                self._in_hand -= delivered + failed - sum(before)
            if batch_done:  # any that are left did not come through JSON as what they were
                self.mailbox.count_dropped(self._in_hand)
                self._in_hand = 0
        if batch_done:
            self._answers.put(None)

    def _raised(self, pickled: bytes, kind: str, message: str, trace: str) -> None:
        try:
            error = pickle.loads(pickled)
        except Exception:  # its class exists only there
            error = type(kind, (Exception,), {})(message)
        error.add_note(f"In the subscriber's process:\n{trace}")
        self._fail(error)

    def _publish(self, name: str, line: bytes) -> None:
        try:
            self.delivery.bus.publish(read_event(name, line, must_fit=True))
        except ConfigurationError as error:
            self._fail(error)

    def _ended(self, how: str) -> None:
        if not self.mailbox.closed:
            self.fail_for_good(SubscriberError(how))
        self._answers.put(None)

    def _write(self, stream: str, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed stream is not its crash
            print(text, end="", file=getattr(sys, stream), flush=True)
