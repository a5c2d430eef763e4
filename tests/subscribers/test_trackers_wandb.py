import json
import math
import os
import random
import signal
import struct
import sys
import threading
import time
from pathlib import Path

import PIL.Image
import pytest
import torch
from kit import WAIT_S, at_step, batches, echo_step, files_in, loud, ones, record
from torch.utils.data import DataLoader

import evtrain as ev

os.environ["WANDB_ERROR_REPORTING"] = "false"  # read as W&B is imported

import wandb
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, CHUNK_HEADER = 32768, struct.Struct("<IHB")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("STATS", "META", "MACHINE_INFO"):  # these would probe a cloud's metadata
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))


class Stored:
    """What one `wandb.init` has left for `wandb sync`: a LevelDB log of protobuf records."""

    def __init__(self, path):
        self.id, self.files = path.stem.removeprefix("run-"), path.parent / "files"
        self.records, data, pending = [], path.read_bytes(), b""
        position = 7  # after the file's own header
        while position + CHUNK_HEADER.size <= len(data):
            if BLOCK - position % BLOCK < CHUNK_HEADER.size:
                position += BLOCK - position % BLOCK
            _, length, kind = CHUNK_HEADER.unpack_from(data, position)
            position += CHUNK_HEADER.size + length
            pending += data[position - length : position]
            if kind in (1, 4):  # a whole record, or its last part
                self.records.append(Record.FromString(pending))
                pending = b""
        self.rows = [self._values(history.item) for history in self.of("history")]
        self.config = self._values(item for each in self.of("config") for item in each.update)
        self.summary = self._values(item for each in self.of("summary") for item in each.update)

    def _values(self, items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    def curve(self, name):
        return [(row["trainer/step"], row[name]) for row in self.rows if name in row]


def stored():
    paths = Path("wandb").glob("offline-run-*/*.wandb")
    return [Stored(path) for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns)]


def job(tracker=None, **options):
    options = {"log_dir": "job", "progress_bar_refresh_rate": 0, "max_epochs": 1, **options}
    return loud(echo_step, subscribers=[tracker or ev.WandbLogger("tests")], **options)


def process_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    hooks = sys.exit, sys.excepthook, sys.stdout, sys.stdout.write, sys.stderr, sys.stderr.write
    service = os.environ.get("WANDB_SERVICE")
    threads = {each for each in threading.enumerate() if not each.name.startswith("asyncio_")}
    return handlers, hooks, service, wandb.run, threads, random.getstate()


def test_a_fit_and_a_test_share_one_run_and_leave_no_trace_in_the_process(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "5ec2e7" * 6 + "abcd")
    tracker = ev.WandbLogger("tests", name="first", settings={"quiet": True})
    trainer = job(tracker, hparams={"net": {"width": 8}})
    seen, before = record(trainer, ev.AfterTrainIter), process_state()
    trainer.fit(batches(1, 2), batches(5))
    trainer.test(batches(7))
    assert process_state() == before
    fit, test = stored()
    assert fit.id == test.id == tracker.run_id
    assert fit.curve("train/loss") == [(1, 1), (2, 2)]
    assert (fit.curve("val/loss"), test.curve("test/loss")) == ([(2, 5)], [(2, 7)])
    assert fit.rows[0]["_timestamp"] == seen[0].time
    assert {metric.name: metric.step_metric for metric in fit.of("metric")}["val/loss"] == (
        "trainer/step"
    )
    assert (fit.config["net"], fit.summary["fit_status"]) == ({"width": 8}, "finished")
    assert (fit.of("run")[0].project, fit.of("run")[0].display_name) == ("tests", "first")
    assert not any(b"5ec2e7" in content for content in files_in("job").values())


def test_a_resume_that_goes_back_drops_no_point_and_a_fresh_fit_makes_another_run():
    data = batches(1, 2, 3)
    job(checkpoint=ev.Checkpoint(every_n_steps=1, keep=9)).fit(data)
    job(hparams={"lr": 2}).fit(data, resume="job/checkpoints/step-00000001")
    job(checkpoint=False).fit(data)
    first, resumed, fresh = stored()
    assert first.id == resumed.id != fresh.id
    assert (resumed.curve("train/loss"), resumed.config["lr"]) == ([(2, 2), (3, 3)], 2)


@pytest.mark.parametrize(("status", "code"), [("stopped", 0), ("preempted", 1), ("failed", 1)])
def test_recorded_events_are_enough(status, code):
    tracker = ev.WandbLogger()
    tracker.before_run(ev.BeforeRun())
    for step in range(1, 301):
        metrics = {"a*b": step, "nan": math.nan, "inf": -math.inf}
        tracker.after_train_iter(ev.AfterTrainIter(step=step, time=11, metrics=metrics))
    tracker.after_run(ev.AfterRun(status=status))
    [run] = stored()
    assert run.curve("a*b") == [(step, step) for step in range(1, 301)]
    assert (math.isnan(run.rows[0]["nan"]), run.rows[0]["inf"]) == (True, -math.inf)
    assert (run.summary["fit_status"], run.of("exit")[0].exit_code) == (status, code)
    assert bool(run.of("preempting")) == (status == "preempted")


def test_media_are_stored_at_their_step():
    def log_media():
        ev.log("image", ev.Image(torch.ones(2, 5)))
        ev.log("note", ev.Text("<b>déjà"))
        ev.log("weights", ev.Histogram(torch.arange(2000.0), bins=1001))

    trainer = job()
    at_step(trainer, 2, log_media)
    assert trainer.fit(ones(2)).subscribers["WandbLogger"].error is None
    [run] = stored()
    found = {
        key.rpartition("/")[2]: (row["trainer/step"], value)
        for row in run.rows
        for key, value in row.items()
    }
    with PIL.Image.open(run.files / found["image.path"][1]) as image:
        assert (found["image.path"][0], image.size) == (2, (5, 2))
    assert "<pre>&lt;b&gt;déjà</pre>" in (run.files / found["note.path"][1]).read_text("utf-8")
    counts, edges = found["weights.values"][1], found["weights.bins"][1]
    assert (sum(counts), len(counts), edges[0], edges[-1]) == (2000, 501, 0, 1999)


def test_points_reach_the_disk_while_the_run_is_open():
    tracker = ev.WandbLogger()
    tracker.before_run(ev.BeforeRun())
    deadline = time.monotonic() + 10  # W&B's own interval is 15 s
    try:
        tracker.after_train_iter(ev.AfterTrainIter(step=1, metrics={"on disk": 1}))
        tracker.caught_up()
        [path] = Path("wandb").glob("offline-run-*/*.wandb")
        while b"_timestamp" not in path.read_bytes():  # another process writes, and sends no sign
            assert time.monotonic() < deadline
            time.sleep(0.02)
    finally:
        tracker.after_run(ev.AfterRun())


def test_loader_workers_are_not_forked_while_it_starts(monkeypatch):
    real, starting, stepped, overtaken = wandb.init, threading.Event(), threading.Event(), []

    def init(**options):
        starting.set()
        overtaken.append(stepped.wait(1))
        return real(**options)

    monkeypatch.setattr(wandb, "init", init)
    trainer = job()
    trainer.hook(ev.BeforeRun)(lambda event, run: starting.wait(WAIT_S))
    at_step(trainer, 1, stepped.set)
    trainer.fit(DataLoader(ones(1), num_workers=1, multiprocessing_context="fork"))
    assert (overtaken, stored()[0].curve("train/loss")) == ([False], [(1, 1)])


def test_a_start_that_fails_is_tried_again(monkeypatch):
    trainer, real, errors = job(), wandb.init, [ConnectionError("down")]

    def init(**options):
        if errors:
            raise errors.pop()
        return real(**options)

    monkeypatch.setattr(wandb, "init", init)
    before = process_state()
    assert "down" in trainer.fit(batches(1, 2)).subscribers["WandbLogger"].error
    assert [run.curve("train/loss") for run in stored()] == [[(1, 1), (2, 2)]]
    assert process_state() == before


def test_the_users_run_goes_on_beside_and_after_ours(monkeypatch):
    for name in ("exit", "excepthook"):  # so that what `wandb.init` does to them is undone
        monkeypatch.setattr(sys, name, getattr(sys, name))
    try:
        own = wandb.init(settings={"console": "off"})
        job(ev.WandbLogger(run=own), log_dir="theirs").fit(batches(3))
        job().fit(batches(4))
        own.log({"later": 1})
    finally:
        wandb.teardown()
    runs = {run.id: run for run in stored()}
    theirs = runs.pop(own.id)
    assert (theirs.curve("train/loss"), theirs.rows[-1]["later"]) == ([(1, 3)], 1)
    assert [run.curve("train/loss") for run in runs.values()] == [[(1, 4)]]


def test_a_run_given_by_its_id_is_not_marked_as_ended(monkeypatch):
    real, settings = wandb.init, []

    def init(**options):  # the setting acts on the upload, so offline files do not show it
        run = real(**options)
        settings.append(run.settings)
        return run

    monkeypatch.setattr(wandb, "init", init)
    job(ev.WandbLogger(run="theirs")).fit(ones(1))
    [run] = stored()
    assert (run.id, run.curve("train/loss")) == ("theirs", [(1, 1)])
    assert (settings[0].x_update_finish_state, settings[0].resume) == (False, "allow")


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ev.ConfigurationError, match="a W&B run or its id, got 3"):
        ev.WandbLogger(run=3)
    with pytest.raises(ev.ConfigurationError, match="Did you mean 'entity'"):
        ev.WandbLogger(entiti="me")
