"""Restoring optimizers. Torch matches state to parameters by position; this does it by name."""

import contextlib
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from evtrain.checkpoint.contents import name_parameters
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
    run: Run, state: dict[str, Any], without: set[str], final: bool, undo: contextlib.ExitStack
) -> None:
    """Groups that a hook added are added again, but only if `final`: until then the hook may."""
    assert run.optimization is not None
    live, scales = live_state(run.model), run.optimization.scales
    groups, restores_rates = (
        name_parameters(run.optimizers, live)[0],
        _restores_rates(state, without),
    )
    for name, optimizer in run.optimizers.items():
        if "optimizer" in without and not restores_rates:
            continue
        saved, about = state["optimizers"][name], state["optimized"][name]
        added = [] if "optimizer" in without else about["groups"][len(groups[name]) :]
        if added and not final:
            continue
        undo.callback(vars(optimizer).update, dict(vars(optimizer)))
        undo.callback(scales.__setitem__, optimizer, scales[optimizer])
        optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
        try:
            for names in added:
                optimizer.add_param_group({"params": [live[each] for each in names]})
            own = [dict(group) for group in optimizer.param_groups]
            if "optimizer" not in without:
                _load(optimizer, saved, about["groups"], groups[name] + added)
        except Exception as error:
            problem = f"{type(optimizer).__name__} refuses its saved state. {describe(error)}"
            raise CheckpointError(problem) from error
        for group, before, loaded in zip(
            optimizer.param_groups, own, saved["param_groups"], strict=False
        ):
            rates = loaded if restores_rates else before
            group.update({key: value for key, value in before.items() if key not in group})
            group.update({key: value for key, value in rates.items() if "lr" in key.split("_")})
            if isinstance(before["lr"], Tensor) and isinstance(group["lr"], Tensor):
                group["lr"] = group["lr"].to(before["lr"].device)
        if restores_rates:
            scales[optimizer] = about["rate_scale"]
        run.optimization.first_groups[name] = about["first_groups"]


def _load(
    optimizer: Optimizer, saved: dict[str, Any], there: list[list[str]], here: list[list[str]]
) -> None:
    groups = []
    for group, saved_names, names in zip(saved["param_groups"], there, here, strict=True):
        numbers = dict(zip(saved_names, group["params"], strict=True))
        groups.append({**group, "params": [numbers[name] for name in names]})
    optimizer.load_state_dict({**saved, "param_groups": groups})
