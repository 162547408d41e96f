"""The status of a run: its latest save, its backup, its launches, and how their time was spent."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, Literal

from cloudckpt._config.tuning import Tuning
from cloudckpt._config.uri import Uri
from cloudckpt._errors import StorageError
from cloudckpt._format.records import Checkpoint, Commit, LogRecord, Summary
from cloudckpt._repository.log import launch_history
from cloudckpt._repository.log.catalog import Catalog, LogHeads
from cloudckpt._repository.log.discovery import compute_stored_bytes, read_existing_heads
from cloudckpt._repository.log.launch_history import LaunchTrace, LineageNode
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.stored_backup import attach_stored_backup

type LaunchOutcome = Literal["preempted", "finished", "stopped", "unknown"]
type BoundKind = Literal["at least", "about"]

_CLOCK_TOLERANCE_SECONDS = 1.0
_SUMMED_FIELDS = ("preemptions", "stall_seconds", "restore_seconds")


@dataclass(frozen=True, kw_only=True)
class LaunchStatus:
    """One launch, up to its last save. A value that the logs do not record is None.

    Attributes:
        host: The host name of rank 0.
        ranks: The number of ranks.
        started: When it claimed the run, in UTC.
        first_step: The step at which its training began.
        last_step: The step of its last save.
        saves: The number of its saves.
        discarded_saves: How many of those were superseded or rolled back.
        outcome: "preempted", "finished", "stopped" or "unknown".
        gap_seconds: The time since the previous launch's last save or start, unless that ended the run.
        seconds: The time from its start to its last save.
        restore_seconds: The time spent restoring.
        stall_seconds: The time for which saves blocked training.
        progress_seconds: The training time that the run's latest checkpoint is built on.
    """

    host: str | None
    ranks: int | None
    started: datetime | None
    first_step: int | None
    last_step: int | None
    saves: int
    discarded_saves: int
    outcome: LaunchOutcome
    gap_seconds: float | None
    seconds: float | None
    restore_seconds: float | None
    stall_seconds: float | None
    progress_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """The result of `status`.

    Attributes:
        latest: The run's latest checkpoint.
        stored_bytes: The size of the run's objects in the primary.
        backup_latest: The backup's latest checkpoint.
        backup_lag: The number of saves since `backup_latest`, if both locations were read.
        backup_stored_bytes: The size of the run's objects in the backup.
        launches: The launches, oldest first.
        preemptions: The number of launches that were preempted.
        stall_seconds: The sum of the launches' `stall_seconds`.
        restore_seconds: The sum of the launches' `restore_seconds`.
        wall_seconds: The sum of the launches' `seconds` and `gap_seconds`.
        progress_seconds: The sum of the launches' `progress_seconds`.
        progress_share: `progress_seconds` divided by `wall_seconds`, or None if that is 0.
        bounds: "at least" or "about", for each field that is not exact.
        notes: The reasons for `bounds`.
    """

    latest: Checkpoint | None
    stored_bytes: int | None
    backup_latest: Checkpoint | None
    backup_lag: int | None
    backup_stored_bytes: int | None
    launches: tuple[LaunchStatus, ...]
    preemptions: int
    stall_seconds: float
    restore_seconds: float
    wall_seconds: float
    progress_seconds: float
    progress_share: float | None
    bounds: Mapping[str, BoundKind] = field(hash=False)
    notes: tuple[str, ...]


def status(
    uri: Uri,
    *,
    backup: Uri | None = None,
    storage_options: Mapping[str, Any] | None = None,
    backup_storage_options: Mapping[str, Any] | None = None,
    tuning: Tuning | None = None,
) -> RunStatus:
    """Report a run's latest save, its backup's lag, and its launches. This writes nothing.

    Args:
        uri: The run's primary location.
        backup: The run's backup location. Defaults to the one that the run's last job used.
        storage_options: Options for the store of `uri`.
        backup_storage_options: Options for the store of `backup`.
        tuning: Concurrency and retry settings.

    Returns:
        The run's status.

    Raises:
        NotFoundError: There is no run at `uri`.
        ConfigError: An argument is invalid, the locations hold different runs, or the run is being deleted.
        StorageError: A location is unreachable, and no other location has a checkpoint.
    """
    catalog = Catalog.open(uri, storage_options, backup, backup_storage_options, tuning)
    return read_status(attach_stored_backup(catalog))


def read_status(catalog: Catalog) -> RunStatus:
    heads = read_existing_heads(catalog)
    logs: dict[Location | None, list[LogRecord]] = {}
    sizes: dict[Location | None, int] = {}
    for location, head in list(heads.items()):
        try:
            numbers = [each for each in location.list_sequence_numbers() if each <= head.sequence_number]
            records = [*filter(None, location.map_parallel(location.find_record, numbers))]
            logs[location], sizes[location] = records, compute_stored_bytes(location)
        except StorageError as error:
            if catalog.backup is None:
                raise
            heads = {other: heads[other] for other in heads if other is not location}
            catalog.handle_unreachable(location, error, heads)
    primary_log, backup_log = logs.get(catalog.primary, []), logs.get(catalog.backup, [])
    latest = catalog.find_latest(heads)
    traces = launch_history.build_launch_traces(primary_log, backup_log, latest)
    lineage = launch_history.compute_lineage(traces, latest)
    launches = tuple(_build_launch_statuses(traces, lineage))

    unreadable = sum(head.sequence_number + 1 - len(logs[location]) for location, head in heads.items())
    missing_count = launch_history.count_missing_launches(traces, [*primary_log, *backup_log])
    accuracy_notes = [
        *_describe_log_gaps(catalog, heads, unreadable, missing_count),
        *_describe_launch_gaps(traces, launches, lineage),
    ]
    bounds: dict[str, BoundKind] = {name: "at least" for _, names in accuracy_notes for name in names}
    notes = [note for note, _ in accuracy_notes]
    spans = [(t.claimant.time, _get_last_activity_time(t) or 0.0) for t in traces if t.claimant]
    if any(start < end - _CLOCK_TOLERANCE_SECONDS for (_, end), (start, _) in pairwise(spans)):
        bounds["wall_seconds"] = bounds["progress_share"] = "about"
        notes.append("Launches overlap in time: two ran at once, or their clocks disagree.")

    backup_head = heads.get(catalog.backup) if catalog.backup else None
    backup_commit = backup_head.latest_commit if backup_head else None
    backed_up = backup_commit.summary if backup_commit else None
    wall = sum((launch.gap_seconds or 0.0) + (launch.seconds or 0.0) for launch in launches)
    progress = sum(launch.progress_seconds or 0.0 for launch in launches)
    return RunStatus(
        latest=catalog.annotate_summary(latest, heads).to_checkpoint() if latest else None,
        stored_bytes=sizes.get(catalog.primary),
        backup_latest=catalog.annotate_summary(backed_up, heads).to_checkpoint() if backed_up else None,
        backup_lag=_compute_backup_lag(primary_log, latest, backup_commit) if len(heads) == 2 else None,
        backup_stored_bytes=sizes.get(catalog.backup),
        launches=launches,
        preemptions=sum(launch.outcome == "preempted" for launch in launches),
        stall_seconds=sum(launch.stall_seconds or 0.0 for launch in launches),
        restore_seconds=sum(launch.restore_seconds or 0.0 for launch in launches),
        wall_seconds=wall,
        progress_seconds=progress,
        progress_share=min(progress / wall, 1.0) if wall else None,
        bounds=bounds,
        notes=tuple(notes),
    )


def _compute_backup_lag(
    primary: Sequence[LogRecord], latest: Summary | None, backed_up: Commit | None
) -> int:
    """Return how many saves the primary has committed since the backup's latest."""
    if latest is None or (backed_up and backed_up.summary.id == latest.id):
        return 0
    commits = {commit.summary.id: commit for record in primary if (commit := record.latest_commit)}
    # Use the primary's own commit, since the backup may have adopted the checkpoint.
    since = commits.get(backed_up.summary.id, backed_up) if backed_up else None
    return max(1, sum(since is None or commit.sort_key > since.sort_key for commit in commits.values()))


def _build_launch_statuses(
    traces: Sequence[LaunchTrace], lineage: Sequence[LineageNode]
) -> Iterator[LaunchStatus]:
    lineage_saves = Counter(node.trace for node in lineage)
    progress = dict.fromkeys(traces, 0.0)
    for node in lineage:
        progress[node.trace] += node.training_seconds
    last_to_save = max((index for index, trace in enumerate(traces) if trace.saves), default=-1)
    idle_since: float | None = None
    for index, trace in enumerate(traces):
        claimant, last = trace.claimant, trace.saves[-1] if trace.saves else None
        timings, end = last.timings if last else None, _get_last_activity_time(trace)
        # A launch that saves nothing in a finished run had nothing to do, unless the run continued later.
        newest = last or trace.newest_at_claim
        is_finished = newest is not None and newest.final
        outcome = _classify_outcome(newest if is_finished and index > last_to_save else last)
        gap = max(claimant.time - idle_since, 0.0) if claimant and idle_since is not None else None
        idle_since = None if is_finished else end
        yield LaunchStatus(
            host=claimant.host if claimant else None,
            ranks=claimant.ranks if claimant else None,
            started=datetime.fromtimestamp(claimant.time, UTC) if claimant else None,
            first_step=trace.first_step,
            last_step=last.step if last else None,
            saves=len(trace.saves),
            discarded_saves=len(trace.saves) - lineage_saves[trace] if lineage else 0,
            outcome=outcome,
            gap_seconds=gap,
            seconds=end - claimant.time if claimant and end is not None else None,
            restore_seconds=timings.restore if timings else None,
            stall_seconds=timings.stall if timings else None,
            progress_seconds=progress[trace] if claimant else None,
        )


def _classify_outcome(last: Summary | None) -> LaunchOutcome:
    if last and last.final:
        return "stopped" if last.stopped else "finished"
    return "preempted" if last and last.preempted else "unknown"


def _get_last_activity_time(trace: LaunchTrace) -> float | None:
    if trace.claimant is None:
        return None
    commits = (save.created + (save.timings.save if save.timings else 0.0) for save in trace.saves)
    return max([trace.claimant.time, *commits])


type _AccuracyNote = tuple[str, tuple[str, ...]]  # a note, and the fields that it makes a lower bound


def _describe_log_gaps(
    catalog: Catalog, heads: LogHeads, unreadable: int, missing: int
) -> Iterator[_AccuracyNote]:
    affected = (*_SUMMED_FIELDS, "progress_seconds")
    for location in catalog.locations:
        if location not in heads:
            name = "primary" if location is catalog.primary else "backup"
            yield f"The {name} did not answer, so launches and saves may be missing.", affected
    if unreadable:
        yield f"{unreadable} log record(s) cannot be read. Run `cloudckpt verify`.", affected
    if missing:
        advice = "" if catalog.backup else " If the run has a backup, name it."
        yield f"{missing} launch(es) left no record here.{advice}", (*affected, "progress_share")


def _describe_launch_gaps(
    traces: Sequence[LaunchTrace], launches: Sequence[LaunchStatus], lineage: Sequence[LineageNode]
) -> Iterator[_AccuracyNote]:
    if version_1_count := sum(trace.claimant is None for trace in traces):
        note = f"{version_1_count} launch(es) of an older release recorded no host, timings or preemption."
        yield note, (*_SUMMED_FIELDS, "wall_seconds", "progress_seconds")
    if unended_count := sum(each.outcome == "unknown" and each.started is not None for each in launches[:-1]):
        yield f"{unended_count} launch(es) recorded no end, as after a crash or a kill.", _SUMMED_FIELDS
    if launches and launches[-1].outcome == "unknown":
        yield "The last launch may still be running. It counts up to its last record.", _SUMMED_FIELDS
    elif launches and not launches[-1].saves:
        yield "The last launch found the run at its end, and has saved nothing so far.", ()
    resumes = ((child, parent) for child, parent in pairwise(lineage) if child.trace is not parent.trace)
    if any(parent.summary.step < (child.trace.first_step or 0) for child, parent in resumes):
        note = "Some saves are in no log that was read, so their time is not counted."
        yield note, ("progress_seconds", "progress_share")
