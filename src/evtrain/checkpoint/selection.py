"""`Checkpoint(include=)`: which weights go into `model.pt`, and which must be saved anyway."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from evtrain.bus.routes import check_inline
from evtrain.checkpoint.format import Saved
from evtrain.errors import CheckpointError, ConfigurationError, some

Include = Callable[[str, Any], bool]  # of a name in the state dict, and its value

# Values compared. A frozen base is large, while a buffer may change in a few rows only.
_PARAMETER_SAMPLE, _BUFFER_SAMPLE = 1 << 12, 1 << 24


def parse_include(include: Any) -> Include:
    if callable(include):
        check_inline(include, "Checkpoint's include", "name")
        return lambda name, value: bool(include(name))
    if include == "trainable":
        return lambda name, value: isinstance(value, nn.Parameter) and value.requires_grad
    given = list(include) if isinstance(include, list | tuple | set) else [include]
    if not all(isinstance(pattern, str) for pattern in given):
        raise ConfigurationError(
            f'Checkpoint(include={include!r}) must be "trainable", patterns such as "*lora_*", '
            "or a function of a weight's name."
        )
    patterns = [each for name in given for each in (name, f"{name.removesuffix('.')}.*")]
    return lambda name, value: any(fnmatchcase(name, pattern) for pattern in patterns)


class Selection:
    """Remembers the weights as the script built them. Only those still so can be left out."""

    def __init__(self, include: Include, live: Mapping[str, Any]) -> None:
        if not any(include(name, value) for name, value in live.items()):
            raise ConfigurationError(
                f"Checkpoint's include picks none of the model's weights: {some(list(live))}."
            )
        self.includes = include
        self._built = {name: _signature(value) for name, value in live.items()}

    def may_have_changed(self, name: str, value: Any) -> bool:
        before, now = self._built.get(name), _signature(value)
        return before is None or now is None or before[0] != now[0] or _differ(before[1], now[1])

    def check_base(self, saved: Saved, weights: Mapping[str, Any], live: Mapping[str, Any]) -> None:
        """What `saved` lacks has to be as it was built, or the model would be a mixture."""
        lacking = (name for name in saved.manifest.left_out if name not in weights)
        pairs = ((name, self._built.get(name), _signature(live.get(name))) for name in lacking)
        if changed := [n for n, then, now in pairs if then and now and _differ(then[1], now[1])]:
            raise CheckpointError(
                f"{saved.path} leaves out {some(changed)}, which this model has changed since. "
                "Load it into a model that is built afresh."
            )


def _differ(before: Tensor, now: Tensor) -> bool:
    return not torch.equal(before, now.to(before.device))


def _signature(value: Any) -> tuple[int, Tensor] | None:
    """Torch's count of changes misses `.data` and norm layers, so it comes with a sample."""
    if not isinstance(value, Tensor) or is_lazy(value):
        return None
    version, data = 0 if value.is_inference() else value._version, value.data
    if type(data) is not Tensor or data.layout is not torch.strided or data.is_quantized:
        return version, torch.empty(0)
    size = _PARAMETER_SAMPLE if isinstance(value, nn.Parameter) else _BUFFER_SAMPLE
    return version, data.flatten()[:: 1 + data.numel() // size].clone()
