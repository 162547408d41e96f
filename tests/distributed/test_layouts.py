"""What is stored, and what comes back, for each kind of parallelism and each number of ranks."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import cloudckpt
from tests.distributed.jobs import assert_same, checkpointer, launch, load, stored_bytes
from tests.distributed.models import build, distributed, grid, line, noise, sharded, train_step, whole

PART_BYTES = 30_000  # mostly the random states
MIB = 1 << 20


def resume_and_train(rank, kind, location):
    """The state as it was restored, and as it was saved a step later."""
    with checkpointer(location) as ckpt:
        resumed = ckpt.restore(state := build(kind, seed=dist.get_world_size() if rank is not None else 9))
        restored = whole(state)
        step = resumed.step + 1 if resumed else 1
        train_step(state, noise(step, 4, 5))
        ckpt.save(step, state)
    return restored, whole(state)


@pytest.mark.parametrize(
    "journey",
    [
        [("ddp", 2), ("ddp", 3), ("ddp", 1), ("fsdp", 2)],
        [("fsdp", 2), ("fsdp", 3), ("fsdp", 1), ("ddp", 2)],
        [("tp", 2), ("tp", 3), ("fsdp+tp", 4), ("hsdp", 4), ("fsdp+tp", 4)],
    ],
    ids=["ddp", "fsdp", "meshes"],
)
def test_weights_and_optimizer_survive_each_change_of_layout(local, journey):
    saved = None
    for kind, size in journey:
        results = launch(size, resume_and_train, kind, local)
        for restored, _ in results if saved else ():
            assert_same(restored, saved)
        saved = results[0][1]
        tree = load(local)
        assert_same((tree["model"], tree["optimizer"]["state"]), saved)
    assert_same(resume_and_train(None, "plain", local)[0], saved)


def roll_back_in_place(rank, location):
    state, ckpt = build("fsdp"), checkpointer(location)
    train_step(state, noise(0, 4, 5))
    saved = whole(state)
    with torch.no_grad():
        state["model"](noise(1, 4, 5))  # leaves the root's weights unsharded
    ckpt.save(1, state)
    train_step(state, noise(2, 4, 5))
    expected = whole(state)
    with torch.no_grad():
        state["model"](noise(1, 4, 5))
    ckpt.restore(state)
    train_step(state, noise(2, 4, 5))
    assert_same(whole(state), expected)
    assert_same(load(location)["model"], saved[0])


def test_fsdp_saves_and_rolls_back_right_after_an_evaluation(local):
    launch(3, roll_back_in_place, local)


def save_in_layout(rank, locations, layout):
    """Replicas of a whole tensor take turns by the chunk, and those of shards by the shard."""
    weights, mesh = [noise(0, 4096, 2048)], grid()
    if layout == "shards":
        weights = [sharded(weights[0])]
    elif layout == "replicated shards":
        weights = [distributed(rows, mesh, [Replicate(), Shard(0)]) for rows in weights[0].chunk(8)]
    elif layout == "shards on a slice of the mesh":
        weights = [distributed(rows, mesh["inner"], [Shard(0)]) for rows in weights[0].chunk(8)]
    return checkpointer(locations[rank]).save(1, {"weights": weights})


@pytest.mark.parametrize(
    "layout", ["replicas", "shards", "replicated shards", "shards on a slice of the mesh"]
)
def test_bytes_are_stored_once_and_the_ranks_share_the_upload(s3, proxy_for, layout):
    proxies = [proxy_for(s3) for _ in range(4)]
    saved = launch(4, save_in_layout, [proxy.location for proxy in proxies], layout)
    assert len(set(saved)) == 1
    assert saved[0].size == saved[0].uploaded_bytes == stored_bytes(s3) == 32 * MIB
    for proxy in proxies:
        assert 8 * MIB <= sum(request.size for request in proxy.seen("write", "data/")) < 8.1 * MIB
    assert not any(proxy.seen("write", "log/|manifests/") for proxy in proxies[1:])
    assert_same(torch.cat(load(s3)["weights"]), noise(0, 4096, 2048))


def save_rows(rank, location):
    checkpointer(location).save(1, {"weight": sharded(noise(0, 6144, 2048))})


def restore_rows(rank, locations):
    state = {"weight": sharded(torch.zeros(6144, 2048))}
    checkpointer(locations[rank]).restore(state)
    assert_same(state["weight"].to_local(), sharded(noise(0, 6144, 2048)).to_local())


def test_a_rank_reads_little_more_than_its_own_shards(s3, proxy_for):
    launch(2, save_rows, s3)
    for size, spare in [(2, PART_BYTES), (5, 8 * MIB)]:
        proxies = [proxy_for(s3) for _ in range(size)]
        launch(size, restore_rows, [proxy.location for proxy in proxies])
        for proxy in proxies:
            spans = [re.findall(r"\d+", request.headers["Range"]) for request in proxy.seen("read", "data/")]
            assert 0 < sum(int(last) - int(first) + 1 for first, last in spans) <= 48 * MIB / size + spare


def odd_tensors(seed):
    def spread(mesh, placement, *shape, dtype=torch.float32):
        return distributed(noise(seed, *shape).to(dtype), mesh, [placement])

    mesh, tied = line(), sharded(noise(seed, 1, 3))
    return {
        "columns": spread(mesh, Shard(1), 3, 7, dtype=torch.bfloat16),
        "last": spread(mesh, Shard(2), 2, 3, 2),
        "scalar": spread(mesh, Replicate()),
        "nothing": spread(mesh, Shard(0), 0, 4),
        "not on rank 0": spread(DeviceMesh("cpu", list(range(1, mesh.size()))), Shard(0), 5),
        "tied": [tied, tied],
    }


def save_odd_tensors(rank, location):
    checkpointer(location).save_async(1, odd_tensors(1)).result()


def restore_odd_tensors(rank, location):
    state, expected = odd_tensors(2), odd_tensors(1)
    checkpointer(location).restore(state)
    assert state["tied"][0] is state["tied"][1]
    state["tied"], expected["tied"] = state["tied"][0], expected["tied"][0]
    for key, tensor in state.items():
        assert_same(tensor.to_local(), expected[key].to_local())


def test_empty_tied_and_column_shards_and_partial_meshes_are_resharded(local):
    launch(3, save_odd_tensors, local)
    launch(2, restore_odd_tensors, local)
    launch(4, restore_odd_tensors, local)
    assert_same(load(local)["not on rank 0"], noise(1, 5))


def use_shapeless_tensors(rank, location):
    ckpt = checkpointer(location)
    ckpt.save(1, {"weight": torch.arange(8.0)})
    for placement, reason in [(Partial(), "Partial"), (_StridedShard(0, split_factor=2), "strided")]:
        local = torch.zeros(8 if placement.is_partial() else 4)
        state = {"weight": DTensor.from_local(local, line(), [placement], shape=(8,), stride=(1,))}
        with pytest.raises(cloudckpt.UnsupportedValueError, match=rf"\['weight'\].*{reason}"):
            ckpt.save(2, state)
        with pytest.raises(cloudckpt.MismatchError, match=reason):
            ckpt.restore(state)
        assert not local.any()


def test_shards_that_are_no_boxes_are_refused_both_ways(local):
    launch(2, use_shapeless_tensors, local)


def save_buffers(rank, location):
    model = nn.BatchNorm1d(3)
    model(noise(rank, 4, 3))
    own = model.running_mean.clone()
    ckpt = checkpointer(location)
    ckpt.save(1, {"model": model})
    ckpt.restore({"model": model})
    return own, model.running_mean


def test_buffers_come_from_rank_0(local):
    (first, restored_first), (second, restored_second) = launch(2, save_buffers, local)
    assert not torch.equal(first, second)
    assert_same([restored_first, restored_second], [first, first])


def keep_per_rank(rank, location):
    state = {"own": cloudckpt.PerRank({"rank": rank, "values": noise(rank, rank + 1)})}
    torch.manual_seed(rank)
    ckpt = checkpointer(location)
    ckpt.save(1, state)
    draw = torch.rand(3)
    state = {"own": cloudckpt.PerRank({"rank": None, "values": torch.zeros(rank + 1)})}
    ckpt.restore(state)
    assert_same(state["own"].value, {"rank": rank, "values": noise(rank, rank + 1)})
    assert_same(torch.rand(3), draw)


def count_per_rank(rank, location):
    state, ckpt = {"own": cloudckpt.PerRank(f"new {rank}")}, checkpointer(location)
    if not ckpt.restore(state):
        ckpt.save(1, {"own": cloudckpt.PerRank(f"saved {rank}")})
    return state["own"].value


def test_marked_values_and_random_draws_are_kept_per_rank(local):
    launch(3, keep_per_rank, local)
    assert [own["rank"] for own in load(local)["own"]] == [0, 1, 2]


def test_new_ranks_take_the_per_rank_values_in_turn(local):
    launch(2, count_per_rank, local)
    assert launch(3, count_per_rank, local) == ["saved 0", "saved 1", "saved 0"]


def save_often(rank, location, backup):
    state = {"frozen": sharded(noise(0, 1001, 64)), "trained": sharded(noise(1, 101, 64))}
    options = {"backup": backup.uri, "backup_storage_options": backup.options}
    with checkpointer(location, keep_last=2, **options) as ckpt:
        first = resumed.step + 1 if (resumed := ckpt.restore(state)) else 1
        saved = []
        for step in range(first, first + 3):
            state["trained"] = sharded(noise(step, 101, 64))
            saved.append(ckpt.save(step, state))
    return [checkpoint.uploaded_bytes // (64 * 4) for checkpoint in saved]


def test_retention_reuse_and_backup_work_with_shards(local, gcs):
    assert launch(2, save_often, local, gcs) == [[1102, 101, 101]] * 2
    assert launch(2, save_often, local, gcs) == [[101, 101, 101]] * 2
    for place in (local, gcs):
        kept = cloudckpt.checkpoints(place.uri, storage_options=place.options)
        assert len(kept) == 2 and kept[-1].step == 6
        assert stored_bytes(place) == (1001 + 2 * 101) * 64 * 4

    local.clear()
    launch(3, save_often, local, gcs)
    for place in (local, gcs):
        assert_same(load(place, 9), {"frozen": noise(0, 1001, 64), "trained": noise(9, 101, 64)})
