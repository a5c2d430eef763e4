import json
import math
import os
import random
from pathlib import Path

import PIL.Image
import pytest
import torch
from kit import at_step, batches, echo_step, files_in, loud, ones, record

import evtrain as ev

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # read as MLflow is imported

import mlflow


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """One for all tests, because making its tables takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture(autouse=True)
def client(database, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    return mlflow.MlflowClient()


def job(tracker=None, **options):
    options = {"log_dir": "job", "progress_bar_refresh_rate": 0, "max_epochs": 1, **options}
    return loud(echo_step, subscribers=[tracker or ev.MLflowLogger()], **options)


def runs():
    return mlflow.search_runs(
        experiment_names=[os.environ["MLFLOW_EXPERIMENT_NAME"]],
        order_by=["start_time"],
        output_format="list",
    )


def history(run, name):
    return mlflow.MlflowClient().get_metric_history(run.info.run_id, name)


def curve(run, name):
    return sorted((point.step, point.value) for point in history(run, name))


def test_all_verbs_share_one_run_and_leave_no_trace_in_the_process():
    tracker = ev.MLflowLogger(tags={"team": 1})
    trainer = job(tracker, hparams={"net": {"width": 8}})
    seen, state = record(trainer, ev.AfterTrainIter), random.getstate()
    trainer.validate(batches(4))
    trainer.fit(batches(1, 2), batches(5))
    trainer.fit(batches(1, 2), batches(6), max_epochs=2)
    trainer.test(batches(7))
    [run] = runs()
    assert curve(run, "train/loss") == [(1, 1), (2, 2), (3, 1), (4, 2)]
    assert (curve(run, "val/loss"), curve(run, "test/loss")) == ([(0, 4), (2, 5), (4, 6)], [(4, 7)])
    assert history(run, "train/loss")[0].timestamp == int(seen[0].time * 1000)
    assert (run.data.params, run.data.tags["team"]) == ({"net/width": "8"}, "1")
    assert (run.info.run_id, run.info.run_name) == (tracker.run_id, "job")
    assert run.info.status == "FINISHED"
    assert (mlflow.active_run(), random.getstate()) == (None, state)


def test_a_resume_and_a_test_find_the_run_and_a_fresh_fit_makes_another():
    job(hparams={"lr": 1}).fit(batches(1, 2))
    job(hparams={"lr": 2, "new": 3}, max_epochs=2).fit(batches(1, 2), resume="auto")
    job(hparams={"lr": 9}).test(batches(7))
    job(checkpoint=False).fit(batches(5))
    first, second = runs()
    assert curve(first, "train/loss") == [(1, 1), (2, 2), (3, 1), (4, 2)]
    assert (curve(first, "test/loss"), curve(second, "train/loss")) == ([(0, 7)], [(1, 5)])
    assert (first.data.params, first.data.tags["changed/lr"]) == ({"lr": "1", "new": "3"}, "2")
    assert files_in("job")[Path("mlflow_run_id")].decode().strip() == second.info.run_id


def test_a_resume_outlives_its_deleted_run(client):
    job().fit(ones(1))
    client.delete_run(runs()[0].info.run_id)
    job(max_epochs=2).fit(ones(1), resume="auto")
    assert [curve(run, "train/loss") for run in runs()] == [[(2, 1)]]


@pytest.mark.parametrize(
    ("status", "shown"), [("stopped", "FINISHED"), ("preempted", "KILLED"), ("failed", "FAILED")]
)
def test_recorded_events_are_enough(status, shown):
    tracker = ev.MLflowLogger()
    tracker.before_run(ev.BeforeRun(time=10))
    for step in range(1, 301):
        metrics = {f"m{index}": step for index in range(5)}
        tracker.after_train_iter(ev.AfterTrainIter(step=step, time=11, metrics=metrics))
    tracker.after_run(ev.AfterRun(status=status, time=12))
    [run] = runs()
    assert (run.info.start_time, run.info.end_time) == (10_000, 12_000)
    assert (run.info.status, run.data.tags["fit_status"]) == (shown, status)
    assert curve(run, "m4") == [(step, step) for step in range(1, 301)]


def test_what_mlflow_would_refuse_is_made_to_fit():
    names = ["acc@1", "acc#1", "acc_1", "/a//b/", "../up", ".", "é" * 300, "é" * 301]
    hparams = {f"p{n}": n for n in range(150)} | {"a=b": "x" * 7000}
    trainer = job(hparams=hparams)
    metrics = {name: float(index) for index, name in enumerate(names)}
    metrics |= {"nan": math.nan, "inf": math.inf}
    at_step(trainer, 1, lambda: ev.publish(ev.MetricsLogged(metrics=metrics)))
    assert trainer.fit(ones(1)).subscribers["MLflowLogger"].error is None
    [run] = runs()
    stored = {key: value for key, value in run.data.metrics.items() if "train/" not in key}
    assert (math.isnan(stored.pop("nan")), stored.pop("inf") > 1e308) == (True, True)
    assert (sorted(stored.values()), stored["acc_1"]) == (list(range(len(names))), 2)
    assert (len(run.data.params), max(map(len, run.data.params.values()))) == (151, 6000)


def log_media():
    ev.log("é", ev.Image(torch.ones(2, 5)))
    ev.log("note", ev.Text("déjà"))
    ev.log("weights", ev.Histogram(torch.tensor([0.0, 0, 2]), bins=2))


def test_media_become_artifacts(client):
    trainer = job()
    at_step(trainer, 2, log_media)
    trainer.fit(ones(2))
    folder = Path(client.download_artifacts(runs()[0].info.run_id, "", "."))
    [text], [bins] = folder.glob("texts/**/00000002.txt"), folder.glob("histograms/**/*2.json")
    with PIL.Image.open(next(folder.glob("images/*step?2?*.png"))) as image:
        assert image.size == (5, 2)
    assert text.read_text("utf-8") == "déjà"
    assert json.loads(bins.read_text()) == {"edges": [0, 1, 2], "counts": [2, 1]}


def test_artifacts_that_cannot_be_stored_do_not_hold_up_the_curves(client, tmp_path):
    Path("a file").touch()
    client.create_experiment(tmp_path.name, str(tmp_path / "a file"))
    trainer = job()
    at_step(trainer, 1, log_media)
    assert trainer.fit(ones(2)).subscribers["MLflowLogger"].error
    [run] = runs()
    assert (curve(run, "train/loss"), run.info.status) == ([(1, 1), (2, 1)], "FINISHED")


@pytest.mark.parametrize("method", ["create_run", "log_batch"])
def test_an_outage_loses_nothing(method, monkeypatch, caplog):
    def down(*args, **kwargs):
        raise ConnectionError("down")

    trainer = job()
    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, method, down)
        assert "down" in trainer.fit(batches(1, 2)).subscribers["MLflowLogger"].error
    assert "MLflowLogger ends with its record incomplete" in caplog.text
    trainer.test(batches(7))
    [run] = runs()
    assert (curve(run, "train/loss"), curve(run, "test/loss")) == ([(1, 1), (2, 2)], [(2, 7)])


@pytest.mark.parametrize("passed", [lambda run: run, lambda run: run.info.run_id])
def test_the_users_run_is_left_running(client, tmp_path, passed):
    own = client.create_run(client.create_experiment(tmp_path.name))
    job(ev.MLflowLogger(run=passed(own))).fit(ones(1))
    [run] = runs()
    assert (curve(run, "train/loss"), run.info.status) == ([(1, 1)], "RUNNING")


def test_a_run_of_another_kind_is_refused():
    with pytest.raises(ev.ConfigurationError, match="an MLflow run or its id, got 3"):
        ev.MLflowLogger(run=3)


def test_a_replay_makes_a_run_of_its_own_and_a_test_does_not_hide_a_failure():
    failing = job(max_epochs=2)
    at_step(failing, 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        failing.fit(batches(1, 2))
    job().test(batches(7))
    before = files_in("job")
    ev.replay("job").feed(ev.MLflowLogger())
    assert files_in("job") == before
    assert [(run.info.status, curve(run, "test/loss")) for run in runs()] == [
        ("FAILED", [(0, 7)])
    ] * 2
