import itertools
import math
from collections import namedtuple

import pytest
import torch
from kit import batches, ones, quiet
from torch.utils.data import DataLoader, TensorDataset

import evtrain as ev

EXPECTED = {
    "min_size": [(0, 0), (1, 1)],
    "max_size_cycle": [(0, 0), (1, 1), (0, 2), (1, 3), (0, 4)],
    "max_size": [(0, 0), (1, 1), (None, 2), (None, 3), (None, 4)],
    "sequential": [(0, None), (1, None), *((None, n) for n in range(5))],
}
Pair = namedtuple("Pair", "left right")


class Unsized:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


@pytest.mark.parametrize("mode", EXPECTED)
@pytest.mark.parametrize(
    "source", [range, lambda n: list(range(n)), lambda n: DataLoader(range(n))]
)
@pytest.mark.parametrize(
    "shape", [lambda a, b: [a, b], Pair, lambda a, b: {"a": a, "inner": {"b": b}}]
)
def test_modes_over_sources_of_2_and_5(mode, source, shape):
    loader = ev.CombinedLoader(shape(source(2), source(5)), mode)
    assert list(loader) == list(loader) == [shape(*pair) for pair in EXPECTED[mode]]
    assert (len(loader), type(next(iter(loader)))) == (len(EXPECTED[mode]), type(shape(0, 0)))


@pytest.mark.parametrize("mode", EXPECTED)
def test_sources_need_no_length(mode):
    loader = ev.CombinedLoader((Unsized(2), Unsized(5)), mode)
    assert list(loader) == EXPECTED[mode]
    with pytest.raises(TypeError, match=r"loaders\[0\] has no length"):
        len(loader)


def test_an_inner_list_of_loaders_nests_and_one_of_batches_does_not():
    pairs = [(torch.tensor(1), torch.tensor(2))] * 2
    loader = ev.CombinedLoader({"loaders": [range(2), [DataLoader([7, 8])]], "batches": pairs})
    assert list(loader)[1] == {"loaders": [1, [8]], "batches": (1, 2)}


@pytest.mark.parametrize("mode", EXPECTED)
def test_modes_in_training_and_evaluation(mode):
    def step(model, batch):
        return sum(model(part).mean() for part in batch.values() if part is not None)

    loader = ev.CombinedLoader({"a": ones(2), "b": batches(*[10] * 5)}, mode)
    sums = [(a is not None) + 10 * (b is not None) for a, b in EXPECTED[mode]]
    trainer = quiet(step, max_epochs=2)
    result = trainer.fit(loader, loader)
    assert (result.step, trainer.model.w) == (2 * len(sums), -2 * sum(sums))
    expected = trainer.model.w.item() * sum(sums) / len(sums)
    assert result.metrics["val/loss"] == pytest.approx(expected)
    assert list(trainer.test([loader, loader])) == ["test/0/loss", "test/1/loss"]
    assert len(trainer.predict(loader, step)) == len(sums)


def circular():
    loaders = {}
    loaders["again"] = loaders
    return loaders


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ev.CombinedLoader([range(2)], "minsize"), "Did you mean 'min_size'"),
        (lambda: ev.CombinedLoader({"a": range(2), "b": None}), r"loaders\['b'\].*not NoneType"),
        (lambda: ev.CombinedLoader(None), "not NoneType"),
        (lambda: ev.CombinedLoader({}), "nothing to combine"),
        (lambda: ev.CombinedLoader(circular()), "contain themselves"),
        (lambda: list(ev.CombinedLoader([range(2), []], "max_size_cycle")), r"\[1\]: it is empty"),
        (lambda: list(ev.CycleIterator([], 3)), "it is empty"),
        (lambda: list(ev.CycleIterator(iter([1]), 3)), "only once"),
        (lambda: ev.CycleIterator(None), "not NoneType"),
        (lambda: ev.CycleIterator([1], -1), "must be a count"),
        (lambda: ev.CombinedDataset([range(2), Unsized(2)]), r"datasets\[1\] needs a length"),
        (lambda: ev.CombinedDataset([range(2)], "sequential"), "no mode 'sequential'"),
        (lambda: quiet().fit({"a": ones(1)}), "ev.CombinedLoader"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(ev.ConfigurationError, match=message):
        attempt()


def test_a_cycle_restarts_its_source_and_caches_nothing():
    cycle = ev.CycleIterator(DataLoader(range(10), shuffle=True), 25)
    items = [int(item) for item in cycle]
    assert len(cycle) == len(items) == len(list(cycle)) == 25
    assert sorted(items[:10]) == sorted(items[10:20]) == list(range(10))
    assert items[:10] != items[10:20]


def test_a_cycle_without_a_length_never_ends():
    cycle = ev.CycleIterator(range(3))
    assert cycle.length == cycle.__len__() == math.inf
    assert [*itertools.islice(cycle, 5), next(cycle), next(cycle)] == [0, 1, 2, 0, 1, 2, 0]
    assert len(ev.CombinedLoader([cycle, range(5)])) == 5
    trainer = quiet(max_epochs=2, limit_train_batches=2)
    trainer.fit(ev.CycleIterator(batches(1, 10, 100)))
    assert trainer.model.w == -112


@pytest.mark.parametrize(
    "source",
    [range, lambda n: list(range(n)), torch.arange, lambda n: TensorDataset(torch.arange(n))],
)
@pytest.mark.parametrize("shape", [lambda a, b: [a, b], lambda a, b: {"x": {"a": a}, "b": b}])
def test_a_combined_dataset_over_10_and_20(source, shape):
    short, long = source(10), source(20)
    dataset = ev.CombinedDataset(shape(short, long))
    assert (dataset.min_len, dataset.max_len, len(dataset), len(list(dataset))) == (10, 20, 10, 10)
    assert dataset[-1] == shape(short[9], long[9])
    cycled = ev.CombinedDataset(shape(short, long), "max_size_cycle")
    assert (len(DataLoader(cycled, 5)), cycled[13]) == (4, shape(short[3], long[13]))
