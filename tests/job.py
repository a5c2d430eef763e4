"""A small job in which everything is random, with many kinds of data, for the resume tests."""

import random
import warnings

import numpy as np
import torch
from kit import adam, classify, dataset, network, quiet
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import evtrain as ev


def noise():
    return torch.randn(4) * 0.1 + 0.1 * random.random() + 0.1 * np.random.randn()


class Augmented(Dataset):
    def __init__(self, size=20):
        self.samples = dataset(size)
        self.own = np.random.default_rng(random.getrandbits(32))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        x, y = self.samples[index]
        return x + noise() + 0.1 * self.own.random(), y


def mixing_collate(samples):
    x, y = default_collate(samples)
    return x * torch.rand(()), y


class ShuffleBuffer(IterableDataset):
    """What it gives next depends on all earlier draws, from a generator that the step uses too."""

    def __init__(self, pick):
        self.pick = pick

    def __iter__(self):
        worker, samples, buffer = torch_data.get_worker_info(), dataset(), []
        for index in range(worker.id, 20, worker.num_workers) if worker else range(20):
            buffer.append(samples[index])
            if len(buffer) == 5:
                yield buffer.pop(self.pick(5))
        while buffer:
            yield buffer.pop(self.pick(len(buffer)))


def torch_pick(count):
    return int(torch.randint(count, ()))


class LazySampler:
    """Draws as it goes, and counts its own epochs."""

    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 20

    def __iter__(self):
        self.epoch += 1
        left = [(index + self.epoch) % 20 for index in range(20)]
        return (left.pop(random.randrange(len(left))) for _ in range(20))


class InPlaceSampler:
    """Each epoch's order is a shuffle of the last one's."""

    def __init__(self):
        self.indices = list(range(12))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class KeptBuffer(IterableDataset):
    def __init__(self):
        self.buffer, self.heat = [], 1

    def __iter__(self):
        self.heat *= 0.9
        for x, y in dataset(12):
            self.buffer.append((x * self.heat, y))
            if len(self.buffer) > 4:
                yield self.buffer.pop(0)
        while self.buffer:
            yield self.buffer.pop()


def by_epoch(size):
    return DataLoader(dataset(size), 2, sampler=torch_data.DistributedSampler(range(size), 1, 0))


class ByEpoch(Augmented):
    shift = 0

    def set_epoch(self, epoch):
        self.shift = epoch

    def __getitem__(self, index):
        return super().__getitem__((index + self.shift) % len(self))


class Tape:
    """Keeps its own place, and refuses to be replayed."""

    def __init__(self):
        self.batches, self.place = list(DataLoader(dataset(), 2)), 0

    def __iter__(self):
        for _ in range(self.place % 11, 10):
            self.place += 1
            yield self.batches[self.place * 3 % 10]
        self.place += 1

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def shuffled(size=20, batch_size=2, **options):
    return DataLoader(Augmented(size), batch_size, shuffle=True, **options)


def endless():
    loader = shuffled(14)
    while True:
        yield from loader


def torchdata_loader():
    with warnings.catch_warnings(action="ignore"):  # it calls a deprecated part of torch
        return StatefulDataLoader(Augmented(), 2, shuffle=True)


def combined(mode, **options):
    stream = DataLoader(ShuffleBuffer(torch_pick), 5)
    return ev.CombinedLoader({"a": shuffled(6, **options), "b": [shuffled(10), stream]}, mode)


def own_generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


WORKERS = {"num_workers": 2, "collate_fn": mixing_collate}
PERSISTENT = {**WORKERS, "persistent_workers": True}

# The training data, and settings.
SCENARIOS = {
    "plain": (shuffled, {}),
    "workers": (lambda: shuffled(**WORKERS), {}),
    "persistent workers": (lambda: shuffled(**PERSISTENT), {}),
    "accumulation": (shuffled, {"accumulate_grad_batches": 3}),
    "validation by steps": (shuffled, {"val_every_n_steps": 4}),
    "a limit": (shuffled, {"limit_train_batches": 4}),
    "overfitting": (shuffled, {"overfit_batches": 3}),
    "fp16": (shuffled, {"precision": "fp16"}),
    "own generator": (lambda: shuffled(generator=own_generator()), {}),
    "own generator, workers": (lambda: shuffled(8, generator=own_generator(), **WORKERS), {}),
    "lazy sampler": (lambda: DataLoader(Augmented(), 2, sampler=LazySampler()), {}),
    "in-place sampler": (lambda: DataLoader(Augmented(), 3, sampler=InPlaceSampler()), {}),
    "dataset by epoch": (lambda: DataLoader(ByEpoch(6), 2, **PERSISTENT), {}),
    "many datasets": (lambda: DataLoader(ConcatDataset([Augmented(1) for _ in range(40)]), 10), {}),
    "sampler by epoch": (lambda: by_epoch(20), {}),
    "unbatched": (lambda: DataLoader(list(DataLoader(dataset(), 4)), None, shuffle=True), {}),
    "list": (lambda: list(DataLoader(dataset(), 4)), {}),
    "kept buffer": (lambda: DataLoader(KeptBuffer(), 3), {}),
    "cycle by epoch": (lambda: ev.CycleIterator(by_epoch(10)), {"limit_train_batches": 3}),
    "torch stream": (lambda: DataLoader(ShuffleBuffer(torch_pick), 2), {}),
    "numpy stream": (lambda: DataLoader(ShuffleBuffer(np.random.randint), 4), {}),
    "stream, workers": (lambda: DataLoader(ShuffleBuffer(random.randrange), 5, **WORKERS), {}),
    "stream, persistent": (lambda: DataLoader(ShuffleBuffer(torch_pick), 5, **PERSISTENT), {}),
    "generator": (endless, {"limit_train_batches": 5}),
    "state_dict": (Tape, {}),
    "torchdata": (torchdata_loader, {}),
    "torchdata, a limit": (torchdata_loader, {"limit_train_batches": 4}),
    "cycle": (lambda: ev.CycleIterator(shuffled(6), 7), {}),
    "endless cycle": (lambda: ev.CycleIterator(shuffled(6, **WORKERS)), {"limit_train_batches": 2}),
    "min_size": (lambda: combined("min_size"), {}),
    "max_size": (lambda: combined("max_size"), {}),
    "max_size_cycle": (lambda: combined("max_size_cycle"), {}),
    "sequential": (lambda: combined("sequential"), {}),
    "cycled workers": (lambda: combined("max_size_cycle", **PERSISTENT), {}),
}


def step(model, batch):
    if isinstance(batch, dict):
        parts = [part for part in (batch["a"], *batch["b"]) if part is not None]
        batch = [torch.cat(field) for field in zip(*parts, strict=True)]
    x, y = batch
    return {**classify(model, (x + noise(), y)), "batch": x.sum()}


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Job:
    """`trace` gets all that an unbroken run and a resumed one must agree on."""

    def __init__(self, scenario, log_dir, seed=0, **options):
        model = network(seed)
        seed_all(seed)
        data, settings = SCENARIOS[scenario]
        self.train = data()
        self.val = shuffled(6, **PERSISTENT if scenario == "persistent workers" else {})
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
        schedules = [
            lambda optimizer, run: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97),
            ev.Schedule(
                lambda o, run: plateau(o, factor=0.5, patience=0), "validation", "val/loss"
            ),
        ]
        options = {"checkpoint": True, "max_epochs": 3, **settings, **options}
        self.trainer = quiet(step, adam, model, scheduler=schedules, log_dir=log_dir, **options)
        self.trace = []
        self.trainer.on(ev.AfterTrainIter, ev.AfterValEpoch, ev.AfterTrainEpoch)(self._note)

    def _note(self, event):
        if getattr(event, "complete", True) and getattr(event, "scheduled", True):
            self.trace.append(
                [event.type, event.epoch, event.iter, event.step, dict(event.metrics)]
            )

    def stop_at(self, event_type, when):
        self.trainer.hook(event_type)(lambda event, run: when(event) and ev.send(ev.Stop()))
        return self

    def fit(self, **options):
        self.result = self.trainer.fit(self.train, self.val, **options)
        return self

    def outcome(self):
        weights = {name: x.tolist() for name, x in self.trainer.model.state_dict().items()}
        return {"weights": weights, "metrics": dict(self.result.metrics), "step": self.result.step}
