"""Reconstructing a run's launches, and the lineage of its latest checkpoint, from the log records."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cloudckpt._format.records import Claimant, LogRecord, Summary, Timings


@dataclass(eq=False)
class LaunchTrace:
    """The records and saves of one launch that the logs contain."""

    claimant: Claimant | None  # None in format version 1
    launch_number: int = 0
    latest_at_claim: list[Summary] = field(default_factory=list)  # of each location, when it was claimed
    saves: list[Summary] = field(default_factory=list)  # oldest first
    wrote_primary: bool = False  # if so, all its saves are known

    @property
    def newest_at_claim(self) -> Summary | None:
        return max(self.latest_at_claim, key=lambda summary: summary.sort_key, default=None)

    @property
    def first_step(self) -> int | None:
        """The recorded first step, or else the step of the latest checkpoint at the claim."""
        for save in self.saves:
            if save.timings and save.timings.first_step is not None:
                return save.timings.first_step
        found = self.newest_at_claim
        return found.step if found and not (self.saves and self.saves[0].step < found.step) else None


def build_launch_traces(
    primary: Sequence[LogRecord], backup: Sequence[LogRecord], latest: Summary | None
) -> list[LaunchTrace]:
    """Return the launches, oldest first. Copies and imports are not launches, but their saves reveal some."""
    traces: dict[Claimant | tuple[bool, int], LaunchTrace] = {}
    known: set[str] = set()

    def get_trace(claimant: Claimant) -> LaunchTrace:
        return traces.setdefault(claimant, LaunchTrace(claimant))

    def add_save(summary: Summary, writer: LaunchTrace | None) -> None:
        saver = get_trace(summary.claimant) if summary.claimant else writer
        if saver and summary.id not in known:
            known.add(summary.id)
            saver.saves.append(summary)
            saver.launch_number = max(saver.launch_number, summary.launch)

    for is_primary, log in ((True, primary), (False, backup)):
        for record in log:
            writer = get_trace(record.claimant) if record.claimant else None
            if record.version == 1 and record.trained:
                writer = traces.setdefault((is_primary, record.claim), LaunchTrace(None))
            if writer:
                writer.launch_number = max(writer.launch_number, record.launch)
                writer.wrote_primary |= is_primary
                if record.latest_commit and record.claim == record.sequence_number:
                    writer.latest_at_claim.append(record.latest_commit.summary)
            # A claim repeats the latest commit, which compensates for a commit whose own record is lost.
            for commit in filter(None, (record.latest_commit, record.added)):
                is_writers_own = record.version == 1 and commit is record.new_commit
                add_save(commit.summary, writer if is_writers_own else None)
    if latest:
        add_save(latest, None)  # if the head is corrupted, this has come from its manifest

    for trace in traces.values():
        trace.saves.sort(key=lambda summary: summary.generation)
    # Nothing links the two claims of a version 1 launch, so its claim of the backup may be a duplicate.
    launches = [t for t in traces.values() if t.claimant or t.wrote_primary or t.saves or not primary]
    return _sort_traces(launches)


def _sort_traces(traces: list[LaunchTrace]) -> list[LaunchTrace]:
    """Sort by launch number. Ties keep the order of the primary's log, or else sort by start time."""
    sort_keys: dict[LaunchTrace, tuple[int, float]] = {}
    last = (0, 0.0)
    for trace in traces:
        first_save_time = trace.saves[0].created if trace.saves else None  # version 1 has no earlier time
        start_time = trace.claimant.time if trace.claimant else first_save_time
        sort_keys[trace] = trace.launch_number, start_time or last[1]
        if trace.wrote_primary:
            sort_keys[trace] = max(sort_keys[trace], last)
        last = sort_keys[trace]
    return sorted(traces, key=sort_keys.__getitem__)


def count_missing_launches(traces: Sequence[LaunchTrace], records: Sequence[LogRecord]) -> int:
    """Count the launch numbers that were assigned to launches that these logs do not show."""
    # An import takes a number too, and all launches of version 1 together take the number 1.
    summaries = (record.latest_commit.summary for record in records if record.latest_commit)
    others = {max(summary.launch, 1) for summary in summaries if not summary.claimant}
    numbers = ({trace.launch_number for trace in traces} | others) - {0}
    return max(numbers, default=0) - len(numbers)


@dataclass(eq=False)
class LineageNode:
    """One save, with the training time that it adds to its parent."""

    trace: LaunchTrace
    summary: Summary
    parent: "LineageNode | None"
    training_seconds: float


def compute_lineage(traces: Sequence[LaunchTrace], latest: Summary | None) -> list[LineageNode]:
    """Return the `latest` checkpoint and its ancestors, newest first.

    All other saves were superseded or rolled back. A record names no parent, so parents are matched by step.
    """
    nodes: dict[str, LineageNode] = {}
    at_step: dict[int, LineageNode] = {}  # the newest so far
    last: LineageNode | None = None
    for trace in traces:
        step = trace.first_step
        found = [summary for summary in trace.latest_at_claim if summary.step == step and summary.id in nodes]
        found.sort(key=lambda summary: summary.sort_key)
        parent = nodes[found[-1].id] if found else None if step is None else at_step.get(step)
        if parent is None and step:
            parent = _find_ancestor_by_step(last, step)  # it resumed from a save that is not in these logs
        elapsed = 0.0
        for index, save in enumerate(trace.saves):
            before, elapsed = elapsed, max(elapsed, _compute_training_seconds(trace, index))
            if parent and _follows_rollback(trace, save, parent):
                parent, before = _find_ancestor_by_step(parent, save.step), elapsed
            parent = LineageNode(trace, save, parent, elapsed - before)
            last = nodes[save.id] = at_step[save.step] = parent

    result, node = [], nodes.get(latest.id) if latest else None
    while node:
        result.append(node)
        node = node.parent
    return result


def _follows_rollback(trace: LaunchTrace, save: Summary, previous: LineageNode) -> bool:
    """Whether the job rolled back within the launch. A loop then saves at once, at the restored step."""
    timings, previous_timings = save.timings, previous.summary.timings
    if save.step == previous.summary.step and previous.trace is trace and timings and previous_timings:
        return timings.restore > previous_timings.restore
    return save.step < previous.summary.step


def _find_ancestor_by_step(node: LineageNode | None, step: int) -> LineageNode | None:
    while node and node.summary.step > step:
        node = node.parent
    return node


def _compute_training_seconds(trace: LaunchTrace, index: int) -> float:
    """Return the seconds from the launch's start to save number `index`, less its restores and stalls."""
    save = trace.saves[index]
    if trace.claimant is None or save.timings is None:
        return 0.0
    earlier = (trace.saves[index - 1].timings if index else None) or Timings()
    # The total includes this save's own stall, some of which came after `created` and before the commit.
    stall = max(earlier.stall, save.timings.stall - save.timings.save)
    return save.created - trace.claimant.time - save.timings.restore - stall
