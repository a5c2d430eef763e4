"""Subscribers with `process=True`."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from kit import WAIT_S, at_step, is_gone, ones, quiet, record, run_script, script

import evtrain as ev


class Seen(ev.Event):
    pid: int
    of_step: int


def test_a_function_runs_elsewhere_and_can_publish_and_print(capsys):
    trainer = quiet()
    seen = record(trainer, Seen)

    @trainer.on(ev.AfterTrainIter, every_n_steps=2, process=True)
    def elsewhere(event):
        print("é", event.step, event.metrics["train/loss"])
        ev.publish(Seen(pid=os.getpid(), of_step=event.step))

    stats = trainer.fit(ones(600)).subscribers["elsewhere"]
    assert [event.of_step for event in seen] == list(range(2, 601, 2))
    assert seen[0].pid != os.getpid()
    assert seen[0].step >= 2
    assert (stats.delivered, stats.failed, stats.dropped, stats.seconds > 0) == (300, 0, 0, True)
    assert capsys.readouterr().out.startswith("é 2 -1.0\né 4 -3.0\n")


def test_a_class_with_state_and_async_handlers_steers_the_run():
    class Guard(ev.Subscriber):
        process = True

        def __init__(self, patience):
            self.patience = patience

        @ev.on(ev.AfterTrainIter)
        async def count(self, event):
            self.patience -= 1
            if not self.patience:
                outcome = await ev.send(ev.Stop())
                await asyncio.to_thread(Path("outcome").write_text, outcome.status)

    result = quiet(subscribers=[Guard(5)], max_epochs=10**9).fit(ones(100))
    assert (result.status, Path("outcome").read_text()) == ("stopped", "applied")


def test_an_error_is_reported_once_with_its_traceback_and_events_go_on():
    trainer = quiet()
    failures = record(trainer, ev.SubscriberFailed, Seen)

    @trainer.on(ev.AfterTrainIter, process=True)
    def faulty(event):
        if event.step in (3, 4):
            raise KeyError(event.step)

    stats = trainer.fit(ones(100)).subscribers["faulty"]
    assert (stats.delivered, stats.failed, stats.error) == (98, 2, "KeyError: 3")
    (failure,) = failures
    assert "raise KeyError(event.step)" in failure.traceback


@pytest.mark.parametrize(
    ("crash", "how"),
    [(lambda: os._exit(3), "exit status 3"), (lambda: os.kill(os.getpid(), 9), "Killed")],
)
def test_a_crash_is_reported_and_every_event_is_accounted_for(crash, how):
    trainer = quiet()
    failures = record(trainer, ev.SubscriberFailed, Seen)
    trainer.on(ev.AfterTrainIter, process=True)(lambda event: event.step == 3 and crash())
    result = trainer.fit(ones(1000))
    stats = result.subscribers["<lambda>"]
    assert (result.step, stats.delivered + stats.dropped) == (1000, 1000)
    assert [how in failure.error for failure in failures] == [True]


def test_a_critical_crash_fails_the_run():
    trainer = quiet()
    trainer.on(ev.AfterTrainIter, process=True, critical=True)(lambda event: os._exit(1))
    with pytest.raises(ev.SubscriberError, match="its process ended"):
        trainer.fit(ones(3))


def test_a_stuck_one_is_abandoned_and_killed_with_what_it_started():
    trainer, started = quiet(drain_timeout=0.3), threading.Event()
    seen = record(trainer, Seen)
    trainer.on(Seen)(lambda event: started.set())
    at_step(trainer, 2, started.wait)

    @trainer.on(ev.AfterTrainIter, process=True)
    def stuck(event):
        sleeper = subprocess.Popen(["sleep", "1000"])
        ev.publish(Seen(pid=sleeper.pid, of_step=0))
        sleeper.wait()

    stats = trainer.fit(ones(5)).subscribers["stuck"]
    assert (stats.abandoned, stats.dropped, is_gone(seen[0].pid)) == (True, 5, True)


def test_starting_its_process_does_not_count_as_being_stuck():
    trainer = quiet(drain_timeout=2)

    class SlowToLoad(ev.Subscriber):
        process = True

        def __reduce__(self):  # as a heavy import would be
            return type(self), (), True

        def __setstate__(self, state):
            time.sleep(3)

        @ev.on(ev.AfterTrainIter)
        def handle(self, event):
            pass

    trainer.subscribe(SlowToLoad())
    assert trainer.fit(ones(3)).subscribers["SlowToLoad"].delivered == 3


def test_what_cannot_be_pickled_is_refused_when_it_is_added():
    trainer = quiet()
    with pytest.raises(ev.ConfigurationError, match=r"cannot be pickled.*ev\.send"):
        trainer.on(ev.AfterRun, process=True)(lambda event: trainer.send(ev.Stop()))


def test_a_script_without_a_main_guard_and_its_own_event_classes():
    out, err = run_script("""
        import sys
        import evtrain as ev
        from kit import at_step, ones, quiet

        class Ping(ev.Event):
            size: float

        class Pong(ev.Event):
            size: float

        print("script")
        trainer, FACTOR = quiet(), 2
        at_step(trainer, 1, lambda: ev.publish(Ping(size=4)))

        @trainer.on(Ping, process=True)
        def answer(event):
            print(type(event) is Ping, "torch" in sys.modules)
            ev.publish(Pong(size=FACTOR * event.size))

        trainer.on(Pong)(lambda event: print(type(event) is Pong, event.size))
        trainer.fit(ones(2))
    """)
    assert (out, err) == ("script\nTrue False\nTrue 8.0\n", "")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_process_outlives_the_run_and_a_signal_to_all_of_them_loses_nothing(number):
    program = script("""
        import os
        import evtrain as ev
        from kit import quiet
        import torch

        trainer = quiet(max_epochs=10**9)

        @trainer.on(ev.BeforeTrainEpoch, ev.AfterRun, process=True)
        def tell(event):
            if event.type == "after_run" or event.epoch == 0:
                print(getattr(event, "status", os.getpid()))

        trainer.fit(torch.utils.data.DataLoader(torch.ones(10**5), num_workers=1))
    """)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(**program, **pipes, start_new_session=True) as job:
        helper = int(job.stdout.readline())
        if number != signal.SIGKILL:
            os.kill(helper, number)
        job.send_signal(number)
        assert is_gone(helper)
        if number == signal.SIGKILL:
            os.killpg(job.pid, number)  # the loader's worker
        last = {signal.SIGKILL: "", signal.SIGTERM: "preempted\n", signal.SIGINT: "stopped\n"}
        assert job.stdout.read() == last[number]


async def test_it_can_be_added_and_removed_in_the_middle_of_a_run(recorder):
    trainer = quiet(subscribers=[recorder], max_epochs=10**9)
    fit = asyncio.create_task(trainer.afit(ones(1000)))
    await recorder.wait_for(ev.AfterTrainIter)

    @trainer.on(ev.AfterTrainEpoch, process=True)
    def late(event):
        ev.publish(Seen(pid=os.getpid(), of_step=event.step))

    seen = await recorder.wait_for(Seen)
    trainer.remove(late)
    assert await asyncio.to_thread(is_gone, seen.pid)
    trainer.send(ev.Stop())
    assert (await fit).subscribers["late"].error is None


def test_a_handler_can_use_a_pool_of_its_own():
    trainer = quiet()

    @trainer.on(ev.AfterTrainIter, process=True)
    def pooled(event):
        for _ in range(5):
            sleeper = multiprocessing.Process(target=signal.pause)
            sleeper.start()
            sleeper.terminate()  # once, and perhaps before it has begun to run
            sleeper.join()
        with multiprocessing.Pool(2) as pool:
            pool.map(abs, range(10))

    assert trainer.fit(ones(5), drain_timeout=WAIT_S).subscribers["pooled"].delivered == 5


@pytest.mark.parametrize("inward", [True, False])
def test_an_event_that_does_not_survive_json_is_a_failure(inward):
    class Blob(ev.Event, arbitrary_types_allowed=True):
        values: range

    trainer = quiet()
    record(trainer, Blob)
    if inward:
        trainer.publish(Blob(values=range(2)))
    trainer.on(Blob if inward else ev.AfterTrain, process=True, critical=True)(
        lambda event: ev.publish(Blob(values=range(2)))
    )
    with pytest.raises(ev.SubscriberError, match="blob does not survive JSON"):
        trainer.fit(ones(1))


def test_an_error_of_a_class_that_only_the_process_has():
    trainer = quiet()

    @trainer.on(ev.AfterTrainIter, process=True)
    def faulty(event):
        raise type("Private", (Exception,), {})("no")

    stats = trainer.fit(ones(3)).subscribers["faulty"]
    assert (stats.failed, stats.error) == (3, "Private: no")
