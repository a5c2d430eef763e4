"""Saying where the training thread stands when it has not come back for too long."""

import logging
import sys
import threading
import time
import traceback

from evtrain.bus.core import Bus
from evtrain.events import Stalled
from evtrain.loop.control import Control

logger = logging.getLogger("evtrain")


class Watchdog:
    """Make it on the training thread. The bus's dispatcher calls `check` in each round."""

    def __init__(self, bus: Bus, control: Control, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s
        self._bus, self._control = bus, control
        self._thread = threading.get_ident()
        self._reported: float | None = None
        control.served_at = time.monotonic()

    def check(self) -> None:
        since, timeout_s = self._control.served_at, self._timeout_s
        seconds = time.monotonic() - since
        if timeout_s is None or seconds < timeout_s or since == self._reported:
            return
        self._reported = since
        stack = "".join(traceback.format_stack(sys._current_frames().get(self._thread)))
        # Logged as well, because on a device that hangs, events wait behind its numbers.
        logger.warning("No step has ended for %.0f s. The loop stands at:\n%s", seconds, stack)
        self._bus.emit(Stalled, {"seconds": seconds, "stack": stack})
