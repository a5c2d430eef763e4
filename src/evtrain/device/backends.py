"""Where the model runs, and how numbers come back from there."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from evtrain.device.tensors import map_leaves
from evtrain.errors import ConfigurationError

_OVERLAPPED_BYTES = 1 << 20  # a smaller copy takes less time than the host needs to switch streams


class Fence(Protocol):
    """A point in the device's queue of work. `torch.cuda.Event` is one."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Passed:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Device:
    """A device whose numbers are read at once: the CPU, or an accelerator other than CUDA.

    A subclass for a device that runs ahead of the host sets `lags`, and overrides
    `is_remote`, `copy_to_host` and `fence`. If it has a second queue, `copy_aside` and `follow`.
    """

    lags = False
    keeps_placement = False  # the user put the model in place, perhaps on several devices

    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.torch_device = torch.device(device)
        self._on_cpu = self.torch_device.type == "cpu"

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the calling thread's device."""
        yield

    def place(self, model: nn.Module) -> None:
        if not self.keeps_placement:
            model.to(self.torch_device)

    def move(self, batch: Any) -> Any:
        return batch if self._on_cpu else map_leaves(batch, self._move_leaf)

    def _move_leaf(self, leaf: Any) -> Any:
        return leaf.to(self.torch_device) if callable(getattr(leaf, "to", None)) else leaf

    def is_remote(self, tensor: Tensor) -> bool:
        """Whether reading `tensor` now would make the host wait."""
        return False

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, device="cpu")

    def copy_to_host(self, tensor: Tensor, out: Tensor) -> Tensor:
        """Start copying into a `host_buffer`. It is valid once the next `fence()` is passed."""
        return out.copy_(tensor)

    def fence(self) -> Fence:
        return _Passed()

    def fetch(self, tensor: Tensor) -> tuple[Tensor, Fence]:
        return self.copy_to_host(tensor, self.host_buffer(tensor)), self.fence()

    def copy_aside(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Fence:
        """As `copy_to_host`, beside later work. `follow` the fence before a source changes."""
        for tensor, out in pairs:
            self.copy_to_host(tensor, out)
        return self.fence()

    def follow(self, fence: Fence) -> None:
        """Have later work wait for the fence of a `copy_aside`. The host does not wait."""


class CudaDevice(Device):
    """Compute goes on the stream that is current where the verb is called.

    The host runs ahead, so a batch that it sends on a side stream arrives during an earlier
    step. The loader is not read ahead for this, and so exact resume is not concerned.
    """

    lags = True

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._stream = torch.cuda.current_stream(index)
        self._inbound, self._outbound = _side_streams(index)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        # Both are per thread, and `afit` trains on a new one.
        with torch.cuda.device(self.torch_device), torch.cuda.stream(self._stream):
            yield

    def _move_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            if _takes_non_blocking(getattr(type(leaf), "to", None)):
                return leaf.to(self.torch_device, non_blocking=True)
            return super()._move_leaf(leaf)
        if not leaf.is_cpu or leaf.layout is not torch.strided:
            return leaf.to(self.torch_device, non_blocking=True)
        if not leaf.is_pinned():
            # A copy from pageable memory may wait for the stream. The host allocator does
            # not reuse this block until the copy is done.
            leaf = self.host_buffer(leaf).copy_(leaf)
        if leaf.nbytes < _OVERLAPPED_BYTES or leaf.requires_grad:
            return leaf.to(self.torch_device, non_blocking=True)
        with torch.cuda.stream(self._inbound):
            moved = leaf.to(self.torch_device, non_blocking=True)
        self._stream.wait_stream(self._inbound)
        moved.record_stream(self._stream)  # or the next batch could be copied over it too soon
        return moved

    def is_remote(self, tensor: Tensor) -> bool:
        return tensor.is_cuda

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, device="cpu", pin_memory=like.layout is torch.strided)

    def copy_to_host(self, tensor: Tensor, out: Tensor) -> Tensor:
        # The fence covers our stream only, so a copy from another GPU has to block.
        return out.copy_(tensor, non_blocking=tensor.device == self.torch_device)

    def fence(self) -> Fence:
        return _fence_on(self._stream)

    def copy_aside(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Fence:
        self._outbound.wait_stream(self._stream)
        with torch.cuda.stream(self._outbound):
            for tensor, out in pairs:
                self.copy_to_host(tensor, out)
                if tensor.device == self.torch_device:
                    tensor.record_stream(self._outbound)
        return _fence_on(self._outbound)

    def follow(self, fence: Any) -> None:
        self._stream.wait_event(fence)


def _fence_on(stream: torch.cuda.Stream) -> Fence:
    event = torch.cuda.Event(blocking=True)  # or waiting for it would spin a core
    event.record(stream)
    return event


@functools.cache
def _side_streams(index: int) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """The same for every verb, because the allocator keeps memory apart for each stream."""
    return torch.cuda.Stream(index), torch.cuda.Stream(index)


@functools.cache
def _takes_non_blocking(method: Any) -> bool:
    parameters = inspect.signature(method).parameters.values() if inspect.isfunction(method) else ()
    return any(each.name == "non_blocking" or each.kind is each.VAR_KEYWORD for each in parameters)


def select_device(
    choice: "str | torch.device | Device", model: nn.Module, local_rank: int | None = None
) -> Device:
    """The device for a setting. "auto" is where the model is, or else CUDA if there is one.

    Without an index, a rank takes that of its place on the node.
    """
    if isinstance(choice, Device):
        return choice
    if choice == "auto":
        placed = (p.device for p in model.parameters() if p.device.type not in ("cpu", "meta"))
        home = next(placed, None)
        # `model.cuda()` has put every rank's model on the node's first GPU.
        if home is not None and not (local_rank and home.index == 0):
            found = select_device(home, model)
            found.keeps_placement = True
            return found
        choice = home.type if home else "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(choice)
    except RuntimeError:
        raise ConfigurationError(
            f'device={choice!r} is not a device. Use "auto", "cpu", "cuda" or "cuda:1".'
        ) from None
    if device.type == "cpu":
        return Device()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator == torch.device(device.type) else 0
    if device.index is None and local_rank is not None:
        device = torch.device(
            device.type, 0 if count == 1 else local_rank
        )  # 1: it sees only its own
    if (device.index or 0) >= count:
        raise ConfigurationError(
            f'device="{device}" is not available: torch sees {count} {device.type} devices. '
            'Use device="auto" or "cpu".'
        )
    return CudaDevice(device) if device.type == "cuda" else Device(device)
