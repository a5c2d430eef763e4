"""Tensors of which this rank holds a part. Their library is slow to import, so it is not."""

from typing import Any

from torch import Tensor


def is_sharded(value: object) -> bool:
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, "to_local")


def local(tensor: Any) -> Any:
    """This rank's part, itself and not a copy."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Any:
    """All ranks have to call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def laid_out_like(value: Any, like: Any) -> Any:
    """`value`, sharded as `like` is if they have one shape. Anything else stays as it is."""
    if not (is_sharded(like) and isinstance(value, Tensor) and value.shape == like.shape):
        return value
    from torch.distributed.tensor import DTensor, distribute_tensor

    if isinstance(value, DTensor):
        return value.redistribute(placements=like.placements)
    return distribute_tensor(value.detach(), like.device_mesh, like.placements, src_data_rank=None)
