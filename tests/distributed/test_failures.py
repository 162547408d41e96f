"""A rank that differs, fails or dies gives the others an error, and nothing is committed."""

import gc
import logging.handlers
import os
import signal
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import cloudckpt
from tests.distributed.jobs import KILLED, assert_same, checkpointer, die, launch, load, steps, stored_bytes
from tests.distributed.models import noise, sharded
from tests.support.fault_proxy import forward, lose_reply, status


def state_at(step):
    return {"step": step, "weight": sharded(noise(step, 6, 4))}


def assert_holds(location, step):
    assert_same(load(location), {"step": step, "weight": noise(step, 6, 4)})


def save_steps(rank, location, numbers, options=None):
    with checkpointer(location, **options or {}) as ckpt:
        for step in numbers:
            ckpt.save(step, state_at(step))


def differ(rank, location):
    ckpt, odd = checkpointer(location), int(rank == 2)
    big = torch.zeros(3 << 20)
    big[-1] = odd
    for state, named in [
        ({"stats": {"mean": torch.tensor(odd)}}, "stats/mean"),
        ({"big": big}, "big"),
        ({"shape": torch.zeros(2 + odd, 3 - odd)}, "shape"),
        ({"empty": torch.zeros(odd)}, "empty"),
        ({"log": {"step": 1, "loss": 0.5 + odd}}, r"state\['log'\]\['loss'\] differs"),
        ({"log": {"losses": [1, 2 + odd]}}, r"state\['log'\]\['losses'\]\[1\] differs"),
        ({"log": {"extra": 1} if odd else {}}, r"state\['log'\]\['extra'\] differs"),
        ({"log": dict.fromkeys("ba" if odd else "ab")}, r"key order of state\['log'\] differs"),
    ]:
        with pytest.raises(cloudckpt.MismatchError, match=f"{named}.*rank 2.*PerRank"):
            ckpt.save(1, state)
    with pytest.raises(cloudckpt.MismatchError, match="different steps"):
        ckpt.save(1 + odd, {})
    with torch.inference_mode():
        ckpt.save(3, state_at(3))


def test_state_that_differs_between_ranks_is_an_error_that_names_it(local):
    launch(3, differ, local)
    assert steps(local) == [3]
    assert_holds(local, 3)


class Fragile:
    def __init__(self, breaks_in=None):
        self.breaks_in = breaks_in

    def state_dict(self):
        assert self.breaks_in != "state_dict", "broken"
        return {"value": torch.ones(1)}

    def load_state_dict(self, state):
        assert self.breaks_in != "load_state_dict", "broken"


def raise_on_one_rank(rank, location, culprit):
    def state(breaks_in=None):
        return {"part": Fragile(breaks_in if rank == culprit else None)}

    def fails():
        return pytest.raises((AssertionError, cloudckpt.CheckpointError), match="broken")

    ckpt = checkpointer(location, tuning=cloudckpt.Tuning(rank_timeout=60))
    with fails() as caught:
        ckpt.save(1, state("state_dict"))
    assert rank == culprit or f"On rank {culprit}" in str(caught.value)
    future = ckpt.save_async(2, state("state_dict"))
    with fails():
        future.result()
    with fails():
        ckpt.wait()
    ckpt.save(3, state())
    for breaks_in in ("state_dict", "load_state_dict"):
        with fails():
            ckpt.restore(state(breaks_in))
    ckpt.save(4, state())


@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_on_one_rank_reaches_all_and_leaves_them_in_step(local, culprit):
    launch(2, raise_on_one_rank, local, culprit)
    assert steps(local) == [3, 4]


def raise_an_error_of_ones_own(rank, location):
    class Missing(cloudckpt.NotFoundError):  # it cannot be pickled, or be made from a message, and is false
        def __init__(self, *, names):
            super().__init__(f"{names} are missing")

        def __len__(self):
            return 0

    ckpt = checkpointer(location, tuning=cloudckpt.Tuning(rank_timeout=20))
    part = Fragile()
    if rank:
        part.state_dict = mock.Mock(side_effect=Missing(names=[]))
    with pytest.raises(cloudckpt.NotFoundError, match="are missing"):
        ckpt.save(1, {"part": part})
    ckpt.save(2, {"part": Fragile()})


def test_an_error_of_any_subclass_reaches_the_other_ranks(local):
    launch(2, raise_an_error_of_ones_own, local)
    assert steps(local) == [2]


def upload_refused(rank, locations):
    with pytest.raises(cloudckpt.StorageError, match="On rank 1" if rank == 0 else "data/"):
        checkpointer(locations[rank]).save(1, state_at(1))


def test_a_refused_upload_on_one_rank_commits_nothing(s3, proxy_for):
    proxy = proxy_for(s3)
    proxy.on("write", "data/", status(403), times=None)
    launch(2, upload_refused, [s3, proxy.location])
    assert steps(s3) == []


def save_until_killed(rank, locations, pids):
    (pids / str(rank)).write_text(str(os.getpid()))
    ckpt = checkpointer(locations[rank])
    ckpt.save(1, state_at(1))
    with pytest.raises(cloudckpt.CheckpointError, match="lost the other ranks"):
        ckpt.save(2, state_at(2))
    with pytest.raises(cloudckpt.CheckpointError, match="lost the other ranks"):
        ckpt.save(3, state_at(3))


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_killed_mid_save_commits_nothing_and_the_relaunch_cleans_up(s3, proxy_for, tmp_path, victim):
    def kill(exchange):
        os.kill(int((tmp_path / str(victim)).read_text()), signal.SIGKILL)
        lose_reply(exchange)

    proxy = proxy_for(s3)
    proxy.on("write", "data/", forward, times=2)  # the data and the part of the first save
    proxy.on("write", "data/", kill)
    results = launch(
        3, save_until_killed, [proxy.location if r == victim else s3 for r in range(3)], tmp_path
    )
    assert results == [KILLED if rank == victim else None for rank in range(3)]
    assert steps(s3) == [1]
    assert_holds(s3, 1)

    launch(2, save_steps, s3, [2], {"keep_last": 1})
    assert_holds(s3, 2)
    assert stored_bytes(s3) == 6 * 4 * 4


def loop_until_one_dies(rank, location):
    with pytest.raises(cloudckpt.CheckpointError, match="lost the other ranks"):
        for step in checkpointer(location).loop({}):
            if (rank, step) == (1, 3):
                die()


def test_a_rank_that_dies_between_saves_ends_the_loop_of_the_others(local):
    assert launch(3, loop_until_one_dies, local) == [None, KILLED, None]
    assert steps(local) == []


def restore_latest(rank, location, backup=None):
    state = state_at(0)
    resumed = checkpointer(location, backup=backup).restore(state)
    assert_same(state["weight"].full_tensor(), noise(state["step"], 6, 4))
    return resumed.step


def damage_last_shard(location, step):
    last = noise(step, 6, 4)[3:].numpy().tobytes()
    (key,) = (key for key in location.keys() if location.get(key) == last)  # noqa: SIM118
    location.put(key, bytes(len(last)))


def test_damage_that_one_rank_finds_is_healed_or_takes_all_ranks_back(local, new_location):
    backup = new_location("local").uri
    launch(2, save_steps, local, [1, 2], {"backup": backup})
    damage_last_shard(local, 2)
    assert launch(2, restore_latest, local, backup) == [2, 2]
    assert launch(2, restore_latest, local) == [1, 1]


def get_fenced(rank, location):
    old, new = checkpointer(location), checkpointer(location)
    old.save(1, state_at(1))
    new.save(2, state_at(2))
    with pytest.raises(cloudckpt.FencedError):
        old.save(3, state_at(3))


def test_every_rank_of_a_superseded_job_is_fenced(local):
    launch(2, get_fenced, local)
    assert_holds(local, 2)


def save_apart(rank, locations):
    with pytest.raises(cloudckpt.ConfigError, match="same URI"):
        checkpointer(locations[rank]).save(1, state_at(1))


def test_ranks_that_do_not_share_the_folder_commit_nothing(new_location):
    locations = [new_location("local") for _ in range(2)]
    launch(2, save_apart, locations)
    assert steps(locations[0]) == []


def save_on_rank_0(rank, location, restored_together):
    warnings = logging.handlers.BufferingHandler(10)
    logging.getLogger("cloudckpt").addHandler(warnings)
    ckpt = checkpointer(location, tuning=cloudckpt.Tuning(rank_timeout=8 if restored_together else 2))
    if restored_together:
        dist.barrier()
        ckpt.restore({})
    if rank == 0:
        with pytest.raises(cloudckpt.CheckpointError, match="distributed=False"):
            ckpt.save(1, {"weight": torch.ones(1)})
        assert "distributed=False" in warnings.buffer[0].getMessage()
        checkpointer(location, distributed=False).save(2, {"weight": torch.ones(1)})
    dist.barrier(dist.new_group())  # the script's own groups still pair up


@pytest.mark.parametrize("restored_together", [False, True])
def test_a_save_on_rank_0_alone_names_the_option_that_allows_it(local, restored_together):
    launch(2, save_on_rank_0, local, restored_together)
    assert steps(local) == [2]


def meet_after_a_lone_attempt(rank, location):
    if rank == 2:
        with pytest.raises(cloudckpt.CheckpointError, match="rank 0 did not come"):
            checkpointer(location, tuning=cloudckpt.Tuning(rank_timeout=0.2)).restore({})
    dist.barrier()
    if rank == 0:
        with pytest.raises(cloudckpt.CheckpointError, match="lost the other ranks"):
            checkpointer(location, tuning=cloudckpt.Tuning(rank_timeout=0.2)).restore({})
    dist.barrier()
    checkpointer(location).save(1, state_at(1))


def test_ranks_meet_whatever_an_earlier_attempt_left_in_the_launchers_store(local):
    launch(3, meet_after_a_lone_attempt, local)
    assert_holds(local, 1)


def call_different_things(rank, location):
    ckpt = checkpointer(location)
    with pytest.raises(cloudckpt.ConfigError, match=r"same calls.*distributed=False"):
        ckpt.restore({}) if rank else ckpt.save(1, {})
    if rank == 0:
        with pytest.raises(cloudckpt.MismatchError, match="weight"):
            checkpointer(location, distributed=False).save(1, state_at(1))


def test_different_calls_and_a_lone_shard_commit_nothing(local):
    launch(2, call_different_things, local)
    assert steps(local) == []


def make_many(rank, location):
    def files_after(count):
        for _ in range(count):
            checkpointer(location).restore({})
        gc.collect()
        return psutil.Process().num_fds()

    before = files_after(1)
    files_after(8)
    for _ in range(200):  # gloo closes them on its own threads
        if files_after(0) <= before:
            return
        time.sleep(0.05)
    pytest.fail(f"{files_after(0)} files are open, up from {before}")


def test_checkpointers_that_are_dropped_free_their_connections(local):
    launch(2, make_many, local)


def use_before_the_group_exists(rank, location):
    ckpt, state = checkpointer(location), {"step": 1}
    with mock.patch("torch.distributed.is_initialized", return_value=False):
        ckpt.restore(state)
    with pytest.raises(cloudckpt.ConfigError, match="init_process_group"):
        ckpt.save(1, state)


def test_a_checkpointer_that_was_used_before_the_group_existed_says_so(local):
    launch(2, use_before_the_group_exists, local)
    assert local.keys() == []
