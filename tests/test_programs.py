"""The demo, the example and the benchmarks, run as people run them."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kit import ROOT, board, cli, curve


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_demo_learns_and_says_where_its_run_is():
    done = python(Path(sys.executable).with_name("evtrain"), "demo", "--steps=60", "--root=my runs")
    assert "Epoch 0: 100% 60/60" in done.stderr
    assert re.search(r"A sample:\n\nThe statement .{300}\n", done.stdout, re.DOTALL)
    log_dir = Path(shlex.split(re.search("Curves: (.*)", done.stdout)[1])[-1]) / "version_0"
    losses = [loss for _, loss in curve(log_dir, "train/loss")]
    assert (len(losses), losses[0] > 4, losses[-1] < 3) == (60, True, True)
    assert {"val/acc", "val/sample", "val/characters"} <= {*board(log_dir).Tags()["tensors"]}
    assert "positions" in torch.load(re.search(r"torch\.load\('(.*)'\)", done.stdout)[1])


def test_digits_from_a_config_stop_early_and_reach_96_percent_on_the_best_weights():
    done = cli("fit", ROOT / "examples/digits.yaml")
    assert re.search(r"Stopped at step \d+ in .*version_0", done.stdout), done.stderr
    assert {"val/confusion", "val/f1", "train/acc_epoch"} < {
        *board("runs/version_0").Tags()["tensors"]
    }
    tested = cli("test", "runs/version_0", "--json")
    assert json.loads(tested.stdout)["test/acc"] >= 0.96
    best = json.loads(cli("inspect", "runs/version_0", "--best", "--json").stdout)
    assert (best["path"] in tested.stderr, best["hooks"]) == (True, ["EMA", "EarlyStopping"])
    assert best["score"]["value"] == pytest.approx(
        min(x for _, x in curve("runs/version_0", "val/loss"))
    )


def test_the_benchmark_runs_and_its_contenders_agree_on_the_weights():
    arguments = "--steps=3", "--rounds=1", "--every=2", "--without", "peers"
    report = python(ROOT / "benchmarks/step_time.py", *arguments).stdout
    assert len(re.findall(r"^  evtrain .* 1\.00$", report, re.MULTILINE)) == 3


def test_the_stall_benchmark_runs():
    arguments = "--megabytes=12", "--rounds=1", "--saves=2", "--only", "evtrain", "torch.save"
    report = python(ROOT / "benchmarks/save_stall.py", *arguments).stdout
    assert re.findall(r"^(\S+)(?: +-?[\d.,]+){2} +\S+$", report, re.MULTILINE) == [*arguments[-2:]]


def test_the_benchmark_of_a_watched_run_runs():
    arguments = "--steps=40", "--rounds=1", "--clients=3"
    report = python(ROOT / "benchmarks/observed.py", *arguments).stdout
    assert "3 connected: median" in report


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("long_run.py --steps=100", r"MB at its end( +\d+){10}\n.*\n.*\nIts 9 curves"),
        ("features.py --rounds=1 --cases instantiate", r"instantiate +2,000 call( +[\d,.-]+){5}"),
        ("startup.py --rounds=1", r"evtrain( +\d+\.\d\d){2}"),
    ],
)
def test_the_other_benchmarks_run(command, expected):
    script, *arguments = command.split()
    assert re.search(expected, python(ROOT / "benchmarks" / script, *arguments).stdout)


@pytest.mark.parametrize("workers", [0, 1])
def test_killed_at_random_moments_it_resumes_to_the_same_bits(workers):
    done = python(ROOT / "benchmarks/kill_stress.py", "--kills=10", f"--workers={workers}")
    assert re.match(r"10 kills, [1-9]\d* of them in the middle of a save", done.stdout)
