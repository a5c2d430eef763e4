"""Schedulers' state. Torch's base class hands out every attribute, code and settings included."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from evtrain.checkpoint import codec
from evtrain.errors import CheckpointError
from evtrain.values import MAX_NESTING

_LIVE = {codec.TAG: "live"}  # stands for what the script builds again


def scheduler_state(scheduler: Any, depth: int = 0) -> Any:
    return _savable(_own_state(scheduler), depth)


def load_scheduler(scheduler: Any, saved: Any) -> None:
    state = _merged(saved, _own_state(scheduler))
    if _has_state_dict(scheduler):
        scheduler.load_state_dict(state)
    else:
        vars(scheduler).update(state)


def _has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _own_state(scheduler: Any) -> Any:
    return scheduler.state_dict() if _has_state_dict(scheduler) else dict(vars(scheduler))


def _is_inner_scheduler(value: Any) -> bool:
    """As a warm-up holds the schedule that follows it."""
    steps = callable(getattr(type(value), "step", None)) and type(value).__dictoffset__ != 0
    is_optimizer = hasattr(type(value), "zero_grad")
    return (steps or _has_state_dict(value)) and not (is_optimizer or isinstance(value, nn.Module))


def _savable(value: Any, depth: int) -> Any:
    if depth > MAX_NESTING // 2 or isinstance(value, nn.Parameter):
        return _LIVE
    if _is_inner_scheduler(value):
        return scheduler_state(value, depth + 1)
    if type(value) is dict:
        is_group = "params" in value and "lr" in value  # the optimizer's own
        return _LIVE if is_group else {k: _savable(x, depth + 1) for k, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_savable(item, depth + 1) for item in value)
    try:
        codec.encode(value, Tensor.detach, ("",))
    except CheckpointError:
        return _LIVE
    return _LIVE if isinstance(value, Mapping) and not isinstance(value, dict) else value


def _merged(saved: Any, live: Any) -> Any:
    if type(saved) is dict and saved.get(codec.TAG) == "live":
        return live
    if _is_inner_scheduler(live):
        load_scheduler(live, saved)
        return live
    if type(saved) is dict and type(live) is dict:
        return {**live, **{key: _merged(item, live.get(key)) for key, item in saved.items()}}
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(live) == len(saved):
        return type(saved)(map(_merged, saved, live))
    return saved
