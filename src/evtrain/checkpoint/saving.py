"""The hand-over from the training thread, which snapshots, to the writer."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from evtrain.checkpoint.format import Manifest
from evtrain.checkpoint.shelf import Shelf
from evtrain.checkpoint.snapshot import Snapshotter
from evtrain.device.backends import Fence
from evtrain.errors import CheckpointError, ConfigurationError, describe
from evtrain.events import CheckpointSaved
from evtrain.loop.optimization import monitored
from evtrain.loop.session import Session

if TYPE_CHECKING:
    from evtrain.checkpoint.options import Checkpoint


class Saving:
    """One fit's saves. One is in flight at a time, because snapshots share their buffers."""

    def __init__(self, options: "Checkpoint", session: Session, shelf: Shelf) -> None:
        self._epoch, self._validations = session.run.epoch, session.run.validations
        self._options = options
        self._session, self._run = session, session.run
        self._shelf = shelf
        self._snapshotter = Snapshotter(session.device)
        self._writer = ThreadPoolExecutor(1, "evtrain-checkpoint")
        self._in_flight: Future[Path] | None = None
        self._plan_next()
        # A finite loss can have a NaN gradient. What begins as infinite (a mask) is no concern.
        parameters = self._run.model.named_parameters()
        shelf.once_finite |= {_saved_name(n) for n, p in parameters if is_lazy(p) or _is_finite(p)}
        self._copy(self._run.state_dict()["schedulers"])  # better to fail now than in an hour

    def _copy(self, live: Any) -> Any:
        try:
            return self._snapshotter.take(live)
        except Exception as error:
            raise CheckpointError(
                "The state_dict() of the model, an optimizer or a scheduler holds something that "
                f"cannot be saved. {describe(error)}"
            ) from error

    def _plan_next(self) -> None:
        steps, minutes = self._options.every_n_steps, self._options.every_minutes
        self._next_step = math.inf if steps is None else (self._run.step // steps + 1) * steps
        self._next_time = math.inf if minutes is None else time.monotonic() + 60 * minutes

    def save_if_due(self) -> None:
        run, options, score = self._run, self._options, None
        epoch_ended, validated = run.epoch != self._epoch, run.validations != self._validations
        if epoch_ended or validated:
            self._epoch, self._validations = run.epoch, run.validations
            if options.monitor and (validated if options.judged_by_validation else epoch_ended):
                score = self._judge(options.monitor)
        on_schedule = run.step >= self._next_step or time.monotonic() >= self._next_time
        if epoch_ended or on_schedule or score is not None:
            self.save(score)

    def _judge(self, monitor: str) -> float | None:
        """The monitored value, turned so that lower is better, if it is among the best."""
        try:
            value = monitored(self._run.metrics, monitor, "Checkpoint")
        except ConfigurationError:
            self.save()  # a misspelt name must not cost the training so far
            raise
        score = value if self._options.mode == "min" else -value
        self._wait_for_writer()
        return score if math.isfinite(score) and self._shelf.would_keep(score) else None

    def save(self, score: float | None = None) -> Future[Path]:
        run = self._run
        self._wait_for_writer()
        self._session.settle()  # a failed write or a late NaN loss ends the run here
        manifest = Manifest(epoch=run.epoch, iter=run.iter, step=run.step, metrics=dict(run.latest))
        contents = self._copy({"model.pt": _weights(run.model), "state.pt": run.state_dict()})
        fence = self._session.device.fence()
        self._in_flight = self._writer.submit(self._write, manifest, contents, fence, score)
        self._plan_next()
        return self._in_flight

    def _write(
        self, manifest: Manifest, contents: dict[str, Any], fence: Fence, score: float | None
    ) -> Path:
        bus = self._session.bus
        try:
            fence.synchronize()
            for name in sorted(self._shelf.once_finite):
                if not _is_finite(contents["model.pt"].get(name)):
                    raise CheckpointError(
                        f"{name} is no longer finite at step {manifest.step}, which is not saved. "
                        "Lower the learning rate, or look for a NaN gradient."
                    )
            path = self._shelf.add(manifest, contents, score)
        except Exception as cause:
            error = cause
            if not isinstance(cause, CheckpointError):
                where = f"step {manifest.step} in {self._shelf.directory}"
                error = CheckpointError(f"Could not save {where}. {describe(cause)}")
                error.__cause__ = cause
            bus.inbox.fail(error)
            raise error from error.__cause__
        counters = manifest.model_dump(include={"epoch", "iter", "step"})
        bus.emit(CheckpointSaved, {"path": str(path), "best": path == self._shelf.best, **counters})
        return path

    def _wait_for_writer(self) -> None:
        if self._in_flight is not None:
            wait([self._in_flight])

    def finish(self, save_first: bool) -> None:
        try:
            if save_first:
                self.save_if_due()
                self._wait_for_writer()
                if self._shelf.position != (self._run.epoch, self._run.iter):
                    self.save()
        finally:
            self._writer.shutdown()


def _saved_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # what `torch.compile` puts in


def _weights(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict()  # changed in place, because it carries the modules' versions
    for name in list(state):
        if not is_lazy(value := state.pop(name)):
            state[_saved_name(name)] = value
    return state


def _is_finite(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or not value.numel():
        return True
    if value.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return True
    return all(extreme.isfinite() for extreme in value.detach().aminmax())  # both keep a NaN
