"""Restoring optimizers. Torch matches state to parameters by position; this does it by name."""

import contextlib
from collections.abc import Mapping
from typing import Any, TypeGuard

from torch import Tensor
from torch.optim import Optimizer

from evtrain.checkpoint.contents import name_parameters
from evtrain.device.shards import is_sharded, laid_out_like
from evtrain.errors import CheckpointError, describe, some
from evtrain.loop.run import Run
from evtrain.loop.weights import live_state


def check_optimizers(run: Run, state: dict[str, Any], without: set[str], origin: str) -> None:
    groups, outside = name_parameters(run.optimizers, live_state(run.model))
    saved = state["optimized"]
    if "optimizer" in without:
        counts = {name: len(each["groups"]) for name, each in saved.items()}
        if _restores_rates(state, without) and counts != {n: len(g) for n, g in groups.items()}:
            raise CheckpointError(
                f"The schedulers in {origin} are for other parameter groups. "
                'Pass resume_without=["optimizer", "scheduler"].'
            )
        return
    problem = _difference(run, saved, groups)
    shapes = [{n: x.shape for n, x in each.items()} for each in (outside, state["outside"])]
    if problem is None and shapes[0] != shapes[1]:
        problem = "the parameters that are not the model's differ"
    if problem is not None:
        raise CheckpointError(
            f"{origin} is for another optimizer: {problem}. "
            'Pass resume_without="optimizer" to start it afresh.'
        )


def _difference(run: Run, saved: dict[str, Any], groups: dict[str, list[list[str]]]) -> str | None:
    if saved.keys() != groups.keys():
        return f"it has the optimizers {[*saved]}, and this trainer has {[*groups]}"
    for name, optimizer in run.optimizers.items():
        there, here = saved[name], groups[name]
        if there["class"] != type(optimizer).__name__:
            return f"it is {there['class']} there and {type(optimizer).__name__} here"
        if not there["first_groups"] <= len(here) <= len(there["groups"]):
            return f"it has {len(there['groups'])} parameter groups there and {len(here)} here"
        for index, (own, other) in enumerate(zip(here, there["groups"], strict=False)):
            if odd := sorted({*own} ^ {*other}):
                return f"only one of them has {some(odd)} in parameter group {index}"
    return None


def _restores_rates(state: dict[str, Any], without: set[str]) -> bool:
    """Learning rates belong to the scheduler, or to the optimizer if there was none."""
    return "scheduler" not in without and ("optimizer" not in without or bool(state["schedulers"]))


def load_optimizers(
    run: Run,
    state: dict[str, Any],
    weights: Mapping[str, Any],
    without: set[str],
    final: bool,
    undo: contextlib.ExitStack,
) -> None:
    """Groups that a hook added are added again, but only if `final`: until then the hook may."""
    assert run.optimization is not None
    live, scales = live_state(run.model), run.optimization.scales
    groups = name_parameters(run.optimizers, live)[0]
    restores_state, restores_rates = "optimizer" not in without, _restores_rates(state, without)
    for name, optimizer in run.optimizers.items() if restores_state or restores_rates else ():
        saved, about = state["optimizers"][name], state["optimized"][name]
        added = about["groups"][len(groups[name]) :]
        if added and not final:
            continue
        undo.callback(_put_back, optimizer, optimizer.state_dict())
        undo.callback(scales.__setitem__, optimizer, scales[optimizer])
        try:
            for names in added:
                optimizer.add_param_group({"params": [live[each] for each in names]})
            own = [dict(group) for group in optimizer.param_groups]
            if restores_state:
                _load(optimizer, saved, about["groups"], groups[name] + added, weights)
        except Exception as error:
            problem = f"{type(optimizer).__name__} refuses its saved state. {describe(error)}"
            raise CheckpointError(problem) from error
        rates = saved["param_groups"] if restores_rates else own
        for group, before, source in zip(optimizer.param_groups, own, rates, strict=True):
            group.update({key: value for key, value in before.items() if key not in group})
            group.update({key: value for key, value in source.items() if "lr" in key.split("_")})
            if isinstance(before["lr"], Tensor) and isinstance(group["lr"], Tensor):
                group["lr"] = group["lr"].to(before["lr"].device)
        if restores_rates:
            scales[optimizer] = about["rate_scale"]
        run.optimization.first_groups[name] = about["first_groups"]


def _put_back(optimizer: Optimizer, state: dict[str, Any]) -> None:
    del optimizer.param_groups[len(state["param_groups"]) :]
    optimizer.load_state_dict(state)


def _load(
    optimizer: Optimizer,
    saved: dict[str, Any],
    there: list[list[str]],
    here: list[list[str]],
    weights: Mapping[str, Any],
) -> None:
    numbers, groups = dict[str, int](), []
    for group, saved_names, names in zip(saved["param_groups"], there, here, strict=True):
        numbers.update(zip(saved_names, group["params"], strict=True))
        groups.append({**group, "params": [numbers[name] for name in names]})
    held = list(optimizer.param_groups)
    optimizer.load_state_dict({**saved, "param_groups": groups})
    for group, loaded in zip(held, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.param_groups[:] = held  # torch has made new ones, and a scheduler may hold the old
    # Torch has cast all state to its parameter's type, which would round fp32 master weights.
    for group, names in zip(optimizer.param_groups, here, strict=True):
        for parameter, name in zip(group["params"], names, strict=True):
            values = saved["state"].get(numbers[name])
            if isinstance(values, dict) and weights.get(name, parameter).dtype == parameter.dtype:
                state = optimizer.state[parameter]
                for key, value in values.items():
                    own = state.get(key)
                    if _is_plain(value) and _is_plain(own) and own.dtype != value.dtype:
                        state[key] = value.to(own.device)
            if is_sharded(parameter) and isinstance(state := optimizer.state.get(parameter), dict):
                state.update({key: laid_out_like(x, parameter) for key, x in state.items()})


def _is_plain(value: Any) -> TypeGuard[Tensor]:
    return type(value) is Tensor or is_sharded(value)
