"""Step time of evtrain beside a bare loop, a hand-written one and four other trainers."""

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
from contenders import CONTENDERS, PEERS
from workloads import DEFAULTS, WORKLOADS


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


def time_one(contender, every, workload, data, device):
    """Microseconds a step, and the final weights."""
    torch.manual_seed(0)
    model = workload.model().to(device)
    with tempfile.TemporaryDirectory() as folder, hidden_terminal():
        fit = CONTENDERS[contender](model, workload.optimizer(model), data, folder, device, every)
        gc.collect()
        started = time.perf_counter()
        fit()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    return seconds / len(data) * 1e6, [p.detach().cpu() for p in model.parameters()]


def measure(workload, contenders, options):
    """For each interval of logging, each contender's times."""
    device, times = options.device, {n: {name: [] for name in contenders} for n in options.every}
    warm_up, data = (workload.data(n) for n in (3, options.steps or workload.steps))
    for contender in contenders:
        time_one(contender, 1, workload, warm_up, device)
    turns, reference = [(every, name) for every in times for name in contenders], None
    for shift in range(options.rounds):
        for index in range(len(turns)):  # each round begins with another contender
            every, contender = turns[(index + shift) % len(turns)]
            microseconds, weights = time_one(contender, every, workload, data, device)
            times[every][contender].append(microseconds)
            reference = reference or weights
            if device == "cpu" and not all(map(torch.equal, weights, reference)):
                sys.exit(f"{contender} ended with other weights, so it did other work.")
    return times


def report(name, times):
    medians = {contender: statistics.median(each) for contender, each in times.items()}
    print(f"\n{name:<32}{'µs a step':>10}{'range':>18}{'/ evtrain':>11}")
    for contender, median in medians.items():
        spread = f"{min(times[contender]):,.0f}-{max(times[contender]):,.0f}"
        print(f"  {contender:<30}{median:>10,.0f}{spread:>18}{median / medians['evtrain']:>11.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="default: the device's")
    others = [*CONTENDERS.keys() - {"evtrain"}, "peers"]
    parser.add_argument("--without", nargs="+", choices=others, default=[])
    parser.add_argument("--every", nargs="+", type=int, default=[1, 50], help="steps between logs")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, help="instead of each workload's own number")
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    options = parser.parse_args()

    missing = [peer for peer, module in PEERS.items() if not importlib.util.find_spec(module)]
    if missing:
        print(f"Left out, not installed: {', '.join(missing)}. `make bench` installs them.")
    left_out = {*(PEERS if "peers" in options.without else missing), *options.without}
    contenders = [name for name in CONTENDERS if name not in left_out]
    torch.set_num_threads(1)
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    print(
        f"torch {torch.__version__}, Python {platform.python_version()}, {hardware}, "
        f"{os.cpu_count()} cores, one torch thread, medians of {options.rounds} rounds"
    )
    for name in options.workloads or DEFAULTS[options.device]:
        for every, times in measure(WORKLOADS[name], contenders, options).items():
            report(f"{name}, logging every {every}", times)


if __name__ == "__main__":
    main()
