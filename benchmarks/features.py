"""Time and memory of each feature, at one size and at ten times that. It needs Linux."""

import argparse
import gc
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from cases import CASES
from step_time import hidden_terminal


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def time_one(name, size):
    """Seconds, and the megabytes by which the process grew at its peak."""
    with tempfile.TemporaryDirectory() as folder, hidden_terminal():
        call = CASES[name].prepare(size, Path(folder))
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before, started = megabytes("VmRSS"), time.perf_counter()
        call()
        return time.perf_counter() - started, megabytes("VmHWM") - before


def in_a_fork(name, size):
    """So that no case finds the memory that another has freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(time_one, name, size).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in ("fit", "load_config"):  # their imports
        time_one(name, 2)
    print(f"{'':<27}{'size':>8} {'':<18}{'ms':>9}{'µs each':>13}{'MB':>7}{'x time':>8}{'x MB':>6}")
    for name in options.cases:
        found = {}
        for size in CASES[name].sizes:
            rounds = zip(*(in_a_fork(name, size) for _ in range(options.rounds)), strict=True)
            seconds, grown = found[size] = [*map(statistics.median, rounds)]
            line = f"{name:<27}{size:>8,} {CASES[name].unit:<18}{seconds * 1e3:>9,.0f}"
            line += f"{seconds / size * 1e6:>13,.1f}{grown:>7,.0f}"
            if tenth := found.get(size / 10):
                line += f"{seconds / tenth[0]:>8.1f}{grown / max(tenth[1], 1):>6.1f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
