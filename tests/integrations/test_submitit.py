"""A job under submitit's local executor saves, is requeued, and resumes."""

from pathlib import Path

import pytest

import cloudckpt
from tests.training.control_jobs import SubmititJob

submitit = pytest.importorskip("submitit")


@pytest.mark.parametrize(("cause", "task_count"), [("SIGUSR2", 2), ("SIGTERM", 1), ("request", 1)])
def test_a_preempted_job_saves_and_is_requeued(tmp_path, monkeypatch, cause, task_count):
    monkeypatch.chdir(Path(__file__).parents[2])  # the tasks import `tests`
    if cause == "request":
        monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", "HUP")
    executor = submitit.LocalExecutor(tmp_path / "submitit")
    executor.update_parameters(timeout_min=5, tasks_per_node=task_count)
    job = executor.submit(SubmititJob(), tmp_path, cause)
    saved_step = 2 + task_count
    assert job.results() == [(list(range(saved_step, 6)), 6)] * task_count
    launches = cloudckpt.status(tmp_path / "run").launches
    assert [(each.first_step, each.outcome) for each in launches] == [
        (0, "preempted"),
        (saved_step, "finished"),
    ]
