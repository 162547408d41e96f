"""Terminal output. Text may come from a checkpoint, so it is always escaped and never parsed as markup."""

import json
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from enum import IntEnum
from typing import Any, NamedTuple

import click

from cloudckpt._format.records import Checkpoint, Summary

_MIN_WRAP_WIDTH = 30  # a wrapped column is at least this wide


class ExitCode(IntEnum):
    """The command's exit status."""

    SUCCESS = 0
    PROBLEM_FOUND = 1
    USAGE_ERROR = 2
    NOT_FOUND = 3
    FAILED = 4
    NONDETERMINISTIC = 5
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class StyledText(NamedTuple):
    """A table cell, with the style that it has on a terminal."""

    text: str
    style: str  # "bold", "dim", a colour or ""


type Cell = str | StyledText


def escape_text(text: str) -> str:
    """Escape control and bidirectional characters, and those that stdout cannot encode."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_line(text: str = "") -> None:
    sys.stdout.write(escape_text(text) + "\n")


def print_diagnostic(level: str, text: str) -> None:
    sys.stderr.write(f"{level}: {escape_text(text)}\n")  # in one write, or a progress bar would parse it


def print_json(value: object, indent: int | None = 2) -> None:
    sys.stdout.write(json.dumps(value, indent=indent, allow_nan=False, default=_convert_to_json) + "\n")


def _convert_to_json(value: Any) -> Any:
    """Convert a checkpoint, a time, or one of the public dataclasses such as `RunStatus`."""
    if isinstance(value, Checkpoint | Summary):
        return checkpoint_to_json(value)
    return value.isoformat(timespec="seconds") if isinstance(value, datetime) else vars(value)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[Cell]], *, right: Collection[str] = (), wrap: bool = False
) -> None:
    """Right-align the columns named in `right`. With `wrap`, wrap the last column to the terminal's width.

    Rich's tables are not used: at a millisecond per row, a long run or a large model would take seconds.
    """
    table = [[StyledText(header, "bold") for header in headers]]
    for row in rows:
        cells = (cell if isinstance(cell, StyledText) else StyledText(cell, "") for cell in row)
        table.append([StyledText(escape_text(text), style) for text, style in cells])
    widths = [max(get_text_width(cell.text) for cell in column) for column in zip(*table, strict=True)]
    indent = sum(width + 2 for width in widths[:-1])
    is_terminal = sys.stdout.isatty()
    use_colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    wrap_width = max(shutil.get_terminal_size().columns - indent, _MIN_WRAP_WIDTH)
    for line in table:
        if wrap and is_terminal:
            wrapped = textwrap.wrap(line[-1].text, wrap_width, break_long_words=False, break_on_hyphens=False)
            line[-1] = line[-1]._replace(text=("\n" + " " * indent).join(wrapped))
        padded = []
        for header, width, (text, style) in zip(headers, widths, line, strict=True):
            padding = " " * (width - get_text_width(text))
            if use_colour and style:
                colour = None if style in ("bold", "dim") else style
                text = click.style(text, colour, bold=style == "bold" or None, dim=style == "dim" or None)
            padded.append(padding + text if header in right else text + padding)
        sys.stdout.write("  ".join(padded).rstrip() + "\n")


def get_text_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def format_duration(seconds: float) -> str:
    """Format with at most two units, such as "3h 20m"."""
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, days = minutes // 60, minutes // 1440
    if days:
        return f"{days}d {hours % 24}h"
    return f"{hours}h {minutes % 60}m" if hours else f"{minutes}m {rest}s"


def truncate_to_width(text: str, width: int) -> str:
    """Escape `text` and fit it into `width` columns. Omit the middle, since names differ at their ends."""
    text = escape_text(text)
    short, kept_length = text, width
    while max(len(short), get_text_width(short)) > width and kept_length > 2:
        kept_length -= 1
        short = f"{text[: kept_length - kept_length // 2]}~{text[-(kept_length // 2) :]}"
    return short


def format_metrics(summary: Summary) -> str:
    return " ".join(f"{name}={float(value):.5g}" for name, value in summary.metrics.items())


def checkpoint_to_json(checkpoint: Checkpoint | Summary) -> dict[str, Any]:
    """Return a checkpoint's JSON form. The fields are explicit, so that none is published by accident."""
    if isinstance(checkpoint, Summary):
        checkpoint = checkpoint.to_checkpoint()
    metrics = checkpoint.metrics.items()
    return {
        "id": checkpoint.id,
        "step": checkpoint.step,
        "metrics": {name: value if math.isfinite(value) else str(value) for name, value in metrics},
        "created": checkpoint.created,
        "final": checkpoint.final,
        "finite": checkpoint.finite,
        "tags": list(checkpoint.tags),
        "size": checkpoint.size,
        "uploaded_bytes": checkpoint.uploaded_bytes,
        "metadata": checkpoint.metadata,
    }
