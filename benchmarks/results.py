"""The results file: every sample by row and implementation, with its hardware and versions."""

import json
import os
import platform
import re
import statistics
import subprocess
import sysconfig
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks import tools

Samples = dict[str, dict[str, list[float]]]  # by operation, then by metric
Results = dict[str, Any]  # {row: {"setup": {...}, "contenders": {name: {"samples": Samples, ...}}}}

_PACKAGES = ("cloudckpt", "torch", "boto3", "safetensors", "google-cloud-storage")
_PEER_PACKAGES = {
    "s3torchconnector": "s3torchconnector",
    "s3fs": "s3fs",
    "torchsnapshot": "torchsnapshot",
    "orbax": "orbax-checkpoint",
}


def read_results(path: Path) -> Results:
    results: Results = json.loads(path.read_text()) if path.exists() else {}
    return results


def merge_results(
    path: Path, row: str, setup: dict[str, Any], measured: dict[str, Samples], **metadata_fields: Any
) -> None:
    """Replace the entries in `measured`. The row's other entries are kept only if `setup` is unchanged."""
    results = read_results(path)
    if results.get(row, {}).get("setup") != setup:
        results[row] = {"setup": setup, "contenders": {}}
    metadata_fields |= {"date": date.today().isoformat()}
    for name, samples in measured.items():
        results[row]["contenders"][name] = {**metadata_fields, "samples": samples}
    path.parent.mkdir(parents=True, exist_ok=True)
    # One line for each list of samples.
    text = re.sub(r"\[\n[^][]*\]", lambda match: _format_samples(match[0]), json.dumps(results, indent=1))
    path.write_text(text + "\n")


def _format_samples(samples: str) -> str:
    return json.dumps([round(value, 4) for value in json.loads(samples)])


def get_samples(results: Results, row: str, operation: str, metric: str) -> dict[str, list[float]]:
    """Return the samples of `metric` for each implementation that has any."""
    return {
        name: values
        for name, entry in results.get(row, {}).get("contenders", {}).items()
        if (values := entry["samples"].get(operation, {}).get(metric))
    }


def get_medians(results: Results, row: str, operation: str, metric: str) -> dict[str, float]:
    samples_by_name = get_samples(results, row, operation, metric)
    return {name: statistics.median(values) for name, values in samples_by_name.items()}


def describe_hardware() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return f"{cores} cores of {models[0] if models else platform.machine()}, {memory:.0f} GiB"


def get_versions(*, minio: bool) -> dict[str, str]:
    versions = {"Linux": platform.release(), "Python": platform.python_version()}
    versions |= {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    for peer, name in _PEER_PACKAGES.items():
        for package in metadata.distributions(name=name, path=[str(tools.get_site_packages(peer))]):
            versions[name] = package.version
            if (python_version := tools.get_python_version(peer)) != sysconfig.get_python_version():
                versions[name] += f" on Python {python_version}"
    if minio:
        versions["MinIO"] = subprocess.check_output(
            [tools.find_or_install_minio(), "--version"], text=True
        ).split()[2]
    return versions
