"""The CUDA path's ordering, on a device whose numbers arrive late."""

import math
import threading

import pytest
import torch
from kit import (
    WAIT_S,
    at_step,
    batches,
    classify,
    curve,
    echo_step,
    loader,
    loud,
    network,
    ones,
    quiet,
    record,
    sgd,
)
from late_device import LateDevice
from torch.utils._python_dispatch import TorchDispatchMode

import evtrain as ev


def busy_step(model, batch):
    outputs = classify(model, batch)
    ev.log("bias", model[0].bias[0])
    return {**outputs, "weight": batch[1].sum() + 1, "host": 1.5}


def comparable(events):
    dumps = (event.model_dump(exclude={"time", "seq", "metrics"}) for event in events)
    return [(dump, dict(getattr(e, "metrics", {}))) for dump, e in zip(dumps, events, strict=True)]


@pytest.mark.parametrize("lag", [0, 1, 4, 10**9])
def test_events_are_the_same_and_in_order_however_late_the_numbers(lag):
    def events(device):
        trainer = quiet(busy_step, lambda m: sgd(m, 0.1), network(), max_epochs=2, device=device)
        seen = record(trainer)
        trainer.hook(ev.AfterUpdate)(lambda e, run: ev.log("h", ev.Histogram(run.model[0].weight)))
        trainer.hook(ev.AfterTrainIter)(lambda e, run: ev.log("after", run.model[0].bias[1]))
        trainer.fit(loader(), loader(8))
        assert [event.seq for event in seen] == sorted(event.seq for event in seen)
        return comparable(seen)

    assert events(LateDevice(lag)) == events("cpu")


def test_a_step_makes_one_copy_and_reads_nothing():
    reads, counts, device = [], [], LateDevice(lag=10**9)

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._local_scalar_dense.default:
                reads.append(args)
            return function(*args, **(kwargs or {}))

    data = list(loader(40))
    trainer = loud(busy_step, lambda m: sgd(m, 0.1), network(), device=device, gradient_clip_val=1)
    trainer.hook(ev.AfterTrainIter)(
        lambda event, run: counts.append((device.copies, len(device.waits), len(reads)))
    )
    trainer.hook(ev.BeforeTrainEpoch)(lambda event, run: reads.clear())
    with Reads():
        result = trainer.fit(data, accumulate_grad_batches=2)
        torch.ones(()).item()
    assert counts == [(n, 0, 0) for n in range(1, 11)]
    assert reads  # the spy does see a read
    assert len(curve(result.log_dir, "train/bias")) == 5


def test_events_wait_for_their_numbers_and_need_no_help_from_the_training_thread():
    device, seen = LateDevice(lag=10**9), []
    trainer = quiet(echo_step, device=device)
    begun, arrived = threading.Event(), threading.Event()
    trainer.on(ev.BeforeTrainEpoch)(lambda event: begun.set())
    trainer.on(ev.AfterTrainIter)(
        lambda e: (seen.append(e.metrics["train/loss"]), e.step == 3 and arrived.set())
    )

    def release():
        assert begun.wait(WAIT_S)
        assert seen == []
        device.pass_fences()
        assert arrived.wait(WAIT_S)
        assert (seen, device.waits) == ([5, 6, 7], [])

    at_step(trainer, 3, release)
    assert trainer.fit(batches(5, 6, 7, 8)).step == 4


def test_only_a_hook_that_reads_metrics_waits():
    device, read = LateDevice(lag=10**9), {}
    trainer = quiet(echo_step, device=device)

    @trainer.hook(ev.AfterTrainIter)
    def peek(event, run):
        source = {2: lambda: event.metrics, 4: lambda: run.metrics}.get(event.step, dict)
        read[event.step] = source().get("train/loss"), len(device.waits)

    trainer.fit(batches(5, 6, 7, 8))
    assert read == {1: (None, 0), 2: (6, 1), 3: (None, 1), 4: (8, 2)}


@pytest.mark.parametrize("lag", [2, 10**9])
def test_a_late_nan_names_its_step_and_displaces_no_checkpoint(lag):
    trainer = loud(device=LateDevice(lag), checkpoint=ev.Checkpoint(every_n_steps=4))
    with pytest.raises(ev.NonFiniteLossError, match="in step 6"):
        trainer.fit(batches(1, 1, 1, 1, 1, math.nan, 1, 1, 1, 1))
    assert torch.load(trainer.result.checkpoint / "model.pt")["w"] == -4


def test_a_late_nan_ends_an_endless_epoch():
    with pytest.raises(ev.NonFiniteLossError, match=r"in step 1\."):
        quiet(device=LateDevice()).fit(iter(lambda: torch.tensor([math.nan]), None))


def test_a_failure_with_numbers_in_flight_still_delivers_them():
    trainer = quiet(echo_step, device=LateDevice(lag=10**9))
    seen = record(trainer, ev.AfterTrainIter)
    at_step(trainer, 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(batches(5, 6, 7))
    assert [event.metrics["train/loss"] for event in seen] == [5, 6]


def test_a_tensor_learning_rate_is_read_late_and_as_it_was():
    trainer = quiet(
        optimizer=lambda model: sgd(model, torch.tensor(1.0)),
        scheduler=lambda optimizer, run: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        device=LateDevice(),
    )
    seen = record(trainer, ev.BeforeTrainIter)
    trainer.fit(ones(3))
    assert [event.learning_rates["train/lr"] for event in seen] == [1, 0.5, 0.25]


def test_an_update_waits_for_the_state_that_is_copied_beside_it():
    at_three = threading.Event()

    class Busy(LateDevice):
        def copy_aside(self, pairs):
            fence = super().copy_aside(pairs)
            wait = fence.synchronize
            fence.synchronize = lambda: at_three.wait(WAIT_S) and wait()
            return fence

    def step(model, batch):  # no hook, which would have the copy finished too
        {0: lambda: ev.send(ev.Save()), 2: at_three.set}.get(ev.current_run().step, dict)()
        return model(batch).mean()

    options = {"checkpoint": ev.Checkpoint(keep=2), "device": Busy()}
    trainer = quiet(step, lambda model: sgd(model, momentum=0.5), **options)
    state = torch.load(trainer.fit(ones(3)).checkpoint.with_name("step-00000001") / "state.pt")
    assert state["optimizers"]["default"]["state"][0]["momentum_buffer"] == 1
