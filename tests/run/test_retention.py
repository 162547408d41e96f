"""Which checkpoints stay, which is best, and what is cleared away."""

import errno
import math
import os
import time
from pathlib import Path

import pytest
import torch

import cloudckpt
from tests.run.states import (
    HASTY,
    blank,
    flip,
    job,
    keys_in,
    listed,
    loaded,
    resumed,
    save_steps,
    state_at,
    step_of,
    stored_bytes,
    where,
)
from tests.stores.bodies import MIB, Bytes
from tests.support import fault_proxy as faults


def test_nothing_is_pruned_unless_asked(local):
    save_steps(local, [1, 2, 3], keep_every=2, keep_best=0)
    assert listed(local) == [1, 2, 3]


def test_the_rules_add_up_and_all_else_goes(location):
    with job(location, keep_last=2, keep_best=2, keep_every=50, best_metric="loss") as ckpt:
        for step, loss in {10: 5, 20: 1, 30: 6, 40: 2, 55: 7, 60: 7, 70: 7, 80: 7, 85: 7, 90: 7}.items():
            ckpt.save(step, state_at(step), metrics={"loss": loss}, final=step in (30, 70))
    kept = [20, 40, 55, 70, 85, 90]
    assert listed(location) == kept == [loaded(location, step) for step in kept]
    assert loaded(location, "final") == 70
    assert len(keys_in(location, "manifests/")) == len(kept)
    assert stored_bytes(location) == 4000 * (len(kept) + 1)


def test_keep_within_counts_back_from_the_latest(local, monkeypatch):
    now = time.time()
    for step, hours_ago in enumerate([900, 803, 801, 800]):
        monkeypatch.setattr(time, "time", lambda ago=hours_ago: now - 3600 * ago)
        save_steps(local, [step], keep_within="2h")
    assert listed(local) == [2, 3]


@pytest.mark.parametrize("count", [0, -1])
def test_keeping_less_than_one_is_refused(local, count):
    with pytest.raises(cloudckpt.ConfigError, match="keep_last"):
        job(local, keep_last=count)


@pytest.mark.parametrize("direction", [0, -1], ids=["same", "reversed"])
def test_file_times_change_nothing(local, direction):
    save_steps(local, [1, 2, 3])
    for key in local.keys():  # noqa: SIM118
        moment = 10**9 + direction * int(key.split("/")[1][:12])
        os.utime(Path(local.uri, key), (moment, moment))
    assert resumed(local) == 3
    save_steps(local, [4], keep_last=2)
    assert listed(local) == [3, 4]


def test_10000_comes_after_9999(location):
    save_steps(location, [9999, 10000], keep_last=1)
    assert listed(location) == [10000]


def test_a_lower_step_saved_on_purpose_is_kept_and_is_latest(local):
    save_steps(local, [600, 700], keep_last=1)
    save_steps(local, [100], keep_last=1)
    assert listed(local) == [100]
    assert resumed(local) == 100


def test_a_failed_delete_is_a_warning_and_is_made_up_for(bucket, proxy_for, caplog):
    proxy = proxy_for(bucket)
    proxy.on("delete", "", faults.status(403), times=None)
    with job(proxy.location, keep_last=1) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.save(2, state_at(2))
        ckpt.wait()
        assert "Pruning failed" in caplog.text
        assert listed(bucket) == [1, 2]
        proxy.heal()
        ckpt.save(3, state_at(3))
    assert listed(bucket) == [3]


def test_a_save_does_not_wait_for_pruning(s3, proxy_for):
    proxy = proxy_for(s3)
    proxy.on("delete", "", faults.stall, times=None)
    with job(proxy.location, keep_last=1) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, state_at(step))
        assert listed(s3) == [1, 2, 3]
        proxy.heal()
    assert listed(s3) == [3]


@pytest.mark.parametrize("kind", ["local", "s3"])  # an unfinished GCS upload cannot be listed, and expires
def test_a_relaunch_clears_what_a_crash_left_and_nothing_else(new_location, kind):
    location = new_location(kind)
    save_steps(location, [1])
    strangers = ["data/notes.txt", "manifests/mine.json", "events.log"]
    remains = ["data/000000000002-0123456789abcdef", "manifests/000000000002-0123456789abcdef.json"]
    for key in strangers + remains:
        location.put(key, b"x")
    store = location.store()
    for key in ("data/000000000002-aaaaaaaaaaaaaaaa", "data/someone-else"):
        store.upload(key, Bytes(bytes(17 * MIB))).send(0)
    with job(location) as ckpt:
        next(ckpt.loop(blank(), 5))  # no commit yet: it may need the space
    unfinished = []
    store.abort_uploads(unfinished.append)
    assert unfinished == ["data/someone-else"]
    assert set(location.keys()) & {*strangers, *remains} == {*strangers}
    assert resumed(location) == 1


def test_a_full_disk_fails_the_save_and_is_not_left_fuller(local, monkeypatch):
    save_steps(local, [10], keep_last=1)
    before, link, room = keys_in(local, "data/"), os.link, [True]

    def link_while_there_is_room(source, target):
        if "/data/" in str(target) and not (room and room.pop()):
            raise OSError(errno.ENOSPC, "full")
        link(source, target)

    with job(local, keep_last=1, tuning=HASTY) as ckpt:
        with monkeypatch.context() as patch:
            patch.setattr(os, "link", link_while_there_is_room)
            with pytest.raises(cloudckpt.StorageError, match="Free some space"):
                ckpt.save(20, {**state_at(20), "more": torch.ones(1000)})
        assert not room
        assert keys_in(local, "data/") == before
        assert resumed(local) == 10
        ckpt.save(20, state_at(20))
    assert resumed(local) == 20


def test_damage_to_a_kept_manifest_pauses_collection_until_it_is_cleared(local, caplog):
    save_steps(local, [1, 2], losses=[0, 1], best_metric="loss")
    best = keys_in(local, "manifests/")[0]
    flip(local, best)
    save_steps(local, [3], losses=[1], best_metric="loss", keep_last=1)
    assert "verify --repair" in caplog.text
    assert stored_bytes(local) == 4000 * 4
    local.remove(best)
    save_steps(local, [4], losses=[0], best_metric="loss", keep_last=1)
    assert stored_bytes(local) == 4000 * 2


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 4)])
def test_best_is_never_nan_and_readers_need_no_rule(location, mode, best):
    losses = [math.nan, torch.tensor(0.5), math.nan, 0.7, math.nan]
    save_steps(location, [1, 2, 3, 4, 5], losses=losses, best_metric="loss", best_mode=mode, keep_last=1)
    assert listed(location) == [best, 5]
    assert loaded(location, "best") == resumed(location, resume="best") == best
    assert math.isnan(cloudckpt.checkpoints(**where(location))[-1].metrics["loss"])
    assert stored_bytes(location) == 4000 * 3  # a reference, not a copy


def test_a_run_of_nans_has_no_best(local):
    save_steps(local, [1], losses=[math.nan], best_metric="loss")
    with pytest.raises(cloudckpt.NotFoundError, match="best_metric"):
        loaded(local, "best")


@pytest.mark.parametrize("again", [{"best_metric": "loss"}, {}], ids=["rule repeated", "rule left out"])
def test_best_survives_a_relaunch(local, again):
    save_steps(local, [1, 2], losses=[0.1, 0.5], best_metric="loss", keep_last=1)
    save_steps(local, [3, 4], losses=[0.3, 0.2], keep_last=1, **again)
    assert listed(local) == [1, 4]
    state = blank()
    with job(local, resume="best", **again) as ckpt:
        assert next(ckpt.loop(state, 9)) == step_of(state) == 1


def test_a_caller_may_say_which_is_best(local):
    with job(local, keep_last=1) as ckpt:
        for step in range(5):
            ckpt.save(step, state_at(step), best=step in (0, 2))
    assert listed(local) == [2, 4]
    assert loaded(local, "best") == 2


def train(ckpt, losses, name="loss"):
    """A loop that is cut off after the last of `losses`, which are by step."""
    state = blank()
    for step in ckpt.loop(state):
        if step + 1 not in losses:
            return
        state.update(state_at(step + 1))
        ckpt.report(**{name: losses[step + 1]})


def test_report_saves_only_a_new_best_also_after_losing_the_primary(local, new_location):
    backup, disk = new_location("local"), new_location("local")
    with job(local, backup, best_metric="loss") as ckpt:
        train(ckpt, {1: 0.5, 2: 0.6, 3: 0.2})
    assert listed(local) == [1, 3]
    with job(disk, backup, best_metric="loss") as ckpt:
        train(ckpt, {4: 0.3, 5: 0.1, 6: 0.15})
    assert listed(disk) == [5, 6]  # the best, and the state at the return


def test_an_empty_primary_adopts_the_best_of_the_backup(local, s3, new_location):
    settings, disk = {"best_metric": "loss", "keep_last": 1}, new_location("local")
    save_steps(local, [1, 2], s3, losses=[0.1, 0.5], **settings)
    save_steps(disk, [3, 4], s3, losses=[0.3, 0.4], **settings)
    assert listed(s3) == [1, 4]
    assert loaded(disk, "best", s3) == resumed(disk, s3, resume="best") == 1
    with pytest.raises(cloudckpt.NotFoundError, match="only in the backup"):
        loaded(disk, "best")


def test_a_best_metric_that_is_never_reported_gets_a_warning(local, caplog):
    with job(local, best_metric="val_loss", every=1) as ckpt:
        train(ckpt, {1: 0.5}, "val_los")
    assert "'val_loss' has never been reported" in caplog.text
