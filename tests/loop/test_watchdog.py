import asyncio
import threading

from kit import WAIT_S, at_step, ones, quiet, record

import evtrain as ev


def test_each_stall_is_published_once_with_the_training_threads_stack(caplog):
    trainer, reported = quiet(stall_timeout=0.3), threading.Semaphore(0)
    stalls = []

    @trainer.on(ev.Stalled)
    def note(event):
        if "in stuck_reading_data" in event.stack:  # a busy machine may stall it elsewhere too
            stalls.append(event)
            reported.release()

    def stuck_reading_data():
        reported.acquire(timeout=WAIT_S)
        assert not reported.acquire(timeout=0.1)

    at_step(trainer, 2, stuck_reading_data)
    at_step(trainer, 4, stuck_reading_data)
    assert trainer.fit(ones(5)).status == "finished"
    assert [(e.step, e.seconds >= 0.3) for e in stalls] == [(2, True), (4, True)]
    assert "in stuck_reading_data" in caplog.text


async def test_a_pause_and_a_drain_are_no_stalls():
    trainer = quiet(stall_timeout=1)
    stalls = record(trainer, ev.Stalled)
    at_step(trainer, 1, lambda: ev.send(ev.Pause()))

    @trainer.on(ev.CommandApplied)
    async def dawdle(event):
        await asyncio.sleep(1.5)  # the passing of time is what is tested
        if isinstance(event.command, ev.Pause):
            ev.send(ev.Resume())

    assert ((await trainer.afit(ones(3))).step, stalls) == (3, [])


def test_a_full_mailbox_that_holds_the_loop_is_a_stall():
    trainer, stalled = quiet(stall_timeout=0.2), threading.Event()
    trainer.on(ev.Stalled)(lambda event: stalled.set())
    trainer.on(ev.AfterTrainIter, capacity=1, overflow="block")(lambda e: stalled.wait(WAIT_S))
    trainer.fit(ones(5))
    assert stalled.is_set()
