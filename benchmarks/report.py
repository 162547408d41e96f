"""Markdown tables and the chart, generated from the results file."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.results import Results, get_medians, get_samples
from benchmarks.rows import ROWS

_COLUMN_TITLES = {  # any other metric uses its key as the title
    "seconds": "seconds",
    "cpu_seconds": "client CPU s",
    "server_cpu_seconds": "server CPU s",
    "extra_mib": "extra MiB",
    "requests": "requests",
    "idle_step_ms": "step alone, ms",
    "step_ms": "step in upload, ms",
    "gil_wait_ms": "GIL wait in a step, ms",
    "slowdown": "slowdown",
    "saves": "saves",
    "requests_after_10": "requests after 10 saves",
    "requests_after_all": "requests after all saves",
    "step_us": "µs a step",
}
_CHART_METRICS = ("seconds", "cpu_seconds", "extra_mib")
_HEADLINE_LABELS = {
    "cloudckpt": "cloudckpt, every byte verified",
    "torch+connector": "`torch.save` with the S3 connector",
    "dcp+connector": "DCP with the S3 connector",
}
_BEGIN_MARKER, _END_MARKER = "<!-- python -m benchmarks writes from here -->", "<!-- to here -->"


def format_markdown(results: Results) -> str:
    rows = [row for row in ROWS if row in results]
    blocks = []
    for row in rows:
        blocks += [
            f"### {ROWS[row].title}",
            f"{_format_setup(results[row]['setup'])} {ROWS[row].note}".strip(),
        ]
        blocks += filter(
            None,
            [_format_operation_table(results, row, operation.__name__) for operation in ROWS[row].operations],
        )
    versions: dict[str, set[str]] = {}
    for row in rows:
        for entry in results[row]["contenders"].values():
            for name, version in entry["versions"].items():
                versions.setdefault(name, set()).add(version)
    version_list = ", ".join(f"{name} {' and '.join(sorted(numbers))}" for name, numbers in versions.items())
    machines = "; or ".join(sorted({results[row]["setup"]["hardware"] for row in rows}))
    introduction = f"Each figure is a median, with its range in brackets. The machine has {machines}."
    return "\n\n".join([introduction, *blocks, "### Versions", f"{version_list}."])


def format_headline(results: Results) -> str:
    """Return the summary table for the README."""

    def format_row(name: str) -> list[str]:
        seconds, memory = (
            [get_medians(results, "relay", operation, metric)[name] for operation in ("save", "restore")]
            for metric in ("seconds", "extra_mib")
        )
        return [
            _HEADLINE_LABELS[name],
            *(f"{value:.1f} s" for value in seconds),
            " / ".join(f"{value:,.0f}" for value in memory) + " MiB",
        ]

    measured = filter(results["relay"]["contenders"].__contains__, _HEADLINE_LABELS)
    blocks = [
        _format_table(["", "Save", "Restore", "Extra memory, save / restore"], map(format_row, measured))
    ]
    if lora := get_medians(results, "lora", "second_save", "seconds").get("cloudckpt"):
        blocks.append(f"With a frozen base and LoRA, a save after the first takes {lora:.2f} s.")
    return "\n\n".join(blocks)


def replace_generated_section(page: Path, content: str) -> None:
    """Replace the text between the two markers in `page`."""
    before, begin, rest = page.read_text().partition(_BEGIN_MARKER)
    _, end, after = rest.partition(_END_MARKER)
    if not end:
        raise SystemExit(f"{page} lacks markers. Add the lines {_BEGIN_MARKER} and {_END_MARKER} to it.")
    page.write_text(f"{before}{begin}\n\n{content}\n\n{end}{after}")


def _format_setup(setup: dict[str, Any]) -> str:
    device = "" if setup["device"] == "cpu" else f" The tensors are on {setup['device']}."
    scale_note = "" if setup["scale"] == 1 else f" **This ran at {setup['scale']:g} of the size.**"
    return f"The store is {setup['store']}.{device}{scale_note}"


def _format_operation_table(results: Results, row: str, operation: str) -> str:
    samples_by_name = {
        name: metric_samples
        for name, entry in results[row]["contenders"].items()
        if (metric_samples := entry["samples"].get(operation))
    }
    metrics = {
        metric: None
        for metric_samples in samples_by_name.values()
        for metric in metric_samples
        if metric != "state_mib"
    }
    lines = [
        [
            name,
            str(max(map(len, metric_samples.values()))),
            *(_format_median_and_range(metric_samples.get(metric)) for metric in metrics),
        ]
        for name, metric_samples in samples_by_name.items()
    ]
    titles = [_COLUMN_TITLES.get(metric, metric) for metric in metrics]
    return _format_table([operation.replace("_", " "), "runs", *titles], lines) if lines else ""


def _format_median_and_range(values: list[float] | None) -> str:
    if not values:
        return ""
    median, low, high = map(_format_number, (statistics.median(values), min(values), max(values)))
    return median if low == high else f"{median} ({low}-{high})"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])


def draw_chart(results: Results, path: Path) -> None:
    """Plot the medians of the "relay" row, with error bars from the minimum to the maximum."""
    import matplotlib
    from matplotlib.figure import Figure

    seconds = get_medians(results, "relay", "save", "seconds")
    names = sorted(seconds, key=seconds.__getitem__, reverse=True)
    colors = ["#1f6fb5" if name == "cloudckpt" else "#b5bcc4" for name in names]
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    figure.suptitle(f"{ROWS['relay'].title}; shorter is better", fontweight="bold")
    setup = results["relay"]["setup"]
    figure.supxlabel(
        f"{_format_setup(setup)} The machine has {setup['hardware']}.".replace("**", ""), fontsize=8
    )
    for operation, panels in zip(("save", "restore"), figure.subplots(2, 3, sharey=True), strict=True):
        for metric, panel in zip(_CHART_METRICS, panels, strict=True):
            samples_by_name = get_samples(results, "relay", operation, metric)
            medians = get_medians(results, "relay", operation, metric)
            error_bars = [
                [abs(bound(samples_by_name[name]) - medians[name]) for name in names] for bound in (min, max)
            ]
            bars = panel.barh(names, [medians[name] for name in names], xerr=error_bars, color=colors)
            panel.bar_label(bars, [_format_number(medians[name]) for name in names], padding=3)
            panel.set_title(f"{operation}, {_COLUMN_TITLES[metric]}", loc="left", fontsize=10)
            panel.margins(x=0.18)
            panel.set_xticks([])
            panel.tick_params(length=0)
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    # Make the output deterministic.
    with matplotlib.rc_context({"svg.hashsalt": "cloudckpt"}):
        figure.savefig(path, metadata={"Date": None})
