"""Saying where the training thread stands when it has not come back for too long."""

import logging
import math
import sys
import threading
import time
import traceback

from evtrain.bus.clock import AwakeClock
from evtrain.bus.core import Bus
from evtrain.events import Stalled
from evtrain.loop.control import Control

logger = logging.getLogger("evtrain")


class Watchdog:
    """Make it on the training thread. The bus's dispatcher calls `check` in each round."""

    def __init__(self, bus: Bus, control: Control, timeout_s: float | None) -> None:
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._bus, self._control = bus, control
        self._thread = threading.get_ident()
        self._clock = AwakeClock()
        self._served_at: float | None = None
        self._due_s = math.inf  # by the clock
        control.served_at = time.monotonic()

    def check(self) -> None:
        served_at, awake_s = self._control.served_at, self._clock.seconds()
        if served_at != self._served_at:
            self._served_at, self._due_s = served_at, awake_s + self._timeout_s
        if awake_s < self._due_s:
            return
        self._due_s, seconds = math.inf, time.monotonic() - served_at
        stack = "".join(traceback.format_stack(sys._current_frames().get(self._thread)))
        # Logged as well, because on a device that hangs, events wait behind its numbers.
        logger.warning("No step has ended for %.0f s. The loop stands at:\n%s", seconds, stack)
        self._bus.emit(Stalled, {"seconds": seconds, "stack": stack})
