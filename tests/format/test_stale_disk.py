"""Version 1 counts saves only, so its stale disk has higher generations than the later launch's backup."""

import json
import shutil
from pathlib import Path

import pytest

import cloudckpt
from cloudckpt._cli import main


@pytest.fixture
def run(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("v1_stale"), tmp_path / "run")
    return folder / "disk", folder / "backup"


def steps(uri, backup=None):
    return [checkpoint.step for checkpoint in cloudckpt.checkpoints(uri, backup=backup)]


def relaunch(disk, backup, saves=(), **settings):
    with cloudckpt.Checkpointer(disk, backup=backup, keep_last=2, **settings) as ckpt:
        resumed = ckpt.restore({"step": None}).step
        for step in saves:
            ckpt.save(step, {"step": step})
    return resumed


def test_readers_take_the_later_launch_and_name_what_is_passed_over(run, caplog, capsys):
    disk, backup = run
    assert cloudckpt.load(disk, backup=backup) == {"step": 900}
    assert f'resume="{cloudckpt.checkpoints(disk)[-1].id}"' in caplog.text
    assert main(["ls", str(disk), "--backup", str(backup), "--json"]) == 0
    listing = json.loads(capsys.readouterr().out)["checkpoints"]
    assert [(c["step"], c["latest"]) for c in listing] == [(10, False), (40, False), (50, False), (900, True)]


def test_a_job_goes_on_from_the_later_launch_and_does_not_prune_it(run):
    disk, backup = run
    for _ in range(2):  # a launch that dies before its first save must not ship the stale tip either
        with cloudckpt.Checkpointer(disk, backup=backup, keep_last=2) as ckpt:
            assert next(ckpt.loop({"step": None})) == 900
    assert relaunch(disk, backup, [910]) == 900
    assert steps(backup) == [900, 910]
    assert relaunch(disk, backup, [920]) == 910
    assert steps(backup) == [910, 920]


def test_a_job_that_prunes_nothing_leaves_the_backup_in_order(run):
    disk, backup = run
    with cloudckpt.Checkpointer(disk, backup=backup) as ckpt:
        ckpt.restore({"step": None})
        ckpt.save(910, {"step": 910})
    assert steps(backup) == [10, 900, 910]


def test_saves_made_without_reaching_the_backup_do_not_outrank_it(run):
    disk, backup = run
    away = backup.rename(backup.with_name("away"))
    backup.write_text("a file is in the way")
    with pytest.raises(cloudckpt.StorageError, match="behind"):
        relaunch(disk, backup, [60, 70, 80])
    backup.unlink()
    assert relaunch(disk, away.rename(backup)) == 900


def test_the_passed_over_checkpoint_can_be_taken(run):
    disk, backup = run
    assert relaunch(disk, backup, [60], resume=cloudckpt.checkpoints(disk)[-1].id) == 50
    assert cloudckpt.load(backup) == {"step": 60}


def test_a_copy_ends_with_the_later_launch(run, tmp_path):
    disk, backup = map(str, run)
    assert main(["copy", disk, str(tmp_path / "copy"), "--backup", backup]) == 0
    assert steps(tmp_path / "copy") == [10, 40, 50, 900]
    assert main(["copy", disk, backup, "--force"]) == 0
    assert steps(backup) == [10, 900]
    assert main(["copy", backup, disk, "--force"]) == 0
    assert steps(disk) == [40, 50, 900]
