"""After a NaN, the last finite checkpoint is there, and "finite" names it."""

import logging
import math
import shutil

import pytest
import torch

import cloudckpt
from cloudckpt._cli import main
from tests.format.v1_values import RUN
from tests.run.states import weights

NAN = math.nan


def save(ckpt, values, first=1):
    """A value of None gives a checkpoint of which nothing is known."""
    for step, value in enumerate(values, first):
        ckpt.save(step, {"weight": step} if value is None else weights(value))


def run(uri, values, first=1, **settings):
    with cloudckpt.Checkpointer(uri, **settings) as ckpt:
        if first > 1:
            ckpt.restore({}, only=[])
        save(ckpt, values, first)


def held(uri):
    return {checkpoint.step: checkpoint.finite for checkpoint in cloudckpt.checkpoints(uri)}


def train(uri, steps, diverge_at=None, **settings):
    """The steps that this launch takes."""
    state, taken = weights(0), []
    with cloudckpt.Checkpointer(uri, every=1, keep_last=2, **settings) as ckpt:
        for step in ckpt.loop(state, steps):
            state["weight"].data += NAN if step == diverge_at else 1
            taken.append(step)
    return taken


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_last_finite_checkpoint_stays_until_there_is_a_newer_one(tmp_path, caplog):
    train(tmp_path, 8, diverge_at=3)
    assert held(tmp_path) == {3: True, 7: False, 8: False}
    (warning,) = warnings(caplog)
    assert "'weight' of step 4" in warning and "A relaunch goes back" in warning
    assert cloudckpt.load(tmp_path, "finite")["weight"].tolist() == [3, 3, 3]
    assert train(tmp_path, 6, resume="finite") == [3, 4, 5]
    assert held(tmp_path) == {5: True, 6: True}


def test_resuming_from_finite_can_stay_set_for_every_launch(tmp_path):
    assert train(tmp_path, 2, resume="finite") == [0, 1]
    assert train(tmp_path, 6, diverge_at=3, resume="finite") == [2, 3, 4, 5]
    assert train(tmp_path, 7, diverge_at=4, resume="finite") == [3, 4, 5, 6]
    assert train(tmp_path, 6, resume="finite") == [4, 5]
    assert train(tmp_path, 6, resume="finite") == []


def test_a_run_that_was_stopped_stays_stopped(tmp_path):
    for expected in ([0], []):
        with cloudckpt.Checkpointer(tmp_path, resume="finite") as ckpt:
            assert [(step, ckpt.stop())[0] for step in ckpt.loop(weights(0), 5)] == expected


def test_resuming_from_a_nan_warns(tmp_path, caplog):
    run(tmp_path, [1, NAN])
    caplog.clear()
    assert cloudckpt.Checkpointer(tmp_path, resume=2).restore(weights(0)).finite is False
    assert "hold NaN or inf" in caplog.text


def test_restore_init_from_and_a_config_take_the_name(tmp_path):
    run(tmp_path / "a", [1, 2, NAN])
    assert cloudckpt.Checkpointer(tmp_path / "a").restore(weights(0), "finite").step == 2
    config = tmp_path / "job.yaml"
    config.write_text(f"uri: {tmp_path / 'b'}\ninit_from: {tmp_path / 'a'}\nresume: Finite")
    assert cloudckpt.Checkpointer.from_config(config).restore(weights(0)).step == 2


@pytest.mark.parametrize("values", [[], [NAN], [None]])
def test_without_a_finite_checkpoint_the_name_is_an_error(tmp_path, values):
    run(tmp_path, values)
    with pytest.raises(cloudckpt.NotFoundError, match="no checkpoint 'finite'"):
        cloudckpt.Checkpointer(tmp_path).restore({}, "finite", only=[])


def test_a_run_with_nothing_but_nan_is_not_restarted_silently(tmp_path):
    run(tmp_path, [NAN])
    with pytest.raises(cloudckpt.NotFoundError, match="name a step"):
        train(tmp_path, 2, resume="finite")


def test_an_unknown_checkpoint_is_resumed_and_outlives_a_nan(tmp_path, caplog):
    run(tmp_path, [None, None], keep_last=1)
    assert cloudckpt.Checkpointer(tmp_path, resume="finite").restore({}, only=[]).step == 2
    run(tmp_path, [NAN, NAN], first=3, keep_last=1)
    assert held(tmp_path) == {2: None, 4: False}
    assert cloudckpt.load(tmp_path, "finite") == {"weight": 2}
    assert "the last that may be" in caplog.text


def test_a_checkpoint_of_the_release_outlives_a_nan(tmp_path):
    uri = shutil.copytree(RUN.with_name("v1_jobs") / "loop/primary", tmp_path / "run")
    last = cloudckpt.checkpoints(uri)[-1]
    run(uri, [NAN] * 3, first=100, keep_last=1, keep_best=0)
    assert held(uri)[last.step] is None and 101 not in held(uri)
    assert cloudckpt.Checkpointer(uri).restore({}, "finite", only=[]) == last


def test_damage_leads_to_an_older_finite_checkpoint_and_never_to_a_nan(tmp_path):
    run(tmp_path, [1, NAN])
    before = set((tmp_path / "data").iterdir())
    run(tmp_path, [3], first=3)
    for data in set((tmp_path / "data").iterdir()) - before:
        data.unlink()
    assert cloudckpt.Checkpointer(tmp_path, resume="finite").restore(weights(0)).step == 1


def test_the_backup_keeps_it_for_a_job_on_a_wiped_disk(tmp_path):
    disk, backup = tmp_path / "disk", tmp_path / "backup"
    train(disk, 5, diverge_at=2, backup=backup)
    shutil.rmtree(disk)
    train(disk, 9, diverge_at=2, backup=backup)
    assert held(backup) == {2: True, 8: False, 9: False}
    assert train(disk, 4, backup=backup, resume="finite") == [2, 3]


def test_imported_state_dicts_are_checked(tmp_path):
    (old := tmp_path / "old").mkdir()
    for step, value in enumerate([1.0, NAN], 1):
        torch.save({"model": {"weight": torch.tensor([value])}}, old / f"checkpoint_{step}.pt")
    assert main(["import", str(old), str(tmp_path / "run")]) == 0
    assert held(tmp_path / "run") == {1: True, 2: False}


def test_prune_and_copy_keep_it(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    run(source, [1, 2, NAN, NAN])
    assert main(["copy", str(source), str(copy), "--checkpoint", "latest"]) == 0
    for _ in range(2):
        assert main(["copy", str(source), str(copy)]) == 0
        assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(copy)] == [2, 4]
    assert main(["prune", str(source), "--keep-last", "1", "--keep-best", "0"]) == 0
    assert held(source) == {2: True, 4: False}
