"""Several sources read as one."""

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

from torch.utils.data import Dataset, IterableDataset

from evtrain.data.batches import Filler
from evtrain.data.sources import check_iterable, length_of, set_epoch
from evtrain.errors import ConfigurationError, suggest
from evtrain.values import MAX_NESTING

Mode = Literal["min_size", "max_size_cycle", "max_size", "sequential"]
DatasetMode = Literal["min_size", "max_size_cycle"]

END: Any = object()


class Composite(ABC):
    """A loader made of others. It has no position of its own: each `Pass` over it does."""

    sources: list[Any]
    labels: list[str]
    endless = False  # then it goes on from epoch to epoch, as any iterator does
    own_pass: "Pass"

    @abstractmethod
    def combine(self, reading: "Pass") -> Any:
        """The next batch, or `END`."""

    @abstractmethod
    def split(self, batch: Any) -> list[Any]:
        """Each source's part of a batch."""

    def __iter__(self) -> "Pass":
        return self.own_pass if self.endless else Pass(self, self.sources, iter)

    def __bool__(self) -> bool:  # or Python would ask for a length that there may not be
        return True

    def set_epoch(self, epoch: int) -> None:
        for source in self.sources:
            set_epoch(source, epoch)


class Pass(Iterator[Any]):
    """One reading of a composite. A source is opened only as its first batch is wanted."""

    def __init__(
        self, composite: Composite, sources: Sequence[Any], open: Callable[[Any], Iterator[Any]]
    ) -> None:
        self.count = 0
        self.finished = False
        self.ended = [False] * len(sources)  # at least once
        self.iterators: list[Iterator[Any] | None] = [None] * len(sources)
        self._composite, self._sources, self._open = composite, sources, open
        self._has_own = False  # whether the batch in the making has a part that is no filler

    def __next__(self) -> Any:
        self._has_own = False
        if self.finished or (batch := self._composite.combine(self)) is END:
            self.finished, self.iterators = True, [None] * len(self._sources)
            raise StopIteration
        self.count += 1
        return batch if self._has_own else Filler(batch)

    def pull(self, index: int) -> Any:
        if (iterator := self.iterators[index]) is None:
            iterator = self.iterators[index] = self._open(self._sources[index])
        if (batch := next(iterator, END)) is END:
            self.ended[index], self.iterators[index] = True, None
        elif type(batch) is Filler:
            return batch.batch
        else:
            self._has_own = True
        return batch

    def pull_cycling(self, index: int) -> Any:
        for _ in range(1 if self.iterators[index] is None else 2):
            if (batch := self.pull(index)) is not END:
                return batch
        raise ConfigurationError(
            f"Cannot cycle {self._composite.labels[index]}: it is empty, or it is an iterator, "
            "which can be read only once."
        )


class CycleIterator(Composite):
    """Restarts `source` until `length` items are out, or for ever. Nothing is cached."""

    def __init__(self, source: Iterable[Any], length: float | None = None) -> None:
        self.sources, self.labels = [source], ["the source of CycleIterator"]
        check_iterable(source, "The source of CycleIterator")
        self.length = math.inf if length is None else length
        if self.length != math.inf and (type(length) is not int or length < 0):
            raise ConfigurationError(f"CycleIterator(length={length!r}) must be a count, or None.")
        self.endless, self.own_pass = self.length == math.inf, Pass(self, self.sources, iter)

    def combine(self, reading: Pass) -> Any:
        return reading.pull_cycling(0) if reading.count < self.length else END

    def split(self, batch: Any) -> list[Any]:
        return [batch]

    def __next__(self) -> Any:
        return next(self.own_pass)

    def __len__(self) -> Any:
        """Infinity if endless, which `len` refuses with the `TypeError` of anything unsized."""
        return self.length


class CombinedLoader(Composite):
    """Yields batches in the shape of `loaders`: a mapping or a sequence, nested at will.

    `"min_size"` ends with the shortest, and `"max_size_cycle"` restarts the shorter ones until
    the longest ends. `"max_size"` gives `None` for those that have ended. `"sequential"` reads
    one after another, with `None` for the rest.
    """

    def __init__(self, loaders: Any, mode: Mode = "min_size") -> None:
        _check_mode(mode, get_args(Mode))
        self.loaders, self.mode = loaders, mode
        self._tree = _Tree(loaders, "loaders", is_loader)
        self.sources, self.labels = self._tree.leaves, self._tree.labels
        for source, label in zip(self.sources, self.labels, strict=True):
            check_iterable(source, f"CombinedLoader's {label}")

    def combine(self, reading: Pass) -> Any:
        batches = [END] * len(self.sources)
        for index, ended in enumerate(reading.ended):
            if not ended:
                batches[index] = reading.pull(index)
                if self.mode == "min_size" and batches[index] is END:
                    return END
                if self.mode == "sequential" and batches[index] is not END:
                    break
        if all(reading.ended):
            return END
        for index, batch in enumerate(batches):
            if batch is END:
                cycles = self.mode == "max_size_cycle"
                batches[index] = reading.pull_cycling(index) if cycles else None
        return self._tree.build(iter(batches))

    def split(self, batch: Any) -> list[Any]:
        return [functools.reduce(operator.getitem, path, batch) for path in self._tree.paths]

    def __len__(self) -> Any:
        lengths: list[Any] = [length_of(source) for source in self.sources]
        if None in lengths:
            raise TypeError(f"CombinedLoader's {self.labels[lengths.index(None)]} has no length.")
        if self.mode == "sequential":
            return sum(lengths)
        return min(lengths) if self.mode == "min_size" else max(lengths)


class CombinedDataset(Dataset[Any]):
    """Item `i` is each dataset's item `i`, in the shape of `datasets`.

    Its length is the shortest's. With `"max_size_cycle"` it is the longest's, and others wrap.
    """

    def __init__(self, datasets: Any, mode: DatasetMode = "min_size") -> None:
        _check_mode(mode, get_args(DatasetMode))
        self.datasets, self.mode = datasets, mode
        self._tree = _Tree(datasets, "datasets", lambda each: isinstance(each, Dataset | range))
        for dataset, label in zip(self._tree.leaves, self._tree.labels, strict=True):
            length = length_of(dataset)
            if length is None or isinstance(dataset, IterableDataset | str):
                raise ConfigurationError(
                    f"CombinedDataset's {label} needs a length and items by index, and is "
                    f"{type(dataset).__name__}. Combine streams with CombinedLoader."
                )
            if not length and mode == "max_size_cycle":
                raise ConfigurationError(f"Cannot cycle {label}: it is empty.")

    @property
    def min_len(self) -> int:
        return min(map(len, self._tree.leaves))

    @property
    def max_len(self) -> int:
        return max(map(len, self._tree.leaves))

    def __len__(self) -> int:
        return self.min_len if self.mode == "min_size" else self.max_len

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        return self._tree.build(each[index % len(each)] for each in self._tree.leaves)


def is_loader(value: Any) -> bool:
    """Whether `value` is plainly a source of batches, and so cannot be a batch."""
    wraps_dataset = isinstance(value, Iterable) and hasattr(value, "dataset")
    return wraps_dataset or isinstance(value, IterableDataset | Iterator | Composite | range)


def is_one_shot(source: Any) -> bool:
    return isinstance(source, Iterator) and not isinstance(source, Composite)


def _check_mode(mode: object, known: tuple[str, ...]) -> None:
    if mode not in known:
        raise ConfigurationError(f"There is no mode {mode!r}. {suggest(mode, known)}")


class _Tree:
    """Sources in nested mappings and lists. An inner list with no source in it is a source."""

    def __init__(self, given: Any, name: str, is_source: Callable[[Any], bool]) -> None:
        self.leaves: list[Any] = []
        self.labels: list[str] = []
        self.paths: list[tuple[Any, ...]] = []
        self._name, self._is_source = name, is_source
        self._shape = self._flatten(given, ())

    def _flatten(self, node: Any, path: tuple[Any, ...]) -> Any:
        label, depth = self._name + "".join(f"[{key!r}]" for key in path), len(path)
        nests = isinstance(node, Mapping) or (
            isinstance(node, list | tuple) and (not depth or _holds(node, self._is_source, depth))
        )
        if not nests:
            self.leaves.append(node)
            self.labels.append(label)
            self.paths.append(path)
            return None
        if not node:
            raise ConfigurationError(f"{label} is empty: there is nothing to combine.")
        _check_depth(depth)
        return _map(node, lambda key, child: self._flatten(child, (*path, key)))

    def build(self, leaves: Iterator[Any]) -> Any:
        def fill(_: object, node: Any) -> Any:
            return next(leaves) if node is None else _map(node, fill)

        return fill(None, self._shape)


def _map(node: Any, convert: Callable[[Any, Any], Any]) -> Any:
    if isinstance(node, Mapping):
        return {key: convert(key, child) for key, child in node.items()}
    items = [convert(index, child) for index, child in enumerate(node)]
    return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)


def _holds(node: Any, is_source: Callable[[Any], bool], depth: int) -> bool:
    if not isinstance(node, Mapping | list | tuple):
        return is_source(node)
    _check_depth(depth)
    children = node.values() if isinstance(node, Mapping) else node
    return any(_holds(child, is_source, depth + 1) for child in children)


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ConfigurationError(
            f"The sources are nested more than {MAX_NESTING} levels deep, or contain themselves."
        )
