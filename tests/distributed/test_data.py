"""Which samples each rank gets."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from kit import batches, echo_step, quiet
from ranks import STRATEGIES, logged, mlp, on_ranks, the_same
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)

import evtrain as ev

VALUES = torch.arange(12.0)


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


class Noisy(Dataset):
    """Its noise follows no seed, and its samples say which they are."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, np.random.default_rng().random()


class KnowsItsRank:
    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 12, 2))


class StridesAShuffle:
    def __iter__(self):
        return iter(torch.randperm(12)[torch.distributed.get_rank() :: 2].tolist())


class Record:
    def __init__(self, value):
        self.value = value


class Files(Dataset):
    """Its samples are noise and a label that neighbours share, in which its list does not show."""

    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return self.names[index] + np.random.default_rng().random() / 9, self.names[index] // 6


def values_of(records):
    return torch.tensor([each.value for each in records])


def floors(samples):
    return torch.tensor([int(value) for value, _ in samples])


class ShufflesInPython:
    def __iter__(self):
        left = list(range(12))
        return (left.pop(random.randrange(len(left))) for _ in range(12))


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


SOURCES = {
    "shuffled": lambda rank: DataLoader(VALUES, 2, shuffle=True),
    "workers": lambda rank: DataLoader(VALUES, 2, True, num_workers=1, persistent_workers=True),
    "own generator": lambda rank: DataLoader(VALUES, 2, shuffle=True, generator=seeded(rank)),
    "own sampler": lambda rank: DataLoader(VALUES, 2, sampler=ShufflesInPython()),
    "own loader": lambda rank: OwnLoader(VALUES, 2, shuffle=True),
    "unseeded noise": lambda rank: DataLoader(Noisy(), 2, shuffle=True),
    "combined": lambda rank: ev.CombinedLoader([DataLoader(VALUES, 2, shuffle=True), range(6)]),
    "stride of a shuffle": lambda rank: DataLoader(VALUES, 2, sampler=StridesAShuffle()),
    "sharded": lambda rank: DataLoader(VALUES, 2, sampler=DistributedSampler(VALUES, 2, rank)),
    "list": lambda rank: list(VALUES.split(2)),
    "sharded by a subset": lambda rank: DataLoader(Subset(VALUES, range(rank, 12, 2)), 2),
    "sharded by a sampler": lambda rank: DataLoader(VALUES, 2, sampler=KnowsItsRank()),
    "objects": lambda rank: DataLoader([*map(Record, range(12))], 2, collate_fn=values_of),
    "sharded objects": lambda rank: DataLoader(
        [*map(Record, range(rank, 12, 2))], 2, collate_fn=values_of
    ),
    "sharded noise": lambda rank: DataLoader(Files([*range(rank, 12, 2)]), 2, collate_fn=floors),
    "sharded tensors": lambda rank: DataLoader(TensorDataset(VALUES[rank::2]), 2),
    "sharded list": lambda rank: list(VALUES[rank::2].split(2)),
    "sharded stream": lambda rank: DataLoader(Stream(VALUES[rank::2]), 2),
}


def seen_by(trainer, stage="train"):
    epochs = {}

    def note(event, run):
        batch = run.batch[0] if isinstance(run.batch, list) else run.batch
        epochs.setdefault(run.epoch, []).extend(batch.tolist())

    trainer.hook(ev.BeforeTrainIter if stage == "train" else ev.BeforeValIter)(note)
    return epochs


def noisy_step(model, batch):
    random.random(), torch.rand(())  # as dropout would
    return model.w * 1


def read_all(rank):
    found = {}
    for name, source in SOURCES.items():
        trainer = quiet(noisy_step, max_epochs=2, seed=rank)
        train, val = seen_by(trainer), seen_by(trainer, "val")
        trainer.fit(source(rank), source(rank), num_sanity_val_steps=0)
        found[name] = train, val
    return found


def test_every_epoch_covers_the_data_once_whoever_has_sharded_it():
    first, second = on_ranks(2, read_all)
    for index, name in enumerate(SOURCES):
        for one, other in zip(first[name], second[name], strict=True):
            for epoch in (0, 1):
                assert sorted(one[epoch] + other[epoch]) == VALUES.tolist(), name
        is_reshuffled = first[name][0][0] != first[name][0][1]
        assert is_reshuffled == (index <= list(SOURCES).index("sharded")), name


def new_loaders(size):
    trainer = quiet(echo_step, seed=0)
    seen = seen_by(trainer)
    for epoch in range(3):
        trainer.fit(DataLoader(VALUES, 12 // size, shuffle=True), max_epochs=epoch + 1)
    return seen


def test_a_new_loader_for_each_fit_is_shuffled_as_in_one_process():
    first, second = on_ranks(2, lambda rank: new_loaders(2))
    assert {epoch: first[epoch] + second[epoch] for epoch in first} == new_loaders(1)


def padded(rank):
    class Own(DistributedSampler):
        pass

    class Blocks(DistributedSampler):
        def __iter__(self):
            return iter([0, 1, 2, 3, 4, 0][3 * self.rank :][:3])

    class Exact(DistributedSampler):
        def __iter__(self):
            return iter(range(self.rank, 5, 2))

    class Wrapper:
        def __init__(self, loader):
            self.loader, self.sampler = loader, loader.sampler

        def __iter__(self):
            return iter(self.loader)

    values = torch.arange(1.0, 6)
    sampler, trainer = DistributedSampler(values, 2, rank, shuffle=False), quiet(echo_step)
    loaders = [
        DataLoader(values, sampler=sampler),
        DataLoader(values, batch_sampler=BatchSampler(sampler, 2, drop_last=False)),
        DataLoader(values, sampler=Own(values, 2, rank, shuffle=False)),
        ev.CycleIterator(DataLoader(values, sampler=sampler), 5),
        DataLoader(values, 2, sampler=Blocks(values, 2, rank, shuffle=False)),
        DataLoader(values, sampler=Exact(values, 2, rank, shuffle=False)),
    ]
    with pytest.raises(ev.ConfigurationError, match="Pass the DataLoader itself"):
        trainer.validate(Wrapper(loaders[0]))
    outputs = trainer.predict(loaders, lambda model, x: x)
    return [*trainer.validate(loaders).values()], [torch.cat(each).tolist() for each in outputs]


def test_the_padding_of_a_distributed_sampler_is_not_evaluated():
    assert the_same(on_ranks(2, padded)) == ([3] * 6, [[1, 2, 3, 4, 5]] * 6)


def uneven_streams(rank, strategy):
    def step(model, batch):
        return model(batch.expand(4)).sum() * 0 + batch.mean()

    values = torch.arange(8.0).split([3, 5])[rank % 2]
    trainer = quiet(step, model=mlp(), strategy=strategy, max_epochs=2, num_sanity_val_steps=0)
    val = seen_by(trainer, "val")
    with logged() as messages:
        result = trainer.fit(DataLoader(Stream(values)), DataLoader(Stream(values)))
    return result.step, result.metrics["val/loss"], val[0], messages


@pytest.mark.parametrize(("size", "mean"), [(2, 3.5), (3, 31 / 11)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_training_ends_with_the_shortest_stream_and_validation_reads_all(size, mean, strategy):
    steps, losses, seen, messages = zip(*on_ranks(size, uneven_streams, strategy), strict=True)
    assert (the_same(steps), the_same(losses)) == (6, pytest.approx(mean))
    assert seen[0] + seen[1] == list(range(8))
    assert "data is left on others" in "".join(text for each in messages for text in each)


def short_ends(rank):
    found = {}
    for name, options in {"kept": {}, "dropped": {"drop_last": True}}.items():
        trainer, totals = quiet(echo_step), []
        trainer.hook(ev.BeforeTrain)(lambda event, run, add=totals.append: add(run.total_steps))
        trainer.hook(ev.AfterTrainIter)(lambda event, run: ev.log("again", run.batch.mean()))
        result = trainer.fit(DataLoader(torch.arange(5.0), 2, **options))
        assert result.metrics["train/again_epoch"] == result.metrics["train/loss_epoch"]
        found[name] = totals[0], result.step, result.metrics["train/loss_epoch"]
    overfit = quiet(echo_step, overfit_batches=2, max_epochs=2)
    found["overfit"] = overfit.fit(DataLoader(VALUES, 2), [0]).metrics["val/loss"]
    overfit, data = quiet(echo_step, overfit_batches=1), DataLoader(VALUES, 2, shuffle=True)
    seen = seen_by(overfit)
    for epochs in (1, 2):
        overfit.fit(data, max_epochs=epochs)
        torch.rand(())
    assert seen[0] == seen[1]
    in_turn = ev.CombinedLoader([DataLoader(VALUES[:3]), DataLoader(VALUES[9:])], "sequential")
    overfit = quiet(lambda model, x: echo_step(model, x[0] if x[1] is None else x[1]))
    found["in turn"] = overfit.fit(in_turn, overfit_batches=4).metrics["train/loss_epoch"]
    return found


def test_a_short_last_round_counts_each_sample_once_or_is_dropped_as_asked():
    found = the_same(on_ranks(2, short_ends))
    assert found == {"kept": (2, 2, 2), "dropped": (1, 1, 1.5), "overfit": 3.5, "in turn": 5.5}


def told(rank):
    found, stream = {}, DataLoader(Stream(VALUES[:4]))
    for choice in (True, False):
        trainer = quiet(echo_step, shard_data=choice)
        found[choice] = seen_by(trainer)
        trainer.fit(stream, stream)
    trainer = quiet(echo_step, checkpoint=True, log_dir="run", num_sanity_val_steps=0)
    for verb in (trainer.validate, trainer.predict, trainer.fit):
        with pytest.raises(ev.ConfigurationError, match=r"begins alike.*shard_data=True"):
            verb(stream)
    assert trainer.result.step == 0
    with pytest.raises(ev.ConfigurationError, match=r"validation data .* begins alike"):
        trainer.fit(DataLoader(VALUES, 2), stream, max_epochs=2)
    return found[True][0], found[False][0], trainer.result.checkpoint.name


def test_a_stream_that_all_ranks_have_is_refused_without_loss_of_work_and_can_be_split():
    first, second = on_ranks(2, told)
    assert first == ([0, 2], [0, 1, 2, 3], "step-00000003")
    assert second == ([1, 3], [0, 1, 2, 3], "step-00000003")


class Shuffles(IterableDataset):
    """With the global generator, which differs from rank to rank."""

    def __init__(self, samples, take=slice(None)):
        self.samples, self.take = samples, take

    def __iter__(self):
        return (self.samples[n] for n in torch.randperm(len(self.samples))[self.take])


class UnseededSampler:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(200).tolist())


def idle_step(model, batch):
    return model.w * 1


def overlapping(rank):
    rows = torch.randn(2000, 3, generator=seeded(0))
    tokens = [torch.arange(n, 2 * n) for n in range(1, 200)]
    pad = partial(pad_sequence, batch_first=True)
    sources = [
        DataLoader(Shuffles(rows[:200]), 8),
        DataLoader(Shuffles(rows[:400], slice(rank, None, 2)), 8),
        DataLoader(Shuffles(rows[:200].numpy()), 8, collate_fn=np.stack),
        DataLoader(Shuffles([{"text": f"line {n}", "label": n % 2} for n in range(200)]), 8),
        DataLoader(Shuffles(tokens), 8, collate_fn=pad),
        DataLoader(Shuffles(torch.arange(200).to(torch.uint16)), 8),
        DataLoader(rows, 8, sampler=UnseededSampler()),
        ev.CombinedLoader({"a": DataLoader(rows, 8), "b": [DataLoader(Shuffles(rows[:200]), 8)]}),
    ]
    for source in sources:
        for verb in (quiet(idle_step).fit, quiet(idle_step).validate):
            with pytest.raises(ev.ConfigurationError, match="several ranks the same samples"):
                verb(source)
    with pytest.raises(ev.ConfigurationError, match="begins alike"):
        quiet(idle_step).fit(ev.CombinedLoader([DataLoader(rows), DataLoader(Stream(VALUES))]))

    trainer, long = quiet(idle_step, checkpoint=True, log_dir="run"), DataLoader(Shuffles(rows), 4)
    with pytest.raises(ev.ConfigurationError, match="several ranks the same samples"):
        trainer.fit(long)
    saved = trainer.result.checkpoint.name
    return saved, trainer.fit(long, shard_data=False, max_steps=260).step


def test_a_stream_that_each_rank_shuffles_in_its_own_way_is_refused_without_loss_of_work():
    assert the_same(on_ranks(2, overlapping)) == ("step-00000256", 260)


def unstacked(samples):
    return [each for each, _ in samples], torch.tensor([label for _, label in samples])


def duplicates(rank):
    steps = []
    for kinds in (2, 100, 1000, 10_000):
        drawn = torch.randint(kinds, (1024,), generator=seeded(rank))
        steps.append(quiet(idle_step).fit(DataLoader(Stream(drawn), 64)).step)
    # Neighbours share a label, and so do the ranks. They differ only where it is hard to see.
    pairs = [(torch.tensor([n, n + 1.0]).roll(rank), n) for n in range(64)]
    ragged = [(torch.full((1 + n % 3,), rank), n) for n in range(64)]
    narrow = torch.randn(64, 9, generator=seeded(rank)).to(torch.float8_e4m3fn)
    for samples, collate in (pairs, None), (ragged, unstacked), (narrow, None):
        steps.append(quiet(idle_step).fit(DataLoader(Stream(samples), 4, collate_fn=collate)).step)
    mixed = batches(1, 2, 3) if rank else DataLoader(Stream(VALUES[4:6]))
    return [*steps, quiet(idle_step).fit(mixed).step]


def test_shards_with_duplicates_or_of_different_kinds_are_read():
    assert the_same(on_ranks(2, duplicates)) == [16] * 7 + [2]


class OnlyNoise(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.random.default_rng().random()


def in_doubt(rank):
    def refused(match, data):
        with pytest.raises(ev.ConfigurationError, match=match):
            quiet(echo_step).fit(data)

    images = torch.randn(100, 3, 8, 8, generator=seeded(0))
    split, _ = random_split(images, [80, 20], seeded(rank))
    refused("samples in common", DataLoader(split, 4, shuffle=True))
    refused("samples in common", DataLoader(split, 4, sampler=DistributedSampler(split, 2, rank)))
    refused("samples in common", DataLoader(TensorDataset(images[split.indices]), 4))
    refused("samples in common", DataLoader(Files(split.indices), 4, collate_fn=floors))
    refused(r"not seen to be the same.*shard_data=False", DataLoader(OnlyNoise(), 2))
    own, _ = random_split(images[rank::2], [40, 10], seeded(rank))
    same_start = torch.cat([torch.tensor([-1.0]), VALUES[rank::2]])
    fine = [DataLoader(own, 4), DataLoader(same_start)]
    return [quiet(echo_step).fit(data).step for data in fine]


def test_data_that_overlaps_or_cannot_be_compared_is_refused_and_own_shards_are_read_whole():
    assert the_same(on_ranks(2, in_doubt)) == [10, 7]


class Augmented(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(())


def augmentations(rank):
    found = []
    for options in ({}, {"sampler": DistributedSampler(range(4), 2, rank)}):
        trainer = quiet(echo_step)
        seen = seen_by(trainer)
        trainer.fit(DataLoader(Augmented(), num_workers=1, generator=seeded(0), **options))
        found.append(seen[0])
    return found


def test_no_two_samples_are_augmented_alike():
    for one, other in zip(*on_ranks(2, augmentations), strict=True):
        assert len({*one, *other}) == 4


def nothing(rank):
    with pytest.raises(ev.ConfigurationError, match="validation data is empty"):
        quiet().validate(DataLoader([]))
    with pytest.raises(ev.ConfigurationError, match="batch_size samples for each rank"):
        quiet().fit(DataLoader(VALUES[:3], 2, drop_last=True))
    return quiet().fit(batches(1, 2)).step


def test_empty_data_is_refused_on_every_rank_and_the_job_goes_on():
    assert on_ranks(2, nothing) == [1, 1]
