"""Saving to the backup while the primary is down, and replicating at most every `backup_every`."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from msgspec.structs import replace

import cloudckpt
from cloudckpt import ConfigError, FencedError, Preempted, StorageError, Tuning
from cloudckpt._engine.save import SaveExecutor
from cloudckpt.stores import _local
from tests.run.states import HASTY, blank, job, listed, loaded, resumed, save_steps, state_at, step_of
from tests.support import fault_proxy as faults
from tests.training.jobs import wait_until


@pytest.fixture
def backup(new_location):
    return new_location("local")


@pytest.fixture
def proxy(gcs, proxy_for):
    return proxy_for(gcs)


def start_outage(proxy, fault=faults.reset):
    proxy.on("*", "", fault, times=None)


def test_saves_go_to_the_backup_until_the_primary_has_caught_up(gcs, backup, proxy, caplog):
    with job(proxy.location, backup, tuning=HASTY) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.wait()
        start_outage(proxy)
        ckpt.save(2, state_at(2))
        ckpt.save_async(3, state_at(3))
        ckpt.wait()
        assert caplog.text.count("The save is tried again") == 1
        assert (listed(gcs), listed(backup)) == ([1], [1, 2, 3])
        assert f"is in the backup {backup.uri}" in caplog.text
        proxy.heal()
        wait_until(lambda: listed(gcs) == [1, 2, 3])
        ckpt.wait()
        ckpt.save(4, state_at(4))
        assert "has caught up" in caplog.text and loaded(gcs) == 4
    assert listed(backup) == [1, 2, 3, 4]


def test_a_commit_that_reaches_the_primary_late_is_ordered_before_the_failover(gcs, backup, proxy, caplog):
    with job(proxy.location, backup, tuning=HASTY) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.wait()
        proxy.on("write", "log/", faults.lose_reply, times=None)
        saved = ckpt.save(2, state_at(2))
    history = cloudckpt.checkpoints(gcs.uri, storage_options=gcs.options, backup=backup.uri)
    assert [checkpoint.step for checkpoint in history] == [1, 2, 2] and history[-1].id == saved.id
    assert "superseded" not in caplog.text


@pytest.mark.parametrize("is_save_blocked", [False, True])
def test_a_preempted_job_does_not_wait_for_a_primary_that_hangs(backup, proxy, is_save_blocked):
    tuning = Tuning(request_timeout="1h", grace_period=2)
    with pytest.raises(Preempted), job(proxy.location, backup, tuning=tuning) as ckpt:
        for step in ckpt.loop({"weights": torch.ones(3)}):
            if step == 1:
                start_outage(proxy, faults.stall)
                if is_save_blocked:
                    ckpt.save_async(1, {"weights": torch.zeros(3)})
                    wait_until(lambda: proxy.seen("write", "data/"))
            elif step == 2:
                signal.raise_signal(signal.SIGTERM)
    assert listed(backup) == ([1, 3] if is_save_blocked else [3])


@contextmanager
def block_reads_and_writes(monkeypatch, directory):
    """Block the file operations below `directory`, as a mount does whose server has died."""
    released = threading.Event()
    write_file, read_into = _local._write_new_file, _local._FileStream.readinto

    def blocking_write(path, blocks):
        if path.is_relative_to(directory):
            released.wait()
        write_file(path, blocks)

    def blocking_read(stream, buffer):
        if stream._path.is_relative_to(directory):
            released.wait()
        return read_into(stream, buffer)

    monkeypatch.setattr(_local, "_write_new_file", blocking_write)
    monkeypatch.setattr(_local._FileStream, "readinto", blocking_read)
    try:
        yield
    finally:
        released.set()


def test_a_directory_that_blocks_a_copy_and_a_save_is_abandoned(local, backup, monkeypatch):
    tuning = Tuning(request_timeout=1, retry_for=0)
    ckpt = job(local, backup, tuning=tuning)
    ckpt.save(1, state_at(1))
    with block_reads_and_writes(monkeypatch, local.uri):
        ckpt.save(2, state_at(2))
        assert loaded(backup) == 2
    ckpt.close()
    assert loaded(local) == 2


def test_a_slow_primary_that_makes_progress_keeps_the_preemption_save(local, backup, monkeypatch, caplog):
    write_file = _local._write_new_file

    def write_slowly(path, blocks):
        delay = 0.1 if path.is_relative_to(os.path.join(local.uri, "data")) else 0
        write_file(path, (time.sleep(delay) or block for block in blocks))

    monkeypatch.setattr(_local, "_write_new_file", write_slowly)
    with pytest.raises(Preempted), job(local, backup, tuning=Tuning(grace_period=4)) as ckpt:
        for _ in ckpt.loop({"weights": torch.rand(4 << 20)}):  # 16 blocks, and the timeout is 1 s
            signal.raise_signal(signal.SIGTERM)
    assert listed(local) == [1] and "tried again" not in caplog.text


@pytest.mark.parametrize("is_listing_blocked", [False, True])
def test_a_long_fsync_loses_the_preemption_save_only_to_a_dead_mount(
    local, backup, monkeypatch, is_listing_blocked
):
    write_file, scan_directory, released = _local._write_new_file, _local._scan_directory, threading.Event()

    def write_with_long_fsync(path, blocks):
        write_file(path, blocks)
        if path.is_relative_to(os.path.join(local.uri, "data")):
            released.wait(None if is_listing_blocked else 1.5)  # the timeout is 1 s

    def scan_when_released(path):
        if is_listing_blocked and path.is_relative_to(local.uri):
            released.wait()
        return scan_directory(path)

    with pytest.raises(Preempted), job(local, backup, tuning=Tuning(grace_period=4)) as ckpt:
        for _ in ckpt.loop({"weights": torch.ones(3)}):
            monkeypatch.setattr(_local, "_write_new_file", write_with_long_fsync)
            monkeypatch.setattr(_local, "_scan_directory", scan_when_released)
            signal.raise_signal(signal.SIGTERM)
    released.set()
    assert (listed(local), listed(backup)) == ([] if is_listing_blocked else [1], [1])


def test_a_relaunch_of_a_finished_run_updates_the_primary_and_prunes_nothing(gcs, backup, proxy):
    def train(**settings):
        with job(proxy.location, backup, tuning=HASTY, every=1, **settings) as ckpt:
            for step in ckpt.loop({"weights": torch.ones(3)}, steps=3):
                if step == 1:
                    ckpt.wait()
                    start_outage(proxy)

    train()
    train()
    assert listed(gcs) == [1]
    proxy.heal()
    train(keep_last=1)
    assert (listed(gcs), listed(backup)) == ([1, 3], [1, 2, 3])


def test_a_relaunch_continues_from_the_backup_and_claims_the_primary_later(gcs, backup, proxy, caplog):
    save_steps(gcs, [1], backup)
    with job(gcs, backup, backup_every="1h") as old:
        old.restore(blank())
        old.save(2, state_at(2))
        wait_until(lambda: listed(backup) == [1, 2])
        unreplicated = old.save(9, state_at(9))
        start_outage(proxy)
        with job(proxy.location, backup, tuning=HASTY) as ckpt:
            ckpt.restore(state := blank())
            assert step_of(state) == 2
            ckpt.save(3, state_at(3))
            assert "The primary is down" in caplog.text
            proxy.heal()
            wait_until(lambda: loaded(gcs) == 3)
        assert f'resume="{unreplicated.id}"' in caplog.text
        with pytest.raises(FencedError):
            old.save(10, state_at(10))
        with pytest.raises(FencedError):
            old.close()
    assert resumed(gcs, backup) == 3


def test_a_job_that_began_on_the_backup_does_not_fence_a_later_launch(gcs, backup, proxy):
    save_steps(gcs, [1], backup)
    start_outage(proxy)
    old = job(proxy.location, backup, tuning=HASTY)
    old.restore(blank())
    old.save(2, state_at(2))
    with job(gcs, backup) as new:
        new.restore(blank())
        new.save(3, state_at(3))
        proxy.heal()
        with pytest.raises(FencedError):
            old.wait()
            old.wait()  # the first may have seen only the end of the outage
        new.save(4, state_at(4))
    with pytest.raises(FencedError):
        old.close()
    assert loaded(gcs, backup=backup) == 4


def test_a_job_does_not_start_from_scratch_beside_an_empty_backup(gcs, backup, proxy):
    save_steps(gcs, [1])
    start_outage(proxy)
    with pytest.raises(StorageError, match="may hold some"):
        next(job(proxy.location, backup, tuning=HASTY).loop(blank()))
    assert backup.keys() == []


def test_a_job_does_not_start_from_scratch_beside_a_backup_with_only_a_mid_step_checkpoint(
    gcs, backup, proxy, monkeypatch
):
    create_summary = SaveExecutor.create_summary
    with monkeypatch.context() as patch:
        patch.setattr(SaveExecutor, "create_summary", lambda *a: replace(create_summary(*a), mid_step=True))
        save_steps(gcs, [1], backup)
    start_outage(proxy)
    with pytest.raises(StorageError, match="no checkpoint to resume from"):
        next(job(proxy.location, backup, tuning=HASTY).loop(blank()))


def test_a_primary_that_denies_access_causes_no_failover(backup, proxy):
    with job(proxy.location, backup, tuning=HASTY) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.wait()
        start_outage(proxy, faults.status(403))
        for call in (lambda: ckpt.save(2, state_at(2)), lambda: resumed(proxy.location, backup)):
            with pytest.raises(StorageError) as failure:
                call()
            assert not failure.value.transient
        proxy.heal()
    assert listed(backup) == [1]


def test_saves_resume_in_the_primary_after_both_locations_have_failed(gcs, s3, proxy, proxy_for):
    backup_proxy = proxy_for(s3)
    with job(proxy.location, backup_proxy.location, tuning=HASTY) as ckpt:
        ckpt.save(1, state_at(1))
        start_outage(proxy)
        start_outage(backup_proxy, faults.status(403))
        with pytest.raises(StorageError, match="gs://") as failure:
            ckpt.save(2, state_at(2))
        assert failure.value.transient
        proxy.heal()
        ckpt.save(3, state_at(3))
        backup_proxy.heal()
    assert listed(gcs) == listed(s3) == [1, 3]


def test_backup_every_defers_copies_until_the_end_and_blocks_no_pruning(local, backup, caplog):
    config = {"uri": local.uri, "backup": backup.uri, "backup_every": "1h", "keep_last": 2}
    with cloudckpt.Checkpointer.from_config(config) as ckpt:
        ckpt.save(1, state_at(1))
        wait_until(lambda: listed(backup) == [1])
        for step in range(2, 7):
            ckpt.save(step, state_at(step))
        wait_until(lambda: listed(local) == [5, 6])
        assert listed(backup) == [1] and ckpt.backup_lag == 5
    assert listed(backup) == [5, 6] and "cannot keep up" not in caplog.text


def test_backup_every_copies_the_latest_and_the_best_without_a_further_save(local, backup):
    with job(local, backup, backup_every="2s", keep_last=3, best_metric="loss") as ckpt:
        for step, loss in enumerate([0.5, 0.1, 0.4, 0.3, 0.2], 1):
            ckpt.save(step, state_at(step), metrics={"loss": loss})
        wait_until(lambda: {2, 5} <= set(listed(backup)))


def test_a_preemption_does_not_wait_for_backup_every(local, backup):
    with pytest.raises(Preempted):
        for step in job(local, backup, backup_every="1h", every=1).loop({}):
            if step == 3:
                signal.raise_signal(signal.SIGTERM)
    assert listed(backup)[-1] == 4


def test_backup_every_needs_a_backup_and_a_unit(local, backup):
    with pytest.raises(ConfigError, match="backup is not"):
        job(local, backup_every="5m")
    with pytest.raises(ConfigError, match="no unit"):
        job(local, backup, backup_every=5)
