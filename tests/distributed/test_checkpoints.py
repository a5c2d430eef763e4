"""Saving and resuming a job, on as many ranks or on others."""

import errno
import json
from pathlib import Path

import pytest
import torch
from job import Job
from kit import adam, classify, cli, dataset, files_in, loader, quiet
from ranks import STRATEGIES, logged, mlp, on_ranks, the_same, weights_of
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

import evtrain as ev

EVERY_JOB = pytest.mark.parametrize(
    ("size", "strategy"), [(size, each) for size in (2, 3) for each in STRATEGIES]
)
SCENARIOS = {
    "ddp": ["plain", "workers", "accumulation", "lazy sampler", "list", "fp16", "max_size_cycle"],
    "fsdp2": ["plain", "accumulation", "torch stream"],
}


def outcome(job):
    return job.trace, dict(job.result.metrics), weights_of(job.trainer.model)


def broken_and_whole(rank, strategy, resumes):
    """Each call is a launch of its own."""
    found = {}
    for scenario in SCENARIOS[strategy]:
        options = {"strategy": strategy, "hooks": [ev.EMA(0.5)], "max_epochs": 2}
        job = Job(scenario, scenario, seed=int(resumes), **options)
        job.trainer.on(ev.AfterTrainIter, ev.AfterValEpoch, ranks=[1, 2])(job._note)
        if not resumes:
            job.stop_at(ev.AfterTrainIter, lambda event: event.step == 1 and rank == 1)
        found[scenario] = outcome(job.fit(resume="auto"))
        if resumes:
            whole = Job(scenario, f"whole {scenario}", **options | {"hooks": [ev.EMA(0.5)]})
            whole.trainer.on(ev.AfterTrainIter, ev.AfterValEpoch, ranks=[1, 2])(whole._note)
            found[scenario] = found[scenario], outcome(whole.fit())
    return found


@EVERY_JOB
def test_on_as_many_ranks_a_resume_is_exact(size, strategy):
    launches = [on_ranks(size, broken_and_whole, strategy, each) for each in (False, True)]
    for before, after in zip(*launches, strict=True):
        for scenario, (resumed, whole) in after.items():
            assert resumed[0], scenario
            assert (before[scenario][0] + resumed[0], resumed[1]) == whole[:2], scenario
            torch.testing.assert_close(resumed[2], whole[2], rtol=0, atol=0)


def leg(batch_size, until, log_dir="run", **settings):
    trainer = quiet(classify, adam, mlp(), checkpoint=True, log_dir=log_dir, hooks=[ev.EMA(0.5)])
    with logged() as messages:
        samples = dataset(36)
        data = DataLoader(
            samples, batch_sampler=BatchSampler(RandomSampler(samples), batch_size, False)
        )
        result = trainer.fit(data, resume="auto", max_steps=until, seed=1, **settings)
    return weights_of(trainer.model), dict(result.metrics), "".join(messages)


def test_a_run_moves_between_sizes_and_strategies_and_goes_on_where_it_was():
    legs = [(1, "ddp"), (2, "fsdp2"), (3, "fsdp2"), (2, "ddp"), (3, "fsdp2")]
    said = ""
    for number, (size, strategy) in enumerate(legs, 1):
        arguments = 6 // size, 4 * number, strategy
        found = on_ranks(size, lambda _, *given: leg(*given[:2], strategy=given[2]), *arguments)
        said += "".join(messages for *_, messages in found)
    weights, metrics, messages = leg(6, 28)
    assert "saved by 2 ranks, and this job has 3. It goes on from the same point" in said
    assert "saved by 3 ranks, and this job has 1" in messages
    expected = leg(6, 28, "whole")
    torch.testing.assert_close((weights, metrics), expected[:2], rtol=0, atol=1e-5)
    torch.testing.assert_close(ev.load_weights("run"), ev.load_weights("whole"), rtol=0, atol=1e-5)


def samples_seen(rank, size, until, by_sampler):
    values, seen = torch.arange(30.0), []
    sampler = DistributedSampler(values, *(size, rank) if by_sampler else (1, 0))
    trainer = quiet(checkpoint=True, log_dir="run", max_epochs=1, max_steps=until)
    trainer.hook(ev.BeforeTrainIter)(lambda event, run: seen.extend(run.batch.tolist()))
    trainer.fit(DataLoader(values, 2, sampler=sampler), resume="auto")
    return seen


@pytest.mark.parametrize(
    ("size", "by_sampler"),
    [(3, [False, False]), (3, [True, True]), (2, [True, True]), (2, [False, True])],
)
def test_the_epoch_has_each_sample_once_however_it_is_shared_out_afterwards(size, by_sampler):
    before = on_ranks(2, samples_seen, 2, 3, by_sampler[0])
    after = on_ranks(size, samples_seen, size, None, by_sampler[1])
    assert sorted(sample for seen in before + after for sample in seen) == list(range(30))


def recut(rank, size, batch_size, until, by_sampler):
    values, seen = torch.arange(48.0), []
    order = {"sampler": DistributedSampler(values, size, rank)} if by_sampler else {"shuffle": True}

    def step(model, batch):
        return {"loss": model(batch).mean(), "value": batch.mean()}

    trainer = quiet(step, checkpoint=True, log_dir=f"{by_sampler}", max_epochs=1, max_steps=until)
    trainer.hook(ev.BeforeTrainIter)(lambda event, run: seen.extend(run.batch.tolist()))
    result = trainer.fit(DataLoader(values, batch_size, **order), resume="auto")
    return seen, result.metrics["train/value_epoch"]


def test_rounds_of_other_sizes_go_on_from_the_same_sample():
    def both(rank, *leg):
        return [recut(rank, *leg, by_sampler) for by_sampler in (False, True)]

    legs = (2, 3, 1), (3, 4, 2), (2, 5, 3), (2, 4, 4), (2, 3, None)
    ranks = [each for leg in legs for each in on_ranks(leg[0], both, *leg)]
    for found in zip(*ranks, strict=True):
        assert sorted(sample for seen, _ in found for sample in seen) == list(range(48))
        assert found[-1][1] == pytest.approx(23.5)


class Tally(ev.Hook):
    def __init__(self):
        self.state = {"sum": torch.zeros(1)}

    @ev.on(ev.BeforeTrainIter)
    def count(self, event, run):
        self.state["sum"] += run.batch[0].sum()

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Steps(Tally):
    @ev.on(ev.BeforeTrainIter)
    def count(self, event, run):
        self.state["sum"] += 1


def tallies(rank, strategy):
    def fit(steps, log_dir):
        hooks = [Tally(), Steps(), ev.EMA()]
        trainer = quiet(classify, adam, mlp(), strategy=strategy, checkpoint=True, hooks=hooks)
        trainer.fit(loader(32), max_steps=steps, log_dir=log_dir, resume="auto")
        return [each.state["sum"].item() for each in hooks[:2]]

    fit(2, "run")
    return fit(4, "run"), fit(4, "whole")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_rank_gets_its_own_hook_state_back_and_what_is_alike_is_saved_once(strategy):
    (resumed, whole), (other_resumed, other_whole) = on_ranks(2, tallies, strategy)
    assert resumed == whole != other_whole == other_resumed
    (second,) = torch.load("run/checkpoints/step-00000004/state.pt")["ranks"]
    assert [*second["hooks"]] == ["Tally"]


def own_sharding(rank):
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        fully_shard(model[2])
        fully_shard(model)
        model.to_empty(device="cpu")
        for parameter in model.parameters():
            nn.init.constant_(parameter, 0.1)
        model[0].requires_grad_(False)

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    model[1].bias = model[0].bias
    checkpoint = ev.Checkpoint("val/loss", mode="max", include="trainable")
    trainer = quiet(classify, adam, model, strategy=ev.FSDP2(shard), checkpoint=checkpoint)
    result = trainer.fit(loader(), loader(), max_epochs=3, log_dir="run")
    last = weights_of(model)
    best = trainer.load("best")
    score = json.loads((best / "manifest.json").read_text())["score"]["value"]
    assert trainer.validate(loader())["val/loss"] == score > result.metrics["val/loss"]
    return last, result.checkpoint.name


def test_shards_are_plain_files_and_load_as_a_plain_state_dict():
    weights, name = the_same(on_ranks(2, own_sharding))
    files = files_in(Path("run/checkpoints", name))
    pieces = [f"{kind}-0000{rank}.pt" for kind in ("model", "state") for rank in (0, 1)]
    assert {str(each) for each in files} >= {"manifest.json", "model.pt", "state.pt", *pieces}
    for file in Path("run/checkpoints", name).glob("*.pt"):
        torch.load(file, weights_only=True)
    piece = torch.load(Path("run/checkpoints", name, pieces[1]))["model.pt/2.weight"]
    assert (piece["offset"], piece["data"].shape) == ((2, 0), (1, 4))
    facts = json.loads(cli("inspect", "run", "--json").stdout)
    assert (facts["ranks"], facts["weights"]["2.weight"]) == (2, "float32 [3, 4]")
    loaded = ev.load_weights("run")
    assert {type(each) for each in loaded.values()} == {torch.Tensor}
    assert "0.weight" not in loaded
    torch.testing.assert_close(loaded, {key: weights[key] for key in loaded}, rtol=0, atol=0)


def damage(rank):
    def fit(steps):
        checkpoint = ev.Checkpoint(every_n_steps=1, keep=2)
        trainer = quiet(classify, adam, mlp(), strategy="fsdp2", checkpoint=checkpoint)
        starts = []
        trainer.hook(ev.BeforeTrain)(lambda event, run: starts.append(event.step))
        trainer.fit(loader(40), max_steps=steps, log_dir="run", resume="auto")
        return starts[0]

    fit(2)
    if rank == 1:
        file = Path("run/checkpoints/step-00000002/state-00001.pt")
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    start = fit(3)
    assert fit(3) == 3  # a job that has finished may be launched again
    return start


def test_damage_to_one_ranks_file_makes_all_fall_back():
    assert on_ranks(2, damage) == [1, 1]


def full_disk(rank, strategy):
    checkpoint = ev.Checkpoint(every_n_steps=5)
    trainer = quiet(classify, adam, mlp(), strategy=strategy, checkpoint=checkpoint, log_dir="run")
    real = torch.save

    def failing_save(content, file, **pickling):
        is_full = rank == (strategy == "fsdp2") and Path("run/checkpoints/step-00000005").exists()
        if is_full and not pickling:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(content, file, **pickling)

    torch.save = failing_save
    with pytest.raises(ev.CheckpointError, match=r"step 10 .*No space left") as caught:
        trainer.fit(loader(400), max_epochs=100)
    return str(caught.value), trainer.result.step


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_save_that_fails_on_one_rank_fails_all_and_keeps_the_one_before(strategy):
    message, _ = the_same(on_ranks(2, full_disk, strategy))
    assert ("on rank 1" in message) == (strategy == "fsdp2")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000005"]
    assert ev.load_weights("run").keys() == mlp().state_dict().keys()


def by_the_clock(rank):
    checkpoint = ev.Checkpoint(every_minutes=1e-9 if rank == 1 else None, keep=None)
    trainer = quiet(classify, adam, mlp(), checkpoint=checkpoint, log_dir=f"run of {rank}")
    return trainer.fit(loader(24)).log_dir.name


def test_one_ranks_clock_saves_for_all_in_rank_0s_folder():
    assert on_ranks(2, by_the_clock) == ["run of 0"] * 2
    assert [path.name for path in Path().iterdir()] == ["run of 0"]
    assert {"1", "2", "3"} <= {path.name[-1] for path in Path("run of 0/checkpoints").iterdir()}


def nothing_shared(rank):
    def fit(folder, **options):
        checkpoint = ev.Checkpoint(directory=f"memory://{folder}")  # each process has its own
        return quiet(classify, adam, mlp(), checkpoint=checkpoint).fit(loader(), **options)

    with pytest.raises(ev.ConfigurationError, match=r"Rank 1 does not see .*every rank writes"):
        fit("sharded", strategy="fsdp2")
    saved = fit("whole").checkpoint
    with pytest.raises(ev.CheckpointError, match=r"Rank 1 does not see .*copy it to each node"):
        fit("whole", resume="auto")
    return saved.name


def test_without_a_shared_folder_ddp_saves_and_the_rest_is_refused():
    assert on_ranks(2, nothing_shared) == ["step-00000003"] * 2
