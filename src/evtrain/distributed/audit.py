"""Checking, as it is read, data that the script should have sharded: a look would use it up.

What is found out is refused. To split a source on this evidence alone could lose most of it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from evtrain.data.batches import Filler, batch_size
from evtrain.data.feed import Feed
from evtrain.data.loaders import has_parts
from evtrain.device import rng
from evtrain.device.tensors import map_leaves
from evtrain.distributed.data import PURPOSE, SAY_WHICH
from evtrain.distributed.likeness import digests, is_array
from evtrain.distributed.ranks import Ranks
from evtrain.errors import ConfigurationError

_BATCHES_NOTED = 256
_VALUES_SUMMED = 4096  # of each sample's each field
_SAMPLES_NOTED = 64  # of each batch
_DEVIATIONS = 5  # beyond what chance explains


class Audit:
    """Of one pass over a feed. All ranks must make the same calls, but for those of `note`."""

    def __init__(self, ranks: Ranks, feed: Feed) -> None:
        self._ranks, self._feed = ranks, feed
        self._unchecked = feed.share.unchecked if feed.share else {}
        self._noted: dict[int, list[list[Any]]] = defaultdict(list)  # each batch's columns
        self._has_begun, self._followed = False, 0

    def first(self, batch: Any) -> ConfigurationError | None:
        """Compare the first batch, before it is used. Later calls do nothing."""
        if self._has_begun or not self._unchecked:
            return None
        self._has_begun, own = True, {n: digests(part) for n, part in self._parts(batch)}
        seen = self._ranks.exchange(own, PURPOSE)
        if not any(found and all(x.get(n) == found for x in seen) for n, found in seen[0].items()):
            return None
        self._unchecked.clear()
        return ConfigurationError(
            f"{self._feed.label} has a stream that begins alike on every rank, so each sample "
            f"would count {self._ranks.size} times. Shard it by rank, or say what is meant. "
            f"{SAY_WHICH}"
        )

    def note(self, batch: Any) -> None:
        for number, part in self._parts(batch):
            if len(noted := self._noted[number]) < _BATCHES_NOTED:
                noted.append(_columns(part))

    def follow(self, batches: list[Any], ends: bool) -> ConfigurationError | None:
        """Where all ranks have as many batches, it need not wait for the end to compare."""
        for batch in batches:
            self.note(batch)
        before, self._followed = self._followed, self._followed + len(batches)
        return self.compare(ends) if ends or before < _BATCHES_NOTED <= self._followed else None

    def compare(self, is_last: bool) -> ConfigurationError | None:
        """Whether the ranks have read the same samples, in whatever order."""
        if not self._unchecked:
            return None
        own = {number: _names(noted) for number, noted in self._noted.items()}
        firsts = self._ranks.broadcast(own, PURPOSE)
        shares = any(_have_in_common(own[n], firsts[n]) for n in own.keys() & firsts.keys())
        is_shared = any(self._ranks.exchange(shares, PURPOSE)[1:])
        if is_last or is_shared:
            self._unchecked.clear()
            self._noted.clear()
        if not is_shared:
            return None
        return ConfigurationError(
            f"{self._feed.label} gives several ranks the same samples. Shard it by rank, and seed "
            f"a generator of its own for any shuffle that comes before that. {SAY_WHICH}"
        )

    def _parts(self, batch: Any) -> Iterator[tuple[int, Any]]:
        parts = _by_source(self._feed.source, batch) if self._unchecked else ()
        return ((self._unchecked[id(x)], part) for x, part in parts if id(x) in self._unchecked)


def _by_source(source: Any, batch: Any) -> Iterator[tuple[Any, Any]]:
    if batch is None or type(batch) is Filler:
        return
    if not has_parts(source):
        yield source, batch
        return
    for part, its_batch in zip(source.sources, source.split(batch), strict=True):
        yield from _by_source(part, its_batch)


def _columns(batch: Any) -> list[Any]:
    """A sum or a text for each sample, from each field. Padding with zeros changes no sum."""
    size, leaves = batch_size(batch) or 1, list[Any]()
    map_leaves(batch, leaves.append)
    arrays = (x[:_SAMPLES_NOTED] for x in leaves if is_array(x) and len(x) == size)
    sums = [x.reshape(len(x), -1)[:, :_VALUES_SUMMED].sum(1) for x in arrays]
    texts = [each for each in leaves if isinstance(each, str | bytes)]
    return sums + [texts[n : n + size][:_SAMPLES_NOTED] for n in range(0, len(texts), size)]


def _names(noted: list[list[Any]]) -> Counter[int]:
    """Only now are the sums read, which on a device is a wait."""
    lists = ([x if type(x) is list else x.tolist() for x in columns] for columns in noted)
    return Counter(rng.derive_seed(row) for each in lists for row in zip(*each, strict=False))


def _have_in_common(one: Counter[int], other: Counter[int]) -> bool:
    """Where data merely has duplicates, a pair is as likely to be on one rank as on two."""
    across = len(one.keys() & other.keys())
    within = sum(count > 1 for each in (one, other) for count in each.values())
    return across - within > _DEVIATIONS * math.sqrt(across + within)
