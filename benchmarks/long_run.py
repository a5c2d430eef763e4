"""A million steps: whether memory and step time stay flat, then replay and the dashboard."""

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

import httpx2
import torch
from cases import LINEAR, trainer
from features import megabytes
from step_time import hidden_terminal
from workloads import step

import evtrain as ev


def timed(action):
    started = time.perf_counter()
    return action(), time.perf_counter() - started


def train(steps, folder):
    marks, count, tenth = [], itertools.count(), steps // 10

    def marking(model, batch):  # a hook would make each step dearer
        if not next(count) % tenth:
            marks.append((time.perf_counter(), megabytes("VmRSS")))
        return step(model, batch)

    with hidden_terminal():
        trainer(folder, marking).fit(ev.CycleIterator(LINEAR.data(997), 10 * tenth + 1))
    spans = [(end - start) / tenth * 1e6 for (start, _), (end, _) in itertools.pairwise(marks)]
    print(f"In each tenth of {steps:,} steps")
    print(f"{'  µs a step':<16}", *(f"{each:>6,.0f}" for each in spans))
    print(f"{'  MB at its end':<16}", *(f"{size:>6,.0f}" for _, size in marks[1:]))


def read(folder):
    size = sum(path.stat().st_size for path in Path(folder, "journal").iterdir())
    count, seconds = timed(lambda: sum(1 for _ in ev.replay(folder)))
    print(f"The journal has {size / 1e6:.0f} MB. Replay: {count / seconds:,.0f} events a second")

    serve = [Path(sys.executable).with_name("evtrain"), "serve", folder]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = json.loads(Path(server.stdout.readline().split(" in ")[-1][:-1]).read_text())
            bearer = {"Authorization": f"Bearer {address['token']}"}
            with httpx2.Client(base_url=address["url"], headers=bearer, trust_env=False) as http:
                started = time.perf_counter()
                while (status := http.get("/status").json())["loading"]:
                    pass
                print(f"A server reads it in {time.perf_counter() - started:.1f} s")
                ask = partial(http.get, "/curves", params={"name": list(status["metrics"])})
                seconds = statistics.median(timed(ask)[1] for _ in range(9))
                print(f"Its {len(ask().json())} curves are then served in {seconds * 1e3:.0f} ms")
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        train(parser.parse_args().steps, folder)
        read(folder)


if __name__ == "__main__":
    main()
