"""A model's parts, under the names that they have when nothing is compiled or wrapped."""

import contextlib
import inspect
from collections import OrderedDict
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


def own_state(model: nn.Module) -> Mapping[str, Any]:
    """The state dict, holding the parameters themselves, also where its method is overridden."""
    accepted = inspect.signature(model.state_dict).parameters.values()
    can_keep = any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in accepted)
    state = model.state_dict(keep_vars=True) if can_keep else model.state_dict()
    if type(model).state_dict is not nn.Module.state_dict:
        for name, own in (*model.named_parameters(), *model.named_buffers()):
            value = state.get(name)
            if type(value) is Tensor and value.layout is torch.strided and value.is_set_to(own):
                state[name] = own
    return state


def live_state(model: nn.Module) -> dict[str, Any]:
    """`own_state` by plain names."""
    plain, state = plain_naming(model), own_state(model)
    renamed: Any = OrderedDict((plain(name), value) for name, value in state.items())
    versions = getattr(state, "_metadata", {})
    renamed._metadata = {plain(name): version for name, version in versions.items()}
    return renamed  # type: ignore[no-any-return]


def running_stats(model: nn.Module) -> list[Tensor]:
    """The buffers of norm layers, which a forward pass changes."""
    norms = [each for each in model.modules() if getattr(each, "track_running_stats", False)]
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
            if (on := state.get(key, self._at_start.get(key))) is not None:
                setattr(owner, switch, on)
