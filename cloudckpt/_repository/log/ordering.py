"""Ordering the histories of two locations (rules 8 and 9). `Commit.sort_key` orders only one location.

A job may replicate a checkpoint that has an earlier launch's number: one that it resumed from, or one that it
saved while the backup was unreachable. The job thereby adopts it, so it supersedes whatever the launches in
between have left on other disks. Format version 1 has no launch numbers, so there the creation time decides.
"""

import bisect
import heapq
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cloudckpt._format.records import Commit, Summary
from cloudckpt._repository.log.location import Location, LogHead
from cloudckpt._repository.log.writer import LogWriter

type CheckpointCopy = tuple[Location, Commit]


@dataclass(frozen=True)
class CommitSequence:
    """Some commits of one location, oldest first, and the end of its log when they were read."""

    location: Location
    last_sequence_number: int
    commits: Sequence[Commit] = ()

    @classmethod
    def from_head(cls, location: Location, head: LogHead) -> "CommitSequence":
        """Return the sequence of just the latest commit, if there is one."""
        return cls(location, head.sequence_number, [head.latest_commit] if head.latest_commit else [])

    @classmethod
    def read(cls, location: Location, head: LogHead) -> "CommitSequence":
        """Return the sequence of all commits up to `head`."""
        return cls(location, head.sequence_number, location.read_history(head).commits)

    def find_commit_as_latest(self, commit: Commit) -> Commit | None:
        """Return the commit that once made this checkpoint the latest here, even if it has been pruned."""
        summary, launch = commit.summary, commit.summary.launch

        def is_reached(latest: Commit) -> bool:
            return latest.sort_key >= (launch, *summary.sort_key)

        # Here it may be ordered under its own launch, or under a later one that has adopted it.
        while True:
            number = self._bisect_log(is_reached)
            found = self.location.read_latest_at(number) if number <= self.last_sequence_number else None
            if found is None or found.summary.launch > commit.effective_launch:
                return None
            if found.summary.id == summary.id:
                return found
            launch = max(launch + 1, found.effective_launch)

    def has_later_save_of_job(self, commit: Commit) -> bool:
        """Whether the job that saved `commit` in the other location has failed over to this one."""
        number = self._bisect_log(lambda latest: latest.sort_key > commit.sort_key)
        found = self.location.read_latest_at(min(number, self.last_sequence_number))
        return bool(found and found.summary.claimant and found.summary.claimant == commit.summary.claimant)

    def find_last_version_1(self) -> Summary | None:
        """Return the last checkpoint of format version 1 that was the latest here."""
        found = self.location.read_latest_at(self._bisect_log(lambda c: _is_version_2(c.summary)) - 1)
        return found.summary if found else None

    def _bisect_log(self, is_later: Callable[[Commit], bool]) -> int:
        """Return the first sequence number whose latest commit `is_later`, or one past the last."""

        def is_later_at(number: int) -> bool:  # latest commits only get newer, so this is monotonic
            return bool((latest := self.location.read_latest_at(number)) and is_later(latest))

        return bisect.bisect(range(self.last_sequence_number + 1), False, key=is_later_at)


def merge_histories(*sequences: CommitSequence) -> list[CheckpointCopy]:
    """Merge the primary's and the backup's commits, newest first, with sort keys that are comparable.

    Each location's own order is preserved, since that is the order by which it is pruned.
    """
    if len(sequences) == 2:
        sequences = _reconcile_sequences(*sequences)
    copies = ([(each.location, commit) for commit in reversed(each.commits)] for each in sequences)
    return list(heapq.merge(*copies, key=lambda item: item[1].sort_key, reverse=True))


def deduplicate_copies(copies: Sequence[CheckpointCopy]) -> list[Commit]:
    """Return one commit for each checkpoint in the result of `merge_histories`, oldest first."""
    return list({commit.summary.id: commit for _, commit in reversed(copies)}.values())


def is_backup_ahead(primary: CommitSequence, backup: CommitSequence) -> bool:
    """Whether the backup has a commit that is newer than all of the primary's."""
    primary, backup = _reconcile_sequences(primary, backup)
    return any(all(own.sort_key < other.sort_key for own in primary.commits) for other in backup.commits)


def is_ancestor(older: Commit, latest: Commit, history: CommitSequence, *, is_in_backup: bool) -> bool:
    """Whether the run's `latest`, which is in `history`, is built on `older`, the other location's latest."""
    # A job that resumed from the backup saves higher generations, and may not have replicated one yet.
    was_resumed = is_in_backup and older.summary.generation < latest.summary.generation
    if older.summary.id == latest.summary.id or was_resumed or history.find_commit_as_latest(older):
        return True
    return not is_in_backup and history.has_later_save_of_job(older)


def find_version_1_superseded(copies: Sequence[CheckpointCopy], backup: Location) -> set[str]:
    """Return the ids that `backup` would sort too late, as version 1 cannot record what superseded them."""
    adopted = (c for location, c in copies if location is backup and c.effective_launch == 1 and c.is_adopted)
    first = min((commit.summary.sort_key for commit in adopted), default=None)
    others = (commit.summary for _, commit in copies if not commit.effective_launch)
    return {summary.id for summary in others if first and summary.sort_key > first}


class ReplicationOrder:
    """Compares a job's commits with the latest of the backup that it has claimed."""

    def __init__(self, primary: LogWriter, backup: LogWriter) -> None:
        self._primary, self._backup = primary, backup
        latest = merge_histories(*(CommitSequence.from_head(w.location, w.head) for w in (primary, backup)))
        launches = {location: commit.effective_launch for location, commit in latest}  # as of the claim
        self._primary_launch = launches.get(primary.location, 0)
        self._backup_launch = launches.get(backup.location, 0)

    def is_newer_than_backup(self, commit: Commit) -> bool:
        """Whether `commit` would become the backup's latest."""
        latest = self._backup.latest_commit
        return latest is None or commit.sort_key > latest.with_min_launch(self._backup_launch).sort_key

    def get_unreplicated_latest(self) -> Commit | None:
        """Return the primary's latest commit, unless the backup has that or a newer one."""
        latest, replicated = self._primary.latest_commit, self._backup.latest_commit
        if latest is None:
            return None
        launch = self._primary_launch
        if replicated and replicated.replicated_by == self._backup.last_record.launch:
            launch = replicated.effective_launch  # this job replicated it, so all its saves are built on it
        latest = latest.with_min_launch(launch)
        return latest if self.is_newer_than_backup(latest) else None


class CopyOrder:
    """Compares the commits of a run that is copied with those that the destination had at the start.

    `source_commits` and `existing_commits` are by id and oldest first, and their sort keys are comparable.
    `backup` is the destination's backup, which may have adopted some of its commits.
    """

    def __init__(
        self, source: CommitSequence, destination: CommitSequence, backup: CommitSequence | None
    ) -> None:
        self._destination = destination
        existing, source = _reconcile_sequences(
            _apply_adoptions(destination, backup) if backup else destination, source
        )
        existing = _apply_version_1_order(existing, source)
        self.source_commits = {commit.summary.id: commit for commit in source.commits}
        self.existing_commits = {commit.summary.id: commit for commit in existing.commits}
        # The destination's own log does not show that these were adopted, so it sorts them too early.
        pairs = zip(destination.commits, existing.commits, strict=True)
        self._unrecorded_adoptions = [(stored, actual) for stored, actual in pairs if stored != actual]

    def is_newer(self, commit: Commit, latest: Commit | None) -> bool:
        """Whether `commit` would replace `latest` as the destination's latest commit."""
        if latest is None:
            return True
        return commit.sort_key > self.existing_commits.get(latest.summary.id, latest).sort_key

    def is_superseded(self, commit: Commit, latest: Commit | None) -> bool:
        """Whether `latest`, the destination's at the start, is from a later launch that lacked `commit`."""
        if latest is None or commit.summary.id in self.existing_commits:
            return False
        is_earlier_launch = commit.effective_launch < latest.effective_launch
        return is_earlier_launch and commit.summary.generation > latest.summary.generation

    def restore_original_order(self, commit: Commit) -> Commit:
        """Return `commit` as the destination once had it, or else it could supersede its own descendants."""
        return (commit.is_adopted and self._destination.find_commit_as_latest(commit)) or commit

    def find_inversion(self, commit: Commit) -> Commit | None:
        """Return a newer commit that the destination would sort before `commit`, and so might prune."""
        key = self.restore_original_order(commit).sort_key
        pairs = self._unrecorded_adoptions
        return next((actual for stored, actual in pairs if stored.sort_key < key < actual.sort_key), None)


def _reconcile_sequences(
    primary: CommitSequence, backup: CommitSequence
) -> tuple[CommitSequence, CommitSequence]:
    """Return the same commits, with sort keys that are comparable across the two locations."""
    # Either may have adopted commits, since a user can make a backup, or a copy of it, the primary.
    primary, backup = _apply_adoptions(primary, backup), _apply_adoptions(backup, primary)
    return primary, _apply_version_1_order(backup, primary)


def _apply_adoptions(sequence: CommitSequence, other: CommitSequence) -> CommitSequence:
    """Order each commit that `other` shows as adopted, and all later ones, under the adopting launch."""
    by_id = {commit.summary.id: commit for commit in sequence.commits}
    adoptions = [
        (own.sort_key, commit.effective_launch)
        for commit in other.commits
        if commit.is_adopted and (own := by_id.get(commit.summary.id) or _find_pruned(commit, sequence))
    ]
    pending, commits, launch = deque(sorted(adoptions)), [], 0
    for commit in sequence.commits:
        while pending and pending[0][0] <= commit.sort_key:
            launch = max(launch, pending.popleft()[1])
        commits.append(commit.with_min_launch(launch))
    return replace(sequence, commits=commits)


def _find_pruned(adopted: Commit, sequence: CommitSequence) -> Commit | None:
    """Search the log of `sequence` for `adopted`, but only if it would otherwise supersede a commit there."""
    count = bisect.bisect_left(sequence.commits, adopted.effective_launch, key=lambda c: c.effective_launch)
    if count and sequence.commits[count - 1].sort_key > (adopted.summary.launch, *adopted.summary.sort_key):
        return sequence.find_commit_as_latest(adopted)
    return None


def _apply_version_1_order(sequence: CommitSequence, other: CommitSequence) -> CommitSequence:
    """Order the commits under launch 1, from the first one that supersedes `other` by its creation time."""
    rival = next((commit.summary for commit in reversed(other.commits) if not commit.effective_launch), None)
    for index, commit in enumerate(sequence.commits):
        if rival and not commit.effective_launch and _supersedes_by_timestamp(commit, rival, other):
            later = (each.with_min_launch(1) for each in sequence.commits[index:])
            return replace(sequence, commits=[*sequence.commits[:index], *later])
    return sequence


def _supersedes_by_timestamp(commit: Commit, rival: Summary, rival_sequence: CommitSequence) -> bool:
    summary = commit.summary
    if summary.sort_key >= rival.sort_key:
        return False  # its own numbers already order it later
    # If `rival` was saved after an upgrade, by a job that could not reach its backup, the time to compare is
    # that of the last version 1 checkpoint.
    old = rival_sequence.find_last_version_1() if _is_version_2(rival) else rival
    if old and summary.created <= old.created and summary.generation <= old.generation:
        return False
    return not rival_sequence.find_commit_as_latest(commit)  # if it was the latest, `rival` is built on it


def _is_version_2(summary: Summary) -> bool:
    return summary.failure_statistics is not None  # a summary has no version, but version 1 lacks this field
