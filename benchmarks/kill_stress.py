"""Kills a training process at random moments, and checks that it resumes to the same bits."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import evtrain as ev
from evtrain.checkpoint import places

START_TIMEOUT_S = 60


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(32) * random.random() + 0.1 * np.random.randn(), y


def step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def train(log_dir, checkpoint, max_steps, workers, report):
    """A job with shuffling, augmentation, dropout, a schedule, validation and an average."""
    os.setsid()  # so that its workers can be found once it is dead
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = Augmented(torch.randn(100, 32), torch.randint(4, (100,)))
    model = nn.Sequential(
        nn.Linear(32, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.2), nn.Linear(512, 512)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = ev.Trainer(
        model,
        optimizer,
        step,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 50),
        hooks=[ev.EMA(0.9)],
        checkpoint=ev.Checkpoint("val/loss", **checkpoint),
        log_dir=log_dir,
        max_steps=max_steps,
        seed=0,
        device="cpu",
        progress_bar_refresh_rate=0,
    )
    trainer.on(ev.BeforeTrain, ev.CheckpointSaved)(lambda event: report.send(event.step))
    context = "fork" if workers else None
    loader = DataLoader(data, 10, True, num_workers=workers, multiprocessing_context=context)
    trainer.fit(loader, DataLoader(data, 50), resume="auto")
    torch.save([model.state_dict(), ev.load_weights(trainer.result.checkpoint)], log_dir / "end.pt")


class Process:
    """Forked from a server that has imported torch, which would be most of each start."""

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "evtrain.trainer", "__main__"])

    def __init__(self, *arguments):
        self._steps, report = self.context.Pipe(duplex=False)
        self._process = self.context.Process(target=train, args=(*arguments, report))
        self._process.start()
        report.close()

    def next_step(self):
        try:
            if self._steps.poll(START_TIMEOUT_S):
                return self._steps.recv()
        except EOFError:
            pass
        self._process.kill()
        sys.exit("A restart did not resume.")

    def kill(self):
        """Returns the steps that it has reported."""
        self._process.kill()
        # A worker forked just before that would never learn from torch that its parent is gone.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return self.wait(-signal.SIGKILL)

    def wait(self, expected_status=0):
        steps = []
        while self._process.is_alive() or self._steps.poll():
            try:
                steps += [self._steps.recv()] if self._steps.poll(0.01) else []
            except EOFError:
                break
        self._process.join()
        if self._process.exitcode != expected_status:
            sys.exit(f"The job ended with status {self._process.exitcode}.")
        return steps


def caught_in_a_save(directory):
    """Whether files are there that no finished save leaves: it keeps the best and the newest."""
    whole = {path.name for path in places.listing(directory)}
    folders = {path.name for path in places.children(directory) if places.children(path)}
    return len(whole) > 2 or bool(folders - whole)


def losses(log_dir):
    scalars = EventAccumulator(str(log_dir), {"scalars": 0}).Reload().Scalars("train/loss")
    return [(each.step, each.value) for each in scalars]


def stress(root, options):
    chance, broken, unbroken = random.Random(options.seed), root / "broken", root / "unbroken"
    directory = places.locate(options.directory or broken / "checkpoints")
    checkpoint = {"every_n_steps": 1, "directory": str(directory)}
    reached = in_saves = 0
    for _ in range(options.kills):
        job = Process(broken, checkpoint, 10**9, options.workers)
        training = chance.random() < 0.9  # the others die as they start or load
        if training and (resumed := job.next_step()) < reached:
            sys.exit(f"Step {reached} was reported saved, but the job resumed at {resumed}.")
        if training and chance.random() < 0.5:  # however slow the machine, these get to save
            reached = job.next_step()
        time.sleep(chance.uniform(0, options.lifetime))
        reached = max([reached, *job.kill()])
        in_saves += training and caught_in_a_save(directory)

    last_step = reached + 15
    Process(broken, checkpoint, last_step, options.workers).wait()
    Process(unbroken, {}, last_step, options.workers).wait()
    ends = [torch.load(folder / "end.pt") for folder in (broken, unbroken)]
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    if losses(broken) != losses(unbroken):
        sys.exit("TensorBoard's loss curve differs from the unbroken run's.")
    if caught_in_a_save(directory):
        sys.exit(f"Files were left behind: {places.children(directory)}")
    print(
        f"{options.kills} kills, {in_saves} of them in the middle of a save. All resumed. "
        f"After {last_step} steps the weights and the loss curve equal the unbroken run's."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=0, help="of the training loader")
    parser.add_argument("--lifetime", type=float, default=0.4, help="the most seconds to a kill")
    parser.add_argument("--directory", help="an empty folder or URL for the checkpoints")
    options = parser.parse_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of each restart
    with tempfile.TemporaryDirectory() as root:
        stress(Path(root), options)


if __name__ == "__main__":
    main()
