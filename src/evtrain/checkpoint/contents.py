"""What goes into a checkpoint: references to the live state, not yet copies."""

import copy
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from evtrain.checkpoint import shards
from evtrain.checkpoint.codec import encode, on_device
from evtrain.checkpoint.places import MODEL, STATE, TRAINED
from evtrain.checkpoint.schedulers import scheduler_state
from evtrain.checkpoint.selection import Selection
from evtrain.device.rng import derive_seed
from evtrain.device.shards import is_sharded, local
from evtrain.device.tensors import map_leaves, raw_bytes
from evtrain.loop.gradients import parameters
from evtrain.loop.run import Run
from evtrain.loop.session import Session
from evtrain.loop.weights import live_state

# The keys of the state that differ between ranks. Rank 0 writes the others' under `RANKS`.
PER_RANK = "tally", "metric_objects", "random", "data", "overfit_start"
RANKS = "ranks"


class Contents(NamedTuple):
    files: dict[str, Any]
    left_out: list[str]
    patient: set[int]  # the ids of tensors that only an update or a hook can change


def gather(session: Session, selection: Selection | None) -> Contents:
    run = session.run
    assert run.optimization is not None
    optimizers, live = run.optimizers, live_state(run.model)
    averages = session.hooks.evaluation_weights(run.model)
    model, trained = _weights(run, live, averages, selection)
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
    files, pieces = shards.split(files, run.rank) if session.sharding else (files, {})
    own_hooks = _unlike_rank_0s(session, hooks, {*map(id, averages.values())})
    if run.rank:
        state = files[STATE]
        own = {key: state[key] for key in PER_RANK if key in state}
        files = {RANKS: own | {"hooks": {name: state["hooks"][name] for name in own_hooks}}}
    files |= pieces
    patient = {id(local(each)) for each in (*optimizer_tensors(optimizers), *averages.values())}
    return Contents(files, [name for name in live if name not in model], patient)


def _unlike_rank_0s(session: Session, hooks: dict[str, Any], averages: set[int]) -> list[str]:
    """The hooks whose state is this rank's own. Another may be as large as the model."""
    if not hooks or session.job is None:
        return []

    def checksum(tensor: Any) -> object:
        if not isinstance(tensor, Tensor):
            return tensor
        # Averaged weights follow rank 0, as the model does. Each rank saves its own shards.
        if id(tensor) in averages or is_sharded(tensor):
            return None
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return session.run.rank
        return tuple(tensor.shape), zlib.crc32(raw_bytes(tensor))

    states = encode(hooks, lambda tensor: tensor, (STATE, "hooks"))
    own = {name: derive_seed(map_leaves(each, checksum)) for name, each in states.items()}
    first = session.ranks.exchange(own, "a save")[0]
    return [name for name in own if own[name] != first.get(name)]


def optimizer_tensors(optimizers: Mapping[str, Optimizer]) -> list[Tensor]:
    states = (state for each in optimizers.values() for state in each.state.values())
    values = (value for state in states if isinstance(state, dict) for value in state.values())
    return [value for value in values if isinstance(value, Tensor)]


def _weights(
    run: Run, live: dict[str, Any], averages: Mapping[str, Tensor], selection: Selection | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights to use, and those that training has in place of them or beside them."""
    # By identity, so that each name of a tied weight gets the same.
    averaged = {id(live[name]): each.to(live[name].dtype) for name, each in averages.items()}
    displaced = {id(live[name]): each for name, each in run.trained_weights.items()}
    trains = {id(each) for each in parameters(run.optimizers.values()) if each.requires_grad}
    model, trained = copy.copy(live), {}  # the copy has the modules' versions too
    for name, value in live.items():
        if is_lazy(value):
            del model[name]
            continue
        if selection is None or selection.includes(name, value):
            model[name], differs = averaged.get(id(value), value), id(value) in averaged
        else:
            del model[name]
            differs = id(value) in trains or selection.may_have_changed(name, value)
        if differs:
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
