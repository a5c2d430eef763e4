"""One step: forward and backward over a window of batches, then the update."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from evtrain.data.batches import batch_size
from evtrain.device.precision import LossScaling
from evtrain.errors import ConfigurationError, NonFiniteLossError, suggest
from evtrain.events import AfterTrainIter, AfterUpdate, BeforeTrainIter, BeforeUpdate, NonFiniteLoss
from evtrain.loop.checks import check_plan, check_reached, explain_bad_loss, is_foreign
from evtrain.loop.current import log_traced
from evtrain.loop.evaluation import Step
from evtrain.loop.gradients import (
    RunningStats,
    WindowWeights,
    clip,
    gradient_norm,
    gradients,
    masked_unless,
    parameters,
)
from evtrain.loop.optimization import Optimization
from evtrain.loop.reduction import Reduction
from evtrain.loop.run import Run
from evtrain.loop.session import Session
from evtrain.loop.shortcuts import backward, stepper, zero_grad
from evtrain.values import Metrics

logger = logging.getLogger("evtrain")

Steps = Step | Mapping[str, Step]
Update = Callable[[Run, Callable[..., Tensor]], Any]
_Scale = Callable[[Tensor], Tensor] | None

MAX_SKIPS_IN_A_ROW = 100
_STOP_ADVICE = 'Lower the learning rate, set gradient_clip_val, or use on_nonfinite="skip".'


class _SkipUpdate(Exception):
    """Leaves a user's `update` before it has changed anything."""


class _Closure(NamedTuple):
    name: str | None
    step: Step
    tag: str  # of its metrics
    optimizers: list[Optimizer]  # whose gradients it makes


class Updater:
    """Makes steps. However often a closure runs the window, each batch has its events once."""

    def __init__(
        self, session: Session, optimization: Optimization, steps: Steps, update: Update | None
    ) -> None:
        settings, run = session.settings, session.run
        self._session, self._run, self._recorder = session, run, session.recorder
        self._optimization, self._stopwatch = optimization, session.stopwatch
        by_name: Mapping[Any, Step] = steps if isinstance(steps, Mapping) else {None: steps}
        self._steps = {name: session.runnable(step) for name, step in by_name.items()}
        check_plan(optimization, list(by_name), update is None, settings.precision)
        self._update, self._in_doubt = update, is_foreign(optimization, run.model)
        self._closures: dict[str | None, _Closure] = {}
        self._steppers = {each: stepper(each) for each in optimization.optimizers.values()}
        self._clip_norm = settings.gradient_clip_val
        self._skips = settings.on_nonfinite == "skip"
        self._running_stats = RunningStats(run.model) if self._skips else None
        if settings.precision == "fp16":
            run.scaling = run.scaling or LossScaling(run.device)
        self._scaling = run.scaling if settings.precision == "fp16" else None
        self._reduction = Reduction(session, update is None) if session.job else None
        self._raw_rates: list[Any] | None = None
        self._rates = self._announced_rates = Metrics({})

        self._window: list[Any] = []
        self._position = 0  # of the batch whose `BeforeTrainIter` was the last to go out
        self._passes: set[str | None] = set()  # the closures that have run this window
        self._bad_loss: float | None = None
        self._skips_in_a_row = 0

    def close(self) -> None:
        if self._reduction is not None:
            self._reduction.close()

    def step(self, window: list[Any]) -> bool:
        """Train on `window`. Says whether it ended in an update, or was skipped."""
        session, run = self._session, self._run
        self._window, self._passes, self._bad_loss = window, set(), None
        if self._reduction is not None:
            self._reduction.begin_step(window)
        before = run.iter, run.batches_in_epoch
        self._recorder.in_batch, run.updater = True, self
        try:
            self._begin_batch(0)
            if self._running_stats is not None:
                self._running_stats.remember()
                self._forget_step = run.tally.objects.remember()
            if self._update is not None:
                self._stopwatch.enter("update")
                if session.finish_copying is not None:  # it may step an optimizer itself
                    session.finish_copying()
                with contextlib.suppress(_SkipUpdate):
                    self._update(run, self._closure)
                log_traced(run)
            else:
                for name in self._steps:
                    self._run_window(name)
                    self.apply(name)
            while self._position < len(window) - 1:  # an `update` that called no closure
                self._next_batch()
        except BaseException:
            run.iter, run.batches_in_epoch = before  # a later fit trains on these batches again
            raise
        finally:
            run.updater = None
            if self._scaling is not None:
                self._scaling.end_update()
        if self._reduction is not None:
            self._reduction.end_step()
        step, updated = run.step, self._bad_loss is None
        run.iter += 1
        run.batches_in_epoch += 1
        if updated:
            run.step += 1
            self._stopwatch.steps += 1
            self._skips_in_a_row = 0
            if self._optimization.schedules:
                self._optimization.step_schedules("step", run)
            session.emit(AfterUpdate)
        else:
            self._skip()
        self._stopwatch.enter("other")
        self._end_batch(step, closes=True, updated=updated)
        return updated

    def _closure(self, name: str | None = None) -> Tensor:
        """What `update` is given. Returns the window's mean loss."""
        with torch.enable_grad():  # an optimizer calls its closure under `no_grad`
            first, loss = not self._passes, self._run_window(name).detach()
        if self._bad_loss is not None and first:
            raise _SkipUpdate
        if self._bad_loss is not None or self._scaling is not None:
            # Leaving now could leave weights perturbed, so `update` goes on without NaNs.
            # `apply` knows of them and does not step.
            for gradient in gradients(self._closures[name].optimizers):
                gradient.nan_to_num_(0, 0, 0)
        return loss

    def _run_window(self, name: str | None) -> Tensor:
        """Zero gradients, then run forward and backward over each batch."""
        closure = self._closures.get(name) or self._resolve(name)
        for optimizer in closure.optimizers:
            zero_grad(optimizer)
        scale = self._scaling.begin(name) if self._scaling else None
        self._stopwatch.enter("step")
        if repeated := name in self._passes:
            self._recorder.mute_repeats(True)
            forget_pass = self._run.tally.objects.remember()
        if self._reduction is None:
            loss = self._accumulate(closure, scale)
        else:
            loss = self._accumulate_on_ranks(self._reduction, closure, scale)
        if repeated:
            self._recorder.mute_repeats(False)
            forget_pass()
        self._passes.add(name)
        if self._scaling is not None:
            self._scaling.unscale(name, closure.optimizers)
        elif self._skips:  # a finite loss can have a NaN gradient
            self._check(gradient_norm(closure.optimizers), 1)
        return loss

    def _accumulate(self, closure: _Closure, scale: _Scale) -> Tensor:
        weights = WindowWeights(len(self._window)) if len(self._window) > 1 else None
        for position in range(len(self._window)):
            self._go_to(position)
            loss, value, weight, size = self._forward(closure)
            self._stopwatch.samples += 0 if self._passes else size
            scaled = loss if weights is None else weights.add(loss, weight)
            scaled = scaled if scale is None else scale(scaled)
            if not isinstance(weight, (int, float)):
                with masked_unless(weight > 0, parameters(closure.optimizers)):
                    backward(scaled)
            elif weight:
                backward(scaled)
            if self._skips or (type(value) is float and not math.isfinite(value)):
                self._check(value, weight)
        self._stopwatch.enter("update")
        if weights is None:
            return loss
        weights.correct(closure.optimizers)
        return weights.mean_loss()

    def _accumulate_on_ranks(
        self, reduction: Reduction, closure: _Closure, scale: _Scale
    ) -> Tensor:
        reduction.begin_window(closure.optimizers)
        for position in range(len(self._window)):
            self._go_to(position)
            if position in reduction.fillers:
                with self._recorder.discarding(self._run.model):
                    loss, value, weight, size = self._forward(closure)[0], 0.0, 0.0, 0
            else:
                loss, value, weight, size = self._forward(closure)
            reduction.backward(loss, scale, value, weight, size)
        self._stopwatch.enter("update")
        mean = reduction.finish_window(closure.name)
        if self._skips or type(mean) is float:
            self._check(mean, 1)
        return loss if self._update is None else torch.as_tensor(mean, dtype=reduction.dtype)

    def _forward(self, closure: _Closure) -> tuple[Tensor, Any, Any, int]:
        """The loss, its value and its weight as they are recorded, and the batch's size."""
        run = self._run
        size = batch_size(run.batch)  # first: the step may take the batch apart
        returned = closure.step(run.model, run.batch)
        is_mapping = type(returned) is dict or isinstance(returned, Mapping)
        run.outputs = returned if is_mapping else {"loss": returned}
        loss = run.outputs.get("loss")
        if not (isinstance(loss, Tensor) and loss.requires_grad and loss.numel() == 1):
            raise ConfigurationError(explain_bad_loss(returned, loss))
        value, weight = self._recorder.record(run.outputs, size, closure.tag, not self._passes)
        return loss, value, weight, size

    def apply(self, name: str | None) -> None:
        optimizers = self._optimization.select(name)
        if self._bad_loss is not None:
            return
        session = self._session
        session.emit(BeforeUpdate, optimizer=name)
        if self._in_doubt:
            self._in_doubt = False
            check_reached(self._optimization)
        if session.finish_copying is not None:
            session.finish_copying()
        if self._clip_norm is not None:
            clip(optimizers, self._clip_norm)
        for optimizer in optimizers:
            if self._scaling is None:
                self._steppers[optimizer]()
            else:
                self._scaling.step(optimizer)

    def _resolve(self, name: str | None) -> _Closure:
        optimization = self._optimization
        if None in self._steps:
            found = _Closure(name, self._steps[None], "", optimization.select(name))
        elif name in self._steps:
            own = name if name in optimization.optimizers else None
            found = _Closure(name, self._steps[name], f"{name}.", optimization.select(own))
        else:
            hint = suggest(name, self._steps)
            raise ConfigurationError(f"There is no step named {name!r}. {hint}")
        self._closures[name] = found
        return found

    def _check(self, value: Any, weight: Any) -> None:
        # To skip, the host must know: on a device that lags, this is that policy's one sync.
        loss = float(value)
        if not math.isfinite(loss) and weight and self._bad_loss is None:
            if not self._skips:
                raise NonFiniteLossError(loss, self._run.step, _STOP_ADVICE)
            self._bad_loss = loss

    def _watch(self, step: int, loss: float) -> None:
        """The same check for a loss that arrives late, off the training thread."""
        inbox = self._session.bus.inbox
        if not math.isfinite(loss) and inbox.error is None:
            inbox.fail(NonFiniteLossError(loss, step, _STOP_ADVICE))

    def _skip(self) -> None:
        run = self._run
        assert self._bad_loss is not None
        assert self._running_stats is not None
        self._running_stats.restore()
        self._forget_step()
        run.skipped_steps += 1
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            advice = (
                f"{MAX_SKIPS_IN_A_ROW} updates in a row were skipped: the model is not learning."
            )
            raise NonFiniteLossError(self._bad_loss, run.step, advice)
        if run.skipped_steps == 1:
            logger.warning("Step %d is skipped: its loss or gradient is not finite.", run.step + 1)
        self._session.emit(NonFiniteLoss, loss=self._bad_loss, skipped=True)

    def _begin_batch(self, position: int) -> None:
        session, run = self._session, self._run
        self._position = position
        run.batch = session.device.move(self._window[position])
        rates, closes = self._learning_rates(), position == len(self._window) - 1
        if is_news := closes and rates is not self._announced_rates:
            self._announced_rates = rates
        index = run.batches_in_epoch
        session.emit(
            BeforeTrainIter, is_news, batch_idx=index, updated=closes, learning_rates=rates
        )
        self._window[position] = run.batch  # a hook may have replaced it

    def _go_to(self, position: int) -> None:
        if position > self._position:
            self._next_batch()
        self._run.batch, self._run.outputs = self._window[position], {}  # frees the last outputs

    def _next_batch(self) -> None:
        run = self._run
        run.iter += 1
        run.batches_in_epoch += 1
        self._end_batch(run.step, closes=False, updated=False)
        if self._update is None and len(self._steps) == 1:
            self._window[self._position] = None  # no second pass needs it on the device
        self._begin_batch(self._position + 1)

    def _end_batch(self, step: int, closes: bool, updated: bool) -> None:
        session, recorder = self._session, self._recorder
        late = session.device.lags and not self._skips
        watch = partial(self._watch, step) if late else None
        if self._reduction is None:
            metrics = recorder.commit_train(closes, updated, watch, None)
        else:
            of_all_ranks = self._reduction.means(watch) if closes else None
            metrics = recorder.commit_train(closes, updated, None, of_all_ranks)
        recorder.in_batch = not closes
        session.emit(
            AfterTrainIter,
            batch_idx=self._run.batches_in_epoch - 1,
            updated=updated,
            learning_rates=self._rates,
            metrics=metrics,
            prog_bar=recorder.tally.prog_bar,
        )
        if recorder.logged:
            recorder.hold_logged()
        if closes and recorder.held:
            held = recorder.commit_held(keep=updated)
            if updated:
                session.publish_scalars(held, per_step=True)
        if closes and recorder.media:
            session.publish_media()

    def _learning_rates(self) -> Metrics:
        optimizers = self._optimization.optimizers.values()
        raw = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
        if self._raw_rates is not None and raw == self._raw_rates:
            return self._rates
        # A tensor is changed in place, so it says nothing that it is the same one.
        self._raw_rates = None if any(isinstance(rate, Tensor) for rate in raw) else raw
        self._rates = self._recorder.observe(self._optimization.learning_rates())
        return self._rates
