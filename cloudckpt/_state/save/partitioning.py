"""Split a rank's tensors into hashed chunks, and assign each chunk and shard to the rank that stores it."""

import heapq
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial

import torch

from cloudckpt._device.memory import DirectViewFactory
from cloudckpt._device.staging import TensorBytes
from cloudckpt._format.manifest import ManifestContent, Shape, StoredShard, StoredTensor
from cloudckpt._repository.transfer.chunks import Chunk, StagedChunkCache
from cloudckpt._repository.transfer.upload import hash_chunks
from cloudckpt._state.encode import CapturedState
from cloudckpt._state.save.finite_check import check_chunk, check_small_tensors, select_tensors_to_check
from cloudckpt._state.save.rank_validation import ShardChecksums
from cloudckpt._state.values.collector import CapturedTensor

CHUNK_BYTES = 4 << 20
_SMALL_SHARD_BYTES = 64 << 10
_SMALL_TENSOR_BYTES = 32 << 10  # tensors up to this size are checked for NaN in batches
_LARGE_KEY_FRACTION = 0.05  # a top-level key with this fraction of the bytes gets separate data objects


class ManifestPartition:
    """Divides one rank's tensors between the manifest and its rank manifest.

    The manifest lists every shared tensor, with the chunks of the unsharded ones. The rank manifest has the
    per-rank tensors, and the shards that this rank stores. One replica stores each shard.
    """

    def __init__(self, capture: CapturedState, content: ManifestContent, rank: int) -> None:
        self.shared_tensors: dict[str, StoredTensor] = {}
        self.rank_content = ManifestContent(None, {}, content.ranks)
        self.sharded_tensors: dict[str, StoredTensor] = {}  # all local shards, stored or not
        self.checksums = ShardChecksums()
        self.per_rank_bytes = self.stored_bytes = 0
        local_shards: list[tuple[str, Shape, int]] = []
        rank_suffix = f"@{rank}" if content.ranks[0].values or content.ranks[0].gradients else None
        for name, captured in {captured.name: captured for captured in capture.tensors}.items():
            tensor = content.tensors[name]  # through DCP, a rank may hold several shards of it
            if rank_suffix and name.endswith(rank_suffix):
                self.rank_content.tensors[name] = tensor
                self.per_rank_bytes += tensor.nbytes
            elif not tensor.shards or tensor.shards[0].size == tensor.shape:
                self.shared_tensors[name] = tensor
            else:
                self.shared_tensors[name] = StoredTensor(tensor.dtype, tensor.shape, [])
                self.sharded_tensors[name] = tensor
                is_stored = captured.replica_index == select_storing_replica(captured)
                for shard in tensor.shards:
                    self.checksums.add_shard(name, shard, captured.replica_count, is_stored=is_stored)
                if is_stored:
                    self.rank_content.tensors[name] = tensor
                    self.stored_bytes += captured.data.nbytes * len(tensor.shards)
                local_shards.append((name, tensor.shards[0].offset, captured.replica_count))
        self.stored_bytes += self.per_rank_bytes
        self.replica_groups = capture.replica_groups or compute_replica_groups(local_shards)


def compute_replica_groups(shards: Iterable[tuple[str, Shape, int]]) -> list[int]:
    """Return ids that are equal on ranks with the same shards, each given as (name, offset, replicas)."""
    by_replica_count: dict[int, list[tuple[str, Shape]]] = defaultdict(list)
    for name, offset, replica_count in shards:
        if replica_count > 1:
            by_replica_count[replica_count].append((name, offset))
    return [zlib.crc32(ascii(group).encode()) for group in by_replica_count.values()]


def select_storing_replica(tensor: CapturedTensor) -> int:
    """Replica 0 stores all small shards, so that a restore finds them in one rank manifest."""
    if tensor.replica_count == 1 or tensor.data.nbytes <= _SMALL_SHARD_BYTES:
        return 0
    return zlib.crc32(tensor.name.encode()) % tensor.replica_count


def split_into_chunks(
    capture: CapturedState, thread_count: int, rank_count: int = 1, cache: StagedChunkCache | None = None
) -> tuple[ManifestContent, list[Chunk]]:
    """Return this process's content and chunks. Of the ranks that hold a chunk, one is chosen to upload it.

    The pass that hashes the chunks also fills `capture.nonfinite_names`.
    """
    key_bytes: Counter[object] = Counter()
    for tensor in capture.tensors:
        key_bytes[tensor.top_level_key] += tensor.data.nbytes
    large_key_bytes = _LARGE_KEY_FRACTION * key_bytes.total()
    loads = [(0, rank) for rank in range(rank_count)]
    groups = {
        key: [(key if size >= large_key_bytes else None, frozen) for frozen in (False, True)]
        for key, size in key_bytes.items()
    }
    chunks_by_tensor, names_to_check, view_factory = [], select_tensors_to_check(capture), DirectViewFactory()
    small_tensors: dict[str, list[tuple[str, memoryview]]] = defaultdict(list)  # by dtype
    for tensor in capture.tensors:
        chunks = _split_tensor(tensor, groups[tensor.top_level_key][tensor.frozen], view_factory)
        if chunks and tensor.name in names_to_check:
            if type(view := chunks[0].data) is memoryview and len(view) <= _SMALL_TENSOR_BYTES:
                small_tensors[tensor.dtype].append((tensor.name, view))
            else:
                for index, chunk in enumerate(chunks):
                    chunk.on_first_hash = partial(check_chunk, capture, tensor, index * CHUNK_BYTES)
        if tensor.replica_count > 1:
            _assign_uploaders(tensor, chunks, loads)
        chunks_by_tensor.append(chunks)
    for dtype, views in small_tensors.items():
        check_small_tensors(capture, dtype, views)
    all_chunks = [chunk for chunks in chunks_by_tensor for chunk in chunks]
    hash_chunks(all_chunks, thread_count, cache)
    tensors: dict[str, StoredTensor] = {}
    for tensor, chunks in zip(capture.tensors, chunks_by_tensor, strict=True):
        shards = [StoredShard(*tensor.region, [chunk.hash for chunk in chunks])] if chunks else []
        if tensor.name in tensors:  # through DCP, a process may hold several shards of it
            tensors[tensor.name].shards += shards
        else:
            tensors[tensor.name] = StoredTensor(tensor.dtype, tensor.shape, shards)
    return ManifestContent(capture.tree, tensors, [capture.rank_state]), all_chunks


def _assign_uploaders(tensor: CapturedTensor, chunks: list[Chunk], loads: list[tuple[int, int]]) -> None:
    """Choose the rank that uploads each replicated chunk. `loads` is a heap of (bytes assigned, rank)."""
    for index, chunk in enumerate(chunks):
        if tensor.region.size != tensor.shape:
            uploader = select_storing_replica(tensor)  # one rank manifest lists a shard and its chunks
        elif tensor.replica_count == len(loads):
            # The least loaded rank uploads it. All ranks agree, since they have the same chunk sequence.
            load, uploader = loads[0]
            heapq.heapreplace(loads, (load + chunk.length, uploader))
        else:
            uploader = (zlib.crc32(tensor.name.encode()) + index) % tensor.replica_count
        chunk.should_upload = uploader == tensor.replica_index


def _split_tensor(
    tensor: CapturedTensor, group: tuple[object, bool], view_factory: DirectViewFactory
) -> list[Chunk]:
    data = tensor.data
    if isinstance(data, torch.Tensor):
        data = view_factory.get_view(data) or data
    size = data.nbytes
    if isinstance(data, memoryview) and 0 < size <= CHUNK_BYTES:
        return [Chunk(size, data, group)]
    spans = [(start, min(start + CHUNK_BYTES, size)) for start in range(0, size, CHUNK_BYTES)]
    if isinstance(data, memoryview):
        return [Chunk(stop - start, data[start:stop], group) for start, stop in spans]
    if isinstance(data, torch.Tensor):
        return [
            Chunk(stop - start, TensorBytes(tensor.frozen, data, start, stop), group) for start, stop in spans
        ]
    return [Chunk(stop - start, partial(data.read, start, stop), group) for start, stop in spans]
