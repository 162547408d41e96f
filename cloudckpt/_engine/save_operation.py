"""One save: its progress, and the collectives in which the ranks validate, upload and commit it.

Rank 0 never receives the shards of all ranks. It broadcasts the manifest's content, and gathers a few
checksums from each rank, and later the keys of its rank manifest and data objects.
"""

import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from cloudckpt._device.host_memory import SpareMemory
from cloudckpt._distributed.communicator import Communicator
from cloudckpt._errors import MismatchError
from cloudckpt._format.manifest import (
    DataObject,
    ManifestContent,
    RankManifest,
    RankManifestRef,
    StoredTensor,
    make_incomplete_state_error,
    merge_data_objects,
    validate_estimated_size,
    validate_rank_manifest,
)
from cloudckpt._format.records import Checkpoint, Summary
from cloudckpt._format.regions import COVERAGE_ERROR_TEXT, is_exact_cover
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.writer import LogWriter, UploadedCheckpoint, WriteTransaction
from cloudckpt._repository.run_writer import RunWriter, SaveCoordinator, SaveTarget, write_checkpoint
from cloudckpt._repository.transfer.chunks import BufferAllocator, Chunk, StagedChunkCache
from cloudckpt._repository.transfer.rank_manifests import add_reusable_rank_objects, write_rank_manifest
from cloudckpt._repository.transfer.upload import upload_chunks
from cloudckpt._state.encode import CapturedState
from cloudckpt._state.save.finite_check import FiniteResult, compute_finite_result, merge_finite_results
from cloudckpt._state.save.partitioning import ManifestPartition, split_into_chunks
from cloudckpt._state.save.rank_validation import (
    TensorMerger,
    find_mismatched_buckets,
    get_bucket_index,
    require_same_tree,
)
from cloudckpt._state.save.snapshot import DeferredCopy, SnapshotPool


class UploadResult(NamedTuple):
    """The entries that the manifest needs for one rank's upload."""

    objects: list[DataObject]
    rank_manifest: RankManifestRef | None


class RankReport(NamedTuple):
    """A rank's response to the tensors that rank 0 broadcast."""

    new_tensors: dict[str, StoredTensor]  # the shared tensors that it holds and rank 0 does not
    shard_sums: list[int]  # see `ShardChecksums`
    per_rank_bytes: int  # of the tensors in its per-rank values
    stored_bytes: int  # of those, and of the shards that it stores


@dataclass
class RankPayload:
    """One rank's data for a save. `content` and `size` describe the whole checkpoint only on rank 0."""

    location: Location
    step: int
    content: ManifestContent
    chunks: list[Chunk]
    partition: ManifestPartition | None = None  # None if this process saves alone
    size: int = 0

    def upload(self, transaction: WriteTransaction, *, may_change: bool) -> UploadResult:
        location, partition = self.location, self.partition
        if partition is None:
            objects = upload_chunks(location, transaction, self.chunks, may_change=may_change)
            return UploadResult(objects, None)
        shared_hashes = _collect_chunk_hashes(partition.shared_tensors.values())
        rank_hashes = _collect_chunk_hashes(partition.rank_content.tensors.values())
        chunks = [chunk for chunk in self.chunks if chunk.hash in rank_hashes or chunk.hash in shared_hashes]
        uploaded_hashes = {chunk.hash for chunk in chunks if chunk.should_upload} & shared_hashes
        for chunk in chunks:
            chunk.should_upload |= chunk.hash in rank_hashes
        objects = merge_data_objects(upload_chunks(location, transaction, chunks, may_change=may_change))
        content = partition.rank_content
        manifest = RankManifest(
            content.ranks[0], content.tensors, _filter_objects_by_hash(rank_hashes, objects)
        )
        try:  # reject now what a restore would reject
            validate_rank_manifest(manifest, partition.shared_tensors, transaction.sequence_number)
        except ValueError as error:
            raise make_incomplete_state_error(self.step, str(error)) from None
        reference = write_rank_manifest(
            location, transaction.sequence_number, self.step, manifest, partition.replica_groups
        )
        return UploadResult(_filter_objects_by_hash(uploaded_hashes, objects), reference)


def _prepare_rank_payload(
    communicator: Communicator,
    location: Location,
    transaction: WriteTransaction,
    step: int,
    captured: CapturedState,
    allocate: BufferAllocator,
) -> tuple[RankPayload, WriteTransaction]:
    """Hash and validate on every rank. Return the payload, and `transaction` with this rank's reusable data.

    This raises on all ranks unless together they hold one complete state within the size limits.
    """
    object_size = location.store.adapter.object_size
    with communicator.run_collective("hash") as hashing:
        transaction = add_reusable_rank_objects(location, transaction, communicator.rank)
        cache = StagedChunkCache(transaction, allocate)
        content, chunks = split_into_chunks(captured, location.tuning.concurrency, communicator.size, cache)
        payload = RankPayload(location, step, content, chunks)
        if communicator.size == 1:
            validate_estimated_size(payload.content, step, object_size)
            return payload, transaction
        partition = payload.partition = ManifestPartition(captured, payload.content, communicator.rank)
        validate_estimated_size(partition.rank_content, step, object_size)
        if hashing.wait_for_all():
            hashing.set_result((msgspec.json.encode(captured.tree), partition.shared_tensors))

    with communicator.run_collective("compare") as comparison:
        tree, tensors = hashing.result
        merged = TensorMerger()
        merged.add_rank(tensors, 0)
        new_tensors = {}
        if communicator.rank:
            require_same_tree(tree, captured.tree, communicator.rank)
            new_tensors = merged.add_rank(partition.shared_tensors, communicator.rank)
        checksums = partition.checksums.get_checksums()
        own_report = RankReport(new_tensors, checksums, partition.per_rank_bytes, partition.stored_bytes)
        if reports := comparison.gather(own_report):
            for rank, report in enumerate(reports):
                merged.add_rank(report.new_tensors, rank)
            payload.content = ManifestContent(captured.tree, merged.tensors)
            payload.size = payload.content.nbytes + sum(report.per_rank_bytes for report in reports)
            validate_estimated_size(payload.content, step, object_size, [r.stored_bytes for r in reports])
            comparison.set_result(find_mismatched_buckets(merged.tensors, [r.shard_sums for r in reports]))

    for bucket in comparison.result:
        _validate_bucket_shards(communicator, payload, partition, bucket)
    return payload, transaction


def _validate_bucket_shards(
    communicator: Communicator, payload: RankPayload, partition: ManifestPartition, bucket: int
) -> None:
    """Gather the shards of a `bucket` whose checksums do not cancel, and raise for an invalid tensor.

    All tensors are valid if the cause is ranks that hold equal shards not declared as replicas.
    """

    def select_bucket(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        return {name: tensor for name, tensor in tensors.items() if get_bucket_index(name) == bucket}

    with communicator.run_collective("compare shards") as collective:
        sharded = select_bucket(partition.sharded_tensors)
        if by_rank := collective.gather((sharded, sharded.keys() & partition.rank_content.tensors.keys())):
            all_shards, stored = TensorMerger(), TensorMerger()
            stored.add_rank(select_bucket(payload.content.tensors), 0)
            all_shards.add_rank(stored.tensors, 0)
            for rank, (tensors, names) in enumerate(by_rank):
                all_shards.add_rank(tensors, rank)
                stored.add_rank({name: tensors[name] for name in names}, rank)
            for name, tensor in stored.tensors.items():
                if not is_exact_cover(tensor.shape, tensor.shards):
                    raise make_incomplete_state_error(payload.step, f"tensor {name!r} {COVERAGE_ERROR_TEXT}")


def _collect_chunk_hashes(tensors: Iterable[StoredTensor]) -> set[str]:
    return {chunk for tensor in tensors for shard in tensor.shards for chunk in shard.chunks}


def _filter_objects_by_hash(hashes: set[str], objects: list[DataObject]) -> list[DataObject]:
    filtered = (replace(data, chunks=[e for e in data.chunks if e.hash in hashes]) for data in objects)
    return [data for data in filtered if data.chunks]


@dataclass
class SaveOperation:
    """One save that has begun. `summary` and `duration_seconds` are final once `future` has its result."""

    summary: Summary
    wait_seconds: float = 0.0  # spent waiting for the previous save
    deferred_copy: DeferredCopy | None = None  # with overlap, copies some of the snapshot during training
    future: "Future[Checkpoint]" = field(default_factory=Future)
    pid: int = field(default_factory=os.getpid)
    started_at: float = field(default_factory=time.monotonic)
    released_at: float | None = None  # when it stopped blocking training
    duration_seconds: float = 0.0
    has_snapshot: bool = False
    exceeded_memory: bool = False  # it was to run in the background, but its snapshot did not fit
    local_error: Exception | None = None  # deferred to the first collective, which raises it on all ranks
    finite_result: FiniteResult | None = None  # set on rank 0

    def __post_init__(self) -> None:
        self.future.set_running_or_notify_cancel()  # so that it cannot be cancelled

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.started_at

    @property
    def stall_seconds(self) -> float:
        """How long it has blocked training."""
        initial_stall = self.wait_seconds + (self.released_at or time.monotonic()) - self.started_at
        return initial_stall + (self.deferred_copy.stall_seconds if self.deferred_copy else 0)


@dataclass
class SaveAttempt(SaveCoordinator):
    """One transaction of a save or an import on every rank: agree, hash, validate, upload and commit."""

    operation: SaveOperation
    captured: CapturedState
    location: Location  # with `open_target`, it is replaced as the transaction begins
    writer: RunWriter | LogWriter | None  # None except on rank 0
    communicator: Communicator = field(default_factory=lambda: Communicator(distributed=False, timeout=0))
    snapshots: SnapshotPool | None = None  # if None, staged chunks are not cached, which bounds the memory
    finalize_summary: Callable[[], Summary] | None = None  # called on rank 0 just before the commit
    prepare: Callable[[], None] | None = None  # called on rank 0 before the transaction begins
    open_target: Callable[[SaveTarget, ExitStack], Location] | None = None  # called on every rank
    _payload: RankPayload = field(init=False)

    def execute(self) -> Summary:
        def upload(transaction: WriteTransaction) -> UploadResult:
            return self._payload.upload(transaction, may_change=self.captured.may_change)

        return write_checkpoint(self.writer, upload, self)

    def run_begin(self, begin: Callable[[], WriteTransaction], cleanup: ExitStack) -> WriteTransaction:
        communicator, operation, step = self.communicator, self.operation, self.operation.summary.step
        # Rank 0 broadcasts the location, the sequence number, and the stored data that may be reused.
        with communicator.run_collective("save") as collective:
            if operation.local_error is not None:
                raise operation.local_error
            if steps := collective.gather(step):
                if len(set(steps)) > 1:
                    raise MismatchError(
                        f"The ranks save different steps, {steps}. Pass the same on every rank."
                    )
                if self.prepare:
                    self.prepare()
                collective.set_result(
                    (begin(), self.writer.save_target if isinstance(self.writer, RunWriter) else None)
                )

        transaction, target = collective.result
        if self.open_target:
            self.location = self.open_target(target, cleanup)
        self._payload, transaction = _prepare_rank_payload(
            communicator, self.location, transaction, step, self.captured, self._open_allocator(cleanup)
        )
        return transaction

    def _open_allocator(self, cleanup: ExitStack) -> BufferAllocator:
        if self.snapshots is None:
            return lambda length: None
        idle_buffers = [] if self.operation.has_snapshot else self.snapshots.get_idle_buffers()
        spare_memory = SpareMemory(idle_buffers, self.location.uri, self.communicator.local_size)
        cleanup.callback(spare_memory.close)  # before a failed transaction makes its own requests
        return spare_memory.allocate

    def run_commit(
        self, upload: Callable[[], UploadResult], commit: Callable[[UploadedCheckpoint], Summary]
    ) -> Summary:
        payload = self._payload
        with self.communicator.run_collective("commit") as collective:
            if results := collective.gather((upload(), compute_finite_result(self.captured))):
                objects = [data for uploaded, _ in results for data in uploaded.objects]
                manifests = [uploaded.rank_manifest for uploaded, _ in results if uploaded.rank_manifest]
                check = self.operation.finite_result = merge_finite_results([finite for _, finite in results])
                summary = self.finalize_summary() if self.finalize_summary else self.operation.summary
                summary = replace(summary, size=payload.size, finite=check.finite, has_nan=check.has_nan)
                content = payload.content
                collective.set_result(commit(UploadedCheckpoint(summary, content, objects, manifests)))
        committed: Summary = collective.result
        return committed
