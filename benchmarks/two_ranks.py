"""Step time on two ranks: evtrain beside hand-written DDP loops and Lightning. Run by torchrun."""

import argparse
import gc
import importlib.util
import os
import pickle
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import contenders
import torch
import torch.distributed as dist
from cases import BySample
from step_time import hidden_terminal, report
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from workloads import WORKLOADS, step

import evtrain as ev

MLP = WORKLOADS["mlp"]


def own_share(data):
    """The batches that evtrain gives this rank."""
    batches = list(data.batch_sampler)[dist.get_rank() :: dist.get_world_size()]
    return DataLoader(data.dataset, batch_sampler=batches)


def bare_ddp(model, optimizer, data, folder):
    return contenders.bare(
        DistributedDataParallel(model), optimizer, own_share(data), folder, "cpu"
    )


def logging_ddp(model, optimizer, data, folder):
    loop = contenders.bare if dist.get_rank() else contenders.hand_written
    return loop(DistributedDataParallel(model), optimizer, own_share(data), folder, "cpu")


def lightning(model, optimizer, data, folder):
    options = {"strategy": "ddp", "devices": dist.get_world_size()}
    return contenders.lightning(model, optimizer, own_share(data), folder, "cpu", **options)


def evtrain(model, optimizer, data, folder):
    return contenders.evtrain(model, optimizer, data, folder, "cpu")


def evtrain_by_sample(model, optimizer, data, folder):
    data = DataLoader(BySample(*data.dataset.tensors), data.batch_size)
    return evtrain(model, optimizer, data, folder)


def shared_folder():
    box = [None if dist.get_rank() else tempfile.mkdtemp()]
    dist.broadcast_object_list(box)
    return box[0]


def remove(folder):
    dist.barrier()
    if not dist.get_rank():
        shutil.rmtree(folder)


def time_one(contender, data):
    torch.manual_seed(0)
    model, folder = MLP.model(), shared_folder()
    with hidden_terminal():
        fit = contender(model, MLP.optimizer(model), data, folder)
        gc.collect()
        dist.barrier()
        started = time.perf_counter()
        fit()
        dist.barrier()
        seconds = time.perf_counter() - started
    remove(folder)
    return seconds / len(data) * dist.get_world_size() * 1e6, list(model.parameters())


def measure(chosen, rounds, steps):
    torch.manual_seed(0)
    warm_up, data = (MLP.data(count * dist.get_world_size()) for count in (20, steps))
    for contender in chosen:
        time_one(contender, warm_up)
    times, reference = {each.__name__: [] for each in chosen}, None
    for shift in range(rounds):
        for index in range(len(chosen)):
            contender = chosen[(index + shift) % len(chosen)]
            microseconds, weights = time_one(contender, data)
            times[contender.__name__].append(microseconds)
            reference = reference or weights
            if not all(map(torch.equal, weights, reference)):
                sys.exit(f"{contender.__name__} ended with other weights, so it did other work.")
    return times


def median_us(action, count=300):
    times = []
    for _ in range(count):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e6


def unit_costs():
    """What docs/scale.md calculates with."""
    found, folder, model = {}, shared_folder(), MLP.model()
    trainer = ev.Trainer(model, MLP.optimizer, step, log_dir=folder, progress_bar_refresh_rate=0)

    @trainer.hook(ev.AfterTrain)
    def meet(event, run):
        found["a meeting, µs"] = median_us(run.session.control.serve)
        found["an all-reduce of two numbers, µs"] = median_us(lambda: run.session.ranks.extremes(1))
        sent = pickle.dumps(run.session.control._exchange_notes(None)[0])
        note, size = torch.frombuffer(bytearray(sent), dtype=torch.uint8), torch.tensor(len(sent))
        found["reading a rank's note, µs"] = median_us(
            lambda: dist.distributed_c10d._tensor_to_object(note[:].type(torch.uint8), size, None)
        )
        found["a look at the store, µs"] = median_us(lambda: run.session.job.store.check(["key"]))

    torch.manual_seed(0)
    checkpoint = trainer.fit(DataLoader(MLP.data(20).dataset, 64, shuffle=True)).checkpoint
    own = torch.load(checkpoint / "state.pt")["ranks"][0]
    sent, file = pickle.dumps(own), Path(folder, f"{dist.get_rank()}.pt")
    found["a rank's own state, bytes"] = len(sent)
    found["receiving it, µs"] = median_us(lambda: pickle.loads(sent))
    many = [pickle.loads(sent) for _ in range(100)]
    found["writing it, µs"] = median_us(lambda: torch.save(many, file), 9) / 100
    found["reading it, µs"] = median_us(lambda: torch.load(file), 9) / 100
    remove(folder)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--without-lightning", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    has_lightning = importlib.util.find_spec("lightning") and not options.without_lightning
    chosen = [bare_ddp, logging_ddp, evtrain, evtrain_by_sample, *[lightning] * bool(has_lightning)]
    times, costs = measure(chosen, options.rounds, options.steps), unit_costs()
    if not dist.get_rank():
        print(
            f"torch {torch.__version__}, {dist.get_world_size()} ranks over gloo, "
            f"{os.cpu_count()} cores, medians of {options.rounds} rounds"
        )
        report("mlp", times)
        print("", *(f"{name:<44}{value:>10,.1f}" for name, value in costs.items()), sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
