"""`time_limit`, on a clock that the tests advance."""

import contextlib
import os
import time

import psutil
import pytest

import cloudckpt
from cloudckpt import Checkpointer, ConfigError, Preempted
from tests.training import control_jobs
from tests.training.launcher import Launch

MINUTE, LIMIT = 60, 4 * 3600


@pytest.fixture
def start_process(monkeypatch, skip_time):
    """A function that sets the process's start to now, and returns a function for the process's age."""

    def start():
        started_at = time.monotonic()

        def get_age():
            return time.monotonic() - started_at

        monkeypatch.setattr(psutil.Process, "create_time", lambda _: time.time() - get_age())
        return get_age

    return start


def get_steps(uri):
    return [checkpoint.step for checkpoint in cloudckpt.checkpoints(uri)]


def test_the_job_uses_most_of_the_limit_and_saves_its_last_step(tmp_path, start_process, skip_time, caplog):
    get_age = start_process()
    skip_time(30 * MINUTE)
    ckpt, state = Checkpointer(tmp_path / "run", backup=tmp_path / "backup", time_limit="4h"), {"count": 0}
    with pytest.raises(Preempted):
        for _ in ckpt.loop(state):
            ckpt.wait()
            skip_time(MINUTE)
            state["count"] += 1
    assert LIMIT - 5 * MINUTE < get_age() < LIMIT - 2 * MINUTE
    assert cloudckpt.load(tmp_path / "backup")["count"] == state["count"]
    assert cloudckpt.status(tmp_path / "run").launches[-1].outcome == "preempted"
    assert caplog.text.count("time_limit (14400 s)") == 1


@pytest.mark.parametrize("startup_minutes", range(0, 50, 7))
def test_an_evaluation_at_the_end_of_an_epoch_fits(tmp_path, start_process, skip_time, startup_minutes):
    get_age = start_process()
    skip_time(startup_minutes * MINUTE)
    ckpt = Checkpointer(tmp_path, time_limit="4h", every=None)
    with pytest.raises(Preempted):
        for _, batches in ckpt.epochs({}, range(20)):
            for _ in batches:
                ckpt.wait()
                skip_time(MINUTE)
            skip_time(30 * MINUTE)
    assert LIMIT - 40 * MINUTE < get_age() < LIMIT


@pytest.mark.parametrize("slow_location", ["run", "backup"])
def test_a_slow_save_or_replication_fits(tmp_path, start_process, skip_time, monkeypatch, slow_location):
    """Each commit to `slow_location` takes 20 minutes."""
    get_age, link = start_process(), os.link

    def link_slowly(source, destination, **options):
        if get_age() > MINUTE and str(destination).startswith(str(tmp_path / slow_location / "log")):
            skip_time(20 * MINUTE)
        link(source, destination, **options)

    monkeypatch.setattr(os, "link", link_slowly)
    ckpt = Checkpointer(tmp_path / "run", backup=tmp_path / "backup", time_limit="4h", every=None)
    with pytest.raises(Preempted):
        for _ in ckpt.loop({}):
            ckpt.wait()
            skip_time(MINUTE)
    # It reserves two commits and the step that waited for one, and needs only one commit.
    assert LIMIT - 50 * MINUTE < get_age() < LIMIT - 40 * MINUTE
    assert get_steps(tmp_path / "backup") == get_steps(tmp_path / "run")


@pytest.mark.parametrize(("has_backup", "expected_steps"), [(False, [3]), (True, [1])])
def test_unmeasured_saves_and_replications_have_a_reserve(
    tmp_path, start_process, skip_time, has_backup, expected_steps
):
    start_process()
    skip_time(LIMIT - 15 * MINUTE)
    ckpt = Checkpointer(tmp_path / "run", backup=tmp_path / "backup" if has_backup else None, time_limit="4h")
    with contextlib.suppress(Preempted):
        list(ckpt.loop({}, 3))
    assert get_steps(tmp_path / "run")[-1:] == expected_steps


def test_compilation_in_the_first_step_does_not_shorten_every_launch(tmp_path, start_process, skip_time):
    get_age = start_process()
    ckpt = Checkpointer(tmp_path, time_limit="4h", every=None)
    with pytest.raises(Preempted):
        for step in ckpt.loop({}):
            ckpt.wait()
            skip_time(MINUTE if step else 90 * MINUTE)
    assert LIMIT - 30 * MINUTE < get_age() < LIMIT


def test_a_job_without_periodic_saves_progresses_although_a_step_overruns(tmp_path, start_process, skip_time):
    start_process()
    with pytest.raises(TimeoutError), Checkpointer(tmp_path, time_limit="4h", every=None) as ckpt:
        for step in ckpt.loop({}):
            skip_time(7 * MINUTE)
            if step == 20:
                raise TimeoutError
    assert get_steps(tmp_path) == [9]


def test_each_launch_after_the_limit_finishes_one_step_and_the_last_does_not_raise(tmp_path):
    for _ in range(3):
        with pytest.raises(Preempted):
            for _, batches in Checkpointer(tmp_path, time_limit="1ms").epochs({}, range(5), 1):
                list(batches)
    with pytest.raises(Preempted):
        list(Checkpointer(tmp_path, time_limit="1ms").loop({}, 5))
    assert list(Checkpointer(tmp_path, time_limit="1ms").loop({}, 5)) == [4]
    assert get_steps(tmp_path) == [1, 2, 3, 4, 5]


def test_a_custom_loop_exits_at_its_check(tmp_path):
    with pytest.raises(Preempted), Checkpointer(tmp_path, time_limit="1ms").preemption() as preemption:
        preemption.check(7, {})
    assert get_steps(tmp_path) == [7]


def test_the_limit_counts_from_the_start_of_the_process(tmp_path):
    with Launch(control_jobs.train_with_late_checkpointer, tmp_path) as job:
        assert job.status() == 143
    assert get_steps(tmp_path) == [1]


@pytest.mark.parametrize("value", [0, "-1h", "4:00:00", "4 horus", True, []])
def test_an_invalid_limit_is_rejected(tmp_path, value):
    with pytest.raises(ConfigError, match="time_limit"):
        Checkpointer.from_config({"uri": tmp_path, "time_limit": value})
