"""Reading scalars from a device that runs ahead of the host, without waiting for it."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evtrain.bus.core import Bus, Gate
from evtrain.device.backends import Device, Fence
from evtrain.metrics.means import Sample, check_weight
from evtrain.values import Metrics

Scalar = float | Tensor  # a tensor only while its value is still on the device
Entry = tuple[str, Scalar, Scalar]  # name, value, weight
Fold = Callable[[list[Sample]], dict[str, float]]


class LateMetrics(Metrics):
    """Metrics whose numbers are on their way. Reading them early waits for the device."""

    __slots__ = ("_readout", "arrived", "fence", "finish")

    def __init__(
        self, readout: "Readout", fence: Fence, finish: Callable[[], dict[str, float]]
    ) -> None:
        self._readout = readout
        self.fence = fence
        self.finish = finish
        self.arrived = False

    def __getattr__(self, name: str) -> Any:
        # Reached only while the `_values` slot is unset.
        if name != "_values":
            raise AttributeError(name)
        self.resolve()
        return object.__getattribute__(self, name)

    def ready(self) -> bool:
        return self.arrived or self.fence.query()

    def resolve(self) -> None:
        if not self.arrived:
            if not self.fence.query():
                self.fence.synchronize()
            self._readout.fold_through(self)


class Readout:
    """Copies each batch's scalars to the host in one piece, and folds them in order.

    Folding is done by the bus's dispatcher as the numbers arrive, or by the training thread
    where it cannot go on without them: at the end of an epoch, or for a hook that reads them.
    """

    def __init__(self, device: Device, bus: Bus) -> None:
        self._device, self._lags = device, device.lags
        self._bus = bus
        self._waiting: deque[LateMetrics] = deque()
        self._newest: LateMetrics | None = None
        self._lock = threading.Lock()

    def scalar(self, tensor: Tensor) -> Scalar:
        if not (self._lags and self._device.is_remote(tensor)):
            return float(tensor.item())
        # A copy, because the tensor may be changed in place before the batch is submitted.
        target = self._device.torch_device
        return tensor.detach().to(target, torch.float64, non_blocking=True, copy=True).reshape(())

    def submit(self, entries: list[Entry], fold: Fold) -> Metrics:
        if not self._lags:
            return Metrics(fold(entries))  # type: ignore[arg-type]
        remote = {id(x): x for entry in entries for x in entry if isinstance(x, Tensor)}
        if remote:
            buffer, fence = self._device.fetch(torch.stack(list(remote.values())))
        else:
            buffer, fence = torch.empty(0), self._device.fence()

        def finish() -> dict[str, float]:
            read: dict[int, Any] = dict(zip(remote, buffer.tolist(), strict=True))
            samples = [(n, read.get(id(v), v), read.get(id(w), w)) for n, v, w in entries]
            return fold([(name, value, check_weight(weight)) for name, value, weight in samples])

        late = self._newest = LateMetrics(self, fence, finish)
        self._waiting.append(late)
        self._bus.hold(Gate(late.ready, late.resolve))
        return late

    def fold_through(self, last: LateMetrics) -> None:
        """Fold everything up to `last`. Its fence is passed, so all earlier ones are too."""
        with self._lock:
            while not last.arrived:
                late = self._waiting.popleft()
                values: dict[str, float] = {}
                try:
                    values = late.finish()
                finally:
                    # Dropping `finish` lets go of the device's memory.
                    late._values, late.finish, late.arrived = values, dict, True

    def settle(self) -> None:
        """Wait for all that was submitted. This is a sync."""
        if self._newest is not None:
            self._newest.resolve()
