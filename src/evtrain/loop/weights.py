"""A model's parts, under the names that they have when nothing is compiled or wrapped."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_REPLICATORS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def plain_naming(model: nn.Module) -> Callable[[str], str]:
    """The function from a name in `model` to its plain one."""
    wrappers = [name for name, each in model.named_modules() if isinstance(each, _REPLICATORS)]
    prefixes = [f"{name}.".lstrip(".") for name in reversed(wrappers)]  # the inner ones first

    def plain(name: str) -> str:
        name += "."
        for prefix in prefixes:
            if name.startswith(f"{prefix}module."):
                name = prefix + name.removeprefix(f"{prefix}module.")
        return name.replace("_orig_mod.", "").removesuffix(".")  # from `torch.compile`

    return plain


def live_state(model: nn.Module) -> dict[str, Any]:
    """The state dict by plain names. It holds the parameters themselves."""
    plain, state = plain_naming(model), model.state_dict(keep_vars=True)
    renamed: Any = type(state)((plain(name), value) for name, value in state.items())
    versions = getattr(state, "_metadata", {})
    renamed._metadata = {plain(name): version for name, version in versions.items()}
    return renamed  # type: ignore[no-any-return]


def running_stats(model: nn.Module, training_only: bool = False) -> list[Tensor]:
    """The buffers of norm layers, which a forward pass changes."""
    norms = [each for each in model.modules() if getattr(each, "track_running_stats", False)]
    norms = [norm for norm in norms if norm.training or not training_only]
    return [buffer for norm in norms for buffer in norm.buffers(recurse=False)]


@contextlib.contextmanager
def replaced(
    model: nn.Module, stand_ins: Mapping[str, Tensor], originals: dict[str, Tensor]
) -> Iterator[None]:
    """The model has these values for a while. Meanwhile its own are in `originals`."""
    live = live_state(model) if stand_ins else {}
    try:
        with torch.no_grad():
            for name, value in stand_ins.items():
                originals[name] = live[name].clone()
                live[name].copy_(value)
        yield
    finally:
        with torch.no_grad():
            for name in list(originals):
                live[name].copy_(originals.pop(name))


class Switches:
    """What has been frozen, thawed or put in another mode while training was under way.

    Only these are saved. What a script sets before `fit` is the script's to set again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._at_start: dict[str, bool] = {}
        self._changed: set[str] = set()

    def _all(self) -> Iterator[tuple[str, Any, str]]:
        model, plain = self._model, plain_naming(self._model)
        parts = {"requires_grad": model.named_parameters(), "training": model.named_modules()}
        for switch, owners in parts.items():
            for name, owner in owners:
                yield f"{plain(name)}:{switch}", owner, switch

    def _read(self) -> dict[str, bool]:
        return {key: getattr(owner, switch) for key, owner, switch in self._all()}

    def start(self) -> None:
        self._at_start = self._read()

    def state_dict(self) -> dict[str, bool]:
        now = self._read()
        self._changed.update(key for key, on in now.items() if self._at_start.get(key, on) != on)
        return {key: on for key, on in now.items() if key in self._changed}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._changed = set(state)
        for key, owner, switch in self._all():
            if key in state:
                setattr(owner, switch, state[key])
