"""A loader with its limit."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from evtrain.data.combined import is_loader, is_one_shot
from evtrain.data.cursors import Chance, Cursor, State
from evtrain.data.loaders import cursor_for, keeps_workers
from evtrain.data.share import Share
from evtrain.data.sources import check_iterable, length_of
from evtrain.data.tensor_batches import read_whole
from evtrain.device import rng
from evtrain.errors import ConfigurationError

# Of a source and its label: the source to read, and this rank's share of it.
Divide = Callable[[Any, str], tuple[Any, Share | None]]


class Feed:
    """Any iterable of batches. `length` is a forecast: loaders can be wrong about theirs."""

    def __init__(
        self, source: Any, role: str, limit: float | None, divide: Divide, name: str | None = None
    ) -> None:
        self.name = name
        self.label = f"The {role} data" + (f" {name!r}" if name else "")
        check_iterable(source, self.label)
        self.source, self.share = divide(source, self.label)
        self.dataset = getattr(source, "dataset", source)
        self.one_shot = is_one_shot(source)
        length = self.share.length if self.share else length_of(source)
        self.length = self.full_length = None if length in (None, math.inf) else int(length)
        self._cursor: Cursor | None = None
        self._unread: State = {}
        self.limit = self._count(limit)
        if self.limit is not None and self.length is not None:
            self.length = min(self.length, self.limit)
        elif self.limit is not None:
            self.length = self.limit
        may_be_empty = self.share is not None and not self.share.trains  # on this rank
        if self.length == 0 and self.limit != 0 and not may_be_empty:
            raise self.empty_error()

    def _count(self, limit: float | None) -> int | None:
        if limit is None or isinstance(limit, int):
            return limit
        if limit in (0, 1):
            return None if limit else 0
        if self.length is None:
            raise ConfigurationError(
                f"{self.label} has no length, so its limit cannot be the fraction {limit}. "
                "Give a number of batches."
            )
        return max(1, int(self.length * limit))

    def batches(self) -> Iterator[Any]:
        if self.share and (self.share.split or self.share.strides_itself):
            self._follow(torch.device("cpu"))
        if self._cursor is None:
            return itertools.islice(read_whole(self.source), self.limit)
        self._cursor.load(self._unread, False, lambda done, total: None)
        if self.share:
            self.share.random = self._first_random
        return itertools.islice(self._cursor.begin(), self.limit)

    def forget_between_passes(self, device: torch.device) -> None:
        """Keep persistent workers from carrying random state over, which no resume could match."""
        if keeps_workers(self.source):
            self._follow(device)

    def _follow(self, device: torch.device) -> None:
        if self._cursor is None:
            chance = Chance(rng.global_generators(device), trains=False, share=self.share)
            self._cursor = cursor_for(self.source, chance)
            self._unread = self._cursor.state_dict()
            self._first_random = self.share.random if self.share else {}

    def close(self) -> None:
        if self._cursor is not None:
            self._cursor.close()

    def empty_error(self) -> ConfigurationError:
        if self.one_shot:
            fix = "It is an iterator, which can be read only once: pass a DataLoader or a list."
        elif getattr(self.source, "drop_last", False):
            fix = "With drop_last=True, the dataset needs at least batch_size samples"
            fix += " for each rank." if self.share else "."
        else:
            fix = "Check that its dataset holds samples and can be read more than once."
        return ConfigurationError(f"{self.label} is empty. {fix}")


def evaluation_feeds(data: Any, role: str, limit: float | None, divide: Divide) -> list[Feed]:
    """One feed for a loader, or one for each in a mapping or a list of loaders."""
    if isinstance(data, list | tuple) and data and all(map(is_loader, data)):
        data = dict(enumerate(data))
    if not isinstance(data, Mapping):
        return [Feed(data, role, limit, divide)]
    if not data:
        raise ConfigurationError(f"The {role} data is an empty mapping. Give it a loader.")
    return [Feed(source, role, limit, divide, str(name)) for name, source in data.items()]


def total_length(feeds: Iterable[Feed], each_at_most: int | None = None) -> int | None:
    total = 0
    for feed in feeds:
        bounds = [bound for bound in (feed.length, each_at_most) if bound is not None]
        if not bounds:
            return None
        total += min(bounds)
    return total
