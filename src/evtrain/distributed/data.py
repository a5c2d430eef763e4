"""Deciding which data to split between the ranks.

A script may have sharded its data in any number of ways, and to split that again would lose most
of it. So the ranks split only what they all have, and refuse data of which they cannot tell.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, DistributedSampler

from evtrain.data.loaders import has_parts, has_true_length
from evtrain.data.share import Share
from evtrain.data.sources import length_of
from evtrain.device import rng
from evtrain.distributed.likeness import (
    Look,
    are_alike,
    look_at,
    overlap,
    seeded,
    sketches_of,
)
from evtrain.distributed.ranks import Ranks
from evtrain.errors import ConfigurationError

Choice = bool | Literal["auto"]
PURPOSE = "comparing the data"
SAY_WHICH = (
    "Pass shard_data=True to split data that all ranks have whole, or shard_data=False if each "
    "is to read all that it has."
)


def share_out(
    ranks: Ranks, choice: Choice, trains: bool, source: Any, label: str
) -> tuple[Any, Share | None]:
    """The source to read, and this rank's share of it."""
    if ranks.size == 1:
        return source, None
    source = source if trains or choice is False else _unpadded(ranks, source, label)
    leaves, share = list(_leaves(source)), Share(ranks.rank, ranks.size, trains, is_even=True)

    def look(leaf: Any) -> Look:
        seen = look_at(leaf) if choice == "auto" else Look(length_of(leaf))
        return seen._replace(is_length_true=has_true_length(leaf))

    looks = ranks.everywhere(lambda: [*map(look, leaves)], PURPOSE)
    for place, (leaf, seen) in enumerate(zip(leaves, zip(*looks, strict=True), strict=True)):
        if choice is True or are_alike(seen):
            share.split.add(id(leaf))
            continue
        is_as_long = len({each.length for each in seen}) == 1
        is_length_true = all(each.is_length_true for each in seen)
        share.is_even &= is_as_long and is_length_true
        if choice == "auto" and not is_length_true:  # a stream, or a sampler of its own
            share.unchecked[id(leaf)] = place
        if seen[0].order is None:
            continue
        has_own_order = any(each.order != seen[0].order for each in seen)
        share.strides_itself = has_own_order and leaf is source and not is_length_true
        if is_as_long:
            _check_sharded(ranks, leaf, seen, has_own_order, label)
    share.is_all_split = all(id(each) in share.split for each in leaves)
    _agree_on_order(ranks, share, [each for each in leaves if id(each) in share.split])
    if share.is_all_split and not trains:  # no round is padded, so parts would fall out of step
        share.split = {id(source)}
    share.length = share.length_of(source)
    if trains:
        lengths: list[Any] = ranks.exchange(share.length, PURPOSE)
        share.length = None if None in lengths else min(lengths)
    return source, share


def _check_sharded(
    ranks: Ranks, leaf: Any, seen: Sequence[Look], has_own_order: bool, label: str
) -> None:
    overlaps = overlap(ranks.everywhere(lambda: sketches_of(leaf, seen), PURPOSE))
    if overlaps:
        raise ConfigurationError(
            f"{label} differs between the ranks, yet they have samples in common. After a split "
            "that is not seeded, one rank trains on what another validates. Seed or sort what "
            "makes the data, or pass shard_data=False if this is meant."
        )
    if overlaps is None and not has_own_order:
        raise ConfigurationError(
            f"{label} is not seen to be the same on all ranks, nor to be sharded. If it should "
            f"be the same, seed what makes it. {SAY_WHICH}"
        )


def _agree_on_order(ranks: Ranks, share: Share, split: list[Any]) -> None:
    """Training shuffles as rank 0 would on its own. Evaluation does the same in every pass."""
    found = rng.data_generators(split).items()
    own = {n: each for n, each in found if ".dataset." not in n and ".data_source." not in n}
    shared = rng.global_generators(torch.device("cpu"))
    with contextlib.nullcontext() if share.trains else seeded():
        states, share.random = ranks.broadcast((rng.read(own), rng.read(shared)), PURPOSE)
    rng.restore(own, states)


def _leaves(source: Any) -> Iterator[Any]:
    if has_parts(source):
        for part in source.sources:
            yield from _leaves(part)
    else:
        yield source


def _unpadded(ranks: Ranks, source: Any, label: str) -> Any:
    """A `DistributedSampler` repeats samples to even the ranks out, and a mean would count them."""
    if has_parts(source) and not source.endless:
        source = copy.copy(source)
        source.sources = [_unpadded(ranks, part, label) for part in source.sources]
        return source
    batcher = getattr(source, "batch_sampler", None)
    sampler = getattr(source if batcher is None else batcher, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or sampler.num_replicas != ranks.size:
        return source
    whole: Any
    if isinstance(source, DataLoader) and type(sampler).__iter__ is DistributedSampler.__iter__:
        whole = DistributedSampler[Any](sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    elif (whole := _without_padding(ranks, sampler)) is None:
        return source
    elif not isinstance(source, DataLoader):
        raise ConfigurationError(
            f"{label} has a DistributedSampler that pads, so some samples would count twice. "
            "Pass the DataLoader itself, or give it no such sampler."
        )
    source, batcher = copy.copy(source), copy.copy(batcher)
    if batcher is not None:
        batcher.sampler = whole
    vars(source).update(sampler=whole, batch_sampler=batcher, _iterator=None)
    return source


def _without_padding(ranks: Ranks, sampler: DistributedSampler[Any]) -> list[int] | None:
    """All ranks' indices, once each. `None` if none repeats, or more than padding explains."""

    def read() -> list[int]:
        with seeded(sampler):
            most = (length_of(sampler.dataset) or 0) + ranks.size  # it may be endless
            own = list(itertools.islice(copy.copy(sampler), int(most)))
        return [*map(int, own)] if all(hasattr(each, "__index__") for each in own) else []

    rounds = itertools.zip_longest(*ranks.everywhere(read, PURPOSE))
    indices = [index for each in rounds for index in each if index is not None]
    once = list(dict.fromkeys(indices))
    if not 0 < len(indices) - len(once) < ranks.size:
        return None
    return once if sampler.shuffle else sorted(once)
