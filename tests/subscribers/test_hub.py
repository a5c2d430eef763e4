import asyncio
import math
import statistics
import tracemalloc

import anyio
import pytest
import torch
from kit import adam, batches, classify, echo_step, loader, network, ones, quiet

import evtrain as ev


async def test_the_hub_follows_the_run():
    trainer, views = quiet(max_epochs=2), []

    @trainer.hook(ev.BeforeTrain, ev.BeforeTrainEpoch, ev.BeforeTrainIter)
    def look(event, run):
        anyio.run(trainer.flush)
        keys = "epoch", "iter", "max_epochs", "max_iters"
        views.append((event.type, *map(trainer.hub.get_info, keys)))

    await trainer.afit(ones(4))
    assert views[0] == ("before_train", 0, 0, 2, 8)
    assert views[6:9] == [
        ("before_train_epoch", 1, 4, 2, 8),
        ("before_train_iter", 1, 4, 2, 8),
        ("before_train_iter", 1, 5, 2, 8),
    ]


@pytest.mark.parametrize("metainfo", [{"classes": ("cat", "dog"), "ids": {1: "cat"}}, {}])
def test_dataset_meta_is_the_datasets_metainfo(metainfo):
    trainer, data = quiet(classify, adam, network()), loader()
    data.dataset.metainfo = metainfo
    trainer.fit(data)
    assert trainer.hub.get_info("dataset_meta") == metainfo
    trainer.fit(loader())
    with pytest.raises(KeyError, match="dataset_meta is not found"):
        trainer.hub.get_info("dataset_meta")


def test_learning_rates_are_named_by_optimizer_and_group():
    def rates(optimizer):
        trainer = quiet(classify, optimizer, network())
        trainer.fit(loader(4))
        names = [name for name in trainer.hub.scalar_names if "lr" in name]
        return {name: trainer.hub.get_scalar(name).current() for name in names}

    def part(index, lr):
        return lambda model: torch.optim.SGD(model[index].parameters(), lr)

    def grouped(model):
        groups = [{"params": model[i].parameters(), "lr": i / 8} for i in (0, 1, 4)]
        groups[2]["name"] = "head"
        return torch.optim.SGD(groups)

    assert rates(adam) == {"train/lr": 0.01}
    named = rates({"gen": part(0, 0.1), "disc": part(4, 0.2)})
    assert named == {"train/gen.lr": 0.1, "train/disc.lr": 0.2}
    assert rates(grouped) == {"train/lr": 0, "train/lr.1": 0.125, "train/lr.head": 0.5}


def test_each_stage_has_its_prefix_and_each_trainer_its_hub():
    trainer, other = quiet(echo_step), quiet()
    trainer.fit(batches(4, 1, 7), batches(2, 4))
    trainer.test(batches(9))
    loss = trainer.hub.get_scalar("train/loss")
    assert (loss.current(), loss.mean(), loss.min(), loss.max()) == (7, 4, 1, 7)
    assert (loss.mean(2), loss.min(1), loss.max(2), loss.mean(10**6)) == (4, 7, 7, 4)
    assert [trainer.hub.get_scalar(f"{stage}/loss").current() for stage in ("val", "test")] == [
        3,
        9,
    ]
    assert other.hub.scalar_names == []
    with pytest.raises(KeyError, match="Did you mean 'train/loss'"):
        trainer.hub.get_scalar("train/los")


def test_users_store_their_own():
    hub = ev.MessageHub()
    hub.update_info("commit", "abc")
    for value in (torch.tensor(2), math.nan, 1):
        hub.update_scalar("mine", value)
    assert (hub.get_info("commit"), hub.get_info("other", None)) == ("abc", None)
    assert math.isnan(hub.get_scalar("mine").min())
    assert hub.get_scalar("mine").max(1) == 1


def test_memory_is_bounded_and_whole_run_figures_stay_right():
    hub, values = ev.MessageHub(), [float((n * 7919) % 1000 - n / 100) for n in range(200_000)]
    tracemalloc.start()
    for value in values:
        hub.update_scalar("x", value)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    history = hub.get_scalar("x")
    assert held < 300_000
    assert (len(history), history.min(), history.max()) == (len(values), min(values), max(values))
    assert history.mean() == pytest.approx(statistics.fmean(values))
    assert history.mean(10_000) == pytest.approx(statistics.fmean(values[-10_000:]))
    for window in (0, 10_001):
        with pytest.raises(ValueError, match="window must be"):
            history.mean(window)


@pytest.mark.parametrize("window", [1, 2])
async def test_each_step_has_its_rate_once_and_the_current_one_is_never_behind(window):
    loop, seen = asyncio.get_running_loop(), []

    def step(model, batch):  # no hook, for which `BeforeTrainIter` would be built anyway
        asyncio.run_coroutine_threadsafe(trainer.flush(), loop).result()
        if ev.current_run().iter % window == window - 1:
            seen.append(trainer.hub.get_scalar("train/lr").current())
        return model(batch).mean()

    def halving(optimizer, run):
        return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    trainer = quiet(step, scheduler=halving, accumulate_grad_batches=window)
    await trainer.afit(ones(4 * window))
    rates = trainer.hub.get_scalar("train/lr")
    assert (seen, len(rates), rates.mean()) == ([1, 1, 0.5, 0.5], 4, 0.75)
