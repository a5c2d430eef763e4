"""Optimizer and scheduler classes as factories, the way configs give them: whole or partial."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from evtrain.errors import ConfigurationError, suggest

if TYPE_CHECKING:
    from evtrain.loop.run import Run

_LENGTHS = "total_steps", "T_max", "num_training_steps"


def _inner(given: Any) -> Any:
    return given.func if isinstance(given, functools.partial) else given


def _name(given: Any) -> str:
    return getattr(_inner(given), "__name__", "The factory")


def _made(given: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return given(*args, **kwargs)
    except (TypeError, ValueError) as error:
        bound = ", ".join(f"{k}={v!r}" for k, v in getattr(given, "keywords", {}).items())
        raise ConfigurationError(f"{_name(given)}({bound}): {error}") from error


def optimizer_factory(given: Any, part: str | None) -> Any:
    """One of several gets the part of the model that has its name."""
    if not (isinstance(kind := _inner(given), type) and issubclass(kind, Optimizer)):
        return given

    def build(model: nn.Module) -> Any:
        if part is not None and part not in (modules := dict(model.named_modules())):
            raise ConfigurationError(
                f"The optimizer {part!r} is one of several, so it gets the submodule of that name, "
                f"which the model lacks. {suggest(part, dict(model.named_children()))}"
            )
        return _made(given, (model if part is None else modules[part]).parameters())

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
        raise ConfigurationError(
            f"{_name(given)}: {error}. Bind it with functools.partial."
        ) from None

    def build(optimizer: Optimizer, run: "Run") -> Any:
        if lengths and per_step and run.total_steps is None:
            raise ConfigurationError(
                f"The scheduler needs {lengths[0]}. Give it, or set max_steps."
            )
        return _made(
            given,
            optimizer=optimizer,
            **dict.fromkeys(lengths if per_step else (), run.total_steps),
        )

    return build
