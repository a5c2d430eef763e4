"""Where a run stands in its training data, and going on from there later."""

import itertools
import logging
import multiprocessing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evtrain.data.cursors import Chance, Cursor, Progress, State
from evtrain.data.feed import Feed
from evtrain.data.loaders import Indexed, cursor_for, cuts_plainly
from evtrain.data.share import Share
from evtrain.data.sources import batch_size_of, length_of
from evtrain.device import rng
from evtrain.device.tensors import map_leaves

logger = logging.getLogger("evtrain")


class Position:
    """`done`, wherever it is asked for, is the number of this epoch's batches trained on.

    It is less than the number taken after a step or a loader has failed. The state is then an
    earlier one, the anchor, and a count of batches to skip from there. A state's `"mark"` is
    a number of batches, and how many samples all ranks had trained on after them.
    """

    _feed: Feed
    _cursor: Cursor
    _first_length: float | None
    _first_samples: float | None
    _first_batch_size: int | None

    def __init__(self) -> None:
        self.chance = Chance({})
        self._following = False
        self._taken: int | None = 0  # `None` once the cursor has raised
        self._anchor: State = {}
        self._pending: State | None = None  # where the cursor has yet to be brought

    def follow(self, feed: Feed, device: torch.device, done: int) -> int:
        """Read `feed` from now on. Returns `done` for it: 0 if the epoch has to begin anew."""
        self.chance.generators = rng.global_generators(device)
        length, before = length_of(feed.source), self.chance.share
        same = self._following and feed.source is self._feed.source
        same = same and _division(before) == _division(feed.share)
        if self._following and not same:
            other_stream = feed.full_length is None and feed.dataset is not self._feed.dataset
            self._pending = self.state_dict(done) if done and not other_stream else None
        if not same:
            if before and feed.share:  # or each new loader would get the first one's shuffle
                feed.share.random = before.random
            self._first_length, self.chance.share = length, feed.share
            self._first_samples = length_of(feed.dataset)
            self._first_batch_size = batch_size_of(feed.source)
            self._cursor, self._taken, self._anchor = cursor_for(feed.source, self.chance), 0, {}
        self._feed, self._following = feed, True
        if self._pending and self._is_divided_otherwise(self._pending):
            self._pending, done = self._divided_anew(self._pending, done)
        if done and self._pending is not None and not self._fits(self._pending):
            self._pending, same = None, False
        return done if same or self._pending is not None else 0

    def _fits(self, state: State) -> bool:
        samples = length_of(self._feed.dataset)
        is_as_large = samples in (state.get("samples"), state.get("first_samples", samples))
        return is_as_large and length_of(self._feed.source) in state["lengths"]

    def begin_anew(self) -> int:
        logger.warning("The training data is not what it was, so the epoch begins anew.")
        self._pending, self._taken, self.chance.resumes = None, 0, False
        return 0

    def _is_divided_otherwise(self, state: State) -> bool:
        now = self._extent()
        if (state.get("ranks", 1), state.get("is_whole", True)) != (now["ranks"], now["is_whole"]):
            return True
        sizes = state.get("batch_size"), state.get("first_batch_size")
        return sizes[0] is not None and now["batch_size"] not in sizes and self._can_recut()

    def _can_recut(self) -> bool:
        return self._cursor.kind in ("indexed", "replayed") and cuts_plainly(self._feed.source)

    def _divided_anew(self, state: State, done: int) -> tuple[State, int]:
        """The place carries over if this rank has the data that it had. Otherwise, the count."""
        now, is_indexed = self._extent(), isinstance(self._cursor, Indexed)
        ranks, size = state.get("ranks", 1), now["batch_size"] or 1
        marked, sample = state.get("mark") or (0, 0)
        sample += (done - marked) * ranks * (state.get("batch_size") or size)
        if (1 if state.get("is_whole", True) else ranks) == self._shards():
            converts = state.get("batch_size") == now["batch_size"] or self._can_recut()
            if not converts or state.get("samples") not in (None, now["samples"]):
                now["lengths"] = []
            has_place = is_indexed or not (state["done"] and state["skip"])
        else:
            has_place = False
        in_pass = has_place and state["done"] > 0
        # 0 would begin the epoch anew, which a cursor that can stand inside a round need not.
        done = max(int(done > 0 and (is_indexed or in_pass)), sample // (now["ranks"] * size))
        now |= {"kind": state["kind"] if has_place else None, "mark": (done, sample)}
        return {**state, **now, "done": done * in_pass, "skip": done * (not in_pass)}, done

    def begin(self) -> None:
        """Start an epoch's pass. Nothing may draw between this and the first `take`."""
        self._taken = 0
        self._anchor = {**self._state_now(), "random": rng.read(self.chance.generators)}
        self._cursor.begin()

    def take(self, count: int) -> list[Any]:
        """The next `count` batches, or as many as the data and its limit have left."""
        feed, taken = self._feed, self._taken
        assert taken is not None
        if feed.limit is not None:
            count = max(0, min(count, feed.limit - taken))
        self._taken = None
        window: Any = itertools.islice(self._cursor, count)
        if count > 1 and _may_reuse_buffers(feed.source):
            window = (map_leaves(batch, _own_copy) for batch in window)
        window = list(window)
        self._taken = taken + len(window)
        return window  # type: ignore[no-any-return]

    def park(self, done: int) -> None:
        """At the end of a fit. The pass stays open for the next, unless it may own workers."""
        own = getattr(self._feed.source, "num_workers", 0)  # a signal may have killed them
        has_workers = bool(own or multiprocessing.active_children())
        try:
            if has_workers or self._is_ahead(done):
                self._pending = self.state_dict(done)
        finally:
            if has_workers:
                self._cursor.close()

    def end_epoch(self) -> None:
        self._taken = 0

    def _is_ahead(self, done: int) -> bool:
        return self._taken != done and bool(self._anchor)

    def state_dict(self, done: int) -> State:
        if self._pending is not None:
            return self._pending
        if self._is_ahead(done):
            return {**self._anchor, "skip": done - self._anchor["done"]}
        return {**self._state_now(), "done": done}

    def _extent(self) -> State:
        source, (ranks, is_whole, _) = self._feed.source, _division(self.chance.share)
        return {
            # A hook may change these, and in a resumed run has not yet when they are compared.
            "lengths": [self._first_length, length_of(source)],
            "first_samples": self._first_samples,
            "first_batch_size": self._first_batch_size,
            "batch_size": batch_size_of(source),
            "ranks": ranks,
            "is_whole": is_whole,
            "samples": length_of(self._feed.dataset),
        }

    def _state_now(self) -> State:
        return {
            **self._extent(),
            "shuffling": self.chance.share.random if self.chance.share else {},
            "kind": self._cursor.kind,
            "cursor": self._cursor.state_dict(),
            "generators": rng.read(rng.data_generators(self._feed.source)),
            "shared": sorted(self.chance.shared),
            "used": sorted(self.chance.used),
            "mark": self._mark(),
            "done": 0,
            "skip": 0,
            "random": {},
        }

    def _mark(self) -> tuple[int, int] | None:
        if not (self._taken and isinstance(self._cursor, Indexed)):
            return None
        return self._taken, self._cursor.sample * self._shards()

    def _shards(self) -> int:
        ranks, is_whole, _ = _division(self.chance.share)
        return 1 if is_whole else ranks

    def load_state_dict(self, state: State | None) -> None:
        """Takes effect at `catch_up`. `None` forgets the place."""
        self._pending, self.chance.resumes = state, state is not None
        # Only an iterator's cursor is kept: it knows how much of it is spent already.
        self._following = self._following and state is not None and self._feed.one_shot

    def catch_up(self, progress: Progress) -> None:
        """Bring the cursor to a loaded or parked state. It draws from the global generators."""
        if (state := self._pending) is None:
            return
        cursor, done, skip = self._cursor, state["done"], state["skip"]
        self.chance.shared.update(self.chance.generators.keys() & state["shared"])
        self.chance.used.update(self.chance.generators.keys() & state["used"])
        if state["kind"] == cursor.kind:
            cursor.load(state["cursor"], done > 0, progress)
            rng.restore(rng.data_generators(self._feed.source), state["generators"])
        else:  # another sort of loader, of the same length: only the count carries over
            done, skip = 0, done + skip
        if self.chance.share is not None:
            self.chance.share.random = state.get("shuffling") or self.chance.share.random
        taken = done + skip
        if skip:
            rng.restore(self.chance.generators, state["random"])
            if not done:
                cursor.begin()
        if taken and state.get("mark") and isinstance(cursor, Indexed):
            marked, sample = state["mark"]
            cursor.go_to(sample // self._shards())
            skip = taken - marked
        if skip:
            cursor.skip(skip, progress)
        self._anchor, self._pending, self._taken = state, None, taken
        self.chance.resumes = False


def _division(share: Share | None) -> tuple[int, bool, set[int]]:
    """The number of ranks, whether each has all the data, and the sources that are split."""
    return (share.size, share.is_all_split, share.split) if share else (1, True, set())


def _may_reuse_buffers(source: Any) -> bool:
    return not isinstance(source, Sequence) and getattr(source, "batch_sampler", None) is None


def _own_copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
