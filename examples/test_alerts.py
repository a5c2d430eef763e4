"""An alert subscriber of your own, and its tests. They need pytest-asyncio and no configuration.

    pytest examples/test_alerts.py

The `harness`, `tiny_trainer` and `tiny_loaders` fixtures come with evtrain.
"""

import asyncio
import statistics
from collections import deque

import pytest

import evtrain as ev

pytestmark = pytest.mark.asyncio


class LossSpike(ev.Event):
    loss: float
    usual: float


class Alerts(ev.Subscriber):
    """Calls `await notify(text)` at a spike or a failure. A third spike in a row stops the run."""

    def __init__(self, notify):
        self.notify = notify
        self.recent = deque(maxlen=20)
        self.spikes_in_a_row = 0

    @ev.on(ev.AfterTrainIter)
    async def watch(self, event):
        if not event.updated:  # part of an accumulation window
            return
        loss = event.metrics["train/loss"]
        if len(self.recent) < 3 or loss <= 3 * (usual := statistics.median(self.recent)):
            self.recent.append(loss)
            self.spikes_in_a_row = 0
            return
        self.spikes_in_a_row += 1
        if self.spikes_in_a_row == 1:
            ev.publish(LossSpike(step=event.step, loss=loss, usual=usual))
            await self.notify(
                f"The loss jumped from {usual:.2g} to {loss:.2g} at step {event.step}"
            )
        elif self.spikes_in_a_row == 3:
            ev.send(ev.Stop(reason="diverged"))

    @ev.on(ev.AfterRun)
    async def report_failure(self, event):
        if event.status == "failed":
            await self.notify(f"The run failed: {event.error}")


@pytest.fixture
def sent():
    """Stands in for a chat or a pager. Async handlers run on the test's own event loop."""
    return asyncio.Queue()


async def test_a_healthy_run_is_left_alone(harness, sent):
    harness.subscribe(Alerts(sent.put))
    await harness.run([2.0, 1.6, 1.9, 1.2, 1.4])  # the events of a whole fit, with no model
    assert sent.empty()
    assert harness.commands == []


async def test_a_passing_spike_is_reported_once(harness, sent):
    harness.subscribe(Alerts(sent.put))
    await harness.run([1, 1, 1, 9, 8, 1])
    assert sent.get_nowait() == "The loss jumped from 1 to 9 at step 4"
    assert sent.empty()
    assert [(spike.step, spike.loss) for spike in harness.recorder.of(LossSpike)] == [(4, 9)]
    assert harness.commands == []


async def test_a_diverging_run_is_stopped(harness, sent):
    harness.subscribe(Alerts(sent.put))
    await harness.run([1, 1, 1, 9, 20, 50, 90, 200])
    assert harness.commands == [ev.Stop(reason="diverged")]
    assert (harness.events[-1].status, harness.events[-1].step) == ("stopped", 6)


async def test_the_harness_raises_what_the_subscriber_raises():
    async def broken(text):
        raise ConnectionError("The pager is down.")

    async with ev.testing.Harness(Alerts(broken)) as harness:
        with pytest.raises(ConnectionError):
            await harness.publish(ev.AfterRun(status="failed", error="Out of memory"))


async def test_a_real_failure_is_reported(tiny_trainer, tiny_loaders, sent):
    @tiny_trainer.hook(ev.AfterTrainIter)
    def fail(event, run):
        raise OSError("The disk is full.")

    tiny_trainer.subscribe(Alerts(sent.put))
    with pytest.raises(OSError, match="disk"):
        await tiny_trainer.afit(*tiny_loaders)
    assert sent.get_nowait() == "The run failed: OSError: The disk is full."
