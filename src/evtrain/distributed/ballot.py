"""The numbers that travel with a window's gradients, so that no step needs a collective for them.

What comes back is their mean over the ranks. The size is fixed, because the layout of DDP's
buckets decides how sums are rounded.
"""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from evtrain.device.backends import Device
from evtrain.metrics.readout import Scalar

LOSS, WEIGHT, SAMPLES, CALL, PATH, METRICS = range(6)
MAX_METRICS = 64
UNUSED = METRICS + 2 * MAX_METRICS  # from here on, a flag for each parameter


class Paper:
    """One rank's numbers. Any of them may still be on the device."""

    def __init__(self) -> None:
        self.numbers: dict[int, Scalar] = {}

    def add_mean(self, slot: int, value: Scalar, weight: Scalar) -> None:
        """To a weighted sum at `slot` and its weight after it. A mean over nothing may be NaN."""
        numbers = self.numbers
        if isinstance(weight, Tensor):
            value = torch.where(weight > 0, value, 0)
        elif not weight:
            return
        numbers[slot] = numbers.get(slot, 0.0) + value * weight
        numbers[slot + 1] = numbers.get(slot + 1, 0.0) + weight

    def as_tensor(self, parameters: int, dtype: torch.dtype, device: Device) -> Tensor:
        known = np.zeros(UNUSED + parameters)
        late = {}
        for slot, number in self.numbers.items():
            if isinstance(number, Tensor):
                late[slot] = number
            else:
                known[slot] = number
        tensor: Tensor = device.move(torch.from_numpy(known).to(dtype))
        if late:
            slots = device.move(torch.tensor(list(late), device="cpu"))
            tensor.index_copy_(0, slots, torch.stack(list(late.values())).to(dtype))
        return tensor


class Ballot:
    """The mean of all ranks' papers. On a device that lags, reading it waits for that step."""

    def __init__(self, mean: Tensor, device: Device, names: Iterable[str], path: int) -> None:
        self._names, self._path = names, path
        if device.lags:
            self._buffer, self._fence = device.fetch(mean)
        else:
            self.numbers = mean.tolist()

    @functools.cached_property
    def numbers(self) -> list[float]:
        if not self._fence.query():
            self._fence.synchronize()
        return self._buffer.tolist()

    @property
    def calls_meeting(self) -> bool:
        return self.numbers[CALL] > 0

    @property
    def has_strayed(self) -> bool:
        """Whether the ranks have run different parts of a sharded model."""
        return abs(self.numbers[PATH] - self._path) > 0.25

    def means(self) -> dict[str, float]:
        sums, weights = self.numbers[METRICS::2], self.numbers[METRICS + 1 :: 2]
        triples = zip(self._names, sums, weights, strict=False)
        return {name: total / weight for name, total, weight in triples if weight}
