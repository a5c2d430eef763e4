"""`evtrain fit`, `validate`, `test`, `config`, `runs` and `inspect`."""

import itertools
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from kit import cli, curve, files_in
from omegaconf import OmegaConf
from typer.testing import CliRunner

import evtrain as ev
from evtrain.cli import app

YAML = """\
lr: 0.1
width: 8
token: ${oc.env:JOB_SECRET}
data:
  train: {_target_: kit.loader, shuffle: true}
  val: {_target_: kit.loader, size: 8}
  test: ${.val}
model:
  _target_: torch.nn.Sequential
  _args_:
    - {_target_: torch.nn.Linear, in_features: 4, out_features: "${width}"}
    - {_target_: torch.nn.Dropout}
    - {_target_: torch.nn.Linear, in_features: "${width}", out_features: 3}
trainer:
  optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: "${lr}"}
  scheduler: {_target_: torch.optim.lr_scheduler.ExponentialLR, _partial_: true, gamma: 0.9}
  step: kit.classify
  max_epochs: 2
  device: cpu
"""

PYTHON = """\
import torch
from beside import make_data
from evtrain import LazyCall as L, Trainer

def step(model, batch):
    return model(batch).square().mean()

rate = 0.1
model = L(torch.nn.Linear)(in_features=2, out_features=1)
optimizer = L(torch.optim.Adam)(params=L(torch.nn.Module.parameters)(self=model), lr=rate)
trainer = L(Trainer)(model=model, optimizer=optimizer, step=step, max_epochs=2)
train = L(make_data)()
"""


@pytest.fixture(autouse=True)
def job(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("JOB_SECRET", "hunter2")
    Path("job.yaml").write_text(YAML)


def run(*arguments):
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done.stdout


def refusal(*arguments):
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (done.exit_code, done.stderr.count("Error: ") >= 1) == (1, True)
    assert "Traceback" not in done.stderr
    return done.stderr


def assert_same_weights(a, b):
    torch.testing.assert_close(ev.load_weights(a), ev.load_weights(b), rtol=0, atol=0)


def test_the_saved_config_feeds_the_hparams_keeps_secrets_out_and_reruns_to_the_same_weights():
    assert "Finished at step 10" in run("fit", "job.yaml", "lr=2e-2", "width=5")
    saved = yaml.safe_load(Path("runs/version_0/config.yaml").read_text())
    hparams = yaml.safe_load(Path("runs/version_0/hparams.yaml").read_text())
    assert (saved["trainer"]["optimizer"]["lr"], saved["seed"]) == (0.02, 0)
    assert saved.pop("_saved_")["references"]["trainer.optimizer.lr"] == "${lr}"
    assert hparams == saved
    assert not any(b"hunter2" in data for data in files_in("runs").values())
    assert "hunter2" not in run("config", "job.yaml")
    assert yaml.safe_load(run("config", "job.yaml", "lr=2e-2", "width=5")) == saved

    torch.manual_seed(99)
    run("fit", "runs/version_0/config.yaml")
    assert_same_weights("runs/version_1", "runs/version_0")
    run("fit", "runs/version_0", "seed=1", "width=3")
    assert ev.load_weights("runs/version_2")["2.weight"].shape == (3, 3)
    assert not torch.equal(*(ev.load_weights(f"runs/version_{n}")["0.bias"] for n in (0, 2)))


def test_a_python_config_reruns_in_a_new_process_from_another_folder():
    Path("my project").mkdir()
    Path("my project/job.py").write_text(PYTHON)
    data = "import torch\ndef make_data():\n    return list(torch.randn(3, 4, 2))"
    Path("my project/beside.py").write_text(data)
    assert cli("fit", "my project/job.py", "model.out_features=2").returncode == 0
    Path("elsewhere").mkdir()
    assert cli("fit", "../runs/version_0", cwd="elsewhere").returncode == 0
    assert_same_weights("elsewhere/runs/version_0", "runs/version_0")
    assert ev.load_weights("runs/version_0")["weight"].shape == (2, 2)
    shutil.copytree("my project", "moved/my project")
    shutil.copytree("runs", "moved/runs")
    Path("my project/beside.py").write_text("raise ImportError")
    assert cli("fit", "runs/version_0", cwd="moved").returncode == 0
    Path("my project/beside.py").write_text(data)
    assert "rate. It is a Python variable" in refusal("fit", "my project/job.py", "rate=1")


@pytest.mark.parametrize(
    "again",
    [
        ["fit", "part", "--resume", "max_steps=null"],
        ["fit", "--resume", "job.yaml", "log_dir=part"],
        ["fit", "job.yaml", "log_dir=part", "--resume"],
        ["fit", "job.yaml", "--resume", "part/checkpoints", "trainer.log_dir=part"],
    ],
)
def test_resume(again):
    run("fit", "job.yaml", "log_dir=whole")
    run("fit", "job.yaml", "log_dir=part", "max_steps=3", "--resume")
    run(*again)
    assert_same_weights("part", "whole")
    assert curve("part", "train/loss") == curve("whole", "train/loss")
    assert "max_steps: 3" in Path("part/config.1.yaml").read_text()


def test_validate_and_test_use_the_runs_weights_and_leave_its_curves_whole():
    checkpoint = "checkpoint={_target_: evtrain.Checkpoint, keep: null}"
    fitted = run("fit", "job.yaml", checkpoint)
    shutil.copytree("runs/version_0", "moved", ignore=shutil.ignore_patterns(".*"))
    before = curve("moved", "val/loss")
    loss = json.loads(run("test", "moved", "--json"))["test/loss"]
    assert f"{loss:.6g}" == re.search(r"val/loss +(\S+)", fitted)[1]
    assert curve("moved", "test/loss") == [(10, pytest.approx(loss))]
    earlier = run("validate", "moved", "--checkpoint", "moved/checkpoints/step-00000005", "--json")
    assert json.loads(earlier)["val/loss"] == pytest.approx(before[0][1])
    assert curve("moved", "val/loss") == before
    assert json.loads(run("validate", "job.yaml", "--json"))["val/loss"] != pytest.approx(loss)


def test_a_monitor_is_announced_without_its_token():
    out = run("fit", "job.yaml", "--monitor")
    assert re.match(r"Dashboard: http://127.0.0.1:\d+, with the token in .*monitor.json\n", out)


@pytest.mark.parametrize(
    ("old", "new", "arguments", "complaint"),
    [
        ("", "", ["lr"], "not of the form key=value"),
        ("", "", ["max_step=1"], "Did you mean 'max_steps'"),
        ("", "", ["trainer.optimiser.lr=1"], "Did you mean 'optimizer'"),
        ("", "", ["max_epochs=-1"], r"trainer\.max_epochs: .*greater than or equal to 0"),
        ("", "", ["token=x"], "overriding token would change nothing"),
        ("", "", ["width=-1"], r"While building .*job\.yaml: model\._args_\.0: RuntimeError"),
        ("", "", ["++token=x"], "overriding token would change nothing"),
        ("", "", ["lr=0,01"], r"SGD\(lr='0,01'\): "),
        ("", "", ["--resume"], "--resume needs to know the run"),
        ("", "", ["--resume", "nowhere"], "no checkpoint at"),
        ("max_epochs", "max_epoch", [], r"job\.yaml: trainer\.max_epoch: .*'max_epochs'"),
        ("trainer:", "trainr:", [], r"job\.yaml: trainr: .*Did you mean 'trainer'"),
        ("  val:", "  vall:", ["~data.test"], r"data\.vall: .*Did you mean 'val'"),
        ("kit.classify", "kit.clasify", [], r"trainer\.step: .*Did you mean 'classify'"),
        ("  train:", "  other:", [], "no `train` data"),
        ("lr: 0.1", "lr: ???", [], r"job\.yaml: lr: it has no value yet"),
        ("lr: 0.1", "lr: [", [], r"job\.yaml, line"),
    ],
)
def test_a_mistake_is_one_message_and_makes_no_folder(old, new, arguments, complaint):
    Path("job.yaml").write_text(YAML.replace(old, new))
    message = refusal("fit", "job.yaml", *arguments)
    assert re.search(complaint, message), message
    assert (message.count("\n"), Path("runs").exists()) == (1, False)


def test_a_refused_fit_leaves_the_saved_config_alone():
    run("fit", "job.yaml", "log_dir=run")
    before = files_in("run")
    assert "checkpoint" in refusal("fit", "job.yaml", "log_dir=run", "lr=1")
    assert files_in("run") == before


def test_runs_lists_and_compares():
    for lr in ("0.5", "0.0", "0.1"):
        run("fit", "job.yaml", f"lr={lr}", "+note=\x1b[2J" * (lr == "0.1") or "seed=0")
    run("test", "runs/version_0")
    journal = Path("runs/version_1/journal/000001.jsonl")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))
    listed = json.loads(run("runs", "--json"))
    assert [(each["status"], each["hparams"]["lr"]) for each in listed] == [
        ("finished", 0.5),
        ("killed", 0.0),
        ("finished", 0.1),
    ]
    header, *rows = run("runs", "runs", "--sort", "-val/loss").splitlines()
    assert {"lr", "val/loss", "test/loss"} < {*header.split()}
    assert ("width" in header, "\x1b" in "".join(rows)) == (False, False)
    worst_first = sorted(listed, key=lambda each: -each["metrics"]["val/loss"])
    assert [row.split()[0] for row in rows] == [each["run"] for each in worst_first]
    assert "Did you mean 'val/loss'" in refusal("runs", "--sort", "val/los")
    assert "No run with a journal" in refusal("runs", "runs/version_0/checkpoints")


def test_inspect_verifies_and_runs_no_code():
    run("fit", "job.yaml")
    facts = json.loads(run("inspect", "runs/version_0", "--json"))
    assert (facts["step"], facts["elements"], facts["optimizers"]) == (10, 67, {"default": "SGD"})
    assert re.search(r"0\.weight +float32 \[8, 4\]", run("inspect", facts["path"], "--tensors"))

    class Surprise:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save(Surprise(), Path(facts["path"], "state.pt"))
    assert "is damaged" in refusal("inspect", facts["path"])
    assert "not an evtrain checkpoint" in refusal("inspect", "job.yaml")
    assert not Path("ran").exists()


def test_a_resume_that_would_ignore_a_change_is_refused():
    run("fit", "job.yaml", "log_dir=run", "max_steps=3")
    for arguments in (["run", "--resume"], ["job.yaml", "--resume", "run/checkpoints"]):
        assert "--resume-without optimizer" in refusal("fit", *arguments, "lr=0.5")
    parts = "--resume-without=optimizer", "--resume-without=scheduler"
    run("fit", "run", "--resume", "lr=0.5", "max_steps=4", *parts)
    assert curve("run", "train/lr")[-1] == (4, 0.5)


def test_keys_that_nothing_uses_are_named(caplog):
    Path("job.yaml").write_text(YAML + "epochs: 50\nmax_epochs: 9\n")
    run("fit", "job.yaml", "+note=first")
    assert "nothing uses token, epochs, max_epochs." in caplog.text


def test_named_steps_and_optimizers_and_a_python_files_own_objects():
    Path("pair.py").write_text("""
import datetime, torch
from evtrain import LazyCall as L

model = L(torch.nn.ModuleDict)({name: L(torch.nn.Linear)(1, 1) for name in "ab"})
optimizer = {name: L(torch.optim.SGD)(_partial_=True, lr=1.0) for name in "ab"}
step = {"a": "targets.both", "b": "targets.both"}
data = L(dict)(train=[torch.ones(1, 1)], validation=[torch.ones(1, 1)])
val_step = "targets.both"
max_time = datetime.timedelta(hours=1)
device = torch.device("cpu")
""")
    assert "val/loss" in run("fit", "pair.py", "max_steps=1")
    state = torch.load(next(Path("runs").glob("*/checkpoints/*/state.pt")))
    assert state["optimized"]["b"]["groups"] == [["b.weight", "b.bias"]]
    assert "timedelta" in Path("runs/version_0/config.yaml").read_text()


def test_a_resolver_of_ones_own_gives_the_run_and_its_record_the_same_value():
    OmegaConf.register_resolver("tick", itertools.count(3).__next__, replace=True)
    Path("job.yaml").write_text(YAML.replace("width: 8", "width: ${tick:}"))
    run("fit", "job.yaml")
    saved = yaml.safe_load(Path("runs/version_0/config.yaml").read_text())
    assert (saved["width"], len(ev.load_weights("runs/version_0")["0.bias"])) == (3, 3)
