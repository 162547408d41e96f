"""Runs one row: the implementations alternate, and each measurement runs in a new process."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from benchmarks import backends, operations, tools
from benchmarks.implementations import IMPLEMENTATIONS, TransferOptions
from benchmarks.operations import Job, Metrics
from benchmarks.results import Samples
from benchmarks.rows import Row
from benchmarks.worker import WorkerError, start_worker

type Worker = Callable[..., Metrics]


@dataclass(frozen=True)
class Settings:
    uri: str | None
    scale: float
    device: str
    transfer_options: TransferOptions
    repeats: int


def install_peers(implementations: Iterable[str]) -> None:
    for environment in sorted(set(filter(None, map(_get_environment, implementations)))):
        tools.install_peer(environment)


def _get_environment(implementation: str) -> str | None:
    return IMPLEMENTATIONS[implementation].environment if implementation in IMPLEMENTATIONS else None


def measure_row(row: Row, implementations: Sequence[str], settings: Settings) -> dict[str, Samples]:
    samples: dict[str, Samples] = {name: {} for name in implementations}
    with ExitStack() as stack:
        backend = stack.enter_context(
            backends.create_user_prefix(settings.uri) if settings.uri else row.backend()
        )
        workers = {
            environment: stack.enter_context(start_worker(tools.get_python(environment)))
            for environment in set(map(_get_environment, implementations))
        }
        for worker in workers.values():
            worker(dict)  # waits for its imports, which would take CPU time from the first measurement
        for repeat in range(1 if row.runs_once else settings.repeats):
            first_index = repeat % len(implementations)  # rotate the order, to spread any bias
            for name in [*implementations[first_index:], *implementations[:first_index]]:
                worker = workers[_get_environment(name)]
                for operation in row.operations:
                    metrics = _run_operation(
                        worker, operation, _create_job(row, name, backend, settings), backend
                    )
                    for metric, value in metrics.items():
                        samples[name].setdefault(operation.__name__, {}).setdefault(metric, []).append(value)
                    summary = " ".join(f"{metric}={value:.4g}" for metric, value in metrics.items())
                    print(f"  {repeat + 1} {name} {operation.__name__}: {summary}", file=sys.stderr)
                if row.check_version and repeat == 0 and name != "plain-copy":
                    job = _create_job(row, name, backend, settings)
                    _call_operation(worker, operations.restore, job, row.check_version)
                backend.clear()
    return samples


def _create_job(row: Row, implementation: str, backend: backends.Backend, settings: Settings) -> Job:
    warm_up = (backend.direct_address or backend.address) / f"warm-up-{time.time_ns()}"
    address = backend.address / "run"
    return Job(
        implementation,
        address,
        warm_up,
        row.state,
        settings.scale,
        settings.device,
        settings.transfer_options,
    )


def _run_operation(
    worker: Worker, operation: Callable[[Job], Metrics], job: Job, backend: backends.Backend
) -> Metrics:
    initial_counters = backend.read_counters()
    metrics = _call_operation(worker, operation, job)
    # The counters cover the whole process, and only these operations send little unmeasured traffic.
    if operation in (operations.save, operations.restore):
        metrics |= {name: total - initial_counters[name] for name, total in backend.read_counters().items()}
    if "received_mib" in metrics and metrics.pop("received_mib") < metrics["state_mib"]:
        raise SystemExit(f"{job.implementation} sent the sink fewer bytes than the size of the state.")
    return metrics


def _call_operation(worker: Worker, operation: Callable[..., Metrics], job: Job, *arguments: Any) -> Metrics:
    try:
        return worker(operation, job, *arguments)
    except WorkerError as error:
        message = f"{job.implementation} failed in {operation.__name__}: {error}. Finished rows are kept."
        raise SystemExit(message) from None
