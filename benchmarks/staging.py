"""How often a blocking save copies the bytes of a device to the host.

On the CPU, transposed matrices substitute for device tensors, since they take the same code path.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import psutil
import torch

from benchmarks import states
from benchmarks.operations import Job, Metrics, measure_resources


def save_with_free_memory(job: Job) -> Metrics:
    return _measure_blocking_save(job, after_background_save=False)


def save_after_a_background_save(job: Job) -> Metrics:
    return _measure_blocking_save(job, after_background_save=True)


def save_with_no_free_memory(job: Job) -> Metrics:
    exhausted_memory = psutil.virtual_memory()._replace(available=0)
    with mock.patch.object(psutil, "virtual_memory", lambda: exhausted_memory):
        return _measure_blocking_save(job, after_background_save=False)


def _measure_blocking_save(job: Job, *, after_background_save: bool) -> Metrics:
    job.warm_up()
    job = replace(job, address=job.address / secrets.token_hex(4))  # each operation starts a run
    state = job.build_state(1)
    tensors = dict(states.flatten_tensors(states.get_state_dicts(state)))
    if job.device == "cpu":
        tensors = {name: tensor.t() for name, tensor in tensors.items()}
    staged = [tensor for tensor in tensors.values() if not (tensor.is_cpu and tensor.is_contiguous())]
    with job.open_implementation() as implementation:
        if after_background_save:
            implementation.save_async(1, tensors).result()
        states.fill_state(state, 2)
        with _record_copies(staged) as copy_sizes, measure_resources(job, state) as metrics:
            implementation.save(2, tensors)
        states.fill_state(state, states.BLANK_VERSION)
        implementation.restore(2, tensors)
    states.verify_state(state, 2)
    return {"Crossings of each byte": sum(copy_sizes) / sum(tensor.nbytes for tensor in staged), **metrics}


@contextmanager
def _record_copies(tensors: list[torch.Tensor]) -> Iterator[list[int]]:
    """Record the size of each copy that any thread makes from the storage of `tensors`."""
    storages, copy = {tensor.untyped_storage().data_ptr() for tensor in tensors}, torch.Tensor.copy_
    sizes: list[int] = []

    def counted_copy(target: torch.Tensor, source: torch.Tensor, **options: Any) -> torch.Tensor:
        if source.untyped_storage().data_ptr() in storages:
            sizes.append(source.nbytes)
        return copy(target, source, **options)

    with mock.patch.object(torch.Tensor, "copy_", counted_copy):
        yield sizes
