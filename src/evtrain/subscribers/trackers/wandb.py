"""Weights & Biases, without its hold on the process."""

import contextlib
import html
import importlib
import inspect
import io
import math
import os
import sys
import threading
from collections.abc import Mapping
from typing import Any

from evtrain import events
from evtrain.errors import ConfigurationError, require, suggest
from evtrain.subscribers.trackers.batching import Row
from evtrain.subscribers.trackers.service import ServiceTracker

# W&B's own step must rise with every row. This one may repeat, and go back after a resume.
_X_AXIS = "trainer/step"

# All runs of a process share one helper, wandb-core.
_core_lock = threading.RLock()
_core_is_ours = False
_FORK_WAITS_S = 10


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # the wait ran out
        _core_lock.release()


# A start runs wandb-core and git, and reads their pipes to the end. A loader worker forked
# meanwhile would hold those open for as long as it lives.
if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _core_lock.acquire(timeout=_FORK_WAITS_S),
        after_in_parent=_after_fork,
        after_in_child=_after_fork,
    )


class WandbLogger(ServiceTracker):
    """Logs to a W&B run. `run` is one of your own, or its id, and is left running.

    The other options are those of `wandb.init`.
    """

    _id_file = "wandb_run_id"

    def __init__(self, project: str | None = None, *, run: Any = None, **options: Any) -> None:
        require("ev.WandbLogger", "wandb", "wandb")
        super().__init__()
        # Now: the import wraps the `write` of stdout, which during a run is the progress bar's.
        self._wandb = wandb = importlib.import_module("wandb")
        if not isinstance(run, str | wandb.Run | None):
            raise ConfigurationError(f"run must be a W&B run or its id, got {run!r:.80}.")
        known = inspect.signature(wandb.init).parameters
        if unknown := next((name for name in options if name not in known), None):
            raise ConfigurationError(f"wandb.init takes no {unknown!r}. {suggest(unknown, known)}")
        self._given = run
        self._options = {"project": project, **options}
        self._run: Any = None
        self._defined: set[str] = set()

    def _join(self, event: events.BeforeRun, run_id: str | None) -> str:
        self._defined = {_X_AXIS, "_timestamp"}
        self._run = self._given if isinstance(self._given, self._wandb.Run) else self._init(run_id)
        return str(self._run.id)

    def _init(self, run_id: str | None) -> Any:
        global _core_is_ours
        options = {"id": self._given or run_id, "reinit": "create_new", **self._options}
        if options["id"]:
            options.setdefault("resume", "allow")
        settings = self._wandb.Settings(
            console="off",
            x_update_finish_state=not self._given,
            x_transaction_log_flush_interval=0.1,  # or a kill takes 15 s of points with it
        )
        given = options.pop("settings", None) or {}
        settings.update_from_settings(
            self._wandb.Settings(**given) if isinstance(given, dict) else given
        )
        with _core_lock:
            _core_is_ours |= "WANDB_SERVICE" not in os.environ
            hooks = sys.exit, sys.excepthook
            try:
                self._wandb.setup()  # replaces both hooks, and would never put them back
                sys.exit, sys.excepthook = hooks
                return self._wandb.init(settings=settings, **options)
            except BaseException:
                self._stop_core()
                raise

    def _stop_core(self) -> None:
        """End W&B's helper process and thread, unless they are the user's or serve another run."""
        global _core_is_ours
        if _core_is_ours and self._wandb.setup().most_recent_active_run is None:
            _core_is_ours = False
            self._wandb.teardown()

    def _describe(self, event: events.BeforeRun) -> None:
        config, is_fit = self._run.config, event.verb == "fit"
        hparams = {str(k): v for k, v in event.hparams.items() if is_fit or str(k) not in config}
        config.update(hparams, allow_val_change=True)
        self._run.define_metric(_X_AXIS, hidden=True)

    def _write(self, rows: list[Row]) -> None:
        for row in rows:
            self._log(*row)

    def _log(self, step: int, time: float, values: Mapping[str, Any]) -> None:
        # One by one, because "*" would also move the user's own curves to this axis.
        for name in values.keys() - self._defined:
            self._defined.add(name)
            self._run.define_metric("".join(name.partition("*")[:2]), _X_AXIS, step_sync=False)
        self._run.log({**values, _X_AXIS: step, "_timestamp": time})

    def _write_media(self, event: events.MediaLogged) -> None:
        import PIL.Image

        wandb = self._wandb
        if event.kind == "image":
            value = wandb.Image(PIL.Image.open(io.BytesIO(event.png)))
        elif event.kind == "text":
            value = wandb.Html(f"<pre>{html.escape(event.text)}</pre>", data_is_not_path=True)
        else:
            counts, edges = event.counts, event.edges
            width = math.ceil(len(counts) / wandb.Histogram.MAX_LENGTH)
            merged = [sum(counts[start : start + width]) for start in range(0, len(counts), width)]
            value = wandb.Histogram(np_histogram=(merged, [*edges[:-1:width], edges[-1]]))
        self._log(event.step, event.time, {event.name: value})

    def _close(self, event: events.AfterRun) -> None:
        self._run.summary[f"{self._verb}_status"] = event.status
        if self._run is self._given:
            return
        if event.status == "preempted" and not self._given:
            self._run.mark_preempting()
        self._run.finish(exit_code=int(event.status in ("preempted", "failed")))
        with _core_lock:
            self._stop_core()
