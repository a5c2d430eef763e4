"""Step time of evtrain beside a bare loop, a hand-written one, Ignite and Lightning."""

import argparse
import contextlib
import gc
import importlib.util
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import termios
import time

import torch
from contenders import CONTENDERS
from workloads import WORKLOADS


@contextlib.contextmanager
def hidden_terminal():
    """Point stdout and stderr at a pseudo-terminal, so that every bar is really drawn."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (40, 120))
    reader = subprocess.Popen(
        ["cat"], stdin=ours, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    with os.fdopen(theirs, "w") as terminal:
        try:
            with contextlib.redirect_stdout(terminal), contextlib.redirect_stderr(terminal):
                yield
        finally:
            reader.terminate()
            reader.wait()
            os.close(ours)


def time_one(contender, workload, data, device):
    """Microseconds a step, and the final weights."""
    torch.manual_seed(0)
    model = workload.model().to(device)
    with tempfile.TemporaryDirectory() as folder, hidden_terminal():
        fit = CONTENDERS[contender](model, workload.optimizer(model), data, folder, device)
        gc.collect()
        started = time.perf_counter()
        fit()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    return seconds / len(data) * 1e6, [p.detach().cpu() for p in model.parameters()]


def measure(workload, contenders, rounds, steps, device):
    warm_up, data = workload.data(20), workload.data(steps or workload.steps)
    for contender in contenders:
        time_one(contender, workload, warm_up, device)
    times, reference = {contender: [] for contender in contenders}, None
    for shift in range(rounds):
        for index in range(len(contenders)):  # each round begins with another contender
            contender = contenders[(index + shift) % len(contenders)]
            microseconds, weights = time_one(contender, workload, data, device)
            times[contender].append(microseconds)
            reference = reference or weights
            if device == "cpu" and not all(map(torch.equal, weights, reference)):
                sys.exit(f"{contender} ended with other weights, so it did other work.")
    return times


def report(name, times):
    medians = {contender: statistics.median(each) for contender, each in times.items()}
    print(f"\n{name:<22}{'µs a step':>10}{'range':>16}{'/ evtrain':>11}")
    for contender, median in medians.items():
        spread = f"{min(times[contender]):,.0f}-{max(times[contender]):,.0f}"
        print(f"  {contender:<20}{median:>10,.0f}{spread:>16}{median / medians['evtrain']:>11.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--without", nargs="+", choices=CONTENDERS.keys() - {"evtrain"}, default=[])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, help="instead of each workload's own number")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    missing = [peer for peer in ("ignite", "lightning") if not importlib.util.find_spec(peer)]
    if missing:
        print(f"Left out, not installed: {', '.join(missing)}. `make bench` installs them.")
    contenders = [name for name in CONTENDERS if name not in (*missing, *options.without)]
    torch.set_num_threads(1)
    print(
        f"torch {torch.__version__}, Python {platform.python_version()}, {options.device}, "
        f"{os.cpu_count()} cores, one torch thread, medians of {options.rounds} rounds"
    )
    for name in options.workloads:
        report(
            name,
            measure(WORKLOADS[name], contenders, options.rounds, options.steps, options.device),
        )


if __name__ == "__main__":
    main()
