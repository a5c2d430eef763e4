"""The soak's training job: one process, which goes from fit to fit until it is done or killed."""

import asyncio
import faulthandler
import gc
import hashlib
import multiprocessing.util
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import soak_checks as checks
import soak_faults as faults
import torch
import torch._dynamo  # or each forked job would import it with its first optimizer
from kill_stress import Augmented
from soak_disk import Disk
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import evtrain as ev
import evtrain.trainer

BATCHES_A_FIT = 60  # on average, before something ends it
STEP_S = 0.002  # as if a device were at work, which leaves the faults time to arrive


@dataclass
class Job:
    seed: str
    steps: int
    scratch: Path  # for the soak's own files
    folder: Path  # for the trainer's, on `disk` if there is one
    disk: Disk | None
    patience_s: float
    counts: Counter

    @property
    def log_dir(self):
        return self.folder / "run"

    def build(self, step_s=STEP_S, **options):
        """Shuffling, augmentation, dropout, accumulation, a schedule, validation and an average."""

        def step(model, batch):
            time.sleep(step_s)
            return F.cross_entropy(model(batch[0]), batch[1])

        chance = random.Random(self.seed)
        torch.manual_seed(seed := chance.randrange(1 << 31))
        data = Augmented(torch.randn(300, 32), torch.randint(4, (300,)))
        layers = nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4)
        trainer = ev.Trainer(
            nn.Sequential(*layers),
            lambda model: torch.optim.AdamW(model.parameters()),
            step,
            scheduler=lambda each, run: torch.optim.lr_scheduler.StepLR(each, 20, 0.9),
            hooks=[ev.EMA(0.9)],
            hparams={"seed": seed},
            accumulate_grad_batches=chance.choice([1, 1, 4]),
            max_steps=self.steps,
            seed=seed,
            device="cpu",
            **options,
        )
        train = DataLoader(data, 5, shuffle=True, num_workers=chance.choice([0, 0, 1]))
        return trainer, train, DataLoader(data, 5, sampler=range(15))

    def live(self, work, line, *arguments):
        """The body of a forked process, which tells the supervisor how things go."""
        os.setsid()
        os.chdir(self.scratch)
        log = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
        faulthandler.enable(log)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        # Torch's workers hang for good if they cannot make their socket, so that is spared.
        tempfile.tempdir = str(self.scratch)
        multiprocessing.util.get_temp_dir()
        tempfile.tempdir = str(self.folder)  # so that a mailbox spills to the same disk
        torch.set_num_threads(1)
        gc.freeze()
        lock = threading.Lock()

        def tell(*message):
            with lock:
                line.send(message)

        def tell_of_stray(what):
            if what.exc_type is not KeyboardInterrupt:  # a second Ctrl-C may land in a `__del__`
                trace = "".join(traceback.format_exception(what.exc_value))
                tell("violation", f"An exception went unhandled:\n{trace}")

        self.tell, threading.excepthook, sys.unraisablehook = tell, tell_of_stray, tell_of_stray
        try:
            tell("weights", work(self, *arguments))
        except checks.Violation as violation:
            tell("violation", str(violation))

    def train_quietly(self):
        off = {"logger": False, "checkpoint": False, "journal": False}
        trainer, train, _ = self.build(0, progress_bar_refresh_rate=0, **off)
        trainer.fit(train)
        return digest(trainer.model)

    def train_through_faults(self, number):
        """`number` counts the soak's fits, and decides their faults."""
        before, built = checks.resources(), None

        def leaked(is_kept):
            """A trainer that is kept has its loader's pipes and batches for the next fit."""
            left = checks.resources() - before
            return {each for each in left if not (is_kept and each.startswith("file"))}

        while True:
            chance = random.Random(f"{self.seed}/{number}")
            self.tell("fit", number)
            if resume := "auto" if built is None else None:
                checkpoint = ev.Checkpoint("val/loss", every_n_steps=chance.choice([3, 25]))
                built = self.build(log_dir=self.log_dir, checkpoint=checkpoint)
            status = self._fit(*built, resume, number, chance)
            weights = digest(built[0].model)
            if status in ("finished", "refused") or chance.random() < 0.7:
                built = None  # otherwise the next fit goes on from the live state
            checks.check_released(partial(leaked, built is not None), self.patience_s)
            if status == "finished":
                return weights
            number += 1

    def _fit(self, trainer, train, val, resume, number, chance):
        published, makers = [], faults.troublemakers(self.counts, chance)
        server = (
            ev.MonitorServer()
            if chance.random() < 0.3 or not self.counts[faults.VANISHING]
            else None
        )
        endings = [each for each in faults.ENDINGS if self.disk or each not in faults.DISK_FAULTS]
        ending = faults.pick(endings, self.counts, chance)
        lifetime = int(chance.expovariate(1 / (BATCHES_A_FIT if self.counts[ending] else 5)))

        def is_due():
            return sum(type(event) is ev.AfterTrainIter for event in published) >= lifetime

        chaos = faults.Chaos(
            trainer,
            server,
            self.disk,
            ending,
            chance,
            self._count,
            is_due,
        )
        # Between these two, a signal is the trainer's to handle.
        added = [
            trainer.hook(ev.BeforeRun)(lambda event, run: chaos.start()),
            trainer.hook(ev.AfterRun)(lambda event, run: chaos.stop()),
            trainer.hook(*faults.WATCHED)(lambda event, run: published.append(event)),
        ]
        for each in [*makers, server] if server else makers:
            trainer.subscribe(each)
            added.append(each)
        hangs = any(each.habit == "hangs" for each in makers)
        options = {"resume": resume, "drain_timeout": 1 if hangs else self.patience_s}
        is_async, error = chance.random() < 0.3, None
        print(f"\n== Fit {number}: {ending}, {options}, {is_async=}, {[x.fault for x in makers]}")
        faults.released.clear()
        with chaos:
            try:
                if is_async:
                    asyncio.run(trainer.afit(train, val, **options))
                else:
                    trainer.fit(train, val, **options)
            except BaseException as raised:
                traceback.print_exception(error := raised)
            chaos.stop()
        if faults.HURRY in chaos.injected:  # it leaves at once, as a script would
            checks.check_ending(error, {"SIGINT"})
            sys.exit()
        faults.released.set()
        for each in added:
            trainer.remove(each)
        checks.check_ending(error, chaos.injected)
        checks.check_chaos(chaos)
        self._count("events streamed to clients", sum(map(len, chaos.streams)))
        status = trainer.result.status if trainer.result else "refused"
        self._count(f"fits {status}")
        if trainer.result is not None:
            self._account(trainer.result.subscribers, makers, published)
        return status

    def _account(self, statistics, makers, published):
        for maker in makers:
            stats = statistics[type(maker).__name__]
            checks.check_subscriber(maker, stats, [event.seq for event in published])
            self._count(maker.fault, len(maker.notes()) >= maker.misbehaves_at)
            for fate in ("delivered", "failed", "dropped"):
                self._count(f"events {fate}", getattr(stats, fate))
        lost = checks.check_journal_of_fit(self.log_dir, statistics["Journal"], published)
        self.tell("excused", lost)

    def _count(self, what, times=1):
        self.counts[what] += times
        self.tell("count", what, times)


def digest(model):
    weights = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    return hashlib.sha256(weights).hexdigest()
