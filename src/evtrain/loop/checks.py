"""What makes an update impossible, and how to tell the user."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from evtrain.errors import ConfigurationError, suggest
from evtrain.loop.gradients import parameters
from evtrain.loop.optimization import Optimization


def check_plan(
    optimization: Optimization, step_names: list[str | None], default_update: bool, precision: str
) -> None:
    list(optimization.learning_rates())  # refuses one that is not a number
    optimizers = optimization.select(None)
    shared = len(parameters(optimizers)) < sum(len(parameters([each])) for each in optimizers)
    if shared and precision == "fp16" and None in step_names:
        raise ConfigurationError(
            "With fp16, a parameter that two optimizers share would be unscaled twice. "
            'Use precision="bf16", or give each optimizer a step of its own.'
        )
    if not default_update:
        return
    applied = {each for name in step_names for each in optimization.select(name)}
    for name, optimizer in optimization.optimizers.items():
        if optimizer not in applied:
            raise ConfigurationError(
                f"The optimizer {name!r} would never step. Add a step of that name, or apply it "
                "in an `update` function."
            )
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise ConfigurationError(
                f"{type(optimizer).__name__} needs a closure. Pass "
                "`update=lambda run, closure: run.optimizer.step(closure)`."
            )


def is_foreign(optimization: Optimization, model: nn.Module) -> bool:
    """Whether no optimizer holds a parameter of the model. They may train something else."""
    return set(map(id, model.parameters())).isdisjoint(
        map(id, parameters(optimization.select(None)))
    )


def check_reached(optimization: Optimization) -> None:
    if all(each.grad is None for each in parameters(optimization.select(None))):
        raise ConfigurationError(
            "The optimizer holds none of the model's parameters, and the loss reaches none of its "
            "own. Was it built from another copy of the model?"
        )


def explain_bad_loss(returned: Any, loss: Any) -> str:
    if isinstance(returned, Mapping) and "loss" not in returned:
        return f'The step returned no "loss". {suggest("loss", map(str, returned))}'
    if not isinstance(loss, Tensor):
        return (
            f"The step returned {type(loss).__name__} as its loss. Return the loss tensor, or a "
            'mapping such as `{"loss": loss, "acc": acc}`.'
        )
    if loss.numel() != 1:
        return f"The loss has shape {tuple(loss.shape)}. Reduce it to one number with `.mean()`."
    return (
        "The loss has no gradient. Check that the step does not detach it or use `no_grad`, "
        "and that the model has parameters with requires_grad=True."
    )
