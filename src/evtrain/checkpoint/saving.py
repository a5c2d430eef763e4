"""The hand-over from the training thread, which snapshots, to the writer."""

import contextlib
import math
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from evtrain.bus.aio import SIGNAL_POLL_S
from evtrain.checkpoint import codec, contents
from evtrain.checkpoint.format import FileEntry, Manifest, Score, saver_of, write_all
from evtrain.checkpoint.places import MODEL, STATE, TRAINED, piece_of
from evtrain.checkpoint.selection import Selection
from evtrain.checkpoint.shelf import Shelf
from evtrain.checkpoint.snapshot import Snapshot, Snapshotter
from evtrain.device.shards import local
from evtrain.distributed.ranks import ALONE, Ask, is_broken_link
from evtrain.errors import CheckpointError, describe
from evtrain.events import CheckpointSaved
from evtrain.loop.monitor import Monitor
from evtrain.loop.session import Session
from evtrain.loop.weights import live_state

if TYPE_CHECKING:
    from evtrain.checkpoint.options import Checkpoint

T = TypeVar("T")

_ABANDON_WAIT_S = 1.0
_SHORT_EPOCH_S = 1.0
_EPOCHS_ALWAYS_SAVED = 10


class Saving:
    """One fit's saves. One is in flight at a time, because snapshots share their buffers."""

    def __init__(
        self, options: "Checkpoint", session: Session, shelf: Shelf, selection: Selection | None
    ) -> None:
        self._epoch, self._validations = session.run.epoch, session.run.validations
        self._first_epoch = self._epoch
        self._options, self._shelf = options, shelf
        self._session, self._run, self._selection = session, session.run, selection
        self._writers = session.job.writers if session.job else ALONE
        self._guards: list[Any] = []
        self._snapshotter = Snapshotter(session.device)
        self._writer: threading.Thread | None = None
        self._abandoned = threading.Event()
        self._rehearsed = False
        self._plan_next()
        # A finite loss can have a NaN gradient. What begins as infinite (a mask) is no concern.
        weights = live_state(self._run.model).items()
        parameters = ((name, x) for name, x in weights if isinstance(x, torch.nn.Parameter))
        shelf.once_finite |= {name for name, p in parameters if is_lazy(p) or _is_finite(local(p))}

    def _plan_next(self) -> None:
        steps, minutes = self._options.every_n_steps, self._options.every_minutes
        self._next_step = math.inf if steps is None else (self._run.step // steps + 1) * steps
        self._planned_at = time.monotonic()
        self._next_time = math.inf if minutes is None else self._planned_at + 60 * minutes

    def is_due(self) -> bool:
        return self._run.step >= self._next_step

    def is_overdue(self) -> bool:
        return time.monotonic() >= self._next_time

    def save_if_due(self) -> None:
        run = self._run
        if run.epoch != self._epoch or run.validations != self._validations:
            epoch_ended, score = run.epoch != self._epoch, self._new_score()
            if score is not None or (epoch_ended and not self._is_fleeting()):
                self._save(score)
                return
        # Several ranks have several clocks, so they agree on that in a meeting.
        if run.step >= self._next_step or (run.world_size == 1 and self.is_overdue()):
            self._save(None)
        elif not self._rehearsed:
            self._prepare()

    def _is_fleeting(self) -> bool:
        """Whether an epoch's save would keep under a second of work, and soon be replaced."""
        run, options = self._run, self._options
        is_replaced = options.keep == 1 or bool(options.keep and options.ranking)
        return (
            is_replaced
            and run.world_size == 1  # several ranks have several clocks
            and run.epoch - self._first_epoch > _EPOCHS_ALWAYS_SAVED
            and time.monotonic() - self._planned_at < _SHORT_EPOCH_S
        )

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
        counters |= {"seq": session.bus.seq, "world_size": run.world_size}
        manifest = Manifest(**counters, metrics=run.latest, score=score, left_out=live.left_out)
        snapshot = self._snapshotter.take(live.files, live.patient)
        saved = self._in_background(partial(self._write, manifest, snapshot, run.revision))
        self._guard(snapshot)
        snapshot.urgent.finish()
        self._rehearsed = True
        self._plan_next()
        return saved

    def _guard(self, snapshot: Snapshot) -> None:
        """Have the optimizers' state copied before anything can change it."""

        def finish_copying() -> None:
            with self._session.stopwatch.during("checkpoints"):
                snapshot.finish_patient()
            self._unguard()

        self._unguard()
        self._session.finish_copying = finish_copying
        self._guards = [  # for an optimizer that is stepped inside the step or the backward pass
            each.register_step_pre_hook(lambda *_: snapshot.finish_patient())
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

    def _write(self, manifest: Manifest, snapshot: Snapshot, revision: tuple[int, ...]) -> Path:
        bus, shelf, writers = self._session.bus, self._shelf, self._writers
        files = snapshot.contents

        def check() -> None:
            with self._failing(manifest):
                snapshot.wait()
                self._check_finite(files, manifest.step)

        def write_own(folder: Path) -> dict[str, FileEntry]:
            with self._failing(manifest):
                savers = {name: saver_of(content) for name, content in files.items()}
                return write_all(savers, self._abandoned, folder)

        def lead(ask: Ask) -> Any:
            with self._failing(manifest):
                if bus.delivery is not None:  # or a kill could leave a gap in the curves
                    bus.delivery.wait_for(lambda each: each.precedes_checkpoints)
                shelf.add(manifest, lambda at: dict(ChainMap(*ask(at))), self._abandoned)
            return shelf.standing()

        writers.everywhere(check, "a save")
        if others := writers.collect(files.pop(contents.RANKS, None))[1:]:
            files[STATE][contents.RANKS] = others
        path, best = writers.led(lead, write_own, "a save")
        if writers.rank:
            shelf.follow(path, best)
        shelf.revision = revision
        counters = manifest.model_dump(include={"epoch", "iter", "step"})
        bus.emit(CheckpointSaved, {"path": str(path), "best": path == shelf.best, **counters})
        return path  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _failing(self, manifest: Manifest) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, CheckpointError) or is_broken_link(error):
                raise
            where = f"step {manifest.step} in {self._shelf.directory}"
            where += f", on rank {self._run.rank}" if self._run.rank else ""
            raise CheckpointError(f"Could not save {where}. {describe(error)}") from error

    def _check_finite(self, files: dict[str, Any], step: int) -> None:
        pieces = files.get(piece_of(MODEL, self._run.rank), {})
        for file in (MODEL, TRAINED):
            for name in sorted(self._shelf.once_finite):
                piece = pieces.get(f"{file}/{name}")
                if not _is_finite(piece["data"] if piece else files.get(file, {}).get(name)):
                    raise CheckpointError(
                        f"{name} is no longer finite at step {step}, which is not saved. "
                        "Lower the learning rate, or look for a NaN gradient."
                    )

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
