"""Deciding which data to split between the ranks.

A script may have sharded its data in any number of ways, and to split that again would lose most
of it. So the ranks compare a few samples, and split only what they all have.
"""

import contextlib
import copy
import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset

from evtrain.data.feed import Feed
from evtrain.data.loaders import has_parts, has_true_length, start_worker
from evtrain.data.share import Share
from evtrain.data.sources import length_of
from evtrain.device import rng
from evtrain.device.tensors import map_leaves
from evtrain.distributed.ranks import Ranks

logger = logging.getLogger("evtrain")

Choice = bool | Literal["auto"]
_CPU = torch.device("cpu")
_ITEMS_COMPARED = 4
_PURPOSE = "comparing the data"


class _Look(NamedTuple):
    """What a rank sees of one source. Of a stream, which a look would use up, just the length."""

    length: float | None
    order: list[str] | None = None
    samples: Sequence[str | None] = ()  # `None` for a field that differs from read to read
    contents: Sequence[str] = ()  # of the dataset's own lists


def share_out(
    ranks: Ranks, choice: Choice, trains: bool, source: Any, label: str
) -> tuple[Any, Share | None]:
    """The source to read, and this rank's share of it."""
    if ranks.size == 1:
        return source, None
    source = source if trains or choice is False else _unpadded(source, ranks.size, label)
    leaves, share = list(_leaves(source)), Share(ranks.rank, ranks.size, trains, is_even=True)
    looks = ranks.everywhere(lambda: [_look(each, choice) for each in leaves], _PURPOSE)
    for leaf, seen in zip(leaves, zip(*looks, strict=True), strict=True):
        if choice is True or _are_alike(seen):
            share.split.add(id(leaf))
            continue
        share.is_even &= has_true_length(leaf) and len({each.length for each in seen}) == 1
        if seen[0].order is None:
            share.is_unchecked = choice == "auto"
        elif any(each.order != seen[0].order for each in seen):
            share.strides_itself = leaf is source and not has_true_length(leaf)
        else:
            logger.warning(
                "%s is not seen to be the same on all ranks, so each reads all of its own. Say "
                "which is meant with shard_data=False or True, or seed what makes the data.",
                label,
            )
    share.is_all_split = all(id(each) in share.split for each in leaves)
    _agree_on_order(ranks, share, [each for each in leaves if id(each) in share.split])
    if share.is_all_split and not trains:  # no round is padded, so parts would fall out of step
        share.split = {id(source)}
    share.length = share.length_of(source)
    if trains:
        lengths: list[Any] = ranks.exchange(share.length, _PURPOSE)
        share.length = None if None in lengths else min(lengths)
    return source, share


def check_first_batch(ranks: Ranks, feed: Feed, batch: Any) -> None:
    if feed.share is not None and feed.share.is_unchecked:
        feed.share.is_unchecked, seen = False, ranks.exchange(_digests(batch), _PURPOSE)
        if seen[0] and seen.count(seen[0]) == len(seen):
            logger.warning(
                "%s begins alike on every rank. A stream is not sharded for you: shard it by "
                "rank, or pass shard_data=True.",
                feed.label,
            )


def _agree_on_order(ranks: Ranks, share: Share, split: list[Any]) -> None:
    """Training shuffles as rank 0 would on its own. Evaluation does the same in every pass."""
    found = rng.data_generators(split).items()
    own = {n: each for n, each in found if ".dataset." not in n and ".data_source." not in n}
    shared = rng.global_generators(_CPU)
    with contextlib.nullcontext() if share.trains else _seeded(shared):
        states, share.random = ranks.broadcast((rng.read(own), rng.read(shared)), _PURPOSE)
    rng.restore(own, states)


def _leaves(source: Any) -> Iterator[Any]:
    if has_parts(source):
        for part in source.sources:
            yield from _leaves(part)
    else:
        yield source


def _unpadded(source: Any, size: int, label: str) -> Any:
    """A `DistributedSampler` repeats samples to even the ranks out, and a mean would count them."""
    if has_parts(source) and not source.endless:
        source = copy.copy(source)
        source.sources = [_unpadded(part, size, label) for part in source.sources]
        return source
    batcher = getattr(source, "batch_sampler", None)
    sampler = getattr(source if batcher is None else batcher, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or sampler.num_replicas != size:
        return source
    if type(sampler).__iter__ is not DistributedSampler.__iter__ or not isinstance(
        source, DataLoader
    ):
        if (length_of(sampler) or 0) * size > (length_of(sampler.dataset) or math.inf):
            logger.warning("%s has a sampler of its own that pads, so samples count twice.", label)
        return source
    whole = DistributedSampler[Any](sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    source, batcher = copy.copy(source), copy.copy(batcher)
    if batcher is not None:
        batcher.sampler = whole
    vars(source).update(sampler=whole, batch_sampler=batcher, _iterator=None)
    return source


@contextlib.contextmanager
def _seeded(generators: rng.Generators) -> Iterator[None]:
    with rng.forked(generators):
        for generator in generators.values():
            generator.seed(0)
        yield


def _look(source: Any, choice: Choice) -> _Look:
    length = length_of(source)
    is_loader = isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)
    if choice != "auto" or not (is_loader or isinstance(source, Sequence)):
        return _Look(length)
    if not is_loader:
        return _Look(length, [], _digests([source[0], source[-1]] if source else []))
    with _seeded({**rng.global_generators(_CPU), **rng.data_generators(source)}):
        indices = _first_indices(source)
        # In a worker if the loader has any: a dataset may open files that must not be forked.
        reader = DataLoader(
            _Probe(source),
            batch_size=None,
            sampler=[indices],
            num_workers=min(1, source.num_workers),
            worker_init_fn=partial(start_worker, source.worker_init_fn),
            multiprocessing_context=source.multiprocessing_context,
        )
        (fields,) = reader
    return _Look(length, _digests(indices), fields, _contents(source.dataset))


def _contents(dataset: Any) -> list[str]:
    """The first items of its lists, as of files or of a subset's indices."""
    found = []
    for value in getattr(dataset, "__dict__", {}).values():
        if isinstance(value, Dataset):
            found += _contents(value)
        elif isinstance(value, list | tuple | range):
            found += _digests([*value[:_ITEMS_COMPARED]])
    return found


def _first_indices(loader: DataLoader[Any]) -> list[Any]:
    """From a copy, because a sampler may count its passes."""
    is_batched = loader.batch_sampler is not None
    sampler: Any = copy.copy(loader.batch_sampler if is_batched else loader.sampler)
    if isinstance(sampler, BatchSampler):
        sampler.sampler = copy.copy(sampler.sampler)
    for first in sampler:
        return list(first) if is_batched else [first]
    return []


class _Probe(Dataset[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset

    def __getitem__(self, indices: list[Any]) -> list[str | None]:
        dataset, ends, reads = self.dataset, indices[:1] + indices[1:][-1:], []
        for _ in range(2):
            with _seeded({**rng.global_generators(_CPU), **rng.data_generators(dataset)}):
                fetch = getattr(dataset, "__getitems__", None)
                reads.append(
                    _digests(fetch(ends) if fetch and ends else [dataset[i] for i in ends])
                )
        if len(reads[0]) != len(reads[1]):
            return []
        return [one if one == other else None for one, other in zip(*reads, strict=True)]


def _digests(value: Any, opens_objects: bool = True) -> list[str]:
    """One for each array, image, number and text in it."""
    found = []

    def note(leaf: Any) -> None:
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
            leaf = leaf.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        if isinstance(leaf, str | bytes | int | float):
            found.append(hashlib.sha256(ascii(leaf).encode()).hexdigest())
        elif hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != "O":
            found.append(hashlib.sha256(leaf.tobytes()).hexdigest())
        elif opens_objects and hasattr(leaf, "__dict__") and not callable(leaf):
            found.extend(_digests(vars(leaf), opens_objects=False))

    map_leaves(value, note)
    return found


def _are_alike(looks: Sequence[_Look]) -> bool:
    first = looks[0]
    if first.order is None or any(each[:2] != first[:2] for each in looks):
        return False
    columns = list(zip(*(each.samples for each in looks), strict=False))
    steady = [column for column in columns if None not in column]
    if any(len({*column}) > 1 for column in steady):
        return False
    if first.length == 0 or (steady and len(steady) == len(columns)):
        return True
    # What is left of a noisy sample may be a label that the next one has too.
    return bool(steady or first.contents) and all(x.contents == first.contents for x in looks)
