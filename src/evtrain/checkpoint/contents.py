"""What goes into a checkpoint: references to the live state, not yet copies."""

import argparse
import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from evtrain.checkpoint.codec import on_device
from evtrain.checkpoint.format import MODEL, STATE, TRAINED
from evtrain.device.tensors import map_leaves
from evtrain.loop.gradients import parameters
from evtrain.loop.session import Session
from evtrain.loop.weights import live_state, running_stats

Include = Callable[[str, Any], bool]  # of a name in the state dict, and its value


class Contents(NamedTuple):
    files: dict[str, Any]
    left_out: list[str]
    patient: set[int]  # the ids of tensors that only an update or a hook can change


def gather(session: Session, include: Include | None) -> Contents:
    run = session.run
    assert run.optimization is not None
    optimizers, live = run.optimizers, live_state(run.model)
    averages = session.hooks.evaluation_weights()
    model, trained = _weights(session, live, averages, include)
    groups, outside = name_parameters(optimizers, live)
    hooks = {name: hook.state_dict() for name, hook in session.hooks.stateful().items()}
    state = {
        **run.state_dict(),
        "optimizers": {name: each.state_dict() for name, each in optimizers.items()},
        "optimized": {
            name: {
                "class": type(each).__name__,
                "groups": groups[name],
                "first_groups": run.optimization.first_groups[name],
                "rate_scale": run.optimization.scales[each],
            }
            for name, each in optimizers.items()
        },
        "outside": outside,
        "schedulers": [scheduler_state(each.scheduler) for each in run.optimization.schedules],
        "scheduler_classes": [type(each.scheduler).__name__ for each in run.optimization.schedules],
        "hooks": hooks if run.device.type == "cpu" else map_leaves(hooks, on_device),
    }
    files = {MODEL: model, **({TRAINED: trained} if trained else {}), STATE: state}
    patient = {id(each) for each in (*optimizer_tensors(optimizers), *averages.values())}
    return Contents(files, [name for name in live if name not in model], patient)


def optimizer_tensors(optimizers: Mapping[str, Optimizer]) -> list[Tensor]:
    states = (state for each in optimizers.values() for state in each.state.values())
    values = (value for state in states if isinstance(state, dict) for value in state.values())
    return [value for value in values if isinstance(value, Tensor)]


def _weights(
    session: Session, live: dict[str, Any], averages: Mapping[str, Tensor], include: Include | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights to use, and those that training has in place of them or beside them."""
    run = session.run
    # By identity, so that each name of a tied weight gets the same.
    averaged = {id(live[name]): each.to(live[name].dtype) for name, each in averages.items()}
    displaced = {id(live[name]): each for name, each in run.trained_weights.items()}
    changing = set[int]()
    if include is not None:
        optimizers = run.optimizers.values()
        changing.update(id(p) for p in parameters(optimizers) if p.requires_grad)
        changing.update(id(p) for each in optimizers for p in each.state)
        changing.update(map(id, running_stats(run.model, training_only=run.stage == "train")))
    model, trained = copy.copy(live), {}  # the copy has the modules' versions too
    for name, value in live.items():
        wanted = not is_lazy(value) and (include is None or include(name, value))
        if wanted:
            model[name] = averaged.get(id(value), value)
        else:
            del model[name]
        if not is_lazy(value) and id(value) in (averaged if wanted else changing):
            trained[name] = displaced.get(id(value), value)
    return model, trained


def name_parameters(
    optimizers: Mapping[str, Optimizer], live: Mapping[str, Any]
) -> tuple[dict[str, list[list[str]]], dict[str, Tensor]]:
    """Each group's parameters by name, and those that are not the model's, as `#0`, `#1`."""
    names = {id(value): name for name, value in live.items()}
    outside: dict[str, Tensor] = {}
    for parameter in parameters(optimizers.values()):
        if id(parameter) not in names:
            names[id(parameter)] = f"#{len(outside)}"
            outside[names[id(parameter)]] = parameter
    groups = {
        name: [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]
        for name, optimizer in optimizers.items()
    }
    return groups, outside


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    """Torch's base class hands out every attribute. Code and configuration are the script's."""
    state = {}
    for name, value in getattr(scheduler, "state_dict", dict)().items():
        if is_scheduler(value):  # as a warm-up holds the one that follows it
            state[name] = scheduler_state(value)
        elif not (callable(value) or _is_configuration(value)):
            state[name] = value
    return state


def is_scheduler(value: Any) -> bool:
    methods = all(callable(getattr(type(value), name, None)) for name in ("step", "state_dict"))
    return methods and not isinstance(value, Optimizer)


def _is_configuration(value: Any) -> bool:
    kinds = argparse.Namespace | types.SimpleNamespace | enum.Enum | Optimizer
    library = type(value).__module__.partition(".")[0]
    is_record = dataclasses.is_dataclass(value) or hasattr(type(value), "model_fields")
    return isinstance(value, kinds) or is_record or library == "omegaconf"
