"""Copying live state, so that training can go on while it is written."""

import contextlib
import mmap
import threading
from collections import deque
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evtrain.checkpoint.codec import encode
from evtrain.device.backends import Device, Fence

_LARGE_BYTES = 1 << 18  # a smaller tensor is copied sooner than it is handed to another thread
_PIECE_BYTES = 1 << 22

_Kind = tuple[Any, ...]


class Copies:
    """Host memory that is yet to be copied. The loop and the writer share the work."""

    def __init__(self) -> None:
        self._pieces: deque[tuple[Tensor, Tensor]] = deque()
        # Each side holds its lock while it has a piece in hand.
        self._loop, self._writer = threading.Lock(), threading.Lock()
        self._torn = False

    def add(self, source: Tensor, buffer: Tensor) -> None:
        parts = (each.view(-1).view(torch.uint8).split(_PIECE_BYTES) for each in (source, buffer))
        self._pieces.extend(zip(*parts, strict=True))

    def finish(self) -> None:
        """For the loop. Afterwards the sources may change."""
        with self._loop:
            torn, self._torn = self._torn, True  # it stays so if Ctrl-C lands here
            with contextlib.suppress(IndexError):
                while True:
                    source, buffer = self._pieces.popleft()
                    buffer.copy_(source)
            self._torn = torn
        with self._writer:
            pass

    def help(self) -> None:
        """For the writer. Afterwards the buffers are full."""
        with self._writer, contextlib.suppress(IndexError):
            while True:
                source, buffer = self._pieces.pop()
                np.copyto(buffer.numpy(), source.numpy())  # torch would start a second thread pool
        with self._loop:
            if self._torn:
                raise InterruptedError("the snapshot was interrupted")


class Snapshot(NamedTuple):
    """`contents` is valid after `wait`."""

    contents: dict[str, Any]
    urgent: Copies  # to finish before the next forward pass
    patient: Copies  # to finish before the next update or hook
    device: Device
    arrived: Fence  # of all that comes from the device

    def finish_patient(self) -> None:
        self.patient.finish()
        self.device.follow(self.arrived)

    def wait(self) -> None:
        self.urgent.help()
        self.patient.help()
        self.arrived.synchronize()


class Snapshotter:
    """Copies into host buffers that it reuses, so a snapshot lasts only until the next."""

    def __init__(self, device: Device) -> None:
        self.prepares = True  # cleared to cut `prepare` short
        self._device = device
        self._buffers: dict[_Kind, list[Tensor]] = {}

    def prepare(self, tensors: Iterable[Any]) -> None:
        """Make and touch the buffers for these. To fresh memory, a copy is several times slower."""
        large = {_memory(x): x for x in tensors if _is_dense(x) and x.nbytes >= _LARGE_BYTES}
        with self._device.activate():
            for tensor in large.values():
                if self.prepares:
                    buffer = self._new_buffer(tensor)
                    torch.empty(0, dtype=torch.uint8).set_(buffer.untyped_storage()).numpy().fill(0)
                    self._buffers.setdefault(_kind(tensor), []).append(buffer)

    def _new_buffer(self, like: Tensor) -> Tensor:
        if not self._copies_itself(like):
            return self._device.host_buffer(like)
        # Shared memory: after a loader had forked, each private page would fault again.
        return torch.frombuffer(mmap.mmap(-1, like.nbytes), dtype=like.dtype).view(like.shape)

    def _copies_itself(self, tensor: Tensor) -> bool:
        on_host = tensor.is_cpu and not self._device.is_remote(tensor)
        return on_host and tensor.nbytes >= _LARGE_BYTES and tensor.is_contiguous()

    def take(self, files: Mapping[str, Any], patient: Container[int] = ()) -> Snapshot:
        """`patient` has the ids of tensors that only an update or a hook can change."""
        spare, self._buffers = self._buffers, {}
        copies: dict[_Kind, Tensor] = {}
        urgent, later, aside = Copies(), Copies(), list[tuple[Tensor, Tensor]]()

        def copy(tensor: Tensor) -> Tensor:
            if not _is_dense(tensor):
                return tensor.detach().to("cpu", copy=True)
            memory, kind = _memory(tensor), _kind(tensor)
            if memory not in copies:  # tied weights stay one tensor
                buffer = spare[kind].pop() if spare.get(kind) else self._new_buffer(tensor)
                self._buffers.setdefault(kind, []).append(buffer)
                copies[memory] = buffer
                if self._copies_itself(tensor):
                    queue = later if id(tensor) in patient else urgent
                    queue.add(tensor.detach().resolve_conj(), buffer)
                elif id(tensor) in patient:
                    aside.append((tensor.detach(), buffer))
                else:
                    self._device.copy_to_host(tensor.detach(), buffer)
            return copies[memory]

        contents = {name: encode(state, copy, (name,)) for name, state in files.items()}
        return Snapshot(contents, urgent, later, self._device, self._device.copy_aside(aside))


def _is_dense(value: Any) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return value.layout is torch.strided and not (value.is_quantized or value.is_nested)


def _kind(tensor: Tensor) -> _Kind:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_cpu


def _memory(tensor: Tensor) -> _Kind:
    return tensor.device, tensor.data_ptr(), _kind(tensor)
