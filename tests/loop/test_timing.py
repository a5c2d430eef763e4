"""The clock is a fake one that only the test moves, so nothing here depends on speed."""

import asyncio
import json
import re
import threading
import time

import pytest
import torch
from kit import WAIT_S, at_step, batches, curve, linear_step, loud, ones, quiet, record
from late_device import LateDevice
from torch.optim import SGD

import evtrain as ev
from evtrain import advice
from evtrain.loop import stopwatch


@pytest.fixture
def spend(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def test_each_second_goes_to_one_phase(spend, capsys):
    class Data:
        def __iter__(self):
            for batch in batches([1, 1], [1, 1, 1], [1], [1, 1]):
                spend(8)
                yield batch

    class Slow(SGD):
        def step(self):
            spend(2)

    class Saved(ev.Hook):
        def state_dict(self):
            spend(0.5 * (ev.current_run().epoch == 1))
            return {}

        def load_state_dict(self, state):
            pass

        @ev.on(ev.BeforeUpdate, ev.AfterValIter)
        def look(self, event, run):
            spend(5)

    def step(model, batch):
        spend(1)
        return {"loss": linear_step(model, batch), "weight": 10 * len(batch)}

    options = {"accumulate_grad_batches": 2, "num_sanity_val_steps": 0, "hooks": [Saved()]}
    result = loud(step, Slow, **options).fit(Data(), ones(1))
    assert result.timing == ev.Timing(
        seconds={
            **{"data": 32, "step": 4, "update": 4, "hooks": 15, "validation": 1},
            **{"checkpoints": 0.5, "subscribers": 0, "paused": 0, "other": 0},
        },
        hooks={"Saved": 15},
        steps_per_second=2 / 56.5,
        samples_per_second=8 / 56.5,
        tokens_per_second=80 / 56.5,
    )
    assert capsys.readouterr().err.endswith(result.summary() + "\n")
    assert result.summary().splitlines() == [
        "56.5 s: 0.04 steps/s, 0.14 samples/s, 1.42 tokens/s",
        "Time: data 57%, step 7%, update 7%, hooks 27%, validation 2%, checkpoints 1%, other 0%",
        "Data took 57% of the time. Give the DataLoader more num_workers, or prepare the samples "
        "beforehand.",
        "The hook Saved took 27% of the time. Give it every_n_steps, or if it only observes, make "
        "it a subscriber with @trainer.on.",
    ]


@pytest.mark.parametrize("device", ["cpu", LateDevice], ids=["cpu", "late"])
def test_a_window_that_is_run_again_counts_once(spend, device):
    def step(model, batch):
        spend(1)
        return {"loss": linear_step(model, batch), "weight": batch.sum()}

    def twice(run, closure):
        closure(), closure(), run.apply()

    device = device if device == "cpu" else device()
    result = quiet(step, update=twice, device=device).fit(batches([3, 4], [5, 8]))
    assert (result.timing.samples_per_second, result.timing.tokens_per_second) == (1, 5)
    assert {*result.metrics} == {"train/loss", "train/loss_epoch", "train/lr"}


@pytest.mark.parametrize("overflow", ["spill", "block"])
def test_a_lagging_subscriber_is_named_and_waiting_for_it_counts(overflow, monkeypatch, capsys):
    monkeypatch.setattr(advice, "_WORTH_ADVICE_S", 0)
    trainer = quiet()

    @trainer.on(ev.AfterTrainIter, overflow=overflow, capacity=2)
    def uploads(event):
        time.sleep(0.05)  # its lag is what is tested

    result = trainer.fit(ones(10))
    assert "subscriber uploads lagged by up to" in result.summary()
    assert (result.timing.steps_per_second <= 20, result.timing.seconds["paused"]) == (True, 0)
    assert ("tokens" in result.summary(), capsys.readouterr().err.count("Time:")) == (False, 0)


def test_a_wait_for_a_single_event_brings_no_advice_to_thin_it(monkeypatch):
    monkeypatch.setattr(advice, "_WORTH_ADVICE_S", 0)
    trainer = quiet()
    trainer.on(ev.AfterRun)(lambda event: time.sleep(0.3))  # as a monitor's leaving does
    assert "every_n_steps" not in trainer.fit(ones(1)).summary()


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


@pytest.mark.parametrize("is_async", [False, True])
def test_a_subscriber_that_holds_the_gil_during_training_is_named(spend, is_async):
    trainer, done = quiet(), threading.Event()
    at_step(trainer, 2, lambda: (done.wait(WAIT_S), spend(1)))

    def computes(event):
        burn(0.3)
        done.set()

    async def computes_too(event):
        computes(event)

    trainer.on(ev.BeforeTrain)(computes_too if is_async else computes)
    trainer.on(ev.AfterRun)(lambda event: computes(event))
    summary = trainer.fit(ones(2)).summary()
    assert re.findall(r"subscriber (\S{8})\S* computed for 0.3 s", summary) == ["computes"]


def test_an_async_subscriber_is_charged_its_own_computing_and_not_the_loops():
    trainer, computed, done = quiet(), asyncio.Event(), threading.Semaphore(0)
    at_step(trainer, 1, lambda: [done.acquire(timeout=WAIT_S) for _ in range(2)])
    waiting = asyncio.Event()

    @trainer.on(ev.BeforeTrain)
    async def waits(event):
        waiting.set()
        await computed.wait()
        done.release()

    @trainer.on(ev.BeforeTrain)
    async def computes(event):
        await waiting.wait()
        burn(0.3)
        computed.set()
        done.release()

    stats = trainer.fit(ones(1)).subscribers
    assert stats["computes"].cpu_seconds >= 0.3 > stats["waits"].cpu_seconds


def test_throughput_is_published_and_drawn(monkeypatch):
    monkeypatch.setattr(stopwatch, "THROUGHPUT_EVERY_S", 0)
    trainer, came = quiet(logger=True), threading.Event()
    seen = record(trainer, ev.Throughput)
    trainer.on(ev.Throughput)(lambda event: came.set())
    at_step(trainer, 1, lambda: came.wait(WAIT_S))
    result = trainer.fit(batches([1, 1, 1]))
    (event,) = seen
    assert event.samples_per_second == pytest.approx(3 * event.steps_per_second)
    assert curve(result.log_dir, "speed/samples_per_second") == [
        (1, pytest.approx(event.samples_per_second))
    ]


@pytest.mark.parametrize(("count", "name", "steps"), [(9, "steps-3-5", 3), (4, "steps-3-4", 2)])
def test_the_profiler_writes_a_trace_of_its_steps(count, name, steps):
    profiler = ev.Profiler(steps=3, skip=2)
    result = quiet(hooks=[profiler], journal=True).fit(ones(count))
    assert profiler.path == result.log_dir / f"{name}.pt.trace.json"
    names = [each["name"] for each in json.loads(profiler.path.read_text())["traceEvents"]]
    assert names.count("Optimizer.step#SGD.step") == steps
    assert not torch.autograd._profiler_enabled()


def test_the_profiler_stops_when_the_run_fails_and_needs_a_folder():
    trainer = quiet(hooks=[ev.Profiler(skip=0, directory="traces")])
    at_step(trainer, 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(ones(9))
    assert not torch.autograd._profiler_enabled()
    with pytest.raises(ev.ConfigurationError, match="no folder"):
        quiet(hooks=[ev.Profiler()]).fit(ones(1))
    with pytest.raises(ev.ConfigurationError, match="Did you mean 'record_shapes'"):
        ev.Profiler(record_shape=True)
