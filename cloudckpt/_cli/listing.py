"""`cloudckpt show`, `diff`, `ls` and `watch`, which read no tensor data."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from cloudckpt._api.functions import DEFAULT_INTERVAL, RunWatcher
from cloudckpt._cli.output import (
    Cell,
    ExitCode,
    StyledText,
    checkpoint_to_json,
    format_metrics,
    print_diagnostic,
    print_json,
    print_line,
    print_table,
)
from cloudckpt._cli.request import CommandRequest, define_command, latest_option, only_option
from cloudckpt._config.values import format_count, format_size
from cloudckpt._errors import NotFoundError
from cloudckpt._format.manifest import ManifestContent
from cloudckpt._format.outline import OutlineEntry, OutlinePath
from cloudckpt._format.records import Summary
from cloudckpt._repository.log.catalog import Catalog, parse_checkpoint_selector
from cloudckpt._repository.log.discovery import Run, list_runs
from cloudckpt._repository.transfer.fallback import read_exact_checkpoint
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._tools.outline import Outline, build_outline, build_outlines, classify_change

_MAX_VALUE_LENGTH = 60  # characters of a plain value in a table; --json has them all
_STYLES = {"added": "green", "removed": "red", "changed": "yellow", "resharded": "dim"}


@define_command("show", "URI", quick=True)
@latest_option
@only_option
def show(request: CommandRequest, checkpoint: str, only: Sequence[str]) -> None:
    """Show a checkpoint's tree, with dtypes and shapes."""
    summary, entries = _read_checkpoint(
        request.open_existing_run()[0],
        checkpoint,
        lambda reader: build_outline(reader.manifest.content, only),
    )
    if request.json:
        rows = [{"path": _get_key_names(path), **_entry_to_json(entry)} for path, entry in entries.items()]
        print_json({"checkpoint": summary, "entries": rows})
    else:
        print_line(_format_heading(summary))
        if summary.metadata:
            print_line(f"metadata: {json.dumps(summary.metadata, ensure_ascii=False)}")
        print_table(["KEY", "VALUE", "SIZE"], _format_tree_rows(entries), right=["SIZE"])


@define_command("diff", "URI A B", quick=True)
@only_option
def diff(request: CommandRequest, only: Sequence[str]) -> None:
    """Show what changed from checkpoint A to B.

    Each is latest, best, final, finite, tag:NAME, a step or an id.
    """
    catalog, _ = request.open_existing_run()
    (a, first), (b, second) = (
        _read_checkpoint(catalog, request.arguments[name], _read_content_with_shards) for name in "ab"
    )
    before, after = build_outlines([first, second], only)
    pairs = [(_get_key_names(path), before.get(path), after.get(path)) for path in before | after]
    changes = [(keys, kind, old, new) for keys, old, new in pairs if (kind := classify_change(old, new))]
    unchanged = len(pairs) - len(changes)
    if request.json:
        entries = [
            {"path": keys, "change": kind, "a": _entry_to_json(old), "b": _entry_to_json(new)}
            for keys, kind, old, new in changes
        ]
        print_json({"a": a, "b": b, "changes": entries, "unchanged": unchanged})
        return
    print_line(f"A: {_format_heading(a)}")
    print_line(f"B: {_format_heading(b)}")
    rows = [
        (StyledText(kind, _STYLES[kind]), "/".join(keys), _format_change(old, new))
        for keys, kind, old, new in changes
    ]
    if rows:
        print_table(["CHANGE", "KEY", "VALUE"], rows)
    print_line(f"{len(changes)} different, {unchanged} unchanged.")


def _read_checkpoint[T](
    catalog: Catalog, which: str, read: Callable[[CheckpointReader], T]
) -> tuple[Summary, T]:
    selector = parse_checkpoint_selector(which)
    return read_exact_checkpoint(catalog, selector, lambda reader: (reader.summary, read(reader)))


def _read_content_with_shards(reader: CheckpointReader) -> ManifestContent:
    reader.locate_all_tensors()
    list(reader.manifest.content.ranks)  # read now, so that corruption falls back to the other copy
    return reader.manifest.content


def _format_heading(summary: Summary) -> str:
    fields = [
        str(summary),
        f"{summary.to_checkpoint().created:%Y-%m-%d %H:%M:%S} UTC",
        format_size(summary.size),
        "final" if summary.final else "",
        *(f"tag:{name}" for name in summary.tags or ()),
        {True: "finite", False: "not finite", None: ""}[summary.finite],
        format_metrics(summary),
    ]
    return ", ".join(filter(None, fields))


def _format_tree_rows(entries: Outline) -> Iterator[list[Cell]]:
    printed: set[OutlinePath] = set()
    for path, entry in entries.items():
        for depth in range(1, len(path)):
            if path[:depth] not in printed:
                printed.add(path[:depth])
                yield [StyledText("  " * (depth - 1) + path[depth - 1].text, "bold"), "", ""]
        size = format_size(entry.tensor.nbytes) if entry.tensor else ""
        yield ["  " * (len(path) - 1) + path[-1].text, _format_entry(entry), size]


def _get_key_names(path: OutlinePath) -> list[str]:
    return [key.text for key in path]


def _format_change(a: OutlineEntry | None, b: OutlineEntry | None) -> str:
    return " -> ".join(dict.fromkeys(_format_entry(entry) for entry in (a, b) if entry))


def _format_entry(entry: OutlineEntry) -> str:
    if entry.tensor:
        return f"{entry.tensor.dtype} {list(entry.tensor.shape)}"
    return entry.text if len(entry.text) <= _MAX_VALUE_LENGTH else entry.text[: _MAX_VALUE_LENGTH - 3] + "..."


def _entry_to_json(entry: OutlineEntry | None) -> Any:
    if entry is None:
        return None
    if entry.tensor is None:
        return {"repr": entry.text}
    return {"dtype": entry.tensor.dtype, "shape": entry.tensor.shape, "size": entry.tensor.nbytes}


@define_command("ls", "URI", quick=True)
@click.option("-r", "--recursive", is_flag=True, help="List the runs at and below URI.")
def ls(request: CommandRequest, recursive: bool) -> ExitCode:
    """List a run's checkpoints, oldest first, or with -r the runs of a sweep."""
    return _list_runs(request) if recursive else _list_checkpoints(request)


def _list_runs(request: CommandRequest) -> ExitCode:
    catalog = request.open_catalog()
    runs = list_runs(catalog)
    if not runs:
        raise NotFoundError(f"There is no run at or below {catalog.primary.uri}. Check the URI.")
    if request.json:
        print_json({"runs": runs})
    else:
        size_headers = ["STORED", "BACKUP"][: len(catalog.locations)]
        headers = ["RUN", "STEP", "AGE", *size_headers, "MARKS", "BEST"]
        rows = (_format_run_row(run, len(size_headers)) for run in runs)
        print_table(headers, rows, right=["STEP", "AGE", *size_headers])
        stored_bytes = sum(run.stored_bytes or 0 for run in runs)
        print_line(f"{format_count(len(runs), 'run')}, {format_size(stored_bytes)} stored.")
    for run in runs:
        if run.error:
            print_diagnostic("error", f"{run.name}: {run.error}")
    return ExitCode.PROBLEM_FOUND if any(run.error for run in runs) else ExitCode.SUCCESS


def _format_run_row(run: Run, location_count: int) -> list[Cell]:
    step, age, best, labels = "-", "-", "", {}
    if latest := run.latest:
        step, age = str(latest.step), _format_age(latest.created.timestamp())
        labels = {"final": latest.final, "not-finite": latest.finite is False}
    if run.best:
        best = f"step {run.best.step}"
        if (score := run.best.metrics.get(run.best_metric or "")) is not None:
            best = f"{run.best_metric}={score:.5g} at {run.best.step}"
    sizes = ["-" if size is None else format_size(size) for size in (run.stored_bytes, run.backup_bytes)]
    return [run.name, step, age, *sizes[:location_count], _format_labels(labels | {"error": run.error}), best]


def _format_labels(labels: dict[str, Any]) -> StyledText:
    """Join the labels whose values are true."""
    names = [name for name, applies in labels.items() if applies]
    return StyledText(" ".join(names), "red" if "not-finite" in names or "error" in names else "green")


def _list_checkpoints(request: CommandRequest) -> ExitCode:
    catalog, heads = request.open_existing_run()
    latest, best = catalog.find_latest(heads), catalog.find_best(heads)
    summaries, last_finite = catalog.list_summaries(heads), catalog.find_last_finite(heads)
    copies = {(location, commit.summary.id) for location, commit in catalog.list_copies(heads)}

    def get_flags(summary: Summary) -> dict[str, Any]:
        return {
            "latest": latest is not None and summary.id == latest.id,
            "best": best is not None and summary.id == best.id,
            "in_primary": (catalog.primary, summary.id) in copies if catalog.primary in heads else None,
            "in_backup": (catalog.backup, summary.id) in copies if catalog.backup in heads else None,
        }

    if request.json:
        entries = [checkpoint_to_json(summary) | get_flags(summary) for summary in summaries]
        print_json({"checkpoints": entries})
    elif summaries:
        headers = ["STEP", "ID", "AGE", "SIZE", "NEW", "MARKS", "METRICS"]
        rows = (
            _format_checkpoint_row(summary, get_flags(summary), summary == last_finite)
            for summary in summaries
        )
        print_table(headers, rows, right=["STEP", "AGE", "SIZE", "NEW"])
    else:
        print_line(f"{catalog.primary.uri} has no checkpoint yet.")
    return ExitCode.SUCCESS


def _format_checkpoint_row(summary: Summary, flags: dict[str, Any], is_last_finite: bool) -> list[Cell]:
    labels = {
        "latest": flags["latest"],
        "best": flags["best"],
        "final": summary.final,
        **{f"tag:{name}": True for name in summary.tags or ()},
        "last-finite": is_last_finite and summary.finite and not flags["latest"],
        "not-finite": summary.finite is False,
        "backup-only" if flags["in_primary"] is False else "backup": flags["in_backup"],
    }
    sizes = format_size(summary.size), format_size(summary.uploaded_bytes)
    identity = str(summary.step), StyledText(summary.id, "dim")
    return [*identity, _format_age(summary.created), *sizes, _format_labels(labels), format_metrics(summary)]


def _format_age(created: float) -> str:
    seconds = time.time() - created
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


@define_command("watch", "URI", quick=True)
@click.option("--interval", metavar="TIME", default=DEFAULT_INTERVAL, help="The longest pause between looks.")
def watch(request: CommandRequest, interval: str) -> None:
    """Print each checkpoint as it appears, until the final one. With --json, one object a line."""
    for summary in RunWatcher(request.open_catalog(), interval).iterate_checkpoints():
        if request.json:
            print_json({"checkpoint": summary}, indent=None)
        else:
            fields = str(summary), format_size(summary.size), "final" * summary.final, format_metrics(summary)
            print_line("  ".join(filter(None, fields)))
        sys.stdout.flush()
