"""The process groups: joining them, and closing them so that nobody waits for ever."""

import atexit
import contextlib
import itertools
import os
import threading
import time
import uuid
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from evtrain.distributed.ranks import Channel
from evtrain.errors import ConfigurationError, EvtrainError
from evtrain.launch import is_one_of_several

_BROADCAST_BYTES = 250 << 20
_JOIN_POLL_S = 0.005
_LAST_WORK_S = 5.0
_UNUSED_TAG = 0x6576


class Job:
    """Gradients go over the default group. The hosts and the checkpoint writers get one each."""

    group: Any

    def __init__(self) -> None:
        self.group = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_closed = False
        self.turn = threading.RLock()  # collectives from two threads would deadlock
        self.verbs = itertools.count()
        backends = [self.group._get_backend(each) for each in self.group._device_types]
        timeout = max(each.options._timeout for each in backends)
        self.hosts = Channel(dist.new_group(backend="gloo", timeout=timeout), self.close)
        self.writers = Channel(dist.new_group(backend="gloo"), self.close)
        token = self.hosts.broadcast(uuid.uuid4().hex, "joining")
        self.store: Any = dist.PrefixStore(f"evtrain/{token}", self.group.get_group_store())

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors rank 0's values."""
        by_group: dict[Any, list[Tensor]] = {}
        for tensor in tensors:
            if not tensor.is_meta and tensor.layout is torch.strided:
                group = self.hosts.group if tensor.is_cpu else self.group
                by_group.setdefault(group, []).append(tensor.data)
        for group, own in by_group.items():
            dist._broadcast_coalesced(group, own, _BROADCAST_BYTES, 0)

    def close(self) -> None:
        """From any thread. Collectives that involve this rank fail, here and on the others."""
        was_closed, self.is_closed = self.is_closed, True
        for group in () if was_closed else (self.group, self.hosts.group, self.writers.group):
            if "gloo" in dist.get_backend_config(group):
                # Gloo's `abort` does nothing, but a wait that times out closes every connection.
                for peer in {*range(self.size)} - {self.rank}:
                    with contextlib.suppress(RuntimeError):
                        nothing = [torch.zeros(1, device="cpu")]
                        group.recv(nothing, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
            if "nccl" in dist.get_backend_config(group):
                group.abort()


_job: Job | None = None


def default_store() -> Any:
    """That of the default group, which is started if need be. `None` for a process on its own."""
    if not is_one_of_several():
        return None
    if not dist.is_initialized():
        _start_default_group()
    group: Any = dist.group.WORLD
    return group.get_group_store()


def join() -> Job | None:
    """The job that this process was launched as a part of, if it has other parts."""
    global _job
    if default_store() is None:
        return None
    if _job is None or _job.group is not dist.group.WORLD:
        _job = Job()
    if _job.is_closed:
        raise EvtrainError("A rank has failed, which ended this job. Launch it again.")
    return _job


def _start_default_group() -> None:
    try:
        store, rank, size = next(dist.rendezvous("env://"))
    except ValueError as error:
        raise ConfigurationError(
            f"WORLD_SIZE says that there are other ranks. Launch with torchrun, or pass strategy="
            f'"single". {error}'
        ) from None
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    fresh = dist.PrefixStore(f"launch-{_launch_number(store, rank, size)}", store)
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size)
    atexit.register(_leave, os.getpid())


def _launch_number(store: Any, rank: int, size: int) -> int:
    """After a restart, torchrun's store still holds the addresses of the ranks that have died.

    Its count of restarts can differ between nodes, so each rank asks the rank 0 that is alive.
    """
    store = dist.PrefixStore("evtrain", store)
    if rank:
        number = int(store.get(f"answer/{store.add('asked', 1)}"))
        store.add(f"heard/{number}", 1)
        return number
    number, deadline = store.add("launches", 1), time.monotonic() + store.timeout.total_seconds()
    while (heard := store.add(f"heard/{number}", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise EvtrainError(f"Only {heard + 1} of {size} ranks have called a verb.")
        if store.add("answered", 0) < store.add("asked", 0):
            store.set(f"answer/{store.add('answered', 1)}", str(number))
        else:
            time.sleep(_JOIN_POLL_S)
    return int(number)


def _leave(pid: int) -> None:
    global _job
    if pid == os.getpid() and dist.is_initialized():
        _job = None
        dist.destroy_process_group()


@atexit.register
def _let_gloo_come_to_rest() -> None:
    """Its threads free finished work, and abort the process if Python has ended meanwhile."""
    deadline = time.monotonic() + _LAST_WORK_S
    while time.monotonic() < deadline and any(map(_is_busy, Path("/proc/self/task").glob("*"))):
        time.sleep(_JOIN_POLL_S)


def _is_busy(thread: Path) -> bool:
    with contextlib.suppress(OSError):  # it has just ended
        return b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes()
    return False
