"""Small models, data and spies that the tests share."""

import contextlib
import importlib
import os
import secrets
import select
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import evtrain as ev

ROOT = Path(__file__).parent.parent
WAIT_S = 30  # a bound on waits that end at once when all is well
QUIET = {"logger": False, "checkpoint": False, "journal": False, "progress_bar_refresh_rate": 0}

if late := os.environ.get("EVTRAIN_TEST_LAG"):  # here, so that it reaches programs and ranks too
    importlib.import_module("lag").KINDS[late]()


class Scale(nn.Module):
    """One weight, from 0. With `linear_step`, a batch's gradient is its mean."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.w * x


def linear_step(model, batch):
    return model(batch).mean()


def echo_step(model, batch):
    """The loss is the batch's mean, whatever the weight."""
    return model.w * 0 + batch.mean()


def batches(*values):
    return [torch.tensor(value, dtype=torch.float32).reshape(-1) for value in values]


def ones(count):
    return batches(*[1] * count)


def sgd(model, lr=1.0, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def loud(step=linear_step, optimizer=sgd, model=None, **options):
    """A trainer with its default subscribers."""
    return ev.Trainer(
        Scale() if model is None else model, optimizer, step, **{"device": "cpu", **options}
    )


def quiet(step=linear_step, optimizer=sgd, model=None, **options):
    return loud(step, optimizer, model, **{**QUIET, **options})


def record(trainer, *types, **options):
    seen = []
    trainer.on(*(types or [ev.Event]), **options)(seen.append)
    return seen


def at_step(trainer, step, action):
    trainer.hook(ev.AfterTrainIter)(lambda e, run: e.updated and e.step == step and action())


def network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
    return nn.Sequential(*layers)


def dataset(size=20):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(size, 4, generator=generator)
    return TensorDataset(inputs, torch.randint(3, (size,), generator=generator))


def loader(size=20, batch_size=4, **options):
    return DataLoader(dataset(size), batch_size, **options)


def classify(model, batch):
    inputs, targets = batch
    logits = model(inputs)
    accuracy = (logits.argmax(1) == targets).float().mean()
    return {"loss": F.cross_entropy(logits, targets), "acc": accuracy}


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def plain_loop(model, data, epochs, optimizer=adam, step=classify):
    optimizer = optimizer(model)
    for _ in range(epochs):
        for batch in data:
            optimizer.zero_grad()
            step(model, batch)["loss"].backward()
            optimizer.step()
    return model


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def board(log_dir):
    """The folder as TensorBoard's own reader sees it."""
    reader = plugin_event_accumulator.EventAccumulator(
        str(log_dir), size_guidance={"tensors": 0}, tensor_size_guidance={}
    )
    return reader.Reload()


def curve(log_dir, tag):
    return [(e.step, make_ndarray(e.tensor_proto).item()) for e in board(log_dir).Tensors(tag)]


def script(source):
    """The command line and environment of a Python program that can import this kit."""
    Path("program.py").write_text(textwrap.dedent(source))
    path = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "src")])
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUTF8": "1"}
    environment.pop("PYTHONUNBUFFERED", None)
    return {"args": [sys.executable, "program.py"], "env": environment}


def run_script(source):
    done = subprocess.run(**script(source), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def free_ports(count):
    """Below the range of outgoing connections, one of which could take a port before its server."""
    ports = set()
    while len(ports) < count:
        port = 20_000 + secrets.randbelow(10_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def steps_in(events):
    return [e.step for e in events if isinstance(e, ev.AfterTrainIter)]


def is_gone(pid):
    """Waits for a process that is not our child to end."""
    try:
        descriptor = os.pidfd_open(pid)
    except ProcessLookupError:
        return True
    try:
        return bool(select.select([descriptor], [], [], WAIT_S)[0])
    finally:
        os.close(descriptor)


def children():
    """The helper processes that this one has started."""
    lists = Path("/proc/self/task").glob("*/children")
    pids = [int(pid) for path in lists for pid in _proc_text(path).split()]
    return [pid for pid in pids if "\0-m\0evtrain." in _proc_text(Path(f"/proc/{pid}/cmdline"))]


def _proc_text(path):
    with contextlib.suppress(OSError):  # its thread or process has just ended
        return path.read_text()
    return ""


EVTRAIN = Path(sys.executable).with_name("evtrain")


def cli(*arguments, **options):
    return subprocess.run([EVTRAIN, *arguments], capture_output=True, text=True, **options)
