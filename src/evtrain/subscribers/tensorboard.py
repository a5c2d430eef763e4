"""The TensorBoard writer, which also owns the run's folder."""

import logging
import os
import re
import threading
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from evtrain import events
from evtrain.errors import ConfigurationError
from evtrain.files import replacing
from evtrain.subscribers import summaries
from evtrain.subscribers.event_file import EventFile
from evtrain.subscribers.tracker import Tracker
from evtrain.values import flatten, local_only, plain_mapping

logger = logging.getLogger("evtrain")


def claim_version(root: Path) -> int:
    """Make `root/version_N`, one past the highest there. Racing processes each get their own."""
    root.mkdir(parents=True, exist_ok=True)
    matches = (re.fullmatch(r"version_(\d+)", path.name) for path in root.iterdir())
    version = max((int(match[1]) for match in matches if match), default=-1)
    while True:
        version += 1
        try:
            (root / f"version_{version}").mkdir()
        except FileExistsError:
            continue
        return version


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expandvars(path)).expanduser()


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    numbers = {}
    for name, value in flatten(metrics):
        try:
            numbers[name] = float(value.item() if hasattr(value, "item") else value + 0)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigurationError(
                f"The metric {name!r} must be a number or a one-element tensor, got {value!r:.80}."
            ) from None
    return numbers


class TensorBoardLogger(Tracker):
    """Writes to `save_dir/name/version_N/sub_dir`. Its methods also work without a trainer."""

    precedes_checkpoints = True

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "runs",
        version: int | str | None = None,
        sub_dir: str | os.PathLike[str] | None = None,
        default_hp_metric: bool = False,
        log_graph: bool = False,
    ) -> None:
        self.save_dir = _expanded(local_only(save_dir)).absolute()
        self.name = name or ""
        self.sub_dir = _expanded(sub_dir or "")
        self.default_hp_metric = default_hp_metric
        self.logs_graph = log_graph
        self.hparams: dict[Any, Any] = {}
        self._version = version
        self._file: EventFile | None = None
        self._started = False
        self._in_run = False
        self._last_step = -1
        self._hparams_unwritten = False
        self._lock = threading.RLock()  # a hook may log while the subscriber's thread does

    @classmethod
    def at(cls, log_dir: Path) -> "TensorBoardLogger":
        """A logger for exactly this folder: nothing in its path is expanded."""
        made = cls("", name=None, version=log_dir.name)
        made.save_dir = log_dir.parent
        return made

    @property
    def root_dir(self) -> Path:
        return self.save_dir / _expanded(self.name)

    @property
    def has_version(self) -> bool:
        return self._version is not None

    @property
    def version(self) -> int | str:
        """As given, or else the next free one, whose folder the first look claims."""
        with self._lock:
            if self._version is None:
                if not self.root_dir.is_dir():
                    logger.warning("Missing logger folder: %s. It will be made.", self.root_dir)
                self._version = claim_version(self.root_dir)
            return self._version

    @version.setter
    def version(self, version: int | str) -> None:
        self._version = version

    @property
    def log_dir(self) -> Path:
        version = self.version
        folder = version if isinstance(version, str) else f"version_{version}"
        return self.root_dir / folder / self.sub_dir

    # For direct use

    def log_hyperparams(self, params: Any, metrics: Mapping[str, Any] | None = None) -> None:
        """Add to the run's hyperparameters. The HParams tab shows those given before any metric."""
        with self._lock:
            self._add_hparams(plain_mapping(params, "Hyperparameters"))
            if metrics is None and self.default_hp_metric:
                metrics = {"hp_metric": -1}
            if metrics:
                self.add_scalars(0, time.time(), _numbers(metrics))
                self.caught_up()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Write numbers or one-element tensors at `step`, or at the one after the last."""
        scalars = _numbers(metrics)
        with self._lock:
            if (
                step
                and self._last_step <= 0
                and not self._in_run
                and self._open().may_restart(scalars)
            ):
                self._start_at(step)
            self.add_scalars(self._last_step + 1 if step is None else step, time.time(), scalars)
            self.caught_up()

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """Trace `model` on this input, or on its `example_input_array`."""
        if input_array is None:
            input_array = getattr(model, "example_input_array", None)
        if input_array is None:
            warnings.warn(
                "The graph is not logged: pass an input, or set `model.example_input_array`.",
                stacklevel=2,
            )
            return
        graph = summaries.graph(model, input_array)
        with self._lock:
            self._open().add(0, graph_def=graph)
            self.caught_up()

    def finalize(self, status: str | None = None) -> None:
        """Write everything out. No file stays open, and logging may go on afterwards."""
        with self._lock:
            self._write_hparams()
            self.caught_up()

    # As a subscriber

    def begin(self, event: events.BeforeRun) -> None:
        with self._lock:
            self._in_run = True
            # A test must not write over the training that its folder holds.
            if event.verb == "fit" or not (self.log_dir / "hparams.yaml").exists():
                self._add_hparams(event.hparams)
            if event.verb == "fit":
                if event.step < self._last_step and self._started:  # a resume has gone back
                    self._file, self._started, self._last_step = None, False, event.step
                self._start_at(event.step + 1)
            if self.default_hp_metric and event.verb == "fit" and not event.step:
                self.add_scalars(0, event.time, {"hp_metric": -1})

    def add_media(self, event: events.MediaLogged) -> None:
        with self._lock:
            self._open().add(event.step, event.time, summary=summaries.media(event))

    def end(self, event: events.AfterRun) -> None:
        self._in_run = False
        self.finalize()

    def caught_up(self) -> None:
        with self._lock:
            if self._file is not None:
                self._file.flush()

    def add_scalars(self, step: int, time: float, scalars: Mapping[str, float]) -> None:
        if scalars:
            with self._lock:
                self._write_hparams()
                self._open().add_scalars(step, time, scalars)
                self._last_step = step

    def _add_hparams(self, params: dict[Any, Any]) -> None:
        merged, path = self.hparams | params, self.log_dir / "hparams.yaml"
        changed = repr(merged) != repr(self.hparams)  # as text, because NaN differs from itself
        self.hparams, self._hparams_unwritten = merged, self._hparams_unwritten or changed
        if changed or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            text = yaml.safe_dump(merged, sort_keys=False, allow_unicode=True)
            with replacing(path) as file:
                file.write(text.encode())

    def _write_hparams(self) -> None:
        # As late as can be, because TensorBoard reads only a run's first such summary.
        if self._hparams_unwritten:
            self._hparams_unwritten = False
            trial = Path(os.path.relpath(self.log_dir, self.save_dir)).as_posix()
            self._open().add(0, summary=summaries.hparams(self.hparams, trial))

    def _start_at(self, step: int) -> None:
        if not self._started:
            self._started = True
            self._open().start_at(step)
            self._hparams_unwritten = bool(self.hparams)  # a start at step 0 drops them too

    def _open(self) -> EventFile:
        if self._file is None:
            self._file = EventFile(self.log_dir)
        return self._file
