"""The arithmetic that makes a window of batches act as one large batch."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain.device.shards import is_sharded, local, whole
from evtrain.loop.weights import running_stats
from evtrain.metrics.readout import Scalar


def parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Each parameter once, also where two optimizers share it."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(p): p for group in groups for p in group["params"]}.values())


def gradients(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Of sharded ones, this rank's parts."""
    return [local(p.grad) for p in parameters(optimizers) if p.grad is not None]


def _by_kind(optimizers: Iterable[Optimizer]) -> list[list[Any]]:
    """The parameters that have gradients. A kernel takes sharded ones, or others."""
    kinds: dict[bool, list[Tensor]] = {}
    for parameter in parameters(optimizers):
        if parameter.grad is not None:
            kinds.setdefault(is_sharded(parameter.grad), []).append(parameter)
    return list(kinds.values())


def _norm(kinds: list[list[Any]]) -> Tensor:
    norms: list[Tensor] = []
    for kind in kinds:
        dense = [p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in kind]
        norms.append(whole(nn.utils.get_total_norm(dense)))
    return norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms)


def gradient_norm(optimizers: Iterable[Optimizer]) -> Tensor:
    return _norm(_by_kind(optimizers))


def clip(optimizers: Iterable[Optimizer], max_norm: float) -> None:
    kinds = _by_kind(optimizers)
    norm = _norm(kinds)
    for kind in kinds:
        nn.utils.clip_grads_with_norm_(kind, max_norm, norm)


def rescale(optimizers: Iterable[Optimizer], factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        for device, same in itertools.groupby(gradients(optimizers), lambda each: each.device):
            torch._foreach_mul_(list(same), factor.to(device, torch.float32))
    elif factor != 1 and (grads := gradients(optimizers)):
        torch._foreach_mul_(grads, factor)


class WindowWeights:
    """Weighs each batch's loss before the window's total weight is known.

    Each is scaled as if all batches weighed as much as the first, which keeps gradients in
    their usual range, and `correct` mends the sum. Equal batches need no mending, so they
    give the bits of the customary `(loss / n).backward()`. A weight may be on the device.
    """

    def __init__(self, batches: int) -> None:
        self._batches = batches
        self._guess: Any = 0.0  # of the total
        self._total: Any = 0.0
        self._weighted_loss: Any = 0.0

    def add(self, loss: Tensor, weight: Scalar) -> Tensor:
        self._guess = unless_zero(self._guess, weight * self._batches)
        self._total = self._total + weight
        term = loss.detach().float() * weight
        if isinstance(weight, Tensor):  # a mean over nothing may be NaN
            term = term.masked_fill(weight == 0, 0)
        elif not weight:
            term = torch.zeros_like(term)
        self._weighted_loss = self._weighted_loss + term
        share: Scalar = weight / unless_zero(self._guess, 1.0)
        return loss * share

    def correct(self, optimizers: Iterable[Optimizer]) -> None:
        rescale(optimizers, self._guess / unless_zero(self._total, 1.0))

    def mean_loss(self) -> Tensor:
        mean: Tensor = self._weighted_loss / unless_zero(self._total, 1.0)
        return mean


def unless_zero(value: Any, fallback: Any) -> Any:
    return (
        torch.where(value != 0, value, fallback) if isinstance(value, Tensor) else value or fallback
    )


@contextlib.contextmanager
def masked_unless(counts: Tensor, leaves: Iterable[Tensor]) -> Iterator[None]:
    """Zero the gradients made inside, on the device, unless `counts` is true.

    A mean over no tokens has NaN gradients, which a factor of 0 would not remove, and the
    host cannot skip that backward pass without waiting for the weight.
    """

    def mask(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse:
            return gradient
        return torch.where(counts, gradient, 0)

    handles = [p.register_hook(mask) for p in leaves if p.requires_grad]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


class RunningStats:
    """The buffers of norm layers, which a skipped step's forward pass has already spoilt."""

    def __init__(self, model: nn.Module) -> None:
        self._live = running_stats(model)
        self._saved: list[tuple[Tensor, Tensor]] = []

    def remember(self) -> None:
        lazy = nn.parameter.UninitializedBuffer
        self._saved = [(live, live.clone()) for live in self._live if not isinstance(live, lazy)]

    def restore(self) -> None:
        for live, saved in self._saved:
            live.copy_(saved)
