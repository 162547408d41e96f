"""`cloudckpt status`: the summary of a run and the timeline of its launches."""

import shutil
import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from cloudckpt._cli.output import (
    Cell,
    StyledText,
    escape_text,
    format_duration,
    get_text_width,
    print_json,
    print_line,
    print_table,
    truncate_to_width,
)
from cloudckpt._cli.request import CommandRequest, define_command
from cloudckpt._config.values import format_count, format_size
from cloudckpt._format.records import Checkpoint
from cloudckpt._repository.log.status import LaunchStatus, RunStatus, read_status

_HEADERS = ("#", "HOST", "STEPS", "SAVES", "OUTCOME", "TIME")
_OUTCOME_COLOURS = {"finished": "green", "stopped": "green", "preempted": "yellow", "unknown": ""}
_UNICODE_BAR, _ASCII_BAR = "█░", "#-"  # saved progress, and any other time
_MIN_BAR_WIDTH, _MIN_HOST_WIDTH = 20, 4
_LABEL_WIDTH = 10  # columns
_MIN_WIDTH, _MAX_WIDTH = 60, 120
_MIN_LAUNCH_ROWS = 3


def _print_timeline(launches: Sequence[LaunchStatus], first_number: int, width: int) -> None:
    """The bars share one time axis, from the start of the first launch to the end of the last."""
    rows = [[str(number), "", *_format_cells(launch)] for number, launch in enumerate(launches, first_number)]
    bar_width = width - sum(max(map(len, column)) + 2 for column in zip(_HEADERS, *rows, strict=True))
    bar_width += len("HOST")
    hosts = [_format_host(launch, max(bar_width - _MIN_BAR_WIDTH, _MIN_HOST_WIDTH)) for launch in launches]
    bar_width -= max(map(get_text_width, [*hosts, "HOST"]))

    advances = ((a.seconds or 0.0) + (b.gap_seconds or 0.0) for a, b in pairwise(launches))
    starts = list(accumulate(advances, initial=0.0))
    span = starts[-1] + (launches[-1].seconds or 0.0)
    chars = _UNICODE_BAR if escape_text(_UNICODE_BAR) == _UNICODE_BAR else _ASCII_BAR
    is_drawn = span > 0 and bar_width >= len("TIMELINE")
    table: list[list[Cell]] = []
    for launch, row, host, start in zip(launches, rows, hosts, starts, strict=True):
        bar = _render_bar(launch, start, span / bar_width, bar_width, chars) if is_drawn else ""
        colour = _OUTCOME_COLOURS[launch.outcome]
        table.append([row[0], host, *row[2:4], StyledText(row[4], colour), row[5], StyledText(bar, colour)])
    print_table([*_HEADERS, "TIMELINE" * is_drawn], table, right=["#", "SAVES", "TIME"])
    if is_drawn:
        legend = f"{chars[0]} saved progress  {chars[1]} restore, stall or discarded"
        print_line(f"Over {format_duration(span)}: {legend}")


def _format_host(launch: LaunchStatus, width: int) -> str:
    """Drop the domain of a name that is too long first, since all hosts of a job share it."""
    host = launch.host or "?"
    name = host.partition(".")[0]
    return truncate_to_width(name if len(host) > width and name and not name.isdigit() else host, width)


def _format_cells(launch: LaunchStatus) -> tuple[str, str, str, str]:
    """Return the cells from STEPS to TIME."""
    if launch.last_step is None:
        steps = "-" if launch.first_step is None else f"at {launch.first_step}"
    else:
        steps = f"{'?' if launch.first_step is None else launch.first_step}-{launch.last_step}"
    # "3/5" means that the latest checkpoint descends from only three of the five saves.
    kept = f"{launch.saves - launch.discarded_saves}/" if launch.discarded_saves else ""
    elapsed = format_duration(launch.seconds) if launch.seconds else "-"
    return steps, f"{kept}{launch.saves}", launch.outcome, elapsed


def _render_bar(launch: LaunchStatus, start: float, cell_seconds: float, cells: int, chars: str) -> str:
    """Draw the restore first, then the progress. Every launch gets at least one cell."""
    if launch.seconds is None:
        return ""
    left = min(round(start / cell_seconds), cells - 1)
    length = max(min(round((start + launch.seconds) / cell_seconds), cells) - left, 1)
    per_second = length / launch.seconds if launch.seconds else 0.0
    progress = min(round((launch.progress_seconds or 0.0) * per_second), length)
    restore = min(round((launch.restore_seconds or 0.0) * per_second), length - progress)
    return " " * left + (chars[1] * restore + chars[0] * progress).ljust(length, chars[1])


@define_command("status", "URI", quick=True)
def status(request: CommandRequest) -> None:
    """Show how a run is doing, launch by launch."""
    catalog = request.attach_backup(request.open_catalog())
    run = read_status(catalog)
    if request.json:
        print_json(run)
        return

    terminal = shutil.get_terminal_size()
    width = min(max(terminal.columns, _MIN_WIDTH), _MAX_WIDTH)
    uri = truncate_to_width(catalog.primary.uri, width - _LABEL_WIDTH)
    header_lines = _wrap_fields([("Run", uri), *_format_run_fields(run, bool(catalog.backup))], width)
    footer_lines = _wrap_fields(_format_totals(run), width)
    for line in header_lines:
        print_line(line)
    if run.launches:
        # Reserve seven lines: two blank ones, the header, the legend, the earlier launches and two prompts.
        row_count = max(terminal.lines - len(header_lines) - len(footer_lines) - 7, _MIN_LAUNCH_ROWS)
        earlier = run.launches[:-row_count]
        print_line()
        if earlier:
            counts = Counter(launch.outcome for launch in earlier).most_common()
            outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts)
            print_line(truncate_to_width(f"Not shown: {outcomes}. --json has all.", width))
        _print_timeline(run.launches[-row_count:], len(earlier) + 1, width)
        print_line()
    for line in footer_lines:
        print_line(line)


def _wrap_fields(fields: Iterable[tuple[str, str]], width: int) -> list[str]:
    return [
        line
        for label, text in fields
        for line in textwrap.wrap(
            text, width, initial_indent=label.ljust(_LABEL_WIDTH), subsequent_indent=" " * _LABEL_WIDTH
        )
    ]


def _format_run_fields(run: RunStatus, has_backup: bool) -> Iterator[tuple[str, str]]:
    if run.latest:
        suffix = ", final" * run.latest.final + ", not finite" * (run.latest.finite is False)
        yield "Latest", _format_checkpoint_age(run.latest) + suffix
    else:
        yield "Latest", "no checkpoint yet"
    yield "Backup", _format_backup_status(run) if has_backup else "none named"
    sizes = {"": run.stored_bytes, " in the backup": run.backup_stored_bytes}
    yield "Stored", ", and ".join(format_size(n) + label for label, n in sizes.items() if n is not None)


def _format_checkpoint_age(checkpoint: Checkpoint) -> str:
    age = time.time() - checkpoint.created.timestamp()
    if age < -1:
        return f"step {checkpoint.step}, saved by a clock at least {format_duration(-age)} ahead of this one"
    return f"step {checkpoint.step}, saved {format_duration(max(age, 0))} ago"


def _format_backup_status(run: RunStatus) -> str:
    if run.backup_stored_bytes is None:
        return "did not answer"
    if run.backup_lag is None:
        return "read alone, and may be behind"
    if not run.backup_lag:
        return "up to date"
    latest = run.backup_latest
    position = f"at {_format_checkpoint_age(latest)}" if latest else "with no checkpoint"
    return f"{format_count(run.backup_lag, 'save')} behind, {position}"


def _format_totals(run: RunStatus) -> Iterator[tuple[str, str]]:
    def format_bound(name: str, text: str) -> str:
        return f"{run.bounds[name]} {text}" if name in run.bounds else text

    def format_seconds(name: str) -> str:
        return format_bound(name, format_duration(getattr(run, name)))

    if run.launches:
        preemptions = format_bound("preemptions", format_count(run.preemptions, "preemption"))
        yield "Launches", f"{len(run.launches)}, with {preemptions}"
    else:
        yield "Launches", "none recorded"
    if any(launch.stall_seconds is not None for launch in run.launches):
        stall, restores = format_seconds("stall_seconds"), format_seconds("restore_seconds")
        yield "Overhead", f"{stall} of stall, {restores} of restores"
    if run.progress_share is not None:
        share = format_bound("progress_share", f"{run.progress_share:.0%}")
        yield "Progress", f"{share} of {format_seconds('wall_seconds')} of wall time became saved progress"
    for index, note in enumerate(run.notes):
        yield "" if index else "Notes", note
