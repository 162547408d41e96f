"""Hashing chunks and uploading them, on many threads."""

import logging
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import compress, filterfalse

from xxhash import xxh3_128_hexdigest

from cloudckpt._errors import Interrupted, MismatchError, StorageError
from cloudckpt._format import keys
from cloudckpt._format.manifest import DataObject
from cloudckpt._repository.log.full_disk import BytesBody
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.writer import WriteTransaction
from cloudckpt._repository.runtime import parallel_map
from cloudckpt._repository.transfer.chunks import (
    STAGING_BUFFER_BYTES,
    Chunk,
    ChunkPack,
    StagedChunkCache,
    StagedData,
    batch_chunks,
)
from cloudckpt._repository.transfer.progress import ProgressCallback, ignore_progress, show_progress
from cloudckpt.stores import Body, Upload

_log = logging.getLogger("cloudckpt")
_HASH_BATCH_BYTES = 32 << 20


def _needs_staging(chunk: Chunk) -> bool:
    # The first test lets most chunks skip the second, which is slow for an abstract class.
    data = chunk.data
    return type(data) is not memoryview and isinstance(data, StagedData) and data.cached_view is None


def _stage_chunks(chunks: Sequence[Chunk]) -> AbstractContextManager[list[memoryview]]:
    """Call `StagedData.stage_batch` for `chunks` that all need staging, and fit in one buffer together."""
    batch = [chunk.data for chunk in chunks if isinstance(chunk.data, StagedData)]
    return batch[0].stage_batch(batch) if batch else nullcontext([])


def _invalidate_changed_chunks(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Return the staged chunks that may have changed, and drop their cached copies."""
    changed = []
    for chunk in chunks:
        data = chunk.data
        if type(data) is not memoryview and isinstance(data, StagedData) and data.may_have_changed():
            data.cached_view = None
            changed.append(chunk)
    return changed


def hash_chunks(chunks: Sequence[Chunk], thread_count: int, cache: StagedChunkCache | None = None) -> None:
    def hash_chunk(chunk: Chunk, view: memoryview) -> None:
        if chunk.on_first_hash and not chunk.hash:
            chunk.on_first_hash(view)
        chunk.hash = xxh3_128_hexdigest(view)

    def hash_batch(batch: list[Chunk]) -> None:
        if not _needs_staging(batch[0]):
            for chunk in batch:
                hash_chunk(chunk, chunk.get_view())
            return
        with _stage_chunks(batch) as views:
            for chunk, view in zip(batch, views, strict=True):
                hash_chunk(chunk, view)
                if cache:
                    cache.cache_chunk(chunk, view)

    staged = [*filter(_needs_staging, chunks)]
    direct = [*filterfalse(_needs_staging, chunks)] if staged else chunks
    work = [*batch_chunks(staged, STAGING_BUFFER_BYTES), *batch_chunks(direct, _HASH_BATCH_BYTES)]
    parallel_map(hash_batch, work, min(thread_count, os.cpu_count() or 1))


def upload_chunks(
    location: Location, transaction: WriteTransaction, chunks: Sequence[Chunk], *, may_change: bool
) -> list[DataObject]:
    """Upload the hashed `chunks` that the run lacks, and return the objects that hold all of them.

    With `may_change`, the chunks are the user's own memory or files. They are hashed again after the upload,
    since a change in between would commit a checkpoint that can never be restored. A staged chunk is sent
    from a copy, so its tensor is read again only if there is evidence of a change.
    """
    thread_count = location.tuning.concurrency

    def send_packs(packs: list[ChunkPack], on_progress: ProgressCallback, threads: int) -> list[DataObject]:
        stored = upload_packs(location, transaction.sequence_number, packs, on_progress, threads)
        if may_change:
            _require_unchanged(location, [chunk for pack in packs for chunk in pack.chunks], threads)
        return stored

    def upload_staged(on_progress: ProgressCallback, batch: list[Chunk]) -> DataObject:
        """The object stays in this thread's buffer for its checksum, every attempt and the second hash."""
        staged = [*filter(_needs_staging, batch)]
        with _stage_chunks(staged) as views:
            view = iter(views)
            pack = ChunkPack([replace(c, data=next(view)) if _needs_staging(c) else c for c in batch])
            return send_packs([pack], on_progress, 1)[0]

    def upload(packs: list[ChunkPack], on_progress: ProgressCallback) -> list[DataObject]:
        direct: list[ChunkPack] = []
        staged: list[list[Chunk]] = []
        for pack in packs:
            if any(map(_needs_staging, pack.chunks)):
                staged += batch_chunks(pack.chunks, STAGING_BUFFER_BYTES)
            else:
                direct.append(pack)
        stored = send_packs(direct, on_progress, thread_count)
        stored += parallel_map(partial(upload_staged, on_progress), staged, thread_count)
        if may_change:
            changed = [chunk for pack in packs for chunk in _invalidate_changed_chunks(pack.chunks)]
            _require_unchanged(location, changed, thread_count)
        return stored

    object_size = location.store.adapter.object_size
    return upload_missing_chunks(location, transaction, chunks, object_size, upload, "Saving")


def upload_missing_chunks(
    location: Location,
    transaction: WriteTransaction,
    chunks: Sequence[Chunk],
    object_size: int,
    upload: Callable[[list[ChunkPack], ProgressCallback], list[DataObject]],
    label: str,
) -> list[DataObject]:
    """Call `upload` for the chunks that `location` lacks, and return the objects that hold all `chunks`.

    Reused objects are checked while the new ones are uploaded, which saves a small save a round trip.
    """
    reused, packs = _plan_upload(transaction, chunks, object_size)
    thread_count = location.tuning.concurrency

    def find_present() -> list[DataObject]:
        results = parallel_map(lambda data: location.has_object(data.key, data.size), reused, thread_count)
        return list(compress(reused, results))

    with show_progress(label, sum(pack.size for pack in packs)) as on_progress:
        tasks = [lambda: upload(packs, on_progress), find_present]
        stored, present = parallel_map(lambda task: task(), tasks, min(thread_count, 2))
        if len(present) < len(reused):
            lost = {extent.hash for data in reused if data not in present for extent in data.chunks}
            lost_chunks = [chunk for chunk in chunks if chunk.hash in lost]
            _, retry_packs = _plan_upload(replace(transaction, previous_objects=[]), lost_chunks, object_size)
            stored += upload(retry_packs, on_progress)
    return present + stored


def _plan_upload(
    transaction: WriteTransaction, chunks: Sequence[Chunk], object_size: int
) -> tuple[list[DataObject], list[ChunkPack]]:
    """Return the objects that the hashed `chunks` can reuse, and packs of the rest, without duplicates."""
    hashes = {chunk.hash for chunk in chunks}
    needed = {chunk.hash: chunk for chunk in chunks if chunk.should_upload}
    reused = []
    for data in transaction.previous_objects:
        used_bytes = sum(extent.length for extent in data.chunks if extent.hash in hashes)
        # Requiring two thirds keeps the stored bytes within 1.5 times the referenced bytes.
        if data.key in transaction.unusable_keys or 3 * used_bytes < 2 * data.size:
            continue
        if extents := [extent for extent in data.chunks if needed.pop(extent.hash, None)]:
            reused.append(DataObject(data.key, data.size, data.created, extents))

    # Unchanged chunks get objects of their own, which stay fully referenced, and so reusable.
    unchanged = {extent.hash for data in transaction.previous_objects for extent in data.chunks}
    groups: dict[Hashable, list[Chunk]] = {}
    for chunk in needed.values():
        groups.setdefault((chunk.group, chunk.hash in unchanged), []).append(chunk)
    batches = (batch for group in groups.values() for batch in batch_chunks(group, object_size))
    return reused, [ChunkPack(batch) for batch in batches]


def upload_packs(
    location: Location,
    sequence_number: int,
    packs: list[ChunkPack],
    on_progress: ProgressCallback,
    thread_count: int,
) -> list[DataObject]:
    bodies = {keys.format_data_key(sequence_number, location.runtime.generate_id()): pack for pack in packs}
    upload_objects(location, bodies, on_progress, thread_count)
    now = location.runtime.now
    return [DataObject(key, pack.size, now(), pack.get_extents()) for key, pack in bodies.items()]


def _require_unchanged(location: Location, sent: list[Chunk], thread_count: int) -> None:
    before = [chunk.hash for chunk in sent]
    hash_chunks(sent, thread_count)
    if before != [chunk.hash for chunk in sent]:
        raise MismatchError(
            f"The state changed while it was being saved to {location.uri}, so nothing was committed. "
            "Pause whatever else writes to it, or use save_async, which takes a snapshot."
        )


def upload_object(location: Location, key: str, body: Body | bytes, *, replace: bool = False) -> None:
    body = BytesBody(body) if isinstance(body, bytes) else body
    upload_objects(location, {key: body}, ignore_progress, 1, replace=replace)


def upload_objects(
    location: Location,
    bodies: Mapping[str, Body],
    on_progress: ProgressCallback,
    thread_count: int,
    *,
    replace: bool = False,
) -> None:
    """Upload `bodies`, with their parts spread over the threads. A failure aborts the unfinished uploads."""
    unfinished: dict[str, Upload] = {}
    parts_left: dict[str, int] = {}
    lock = threading.Lock()

    def begin_upload(key: str) -> None:
        unfinished[key] = location.store.upload(key, bodies[key], replace=replace)
        parts_left[key] = unfinished[key].parts

    def send_part(task: tuple[str, int]) -> None:
        key, part = task
        upload = unfinished[key]
        upload.send(part)
        on_progress(bodies[key].size // upload.parts)
        with lock:
            parts_left[key] -= 1
            is_last = not parts_left[key]
        if is_last:
            upload.finish()
            del unfinished[key]

    def abort_upload(key: str) -> None:
        try:
            unfinished[key].abort()
        except Interrupted:
            return  # the job is preempted, and the next launch cleans up
        except StorageError as error:
            _log.warning("An unfinished upload is left until the run is next pruned: %s", error)

    try:
        parallel_map(begin_upload, list(bodies), thread_count)
        parts = [(key, part) for key in bodies for part in range(parts_left[key])]
        parallel_map(send_part, parts, thread_count)
    except BaseException:
        parallel_map(abort_upload, list(unfinished), thread_count)
        raise
