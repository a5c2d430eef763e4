"""One run's threads: starting them, draining them, and what became of the events."""

import dataclasses
import functools
import itertools
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import anyio

from evtrain.bus.actor import Actor, current_actor
from evtrain.bus.aio import Host, completion
from evtrain.bus.core import Bus, Counters
from evtrain.bus.drain import POLL_S, Drain
from evtrain.bus.mailbox import Mailbox
from evtrain.bus.process import ProcessActor
from evtrain.bus.subscriber import SubscriberStats, Subscription
from evtrain.errors import SubscriberError, describe
from evtrain.events import AfterRun, BeforeRun, Event, SubscriberFailed

logger = logging.getLogger("evtrain")

DRAIN_TIMEOUT_S = 60.0
_GRACE_S = 1.0
_MAX_RELAYS = 16  # handlers that answer each other's events might never fall quiet


class Delivery:
    """A dispatcher thread, and an actor for each subscription.

    The fan-out is not done on the event loop, so that a handler which blocks that loop cannot
    hold up plain subscribers.
    """

    def __init__(
        self,
        bus: Bus,
        host: Host,
        drain_timeout_s: float = DRAIN_TIMEOUT_S,
        chores: Sequence[Callable[[], None]] = (),
    ) -> None:
        self.bus = bus
        self.host = host
        self.actors: list[Actor] = []
        self.announced: dict[str, Any] = {}  # the fields of `BeforeRun`
        self._timeout_s = drain_timeout_s
        self._chores = chores  # for each round
        self._interrupted = self._has_begun = False
        self._last_seq = math.inf
        self._dispatcher = threading.Thread(target=self._dispatch, name="evtrain-bus", daemon=True)

    def start(self, built_in: Iterable[Subscription]) -> None:
        with self.bus.lock:
            self.bus.delivery = self
            self._dispatcher.start()
            for subscription in (*built_in, *self.bus.subscriptions):
                self.add(subscription)

    def begin(
        self, counters: Counters, built_in: Iterable[Subscription], fields: dict[str, Any]
    ) -> BeforeRun:
        """Start the threads and publish `BeforeRun`, then what was waiting for it."""
        bus = self.bus
        with bus.lock:
            bus.counters, self.announced = counters, fields
            self.start(built_in)
            event = bus.emit(BeforeRun, fields)
            self._has_begun = True
            bus.publish_early()
        return event

    def _dispatch(self) -> None:
        bus = self.bus
        while bus.delivery is self:
            bus.wake.wait(bus.round_s)
            bus.wake.clear()
            for chore in self._chores:
                chore()
            if self._has_begun and bus.has_early:
                bus.publish_early()
            bus.dispatch()

    def add(self, subscription: Subscription) -> None:
        if subscription.keeps_record and self.announced.get("fast_dev_run"):
            return
        if subscription.ranks is not None and self.bus.rank not in subscription.ranks:
            return
        kind = ProcessActor if subscription.process else Actor
        actor = kind(Mailbox(subscription, self.bus.seq), self)
        if subscription.keeps_record and self._has_begun:
            actor.mailbox.put(actor.mailbox.wanted([self.bus.build(BeforeRun, self.announced)]))
        actor.thread.start()
        self.actors = [*self.actors, actor]
        self.bus.set_mailboxes([*self.bus.mailboxes, actor.mailbox])

    def actors_of(self, owner: object) -> list[Actor]:
        return [actor for actor in self.actors if actor.mailbox.subscription.owner is owner]

    def by_name(self) -> dict[str, Actor]:
        """A second subscriber of one name is `name#2`."""
        found: dict[str, Actor] = {}
        for actor in self.actors:
            names = itertools.chain([actor.name], (f"{actor.name}#{n}" for n in itertools.count(2)))
            found[next(name for name in names if name not in found)] = actor
        return found

    def retire(self, subscription: Subscription) -> None:
        """What is already published still arrives, unless a handler removes itself."""
        actor = next((a for a in self.actors if a.mailbox.subscription is subscription), None)
        if actor is None:
            return
        mailbox = actor.mailbox
        mailbox.until_seq = self.bus.seq
        if actor is current_actor.get():
            mailbox.unsubscribe()
        else:
            self.bus.dispatched().add_done_callback(
                lambda _: mailbox.mark().add_done_callback(lambda _: mailbox.unsubscribe())
            )
        self.bus.set_mailboxes(self.bus.mailboxes)

    def report(self, actor: Actor, error: BaseException) -> None:
        logger.error("The subscriber %s failed.", actor.name, exc_info=error)
        trace = "".join(traceback.format_exception(error))
        fields = {"subscriber": actor.name, "error": describe(error), "traceback": trace}
        self.bus.emit(SubscriberFailed, fields)
        if actor.mailbox.subscription.critical:
            failure = SubscriberError(
                f"The critical subscriber {actor.name} failed: {describe(error)}"
            )
            failure.__cause__ = error
            self.bus.inbox.fail(failure)

    def _markers(self) -> dict[Actor, Future[None]]:
        return {actor: actor.mailbox.mark() for actor in self.actors}

    def wait_for(self, chosen: Callable[[Subscription], bool]) -> None:
        """Give these subscribers a moment to handle what has been published. For any thread."""
        if boxes := [a.mailbox for a in self.actors if chosen(a.mailbox.subscription)]:
            wait([self.bus.dispatched()], _GRACE_S)
            wait([box.mark() for box in boxes], _GRACE_S)

    def drain(self) -> None:
        """Where no loop runs: wait until subscribers, and their answers to each other, are done."""
        drain, seq, deadline = Drain(self._timeout_s, self._abandon), -1, math.inf
        while seq != (seq := self.bus.seq):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Handlers still answer each other after {self._timeout_s:g} s.")
            self.bus.dispatch()
            drain.wait(self._markers())
            deadline = min(deadline, time.monotonic() + self._timeout_s)

    async def flush(self) -> None:
        caller = current_actor.get()
        if caller is not None:
            caller.flushing = True  # nobody may wait for an actor that waits for the others

        def stop_waiting(actor: Actor) -> None:  # it may yet recover, so it keeps its backlog
            logger.warning("flush gave up on %s, which makes no progress.", actor.name)
            del markers[actor]

        try:
            await completion(self.bus.dispatched())
            markers = self._markers()
            for unfinished in Drain(self._timeout_s, stop_waiting).pending(markers, caller):
                with anyio.move_on_after(POLL_S):
                    await completion(unfinished[0])
        finally:
            if caller is not None:
                caller.flushing = False

    @functools.cached_property
    def _drain(self) -> Drain:
        """The shutdown's one drain, whose clocks start when it is first needed."""
        return Drain(self._timeout_s, self._abandon)

    def stop_cpu_clocks(self) -> None:
        """From now on, computing takes nothing from training."""
        for actor in self.actors:
            actor.competes = False

    def settle(self, hurried: bool) -> None:
        """Let what subscribers still have to say precede `AfterRun`.

        Critical ones are waited for, and so is everyone if user events have a listener, since
        any handler may be about to publish one. Other laggards get a moment to report a failure.
        """
        bus = self.bus
        bus.inbox.close()
        drain = self._drain
        types = {cls for route in bus.listeners.routes for cls in route.types}
        relays = any(cls.__module__ != Event.__module__ for cls in types)
        self._interrupted = True
        if hurried:
            return
        for _ in range(_MAX_RELAYS):
            seq = bus.seq
            bus.dispatched().result()
            markers = self._markers()
            drain.wait(markers, math.inf if relays else _GRACE_S)
            drain.wait({a: m for a, m in markers.items() if a.mailbox.subscription.critical})
            if not relays or bus.seq == seq:
                break
        self._interrupted = False

    def end(self, fields: dict[str, Any]) -> None:
        """Publish `AfterRun` and drain: only briefly, if Ctrl-C has ended the wait before."""
        with self.bus.lock:
            self.bus.publish_early()
            self._last_seq = self.bus.emit(AfterRun, fields).seq
            self.bus.ended = True
        self.bus.dispatched().result()
        self._drain.wait(self._markers(), _GRACE_S if self._interrupted else math.inf)

    def close(self) -> dict[str, SubscriberStats]:
        """End the threads. What an interrupted drain left is counted as dropped."""
        bus, served = self.bus, [actor.mailbox for actor in self.actors]
        with bus.lock:
            bus.delivery, bus.ended = None, True
            # What stays are streams that were made for the next run.
            waiting = [box for box in bus.mailboxes if box.after_seq >= self._last_seq]
            bus.set_mailboxes([box for box in waiting if box not in served])
        bus.inbox.close()
        bus.wake.set()
        bus.discard()
        try:
            for actor in self.actors:
                actor.stop()
        finally:
            self.host.close(min(self._timeout_s, _GRACE_S))
            for actor in self.actors:
                actor.join(_GRACE_S)
        if self._dispatcher.is_alive():
            self._dispatcher.join(_GRACE_S)
        statistics = {name: dataclasses.replace(a.stats) for name, a in self.by_name().items()}
        for name, stats in statistics.items():
            if stats.dropped:
                logger.warning("%s missed %d events.", name, stats.dropped)
        return statistics

    def _abandon(self, actor: Actor) -> None:
        actor.fail_for_good(
            TimeoutError(
                f"abandoned after no progress for {self._timeout_s:g} s. "
                "Raise `drain_timeout` if one event may take that long."
            )
        )
