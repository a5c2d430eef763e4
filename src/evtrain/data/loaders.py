"""Cursors that rebuild a `DataLoader`, and the choice of cursor for a source.

Torch seeds a worker once, so a batch's augmentation depends on every batch that the worker
loaded before it. Seeding each batch removes that, and lets a resumed run skip by index alone.
The rebuilt loader draws from the global generators exactly what the original would.
"""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeGuard

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from evtrain.data.batches import Filler
from evtrain.data.combined import Composite
from evtrain.data.cursors import (
    Chance,
    Combined,
    Cursor,
    Progress,
    Replayed,
    State,
    Stateful,
    Strided,
)
from evtrain.data.share import Share
from evtrain.data.sources import batch_size_of, takes_epoch
from evtrain.data.tensor_batches import has_tensor_batches, tensor_batch
from evtrain.device import rng
from evtrain.errors import CheckpointError

# These have drawn all that they draw from a global generator by their first index.
_TORCH_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
    list,
    range,
)
_Ticket = tuple[int | None, Any, bool]  # a batch's seed, its indices, and whether it is a filler
_CARRIED_OVER = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "in_order",
)


def cursor_for(source: Any, chance: Chance) -> Cursor:
    if (share := chance.share) is not None and id(source) in share.split:
        if _is_indexed(source):
            return Indexed(source, chance, share)
        whole = cursor_for(source, Chance(chance.generators, trains=chance.trains))
        return Strided(source, whole, share)
    if _is_stateful(source):
        return Stateful(source)
    if has_parts(source):
        parts = []
        for index, part in enumerate(source.sources):  # any of them may draw what another does
            shared = chance.shared if len(source.sources) == 1 else set(chance.generators)
            label = f"{chance.label}.{index}"
            own = dataclasses.replace(chance, shared=shared, label=label)
            parts.append(cursor_for(part, own))
            chance.matters |= own.matters
        return Combined(source, parts)
    if not _is_ordinary(source):
        return Replayed(source, chance)
    if _is_indexed(source):
        return Indexed(source, chance)
    kind = _PersistentStream if source.persistent_workers else Replayed
    return kind(source, chance, draws_as_it_goes=not source.num_workers)


def has_parts(source: Any) -> TypeGuard[Composite]:
    return isinstance(source, Composite) and type(source).__iter__ is Composite.__iter__


def _is_ordinary(source: Any) -> bool:
    return (
        isinstance(source, DataLoader)
        and type(source).__iter__ is DataLoader.__iter__
        and type(source)._get_iterator is DataLoader._get_iterator
        and not isinstance(source.dataset, torch_data.IterDataPipe | torch_data.MapDataPipe)
    )


def _is_stateful(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def _is_indexed(source: Any) -> bool:
    is_plain = _is_ordinary(source) and not _is_stateful(source)
    return is_plain and not isinstance(source.dataset, IterableDataset)


def _has_own_sampler(loader: DataLoader[Any]) -> bool:
    sampler = _index_sampler(loader)
    inner = sampler.sampler if type(sampler) is torch_data.BatchSampler else sampler
    return type(inner) not in _TORCH_SAMPLERS


def has_true_length(source: Any) -> bool:
    return isinstance(source, Sequence) or (_is_indexed(source) and not _has_own_sampler(source))


def cuts_plainly(source: Any) -> bool:
    """Whether its samples come in the same order for any batch size."""
    batcher = getattr(source, "batch_sampler", None)
    return getattr(type(batcher), "__iter__", None) is torch_data.BatchSampler.__iter__


def keeps_workers(source: Any) -> bool:
    if isinstance(source, Composite):
        return any(map(keeps_workers, source.sources))
    return _is_ordinary(source) and source.persistent_workers


def _index_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _may_persist(loader: DataLoader[Any]) -> bool:
    """Running workers would never hear of a new epoch, while those of a resumed run would."""
    return loader.persistent_workers and not takes_epoch(loader.dataset)


class _LoaderPass(Replayed):
    base_seed = 0

    def state_dict(self) -> State:
        return {**super().state_dict(), "base_seed": self.base_seed}

    def replay(self, state: State, in_pass: bool) -> Iterator[Any]:
        self.base_seed = state.get("base_seed", 0)
        return super().replay(state, in_pass)

    def _draw_base_seed(self) -> bool:
        """As `iter(loader)` does whenever it does not find its workers running."""
        loader = self._source
        starts = self.passes == 1 or not loader.persistent_workers
        if starts:
            seed = torch.empty((), dtype=torch.int64, device="cpu")
            self.base_seed = int(seed.random_(generator=loader.generator))
        return starts

    def rebuilt(self, dataset: "_StandIn", **options: Any) -> DataLoader[Any]:
        loader = self._source
        return DataLoader(
            dataset,
            worker_init_fn=functools.partial(start_worker, loader.worker_init_fn),
            # Validation's workers start in another pass after a resume, with another base seed.
            generator=torch.Generator().manual_seed(self.base_seed if self._chance.trains else 0),
            persistent_workers=_may_persist(loader),
            **{name: getattr(loader, name) for name in _CARRIED_OVER},
            **options,
        )


class _Order(_LoaderPass):
    """A loader's indices, a batch at a time."""

    def _open(self) -> Any:
        loader = self._source
        sampler = _index_sampler(loader)
        indices = iter(sampler)
        return iter(sampler) if self._draw_base_seed() and loader.num_workers else indices

    def _report_other_start(self) -> None:
        """Unlike a stream's batches, indices cannot differ by their augmentation alone."""
        if not self._chance.resumes:
            return super()._report_other_start()
        raise CheckpointError(
            "The training data's sampler does not begin as it did before, so the rest of this "
            "epoch would repeat some samples and miss others. Seed its shuffle, or pass "
            'resume_without="data" to begin the epoch anew.'
        )


class _CommonOrder(_Order):
    """The same on every rank, whatever their steps draw."""

    def __init__(self, loader: DataLoader[Any], chance: Chance, share: Share) -> None:
        super().__init__(loader, chance, draws_as_it_goes=False)
        self._shuffling, self._draws_late = share.shuffling, _has_own_sampler(loader)

    def begin(self) -> Self:
        with self._shuffling():
            return super().begin()

    def __next__(self) -> Any:
        if self.calls and not self._draws_late:
            return super().__next__()
        with self._shuffling():
            return super().__next__()

    def replay(self, state: State, in_pass: bool) -> Iterator[Any]:
        with self._shuffling():
            yield from super().replay(state, in_pass)


class Indexed(Cursor):
    """An ordinary `DataLoader` over a map-style dataset. It skips without loading.

    With a `share`, it counts the batches of all ranks and loads those of this one.
    """

    kind = "indexed"

    def __init__(self, loader: DataLoader[Any], chance: Chance, share: Share | None = None) -> None:
        common = chance.share if chance.share and chance.share.strides_itself else share
        self._own_sampler = common is None and _has_own_sampler(loader)
        self._loader, self._chance, self._share = loader, chance, share
        self._stride = share.size if share else 1
        self._order = (
            _CommonOrder(loader, chance, common)
            if common
            else _Order(loader, chance, draws_as_it_goes=self._own_sampler)
        )
        self._ahead: deque[Any] = deque()  # indices that the workers had been given, not yet used
        self._taken = 0
        self._offset = 0  # samples beyond those batches, trained on at another batch size
        self._rebuilt: DataLoader[Any] | None = None
        self._batches: Iterator[Any] | None = None

    def begin(self) -> Self:
        self._batches, self._taken, self._offset = None, 0, 0
        self._ahead.clear()
        self._order.begin()
        return self

    def __next__(self) -> Any:
        batch = self._start() if self._batches is None else next(self._batches)
        self._taken += self._stride
        return batch

    def _start(self) -> Any:
        loader = self._loader
        if not self._ahead:
            self._ahead.append(next(self._order))
        if has_tensor_batches(loader) and not loader.pin_memory:
            self._batches = map(_Batches(loader).__getitem__, self._tickets())
        else:
            if self._rebuilt is None or not _may_persist(loader):
                tickets = _Reiterable(self._tickets)
                options = {"sampler": tickets, "batch_size": None, "collate_fn": _unchanged}
                self._rebuilt = self._order.rebuilt(_Batches(loader), **options)
            self._batches = iter(self._rebuilt)
        if self._own_sampler and not loader.num_workers and not self._taken:
            chance = self._chance  # the dataset's draws come between the sampler's
            with chance.noting_draws(chance.shared, chance.generators.keys()):
                return next(self._batches)
        return next(self._batches)

    def _tickets(self) -> Iterator[_Ticket]:
        order, number, share = self._order, self._taken, self._share
        # Ranks that were seeded alike would augment alike, also where their batches differ.
        apart = [self._chance.share.rank] if self._chance.share and not share else []
        first_seed = rng.derive_seed(order.base_seed, order.passes, *apart)
        seeded = self._loader.num_workers > 0  # without workers, the global state is the run's
        entries: Iterator[Any]
        entries, self._ahead = itertools.chain(self._ahead, order), deque()
        entries = self._recut(entries) if self._offset else entries
        if share is None:
            for seed, indices in enumerate(entries, first_seed + number):
                yield seed if seeded else None, indices, False
            return
        while pick := share.pick(entries, self._loader):
            seed, number = first_seed + number + pick.place, number + share.size
            yield seed if seeded else None, pick.item, pick.is_filler

    def _recut(self, entries: Iterator[Any]) -> Iterator[Any]:
        batcher: Any = self._loader.batch_sampler
        rest = itertools.islice(itertools.chain.from_iterable(entries), self._offset, None)
        return iter(torch_data.BatchSampler(rest, batcher.batch_size, batcher.drop_last))

    @property
    def _size(self) -> int:
        return batch_size_of(self._loader) or 1

    @property
    def sample(self) -> int:
        """How far into its order it stands."""
        return self._taken * self._size + self._offset

    def go_to(self, sample: int) -> None:
        """Forwards, before it has loaded a batch. Only a plain batch can be cut."""
        if sample > self.sample:
            batches, offset = divmod(sample, self._size)
            self._pass_over(batches - self._taken)
            self._offset = offset * cuts_plainly(self._loader)

    def skip(self, count: int, progress: Progress) -> None:
        self._pass_over(count * self._stride)

    def _pass_over(self, batches: int) -> None:
        for _ in range(batches):
            _ = self._ahead.popleft() if self._ahead else next(self._order, None)
        self._taken += batches

    def state_dict(self) -> State:
        place = {"taken": self._taken, "offset": self._offset}
        return {
            "order": self._order.state_dict(),
            "batch_size": batch_size_of(self._loader),
            **place,
        }

    def load(self, state: State, in_pass: bool, progress: Progress) -> None:
        self._batches, order = None, state["order"]
        self._taken, self._offset = state["taken"], state.get("offset", 0)
        then = state.get("batch_size")
        if in_pass and then and then != self._size and cuts_plainly(self._loader):
            self._taken, self._offset = divmod(self._taken * then + self._offset, self._size)
            order = {**order, "calls": max(1, self._taken), "first": None}  # the first one shuffles
        entries = enumerate(self._order.replay(order, in_pass))
        self._ahead = deque(indices for number, indices in entries if number >= self._taken)

    def close(self) -> None:
        self._order.close()
        self._batches = self._rebuilt = None


class _PersistentStream(_LoaderPass):
    """Workers that outlast a pass would carry its random state into the next."""

    _rebuilt: DataLoader[Any] | None = None

    def _open(self) -> Any:
        self._draw_base_seed()
        if self._rebuilt is None:
            loader, self._stream = self._source, _Stream(self._source)
            names = ("batch_size", "drop_last", "collate_fn")
            self._rebuilt = self.rebuilt(self._stream, **{n: getattr(loader, n) for n in names})
        self._stream.seed.fill_(rng.derive_seed(self.base_seed, self.passes))
        return iter(self._rebuilt)

    def close(self) -> None:
        super().close()
        self._rebuilt = None


class _Reiterable:
    def __init__(self, open: Callable[[], Iterator[Any]]) -> None:
        self._open = open

    def __iter__(self) -> Iterator[Any]:
        return self._open()


class _StandIn(Dataset[Any]):
    """What a worker holds in place of the user's dataset."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate = loader.collate_fn

    @functools.cached_property
    def _generators(self) -> list[tuple[str, bytes, rng.Generator]]:
        """With their first states. Looked for in the worker, after its `worker_init_fn`."""
        found = rng.global_generators(torch.device("cpu"))
        found |= rng.data_generators([self.dataset, self._collate])
        return [(name, rng.fingerprint(each), each) for name, each in found.items()]


class _Batches(_StandIn):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._batched = loader.batch_sampler is not None
        self._fetches_whole = has_tensor_batches(loader)

    @functools.cached_property
    def _labelled(self) -> list[tuple[str, rng.Generator]]:
        """Generators that began equal, as for an image and its mask, stay equal."""
        labels: dict[bytes, str] = {}
        return [(labels.setdefault(start, name), each) for name, start, each in self._generators]

    def __getitem__(self, ticket: _Ticket) -> Any:
        seed, indices, is_filler = ticket
        if seed is not None:
            for label, generator in self._labelled:
                rng.reseed(generator, label, seed)
        return Filler(self._load(indices)) if is_filler else self._load(indices)

    def _load(self, indices: Any) -> Any:
        dataset = self.dataset
        if self._fetches_whole and (batch := tensor_batch(dataset, indices)) is not None:
            return batch
        if not self._batched:
            return self._collate(dataset[indices])
        if fetch := getattr(dataset, "__getitems__", None):
            return self._collate(fetch(indices))
        return self._collate([dataset[index] for index in indices])


class _Stream(_StandIn, IterableDataset[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self.seed = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()

    def __iter__(self) -> Any:
        # Workers that began with one seed must stay agreed: each takes its share of one shuffle.
        for _, start, generator in self._generators:
            rng.reseed(generator, start, int(self.seed))
        return iter(self.dataset)


def start_worker(given: Callable[[int], None] | None, worker_id: int) -> None:
    worker: Any = get_worker_info()
    object.__setattr__(worker, "dataset", worker.dataset.dataset)  # users expect their own there
    if given is not None:
        given(worker_id)


def _unchanged(batch: Any) -> Any:
    return batch
