"""The checkpoints that the destination of a replication lacks, and the order in which to copy them."""

from collections import deque

from msgspec.structs import replace

from cloudckpt._format.annotations import GUARD_KIND, Annotation
from cloudckpt._format.records import Commit, LogRecord
from cloudckpt._repository import retention
from cloudckpt._repository.log.annotations import AnnotationListing, AnnotationView
from cloudckpt._repository.log.catalog import Catalog
from cloudckpt._repository.log.location import Location, LogHead
from cloudckpt._repository.log.ordering import ReplicationOrder, find_version_1_superseded
from cloudckpt._repository.log.writer import LogWriter
from cloudckpt._repository.runtime import PreemptionStatus


class ReplicationQueue:
    """Selects the next checkpoint to copy: the latest, then the priority ones, then the rest, newest first.

    The priority checkpoints are the last finite one and the best, followed by the tagged ones. After a
    failover, `source` is the run's backup, and `backup` its primary.
    """

    def __init__(
        self,
        source: LogWriter,
        source_location: Location,
        backup: LogWriter,
        preemption: PreemptionStatus,
        min_launch: int,
    ) -> None:
        """`source` is read through `source_location`. Saves of launches before `min_launch` are skipped."""
        self._source, self._backup, self._preemption_status = source, backup, preemption
        self._source_location, self._min_launch = source_location, min_launch
        self._is_periodic = self._is_latest_deferred = False  # see `begin_pass`
        self._pending_commits: deque[Commit] = deque()
        self._listed_at: int | None = None  # the primary's sequence number at the last refresh
        self._processed_up_to: int | None = None  # retained commits up to here are replicated or pending
        self._next_listing_at = 0  # the primary's sequence number at which a listing is due in any case
        self._priority_ids: list[str] = []
        self._done_ids: set[str] = set()  # copied or unreadable
        self.unreadable_ids: set[str] = set()
        self.annotations = AnnotationView()  # as of the last refresh
        self._last_selected_latest = False
        self.order = ReplicationOrder(source, backup)

    @property
    def pending_count(self) -> int:
        """The number of checkpoints known to be missing, except those cancelled by a preemption signal."""
        commits = self._pending_commits.copy()
        return sum(c.summary.id not in self._done_ids and not self.is_cancelled(c) for c in commits)

    def begin_pass(self, *, periodic: bool) -> None:
        """A `periodic` pass copies one latest commit, and none that is retained only for being recent."""
        if periodic or self._is_periodic:
            self._processed_up_to = None
        self._listed_at = None  # a checkpoint may have been tagged
        self._is_periodic, self._is_latest_deferred = periodic, False

    def select_next(self) -> Commit | None:
        """Return the next commit. Priority ones alternate with the latest, so that they cannot starve."""
        latest = None if self._is_latest_deferred else self._get_pending_latest()
        if latest and (not self._last_selected_latest or self._preemption_status.is_requested):
            self._last_selected_latest = True
            return latest
        if self._listed_at != (sequence_number := self._source.last_record.sequence_number):
            if sequence_number >= self._next_listing_at or not self._is_up_to_date():
                self._refresh_pending()
            self._listed_at = sequence_number
        while self._pending_commits and self._pending_commits[0].summary.id in self._done_ids:
            self._pending_commits.popleft()
        first = self._pending_commits[0] if self._pending_commits else None
        latest = None if self._is_latest_deferred else self._get_pending_latest()
        chosen = first if first and first.summary.id in self._priority_ids else latest or first
        if chosen and self.is_cancelled(chosen):
            chosen = latest
        self._last_selected_latest = bool(chosen and latest and chosen.manifest == latest.manifest)
        return chosen

    def is_cancelled(self, commit: Commit) -> bool:
        """Whether a preemption signal cancels this copy. Only the latest and priority ones are still sent."""
        if not self._preemption_status.is_requested:
            return False
        if latest := self._get_pending_latest():
            return commit.summary.id != latest.summary.id
        return commit.summary.id not in self._priority_ids and not self.order.is_newer_than_backup(commit)

    def record_completion(self, commit: Commit) -> None:
        self._done_ids.add(commit.summary.id)
        if self._processed_up_to == commit.sequence_number - 1:
            self._processed_up_to = commit.sequence_number
        if (latest := self._backup.latest_commit) and latest.summary.id == commit.summary.id:
            self._is_latest_deferred = self._is_periodic
            if latest.is_adopted or self._is_periodic:  # an adoption changes the order of its descendants too
                self._listed_at = self._processed_up_to = None

    def record_failure(self) -> None:
        """A failed copy may still commit, so the missing checkpoints must be listed again."""
        self._listed_at, self._processed_up_to, self._last_selected_latest = None, None, False

    def get_unreplicated_latest(self) -> Commit | None:
        latest = self.order.get_unreplicated_latest()
        return latest if latest and latest.summary.launch >= self._min_launch else None

    def _get_pending_latest(self) -> Commit | None:
        latest = self.get_unreplicated_latest()
        return latest if latest and latest.summary.id not in self._done_ids else None

    def _is_up_to_date(self) -> bool:
        """Whether every commit since the last listing is copied, and no annotation has changed retention."""
        has_pending = any(commit.summary.id not in self._done_ids for commit in self._pending_commits)
        if has_pending or self._processed_up_to != self._read_last_own_record().sequence_number:
            return False
        annotations = AnnotationView(*map(AnnotationListing, (self._source_location, self._backup.location)))
        if _exclude_guards(annotations) != _exclude_guards(self.annotations):
            return False
        self.annotations = annotations
        return True

    def _refresh_pending(self) -> None:
        """Find the retained checkpoints that only the primary holds."""
        primary, backup, record = self._source_location, self._backup.location, self._backup.last_record
        self._processed_up_to, own = None, self._read_last_own_record()
        # The listing comes after that commit was read, so that no earlier one is missed.
        heads = {primary: LogHead.from_record(own, primary.list_manifests())}
        heads[backup] = LogHead.from_record(record, backup.list_manifests())
        catalog = Catalog(primary, backup)
        copies, self.annotations = catalog.list_copies(heads), catalog.read_annotations(heads)
        history = catalog.list_summaries(heads, metrics=record.rules.best_metric is not None)
        best = retention.select_best(history, record.rules)
        # The latest is selected separately. As a priority checkpoint too, it would starve the others.
        essential_ids = {each.id for each in (*retention.get_recovery_checkpoints(history), best) if each}
        prioritized = [summary for summary in history if summary.id in essential_ids or summary.tags]
        self._priority_ids = [summary.id for summary in prioritized if summary != history[-1]]
        rules = record.rules
        if self._is_periodic and rules.is_pruning_enabled:
            rules = replace(rules, keep_last=1, keep_within=None)
        missing_ids = retention.compute_retained_ids(history, rules)
        missing_ids -= {commit.summary.id for location, commit in copies if location is backup}
        missing_ids -= find_version_1_superseded(copies, backup) - {summary.id for summary in prioritized}
        missing = [
            c for _, c in copies if c.summary.id in missing_ids and c.summary.launch >= self._min_launch
        ]
        if self._is_latest_deferred:
            missing = [commit for commit in missing if not self.order.is_newer_than_backup(commit)]
        priorities = {each: 0 if each in essential_ids else 1 for each in self._priority_ids}
        self._pending_commits = deque(sorted(missing, key=lambda c: priorities.get(c.summary.id, 2)))
        # The backup may have pruned its copy just before an annotation that retains it was written.
        readable_ids = missing_ids - self.unreadable_ids
        self._done_ids -= {each for each in readable_ids if self.annotations.get_annotations(each)}
        self._processed_up_to = own.sequence_number
        # Only a listing shows that the backup has lost a checkpoint. A long listing is made less often.
        self._next_listing_at = own.sequence_number + len(history) // primary.listing_page_size

    def _read_last_own_record(self) -> LogRecord:
        """Return this job's last record in the primary. A successor replicates its own saves."""
        primary, record = self._source_location, self._source.last_record
        while (later := primary.find_record(record.sequence_number + 1)) and later.claim == record.claim:
            record = later  # its reply was lost, and it may have allowed the previous commit to be pruned
        return record


def _exclude_guards(annotations: AnnotationView) -> list[list[Annotation]]:
    return [[a for a in listing.annotations if a.kind != GUARD_KIND] for listing in annotations.listings]
