"""Promised behaviour that spans several parts of the trainer."""

import json
import math
import re
from pathlib import Path

import anyio
import pytest
import torch
from job import Job
from kit import (
    adam,
    at_step,
    classify,
    curve,
    loader,
    loud,
    ones,
    quiet,
    run_script,
)
from ranks import STRATEGIES, mlp, on_ranks, the_same, token_step, weights_of

import evtrain as ev


def halving(optimizer, run):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def test_the_hub_has_a_steps_learning_rate_before_the_step():
    trainer, rates = quiet(scheduler=halving), []

    @trainer.hook(ev.BeforeTrainIter)
    def look(event, run):
        anyio.run(trainer.flush)
        rates.append(trainer.hub.get_scalar("train/lr").current())

    trainer.fit(ones(3))
    assert rates == [1, 0.5, 0.25]


def test_a_bar_resumed_from_a_checkpoint_at_25_of_100_begins_there():
    first, starts = loud(log_dir="run"), []
    at_step(first, 25, lambda: ev.send(ev.Stop()))
    first.fit(ones(100))

    class Bar(ev.ProgressBar):
        @ev.on(ev.BeforeTrainEpoch)
        def before_train_epoch(self, event):
            super().before_train_epoch(event)
            starts.append(re.search(r"\d+/\d+", str(self.main_progress_bar))[0])

    loud(log_dir="run", subscribers=[Bar()]).fit(ones(100), resume="auto")
    assert starts == ["25/100"]


def test_finalize_leaves_the_points_on_disk_and_no_file_open():
    logger = ev.TensorBoardLogger(".", None)
    logger.log_metrics({"a": 1})
    logger.finalize()
    open_files = [each.resolve() for each in Path("/proc/self/fd").iterdir()]
    assert logger.log_dir.resolve() not in [path.parent for path in open_files]
    assert curve(logger.log_dir, "a") == [(0, 1)]


def test_each_kind_of_stop_resumes_exactly_in_a_new_process():
    def after(*steps):
        return ev.AfterUpdate, lambda event: event.step in steps

    cases = {
        "workers": ("workers", after(13), 1),
        "persistent workers": ("persistent workers", after(13), 1),
        "accumulation": ("accumulation", after(6), 1),
        "an epoch's end": ("plain", (ev.AfterTrainEpoch, lambda event: event.epoch == 0), 1),
        "validation": ("plain", (ev.AfterValIter, lambda event: event.epoch == 1), 1),
        "twice in an epoch": ("plain", after(12, 16), 2),
    }
    before = {name: [] for name in cases}
    for name, (scenario, stop, times) in cases.items():
        for seed in range(times):
            job = Job(scenario, name, seed).stop_at(*stop).fit(resume="auto")
            assert job.result.status == "stopped"
            before[name] += job.trace
    out, _ = run_script(f"""
        import json
        from job import Job

        folders = {[(scenario, name) for name, (scenario, *_) in cases.items()]}
        jobs = [Job(*each, seed=9).fit(resume="auto") for each in folders]
        print(json.dumps([(job.trace, job.outcome()) for job in jobs]))
    """)
    jobs = {kind: Job(kind, f"unbroken {kind}").fit() for kind in {c[0] for c in cases.values()}}
    unbroken = {kind: (job.trace, job.outcome()) for kind, job in jobs.items()}
    for name, (trace, outcome) in zip(cases, json.loads(out), strict=True):
        assert (before[name] + trace, outcome) == unbroken[cases[name][0]], name


def skips(rank, strategy):
    def poisoned(model, batch):
        is_bad = rank == 1 and ev.current_run().iter == 1
        return classify(model, batch)["loss"] * (math.nan if is_bad else 1)

    options = {"strategy": strategy, "scheduler": halving, "on_nonfinite": "skip"}
    result = quiet(poisoned, model=mlp(), **options).fit(loader(16, 2))
    padding = [(torch.ones(2, 4), torch.zeros(2, dtype=torch.long))] * 4
    weightless = quiet(token_step, adam, mlp(), strategy=strategy, accumulate_grad_batches=2)
    weightless.fit(padding)
    return result.skipped_steps, result.metrics["train/lr"], weights_of(weightless.model)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_on_every_rank_a_skip_holds_the_scheduler_and_a_weightless_window_gives_no_nan(strategy):
    skipped, last_rate, weights = the_same(on_ranks(2, skips, strategy))
    assert (skipped, last_rate) == (1, 0.25)  # of three updates in four windows
    torch.testing.assert_close(weights, weights_of(mlp()), rtol=0, atol=0)
