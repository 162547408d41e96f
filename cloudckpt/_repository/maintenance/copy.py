"""Copying a run or a checkpoint to another location. A copy is a save whose bytes come from a reader."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from cloudckpt._errors import ConfigError, CorruptionError, NotFoundError, StorageError
from cloudckpt._format import keys
from cloudckpt._format.manifest import DataObject, RankManifest, RankManifestRef, merge_data_objects
from cloudckpt._format.records import Commit, LogRecord, RetentionRules, Summary
from cloudckpt._repository import retention
from cloudckpt._repository.log.annotations import AnnotationListing, AnnotationView
from cloudckpt._repository.log.catalog import Catalog, CheckpointSelector, LogHeads
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.ordering import CommitSequence, CopyOrder, deduplicate_copies
from cloudckpt._repository.log.stored_backup import require_backup, resolve_uri
from cloudckpt._repository.log.writer import (
    LogWriter,
    UploadedCheckpoint,
    WriteTransaction,
    claim_idle_location,
)
from cloudckpt._repository.maintenance.garbage_collection import GarbageCollector
from cloudckpt._repository.runtime import parallel_map
from cloudckpt._repository.transfer.chunks import Chunk, ChunkPack, batch_chunks
from cloudckpt._repository.transfer.fallback import read_exact_checkpoint, read_with_fallback
from cloudckpt._repository.transfer.progress import ProgressCallback, show_progress
from cloudckpt._repository.transfer.rank_manifests import add_reusable_rank_objects, write_rank_manifest
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._repository.transfer.upload import upload_missing_chunks, upload_packs

_log = logging.getLogger("cloudckpt")

_COPY_OBJECT_BYTES = 16 << 20  # a thread holds a whole object, so that a retry does not download it again
_MAX_COPY_ATTEMPTS = 3


@dataclass
class CopyResult:
    """The outcome of `copy_run` for each checkpoint."""

    written: list[Summary] = field(default_factory=list)
    skipped: list[Summary] = field(default_factory=list)  # not newer than what the destination has
    failed: list[tuple[Summary, str]] = field(default_factory=list)


def copy_run(
    source: Catalog, target: Catalog, selector: CheckpointSelector | None = None, *, force: bool = False
) -> CopyResult:
    """Copy the checkpoints that are newer than those in the idle `target.primary`, and then the annotations.

    An older one is copied too if it was superseded, an annotation retains it, or NaN recovery needs it.
    """
    uri = f"{resolve_uri(target.primary.uri)}/"
    if any(
        uri.startswith(f"{resolve_uri(at.uri)}/{p}") for at in source.locations for p in keys.RUN_PREFIXES
    ):
        raise ConfigError(f"{target.primary.uri} is inside the run's own files. Copy to another location.")
    result = CopyResult()
    for _ in range(_MAX_COPY_ATTEMPTS):
        if not (pruned := _copy_once(source, target, selector, force, result)):
            return result
    cause = "It was pruned before it could be copied. Stop the job or raise its keep_last, and copy again."
    result.failed += [(summary, cause) for summary in pruned]
    return result


def _copy_once(
    source: Catalog, target: Catalog, selector: CheckpointSelector | None, force: bool, result: CopyResult
) -> list[Summary]:
    """Add to `result`. Return the essential checkpoints that a job has pruned, and so replaced, meanwhile."""
    location, heads, pruned = target.primary, source.read_heads(), []
    record = source.get_latest_record(heads)
    if record is None:
        source.resolve_selector(selector or "latest", heads)
        raise CorruptionError(
            f"No log record of {source.primary.uri} can be read, so the run's id is not known. "
            "`cloudckpt export` can still save its checkpoints."
        )
    result.skipped, result.failed = [], []
    destination = _CopyDestination(target, source, heads, record, force, result)
    if selector is not None:
        read_exact_checkpoint(source, selector, destination.add_checkpoint)
    else:
        for commit in filter(destination.select_or_skip, destination.order.source_commits.values()):
            try:
                read_with_fallback(source, commit.summary.id, destination.add_checkpoint, heads)
            except NotFoundError:
                _log.warning("Checkpoint %s was pruned before it could be copied.", commit.summary)
                pruned.append(commit.summary)
            except CorruptionError as error:
                result.failed.append((commit.summary, str(error)))
    destination.record_launch_number()
    # The annotations of the checkpoints that the location already had need no claim.
    destination.annotations.replicate_to(AnnotationListing(location))
    if destination.writer:
        try:
            GarbageCollector(location).collect(RetentionRules())  # no checkpoint, only leftovers of a copy
        except StorageError as error:
            _log.warning("The copy is done, but leftovers of earlier ones may remain: %s", error)
    return [summary for summary in pruned if summary.id in destination.essential_ids]


class _CopyDestination:
    """The destination as of the start of the copy. It is claimed for the first checkpoint that it lacks."""

    def __init__(
        self,
        target: Catalog,
        run: Catalog,
        heads: LogHeads,
        source: LogRecord,
        force: bool,
        result: CopyResult,
    ) -> None:
        """`heads` and `source` are the heads and the latest record of the `run` that is copied."""
        self._result, self._catalogs = result, (run, target)
        self._location = location = target.primary
        history, best = run.list_summaries(heads), run.find_best(heads)
        self.annotations = AnnotationView(*run.read_annotations(heads).listings, AnnotationListing(location))
        self._recovery_ids = {summary.id for summary in retention.get_recovery_checkpoints(history)}
        self.essential_ids = self._recovery_ids | {each.id for each in (*history[-1:], best) if each}
        # An annotation may have been written after an earlier copy skipped its checkpoint.
        annotated = self.annotations.annotate_summaries(history, metrics=False)
        self._annotated_ids = {summary.id for summary in annotated if summary.tags}
        if best and self.annotations.get_annotations(best.id):
            self._annotated_ids.add(best.id)
        self.writer: LogWriter | None = None
        self._source_record, self._source_heads, self._force = source, heads, force
        self._launch = max(each.highest_launch for each in heads.values())
        origin, origin_head = next(iter(heads.items()))
        commits = deduplicate_copies(run.list_copies(heads))
        self._source = CommitSequence(origin, origin_head.sequence_number, commits)
        self._backup = (
            CommitSequence.read(target.backup, target.backup.read_head()) if target.backup else None
        )
        self._read_order()

    def _read_order(self) -> None:
        self._head = head = self._location.read_head()
        if head.record and head.latest_commit and head.record.run != self._source_record.run:
            raise ConfigError(f"{self._location.uri} holds a different run. Copy to an empty location.")
        self.order = CopyOrder(self._source, CommitSequence.read(self._location, head), self._backup)
        self._stored_commits = list(self.order.existing_commits.values())  # grows with each copy

    def record_launch_number(self) -> None:
        """Claim an earlier copy that lacks only a launch number, which a backup must not issue again."""
        record = self._head.record
        if not self.writer and record and self._head.latest_commit and not record.trained:
            self.writer = self._claim() if record.launch < self._launch else None

    def _claim(self) -> LogWriter:
        """Claim with the source's launch number, and with the rules of the run's newer work (rule 14)."""
        rules, record, latest = self._source_record.rules, self._head.record, self._head.latest_commit
        if record and latest:
            if record.trained and self._force:
                self._require_backups()
            is_behind = any(self.order.is_newer(c, latest) for c in self.order.source_commits.values())
            rules, other = (
                (rules, record.rules) if is_behind and not record.trained else (record.rules, rules)
            )
            if rules.best_metric is None:  # otherwise the other side's best would be pruned
                rules = structs.replace(rules, best_metric=other.best_metric, best_mode=other.best_mode)
        run_id = self._source_record.run
        return claim_idle_location(
            self._location, self._head, run_id, rules, force=self._force, min_launch=self._launch
        )

    def _require_backups(self) -> None:
        """Only a backup may know which of two disks has the later work."""
        uris = [location.uri for location in (*self._source_heads, *self._catalogs[1].locations)]
        known = {*uris, *map(resolve_uri, uris)}
        for catalog in self._catalogs:
            if catalog.unavailable_backup not in known:
                require_backup(catalog, "earlier work could be taken for the latest")

    def select_or_skip(self, commit: Commit) -> bool:
        """Return whether to copy `commit`. If not, record it as skipped."""
        if self.order.is_newer(commit, self._latest_commit):
            return True
        if self.order.is_superseded(commit, self._head.latest_commit) or self._is_required(commit):
            if not (newer := self.order.find_inversion(commit)):
                return True
            _log.warning(
                "Checkpoint %s is not copied. It was superseded by %s, but %s would take it for the newer "
                "of the two. To get both, copy to an empty location.",
                *(commit.summary, newer.summary, self._location.uri),
            )
        if commit.summary.id not in {summary.id for summary in self._result.written}:
            self._result.skipped.append(commit.summary)
        return False

    def add_checkpoint(self, reader: CheckpointReader) -> None:
        if self.writer:  # an earlier attempt, from the other copy, may have committed after all
            self.writer.resolve_pending_commit()
        commit = self.order.source_commits.get(reader.commit.summary.id, reader.commit)
        if not self.select_or_skip(commit):
            return
        if self.writer is None:
            self.writer = self._claim()
            if self.writer.last_record.claim > self._head.sequence_number + 1:
                self._read_order()  # the previous writer has committed since the head was read
                self.add_checkpoint(reader)
                return
        older = not self.order.is_newer(commit, self._latest_commit)
        commit = self.order.restore_original_order(commit) if older else commit
        copied = copy_checkpoint(reader, self.writer, commit, self.annotations, older=older)
        self._stored_commits.append(copied)
        self._result.written.append(copied.summary)
        _log.info("Copied %s.", copied.summary)

    def _is_required(self, commit: Commit) -> bool:
        """Whether the location lacks this older checkpoint, which an annotation or NaN recovery needs."""
        latest, summary, stored = self._latest_commit, commit.summary, self._stored_commits
        if latest is None or not (summary.id in self._recovery_ids or summary.id in self._annotated_ids):
            return False
        if any(each.summary.id == summary.id for each in stored):
            return False
        history = [each.summary for each in (*sorted([commit, *stored], key=lambda c: c.sort_key), latest)]
        return summary.id in self._annotated_ids or summary in retention.get_recovery_checkpoints(history)

    @property
    def _latest_commit(self) -> Commit | None:
        return (self.writer or self._head).latest_commit


def copy_checkpoint(
    reader: CheckpointReader, writer: LogWriter, commit: Commit, annotations: AnnotationView, *, older: bool
) -> Commit:
    """Verify and upload the chunks that the writer's location lacks, and commit in the order of `commit`."""
    summary, content, location = commit.summary, reader.stored_manifest.content, writer.location
    with writer.begin_transaction() as transaction:
        objects = copy_chunks(reader, location, transaction)
        refs = copy_rank_manifests(reader, location, transaction)
        uploaded = UploadedCheckpoint(summary, content, objects, refs)
        # The annotations are written before a pruner can see the copy.
        active = annotations.get_annotations(summary.id)
        annotations.write_annotations(location, transaction.sequence_number, active)
        return writer.commit(uploaded, older=older, min_launch=commit.effective_launch)


def copy_chunks(
    reader: CheckpointReader, location: Location, transaction: WriteTransaction, rank_count: int = 1
) -> list[DataObject]:
    """Copy the chunks in the index of `reader`. `rank_count` concurrent calls share the threads."""

    def copy_pack(on_progress: ProgressCallback, pack: ChunkPack) -> DataObject:
        fetched = fetch_pack(reader, pack)
        return upload_packs(location, transaction.sequence_number, [fetched], on_progress, 1)[0]

    def copy_packs(packs: list[ChunkPack], on_progress: ProgressCallback) -> list[DataObject]:
        return parallel_map(partial(copy_pack, on_progress), packs, _get_thread_count(location) // rank_count)

    chunks, label = _make_placeholder_chunks(reader), f"Copying step {reader.commit.summary.step}"
    return upload_missing_chunks(location, transaction, chunks, _COPY_OBJECT_BYTES, copy_packs, label)


def copy_rank_manifests(
    reader: CheckpointReader, location: Location, transaction: WriteTransaction
) -> list[RankManifestRef]:
    """Copy the rank manifests and their chunks. Each is encoded again, since its extents change."""
    refs, step = reader.stored_manifest.rank_refs, reader.commit.summary.step
    parallel_ranks = max(1, min(len(refs), _get_thread_count(location)))

    def copy_rank(on_progress: ProgressCallback, rank: int) -> RankManifestRef:
        original, source = reader.open_rank_manifest(rank)
        rank_transaction = add_reusable_rank_objects(location, transaction, rank)
        objects = copy_chunks(source, location, rank_transaction, parallel_ranks)
        copied = RankManifest(original.rank, original.tensors, merge_data_objects(objects))
        on_progress(sum(refs[rank].objects.values()))
        return write_rank_manifest(location, transaction.sequence_number, step, copied, refs[rank].groups)

    with show_progress(f"Copying step {step}", sum(sum(ref.objects.values()) for ref in refs)) as on_progress:
        return parallel_map(partial(copy_rank, on_progress), range(len(refs)), parallel_ranks)


def pack_all_chunks(reader: CheckpointReader) -> list[ChunkPack]:
    """Pack the chunks of `reader`, without their bytes, as for a location that has none of them."""
    return [ChunkPack(batch) for batch in batch_chunks(_make_placeholder_chunks(reader), _COPY_OBJECT_BYTES)]


def fetch_pack(reader: CheckpointReader, pack: ChunkPack) -> ChunkPack:
    """Return `pack` with its bytes, read from `reader`."""
    buffer = memoryview(bytearray(pack.size))
    views = {extent.hash: [buffer[extent.offset :][: extent.length]] for extent in pack.get_extents()}
    reader.fetch_chunks(views, thread_count=1)
    return ChunkPack([replace(chunk, data=views[chunk.hash][0]) for chunk in pack.chunks])


def _make_placeholder_chunks(reader: CheckpointReader) -> list[Chunk]:
    empty = memoryview(b"")
    return [Chunk(extent.length, empty, key, extent.hash) for key, extent in reader.chunk_index.values()]


def _get_thread_count(location: Location) -> int:
    return max(1, location.tuning.concurrency // 2)
