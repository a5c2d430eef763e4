"""The numbers that travel with a window's gradients, so that no step needs a collective for them.

What comes back is their mean over the ranks. The size is fixed, because the layout of DDP's
buckets decides how sums are rounded.
"""

import functools
from array import array
from typing import Any

import torch
from torch import Tensor

from evtrain.device.backends import Device
from evtrain.metrics.readout import Scalar

LOSS, WEIGHT, SAMPLES, CALL, PATH, METRICS = range(6)
PATHS = 8191  # few enough that their mean over the ranks is near exact in fp32
MAX_METRICS = 64
UNUSED = METRICS + 2 * MAX_METRICS  # from here on, a flag for each parameter
STRAYED = (
    "The ranks have different learning rates, have frozen different parameters, or have run "
    "different sharded parts of the model. A hook must act alike on all, and each draws its own "
    "random numbers. With ev.FSDP2(shard=fn), shard only what every step runs."
)


class Paper:
    """One rank's numbers. Any of them may still be on the device."""

    def __init__(self) -> None:
        self.numbers: list[Scalar] = [0.0] * UNUSED

    def add_mean(self, slot: int, value: Scalar, weight: Scalar) -> None:
        """To a weighted sum at `slot` and its weight after it. A mean over nothing may be NaN."""
        if type(weight) is Tensor:
            value = torch.where(weight > 0, value, 0)
        elif not weight:
            return
        numbers = self.numbers  # not in place: a weight may be a tensor that others hold
        numbers[slot], numbers[slot + 1] = (
            numbers[slot] + value * weight,
            numbers[slot + 1] + weight,
        )

    def as_tensor(self, dtype: torch.dtype, device: Device) -> Tensor:
        known: list[Any] = self.numbers
        late = {n: x for n, x in enumerate(known) if type(x) is Tensor} if device.lags else {}
        if late:
            known = [0.0 if slot in late else number for slot, number in enumerate(known)]
        packed = array("d" if dtype is torch.float64 else "f", known)
        tensor: Tensor = device.move(torch.frombuffer(packed, dtype=dtype))
        if late:
            slots = device.move(torch.tensor(list(late), device="cpu"))
            tensor.index_copy_(0, slots, torch.stack(list(late.values())).to(dtype))
        return tensor


class Ballot:
    """The mean of all ranks' papers. On a device that lags, reading it waits for that step."""

    def __init__(self, mean: Tensor, device: Device, names: list[str], path: int) -> None:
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
        """Whether the ranks differ in what they train, at what rates, or in the parts they ran."""
        return abs(self.numbers[PATH] - self._path) > 0.25

    def means(self) -> dict[str, float]:
        sums = self.numbers[METRICS : METRICS + 2 * len(self._names)]
        triples = zip(self._names, sums[::2], sums[1::2], strict=True)
        return {name: total / weight for name, total, weight in triples if weight}
