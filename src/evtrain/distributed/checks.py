"""Finding out that the ranks differ, where they would hang or train different models."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from evtrain.device.shards import is_sharded
from evtrain.distributed.ranks import Ranks
from evtrain.errors import ConfigurationError
from evtrain.launch import is_one_of_several

logger = logging.getLogger("evtrain")

_PATIENCE_S = 30.0
_TOLERANCE = 1e-4  # unlike processors may round an update differently


def check_alike(ranks: Ranks, own: dict[str, Any]) -> None:
    first = ranks.broadcast(own, "the start of a verb")

    def compare() -> None:
        for name in first | own:
            if first.get(name) != own.get(name):
                raise ConfigurationError(
                    f"The ranks differ in {name}: it is {first.get(name)!r} on rank 0, and "
                    f"{own.get(name)!r} on rank {ranks.rank}. Run the same script on all."
                )

    ranks.everywhere(compare, "the start of a verb")


def find_drift(ranks: Ranks, model: nn.Module) -> ConfigurationError | None:
    """Gradients are the same on all ranks, but a hook can still make their weights differ."""
    plain = {n: x for n, x in model.named_parameters() if x.requires_grad and not is_sharded(x)}
    own = [_size(each.detach()) for each in plain.values()]
    first = ranks.broadcast(own, "the end of an epoch")
    pairs = zip(plain, own, first, strict=False)
    odd = next((n for n, a, b in pairs if abs(a - b) > _TOLERANCE * max(a, b)), None)
    for rank, name in enumerate(ranks.exchange(odd, "the end of an epoch")):
        if name is not None:
            return ConfigurationError(
                f"{name} has come to differ between rank 0 and rank {rank}. A hook or `update` "
                "must change weights alike on all ranks, and each draws its own random numbers."
            )
    return None


def _size(weights: torch.Tensor) -> float:
    dtype = torch.promote_types(weights.dtype, torch.float32)
    return float(torch.linalg.vector_norm(weights, dtype=dtype))


@contextlib.contextmanager
def telling_of_a_wait(verb: str, patience_s: float | None) -> Iterator[None]:
    """Around the first collectives of a verb, when the watchdog is not yet running."""
    if patience_s is None or not is_one_of_several():
        yield
        return
    text = 'Waiting for the other ranks to call %s. Call it on all, or pass strategy="single".'
    timer = threading.Timer(min(patience_s, _PATIENCE_S), logger.warning, [text, verb])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
