import asyncio
import gzip
import json
import math
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from job import Job
from kit import (
    ROOT,
    at_step,
    batches,
    board,
    curve,
    files_in,
    loud,
    ones,
    quiet,
    record,
    run_script,
    script,
    steps_in,
)

import evtrain as ev
from evtrain.journal import writer

UNRECORDED = (
    ev.BeforeTrainIter,
    ev.BeforeValIter,
    ev.BeforeTestIter,
    ev.BeforeUpdate,
    ev.AfterUpdate,
)


class Remark(ev.Event):
    text: str = ""


def journaled(**options):
    return quiet(**{"journal": True, "log_dir": "run", **options})


def segments(folder="run"):
    return sorted(Path(folder, "journal").iterdir())


def crash(trainer, step):
    at_step(trainer, step, lambda: 1 / 0)
    return trainer


def test_it_is_on_by_default_and_holds_all_but_the_fleeting_events():
    trainer = loud(progress_bar_refresh_rate=0, max_epochs=2, hparams={"lr": 0.1})
    seen = record(trainer)
    at_step(trainer, 2, lambda: ev.publish(Remark(text="é\n\u2028")))
    at_step(trainer, 3, lambda: ev.log("note", ev.Text("<b>")))
    trainer.fit(batches(1, 2), ones(1))
    trainer.test(ones(2))
    recorded = [event for event in seen if not isinstance(event, UNRECORDED)]
    assert {Remark, ev.MediaLogged, ev.CheckpointSaved, ev.AfterTestIter} < {*map(type, recorded)}
    assert list(ev.replay(trainer.log_dir)) == recorded


def test_the_files_are_json_lines_under_a_header():
    journaled().fit(ones(2))
    header, *lines = map(json.loads, segments()[0].read_text().splitlines())
    assert (header["type"], header["format_version"]) == ("journal", 1)
    assert [line["type"] for line in lines] == [event.type for event in ev.replay("run")]
    # The first BeforeTrainIter, for the hub, takes a number. Nobody listens to the others.
    assert [line["seq"] for line in lines] == [1, 2, 3, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("options", [{"journal": False}, {"fast_dev_run": True}])
def test_it_can_be_off(options):
    journaled(**options).fit(ones(2))
    assert files_in(".") == {}
    with pytest.raises(ev.JournalError, match="run has no journal"):
        ev.replay("run")


async def test_replay_filters_and_is_also_async():
    await journaled().afit(ones(5))
    replay = ev.replay("run", ev.AfterTrainIter)
    events = [event async for event in replay]
    assert (steps_in(events), events) == ([1, 2, 3, 4, 5], list(replay))
    assert list(ev.replay("run", ev.AfterTrainIter, since=events[2].seq)) == events[3:]
    with pytest.raises(ev.ConfigurationError, match="BeforeUpdate is not in the journal"):
        ev.replay("run", ev.BeforeUpdate)
    with pytest.raises(ev.ConfigurationError, match="since must be"):
        ev.replay("run", since=-1)


def test_closed_segments_are_compressed_and_a_million_steps_fit_in_150_mb():
    def step(model, batch):
        return {"loss": model(batch).mean(), **{name: random.random() for name in "abc"}}

    journaled(step=step).fit(batches(*np.random.default_rng(0).random(16_000)))
    closed, current = segments()
    assert (closed.name, current.name) == ("000001.jsonl.gz", "000002.jsonl")
    assert closed.stat().st_size / gzip.decompress(closed.read_bytes()).count(b"\n") < 150
    assert steps_in(ev.replay("run")) == list(range(1, 16_001))


def test_since_finds_its_place_among_many_segments(monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 1000)
    trainer = journaled(checkpoint=True, max_epochs=12)  # each save flushes
    trainer.fit(ones(3))
    events = list(ev.replay("run"))
    assert len(segments()) > 5
    for index, event in enumerate(events):
        assert list(ev.replay("run", since=event.seq)) == events[index + 1 :]


def test_a_kill_and_a_resume_show_each_step_once_and_seq_keeps_rising():
    program = script("""
        import os, sys, threading
        import evtrain as ev
        from kit import at_step, ones, quiet
        checkpoint = ev.Checkpoint(every_n_steps=10)
        trainer = quiet(journal=True, log_dir="run", checkpoint=checkpoint)
        if sys.argv[1:]:
            import asyncio
            saved = threading.Event()
            trainer.on(ev.CheckpointSaved)(lambda event: saved.set())
            at_step(trainer, 15, lambda: (saved.wait(), asyncio.run(trainer.flush())))

            @trainer.hook(ev.AfterTrainIter)
            def die(event, run):
                if event.step == 19:
                    print(event.seq, flush=True)
                    os.kill(os.getpid(), 9)
        trainer.fit(ones(25), resume="auto")
    """)
    killed = subprocess.run([*program["args"], "die"], env=program["env"], capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    with segments()[-1].open("ab") as file:
        file.write(b'{"type":"after_train_iter","se')
    assert steps_in(ev.replay("run"))[:15] == list(range(1, 16))

    subprocess.run(**program, check=True)
    events = list(ev.replay("run"))
    assert steps_in(events) == list(range(1, 26))
    assert [event.seq for event in events] == sorted({event.seq for event in events})
    assert [e.seq for e in events if isinstance(e, ev.BeforeRun)][1] > int(killed.stdout)

    recorder = ev.testing.Recorder()
    ev.replay("run").feed(recorder)
    assert [event.status for event in recorder.of(ev.AfterRun)] == ["failed", "finished"]


def story(folder):
    kinds = ev.AfterTrainIter, ev.AfterValIter, ev.AfterValEpoch, ev.AfterTrainEpoch
    return [
        (e.type, e.epoch, e.iter, dict(e.metrics))
        for e in ev.replay(folder, *kinds)
        if getattr(e, "complete", True)
    ]


@pytest.mark.parametrize("scenario", ["plain", "accumulation", "validation by steps"])
@pytest.mark.parametrize(
    "fails_at", [ev.AfterTrainIter, ev.AfterValEpoch, ev.AfterTrainEpoch, ev.BeforeTrainEpoch]
)
def test_wherever_a_run_failed_its_journal_reads_as_an_unbroken_one(scenario, fails_at):
    def job(folder):
        return Job(scenario, folder, journal=True, checkpoint=ev.Checkpoint(every_n_steps=2))

    job("whole").fit()
    broken = job("broken")
    broken.trainer.hook(fails_at)(lambda event, run: event.iter >= 15 and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        broken.fit()
    job("broken").fit(resume="auto")
    assert story("broken") == story("whole")


def test_a_clean_stop_loses_nothing_when_the_run_goes_on():
    first = journaled(checkpoint=True, max_steps=3)
    first.hook(ev.AfterTrain)(lambda event, run: ev.log("farewell", ev.Text("bye")))
    first.fit(ones(5))
    journaled().test(ones(1))
    before = list(ev.replay("run"))
    journaled(checkpoint=True).fit(ones(5), resume="auto")
    after = list(ev.replay("run"))
    assert (after[: len(before)], steps_in(after)) == (before, [1, 2, 3, 4, 5])


def test_the_journal_follows_the_branch_that_was_resumed():
    def fit(steps, **options):
        checkpoint = ev.Checkpoint(every_n_steps=2, keep=None)
        journaled(checkpoint=checkpoint, max_steps=steps).fit(ones(10), **options)
        return steps_in(ev.replay("run"))

    assert fit(6) == [1, 2, 3, 4, 5, 6]
    shutil.copytree("run/checkpoints/step-00000006", "kept")
    original = list(ev.replay("run", ev.AfterTrainIter))
    assert fit(3, resume="run/checkpoints/step-00000002") == [1, 2, 3]
    assert fit(8, resume="kept") == [1, 2, 3, 4, 5, 6, 7, 8]
    assert list(ev.replay("run", ev.AfterTrainIter))[:6] == original


def test_a_fresh_fit_replaces_the_training_and_a_refused_one_changes_nothing():
    journaled().fit(ones(5))
    journaled(checkpoint=True).fit(ones(2))
    assert steps_in(ev.replay("run")) == [1, 2]
    before = files_in("run")
    with pytest.raises(ev.EvtrainError, match="checkpoint"):
        journaled(checkpoint=True).fit(ones(2))
    assert files_in("run") == before


def test_a_window_that_failed_is_not_shown_twice():
    trainer = journaled(accumulate_grad_batches=3)
    once = [ZeroDivisionError()]

    @trainer.hook(ev.BeforeUpdate)
    def fail(event, run):
        if run.step == 1 and once:
            raise once.pop()

    with pytest.raises(ZeroDivisionError):
        trainer.fit(ones(6))
    trainer.fit(ones(6))
    assert [event.iter for event in ev.replay("run", ev.AfterTrainIter)] == [1, 2, 3, 4, 5, 6]


def test_tensorboard_and_the_hub_are_rebuilt_from_it():
    def job():
        options = {"logger": True, "hparams": {"width": 8}, "log_every_n_steps": 2}
        return Job("plain", "run", journal=True, **options)

    with pytest.raises(ZeroDivisionError):
        crash(job().trainer, 15).fit(job().train, job().val)
    job().fit(resume="auto").trainer.test(job().val)
    shutil.move("run", "moved")
    logger, hub, table = ev.TensorBoardLogger("rebuilt"), ev.MessageHub(), ev.CSVLogger()
    assert ev.replay("moved").feed(logger, hub, table)["MessageHub"].delivered > 30
    tags = [tag for tag in board("moved").Tags()["tensors"] if not tag.startswith("_")]
    assert {"train/lr", "train/loss_epoch", "val/acc", "test/acc"} < {*tags}
    for tag in tags:
        assert curve(logger.log_dir, tag) == curve("moved", tag)
    assert (logger.log_dir / "hparams.yaml").read_text() == "width: 8\n"
    assert hub.get_scalar("train/lr").current() == pytest.approx(curve("moved", "train/lr")[-1][1])
    assert Path("moved/metrics.csv").exists()


def test_a_subscriber_that_fails_on_a_replay_raises():
    class Faulty(ev.Subscriber):
        @ev.on(ev.AfterTrainIter)
        async def divide(self, event):
            return 1 / 0

    journaled().fit(ones(2))
    with pytest.raises(ev.SubscriberError, match="Faulty failed: ZeroDivisionError"):
        ev.replay("run").feed(Faulty())


def test_users_events_are_recorded_whatever_their_fields_and_read_without_their_class():
    class Odd(ev.Event):
        anything: Any
        size: float = pydantic.Field(alias="Size")
        secret: pydantic.SecretStr

    trainer = journaled()
    trainer.publish(Odd(anything=np.arange(2), Size=math.inf, secret="hunter2"))
    assert trainer.fit(ones(1)).subscribers["Journal"].error is None
    (odd,) = ev.replay("run", Odd)
    assert (odd.anything, odd.size) == ([0, 1], math.inf)
    assert b"hunter2" not in segments()[0].read_bytes()
    out, _ = run_script("""
        import sys, evtrain as ev
        (event,) = ev.replay("run", ev.UnknownEvent)
        print(event.type, event.anything, "torch" in sys.modules)
    """)
    assert out == "odd [0, 1] False\n"


RESAVED = {
    "a BOM": lambda data: b"\xef\xbb\xbf" + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "no last line end": lambda data: data.rstrip(),
    "blank lines": lambda data: data.replace(b"\n", b"\n\n"),
    "zeros after a power cut": lambda data: data + bytes(100),
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_file_as_people_save_it_reads_the_same(how):
    journaled(checkpoint=True).fit(ones(3))
    clean, (path,) = list(ev.replay("run")), segments()
    path.write_bytes(RESAVED[how](path.read_bytes()))
    assert list(ev.replay("run")) == clean
    journaled(checkpoint=True, max_epochs=2).fit(ones(3), resume="auto")
    assert list(ev.replay("run"))[: len(clean)] == clean


@settings(max_examples=40)
@given(st.data())
def test_cut_at_any_byte_it_reads_up_to_there_and_can_be_added_to(data):
    shutil.rmtree("run", ignore_errors=True)
    journaled().fit(ones(3))
    whole, (path,) = list(ev.replay("run")), segments()
    cut = path.read_bytes()[: data.draw(st.integers(0, 1200))]
    path.write_bytes(cut)
    kept = list(ev.replay("run"))
    assert kept == whole[: len(kept)]
    assert len(kept) >= cut.count(b"\n") - 1
    journaled().test(ones(1))
    events = list(ev.replay("run"))
    assert (events[: len(kept)], events[len(kept)].verb) == (kept, "test")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (b'"format_version":1', b'"format_version":2', "format version 2.*Upgrade"),
        (b'"verb":"fit","after', b'"after', "does not begin with a journal's header"),
        (b'{"type":"before_train",', b"{{", r"Line 3 of .*000001.jsonl is not an event"),
    ],
)
def test_damage_is_named(old, new, complaint):
    journaled().fit(ones(1))
    segments()[0].write_bytes(segments()[0].read_bytes().replace(old, new))
    with pytest.raises(ev.JournalError, match=complaint):
        list(ev.replay("run"))


def test_a_newer_journal_is_not_written_to_and_a_cut_archive_is_named():
    trainer = journaled()
    trainer.fit(ones(50))
    trainer.test(ones(1))
    archive, current = segments()
    archive.write_bytes(archive.read_bytes()[:-20])
    with pytest.raises(ev.JournalError, match=r"000001\.jsonl\.gz is damaged"):
        list(ev.replay("run"))
    current.write_bytes(current.read_bytes().replace(b'_version":1', b'_version":2'))
    before = files_in("run")
    with pytest.raises(ev.JournalError, match="Upgrade evtrain"):
        journaled().fit(ones(1))
    assert files_in("run") == before


def test_version_1_stays_readable():
    events = list(ev.replay(ROOT / "tests/fixtures/journal-1"))
    assert steps_in(events) == [1, 2, 3, 4, 5, 6]
    assert [e.status for e in events if isinstance(e, ev.AfterRun)] == ["failed", "finished"]
    assert [e.type for e in events if isinstance(e, ev.UnknownEvent)] == ["fixture_note"]
    assert [e.text for e in events if isinstance(e, ev.MediaLogged)] == ["héllo"]
    last = [event for event in events if isinstance(event, ev.AfterTrainIter)][-1]
    assert (last.metrics, last.learning_rates) == ({"train/loss": -5.0}, {"train/lr": 1.0})


# trainer.events(since=)


@pytest.mark.parametrize("paused", [False, True])
async def test_a_stream_replays_and_goes_live_with_no_gap_or_repeat(paused, recorder):
    trainer = journaled(subscribers=[recorder], max_epochs=10**6)
    fit = asyncio.create_task(trainer.afit(ones(1000)))
    seen = await recorder.wait_for(ev.AfterTrainIter, lambda event: event.step == 200)
    if paused:
        await trainer.send(ev.Pause())
    streams = [trainer.events(since=0), trainer.events(ev.AfterTrainIter, since=seen.seq)]
    assert (await anext(streams[1])).step == 201
    trainer.send(ev.Resume())
    at_least = recorder.events[-1].step + 500
    await recorder.wait_for(ev.AfterTrainIter, lambda event: event.step >= at_least)
    trainer.send(ev.Stop())
    streamed = [event async for event in streams[0]]
    result = await fit  # a stream may get `AfterRun` before the journal has written it
    assert streamed == list(ev.replay("run"))
    assert [event.step async for event in streams[1]] == list(range(202, result.step + 1))


async def test_a_stream_made_before_a_resume_has_the_earlier_steps_once():
    with pytest.raises(ZeroDivisionError):
        await crash(journaled(checkpoint=True, max_epochs=3), 5).afit(ones(3))
    trainer = journaled(checkpoint=True, max_epochs=3)
    stream = trainer.events(ev.AfterTrainIter, since=0)
    fit = asyncio.create_task(trainer.afit(ones(3), resume="auto"))
    assert [event.step async for event in stream] == list(range(1, 10))
    await fit


async def test_a_stream_after_the_run_ends_with_the_journal_unless_another_begins():
    trainer = journaled()
    await trainer.afit(ones(2))
    assert [event async for event in trainer.events(since=0)] == list(ev.replay("run"))
    stream = trainer.events(ev.AfterTrainIter, since=0)
    fit = asyncio.create_task(trainer.afit(ones(2), max_epochs=2))
    assert [event.step async for event in stream] == [1, 2, 3, 4]
    await fit


async def test_since_needs_the_journal():
    with pytest.raises(ev.ConfigurationError, match="journal, which is switched off"):
        quiet().events(since=0)
    trainer = journaled()
    stream = trainer.events(since=0)
    await trainer.afit(ones(1), journal=False)
    with pytest.raises(ev.ConfigurationError, match="journal, which is switched off"):
        await anext(stream)


async def test_a_read_that_times_out_skips_nothing():
    await journaled(checkpoint=True).afit(ones(3))
    trainer = journaled(checkpoint=True, max_epochs=2)
    stream = trainer.events(ev.AfterTrainIter, since=0)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(stream), 0.01)
    await trainer.afit(ones(3), resume="auto")
    await trainer.afit(ones(3), fast_dev_run=True)
    assert [event.step async for event in stream] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("room_again_at", [25, None])
def test_a_full_disk_leaves_no_hole(room_again_at):
    out, _ = run_script(f"""
        import asyncio, resource, signal
        import evtrain as ev
        from evtrain.journal import writer
        from kit import at_step, ones, quiet, steps_in

        def limit(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        writer.SEGMENT_BYTES = 1000
        trainer = quiet(journal=True, log_dir="run")
        trainer.hook(ev.AfterTrainIter)(lambda event, run: asyncio.run(trainer.flush()))
        at_step(trainer, 5, lambda: limit(0))
        at_step(trainer, {room_again_at}, lambda: limit(resource.RLIM_INFINITY))
        print(trainer.fit(ones(30)).subscribers["Journal"].error)
        limit(resource.RLIM_INFINITY)
        trainer.fit(ones(30), max_epochs=2)
        print(steps_in(ev.replay("run")) == list(range(1, 61)))
    """)
    assert out == "OSError: [Errno 27] File too large\nTrue\n"


def test_what_a_step_publishes_shows_once_after_a_resume():
    def step(model, batch):
        ev.publish(Remark())
        return model(batch).mean()

    with pytest.raises(ZeroDivisionError):
        crash(journaled(step=step, checkpoint=True, max_epochs=2), 3).fit(ones(2))
    journaled(step=step, checkpoint=True, max_epochs=2).fit(ones(2), resume="auto")
    assert [event.step for event in ev.replay("run", Remark)] == [0, 1, 2, 3]


def test_a_tracker_gets_whole_verbs_from_a_part_of_a_replay_and_when_it_joins_late():
    def steps(path):
        return [line.partition(",")[0] for line in Path(path).read_text().splitlines()[1:]]

    trainer = journaled()
    at_step(trainer, 2, lambda: trainer.subscribe(ev.CSVLogger("late.csv")))
    trainer.fit(ones(4))
    second = list(ev.replay("run", ev.AfterTrainIter))[1]
    ev.replay("run", ev.AfterTrainIter).feed(ev.CSVLogger("fed.csv"))
    ev.replay("run", ev.AfterTrainIter, since=second.seq).feed(ev.CSVLogger("fed.csv"))
    assert (steps("late.csv"), steps("fed.csv")) == (["3", "4", "4"], ["1", "2", "3", "4"])


def test_a_missing_segment_is_named_and_the_common_fields_keep_their_types():
    trainer = journaled(hparams={"path": os.fsdecode(b"caf\xe9")})
    for _ in range(3):
        trainer.test(ones(1))
    assert next(iter(ev.replay("run"))).hparams == {"path": r"caf\udce9"}
    segments()[1].unlink()
    with pytest.raises(ev.JournalError, match=r"after .*000001\.jsonl\.gz is missing"):
        list(ev.replay("run"))
    with pytest.raises(ev.ConfigurationError, match="Every event has the field 'rank'"):
        pydantic.create_model("Spectrum", __base__=ev.Event, rank=float)
