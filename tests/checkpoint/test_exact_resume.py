"""Stop anywhere, and go on to the same bits."""

import argparse
import contextlib
import json
import logging
import random
import shutil
import threading
from pathlib import Path

import pytest
import torch
from job import SCENARIOS, Augmented, Job, ShuffleBuffer, shuffled, torch_pick
from kit import (
    adam,
    assert_same_bits,
    at_step,
    batches,
    classify,
    curve,
    dataset,
    loader,
    loud,
    network,
    ones,
    plain_loop,
    quiet,
    record,
    run_script,
    sgd,
)
from late_device import LateDevice
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import evtrain as ev
from evtrain.bus.core import Gate

PERSISTENT_ONLY = {"num_workers": 2, "persistent_workers": True}


def stopped_after(step, scenario, log_dir, **options):
    return Job(scenario, log_dir, **options).stop_at(ev.AfterUpdate, lambda e: e.step == step)


def test_stopped_after_any_step_and_resumed_in_a_new_process():
    unbroken = Job("plain", "unbroken").fit()
    traces = [stopped_after(n, "plain", f"at {n}").fit().trace for n in range(1, 31)]
    out, _ = run_script("""
        import json
        from job import Job

        jobs = [Job("plain", f"at {n}", seed=n).fit(resume="auto") for n in range(1, 31)]
        print(json.dumps([(job.trace, job.outcome()) for job in jobs]))
    """)
    for before, (after, outcome) in zip(traces, json.loads(out), strict=True):
        assert before + after == unbroken.trace
        assert outcome == unbroken.outcome()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_stopped_and_resumed_at_every_step(scenario):
    unbroken, trace = Job(scenario, "unbroken").fit(), []
    for step in range(1, unbroken.result.step + 2):
        # Another seed each time: nothing may depend on how the process happens to start.
        job = stopped_after(step, scenario, "broken", seed=step - 1).fit(resume="auto")
        trace += job.trace
    assert trace == unbroken.trace
    assert (job.result.status, job.outcome()) == ("finished", unbroken.outcome())


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_resumed_from_an_epochs_end_and_from_a_save_that_did_not_stop_it(scenario):
    unbroken = Job(scenario, "unbroken", checkpoint=ev.Checkpoint(keep=None, every_n_steps=7)).fit()
    saved = sorted(Path("unbroken/checkpoints").iterdir())
    for path in saved[:2]:
        job = Job(scenario, path.name, seed=1).fit(resume=path)
        assert job.trace == unbroken.trace[-len(job.trace) :]
        assert job.outcome() == unbroken.outcome()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_second_fit_goes_on_alike(scenario):
    unbroken, job = Job(scenario, "unbroken").fit(), Job(scenario, "broken")
    job.stop_at(ev.AfterUpdate, lambda event: event.step in (2, 5)).fit().fit().fit()
    assert (job.trace, job.outcome()) == (unbroken.trace, unbroken.outcome())


@pytest.mark.parametrize("scenario", ["plain", "persistent workers", "validation by steps"])
@pytest.mark.parametrize("command", [ev.Stop, ev.Save])
def test_stopped_or_saved_during_validation(scenario, command):
    unbroken, job = Job(scenario, "unbroken").fit(), Job(scenario, "broken")

    @job.trainer.hook(ev.AfterValIter)
    def interrupt(event, run):
        if event.epoch == 1 and event.batch_idx == 0:
            ev.send(command())
        elif event.epoch == 1:
            raise MemoryError

    with pytest.raises(MemoryError) if command is ev.Save else contextlib.nullcontext():
        job.fit()
    resumed = Job(scenario, "broken", seed=1).fit(resume="auto")
    assert resumed.trace[0][:2] == ["after_val_epoch", 1]
    assert (job.trace + resumed.trace, resumed.outcome()) == (unbroken.trace, unbroken.outcome())


@pytest.mark.parametrize("max_steps", [7, 10])
def test_a_run_saved_at_its_last_step_still_validates_once(max_steps):
    unbroken = Job("plain", "unbroken", max_steps=max_steps).fit()
    stopped_after(max_steps, "plain", "broken", max_steps=max_steps).fit()
    for validations in (1, 0):
        job = Job("plain", "broken", seed=1, max_steps=max_steps)
        seen = record(job.trainer, ev.AfterValEpoch)
        result = job.fit(resume="auto").result
        assert (len(seen), result.epoch) == (validations, unbroken.result.epoch)
        assert result.metrics["val/loss"] == unbroken.result.metrics["val/loss"]


@pytest.mark.parametrize("limit", [{"max_steps": 7}, {"max_steps": 10}, {"max_epochs": 2}])
def test_a_higher_limit_goes_on_counting(limit):
    Job("plain", "broken", **limit).fit()
    job = Job("plain", "broken", seed=1).fit(resume="auto")
    assert job.outcome() == Job("plain", "unbroken").fit().outcome()


def test_the_number_of_workers_may_change():
    def job(log_dir, workers):
        made = Job("plain", log_dir)
        made.train = shuffled(num_workers=workers)
        return made

    job("broken", 2).fit(max_steps=13)
    assert job("broken", 1).fit(resume="auto").outcome() == job("unbroken", 2).fit().outcome()


class Counted(Dataset):
    reads = 0

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor(float(index))


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: ev.CombinedLoader(data)])
def test_an_ordinary_loader_skips_without_loading(wrap):
    quiet(checkpoint=True, log_dir="run").fit(wrap(DataLoader(Counted(), 10, True)), max_steps=90)
    data, trainer = Counted(), quiet(checkpoint=True, log_dir="run")
    replays = record(trainer, ev.DataReplayed)
    result = trainer.fit(wrap(DataLoader(data, 10, True)), resume="auto")
    assert (data.reads, result.step, replays) == (100, 100, [])
    assert trainer.model.w.item() == pytest.approx(-sum(range(1000)) / 10)


def test_before_train_has_the_checkpoints_metrics_however_late_it_is_delivered():
    quiet(checkpoint=True, log_dir="run", max_steps=2).fit(ones(5))
    trainer, trained = quiet(log_dir="run"), threading.Event()
    starts = record(trainer, ev.BeforeTrain)
    gate = Gate(trained.is_set, lambda: None)
    trainer.hook(ev.BeforeRun)(lambda event, run: run.session.bus.hold(gate))
    at_step(trainer, 5, trained.set)
    trainer.fit(ones(5), resume="auto")
    assert starts[0].metrics["train/loss"] == -1


def test_the_hub_the_bars_and_tensorboard_carry_on(capsys):
    first = loud(checkpoint=ev.Checkpoint(every_n_steps=10), log_dir="run")
    at_step(first, 15, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        first.fit(iter(ones(20)))
    shutil.move("run", "moved")
    trainer, at_start = loud(log_dir="moved"), []
    epochs = record(trainer, ev.BeforeTrainEpoch)

    @trainer.on(ev.BeforeTrain)
    async def look(event):
        at_start.append((Path(event.resumed_from).name, event.metrics["train/loss"]))

    capsys.readouterr()
    trainer.fit(iter(ones(20)), resume="auto")
    assert curve("moved", "train/loss") == [(step, 1 - step) for step in range(1, 21)]
    assert curve("moved", "train/loss_epoch") == [(20, -9.5)]
    assert (at_start, epochs[0].batch_idx) == ([("step-00000010", -9)], 10)
    loss = trainer.hub.get_scalar("train/loss")
    assert (len(loss), loss.max(), trainer.hub.get_info("step")) == (11, -9, 20)
    shown = capsys.readouterr().err
    assert "Replaying data: 100% 10/10" in shown
    assert "Epoch 0: 100% 20/20" in shown


def test_going_back_in_one_trainer_replaces_the_later_steps():
    trainer = loud(checkpoint=ev.Checkpoint(keep=None), log_dir="run")
    trainer.fit(ones(2), max_epochs=3)
    trainer.fit(ones(2), resume="run/checkpoints/step-00000002", max_epochs=2)
    assert curve("run", "train/loss") == [(1, 0), (2, -1), (3, -2), (4, -3)]
    assert trainer.hub.get_scalar("train/loss").min() == -3


def test_a_stop_leaves_no_stray_epoch_mean():
    trainer = loud(log_dir="run")
    at_step(trainer, 2, lambda: ev.send(ev.Stop()))
    trainer.fit(ones(4))
    loud(log_dir="run").fit(ones(4), resume="auto")
    assert curve("run", "train/loss_epoch") == [(4, -1.5)]


class Meddler(ev.Hook):
    """Does what people do at an epoch's edges. None of it may happen twice."""

    def __init__(self):
        self.batches, self.temperature, self.history = 0, None, []

    @ev.on(ev.BeforeTrainEpoch)
    def begin(self, event, run):
        self.batches, self.temperature = 0, 1 + event.epoch
        run.optimizer.param_groups[0]["lr"] *= 0.5 + random.random()
        run.model[4].bias.data.add_(0.1)
        if event.epoch == 1:
            run.model[0].requires_grad_(True)
            run.optimizer.add_param_group({"params": run.model[0].parameters()})
            run.model[1].eval()

    @ev.on(ev.BeforeTrainIter)
    def count(self, event, run):
        self.batches += 1
        run.batch = run.batch[0] * self.temperature / self.batches, run.batch[1]

    @ev.on(ev.AfterTrainEpoch)
    def end(self, event, run):
        self.history.append(torch.rand(()).item())

    def state_dict(self):
        return {"batches": self.batches, "history": self.history}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("step", [2, 5, 7, 12])
def test_hooks_at_an_epochs_edges_change_nothing_twice(step):
    def run(log_dir, seed, **options):
        model, hook = network(seed), Meddler()
        random.seed(seed)
        model[0].requires_grad_(False)
        trainer = quiet(classify, adam(model[1:]), model, hooks=[hook], checkpoint=True)
        trainer.fit(loader(shuffle=True), log_dir=log_dir, max_epochs=3, resume="auto", **options)
        return model, hook.history

    run("broken", 0, max_steps=step)
    (model, history), (expected, expected_history) = run("broken", 1), run("unbroken", 0)
    assert_same_bits(model, expected)
    assert history == expected_history


def test_what_the_script_freezes_is_the_scripts_choice():
    model = network()
    model[0].requires_grad_(False)
    quiet(classify, adam, model, checkpoint=True, log_dir="run").fit(loader())
    thawed = quiet(classify, adam, network(), checkpoint=True, log_dir="run", max_epochs=2)
    thawed.fit(loader(), resume="auto")
    assert not torch.equal(thawed.model[0].weight, model[0].weight)


def test_a_models_own_generator_and_parameters_outside_it():
    def run(log_dir, seed, **options):
        model, scale = network(seed), nn.Parameter(torch.ones(()))
        model.generator = torch.Generator().manual_seed(seed)
        # As when groups are made from a set of names: the order differs from process to process.
        parameters = [scale, *list(model.parameters())[:: -1 if seed else 1]]

        def step(model, batch):
            x, y = batch
            return classify(model, (scale * x + torch.rand(4, generator=model.generator), y))

        trainer = quiet(step, torch.optim.Adam(parameters), model, checkpoint=True, log_dir=log_dir)
        trainer.fit(loader(), loader(8), max_epochs=2, resume="auto", **options)
        return model

    run("broken", 0, max_steps=7)
    assert_same_bits(run("broken", 1), run("unbroken", 0))


def test_named_optimizers_with_scaled_rates():
    def run(log_dir, **options):
        model = network()
        optimizers = {"body": adam(model[:2]), "head": sgd(model[4], 0.1, momentum=0.9)}
        cosine = torch.optim.lr_scheduler.LambdaLR
        schedule = {"head": lambda o, run: cosine(o, lambda n, of=run.total_steps: 1 - n / of)}
        trainer = quiet(classify, optimizers, model, scheduler=schedule, checkpoint=True)
        at_step(trainer, 3, lambda: ev.send(ev.ScaleLearningRate(factor=0.3, optimizer="head")))
        at_step(trainer, options.get("stop"), lambda: ev.send(ev.Stop()))
        trainer.fit(loader(), log_dir=log_dir, max_epochs=2, resume="auto")
        return model

    run("broken", stop=3)
    assert_same_bits(run("broken"), run("unbroken"))


def test_a_stream_has_a_plain_loops_batches_unless_it_shares_a_generator_with_the_step():
    def trained(train):
        random.seed(0)
        return train(network(), DataLoader(ShuffleBuffer(random.randrange), 4))

    def fit(model, data):
        quiet(classify, adam, model, max_epochs=3).fit(data)
        return model

    assert_same_bits(trained(fit), trained(lambda model, data: plain_loop(model, data, 3)))


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_augment_every_batch_anew_and_see_the_users_dataset(persistent):
    class Noise(Augmented):
        def __getitem__(self, index):
            draws = torch.rand(()).item(), random.random(), self.own.random()
            return torch.tensor([*draws, self.mark])

    def mark(worker_id):
        assert type(get_worker_info().dataset) is Noise
        get_worker_info().dataset.mark = 7

    seen, trainer = [], quiet(max_epochs=3)
    trainer.hook(ev.BeforeTrainIter)(lambda event, run: seen.append(run.batch))
    options = {"worker_init_fn": mark, "persistent_workers": persistent}
    trainer.fit(DataLoader(Noise(8), 2, num_workers=2, **options))
    values = torch.cat(seen)
    assert (len(values[:, :3].unique()), values[:, 3].unique().tolist()) == (72, [7])


def test_data_that_cannot_repeat_itself_is_reported(caplog):
    def run(order, **options):
        data = DataLoader(dataset(), 4, sampler=order)
        quiet(classify, adam, network(), checkpoint=True, log_dir="run").fit(data, **options)

    run(list(range(20)), max_steps=2)
    run(list(range(20)), max_steps=3, resume="auto")
    assert caplog.text == ""
    with pytest.raises(ev.CheckpointError, match="does not begin as it did before"):
        run(list(reversed(range(20))), resume="auto")


@pytest.mark.parametrize(("size", "without", "steps"), [(3, (), 5), (4, "data", 6), (4, (), 4)])
def test_other_data_begins_the_epoch_anew(size, without, steps, caplog):
    quiet(checkpoint=True, log_dir="run").fit(ones(4), max_steps=2)
    with caplog.at_level(logging.WARNING):
        result = quiet(log_dir="run").fit(ones(size), resume="auto", resume_without=without)
    assert (result.step, "begins anew" in caplog.text) == (steps, steps != 4)


def test_a_stop_during_the_replay_keeps_the_place():
    def stream(stop_at=None):
        for number in range(10):
            if number == stop_at:
                ev.send(ev.Stop())
                ev.send(ev.ScaleLearningRate(factor=1))  # so that there is something to save
            yield torch.tensor([float(number)])

    def fit(data, **options):
        trainer = quiet(checkpoint=True, log_dir="run")
        return trainer.fit(data, resume="auto", **options).step, trainer.model.w.item()

    assert fit(stream(), max_steps=6) == (6, -15)
    assert fit(stream(stop_at=2)) == (6, -15)
    assert fit(stream()) == (10, -45)


def test_max_time_is_a_total_over_resumes(caplog):
    def fit(**options):
        trainer = quiet(checkpoint=True, log_dir="run")
        return trainer.fit(ev.CycleIterator(ones(3)), resume="auto", **options)

    first = fit(max_time=0.3)
    assert (first.status, fit(max_time=0.3).step) == ("stopped", first.step)
    assert "nothing to train" in caplog.text
    assert fit(max_time=600, max_steps=first.step + 2).step == first.step + 2


@pytest.mark.parametrize(
    "scenario", ["plain", "workers", "list", "max_size_cycle", "state_dict", "torchdata"]
)
def test_after_a_failed_step_another_fit_trains_on_the_same_samples(scenario):
    def labels(fails):
        job, seen = Job(scenario, f"run {fails}", max_epochs=1, accumulate_grad_batches=2), []

        @job.trainer.hook(ev.BeforeUpdate)
        def note(event, run):
            if event.step == 1 and fails:
                raise MemoryError(fails.pop())
            seen.append(
                (run.batch["b"][0] if isinstance(run.batch, dict) else run.batch)[1].tolist()
            )

        with contextlib.suppress(MemoryError):
            job.fit()
        job.fit()
        return seen[:2], job.result.step

    assert labels(["once"]) == labels([])


def test_after_a_failed_step_an_iterator_loses_only_that_batch():
    data, trainer = iter(batches(1, 2, 4, 8, 16)), quiet()

    @trainer.hook(ev.BeforeUpdate)
    def fail(event, run):
        assert run.batch != 4

    with pytest.raises(AssertionError):
        trainer.fit(data)
    assert (trainer.fit(data).step, trainer.model.w) == (4, -27)


class Sharded(IterableDataset):
    """Every worker makes the same shuffle, and takes its share."""

    def __init__(self):
        self.order = random.Random(0)

    def __iter__(self):
        worker = get_worker_info()
        return iter(torch.tensor(self.order.sample(range(20), 20))[worker.id :: 2].float())


class Paired(Counted):
    def __init__(self):
        self.image, self.mask = random.Random(5), random.Random(5)

    def __getitem__(self, index):
        return torch.tensor([self.image.random(), self.mask.random()])


def batches_seen(data, **options):
    seen, trainer = [], quiet(max_epochs=2, **options)
    trainer.hook(ev.BeforeTrainIter, ev.BeforeValIter)(lambda event, run: seen.append(run.batch))
    trainer.fit(data, data, num_sanity_val_steps=0)
    return torch.cat(seen)


def test_generators_that_agree_go_on_agreeing_in_workers():
    passes = batches_seen(DataLoader(Sharded(), 5, **PERSISTENT_ONLY)).view(4, 20)
    assert [sorted(each) for each in passes.tolist()] == [list(range(20))] * 4
    assert not torch.equal(passes[0], passes[2])
    pairs = batches_seen(DataLoader(Paired(), 100, **PERSISTENT_ONLY))
    assert torch.equal(pairs[:, 0], pairs[:, 1])


@pytest.mark.parametrize("stop", [4, 6, 8, 11])
def test_hooks_that_send_commands_freeze_or_seldom_draw(stop):
    def run(log_dir, crash_after=None):
        trainer = quiet(classify, adam, network()[:3], checkpoint=ev.Checkpoint(every_n_steps=1))

        @trainer.hook(ev.BeforeTrainEpoch, ev.AfterTrainEpoch)
        def at_the_edges(event, run):
            ev.send(ev.ScaleLearningRate(factor=0.8))
            run.model[0].requires_grad_(False)

        at_step(trainer, 2, lambda: trainer.model.requires_grad_(True))
        at_step(trainer, 7, lambda: trainer.model.requires_grad_(True))
        trainer.hook(ev.AfterUpdate, every_n_steps=7)(lambda event, run: torch.rand(3))
        at_step(trainer, crash_after and crash_after + 1, lambda: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            data = DataLoader(ShuffleBuffer(torch_pick), 4)
            trainer.fit(data, log_dir=log_dir, max_epochs=3, resume="auto")
        return trainer.model

    run("broken", stop)
    assert_same_bits(run("broken"), run("unbroken"))


def test_a_sampler_whose_length_depends_on_the_epoch_keeps_its_place(caplog):
    class Growing(list):
        def set_epoch(self, epoch):
            self[:] = range(4 * (epoch + 2))

    def fit(**options):
        data = DataLoader(dataset(), 4, sampler=Growing(range(8)))
        trainer = quiet(classify, adam, network(), checkpoint=True, log_dir="run", max_epochs=3)
        return trainer.fit(data, resume="auto", **options).step

    assert (fit(max_steps=3), fit(), caplog.text) == (3, 9, "")


def test_the_scripts_own_settings_are_not_restored():
    def fit(epoch):
        data = Augmented()
        data.args = argparse.Namespace(epoch=epoch)
        trainer = quiet(classify, adam, network(), checkpoint=True, log_dir="run", max_epochs=epoch)
        trainer.fit(DataLoader(data, 4), resume="auto")
        return data.args.epoch

    assert (fit(1), fit(2)) == (1, 2)


def test_numbers_that_arrive_late_are_in_the_checkpoint():
    stopped_after(13, "plain", "broken", device=LateDevice()).fit()
    resumed = Job("plain", "broken", seed=1, device=LateDevice()).fit(resume="auto")
    assert resumed.outcome() == Job("plain", "unbroken").fit().outcome()


def test_the_loss_scale_is_restored():
    def scale(log_dir, steps):
        trainer = quiet(lambda model, x: model(x).sum() * 1e38, precision="fp16", checkpoint=True)
        path = trainer.fit(ones(9), max_steps=steps, log_dir=log_dir, resume="auto").checkpoint
        return torch.load(path / "state.pt")["scalers"][None]["scale"]

    assert (scale("run", 2), scale("run", 5)) == (2**14, 2**11)  # halved at each overflow


class FirstFew:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(range(self.count))


def test_what_a_script_or_a_hook_sets_on_a_sampler_stands():
    train, val, trainer = FirstFew(4), FirstFew(2), quiet(num_sanity_val_steps=0)
    trainer.hook(ev.AfterTrainEpoch)(lambda event, run: setattr(val, "count", val.count + 1))
    passes = record(trainer, ev.AfterValEpoch, ev.AfterTrainEpoch)
    loaders = [DataLoader(Counted(), sampler=each, **PERSISTENT_ONLY) for each in (train, val)]
    for epochs, train.count in enumerate([4, 6, 8], 1):
        trainer.fit(*loaders, max_epochs=epochs)
    assert [each.total_batches for each in passes] == [2, 4, 3, 6, 4, 8]


def test_a_curriculum_that_a_hook_sets_resumes(caplog):
    def run(log_dir, **options):
        indices = [0, 1]
        data = DataLoader(dataset(), 2, sampler=torch.utils.data.SubsetRandomSampler(indices))
        trainer = quiet(classify, adam, network(), checkpoint=True, log_dir=log_dir, max_epochs=3)
        trainer.hook(ev.BeforeTrainEpoch)(lambda e, run: indices.__init__(range(6 * e.epoch + 6)))
        trainer.fit(data, resume="auto", **options)
        return trainer.model

    run("broken", max_steps=5)
    assert_same_bits(run("broken"), run("unbroken"))
    assert caplog.text == ""
