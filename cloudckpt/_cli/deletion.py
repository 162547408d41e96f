"""`cloudckpt prune` and `cloudckpt rm`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import click
from msgspec.structs import asdict, replace

from cloudckpt._api.functions import plan_removal
from cloudckpt._cli.output import ExitCode, print_diagnostic, print_json, print_line
from cloudckpt._cli.request import CommandRequest, define_command, whole_run_option
from cloudckpt._config.values import format_count, format_size
from cloudckpt._errors import ConfigError
from cloudckpt._format.records import RetentionRules, Summary
from cloudckpt._repository.maintenance.garbage_collection import DeletionPlan
from cloudckpt._repository.maintenance.removal import prune_primary
from cloudckpt._repository.retention import parse_retention_rules

_MAX_LISTED_CHECKPOINTS = 10
_dry_run_option = click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")


@define_command("prune", "URI")
@click.option("--keep-last", metavar="N", help="Keep the N newest.")
@click.option("--keep-best", metavar="N", help="Keep the N best.")
@click.option("--keep-every", metavar="STEPS", help="Keep one for each multiple of STEPS.")
@click.option("--keep-within", metavar="DURATION", help="Keep those this close to the latest, such as 12h.")
@_dry_run_option
def prune(request: CommandRequest, dry_run: bool, **flags: str | None) -> ExitCode:
    """Delete old checkpoints and garbage. Safe beside a live job.

    The rules stored with the run apply. A --keep flag replaces its rule for this call; "none" lifts it.
    """
    catalog, heads = request.open_existing_run(writes=True)
    record = (heads.get(catalog.primary) or catalog.primary.read_head()).record
    rules = _override_rules(record.rules if record else RetentionRules(), flags)
    plan = prune_primary(catalog, heads, rules, automatic=not any(flags.values()), dry_run=dry_run)
    freed_bytes = sum(size for _, size in plan.garbage)
    if request.json:
        pruned, paused = [commit.summary for commit in plan.pruned], plan.blocked_reason
        print_json({"dry_run": dry_run, "pruned": pruned, "freed_bytes": freed_bytes, "paused": paused})
    else:
        _print_pruning_plan(plan, rules, freed_bytes, dry_run)
    if plan.blocked_reason:
        print_diagnostic("error", f"Corruption keeps data from being deleted. {plan.blocked_reason}")
    return ExitCode.PROBLEM_FOUND if plan.blocked_reason else ExitCode.SUCCESS


def _override_rules(stored: RetentionRules, flags: dict[str, str | None]) -> RetentionRules:
    values: dict[str, Any] = asdict(stored)
    if stored.keep_within is not None:
        values["keep_within"] = f"{stored.keep_within:f}s"
    for name, text in flags.items():
        if text is not None:
            disabled = 0 if name == "keep_best" else None
            values[name] = disabled if text.strip().lower() == "none" else text
    last, best, every, within = (values[f"keep_{name}"] for name in ("last", "best", "every", "within"))
    rules = parse_retention_rules(last, best, every, within, None, stored.best_mode)
    return replace(rules, best_metric=stored.best_metric)  # a stored name may be invalid as an argument


def _print_pruning_plan(plan: DeletionPlan, rules: RetentionRules, freed_bytes: int, dry_run: bool) -> None:
    if rules.is_pruning_enabled:
        active = {name: value for name, value in asdict(rules).items() if value is not None}
        if rules.keep_within is not None:
            active["keep_within"] = f"{rules.keep_within:.0f}s"
        if rules.best_metric is None:
            del active["best_mode"]
        print_line("Rules: " + " ".join(f"{name}={value}" for name, value in active.items()))
    else:
        print_line("Every checkpoint stays: neither keep_last nor keep_within is set.")
    verb, count = "Would delete" if dry_run else "Deleted", format_count(len(plan.pruned), "checkpoint")
    for commit in plan.pruned:
        print_line(f"  {verb.lower()} {commit.summary}")
    print_line(f"{verb} {count} and {format_size(freed_bytes)} of data.")


@define_command("rm", "URI")
@whole_run_option
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--force", is_flag=True, help="Also delete what is tagged, and a run that may be live.")
@_dry_run_option
def rm(request: CommandRequest, checkpoint: str | None, yes: bool, force: bool, dry_run: bool) -> None:
    """Delete a whole run or one checkpoint, also from the backup if that is named."""
    catalog = request.open_catalog()
    catalog = catalog if checkpoint is None else request.attach_backup(catalog)
    removal = plan_removal(catalog, checkpoint, force=force)
    freed_bytes = {location.uri: size for location, size in removal.freed_bytes.items()}
    prompts = not (yes or dry_run)
    if prompts or not request.json:
        # Visible with the prompt, even if stdout is a pipe.
        with redirect_stdout(sys.stderr if prompts else sys.stdout):
            _print_removal_plan(removal.checkpoints, freed_bytes, checkpoint is None)
    for warning in removal.warnings:
        print_diagnostic("warning", warning)
    if prompts:
        _confirm_removal()
    if not dry_run:
        removal.execute()
    verb, total_bytes = "Would delete" if dry_run else "Deleted", sum(freed_bytes.values())
    subject = "the run" if checkpoint is None else removal.checkpoints[0]
    request.print_result(
        f"{verb} {subject}, which frees {format_size(total_bytes)}.",
        dry_run=dry_run,
        whole_run=checkpoint is None,
        removed=removal.checkpoints,
        freed_bytes=total_bytes,
        locations=[{"uri": uri, "freed_bytes": size} for uri, size in freed_bytes.items()],
    )


def _print_removal_plan(checkpoints: Sequence[Summary], freed_bytes: dict[str, int], whole_run: bool) -> None:
    count = format_count(len(checkpoints), "checkpoint")
    run = f"the whole run, with {count}" if checkpoints else "all that is left of the run"
    print_line(f"To delete: {run if whole_run else count}")
    if len(checkpoints) > _MAX_LISTED_CHECKPOINTS:
        print_line(f"  {len(checkpoints) - _MAX_LISTED_CHECKPOINTS} older ones, and")
    for summary in checkpoints[-_MAX_LISTED_CHECKPOINTS:]:
        print_line(f"  {summary}" + "".join(f" tag:{name}" for name in summary.tags or ()))
    for uri, size in freed_bytes.items():
        print_line(f"From {uri}: {format_size(size)}")
    if len(freed_bytes) == 1:
        print_line("If the run has a backup, that stays. Name it with --backup to delete there too.")


def _confirm_removal() -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise ConfigError("Nothing was deleted, because there is no terminal to ask on. Pass --yes.")
    sys.stderr.write("Delete this for good? [y/N] ")
    sys.stderr.flush()
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ConfigError("Nothing was deleted.")
