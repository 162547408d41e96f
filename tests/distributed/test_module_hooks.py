"""Load hooks, casts and tensor subclasses on several ranks."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode

import cloudckpt
from tests.distributed.jobs import assert_same, checkpointer, launch
from tests.distributed.models import line, noise, sharded
from tests.state.test_subclasses import Scaled, optimizer_with, parts, scaled


def restore_into_shards(rank, location):
    saved = {"0.weight": noise(0, 3, 5), "0.bias": noise(1, 3), "1.kernel": noise(2, 1, 3)}
    ckpt, seen = checkpointer(location), []
    ckpt.save(1, {"model": saved, "tensor": noise(3, 5, 2)})

    def double(module, state, prefix, *_):
        seen.append(isinstance(state["0.weight"], DTensor))
        state["0.weight"] = state["0.weight"] * 2

    def rename(module, state, prefix, *_):
        state["1.weight"] = state.pop("1.kernel")

    def make(dtype, doubles):
        model = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 1, bias=False)).to(dtype)
        if doubles:
            model[0].register_load_state_dict_pre_hook(double)
        model[1].register_load_state_dict_pre_hook(rename)
        return {"model": fully_shard(model, mesh=line()), "tensor": sharded(torch.zeros(5, 2, dtype=dtype))}

    for dtype, doubles in (torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True):
        state = make(dtype, doubles)
        with CommDebugMode() as communication:
            ckpt.restore(state, strict=dtype is torch.float32)
        assert communication.get_total_counts() == 0
        expected = [saved["0.weight"] * (1 + doubles), saved["0.bias"], saved["1.kernel"], noise(3, 5, 2)]
        found = [tensor.full_tensor().detach() for tensor in (*state["model"].parameters(), state["tensor"])]
        assert_same(found, [tensor.to(dtype) for tensor in expected])
    assert seen == [True, True]


def test_hooks_and_casts_under_fsdp(local):
    launch(2, restore_into_shards, local)


def save_subclasses(rank, location):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Module()
        model.weight = nn.Parameter(scaled(nested=True), requires_grad=False)
        torch.manual_seed(seed + rank)
        model.register_buffer("table", scaled())
        return {"model": model, "own": cloudckpt.PerRank(scaled())}

    ckpt, saved, live = checkpointer(location), make(0), make(7)
    ckpt.save(1, saved)
    ckpt.restore(live)
    assert parts(live["model"].weight) == parts(saved["model"].weight)
    assert parts(live["own"].value) == parts(saved["own"].value)

    tensor = sharded(noise(0, 4, 3))
    tensor._local_tensor = scaled()
    with pytest.raises(cloudckpt.UnsupportedValueError, match="a DTensor whose shards are each a Scaled"):
        ckpt.save(2, {"x": tensor})

    cloudckpt.register(Scaled)
    torch.manual_seed(0)
    ckpt.save(3, {"optimizer": optimizer_with(scaled())})
    with pytest.raises(cloudckpt.MismatchError, match="a tensor subclass, which cannot be split"):
        ckpt.restore({"optimizer": torch.optim.SGD([nn.Parameter(sharded(noise(0, 2, 3)))])})
    return saved["model"].table.scale, live["model"].table.scale


def test_subclasses_are_replicated_or_per_rank_and_never_sharded(local):
    (saved, first), (_, second) = launch(2, save_subclasses, local)
    assert_same([first, second], [saved, saved])  # the buffers of rank 0 count for all
