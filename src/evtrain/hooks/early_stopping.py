"""`ev.EarlyStopping`: ending a fit whose metric has stopped improving."""

import logging
import math
from typing import Any

from evtrain import events
from evtrain.bus.ambient import send
from evtrain.bus.routes import on
from evtrain.commands import Stop
from evtrain.errors import ConfigurationError
from evtrain.loop.hooks import Hook
from evtrain.loop.monitor import Mode, Monitor, rank
from evtrain.loop.run import Run

logger = logging.getLogger("evtrain")


class EarlyStopping(Hook):
    """Stops once `patience` checks in a row have not beaten the best by more than `min_delta`.

    It checks after each scheduled validation, or after each epoch for a `train/` metric.
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        mode: Mode = "min",
        patience: int = 3,
        min_delta: float = 0.0,
    ) -> None:
        self._monitor = Monitor(monitor, mode, "EarlyStopping")
        if type(patience) is not int or patience < 0:
            raise ConfigurationError(f"EarlyStopping(patience={patience!r}) must be 0 or more.")
        if not (isinstance(min_delta, int | float) and min_delta >= 0):
            raise ConfigurationError(f"EarlyStopping(min_delta={min_delta!r}) must be 0 or more.")
        self.patience, self.min_delta = patience, min_delta
        self.best: float | None = None
        self.bad_checks = 0
        self._validated = False

    @property
    def _ran_out(self) -> bool:
        return self.bad_checks >= max(1, self.patience)

    @on(events.BeforeTrain)
    def before_train(self, event: events.BeforeTrain, run: Run) -> None:
        assert run.session is not None
        self._monitor.check_stage(run.session)
        if run.session.settings.fast_dev_run:
            return
        if not run.iter:
            self.best, self.bad_checks = None, 0
        elif self._ran_out and event.resumed_from:  # a restarted job must not train on
            self._stop(run)
        elif self._ran_out:  # to call `fit` again is to ask for more
            self.bad_checks = 0

    @on(events.AfterValEpoch)
    def after_val_epoch(self, event: events.AfterValEpoch, run: Run) -> None:
        assert run.session is not None
        self._validated = event.scheduled and run.session.verb == "fit"

    @on(events.AfterVal)
    def after_val(self, event: events.AfterVal, run: Run) -> None:
        # Here, so that the metric may be one that any hook has logged at `AfterValEpoch`.
        validated, self._validated = self._validated, False
        if validated and self._monitor.needs_validation:
            self._check(run)

    @on(events.AfterTrainEpoch)
    def after_train_epoch(self, event: events.AfterTrainEpoch, run: Run) -> None:
        if event.complete and not self._monitor.needs_validation:
            self._check(run)

    def _check(self, run: Run) -> None:
        assert run.session is not None
        if (value := self._monitor.read(run.session)) is None:
            return
        if run.session.settings.fast_dev_run:
            return
        mode = self._monitor.mode
        if math.isfinite(value) and (
            self.best is None or rank(value, mode) < rank(self.best, mode) - self.min_delta
        ):
            self.best, self.bad_checks = value, 0
            return
        self.bad_checks += 1
        if self._ran_out:
            self._stop(run)

    def _stop(self, run: Run) -> None:
        reason = f"{self._monitor.name} has not improved on {self.best} in {self.bad_checks} checks"
        logger.warning("Stopping early at step %d: %s.", run.step, reason)
        send(Stop(reason=reason))

    def state_dict(self) -> dict[str, Any]:
        return {
            "of": [self._monitor.name, self._monitor.mode],
            "best": self.best,
            "bad_checks": self.bad_checks,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        same = state["of"] == [self._monitor.name, self._monitor.mode]
        self.best, self.bad_checks = (state["best"], state["bad_checks"]) if same else (None, 0)
