import functools
import itertools
import multiprocessing
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import (
    Scale,
    adam,
    at_step,
    batches,
    classify,
    echo_step,
    linear_step,
    loader,
    loud,
    network,
    ones,
    quiet,
    record,
    sgd,
)
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, IterableDataset

import evtrain as ev


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(ones(self.count))


class Liar(Stream):
    def __len__(self):
        return 10


def validation_points(trainer, train, **settings):
    seen = record(trainer, ev.AfterValEpoch)
    trainer.fit(train, ones(1), **settings)
    return [event.iter for event in seen if not event.sanity]


def test_the_exact_order_of_events():
    trainer, hooked = quiet(accumulate_grad_batches=2, num_sanity_val_steps=1), []
    seen = record(trainer)
    trainer.hook(ev.Event)(lambda event, run: hooked.append(event.type))
    trainer.fit(ones(2), ones(1))

    def evaluation(stage):
        names = [stage, f"{stage}_epoch", f"{stage}_iter"]
        return [f"before_{name}" for name in names] + [f"after_{name}" for name in names[::-1]]

    assert [(event.type, event.iter, event.step) for event in seen] == [
        ("before_run", 0, 0),
        ("before_train", 0, 0),
        *[(name, 0, 0) for name in evaluation("val")],
        ("before_train_epoch", 0, 0),
        ("before_train_iter", 0, 0),
        ("after_train_iter", 1, 0),
        ("before_train_iter", 1, 0),
        ("before_update", 1, 0),
        ("after_update", 2, 1),
        ("after_train_iter", 2, 1),
        *[(name, 2, 1) for name in evaluation("val")],
        ("after_train_epoch", 2, 1),
        ("after_train", 2, 1),
        ("after_run", 2, 1),
    ]
    assert hooked == [event.type for event in seen]
    iterations = [(e.batch_idx, e.updated) for e in seen if e.type.endswith("train_iter")]
    assert iterations == [(0, False), (0, False), (1, True), (1, True)]
    assert [e.sanity for e in seen if "val" in e.type] == [True] * 6 + [False] * 6
    seen.clear()
    trainer.test(ones(1))
    assert [event.type for event in seen] == ["before_run", *evaluation("test"), "after_run"]


def test_two_optimizers_count_one_step_a_window():
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(1, 1), "b": torch.nn.Linear(1, 1)})
    optimizers = {name: adam(part) for name, part in model.items()}
    trainer = quiet(lambda m, x: m.b(m.a(x)).mean(), optimizers, model, accumulate_grad_batches=4)
    assert validation_points(trainer, ones(80), val_every_n_steps=10) == [40, 80]
    assert trainer.result.step == 20
    assert [next(iter(each.state.values()))["step"] for each in optimizers.values()] == [20, 20]


@pytest.mark.parametrize(("gives", "steps"), [(7, 4), (13, 8)])
def test_a_loader_that_is_wrong_about_its_length(gives, steps):
    trainer = quiet(accumulate_grad_batches=4, max_epochs=2)
    assert validation_points(trainer, Liar(gives)) == [gives, 2 * gives]
    assert trainer.result.step == steps


@pytest.mark.parametrize(
    ("options", "points"),
    [
        ({"max_epochs": 4, "val_every_n_epochs": 2}, [8, 16]),
        ({"max_epochs": 2, "val_every_n_steps": 3}, [3, 6]),
        ({"max_epochs": 3, "val_every_n_steps": 6, "val_every_n_epochs": 1}, [4, 6, 8, 12]),
        ({"max_steps": 6}, [4, 6]),
        ({"max_steps": 8}, [4, 8]),
        ({"max_steps": 7, "val_every_n_steps": 5}, [5]),
        ({"max_epochs": 2, "limit_val_batches": 0}, []),
    ],
)
def test_when_validation_happens(options, points):
    assert validation_points(quiet(), ones(4), **options) == points


@pytest.mark.parametrize(
    ("options", "step", "epoch"),
    [
        ({}, 10, 1),
        ({"max_epochs": 0}, 0, 0),
        ({"max_steps": 25}, 25, 2),
        ({"max_steps": 20}, 20, 2),
        ({"max_steps": 25, "max_epochs": 2}, 20, 2),
        ({"limit_train_batches": 3, "max_epochs": 2}, 6, 2),
        ({"limit_train_batches": 0.5}, 5, 1),
        ({"limit_train_batches": 1.0}, 10, 1),
        ({"limit_train_batches": 1}, 1, 1),
        ({"limit_train_batches": 0.01}, 1, 1),
        ({"limit_train_batches": 0, "max_steps": 5}, 0, 0),
    ],
)
def test_limits(options, step, epoch):
    result = quiet(**options).fit(ones(10))
    assert (result.status, result.step, result.epoch) == ("finished", step, epoch)


@settings(max_examples=80)
@given(
    length=st.integers(1, 9),
    window=st.integers(1, 4),
    first_steps=st.integers(0, 6),
    max_steps=st.none() | st.integers(7, 15),
    every=st.none() | st.integers(1, 5),
    epochs=st.none() | st.integers(1, 2),
)
def test_announced_totals_come_true(length, window, first_steps, max_steps, every, epochs):
    trainer = quiet(
        max_epochs=3,
        accumulate_grad_batches=window,
        val_every_n_steps=every,
        val_every_n_epochs=epochs,
    )
    trainer.fit(ones(length), ones(2), max_steps=first_steps)
    seen = record(trainer)
    trainer.fit(ones(length), ones(2), max_steps=max_steps)
    assert (seen[1].total_steps, seen[1].max_iters) == (seen[-1].step, seen[-1].iter)
    for event in seen:
        if isinstance(event, ev.BeforeTrainEpoch):
            announced, validated = event, 0
        elif isinstance(event, ev.AfterValIter) and event.scheduled:
            validated += 1
        elif isinstance(event, ev.AfterTrainEpoch):
            assert (announced.total_batches, announced.val_batches) == (
                event.total_batches,
                validated,
            )


@pytest.mark.parametrize("max_time", [0.05, timedelta(milliseconds=50), "00:00:00.05"])
def test_max_time_stops_even_a_paused_run_and_is_a_total(max_time):
    trainer = quiet(max_time=max_time)
    trainer.send(ev.Pause())
    assert trainer.fit(ones(3)).status == "stopped"
    assert (trainer.fit(ones(3)).status, trainer.result.step) == ("stopped", 0)
    assert trainer.fit(ones(3), max_time=3600, max_epochs=1).step == 3


def test_a_second_fit_goes_on_counting():
    trainer = quiet(echo_step, max_steps=2)
    data, seen = batches(1, 2, 3, 6), record(trainer, ev.AfterTrainIter)
    assert [trainer.fit(data).step for _ in range(2)] == [2, 2]
    result = trainer.fit(data, max_steps=4)
    assert [(e.batch_idx, e.metrics["train/loss"]) for e in seen] == [
        (0, 1),
        (1, 2),
        (2, 3),
        (3, 6),
    ]
    assert (result.epoch, result.metrics["train/loss_epoch"]) == (1, 3)


def test_other_data_begins_the_epoch_anew():
    trainer = quiet(echo_step)
    trainer.fit(ones(10), max_steps=5)
    result = trainer.fit(batches(2, 4), max_epochs=1)
    assert (result.step, result.metrics["train/loss_epoch"]) == (7, 3)


def test_streams_without_a_length():
    trainer = quiet(max_epochs=2)
    announced = record(trainer, ev.BeforeTrain)
    result = trainer.fit(DataLoader(Stream(3), batch_size=None), Stream(2))
    assert (result.step, result.metrics["val/loss"], announced[0].total_steps) == (6, -6, None)


def test_an_endless_generator_loses_no_batch_between_fits_or_epochs():
    trainer = quiet(echo_step)
    seen = record(trainer, ev.AfterTrainIter)
    endless = (torch.tensor([float(n)]) for n in itertools.count())
    trainer.fit(endless, max_steps=2)
    result = trainer.fit(endless, max_epochs=2, limit_train_batches=3)
    assert [event.metrics["train/loss"] for event in seen] == list(range(6))
    assert result.epoch == 2


def test_a_generator_that_ends_early_ends_the_run_and_says_so(caplog):
    assert quiet(max_steps=10).fit(iter(ones(3))).step == 3
    assert "used up" in caplog.text


def test_fast_dev_run_takes_one_batch_of_each_and_leaves_no_trace():
    trainer = loud(max_epochs=3)
    seen = record(trainer, ev.AfterTrainIter, ev.AfterValIter)
    result = trainer.fit(ones(5), ones(5), fast_dev_run=True)
    assert [event.type for event in seen] == ["after_train_iter", "after_val_iter"]
    assert (result.log_dir, list(Path().iterdir())) == (None, [])
    assert trainer.fit(ones(5)).step == 15


def test_overfit_batches_repeats_and_validates_the_same_batches():
    trainer, seen = quiet(classify, adam, network(), max_epochs=2, num_sanity_val_steps=0), []
    trainer.hook(ev.BeforeTrainIter, ev.BeforeValIter)(
        lambda e, run: seen.append(run.batch[0].tolist())
    )
    trainer.fit(loader(shuffle=True), loader(8), overfit_batches=2)
    assert seen == seen[:2] * 4


def test_sanity_validation_leaves_no_record():
    trainer, before_training = loud(), []
    trainer.hook(ev.BeforeTrainEpoch)(lambda event, run: before_training.extend(run.metrics))
    trainer.fit(ones(2), ones(3))
    assert before_training == []
    assert len(trainer.hub.get_scalar("val/loss")) == 1


def test_a_frozen_batch_norm_stays_frozen_and_an_eval_model_is_woken():
    def modes(model):
        trainer, seen = quiet(classify, adam, model, max_epochs=2), set()
        trainer.hook(ev.BeforeTrainIter, ev.BeforeValIter)(
            lambda e, run: seen.add((run.stage, model[1].training, model[3].training))
        )
        trainer.fit(loader(), loader(8))
        return seen

    frozen = network()
    frozen[1].eval()
    assert modes(frozen) == {("train", False, True), ("val", False, False)}
    assert frozen[1].num_batches_tracked == 0
    assert modes(network().eval()) == {("train", True, True), ("val", False, False)}


def test_fit_trains_under_the_callers_no_grad():
    trainer = quiet()
    with torch.no_grad():
        trainer.fit(ones(2))
    assert trainer.model.w == -2


def rates(scheduler, val=None, **options):
    trainer = quiet(echo_step, scheduler=scheduler, **options)
    seen = record(trainer, ev.BeforeTrainIter)
    trainer.fit(ones(2), val)
    return [event.learning_rates["train/lr"] for event in seen]


def halving(optimizer, run):
    return StepLR(optimizer, 1, 0.5)


def plateau(optimizer, run):
    return ReduceLROnPlateau(optimizer, factor=0.5, patience=0)


def test_schedule_intervals():
    assert rates(halving, max_epochs=2) == [1, 0.5, 0.25, 0.125]
    assert rates(halving, max_epochs=2, accumulate_grad_batches=2) == [1, 1, 0.5, 0.5]
    assert rates(ev.Schedule(halving, "epoch"), max_epochs=2) == [1, 1, 0.5, 0.5]
    assert rates([halving, ev.Schedule(halving, "epoch")], max_epochs=2) == [1, 0.5, 0.125, 0.0625]
    on_plateau = ev.Schedule(plateau, "validation", monitor="val/loss")
    assert rates(on_plateau, ones(1), max_epochs=2, val_every_n_steps=1) == [1, 1, 0.5, 0.25]


def test_an_epoch_schedule_waits_for_a_fresh_validation():
    schedule = ev.Schedule(plateau, "epoch", monitor="val/loss")
    assert rates(schedule, ones(1), max_epochs=6, val_every_n_epochs=2)[::2] == [
        1,
        1,
        1,
        1,
        0.5,
        0.5,
    ]


def test_a_scheduler_factory_knows_total_steps():
    def decay(optimizer, run):
        return LambdaLR(optimizer, lambda done: 1 - done / run.total_steps)

    assert rates(decay, max_epochs=2) == [1, 0.75, 0.5, 0.25]


def test_hooks_run_inline_in_order_and_act_on_the_live_run():
    calls = []

    class Doubling(ev.Hook):
        @ev.on(ev.BeforeTrainIter)
        def double(self, event, run):
            calls.append(("class", threading.current_thread()))
            run.batch = run.batch * 2

    def step(model, batch):
        run = ev.current_run()
        assert (run.model, run.stage, run.rank, run.world_size) == (model, "train", 0, 1)
        return {"loss": linear_step(model, batch), "words": ["a"]}

    trainer = quiet(step, hooks=[Doubling()])

    @trainer.hook(ev.BeforeTrainIter)
    def increment(event, run):
        calls.append(("function", threading.current_thread()))
        run.batch = run.batch + 1

    trainer.hook(ev.AfterTrainIter)(lambda event, run: calls.append(run.outputs["words"]))
    trainer.fit(ones(1))
    here = threading.current_thread()
    assert calls == [("class", here), ("function", here), ["a"]]
    assert trainer.model.w == -3
    with pytest.raises(ev.EvtrainError, match="inside a step or a hook"):
        ev.current_run()


@pytest.mark.parametrize("error", [KeyError("x"), StopIteration(), KeyboardInterrupt()])
@pytest.mark.parametrize("where", [None, ev.BeforeRun, ev.BeforeValIter, ev.AfterRun])
def test_exceptions_leave_fit_unwrapped_after_the_drain(error, where):
    def fail(first, second):
        raise error

    trainer = loud(linear_step if where else fail, val_step=linear_step)
    ends = record(trainer, ev.AfterRun)
    if where:
        trainer.hook(where)(fail)
    with pytest.raises(type(error)) as raised:
        trainer.fit(ones(2), ones(1))
    status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
    assert raised.value is error
    assert [event.status for event in ends] == [trainer.result.status] == [status]
    assert trainer.model.training


async def test_exceptions_leave_afit_unwrapped():
    trainer = quiet()
    at_step(trainer, 1, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await trainer.afit(ones(2))


def test_after_a_failure_the_next_fit_repeats_the_broken_window():
    trainer = quiet(accumulate_grad_batches=2)
    broken = trainer.hook(ev.BeforeTrainIter)(lambda event, run: event.batch_idx == 3 and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(batches(1, 3, 5, 7))
    trainer.remove(broken)
    assert trainer.fit(batches(1, 3, 5, 7)).step == 2
    assert trainer.model.w == -(2 + 6)


@pytest.mark.parametrize("built", [False, True])
def test_fast_dev_run_leaves_the_schedule_where_it_was(built):
    def warm_up(optimizer, run=None):
        return torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=3)

    model = Scale()
    optimizer = sgd(model)
    trainer = quiet(
        model=model, optimizer=optimizer, scheduler=warm_up(optimizer) if built else warm_up
    )
    trainer.fit(ones(4), fast_dev_run=True)
    seen = record(trainer, ev.BeforeTrainIter)
    trainer.fit(ones(4))
    assert [e.learning_rates["train/lr"] for e in seen] == pytest.approx([0.25, 0.5, 0.75, 1])


def test_a_second_fit_discards_nothing_of_a_new_stream_or_one_with_a_cursor():
    class Cursor:
        def __init__(self, start):
            self.numbers = itertools.count(start)

        def __iter__(self):
            return (torch.tensor([float(number)]) for number in self.numbers)

    trainer, first = quiet(echo_step), Cursor(0)
    seen = record(trainer, ev.AfterTrainIter)
    for data, max_steps in ((first, 2), (first, 4), (Cursor(100), 6)):
        trainer.fit(data, max_steps=max_steps)
    assert [event.metrics["train/loss"] for event in seen] == [0, 1, 2, 3, 100, 101]


def test_a_fit_that_ends_inside_an_epoch_leaves_no_worker():
    trainer, data = quiet(classify, adam, network(), max_steps=2), loader(num_workers=2)
    trainer.fit(data)
    assert multiprocessing.active_children() == []


def test_a_fit_with_nothing_to_do_says_so(caplog):
    trainer = quiet()
    trainer.fit(ones(1))
    trainer.fit(ones(1))
    assert caplog.text.count("limits are totals") == 1


def test_optimizer_and_scheduler_classes_serve_as_factories():
    optimizer = functools.partial(torch.optim.SGD, lr=1.0)
    trainer = quiet(optimizer=optimizer, scheduler=torch.optim.lr_scheduler.CosineAnnealingLR)
    seen = record(trainer, ev.AfterTrainIter)
    trainer.fit(ones(3))
    assert [e.learning_rates["train/lr"] for e in seen] == pytest.approx([1, 0.75, 0.25])
