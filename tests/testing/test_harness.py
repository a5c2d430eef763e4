import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kit import batches, echo_step, quiet, record, run_script, sgd

import evtrain as ev
from evtrain.testing import Harness


class Alarm(ev.Event):
    loss: float


class StopOnSpike(ev.Subscriber):
    @ev.on(ev.AfterTrainIter)
    def look(self, event):
        if (loss := event.metrics["train/loss"]) > 5:
            ev.publish(Alarm(loss=loss))

    @ev.on(Alarm)
    async def react(self, event):
        self.outcome = await ev.send(ev.Stop(reason="spike"))


def step_event(step, loss):
    return ev.AfterTrainIter(step=step, metrics={"train/loss": loss})


async def test_publish_drain_and_commands():
    async with Harness(guard := StopOnSpike()) as harness:
        await harness.publish(step_event(1, 1.0))
        assert harness.commands == []
        harness.publish(step_event(2, 9.0))
        await harness.drain()
        assert harness.commands == [ev.Stop(reason="spike")]
        assert guard.outcome == ev.Outcome(status="applied", step=2)
        assert [(e.type, e.seq, e.step) for e in harness.events[1:]] == [
            ("after_train_iter", 2, 2),
            ("alarm", 3, 2),
            ("command_applied", 4, 2),
        ]


async def test_async_handlers_run_on_the_tests_loop(harness):
    loops = []

    @harness.on(ev.AfterRun)
    async def note(event):
        loops.append(asyncio.get_running_loop())

    await harness.publish(ev.AfterRun())
    assert loops == [asyncio.get_running_loop()]


@pytest.mark.parametrize("process", [False, True])
async def test_a_handlers_error_is_raised_as_it_is(harness, process):
    harness.on(ev.AfterTrainIter, process=process)(lambda event: event.metrics["missing"])
    with pytest.raises(KeyError, match="missing"):
        await harness.publish(step_event(1, 1.0))
    await harness.drain()
    with pytest.raises(KeyError, match="missing"):
        await harness.publish(step_event(2, 1.0))


async def test_leaving_raises_what_no_drain_has_and_several_errors_come_as_a_group():
    async def publish_and_leave():
        async with Harness() as harness:
            harness.on(ev.AfterRun)(lambda event: 1 / 0)
            harness.on(ev.AfterRun)(lambda event: [][0])
            harness.publish(ev.AfterRun())

    with pytest.RaisesGroup(ZeroDivisionError, IndexError):
        await publish_and_leave()


async def test_a_stuck_handler_fails_the_drain_and_is_cancelled():
    cancelled = asyncio.Event()
    async with Harness(drain_timeout=2) as harness:

        @harness.on(ev.AfterRun)
        async def stuck(event):
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        with pytest.raises(TimeoutError, match="no progress"):
            await harness.publish(ev.AfterRun())
    await cancelled.wait()
    with pytest.raises(ev.EvtrainError, match="closed"):
        harness.publish(ev.AfterRun())


@pytest.mark.parametrize("stops", [False, True])
async def test_a_scripted_run_is_what_a_real_one_publishes(harness, stops):
    losses = [4, 2, 9 if stops else 3, 1]

    class Epochs:
        rest = iter([losses[:2], losses[2:]])

        def __len__(self):
            return 2

        def __iter__(self):
            return iter(batches(*next(self.rest)))

    trainer = quiet(echo_step, lambda m: sgd(m, 0.1), max_epochs=2, num_sanity_val_steps=0)
    real = record(trainer)
    trainer.hook(ev.AfterTrainIter)(
        lambda e, run: e.metrics["train/loss"] > 5 and ev.send(ev.Stop())
    )
    await trainer.afit(Epochs(), batches(7))
    harness.on(ev.AfterTrainIter)(lambda e: e.metrics["train/loss"] > 5 and ev.send(ev.Stop()))
    await harness.run(losses, val=[7, {"loss": 7}])
    assert [e.model_dump(exclude={"time"}) for e in harness.events] == [
        e.model_dump(exclude={"time"}) for e in real
    ]


def test_a_script_that_does_not_add_up_is_refused():
    with pytest.raises(ev.ConfigurationError, match="3 steps and 2 validations"):
        ev.testing.scripted_run([1, 2, 3], val=[1, 2])


async def test_the_recorder_waits_for_past_and_future_events(tiny_trainer, tiny_loaders, recorder):
    fit = asyncio.create_task(tiny_trainer.afit(*tiny_loaders, max_epochs=5))
    last = await recorder.wait_for(ev.AfterValEpoch, lambda event: event.epoch == 4)
    assert last.metrics["val/acc"] > 0.8
    assert (await fit).checkpoint.exists()
    assert (await recorder.wait_for(ev.AfterTrainIter)).step == 1
    with pytest.raises(TimeoutError, match=r"No matching Stalled .* 40 AfterTrainIter"):
        await recorder.wait_for(ev.Stalled, timeout=0.01)


def test_the_tiny_parts_draw_nothing_and_write_nothing():
    before = torch.get_rng_state()
    trainer, loaders = ev.testing.tiny_trainer(), ev.testing.tiny_loaders(3)
    assert torch.equal(torch.get_rng_state(), before)
    assert (trainer.fit(*loaders).step, list(Path().iterdir())) == (3, [])


def test_the_plugin_works_in_another_project_without_torch():
    Path("test_theirs.py").write_text("""
import asyncio, sys, pytest, evtrain as ev

@pytest.mark.asyncio
async def test_passes(harness):
    await harness.run([3, 2, 1])
    assert len(harness.recorder.of(ev.AfterTrainIter)) == 3 and "torch" not in sys.modules

@pytest.mark.asyncio
async def test_forgets_to_drain(harness):
    harness.on(ev.AfterRun)(lambda event: 1 / 0)
    harness.publish(ev.AfterRun())

@pytest.mark.anyio
async def test_leaves_an_async_handler_behind(harness):
    started = asyncio.Event()

    @harness.on(ev.AfterRun)
    async def late(event):
        started.set()
        await asyncio.Event().wait()

    harness.publish(ev.AfterRun())
    await started.wait()
""")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True)
    assert re.search("3 passed, .*2 errors", done.stdout), done.stdout
    assert "ZeroDivisionError" in done.stdout
    assert "End the test with `await harness.drain()`" in done.stdout


async def test_a_drain_follows_a_long_chain_and_gives_up_on_an_endless_one():
    def chain(harness):
        harness.on(Alarm)(lambda event: event.loss and ev.publish(Alarm(loss=event.loss - 1)))
        return harness

    async with chain(Harness()) as harness:
        await harness.publish(Alarm(loss=40))
        assert len(harness.events) == 41
    with pytest.raises(TimeoutError):
        async with chain(Harness(drain_timeout=0.2)) as harness:
            harness.publish(Alarm(loss=-1))


def test_the_plugin_itself_imports_next_to_nothing():
    out, _ = run_script("import sys, evtrain.testing.plugin; print('pydantic' in sys.modules)")
    assert out == "False\n"
