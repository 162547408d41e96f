"""How the stored run was made: `python -m tests.format.make_v1 FOLDER`. Never make the stored one again."""

import random
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import cloudckpt
from cloudckpt._state.handlers import binary
from cloudckpt._state.save import partitioning
from tests.format import v1_values as values

RULES = {"keep_last": 5, "best_metric": "loss"}


def shrink_thresholds():
    """These are the writer's choice. Small ones keep the run small."""
    partitioning.CHUNK_BYTES, binary.INLINE_BYTES = 1024, 6000


def stateful(state):
    return SimpleNamespace(state_dict=lambda: state, load_state_dict=state.update)


def save_together(rank, run, scratch):
    shrink_thresholds()
    dist.init_process_group("gloo", f"file://{scratch}/group", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = values.loaded() | {
        "model": stateful(values.model_state()),
        "optimizer": stateful(values.optimizer_state()),
        "sharded": [distribute_tensor(t, mesh, [Shard(dim)]) for dim, t in enumerate(values.sharded())],
        "own": cloudckpt.PerRank(values.own(rank)),
        "files": cloudckpt.Folder(scratch / "files"),
    }
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(values.SEEDS[rank])
    with cloudckpt.Checkpointer(run, **RULES) as checkpointer:
        checkpointer.save(20, state, metrics={"loss": float("nan"), "norm": float("inf")}, final=True)
    dist.destroy_process_group()


def main(run):
    shrink_thresholds()
    with cloudckpt.Checkpointer(run, **RULES) as checkpointer:
        checkpointer.save(10, {"frozen": values.frozen()}, metrics={"loss": 0.5})
    with tempfile.TemporaryDirectory() as scratch:
        for name, data in values.FILES.items():
            Path(scratch, "files", name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, "files", name).write_bytes(data)
        torch.multiprocessing.spawn(save_together, (run, Path(scratch)), nprocs=2)


if __name__ == "__main__":
    main(sys.argv[1])
