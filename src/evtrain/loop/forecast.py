"""How much training is left, as far as the loaders' lengths can tell."""

import math

from evtrain.loop.run import Run
from evtrain.loop.settings import Settings


class Forecast:
    """Each figure is `None` where it cannot be known."""

    def __init__(self, run: Run, settings: Settings, length: int | None) -> None:
        self._run = run
        self._settings = settings
        self._length = length

    def total_steps(self) -> int | None:
        settings, run = self._settings, self._run
        totals = [] if settings.max_steps is None else [settings.max_steps]
        if settings.max_epochs is not None and self._length is not None:
            epochs_left = max(0, settings.max_epochs - run.epoch)
            done = self._steps(run.batches_in_epoch) if epochs_left else 0
            totals.append(run.step + epochs_left * self._steps(self._length) - done)
        return min(totals, default=None)

    def max_iters(self) -> int | None:
        run, total_steps = self._run, self.total_steps()
        if total_steps is None:
            return None
        window, steps_left = self._settings.accumulate_grad_batches, max(0, total_steps - run.step)
        if not self._length:
            return run.iter + steps_left * window
        steps = self._steps(run.batches_in_epoch) + steps_left
        epochs, steps = divmod(steps, self._steps(self._length))
        return run.iter - run.batches_in_epoch + epochs * self._length + steps * window

    def batches_in_epoch(self) -> int | None:
        """The batch count at which this epoch will end or be cut short."""
        settings, run = self._settings, self._run
        ends = [] if self._length is None else [self._length]
        if settings.max_steps is not None:
            steps_left = settings.max_steps - run.step
            ends.append(run.batches_in_epoch + steps_left * settings.accumulate_grad_batches)
        return min(ends, default=None)

    def validations_in_epoch(self) -> int | None:
        """The scheduled validations still to come in this epoch."""
        run, end, every = self._run, self.batches_in_epoch(), self._settings.val_every_n_steps
        reaches_end = end is None or end == self._length
        at_end = reaches_end and validates_after(run.epoch, self._settings)
        if every is None:
            return int(at_end)
        if end is None:
            return None
        last_step = run.step + self._steps(end - run.batches_in_epoch)
        by_steps = last_step // every - run.step // every + run.validation_due
        return by_steps + (at_end and last_step % every != 0)

    def _steps(self, batches: int) -> int:
        return math.ceil(batches / self._settings.accumulate_grad_batches)


def validates_after(epoch: int, settings: Settings) -> bool:
    every = settings.val_every_n_epochs
    return every is not None and (epoch + 1) % every == 0
