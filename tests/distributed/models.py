"""One small model in each kind of parallelism. Its odd sizes leave some shards short and some empty."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def build(kind, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 1))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "tp":
        parallelize_module(model, line(), plan)
    elif kind != "plain":
        mesh = line() if kind == "fsdp" else grid()
        if kind == "fsdp+tp":
            parallelize_module(model, mesh["inner"], plan)
            mesh = mesh["outer"]
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    return {"model": model, "optimizer": optimizer}


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def grid():
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("outer", "inner"))


def distributed(tensor, mesh, placements):
    """Each rank cuts its part from its own copy."""
    whole = {"shape": tensor.shape, "stride": tensor.stride()}
    copies = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, **whole)
    return copies.redistribute(mesh, placements)


def sharded(tensor):
    return distributed(tensor, line(), [Shard(0)])


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def train_step(state, batch):
    state["model"](batch).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def whole(state):
    """The weights and the optimizer's state as plain tensors, gathered by torch."""

    def gathered(values):
        return {
            key: (value.full_tensor() if isinstance(value, DTensor) else value).clone()
            for key, value in values.items()
        }

    model = getattr(state["model"], "module", state["model"])
    moments = state["optimizer"].state_dict()["state"]
    return gathered(model.state_dict()), {number: gathered(values) for number, values in moments.items()}
