"""`zero_grad`, `backward` and `step` without the wrappers that nobody is using.

On a small model, torch's profiler scopes and argument checks are a third of a step. Each
function here runs the same kernels, and takes the ordinary way whenever a subclass, a hook,
a profiler or a torch function mode could tell the difference.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    _use_grad_for_differentiable,
)
from torch.overrides import has_torch_function_unary

from evtrain.device.autograd import run_backward

_PROFILED_STEP = Optimizer.profile_hook_step(lambda: None).__code__
_GRAD_SWITCHING_STEP = _use_grad_for_differentiable(lambda: None).__code__


def zero_grad(optimizer: Optimizer) -> None:
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def backward(loss: Tensor) -> None:
    if has_torch_function_unary(loss) or loss.is_complex():
        loss.backward()
        return
    run_backward((loss,), (torch.ones_like(loss),))


def stepper(optimizer: Optimizer) -> Callable[[], Any]:
    """A function that does `optimizer.step()`."""
    method: Any = getattr(type(optimizer), "step", None)
    own = vars(optimizer).get("step")
    # A scheduler wraps `step` only to note that it has been called once.
    noting = getattr(getattr(own, "__code__", None), "co_qualname", "").startswith("LRScheduler.")
    if getattr(method, "__code__", None) is not _PROFILED_STEP or (own and not noting):
        return lambda: optimizer.step()
    bare, called = _bare_step(method.__wrapped__, optimizer), False

    def step() -> Any:
        nonlocal called
        if (
            called
            and vars(optimizer).get("step") is own
            and not profiler._is_profiler_enabled
            and not optimizer._optimizer_step_pre_hooks
            and not optimizer._optimizer_step_post_hooks
            and not _global_optimizer_pre_hooks
            and not _global_optimizer_post_hooks
        ):
            return bare()
        called = True
        return optimizer.step()

    return step


def _bare_step(step: Any, optimizer: Optimizer) -> Callable[[], Any]:
    """Without its graph breaks, as the update is never traced, or its search for kernels."""
    if getattr(step, "__code__", None) is not _GRAD_SWITCHING_STEP:
        return partial(step, optimizer)
    # Left to decide, these optimizers find at each step that the CPU has no `foreach` kernels.
    groups = optimizer.param_groups if type(optimizer) in (SGD, Adam, AdamW) else []
    on_cpu = [group for group in groups if all(each.is_cpu for each in group["params"])]

    def switching() -> Any:
        before = torch.is_grad_enabled()
        undecided = [group for group in on_cpu if group["foreach"] is None]
        try:
            torch._C._set_grad_enabled(optimizer.defaults["differentiable"])
            for group in undecided:
                group["foreach"] = False
            return step.__wrapped__(optimizer)
        finally:
            torch._C._set_grad_enabled(before)
            for group in undecided:
                group["foreach"] = None

    return switching
