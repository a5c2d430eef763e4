"""Checking, as it is read, data that the script should have sharded: a look would use it up.

What is found out is refused. To split a source on this evidence alone could lose most of it.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from evtrain.data.batches import Filler, batch_size
from evtrain.data.feed import Feed
from evtrain.data.loaders import has_parts
from evtrain.device.tensors import map_leaves, raw_bytes
from evtrain.distributed.data import PURPOSE, SAY_WHICH
from evtrain.distributed.likeness import digests, is_array
from evtrain.distributed.ranks import Ranks
from evtrain.errors import ConfigurationError

_BATCHES_NOTED = 256
_BYTES_NOTED = 256 << 20
_SAMPLES_NOTED = 64  # of each batch
_DEVIATIONS = 5  # beyond what chance explains


class Audit:
    """Of one pass over a feed. All ranks must make the same calls, but for those of `note`."""

    def __init__(self, ranks: Ranks, feed: Feed) -> None:
        self._ranks, self._feed = ranks, feed
        self._unchecked = feed.share.unchecked if feed.share else {}
        self._noted: dict[int, _Samples] = defaultdict(_Samples)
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
            self._noted[number].note(part)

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
        own = {number: noted.names for number, noted in self._noted.items()}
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


def _fields(batch: Any) -> list[list[bytes]]:
    """Each field's first samples, if all fields can be read: a label alone names no sample."""
    size, leaves = batch_size(batch), list[Any]()
    map_leaves(batch, leaves.append)
    texts = [ascii(each).encode() for each in leaves if isinstance(each, str | bytes)]
    arrays = [each for each in leaves if not isinstance(each, str | bytes | None)]
    # To read a batch that is on a device would be a sync.
    if not size or not all(is_array(x) and len(x) == size and _is_on_host(x) for x in arrays):
        return []
    fields = [texts[n : n + size][:_SAMPLES_NOTED] for n in range(0, len(texts), size)]
    for array in arrays:
        rows = array[:_SAMPLES_NOTED]
        rows = raw_bytes(rows).reshape(len(rows), -1) if isinstance(rows, Tensor) else rows
        fields.append([row.tobytes().rstrip(b"\0") for row in rows])  # padding differs by batch
    return fields


def _is_on_host(array: Any) -> bool:
    return not isinstance(array, Tensor) or array.is_cpu


class _Samples:
    """Hashes of the first that a source gives."""

    def __init__(self) -> None:
        self.names = Counter[int]()
        self._batches = self._bytes = 0

    def note(self, batch: Any) -> None:
        if self._batches < _BATCHES_NOTED and self._bytes < _BYTES_NOTED:
            self._batches += 1
            for sample in map(b"|".join, zip(*_fields(batch), strict=False)):
                self._bytes += len(sample)
                self.names[zlib.crc32(sample)] += 1


def _have_in_common(one: Counter[int], other: Counter[int]) -> bool:
    """Where data merely has duplicates, a pair is as likely to be on one rank as on two."""
    across = len(one.keys() & other.keys())
    within = sum(count > 1 for each in (one, other) for count in each.values())
    return across - within > _DEVIATIONS * math.sqrt(across + within)
