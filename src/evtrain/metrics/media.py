"""What `ev.log` takes besides numbers. The work of encoding is done off the training thread."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evtrain.device.backends import Device
from evtrain.device.shards import whole
from evtrain.errors import ConfigurationError

# When the copy has arrived, and then the fields of a `MediaLogged`.
Capture = tuple[Callable[[], bool], Callable[[], dict[str, Any]]]

_CHANNELS = (1, 3, 4)


class Text:
    """A text for `ev.log`. It is shown as written, never as markup."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ConfigurationError(f"ev.Text takes a str, not {type(text).__name__}.")
        # Half a character, as a tokenizer can leave, would fit neither JSON nor TensorBoard.
        self.text = text.encode(errors="replace").decode()

    def capture(self, device: Device) -> Capture:
        return lambda: True, lambda: {"kind": "text", "text": self.text}


class _Array:
    def __init__(self, data: Any) -> None:
        try:
            tensor = data if isinstance(data, Tensor) else torch.from_numpy(np.array(data))
        except (TypeError, ValueError):
            tensor = None
        if tensor is None or tensor.is_complex() or not tensor.numel():
            raise ConfigurationError(
                f"ev.{type(self).__name__} takes a tensor or array with real numbers in it, "
                f"got {data!r:.80}."
            )
        self.data = whole(tensor.detach()).to_dense()

    def capture(self, device: Device) -> Capture:
        copy, fence = device.fetch(self.data)
        return fence.query, lambda: self._fields(copy)

    def _fields(self, data: Tensor) -> dict[str, Any]:
        raise NotImplementedError


class Image(_Array):
    """An image for `ev.log`: HW, CHW or HWC, as floats from 0 to 1 or integers to 255."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        shape = tuple(self.data.shape)
        if len(shape) == 3 and shape[0] in _CHANNELS:
            self.data = self.data.permute(1, 2, 0)
        elif len(shape) != 2 and not (len(shape) == 3 and shape[2] in _CHANNELS):
            raise ConfigurationError(
                f"ev.Image takes one image, HW, CHW or HWC with 1, 3 or 4 channels, not {shape}. "
                "Tile a batch into one image first."
            )

    def _fields(self, data: Tensor) -> dict[str, Any]:
        import PIL.Image

        scale = 255 if data.is_floating_point() or data.dtype is torch.bool else 1
        pixels = (data.float() * scale).nan_to_num().round().clamp(0, 255).to(torch.uint8)
        png = io.BytesIO()
        PIL.Image.fromarray((pixels.squeeze(2) if data.ndim == 3 else pixels).numpy()).save(
            png, "PNG"
        )
        height, width = data.shape[:2]
        return {"kind": "image", "png": png.getvalue(), "height": height, "width": width}


class Histogram(_Array):
    """The distribution of a tensor's finite values, for `ev.log`."""

    def __init__(self, values: Any, bins: int = 64) -> None:
        super().__init__(values)
        if type(bins) is not int or bins < 1:
            raise ConfigurationError(f"ev.Histogram needs bins of 1 or more, got {bins!r}.")
        self.bins = bins

    def _fields(self, data: Tensor) -> dict[str, Any]:
        values = data.double().numpy()
        values = values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
        # Explicit edges: NumPy refuses a number of bins that a narrow range cannot hold.
        counts, edges = np.histogram(values, np.linspace(low, high, self.bins + 1))
        return {"kind": "histogram", "edges": edges.tolist(), "counts": counts.tolist()}


Media = Text | Image | Histogram
