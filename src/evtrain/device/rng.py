"""The random generators that training can depend on."""

import contextlib
import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class RandomState:
    """The state of Python's, NumPy's and torch's generators, and of any that loaders own."""

    def __init__(self, device: torch.device, generators: Iterable[torch.Generator] = ()) -> None:
        self._device = device
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = torch.get_rng_state()
        self._own = [generator.get_state() for generator in generators]
        if device.type != "cpu":
            self._accelerator = torch.get_device_module(device).get_rng_state(device)

    def restore(self, generators: Iterable[torch.Generator] = ()) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        for generator, state in zip(generators, self._own, strict=False):
            generator.set_state(state)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)


@contextlib.contextmanager
def forked_rng(device: torch.device, generators: Iterable[torch.Generator] = ()) -> Iterator[None]:
    """Whatever is drawn inside leaves no trace."""
    generators = list(generators)
    state = RandomState(device, generators)
    try:
        yield
    finally:
        state.restore(generators)
