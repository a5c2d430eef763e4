"""Going on inside an epoch with batches of another size, in one process."""

import pytest
import torch
from kit import linear_step, quiet
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

import evtrain as ev

VALUES = torch.arange(30.0)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(VALUES)


class Backwards(BatchSampler):
    """Its order depends on its batch size."""

    def __iter__(self):
        return reversed(list(super().__iter__()))


def watched(step=linear_step, **options):
    trainer, seen = quiet(step, max_epochs=1, seed=0, **options), []
    trainer.hook(ev.AfterTrainIter)(lambda event, run: seen.append(run.batch.int().tolist()))
    return trainer, seen


def leg(data, until=None, **options):
    trainer, seen = watched(checkpoint=True, log_dir="run")
    trainer.fit(data, resume="auto", max_steps=until, **options)
    return seen


def flat(batches):
    return [sample for batch in batches for sample in batch]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("sizes", [(4, 7, 7, 3), (1, 8, 9, 2), (5, 3, 4, 4)])
def test_a_resume_goes_on_from_the_same_sample(sizes, workers):
    seen = []
    for size, until in zip(sizes, (1, 2, 3, None), strict=True):
        seen += leg(DataLoader(VALUES, size, shuffle=True, num_workers=workers), until)
    unbroken, expected = watched()
    unbroken.fit(DataLoader(VALUES, 5, shuffle=True, num_workers=workers))
    assert flat(seen) == flat(expected)
    assert tuple(map(len, seen[:4])) == sizes


@pytest.mark.parametrize("resumed", [False, True])
def test_a_smaller_batch_after_a_failed_step_takes_up_that_steps_samples(resumed):
    def step(model, batch):
        if len(batch) == 4 and ev.current_run().step == 2:
            raise MemoryError
        return linear_step(model, batch)

    before = leg(DataLoader(VALUES, 7, shuffle=True), 1) if resumed else []
    trainer, seen = watched(step, log_dir="run")
    with pytest.raises(MemoryError):
        trainer.fit(DataLoader(VALUES, 4, shuffle=True), resume="auto")
    trainer.fit(DataLoader(VALUES, 3, shuffle=True))
    assert sorted(flat(before + seen)) == list(range(30))


@pytest.mark.parametrize(("size", "first"), [(2, 12), (6, 12), (5, 10)])
def test_a_stream_goes_on_from_the_batch_that_holds_its_next_sample(size, first):
    leg(DataLoader(Stream(), 4), 3)
    assert flat(leg(DataLoader(Stream(), size))) == list(range(first, 30))


def test_an_order_that_depends_on_the_batch_size_begins_anew():
    def data(size):
        return DataLoader(VALUES, batch_sampler=Backwards(range(30), size, drop_last=False))

    leg(data(4), 3)
    assert sorted(flat(leg(data(5)))) == list(range(30))


def test_a_sampler_that_gives_another_order_is_refused_and_the_way_out_works():
    leg(DataLoader(VALUES, 4, sampler=range(30)), 3)
    other = DataLoader(VALUES, 4, sampler=range(29, -1, -1))
    with pytest.raises(ev.CheckpointError, match='resume_without="data"'):
        leg(other)
    assert flat(leg(other, resume_without="data")) == list(range(29, -1, -1))


def test_other_batches_may_be_other_augmentation_so_they_are_only_reported(caplog):
    leg(list(VALUES.split(10)), 1)
    assert flat(leg(list((VALUES + 30).split(10)))) == list(range(40, 60))
    assert "does not begin as it did before" in caplog.text


@pytest.mark.parametrize("source", [VALUES, Stream()])
def test_a_batch_size_that_a_hook_sets_is_no_change(source):
    def fit(until):
        data, numbers = DataLoader(source, 2), []
        trainer, seen = watched(checkpoint=True, log_dir="run")
        trainer.hook(ev.BeforeTrainEpoch)(lambda *_: vars(data.batch_sampler).update(batch_size=8))
        trainer.hook(ev.AfterTrainIter)(lambda event, run: numbers.append(event.batch_idx))
        trainer.fit(data, resume="auto", max_steps=until)
        return numbers, flat(seen)

    fit(2)
    assert fit(None) == ([2, 3], list(range(16, 30)))


def test_a_dataset_that_has_grown_within_its_last_batch_begins_the_epoch_anew():
    def fit(size, **options):
        seen = []
        trainer = quiet(lambda m, x: seen.extend(x.tolist()) or m.w * 1, checkpoint=True)
        trainer.fit(DataLoader(range(size), 4, shuffle=True), log_dir="run", **options)
        return seen

    fit(10, max_steps=1)
    assert sorted(fit(11, resume="auto")) == [*range(11)]
