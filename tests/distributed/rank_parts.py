"""A run that four ranks have saved, with its backup, and ways to look at the ranks' parts."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import cloudckpt
from cloudckpt.stores._retry import RetryingStore
from tests.distributed.jobs import assert_same, launch
from tests.format import reader

RANKS = 4
SHAPES = {"rows": (8, 6), "frozen": (4, 20_000), "hybrid": (2, 20_000), "small": (4,), "whole": (5,)}
SAVED = {
    "rows": [Shard(0), Shard(1)],
    "frozen": [Shard(0), Shard(1)],
    "hybrid": [Replicate(), Shard(0)],
    "small": [Replicate(), Shard(0)],
}


def whole(name, step):
    seed = list(SHAPES).index(name) + (0 if name in ("frozen", "hybrid") else 10 * step)
    return torch.rand(SHAPES[name], generator=torch.Generator().manual_seed(seed))


def expected(step):
    own = [torch.full((3,), 100.0 * step + rank) for rank in range(RANKS)]
    return {name: whole(name, step) for name in SHAPES} | {"own": own}


def sharded(tensor, mesh, placements):
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)


def state_of(rank, mesh, layout, step):
    state = {name: whole(name, step) for name in SHAPES}
    state |= {name: sharded(state[name], mesh, placements) for name, placements in layout.items()}
    return state | {"own": cloudckpt.PerRank(torch.full((3,), 100.0 * step + rank))}


def restore(rank, mesh, layout, run, **options):
    """Restores the latest, checks it, and returns its step and the numbers of the parts that were read."""
    state = state_of(rank, mesh, layout, 0)
    for name in ("frozen", "hybrid"):
        state[name].zero_()
    with parts_read(run) as numbers:
        step = cloudckpt.Checkpointer(run, **options).restore(state).step
    wanted = state_of(rank, mesh, layout, step)
    for name in SHAPES:
        assert_same(*(s[name].to_local() if name in layout else s[name] for s in (state, wanted)))
    assert_same(state["own"].value, expected(step)["own"][rank % RANKS])
    return step, numbers


@contextmanager
def parts_read(run):
    """After the block, the list has the numbers of the latest checkpoint's parts that it read."""
    with mock.patch.object(RetryingStore, "read", autospec=True, side_effect=RetryingStore.read) as read:
        yield (numbers := [])
    keys = {call.args[1] for call in read.call_args_list}
    numbers += [number for number, key in enumerate(part_keys(run)) if key in keys]


def manifest(run):
    return reader.unseal(max(Path(run).glob("manifests/*")))


def part_keys(run):
    return [entry[0] for entry in manifest(run)["parts"]]


def part(run, number):
    return json.loads(Path(run, part_keys(run)[number]).read_bytes())


def save_twice(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2))
    for step in (1, 2):  # two launches, so that the second knows the first only from the store
        with cloudckpt.Checkpointer(folder / "run", backup=folder / "backup", resume="none") as ckpt:
            ckpt.save(step, state_of(rank, mesh, SAVED, step))
    return restore(rank, mesh, SAVED, folder / "run")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, launch(RANKS, save_twice, folder)


@pytest.fixture
def places(saved, tmp_path):
    return [shutil.copytree(saved[0] / name, tmp_path / name) for name in ("run", "backup")]
