"""The ranks of a loop agree on each save, on the best step and on the step at which they end."""

import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import cloudckpt
from cloudckpt._distributed import communicator
from tests.distributed.jobs import assert_same, checkpointer, history, launch, load, steps
from tests.distributed.models import build, noise, sharded, train_step, whole
from tests.support.fault_proxy import stall, status
from tests.training.jobs import wait_until


def train(rank, kind, location, signal_in=None):
    """Ten steps that depend on each rank's data order and on all of its random generators."""
    state = build(kind)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank)
    data = noise(0, 16, 5)
    state["batches"] = cloudckpt.Batches(DataLoader(data, batch_size=3, sampler=DistributedSampler(data)))
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 3)
    taken = []
    try:
        for step in checkpointer(location, every=2).loop(state, steps=10):
            if (rank, step) == signal_in:
                os.kill(os.getpid(), signal.SIGTERM)
            train_step(state, next(state["batches"]) + torch.rand(5) + random.random() + np.random.rand())
            state["scheduler"].step()
            taken.append(step)
    except cloudckpt.Preempted:
        return taken, None
    return taken, whole(state)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_sigterm_to_one_rank_stops_all_at_one_step_and_the_resume_is_bit_identical(new_location, kind):
    broken = new_location("local")
    assert launch(2, train, kind, broken, (1, 3)) == [([0, 1, 2, 3, 4], None)] * 2
    assert steps(broken) == [2, 4, 5]
    assert launch(2, train, kind, broken, (0, 5)) == [([5, 6], None)] * 2
    resumed, unbroken = launch(2, train, kind, broken), launch(2, train, kind, new_location("local"))
    for (taken, state), (_, expected) in zip(resumed, unbroken, strict=True):
        assert taken == [7, 8, 9]
        assert_same(state, expected)
    launches = [(each.ranks, each.first_step, each.outcome) for each in cloudckpt.status(broken.uri).launches]
    assert launches == [(2, 0, "preempted"), (2, 5, "preempted"), (2, 7, "finished")]


def train_with_requests(rank, location):
    """Return the steps of each launch. Only rank 1 makes requests."""
    launches = []
    for mode in ("in a step", "before the loop", "time limit on rank 0"):
        ckpt = checkpointer(
            location, time_limit="1ms" if (mode, rank) == ("time limit on rank 0", 0) else "9d"
        )
        launches.append([])
        if (mode, rank) == ("before the loop", 1):
            ckpt.request_preemption()
        with pytest.raises(cloudckpt.Preempted), ckpt:
            for step in ckpt.loop({"weight": sharded(torch.zeros(4))}, 20):
                launches[-1].append(step)
                if rank == 1 and step in (0, 3):
                    (ckpt.request_preemption if step else ckpt.request_save)()
    return launches


def test_requests_on_one_rank_and_the_time_limit_apply_to_all_ranks_at_one_step(local):
    assert launch(2, train_with_requests, local) == [[[0, 1, 2, 3, 4], [], [5, 6]]] * 2
    assert steps(local) == [2, 5, 7]


def save_by_the_clock(rank, location):
    state = {"weight": sharded(torch.zeros(4))}
    ckpt = checkpointer(location, every="0.02s" if rank == 0 else "1h")  # as if their clocks disagreed
    for step in ckpt.loop(state):
        state["weight"] += 1
        time.sleep(0.01 * rank)
        if rank == 0 and step % 10 == 0 and len(steps(location)) >= 3:
            ckpt.stop()


def test_timed_saves_hold_one_step_of_every_rank(local):
    launch(2, save_by_the_clock, local)
    assert len(steps(local)) > 3
    for step in steps(local):
        assert_same(load(local, step)["weight"], torch.full((4,), float(step)))


def run_ahead(rank, location):
    """Rank 1 ends each step only once rank 0 has begun the next, but for the first, which they check."""
    store = dist.group.WORLD.get_group_store()
    for step in checkpointer(location).loop({}, steps=4):
        if rank == 0:
            store.set(f"began {step}", "yes")
        elif 0 < step < 3:
            store.wait([f"began {step + 1}"])


def test_a_step_does_not_wait_for_the_other_ranks(local):
    launch(2, run_ahead, local)
    assert steps(local) == [4]


def report_losses(rank, location):
    state = {"weight": sharded(torch.zeros(4))}
    losses = [[0.9, 0.5, 0.7, 0.4, 0.8, 0.9], [0.1, 0.9, 0.0, 0.9, -1.0, -2.0]][rank]
    ckpt = checkpointer(location, best_metric="loss")
    for step in ckpt.loop(state, steps=6):
        state["weight"] += 1
        with torch.inference_mode():
            ckpt.report(loss=losses[step])
    return ckpt.restore(state, "best").step


def test_the_metric_of_rank_0_decides_the_best(local):
    assert launch(2, report_losses, local) == [4, 4]
    assert [(c.step, c.metrics["loss"]) for c in history(local)] == [(1, 0.9), (2, 0.5), (4, 0.4), (6, 0.9)]
    assert_same(load(local, "best")["weight"], torch.full((4,), 4.0))


def report_on_rank_0(rank, location):
    ckpt = checkpointer(location, best_metric="loss")
    with pytest.raises(cloudckpt.ConfigError, match=r"report\(\) with it on every rank"):
        for _ in ckpt.loop({}, steps=5):
            if rank == 0:
                ckpt.report(loss=1.0)


def test_a_best_metric_that_only_one_rank_reports_is_an_error_on_all(local):
    launch(2, report_on_rank_0, local)
    assert steps(local) == []


def stop_early(rank, location, stoppers, signal_in=None):
    ckpt, taken = checkpointer(location), []
    try:
        for step in ckpt.loop({}, steps=10):
            taken.append(step)
            if (rank, step) == signal_in:
                os.kill(os.getpid(), signal.SIGTERM)
            if step == 2 and rank in stoppers:
                ckpt.stop()
    except cloudckpt.Preempted:
        pass
    return taken


@pytest.mark.parametrize(
    ("stoppers", "signal_in", "taken"),
    [([0, 1], None, 3), ([1], None, 4), ([1], (0, 1), 3)],
    ids=["every rank", "one rank, a step later", "one rank, as a preemption takes effect"],
)
def test_stop_ends_all_ranks_for_good(local, stoppers, signal_in, taken):
    assert launch(2, stop_early, local, stoppers, signal_in) == [list(range(taken))] * 2
    assert [(c.step, c.final) for c in history(local)] == [(taken, True)]
    assert launch(2, stop_early, local, []) == [[], []]


def train_by_hand(rank, location):
    ckpt = checkpointer(location)
    with pytest.raises(cloudckpt.Preempted), ckpt.preemption() as preemption:
        for step in range(1, 10):
            if (rank, step) == (1, 3):
                os.kill(os.getpid(), signal.SIGTERM)
            preemption.check(step, {"weight": sharded(noise(step, 4))})
    return step


def test_a_loop_written_by_hand_is_preempted_at_one_step(local):
    assert launch(2, train_by_hand, local) == [4, 4]
    assert_same(load(local)["weight"], noise(4, 4))


def hear_a_notice_while_rank_0_drains(rank, primary, backup):
    tuning = cloudckpt.Tuning(request_timeout="1h", backup_wait="1h")
    ckpt = checkpointer(
        primary, backup=backup.uri, backup_storage_options=backup.options, every=1, tuning=tuning
    )
    if rank == 1:
        threading.Thread(
            target=lambda: (wait_until(lambda: 3 in steps(primary)), os.kill(os.getpid(), signal.SIGTERM))
        ).start()
    with pytest.raises(cloudckpt.Preempted):
        for step in ckpt.loop({}, steps=3):
            wait_until(lambda step=step: not step or "stuck" in primary.keys())  # noqa: SIM118


def test_a_notice_to_another_rank_hurries_the_backup(local, gcs, proxy_for):
    proxy = proxy_for(gcs)
    proxy.on("write", "manifests/", lambda exchange: (local.put("stuck", b""), stall(exchange)))
    launch(2, hear_a_notice_while_rank_0_drains, local, proxy.location)
    assert steps(gcs) == [3]


def train_through_an_outage(rank, locations):
    ckpt = checkpointer(locations[rank], every=2, tuning=cloudckpt.Tuning(retry_for=0))
    state = {"weight": sharded(noise(0, 4))}
    for step in ckpt.loop(state, steps=5):
        state["weight"] = sharded(noise(step + 1, 4))
        dist.barrier()


def test_all_ranks_train_on_after_the_upload_of_one_has_failed(s3, proxy_for):
    proxy = proxy_for(s3)
    rule = proxy.on("write", "data/", status(503))
    launch(2, train_through_an_outage, [s3, proxy.location])
    assert rule.hits == 1 and steps(s3)[-1] == 5
    for step in steps(s3):
        assert_same(load(s3, step)["weight"], noise(step, 4))


def train_during_a_save(rank, locations):
    state, ckpt = build("fsdp"), checkpointer(locations[rank])
    before = whole(state)[0]
    future = ckpt.save_async(1, state)
    for step in range(5):
        train_step(state, noise(step, 4, 5))
    assert not future.done() and steps(locations[0]) == []
    dist.barrier()
    dist.destroy_process_group()  # and no wait() or close(), as many scripts end
    locations[0].put(f"trained-{rank}", b"")
    return before


def test_a_background_save_outlasts_training_collectives_and_their_group(s3, proxy_for):
    def hold_until_trained(exchange):
        while exchange.released is proxy.released and not {"trained-0", "trained-1"} <= set(s3.keys()):
            time.sleep(0.05)
        proxy.heal()
        stall(exchange)

    proxy = proxy_for(s3)
    proxy.on("write", "data/", hold_until_trained, times=None)
    before, _ = launch(2, train_during_a_save, [s3, proxy.location])
    assert steps(s3) == [1]
    assert_same(load(s3)["model"], before)


def break_in_step(rank, location, exiting_ranks, is_blocking):
    state = {"weight": torch.zeros(1)}
    ckpt = cloudckpt.Checkpointer(location.uri, best_metric="loss", tuning=cloudckpt.Tuning(rank_timeout=5))
    for step in ckpt.loop(state, 9):
        if step == 1:
            ckpt.report(loss=1)
        state["weight"] += 1
        if step == 3 and rank in exiting_ranks:
            break
        if step == 3 and is_blocking:
            dist.barrier()  # returns only once the other rank has left its loop
            return
        if step == 4:
            break
    if is_blocking:
        dist.barrier()


@pytest.mark.parametrize(
    ("exiting_ranks", "is_blocking", "expected"),
    [((0, 1), False, [1, 2, 4]), ((0,), False, [1, 2]), ((1,), True, [1, 2])],
)
def test_break_saves_only_if_every_rank_breaks(new_location, exiting_ranks, is_blocking, expected):
    location = new_location("local")
    launch(2, break_in_step, location, exiting_ranks, is_blocking)
    assert steps(location) == expected
    assert cloudckpt.load(location.uri, "best")["weight"] == 1


def break_beside_a_blocked_rank(rank, location):
    communicator._EXIT_TIMEOUT_SECONDS = 0.5
    for step in cloudckpt.Checkpointer(location.uri).loop({}, 9):  # rank_timeout exceeds the test's timeout
        if step == 2:
            if rank == 0:
                dist.barrier()
            break
    if rank == 1:
        dist.barrier()


def test_rank_that_breaks_alone_does_not_wait_for_rank_timeout(new_location):
    location = new_location("local")
    launch(2, break_beside_a_blocked_rank, location)
    assert steps(location) == []


def read_uneven_slices(rank, location):
    loop = cloudckpt.Checkpointer(location.uri, every=4).loop({}, 6)
    for _ in range(3 - rank):
        for _ in zip(range(2 + rank), loop, strict=False):
            dist.barrier()


def test_ranks_may_read_a_loop_in_different_slices(new_location):
    location = new_location("local")
    launch(2, read_uneven_slices, location)
    assert steps(location) == [4, 6]


def break_after_signal(rank, location):
    state = {"weight": torch.zeros(1)}
    ckpt = cloudckpt.Checkpointer(location.uri, best_metric="loss", every=5)
    with pytest.raises(cloudckpt.Preempted):
        for step in ckpt.loop(state, 9):
            ckpt.report(loss=[3, 4, 1, 2, 2, 2][step])
            state["weight"] += 1
            if step == 5:  # the save of step 5 has just begun
                if rank == 1:
                    signal.raise_signal(signal.SIGTERM)
                break


def test_break_with_a_pending_save_and_a_signal_on_one_rank(new_location):
    location = new_location("local")
    launch(2, break_after_signal, location)
    assert steps(location) == [0, 1, 2, 3, 5, 6]
    assert cloudckpt.load(location.uri, "best")["weight"] == 2
    assert cloudckpt.load(location.uri)["weight"] == 6
