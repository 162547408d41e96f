"""A job's claims on its primary and its backup (rules 2 and 13). Either may come after an outage."""

import logging

from cloudckpt._errors import FencedError, StorageError, StoreFullError
from cloudckpt._format.records import Claimant, Commit, LogRecord, RetentionRules, Summary
from cloudckpt._repository.log.catalog import Catalog, LogHeads, make_same_location_error
from cloudckpt._repository.log.location import Location, LogHead
from cloudckpt._repository.log.ordering import CommitSequence, is_backup_ahead
from cloudckpt._repository.log.writer import LogWriter, make_fenced_error
from cloudckpt._repository.maintenance.garbage_collection import BackgroundPruner, GarbageCollector
from cloudckpt._repository.maintenance.replication import Replica
from cloudckpt._repository.runtime import PreemptionStatus

_log = logging.getLogger("cloudckpt")


class JobClaims:
    """Claims the locations of `catalog`, which gives `primary` and `backup` their writers and pruners."""

    def __init__(
        self,
        catalog: Catalog,
        heads: LogHeads,
        restored: LogHeads | None,
        rules: RetentionRules,
        best: Summary | None,
        claimant: Claimant | None,
        preemption: PreemptionStatus,
        *,
        rolls_back: bool,
    ) -> None:
        """`restored` are the heads at which the job's state was read, and `best` is the run's best."""
        self._catalog, self._restored, self._seen_heads = catalog, restored or {}, restored or heads
        self._rules, self._best, self._claimant, self._preemption_status = rules, best, claimant, preemption
        self._rolls_back = rolls_back
        self.primary = Replica(catalog.primary, preemption, is_backup=False)
        self.backup = Replica(catalog.backup, preemption, is_backup=True) if catalog.backup else None
        self.initial_latest = self._find_latest(self._seen_heads)  # the run's, when this job began
        # A job that saves only on preemption never prunes after a commit. So the next launch prunes at its
        # start, if it has the rules of that commit and needs no old checkpoint.
        self._trusted = not rolls_back and any(_has_saved_under(rules, h.record) for h in heads.values())

    def claim_at_start(self, heads: LogHeads, run_id: str | None) -> None:
        """Claim the primary, and then the backup. One of them may be left for `claim_after_outage`."""
        catalog, primary, backup = self._catalog, self._catalog.primary, self._catalog.backup
        # A state that was restored without one location may be older than any claim there.
        usable = {location: head for location, head in heads.items() if location in self._seen_heads}
        if self.backup and backup in heads:
            self.backup.cached_listings = list(catalog.read_annotations(heads).listings[-1:])
        if not usable:
            raise StorageError(
                f"{next(iter(self._seen_heads)).uri} was the only location that answered at the restore, and "
                "it is down now. Try again once it is back, or relaunch.",
                transient=True,
            )
        if primary in usable:
            try:
                with catalog.limit_primary_wait():
                    self._claim_primary_at_start(heads[primary], run_id)
            except StorageError as error:
                if backup not in usable:
                    raise
                catalog.handle_unreachable(primary, error, heads)
        if self.backup and backup in usable:
            try:
                with catalog.limit_backup_wait():
                    self._claim_backup_at_start(self.backup)
            except StorageError as error:
                if not (self.primary.is_claimed and self.primary.writer.latest_commit):
                    raise
                _log.warning("Going on without the backup for now: %s", error)

    def _claim_primary_at_start(self, head: LogHead, run_id: str | None) -> None:
        location = self._catalog.primary
        try:
            writer = self._create_primary_writer(head, run_id, self._get_restored_at(location))
        except StoreFullError:
            rules = RetentionRules() if self._rolls_back else self._rules
            GarbageCollector(location).collect(rules, self.backup.cached_listings if self.backup else [])
            writer = self._create_primary_writer(head, run_id, self._get_restored_at(location))
        if writer.latest_commit != self._seen_heads[location].latest_commit:
            # The previous job committed once more before it was fenced.
            self.initial_latest = self._find_latest(self._seen_heads | {location: writer.head})
        self._attach_writer(self.primary, writer)

    def _claim_backup_at_start(self, backup: Replica) -> None:
        head, restored_at = backup.location.read_head(), self._get_restored_at(backup.location)
        primary_claim = self.primary.writer.last_record if self.primary.is_claimed else None
        if head.record and primary_claim and head.record.nonce == primary_claim.nonce:
            raise make_same_location_error(self.primary.location)
        writer = self._create_backup_writer(backup, head, primary_claim or head.record, restored_at)
        self._attach_writer(backup, writer)

    def claim_after_outage(self) -> None:
        """Claim the location that was unreachable at the start, without fencing a job that started later."""
        assert self.backup is not None
        late, claimed = (
            (self.backup, self.primary) if self.primary.is_claimed else (self.primary, self.backup)
        )
        head, own = late.location.read_head(), claimed.writer.last_record
        claimed.require_newest_claim()
        seen_at = self._seen_heads.get(late.location, head).sequence_number
        reject_unseen = self._reject_unseen_commits if late.is_backup else self._reject_later_launch
        if head.record and head.record.run == own.run:
            reject_unseen(head)
        if late.is_backup:
            writer = self._create_backup_writer(late, head, own, seen_at)
        else:
            writer = self._create_primary_writer(head, own.run, seen_at)
        if writer.latest_commit != head.latest_commit:  # the previous job has committed once more
            reject_unseen(writer.head)
        if not late.is_backup:
            self._warn_if_superseded(writer.latest_commit)
        self._attach_writer(late, writer)

    def _reject_unseen_commits(self, head: LogHead) -> None:
        """Raise if the backup, at `head`, has later work than this job started from."""
        assert self.backup is not None
        primary, backup = self.primary.location, self.backup.location
        initial = [self.initial_latest] if self.initial_latest else []
        seen = CommitSequence(primary, self.primary.writer.last_record.sequence_number, initial)
        if is_backup_ahead(seen, CommitSequence.from_head(backup, head)):
            raise FencedError(
                f"Another job has taken this run further than {primary.uri} had it when this one started. "
                f"Relaunch, to resume from the newest checkpoint there or in {backup.uri}."
            )

    def _reject_later_launch(self, head: LogHead) -> None:
        """Raise if the primary, at `head`, belongs to a later launch than this job's (rule 13)."""
        assert self.backup is not None and head.record is not None
        own, other = self.backup.writer.last_record, head.record
        # A launch that could not reach the backup has no number, so only the clock orders it.
        started_later = own.claimant and other.claimant and other.claimant.time > own.claimant.time
        if other.launch >= own.launch or started_later:
            raise make_fenced_error(self.primary.location)

    def _warn_if_superseded(self, latest: Commit | None) -> None:
        """Warn if the `latest` commit of a primary that is back is newer than the job's initial state."""
        initial = self.initial_latest
        if latest and initial and latest.summary.sort_key > initial.summary.sort_key:
            _log.warning(
                "The primary %s is back. Its checkpoint %s had not reached the backup, and is superseded by "
                'the saves of this launch. To go on from it instead, set resume="%s" before it is pruned.',
                *(self.primary.location.uri, latest.summary, latest.summary.id),
            )

    def _find_latest(self, heads: LogHeads) -> Commit | None:
        return next(iter(self._catalog.get_latest_commits(heads).values()), None)

    def _get_restored_at(self, location: Location) -> int | None:
        return self._restored[location].sequence_number if location in self._restored else None

    def _create_primary_writer(self, head: LogHead, run_id: str | None, restored_at: int | None) -> LogWriter:
        location, best = self._catalog.primary, self._best
        if best and best.id in {commit.summary.id for commit in location.read_history(head).commits}:
            best = None  # the claim names the best only if the primary lacks it
        return LogWriter(
            location,
            head,
            run_id,
            self._rules,
            restored_at,
            has_backup=self.backup is not None,
            backup_best=best,
            claimant=self._claimant,
            link=self._catalog.create_link(),
        )

    def _create_backup_writer(
        self, backup: Replica, head: LogHead, known: LogRecord | None, restored_at: int | None
    ) -> LogWriter:
        """`known` is the job's claim on the primary, or else the backup's own last record."""
        run_id = known.run if known else None
        return LogWriter(
            backup.location,
            head,
            run_id,
            self._rules,
            restored_at,
            backup_of=known,
            claimant=self._claimant,
            link=self._catalog.create_link(),
        )

    def _attach_writer(self, replica: Replica, writer: LogWriter) -> None:
        location, other = writer.location, self.primary if replica.is_backup else self.backup
        # Cancelling a save or a copy must cancel neither the job's reads nor pruning, and vice versa.
        writer.location = location.fork() if other else location
        replica.pruner = BackgroundPruner(writer, self._preemption_status, trusted=self._trusted)
        if other:
            writer.location = location.fork()
            replica.pruner.fetch_other_listings = other.fetch_annotations
        replica.location, replica.writer, replica.is_claimed = writer.location, writer, True


def _has_saved_under(rules: RetentionRules, record: LogRecord | None) -> bool:
    """Whether the job that wrote `record` had these `rules`, and has committed a save of its own."""
    if record is None or (commit := record.latest_commit) is None or record.rules != rules:
        return False
    return commit.sequence_number > record.claim and commit.summary.launch == record.launch
