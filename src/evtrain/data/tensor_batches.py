"""Fetching a batch of a `TensorDataset` whole, which gives the same many times sooner."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map


def has_tensor_batches(loader: DataLoader[Any]) -> bool:
    """Whether nothing of the user's would run between the indices and the batch."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_stacked = default_collate_fn_map.get(Tensor) is collate_tensor_fn
    is_stacked &= loader.collate_fn is default_collate and loader.batch_sampler is not None
    return is_stacked and type(dataset) is TensorDataset and not loader.num_workers


def read_whole(source: Any) -> Iterator[Any]:
    """As `iter(source)`, with the same draws from the global generators."""
    batches: Any = iter(source)
    if type(source) is not DataLoader or not has_tensor_batches(source) or source.pin_memory:
        return batches  # type: ignore[no-any-return]
    dataset, by_sample = source.dataset, batches._dataset_fetcher.fetch
    return (tensor_batch(dataset, each) or by_sample(each) for each in batches._sampler_iter)


def tensor_batch(dataset: Any, indices: Any) -> list[Tensor] | None:
    """`None` for whatever is unusual, so that the ordinary way gives its result or its error."""
    try:
        while type(dataset) is Subset:
            dataset, indices = dataset.dataset, [dataset.indices[each] for each in indices]
        rows = np.array(indices)
        if rows.dtype != np.int64 or rows.ndim != 1 or not all(map(_is_plain, dataset.tensors)):
            return None
        index = torch.from_numpy(rows)
        return [each.index_select(0, index) for each in dataset.tensors]
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_cpu
    return is_dense and tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_quantized)
