"""`cloudckpt doctor` and `cloudckpt verify`."""

from typing import Any

import click

from cloudckpt._cli.output import ExitCode, StyledText, print_json, print_line, print_table
from cloudckpt._cli.request import CommandRequest, define_command, whole_run_option
from cloudckpt._config.values import format_count, format_size
from cloudckpt._repository.log.catalog import parse_checkpoint_selector
from cloudckpt._tools.doctor import diagnose_location
from cloudckpt._tools.verify import Finding, LocationReport, verify_run

_STYLES = {"ok": "green", "warn": "yellow", "fail": "red", "skip": "dim"}


@define_command("doctor", "URI", quick=True)
def doctor(request: CommandRequest) -> ExitCode:
    """Test whether a location, and its backup, can hold a run.

    It writes and deletes about 60 MB under names that no job uses.
    """
    locations = [(location.uri, diagnose_location(location)) for location in request.open_catalog().locations]
    failures = sum(check.status == "fail" for _, checks in locations for check in checks)
    if request.json:
        entries = [{"uri": uri, **check._asdict()} for uri, checks in locations for check in checks]
        print_json({"checks": entries})
    else:
        for uri, checks in locations:
            print_line(uri)
            rows = ((name, StyledText(status, _STYLES[status]), detail) for name, status, detail in checks)
            print_table(["CHECK", "STATUS", "DETAIL"], rows, wrap=True)
            print_line()
        print_line(f"{format_count(failures, 'check')} failed." if failures else "No check failed.")
    return ExitCode.PROBLEM_FOUND if failures else ExitCode.SUCCESS


@define_command("verify", "URI")
@whole_run_option
@click.option("--repair", is_flag=True, help="Rewrite what is corrupted from intact copies of its bytes.")
def verify(request: CommandRequest, checkpoint: str | None, repair: bool) -> ExitCode:
    """Read and check every byte of a run and its backup."""
    catalog, heads = request.open_existing_run(writes=repair)
    checkpoint_id = None
    if checkpoint is not None:
        checkpoint_id = catalog.resolve_selector(parse_checkpoint_selector(checkpoint), heads).id
    reports, findings = verify_run(catalog, checkpoint_id, repair=repair)
    if request.json:
        checked = [{"uri": uri, "checkpoints": count, "size": size} for uri, count, size in reports]
        print_json({"checked": checked, "damage": [*map(_finding_to_json, findings)]})
    else:
        for report, location in zip(reports, catalog.locations, strict=True):
            _print_report(report, [finding for finding in findings if finding.inventory.location is location])
    return ExitCode.SUCCESS if all(finding.repaired for finding in findings) else ExitCode.PROBLEM_FOUND


def _finding_to_json(finding: Finding) -> dict[str, Any]:
    summaries = (commit.summary for commit in finding.corruption.affected_commits)
    return {
        "uri": finding.inventory.location.uri,
        "key": finding.corruption.key,
        "problem": finding.corruption.problem,
        "checkpoints": [{"id": summary.id, "step": summary.step} for summary in summaries],
        "repaired": finding.repaired,
        "advice": finding.advice,
    }


def _print_report(report: LocationReport, findings: list[Finding]) -> None:
    if unrepaired_count := sum(not finding.repaired for finding in findings):
        result = format_count(unrepaired_count, "corrupted object")
    else:
        result = "repaired" if findings else "no corruption"
    checkpoints = format_count(report.checkpoint_count, "checkpoint")
    print_line(f"{report.uri}: {checkpoints}, {format_size(report.size)}, {result}.")
    for finding in findings:
        corruption = finding.corruption
        steps = ", ".join(str(commit.summary.step) for commit in corruption.affected_commits)
        affected = f" (step {steps})" if steps else ""
        if finding.repaired:
            print_line(f"  repaired {corruption.key}{affected}")
        else:
            print_line(f"  CORRUPTED  {corruption.key} {corruption.problem}{affected}.")
            print_line(f"             {finding.advice}")
