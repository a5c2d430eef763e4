"""Progress bars, driven by events."""

import os
from typing import Any

from evtrain import events
from evtrain.bus.routes import on
from evtrain.bus.subscriber import BUILT_IN_PATIENCE_S, Subscriber
from evtrain.errors import ConfigurationError
from evtrain.subscribers.terminal import SharedTerminal, Tqdm, draw_bars, make_bar

_FORMAT_EVERY_S = 0.05  # formatting every step would cost more than the rest of the bar


class _Meter:
    """Moves a bar `rate` batches at a time, and by the remainder at the end."""

    def __init__(self, bar: Tqdm, total: int | None, done: int, rate: int, now: float) -> None:
        self.bar = bar
        self._rate = rate
        self._unshown = 0
        bar.total = total
        bar.n = bar.initial = bar.last_print_n = done
        # Events arrive in rounds, so speeds are taken from their times and not from the clock.
        clock = self._clock = [now]
        bar._time = lambda: clock[0]  # type: ignore[attr-defined]
        self.start(now)

    def start(self, now: float) -> None:
        self._clock[0] = self.bar.start_t = self.bar.last_print_t = now
        self.bar.refresh()

    def advance(self, now: float) -> None:
        self._clock[0] = now
        self._unshown += 1
        if self._unshown >= self._rate:
            self._move()

    def _move(self) -> None:
        bar, count, self._unshown = self.bar, self._unshown, 0
        if bar.total is not None and bar.n + count > bar.total:
            bar.total = bar.n + count
        bar.update(count)

    def close(self, whole: bool) -> None:
        if self._unshown:
            self._move()
        if whole:  # the loader may have been wrong about its length, or had none
            self.bar.total = self.bar.n
        self.bar.close()


class ProgressBar(Subscriber):
    """A bar for each epoch, validation and test. An epoch's counts its validation batches too.

    Override the `init_*_tqdm` methods to make bars of your own.
    """

    patience_s = BUILT_IN_PATIENCE_S

    def __init__(self, refresh_rate: int | None = None) -> None:
        if refresh_rate is None:
            refresh_rate = 20 if "COLAB_GPU" in os.environ else 1
        if not isinstance(refresh_rate, int) or refresh_rate < 0:
            raise ConfigurationError(f"refresh_rate must be 0 or more, got {refresh_rate!r}.")
        self.refresh_rate = int(refresh_rate)
        # Of the latest epoch, validation and test. `None` where the length is unknown.
        self.total_train_batches: int | None = 0
        self.total_val_batches: int | None = 0
        self.total_test_batches: int | None = 0
        self.main_progress_bar: Tqdm | None = None
        self.val_progress_bar: Tqdm | None = None
        self.test_progress_bar: Tqdm | None = None
        self._main: _Meter | None = None
        self._evaluation: _Meter | None = None
        self._replay: Tqdm | None = None
        self._terminal: SharedTerminal | None = None
        self._shown: dict[str, float] = {}
        self._in_fit = False
        self._next_format = 0.0

    def init_train_tqdm(self) -> Tqdm:
        return make_bar("Training", nested=False)

    def init_validation_tqdm(self) -> Tqdm:
        return make_bar("Validating", nested=self._in_fit)

    def init_test_tqdm(self) -> Tqdm:
        return make_bar("Testing", nested=False)

    @on(events.BeforeRun)
    def before_run(self, event: events.BeforeRun) -> None:
        self._in_fit = event.verb == "fit"
        self._shown = {}
        self._terminal = SharedTerminal()

    @on(events.BeforeTrainEpoch)
    def before_train_epoch(self, event: events.BeforeTrainEpoch) -> None:
        train = self.total_train_batches = event.total_batches
        total = None if train is None or event.val_batches is None else train + event.val_batches
        bar = self.main_progress_bar = self.init_train_tqdm()
        bar.set_description_str(f"Epoch {event.epoch}", refresh=False)
        self._main = _Meter(bar, total, event.batch_idx, self.refresh_rate, event.time)

    @on(events.DataReplayed)
    def data_replayed(self, event: events.DataReplayed) -> None:
        if (bar := self._replay) is None:
            bar = self._replay = make_bar("Replaying data", nested=False)
        bar.total = event.total
        bar.update(event.done - bar.n)
        if event.done == event.total:
            self._close_replay()
            if self._main is not None:
                self._main.start(event.time)

    @on(events.AfterTrainIter)
    def after_train_iter(self, event: events.AfterTrainIter) -> None:
        self.remember(event)
        if self._main is not None:
            if event.time >= self._next_format:
                self._next_format = event.time + _FORMAT_EVERY_S
                self._format()
            self._main.advance(event.time)

    @on(events.AfterTrainEpoch)
    def after_train_epoch(self, event: events.AfterTrainEpoch) -> None:
        self.remember(event)
        self._close_main(event.complete)

    @on(events.BeforeValEpoch)
    def before_val_epoch(self, event: events.BeforeValEpoch) -> None:
        self.total_val_batches = event.total_batches
        bar = self.val_progress_bar = self.init_validation_tqdm()
        if event.sanity:
            bar.set_description_str("Sanity check", refresh=False)
        self._evaluation = _Meter(bar, event.total_batches, 0, self.refresh_rate, event.time)

    @on(events.BeforeTestEpoch)
    def before_test_epoch(self, event: events.BeforeTestEpoch) -> None:
        self.total_test_batches = event.total_batches
        self.test_progress_bar = self.init_test_tqdm()
        self._evaluation = _Meter(
            self.test_progress_bar, event.total_batches, 0, self.refresh_rate, event.time
        )

    @on(events.AfterValIter, events.AfterTestIter)
    def after_evaluation_iter(self, event: events.AfterValIter | events.AfterTestIter) -> None:
        if self._evaluation is not None:
            self._evaluation.advance(event.time)
        if self._main is not None and getattr(event, "scheduled", False):
            self._main.advance(event.time)

    @on(events.AfterValEpoch, events.AfterTestEpoch)
    def after_evaluation_epoch(self, event: events.AfterValEpoch | events.AfterTestEpoch) -> None:
        if not getattr(event, "sanity", False):
            self.remember(event)
        self._close_evaluation(whole=True)

    @on(events.AfterVal, events.AfterTest)
    def after_evaluation(self, event: events.Event) -> None:
        self._close_evaluation(whole=False)

    @on(events.MetricsLogged)
    def remember(self, event: Any) -> None:
        metrics = event.metrics
        for name in event.prog_bar:
            if (value := metrics.get(name)) is not None:
                self._shown[name] = value

    @on(events.AfterRun)
    def after_run(self, event: events.AfterRun) -> None:
        try:
            self._close_evaluation(whole=False)
            self._close_main(whole=False)
        finally:
            if self._terminal is not None:
                self._terminal.close()

    def caught_up(self) -> None:
        draw_bars()

    def _format(self) -> None:
        if (meter := self._main or self._evaluation) is not None:
            shown = (f"{name.removeprefix('train/')}={x:.4g}" for name, x in self._shown.items())
            meter.bar.set_postfix_str(", ".join(shown), refresh=False)

    def _close_replay(self) -> None:
        if self._replay is not None:
            self._replay.close()
            self._replay = None

    def _close_main(self, whole: bool) -> None:
        self._close_replay()
        if self._main is not None:
            self._format()
            self._main.close(whole)
            self._main = None

    def _close_evaluation(self, whole: bool) -> None:
        if self._evaluation is not None:
            self._format()
            self._evaluation.close(whole)
            self._evaluation = None
