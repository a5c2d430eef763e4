"""Autocast, and loss scaling for fp16."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import SGD, Optimizer

from evtrain.device.shards import is_sharded

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(step: Callable[..., Any], precision: str, device: torch.device) -> Callable[..., Any]:
    if precision not in _DTYPES:
        return step

    def step_in_autocast(model: Any, batch: Any) -> Any:
        with torch.autocast(device.type, _DTYPES[precision]):
            return step(model, batch)

    return step_in_autocast


class LossScaling:
    """One `GradScaler` for each closure name, so that closures can come in any order.

    Gradients are unscaled as a closure ends, so an `update` function sees true ones.
    """

    def __init__(self, device: torch.device) -> None:
        self.scalers: dict[str | None, GradScaler] = {}
        self._device_type = device.type
        self._unscaled_by: dict[Optimizer, GradScaler] = {}

    def begin(self, name: str | None) -> Callable[[Tensor], Tensor]:
        """Start a closure. Returns the function that scales its losses."""
        self._update(self._scaler(name))
        return self.scalers[name].scale

    def _scaler(self, name: str | None) -> GradScaler:
        if name not in self.scalers:
            self.scalers[name] = GradScaler(self._device_type)
        return self.scalers[name]

    def state_dict(self) -> dict[str | None, Any]:
        return {name: scaler.state_dict() for name, scaler in self.scalers.items()}

    def load_state_dict(self, state: dict[str | None, Any]) -> None:
        self.scalers = {}
        for name, each in state.items():
            self._scaler(name).load_state_dict(each)

    def unscale(self, name: str | None, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers:
            if any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
                with _sharded_first(optimizer):
                    self.scalers[name].unscale_(optimizer)
                self._unscaled_by[optimizer] = self.scalers[name]

    def step(self, optimizer: Optimizer) -> None:
        """Step, unless a gradient overflowed. Only a fused optimizer does so without a sync."""
        if optimizer in self._unscaled_by:
            _zero_fused_momentum(optimizer)
            self._unscaled_by[optimizer].step(optimizer)

    def end_update(self) -> None:
        for scaler in self.scalers.values():
            self._update(scaler)

    def _update(self, scaler: GradScaler) -> None:
        if scaler in self._unscaled_by.values():
            scaler.update()
            self._unscaled_by = {o: s for o, s in self._unscaled_by.items() if s is not scaler}


@contextlib.contextmanager
def _sharded_first(optimizer: Optimizer) -> Iterator[None]:
    """The first gradient decides whether an overflow is made known to the other ranks."""
    groups = optimizer.param_groups
    every = [each for group in groups for each in group["params"]] if dist.is_initialized() else []
    if not any(map(is_sharded, every)):
        yield
        return
    optimizer.param_groups = [{"params": sorted(every, key=is_sharded, reverse=True)}]
    try:
        yield
    finally:
        optimizer.param_groups = groups


def _zero_fused_momentum(optimizer: Optimizer) -> None:
    """Fused SGD keeps uninitialised momentum if its first step is skipped, as is usual."""
    if isinstance(optimizer, SGD) and not optimizer.state:
        for group in optimizer.param_groups:
            for p in group["params"] if group["fused"] and group["momentum"] else ():
                optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
