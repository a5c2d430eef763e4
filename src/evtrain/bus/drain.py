"""Waiting for subscribers to catch up, and giving up on those that do not move."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait

from evtrain.bus.actor import Actor
from evtrain.bus.clock import AwakeClock

logger = logging.getLogger("evtrain")

POLL_S = 0.05
_FIRST_REPORT_S = 2.0
_REPORT_EVERY_S = 5.0


class Drain:
    """One wait for several actors' markers. Each has `timeout_s` to show progress."""

    def __init__(self, timeout_s: float, give_up: Callable[[Actor], None]) -> None:
        self._timeout_s = timeout_s
        self._give_up = give_up
        self._clock = AwakeClock()
        self._progress: dict[Actor, tuple[int, float]] = {}
        self._next_report = time.monotonic() + _FIRST_REPORT_S

    def pending(
        self, markers: Mapping[Actor, Future[None]], caller: Actor | None = None
    ) -> Iterator[list[Future[None]]]:
        """Yield the unfinished markers until there are none. The caller waits in between."""
        while behind := [
            actor
            for actor, marker in markers.items()
            if not marker.done() and not (caller and actor.flushing)
        ]:
            now, awake_s = time.monotonic(), self._clock.seconds()
            for actor in behind:
                handled = actor.stats.delivered + actor.stats.failed
                seen, since = self._progress.get(actor, (-1, awake_s))
                if handled != seen or actor.flushing or now < actor.starting_until:
                    self._progress[actor] = handled, awake_s
                elif awake_s - since >= self._timeout_s:
                    self._give_up(actor)
            if now >= self._next_report:
                self._next_report = now + _REPORT_EVERY_S
                left = (f"{actor.name} ({actor.mailbox.backlog} events left)" for actor in behind)
                logger.warning("Waiting for %s.", ", ".join(left))
            if unfinished := [markers[actor] for actor in behind if actor in markers]:
                yield unfinished

    def wait(self, markers: Mapping[Actor, Future[None]], at_most_s: float = math.inf) -> None:
        deadline = time.monotonic() + at_most_s
        for unfinished in self.pending(markers):
            if time.monotonic() >= deadline:
                break
            wait(unfinished, POLL_S)
        for actor, marker in markers.items():
            if marker.done():  # being idle until the next wait is not being stuck
                self._progress.pop(actor, None)
