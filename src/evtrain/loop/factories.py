"""Optimizer and scheduler classes as factories, the way configs give them: whole or partial."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from evtrain.errors import ConfigurationError

if TYPE_CHECKING:
    from evtrain.loop.run import Run

_LENGTHS = "total_steps", "T_max", "num_training_steps"


def _inner(given: Any) -> Any:
    return given.func if isinstance(given, functools.partial) else given


def optimizer_factory(given: Any) -> Any:
    if not (isinstance(kind := _inner(given), type) and issubclass(kind, Optimizer)):
        return given

    def build(model: nn.Module) -> Any:
        return given(model.parameters())

    return build


def scheduler_factory(given: Any, per_step: bool) -> Any:
    """One that takes no `run` gets the optimizer, and the run's length if it asks for that."""
    if not (isinstance(given, functools.partial | type)):
        return given
    parameters = inspect.signature(given).parameters
    if "run" in parameters or "optimizer" not in parameters:
        return given
    bound = getattr(given, "keywords", {})
    lengths = [] if "epochs" in bound else [n for n in _LENGTHS if n in parameters.keys() - bound]
    try:
        inspect.signature(given).bind(optimizer=None, **dict.fromkeys(lengths if per_step else ()))
    except TypeError as error:
        name = getattr(_inner(given), "__name__", "The scheduler")
        raise ConfigurationError(f"{name}: {error}. Bind it with functools.partial.") from None

    def build(optimizer: Optimizer, run: "Run") -> Any:
        if lengths and per_step and run.total_steps is None:
            raise ConfigurationError(
                f"The scheduler needs {lengths[0]}. Give it, or set max_steps."
            )
        return given(
            optimizer=optimizer, **dict.fromkeys(lengths if per_step else (), run.total_steps)
        )

    return build
