"""The sequence of a check's launches.

1. An uninterrupted launch records the expected values.
2. A fresh launch is preempted. Its steps also show which values differ without any interruption.
3. A relaunch continues. If there is an epoch boundary, it is preempted there and another relaunch follows.
   So it is after a late change of a variable that controls training.
4. Only after a difference, a second uninterrupted launch shows whether the interruption caused it.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from cloudckpt._config.check import CheckPlan
from cloudckpt._tools.check.comparison import Comparison, Difference, Finding, Step
from cloudckpt._tools.check.launcher import LaunchTrace, defer_interrupts, run_launch
from cloudckpt._tools.check.user_files import FileGuard
from cloudckpt.stores._sandbox import get_redirected_directory

type ProgressCallback = Callable[[str, bool], None]  # it gets a line, and whether that is transient

_STEPS_WITHOUT_BOUNDARY = 8  # further steps of the first launch were only a search for an epoch boundary
_STEPS_AFTER_CHANGE = 2


@dataclass
class CheckReport:
    """The result of a check."""

    finding: Finding = field(init=False)
    launch_count: int = 0
    steps: list[int] = field(default_factory=list)  # those that the check covers
    preempted_steps: list[int] = field(default_factory=list)
    crosses_epoch: bool = False
    ignored_names: list[str] = field(default_factory=list)
    unsaved_variables: list[Difference] = field(default_factory=list)
    untested_names: list[str] = field(default_factory=list)  # they control training, and have not changed
    overwritten_paths: list[str] = field(default_factory=list)  # the user's files that had no copy to restore


def check_command(
    command: Sequence[str], step_count: int | None, on_progress: ProgressCallback
) -> CheckReport:
    """Test whether `command` resumes exactly. With no `step_count`, it looks for an epoch boundary."""
    directory = os.path.abspath(tempfile.mkdtemp(prefix="cloudckpt-check-"))
    runner, guard = _CheckRunner(command, CheckPlan(directory, os.getpid()), on_progress), None
    try:
        guard = FileGuard(directory)
        Path(directory, "tmp").mkdir()
        runner.report.finding = runner.run_launches(step_count)
    finally:
        with defer_interrupts():
            if guard:
                guard.restore_originals()
            shutil.rmtree(directory, ignore_errors=True)
    runner.report.overwritten_paths = guard.find_overwritten_paths()
    return runner.report


class _CheckRunner:
    """Runs the launches of one check, and fills its `report`."""

    def __init__(self, command: Sequence[str], plan: CheckPlan, on_progress: ProgressCallback) -> None:
        self._command, self._plan, self._on_progress = command, plan, on_progress
        self.report = CheckReport()

    def run_launches(self, step_count: int | None) -> Finding:
        """Run all launches, with more than `step_count` steps if a variable first changes in the last one."""
        reference = self._run_reference(step_count)
        steps = reference.steps
        if finding := _explain_failure(reference) or _explain_missing_steps(reference):
            return finding
        is_manual = steps[0][0].is_manual
        if step_count is None and not any(step[0].starts_epoch for step in steps):
            steps = steps[:_STEPS_WITHOUT_BOUNDARY]
        self._plan = replace(self._plan, is_manual=is_manual)
        self.report.steps = [step[0].step for step in steps]
        self.report.crosses_epoch = any(step[0].starts_epoch for step in steps)
        comparison = Comparison(steps, reference.restores)
        changes = comparison.find_control_changes()
        may_continue = step_count is None or len(steps) == step_count
        if may_continue and [len(steps)] in changes.values():
            return self.run_launches(len(steps) + _STEPS_AFTER_CHANGE)
        preemptions = _choose_preemptions(steps, changes.values())
        finding = self._run_interrupted(steps, preemptions, comparison) or comparison.compute_verdict()
        if finding.verdict == "exact":
            self.report.untested_names = [n for n, counts in changes.items() if not {*counts} & preemptions]
        self.report.ignored_names = comparison.ignored_names if finding.verdict != "nondeterministic" else []
        self.report.unsaved_variables = comparison.unsaved_variables if finding.verdict == "exact" else []
        return finding

    def _run_reference(self, step_count: int | None) -> LaunchTrace:
        """Run the uninterrupted launch, and again if it has tried to read another run with a Checkpointer.

        Only its use shows whether a Checkpointer's location is the job's own run or, say, pretrained weights.
        """
        while True:
            plan = replace(self._plan, is_control=True, record_count=step_count)
            trace = self._run_launch("uninterrupted", plan)
            unwritten = [
                restore.uri
                for restore in trace.restores
                if restore.uri not in plan.source_uris
                and not get_redirected_directory(plan, restore.uri).exists()
            ]
            # Without a recorded step, the job's own run may be unwritten too.
            sources = unwritten if trace.steps else unwritten[-1:] if trace.exit_status else []
            if not sources or (plan.source_uris and not trace.steps):
                return trace
            self._plan = replace(self._plan, source_uris=(*plan.source_uris, *sources))

    def _run_interrupted(
        self, steps: list[Step], preemptions: set[int], comparison: Comparison
    ) -> Finding | None:
        has_control = False
        for start, end in pairwise([0, *sorted(preemptions), len(steps)]):
            resumed_step = steps[start - 1][0].step if start else None
            preempts, count = end < len(steps), end - start
            description = f"resumed from step {resumed_step}" if start else "fresh"
            description += f", to be preempted at step {steps[end - 1][0].step}" if preempts else ""
            plan = replace(self._plan, record_count=count, preempts=preempts, resumed_step=resumed_step)
            trace = self._run_launch(description, plan)
            if resumed_step is None:
                finding = (
                    _explain_failed_preemption(trace, count, steps[end - 1][0].step)
                    or _explain_failure(trace)
                    or comparison.compare_uninterrupted(trace.steps, count)
                )
            else:
                self.report.preempted_steps.append(resumed_step)
                if finding := _explain_failed_resume(trace, resumed_step):
                    return finding
                finding = comparison.compare_relaunch(trace.steps, start, count)
                if finding and not has_control:
                    has_control = True
                    plan = replace(self._plan, is_control=True, record_count=len(steps))
                    control = self._run_launch("uninterrupted again, to confirm a difference", plan)
                    finding = (
                        _explain_failure(control)
                        or comparison.compare_uninterrupted(control.steps, len(steps))
                        or comparison.compare_relaunch(trace.steps, start, count)
                    )
            if finding:
                return finding
        return None

    def _run_launch(self, description: str, plan: CheckPlan) -> LaunchTrace:
        if plan.is_control:
            shutil.rmtree(plan.runs_directory, ignore_errors=True)
        self.report.launch_count += 1
        self._on_progress(f"Launch {self.report.launch_count}: {description}", False)
        try:
            return run_launch(self._command, plan, lambda step: self._on_progress(f"  step {step}", True))
        finally:
            self._on_progress("", True)


def _choose_preemptions(steps: list[Step], changes: Iterable[list[int]]) -> set[int]:
    """Return the step counts at which to preempt: inside an epoch, at a boundary, and in all `changes`."""
    counts = range(1, len(steps))
    boundaries = [count for count in counts if steps[count - 1][0].starts_epoch]
    # An odd count is less likely to coincide with a period of the script, such as an accumulation.
    target = len(steps) * 3 // 8 | 1
    first = min(counts, key=lambda count: (count in boundaries, abs(count - target)))
    preemptions = {first}
    for group in ([] if steps[0][0].is_manual else boundaries, *sorted(changes, reverse=True)):
        candidates = [count for count in group if count in counts]
        if candidates and (group is boundaries or preemptions.isdisjoint(candidates)):
            preemptions.add(next((count for count in candidates if count > first), candidates[0]))
    return preemptions


def _explain_failure(trace: LaunchTrace) -> Finding | None:
    if trace.has_restarted:
        summary = "The command trained in several processes of the same rank."
        cause = "It was restarted after a failure, or it runs several jobs. Check one job at a time."
    elif trace.exit_status:
        summary, cause = f"The command failed with exit status {trace.exit_status}.", None
    else:
        return None
    return Finding("inconclusive", summary, cause, output=trace.output)


def _explain_missing_steps(trace: LaunchTrace) -> Finding | None:
    if len(trace.steps) > 1:
        return None
    if trace.steps or trace.restores:
        cause = "A check needs at least two steps of a loop, or two saves. Let the job train for longer."
    else:
        cause = (
            "It used no Checkpointer, or it runs in another environment or with an older cloudckpt. If it "
            "submitted a job, cancel that now: it trains in its real run. Run the check inside the job."
        )
    summary = "The command ended before a second step, so nothing was compared."
    return Finding("inconclusive", summary, cause, output=trace.output)


def _explain_failed_preemption(trace: LaunchTrace, record_count: int, step: int) -> Finding | None:
    """The signal comes just before the last of `record_count` records, and the save just after it."""
    if trace.exit_status is None or not trace.restores or len(trace.steps) < record_count - 1:
        return None
    summary = f"The job exited with status {trace.exit_status} at its preemption at step {step}, unsaved."
    cause = "The save failed, the script replaces the SIGTERM handler, or the loop is not on the main thread."
    return Finding("differs", summary, cause, step, output=trace.output)


def _explain_failed_resume(trace: LaunchTrace, step: int) -> Finding | None:
    if failure := _explain_failure(trace):
        summary = f"The relaunch after a preemption at step {step} failed. {failure.summary}"
        return Finding("differs", summary, failure.cause, step, output=trace.output)
    if any(restore.step == step for restore in trace.restores):
        return None
    cause = (
        'The script does not restore, its URI changes with each launch, `resume` is not "latest", or it has '
        "replaced the SIGTERM handler so that nothing was saved."
    )
    return Finding("differs", f"The relaunch did not resume from the preemption at step {step}.", cause, step)
