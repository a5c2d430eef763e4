"""Which numbers belong on a run's curves, for everything that draws or stores them."""

from collections.abc import Mapping
from typing import Any

from evtrain import events
from evtrain.bus.routes import on
from evtrain.bus.subscriber import BUILT_IN_PATIENCE_S, Subscriber
from evtrain.values import as_dict


class Tracker(Subscriber):
    """A subscriber that is handed the points of the curves. Override `add_scalars`.

    It honours `log_every_n_steps`, and leaves out dev runs, sanity checks and a stopped
    epoch's means.
    """

    patience_s = BUILT_IN_PATIENCE_S
    keeps_record = True
    _every_n_steps = 1
    _is_outdated = False  # its points would land in the middle of the curves
    _cut_epoch: events.AfterTrainEpoch | None = None

    def begin(self, event: events.BeforeRun) -> None:
        """A verb begins. A fit goes on from `event.step`, which a resume may have set back."""

    def add_scalars(self, step: int, time: float, scalars: Mapping[str, float]) -> None:
        raise NotImplementedError(f"{type(self).__name__} must override add_scalars.")

    def add_media(self, event: events.MediaLogged) -> None:
        """An image, a histogram or a text."""

    def end(self, event: events.AfterRun) -> None:
        """The verb has ended."""

    @on(events.BeforeRun)
    def before_run(self, event: events.BeforeRun) -> None:
        self._every_n_steps, self._cut_epoch = event.log_every_n_steps, None
        self._is_outdated = event.outdated
        self.begin(event)

    @on(events.AfterTrainIter)
    def after_train_iter(self, event: events.AfterTrainIter) -> None:
        if event.updated and event.step % self._every_n_steps == 0:
            scalars = {**as_dict(event.learning_rates), **as_dict(event.metrics)}
            self.add_scalars(event.step, event.time, scalars)

    @on(events.AfterTrainEpoch, events.AfterValEpoch, events.AfterTestEpoch)
    def after_epoch(self, event: Any) -> None:
        if not getattr(event, "complete", True):
            self._cut_epoch = event
        elif not getattr(event, "sanity", False):
            self._add_metrics(event)

    @on(events.MetricsLogged)
    def metrics_logged(self, event: events.MetricsLogged) -> None:
        if not event.per_step or event.step % self._every_n_steps == 0:
            self._add_metrics(event)

    @on(events.MediaLogged)
    def media_logged(self, event: events.MediaLogged) -> None:
        if not self._is_outdated:
            self.add_media(event)

    @on(events.Throughput)
    def throughput(self, event: events.Throughput) -> None:
        rates = {"samples": event.samples_per_second, "tokens": event.tokens_per_second}
        scalars = {f"speed/{unit}_per_second": x for unit, x in rates.items() if x is not None}
        self.add_scalars(event.step, event.time, scalars)

    @on(events.AfterRun)
    def after_run(self, event: events.AfterRun) -> None:
        try:
            # The means of a stopped epoch would stay as a stray point once the run has gone on.
            if self._cut_epoch is not None and event.status == "finished":
                self._add_metrics(self._cut_epoch)
        finally:
            self.end(event)

    def _add_metrics(self, event: Any) -> None:
        if event.metrics and not self._is_outdated:
            self.add_scalars(event.step, event.time, as_dict(event.metrics))
