"""Which checkpoint a resume means, what it leaves out, and what becomes of the others."""

import argparse
import json
import logging
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from kit import (
    WAIT_S,
    Scale,
    adam,
    assert_same_bits,
    at_step,
    classify,
    files_in,
    loader,
    network,
    ones,
    quiet,
    script,
    sgd,
)
from torch import nn
from torch.optim import lr_scheduler

import evtrain as ev


def names(folder="run/checkpoints"):
    return sorted(path.name.removeprefix("step-").lstrip("0") for path in Path(folder).iterdir())


def scored(scores, log_dir="run", **options):
    """Validates at every step. The weight is minus the step."""
    return quiet(
        val_step=lambda model, batch: {"score": scores[ev.current_run().step - 1]},
        checkpoint=ev.Checkpoint(**{"monitor": "val/score", **options}),
        val_every_n_steps=1,
        log_dir=log_dir,
    )


def test_auto_starts_afresh_then_resumes_then_has_nothing_to_do(caplog):
    results = [
        quiet(checkpoint=True, log_dir="run").fit(ones(2), max_epochs=epochs, resume="auto")
        for epochs in (1, 2, 2)
    ]
    assert [(each.step, each.checkpoint.name[-1]) for each in results] == [
        (2, "2"),
        (4, "4"),
        (4, "4"),
    ]
    assert (names(), "nothing to train" in caplog.text) == (["4"], True)


def test_auto_without_a_fixed_folder_says_that_it_cannot_resume(caplog):
    assert quiet(checkpoint=True).fit(ones(2), resume="auto").step == 2
    assert "unless log_dir is fixed" in caplog.text


@pytest.mark.parametrize(
    "path", ["a b", "a b/checkpoints", "a b/checkpoints/step-00000002", "~/a b"]
)
def test_a_path_may_be_the_checkpoint_or_a_folder_above_it(path, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    quiet(checkpoint=True, log_dir="a b").fit(ones(2))
    before, trainer = files_in("a b"), quiet(checkpoint=True, max_epochs=2)
    result = trainer.fit(ones(2), resume=path)
    assert (trainer.model.w, result.log_dir.name, files_in("a b")) == (-4, "version_0", before)
    assert ev.load_weights(path) == {"w": -2}


def test_the_best_survive_a_resume_and_a_move():
    scores = [3, 1, 2, 5, 4, 1.5, 6]
    scored(scores, keep=2).fit(ones(7), ones(1), max_steps=4)
    shutil.move("run", "moved")
    assert Path(scored(scores, "moved").load("best")).name == "step-00000002"
    trainer = scored(scores, "moved", keep=2)
    trainer.fit(ones(7), ones(1), resume="auto")
    assert names("moved/checkpoints") == ["2", "6", "7"]
    for which, weight in (("best", -2), ("last", -7), ("moved/checkpoints/step-00000006", -6)):
        trainer.load(which)
        assert trainer.model.w == weight
    assert ev.load_weights("moved", best=True) == {"w": -2}


def test_a_resume_into_another_folder_takes_the_best_along():
    scores = [3, 1, 2, 5, 4]
    scored(scores).fit(ones(5), ones(1), max_steps=3)
    before = files_in("run")
    scored(scores, "next").fit(ones(5), ones(1), resume="run")
    assert (names("next/checkpoints"), files_in("run")) == (["2", "5"], before)
    shutil.rmtree("run")
    assert ev.load_weights("next", best=True) == {"w": -2}


def test_going_back_sets_the_later_checkpoints_aside():
    scores = [3, 1, 2, 5]
    scored(scores).fit(ones(4), ones(1))
    scored(scores).fit(ones(4), ones(1), resume="best", max_steps=3)
    assert names() == ["2", "3", "set-aside"]
    assert ev.load_weights("run/checkpoints/set-aside/step-00000004") == {"w": -4}
    assert ev.load_weights("run") == {"w": -3}


@pytest.mark.parametrize(
    ("first", "kept"), [({}, ["2", "5"]), ({"monitor": None, "keep": None}, ["3", "5"])]
)
def test_other_options_do_not_remove_what_was_meant_to_stay(first, kept):
    scored([3, 1, 2], **first).fit(ones(5), ones(1), max_steps=3)
    quiet(checkpoint=True, log_dir="run").fit(ones(5), resume="auto")
    assert names() == kept


def test_only_the_runs_own_checkpoints_are_removed():
    stranger = quiet(checkpoint=True, log_dir="other").fit(ones(1)).checkpoint
    own = quiet(checkpoint=True, log_dir="run").fit(ones(2)).checkpoint
    shutil.copytree(stranger, own.with_name(stranger.name))
    shutil.copytree(own, own.with_name("step-00000002-keepsake"))
    own.with_name("step-500").mkdir()
    quiet(checkpoint=True, log_dir="run").fit(ones(2), max_epochs=2, resume="auto")
    assert names() == ["1", "2-keepsake", "4", "500"]


def test_a_resume_into_another_runs_folder_is_refused():
    source = quiet(checkpoint=True, log_dir="other").fit(ones(1)).checkpoint
    quiet(checkpoint=True, log_dir="run").fit(ones(2))
    before, trainer = files_in("run"), quiet(checkpoint=True, log_dir="run")
    with pytest.raises(ev.ConfigurationError, match="another run's checkpoints"):
        trainer.fit(ones(2), resume=source)
    assert (files_in("run"), trainer.model.w) == (before, 0)


def test_what_a_kill_leaves_is_tidied_by_the_next_save():
    path = quiet(checkpoint=True, log_dir="run").fit(ones(2)).checkpoint
    for name in (".step-00000004.partial", ".step-00000001.old", "step-00000002.1"):
        shutil.copytree(path, path.with_name(name))
    quiet(checkpoint=True, log_dir="run").fit(ones(2), max_epochs=2, resume="auto")
    assert names() == ["4"]


def test_a_second_process_is_refused_until_the_first_is_dead():
    program = script("""
        import threading
        from kit import *

        trainer = loud(classify, adam, network(), log_dir="run", max_epochs=2)
        trainer.on(ev.CheckpointSaved)(lambda event: print(flush=True))
        at_step(trainer, 7, threading.Event().wait)
        trainer.fit(loader(num_workers=1, persistent_workers=True))
    """)
    with subprocess.Popen(**program, stdout=subprocess.PIPE) as first:
        try:
            first.stdout.readline()
            for resume in (None, "auto"):
                with pytest.raises(ev.ConfigurationError, match="in use by another process"):
                    quiet(checkpoint=True, log_dir="run").fit(ones(1), resume=resume)
        finally:
            first.kill()
            first.wait(WAIT_S)
    # Its worker lives on for some seconds, and must not hold the folder.
    trainer = quiet(classify, adam, network(), checkpoint=True, log_dir="run", max_epochs=2)
    assert trainer.fit(loader(), resume="auto").step == 10


def halving(optimizer, run):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


@pytest.mark.parametrize(
    ("without", "momentum", "rate"),
    [
        ((), 1.75, 0.25),
        ("scheduler", 1.75, 8),
        ("optimizer", 1, 0.25),
        (["optimizer", "scheduler"], 1, 8),
    ],
)
def test_the_optimizer_or_the_scheduler_can_be_left_out(without, momentum, rate):
    def trainer(lr):
        model = Scale()
        optimizer = sgd(model, lr, momentum=0.5)
        return quiet(optimizer=optimizer, model=model, scheduler=halving, checkpoint=True)

    path = trainer(1).fit(ones(2)).checkpoint
    resumed = trainer(8)
    result = resumed.fit(ones(2), resume=path, resume_without=without, max_steps=3)
    assert (result.step, result.metrics["train/lr"]) == (3, rate)
    assert resumed.model.w == -1.75 - rate * momentum


def test_a_scheduler_that_starts_afresh_sees_how_much_is_left():
    path, seen = quiet(checkpoint=True).fit(ones(4)).checkpoint, []
    trainer = quiet(
        scheduler=lambda o, run: seen.append((run.step, run.total_steps)) or halving(o, 0)
    )
    with pytest.raises(ev.CheckpointError, match='resume_without="scheduler"'):
        quiet(scheduler=halving).fit(ones(4), resume=path)
    trainer.fit(ones(4), max_epochs=3, resume=path, resume_without="scheduler")
    assert seen == [(4, 12)]


class WarmUp(lr_scheduler.LRScheduler):
    """As people write them: its attributes include a scheduler, a function and the arguments."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.CosineAnnealingLR(optimizer, 9)
        self.shape, self.args = (lambda n: n / 3), argparse.Namespace(steps=3)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch <= self.args.steps:
            return [rate * self.shape(self.last_epoch) for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


class Noam:
    """Written by hand, with no state_dict."""

    def __init__(self, optimizer, nested=True):
        self.groups, self.steps, self.log = optimizer.param_groups, 0, logging.getLogger()
        self.inner = Noam(optimizer, nested=False) if nested else None

    def step(self):
        self.steps += 1
        self.groups[0]["lr"] = 0.1 * self.steps**-0.5
        if self.inner and self.steps > 3:
            self.inner.step()


class Decay:
    def __init__(self, args):
        self.args = args

    def __call__(self, step):
        return self.args.by**step


@pytest.mark.parametrize(
    "make",
    [
        WarmUp,
        Noam,
        lambda o: lr_scheduler.LambdaLR(o, Decay(argparse.Namespace(by=0.9))),
        lambda o: lr_scheduler.ChainedScheduler([WarmUp(o), lr_scheduler.LinearLR(o)]),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, cycle_momentum=False),
        lambda o: lr_scheduler.MultiStepLR(o, [3, 8]),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 3)], [7]
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of", "ignore:Seems like")
def test_schedulers_of_every_build_resume(make):
    def run(log_dir, steps):
        trainer = quiet(
            classify, adam, network(), scheduler=lambda o, run: make(o), checkpoint=True
        )
        trainer.fit(loader(), max_steps=steps, log_dir=log_dir, resume="auto")
        return trainer.model

    run("broken", 6)
    assert_same_bits(run("broken", 10), run("unbroken", 10))


def adapted(seed=0):
    """A frozen base, whose statistics still move, and a head."""
    model = network()
    model[:4].requires_grad_(False)
    torch.manual_seed(seed)
    model[4].reset_parameters()
    return model


@pytest.mark.parametrize("include", ["trainable", "4", ["4.*"], lambda name: name[0] == "4"])
def test_include_leaves_out_a_frozen_base_and_still_resumes_exactly(include):
    def run(log_dir, seed, steps):
        checkpoint = ev.Checkpoint(include=include)
        trainer = quiet(classify, adam, adapted(seed), checkpoint=checkpoint, log_dir=log_dir)
        trainer.fit(loader(shuffle=True), max_steps=steps, resume="auto")
        return trainer

    path = run("broken", 0, 3).result.checkpoint
    assert list(torch.load(path / "model.pt")) == ["4.weight", "4.bias"]
    assert "0.weight" in json.loads((path / "manifest.json").read_text())["left_out"]
    assert "0.weight" not in ev.load_weights(path)
    expected = run("unbroken", 0, 8).model
    assert_same_bits(run("broken", 1, 8).model, expected)
    fresh = quiet(model=adapted(2))
    fresh.load("broken")
    assert_same_bits(fresh.model, expected)


def test_include_cannot_lose_what_trains():
    trainer = quiet(classify, adam, network(), checkpoint=ev.Checkpoint(include="4"))
    other = quiet(model=network(1))
    other.load(trainer.fit(loader()).checkpoint)
    assert_same_bits(other.model, trainer.model)
    with pytest.raises(ev.ConfigurationError, match=r"picks none .*: 0\.weight"):
        quiet(classify, adam, network(), checkpoint=ev.Checkpoint(include="head")).fit(loader())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
        lambda model: nn.Sequential(nn.DataParallel(model[0]), *model[1:]),
    ],
)
def test_wrapped_and_plain_models_share_their_checkpoints(wrap):
    def run(model, log_dir, steps):
        trainer = quiet(classify, adam, model, checkpoint=True, log_dir=log_dir)
        return trainer.fit(loader(), max_steps=steps, resume="auto").checkpoint

    assert list(torch.load(run(wrap(network()), "a", 2) / "model.pt")) == list(
        network().state_dict()
    )
    run(network(1), "a", 4)
    ends = run(wrap(network(2)), "a", 6), run(network(), "b", 6)
    torch.testing.assert_close(*map(ev.load_weights, ends), rtol=0, atol=0)


def test_tied_and_lazy_weights_resume():
    def model():
        made = nn.Sequential(
            nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 4), nn.Linear(4, 4)
        )
        made[3].weight = made[2].weight
        return made

    def run(log_dir, seed, steps):
        torch.manual_seed(seed)
        trainer = quiet(classify, adam, model(), checkpoint=True, hooks=[ev.EMA(0.5)])
        trainer.fit(loader(), log_dir=log_dir, max_steps=steps, resume="auto")
        return trainer.model

    run("broken", 0, 3)
    resumed = run("broken", 1, 7)
    assert_same_bits(resumed, run("unbroken", 0, 7))
    assert resumed[3].weight is resumed[2].weight
    saved = ev.load_weights("broken")
    assert saved["3.weight"].data_ptr() == saved["2.weight"].data_ptr()
    torch.testing.assert_close(saved, ev.load_weights("unbroken"), rtol=0, atol=0)


def test_a_rate_change_just_before_a_stop_is_saved():
    trainer = quiet(checkpoint=ev.Checkpoint(every_n_steps=2), log_dir="run")
    at_step(trainer, 2, lambda: [ev.send(ev.ScaleLearningRate(factor=3)), ev.send(ev.Stop())])
    trainer.fit(ones(3))
    assert quiet(log_dir="run").fit(ones(3), resume="auto").metrics["train/lr"] == 3


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: quiet().load("last"), "no checkpoint yet"),
        (lambda: quiet(log_dir="run").load("best"), "has a score"),
        (lambda: quiet().fit(ones(1), resume="typo"), "typo: it does not exist"),
        (lambda: quiet().fit(ones(1), resume=True), "Expected a path"),
        (lambda: quiet().fit(ones(1), resume_without="optimiser"), "Did you mean 'optimizer'"),
        (lambda: quiet(log_dir="s3://bucket/run"), r"Checkpoint\(directory=url\)"),
        (lambda: ev.Checkpoint(directory="nowhere://run"), "Cannot use the URL"),
        (lambda: ev.Checkpoint(include=3), "must be"),
        (
            lambda: quiet(checkpoint=ev.Checkpoint("train/los"), max_steps=1).fit(ones(2)),
            "Known names: train/loss",
        ),
    ],
)
def test_mistakes_are_named(attempt, message):
    quiet(checkpoint=True, log_dir="run").fit(ones(1))
    with pytest.raises(ev.EvtrainError, match=message):
        attempt()


def test_a_checkpoint_that_is_protected_or_holds_more_stays_and_the_run_goes_on(caplog):
    trainer = quiet(checkpoint=True, log_dir="run")
    trainer.fit(ones(1)).checkpoint.chmod(0o555)
    (trainer.fit(ones(1), max_epochs=2).checkpoint / ".keep").touch()
    assert trainer.fit(ones(1), max_epochs=4).status == "finished"
    assert (names(), caplog.text.count("is not removed")) == (["1", "2", "4"], 2)


@pytest.mark.parametrize("log_dir", ["run", "next"])
def test_a_first_save_that_fails_leaves_every_folder_as_it_was(log_dir, monkeypatch):
    scores = [1, 2, 3, 4, 5]
    shutil.copytree(scored(scores).fit(ones(5), ones(1), max_steps=2).checkpoint, "backup")
    scored(scores).fit(ones(5), ones(1), max_steps=4, resume="auto")
    before = files_in(f"{log_dir}/checkpoints")
    monkeypatch.setattr(torch, "save", lambda *_: os.close(-1))
    with pytest.raises(ev.CheckpointError, match="Could not save"):
        scored(scores, log_dir).fit(ones(5), ones(1), resume="backup" if before else "run")
    assert files_in(f"{log_dir}/checkpoints") == before


def test_going_back_holds_even_if_the_run_fails_before_it_saves():
    quiet(checkpoint=ev.Checkpoint(keep=2), log_dir="run").fit(ones(2), max_epochs=2)
    failing = quiet(lambda model, batch: 1 / 0, checkpoint=True, log_dir="run", max_epochs=2)
    with pytest.raises(ZeroDivisionError):
        failing.fit(ones(2), resume="run/checkpoints/step-00000002")
    assert names() == ["2", "set-aside"]


def test_a_live_runs_checkpoint_folder_is_refused_under_any_name():
    Path("link").symlink_to("run/checkpoints")
    first = quiet(checkpoint=True, log_dir="run")

    def intrude():
        for directory in ("run/checkpoints", "link"):
            with pytest.raises(ev.ConfigurationError, match="in use"):
                quiet(checkpoint=ev.Checkpoint(directory=directory)).fit(ones(1), resume="auto")

    at_step(first, 2, intrude)
    assert first.fit(ones(1), max_epochs=2).step == 2


def test_a_link_to_scratch_space_that_is_gone_is_not_a_fresh_start():
    Path("run").mkdir()
    Path("run/checkpoints").symlink_to("unmounted/scratch")
    with pytest.raises(ev.ConfigurationError, match="which is not there"):
        quiet(checkpoint=True, log_dir="run").fit(ones(1), resume="auto")


def test_weights_can_be_read_while_the_run_replaces_them(monkeypatch):
    trainer, listdir = quiet(checkpoint=True, log_dir="run"), Path.iterdir
    trainer.fit(ones(1))
    torch.save({}, "run/model.pt")  # a user's export does not make the run's folder foreign

    def list_then_train(folder):
        found = list(listdir(folder))
        if folder.name == "checkpoints":
            monkeypatch.undo()
            os.chdir(folder.parent.parent)
            trainer.fit(ones(1), max_epochs=2)
        return found

    monkeypatch.setattr(Path, "iterdir", list_then_train)
    assert ev.load_weights("run") == {"w": -2}


def test_other_weights_at_the_same_step_do_not_take_over_the_best_score():
    trainer = scored([2, 1])
    trainer.fit(ones(2), ones(1))
    trainer.model.w.data.fill_(99)
    trainer.hook(ev.BeforeTrain)(lambda event, run: ev.send(ev.Save()))
    trainer.fit(ones(2), ones(1))
    assert [ev.load_weights("run", best=best)["w"] for best in (True, False)] == [-2, 99]


def test_a_best_that_is_lost_makes_room_for_the_next():
    scores = [1, 5, 3, 4]
    scored(scores).fit(ones(4), ones(1), max_steps=2)
    Path("run/checkpoints/step-00000001/model.pt").write_bytes(b"PK")
    scored(scores).fit(ones(4), ones(1), resume="auto")
    assert ev.load_weights("run", best=True) == {"w": -3}


def test_a_renamed_checkpoint_resumes():
    path = quiet(checkpoint=True, log_dir="run").fit(ones(2)).checkpoint
    path.rename(path.with_name("step-00000009"))
    quiet(checkpoint=True, log_dir="run").fit(ones(2), max_epochs=3, resume="auto")
    assert names() == ["6", "set-aside"]


def test_one_checkpoint_object_serves_several_trainers():
    checkpoint = ev.Checkpoint()
    a, b = (quiet(checkpoint=checkpoint, log_dir=name) for name in "ab")
    paths = [each.fit(ones(1), max_epochs=n).checkpoint for each, n in ((a, 1), (b, 1), (a, 2))]
    assert [path.parts[-3] for path in (*paths, b.load("last"))] == ["a", "b", "a", "b"]


def test_include_keeps_what_changes_without_a_gradient():
    def run(log_dir, steps):
        model = network()
        model[0] = nn.utils.parametrizations.spectral_norm(model[0])
        model[1].requires_grad_(False)
        trainer = quiet(classify, adam, model, checkpoint=ev.Checkpoint(include="trainable"))
        trainer.hook(ev.AfterUpdate)(lambda event, run: model[1].bias.data.add_(0.1))
        path = trainer.fit(loader(), max_steps=steps, log_dir=log_dir, resume="auto").checkpoint
        assert "1.weight" not in ev.load_weights(path)
        return model

    for steps in (2, 4):
        run("broken", steps)
    assert_same_bits(run("broken", 7), run("unbroken", 7))


class OnlyTheHead(nn.Sequential):
    def state_dict(self):
        return {name: x for name, x in super().state_dict().items() if name.startswith("4")}


class MasterWeights(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().float())
            parameter.data.copy_(master.sub_(parameter.grad, alpha=0.01))


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        (lambda: OnlyTheHead(*network()).eval(), lambda model: adam(model[4])),
        (lambda: network().bfloat16(), lambda model: MasterWeights(model.parameters())),
    ],
)
def test_models_and_optimizers_with_ways_of_their_own(model, optimizer):
    def step(model, batch):
        return classify(model, (batch[0].to(model[4].bias.dtype), batch[1]))

    def run(log_dir, steps):
        trainer = quiet(step, optimizer, model(), checkpoint=True, hooks=[ev.EMA(0.5)])
        trainer.fit(loader(), max_steps=steps, log_dir=log_dir, resume="auto")
        assert not torch.equal(ev.load_weights(log_dir)["4.bias"], trainer.model[4].bias)
        return trainer.model[4].weight

    run("broken", 3)
    assert torch.equal(run("broken", 9), run("unbroken", 9))


def test_a_checkpoint_without_its_base_is_not_mixed_with_one_that_has_trained_since():
    checkpoint = ev.Checkpoint(include="trainable", keep=2)
    trainer = quiet(classify, adam, adapted(), checkpoint=checkpoint, max_epochs=2)
    at_step(trainer, 7, lambda: trainer.model.requires_grad_(True))
    first = trainer.fit(loader()).checkpoint.with_name("step-00000005")
    for attempt in (trainer.load, lambda path: trainer.fit(loader(), resume=path)):
        with pytest.raises(ev.CheckpointError, match=r"leaves out 0\.weight.*built afresh"):
            attempt(first)


def test_include_notices_one_changed_value_in_a_buffer():
    model = Scale()
    model.register_buffer("bank", torch.zeros(100_000))
    trainer = quiet(model=model, checkpoint=ev.Checkpoint(include="trainable"))
    at_step(trainer, 1, lambda: model.bank.data[7].fill_(1))
    assert ev.load_weights(trainer.fit(ones(1)).checkpoint)["bank"][7] == 1


def test_a_step_saved_again_replaces_no_best_by_another_metric():
    scored([1, 2, 3]).fit(ones(3), ones(1), max_steps=1)
    trainer = scored([1, 2, 3], mode="max")
    trainer.send(ev.Validate())
    trainer.fit(ones(3), ones(1), resume="auto")
    assert names() == ["1", "3"]


def test_checkpoint_options_can_be_sent_to_another_process():
    checkpoint = ev.Checkpoint(keep=2, every_n_steps=3, include="w", directory="kept")
    quiet(checkpoint=checkpoint).fit(ones(1))
    shutil.rmtree("kept")
    quiet(checkpoint=pickle.loads(pickle.dumps(checkpoint))).fit(ones(7))
    assert names("kept") == [".lock", "6", "7"]
