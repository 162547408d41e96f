"""Overlapped saves of sharded state, and a snapshot that fails on one rank."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import cloudckpt
from cloudckpt._state.save import snapshot
from tests.distributed.jobs import assert_same, checkpointer, launch, load, steps
from tests.distributed.models import line
from tests.training.late_copies import held_back


def job(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if kind == "zero":
        return {"model": model, "optimizer": ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)}
    fully_shard(model, mesh=line())
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def train(ckpt, state):
    for step in ckpt.loop(state, steps=4):
        state["optimizer"].zero_grad()
        state["model"](torch.full((2, 4), step + 1.0)).square().mean().backward()
        state["optimizer"].step()


def train_both_ways(rank, folder):
    late = {}
    for kind in ("fsdp2", "zero"):
        for overlap in (False, True):
            tuning = cloudckpt.Tuning(overlap=overlap)
            with (
                held_back() as held,
                cloudckpt.Checkpointer(f"{folder}/{kind}-{overlap}", every=2, tuning=tuning) as ckpt,
            ):
                train(ckpt, job(kind))
        late[kind] = {name.split("/")[-1].split("@")[0] for name in held.names}
    return late


def test_sharded_state_is_copied_late_and_is_the_same(tmp_path):
    for late in launch(2, train_both_ways, tmp_path):
        assert all(names >= {"0.weight", "1.bias", "exp_avg"} for names in late.values())
    for kind in ("fsdp2", "zero"):
        plain, overlapped = (cloudckpt.load(tmp_path / f"{kind}-{overlap}", 2) for overlap in (False, True))
        assert_same(overlapped["model"], plain["model"])
        assert_same(overlapped["optimizer"]["state"], plain["optimizer"]["state"])


def fail_to_copy(rank, location):
    """Both ranks stay alive, so only a message can end the other's wait before the test's deadline."""

    def broken(module):
        return (
            mock.patch.object(module, "run_copies", side_effect=MemoryError("no copy"))
            if rank
            else nullcontext()
        )

    def fails():
        return (
            pytest.raises(MemoryError)
            if rank
            else pytest.raises(cloudckpt.CheckpointError, match=r"On rank 1.*no copy")
        )

    with checkpointer(location, every=2, tuning=cloudckpt.Tuning(overlap=True)) as ckpt:
        with broken(snapshot), fails():
            train(ckpt, job("zero"))
        with broken(snapshot), fails():
            ckpt.save_async(1, {"x": torch.ones(1)})
            ckpt.wait()
        ckpt.save_async(7, {"x": torch.ones(1)})


def test_a_rank_whose_copy_fails_tells_the_others(local):
    launch(2, fail_to_copy, local)
    assert steps(local) == [7] and load(local)["x"] == 1


def write_early_on_rank_1(rank, location):
    state = job("zero")
    with held_back(), checkpointer(location, every=2, tuning=cloudckpt.Tuning(overlap=True)) as ckpt:
        for step in ckpt.loop(state, steps=5):
            if rank and step == 2:
                with torch.no_grad():
                    state["model"][0].weight.mul_(1)
                    state["model"][1].weight.mul_(1)
            state["model"](torch.ones(2, 4)).sum().backward()
            state["optimizer"].step()


def test_a_broken_promise_on_one_rank_drops_the_save_and_all_go_on(local):
    launch(2, write_early_on_rank_1, local)
    assert 2 not in steps(local) and steps(local)[-2:] in ([3, 5], [4, 5])
