"""Replicating a job's checkpoints from the location that it saves to, to its other location."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cloudckpt._errors import (
    CheckpointError,
    CorruptionError,
    FencedError,
    Interrupted,
    StorageError,
    StoreFullError,
)
from cloudckpt._format.records import Commit, RetentionRules, Summary
from cloudckpt._repository.log.annotations import AnnotationListing, AnnotationView
from cloudckpt._repository.log.location import SHORT_TIMEOUT_SECONDS, Location, ProgressMonitor
from cloudckpt._repository.log.writer import LogWriter, make_fenced_error
from cloudckpt._repository.maintenance.copy import copy_checkpoint
from cloudckpt._repository.maintenance.garbage_collection import BackgroundPruner, GarbageCollector
from cloudckpt._repository.maintenance.replication_queue import ReplicationQueue
from cloudckpt._repository.runtime import WAIT_POLL_SECONDS, BackgroundTask, PreemptionStatus
from cloudckpt._repository.transfer.reader import CheckpointReader

_log = logging.getLogger("cloudckpt")
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 60
_WARNING_INTERVAL_SECONDS = 600


class Replica:
    """A job's primary or backup. `writer` and `pruner` exist once the job has claimed it."""

    writer: LogWriter
    pruner: BackgroundPruner

    def __init__(self, location: Location, preemption: PreemptionStatus, *, is_backup: bool) -> None:
        self.location, self._preemption_status, self.is_backup = location, preemption, is_backup
        self.is_claimed = False
        self.last_error: CheckpointError | None = None  # of a replication to it
        self.cached_listings: list[AnnotationListing] = []  # its annotations, once they have been listed

    @property
    def has_own_save(self) -> bool:
        """Whether the latest commit here is a save of this job, and not a copy of an earlier job's."""
        if not (self.is_claimed and self.writer.has_committed and (commit := self.writer.latest_commit)):
            return False
        return commit.summary.claimant == self.writer.last_record.claimant

    def fetch_annotations(self) -> list[AnnotationListing]:
        """List the annotations, or use the cache if it is unreachable. Guards protect newer ones."""
        if self.is_claimed and not self.last_error and not self._preemption_status.is_requested:
            with self.location.try_with_timeout() as location:
                self.cache_listing(AnnotationListing(location))
        return self.cached_listings

    def cache_listing(self, listing: AnnotationListing) -> None:
        if self.writer.last_record.rules.best_metric:
            AnnotationView(listing).read_late_metrics()  # cache them, so that no reader waits for the store
        self.cached_listings = [listing]

    def require_newest_claim(self) -> None:
        """Raise FencedError if the log has a later claim than this job's."""
        last = self.location.read_head().record
        if last is not None and last.claim > self.writer.last_record.claim:
            raise make_fenced_error(self.location)


class Replicator:
    """Copies a job's checkpoints from `source` on a background thread, and retries through any outage.

    The `destination` is the backup or, after a failover, the primary. That gets one launch's saves only.
    """

    def __init__(
        self,
        source: Replica,
        destination: Replica,
        preemption: PreemptionStatus,
        initial_latest: Summary | None,
        interval: float,
        claim_destination: Callable[[], None],
        on_replicated: Callable[[Summary, float], None] | None,
        min_launch: int,
    ) -> None:
        """`initial_latest` is the run's latest now. Copies of the latest begin `interval` seconds apart.

        Saves of launches before `min_launch` are not copied.
        """
        self._min_launch = min_launch
        self.source, self.destination, self._preemption_status = source, destination, preemption
        self.replication_seconds = 0.0  # of the last copy that became the destination's latest
        self._initial_latest, self._initial_generation = initial_latest, source.writer.generation
        self._claim_destination, self._on_replicated = claim_destination, on_replicated
        self._source_location = source.location.fork()  # its timeout must not cancel a save
        self._queue: ReplicationQueue | None = None
        self._interval, self._next_copy_at = interval, -math.inf
        self._complete_at: int | None = None  # the source's sequence number as the last complete pass began
        self._closed = self._cancelled = self._is_flushing = self._warned_too_slow = False
        self._clock = source.location.runtime.monotonic
        self._task = BackgroundTask(source.location.runtime, "backup", self._replicate_with_retries)

    def open_queue(self) -> ReplicationQueue:
        """Return the queue. The first call may read both logs, and needs a claimed destination."""
        if self._queue is None:
            source, destination = self.source.writer, self.destination.writer
            self._queue = ReplicationQueue(
                source, self._source_location, destination, self._preemption_status, self._min_launch
            )
        return self._queue

    @property
    def lag(self) -> int:
        """How many checkpoints the destination lacks, as far as that is known."""
        return max(self._commit_lag, self._queue.pending_count if self._queue else 0)

    @property
    def is_caught_up(self) -> bool:
        """Whether a pass that began after the source's last commit has left nothing to copy."""
        return self._complete_at == self.source.writer.last_record.sequence_number

    @property
    def _commit_lag(self) -> int:
        """How many checkpoints the source has committed since the destination's latest."""
        latest = self.source.writer.latest_commit
        copied = self.destination.writer.latest_commit if self.destination.is_claimed else None
        if latest is None or (copied and copied.summary.id == latest.summary.id):
            return 0
        if self._queue and not self._queue.get_unreplicated_latest():
            return 0
        behind = copied.summary.generation if copied else 0
        if copied and self._initial_latest and copied.summary.id == self._initial_latest.id:
            behind = max(behind, self._initial_generation)  # saves that were superseded do not count
        return max(1, latest.summary.generation - behind)

    def request_replication(self) -> None:
        if self._interval and self._preemption_status.is_requested:
            self._task.interrupt_sleep()
        self._task.request_run()

    def require_not_fenced(self) -> None:
        if isinstance(self.destination.last_error, FencedError):
            raise self.destination.last_error

    @contextmanager
    def _replicate_now(self) -> Iterator[None]:
        """Start a pass that waits for neither `interval` nor a backoff, and copies all that is retained."""
        self._is_flushing = True
        try:
            self._task.interrupt_sleep()
            self._task.request_run()
            yield
        finally:
            self._is_flushing = False

    def flush(self) -> Iterator[None]:
        """Wait up to `backup_wait`, yielding periodically. Raise if the backup still lacks a checkpoint."""
        backup, preemption = self.destination, self._preemption_status
        uri, limit = backup.location.uri, backup.location.tuning.backup_wait
        self.require_not_fenced()
        if backup.last_error and not backup.is_claimed and not self.lag:
            return  # it is unreachable, and there is nothing to copy
        with self._replicate_now():
            start_time = signal_time = self._clock()
            old_error, poll_seconds = backup.last_error, min(WAIT_POLL_SECONDS, limit)
            while not (done := self._task.wait(poll_seconds)) and self._clock() - start_time < limit:
                # After a preemption signal, only a needed copy that is not failing exceeds the retry limit.
                is_copying = backup.is_claimed and self.lag and backup.last_error in (None, old_error)
                if not preemption.is_requested:
                    signal_time, old_error = self._clock(), backup.last_error
                elif not is_copying and self._clock() - signal_time > preemption.get_retry_limit():
                    break
                else:
                    self._task.interrupt_sleep()  # there is no time for a long backoff
                yield
        self.require_not_fenced()
        if lag := self.lag:
            behind = f"The backup {uri} is {lag} checkpoint(s) behind"
            if done and backup.last_error is None:
                raise CorruptionError(f"{behind}: the latest is corrupted in the primary. Save again.")
            timeout = f"Copying did not end within backup_wait ({limit:g} s) or the grace period."
            message = f"{behind}. They are only in {self.source.location.uri}, and a relaunch catches up."
            raise StorageError(f"{message} {backup.last_error or timeout}", transient=not done)
        if not done or backup.last_error:
            _log.warning("The backup %s has the latest checkpoint, but may lack others.", uri)

    def wait_while_progressing(self) -> Iterator[None]:
        """Wait, yielding periodically, until the copies end, fail or stall, or the job is preempted."""
        destination = self.destination
        deadline = self._clock() + destination.location.tuning.backup_wait
        errors = {None, destination.last_error}
        max_error_count = len(errors) + 1  # one more may be from an attempt that began before this wait
        monitor = ProgressMonitor(self._source_location, destination.location)
        with self._replicate_now():
            while not (self._preemption_status.is_requested or self._task.wait(WAIT_POLL_SECONDS / 5)):
                errors.add(destination.last_error)
                is_stalled = monitor.measure_idle_seconds() > SHORT_TIMEOUT_SECONDS
                if is_stalled or len(errors) > max_error_count or self._clock() > deadline:
                    return
                yield

    def wait_for_copies(self, checkpoint_ids: set[str]) -> None:
        """Wait until none of `checkpoint_ids` is being read, up to `backup_wait` or a preemption signal."""
        deadline = self._clock() + self.source.location.tuning.backup_wait
        pinned_ids, preemption = self.source.pruner.pinned_ids, self._preemption_status
        while checkpoint_ids & pinned_ids and not preemption.is_requested and self._clock() < deadline:
            self._task.wait(WAIT_POLL_SECONDS / 10)

    def close(self) -> None:
        """Start no more copies."""
        self._closed = True
        self._task.interrupt_sleep()

    def cancel(self) -> None:
        """Cancel the requests in flight and wait for the thread, which frees the destination's writer."""
        self._cancelled = True
        self.close()
        while not self._task.wait(WAIT_POLL_SECONDS):
            pass

    # The remaining methods run on the replication thread.

    def _raise_if_cancelled(self, seconds: float) -> None:
        if self._cancelled:
            raise Interrupted("The job has changed the location that it saves to.")

    def _replicate_with_retries(self) -> None:
        """Retry until the destination has caught up. A permanent error is retried after the next commit."""
        backoff, warned_at, destination = _INITIAL_BACKOFF_SECONDS, None, self.destination
        while not self._closed and not isinstance(destination.last_error, FencedError):
            is_periodic = bool(self._interval) and not (
                self._is_flushing or self._preemption_status.is_requested
            )
            if is_periodic and (delay := self._next_copy_at - self._clock()) > 0:
                if self._task.runs_inline:
                    return
                self._task.sleep(min(delay, _MAX_BACKOFF_SECONDS))
                continue
            try:
                self._run_pass(is_periodic)
            except Interrupted:
                self._task.sleep(WAIT_POLL_SECONDS / 10)
            except CheckpointError as error:
                destination.last_error = error
                if warned_at is None or self._clock() - warned_at > _WARNING_INTERVAL_SECONDS:
                    warned_at, role = self._clock(), "backup" if destination.is_backup else "primary"
                    _log.warning("The %s is falling behind: %s", role, error)
                if self._task.runs_inline or not (isinstance(error, StorageError) and error.transient):
                    return
                interrupted = self._task.sleep(backoff)
                backoff = _INITIAL_BACKOFF_SECONDS if interrupted else min(2 * backoff, _MAX_BACKOFF_SECONDS)
            else:
                destination.last_error = None
                return

    def _run_pass(self, is_periodic: bool) -> None:
        if not self.destination.is_claimed:
            self._claim_destination()
        sequence_number = self.source.writer.last_record.sequence_number
        with (
            self.source.location.store.cancel_when(self._raise_if_cancelled),
            self.destination.location.store.cancel_when(self._raise_if_cancelled),
            self._source_location.store.cancel_when(self._raise_if_cancelled),
            self._source_location.cancel_if_stalled(),
        ):
            self.destination.writer.resolve_pending_commit()
            self.open_queue().begin_pass(periodic=is_periodic)
            self._replicate_pending(self.open_queue())
        self._complete_at = sequence_number

    def _replicate_pending(self, queue: ReplicationQueue) -> None:
        while not self._closed and (commit := queue.select_next()):
            older = not queue.order.is_newer_than_backup(commit)
            try:
                self._replicate_commit(queue, commit, older)
            except BaseException as error:
                self.destination.pruner.may_have_garbage = True
                queue.record_failure()
                if not (isinstance(error, StoreFullError) and self._reclaim_space()):
                    raise
                self.destination.writer.resolve_pending_commit()
            if not older:  # pruning after each older copy would make catching up quadratic
                self._request_pruning()
        self._request_pruning()
        if not self._closed:
            self._sync_annotations(queue.annotations)
        if self._commit_lag:  # a newer job may have pruned what was left to copy
            self.source.require_newest_claim()

    def _replicate_commit(self, queue: ReplicationQueue, commit: Commit, older: bool) -> None:
        source, destination = self._source_location, self.destination
        summary, start_time = commit.summary, self._clock()

        def check_cancelled(seconds: float) -> None:
            if queue.is_cancelled(commit):
                raise Interrupted(f"A preemption leaves no time to copy {summary}.")

        self.source.pruner.pinned_ids.add(summary.id)
        try:
            with destination.location.store.cancel_when(check_cancelled):
                reader = CheckpointReader.open(source, commit)
                copy_checkpoint(reader, destination.writer, commit, queue.annotations, older=older)
        except CorruptionError as error:
            queue.unreadable_ids.add(summary.id)
            destination.pruner.may_have_garbage = True
            if not source.was_pruned(commit):
                _log.warning("Checkpoint %s is corrupted and has no backup: %s.", summary, error)
        else:
            message = "Backed up %s to %s." if destination.is_backup else "Copied %s to %s."
            _log.info(message, summary, destination.location.uri)
            destination.last_error = None
            if self._on_replicated:
                self._on_replicated(summary, self._clock() - start_time)
            if not older:
                self.replication_seconds = self._clock() - start_time
                self._next_copy_at = start_time + self._interval
                self._warn_if_too_slow()
        finally:
            self.source.pruner.pinned_ids.discard(summary.id)
        queue.record_completion(commit)

    @property
    def _may_prune(self) -> bool:
        """Until its first commit, a job may still need an old checkpoint to roll back to."""
        return self.source.has_own_save or self.source.pruner.may_prune_before_commit

    def _request_pruning(self) -> None:
        if self._may_prune:
            self.destination.pruner.request_pruning()
            self.source.pruner.request_pruning()  # for checkpoints that were pinned while they were copied

    def _sync_annotations(self, annotations: AnnotationView) -> None:
        source, destination = annotations.listings
        self.destination.cache_listing(destination)
        annotations.replicate_to(destination)
        with suppress(StoreFullError):  # a full source is not a failure of the destination
            annotations.replicate_to(source)

    def _reclaim_space(self) -> bool:
        """Prune the full destination now. Return False if that frees nothing."""
        rules = self.source.writer.last_record.rules if self._may_prune else RetentionRules()
        collector = GarbageCollector(self.destination.location)
        return bool(collector.collect(rules, [AnnotationListing(self._source_location)]).garbage)

    def _warn_if_too_slow(self) -> None:
        is_slow = self._commit_lag > 1 and self.replication_seconds >= self._interval
        if is_slow and self.destination.is_backup and not self._warned_too_slow:
            self._warned_too_slow = True
            _log.warning(
                "The backup %s cannot keep up: a copy took %.1f s, and %d saves came meanwhile. It gets the "
                "latest and the best, and the others once there is time. Save less often to close the gap.",
                *(self.destination.location.uri, self.replication_seconds, self._commit_lag),
            )
