"""What `features.py` times. A case takes a size and a folder, sets up, and returns the call.

Unless it says otherwise, it trains `Linear(32, 2)` with the default subscribers, so that little
but evtrain's own work is in the figure.
"""

import asyncio
import itertools
import multiprocessing
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from workloads import WORKLOADS, step

import evtrain as ev

LINEAR = WORKLOADS["linear"]
STEPS = 2000


class Case(NamedTuple):
    prepare: object
    unit: str
    sizes: tuple[int, ...]  # the last is ten times the one before


CASES = {}


def case(unit, *sizes):
    return lambda prepare: CASES.setdefault(prepare.__name__, Case(prepare, unit, sizes)).prepare


def trainer(folder, step=step, model=None, **options):
    options = {"log_dir": folder, "device": "cpu", **options}
    return ev.Trainer(model or LINEAR.model(), LINEAR.optimizer, step, **options)


def batches(count):
    return list(itertools.islice(itertools.cycle(LINEAR.data(min(count, 97))), count))


def tensors(batch_count, kind=TensorDataset):
    return kind(torch.randn(8 * batch_count, 32), torch.randint(2, (8 * batch_count,)))


class BySample(TensorDataset):
    """evtrain fetches whole batches only from the class itself."""


class Stream(IterableDataset):
    def __init__(self, batch_count):
        self._batches = batches(batch_count)

    def __iter__(self):
        return iter(self._batches)


@case("step", 5000, 50_000)
def fit(size, folder):
    return partial(trainer(folder).fit, batches(size))


@case("step", 5000, 50_000)
def afit(size, folder):
    return partial(asyncio.run, trainer(folder).afit(batches(size)))


@case("batch", 5000, 50_000)
def validate(size, folder):
    return partial(trainer(folder).validate, DataLoader(tensors(size), 8))


@case("batch", 5000, 50_000)
def predict(size, folder):
    return partial(trainer(folder).predict, DataLoader(tensors(size), 8))


@case("call", 50, 500)
def predict_one_batch(size, folder):
    predict = partial(trainer(folder).predict, batches(1))
    return lambda: [predict() for _ in range(size)]


@case("metric", 4, 50, 500)
def metrics_a_step(size, folder):
    names = [f"value_{index}" for index in range(size - 4)]

    def many(model, batch):
        outputs = step(model, batch)
        return outputs | dict.fromkeys(names, outputs["low"])

    return partial(trainer(folder, many).fit, batches(STEPS))


@case("metric", 4, 50, 500)
def logs_a_step(size, folder):
    names = [f"value_{index}" for index in range(size - 4)]

    def many(model, batch):
        outputs = step(model, batch)
        for name in names:
            ev.log(name, outputs["low"])
        return outputs

    return partial(trainer(folder, many).fit, batches(STEPS))


def _with_handlers(size, folder, add):
    made = trainer(folder)
    for _ in range(size):
        add(made)
    return partial(made.fit, batches(5 * STEPS))


@case("subscriber", 1, 10, 100)
def subscribers(size, folder):
    return _with_handlers(size, folder, lambda made: made.on(ev.AfterTrainIter)(lambda event: None))


@case("subscriber", 1, 10, 100)
def async_subscribers(size, folder):
    async def handler(event):
        pass

    return _with_handlers(size, folder, lambda made: made.on(ev.AfterTrainIter)(handler))


@case("hook", 1, 10, 100)
def hooks(size, folder):
    def add(made):
        made.hook(ev.AfterTrainIter)(lambda event, run: None)

    return _with_handlers(size, folder, add)


@case("step", 2000, 20_000)
def ema(size, folder):
    return partial(trainer(folder, hooks=[ev.EMA()]).fit, batches(size))


@case("epoch", 200, 2000)
def epochs_of_ten_steps(size, folder):
    return partial(trainer(folder, max_epochs=size).fit, DataLoader(tensors(10), 8, shuffle=True))


@case("step", 200, 2000)
def validation_at_each_step(size, folder):
    val = DataLoader(tensors(1), 8)
    return partial(trainer(folder, val_every_n_steps=1).fit, batches(size), val)


@case("batch in a window", 4, 40)
def accumulation(size, folder):
    return partial(trainer(folder, accumulate_grad_batches=size).fit, batches(500 * size))


@case("loader", 2, 20)
def combined_loaders(size, folder):
    data = ev.CombinedLoader([DataLoader(tensors(STEPS), 8, shuffle=True) for _ in range(size)])
    return partial(trainer(folder, lambda model, parts: step(model, parts[0])).fit, data)


@case("stream", 2, 20)
def combined_streams(size, folder):
    data = ev.CombinedLoader([DataLoader(Stream(STEPS), None) for _ in range(size)])
    return partial(trainer(folder, lambda model, parts: step(model, parts[0])).fit, data)


@case("step", 500, 5000)
def loader_worker(size, folder):
    data = DataLoader(tensors(size, BySample), 8, shuffle=True, num_workers=1)
    return partial(trainer(folder).fit, data)


def _heavy(megabytes, folder):
    """Its weights do not train, so a fit of one step is all checkpoint."""
    model = LINEAR.model()
    pieces = (torch.ones(250_000) for _ in range(megabytes))
    model.ballast = nn.ParameterList(nn.Parameter(each, requires_grad=False) for each in pieces)
    return trainer(folder, model=model, max_steps=1)


@case("MB", 1, 200, 2000)
def save(size, folder):
    return partial(_heavy(size, folder).fit, batches(2))


@case("MB", 1, 200, 2000)
def resume(size, folder):
    saving = multiprocessing.get_context("fork").Process(target=lambda: save(size, folder)())
    saving.start()  # or the resume would find the memory that the save has freed
    saving.join()
    fit = partial(_heavy(size, folder).fit, batches(2), resume="auto", max_epochs=0)
    return lambda: fit().step or sys.exit("There was nothing to resume.")


@case("batch skipped", 5000, 50_000)
def resume_deep_into_an_epoch(size, folder):
    data = DataLoader(tensors(size + 2), 8, shuffle=True)
    trainer(folder).fit(data, max_steps=size)
    return partial(trainer(folder).fit, data, max_steps=size + 1, resume="auto")


def _config(size, folder):
    lines = ["width: 4", "layers:"]
    lines += ["  - {_target_: torch.nn.LeakyReLU, negative_slope: '${width}'}"] * size
    (path := folder / "config.yaml").write_text("\n".join(lines))
    return path


@case("call", 200, 2000)
def load_config(size, folder):
    return partial(ev.load_config, _config(size, folder))


@case("call", 200, 2000)
def instantiate(size, folder):
    return partial(ev.instantiate, ev.load_config(_config(size, folder)))


@case("step", 5000, 50_000)
def command_line(size, folder):
    """A new process, with its imports."""
    (folder / "config.yaml").write_text(
        "model: {_target_: torch.nn.Linear, in_features: 32, out_features: 2}\n"
        "optimizer: {_target_: torch.optim.SGD, _partial_: true, lr: 0.01}\n"
        f"train: {{_target_: cases.batches, count: {size}}}\n"
        "step: workloads.step\n"
    )
    command = [sys.executable, Path(sys.executable).with_name("evtrain"), "fit"]
    shown = {"stdout": sys.stdout, "stderr": sys.stderr}
    command += [folder / "config.yaml", f"log_dir={folder / 'run'}"]
    return partial(subprocess.run, command, cwd=Path(__file__).parent, check=True, **shown)
