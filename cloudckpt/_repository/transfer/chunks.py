"""The chunks of an upload: deduplication, packing into data objects, and staging in host memory."""

import bisect
import ctypes
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cloudckpt._format.manifest import Extent
from cloudckpt._repository.log.writer import WriteTransaction

_SMALL_CHUNK_BYTES = 64 << 10  # smaller chunks are coalesced, since each view costs a system call
_COALESCE_BUFFER_BYTES = 256 << 10  # each uploading thread holds up to two such buffers


@dataclass(slots=True)
class Chunk:
    """A run of bytes to store, identified by its hash."""

    length: int
    # A callable stages the bytes. Its result is valid until the same thread stages again.
    data: memoryview | Callable[[], memoryview]
    group: Hashable = None  # chunks of a group tend to change together, so they share objects
    hash: str = ""
    should_upload: bool = True  # False if another rank holds the same bytes and uploads them
    on_first_hash: Callable[[memoryview], None] | None = None  # receives the bytes at their first hash

    def get_view(self) -> memoryview:
        return self.data if isinstance(self.data, memoryview) else self.data()


class ChunkPack:
    """Concatenated chunks: the body of one data object."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        self._offsets = [0, *itertools.accumulate(chunk.length for chunk in chunks)]
        self.size = self._offsets[-1]

    def get_extents(self) -> list[Extent]:
        pairs = zip(self.chunks, self._offsets, strict=False)
        return [Extent(chunk.hash, offset, chunk.length) for chunk, offset in pairs]

    def views(self, start: int, stop: int) -> Iterator[memoryview]:
        coalesced = bytearray()
        for index in range(bisect.bisect_right(self._offsets, start) - 1, len(self.chunks)):
            offset = self._offsets[index]
            if offset >= stop:
                break
            view = self.chunks[index].get_view()
            if offset < start or self._offsets[index + 1] > stop:
                view = view[max(start - offset, 0) : stop - offset]
            is_small = len(view) < _SMALL_CHUNK_BYTES
            if is_small:
                coalesced += view
            if coalesced and (not is_small or len(coalesced) >= _COALESCE_BUFFER_BYTES):
                yield memoryview(coalesced)
                coalesced = bytearray()
            if not is_small:
                yield view
        if coalesced:
            yield memoryview(coalesced)


def batch_chunks(chunks: Sequence[Chunk], limit: int) -> Iterator[list[Chunk]]:
    """Yield consecutive chunks in batches of at most `limit` bytes, unless a single chunk is larger."""
    batch: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if batch and size + chunk.length > limit:
            yield batch
            batch, size = [], 0
        batch.append(chunk)
        size += chunk.length
    if batch:
        yield batch


STAGING_BUFFER_BYTES = 16 << 20  # each transfer thread stages into one such buffer, which any chunk fits in

type BufferAllocator = Callable[[int], memoryview | None]  # returns None if memory is short


@dataclass(slots=True)
class StagedData(ABC):
    """The data of a chunk that is on a device, or is not contiguous."""

    frozen: bool
    cached_view: memoryview | None = field(default=None, init=False)  # its bytes as they were hashed

    @classmethod
    @abstractmethod
    def stage_batch(cls, batch: Sequence[Any]) -> AbstractContextManager[list[memoryview]]:
        """Copy `batch` into this thread's buffer. The views are valid until the block ends."""

    @abstractmethod
    def may_have_changed(self) -> bool:
        """Whether there is evidence of a write since the chunk was created. This copies nothing."""

    def __call__(self) -> memoryview:
        assert self.cached_view is not None, "it must be staged"
        return self.cached_view


class StagedChunkCache:
    """Caches staged chunks when they are hashed, so that the upload need not stage them again."""

    def __init__(self, transaction: WriteTransaction, allocate: BufferAllocator) -> None:
        self._transaction, self._allocate = transaction, allocate

    @cached_property
    def _stored_hashes(self) -> set[str]:
        objects, unusable = self._transaction.previous_objects, self._transaction.unusable_keys
        return {extent.hash for data in objects if data.key not in unusable for extent in data.chunks}

    def cache_chunk(self, chunk: Chunk, view: memoryview) -> None:
        """Cache a copy of `view`, if this rank is likely to upload the hashed `chunk` and has the memory."""
        assert isinstance(chunk.data, StagedData)
        will_be_reused = chunk.data.frozen and chunk.hash in self._stored_hashes
        if chunk.should_upload and not will_be_reused and (buffer := self._allocate(chunk.length)):
            # Assigning to a memoryview would hold the GIL through every page fault.
            ctypes.memmove(_get_address(buffer), _get_address(view), chunk.length)
            chunk.data.cached_view = buffer


def _get_address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
