"""The second place: filling it, resuming from it, and doing without it."""

import os
import signal
import threading
import tracemalloc
from dataclasses import replace

import pytest
import torch

import cloudckpt
from cloudckpt import ConfigError, FencedError, StorageError, Tuning
from tests.run.states import (
    HASTY,
    blank,
    contents,
    delete,
    flip,
    job,
    keys_in,
    listed,
    loaded,
    object_with,
    resumed,
    save_steps,
    state_at,
    stored_bytes,
    where,
)
from tests.support import fault_proxy as faults
from tests.support.locations import Location


@pytest.fixture
def folder(new_location):
    return new_location("local")


@pytest.fixture
def proxy(s3, proxy_for):
    return proxy_for(s3)


def hold(proxy, method, path):
    """Stall these requests until `heal`. The event says that one has arrived."""
    arrived = threading.Event()
    proxy.on(method, path, lambda exchange: arrived.set() or faults.stall(exchange), times=None)
    return arrived


def cut_off(proxy):
    proxy.on("*", "", faults.reset, times=None)


@pytest.mark.parametrize("kinds", ["local-s3", "s3-gcs", "s3-s3", "gcs-local"])
def test_the_backup_is_a_whole_run_that_gets_only_what_it_lacks(new_location, kinds):
    primary, backup = map(new_location, kinds.split("-"))
    saved = save_steps(primary, [1, 2], backup) + save_steps(primary, [3], backup)
    # Whichever checkpoint is copied first brings the shared base with it.
    copies = cloudckpt.checkpoints(**where(backup))
    assert [replace(c, uploaded_bytes=0) for c in copies] == [replace(c, uploaded_bytes=0) for c in saved]
    assert stored_bytes(backup) == 4000 * 4
    primary.clear()
    assert resumed(primary, backup) == resumed(backup) == 3


def test_a_stalled_backup_holds_up_no_save_and_its_lag_shows(local, s3, proxy):
    arrived = hold(proxy, "write", "data/")
    with job(local, proxy.location) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, state_at(step))
            assert ckpt.backup_lag == step
        assert arrived.wait(60)
        assert listed(s3) == []
        proxy.heal()
    assert ckpt.backup_lag == 0
    assert listed(s3) == [1, 2, 3]


@pytest.mark.parametrize("fault", [faults.reset, faults.status(403)], ids=["outage", "refusal"])
def test_a_failing_backup_fails_no_save_and_catches_up(local, s3, proxy, fault):
    with job(local, proxy.location, tuning=HASTY) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.wait()
        failed = threading.Event()
        proxy.on("*", "", lambda exchange: fault(exchange) or failed.set(), times=None)
        ckpt.save(2, state_at(2))
        assert failed.wait(60)
        ckpt.save(3, state_at(3))
        assert ckpt.backup_lag == 2
        proxy.heal()
    assert listed(s3) == [1, 2, 3]


def test_a_job_starts_while_the_backup_is_down_and_fills_it_later(local, s3, proxy, caplog):
    save_steps(local, [1], s3)
    cut_off(proxy)
    with job(local, proxy.location, tuning=HASTY) as ckpt:
        assert ckpt.restore(blank()).step == 1
        ckpt.save(2, state_at(2))
        proxy.heal()
    assert "may be behind" in caplog.text
    assert listed(s3) == [1, 2]


def test_close_gives_up_at_its_deadline_and_a_relaunch_catches_up(local, s3, proxy):
    proxy.on("write", "data/", faults.status(503), times=None)
    ckpt = job(local, proxy.location, tuning=Tuning(backup_wait=0.2, retry_for=0))
    ckpt.save(1, state_at(1))
    with pytest.raises(StorageError, match=r"1 checkpoint\(s\) behind"):
        ckpt.close()
    with job(local, s3) as ckpt:
        next(ckpt.loop(blank()))
    assert listed(s3) == [1]


def test_an_exiting_interpreter_does_not_wait_for_ever_for_a_backup_that_is_down(local, proxy, monkeypatch):
    start = threading.Thread.start

    def refuse(thread):  # as Python 3.12 does at exit
        if thread.name.startswith("cloudckpt"):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", refuse)
    proxy.on("write", "data/", faults.status(503), times=None)
    ckpt = job(local, proxy.location, tuning=HASTY)
    ckpt.save(1, state_at(1))
    with pytest.raises(StorageError, match="behind"):
        ckpt.close()


def test_the_preemption_save_waits_for_the_backup(local, s3):
    state, ckpt = state_at(1), job(local, s3)
    with pytest.raises(cloudckpt.Preempted):
        for _ in ckpt.loop(state):
            os.kill(os.getpid(), signal.SIGTERM)
    assert loaded(s3) == 1
    ckpt.close()


def test_pruning_spares_the_checkpoint_being_copied(s3, folder, proxy, caplog):
    arrived = hold(proxy, "read", "data/000000000001")
    with job(proxy.location, folder, keep_last=1) as ckpt:
        ckpt.save(1, {"weights": torch.full([9], 1)})
        assert arrived.wait(60)
        for step in (2, 3):
            ckpt.save(step, {"weights": torch.full([9], step)})
        while 2 in listed(s3):
            continue
        assert listed(s3) == [1, 3]
        with caplog.at_level("INFO", "cloudckpt"):
            proxy.heal()
            ckpt.wait()
    assert "Backed up step 1" in caplog.text
    assert listed(s3) == listed(folder) == [3]


def test_deletes_are_not_mirrored(local, folder):
    save_steps(local, [1, 2], folder)
    local.remove(keys_in(local, "manifests/")[0])
    save_steps(local, [3], folder)
    assert listed(local) == [2, 3]
    assert listed(folder) == listed(local, folder) == [1, 2, 3]


def test_damage_is_not_copied(local, folder, caplog):
    save_steps(local, [1, 2, 3])
    flip(local, object_with(local, state_at(2)["weights"]))
    save_steps(local, [4], folder)
    assert "step 2" in caplog.text
    assert listed(folder) == [1, 3, 4] == [loaded(folder, step) for step in (1, 3, 4)]


def test_copying_uses_bounded_memory(local, folder):
    with job(local) as ckpt:
        ckpt.save(1, {"weights": torch.arange(24 << 20)})  # 192 MiB
    tracemalloc.start()
    try:
        with job(local, folder, tuning=Tuning(concurrency=4)) as ckpt:
            ckpt.save(2, {})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert stored_bytes(folder) == 192 << 20
    assert 16 << 20 <= peak < 40 << 20  # 16 MiB for every two of `concurrency`
    local.clear()
    folder.clear()


def test_resume_takes_the_newest_in_either_place(local, folder, new_location):
    save_steps(local, [1], folder)
    save_steps(new_location("local"), [2], folder)
    assert resumed(local, folder) == 2
    save_steps(local, [3], folder)
    save_steps(local, [4])
    assert resumed(local, folder) == 4
    assert listed(local, folder) == [1, 2, 3, 4]


@pytest.mark.parametrize("harm", [flip, delete])
def test_a_damaged_chunk_is_read_from_the_backup_and_not_reused(location, folder, harm, caplog):
    save_steps(location, [1], folder)
    save_steps(location, [2])  # the backup lacks this one, but holds its base
    harm(location, object_with(location, state_at(2)["base"]))
    with job(location, folder) as ckpt:
        assert ckpt.restore(blank()).step == 2
        assert ckpt.save(3, state_at(3)).uploaded_bytes == 8000
    assert f"was read from {folder.uri}" in caplog.text
    assert loaded(location) == loaded(folder) == 3


def test_two_damaged_copies_make_a_whole_one(local, folder):
    save_steps(local, [1, 2], folder)
    flip(local, object_with(local, state_at(2)["base"]))
    flip(folder, object_with(folder, state_at(2)["weights"]))
    assert resumed(local, folder) == 2
    flip(local, object_with(local, state_at(2)["weights"]))
    assert resumed(local, folder) == 1


@pytest.mark.parametrize("path", ["", "data/"], ids=["from the start", "half way"])
def test_without_the_primary_a_reader_and_a_trainer_read_the_backup(s3, folder, proxy, caplog, path):
    save_steps(s3, [1], folder)
    proxy.on("*", path, faults.reset, times=None)
    assert loaded(proxy.location, backup=folder, tuning=HASTY) == 1
    assert f"Reading {folder.uri} alone" in caplog.text
    assert resumed(proxy.location, folder, tuning=HASTY) == 1


def test_a_job_can_carry_on_from_the_backup(local, folder, new_location):
    save_steps(local, [1], folder)
    third = new_location("local")
    save_steps(folder, [2], third)
    assert listed(third) == [1, 2]


def test_an_empty_primary_beside_an_unreachable_backup_is_an_error(local, proxy):
    cut_off(proxy)
    with job(local, proxy.location, tuning=HASTY) as ckpt:
        for start in (ckpt.restore, lambda state: ckpt.save(1, state), lambda state: next(ckpt.loop(state))):
            with pytest.raises(StorageError, match="may hold some"):
                start(state_at(1))
    assert local.keys() == []


def test_a_backup_that_is_the_primary_is_refused(local, s3, proxy, tmp_path):
    with pytest.raises(ConfigError, match="same location"):
        job(local, Location.of(f"file://{local.uri}/"))
    (tmp_path / "link").symlink_to(os.path.dirname(local.uri))
    for primary, alias in [(s3, proxy.location), (local, Location.of(tmp_path / "link" / "run"))]:
        for _ in range(2):  # while empty, and once claimed
            with pytest.raises(ConfigError, match="same location"):
                save_steps(primary, [1], alias)


def test_a_backup_of_a_different_run_is_refused(local, folder):
    save_steps(local, [1])
    save_steps(folder, [7])
    before = contents(folder)
    for read in (resumed, listed):
        with pytest.raises(ConfigError, match="different run"):
            read(local, folder)
    with job(local, folder) as ckpt, pytest.raises(ConfigError, match="different run"):
        ckpt.save(9, state_at(9))
    assert contents(folder) == before


def test_being_fenced_in_the_backup_stops_the_job(local, folder, new_location):
    old = job(local, folder)
    old.save(1, state_at(1))
    old.wait()
    save_steps(new_location("local"), [2], folder)
    old.save(8, state_at(8))
    for call in (old.wait, lambda: old.save(9, state_at(9)), old.close):
        with pytest.raises(FencedError):
            call()
    assert listed(folder) == [1, 2]


def test_a_stale_disk_does_not_overwrite_a_backup_that_was_down(local, s3, proxy, new_location):
    save_steps(local, [1], s3)
    save_steps(new_location("local"), [2, 3, 4], s3)
    cut_off(proxy)
    stale = job(local, proxy.location, tuning=HASTY)
    assert stale.restore(blank()).step == 1
    stale.save(2, state_at(2))
    proxy.heal()
    with pytest.raises(FencedError, match="Relaunch"):
        stale.close()
    assert resumed(local, s3) == 4


def test_a_backup_that_is_ahead_and_fails_after_the_claim_is_not_overtaken(new_location, gcs, proxy_for):
    stale, proxy = new_location("local"), proxy_for(gcs)
    save_steps(stale, [1], gcs)
    save_steps(new_location("local"), [2], gcs)

    def last_request_of_the_claim(exchange):
        proxy.on("*", "", faults.status(503), times=None)
        faults.forward(exchange)

    proxy.on("write", "log/", last_request_of_the_claim, skip=1)
    tuning = cloudckpt.Tuning(retry_for=0, backup_wait=1)
    with job(stale, proxy.location, tuning=tuning) as ckpt, pytest.raises(StorageError, match="newest"):
        next(ckpt.loop(blank(), 10))
    assert resumed(stale, gcs) == 2
