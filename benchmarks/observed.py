"""What watching a run costs: monitor clients, and a handler that computes."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from subprocess import PIPE

import torch
from step_time import hidden_terminal
from torch import nn
from workloads import adamw, step

import evtrain as ev


def burn(event):
    """24 ms of pure Python."""
    until = time.thread_time() + 0.024
    while time.thread_time() < until:
        sum(range(300))


def train(steps, depth, prepare=lambda trainer: None):
    """Microseconds a step, from the first batch to the last, with the default subscribers."""
    layers = (nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(depth))
    model = nn.Sequential(*layers, nn.Linear(64, 10))
    data = [(torch.randn(64, 64), torch.randint(10, (64,))) for _ in range(steps)]
    clock = []
    with tempfile.TemporaryDirectory() as folder, hidden_terminal():
        trainer = ev.Trainer(model, adamw, step, log_dir=folder, device="cpu")
        prepare(trainer)
        trainer.hook(ev.BeforeTrainEpoch, ev.AfterTrainEpoch)(
            lambda event, run: clock.append(time.perf_counter())
        )
        result = trainer.fit(data)
    if any(stats.error or stats.dropped for stats in result.subscribers.values()):
        sys.exit(f"A subscriber did not do its work: {result.subscribers}")
    return (clock[1] - clock[0]) / steps * 1e6


def with_handler(steps, depth, process):
    def prepare(trainer):
        trainer.on(ev.AfterTrainIter, every_n_steps=20, process=process)(burn)

    return train(steps, depth, prepare)


def with_clients(steps, depth, count, delays):
    arguments = [sys.executable, Path(__file__).with_name("listeners.py"), str(count)]
    with subprocess.Popen(arguments, stdin=PIPE, stdout=PIPE, text=True) as clients:

        def prepare(trainer):
            trainer.subscribe(server := ev.MonitorServer())
            print(server.link, file=clients.stdin, flush=True)
            trainer.hook(ev.BeforeTrain)(lambda event, run: clients.stdout.readline())

        microseconds = train(steps, depth, prepare)
        for each in json.loads(clients.stdout.read()):
            if len(each) != steps:
                sys.exit(f"A client saw {len(each)} of {steps} steps.")
            delays += each
    return microseconds


def costs(steps, rounds, many):
    delays = {1: [], many: []}
    cases = {
        "nobody watching": train,
        **{f"{n} connected": partial(with_clients, count=n, delays=delays[n]) for n in delays},
        "handler in a process": partial(with_handler, process=True),
        "handler in a thread": partial(with_handler, process=False),
    }
    names, times = list(cases), {name: [] for name in cases}
    train(20, 1)
    depth = next(depth for depth in itertools.count(1) if train(200, depth) >= 950)  # a 1 ms step
    for shift in range(rounds):
        for name in names[shift % len(names) :] + names[: shift % len(names)]:
            times[name].append(cases[name](steps, depth))
    print(f"{'':<24}{'µs a step':>10}{'range':>14}{'slower by':>11}")
    for name, each in times.items():
        median, spread = statistics.median(each), f"{min(each):,.0f}-{max(each):,.0f}"
        cost = median / statistics.median(times[names[0]]) - 1
        print(f"{name:<24}{median:>10,.0f}{spread:>14}{cost:>11.1%}")
    for count, each in delays.items():
        cuts = statistics.quantiles(each, n=100)
        print(
            f"From step to client, {count} connected: median {cuts[49] * 1e3:.0f} ms, "
            f"99th percentile {cuts[98] * 1e3:.0f} ms"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--clients", type=int, default=50)
    options = parser.parse_args()
    torch.set_num_threads(1)
    costs(options.steps, options.rounds, options.clients)


if __name__ == "__main__":
    main()
