"""Telling whether the ranks have the same data, parts of their own, or something in between."""

import contextlib
import copy
import hashlib
import heapq
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, TensorDataset

from evtrain.data.loaders import start_worker
from evtrain.data.sources import length_of
from evtrain.device import rng
from evtrain.device.tensors import map_leaves, raw_bytes

_CPU = torch.device("cpu")
_BATCHES_COMPARED = 1000  # their indices only
_ITEMS_COMPARED = 8
_SKETCH_SIZE = 32
_MAX_NAMED = 2_000_000  # samples that are named by a number or a text
_MAX_HASHED = 2000  # others
_COLUMNS_SUMMED = 64

Sketch = frozenset[Any]  # a list's smallest items, which overlap another's as the lists do


class Look(NamedTuple):
    """What a rank sees of one source. Of a stream, which a look would use up, just the length."""

    length: float | None
    order: list[str] | None = None
    samples: Sequence[str | None] = ()  # `None` for a field that differs from read to read
    contents: Sequence[list[str]] = ()  # of each of the dataset's own lists
    is_length_true: bool = False


@contextlib.contextmanager
def seeded(source: Any = None) -> Iterator[None]:
    """Inside, the global generators and those of `source` give the same on every rank."""
    generators = {**rng.global_generators(_CPU), **rng.data_generators(source)}
    with rng.forked(generators):
        for generator in generators.values():
            generator.seed(0)
        yield


def look_at(source: Any) -> Look:
    length = length_of(source)
    if isinstance(source, Sequence):
        return Look(length, [], found := digests(_spread(source)), [found])
    if not isinstance(source, DataLoader) or isinstance(source.dataset, IterableDataset):
        return Look(length)
    with seeded(source):
        indices = _first_indices(source)
        # In a worker if the loader has any: a dataset may open files that must not be forked.
        reader = DataLoader(
            _Probe(source),
            batch_size=None,
            sampler=[_spread(indices)],
            num_workers=min(1, source.num_workers),
            worker_init_fn=partial(start_worker, source.worker_init_fn),
            multiprocessing_context=source.multiprocessing_context,
        )
        (fields,) = reader
    numbers = ascii([each for each in indices if isinstance(each, int | np.integer)])
    contents = [digests(_spread(items)) for items, _ in _lists(source.dataset)]
    return Look(length, digests([numbers, *_spread(indices)]), fields, contents)


def are_alike(looks: Sequence[Look]) -> bool:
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
    return bool(steady or any(first.contents)) and all(x.contents == first.contents for x in looks)


def sketches_of(source: Any, looks: Sequence[Look]) -> list[Sketch]:
    """Of the lists that differ between the ranks. Empty for one that does not name its samples."""
    lists = _lists(source.dataset if isinstance(source, DataLoader) else source)
    columns = zip(*(each.contents for each in looks), strict=False)
    return [
        _sketch(items) if is_per_sample and column.count(column[0]) < len(column) else Sketch()
        for (items, is_per_sample), column in zip(lists, columns, strict=False)
    ]


def overlap(sketches: Sequence[list[Sketch]]) -> bool | None:
    """Whether the ranks share samples, by more than padding would. `None` if nothing tells."""
    verdicts = [
        any(len(first & other) > max(1, len(first) / 8) for other in others)
        for first, *others in zip(*sketches, strict=False)
        if first and all(others)
    ]
    return all(verdicts) if verdicts else None  # like indices into unlike data mean nothing


def _sketch(items: Any) -> Sketch:
    names = {*_names(items)} if len(items) <= _MAX_NAMED else set()
    are_distinct = len(names) > 0.9 * len(items)  # unlike labels
    return Sketch(heapq.nsmallest(_SKETCH_SIZE, names) if are_distinct else ())


def _names(items: Any) -> Any:
    """A number or a text for each, or nothing where that would take long."""
    if isinstance(items, Tensor | np.ndarray):
        rows = items.reshape(len(items), -1)
        columns = range(0, rows.shape[1], max(1, rows.shape[1] // _COLUMNS_SUMMED))
        return sum(_as_doubles(rows[:, n]) * (n + 1) ** 0.5 for n in columns)
    firsts = [each[0] if type(each) is tuple and each else each for each in items]  # (file, label)
    if all(isinstance(each, int | str | np.integer | PurePath) for each in firsts):
        return map(str, firsts)
    return [ascii(digests(each)) for each in items] if len(items) <= _MAX_HASHED else []


def _as_doubles(column: Any) -> Any:
    if isinstance(column, Tensor):
        return column.detach().cpu().real.double().numpy()
    return column.real.astype(float)


def _lists(dataset: Any) -> Iterator[tuple[Any, bool]]:
    """As of files or of a subset's indices, and whether each has an item for each sample."""
    length = length_of(dataset)
    if isinstance(dataset, list | tuple | range) or is_array(dataset):
        yield dataset, True
        return
    own = getattr(dataset, "__dict__", {}).items()
    for name, value in enumerate(dataset.tensors) if isinstance(dataset, TensorDataset) else own:
        if name == "dataset" or isinstance(value, Dataset):
            yield from _lists(value)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Dataset):
            yield from itertools.chain.from_iterable(map(_lists, _spread(value)))
        elif isinstance(value, list | tuple | range) or (is_array(value) and len(value) == length):
            yield value, len(value) == length


def is_array(value: Any) -> bool:
    """Of numbers, and in memory."""
    if type(value) is Tensor:
        is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
        return is_dense and value.ndim > 0 and value.numel() > 0
    return type(value) is np.ndarray and value.dtype.kind in "biufc" and value.size > 1


def _spread(items: Any) -> list[Any]:
    """A few, from the first to the last."""
    places = {n * (len(items) - 1) // (_ITEMS_COMPARED - 1) for n in range(_ITEMS_COMPARED)}
    return [items[place] for place in sorted(places)] if len(items) else []


def _first_indices(loader: DataLoader[Any]) -> list[Any]:
    """From a copy, because a sampler may count its passes."""
    is_batched = loader.batch_sampler is not None
    sampler: Any
    inner = sampler = copy.copy(loader.batch_sampler if is_batched else loader.sampler)
    if isinstance(sampler, BatchSampler):
        inner = sampler.sampler = copy.copy(sampler.sampler)
    is_used_up = any(isinstance(x, Iterator) for x in getattr(inner, "__dict__", {}).values())
    entries: Any = itertools.islice(sampler, 1 if is_used_up else _BATCHES_COMPARED)
    return list(itertools.chain.from_iterable(entries) if is_batched else entries)


class _Probe(Dataset[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset

    def __getitem__(self, indices: list[Any]) -> list[str | None]:
        dataset, reads = self.dataset, []
        fetch = getattr(dataset, "__getitems__", None) if indices else None
        for _ in range(2):
            with seeded(dataset):
                reads.append(digests(fetch(indices) if fetch else [dataset[i] for i in indices]))
        if len(reads[0]) != len(reads[1]):
            return []
        return [one if one == other else None for one, other in zip(*reads, strict=True)]


def digests(value: Any, opens_objects: bool = True) -> list[str]:
    """One for each array, image, number and text in it."""
    found = []

    def note(leaf: Any) -> None:
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
            leaf = raw_bytes(leaf)
        if isinstance(leaf, str | bytes | int | float):
            found.append(hashlib.sha256(ascii(leaf).encode()).hexdigest())
        elif hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != "O":
            found.append(hashlib.sha256(leaf.tobytes()).hexdigest())
        elif opens_objects and hasattr(leaf, "__dict__") and not callable(leaf):
            found.extend(digests(vars(leaf), opens_objects=False))

    map_leaves(value, note)
    return found
