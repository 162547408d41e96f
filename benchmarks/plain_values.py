"""Long containers of plain Python values, which are stored in the manifest and not in tensors."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import cloudckpt
from benchmarks.operations import Job, Metrics

_VALUE_COUNT = 1_000_000
_CONTAINER_FACTORIES: dict[str, Callable[[int], Any]] = {  # each takes the count of numbers
    "list of floats": lambda count: [index / 7 for index in range(count)],
    "list of inf": lambda count: [math.inf] * count,
    "list of NumPy floats": lambda count: list(np.arange(count) / 7),
    "list of pairs": lambda count: [(index, index / 7) for index in range(count // 2)],
    "list of dicts": lambda count: [{"step": index, "loss": index / 7} for index in range(count // 2)],
    "dict of floats": lambda count: {index: index / 7 for index in range(count // 2)},
}


def save_values(job: Job) -> Metrics:
    return _time_containers(job, _time_save)


def restore_values(job: Job) -> Metrics:
    return _time_containers(job, _time_restore)


def _time_containers(job: Job, time_operation: Callable[[cloudckpt.Checkpointer, Any], float]) -> Metrics:
    job.warm_up()
    metrics: Metrics = {}
    for index, (container_name, factory) in enumerate(_CONTAINER_FACTORIES.items()):
        with cloudckpt.Checkpointer(f"{job.address.uri}/{index}") as checkpointer:
            metrics[f"{container_name}, s"] = time_operation(
                checkpointer, factory(round(_VALUE_COUNT * job.scale))
            )
    return metrics


def _time_save(checkpointer: cloudckpt.Checkpointer, values: Any) -> float:
    start = time.perf_counter()
    checkpointer.save(1, {"values": values})
    return time.perf_counter() - start


def _time_restore(checkpointer: cloudckpt.Checkpointer, expected: Any) -> float:
    state, start = {"values": type(expected)()}, time.perf_counter()
    checkpointer.restore(state)
    seconds = time.perf_counter() - start
    if state["values"] != expected:
        raise ValueError("The restored values differ from what was saved.")
    return seconds
