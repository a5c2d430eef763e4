"""How long the loop stands still for a checkpoint: evtrain, torch.save, Lightning and DCP."""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import evtrain as ev

WIDTH = 1024
STEPS_BETWEEN_SAVES = 3
# Has glibc keep freed memory. Without this, contenders that copy into new tensors pay for fresh
# pages at every save, and look five times slower than they can be.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}


class Bench:
    """An MLP under AdamW, and a clock for all time outside forward, backward and the update.

    A save's write is waited for inside the second forward pass after it, so that no contender
    is charged for the disk's speed unless it blocks on it.
    """

    def __init__(self, options):
        device = options.device
        self.saves_after = [options.first + STEPS_BETWEEN_SAVES * n for n in range(options.saves)]
        layers = max(1, round(options.megabytes * 1e6 / (3 * 4 * WIDTH**2)))
        self.model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
        self.model.to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.data = [torch.randn(32, WIDTH, device=device)] * (self.saves_after[-1] + 2)
        self.device = device
        self.idle = []  # for each step, since the update before it
        self.wait_for_write = lambda: None
        self._since = time.perf_counter()
        self.model[0].weight.register_post_accumulate_grad_hook(self._rest)
        self.optimizer.register_step_pre_hook(self._work)
        self.optimizer.register_step_post_hook(self._rest)

    def _now(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _rest(self, *_):
        self._since = self._now()

    def _work(self, *_):
        self.idle[-1] += self._now() - self._since

    def step(self, model, batch):
        self.idle.append(0.0)
        self._work()
        if len(self.idle) - 2 in self.saves_after:
            self.wait_for_write()
        return (model(batch) + batch).square().mean()

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def loop(self, save):
        for number, batch in enumerate(self.data, 1):
            self.optimizer.zero_grad()
            self.step(self.model, batch).backward()
            self.optimizer.step()
            if number in self.saves_after:
                save()

    def stalls_ms(self):
        """Over what a step without a save spends outside its work."""
        usual = statistics.median(self.idle[step + 1] for step in self.saves_after)
        return [(self.idle[step] - usual) * 1e3 for step in self.saves_after]


def evtrain(bench, folder, with_hook=False):
    def step(model, batch):
        loss = bench.step(model, batch)
        if len(bench.idle) in bench.saves_after:
            bench.wait_for_write = ev.send(ev.Save()).result
        return loss

    options = {"log_dir": folder, "progress_bar_refresh_rate": 0, "device": bench.device}
    trainer = ev.Trainer(bench.model, bench.optimizer, step, **options)
    if with_hook:  # it could change the optimizer's state, so that copy cannot be put off
        trainer.hook(ev.BeforeTrainIter)(lambda event, run: None)
    trainer.fit(bench.data)


def torch_save(bench, folder):
    bench.loop(lambda: torch.save(bench.state(), folder / "state.pt"))


def lightning(bench, folder):
    from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

    writer = AsyncCheckpointIO(TorchCheckpointIO())

    def save():
        writer.save_checkpoint(bench.state(), folder / "state.ckpt")
        bench.wait_for_write = writer._executor.submit(lambda: None).result

    bench.loop(save)
    writer.teardown()


def dcp(bench, folder):
    import torch.distributed.checkpoint as dcp

    warnings.simplefilter("ignore")  # about overwriting, and about being one process
    writer = dcp.FileSystemWriter(folder, cache_staged_state_dict=bench.device == "cuda")

    def save():
        future = dcp.async_save(bench.state(), storage_writer=writer, no_dist=True)
        bench.wait_for_write = future.result

    bench.loop(save)


CONTENDERS = {
    "evtrain": evtrain,
    "evtrain, hook at each batch": lambda bench, folder: evtrain(bench, folder, with_hook=True),
    "torch.save": torch_save,
    "Lightning AsyncCheckpointIO": lightning,
    "dcp.async_save": dcp,
}


def measure(contender, options):
    torch.set_num_threads(1)
    bench = Bench(options)
    with tempfile.TemporaryDirectory() as folder:
        CONTENDERS[contender](bench, Path(folder))
    return bench.stalls_ms()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--saves", type=int, default=5, help="in each round, with the first")
    parser.add_argument("--first", type=int, default=10, help="the step of the first save")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    names = options.only
    if not importlib.util.find_spec("lightning"):
        print("Left out, not installed: lightning. `make stall` installs it.")
        names = [name for name in names if CONTENDERS[name] is not lightning]
    os.environ.update(KEEP_FREED_MEMORY)
    rounds = {name: [] for name in names}
    for _ in range(options.rounds):
        for name in names:  # each in a new process, so that its first save is a first
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rounds[name].append(process.submit(measure, name, options).result())

    print(
        f"torch {torch.__version__}, {options.device}, {os.cpu_count()} cores, one torch thread, "
        f"{options.megabytes} MB, medians of {options.rounds} rounds\n"
    )
    print(f"{'ms of stall':<30}{'first':>8}{'later':>8}{'range':>14}")
    for name, each in rounds.items():
        first, later = [x[0] for x in each], [stall for x in each for stall in x[1:]]
        spread = f"{min(later):,.0f}-{max(later):,.0f}"
        print(
            f"{name:<30}{statistics.median(first):>8,.1f}{statistics.median(later):>8,.1f}"
            f"{spread:>14}"
        )


if __name__ == "__main__":
    main()
