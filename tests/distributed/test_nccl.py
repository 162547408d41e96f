"""A job under an NCCL default group, with one rank for each GPU. On gloo, the same script runs anywhere."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import cloudckpt
from tests.distributed.jobs import checkpointer, history, launch
from tests.distributed.models import train_step, whole
from tests.state.support import exact

needs_nccl = pytest.mark.skipif(
    not (torch.cuda.is_available() and dist.is_nccl_available()), reason="needs a CUDA device and NCCL"
)


def train(rank, kind, location, signal_at=None):
    """Six steps that depend on each rank's random generator. The last rank gets the signal."""
    device, size = "cuda" if dist.get_backend() == "nccl" else "cpu", dist.get_world_size()
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1)).to(device)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh(device, (size,)))
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}
    torch.manual_seed(rank)
    taken = []
    try:
        for step in checkpointer(location, every=2).loop(state, steps=6):
            if (rank, step) == (size - 1, signal_at):
                os.kill(os.getpid(), signal.SIGTERM)
            train_step(state, torch.rand(3, 5, device=device))
            taken.append(step)
    except cloudckpt.Preempted:
        return taken, None
    return taken, exact(whole(state))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("backend", [pytest.param("nccl", marks=needs_nccl), "gloo"])
def test_a_job_is_saved_preempted_and_resumed_bit_for_bit(new_location, backend, kind):
    # Over more than two ranks, the order of a sum may differ after a relaunch.
    size = min(torch.cuda.device_count(), 2) if backend == "nccl" else 1
    broken, unbroken = new_location("local"), new_location("local")
    left_at = 3 if size == 1 else 4  # several ranks vote during the next step

    assert launch(size, train, kind, broken, 2, backend=backend) == [([*range(left_at)], None)] * size
    assert [checkpoint.step for checkpoint in history(broken)] == [2, left_at]
    resumed = launch(size, train, kind, broken, backend=backend)
    expected = launch(size, train, kind, unbroken, backend=backend)
    assert resumed == [(taken[left_at:], state) for taken, state in expected]
