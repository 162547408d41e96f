"""Part of a checkpoint is restored into DDP, FSDP and per-rank values."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import cloudckpt
from tests.distributed.jobs import checkpointer, launch


def network(seed, classes):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, classes))


def restore_parts(rank, location):
    ckpt = checkpointer(location)
    fully_shard(sharded := network(1, 4))
    own = {"a": rank + 10, "b": rank + 20} | ({"rare": 5} if rank else {})
    ckpt.save(1, {"model": sharded, "own": cloudckpt.PerRank(own)})
    for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
        model = network(2, 8)
        state = {"model": wrap(model), "own": cloudckpt.PerRank({"a": 0, "b": 0})}
        ckpt.restore(state, only=["model.0.*", "own.a"])
        expected = [*network(1, 4)[0].parameters(), *network(2, 8)[1].parameters()]
        whole = [p.full_tensor() if wrap is fully_shard else p for p in model.parameters()]
        assert list(map(torch.equal, whole, expected)) == [True] * 4
        assert state["own"].value == {"a": rank + 10, "b": 0}
    state = {"own": cloudckpt.PerRank({})}
    ckpt.restore(state, only="own.rare")
    assert state["own"].value == ({"rare": 5} if rank else {})


def test_parts_on_two_ranks(local):
    launch(2, restore_parts, local)
    assert cloudckpt.load(local.uri, only="own.a") == {"own": [{"a": 10}, {"a": 11}]}
