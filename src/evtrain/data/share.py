"""One rank's share of the data: of each round of batches, the one with its number.

So the ranks' batches together are those of one process, and a place in the data means the same
for any number of ranks.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from evtrain.data.combined import Composite
from evtrain.data.sources import length_of
from evtrain.device import rng


class Pick(NamedTuple):
    item: Any
    place: int  # in its round
    is_filler: bool


@dataclass
class Share:
    rank: int
    size: int
    trains: bool
    split: set[int] = field(default_factory=set)  # the ids of sources that all ranks have whole
    is_all_split: bool = False
    is_even: bool = False  # every rank is sure to get as many batches
    strides_itself: bool = False  # its sampler takes this rank's part, perhaps of a shuffle
    unchecked: dict[int, int] = field(default_factory=dict)  # places of sources to audit, by id
    length: float | None = None
    random: dict[str, Any] = field(default_factory=dict)  # what all ranks shuffle with

    @contextlib.contextmanager
    def shuffling(self) -> Iterator[None]:
        """Inside, the global generators give the same on every rank."""
        generators = rng.global_generators(torch.device("cpu"))
        with rng.forked(generators):
            rng.restore(generators, self.random)
            try:
                yield
            finally:
                self.random = rng.read(generators)

    def pick(self, items: Iterator[Any], source: Any) -> Pick | None:
        """Reads one round."""
        group = list(itertools.islice(items, self.size))
        if len(group) < self.size and self._drops_last(source):
            return None
        is_filler = self.rank >= len(group)
        if is_filler and not (group and self.trains):
            return None
        place = self.rank % len(group)  # beside another source's batch, a filler counts
        return Pick(group[place], place, is_filler)

    def _drops_last(self, source: Any) -> bool:
        batcher = getattr(source, "batch_sampler", None)
        return self.trains and bool(getattr(batcher, "drop_last", False))

    def length_of(self, source: Any) -> float | None:
        length = length_of(source)
        if id(source) in self.split and length is not None and length != math.inf:
            last = self.size - 1 if self._drops_last(source) else 0 if self.trains else self.rank
            return len(range(last, int(length), self.size))
        if isinstance(source, Composite):
            lengths, source = map(self.length_of, source.sources), copy.copy(source)
            source.sources = [None if n is None else _of_length(n) for n in lengths]
        return length_of(source)


def _of_length(length: float) -> object:
    return SimpleNamespace(__len__=lambda: length)
