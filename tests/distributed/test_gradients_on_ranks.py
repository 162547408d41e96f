"""Accumulated gradients under DDP and FSDP2, on the same and on another number of ranks."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn.parallel import DistributedDataParallel

import cloudckpt
from tests.distributed.jobs import assert_same, launch
from tests.distributed.models import line, noise

LAYOUTS = ["ddp", "ddp_no_sync", "fsdp", "fsdp_no_sync"]


def train(uri, layout, step_count):
    """Each global batch has six samples, and three batches make one optimizer step."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))
    if layout.startswith("ddp"):
        model = DistributedDataParallel(model, gradient_as_bucket_view=layout == "ddp")
    else:
        dtypes = (torch.bfloat16, torch.float32) if "mixed" in layout else ()
        for module in (model[0], model):
            fully_shard(module, mesh=line(), mp_policy=MixedPrecisionPolicy(*dtypes))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with cloudckpt.Checkpointer(uri) as ckpt:
        for step in ckpt.loop({"model": model, "optimizer": optimizer}, steps=step_count):
            is_last = step % 3 == 2
            if step % 3 == 0:
                optimizer.zero_grad()
            if layout.startswith("fsdp_no_sync"):
                model.set_requires_gradient_sync(is_last)
            with model.no_sync() if layout == "ddp_no_sync" and not is_last else nullcontext():
                batch = noise(step, 6, 4).chunk(dist.get_world_size())[dist.get_rank()]
                model(batch).square().mean().backward()
            if is_last:
                optimizer.step()
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def save_on_two_ranks(rank, directory):
    results = {}
    for layout in [*LAYOUTS, "fsdp_no_sync_mixed"]:
        results[layout] = train(directory / f"{layout}-expected", layout, 6)
        train(directory / f"{layout}-resized", layout, 5)
        for step_count in (1, 4, 5):
            train(directory / layout, layout, step_count)
        assert_same(train(directory / layout, layout, 6), results[layout])

    def build_state():
        weight = nn.Parameter(DTensor.from_local(torch.ones(2), line(), [Replicate()]))
        return {"weight": weight, "optimizer": torch.optim.SGD([weight])}

    saved, restored = build_state(), build_state()
    saved["weight"].grad = DTensor.from_local(noise(rank, 2), line(), [Partial()])
    with cloudckpt.Checkpointer(directory / "partial") as ckpt:
        ckpt.save(1, saved)
        ckpt.restore(restored)
    assert_same(restored["weight"].grad.full_tensor(), noise(0, 2) + noise(1, 2))
    return results


def resume_on_three_ranks(rank, directory):
    return {layout: train(directory / f"{layout}-resized", layout, 6) for layout in LAYOUTS}


def test_accumulation_resumes_on_any_number_of_ranks(tmp_path):
    expected, _ = launch(2, save_on_two_ranks, tmp_path)
    first, *others = launch(3, resume_on_three_ranks, tmp_path)
    torch.testing.assert_close(first, {layout: expected[layout] for layout in LAYOUTS})
    assert_same(others, [first, first])

    weight = nn.Parameter(torch.ones(2))
    with pytest.raises(cloudckpt.MismatchError, match="gradient that is not reduced"):
        cloudckpt.Checkpointer(tmp_path / "partial").restore(
            {"weight": weight, "optimizer": torch.optim.SGD([weight])}
        )
