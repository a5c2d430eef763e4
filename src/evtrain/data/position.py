"""Going on with an epoch that an earlier `fit` left unfinished."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from evtrain.data.feed import Feed
from evtrain.device.rng import RandomState, forked_rng


class EpochStart:
    """What decided an epoch's order of batches, recorded just before its first."""

    def __init__(self, feed: Feed, device: torch.device) -> None:
        self._length = feed.full_length
        self._device = device
        self._random = RandomState(device, feed.generators)
        self._had_workers = getattr(feed.source, "_iterator", None) is not None

    def fits(self, feed: Feed) -> bool:
        """Whether `feed` can be the same data. Other data begins the epoch anew."""
        return feed.full_length == self._length

    def skip(self, feed: Feed, count: int) -> Iterator[Any]:
        """The epoch's batches after the first `count`, which are loaded again and discarded.

        Keeping the old iterator instead would keep its workers alive after `fit`.
        """
        if feed.one_shot:
            return feed.batches(count)
        if getattr(feed.source, "persistent_workers", False) and not self._had_workers:
            # Starting workers draws a seed before the shuffle does, so start them again.
            feed.source._iterator = None
        with forked_rng(self._device):
            self._random.restore(feed.generators)
            batches = feed.batches()
            deque(itertools.islice(batches, count), maxlen=0)
        return batches
