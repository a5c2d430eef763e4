"""The random generators that training can depend on."""

import contextlib
import functools
import hashlib
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

_GENERATOR_TYPES = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_NOT_SEARCHED = (
    type,
    types.NoneType,
    types.ModuleType,
    types.FunctionType,
    Tensor,
    np.ndarray,
    str,
    int,
    float,
)
_MAX_OBJECTS_SEARCHED = 2000
_MAX_LIST_SEARCHED = 32  # a longer one holds samples, not transforms


class Generator(NamedTuple):
    """One face for Python's, NumPy's and torch's."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


Generators = Mapping[str, Generator]


def _wrap(generator: Any) -> Generator:
    if isinstance(generator, torch.Generator):
        return Generator(generator.get_state, generator.set_state, generator.manual_seed)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        restore = partial(setattr, bits, "state")
        return Generator(lambda: bits.state, restore, lambda n: restore(type(bits)(n).state))
    if hasattr(generator, "getstate"):
        return Generator(generator.getstate, generator.setstate, generator.seed)
    return Generator(partial(generator.get_state, False), generator.set_state, generator.seed)


def global_generators(device: torch.device) -> dict[str, Generator]:
    found = {"python": _wrap(random), "numpy": _wrap(np.random)}
    found["torch"] = _wrap(torch.default_generator)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        found[device.type] = Generator(
            partial(module.get_rng_state, device),
            partial(module.set_rng_state, device=device),
            module.manual_seed,
        )
    return found


def _role_of(kind: type) -> Literal["generator", "owner"] | None:
    """By type, because `isinstance` would ask a proxy, which may be dead."""
    if issubclass(kind, _GENERATOR_TYPES) and kind is not random.SystemRandom:
        return "generator"
    return None if issubclass(kind, _NOT_SEARCHED) else "owner"


_role: Callable[[type], str | None] = functools.lru_cache(1024)(_role_of)


def model_generators(model: nn.Module) -> dict[str, Generator]:
    """Those that are attributes of its modules, in order."""
    values = (value for module in model.modules() for value in vars(module).values())
    found = [value for value in values if _role(type(value)) == "generator"]
    return {f"model.{n}": _wrap(each) for n, each in enumerate(found)}


def data_generators(source: Any, path: str = "data") -> dict[str, Generator]:
    """Those that a loader or its sampler, dataset or transforms own, by attribute path."""
    found: dict[str, Generator] = {}
    queue, seen = deque([(path, source)]), set[int]()
    while queue and len(seen) < _MAX_OBJECTS_SEARCHED:
        path, owner = queue.popleft()
        if id(owner) in seen:
            continue
        seen.add(id(owner))
        for name, value in _members(owner):
            if (role := _role(type(value))) == "generator":
                found[f"{path}.{name}"] = _wrap(value)
            elif role and name != "_iterator":
                queue.append((f"{path}.{name}", value))
    return found


def _members(owner: Any) -> list[tuple[Any, Any]]:
    if issubclass(type(owner), list | tuple | dict):
        of_datasets = type(owner) is list and owner and issubclass(type(owner[0]), Dataset)
        pairs = owner.items() if isinstance(owner, dict) else enumerate(owner)
        return list(pairs) if of_datasets or len(owner) <= _MAX_LIST_SEARCHED else []
    return list(vars(owner).items()) if type(owner).__dictoffset__ else []


def read(generators: Generators) -> dict[str, Any]:
    return {name: generator.get() for name, generator in generators.items()}


def restore(generators: Generators, states: Mapping[str, Any]) -> None:
    for name, generator in generators.items():
        if name in states:
            generator.set(states[name])


@contextlib.contextmanager
def forked(generators: Generators) -> Iterator[dict[str, Any]]:
    """Whatever is drawn inside leaves no trace. Gives the states that it will go back to."""
    states = read(generators)
    try:
        yield states
    finally:
        restore(generators, states)


def fingerprint(generator: Generator) -> bytes:
    state = generator.get()
    return state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state)


def derive_seed(*parts: object) -> int:
    """Hashed, because neighbouring seeds of some generators give related streams."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def reseed(generator: Generator, *parts: object) -> None:
    generator.seed(derive_seed(*parts) % 2**32)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
