"""From starting Python to the end of the first step: evtrain beside a bare torch script."""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
import time

import evtrain

SETUP = """
import time
import torch

model = torch.nn.Linear(32, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
optimizer.register_step_post_hook(lambda *_: print(time.time()))
"""
SCRIPTS = {
    "bare": SETUP + "model(torch.ones(8, 32)).sum().backward()\noptimizer.step()",
    "evtrain": SETUP
    + "import evtrain as ev\n"
    + "ev.Trainer(model, optimizer, lambda model, x: model(x).sum()).fit([torch.ones(8, 32)])",
}


def time_one(script):
    """Seconds until the first step, and until the process has gone."""
    with tempfile.TemporaryDirectory() as folder:
        started, command = time.time(), [sys.executable, "-c", script]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=True)
        return float(done.stdout) - started, time.time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    compileall.compile_dir(evtrain.__path__[0], quiet=1)  # as an installer does
    rounds = [[*map(time_one, SCRIPTS.values())] for _ in range(parser.parse_args().rounds)]
    print(f"{'seconds until':<14}{'the first step':>16}{'the exit':>10}")
    for name, times in zip(SCRIPTS, zip(*rounds, strict=True), strict=True):
        stepped, gone = map(statistics.median, zip(*times, strict=True))
        print(f"{name:<14}{stepped:>16.2f}{gone:>10.2f}")


if __name__ == "__main__":
    main()
