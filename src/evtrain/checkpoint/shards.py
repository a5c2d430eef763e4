"""Sharded tensors in a checkpoint: each rank writes its pieces, and any number can read them.

Torch's distributed checkpoint says where a piece lies and which pieces a rank needs. Its own files
are not used, because their metadata is a pickle and they have no checksums.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evtrain.checkpoint.codec import TAG
from evtrain.checkpoint.format import Saved
from evtrain.checkpoint.places import MODEL, STATE, piece_of
from evtrain.device.shards import is_sharded, local
from evtrain.errors import CheckpointError

Files = dict[str, Any]


def _replaced(value: Any, key: str, replace: Callable[[Any, str], Any]) -> Any:
    if (new := replace(value, key)) is not value:
        return new
    if isinstance(value, dict):
        new = copy.copy(value)  # a state dict keeps its modules' versions
        for name, item in value.items():
            new[name] = _replaced(item, f"{key}/{name}", replace)
    elif type(value) in (list, tuple):
        new = type(value)(_replaced(x, f"{key}/{n}", replace) for n, x in enumerate(value))
    return new


def split(files: Files, rank: int) -> tuple[Files, Files]:
    """The files with a stub for each sharded tensor, and this rank's files of pieces."""
    pieces: Files = {piece_of(MODEL, rank): {}, piece_of(STATE, rank): {}}

    def take_apart(name: str, content: Any) -> Any:
        own, stubs = pieces[piece_of(STATE if name == STATE else MODEL, rank)], dict[int, Any]()

        def stub(value: Any, key: str) -> Any:
            if not is_sharded(value):
                return value
            if id(value) not in stubs:  # tied weights stay one tensor
                (chunk,) = value.__create_chunk_list__()
                own[key] = {"offset": tuple(chunk.offsets), "data": local(value)}
                about = {"shape": tuple(value.shape), "dtype": value.dtype}
                stubs[id(value)] = {TAG: "sharded", "key": key, **about, "dims": _dims(value, key)}
            return stubs[id(value)]

        return _replaced(content, name, stub)

    return {name: take_apart(name, content) for name, content in files.items()}, pieces


def _dims(value: Any, key: str) -> list[int | None]:
    """For each dimension of the mesh, the tensor's that is divided over it."""
    if odd := [
        each for each in value.placements if type(each).__name__ not in ("Shard", "Replicate")
    ]:
        raise CheckpointError(f"{key} has the placement {odd[0]}, which cannot be saved.")
    return [getattr(each, "dim", None) for each in value.placements]


def _is_stub(value: Any) -> bool:
    return isinstance(value, dict) and value.get(TAG) == "sharded"


def outline(value: Any) -> Any:
    """For a stub, a tensor of its shape and type that has no data."""
    if not _is_stub(value):
        return value
    return torch.empty(value["shape"], dtype=value["dtype"], device="meta")


def load(
    saved: Saved,
    names: list[str],
    mesh: Any,
    device: torch.device | None = None,
    mapped: bool = False,
) -> Files:
    """These files, with their tensors sharded over `mesh`, or without one whole."""
    files = {name: saved.load(name, device, mapped) for name in names}
    if piece_of(MODEL, 0) not in saved.manifest.files:
        return files
    wanted: dict[str, _Target] = {}

    def allocate(value: Any, _: str) -> Any:
        if not _is_stub(value):
            return value
        if value["key"] not in wanted:
            wanted[value["key"]] = _Target(value, mesh)
        return wanted[value["key"]].tensor

    files = {name: _replaced(content, name, allocate) for name, content in files.items()}
    # Pieces lie in the order of the ranks, so this rank's are likely to be in the nearest files.
    ranks = saved.manifest.world_size
    middle = 0 if mesh is None else (mesh.get_rank() + 0.5) * ranks / mesh.size() - 0.5
    for rank in sorted(range(ranks), key=lambda each: abs(each - middle)):
        if not any(each.missing for each in wanted.values()):
            break
        pieces = saved.load(piece_of(STATE if STATE in names else MODEL, rank), mapped=True)
        for key, piece in pieces.items():
            if key in wanted:
                wanted[key].take(piece["offset"], piece["data"])
    if lacking := [key for key, each in wanted.items() if each.missing]:
        raise CheckpointError(f"{saved.path} lacks a part of {lacking[0]}.")
    return files


class _Target:
    """A tensor that is being filled."""

    def __init__(self, stub: dict[str, Any], mesh: Any) -> None:
        from torch.distributed import tensor as sharded
        from torch.distributed.checkpoint import ChunkStorageMetadata

        shape, dims = torch.Size(stub["shape"]), stub["dims"]
        self.tensor: Any
        if mesh is None or mesh.ndim != len(dims):
            self.tensor = torch.empty(shape, dtype=stub["dtype"], device="cpu")
            self._chunk = ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
        else:
            places = [sharded.Replicate() if dim is None else sharded.Shard(dim) for dim in dims]
            options = {"dtype": stub["dtype"], "device_mesh": mesh, "placements": places}
            self.tensor = sharded.empty(shape, **options)
            (self._chunk,) = self.tensor.__create_chunk_list__()
        self.missing = math.prod(self._chunk.sizes)
        self._taken: set[tuple[int, ...]] = set()  # a replicated piece is in several files

    def take(self, offset: tuple[int, ...], data: Tensor) -> None:
        from torch.distributed import checkpoint as dcp
        from torch.distributed.checkpoint.metadata import TensorProperties
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        if offset in self._taken or not data.numel():
            return
        self._taken.add(offset)
        chunks = [dcp.ChunkStorageMetadata(torch.Size(offset), data.shape)]
        stored = dcp.TensorStorageMetadata(TensorProperties(data.dtype), self.tensor.shape, chunks)
        for item in create_read_items_for_chunk_list("", stored, [self._chunk]):
            part = data[_box(item.storage_offsets, item.lengths)]
            local(self.tensor)[_box(item.dest_offsets, item.lengths)] = part
            self.missing -= part.numel()


def _box(offsets: torch.Size, lengths: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(start, start + n) for start, n in zip(offsets, lengths, strict=True))
