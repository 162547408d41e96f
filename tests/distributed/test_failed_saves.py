"""A background save that fails is raised at the same step on every rank, whenever each hears of it."""

import logging
import threading
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import cloudckpt
from tests.distributed.jobs import checkpointer, launch, steps
from tests.distributed.models import noise, sharded
from tests.support.fault_proxy import status


def join_save():
    for thread in threading.enumerate():
        if thread.name == "cloudckpt-save":
            thread.join()


@contextmanager
def ending_late(is_late):
    """Hold a failed save's thread at its warning, which is the last thing it does, until the gate opens."""
    gate, logger = threading.Event(), logging.getLogger("cloudckpt")

    def hold(record):
        if is_late and "was not saved" in record.getMessage():
            assert gate.wait(120)
        return True

    logger.addFilter(hold)
    try:
        yield gate
    finally:
        gate.set()
        logger.removeFilter(hold)


def same_step(step):
    """The collective of a training step. A rank that has left the loop answers it with -1."""
    total = torch.tensor(step)
    dist.all_reduce(total)
    assert total == 2 * step, "the ranks have left the loop at different steps"


def hear_a_step_apart(rank, location, late_rank):
    state = {"differs": rank}
    with checkpointer(location) as ckpt, ending_late(rank == late_rank) as gate:
        with ckpt.preemption() as preemption, pytest.raises(cloudckpt.MismatchError, match="differs"):
            ckpt.save_async(0, state)
            for step in range(10):
                same_step(step)
                if step == 1:
                    gate.set()
                if rank != late_rank or step == 1:
                    join_save()
                preemption.check(step + 1, state)
        same_step(-1)
        ckpt.save(step, {})
    return step


@pytest.mark.parametrize("late_rank", [0, 1])
def test_ranks_whose_save_threads_end_a_step_apart_raise_together_and_can_go_on(local, late_rank):
    assert launch(2, hear_a_step_apart, local, late_rank) == [1, 1]
    assert steps(local) == [1]


def reach_the_limit_alone(rank, locations, impatient, every):
    """The ranks' clocks never quite agree. Here, different limits stand in for that."""
    tuning = cloudckpt.Tuning(retry_for=0, outage_limit=0 if rank == impatient else "1h")
    ckpt = checkpointer(locations[rank], every=every, tuning=tuning)
    with pytest.raises(cloudckpt.StorageError, match="outage_limit"):
        for step in ckpt.loop({"weight": sharded(noise(0, 4))}, steps=20):
            same_step(step)
            join_save()
    same_step(-1)
    return step


@pytest.mark.parametrize(("impatient", "every", "last"), [(0, 1, 1), (1, 5, 6)])
def test_all_ranks_give_up_when_one_reaches_the_outage_limit(s3, proxy_for, impatient, every, last):
    proxy = proxy_for(s3)
    proxy.on("write", "data/", status(503), times=None)
    assert launch(2, reach_the_limit_alone, [s3, proxy.location], impatient, every) == [last, last]


def wait_on_one_rank(rank, locations):
    ckpt = checkpointer(locations[rank], every=4, tuning=cloudckpt.Tuning(retry_for=0))
    for step in ckpt.loop({"weight": sharded(noise(0, 4))}, steps=10):
        same_step(step)
        if (rank, step) == (0, 4):
            with pytest.raises(cloudckpt.StorageError):
                ckpt.wait()


def test_a_rank_that_has_caught_an_outage_by_itself_stays_in_step(s3, proxy_for):
    proxy = proxy_for(s3)
    proxy.on("write", "data/", status(503))
    launch(2, wait_on_one_rank, [s3, proxy.location])
    assert steps(s3)[-1] == 10


def save_again_before_the_count(rank, location):
    with checkpointer(location) as ckpt, ckpt.preemption() as preemption:
        preemption.check(0, {})
        ckpt.save_async(1, {"differs": rank})
        join_save()
        preemption.check(1, {})
        with pytest.raises(cloudckpt.MismatchError):
            ckpt.wait()
        with ending_late(True) as gate:
            second = ckpt.save_async(2, {"differs": rank})
            preemption.check(2, {})
            assert not second.done()
            gate.set()
        with pytest.raises(cloudckpt.MismatchError):
            ckpt.wait()


def test_the_vote_on_a_failed_save_does_not_make_the_ranks_wait_for_the_next(local):
    launch(2, save_again_before_the_count, local)


def lose_the_backup(rank, location, other, backup):
    ckpt, state = checkpointer(location, backup=backup, every=1), {"x": torch.ones(1)}
    with pytest.raises(cloudckpt.CheckpointError if rank else cloudckpt.FencedError):
        for step in ckpt.loop(state):
            if (rank, step) == (0, 1):
                ckpt.wait()
                with checkpointer(other, backup=backup, distributed=False) as newer:
                    newer.restore(state)
                    newer.save(2, state)


def test_a_fence_in_the_backup_stops_ranks_that_save_at_every_step(local, new_location):
    launch(2, lose_the_backup, local, new_location("local"), new_location("local").uri)
