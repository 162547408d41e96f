"""Two disks share one backup. The later launch's work wins, however many saves the other has made."""

import time

import pytest

import cloudckpt
from cloudckpt._cli import main
from tests.run.states import HASTY, blank, job, listed, loaded, resumed, save_steps, state_at, where
from tests.support import fault_proxy as faults
from tests.training.jobs import wait_until


@pytest.fixture
def proxy(gcs, proxy_for):
    return proxy_for(gcs)


def die_with_unshipped_saves(disk, proxy, steps, **settings):
    """A launch whose copies never arrive."""
    ckpt = job(disk, proxy.location, tuning=HASTY, **settings)
    ckpt.restore(blank())
    proxy.on("write", "data/", faults.status(403), times=None)
    for step in steps:
        ckpt.save(step, state_at(step))
    with pytest.raises(cloudckpt.StorageError, match="behind"):
        ckpt.close()
    proxy.heal()


@pytest.fixture
def stale(local, gcs, proxy, new_location):
    """A disk at step 50, whose job was killed when the backup had step 10. Another went on to 900."""
    save_steps(local, [10], gcs, keep_last=2)
    die_with_unshipped_saves(local, proxy, [20, 30, 40, 50], keep_last=2)
    assert main(["prune", local.uri]) == 0  # the job may have spared one that it was trying to copy
    save_steps(new_location("local"), [900], gcs, keep_last=2)
    return local


def test_a_job_on_the_stale_disk_goes_on_from_the_backup_and_keeps_it(stale, gcs):
    with job(stale, gcs, keep_last=2) as ckpt:
        assert next(ckpt.loop(blank())) == 900
    assert loaded(gcs) == 900
    save_steps(stale, [910], gcs, keep_last=2)
    assert listed(gcs) == [900, 910]
    assert resumed(stale, gcs) == 910


def test_a_warning_names_what_was_passed_over_and_its_advice_works(stale, gcs, caplog):
    passed = cloudckpt.checkpoints(**where(stale))[-1]
    caplog.clear()
    assert resumed(stale, gcs) == 900
    (warning,) = caplog.messages
    assert f"step 50 ({passed.id}) in {stale.uri}" in warning and f'resume="{passed.id}"' in warning
    with job(stale, gcs, keep_last=2, resume=passed.id) as ckpt:
        assert list(ckpt.loop(blank(), 51)) == [50]
    assert listed(gcs)[-1] == 51


def test_load_ls_and_copy_take_the_later_launch(stale, gcs, tmp_path):
    assert loaded(stale, backup=gcs) == 900
    assert listed(stale, gcs) == [10, 40, 50, 900]
    endpoint = f"endpoint_url={gcs.options['endpoint_url']}"
    assert main(["copy", stale.uri, str(tmp_path), "--backup", gcs.uri, "-o", endpoint]) == 0
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(tmp_path)] == [10, 40, 50, 900]
    assert main(["copy", stale.uri, gcs.uri, "--force", "-o", endpoint]) == 0
    assert (listed(gcs), loaded(gcs)) == ([10, 40, 50, 900], 900)


def test_a_machine_whose_clock_is_behind_still_wins(local, gcs, proxy, new_location, monkeypatch):
    save_steps(local, [10], gcs)
    die_with_unshipped_saves(local, proxy, [20, 30])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() - 86400)
        save_steps(new_location("local"), [900], gcs)
    assert resumed(local, gcs) == 900


def test_unshipped_work_counts_until_a_later_launch_has_backed_something_up(local, gcs, proxy, new_location):
    save_steps(local, [10], gcs)
    die_with_unshipped_saves(local, proxy, [20])
    die_with_unshipped_saves(new_location("local"), proxy, [11])
    assert resumed(local, gcs) == 20


def test_launches_without_the_backup_do_not_outrank_it(stale, gcs, proxy):
    proxy.on("*", "", faults.status(403), times=None)
    for step in (60, 70, 80):
        with pytest.raises(cloudckpt.StorageError, match="behind"):
            save_steps(stale, [step], proxy.location, tuning=HASTY)
    assert resumed(stale, gcs) == 900


def test_work_that_was_saved_in_an_outage_and_shipped_after_it_beats_a_stale_disk(
    local, gcs, proxy, new_location, caplog
):
    other = new_location("local")
    save_steps(local, [10], gcs, keep_last=2)
    die_with_unshipped_saves(other, proxy, [20, 30, 40], keep_last=2)
    proxy.on("*", "", faults.status(403), times=None)
    with job(local, proxy.location, keep_last=2) as ckpt:
        ckpt.restore(blank())
        ckpt.save(5000, state_at(5000))
        proxy.heal()
    assert resumed(other, gcs) == resumed(local, gcs) == 5000
    assert "never saw step 40" in caplog.text
    save_steps(other, [5010], gcs, keep_last=2)
    assert listed(gcs) == [5000, 5010]


def test_work_goes_on_from_an_adopted_checkpoint_when_the_backup_fails_during_the_claim(
    local, gcs, proxy, new_location
):
    save_steps(local, [1, 2, 3], gcs)
    other = new_location("local")
    assert main(["copy", local.uri, other.uri]) == 0
    proxy.on("*", "", faults.status(403), times=None)
    with job(other, proxy.location) as ckpt:
        ckpt.restore(blank())
        ckpt.save(10, state_at(10))  # under the first launch's number, and shipped by the second
        proxy.heal()

    proxy.on("read", r"log/0+1\.json", faults.status(403))  # the head was read, and then this fails
    proxy.on("write", "log/", faults.status(403), times=None)
    with job(local, proxy.location) as ckpt:
        for step in ckpt.loop(blank(), 12):
            if step == 10:
                ckpt.save(11, state_at(11))
                proxy.heal()
                break
    assert listed(gcs)[-1] == resumed(local, gcs) == 11


def test_a_late_claim_notices_a_copy_that_lands_just_before_it(local, gcs, proxy, new_location):
    save_steps(local, [10], gcs)
    with job(new_location("local"), gcs) as other:
        next(other.loop(blank()))
        outage = proxy.on("*", "", faults.status(403), times=None)
        ckpt = job(local, proxy.location)
        ckpt.restore(blank())
        ckpt.save(20, state_at(20))

        def ship_first(exchange):
            other.save(900, state_at(900))
            wait_until(lambda: not other.backup_lag)
            faults.forward(exchange)

        proxy.on("write", "log/", ship_first)
        proxy.rules.remove(outage)
        with pytest.raises(cloudckpt.FencedError, match="Relaunch"):
            ckpt.close()
    assert resumed(local, gcs) == 900


def test_a_job_on_a_stale_disk_inherits_the_later_launchs_best_metric(local, gcs, new_location):
    save_steps(local, [10], gcs, keep_last=1)
    save_steps(new_location("local"), [20, 30], gcs, losses=[0, 1], best_metric="loss", keep_last=1)
    save_steps(local, [40], gcs, keep_last=1)
    assert listed(gcs) == [20, 40]


def test_a_job_that_ran_on_the_backup_itself_wins_too(local, gcs, proxy):
    save_steps(local, [10], gcs)
    die_with_unshipped_saves(local, proxy, [20, 30, 40])
    save_steps(gcs, [900])
    assert resumed(local, gcs) == 900


def test_disks_that_merely_take_turns_get_no_warning(local, gcs, proxy, new_location, caplog):
    other = new_location("local")
    for turn, disk in enumerate([local, other] * 2):
        save_steps(disk, [3 * turn, 3 * turn + 1, 3 * turn + 2], gcs, keep_last=1)
    die_with_unshipped_saves(local, proxy, [20], keep_last=1)
    assert resumed(local, gcs) == 20
    assert "superseded" not in caplog.text
