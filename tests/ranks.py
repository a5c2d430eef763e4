"""Running a function on several real processes, as torchrun would start them."""

import contextlib
import gc
import logging
import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

# Forked from a process that has imported these, a rank starts in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("evtrain.trainer", "pytest", "cloudpickle", "upath", "torchdata.stateful_dataloader"),
        *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
        "tensorboard.backend.event_processing.plugin_event_accumulator",
    ]
)
_JOB_S = 160
STRATEGIES = "ddp", "fsdp2"


def on_ranks(size, function, *args):
    """What `function(rank, *args)` returns on each rank. A rank that dies gives `None`."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    module = sys.modules[function.__module__]
    cloudpickle.register_pickle_by_value(module)
    work = cloudpickle.dumps((function, args))
    cloudpickle.unregister_pickle_by_value(module)
    pipes, processes = [], []
    try:
        for rank in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_main, args=(rank, size, store.port, work, theirs))
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        outcomes = [_receive(pipe) for pipe in pipes]
    finally:
        for pipe, process in zip(pipes, processes, strict=True):
            process.kill()
            process.join()
            pipe.close()
    assert not any(trace for _, trace in outcomes), "\n".join(trace for _, trace in outcomes)
    return [value for value, _ in outcomes]


def _receive(pipe):
    if not wait([pipe], _JOB_S):
        return None, "A rank has hung."
    try:
        return cloudpickle.loads(pipe.recv_bytes())
    except EOFError:
        return None, ""


def _main(rank, size, port, work, pipe):
    gc.freeze()  # or a collection would walk, and so copy, all that was imported before the fork
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True")
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a script
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        function, args = cloudpickle.loads(work)
        outcome = function(rank, *args), ""
    except BaseException:
        outcome = None, f"On rank {rank}: {traceback.format_exc()}"
    pipe.send_bytes(cloudpickle.dumps(outcome))
    pipe.recv()  # it stays, as a script that has caught an error would


@contextlib.contextmanager
def logged():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("evtrain").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("evtrain").removeHandler(handler)


def the_same(results):
    """The result that all ranks have."""
    for other in results[1:]:
        torch.testing.assert_close(_comparable(other), _comparable(results[0]), rtol=0, atol=0)
    return results[0]


def _comparable(value):
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return list(value.encode()) if isinstance(value, str) else value


def weights_of(model):
    state = model.state_dict().items()
    return {n: x.full_tensor() if hasattr(x, "full_tensor") else x.clone() for n, x in state}


def mlp(seed=0):
    """Its sizes divide unevenly between 2 ranks and between 3."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 3))


def token_step(model, batch):
    """Samples of class 0 do not count, as padding does not."""
    inputs, targets = batch
    counts = targets != 0
    losses = F.cross_entropy(model(inputs), targets, reduction="none")
    return {"loss": (losses * counts).sum() / counts.sum(), "weight": counts.sum()}


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
