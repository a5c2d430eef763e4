"""One stage's accumulator, fed by what steps return and by `ev.log`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from evtrain.device.shards import whole
from evtrain.errors import ConfigurationError
from evtrain.metrics.means import Means, Sample, bad_weight, check_weight, mean_by_name
from evtrain.metrics.media import Capture
from evtrain.metrics.objects import (
    Exchange,
    MetricObjects,
    is_metric,
    metrics_in,
    preserved,
    scalars_of,
    take_batch_value,
)
from evtrain.metrics.readout import Entry, Readout, Scalar
from evtrain.values import Metrics

_STAGE_PREFIXES = ("train/", "val/", "test/")
_REPEATED_LOSS = ""  # the name of a loss that is checked but not shown
_TOKENS = "\0"  # of a count that travels with the metrics, at weight 0 so that no mean has it
_NUMBERS = (float, int, np.integer, np.floating, np.bool_)


@dataclass
class Tally:
    """What a stage has gathered in this epoch. Training's lasts from one `fit` to the next."""

    means: Means = field(default_factory=Means)
    objects: MetricObjects = field(default_factory=MetricObjects)
    step_only: set[str] = field(default_factory=lambda: {_REPEATED_LOSS})
    epoch_only: set[str] = field(default_factory=lambda: {_REPEATED_LOSS})
    non_scalars: set[str] = field(default_factory=set)
    prog_bar: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, Any]:
        """Without the objects, which have their own."""
        return {k: v for k, v in vars(self).items() if k != "objects"} | {"means": self.means.sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, means=Means(state["means"]))

    def end_epoch(self) -> None:
        self.means = Means()
        self.objects.end_epoch()


class Recorder:
    """Gathers a batch's entries, then hands them to the readout to be folded into means.

    The `_fold*` methods may run later and on another thread, but in order and one at a time.
    They alone write the window, the tally's means and `latest`.
    """

    def __init__(
        self, stage: str, readout: Readout, latest: dict[str, float], tally: Tally, publishes: bool
    ) -> None:
        self.stage = stage
        self.prefix = f"{stage}/"
        self.latest = latest
        self.tally = tally
        self.publishes = publishes  # False in sanity validation, which leaves no record
        self.in_batch = False  # while set, logged values travel with the batch's own event
        self.between_batches = False  # in a hook of an event that no batch has
        self.logged: list[tuple[str, Scalar, Scalar | None]] = []
        self.media: list[tuple[str, Capture]] = []
        self.reported: dict[str, None] = {}  # the names of epoch means and loose values
        self.tokens = 0.0  # the sum of the "weight" that steps have returned
        self.counts_tokens = False
        self.passed: list[Entry] | None = None  # if a list, it is given what each step records
        self._readout = readout
        self._entries: list[Entry] = []
        self._weight: Scalar = 1.0
        self._losses = {_REPEATED_LOSS}
        self._names: dict[tuple[str, str, str], dict[Any, str]] = {}
        self.held: list[Entry] = []  # what `AfterTrainIter` hooks have logged in this window
        self._window: Means | None = None
        self._window_names: set[str] = set()
        self._muted: set[str] = set()

    # Gathering

    def full_name(self, name: str, tag: str = "") -> str:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ConfigurationError(f"A metric's name must be printable text, got {name!r}.")
        return _full_name(self.stage, self.prefix, tag, name)

    def log(
        self,
        name: str,
        value: Any,
        on_step: bool,
        on_epoch: bool,
        prog_bar: bool,
        weight: Any,
    ) -> None:
        is_plain = type(value) is Tensor and not value.ndim and not value.is_complex()
        scalar = self._readout.scalar(value) if is_plain else self._scalar(value)
        if scalar is None and is_metric(value):
            self._log_object(self.full_name(name), value, on_step, on_epoch, prog_bar)
            return
        if scalar is None:
            raise ConfigurationError(
                f"ev.log({name!r}, ...) got {_shape_or_type(value)}. It takes one number, a "
                "mapping of them, a torchmetrics object, ev.Image, ev.Histogram or ev.Text. "
                "Reduce it, as with `.mean()`."
            )
        name = self.full_name(name)
        if not on_step:
            self.tally.epoch_only.add(name)
        if not on_epoch:
            self.tally.step_only.add(name)
        if prog_bar:
            self._show(name)
        self.logged.append((name, scalar, None if weight is None else self._checked(weight)))

    def _log_object(
        self, name: str, metric: Any, on_step: bool, on_epoch: bool, show: bool
    ) -> None:
        objects = self.tally.objects
        if self.between_batches:  # where it is the value so far that is wanted
            objects.known[id(metric)], result = metric, metric.compute()
            if not any(metric is each for each in objects.live.values()):
                metric.reset()
        else:
            result = take_batch_value(metric) if on_step else None
            objects.add(name, metric, reported=on_epoch)
        for key, value in scalars_of(name, result):
            self.log(key, value, True, self.between_batches, show, None)
        if show:
            self._show(name)
            if result is None:
                self.tally.epoch_only.add(name)

    def record(
        self, outputs: Mapping[str, Any], batch_size: int, tag: str = "", first_pass: bool = False
    ) -> tuple[Scalar | None, Scalar]:
        """Take the scalars of a step's outputs. Returns its loss, if any, and its weight."""
        given = outputs.get("weight")
        weight = self._weight = batch_size if given is None else self._checked(given)
        if given is not None and first_pass:
            self.counts_tokens = True
            if self.passed is None:  # or the count of all ranks arrives with the gradients
                self._entries.append((_TOKENS, weight, 0.0))
        first = len(self._entries)
        if self.logged:
            self._weigh_logged()
        start = len(self._entries)
        self._collect(outputs, tag, "", weight)
        loss_name, loss = f"{self.prefix}{tag}loss", None
        if loss_name not in self._losses:
            self._losses.add(loss_name)
            self._show(loss_name)
        for name, value, _ in self._entries[start:]:
            if name == loss_name:
                loss = value
                break
        if self._muted:
            self._entries[start:] = [
                (_REPEATED_LOSS if name in self._muted else name, value, weight)
                for name, value, _ in self._entries[start:]
                if name == loss_name or name not in self._muted
            ]
        if self.passed is not None:
            self.passed += self._entries[first:]
        return loss, weight

    @contextlib.contextmanager
    def discarding(self, model: Any) -> Iterator[None]:
        """What a step records in here does not count, in torchmetrics objects either."""
        kept = self._entries, self.logged, self.media, self.passed
        self._entries, self.logged, self.media, self.passed = [], [], [], []
        forget = self.tally.objects.remember()
        try:
            with preserved([*metrics_in(model).values(), *self.tally.objects.known.values()]):
                yield
                forget()
        finally:
            self._entries, self.logged, self.media, self.passed = kept
            self._weight = 0.0  # of what hooks log about this batch

    def _collect(self, outputs: Mapping[str, Any], tag: str, path: str, weight: Scalar) -> None:
        names = self._names.setdefault((self.prefix, tag, path), {})
        entries, read = self._entries, self._readout.scalar
        for key, value in outputs.items():
            if key == "weight" and not path:
                continue
            name = names.get(key) or names.setdefault(key, self.full_name(f"{path}{key}", tag))
            if type(value) is Tensor and not value.ndim:
                entries.append((name, read(value), weight))
            elif (scalar := self._scalar(value)) is not None:
                # Predictions do not turn into a metric because one batch has one sample.
                if name not in self.tally.non_scalars:
                    entries.append((name, scalar, weight))
            elif isinstance(value, Mapping):
                self._collect(value, tag, f"{path}{key}/", weight)
            elif is_metric(value):
                self._log_object(name, value, True, True, False)
            elif hasattr(value, "shape"):
                if key == "loss" and not path:
                    raise ConfigurationError(
                        f"The loss is {_shape_or_type(value)}. Reduce it with `.mean()`."
                    )
                self.tally.non_scalars.add(name)

    def _scalar(self, value: Any) -> Scalar | None:
        if isinstance(value, _NUMBERS):
            return float(value)
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            return self._readout.scalar(whole(value))
        if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
            return float(value.item())
        return None

    def _checked(self, weight: Any) -> Scalar:
        scalar = self._scalar(weight)
        if scalar is None:
            raise bad_weight(_shape_or_type(weight))
        return check_weight(scalar) if isinstance(scalar, float) else scalar

    def _show(self, name: str) -> None:
        if name not in self.tally.prog_bar:
            self.tally.prog_bar += (name,)

    def _weigh_logged(self) -> None:
        self._entries += [
            (name, value, self._weight if weight is None else weight)
            for name, value, weight in self.logged
            if name not in self._muted
        ]
        self.logged.clear()

    def mute_repeats(self, muted: bool) -> None:
        """While a window is run again (SAM, LBFGS), a name keeps its value from the first pass."""
        self._weigh_logged()
        self._muted = self._window_names | {e[0] for e in self._entries} if muted else set()

    def _take(self) -> list[Entry]:
        if self.logged:
            self._weigh_logged()
        entries, self._entries = self._entries, []
        return entries

    # Folding

    def commit_train(
        self,
        closes: bool,
        keep: bool,
        watch: Callable[[float], None] | None,
        of_all_ranks: Callable[[], dict[str, float]] | None,
    ) -> Metrics:
        """End a training batch. `watch` is shown each loss that could not be read in time."""
        entries = self._take()
        if not closes:
            self._window_names.update(entry[0] for entry in entries)
        elif self._window_names:
            self._window_names = set()
        fold = partial(self._fold_train, closes, keep, watch, of_all_ranks)
        return self._readout.submit(entries, fold)

    def _fold_train(
        self,
        closes: bool,
        keep: bool,
        watch: Callable[[float], None] | None,
        of_all_ranks: Callable[[], dict[str, float]] | None,
        samples: list[Sample],
    ) -> dict[str, float]:
        if self.counts_tokens:
            self.tokens += sum(value for name, value, _ in samples if name == _TOKENS)
        if watch is not None:
            for name, value, weight in samples:
                if weight and name in self._losses:
                    watch(value)
        window = self._window
        if window is None and closes:
            values = self._fold_batch(samples, keep)
        else:
            window = window or Means()
            window.add(samples)
            values = window.compute(self.tally.epoch_only)
            self._window = None if closes else window
            if closes and keep:
                self.tally.means.merge(window)
        if of_all_ranks is not None:
            values.update(of_all_ranks())
        if closes and keep:
            self.latest.update(values)
        return values

    def hold_logged(self) -> None:
        """Keep what hooks logged after a training batch, at that batch's weight."""
        self.held += self._take()

    def commit_held(self, keep: bool) -> Metrics:
        entries, self.held = self.held, []
        return self._readout.submit(entries, partial(self._fold_train, True, keep, None, None))

    def commit_batch(self) -> Metrics:
        """End an evaluation batch, or add what a hook logged after one."""
        return self._readout.submit(self._take(), self._fold_batch)

    def _fold_batch(self, samples: list[Sample], keep: bool = True) -> dict[str, float]:
        if keep:
            self.tally.means.add(samples)
        return mean_by_name(samples, self.tally.epoch_only)

    def commit_loose(self) -> Metrics:
        """Take what a hook logged between batches, as it stands: it is part of no mean."""
        self._weight = 1.0
        return self._readout.submit(self._take(), self._fold_loose)

    def observe(self, values: Iterable[tuple[str, Scalar]]) -> Metrics:
        """Make `values` the latest of their names, outside any batch or mean."""
        read = self._readout.scalar
        entries: list[Entry] = [(n, read(x) if isinstance(x, Tensor) else x, 1) for n, x in values]
        return self._readout.submit(entries, self._fold_loose)

    def _fold_loose(self, samples: list[Sample]) -> dict[str, float]:
        return self._report(mean_by_name(samples, ()))

    def epoch_means(self, exchange: Exchange | None, suffix: str = "") -> Metrics:
        """The means so far, which also become the latest values. Waits for the device."""
        self._readout.settle()
        tally = self.tally
        summed, without = tally.means, tally.step_only | tally.non_scalars
        if exchange is not None:
            sums, left_out = zip(*exchange((summed.sums, without)), strict=True)
            summed, without = Means.joined(sums), without.union(*left_out)
        means = summed.compute(without) | tally.objects.compute(exchange)
        return Metrics(self._report({name + suffix: value for name, value in means.items()}))

    def _report(self, values: dict[str, float]) -> dict[str, float]:
        self.latest.update(values)
        self.reported.update(dict.fromkeys(values))
        return values


@functools.lru_cache(1 << 14)
def _full_name(stage: str, prefix: str, tag: str, name: str) -> str:
    if not name.startswith(prefix):  # "val/acc" still gets its loader's name
        name = name.removeprefix(f"{stage}/")
    return name if name.startswith(_STAGE_PREFIXES) else prefix + tag + name


def _shape_or_type(value: Any) -> str:
    shape = getattr(value, "shape", None)
    return f"a {type(value).__name__}" + (f" of shape {tuple(shape)}" if shape else "")
