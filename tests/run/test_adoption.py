"""A checkpoint that a later launch ships counts as that launch's, in every list and for all pruning."""

import math

import pytest

import cloudckpt
from cloudckpt._cli import main
from tests.run.states import HASTY, job, listed, weights, where
from tests.support import fault_proxy as faults

BEST = 20


class Run:
    """Two disks that share a backup."""

    def __init__(self, new_location, proxy_for):
        self.home, self.other, self.backup = map(new_location, ("local", "local", "gcs"))
        self.proxy = proxy_for(self.backup)

    def job(self, disk, **settings):
        return job(disk, self.proxy.location, best_metric="loss", tuning=HASTY, **settings)

    def launch(self, disk, steps=(), *, nan=False, **settings):
        with self.job(disk, **settings) as ckpt:
            if steps:
                ckpt.restore(weights(0))
                save(ckpt, steps, nan)
            else:
                next(ckpt.loop(weights(0)))  # this claims the run, and so fills the backup

    def launch_that_ships_nothing(self, disk, steps, *, refused=("*", "")):
        self.proxy.on(*refused, faults.status(403), times=None)
        with pytest.raises(cloudckpt.StorageError, match="behind"):
            self.launch(disk, steps)
        self.proxy.heal()

    def copy(self, source, destination, *options):
        if self.backup in (source, destination):
            options += ("-o", f"endpoint_url={self.backup.options['endpoint_url']}")
        assert main(["copy", source.uri, destination.uri, *options]) == 0


def save(ckpt, steps, nan=False):
    for step in steps:
        ckpt.save(step, weights(math.nan if nan else step), metrics={"loss": 0 if step == BEST else 1})


def loaded(location, which="latest", backup=None):
    return cloudckpt.load(which=which, **where(location, backup))["weight"][0].item()


@pytest.fixture(params=["a higher launch number", "the same numbers"])
def run(request, new_location, proxy_for):
    """Steps 20 and 30 are left on the other disk. Step 500 has lower numbers, but has passed them over."""
    run = Run(new_location, proxy_for)
    run.launch(run.home, [10])
    run.launch_that_ships_nothing(run.home, [500])
    if request.param == "the same numbers":
        run.copy(run.backup, run.other)
        run.launch_that_ships_nothing(run.other, [BEST, 30])
    else:
        run.launch_that_ships_nothing(run.other, [BEST, 30], refused=("write", "data/"))
    run.launch(run.home)
    assert (listed(run.backup), listed(run.other)[-2:]) == ([10, 500], [BEST, 30])
    return run


def test_a_passed_over_best_does_not_push_out_the_last_finite_checkpoint(run):
    run.launch(run.other, [510, 520], nan=True, keep_last=1)
    assert listed(run.backup) == [BEST, 500, 520]
    assert loaded(run.backup, "finite") == loaded(run.other, "finite", run.backup) == 500


def test_the_backup_gets_what_was_passed_over_and_lists_it_as_older(run):
    run.launch(run.other)
    assert listed(run.backup) == listed(run.other, run.backup) == [10, BEST, 30, 500]
    assert listed(run.home, run.backup) == [10, BEST, 30, 500]
    assert loaded(run.backup) == loaded(run.backup, "finite") == 500
    run.launch(run.other, [510], keep_last=2)
    assert listed(run.backup) == [BEST, 500, 510]


def test_what_is_built_on_an_adopted_checkpoint_stays_after_it(run, new_location):
    run.launch(run.other)
    run.launch_that_ships_nothing(run.home, [510, 520])
    everything = [10, BEST, 30, 500, 510, 520]
    assert listed(run.home, run.backup) == everything
    run.launch(run.home)  # 520 becomes the tip, and then 510 is added
    assert listed(run.backup) == everything
    run.copy(run.backup, copy := new_location("local"))
    assert (listed(copy), loaded(copy)) == (everything, 520)


def test_the_lag_counts_the_saves_since_the_adopted_checkpoint(run):
    run.copy(run.backup, run.other, "--force")
    for disk, steps in ((run.home, [510, 520]), (run.other, [510, 520, 530])):
        run.launch_that_ships_nothing(disk, steps)
        assert cloudckpt.status(**where(disk, run.backup)).backup_lag == len(steps)


def test_a_copy_into_the_backup_keeps_the_order(run):
    run.copy(run.other, run.backup, "--force", "--checkpoint", "30")
    run.launch_that_ships_nothing(run.home, [510, 520, 530])
    run.copy(run.home, run.backup, "--force", "--checkpoint", "520")
    cloudckpt.tag(which=510, name="keep", **where(run.home))
    run.copy(run.home, run.backup, "--force")
    assert listed(run.backup) == [10, 30, 500, 510, 520, 530]


def test_a_copy_into_the_disk_keeps_the_order(run):
    run.launch_that_ships_nothing(run.home, [510])
    assert main(["rm", run.home.uri, "--checkpoint", "500", "--yes"]) == 0
    cloudckpt.tag(which=500, name="keep", **where(run.backup))
    run.copy(run.backup, run.home, "--force")
    run.launch(run.home, [520])
    assert listed(run.home) == [10, 500, 510, 520]


def test_a_copy_adds_nothing_that_would_outrank_the_disks_newer_work(run, capsys):
    run.launch(run.other)
    cloudckpt.tag(which=30, name="keep", **where(run.backup))
    run.copy(run.backup, run.home, "--force")
    assert "was superseded by step 500" in capsys.readouterr().err
    run.launch_that_ships_nothing(run.home, [510])
    run.launch(run.home, [520], nan=True, keep_last=1)
    assert loaded(run.home, "finite") == loaded(run.backup, "finite") == 510


def test_a_copy_of_the_backup_serves_as_the_backup_does(run, new_location):
    run.copy(run.backup, moved := new_location("local"))
    assert loaded(run.other, backup=moved) == 500
    run.launch_that_ships_nothing(run.home, [510])
    assert loaded(run.home, backup=moved) == 510


def test_a_copy_of_the_backup_can_be_brought_up_to_date_from_either_side(run, new_location):
    run.launch(run.other)
    run.copy(run.backup, copy := new_location("local"))
    run.launch_that_ships_nothing(run.home, [510, 520])
    run.copy(run.home, copy)
    assert loaded(copy) == 520
    run.launch(run.home, [530])
    run.copy(run.backup, copy)
    assert listed(copy) == [10, BEST, 30, 500, 510, 520, 530]


def test_a_disk_that_was_filled_from_the_backup_does_not_undo_the_adoption(run):
    run.copy(run.backup, run.other, "--force")
    run.launch_that_ships_nothing(run.home, [510])
    run.launch(run.other)
    assert listed(run.backup) == [10, BEST, 30, 500]
    assert loaded(run.home, backup=run.backup) == 510


def test_the_backup_can_change_places_with_either_disk(run):
    run.launch_that_ships_nothing(run.home, [510])
    assert loaded(run.backup, backup=run.other) == 500
    assert loaded(run.backup, backup=run.home) == 510
    with job(run.backup, run.other) as ckpt:
        assert next(ckpt.loop(weights(0))) == 500
    assert loaded(run.other) == 500


def test_the_adopters_own_saves_outrank_those_on_a_copy_of_its_disk(new_location, proxy_for):
    run = Run(new_location, proxy_for)
    run.launch(run.home, [10])
    run.launch_that_ships_nothing(run.home, [15])
    run.copy(run.home, run.other)
    with run.job(run.home) as ckpt:
        next(ckpt.loop(weights(0)))
        ckpt.wait()
        save(ckpt, [500])
    run.launch_that_ships_nothing(run.other, [30, 40])
    assert listed(run.other, run.backup) == [10, 15, 30, 40, 500]
    run.launch(run.other, [510], nan=True, keep_last=1)
    assert loaded(run.other, "finite", run.backup) == 500


def test_a_damaged_latest_does_not_make_passed_over_work_the_backups_latest(run):
    run.proxy.on("write", "data/", faults.status(403), times=None)
    before = set(run.other.keys())
    ckpt = run.job(run.other)
    ckpt.restore(weights(0))
    save(ckpt, [510])
    with pytest.raises(cloudckpt.StorageError, match="behind"):
        ckpt.wait()
    for key in set(run.other.keys()) - before:
        if key.startswith("data/"):
            run.other.remove(key)
    run.proxy.heal()
    with pytest.raises(cloudckpt.CorruptionError, match="corrupted in the primary"):
        ckpt.close()
    assert (listed(run.backup), loaded(run.backup)) == ([10, BEST, 30, 500], 500)
