"""The measurements. Each function runs in a separate process and returns its metrics."""

import gc
import mmap
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import states
from benchmarks.backends import Address
from benchmarks.implementations import IMPLEMENTATIONS, Implementation, TransferOptions

Metrics = dict[str, float]
_WARM_BYTES = int(os.environ.get("BENCH_WARM_GIB", 4)) << 30

warnings.filterwarnings("ignore", "torch.distributed is disabled")


@dataclass(frozen=True)
class Job:
    implementation: str
    address: Address
    warm_up_address: Address
    state: str
    scale: float
    device: str
    transfer_options: TransferOptions

    def open_implementation(self) -> "closing[Implementation]":
        return closing(IMPLEMENTATIONS[self.implementation](self.address, self.device, self.transfer_options))

    def build_state(self, version: int) -> states.State:
        state = states.build_state(self.state, self.scale, self.device)
        states.fill_state(state, version)
        return state

    def warm_up(self, *, restore: bool = False) -> None:
        """Trigger lazy imports with a tiny checkpoint. The measured operation still creates its client."""
        tiny_job = replace(self, address=self.warm_up_address, state="tiny")
        with tiny_job.open_implementation() as implementation:
            implementation.save(1, tiny_job.build_state(1))
            if restore:
                implementation.restore(1, tiny_job.build_state(states.BLANK_VERSION))

    def synchronize(self) -> None:
        if self.device != "cpu":
            torch.accelerator.synchronize(self.device)


def _read_status_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


@contextmanager
def measure_resources(job: Job, state: states.State) -> Iterator[Metrics]:
    """Yield a dict that receives the block's elapsed seconds, CPU time and extra memory on exit."""
    size = states.get_state_bytes(state)
    metrics: Metrics = {"state_mib": size / 2**20}
    gc.collect()
    # A virtual machine returns idle pages to its host. Fault them in before the measurement starts.
    mmap.mmap(-1, min(_WARM_BYTES, 4 * size) or 1, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
    job.synchronize()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident set size
    resident, cpu, start = _read_status_mib("VmRSS"), time.process_time(), time.perf_counter()
    yield metrics
    job.synchronize()
    metrics["seconds"] = time.perf_counter() - start
    metrics["cpu_seconds"] = time.process_time() - cpu
    metrics["extra_mib"] = max(0.0, _read_status_mib("VmHWM") - resident)


def save(job: Job) -> Metrics:
    job.warm_up()
    state = job.build_state(1)
    with job.open_implementation() as implementation, measure_resources(job, state) as metrics:
        implementation.save(1, state)
    return metrics


def second_save(job: Job) -> Metrics:
    state = job.build_state(1)
    with job.open_implementation() as implementation:
        implementation.save(1, state)
        states.fill_state(state, 2)
        with measure_resources(job, state) as metrics:
            implementation.save(2, state)
    return metrics


def restore(job: Job, version: int = 1, *, cold: bool = False) -> Metrics:
    job.warm_up(restore=True)
    state = job.build_state(states.BLANK_VERSION)
    if os.path.isabs(job.address.uri):
        _set_page_cache(Path(job.address.uri), cold=cold)
    with job.open_implementation() as implementation, measure_resources(job, state) as metrics:
        implementation.restore(version, state)
    states.verify_state(state, version)
    return metrics


def cold_restore(job: Job) -> Metrics:
    return restore(job, cold=True)


def _set_page_cache(directory: Path, *, cold: bool) -> None:
    """Drop every file from the page cache, or read every file into it, however it was written."""
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


def save_async(job: Job) -> Metrics:
    """Measure the stall of a second background save, and the slowdown of training during its upload."""
    state = job.build_state(1)
    with job.open_implementation() as implementation:
        implementation.save_async(1, state).result()
        states.fill_state(state, 2)
        step = _make_training_step(job)
        with measure_resources(job, state) as metrics:
            upload = implementation.save_async(2, state)
        if not upload.done():
            metrics |= _measure_slowdown(step, upload)
        upload.result()
    return metrics


def _make_training_step(job: Job) -> Callable[[], None]:
    """Return a step of many small operations, which is the most sensitive to GIL contention."""
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True, device=job.device)
    optimizer = torch.optim.AdamW(layer.parameters())
    batch = torch.randn(4, 32, 128, device=job.device)

    def step() -> None:
        optimizer.zero_grad()
        layer(batch).square().mean().backward()
        optimizer.step()
        job.synchronize()

    step()
    return step


def _measure_slowdown(step: Callable[[], None], upload: "Future[Any]") -> Metrics:
    torch.set_num_threads(1)  # leaves a core to the upload, as a step on a GPU would
    busy, blocked = _time_steps(step, upload.done)
    deadline = time.monotonic() + 0.5
    idle, idle_blocked = _time_steps(step, lambda: time.monotonic() > deadline)
    return {
        "step_ms": busy * 1e3,
        "idle_step_ms": idle * 1e3,
        "slowdown": busy / idle,
        "gil_wait_ms": max(0.0, blocked - idle_blocked) * 1e3,
    }


def _time_steps(step: Callable[[], None], is_finished: Callable[[], bool]) -> tuple[float, float]:
    """Return the mean seconds of a step, and the part of them in which the thread was not runnable."""

    def get_runnable_seconds() -> float:
        run_queue_seconds = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
        return time.thread_time() + run_queue_seconds

    steps, before, start = 0, get_runnable_seconds(), time.perf_counter()
    while not steps or not is_finished():
        step()
        steps += 1
    seconds = time.perf_counter() - start
    return seconds / steps, (seconds - (get_runnable_seconds() - before)) / steps


def idle_loop(job: Job) -> Metrics:
    import cloudckpt

    steps = max(1000, round(200_000 * job.scale))
    with cloudckpt.Checkpointer(job.address.uri, every="10m") as checkpointer:
        for step in checkpointer.loop(job.build_state(1), steps=steps + 1):
            if step == 0:  # after the claim
                start = time.perf_counter()
            elif step == steps:  # before the final save
                seconds = time.perf_counter() - start
    return {"step_us": seconds / steps * 1e6}


def find_latest(job: Job) -> Metrics:
    """Count the requests of a relaunch's `restore`, after a short run and after a long one."""
    import cloudckpt

    state, short_run_saves, long_run_saves = job.build_state(1), 10, max(20, round(2000 * job.scale))
    metrics: Metrics = {"saves": long_run_saves}
    with cloudckpt.Checkpointer(job.address.uri, keep_last=3) as writer:
        for step in range(1, long_run_saves + 1):
            states.fill_state(state, version := 1 + step % 7)
            writer.save(step, state)
            if step in (short_run_saves, long_run_saves):
                writer.wait()
                restored = job.build_state(states.BLANK_VERSION)
                with _record_reads() as requests, cloudckpt.Checkpointer(job.address.uri) as reader:
                    reader.restore(restored)
                states.verify_state(restored, version)
                metrics["requests_after_10" if step == short_run_saves else "requests_after_all"] = len(
                    requests
                )
    return metrics


@contextmanager
def _record_reads() -> Iterator[list[str]]:
    """Record `LocalStore` reads as bucket requests, with one request for each 1,000 listed keys."""
    from cloudckpt.stores._local import LocalStore

    requests: list[str] = []
    read, list_entries = LocalStore.read, LocalStore.list

    def counted_read(store: LocalStore, key: str, *args: Any, **options: Any) -> Any:
        requests.append(key)
        return read(store, key, *args, **options)

    def counted_list(store: LocalStore, directory: str) -> Any:
        entries = list(list_entries(store, directory))
        requests.extend([directory] * (1 + len(entries) // 1000))
        return iter(entries)

    with mock.patch.multiple(LocalStore, read=counted_read, list=counted_list):
        yield requests
