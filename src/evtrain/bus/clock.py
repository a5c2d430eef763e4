"""Time that someone can be blamed for."""

import time

_LONGEST_GAP_S = 0.2


class AwakeClock:
    """For one who looks ten times a second. It leaves out when the process stood still.

    That may be for Ctrl-Z, a scheduler's suspension or a long garbage collection.
    """

    def __init__(self) -> None:
        self._seconds, self._looked_at = 0.0, time.monotonic()

    def seconds(self) -> float:
        before, self._looked_at = self._looked_at, time.monotonic()
        self._seconds += min(self._looked_at - before, _LONGEST_GAP_S)
        return self._seconds
