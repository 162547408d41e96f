"""Pruning checkpoints and collecting garbage (rules 6, 7 and 10), on demand or in the background."""

import logging
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress

from cloudckpt._errors import CheckpointError, CorruptionError, NotFoundError, StorageError, StoreFullError
from cloudckpt._format import keys
from cloudckpt._format.annotations import (
    GUARD_KIND,
    UNTAG_KIND,
    Annotation,
    make_annotation,
    make_deletion_guard,
)
from cloudckpt._format.records import Commit, RetentionRules
from cloudckpt._repository import retention
from cloudckpt._repository.log.annotations import AnnotationListing, AnnotationView
from cloudckpt._repository.log.location import Location, LogHead
from cloudckpt._repository.log.writer import LogWriter
from cloudckpt._repository.maintenance.indexer import CommitReferences, Indexer
from cloudckpt._repository.runtime import BackgroundTask, PreemptionStatus

_log = logging.getLogger("cloudckpt")
_MAX_PLAN_ATTEMPTS = 5
_REPAIR_ADVICE = "Run `cloudckpt verify --repair`, or give that checkpoint up by deleting its manifest."


@dataclass(frozen=True)
class Demotion:
    """Pruned checkpoints whose scores late metrics have made worse, and the copies that are now the best."""

    annotations: AnnotationView
    demoted_ids: Sequence[str]
    successors: Sequence[Commit]

    def protect_successors(self, location: Location) -> bool:
        """Exclude every pruner that has planned with the old scores. Return False if one has already won."""
        for checkpoint_id in self.demoted_ids:
            self.annotations.preserve_late_metrics(location, checkpoint_id)
        timestamp = self.annotations.compute_next_timestamp(location.runtime.now())
        for commit in self.successors:  # an annotation without metrics invalidates the others' guard
            annotation = make_annotation(commit, timestamp, location.runtime.generate_id(), None)
            location.store.create(annotation.key, annotation.encode_body())
        listing = AnnotationListing(location)
        return all(
            listing.protect_from_pruning(c) and location.has_object(c.manifest) for c in self.successors
        )


@dataclass(frozen=True)
class DeletionPlan:
    """What may be deleted, now or at any later time, unless a checkpoint is annotated meanwhile."""

    head_sequence_number: int = -1
    pruned: Sequence[Commit] = ()
    retained: Sequence[Commit] = ()
    uncommitted_keys: Sequence[str] = ()
    listing: AnnotationListing | None = None  # the annotations that the plan is based on
    garbage: tuple[tuple[str, int], ...] = ()  # data objects and their sizes
    blocked_reason: str | None = None  # the corruption that blocks garbage collection, and how to clear it
    stale_annotation_keys: tuple[str, ...] = ()
    references: CommitReferences = field(default=(), compare=False)  # of `retained`
    demotion: Demotion | None = None

    @property
    def has_deletions(self) -> bool:
        return bool(self.pruned or self.uncommitted_keys or self.garbage or self.stale_annotation_keys)

    def should_abort_upload(self, key: str) -> bool:
        return keys.is_at_or_before(key, self.head_sequence_number) or key in self.stale_annotation_keys


class GarbageCollector:
    """Plans and executes the deletions of one location.

    An `automatic` collector prunes no checkpoint between a claim and its first commit. The new job may have
    stricter rules, and still need an old checkpoint to roll back to. If neither applies, the job may pass the
    sequence number of its claim as `trusted`.
    """

    def __init__(self, location: Location, *, automatic: bool = False, trusted: int | None = None) -> None:
        self._location = location
        self._automatic, self._trusted_claim = automatic, trusted
        self._reference_cache: dict[str, dict[str, int]] = {}  # manifest: its data objects' sizes
        self.indexer = Indexer(location, self._read_references)

    def plan_deletions(
        self,
        rules: RetentionRules | None = None,
        pinned_ids: Container[str] = (),
        other_listings: Sequence[AnnotationListing] = (),
    ) -> DeletionPlan:
        """Plan without writing. `rules` default to the run's own. Checkpoints in `pinned_ids` are retained.

        The annotations in `other_listings` count as if they were in this location.
        """
        for _ in range(_MAX_PLAN_ATTEMPTS):
            head = self._location.read_head()
            try:
                plan = self._plan_at_head(head, rules, pinned_ids, other_listings)
                if plan.has_deletions and (unlisted := self._find_unlisted_manifests(head)):
                    head = replace(head, manifest_keys=sorted([*head.manifest_keys, *unlisted]))
                    plan = self._plan_at_head(head, rules, pinned_ids, other_listings)
                return plan
            except (NotFoundError, CorruptionError) as error:
                if self._location.read_head().sequence_number == head.sequence_number:
                    reason = f"The latest checkpoint is corrupted: {error}. The next save clears this."
                    return DeletionPlan(blocked_reason=reason)
        return DeletionPlan()  # the run changes faster than this collector plans, so its job must prune it

    def collect(self, rules: RetentionRules, others: Sequence[AnnotationListing] = ()) -> DeletionPlan:
        return self.execute_plan(self.plan_deletions(rules, other_listings=others))

    def _find_unlisted_manifests(self, head: LogHead) -> set[str]:
        """List again: a manifest that a listing misses would lose its data, so one listing is not enough."""
        listed = set(self._location.list_manifests()).difference(head.manifest_keys)
        return {key for key in listed if keys.is_at_or_before(key, head.sequence_number)}

    def execute_plan(self, plan: DeletionPlan) -> DeletionPlan:
        """Return what was deleted. If a new annotation retains a checkpoint, all data stays for now."""
        if plan.pruned and len(tombstoned := self._tombstone_pruned(plan)) < len(plan.pruned):
            plan = replace(plan, pruned=tombstoned, garbage=(), stale_annotation_keys=())
        # Manifests go first, so that no listed checkpoint ever lacks its data.
        self._location.store.delete([*(commit.manifest for commit in plan.pruned), *plan.uncommitted_keys])
        self._location.store.delete([*(key for key, _ in plan.garbage), *plan.stale_annotation_keys])
        self._location.store.abort_uploads(plan.should_abort_upload)
        if plan.listing and not plan.blocked_reason:
            self.indexer.update_index(plan.head_sequence_number, plan.references, plan.listing)
        return plan

    def _tombstone_pruned(self, plan: DeletionPlan) -> tuple[Commit, ...]:
        """Tombstone `plan.pruned`, and return the commits that no new annotation can retain any more."""
        planned = plan.listing
        assert planned is not None

        # A retained copy's late metric may be why the others are pruned, so no other pruner may delete it.
        alive = (commit for commit in plan.retained if commit.copy_id not in planned.tombstoned)
        annotated = [commit for commit in alive if planned.get_annotations(commit)]

        def list_unchanged() -> tuple[Commit, ...]:
            current = AnnotationListing(self._location)
            if current.permanent_labels - planned.permanent_labels:
                return ()  # another pruner has acted on a demotion that this plan may lack
            return tuple(c for c in plan.pruned if current.get_annotations(c) == planned.get_annotations(c))

        def annotated_exist() -> bool:
            """A guard can also be opened after its checkpoint and its old guards have been deleted."""
            return not annotated or {c.manifest for c in annotated} <= set(self._location.list_manifests())

        # A listing is not atomic, so it may show an annotation and miss an earlier one. The next has both.
        unchanged = list_unchanged()
        try:
            if not (all(map(planned.protect_from_pruning, annotated)) and annotated_exist()):
                return ()
            if unchanged and plan.demotion and not plan.demotion.protect_successors(self._location):
                return ()
            results = self._location.map_parallel(planned.try_tombstone, unchanged)
        except StorageError as error:
            # A store without space for a guard has none for a later annotation either.
            if not isinstance(error, StoreFullError):
                if error.transient or any(each.kind != GUARD_KIND for each in planned.annotations):
                    raise
                # Pruning a run that has no annotations requires only the permission to delete.
                _log.warning("Pruning without deletion guards, so a concurrent tag may be missed. %s", error)
            return list_unchanged() if annotated_exist() else ()
        return tuple(compress(unchanged, results))

    def _plan_at_head(
        self,
        head: LogHead,
        rules: RetentionRules | None,
        pinned_ids: Container[str],
        other_listings: Sequence[AnnotationListing],
    ) -> DeletionPlan:
        """Raise NotFoundError or CorruptionError if the latest commit at `head` is not intact."""
        location = self._location
        if head.sequence_number < 0:
            return DeletionPlan()
        if head.record is None or not head.is_intact or head.record.guessed:
            raise CorruptionError(f"the end of the log of {location.uri} cannot be read")
        # Later commits reuse the latest commit's data, so it is retained even if that is pruned meanwhile.
        latest_references = self._read_references(head.latest_commit) if head.latest_commit else {}
        history = location.read_history(head)
        stored = {entry.key: entry.size for entry in location.store.list(keys.DATA_PREFIX)}
        for key, size in latest_references.items():
            if stored.get(key, -1) < size:
                raise CorruptionError(f"{location.uri}/{key} is missing or truncated")

        self._reference_cache = _exclude_rebuilt_manifests(self._reference_cache, stored)
        indexed = self._get_indexed_references(history.commits, stored)
        if self._automatic and head.record.claim == head.sequence_number != self._trusted_claim:
            rules, pinned_ids = RetentionRules(), {commit.summary.id for commit in history.commits}
        listing = AnnotationListing(location)
        annotations = AnnotationView(listing, *other_listings)
        rules = rules or head.record.rules
        retained_ids = _select_retained_ids(history.commits, rules, annotations)
        retained: list[Commit] = []
        pruned: list[Commit] = []
        for commit in history.commits:
            is_retained = commit == head.latest_commit or commit.summary.id in retained_ids
            (retained if is_retained or commit.summary.id in pinned_ids else pruned).append(commit)
        for commit in (commit for commit in pruned if commit.manifest not in indexed):
            with suppress(NotFoundError, CorruptionError):
                self._read_references(commit)  # raises for a newer format, which this version must not delete
        plan = DeletionPlan(head.sequence_number, pruned, retained, history.uncommitted_keys, listing)
        plan = replace(plan, demotion=_find_demotion(plan, rules, annotations))
        if annotations.read_errors:
            advice = "Run `cloudckpt verify --repair`, or give those metrics up by deleting that object."
            return replace(plan, blocked_reason=f"{annotations.read_errors[0]}. {advice}")
        if history.unreadable_keys:
            uri = f"{location.uri}/{history.unreadable_keys[0]}"
            return replace(plan, blocked_reason=f"{uri} is corrupted. {_REPAIR_ADVICE}")

        references: list[tuple[Commit, Collection[str]]] = []
        for commit in retained:
            try:
                data = indexed.get(commit.manifest)
                references.append((commit, self._read_references(commit) if data is None else data))
            except NotFoundError:
                continue  # another collector pruned it
            except CorruptionError as error:
                return replace(plan, blocked_reason=f"{error}. {_REPAIR_ADVICE}")
        cache = self._reference_cache
        self._reference_cache = {c.manifest: cache[c.manifest] for c in retained if c.manifest in cache}
        needed = set(latest_references).union(*(data for _, data in references))
        unneeded = ((key, size) for key, size in stored.items() if key not in needed)
        garbage = tuple(item for item in unneeded if keys.is_at_or_before(item[0], head.sequence_number))
        stale_keys = _find_stale_annotations(plan, listing)
        return replace(plan, garbage=garbage, stale_annotation_keys=stale_keys, references=references)

    def _get_indexed_references(
        self, commits: list[Commit], stored: Iterable[str]
    ) -> dict[str, tuple[str, ...]]:
        """Return the data keys of each manifest whose index entry makes reading it unnecessary."""
        location = self._location
        unread = [commit.manifest for commit in commits if commit.manifest not in self._reference_cache]
        location.prefetch_index(unread)
        indexed = {key: location.index_entries[key].data for key in unread if key in location.index_entries}
        return _exclude_rebuilt_manifests(indexed, stored)

    def _read_references(self, commit: Commit) -> dict[str, int]:
        if commit.manifest not in self._reference_cache:
            manifest = self._location.read_manifest(commit.manifest, commit.summary.id)
            self._reference_cache[commit.manifest] = manifest.get_object_sizes()
        return self._reference_cache[commit.manifest]


def _exclude_rebuilt_manifests[Keys: Collection[str]](
    references: dict[str, Keys], stored: Iterable[str]
) -> dict[str, Keys]:
    """Exclude manifests that a repair may have rebuilt, which unknown data at their sequence number shows."""
    by_number: dict[int | None, set[str]] = {}
    for key in stored:
        by_number.setdefault(keys.parse_sequence_number(key, keys.DATA_PREFIX), set()).add(key)
    return {
        manifest: data
        for manifest, data in references.items()
        if by_number.get(keys.parse_sequence_number(manifest, keys.MANIFEST_PREFIX), set()).issubset(data)
    }


def _select_retained_ids(
    commits: list[Commit], rules: RetentionRules, annotations: AnnotationView
) -> set[str]:
    """Return the ids to retain. A tombstoned copy is deleted under any rules, as its pruner may have died."""
    listing = annotations.listings[0]
    commits = [commit for commit in commits if commit.copy_id not in listing.tombstoned]
    with_metrics = rules.is_pruning_enabled and rules.best_metric is not None
    history = annotations.annotate_summaries([commit.summary for commit in commits], metrics=with_metrics)
    # The content of a corrupted or lost annotation is unknown, so its checkpoint is retained.
    unknown = {c.summary.id for c in commits if annotations.read_errors or listing.has_missing_annotation(c)}
    return retention.compute_retained_ids(history, rules) | unknown


def _find_demotion(plan: DeletionPlan, rules: RetentionRules, annotations: AnnotationView) -> Demotion | None:
    pruned = (commit.summary for commit in plan.pruned if rules.best_metric)
    if not (demoted_ids := [summary.id for summary in pruned if annotations.is_demoted(summary, rules)]):
        return None
    alive = {c.summary.id: c for c in plan.retained if c.copy_id not in annotations.listings[0].tombstoned}
    ranking = retention.sort_by_score(
        annotations.annotate_summaries([c.summary for c in alive.values()]), rules
    )
    return Demotion(annotations, demoted_ids, [alive[summary.id] for summary in ranking[: rules.keep_best]])


def _find_stale_annotations(plan: DeletionPlan, listing: AnnotationListing) -> tuple[str, ...]:
    """Return the keys of the annotations and guards of deleted copies, and of superseded untags."""
    retained, untags = {commit.copy_id for commit in plan.retained}, AnnotationView(listing).latest_untags
    guards = [make_deletion_guard(commit, len(listing.get_annotations(commit))) for commit in plan.pruned]

    def is_stale(annotation: Annotation) -> bool:
        if annotation.kind == UNTAG_KIND:
            return annotation != untags[annotation.tag_name]
        return annotation.sequence_number <= plan.head_sequence_number and annotation.copy_id not in retained

    return tuple(each.key for each in dict.fromkeys([*listing.annotations, *guards]) if is_stale(each))


class BackgroundPruner:
    """Runs a garbage collector after a job's commits. After a preemption signal, it starts no more work.

    If `trusted`, the job's rules apply even before its first commit.
    """

    def __init__(self, writer: LogWriter, preemption: PreemptionStatus, *, trusted: bool) -> None:
        self._log_writer, self._preemption_status, self.may_prune_before_commit = writer, preemption, trusted
        self.pinned_ids: set[str] = set()  # checkpoints that the replicator is reading
        self.may_have_garbage = True  # a crashed or failed save may have left some
        self.fetch_other_listings: Callable[[], list[AnnotationListing]] = list  # of the other location
        self._is_collection_due = False  # the next pass collects garbage, besides updating the index
        self._is_deferred = False  # there may be something to prune, but it waits for `_next_collection_at`
        self._next_collection_at = 0  # the sequence number from which a commit triggers a collection again
        claim = writer.last_record.claim if trusted else None
        self._collector = GarbageCollector(writer.location, automatic=True, trusted=claim)
        self._task = BackgroundTask(writer.location.runtime, "prune", self._run_pass)

    def request_pruning(self) -> None:
        """Schedule a pass if there may be anything to delete, or the index is behind."""
        record = self._log_writer.last_record
        is_due = record.rules.is_pruning_enabled and record.sequence_number >= self._next_collection_at
        if self.may_have_garbage or is_due:
            self.may_have_garbage, self._is_collection_due = False, True
        self._is_deferred = record.rules.is_pruning_enabled and not self._is_collection_due
        if self._is_collection_due or self._collector.indexer.is_behind(record.sequence_number):
            self._task.request_run()

    def request_deferred_pruning(self) -> None:
        if self._is_deferred:
            self.may_have_garbage = True
            self.request_pruning()

    def wait(self, timeout: float) -> bool:
        return self._task.wait(timeout)

    def _run_pass(self) -> None:
        """A failure costs only storage, so it is logged as a warning."""
        if self._preemption_status.is_requested:
            self.may_have_garbage = True
            return
        try:
            if self._is_collection_due:
                self._is_collection_due = False
                self._collect_garbage()
            self._collector.indexer.index_new_commits(self._log_writer.last_record.sequence_number)
        except CheckpointError as error:
            self.may_have_garbage = True
            if not self._preemption_status.is_requested:
                _log.warning("Pruning failed, and is tried again after a later save: %s", error)

    def _collect_garbage(self) -> None:
        plan = self._collector.plan_deletions(None, self.pinned_ids, self.fetch_other_listings())
        # The listings of a long run take many store calls, so they are amortized over as many saves.
        page_count = len(plan.retained) // self._log_writer.location.listing_page_size
        self._next_collection_at = plan.head_sequence_number + page_count
        if plan.blocked_reason:
            _log.warning("Old data is not being deleted. %s", plan.blocked_reason)
        if self._collector.execute_plan(plan) != plan:
            self.may_have_garbage = True
