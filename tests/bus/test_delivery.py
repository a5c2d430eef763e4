import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import WAIT_S, at_step, ones, quiet, record, run_script, script

import evtrain as ev


class Ping(ev.Event):
    number: int = 0


def held_until_the_end(trainer, *types, **options):
    """A subscriber that is stuck in its first event until training is over."""
    over, seen = threading.Event(), []
    trainer.hook(ev.AfterTrain)(lambda event, run: over.set())

    @trainer.on(*types, **options)
    def held(event):
        assert over.wait(WAIT_S)
        seen.append(event)

    return seen


subscriber_specs = st.fixed_dictionaries(
    {
        "capacity": st.integers(1, 12),
        "overflow": st.sampled_from(["spill", "drop_oldest", "block"]),
        "is_async": st.booleans(),
        "types": st.sampled_from([(ev.Event,), (ev.AfterTrainIter,), (Ping, ev.AfterTrainEpoch)]),
        "stalls_at": st.integers(0, 20),
        "fails_at": st.sets(st.integers(0, 30), max_size=3),
    }
)


@settings(max_examples=60)
@given(st.lists(subscriber_specs, min_size=1, max_size=4), st.integers(1, 15), st.integers(1, 3))
def test_each_event_arrives_once_and_in_order_or_is_counted(specs, batch_count, epochs):
    trainer = quiet(max_epochs=epochs)
    published, over = record(trainer), threading.Event()
    trainer.hook(ev.AfterUpdate)(lambda event, run: ev.publish(Ping(number=event.step)))
    trainer.hook(ev.AfterTrain)(lambda event, run: over.set())

    def subscribe(name, capacity, overflow, is_async, types, stalls_at, fails_at):
        seen = []

        def plain(event):
            if len(seen) == stalls_at and overflow != "block":  # which would hold the loop
                assert over.wait(WAIT_S)
            seen.append(event)
            if len(seen) in fails_at:
                raise RuntimeError("planned")

        async def awaited(event):
            await asyncio.to_thread(plain, event)

        handler = awaited if is_async else plain
        handler.__name__ = name
        trainer.on(*types, capacity=capacity, overflow=overflow)(handler)
        return seen

    received = [subscribe(f"s{index}", **spec) for index, spec in enumerate(specs)]
    result = trainer.fit(ones(batch_count))

    assert [e.seq for e in published] == sorted({e.seq for e in published})
    assert result.step == batch_count * epochs
    too_late = result.subscribers["append"].dropped  # reports of failures on `AfterRun` itself
    failed = sum(stats.failed > 0 for stats in result.subscribers.values())
    assert too_late + sum(isinstance(e, ev.SubscriberFailed) for e in published) == failed
    for index, (spec, seen) in enumerate(zip(specs, received, strict=True)):
        due = [event for event in published if isinstance(event, spec["types"])]
        stats, arrived = result.subscribers[f"s{index}"], {event.seq for event in seen}
        assert seen == [event for event in due if event.seq in arrived]
        assert stats.failed == len([n for n in spec["fails_at"] if 0 < n <= len(seen)])
        assert stats.delivered + stats.failed == len(seen)
        missed = [event for event in due if event.seq not in arrived]
        assert stats.dropped == len(missed) + (too_late if ev.Event in spec["types"] else 0)
        assert not missed or spec["overflow"] == "drop_oldest"
        assert all(isinstance(e, Ping) or e.type.endswith(("iter", "update")) for e in missed)


def test_spill_keeps_the_backlog_out_of_memory():
    trainer = quiet()
    seen = held_until_the_end(trainer, Ping, capacity=10)
    alive = []

    @trainer.on(ev.AfterTrainEpoch, critical=True)
    def count(event):
        alive.append(sum(type(each) is Ping for each in gc.get_objects()))
        counted.set()

    counted, arrived = threading.Event(), threading.Event()
    trainer.on(ev.AfterTrainIter)(lambda event: event.step == 2000 and arrived.set())
    trainer.hook(ev.BeforeUpdate)(lambda event, run: ev.publish(Ping(number=event.step)))
    at_step(trainer, 2000, lambda: arrived.wait(WAIT_S))
    trainer.hook(ev.AfterTrainEpoch)(lambda event, run: counted.wait(WAIT_S))
    gc.collect()
    stats = trainer.fit(ones(2000)).subscribers["held"]
    assert [event.number for event in seen] == list(range(2000))
    assert alive[0] <= 11
    assert stats.peak_lag >= 1999


@pytest.mark.parametrize("cause", ["unpicklable", "no disk"])
def test_a_backlog_that_cannot_go_to_disk_is_not_lost(cause, monkeypatch, caplog):
    class Local(Ping):
        pass

    if cause == "no disk":
        monkeypatch.setattr(tempfile, "tempdir", os.devnull)
    cls = Local if cause == "unpicklable" else Ping
    trainer = quiet()
    seen = held_until_the_end(trainer, Ping, capacity=2)
    trainer.hook(ev.BeforeUpdate)(lambda event, run: ev.publish(cls(number=event.step)))
    trainer.fit(ones(50))
    assert [event.number for event in seen] == list(range(50))
    assert caplog.text.count("stays in memory") == 1


def test_drop_oldest_keeps_the_newest_and_says_so(caplog):
    trainer = quiet()
    seen = held_until_the_end(trainer, ev.AfterTrainIter, capacity=5, overflow="drop_oldest")
    arrived = threading.Event()
    trainer.on(ev.AfterTrainIter)(lambda event: event.step == 100 and arrived.set())
    at_step(trainer, 100, lambda: arrived.wait(WAIT_S))
    stats = trainer.fit(ones(100)).subscribers["held"]
    assert [event.step for event in seen[-5:]] == [96, 97, 98, 99, 100]
    assert stats.dropped == 100 - len(seen) >= 94
    assert f"held missed {stats.dropped} events" in caplog.text


async def test_block_holds_the_loop_where_commands_are_served():
    trainer = quiet()
    release, full = threading.Event(), threading.Event()
    trainer.on(ev.AfterTrainIter, capacity=3, overflow="block")(lambda e: release.wait(WAIT_S))
    at_step(trainer, 3, full.set)
    fit = asyncio.create_task(trainer.afit(ones(100)))
    await asyncio.to_thread(full.wait, WAIT_S)
    for _ in range(20):
        assert (await trainer.send(ev.Resume())).step <= 4  # three waiting, one in its hands
    await trainer.send(ev.Stop())
    release.set()
    assert (await fit).step <= 4


@pytest.mark.parametrize("error", [RuntimeError("boom"), SystemExit("boom")])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_failure_is_reported_once_and_training_goes_on(is_async, error, caplog):
    trainer = quiet()
    failures, reported = [], threading.Event()
    trainer.on(ev.SubscriberFailed)(lambda event: (failures.append(event), reported.set()))
    at_step(trainer, 100, lambda: reported.wait(WAIT_S))

    def plain(event):
        if event.step in (3, 50):
            raise error

    async def awaited(event):
        plain(event)

    name = trainer.on(ev.AfterTrainIter)(awaited if is_async else plain).__name__
    result = trainer.fit(ones(100))
    assert (result.status, result.step) == ("finished", 100)
    stats = result.subscribers[name]
    assert (stats.delivered, stats.failed, stats.dropped) == (98, 2, 0)
    assert [(e.subscriber, "raise error" in e.traceback) for e in failures] == [(name, True)]
    assert [r.exc_info[1] for r in caplog.records if r.levelno == logging.ERROR] == [error]


def test_a_handler_that_awaits_a_cancelled_task_counts_as_failed():
    trainer = quiet()

    @trainer.on(ev.AfterTrainIter)
    async def handler(event):
        if event.step == 2:
            raise asyncio.CancelledError

    stats = trainer.fit(ones(5)).subscribers["handler"]
    assert (stats.delivered, stats.failed) == (4, 1)


@pytest.mark.parametrize("fails_on", [ev.AfterTrainIter, ev.AfterTrain, ev.AfterRun])
def test_a_critical_failure_fails_the_run(fails_on):
    trainer = quiet(max_epochs=10**9 if fails_on is ev.AfterTrainIter else 1)
    ends = record(trainer, ev.AfterRun)
    trainer.on(fails_on, critical=True)(lambda event: 1 / 0)
    with pytest.raises(ev.SubscriberError, match="ZeroDivisionError") as raised:
        trainer.fit(ones(3))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert trainer.result.status == "failed"
    assert ends[0].status == ("finished" if fails_on is ev.AfterRun else "failed")


@pytest.mark.parametrize("kind", ["plain", "async", "async that blocks the loop"])
def test_a_stuck_subscriber_is_abandoned_and_the_rest_are_served(kind, caplog):
    trainer = quiet(drain_timeout=1.5)
    release, healthy = threading.Event(), record(trainer)

    async def waits(event):
        await asyncio.Event().wait()

    async def blocks(event):
        release.wait(WAIT_S)

    stuck = {"plain": lambda event: release.wait(WAIT_S), "async": waits}.get(kind, blocks)
    trainer.on(ev.AfterTrainIter)(stuck)
    result = trainer.fit(ones(10))
    release.set()
    stats = result.subscribers[stuck.__name__]
    assert (result.status, stats.abandoned) == ("finished", True)
    assert (stats.delivered, stats.dropped) == (0, 10)
    assert "drain_timeout" in caplog.text
    assert isinstance(healthy[-1], ev.AfterRun)


def test_an_abandoned_critical_subscriber_fails_the_run():
    trainer, release = quiet(drain_timeout=0.1), threading.Event()
    trainer.on(ev.AfterTrainIter, critical=True)(lambda event: release.wait(WAIT_S))
    with pytest.raises(ev.SubscriberError, match="no progress"):
        trainer.fit(ones(2))
    release.set()


def test_a_long_drain_shows_progress_and_outlasts_the_timeout(caplog):
    trainer = quiet(drain_timeout=1.5)

    @trainer.on(ev.AfterTrainIter)
    async def slow(event):
        if "Waiting for slow" not in caplog.text:
            await asyncio.sleep(0.05)

    stats = trainer.fit(ones(400)).subscribers["slow"]
    assert (stats.delivered, stats.abandoned) == (400, False)
    assert "events left" in caplog.text
    assert stats.seconds > 1.5


def test_a_subscriber_class_keeps_one_order_across_plain_and_async_methods():
    class Base(ev.Subscriber):
        capacity = 2

        def __init__(self):
            self.calls, self.threads = [], {}

        def note(self, kind, event):
            self.calls.append((kind, event.iter))
            self.threads.setdefault(kind, set()).add(threading.current_thread())

        @ev.on(ev.BeforeTrainIter)
        def before(self, event):
            raise NotImplementedError

        @ev.on(ev.AfterTrainIter)
        async def after(self, event):
            await asyncio.sleep(0)
            self.note("async", event)

    class Mixed(Base):
        def before(self, event):
            self.note("plain", event)

    mixed = Mixed()
    result = quiet(subscribers=[mixed, Mixed()]).fit(ones(20))
    assert mixed.calls == [call for n in range(20) for call in (("plain", n), ("async", n + 1))]
    assert len({*mixed.threads["plain"], *mixed.threads["async"], threading.current_thread()}) == 3
    assert result.subscribers["Mixed"].delivered == result.subscribers["Mixed#2"].delivered == 40


def test_a_plain_function_that_returns_a_coroutine_is_awaited():
    trainer, seen = quiet(), []

    async def note(step):
        seen.append(step)

    trainer.on(ev.AfterTrainIter)(lambda event: note(event.step))
    trainer.fit(ones(3))
    assert seen == [1, 2, 3]


def test_every_n_steps_thins_steps_and_nothing_else():
    trainer = quiet(accumulate_grad_batches=2)
    seen = record(trainer, ev.AfterTrainIter, ev.BeforeUpdate, ev.AfterRun, every_n_steps=3)
    hooked = []
    trainer.hook(ev.AfterTrainIter, every_n_steps=3)(lambda event, run: hooked.append(event.iter))
    trainer.fit(ones(14))
    assert [(event.type, event.step) for event in seen] == [
        ("before_update", 2),
        ("after_train_iter", 3),
        ("before_update", 5),
        ("after_train_iter", 6),
        ("after_run", 7),
    ]
    assert hooked == [6, 12]


def test_handlers_come_and_go_during_a_run():
    trainer, early, late, once = quiet(), [], [], []
    trainer.on(ev.AfterTrainIter)(early.append)
    at_step(trainer, 2, lambda: trainer.remove(early.append))
    at_step(trainer, 3, lambda: trainer.on(ev.AfterTrainIter)(late.append))

    @trainer.on(ev.AfterTrainIter)
    def leaves(event):
        once.append(event)
        trainer.remove(leaves)

    result = trainer.fit(ones(5))
    trainer.fit(ones(5), max_steps=6)
    steps = [[event.step for event in seen] for seen in (early, late, once)]
    assert steps == [[1, 2], [4, 5, 6], [1]]
    assert result.subscribers["leaves"].dropped == 0
    with pytest.raises(ev.ConfigurationError, match="not one of"):
        trainer.remove(leaves)


def test_user_events_come_from_anywhere_and_carry_the_counters():
    trainer, answered = quiet(), threading.Event()
    seen = record(trainer, Ping, ev.BeforeRun)
    trainer.publish(Ping(number=0))
    at_step(trainer, 1, lambda: ev.publish(Ping(number=1, step=99)))

    def from_a_thread():
        thread = threading.Thread(target=ev.publish, args=[Ping(number=2)])
        thread.start()
        thread.join()
        assert answered.wait(WAIT_S)

    @trainer.on(Ping)
    async def answer(event):
        if event.number == 2:
            ev.publish(Ping(number=3))
            answered.set()

    at_step(trainer, 2, from_a_thread)
    trainer.fit(ones(3))
    assert isinstance(seen[0], ev.BeforeRun)
    assert [(e.number, e.step, e.iter) for e in seen[1:]] == [
        (0, 0, 0),
        (1, 99, 1),
        (2, 2, 2),
        (3, 2, 2),
    ]
    with pytest.raises(ev.EvtrainError, match=r"trainer\.publish"):
        ev.publish(Ping())


def test_nothing_follows_after_run_and_what_tried_is_counted():
    trainer = quiet()
    seen = record(trainer)
    trainer.on(ev.AfterRun)(lambda event: ev.publish(Ping()))
    result = trainer.fit(ones(1))
    assert isinstance(seen[-1], ev.AfterRun)
    assert result.subscribers["append"].dropped == 1


def test_an_event_that_nobody_wants_takes_no_seq():
    def last_seq(*types):
        trainer = quiet()
        seen = record(trainer, ev.AfterRun, *types)
        trainer.fit(ones(10))
        return seen[-1].seq

    assert last_seq(ev.BeforeUpdate) == last_seq() + 10


async def test_flush_drains_in_the_middle_of_a_run():
    trainer, seen = quiet(), []

    @trainer.on(ev.AfterTrainIter, capacity=2)
    async def slow(event):
        await asyncio.sleep(0.001)
        seen.append(event.step)

    at_step(trainer, 30, lambda: trainer.send(ev.Pause()))
    await trainer.flush()  # before a run there is nothing to wait for
    async with trainer.events(ev.CommandApplied) as applied:
        fit = asyncio.create_task(trainer.afit(ones(40)))
        await anext(applied)
    await trainer.flush()
    assert seen == list(range(1, 31))
    assert trainer.hub.get_info("step") == 30
    trainer.send(ev.Resume())
    assert (await fit).step == 40


def test_handlers_can_flush_without_waiting_for_each_other():
    trainer, counts = quiet(), []

    async def reads_the_hub(event):
        await trainer.flush()
        counts.append(len(trainer.hub.get_scalar("train/loss")))

    for _ in range(2):
        trainer.on(ev.AfterTrainEpoch)(reads_the_hub)
    trainer.fit(ones(7))
    assert counts == [7, 7]


async def test_a_stream_is_live_and_ends_with_the_run():
    trainer, steps = quiet(max_epochs=10**9), []
    stream = trainer.events(ev.AfterTrainIter, capacity=3)
    fit = asyncio.create_task(trainer.afit(ones(10)))
    async for event in stream:
        steps.append(event.step)
        if event.step == 25:
            trainer.send(ev.Stop())
    assert steps == list(range(1, (await fit).step + 1))


async def test_a_stream_can_be_read_after_its_run_and_holds_only_that_run():
    trainer = quiet()
    seen, stream = record(trainer), trainer.events(capacity=4)
    trainer.fit(ones(10))
    expected, second = list(seen), trainer.events(ev.BeforeRun)
    trainer.validate(ones(1))
    assert [event async for event in stream] == expected
    assert [event.verb async for event in second] == ["validate"]
    assert stream.stats.delivered == len(expected)


async def test_a_dropped_stream_does_not_hold_the_run():
    trainer = quiet()
    streams = [trainer.events(capacity=1, overflow="block")]
    fit = asyncio.create_task(trainer.afit(ones(10)))
    await anext(streams.pop())
    assert (await fit).step == 10


async def test_streams_and_tickets_end_when_the_run_cannot_begin():
    trainer = quiet()
    stream, ticket = trainer.events(), trainer.send(ev.Pause())
    fit = asyncio.create_task(trainer.afit([]))
    assert [event.status async for event in stream] == ["failed"]
    assert not (await ticket).applied
    with contextlib.suppress(ev.ConfigurationError):
        await fit
    assert (await trainer.afit(ones(2))).step == 2


def test_an_error_in_the_fan_out_fails_the_run_and_does_not_hang_it():
    class Odd(ev.Event):
        def falls_on(self, every_n_steps):
            raise TypeError

    trainer = quiet()
    record(trainer, Odd, every_n_steps=2)
    ends = record(trainer, ev.AfterRun)
    at_step(trainer, 1, lambda: ev.publish(Odd()))
    with pytest.raises(TypeError):
        trainer.fit(ones(3))
    assert [event.status for event in ends] == ["failed"]


def test_what_a_laggard_publishes_still_arrives(caplog):
    trainer = quiet()
    seen = record(trainer, Ping)

    @trainer.on(ev.AfterTrain)
    async def laggard(event):
        while "Waiting for laggard" not in caplog.text:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        ev.publish(Ping(number=1))

    trainer.on(Ping)(lambda event: event.number == 1 and ev.publish(Ping(number=2)))
    trainer.fit(ones(1))
    assert [event.number for event in seen] == [1, 2]


def test_a_flush_that_gives_up_costs_the_slow_subscriber_nothing(caplog):
    trainer = quiet(drain_timeout=1.5)
    seen = held_until_the_end(trainer, ev.AfterTrainIter)
    at_step(trainer, 3, lambda: asyncio.run(trainer.flush()))
    trainer.fit(ones(5))
    assert (len(seen), "flush gave up on held" in caplog.text) == (5, True)


def test_a_removed_handlers_thread_ends_during_the_run():
    trainer, threads = quiet(), queue.SimpleQueue()
    handler = trainer.on(ev.AfterTrainIter)(lambda event: threads.put(threading.current_thread()))

    def remove():
        trainer.remove(handler)
        thread = threads.get(timeout=WAIT_S)
        thread.join(WAIT_S)
        assert not thread.is_alive()

    at_step(trainer, 1, remove)
    assert trainer.fit(ones(3)).subscribers["<lambda>"].delivered == 1


def test_equal_subscribers_are_told_apart_and_stacked_marks_deliver_once():
    @dataclasses.dataclass
    class Counter(ev.Subscriber):
        count: int = 0

        @ev.on(ev.AfterTrainIter, ev.AfterRun)
        @ev.on(ev.AfterTrainIter)
        def note(self, event):
            self.count += 1

    gone, kept = Counter(), Counter()
    trainer = quiet(subscribers=[gone, kept])
    trainer.remove(gone)
    trainer.fit(ones(2))
    assert (gone.count, kept.count) == (0, 3)


def test_ctrl_c_in_the_drain_keeps_the_first_error_and_after_run():
    out, _ = run_script("""
        import logging, os, signal, threading
        from kit import *

        class Impatient(logging.Handler):
            def emit(self, record):
                if record.getMessage().startswith("Waiting for"):
                    logging.root.removeHandler(self)
                    os.kill(os.getpid(), signal.SIGINT)

        logging.root.addHandler(Impatient())
        trainer = quiet()
        ends = record(trainer, ev.AfterRun)
        trainer.on(ev.AfterTrainIter, critical=True)(lambda event: threading.Event().wait())
        at_step(trainer, 3, lambda: 1 / 0)
        try:
            trainer.fit(ones(5))
        except ZeroDivisionError as error:
            print(ends[0].status, trainer.result.subscribers["<lambda>"].dropped, *error.__notes__)
    """)
    assert out == "failed 3 Then, while shutting down: KeyboardInterrupt\n"


def test_a_handler_with_two_intervals_gets_the_steps_of_both_once():
    class Both(ev.Subscriber):
        @ev.on(ev.AfterTrainIter, every_n_steps=2)
        @ev.on(ev.AfterTrainIter, every_n_steps=3)
        def note(self, event):
            subscribed.append(event.step)

    def hook(event, run):
        hooked.append(event.step)

    subscribed, hooked = [], []
    trainer = quiet(subscribers=[Both()])
    for every_n_steps in (2, 3):
        trainer.hook(ev.AfterTrainIter, every_n_steps=every_n_steps)(hook)
    trainer.fit(ones(7))
    assert subscribed == hooked == [2, 3, 4, 6]


def test_a_signals_handler_that_publishes_overtakes_no_event(monkeypatch):
    class Signalled(ev.Event):
        pass

    trainer, clock = quiet(journal=True), time.time
    seen, armed = record(trainer), []

    def interrupted():  # the clock is read between an event's number and its place in the queue
        if armed and threading.current_thread() is threading.main_thread():
            armed.clear()
            signal.raise_signal(signal.SIGUSR2)
        return clock()

    at_step(trainer, 1, lambda: armed.append(True))
    monkeypatch.setattr(time, "time", interrupted)
    before = signal.signal(signal.SIGUSR2, lambda *_: trainer.publish(Signalled()))
    try:
        result = trainer.fit(ones(3))
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert [event.seq for event in seen] == sorted(event.seq for event in seen)
    assert len([*ev.replay(result.log_dir, Signalled)]) == 1


def test_time_that_the_process_is_suspended_is_nobodys_fault():
    program = script("""
        import signal, time
        from kit import *

        def ctrl_z(*arguments):
            time.sleep(0.2)  # for the watchdog and the drain to look, before and after
            signal.raise_signal(signal.SIGSTOP)
            time.sleep(0.2)

        trainer = quiet(drain_timeout=1.5, stall_timeout=1.5)
        stalls = record(trainer, ev.Stalled)
        at_step(trainer, 1, ctrl_z)
        trainer.on(ev.AfterRun)(ctrl_z)
        print(trainer.fit(ones(2)).subscribers["ctrl_z"].delivered, stalls)
    """)
    with subprocess.Popen(**program, stdout=subprocess.PIPE, text=True) as process:
        for _ in range(2):
            os.waitpid(process.pid, os.WUNTRACED)
            time.sleep(1.6)  # the passing of time is what is tested
            process.send_signal(signal.SIGCONT)
        assert process.stdout.read() == "1 []\n"
