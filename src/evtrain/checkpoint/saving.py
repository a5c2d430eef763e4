"""The hand-over from the training thread, which snapshots, to the writer."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from evtrain.bus.aio import SIGNAL_POLL_S
from evtrain.checkpoint import codec, contents
from evtrain.checkpoint.format import Manifest, Score, saver_of
from evtrain.checkpoint.places import MODEL, TRAINED
from evtrain.checkpoint.selection import Selection
from evtrain.checkpoint.shelf import Shelf
from evtrain.checkpoint.snapshot import Snapshot, Snapshotter
from evtrain.device.backends import Fence
from evtrain.errors import CheckpointError, describe
from evtrain.events import CheckpointSaved
from evtrain.loop.monitor import Monitor
from evtrain.loop.session import Session
from evtrain.loop.weights import live_state

if TYPE_CHECKING:
    from evtrain.checkpoint.options import Checkpoint

T = TypeVar("T")

_ABANDON_WAIT_S = 1.0


class Saving:
    """One fit's saves. One is in flight at a time, because snapshots share their buffers."""

    def __init__(
        self, options: "Checkpoint", session: Session, shelf: Shelf, selection: Selection | None
    ) -> None:
        self._epoch, self._validations = session.run.epoch, session.run.validations
        self._options, self._shelf = options, shelf
        self._session, self._run, self._selection = session, session.run, selection
        self._guards: list[Any] = []
        self._snapshotter = Snapshotter(session.device)
        self._writer: threading.Thread | None = None
        self._abandoned = threading.Event()
        self._rehearsed = False
        self._plan_next()
        # A finite loss can have a NaN gradient. What begins as infinite (a mask) is no concern.
        weights = live_state(self._run.model).items()
        parameters = ((name, x) for name, x in weights if isinstance(x, torch.nn.Parameter))
        shelf.once_finite |= {name for name, p in parameters if is_lazy(p) or _is_finite(p)}

    def _plan_next(self) -> None:
        steps, minutes = self._options.every_n_steps, self._options.every_minutes
        self._next_step = math.inf if steps is None else (self._run.step // steps + 1) * steps
        self._next_time = math.inf if minutes is None else time.monotonic() + 60 * minutes

    def save_if_due(self) -> None:
        run = self._run
        if run.epoch != self._epoch or run.validations != self._validations:
            epoch_ended, score = run.epoch != self._epoch, self._new_score()
            if epoch_ended or score is not None:
                self._save(score)
                return
        if run.step >= self._next_step or time.monotonic() >= self._next_time:
            self._save(None)
        elif not self._rehearsed:
            self._prepare()

    def _new_score(self) -> Score | None:
        run, monitor = self._run, self._options.ranking
        epoch_ended, validated = run.epoch != self._epoch, run.validations != self._validations
        self._epoch, self._validations = run.epoch, run.validations
        if monitor and (validated if monitor.needs_validation else epoch_ended):
            return self._judge(monitor)
        return None

    def _judge(self, monitor: Monitor) -> Score | None:
        """The monitored value, if it is among the best."""
        value = monitor.read(self._session)
        if value is None or not math.isfinite(value):
            return None
        score = Score(monitor=monitor.name, mode=monitor.mode, value=value)
        self._wait_for_writer()
        return score if self._shelf.would_keep(score) else None

    def _rehearse(self) -> list[Tensor]:
        """What cannot be saved had better fail now than in an hour. Returns the live tensors."""
        tensors = list[Tensor]()
        for name, state in contents.gather(self._session, self._selection).files.items():
            codec.encode(state, tensors.append, (name,))
        return tensors

    def _prepare(self) -> None:
        """After the first step, when the state of optimizers and loaders exists."""
        self._rehearsed = True
        self._in_background(partial(self._snapshotter.prepare, self._rehearse()))

    def save(self) -> Future[Path]:
        return self._save(self._new_score())

    def _save(self, score: Score | None) -> Future[Path]:
        with self._session.stopwatch.during("checkpoints"):
            return self._hand_over(score)

    def _hand_over(self, score: Score | None) -> Future[Path]:
        session, run = self._session, self._run
        self._wait_for_writer()
        session.settle()  # a failed write or a late NaN loss ends the run here
        session.control.read_clock()
        live = contents.gather(session, self._selection)
        counters: Any = {"epoch": run.epoch, "iter": run.iter, "step": run.step}
        counters["seq"] = session.bus.seq
        manifest = Manifest(**counters, metrics=run.latest, score=score, left_out=live.left_out)
        snapshot = self._snapshotter.take(live.files, live.patient)
        fence = session.device.fence()
        saved = self._in_background(partial(self._write, manifest, snapshot, fence, run.revision))
        self._guard(snapshot)
        snapshot.urgent.finish()
        self._rehearsed = True
        self._plan_next()
        return saved

    def _guard(self, snapshot: Snapshot) -> None:
        """Have the optimizers' state copied before anything can change it."""

        def finish_copying() -> None:
            with self._session.stopwatch.during("checkpoints"):
                snapshot.patient.finish()
            self._unguard()

        self._unguard()
        self._session.finish_copying = finish_copying
        self._guards = [  # for an optimizer that is stepped inside the step or the backward pass
            each.register_step_pre_hook(lambda *_: snapshot.patient.finish())
            for each in self._run.optimizers.values()
            if "_optimizer_step_pre_hooks" in vars(each)  # a wrapper may have none of its own
        ]

    def _unguard(self) -> None:
        self._session.finish_copying = None
        while self._guards:
            self._guards.pop().remove()

    def _in_background(self, work: Callable[[], T]) -> Future[T]:
        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                self._session.bus.inbox.fail(error)
                outcome.set_exception(error)

        outcome = Future[T]()
        # A daemon, so that a second Ctrl-C need not wait for a disk that hangs.
        writer = threading.Thread(target=run, name="evtrain-checkpoint", daemon=True)
        writer.start()
        self._writer = writer
        return outcome

    def _write(
        self, manifest: Manifest, snapshot: Snapshot, fence: Fence, revision: tuple[int, ...]
    ) -> Path:
        bus, shelf, files = self._session.bus, self._shelf, snapshot.contents
        try:
            snapshot.wait()
            fence.synchronize()
            for weights in (files[MODEL], files.get(TRAINED, {})):
                for name in sorted(shelf.once_finite & weights.keys()):
                    if not _is_finite(weights[name]):
                        raise CheckpointError(
                            f"{name} is no longer finite at step {manifest.step}, which is not "
                            "saved. Lower the learning rate, or look for a NaN gradient."
                        )
            if bus.delivery is not None:  # or a kill could leave a gap in the curves
                bus.delivery.wait_for(lambda each: each.precedes_checkpoints)
            writers = {name: saver_of(content) for name, content in files.items()}
            path = shelf.add(manifest, writers, self._abandoned)
        except CheckpointError:
            raise
        except Exception as error:
            where = f"step {manifest.step} in {shelf.directory}"
            raise CheckpointError(f"Could not save {where}. {describe(error)}") from error
        shelf.revision = revision
        counters = manifest.model_dump(include={"epoch", "iter", "step"})
        bus.emit(CheckpointSaved, {"path": str(path), "best": path == shelf.best, **counters})
        return path

    def _wait_for_writer(self) -> None:
        self._snapshotter.prepares = False  # a save can overlap what is left of that with training
        if self._writer is not None:
            with self._session.stopwatch.during("checkpoints"):
                while self._writer.is_alive():
                    self._writer.join(SIGNAL_POLL_S)

    def save_if_changed(self) -> None:
        self._rehearsed = True
        self.save_if_due()
        self._wait_for_writer()
        if self._shelf.revision != self._run.revision:
            self.save()

    def finish(self, save_first: bool) -> None:
        monitor = self._options.ranking
        try:
            if save_first:
                self.save_if_changed()
                if monitor and not monitor.needs_validation and self._session.status == "finished":
                    monitor.read(self._session)  # no epoch may have ended to find it misspelt
        finally:
            try:
                if not self._session.signals.hurried:
                    self._wait_for_writer()
            finally:
                self._abandoned.set()
                self._snapshotter.prepares = False
                self._unguard()
                if self._writer is not None:
                    self._writer.join(_ABANDON_WAIT_S)
                self._snapshotter = Snapshotter(self._session.device)  # frees the buffers


def _is_finite(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or not value.numel():
        return True
    if value.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return True
    return all(extreme.isfinite() for extreme in value.detach().aminmax())  # both keep a NaN
