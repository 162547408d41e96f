"""The stall of a save in `loop` with `Tuning(overlap=True)`, and the memory of its snapshot."""

import gc
import time

import psutil
import torch

from benchmarks import operations, states
from benchmarks.operations import Job, Metrics

NAME = "cloudckpt-overlap"
_PASS_SECONDS = 0.25  # a forward and a backward pass on a GPU, which leave the host idle


def save_async(job: Job) -> Metrics:
    """The other implementations have no loop, and call their own `save_async`."""
    return _measure_loop_save(job) if job.implementation == NAME else operations.save_async(job)


def _measure_loop_save(job: Job) -> Metrics:
    import cloudckpt

    state = job.build_state(1)
    optimizer, size = state["optimizer"], states.get_state_bytes(state)
    for parameter in state["model"]:
        parameter.grad = torch.zeros_like(parameter)
    step_start_times: list[float] = []
    optimizer.register_step_pre_hook(
        lambda *_: step_start_times.append(time.perf_counter())
    )  # runs after the wait

    def run_step(version: int) -> float:
        """Return the seconds that the step was blocked. Then finish the save, and fill in `version`."""
        start = time.perf_counter()
        optimizer.step(lambda: [entry["step"].zero_() for entry in optimizer.state.values()])
        checkpointer.wait()
        states.fill_state(state, version)
        gc.collect()
        job.synchronize()
        return step_start_times[-1] - start

    options = {"endpoint_url": job.address.endpoint} if job.address.endpoint else None
    tuning = cloudckpt.Tuning(overlap=True)
    initial_bytes = _get_shared_bytes()
    with cloudckpt.Checkpointer(
        job.address.uri, storage_options=options, every=1, tuning=tuning
    ) as checkpointer:
        loop = checkpointer.loop(state)
        for _ in range(2):
            next(loop)
            run_step(1)
        next(loop)
        immediate_wait = run_step(2)
        start = time.perf_counter()
        next(loop)
        stall = time.perf_counter() - start
        time.sleep(_PASS_SECONDS)
        delayed_wait = run_step(2)
        snapshot_bytes = _get_shared_bytes() - initial_bytes
    return {
        "seconds": stall,
        f"next step waits s, after {_PASS_SECONDS} s of passes": delayed_wait,
        "next step waits s, at once": immediate_wait,
        "snapshot / state": snapshot_bytes / size,
        "MiB kept after close": (_get_shared_bytes() - initial_bytes) / 2**20,
    }


def _get_shared_bytes() -> int:
    """Return the size of this process's anonymous shared mappings, which back the snapshots."""
    return sum(
        mapping.size for mapping in psutil.Process().memory_maps() if mapping.path.startswith("/dev/zero")
    )
