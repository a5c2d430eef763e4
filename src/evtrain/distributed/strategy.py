"""What `strategy` means for a verb: which job it runs in, and how the model is spread over it."""

import itertools
import os
from collections.abc import Callable
from typing import Literal

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from evtrain.device import rng
from evtrain.device.backends import Device
from evtrain.device.shards import is_sharded
from evtrain.distributed.checks import check_alike
from evtrain.distributed.fsdp import FSDP2, Sharding, sharding_of
from evtrain.distributed.job import Job, default_store, join
from evtrain.distributed.ranks import Ranks
from evtrain.errors import ConfigurationError

Strategy = Literal["auto", "ddp", "fsdp2", "single"] | FSDP2


def job_for(strategy: Strategy) -> Job | None:
    return None if strategy == "single" else join()


def claim_once(strategy: Strategy, key: str, claim: Callable[[], int]) -> int:
    """What the first rank to ask has claimed. Not all of them need to ask."""
    if strategy == "single" or (store := default_store()) is None:
        return claim()
    key = f"evtrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{key}"
    if store.add(f"{key}/asked", 1) == 1:
        store.set(key, str(claim()))
    return int(store.get(key))


def local_rank(job: Job | None) -> int | None:
    """`None` also where the script has started the ranks itself, and chosen their devices."""
    return int(os.environ["LOCAL_RANK"]) if job and "LOCAL_RANK" in os.environ else None


def spread(
    model: nn.Module,
    optimizers: list[Optimizer],
    strategy: Strategy,
    job: Job | None,
    device: Device,
) -> None:
    """Put the model in place, with rank 0's weights on every rank."""
    has_shards = any(map(is_sharded, model.parameters()))
    if has_shards and strategy in ("ddp", "single"):
        raise ConfigurationError(f'The model is sharded, so strategy="{strategy}" cannot run it.')
    shards = job is not None and (has_shards or strategy not in ("auto", "ddp"))
    if (
        not shards
        and any(each.is_meta for each in model.parameters())
        and isinstance(strategy, FSDP2)
    ):
        raise ConfigurationError(
            "The model is on the meta device, and with one process `shard` is not called to make "
            "it real. Launch with torchrun, or build the model on the CPU."
        )
    plain = (each for each in model.parameters() if not is_sharded(each))
    if not shards or any(each.is_cuda and each.device != device.torch_device for each in plain):
        device.place(model)
    if job is None:
        return
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise ConfigurationError("Pass the model itself, without DistributedDataParallel.")
    if sharding := sharding_of(model):
        sharding.hand_over(optimizers)
    _copy_weights(model, optimizers, job)
    if shards and not sharding:
        chosen = strategy if isinstance(strategy, FSDP2) else FSDP2()
        Sharding(model, chosen, job, device.torch_device).hand_over(optimizers)


def _copy_weights(model: nn.Module, optimizers: list[Optimizer], job: Job) -> None:
    optimized = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    if any(map(is_lazy, itertools.chain(model.parameters(), model.buffers()))):
        raise ConfigurationError(
            "With several ranks, a lazy module needs its shape first. Call the model on one batch."
        )
    named: dict[int, tuple[str, torch.Tensor]]
    named = {id(x): (name, x) for name, x in model.named_parameters()}
    named |= {id(x): (name, x) for name, x in kept_buffers(model).items()}
    named |= {id(x): (f"parameter {n}", x) for n, x in enumerate(optimized) if id(x) not in named}
    check_alike(job.hosts, {name: f"{x.dtype} {tuple(x.shape)}" for name, x in named.values()})
    job.copy_from_first(x for _, x in named.values() if not is_sharded(x))


def kept_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those that are state, and not a cache."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def draw_apart(ranks: Ranks, device: torch.device) -> None:
    """Ranks that were seeded alike would drop out and augment alike. Rank 0 keeps its stream."""
    if ranks.size > 1:
        generators = rng.global_generators(device)
        own = {name: rng.derive_seed(rng.fingerprint(each)) for name, each in generators.items()}
        first = ranks.broadcast(own, "comparing seeds")
        for name, generator in generators.items():
            if ranks.rank and own[name] == first.get(name):
                rng.reseed(generator, own[name], ranks.rank)
