"""Repairing corrupted objects under their own keys. A repair claims nothing, so it fences no job."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec.structs import replace

from cloudckpt._errors import CorruptionError, NotFoundError, StorageError
from cloudckpt._format import keys
from cloudckpt._format.annotations import GUARD_KIND, Annotation, parse_annotation_key
from cloudckpt._format.envelope import FORMAT_VERSION, encode_envelope
from cloudckpt._format.manifest import DataObject, Manifest, finalize_manifest, merge_data_objects
from cloudckpt._format.records import Commit
from cloudckpt._repository.log.annotations import AnnotationListing, AnnotationView
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.ordering import CommitSequence
from cloudckpt._repository.log.writer import WriteTransaction
from cloudckpt._repository.maintenance.copy import (
    copy_chunks,
    copy_rank_manifests,
    fetch_pack,
    pack_all_chunks,
)
from cloudckpt._repository.maintenance.verification import (
    Corruption,
    ReferenceInventory,
    find_corrupted_chunks,
)
from cloudckpt._repository.transfer.download import download_chunks
from cloudckpt._repository.transfer.progress import ignore_progress, show_progress
from cloudckpt._repository.transfer.rank_manifests import encode_rank_manifest, read_rank_manifest
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._repository.transfer.upload import upload_object, upload_objects

_READ_BLOCK_BYTES = 1 << 20


class UnrecoverableChunksError(CorruptionError):
    """Some chunks have no intact copy. A repair could succeed without the `affected_commits`."""

    def __init__(self, message: str, commits: list[Commit]) -> None:
        super().__init__(message)
        self.affected_commits = commits


def repair_object(
    inventory: ReferenceInventory, corruption: Corruption, others: Sequence[ReferenceInventory]
) -> None:
    """Repair the object and read it back, or raise CorruptionError with the reason why it cannot be."""
    if corruption.key in inventory.object_usage:
        _rewrite_data_object(inventory, corruption.key, others)
    elif annotation := parse_annotation_key(corruption.key):
        _rewrite_annotation(inventory, annotation, others)
    elif corruption.key.startswith(keys.DATA_PREFIX):
        _rebuild_rank_manifest(inventory, corruption.affected_commits[0], corruption.key, others)
    elif corruption.affected_commits:
        _rebuild_manifest(inventory, corruption.affected_commits[0], others)
    elif corruption.key.startswith(keys.LOG_PREFIX):
        raise CorruptionError("each location has a log of its own, so there is no other copy")
    else:
        raise CorruptionError("its log record is lost too, so nothing tells which checkpoint it was")


def _rewrite_data_object(
    inventory: ReferenceInventory, key: str, others: Sequence[ReferenceInventory]
) -> None:
    """Rewrite the object from intact chunks. Bytes that no retained manifest needs become zeros.

    No later commit can need them: a save reuses only chunks that the previous save references.
    """
    location, usage = inventory.location, inventory.object_usage[key]
    extents, thread_count = usage.get_extents(), inventory.location.tuning.concurrency
    offsets: dict[str, list[int]] = {}
    for extent in extents:
        offsets.setdefault(extent.hash, []).append(extent.offset)
    sources = [(inventory, key)]
    sources += ((source, name) for source in [*others, inventory] for name in source.object_usage)
    with (
        _open_temp_file_body(usage.size) as body,
        show_progress(f"Repairing {key}", 3 * usage.size) as on_progress,
    ):
        missing = set(offsets)
        for source, name in dict.fromkeys(sources):
            index = {e.hash: (name, e) for e in source.object_usage[name].get_extents() if e.hash in missing}
            destinations = {chunk: [partial(body.write, at) for at in offsets[chunk]] for chunk in index}
            failed = download_chunks(source.location, index, destinations, on_progress, thread_count)
            missing -= index.keys() - failed
            if not missing:
                break
        else:
            scope = "neither copy" if others else "no other object, and no backup was named"
            message = f"{len(missing)} chunk(s) are intact in {scope}"
            raise UnrecoverableChunksError(message, usage.find_referencing_commits(missing))
        upload_objects(location, {key: body}, on_progress, thread_count, replace=True)
        if find_corrupted_chunks(location, key, extents, on_progress, thread_count):
            raise CorruptionError("it was rewritten, and still reads back wrong")


def _rebuild_manifest(
    inventory: ReferenceInventory, commit: Commit, others: Sequence[ReferenceInventory]
) -> None:
    """Copy the manifest with its data, under its own sequence number: locations pack data differently."""
    location, transaction = inventory.location, WriteTransaction(commit.sequence_number, [], frozenset())
    reader = _open_other_copy(inventory, commit, others)
    manifest = replace(reader.stored_manifest, version=FORMAT_VERSION, sequence_number=commit.sequence_number)
    pinned = _list_pinned_objects(inventory, commit, _make_reference_filter(inventory, commit))
    manifest.objects = copy_chunks(reader, location, transaction) + pinned
    manifest.rank_refs = copy_rank_manifests(reader, location, transaction)
    finalize_manifest(manifest)
    if _replace_manifest(location, commit, replace(manifest, summary=commit.summary)):
        _verify_written_objects(location, manifest.objects)
        for rank in range(len(manifest.rank_refs)):
            _verify_written_objects(location, read_rank_manifest(location, manifest, rank).objects)


def _rebuild_rank_manifest(
    inventory: ReferenceInventory, commit: Commit, key: str, others: Sequence[ReferenceInventory]
) -> None:
    """Copy the rank manifest with its data, and make the manifest reference the new one.

    Unlike a corrupted manifest, a corrupted rank manifest does not stop a garbage collector. So the manifest
    is replaced first, or the new objects would look like garbage. The new rank manifest counts as missing
    until it is stored.
    """
    location, runtime = inventory.location, inventory.location.runtime
    try:
        manifest = location.read_manifest(commit.manifest, commit.summary.id)
        rank = [entry.key for entry in manifest.rank_refs].index(key)
    except (NotFoundError, ValueError):
        raise CorruptionError("its checkpoint has gone or changed since it was verified") from None
    reader = _open_other_copy(inventory, commit, others)
    if len(reader.stored_manifest.rank_refs) != len(manifest.rank_refs):
        raise CorruptionError("the other copy has other rank manifests")
    rank_manifest, source = reader.open_rank_manifest(rank)
    # Change nothing unless the source is intact.
    source.fetch_chunks({chunk: [lambda data: None] for chunk in source.chunk_index})

    packs = {
        keys.format_data_key(commit.sequence_number, runtime.generate_id()): pack
        for pack in pack_all_chunks(source)
    }
    objects = [DataObject(name, pack.size, runtime.now(), pack.get_extents()) for name, pack in packs.items()]
    rank_manifest, old = replace(rank_manifest, objects=objects), manifest.rank_refs[rank]
    manifest.rank_refs[rank], body = encode_rank_manifest(
        location, commit.sequence_number, commit.summary.step, rank_manifest, old.groups
    )
    pinned = _list_pinned_objects(inventory, commit, old.objects.__contains__)
    manifest.objects = merge_data_objects(manifest.objects + pinned)

    def copy_pack(name: str) -> None:
        upload_object(location, name, fetch_pack(source, packs[name]))

    if _replace_manifest(location, commit, manifest):
        location.map_parallel(copy_pack, list(packs))
        upload_object(location, manifest.rank_refs[rank].key, body)
        _verify_written_objects(location, read_rank_manifest(location, manifest, rank).objects)


def _open_other_copy(
    inventory: ReferenceInventory, commit: Commit, others: Sequence[ReferenceInventory]
) -> CheckpointReader:
    copies = [(o.location, c) for o in others for c in o.commits if c.summary.id == commit.summary.id]
    if not copies:
        raise CorruptionError("the other copy lacks this checkpoint" if others else "no backup was named")
    return CheckpointReader.open(*copies[-1], [inventory.location])


def _replace_manifest(location: Location, commit: Commit, manifest: Manifest) -> bool:
    """Return False if the checkpoint has been pruned, since writing its manifest would recreate it."""
    if location.was_pruned(commit):
        return False
    upload_object(location, commit.manifest, encode_envelope(manifest), replace=True)
    location.read_manifest(commit.manifest, commit.summary.id)  # raises unless it reads back intact
    return True


def _verify_written_objects(location: Location, objects: list[DataObject]) -> None:
    thread_count = location.tuning.concurrency
    for data in objects:
        if find_corrupted_chunks(location, data.key, data.chunks, ignore_progress, thread_count):
            raise CorruptionError("it was rebuilt, and its data reads back wrong")


def _rewrite_annotation(
    inventory: ReferenceInventory, annotation: Annotation, others: Sequence[ReferenceInventory]
) -> None:
    """Rewrite from the key. Only late metric values and lost annotations need another copy."""
    location, listing = inventory.location, AnnotationListing(inventory.location)
    annotations = AnnotationView(listing, *(AnnotationListing(other.location) for other in others))
    no_copy = CorruptionError("the other copy lacks it too" if others else "no backup was named")
    if annotation in listing.open_guards:
        annotations.replicate_to(listing)
        commits = (commit for commit in inventory.commits if commit.copy_id == annotation.copy_id)
        if any(AnnotationListing(location).has_missing_annotation(commit) for commit in commits):
            raise no_copy
    elif annotation.kind == GUARD_KIND:
        location.store.delete([annotation.key])  # whoever needs it creates it again
    elif (values := annotations.read_metric_values(annotation)) is not None:
        upload_object(location, annotation.key, annotation.encode_body(values), replace=True)
        location.read_annotation(annotation)
    else:
        raise no_copy


def _list_pinned_objects(
    inventory: ReferenceInventory, commit: Commit, was_referenced: Callable[[str], bool]
) -> list[DataObject]:
    """Return the stored objects that a corrupted latest manifest referenced, to be referenced again.

    No chunk of them is needed, but a running job may reuse them in its next save, so they must not become
    garbage.
    """
    head = inventory.head
    if commit != head.latest_commit or not (head.record and head.record.trained):
        return []
    stored, now = inventory.location.store.list(keys.DATA_PREFIX), inventory.location.runtime.now
    return [DataObject(key, size, now(), []) for key, size in stored if was_referenced(key)]


def _make_reference_filter(inventory: ReferenceInventory, commit: Commit) -> Callable[[str], bool]:
    """A lost manifest can reference only the data of an earlier latest commit, and data stored since then."""
    log = CommitSequence(inventory.location, commit.sequence_number)
    earlier_latest = (
        earlier
        for earlier in reversed(inventory.commits)
        if earlier.manifest not in inventory.unreadable_manifests
        and earlier.sequence_number < commit.sequence_number
        and log.find_commit_as_latest(earlier)
    )
    known = next(earlier_latest, None)
    since = known.sequence_number if known else -1
    usages = inventory.object_usage.items()
    inherited = {key for key, usage in usages if any(other is known for other, _ in usage.references)}
    prefix, numbers = keys.DATA_PREFIX, range(since + 1, commit.sequence_number + 1)
    return lambda key: key in inherited or (keys.parse_sequence_number(key, prefix) or -1) in numbers


class _TempFileBody:
    """An object's bytes in a temporary file, so that a repair's memory does not grow with the object."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self.size = descriptor, size
        os.ftruncate(descriptor, size)

    def write(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], offset + done)

    def views(self, start: int, stop: int) -> Iterator[memoryview]:
        for offset in range(start, stop, _READ_BLOCK_BYTES):
            yield memoryview(os.pread(self._descriptor, min(_READ_BLOCK_BYTES, stop - offset), offset))


@contextmanager
def _open_temp_file_body(size: int) -> Iterator[_TempFileBody]:
    try:
        with tempfile.TemporaryFile(prefix="cloudckpt-repair-") as file:
            yield _TempFileBody(file.fileno(), size)
    except OSError as error:
        raise StorageError(
            f"Cannot keep {size} bytes in a temporary file: {error.strerror}. Set TMPDIR to a larger disk."
        ) from None
