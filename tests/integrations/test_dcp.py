"""torch.distributed.checkpoint, storing through a Checkpointer."""

import contextlib
import itertools
import os
import pickle
import signal
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.format_utils import _EmptyStateDictLoadPlanner

import cloudckpt
from cloudckpt.integrations.dcp import StorageReader, StorageWriter
from tests.distributed.jobs import (
    KILLED,
    assert_same,
    checkpointer,
    history,
    launch,
    load,
    run_example,
    steps,
    stored_bytes,
)
from tests.distributed.models import build, noise, sharded, train_step, whole
from tests.support.fault_proxy import reset

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save(ckpt, step, state, **options):
    writer = StorageWriter(ckpt, step, **options)
    dcp.save(state, storage_writer=writer)
    return writer.checkpoint


def loaded(state, ckpt, which=None):
    dcp.load(state, storage_reader=StorageReader(ckpt, which))
    return state


@contextlib.contextmanager
def fails_with(kind, text):
    with pytest.raises(dcp.CheckpointException, match=text) as caught:
        yield
    assert all(isinstance(error, kind) for error, _ in caught.value.failures.values())


def run_example_until_killed(rank, location, pids, *arguments):
    (pids / str(rank)).write_text(str(os.getpid()))
    run_example(rank, "dcp_checkpoint.py", location, *arguments)


def test_the_example_killed_mid_save_resumes_from_s3_and_ends_like_an_unbroken_run(
    s3, local, proxy_for, tmp_path
):
    def kill(exchange):
        pids = [int((tmp_path / rank).read_text()) for rank in "01"]
        for number, pid in itertools.product(
            (signal.SIGSTOP, signal.SIGKILL), pids
        ):  # neither sees the other go
            os.kill(pid, number)
        reset(exchange)

    arguments = "--steps=10", "--every=3"
    proxy = proxy_for(s3)
    proxy.on("write", "manifests/", kill, skip=2)
    assert launch(2, run_example_until_killed, proxy.location, tmp_path, *arguments) == [KILLED] * 2
    assert steps(s3) == [3, 6]
    before = history(s3)[-1]

    for location in (s3, local):
        launch(2, run_example, "dcp_checkpoint.py", location, *arguments)
    assert history(s3)[0] == before and steps(s3) == [6, 9, 10]
    resumed, unbroken = load(s3, "final"), load(local, "final")
    assert_same(resumed["model"], unbroken["model"])
    assert_same(resumed["optimizer"]["state"], unbroken["optimizer"]["state"])


def trained(kind, seed):
    state = build(kind, seed)
    train_step(state, noise(seed, 4, 5))
    return state


def save_trained(rank, location, through_dcp):
    state, ckpt = trained("fsdp", 1), checkpointer(location)
    save(ckpt, 1, state) if through_dcp else ckpt.save(1, state)
    return whole(state)


def load_both_ways(rank, location):
    ckpt, fresh = checkpointer(location), build("fsdp", 2)
    ckpt.restore(fresh)
    return whole(fresh), whole(loaded(trained("tp", 3), ckpt))


@pytest.mark.parametrize("through_dcp", [True, False], ids=["saved by DCP", "saved by Checkpointer"])
def test_dcp_and_checkpointer_read_each_other_in_any_layout(local, through_dcp):
    saved, _ = launch(2, save_trained, local, through_dcp)
    assert_same(launch(3, load_both_ways, local), [[saved, saved]] * 3)
    assert_same(whole(loaded(trained("plain", 4), checkpointer(local))), saved)
    tree = load(local)
    assert_same((tree["model"], tree["optimizer"]["state"]), saved)


def save_stages(rank, location):
    def stage(seed):
        places = [f"rank:{owner}/cpu" for owner in (0, 1, 0)]
        old = sharded_tensor.zeros(ChunkShardingSpec(0, places), 6, 2)
        for shard in old.local_shards():
            shard.tensor.fill_(seed + shard.metadata.shard_offsets[0])
        own = {"weight": noise(seed + rank, 3), "name": f"{seed} on {rank}"}
        return {f"stage {rank}": own, "shared": noise(seed, 100), "old": old}

    ckpt = checkpointer(location)
    assert save(ckpt, 1, stage(10)).uploaded_bytes == (2 * 3 + 100 + 12) * 4
    state = loaded(stage(20), ckpt)
    assert state[f"stage {rank}"]["name"] == f"10 on {rank}"
    assert state["old"].local_shards()[-1].tensor[0, 0] == [14, 12][rank]

    with fails_with(cloudckpt.UnsupportedValueError, "odd"):
        save(ckpt, 2, {"weight": sharded(noise(0, 4)), **({"odd": object()} if rank else {})})


def test_ranks_may_hold_different_keys_and_several_shards(local):
    launch(2, save_stages, local)
    tree = load(local)
    assert steps(local) == [1]
    assert_same([tree[f"stage {rank}"]["weight"] for rank in (0, 1)], [noise(10, 3), noise(11, 3)])
    assert tree["old"][:, 0].tolist() == [10, 10, 12, 12, 14, 14]


def test_plain_values_come_back_nested_and_no_pickle_is_stored(local):
    def state(n):
        values = {
            "betas": (n, 0.9),
            "none": None,
            "names": [str(n)],
            "mixed": [torch.tensor(n), {"n": n}],
        }
        return {
            "values": values,
            "array": np.full(2, n),
            "pair": (torch.tensor(n), n),
            "blob": bytes([n]) * 70_000,
        }

    ckpt = checkpointer(local)
    save(ckpt, 1, state(1))
    for tree in (load(local), loaded(state(2), ckpt)):
        assert repr(tree) == repr(state(1))
    assert stored_bytes(local) <= 70_000 + 2 * 8 + 2 * 8


def test_checkpointer_restores_numbered_keys_and_empty_state_that_dcp_flattens_away(local):
    def state(milestone):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=milestone)
        return {
            "slots": [{}, {"n": milestone}],
            "optimizer": optimizer,
            "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [milestone]),
        }

    ckpt, fresh = checkpointer(local), state(7)
    save(ckpt, 1, state(3))
    ckpt.restore(fresh)
    assert Counter(fresh["scheduler"].milestones) == {3: 1}
    assert fresh["optimizer"].param_groups[0]["lr"] == 3
    assert fresh["slots"] == [{}, {"n": 3}]


class Custom:
    pass


@pytest.mark.parametrize(
    "value",
    [
        Custom(),
        torch.nn.ReLU(),
        [cloudckpt.PerRank(1)],
        torch.eye(2).to_sparse(),
        torch.empty(1, device="meta"),
    ],
    ids=["object", "nested module", "PerRank", "sparse", "meta"],
)
def test_a_value_that_would_not_come_back_is_refused_by_name(local, value):
    with fails_with(cloudckpt.UnsupportedValueError, "outer.*inner"):
        save(checkpointer(local), 1, {"outer": {"inner": value}})
    assert steps(local) == []


def test_load_casts_and_fills_tied_strided_and_missing_tensors(local):
    ckpt, weight = checkpointer(local), noise(0, 3, 4)
    save(ckpt, 1, dict.fromkeys(["half", "tied", "also", "strided"], weight))
    tied = torch.zeros(3, 4, requires_grad=True)
    state = {"half": torch.zeros(3, 4).half(), "tied": tied, "also": tied, "strided": torch.zeros(4, 3).T}
    assert_same(
        loaded(state, ckpt), {"half": weight.half(), "tied": weight, "also": weight, "strided": weight}
    )

    found = {}
    dcp.state_dict_loader._load_state_dict(
        found, StorageReader(ckpt), planner=_EmptyStateDictLoadPlanner(), no_dist=True
    )
    assert_same(found["half"], weight)


def test_async_save_keeps_the_values_of_its_call(local):
    state, writer = {"weight": torch.ones(3)}, StorageWriter(checkpointer(local), 1, metrics={"loss": 0.5})
    future = dcp.async_save(state, storage_writer=writer)
    state["weight"].zero_()
    future.result()
    assert history(local) == [writer.checkpoint] and writer.checkpoint.metrics == {"loss": 0.5}
    assert_same(load(local)["weight"], torch.ones(3))


def test_a_reader_keeps_to_the_checkpoint_that_was_latest_when_it_was_made(local):
    state = {"weight": torch.zeros(2)}
    with checkpointer(local, keep_last=2) as ckpt:
        save(ckpt, 1, {"weight": noise(1, 2)})
        reader = StorageReader(checkpointer(local))
        save(ckpt, 2, {"weight": noise(2, 2)})
        dcp.load(state, storage_reader=reader)
        assert_same(state["weight"], noise(reader.checkpoint.step, 2))
        assert reader.checkpoint.step == 1
        save(ckpt, 3, {"weight": noise(3, 2)})
    with fails_with(cloudckpt.NotFoundError, "pruned"):
        dcp.load(state, storage_reader=reader)


def test_retention_reuse_best_and_backup_apply(local, new_location):
    backup = new_location("local")
    with checkpointer(local, backup=backup.uri, keep_last=1, best_metric="loss") as ckpt:
        for step, loss in enumerate([0.5, 0.1, 0.9, 0.8]):
            state = {"frozen": noise(9, 1000), "trained": noise(step, 100)}
            assert save(ckpt, step, state, metrics={"loss": loss}).uploaded_bytes == (400 if step else 4400)
    assert steps(local) == steps(backup) == [1, 3]
    assert_same(loaded(state, checkpointer(backup), "best")["trained"], noise(1, 100))
    assert StorageReader(checkpointer(local, resume=1)).checkpoint.step == 1


def test_damage_is_read_from_the_backup_or_refused(local, new_location):
    backup = new_location("local").uri
    with checkpointer(local, backup=backup) as ckpt:
        save(ckpt, 1, {"weight": noise(1, 4)})
    (key,) = (key for key in local.keys() if key.startswith("data/"))  # noqa: SIM118
    local.put(key, bytes(16))
    with fails_with(cloudckpt.CorruptionError, "resume="):
        loaded({"weight": torch.zeros(4)}, checkpointer(local))
    with checkpointer(local, backup=backup) as ckpt:
        state = loaded({"weight": torch.zeros(4)}, ckpt)
        save(ckpt, 2, state)
    assert_same(load(local, 2)["weight"], noise(1, 4))


def test_a_superseded_writer_is_fenced(local):
    old = StorageWriter(checkpointer(local), 1)
    save(checkpointer(local), 2, {"step": 2})
    with fails_with(cloudckpt.FencedError, "taken over"):
        dcp.save({"step": 1}, storage_writer=old)
    assert steps(local) == [2]


def test_misuse_is_refused_with_advice(local):
    ckpt = checkpointer(local)
    reader, writer = StorageReader(ckpt), StorageWriter(ckpt, 1)
    assert reader.checkpoint is None
    with fails_with(cloudckpt.NotFoundError, r"reader\.checkpoint"):
        dcp.load({"weight": torch.zeros(1)}, storage_reader=reader)
    with pytest.raises(cloudckpt.NotFoundError, match=r"reader\.checkpoint"):
        reader.read_metadata()
    with pytest.raises(cloudckpt.ConfigError, match="Checkpointer"):
        StorageWriter(local.uri, 1)
    with pytest.raises(cloudckpt.ConfigError, match="checkpoint_id"):
        dcp.save({}, storage_writer=writer, checkpoint_id="elsewhere")
    with pytest.raises(cloudckpt.ConfigError, match="thread"):
        pickle.dumps(writer)
    dcp.save({}, storage_writer=writer)
    with fails_with(cloudckpt.ConfigError, "one save"):
        dcp.save({}, storage_writer=writer)
    assert steps(local) == [1]
