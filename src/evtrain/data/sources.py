"""What can be asked of any source of batches."""

import inspect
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


def batch_size_of(source: Any) -> int | None:
    size = getattr(getattr(source, "batch_sampler", None), "batch_size", None)
    return size if type(size) is int else None


def parts_of(source: Any) -> dict[str, Any]:
    """A source, and what decides its order if it is a loader. Each comes once, by its role."""
    batcher = getattr(source, "batch_sampler", None)
    parts = {"source": source, "batch_sampler": batcher}
    parts["inner_sampler"] = getattr(batcher, "sampler", None)
    parts |= {name: getattr(source, name, None) for name in ("sampler", "dataset")}
    return dict({id(part): (role, part) for role, part in parts.items()}.values())


def takes_epoch(part: Any) -> bool:
    try:
        inspect.signature(part.set_epoch).bind(0)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def set_epoch(source: Any, epoch: int) -> None:
    """Tell those parts of a loader that shuffle by the epoch, such as `DistributedSampler`."""
    for part in filter(takes_epoch, parts_of(source).values()):
        part.set_epoch(epoch)
