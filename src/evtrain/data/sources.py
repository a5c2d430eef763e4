"""What can be asked of any source of batches."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from evtrain.errors import ConfigurationError


def check_iterable(source: Any, label: str) -> None:
    map_style = isinstance(source, Dataset) and not isinstance(source, IterableDataset)
    if map_style or not isinstance(source, Iterable) or isinstance(source, str | Mapping):
        several = ", or several in an ev.CombinedLoader" if isinstance(source, Mapping) else ""
        raise ConfigurationError(
            f"{label} must be an iterable of batches, not {type(source).__name__}. "
            f"Pass a DataLoader, or a list of batches{several}."
        )


def length_of(source: Any) -> float | None:
    """A count, infinity for an endless cycle, or `None` if it does not say."""
    try:
        length: float = source.__len__()
    except (AttributeError, TypeError, NotImplementedError):  # a loader over a stream has one too
        return None
    return length if length == math.inf else int(length)


def set_epoch(source: Any, epoch: int) -> None:
    """Tell those parts of a loader that shuffle by the epoch, such as `DistributedSampler`."""
    batcher = getattr(source, "batch_sampler", None)
    parts: list[Any] = [source, batcher, getattr(batcher, "sampler", None)]
    parts += [getattr(source, name, None) for name in ("sampler", "dataset")]
    for part in {id(part): part for part in parts}.values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)
