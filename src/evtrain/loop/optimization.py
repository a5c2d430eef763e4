"""Optimizers and schedulers: building them, naming their rates, and stepping the schedules."""

import contextlib
import copy
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from evtrain.bus.routes import check_inline
from evtrain.errors import ConfigurationError, suggest
from evtrain.loop.factories import optimizer_factory, scheduler_factory

if TYPE_CHECKING:
    from evtrain.loop.run import Run

Interval = Literal["step", "epoch", "validation"]
DEFAULT = "default"


@dataclass(frozen=True)
class Schedule:
    """A scheduler, or a factory of one, with when it steps and the metric that it is given."""

    scheduler: Any
    interval: Interval = "step"
    monitor: str | None = None

    def __post_init__(self) -> None:
        if self.interval not in get_args(Interval):
            hint = suggest(self.interval, get_args(Interval))
            raise ConfigurationError(f"There is no schedule interval {self.interval!r}. {hint}")
        if isinstance(self.scheduler, ReduceLROnPlateau) and self.monitor is None:
            raise ConfigurationError(
                "ReduceLROnPlateau needs a metric. Pass "
                '`ev.Schedule(scheduler, interval="validation", monitor="val/loss")`.'
            )


def _is_built(candidate: Any) -> bool:
    return callable(getattr(candidate, "step", None)) and not isinstance(candidate, type)


class Recipe:
    """The `optimizer` and `scheduler` arguments, checked as far as they can be unbuilt."""

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        self.named = isinstance(optimizer, Mapping)
        self.optimizers: dict[str, Any] = dict(optimizer) if self.named else {DEFAULT: optimizer}
        if not all(isinstance(name, str) for name in self.optimizers):
            raise ConfigurationError(f"Optimizers' names must be text, got {[*self.optimizers]}.")
        if optimizer is None:
            self.optimizers = {}
        several = len(self.optimizers) > 1
        self.optimizers = {
            name: optimizer_factory(x, name if several else None)
            for name, x in self.optimizers.items()
        }
        for candidate in self.optimizers.values():
            if isinstance(candidate, type) or not (_is_built(candidate) or callable(candidate)):
                raise ConfigurationError(
                    "optimizer must be an optimizer, a factory such as `lambda model: "
                    f"AdamW(model.parameters())`, or a mapping of them by name, got {candidate!r}."
                )
            if not _is_built(candidate):
                check_inline(candidate, "The optimizer factory", "model")
        by_name = scheduler.items() if isinstance(scheduler, Mapping) else [(None, scheduler)]
        self.schedules = [
            (name, self._checked(name, each))
            for name, given in by_name
            for each in (given if isinstance(given, list | tuple) else [given])
            if each is not None
        ]

    def built(self) -> list[Optimizer]:
        """The optimizers that were passed in as such."""
        return list(filter(_is_built, self.optimizers.values()))

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Afterwards, the rates and schedulers that were passed in built stand where they did."""
        schedulers = [each.scheduler for _, each in self.schedules if _is_built(each.scheduler)]
        groups = [group for optimizer in self.built() for group in optimizer.param_groups]
        options = [copy.deepcopy({**group, "params": None}) for group in groups]
        states = [
            (s, copy.deepcopy(s.state_dict())) for s in schedulers if hasattr(s, "state_dict")
        ]
        try:
            yield
        finally:
            for scheduler, state in states:
                scheduler.load_state_dict(state)
            for group, saved in zip(groups, options, strict=True):
                saved["params"] = group["params"]
                group.clear()
                group.update(saved)

    def _checked(self, name: str | None, given: Any) -> Schedule:
        schedule = given if isinstance(given, Schedule) else Schedule(given)
        if not _is_built(schedule.scheduler):
            factory = scheduler_factory(schedule.scheduler, schedule.interval == "step")
            schedule = replace(schedule, scheduler=factory)
            check_inline(schedule.scheduler, "The scheduler factory", "optimizer", "run")
            if name not in self.optimizers and len(self.optimizers) != 1:
                raise ConfigurationError(
                    "A scheduler factory needs the name of its optimizer, as in "
                    f"`scheduler={{name: factory}}`. {suggest(name, self.optimizers)}"
                )
        return schedule


class Optimization:
    """The built optimizers and schedules of one `Run`."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self._recipe = recipe
        self.optimizers: dict[str, Optimizer] = {}
        for name, given in recipe.optimizers.items():
            optimizer = self.optimizers[name] = given if _is_built(given) else given(model)
            if not hasattr(optimizer, "param_groups"):
                raise ConfigurationError(f"optimizer must give an optimizer, got {optimizer!r}.")
        self.schedules: list[Schedule] = []
        self.scales = dict.fromkeys(self.optimizers.values(), 1.0)  # from `ScaleLearningRate`
        self.first_groups = {name: len(each.param_groups) for name, each in self.optimizers.items()}

    def build_schedules(self, run: "Run") -> None:
        for name, schedule in self._recipe.schedules:
            if not _is_built(schedule.scheduler):
                optimizer = self.optimizers.get(name or DEFAULT) or run.optimizer
                built = schedule.scheduler(optimizer, run)
                schedule = (
                    built if isinstance(built, Schedule) else replace(schedule, scheduler=built)
                )
            if not _is_built(schedule.scheduler):
                raise ConfigurationError(
                    f"The scheduler factory must return a scheduler, got {schedule.scheduler!r}."
                )
            owner = getattr(schedule.scheduler, "optimizer", None)
            if owner is not None and owner not in self.scales:
                raise ConfigurationError(
                    f"{type(schedule.scheduler).__name__} schedules an optimizer that the trainer "
                    "does not have. Pass that optimizer, or a factory `f(optimizer, run)`."
                )
            self.schedules.append(schedule)

    def outline(self) -> dict[str, Any]:
        """What all ranks must have alike."""
        schedules = [(type(x.scheduler).__name__, x.interval, x.monitor) for x in self.schedules]
        facts: dict[str, Any] = {"the schedulers": schedules}
        for name, optimizer in self.optimizers.items():
            facts[f"the optimizer {name!r}"] = type(optimizer).__name__
            for index, group in enumerate(optimizer.param_groups):
                options = ((k, x) for k, x in group.items() if isinstance(x, int | float | tuple))
                facts |= {f"{key} of {name!r}, group {index}": str(x) for key, x in options}
        return facts

    def follow_parameters(self, device: torch.device) -> None:
        """Move state that was made before the model moved to `device`."""
        for optimizer in self.optimizers.values():
            states = (state for state in optimizer.state.values() if isinstance(state, dict))
            tensors = (x for state in states for x in state.values() if isinstance(x, Tensor))
            if any(tensor.ndim and tensor.device != device for tensor in tensors):
                optimizer.load_state_dict(optimizer.state_dict())

    def select(self, name: str | None) -> list[Optimizer]:
        if name is None:
            return list(self.optimizers.values())
        if name not in self.optimizers:
            hint = suggest(name, self.optimizers)
            raise ConfigurationError(f"There is no optimizer named {name!r}. {hint}")
        return [self.optimizers[name]]

    def learning_rates(self) -> Iterator[tuple[str, float | Tensor]]:
        """`train/lr`, `train/gen.lr` for a named optimizer, `train/lr.1` for a further group."""
        for name, optimizer in self.optimizers.items():
            base = f"train/{name}.lr" if self._recipe.named else "train/lr"
            labels = [group.get("name") for group in optimizer.param_groups]
            for index, group in enumerate(optimizer.param_groups):
                label = labels[index] if labels.count(labels[index]) == 1 else None
                metric = f"{base}.{label or index}" if index else base
                rate = group.get("lr")
                if isinstance(rate, numbers.Real):
                    yield metric, float(rate)
                elif isinstance(rate, Tensor) and rate.numel() == 1:
                    yield metric, rate
                else:
                    raise ConfigurationError(
                        f"The learning rate {metric} must be a number, got {rate!r}. "
                        f'Check "lr" in parameter group {index} of {type(optimizer).__name__}.'
                    )

    def scale_rates(self, factor: float, name: str | None) -> None:
        for optimizer in self.select(name):
            self.scales[optimizer] *= factor
            _multiply_rates(optimizer, factor)

    def step_schedules(
        self, interval: Interval, run: "Run", is_stale: Callable[[str], bool] = lambda _: False
    ) -> None:
        for schedule in self.schedules:
            monitor = schedule.monitor
            if schedule.interval != interval or (monitor is not None and is_stale(monitor)):
                continue
            arguments = [monitored(run.agreed_metrics(), monitor, "ev.Schedule")] if monitor else []
            # Many schedulers set the rate afresh, so they work below `ScaleLearningRate`.
            scaled = [(optimizer, by) for optimizer, by in self.scales.items() if by != 1]
            for optimizer, by in scaled:
                _multiply_rates(optimizer, 1 / by)
            schedule.scheduler.step(*arguments)
            for optimizer, by in scaled:
                _multiply_rates(optimizer, by)


def _multiply_rates(optimizer: Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * factor  # not in place: groups may share one tensor


def monitored(metrics: Mapping[str, float], name: str, by: str) -> float:
    if name not in metrics:
        raise ConfigurationError(
            f"{by} monitors {name!r}, which has not been logged. {suggest(name, metrics)}"
        )
    return metrics[name]
