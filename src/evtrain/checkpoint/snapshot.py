"""Copying live state, so that training can go on while it is written."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evtrain.device.backends import Device
from evtrain.device.tensors import map_leaves


class Snapshotter:
    """Copies into host buffers that it reuses, so a snapshot lasts only until the next."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: dict[tuple[Any, ...], list[Tensor]] = {}

    def take(self, state: Any) -> Any:
        """A copy of `state`, valid once the device's next fence is passed."""
        spare, self._buffers = self._buffers, {}
        copies: dict[tuple[Any, ...], Tensor] = {}

        def copy_leaf(leaf: Any) -> Any:
            if isinstance(leaf, np.generic | np.ndarray):  # `weights_only=True` would refuse it
                return leaf.tolist()
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf)
            if (
                type(leaf.data) is not Tensor
                or leaf.layout is not torch.strided
                or leaf.is_quantized
            ):
                return leaf.detach().to("cpu", copy=True)
            kind = (leaf.dtype, leaf.shape, leaf.stride())
            memory = (leaf.device, leaf.data_ptr(), *kind)  # tied weights stay one tensor
            if memory not in copies:
                buffer = spare[kind].pop() if spare.get(kind) else self._device.host_buffer(leaf)
                self._buffers.setdefault(kind, []).append(buffer)
                copies[memory] = self._device.copy_to_host(leaf.detach(), buffer)
            return copies[memory]

        return map_leaves(state, copy_leaf)
