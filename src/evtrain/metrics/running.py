"""`ev.TensorRunningAccum`: statistics of the last few values, without leaving their device."""

from typing import Any

import torch
from torch import Tensor

from evtrain.errors import ConfigurationError


class TensorRunningAccum:
    """Keeps the last `window_length` values. Each statistic is `None` while there are none."""

    def __init__(self, window_length: int) -> None:
        self.reset(window_length)

    def reset(self, window_length: int | None = None) -> None:
        """Forget the values. The window keeps its length unless another is given."""
        length = getattr(self, "window_length", None) if window_length is None else window_length
        if type(length) is not int or length < 1:
            raise ConfigurationError(f"window_length must be 1 or more, got {length!r}.")
        self.window_length: int = length
        self.memory: Tensor | None = None
        self.current_idx = 0  # where the next value goes
        self.last_idx: int | None = None
        self.rotated = False

    def append(self, value: Tensor | float) -> None:
        tensor = torch.as_tensor(value).detach()
        if self.memory is None:
            # At least float32: a mean needs fractions, and half precision would lose them.
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            self.memory = tensor.new_zeros(self.window_length, *tensor.shape, dtype=dtype)
        slot = self.memory[self.current_idx]
        if tensor.shape != slot.shape and not tensor.numel() == slot.numel() == 1:
            raise ConfigurationError(
                f"This accumulator holds values of shape {tuple(slot.shape)}, and was given "
                f"{tuple(tensor.shape)}. Reduce the value, or call reset() first."
            )
        slot.copy_(tensor.reshape(slot.shape), non_blocking=not slot.is_cpu)
        self.last_idx = self.current_idx
        self.current_idx = (self.current_idx + 1) % self.window_length
        self.rotated |= self.current_idx == 0

    def last(self) -> Tensor | None:
        return None if self.memory is None else self.memory[self.last_idx].clone()

    def mean(self) -> Tensor | None:
        return None if (values := self._values()) is None else values.mean()

    def min(self) -> Tensor | None:
        return None if (values := self._values()) is None else values.min()

    def max(self) -> Tensor | None:
        return None if (values := self._values()) is None else values.max()

    def _values(self) -> Tensor | None:
        if self.memory is None or self.rotated:
            return self.memory
        return self.memory[: self.current_idx]

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
