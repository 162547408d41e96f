import signal

import pytest

import cloudckpt
from tests.training.drill import assert_same_training, drill
from tests.training.jobs import train
from tests.training.launcher import Launch, finish


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    finish(train, folder, steps=30)
    return cloudckpt.load(folder, "final")


def test_a_job_that_is_preempted_and_then_killed_ends_as_an_unbroken_one(location, unbroken):
    with Launch(train, location.uri, location.options, steps=30, pause_at=7) as job:
        job.wait_for("paused")
        job.signal(signal.SIGTERM)
        job.signal(signal.SIGWINCH)
        assert job.status() == 143
    with Launch(train, location.uri, location.options, steps=30, pause_at=20) as job:
        job.wait_for("paused")
        job.signal(signal.SIGKILL)
        assert (job.status(), job.told("first")) == (-signal.SIGKILL, [8])
    assert finish(train, location.uri, location.options, steps=30).told("first") in ([15], [20])
    assert_same_training(cloudckpt.load(location.uri, "final", storage_options=location.options), unbroken)


def test_a_short_drill_passes(tmp_path):
    assert drill(tmp_path, kills=5, seed=0, runs=1).counts["kills"] == 5
