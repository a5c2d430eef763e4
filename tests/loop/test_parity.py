"""The same bits as a hand-written loop, whatever looks on."""

import asyncio
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from kit import (
    WAIT_S,
    adam,
    assert_same_bits,
    at_step,
    classify,
    dataset,
    loader,
    loud,
    network,
    plain_loop,
    quiet,
    run_script,
)
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import evtrain as ev


def noisy(model, batch):
    """Draws from all three global generators, in validation too."""
    inputs, targets = batch
    noise = torch.randn_like(inputs) * random.random() * np.random.rand()
    return classify(model, (inputs + noise, targets))


def seeded_network():
    random.seed(0)
    np.random.seed(0)
    return network()


@pytest.fixture
def expected():
    return plain_loop(seeded_network(), loader(shuffle=True), 3, step=noisy)


@pytest.mark.parametrize(
    "validation", [{"limit_val_batches": 0}, {}, {"val_every_n_steps": 1}, {"val_every_n_steps": 5}]
)
def test_same_bits_with_dropout_validation_and_bad_subscribers(expected, validation):
    after_plain_loop = torch.get_rng_state()
    checkpoint = ev.Checkpoint(every_n_steps=2)
    trainer = loud(noisy, adam, seeded_network(), max_epochs=3, checkpoint=checkpoint, **validation)
    over = threading.Event()
    trainer.hook(ev.AfterTrain)(lambda event, run: over.set())
    trainer.on(ev.Event, capacity=2)(lambda event: over.wait(WAIT_S))
    trainer.on(ev.Event)(lambda event: 1 / 0)
    at_step(trainer, 7, lambda: ev.send(ev.Validate()))

    @trainer.on(ev.AfterTrainIter)
    async def slow(event):
        await asyncio.sleep(0.002)

    trainer.fit(loader(shuffle=True), loader(8, shuffle=True))
    assert_same_bits(trainer.model, expected)
    assert torch.equal(torch.get_rng_state(), after_plain_loop)


async def _inside_a_loop(fit):
    return fit()


def _in_a_thread(fit):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fit).result()


@pytest.mark.parametrize("caller", ["script", "event loop", "thread", "afit"])
def test_same_bits_from_any_caller_and_nothing_is_left_behind(expected, caller):
    trainer, data = loud(noisy, adam, seeded_network(), max_epochs=3), loader(shuffle=True)

    @trainer.on(ev.Event)
    async def watch(event):
        pass

    def leftovers():
        return set(threading.enumerate()), [signal.getsignal(n) for n in signal.valid_signals()]

    before = leftovers()
    {
        "script": lambda: trainer.fit(data),
        "event loop": lambda: asyncio.run(_inside_a_loop(lambda: trainer.fit(data))),
        "thread": lambda: _in_a_thread(lambda: trainer.fit(data)),
        "afit": lambda: asyncio.run(trainer.afit(data)),
    }[caller]()
    assert leftovers() == before
    assert_same_bits(trainer.model, expected)


@pytest.mark.parametrize("pause_at", [2, 5, 7, 14])
@pytest.mark.parametrize("by", ["max_steps", "Stop"])
def test_a_second_fit_goes_on_to_the_same_bits(expected, pause_at, by):
    trainer = quiet(noisy, adam, seeded_network(), max_epochs=3)
    if by == "Stop":
        at_step(trainer, pause_at, lambda: ev.send(ev.Stop()))
    limit = {"max_steps": pause_at} if by == "max_steps" else {}
    assert trainer.fit(loader(shuffle=True), loader(8), **limit).step == pause_at
    trainer.test(loader(8))
    assert trainer.fit(loader(shuffle=True), loader(8)).step == 15
    assert_same_bits(trainer.model, expected)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"generator": torch.Generator().manual_seed(5)},
        lambda: {"num_workers": 1},
        lambda: {"num_workers": 1, "persistent_workers": True},
    ],
)
@pytest.mark.parametrize("pause_at", [2, 7])
def test_a_second_fit_keeps_the_shuffle_of_any_loader(options, pause_at):
    expected = plain_loop(network(), loader(shuffle=True, **options()), 3)
    trainer = quiet(classify, adam, network(), max_epochs=3)
    data = loader(shuffle=True, **options())
    trainer.fit(data, max_steps=pause_at)
    trainer.fit(data)
    assert_same_bits(trainer.model, expected)


def test_validating_on_the_training_loader_leaves_its_generator_alone():
    def data():
        return loader(shuffle=True, generator=torch.Generator().manual_seed(5))

    expected, shared = plain_loop(network(), data(), 2), data()
    trainer = quiet(classify, adam, network(), max_epochs=2)
    trainer.fit(shared, shared)
    assert_same_bits(trainer.model, expected)


def test_same_bits_with_accumulation_clipping_and_a_schedule():
    def schedule(optimizer, run=None):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)

    data, expected = list(loader(24)), network()
    optimizer = adam(expected)
    scheduler = schedule(optimizer)
    for window in [data[:3], data[3:]] * 2:
        optimizer.zero_grad()
        for batch in window:
            (classify(expected, batch)["loss"] / 3).backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    trainer = quiet(classify, adam, network(), scheduler=schedule, gradient_clip_val=0.1)
    trainer.fit(data, max_epochs=2, accumulate_grad_batches=3)
    assert_same_bits(trainer.model, expected)


def test_seed_makes_runs_repeat_and_is_not_drawn_again():
    def trained(seed, *limits):
        trainer = quiet(noisy, adam, network(), seed=seed)
        torch.seed()
        for epochs in limits:
            trainer.fit(loader(shuffle=True), max_epochs=epochs)
        return trainer.model

    assert_same_bits(trained(1, 2), trained(1, 1, 2))
    assert not torch.equal(trained(1, 2)[0].weight, trained(2, 2)[0].weight)


def test_workers_forked_beside_a_busy_bus_neither_hang_nor_repeat_output():
    out, err = run_script("""
        import logging, sys, threading
        from kit import *

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        trainer, over = loud(classify, adam, network(), max_epochs=25), threading.Event()
        trainer.hook(ev.AfterTrain)(lambda event, run: over.set())

        @trainer.on(ev.BeforeTrain)
        def chatter(event):
            number = 0
            while not over.wait(0.0001):
                sys.stdout.write(f"{(number := number + 1)}\\n")

        result = trainer.fit(loader(num_workers=2, worker_init_fn=lambda _: logging.warning(" ")))
        assert len(curve(result.log_dir, "train/loss")) == 125
    """)
    numbers = [int(line) for line in out.split()]
    assert numbers == list(range(1, len(numbers) + 1))
    assert err.count("Epoch") == 25


def test_validation_does_not_draw_a_lazy_modules_weights():
    def model():
        return torch.nn.Sequential(torch.nn.LazyLinear(8), *network()[1:])

    expected = plain_loop(model(), loader(), 1)
    trainer = loud(classify, adam, model())
    trainer.fit(loader(), loader(8))
    assert_same_bits(trainer.model, expected)


def test_a_rebuilt_loader_goes_on_with_its_batch_samplers_shuffle():
    def data():
        sampler = RandomSampler(range(20), generator=torch.Generator().manual_seed(5))
        return DataLoader(dataset(), batch_sampler=BatchSampler(sampler, 4, drop_last=False))

    expected = plain_loop(network(), data(), 3)
    trainer = quiet(classify, adam, network(), max_epochs=3)
    trainer.fit(data(), max_steps=7)
    trainer.fit(data())
    assert_same_bits(trainer.model, expected)


def test_the_optimizers_options_stay_as_they_were():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    before = optimizer.state_dict()["param_groups"]
    quiet(classify, optimizer, model).fit(loader())
    assert optimizer.state_dict()["param_groups"] == before
