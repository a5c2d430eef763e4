"""Where an epoch stands in its data, and going on from there in a later `fit`."""

import itertools
import multiprocessing
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from evtrain.data.feed import Feed
from evtrain.device.rng import RandomState, forked_rng
from evtrain.device.tensors import map_leaves


class Position:
    """One pass over the training data. Make it just before the pass's first batch."""

    def __init__(self, feed: Feed, device: torch.device) -> None:
        self._feed: Feed | None = feed
        self._length = feed.full_length
        self._stream = feed.dataset if feed.full_length is None else None
        self._device = device
        self._random = RandomState(device, feed.generators)
        self._had_workers = getattr(feed.source, "_iterator", None) is not None
        self._batches: Iterator[Any] | None = iter(feed.source)
        self._taken = 0

    def fits(self, feed: Feed) -> bool:
        """Whether `feed` can be the same data. Other data begins the epoch anew."""
        if feed.full_length is None:
            return feed.dataset is self._stream
        return feed.full_length == self._length

    def take(self, count: int) -> list[Any]:
        """The next `count` batches, or as many as the data and its limit have left."""
        feed, batches = self._feed, self._batches
        assert feed is not None
        assert batches is not None
        if feed.limit is not None:
            count = max(0, min(count, feed.limit - self._taken))
        self._batches = None  # an iterator that raises is spent, and would look exhausted
        window: Any = itertools.islice(batches, count)
        if count > 1 and _may_reuse_buffers(feed.source):
            window = (map_leaves(batch, _own_copy) for batch in window)
        window = list(window)
        self._batches, self._taken = batches, self._taken + len(window)
        return window  # type: ignore[no-any-return]

    def park(self) -> None:
        """At the end of a fit. The iterator is kept for the next, unless it may own workers."""
        if multiprocessing.active_children():
            self._feed = self._batches = None

    def go_on(self, feed: Feed, done: int) -> None:
        """Stand after `done` batches of `feed`, loading them again if there is no other way."""
        live = self._batches is not None and self._feed and self._feed.source is feed.source
        if feed.one_shot:
            self._batches = feed.source
        elif not (live and self._taken == done):
            if getattr(feed.source, "persistent_workers", False) and not self._had_workers:
                # Starting workers draws a seed before the shuffle does, so start them again.
                feed.source._iterator = None
            with forked_rng(self._device):
                self._random.restore(feed.generators)
                batches = iter(feed.source)
                deque(itertools.islice(batches, done), maxlen=0)
            self._batches = batches
        self._feed, self._taken = feed, done


def _may_reuse_buffers(source: Any) -> bool:
    return not isinstance(source, Sequence) and getattr(source, "batch_sampler", None) is None


def _own_copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
