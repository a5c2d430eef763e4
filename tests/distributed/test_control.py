"""What reaches one rank, all do; and what goes wrong on one, all hear of."""

import asyncio
import logging
import os
import signal
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from kit import (
    WAIT_S,
    at_step,
    board,
    classify,
    curve,
    dataset,
    free_ports,
    loader,
    loud,
    quiet,
    record,
    sgd,
)
from late_device import LateDevice
from ranks import STRATEGIES, logged, mlp, momentum, on_ranks, the_same, weights_of
from torch import nn
from torch.utils.data import DataLoader

import evtrain as ev

EVERY_JOB = pytest.mark.parametrize(
    ("size", "strategy"), [(size, each) for size in (2, 3) for each in STRATEGIES]
)
ENDLESS = {"max_epochs": 10**6}


def job(step=classify, **options):
    return quiet(step, momentum, mlp(), **options)


def saved_steps(log_dir):
    return sorted(int(path.name[5:]) for path in Path(log_dir, "checkpoints").glob("step-*"))


def stops(rank, strategy):
    is_odd_one, found = rank == 1, {}

    def fit(name, action=lambda: None, **options):
        trainer = job(strategy=strategy, checkpoint=True, log_dir=name, **ENDLESS, **options)
        at_step(trainer, 3, lambda: is_odd_one and action())
        code = None
        if "max_time" in options:  # so that there is something to save, however slow the machine
            trainer.fit(loader(60, 2), max_steps=1, max_time=None)
        try:
            trainer.fit(loader(60, 2), loader(6))
        except (SystemExit, KeyboardInterrupt) as ending:
            code = getattr(ending, "code", "Ctrl-C")
        torch.testing.assert_close(ev.load_weights(name), weights_of(trainer.model), rtol=0, atol=0)
        assert saved_steps(name) == [trainer.result.step]
        found[name] = trainer.result.status, trainer.result.step, code

    class Early(ev.Hook):
        @ev.on(ev.AfterValEpoch)
        def stop(self, event, run):
            if is_odd_one and not event.sanity:
                ev.send(ev.Stop())

    signal.signal(signal.SIGINT, signal.default_int_handler)
    fit("command", lambda: ev.send(ev.Stop()))
    fit("late command", lambda: ev.send(ev.Stop()), device=LateDevice())
    fit("signal", lambda: signal.raise_signal(signal.SIGTERM))
    fit("interrupt", lambda: signal.raise_signal(signal.SIGINT))
    fit("early", hooks=[Early()], val_every_n_steps=2)
    fit("patience", hooks=[ev.EarlyStopping(min_delta=9, patience=1)], val_every_n_steps=2)
    fit("time", max_time=0.3 if is_odd_one else None)
    return found


@EVERY_JOB
def test_a_stop_that_reaches_one_rank_ends_all_at_one_step_with_one_checkpoint(size, strategy):
    found = the_same(on_ranks(size, stops, strategy))
    assert found.pop("time")[0] == "stopped"
    assert found == {
        "command": ("stopped", 4, None),
        "late command": ("stopped", 6, None),
        "signal": ("preempted", 4, 143),
        "interrupt": ("stopped", 4, "Ctrl-C"),
        "early": ("stopped", 2, None),
        "patience": ("stopped", 4, None),
    }


def commands(rank, strategy):
    trainer, tickets = job(strategy=strategy, checkpoint=ev.Checkpoint(keep=None)), []
    applied = record(trainer, ev.CommandApplied, ranks="all")
    at_step(trainer, 1, lambda: tickets.append(ev.send(ev.ScaleLearningRate(factor=0.5))))
    at_step(trainer, 3, lambda: rank == 1 and tickets.append(ev.send(ev.Save())))
    at_step(trainer, 5, lambda: rank == 0 and tickets.append(ev.send(ev.Validate())))
    result = trainer.fit(loader(32, 2), loader(6))
    assert [ticket.result(0).applied for ticket in tickets] == [True, True]
    told = [(each.command.type, each.step) for each in applied]
    return told, result.metrics["train/lr"], saved_steps(result.log_dir)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_commands_apply_once_on_every_rank_whichever_have_sent_them(strategy):
    told = [("scale_learning_rate", 2), ("save", 4), ("validate", 6)]
    assert the_same(on_ranks(2, commands, strategy)) == (told, 0.05, [4, 8])


def stop_in_validation(rank, strategy):
    trainer = job(strategy=strategy, num_sanity_val_steps=0)
    trainer.hook(ev.AfterValIter)(
        lambda e, run: rank == 1 and e.batch_idx == 2 and ev.send(ev.Stop())
    )
    result = trainer.fit(loader(8), DataLoader(dataset(), 2, sampler=range(20)))
    endless = trainer.validate(ev.CycleIterator(loader(8)))
    return result.status, endless


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_stop_does_not_wait_for_the_end_of_a_validation(strategy):
    assert the_same(on_ranks(2, stop_in_validation, strategy)) == ("stopped", {})


def long_pause(rank):
    dist.init_process_group("gloo")
    made, trainer = dist.group.WORLD, job()
    assert rank or trainer.log_dir.name == "version_0"  # a look that the others do not join
    dist.barrier()
    trainer.validate(loader(4))

    @trainer.hook(ev.CommandApplied)
    def shorten_timeouts(event, run):
        is_pause = event.command.type == "pause"
        for group in dist.distributed_c10d._world.pg_map:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3 if is_pause else 99), group)
        if is_pause and rank == 0:
            threading.Timer(4, trainer.send, [ev.Resume()]).start()

    at_step(trainer, 1, lambda: rank == 0 and ev.send(ev.Pause()))
    result = trainer.fit(loader(32))
    dist.barrier()
    return result.step, result.timing.seconds["paused"] > 3, dist.group.WORLD is made


def test_a_pause_outlasts_the_timeout_of_a_group_that_the_script_has_made():
    assert the_same(on_ranks(2, long_pause)) == (4, True, True)


def held_up(rank):
    trainer, steps = job(), []

    @trainer.on(ev.AfterTrainIter, capacity=2, overflow="block")
    def slow(event):
        while len(steps) < 5 or len({*steps[-5:]}) > 1:
            steps.append(trainer.send(ev.Resume()).result().step)

    return trainer.fit(loader(200, 2)).step, steps[-1:]


def test_a_full_mailbox_on_one_rank_holds_all_and_commands_are_still_served():
    (step, [held_at]), second = on_ranks(2, held_up)
    assert (step, second) == (50, (50, []))
    assert held_at <= 4


def poisoned(rank, strategy):
    def step(model, batch):
        run, outputs = ev.current_run(), classify(model, batch)
        return outputs["loss"] * (torch.nan if rank == 1 and run.iter == 2 else 1)

    found = []
    for device in ("cpu", LateDevice()):
        with pytest.raises(ev.NonFiniteLossError, match="in step 3"):
            job(step, strategy=strategy, device=device).fit(loader(40, 2))
        average = ev.EMA()
        skips = job(step, strategy=strategy, device=device, on_nonfinite="skip", hooks=[average])
        result = skips.fit(loader(20, 2))
        found.append((result.step, result.skipped_steps, average.updates, weights_of(skips.model)))
    return found


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_non_finite_loss_on_one_rank_stops_or_skips_on_all(strategy):
    for *counts, weights in the_same(on_ranks(2, poisoned, strategy)):
        assert counts == [4, 1, 4]
        assert all(each.isfinite().all() for each in weights.values())


def waits_for_the_device(rank):
    device, waits = LateDevice(lag=1), []
    trainer = job(device=device)
    trainer.hook(ev.BeforeTrainIter)(lambda event, run: waits.append(len(device.waits)))
    trainer.fit(loader(80, 2))
    return waits[-1] - waits[1]


def test_a_step_does_not_wait_for_the_device():
    assert on_ranks(2, waits_for_the_device) == [0, 0]


def failing(rank, strategy, where):
    def fail():
        if rank == 1 and where == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:
            raise ValueError("a bad sample")

    trainer = job(strategy=strategy, journal=True, log_dir="run", num_sanity_val_steps=0)
    if where == "validation":
        trainer.hook(ev.BeforeValIter)(lambda event, run: fail())
    else:
        at_step(trainer, 2, fail)
    with pytest.raises((ValueError, ev.RankError)) as caught:
        trainer.fit(loader(60), loader())
    with pytest.raises(ev.EvtrainError, match="ended this job"):
        trainer.validate(loader())
    return str(caught.value), getattr(caught.value, "trace", "")


@pytest.mark.parametrize(
    ("size", "strategy", "where"),
    [
        (2, "ddp", "validation"),
        (3, "ddp", "step"),
        (2, "fsdp2", "step"),
        (3, "fsdp2", "validation"),
    ],
)
def test_an_exception_on_one_rank_ends_all_and_is_named(size, strategy, where):
    first, own, *others = on_ranks(size, failing, strategy, where)
    assert own[0] == "a bad sample"
    for message, trace in (first, *others):
        assert message == "Rank 1 failed. ValueError: a bad sample"
        assert "in fail" in trace
    *_, last = ev.replay("run")
    assert (last.status, last.error) == ("failed", f"RankError: {first[0]}")


def test_a_rank_that_is_killed_is_named():
    first, killed, third = on_ranks(3, failing, "ddp", "killed")
    assert killed is None
    assert first[0] == third[0] == "Rank 1 gives no answer: it was killed, or has left."


def one_of_each(rank, port):
    heard, server = threading.Event(), ev.MonitorServer(port=port)
    trainer = loud(classify, momentum, mlp(), subscribers=[server], stall_timeout=2)
    early_look, notices = trainer.log_dir if rank == 1 else None, []

    @trainer.on(ev.AfterTrainIter, ranks=1)
    def broken(event):
        raise KeyError("on the second rank")

    @trainer.on(ev.Stalled)
    async def look(event):
        while "hung_here" in event.stack and len(notices) < 2:
            status = await ev.connect(server.link).status()
            notices[:] = [each.text for each in status.notices if each.text.startswith("Rank 1")]
            notices[:] = notices if any("broken" in each for each in notices) else []
        if "hung_here" in event.stack:
            Path("heard").touch()

    def hung_here():
        for _ in range(WAIT_S * 20 if rank == 1 else 0):
            if Path("heard").exists() or heard.wait(0.05):
                break

    at_step(trainer, 2, hung_here)
    result = trainer.fit(loader(40), loader())
    assert early_look in (None, result.log_dir)
    return result.log_dir, {*result.subscribers} - {"Vigil"}, notices


def test_the_job_has_one_folder_bar_and_monitor_which_shows_trouble_on_any_rank():
    (folder, subscribers, notices), second = on_ranks(2, one_of_each, *free_ports(1))
    assert [folder] == [second[0]] == [path.absolute() for path in Path("runs").iterdir()]
    assert {"ProgressBar", "TensorBoardLogger", "Journal", "MonitorServer"} < subscribers
    assert second[1] == {"MessageHub", "broken"}
    assert "Rank 1: broken failed: KeyError: 'on the second rank'" in notices
    assert any(each.startswith("Rank 1: No step has ended") for each in notices)
    assert [step for step, _ in curve(folder, "train/loss")] == [1, 2, 3, 4, 5]
    assert "val/loss" in board(folder).Tags()["tensors"]


def mistakes(rank):
    def refused(match, trainer, data=None):
        with pytest.raises(ev.ConfigurationError, match=match):
            trainer.fit(data or loader())

    refused("differ in max_epochs: it is 1 on rank 0, and 2 on rank 1", job(max_epochs=rank + 1))
    refused("differ in checkpoint", job(checkpoint=rank == 0))
    refused(r"differ in weight: .*\(1, 4\)", quiet(model=nn.Linear(4, rank + 1)))
    refused("lazy module needs its shape", quiet(model=nn.LazyLinear(3)))
    gathers = job()
    gathers.hook(ev.BeforeTrain)(lambda event, run: rank and run.gather(1))
    refused(r"out of step.* rank 1 at run.gather\(\)", gathers)
    sharded = job(strategy="fsdp2")
    sharded.fit(loader())
    with pytest.raises(ev.ConfigurationError, match="The model is sharded"):
        sharded.validate(loader(), strategy="single")

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 3)) for _ in range(2))

        def forward(self, x):
            return self.experts[rank](x) + 2 * self.experts[1 - rank](x)

    refused("different sharded parts", quiet(classify, model=Experts(), strategy="fsdp2"))
    frozen = quiet(classify, model=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    frozen.model[rank].requires_grad_(False)
    refused("frozen different parameters", frozen)
    refused("differ in the hooks with state", job(hooks=[ev.EMA()] * rank))
    refused("differ in lr of 'default'", quiet(classify, lambda x: sgd(x, 1.0 + rank), mlp()))
    slows, nudges = job(), job()
    at_step(slows, 1, lambda: ev.current_run().optimizer.param_groups[0].update(lr=0.1 + rank))
    refused("different learning rates", slows)
    at_step(nudges, 1, lambda: nudges.model[2].bias.data.add_(torch.rand(5)))
    refused("2.bias has come to differ between rank 0 and rank 1", nudges)

    def clamps(model, batch):
        with torch.no_grad():
            model[0].weight.clamp_(-0.1, 0.1)
        return classify(model, batch)

    refused("changed a parameter in place", job(clamps, strategy="fsdp2"))
    waits = threading.Event()
    with logged() as messages:
        while rank and not Path("told").exists():
            waits.wait(0.01)
        logging.getLogger("evtrain").addFilter(lambda record: Path("told").touch() or True)
        job(stall_timeout=None if rank else 0.05).test(loader())
    assert rank or "Waiting for the other ranks to call test" in messages[0]
    alone = job(strategy="single").fit(loader()).step if rank else 5
    return alone, asyncio.run(job().afit(loader())).step


def test_mistakes_that_would_hang_or_mix_up_the_job_are_refused():
    assert the_same(on_ranks(2, mistakes)) == (5, 3)


@pytest.mark.parametrize("strategy", [*STRATEGIES, ev.FSDP2(print)])
def test_the_same_script_runs_without_a_launcher(strategy):
    assert job(strategy=strategy).fit(loader()).step == 5


def test_bad_options_name_their_cause(monkeypatch):
    with pytest.raises(ev.ConfigurationError, match="strategy='fsdp'"):
        job(strategy="fsdp")
    with pytest.raises(ev.ConfigurationError, match="Did you mean 'mp_policy'"):
        ev.FSDP2(mp_polcy=None)
    with pytest.raises(ev.ConfigurationError, match='ranks of print must be "all"'):
        job().on(ev.AfterRun, ranks="every")(print)
    with pytest.raises(ev.ConfigurationError, match="with one process `shard` is not called"):
        quiet(model=nn.Linear(1, 1, device="meta"), strategy=ev.FSDP2(print)).fit(loader())
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ev.ConfigurationError, match="Launch with torchrun"):
        job().fit(loader())
