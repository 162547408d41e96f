"""Rectangular regions of tensors: their intersections, and whether shards cover a tensor exactly once."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, Self

from xxhash import xxh3_64_intdigest

COVERAGE_ERROR_TEXT = "is not covered exactly by its shards"
REGION_HASH_MODULUS = 2**61 - 1
_MAX_SHARDED_DIMS = 8  # a region has 2**dims corners


class Region(Protocol):
    """A `TensorRegion`, or a `StoredShard`, which hot paths pass without converting it."""

    @property
    def offset(self) -> tuple[int, ...]: ...

    @property
    def size(self) -> tuple[int, ...]: ...


class _Sliceable(Protocol):
    def __getitem__(self, index: tuple[slice, ...], /) -> Self: ...


class TensorRegion(NamedTuple):
    """A rectangular block of a tensor: the index of its first element, and its shape."""

    offset: tuple[int, ...]
    size: tuple[int, ...]

    def intersect(self, other: Region) -> "TensorRegion | None":
        offset = tuple(map(max, self.offset, other.offset))
        end = map(min, map(operator.add, *self), map(operator.add, other.offset, other.size))
        size = tuple(map(operator.sub, end, offset))
        return TensorRegion(offset, size) if min(size, default=1) > 0 else None

    def relative_to(self, origin: Sequence[int]) -> "TensorRegion":
        return TensorRegion(tuple(map(operator.sub, self.offset, origin)), self.size)

    def slice_tensor[T: _Sliceable](self, tensor: T, origin: Sequence[int]) -> T:
        """Return this region of `tensor`, whose first element has the global index `origin`."""
        dims = zip(self.offset, origin, self.size, strict=True)
        return tensor[tuple(slice(start - base, start - base + size) for start, base, size in dims)]


@lru_cache(maxsize=1024)  # a state has many tensors and few shapes
def get_full_region(shape: tuple[int, ...]) -> TensorRegion:
    return TensorRegion((0,) * len(shape), shape)


def iter_range_regions(region: TensorRegion, start: int, stop: int) -> Iterator[TensorRegion]:
    """Yield the few regions that hold the elements `start` to `stop` of `region`, in row-major order."""
    if not region.size:
        yield region
        return
    row_size = math.prod(region.size[1:])
    while start < stop:
        index, row_offset = divmod(start, row_size)
        row_count = 0 if row_offset else (stop - start) // row_size
        if row_count:
            yield TensorRegion((region.offset[0] + index, *region.offset[1:]), (row_count, *region.size[1:]))
            start += row_count * row_size
        else:
            end = min(row_size, row_offset + stop - start)
            row = TensorRegion(region.offset[1:], region.size[1:])
            for inner in iter_range_regions(row, row_offset, end):
                yield TensorRegion((region.offset[0] + index, *inner.offset), (1, *inner.size))
            start += end - row_offset


def is_within_bounds(region: Region, shape: tuple[int, ...]) -> bool:
    ends = map(operator.add, region.offset, region.size)
    return len(region.offset) == len(region.size) == len(shape) and all(map(operator.le, ends, shape))


def is_exact_cover(shape: tuple[int, ...], shards: Sequence[Region]) -> bool:
    """Whether `shards` cover each element of a tensor of `shape` exactly once."""
    if 0 in shape:
        return not shards and math.prod(size or 1 for size in shape) < 2**58
    if len(shards) == 1:
        return shards[0].size == shape and shards[0].offset == (0,) * len(shape)
    if any(not len(shard.offset) == len(shard.size) == len(shape) for shard in shards):
        return False
    dims = [d for d, size in enumerate(shape) if any(s.offset[d] or s.size[d] != size for s in shards)]
    if len(dims) > _MAX_SHARDED_DIMS:
        return False
    # Regions tile a region exactly when their signed corners cancel its own.
    corners: Counter[tuple[int, ...]] = Counter()
    signed: list[tuple[int, Region]] = [(-1, get_full_region(shape)), *((1, shard) for shard in shards)]
    for sign, region in signed:
        for ends in itertools.product((0, 1), repeat=len(dims)):
            corner = tuple(region.offset[d] + region.size[d] * end for d, end in zip(dims, ends, strict=True))
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())


@lru_cache(maxsize=1024)
def hash_region(offset: tuple[int, ...], size: tuple[int, ...]) -> int:
    """Hash a region's signed corners, so that ranks can test `is_exact_cover` without gathering shards.

    Modulo `REGION_HASH_MODULUS`, the hashes of two adjacent regions add up to the hash of their union.
    """
    product = 1
    for dim, (start, length) in enumerate(zip(offset, size, strict=True)):
        low, high = (xxh3_64_intdigest(f"{dim} {index}".encode()) for index in (start, start + length))
        product = product * (high - low) % REGION_HASH_MODULUS
    return product
