"""`cloudckpt check`."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from cloudckpt._cli.output import Cell, ExitCode, print_json, print_line, print_table
from cloudckpt._config.values import format_count
from cloudckpt._tools.check.comparison import Difference

if TYPE_CHECKING:
    from cloudckpt._tools.check.runner import CheckReport

_MAX_ROWS = 8  # for each source of values; --json has them all
_EXIT_CODES = {
    "exact": ExitCode.SUCCESS,
    "differs": ExitCode.PROBLEM_FOUND,
    "inconclusive": ExitCode.FAILED,
    "nondeterministic": ExitCode.NONDETERMINISTIC,
}


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option(
    "--steps",
    type=click.IntRange(min=2),
    metavar="N",
    help="The steps to compare, or the saves of a script without a loop. Default: 8 steps, and more if that "
    "soon crosses an epoch boundary; or 3 saves.",
)
@click.option("--json", is_flag=True, help="Print one JSON object.")
def check(command: Sequence[str], steps: int | None, json: bool) -> ExitCode:
    """Test whether a training command resumes exactly.

    It runs COMMAND for a few steps against temporary locations, uninterrupted and then with preemptions.

    Exit status: 0 exact; 1 the resume differs; 4 the command failed or nothing was compared; 5 the job
    differs from itself with no interruption.
    """
    from cloudckpt._tools.check.runner import check_command  # psutil would slow the other commands' start

    report = check_command(command, steps, _print_progress)
    if json:
        print_json(_report_to_json(report))
    else:
        _print_report(report)
    return _EXIT_CODES[report.finding.verdict]


def _print_progress(text: str, is_transient: bool) -> None:
    """A transient line appears only on a terminal, where the next line replaces it."""
    if sys.stderr.isatty():
        click.echo(f"\r\x1b[K{text}", err=True, nl=not is_transient)
    elif not is_transient:
        click.echo(text, err=True)


def _print_report(report: "CheckReport") -> None:
    finding = report.finding
    for line in finding.output:
        print_line(f"| {line}")
    print_line(finding.summary)
    if finding.verdict == "exact":
        preemptions = " and ".join(map(str, report.preempted_steps))
        boundary = "across an epoch boundary" if report.crosses_epoch else "with no epoch boundary"
        print_line(
            f"Compared up to step {report.steps[-1]}, {boundary}, and preempted at step {preemptions}."
        )
    if report.untested_names:
        print_line(
            f"Not tested: {', '.join(report.untested_names)}. Each controls training and is outside the "
            f"state, but did not change in these {len(report.steps)} steps. If training changes it later, "
            "put it in the state. To test it, pass --steps N, with N past the step that first changes it."
        )
    if finding.differences:
        print_line()
        second_launch = "RESUMED" if finding.verdict == "differs" else "REPEATED"
        _print_differences(finding.differences, second_launch)
        print_line()
    if finding.cause:
        print_line(f"Likely cause: {finding.cause}")
    if names := report.ignored_names:
        print_line(f"Not compared, as they differ in every launch: {_join_first(names)}.")
    if report.unsaved_variables:
        print_line()
        print_line(
            "A relaunch changes these variables, with no effect on training that the check could find."
        )
        _print_differences(report.unsaved_variables, "RESUMED")
    if paths := report.overwritten_paths:
        print_line()
        print_line(
            f"Overwritten or removed during the check, and not restored: {_join_first(paths)}. If the job "
            "did that, recover the files, and make it skip that write when CLOUDCKPT_CHECK is set."
        )


def _join_first(names: Sequence[str]) -> str:
    omitted = f" and {len(names) - _MAX_ROWS} more" if len(names) > _MAX_ROWS else ""
    return ", ".join(names[:_MAX_ROWS]) + omitted


def _print_differences(differences: Sequence[Difference], second_launch: str) -> None:
    rows: list[list[Cell]] = []
    for source in dict.fromkeys(difference.key[0] for difference in differences):
        group = [difference for difference in differences if difference.key[0] == source]
        for item in group[:_MAX_ROWS]:
            name = item.name + (f" (rank {item.rank})" if item.rank else "")
            rows.append([source, name, *(v.text if v else "missing" for v in (item.expected, item.actual))])
        if len(group) > _MAX_ROWS:
            rows.append([source, f"and {format_count(len(group) - _MAX_ROWS, 'other value')}", "", ""])
    print_table(["SOURCE", "VALUE", "UNINTERRUPTED", second_launch], rows)


def _report_to_json(report: "CheckReport") -> dict[str, Any]:
    finding = report.finding
    return {
        "verdict": finding.verdict,
        "summary": finding.summary,
        "cause": finding.cause,
        "step": finding.step,
        "differences": [_difference_to_json(difference) for difference in finding.differences],
        "unsaved_variables": [_difference_to_json(difference) for difference in report.unsaved_variables],
        "untested": report.untested_names,
        "ignored": report.ignored_names,
        "overwritten": report.overwritten_paths,
        "steps": report.steps,
        "preemptions": report.preempted_steps,
        "crosses_epoch": report.crosses_epoch,
        "launches": report.launch_count,
        "output": list(finding.output),
    }


def _difference_to_json(difference: Difference) -> dict[str, Any]:
    source, path = difference.key
    expected, actual = (value and value.text for value in (difference.expected, difference.actual))
    location = {"source": source, "path": path, "step": difference.step, "rank": difference.rank}
    return location | {"expected": expected, "actual": actual}
