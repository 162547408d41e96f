"""The training job's exclusive write access to a run: commits, failover, replication and pruning."""

import logging
import os
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from cloudckpt._errors import CheckpointError, FencedError, StorageError, StoreFullError
from cloudckpt._format import keys
from cloudckpt._format.envelope import encode_envelope
from cloudckpt._format.records import (
    Claimant,
    Commit,
    FailureStatistics,
    LogRecord,
    Metrics,
    RetentionRules,
    Summary,
)
from cloudckpt._repository import retention
from cloudckpt._repository.claims import JobClaims
from cloudckpt._repository.log.annotations import AnnotationListing, AnnotationView
from cloudckpt._repository.log.catalog import Catalog, LogHeads
from cloudckpt._repository.log.writer import LogWriter, UploadedCheckpoint, WriteTransaction, make_empty_claim
from cloudckpt._repository.maintenance.garbage_collection import GarbageCollector
from cloudckpt._repository.maintenance.replication import Replica, Replicator
from cloudckpt._repository.runtime import WAIT_POLL_SECONDS, PreemptionStatus

_log = logging.getLogger("cloudckpt")


def get_or_create_run_id(catalog: Catalog) -> str:
    """Return the run's id. If the run has no record, write a first one, so that all callers and jobs agree.

    Only sequence number 0 is tried. A job that wrote it first keeps it, so no job can be fenced.
    """
    if record := catalog.get_identity_record(catalog.read_heads()):
        return record.run
    primary = catalog.primary
    first = replace(make_empty_claim(primary, primary.runtime.generate_id(), 0), launch=0)
    primary.store.create(keys.format_record_key(0), encode_envelope(first))
    return primary.read_record(0).run


def inherit_failure_statistics(latest: Summary | None, launch: int) -> FailureStatistics:
    """Return the statistics that launch number `launch` starts with, given the run's `latest` checkpoint."""
    if latest is None or latest.failure_statistics is None:
        return FailureStatistics()
    if latest.final:
        return latest.failure_statistics  # the launches since then had nothing to lose
    # Every later launch ended without a save. So did that checkpoint's launch, unless it was preempted.
    crashes = max(launch - latest.launch, 1) - latest.preempted
    return replace(latest.failure_statistics, crashes=latest.failure_statistics.crashes + crashes)


class SaveTarget(NamedTuple):
    """The location of one attempt of a save, in a form that rank 0 can send to the other ranks."""

    is_backup: bool
    sequence_number: int  # of a record that the job has written there
    nonce: str  # of that record
    may_fail_over: bool  # whether to abandon the attempt if it stalls


class RunWriter:
    """A training job's write access to a run. It claims both locations, commits, replicates and prunes.

    Saves go to `target`, and one `Replicator` copies them to the other location. A failover swaps the two
    roles, until the primary has caught up (rule 12).
    """

    def __init__(
        self,
        catalog: Catalog,
        heads: LogHeads,
        rules: RetentionRules,
        preemption: PreemptionStatus,
        *,
        restored: LogHeads | None,
        rolls_back: bool,
        claimant: Claimant | None = None,
        backup_every: float = 0,
        on_backed_up: Callable[[Summary, float], None] | None = None,
    ) -> None:
        """Claim the run at `heads`. `restored` are the heads at which the job's state was read."""
        self.has_backup = catalog.backup is not None
        self._catalog, self._preemption_status, self._pid = catalog, preemption, os.getpid()
        self._clock = catalog.primary.runtime.monotonic
        self._backup_every, self._on_backed_up = backup_every, on_backed_up
        record = catalog.get_identity_record(heads)
        if record and rules.best_metric is None:  # otherwise this job would prune the best
            rules = replace(rules, best_metric=record.rules.best_metric, best_mode=record.rules.best_mode)
        # Read before the backup can be dropped from `heads`, since the job may still restore from it.
        seen_heads = restored or heads
        commits = [head.latest_commit for head in (seen_heads | heads).values() if head.latest_commit]
        self._initial_generation = max((commit.summary.generation for commit in commits), default=0)
        backup_head = seen_heads.get(catalog.backup) if catalog.backup else None
        # All launches of format version 1 together have the number 1.
        backup_commit = backup_head.latest_commit if backup_head else None
        backup_launch = max(backup_commit.effective_launch, 1) if backup_commit else 0
        needs_best = rules.best_metric or catalog.backup or (record and record.backup_best)
        reachable = _drop_unreachable_backup(catalog, heads, rules)
        candidates = catalog.list_best_candidates(reachable, rules) if needs_best else []
        self.initial_best_score = retention.compute_best_score(candidates, rules)
        best = retention.select_best(candidates, rules)

        claims = JobClaims(catalog, heads, restored, rules, best, claimant, preemption, rolls_back=rolls_back)
        claims.claim_at_start(reachable, record.run if record else None)
        self._claims, primary, backup = claims, claims.primary, claims.backup
        # The run's latest checkpoint when this job began, and now.
        self.initial_latest = self._latest = claims.initial_latest.summary if claims.initial_latest else None
        self._initial_launch_number = max(self._latest.launch if self._latest else 0, backup_launch)
        # `target` differs from `_preferred_target` only while a failed save is attempted again.
        self.target = self._preferred_target = primary if primary.is_claimed or not backup else backup
        self._failures: list[tuple[Replica, StorageError]] = []  # of the current save
        self._target_lock = threading.RLock()  # DCP saves on its own thread, while another may flush
        self._is_fenced_in_target = False
        self._inherited_statistics = inherit_failure_statistics(self.initial_latest, self._launch_number)
        self._claimed_at = self._clock()
        self._failed_wait_generation: int | None = None  # at which a wait for the backup last failed
        self._replicator = self._create_replicator() if backup else None
        if self._replicator:
            if self._replicator.destination.is_claimed:
                with suppress(StorageError):  # the replication thread tries again
                    self._replicator.open_queue()
            self._replicator.request_replication()
        if self.target.is_backup:
            _log.warning(
                "The primary is down, so this job saves to the backup %s until it returns.",
                self.target.location.uri,
            )
        head = reachable.get(catalog.primary)
        if primary.is_claimed and head and head.sequence_number >= 0 and head.is_intact:
            primary.pruner.request_pruning()  # the first save may need the space of a killed save
            primary.pruner.may_have_garbage = True  # the killed job's requests may still be arriving

    def _create_replicator(self, min_launch: int | None = None) -> Replicator:
        claims, to_backup = self._claims, not self.target.is_backup
        assert claims.backup is not None
        if min_launch is None:
            min_launch = 0 if to_backup else self._launch_number
        return Replicator(
            self.target,
            claims.backup if to_backup else claims.primary,
            self._preemption_status,
            self._latest,
            self._backup_every if to_backup else 0,
            claims.claim_after_outage,
            self._on_backed_up if to_backup else None,
            min_launch,
        )

    @property
    def _claimed_replicas(self) -> list[Replica]:
        return [each for each in (self._claims.primary, self._claims.backup) if each and each.is_claimed]

    @property
    def _launch_number(self) -> int:
        """The launch number of this job's checkpoints.

        Until it has claimed its backup, a job uses the highest number that it found. With a new number, a
        stale disk could supersede work in the backup that the job has never seen.
        """
        numbering = self._claims.backup or self._claims.primary
        return numbering.writer.last_record.launch if numbering.is_claimed else self._initial_launch_number

    @property
    def last_record(self) -> LogRecord:
        """This job's newest record in the log of `target`."""
        return self.target.writer.last_record

    @property
    def save_target(self) -> SaveTarget:
        # After both locations have failed, the last attempt waits as a job without a backup does.
        may_fail_over = len(self._claimed_replicas) == 2 and len(self._failed_replicas) < 2
        record = self.last_record
        return SaveTarget(self.target.is_backup, record.sequence_number, record.nonce, may_fail_over)

    @property
    def _failed_replicas(self) -> list[Replica]:
        return [replica for replica, error in self._failures if not isinstance(error, StoreFullError)]

    @property
    def failure_statistics(self) -> FailureStatistics:
        """The run's statistics up to now."""
        inherited = self._inherited_statistics
        return replace(inherited, uptime=inherited.uptime + self._clock() - self._claimed_at)

    @property
    def backup_lag(self) -> int:
        replicator = self._replicator
        return replicator.lag if replicator and replicator.destination.is_backup else 0

    @property
    def replication_seconds(self) -> float:
        """The time that replicating the latest checkpoint took, or 0 if it is unknown or not needed."""
        return self._replicator.replication_seconds if self._replicator and not self.target.is_backup else 0.0

    @property
    def has_committed(self) -> bool:
        return self._latest is not self.initial_latest or self._claims.primary.has_own_save

    @property
    def is_latest_only_in_backup(self) -> bool:
        """Whether only the backup holds the run's latest checkpoint."""
        primary, latest = self._claims.primary, self._latest
        if latest is None or not primary.is_claimed:
            return latest is not None
        if self.has_committed:
            return primary.writer.generation < latest.generation and self._preferred_target.is_backup
        commit = primary.writer.latest_commit
        return commit is None or commit.summary.id != latest.id

    @property
    def is_fenced(self) -> bool:
        """Whether the job is fenced in the location that it replicates to, which stops it too."""
        return bool(self._replicator and isinstance(self._replicator.destination.last_error, FencedError))

    def require_not_fenced(self) -> None:
        if self._replicator:
            self._replicator.require_not_fenced()

    def read_late_metrics(self) -> list[Metrics]:
        """Return the late metrics of each checkpoint that has some, or none if the store is slow or fails."""
        with self.target.location.try_with_timeout() as location:
            other_listings = self._replicator.destination.cached_listings if self._replicator else ()
            return [
                *AnnotationView(AnnotationListing(location), *other_listings).read_late_metrics().values()
            ]
        return []

    def record_save_cost(self, seconds: float) -> None:
        """Record the cost of a save, which later checkpoints pass on to the next launch."""
        self._inherited_statistics = replace(self._inherited_statistics, save_cost=seconds)

    def begin_save(self) -> None:
        """Select the target of a new save. That is the primary again once it has caught up."""
        with self._target_lock:
            self._failures = []
            self._select_target()

    def prepare_retry(self, error: StorageError | FencedError) -> bool:
        """Return whether to attempt the save again, at the new `target`. The attempt needs a new id.

        If both locations have failed, this raises the primary's error, which decides what the job does next.
        """
        if isinstance(error, FencedError):
            self._is_fenced_in_target = True
            raise error
        failed, primary = self.target, self._claims.primary
        self._failures.append((failed, error))
        is_full = isinstance(error, StoreFullError)
        if is_full and len(self._failures) == len(self._failed_replicas) + 1:
            return True  # once, after `reclaim_space`
        # A primary that is full or denies access has no outage. Such a backup must not block the primary.
        is_outage = (error.transient or failed.is_backup) and not self._is_fenced_in_target
        attempt_limit = 3 if self._preemption_status.is_requested else 2
        others = [replica for replica in self._claimed_replicas if replica is not failed]
        with self._target_lock:
            if is_outage and others and len(self._failed_replicas) < attempt_limit:
                _log.warning("The save is tried again in %s. %s", others[0].location.uri, error)
                self._set_target(others[0])
                return True
            self._set_target(self._preferred_target)
        primary_errors = [each for replica, each in self._failures if replica is primary]
        self._failures = []  # their tracebacks reference the state
        if failed.is_backup and primary_errors:
            _log.warning("The save has failed in the backup too: %s", error)
            raise primary_errors[-1]
        return False

    def _select_target(self) -> None:
        replicator, primary = self._replicator, self._claims.primary
        is_reversed = self.target.is_backup and self._preferred_target.is_backup
        if replicator and is_reversed and replicator.is_caught_up:
            _log.warning("The primary %s has caught up, so saves go there again.", primary.location.uri)
            self._preferred_target = primary
        self._set_target(self._preferred_target)

    def _set_target(self, target: Replica, min_launch: int | None = None) -> None:
        """Reverse the replication, unless `target` is the target already."""
        if self._replicator and target is not self.target:
            self._replicator.cancel()  # a writer is used by one thread at a time
            self.require_not_fenced()
            self.target, target.last_error = target, None
            self._replicator = self._create_replicator(min_launch)
            self._catalog.is_primary_down = target.is_backup
            if target is self._preferred_target:
                self._replicator.request_replication()

    @contextmanager
    def begin_transaction(self) -> Iterator[WriteTransaction]:
        self.require_not_fenced()
        with self._target_lock:
            target = self.target
            timeout = target.location.cancel_if_stalled() if self.save_target.may_fail_over else nullcontext()
            try:
                with timeout, target.writer.begin_transaction() as transaction:
                    yield transaction
            except BaseException:
                target.pruner.may_have_garbage = True
                raise

    def commit(self, uploaded: UploadedCheckpoint) -> Commit:
        """Commit as the run's latest checkpoint, and fill in the launch and generation of its summary."""
        self.require_not_fenced()
        generations = [replica.writer.highest_generation for replica in self._claimed_replicas]
        summary = replace(
            uploaded.summary,
            launch=self._launch_number,
            generation=max(self._initial_generation, *generations) + 1,
            claimant=self.last_record.claimant,
            failure_statistics=self.failure_statistics,
        )
        commit = self.target.writer.commit(uploaded._replace(summary=summary))
        self._latest, self._preferred_target, self._failures = commit.summary, self.target, []
        if self.target.is_backup and self._on_backed_up:
            self._on_backed_up(commit.summary, 0)
        if self._replicator:
            self._replicator.request_replication()
        self.target.pruner.request_pruning()
        return commit

    def reclaim_space(self, pinned_ids: Container[str]) -> None:
        """Prune the full target now, by this job's rules. Checkpoints in `pinned_ids` are retained."""
        collector = GarbageCollector(self.target.location)
        other_listings = self.target.pruner.fetch_other_listings()
        plan = collector.plan_deletions(self.last_record.rules, pinned_ids, other_listings)
        if self._replicator:
            # If a copy were interrupted whenever space is needed, none might ever finish.
            self._replicator.wait_for_copies({commit.summary.id for commit in plan.pruned})
        collector.execute_plan(plan)

    def flush(self) -> Iterator[None]:
        """Finish replication and then pruning, yielding periodically. Raise if the backup is still behind.

        After a preemption signal, this waits only for the latest, the last finite and the best checkpoint.
        """
        if os.getpid() != self._pid:
            return  # a forked child has none of the threads that it would wait for
        try:
            yield from self._flush_replication()
        except CheckpointError:
            self._failed_wait_generation = self.target.writer.generation
            raise
        for replica in [self.target] if self.target.is_backup else self._claimed_replicas:
            replica.pruner.request_deferred_pruning()
            while not self._preemption_status.is_requested and not replica.pruner.wait(WAIT_POLL_SECONDS):
                yield

    def _flush_replication(self) -> Iterator[None]:
        """A primary that is down fails no wait, since the backup has the latest checkpoint."""
        if self._replicator is None:
            return
        with self._target_lock:
            if launch := self._find_unfinished_failover():
                assert self._claims.backup is not None
                self._set_target(self._claims.backup, launch)
        if self.target.is_backup:
            yield from self._replicator.wait_while_progressing()
        with self._target_lock:
            self._select_target()
        if not self.target.is_backup:
            yield from self._replicator.flush()
            return
        primary, error = self._claims.primary, self._claims.primary.last_error
        if error and not (isinstance(error, StorageError) and error.transient):
            raise error
        _log.warning(
            "The latest checkpoint, %s, is in the backup %s. The primary %s has not caught up, and the "
            "backup may lack earlier checkpoints. A relaunch reads both.",
            *(self._latest, self.target.location.uri, primary.location.uri),
        )

    def _find_unfinished_failover(self) -> int | None:
        """Return the launch whose last saves the primary lacks, if this job has saved nothing newer there.

        Otherwise, a reader of the primary would get an old checkpoint of a finished run forever.
        """
        if self.has_committed or len(self._claimed_replicas) < 2 or self._preemption_status.is_requested:
            return None
        stale, latest = (replica.writer.latest_commit for replica in self._claimed_replicas)
        if not (stale and latest and latest.summary == self._latest and latest.sort_key > stale.sort_key):
            return None
        return None if latest.is_adopted or stale.summary.id == latest.summary.id else latest.summary.launch

    def wait(self) -> None:
        for _ in self.flush():
            pass

    def wait_or_warn(self) -> None:
        """`wait` for an exiting job: it logs a failure, and skips a wait that has just failed."""
        try:
            if self._failed_wait_generation != self.target.writer.generation:
                self.wait()
        except CheckpointError as error:
            _log.warning("%s", error)

    def close(self) -> None:
        """Start no more replication."""
        if self._replicator and os.getpid() == self._pid:
            self._replicator.close()


def _drop_unreachable_backup(catalog: Catalog, heads: LogHeads, rules: RetentionRules) -> LogHeads:
    """Cache the backup's records and annotations. If that fails, return `heads` without the backup."""
    if catalog.backup and catalog.backup in heads:
        try:
            with catalog.limit_backup_wait():
                catalog.list_best_candidates({catalog.backup: heads[catalog.backup]}, rules)
        except StorageError as error:
            heads = {location: head for location, head in heads.items() if location is catalog.primary}
            catalog.handle_unreachable(catalog.backup, error, heads)
    return heads


class SaveCoordinator:
    """Runs the phases of `write_checkpoint` in one process. A subclass makes each phase a collective."""

    def run_begin(self, begin: Callable[[], WriteTransaction], cleanup: ExitStack) -> WriteTransaction:
        """Call `begin` on the rank that has the writer, and return the transaction on every rank."""
        return begin()

    def run_commit(
        self, upload: Callable[[], Any], commit: Callable[[UploadedCheckpoint], Summary]
    ) -> Summary:
        """Call `upload` on every rank, then `commit` with the merged results on the rank with the writer."""
        return commit(upload())


def write_checkpoint(
    writer: RunWriter | LogWriter | None,
    upload: Callable[[WriteTransaction], object],
    coordinator: SaveCoordinator | None = None,
) -> Summary:
    """Begin a transaction, `upload` under it, and commit. Return the committed summary.

    Without a `coordinator`, `upload` must return an `UploadedCheckpoint`. With one, every rank calls this,
    and `writer` is None except on rank 0.
    """
    coordinator = coordinator or SaveCoordinator()

    def begin() -> WriteTransaction:
        assert writer is not None
        return stack.enter_context(writer.begin_transaction())

    def commit(uploaded: UploadedCheckpoint) -> Summary:
        assert writer is not None
        return writer.commit(uploaded).summary

    with ExitStack() as stack:
        transaction = coordinator.run_begin(begin, stack)
        return coordinator.run_commit(lambda: upload(transaction), commit)
