"""Measure cloudckpt and its peers, merge the samples into a results file, and print a report."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import backends, report, results, tools
from benchmarks.implementations import TransferOptions
from benchmarks.rows import ROWS, Row
from benchmarks.runner import Settings, install_peers, measure_row

_PUBLISHED_RESULTS_PATH = tools.BENCHMARKS_DIRECTORY / "results.json"
_BACKEND_DESCRIPTIONS = {
    backends.start_relayed_minio: "MinIO behind the relay",
    backends.start_sink: "a server on loopback that discards the data",
    backends.start_gcs_server: "a GCS test server on loopback",
    backends.create_directory: "a folder on disk",
    backends.create_tmpfs_directory: "a folder in memory",
}


def _make_list_parser(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse_list(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return text.split(",")

    return parse_list


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--rows", type=_make_list_parser(ROWS), help=f"a comma-separated subset of {', '.join(ROWS)}"
    )
    implementations = {name: None for row in ROWS.values() for name in ("cloudckpt", *row.peers)}
    add_argument(
        "--contenders",
        type=_make_list_parser(implementations),
        help=f"a comma-separated subset of {', '.join(implementations)}",
    )
    add_argument("--repeats", type=int, default=3, help="runs of each measurement (default: 3)")
    add_argument("--scale", type=float, default=1.0, help="a fraction of the full sizes, up to 1")
    add_argument("--quick", action="store_true", help="smoke test: --scale 0.02 --repeats 1")
    add_argument("--uri", help="a directory, or an s3:// or gs:// prefix; runs the rows for that backend")
    add_argument("--device", default="cpu", help="the device of the tensors, such as cuda (default: cpu)")
    add_argument("--threads", type=int, help="override the concurrency of cloudckpt, boto3, s3fs, DCP")
    add_argument("--part-mib", type=int, help="override the part size of boto3, s3fs, s3torchconnector")
    add_argument(
        "--results", type=Path, help="default: benchmarks/results.json; .tools/results.json for a variant"
    )
    add_argument("--report", action="store_true", help="only regenerate the tables and the chart")
    if parser.parse_args().quick:
        parser.set_defaults(scale=0.02, repeats=1)
    args = parser.parse_args()
    if not 0 < args.scale <= 1 or args.repeats < 1:
        parser.error("--scale must be above 0 and at most 1, and --repeats at least 1")
    if args.device != "cpu" and not (args.device.startswith("cuda") and torch.cuda.is_available()):
        parser.error(f"torch has no device {args.device!r}; set --device to cpu, or to cuda with a GPU")
    supported_rows = [
        name for name in ROWS if not args.uri or ROWS[name].backend is backends.get_backend_factory(args.uri)
    ]
    if unsupported_rows := set(args.rows or ()) - set(supported_rows):
        parser.error(
            f"{args.uri} supports the rows {', '.join(supported_rows)}, not {', '.join(unsupported_rows)}"
        )
    args.rows = args.rows or [name for name in supported_rows if ROWS[name].runs_by_default]
    is_variant = args.uri or args.scale != 1 or args.device != "cpu" or args.threads or args.part_mib
    args.results = args.results or (
        tools.TOOLS_DIRECTORY / "results.json" if is_variant else _PUBLISHED_RESULTS_PATH
    )
    return args


def _select_implementations(row: Row, requested: list[str] | None) -> list[str]:
    available = ["cloudckpt", *row.peers]
    return available if requested is None else [name for name in available if name in requested]


def _measure_rows(args: argparse.Namespace) -> None:
    if not args.uri:
        backends.restrict_to_loopback()
    os.environ["CLOUDCKPT_PREEMPTION"] = "signals"  # `loop` polls no metadata service
    signal.signal(
        signal.SIGTERM, signal.default_int_handler
    )  # so that cleanup stops servers and deletes files
    transfer_options = TransferOptions(args.threads, args.part_mib)
    settings = Settings(args.uri, args.scale, args.device, transfer_options, args.repeats)
    implementations_by_row = {
        name: selected
        for name in args.rows
        if (selected := _select_implementations(ROWS[name], args.contenders))
    }
    if not implementations_by_row:
        raise SystemExit("No selected row includes any name in --contenders. See benchmarks/rows.py.")
    install_peers(
        implementation
        for implementations in implementations_by_row.values()
        for implementation in implementations
    )
    for name, implementations in implementations_by_row.items():
        row, start = ROWS[name], time.monotonic()
        print(f"{name}: {row.title}", file=sys.stderr)
        samples = measure_row(row, implementations, settings)
        setup = {
            "store": args.uri or _BACKEND_DESCRIPTIONS[row.backend],
            "device": "cpu" if args.device == "cpu" else torch.cuda.get_device_name(args.device),
            "scale": args.scale,
            "hardware": results.describe_hardware(),
        }
        versions = results.get_versions(minio=not args.uri and row.backend is backends.start_relayed_minio)
        results.merge_results(
            args.results, name, setup, samples, versions=versions, knobs=asdict(transfer_options)
        )
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr)


def main() -> None:
    args = _parse_arguments()
    if not args.report:
        _measure_rows(args)
    if not (all_results := results.read_results(args.results)):
        raise SystemExit(f"{args.results} contains no results. Run without --report first.")
    print(report.format_markdown(all_results))
    is_published, project = args.results.resolve() == _PUBLISHED_RESULTS_PATH, tools.PROJECT_DIRECTORY
    if is_published:
        report.replace_generated_section(project / "docs/performance.md", report.format_markdown(all_results))
    if "relay" in all_results:
        chart_path = project / "docs/performance.svg" if is_published else args.results.with_suffix(".svg")
        report.draw_chart(all_results, chart_path)
        print(f"Wrote {chart_path}", file=sys.stderr)
        if is_published:
            report.replace_generated_section(project / "README.md", report.format_headline(all_results))


if __name__ == "__main__":
    main()
