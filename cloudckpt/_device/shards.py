"""The region of a DTensor that a rank holds, and the rank's index among that region's replicas."""

import sys
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from cloudckpt._device import torch_compat
from cloudckpt._format.regions import TensorRegion

# By mesh: its index among the parent mesh's slices like it, and their count. Each holds the full tensor.
_submesh_positions: WeakKeyDictionary[Any, tuple[int, int]] = WeakKeyDictionary()


class LocalShard(NamedTuple):
    """This rank's shard of a tensor. `replica_count` ranks hold the same shard."""

    tensor: torch.Tensor
    region: TensorRegion
    replica_index: int
    replica_count: int


def is_dtensor(value: object) -> bool:
    if type(value) is torch.Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if any DTensor exists
    return isinstance(value, getattr(module, "DTensor", ()))  # another thread may still be importing it


def get_local_tensor(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = torch_compat.get_local_tensor(tensor) if is_dtensor(tensor) else tensor
    return local


def get_local_shard(tensor: Any) -> LocalShard:
    """Raises ValueError for a DTensor whose shards are not rectangular regions of the full tensor."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("it has a Partial placement")
    local = get_local_tensor(tensor)
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None or not local.numel():
        return LocalShard(local, TensorRegion((0,) * tensor.ndim, (0,) * tensor.ndim), 0, 1)
    chunks = torch_compat.get_local_chunks(tensor)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter)
    if not is_plain or [chunk.sizes for chunk in chunks] != [local.shape]:
        raise ValueError("its local shard is not one plain region of the full tensor")
    region = TensorRegion(tuple(chunks[0].offsets), tuple(local.shape))
    mesh = tensor.device_mesh
    splits = tuple(zip(tensor.placements, coordinate, mesh.shape, strict=True))
    if not _is_contiguous_region(tuple(tensor.shape), splits, region):
        raise ValueError("its local shard is strided through the full tensor")
    if mesh not in _submesh_positions:
        slices = [set(ranks) for ranks in torch_compat.get_submesh_ranks(mesh)]
        _submesh_positions[mesh] = slices.index(set(mesh.mesh.flatten().tolist())), len(slices)
    replica_index, replica_count = _submesh_positions[mesh]
    for placement, position, size in splits:
        if placement.is_replicate():
            replica_index, replica_count = replica_index * size + position, replica_count * size
    return LocalShard(local, region, replica_index, replica_count)


def shard_like(dtensor: torch.Tensor, full: torch.Tensor) -> torch.Tensor:
    """Return `full` as a DTensor with the layout of `dtensor`. Every rank has `full`, so nothing is sent."""
    sharded = torch.empty_like(dtensor, dtype=full.dtype, requires_grad=False)
    local, region, _, _ = get_local_shard(sharded)
    if local.numel():
        local.copy_(region.slice_tensor(full, (0,) * full.ndim))
    return sharded


@lru_cache(maxsize=1024)
def _is_contiguous_region(
    shape: tuple[int, ...], splits: tuple[tuple[Any, int, int], ...], region: TensorRegion
) -> bool:
    """torch reports only a strided shard's first offset. Under FSDP2 over tensor parallel it is a region."""
    for dim in {placement.dim for placement, _, _ in splits if torch_compat.is_strided_shard(placement)}:
        indices = torch.arange(shape[dim], device="cpu").view(*[1] * dim, -1)
        for placement, position, size in splits:
            if getattr(placement, "dim", None) == dim:
                indices = torch_compat.split_by_placement(placement, indices, size)[position]
        start = region.offset[dim]
        if indices.flatten().tolist() != list(range(start, start + region.size[dim])):
            return False
    return True
