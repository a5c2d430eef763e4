"""Writing in batches to a place that may be out of reach for a while."""

import logging
import time as clock
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from evtrain import events
from evtrain.errors import ConfigurationError, describe
from evtrain.subscribers.tracker import Tracker

logger = logging.getLogger("evtrain")

_ROWS_IN_A_BATCH = 250
_LONGEST_PAUSE_S = 60.0


class Row(NamedTuple):
    step: int
    time: float
    scalars: Mapping[str, float]


class BatchingTracker(Tracker):
    """Calls `_open`, `_write` and `_close` in order, and a call that failed again later.

    Media and a `ConfigurationError` get no second try: they would hold up all that follows.
    """

    precedes_checkpoints = True

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._calls: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._pause_s = self._retry_at = 0.0

    def _open(self, event: events.BeforeRun) -> None:
        raise NotImplementedError

    def _write(self, rows: list[Row]) -> None:
        raise NotImplementedError

    def _close(self, event: events.AfterRun) -> None:
        pass

    def begin(self, event: events.BeforeRun) -> None:
        self._retry_at = 0.0
        self._then(self._open, event)

    def add_scalars(self, step: int, time: float, scalars: Mapping[str, float]) -> None:
        self._rows.append(Row(step, time, scalars))
        if len(self._rows) >= _ROWS_IN_A_BATCH:
            self.caught_up()

    def caught_up(self) -> None:
        self._queue_rows()
        self._work()

    def end(self, event: events.AfterRun) -> None:
        self._retry_at = 0.0
        try:
            self._then(self._close, event)
        except Exception as error:
            if self._calls:  # the bus reports only a first error, which may be long past
                name = type(self).__name__
                logger.warning("%s ends with its record incomplete. %s", name, describe(error))
            raise

    def _then(self, call: Callable[[Any], None], event: events.Event) -> None:
        self._queue_rows()
        self._calls.append((call, event))
        self._work()

    def _queue_rows(self) -> None:
        if self._rows:
            self._calls.append((self._write, self._rows))
            self._rows = []

    def _work(self) -> None:
        given_up: Exception | None = None
        while self._calls and clock.monotonic() >= self._retry_at:
            call, argument = self._calls[0]
            try:
                call(argument)
            except Exception as error:
                if isinstance(argument, events.MediaLogged) or type(error) is ConfigurationError:
                    given_up = error
                else:
                    self._retry_at = clock.monotonic() + self._pause_s
                    self._pause_s = min(2 * self._pause_s + 1, _LONGEST_PAUSE_S)
                    raise
            self._calls.popleft()
            self._pause_s = 0.0
        if given_up is not None:
            raise given_up
