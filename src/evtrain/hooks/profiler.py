"""A `torch.profiler` trace of a few steps."""

import inspect
import logging
import os
from pathlib import Path
from typing import Any

import torch.profiler

from evtrain.bus.routes import on
from evtrain.errors import ConfigurationError, suggest
from evtrain.events import AfterRun, AfterTrainIter, BeforeRun
from evtrain.loop.hooks import Hook
from evtrain.loop.run import Run
from evtrain.values import local_only

logger = logging.getLogger("evtrain")

_OURS = {"schedule", "on_trace_ready"}


class Profiler(Hook):
    """In each fit, lets `skip` steps pass and traces the next `steps`, data loading included.

    The trace goes to `directory` or the run's folder. `options` are `torch.profiler.profile`'s.
    """

    def __init__(
        self,
        steps: int = 5,
        skip: int = 5,
        directory: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        for name, count, least in (("steps", steps, 1), ("skip", skip, 0)):
            if type(count) is not int or count < least:
                raise ConfigurationError(f"Profiler({name}={count!r}) must be {least} or more.")
        known = inspect.signature(torch.profiler.profile).parameters.keys() - _OURS
        for name in options.keys() - known:
            raise ConfigurationError(f"Profiler takes no {name!r}. {suggest(name, known)}")
        self.path: Path | None = None  # of the latest trace
        self.profile: torch.profiler.profile | None = None  # for `key_averages()`
        self._steps, self._skip, self._options = steps, skip, options
        self._directory = (
            None if directory is None else Path(local_only(directory)).expanduser().absolute()
        )
        self._first: int | None = None
        self._is_tracing = False

    @on(BeforeRun)
    def before_run(self, event: BeforeRun, run: Run) -> None:
        self._first = None
        if event.verb == "fit" and not event.fast_dev_run:
            if not (folder := self._directory or event.log_dir):
                raise ConfigurationError("This run has no folder. Pass Profiler(directory=...).")
            self._folder, self._first = Path(folder), run.step + self._skip
            self._prefix = f"rank-{run.rank}-" if run.world_size > 1 else ""
            self._follow(run.step)

    @on(AfterTrainIter)
    def after_train_iter(self, event: AfterTrainIter, run: Run) -> None:
        if event.updated:
            self._follow(run.step)

    @on(AfterRun)
    def after_run(self, event: AfterRun, run: Run) -> None:
        self._write(run.step)
        if self._first is not None and run.step <= self._first:
            logger.warning("Profiler traced nothing: the fit ended within the steps that it skips.")

    def _follow(self, step: int) -> None:
        if step == self._first:
            self.profile = torch.profiler.profile(**{"acc_events": True, **self._options})
            self.profile.start()
            self._is_tracing = True
        elif self._first is not None and step == self._first + self._steps:
            self._write(step)

    def _write(self, step: int) -> None:
        if self._is_tracing and self.profile is not None and self._first is not None:
            self._is_tracing = False
            self.profile.stop()
            if step > self._first:
                self._folder.mkdir(parents=True, exist_ok=True)
                name = f"{self._prefix}steps-{self._first + 1}-{step}.pt.trace.json"
                self.path = self._folder / name
                self.profile.export_chrome_trace(str(self.path))
