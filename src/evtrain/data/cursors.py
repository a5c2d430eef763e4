"""Reading a source so that the place in it can be saved and found again."""

import contextlib
import copy
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from evtrain.data.attributes import Attributes, Values
from evtrain.data.batches import Filler
from evtrain.data.combined import END, Composite, Pass, is_one_shot
from evtrain.data.share import Share
from evtrain.data.sources import batch_size_of
from evtrain.device import rng
from evtrain.device.tensors import map_leaves

logger = logging.getLogger("evtrain")

State = dict[str, Any]
Progress = Callable[[int, int], None]  # batches read again, and how many there are to read


@dataclass
class Chance:
    """The global generators, and which of them a source has to share with the step."""

    generators: rng.Generators
    shared: set[str] = field(default_factory=set)  # the step has been seen to draw from them
    used: set[str] = field(default_factory=set)  # the source has, after its first batch
    label: str = "data"
    matters: bool = False  # whether any source could be upset by sharing
    trains: bool = True
    share: Share | None = None
    resumes: bool = False  # the state that is to be loaded is a checkpoint's

    @contextlib.contextmanager
    def noting_draws(self, drawn: set[str], names: Set[str]) -> Iterator[None]:
        before = {name: rng.fingerprint(self.generators[name]) for name in names - drawn}
        yield
        drawn.update(n for n in before if rng.fingerprint(self.generators[n]) != before[n])


class Cursor(Iterator[Any]):
    """One source, for a whole run. `begin` starts each pass over it."""

    @property
    @abstractmethod
    def kind(self) -> Any:
        """Cursors of one kind can load each other's state."""

    @abstractmethod
    def begin(self) -> Self: ...

    @abstractmethod
    def state_dict(self) -> State: ...

    @abstractmethod
    def load(self, state: State, in_pass: bool, progress: Progress) -> None:
        """Go to `state`. It may draw from any generator: the caller puts them right afterwards."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the pass and of any workers."""

    def skip(self, count: int, progress: Progress) -> None:
        for done in range(count):
            progress(done, count)
            next(self, None)
        progress(count, count)


class Replayed(Cursor):
    """Any iterable. Its pass is read again from the random state that the pass began with.

    That would not give the same batches where the step draws from the same generator between
    them. So after its first batch, the source gets such a generator with seeds of its own.
    """

    kind = "replayed"

    def __init__(self, source: Any, chance: Chance, draws_as_it_goes: bool = True) -> None:
        self.passes = 0
        self.calls = 0  # of `next` in this pass, also those that found the end
        self._reopens = not is_one_shot(source)
        self._spent_ahead = 0  # batches of an iterator that are gone, beyond the loaded state
        self._source, self._chance = source, chance
        self._in_memory = isinstance(source, Sequence)
        self._exposed = draws_as_it_goes and not self._in_memory
        chance.matters |= self._exposed
        self._attributes = Attributes(source if chance.trains else None)
        self._iterator: Iterator[Any] | None = None
        self._start: State = {}
        self._first: int | None = None
        self._private: dict[str, tuple[int, int]] = {}  # from which call on, and its seed

    def _open(self) -> Any:
        return iter(self._source)

    def _generators(self) -> rng.Generators:
        if self._in_memory:
            return {}
        return {**self._chance.generators, **rng.data_generators(self._source)}

    def begin(self) -> Self:
        if self._reopens or self._iterator is None:  # an iterator goes on from epoch to epoch
            self.passes += 1
            self._start, self._private = rng.read(self._generators()), {}
            self._attributes.begin_pass()
            self._iterator, self.calls = self._open(), 0
        return self

    def __next__(self) -> Any:
        assert self._iterator is not None
        self.calls += 1
        if self.calls == 1:
            batch = next(self._iterator)
            self._first = _digest(batch)
            return batch
        if not self._exposed:
            return next(self._iterator)
        if self.calls.bit_count() > 1:
            return self._next_apart(self._iterator)
        with self._chance.noting_draws(self._chance.used, self._chance.generators.keys()):
            return self._next_apart(self._iterator)

    def _next_apart(self, iterator: Iterator[Any]) -> Any:
        if not self._chance.shared:
            return next(iterator)
        for name in self._chance.shared - self._private.keys():
            state = rng.fingerprint(self._chance.generators[name])
            seed = rng.derive_seed(state, self._chance.label, self.passes)
            self._private[name] = self.calls, seed
        with rng.forked({name: self._chance.generators[name] for name in self._private}):
            self._seed_private()
            return next(iterator)

    def _seed_private(self) -> None:
        for name, (since, seed) in self._private.items():
            if self.calls >= since and (generator := self._chance.generators.get(name)):
                rng.reseed(generator, name, seed, self.calls)

    def state_dict(self) -> State:
        return {
            "passes": self.passes,
            "calls": self.calls,
            "attributes": self._attributes.state_dict(),
            "start": self._start,
            "first": self._first,
            "private": dict(self._private),
            "batch_size": batch_size_of(self._source),
        }

    def load(self, state: State, in_pass: bool, progress: Progress) -> None:
        then, now = state.get("batch_size"), batch_size_of(self._source)
        if then and now and then != now:  # rounded down for each worker, so that none is missed
            turn = max(1, getattr(self._source, "num_workers", 1))
            state = {**state, "calls": state["calls"] // turn * then // now * turn, "first": None}
        for _ in self.replay(state, in_pass):
            if not self._in_memory:
                progress(self.calls, state["calls"])

    def replay(self, state: State, in_pass: bool) -> Iterator[Any]:
        """Go to `state`, yielding what is read on the way."""
        if not self._reopens and self._iterator is not None and self.calls >= state["calls"]:
            self._spent_ahead = self.calls - state["calls"]
            return
        self.passes, attributes = state["passes"], self._attributes.load(state["attributes"])
        self._start, self._first = state["start"], state["first"]
        self._private = dict(state["private"])
        if in_pass if self._reopens else self.passes:
            yield from self._read_again(state["calls"], state["attributes"]["start"])
        self._attributes.restore(attributes)

    def _read_again(self, calls: int, attributes: Values) -> Iterator[Any]:
        if self._reopens or self._iterator is None:
            self._iterator = None  # its workers go before the new ones come
            rng.restore(self._generators(), self._start)
            self._attributes.restore(attributes)
            self._iterator, self.calls = self._open(), 0
        while self.calls < calls:
            self.calls += 1
            self._seed_private()
            batch = next(self._iterator, END)
            if batch is END:
                self.calls = calls
                return
            if self.calls == 1 and self._first not in (None, _digest(batch)):
                self._report_other_start()
            yield batch

    def _report_other_start(self) -> None:
        logger.warning(
            "The training data does not begin as it did before, so this epoch may repeat "
            "or miss samples. Seed its shuffle, or give the loader a state_dict."
        )

    def skip(self, count: int, progress: Progress) -> None:
        super().skip(max(0, count - self._spent_ahead), progress)

    def close(self) -> None:
        self._attributes.close()
        if self._reopens:
            self._iterator = None


def _digest(batch: Any) -> int:
    """Of a few values of each field. Enough to notice another order."""
    seen: list[Any] = []

    def note(leaf: Any) -> None:
        if isinstance(leaf, int | str):
            seen.append(leaf)
        elif type(leaf) is Tensor and leaf.is_cpu and leaf.layout is torch.strided:
            seen.append(
                None if leaf.is_nested or leaf.is_quantized else leaf.flatten()[:16].tolist()
            )

    map_leaves(batch[:16] if type(batch) is list else batch, note)
    return rng.derive_seed(seen)


class Stateful(Cursor):
    """A source with a `state_dict` and a `load_state_dict` of its own."""

    kind = "stateful"

    def __init__(self, source: Any) -> None:
        self._source = source
        self._iterator: Iterator[Any] = iter(())
        self._begun = self._ended = False

    def begin(self) -> Self:
        self._iterator, self._begun, self._ended = iter(self._source), True, False
        return self

    def __next__(self) -> Any:
        if self._ended or (batch := next(self._iterator, END)) is END:
            self._ended = True
            raise StopIteration
        return batch

    def state_dict(self) -> State:
        own = None
        if self._begun:
            own = self._source.state_dict()
        elif not isinstance(self._source, DataLoader):  # torchdata's would start a pass to answer
            with contextlib.suppress(AttributeError):  # its `__iter__` may make the state
                own = self._source.state_dict()
        return {"begun": self._begun, "ended": self._ended, "own": copy.deepcopy(own)}

    def load(self, state: State, in_pass: bool, progress: Progress) -> None:
        self._begun, self._ended = state["begun"], state["ended"]
        if state["own"] is not None:
            self._source.load_state_dict(copy.deepcopy(state["own"]))
            # torchdata's loader keeps a loaded state for its next `iter`, which has to be this.
            if (in_pass and not self._ended) or isinstance(self._source, DataLoader):
                self._iterator = iter(self._source)

    def close(self) -> None:
        self._iterator = iter(())


class Strided(Cursor):
    """A rank's share of a source that cannot skip: every rank reads all of it."""

    def __init__(self, source: Any, whole: Cursor, share: Share) -> None:
        self._source, self._whole, self._share = source, whole, share
        in_memory = isinstance(source, Sequence)
        self._shuffling = contextlib.nullcontext if in_memory else share.shuffling

    @property
    def kind(self) -> Any:
        return self._whole.kind

    def begin(self) -> Self:
        with self._shuffling():
            self._whole.begin()
        return self

    def __next__(self) -> Any:
        with self._shuffling():
            pick = self._share.pick(self._whole, self._source)
        if pick is None:
            raise StopIteration
        return Filler(pick.item) if pick.is_filler else pick.item

    def state_dict(self) -> State:
        return self._whole.state_dict()

    def load(self, state: State, in_pass: bool, progress: Progress) -> None:
        with self._shuffling():
            self._whole.load(state, in_pass, progress)

    def close(self) -> None:
        self._whole.close()


class Combined(Cursor):
    """A `CombinedLoader` or a `CycleIterator`, with a cursor for each of its sources."""

    def __init__(self, composite: Composite, parts: list[Cursor]) -> None:
        self._composite, self._parts = composite, parts
        self._pass = self._new_pass()

    def _new_pass(self) -> Pass:
        return Pass(self._composite, self._parts, lambda part: part.begin())

    @property
    def kind(self) -> Any:
        return [part.kind for part in self._parts]

    def begin(self) -> Self:
        if not self._composite.endless:
            self._pass = self._new_pass()
        return self

    def __next__(self) -> Any:
        return next(self._pass)

    def state_dict(self) -> State:
        reading = self._pass
        return {
            "count": reading.count,
            "finished": reading.finished,
            "ended": list(reading.ended),
            "open": [iterator is not None for iterator in reading.iterators],
            "parts": [part.state_dict() for part in self._parts],
        }

    def load(self, state: State, in_pass: bool, progress: Progress) -> None:
        reading = self._pass = self._new_pass()
        reading.count, reading.finished = state["count"], state["finished"]
        reading.ended = list(state["ended"])
        for index, part in enumerate(self._parts):
            is_open = (in_pass or self._composite.endless) and state["open"][index]
            part.load(state["parts"][index], is_open, progress)
            reading.iterators[index] = part if is_open else None

    def close(self) -> None:
        for part in self._parts:
            part.close()
