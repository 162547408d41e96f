"""Writing rank manifests, and reading only those that a process needs."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec
from xxhash import xxh3_128_hexdigest

from cloudckpt._errors import CorruptionError
from cloudckpt._format import keys
from cloudckpt._format.manifest import (
    Extent,
    Manifest,
    ManifestContent,
    RankManifest,
    RankManifestRef,
    RankState,
    StoredShard,
    StoredTensor,
    merge_data_objects,
    validate_encoded_size,
    validate_rank_manifest,
)
from cloudckpt._format.records import Commit
from cloudckpt._format.regions import COVERAGE_ERROR_TEXT, TensorRegion, is_exact_cover
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.writer import WriteTransaction
from cloudckpt._repository.runtime import parallel_map
from cloudckpt._repository.transfer.download import build_chunk_index, download_chunks
from cloudckpt._repository.transfer.progress import ignore_progress
from cloudckpt._repository.transfer.upload import upload_object

_log = logging.getLogger("cloudckpt")


def write_rank_manifest(
    location: Location, sequence_number: int, step: int, rank_manifest: RankManifest, groups: Sequence[int]
) -> RankManifestRef:
    ref, data = encode_rank_manifest(location, sequence_number, step, rank_manifest, groups)
    upload_object(location, ref.key, data)
    return ref


def encode_rank_manifest(
    location: Location, sequence_number: int, step: int, rank_manifest: RankManifest, groups: Sequence[int]
) -> tuple[RankManifestRef, bytes]:
    """Return the reference for the manifest, and the bytes to store under its key."""
    data = msgspec.json.encode(rank_manifest)
    validate_encoded_size(len(data), ManifestContent(None, rank_manifest.tensors, [rank_manifest.rank]), step)
    key = keys.format_data_key(sequence_number, location.runtime.generate_id())
    objects = {stored.key: stored.size for stored in rank_manifest.objects}
    return RankManifestRef(key, len(data), xxh3_128_hexdigest(data), objects, list(groups)), data


def read_rank_manifest(location: Location, manifest: Manifest, rank: int) -> RankManifest:
    """Raises CorruptionError, also if the rank manifest is missing."""
    ref = manifest.rank_refs[rank]
    rank_manifest = _download_rank_manifest(location, ref)
    try:
        validate_rank_manifest(rank_manifest, manifest.content.tensors, manifest.sequence_number)
    except ValueError as error:
        raise CorruptionError(f"{location.uri}/{ref.key} is malformed: {error}") from None
    return rank_manifest


def add_reusable_rank_objects(
    location: Location, transaction: WriteTransaction, rank: int
) -> WriteTransaction:
    """Return the transaction for `rank`, which may also reuse the data of its previous rank manifest."""
    if rank >= len(transaction.rank_refs) or not location.tuning.reuse_for:
        return transaction
    try:
        objects = _download_rank_manifest(location, transaction.rank_refs[rank]).objects
    except CorruptionError as error:
        _log.info("Uploading the data of rank %d afresh: %s", rank, error)
        return transaction
    expired = {data.key for data in objects if data.created <= transaction.reuse_cutoff_time}
    objects = merge_data_objects(transaction.previous_objects + objects)
    return replace(transaction, previous_objects=objects, unusable_keys=transaction.unusable_keys | expired)


def _download_rank_manifest(location: Location, ref: RankManifestRef) -> RankManifest:
    uri, data = f"{location.uri}/{ref.key}", bytearray(ref.size)
    index = {ref.hash: (ref.key, Extent(ref.hash, 0, ref.size))}
    if download_chunks(location, index, {ref.hash: [memoryview(data)]}, ignore_progress, 1):
        raise CorruptionError(f"{uri} is missing or changed")
    try:
        return msgspec.json.decode(data, type=RankManifest)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise CorruptionError(f"{uri} is malformed: {error}") from None


_MAX_CACHED_RANK_MANIFESTS = 16  # a decoded one takes megabytes, and a reader may have to scan thousands


class RankManifestReader:
    """Fills `content` and `chunk_index` from rank manifests on demand, starting at `preferred_rank`."""

    def __init__(
        self, location: Location, commit: Commit, manifest: Manifest, read: Callable[[int], RankManifest]
    ) -> None:
        """`read` returns the rank manifest of a rank, or raises CorruptionError."""
        self._manifest, self._read = manifest, read
        self._uri, self._thread_count = f"{location.uri}/{commit.manifest}", location.tuning.concurrency
        self._shared_tensors = shared = manifest.content.tensors
        self._sharded_names = {name for name, t in shared.items() if not t.shards and 0 not in t.shape}
        tensors = {name: StoredTensor(t.dtype, t.shape, list(t.shards)) for name, t in shared.items()}
        rank_states = _LazyRankStates(self, len(manifest.rank_refs))
        self.content = ManifestContent(manifest.content.tree, tensors, rank_states)
        self.chunk_index = build_chunk_index(manifest.objects)
        self.preferred_rank = 0
        self._cache: dict[int, RankManifest] = {}
        self._rank_states: dict[int, RankState] = {}
        self._ranks_by_object: dict[str, set[int]] = {}  # by data key, the ranks that reference it

    def read_rank_states(self, ranks: Sequence[int]) -> list[RankState]:
        """Return the states of `ranks`, and add their own tensors to `content`."""
        unread = [rank for rank in ranks if rank not in self._rank_states]
        for rank, rank_manifest in self._iter_rank_manifests(unread):
            own = {name: t for name, t in rank_manifest.tensors.items() if name not in self._shared_tensors}
            if name := next((name for name in own if name in self.content.tensors), None):
                raise self._make_malformed_error(name, "is in the rank manifests of two ranks")
            self.content.tensors.update(own)
            self._add_to_index(rank, rank_manifest, [shard for t in own.values() for shard in t.shards])
            self._rank_states[rank] = rank_manifest.rank
        return [self._rank_states[rank] for rank in ranks]

    def locate_regions(self, requested: Iterable[tuple[str, TensorRegion]]) -> None:
        """Read rank manifests until each named tensor has the shards that cover its requested region."""
        collectors: dict[str, _ShardCollector] = {}
        for name, region in requested:
            if name in self._sharded_names and 0 not in region.size:
                if name not in collectors:
                    collectors[name] = _ShardCollector(self.content.tensors[name])
                collectors[name].request_region(region)
        missing = {name: each for name, each in collectors.items() if each.missing_element_count}
        ranks = self._compute_search_order() if missing else []
        for rank, rank_manifest in self._iter_rank_manifests(ranks):
            added: list[StoredShard] = []
            for name in missing.keys() & rank_manifest.tensors.keys():
                for shard in rank_manifest.tensors[name].shards:
                    if missing[name].shards.get(shard.offset, shard) != shard:
                        raise self._make_malformed_error(name, "differs between two rank manifests")
                    if missing[name].add_shard_if_needed(shard):
                        added.append(shard)
                if not missing[name].missing_element_count:
                    del missing[name]
            self._add_to_index(rank, rank_manifest, added)
            if not missing:
                break
        for name, collector in collectors.items():
            if not collector.finalize_shards():
                raise self._make_malformed_error(name, COVERAGE_ERROR_TEXT)

    def restrict_index_to_rank(self, rank: int) -> RankManifest:
        """Reduce `chunk_index` to the chunks of `rank`, and return its rank manifest."""
        ((_, rank_manifest),) = self._iter_rank_manifests([rank])
        self.chunk_index.clear()
        shards = [shard for tensor in rank_manifest.tensors.values() for shard in tensor.shards]
        self._add_to_index(rank, rank_manifest, shards)
        return rank_manifest

    def find_referencing_ranks(self, data_keys: Iterable[str]) -> list[int]:
        """Return the ranks, of those read so far, whose rank manifests reference `data_keys`."""
        return sorted({rank for key in data_keys for rank in self._ranks_by_object.get(key, ())})

    def _add_to_index(self, rank: int, rank_manifest: RankManifest, shards: list[StoredShard]) -> None:
        hashes = {chunk for shard in shards for chunk in shard.chunks}
        if not hashes:
            return
        for data in rank_manifest.objects:
            self._ranks_by_object.setdefault(data.key, set()).add(rank)
            for extent in (extent for extent in data.chunks if extent.hash in hashes):
                _, known = self.chunk_index.setdefault(extent.hash, (data.key, extent))
                if known.length != extent.length:
                    raise CorruptionError(f"the rank manifests of {self._uri} disagree on a chunk's length")

    def _compute_search_order(self) -> list[int]:
        """Return `preferred_rank`, then the ranks that held the same shards, then the rest by distance."""
        refs, start = self._manifest.rank_refs, self.preferred_rank
        sizes = Counter(group for ref in refs for group in ref.groups)
        groups = sorted(refs[start].groups, key=sizes.__getitem__)
        peers = [rank for group in groups for rank, ref in enumerate(refs) if group in ref.groups]
        by_distance = sorted(range(len(refs)), key=lambda rank: abs(rank - start))
        return list(dict.fromkeys([start, *peers, *by_distance]))

    def _iter_rank_manifests(self, ranks: list[int]) -> Iterator[tuple[int, RankManifest]]:
        """Yield the rank manifests in order. The batches grow, since the caller may stop early."""
        start, thread_count = 0, self._thread_count
        while batch := ranks[start : start + min(max(start, 1), thread_count)]:
            start += len(batch)
            results = parallel_map(self._try_read_rank_manifest, batch, thread_count)
            for rank, rank_manifest in zip(batch, results, strict=True):
                if isinstance(rank_manifest, CorruptionError):
                    raise rank_manifest  # only now, since the caller may not have needed it
                if len(self._cache) < _MAX_CACHED_RANK_MANIFESTS:
                    self._cache[rank] = rank_manifest
                yield rank, rank_manifest

    def _try_read_rank_manifest(self, rank: int) -> RankManifest | CorruptionError:
        try:
            return self._cache.get(rank) or self._read(rank)
        except CorruptionError as error:
            return error

    def _make_malformed_error(self, name: str, problem: str) -> CorruptionError:
        return CorruptionError(f"{self._uri} is malformed: tensor {name!r} {problem}")


class _LazyRankStates(Sequence[RankState]):
    """`ManifestContent.ranks`, with each rank's state read on first access."""

    def __init__(self, reader: RankManifestReader, count: int) -> None:
        self._reader, self._rank_indices = reader, range(count)

    def __len__(self) -> int:
        return len(self._rank_indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._reader.read_rank_states(self._rank_indices[index])
        return self._reader.read_rank_states([self._rank_indices[index]])[0]

    def __iter__(self) -> Iterator[RankState]:
        return iter(self._reader.read_rank_states(self._rank_indices))


class _ShardCollector:
    """Collects the shards of a tensor that overlap some regions, until those are covered."""

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor = tensor
        self.shards = {shard.offset: shard for shard in tensor.shards}
        # By requested region: its intersections with the shards, relative to its offset.
        self._overlaps: dict[TensorRegion, list[TensorRegion]] = {}
        self.missing_element_count = 0

    def request_region(self, region: TensorRegion) -> None:
        if region not in self._overlaps:
            self._overlaps[region] = []
            self.missing_element_count += math.prod(region.size)
            for shard in self.shards.values():
                self._record_overlap(shard, region)

    def add_shard_if_needed(self, shard: StoredShard) -> bool:
        """Add `shard` and return True, if it is new and intersects a requested region."""
        if shard.offset in self.shards:
            return False
        if is_needed := sum(self._record_overlap(shard, region) for region in self._overlaps) > 0:
            self.shards[shard.offset] = shard
        return is_needed

    def _record_overlap(self, shard: StoredShard, region: TensorRegion) -> bool:
        if overlap := region.intersect(shard):
            self._overlaps[region].append(overlap.relative_to(region.offset))
            self.missing_element_count -= math.prod(overlap.size)
        return overlap is not None

    def finalize_shards(self) -> bool:
        """Assign the shards to the tensor, and return whether each region is covered exactly once."""
        self._tensor.shards = [self.shards[offset] for offset in sorted(self.shards)]
        return all(is_exact_cover(size, overlaps) for (_, size), overlaps in self._overlaps.items())
