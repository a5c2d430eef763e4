import hashlib
import json
import math
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from kit import (
    WAIT_S,
    Scale,
    adam,
    at_step,
    batches,
    classify,
    loader,
    network,
    ones,
    quiet,
    record,
    run_script,
    sgd,
)
from late_device import LateDevice
from torch import nn

import evtrain as ev


def saved_steps(trainer):
    return [int(path.name[5:]) for path in sorted((trainer.log_dir / "checkpoints").iterdir())]


def test_a_checkpoint_is_a_folder_that_plain_torch_reads():
    def schedule(optimizer, run):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: np.cos(n / 100))

    trainer = quiet(classify, adam, network(), scheduler=schedule, checkpoint=True, max_epochs=2)
    result = trainer.fit(loader(), loader(8))
    manifest = json.loads((result.checkpoint / "manifest.json").read_text())
    assert [manifest[key] for key in ("format_version", "epoch", "iter", "step")] == [1, 2, 10, 10]
    assert manifest["metrics"] == result.metrics
    assert manifest["files"] == {
        path.name: {
            "bytes": path.stat().st_size,
            "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        }
        for path in result.checkpoint.glob("*.pt")
    }
    weights = torch.load(result.checkpoint / "model.pt", weights_only=True)
    torch.testing.assert_close(weights, trainer.model.state_dict(), rtol=0, atol=0)
    state = torch.load(result.checkpoint / "state.pt", weights_only=True)
    adam(network()).load_state_dict(state["optimizers"]["default"])
    assert (state["counters"]["step"], state["schedulers"][0]["last_epoch"]) == (10, 10)


@pytest.mark.parametrize(
    ("options", "saves", "kept"),
    [
        ({}, [4, 8, 10], [10]),
        ({"keep": 2}, [4, 8, 10], [8, 10]),
        ({"keep": None, "every_n_steps": 3}, [3, 4, 6, 8, 9, 10], [3, 4, 6, 8, 9, 10]),
        ({"every_n_steps": 4, "keep": 3}, [4, 8, 10], [4, 8, 10]),
    ],
)
def test_when_it_saves_and_what_stays(options, saves, kept):
    trainer = quiet(checkpoint=ev.Checkpoint(**options), max_steps=10)
    seen = record(trainer, ev.CheckpointSaved)
    trainer.fit(ones(4))
    assert ([event.step for event in seen], saved_steps(trainer)) == (saves, kept)


def test_it_saves_by_the_clock():
    trainer = quiet(hooks=[ev.Checkpoint(every_minutes=1e-12, keep=None)])
    trainer.fit(ones(3))
    assert saved_steps(trainer) == [1, 2, 3]


@pytest.mark.parametrize(("mode", "kept", "best"), [("min", [3, 5, 6], 3), ("max", [2, 4, 6], 4)])
def test_the_best_are_kept_beside_the_latest(mode, kept, best):
    scores = [math.nan, 5, 1, 9, 2, 3]
    trainer = quiet(
        val_step=lambda model, batch: {"score": scores[ev.current_run().step - 1]},
        checkpoint=ev.Checkpoint("val/score", mode, keep=2),
        val_every_n_steps=1,
    )
    result = trainer.fit(ones(6), ones(1))
    assert (saved_steps(trainer), result.checkpoint.name) == (kept, "step-00000006")
    assert torch.load(trainer.checkpoint.best_path / "model.pt")["w"] == -best


def test_a_monitor_needs_its_stage():
    with pytest.raises(ev.ConfigurationError, match="does not validate"):
        quiet(checkpoint=ev.Checkpoint("val/loss")).fit(ones(1))
    trainer = quiet(checkpoint=ev.Checkpoint("train/loss_epoch", "max"), max_epochs=3)
    trainer.fit(ones(2))
    assert saved_steps(trainer) == [2, 6]


@pytest.mark.parametrize("device", [lambda: "cpu", LateDevice], ids=["cpu", "late"])
def test_training_goes_on_while_the_snapshot_is_written(device, monkeypatch):
    save, at_three = torch.save, threading.Event()
    monkeypatch.setattr(torch, "save", lambda *args: at_three.wait(WAIT_S) and save(*args))
    trainer = quiet(
        optimizer=lambda model: sgd(model, momentum=0.5),
        checkpoint=ev.Checkpoint(keep=2),
        device=device(),
    )
    at_step(trainer, 1, lambda: ev.send(ev.Save()))
    at_step(trainer, 3, at_three.set)
    first = trainer.fit(ones(3)).checkpoint.with_name("step-00000001")
    state = torch.load(first / "state.pt")
    assert torch.load(first / "model.pt")["w"] == -1
    assert state["optimizers"]["default"]["state"][0]["momentum_buffer"] == 1
    assert state["counters"]["step"] == 1


def test_a_full_disk_fails_the_run_and_leaves_the_last_checkpoint():
    out, _ = run_script("""
        import resource, threading
        from kit import *

        model = Scale()
        model.register_buffer("ballast", torch.zeros(100_000))
        trainer = quiet(model=model, checkpoint=ev.Checkpoint(every_n_steps=5), log_dir="run")
        saved = threading.Event()
        trainer.on(ev.CheckpointSaved)(lambda event: saved.set())
        at_step(trainer, 6, saved.wait)
        at_step(trainer, 7, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)))
        try:
            trainer.fit(ones(20))
        except ev.CheckpointError as error:
            print(trainer.result.status, trainer.result.checkpoint.name, error)
    """)
    assert out.startswith("failed step-00000005 Could not save step 10")
    assert "File too large" in out
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000005"]
    assert torch.load("run/checkpoints/step-00000005/model.pt")["w"] == -5


def test_a_nan_gradient_under_a_finite_loss_displaces_nothing():
    model = Scale()
    model.register_buffer("mask", torch.tensor([-math.inf]))
    trainer = quiet(
        lambda m, x: (m.w - m.w.detach() + x).sqrt().sum(), model=model, checkpoint=True
    )
    trainer.fit(batches(0.25))
    with pytest.raises(ev.CheckpointError, match="w is no longer finite at step 2"):
        trainer.fit(batches(0), max_epochs=2)
    assert torch.load(trainer.result.checkpoint / "model.pt")["w"] == -1


def test_tied_weights_stay_tied_and_a_view_saves_only_itself():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[1].weight = model[0].weight
    model.register_buffer("corner", torch.zeros(10**6)[:2])
    path = quiet(model=model, checkpoint=True).fit(ones(1)).checkpoint / "model.pt"
    weights = torch.load(path)
    assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr()
    assert path.stat().st_size < 10_000


def test_another_runs_checkpoints_are_never_overwritten():
    checkpoint = ev.Checkpoint()
    path = quiet(checkpoint=checkpoint, log_dir="run").fit(ones(2)).checkpoint
    with pytest.raises(ev.ConfigurationError, match="another run's checkpoints"):
        quiet(checkpoint=checkpoint, log_dir="run").fit(batches(5, 5))
    assert torch.load(path / "model.pt")["w"] == -2


def test_a_checkpoint_that_the_user_moved_away_is_no_error():
    trainer = quiet(checkpoint=True)
    shutil.move(trainer.fit(ones(2)).checkpoint, "keepsake")
    trainer.fit(ones(2), max_epochs=2)
    assert saved_steps(trainer) == [4]


def test_the_first_checkpoint_is_checked_too():
    trainer = quiet(lambda m, x: (m.w - m.w.detach() + x).sqrt().sum(), checkpoint=True)
    with pytest.raises(ev.CheckpointError, match="no longer finite"):
        trainer.fit(batches(0))
    assert trainer.result.checkpoint is None


def test_a_misspelt_monitor_does_not_cost_the_training():
    trainer = quiet(checkpoint=ev.Checkpoint("val/los"))
    with pytest.raises(ev.ConfigurationError):
        trainer.fit(ones(3), ones(1))
    assert saved_steps(trainer) == [3]


def test_compiled_and_unused_lazy_modules_save_plain_keys():
    model = Scale()
    model.compiled, model.unused = torch.compile(nn.Linear(1, 1), backend="eager"), nn.LazyLinear(1)
    path = quiet(model=model, checkpoint=True).fit(ones(1)).checkpoint
    assert list(torch.load(path / "model.pt")) == ["w", "compiled.weight", "compiled.bias"]


def test_spoilt_weights_displace_nothing_in_a_later_fit_either():
    trainer = quiet(lambda m, x: (m.w - m.w.detach() + x).sqrt().sum(), checkpoint=True)
    good = trainer.fit(batches(0.25)).checkpoint
    for _ in range(2):  # as when a notebook's cell is run again
        with pytest.raises(ev.CheckpointError, match="no longer finite"):
            trainer.fit(batches(0), max_epochs=2)
    assert torch.load(good / "model.pt")["w"] == -1


@pytest.mark.parametrize("meddler", ["nobody", "hook", "backward", "update"])
def test_large_state_is_copied_before_anything_changes_it(meddler, monkeypatch):
    model, release, start = Scale(), threading.Event(), threading.Thread.run
    model.w.data = torch.zeros(2**21)  # so that the writer is to do a part of the copying
    optimizer = sgd(model, momentum=0.5)

    def start_late(thread):
        assert thread.name != "evtrain-checkpoint" or release.wait(WAIT_S)
        start(thread)

    def meddle(*_):
        if optimizer.state and meddler == "backward":
            optimizer.step()
        elif optimizer.state:
            optimizer.state[model.w]["momentum_buffer"].zero_()

    def update(run, closure):
        meddle()
        closure()
        run.apply()

    options = {
        "checkpoint": ev.Checkpoint(keep=2),
        "update": update if meddler == "update" else None,
    }
    trainer = quiet(lambda model, x: model(x).sum(), optimizer, model, **options)
    if meddler == "hook":
        trainer.hook(ev.BeforeTrainIter)(meddle)
    elif meddler == "backward":
        model.w.register_post_accumulate_grad_hook(meddle)
    at_step(trainer, 1, lambda: ev.send(ev.Save()))
    at_step(trainer, 2, release.set)
    monkeypatch.setattr(threading.Thread, "run", start_late)
    first = trainer.fit(ones(2)).checkpoint.with_name("step-00000001")
    state = torch.load(first / "state.pt")["optimizers"]["default"]["state"]
    assert state[0]["momentum_buffer"].unique() == 1
    assert torch.load(first / "model.pt")["w"].unique() == -1
