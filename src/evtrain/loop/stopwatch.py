"""Where the training thread's time goes."""

import contextlib
import operator
import time
from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter
from typing import TYPE_CHECKING, get_args

from evtrain.events import Phase, Throughput, Timing

if TYPE_CHECKING:
    from evtrain.loop.session import Session

THROUGHPUT_EVERY_S = 5.0


class Stopwatch:
    """Each moment counts toward one phase. It reads the host's clock and never syncs."""

    def __init__(self, session: "Session") -> None:
        self.seconds: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0.0)
        self.by_hook = defaultdict[str, float](float)
        self.steps = self.samples = 0
        self._session = session
        self._tallies = session.recorder  # training's, which counts the tokens as they arrive
        self._phase: Phase = "other"
        self.restart()

    def restart(self) -> None:
        self._since = perf_counter()
        self._reported = time.monotonic(), 0, 0, 0.0

    def enter(self, phase: Phase) -> Phase:
        """Returns the phase that it ends."""
        now, before = perf_counter(), self._phase
        self.seconds[before] += now - self._since
        self._phase, self._since = phase, now
        return before

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before = self.enter(phase)
        try:
            yield
        finally:
            self.enter(before)

    def timing(self) -> Timing:
        self.enter(self._phase)
        working = sum(self.seconds.values()) - self.seconds["paused"]
        rates = _rates(self.steps, self.samples, self._tallies.tokens, working)
        return Timing(**rates, seconds=self.seconds, hooks=self.by_hook)

    def report(self) -> None:
        """For the bus's dispatcher, in each round."""
        now = time.monotonic(), self.steps, self.samples, self._tallies.tokens
        if self._phase == "paused":
            self._reported = now
        elif now[0] - self._reported[0] >= THROUGHPUT_EVERY_S and now[1] > self._reported[1]:
            seconds, steps, samples, tokens = map(operator.sub, now, self._reported)
            self._reported = now
            if self._session.bus.listeners[Throughput]:
                self._session.bus.emit(Throughput, _rates(steps, samples, tokens, seconds))


def _rates(steps: float, samples: float, tokens: float, seconds: float) -> dict[str, float]:
    rates = {"steps_per_second": steps / seconds, "samples_per_second": samples / seconds}
    return rates | ({"tokens_per_second": tokens / seconds} if tokens else {})
