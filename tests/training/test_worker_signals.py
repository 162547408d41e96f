"""Loader workers ignore a preemption's signals under every start method, and nothing else does."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys

import psutil
import pytest

import cloudckpt
from tests.training import worker_jobs
from tests.training.jobs import wait_until
from tests.training.launcher import Launch, finish

START_METHODS = ["fork", "forkserver", "spawn"]


def has_exited(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("method", "signal_number", "kind"),
    [
        *(
            (method, number, "plain")
            for method in START_METHODS
            for number in (signal.SIGTERM, signal.SIGUSR1)
        ),
        *(("fork", signal.SIGTERM, kind) for kind in ("persistent", "torchdata", "nodes", "file_system")),
        ("forkserver", signal.SIGTERM, "torchdata"),
    ],
)
def test_a_loader_outside_the_state_survives_a_signal_to_the_group(tmp_path, method, signal_number, kind):
    with Launch(worker_jobs.signal_the_group_in_a_step, tmp_path, method, signal_number, kind) as job:
        assert job.status() == 143
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(tmp_path)] == [1]
    assert cloudckpt.load(tmp_path)["batch_count"] == 24
    (descendants,) = job.told("family")
    wait_until(lambda: all(map(has_exited, descendants)))


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_survive_a_signal_from_preemption_signals(tmp_path, method):
    with Launch(worker_jobs.signal_the_group_with_a_configured_signal, tmp_path, method) as job:
        assert job.status() == 143
    assert cloudckpt.load(tmp_path)["batch_count"] == 24


def test_workers_ignore_only_the_signals_of_the_existing_checkpointers(tmp_path):
    job = finish(worker_jobs.inspect_workers_of_checkpointers, tmp_path)
    assert job.told("is_handled") == [False, True, True]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_signal_during_validation_saves_the_epoch_with_its_score(tmp_path, method):
    with Launch(worker_jobs.signal_the_group_during_validation, tmp_path, method) as job:
        assert job.status() == 143
    assert [(saved.step, saved.metrics) for saved in cloudckpt.checkpoints(tmp_path)] == [(3, {"loss": 0.5})]
    assert cloudckpt.load(tmp_path)["batch_count"] == 12


def test_one_fork_server_starts_every_epochs_worker_and_other_processes_die_of_sigterm():
    job = finish(worker_jobs.read_epochs_from_a_fork_server)
    assert [len(parents) for parents in job.told("parents")] == [1]
    assert job.told("status") == [-signal.SIGTERM]


@pytest.mark.parametrize("method", START_METHODS)
def test_the_children_of_a_worker_die_of_sigterm(tmp_path, method):
    (statuses,) = finish(worker_jobs.start_children_in_a_worker, tmp_path, method).told("statuses")
    assert statuses == dict.fromkeys(["worker_init_fn", *worker_jobs.CHILDREN], -signal.SIGTERM)


def test_the_child_of_a_sampler_dies_of_sigterm():
    assert finish(worker_jobs.start_a_child_in_the_sampler).told("status") == [-signal.SIGTERM]


@pytest.mark.parametrize("method", START_METHODS)
def test_a_worker_survives_signals_while_it_starts_and_whatever_handler_its_init_sets(method):
    assert finish(worker_jobs.signal_a_starting_worker, method).told("batches") == [[0, 1, 2]]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("how", ["terminate", "exit"])
def test_the_parent_can_end_a_worker_that_is_stuck(how, method):
    job = finish(worker_jobs.end_a_stuck_worker, how, method)
    assert job.told("status") == [0] * (how == "terminate")  # torch takes any other status for a crash
    assert not psutil.pid_exists(*job.told("worker"))


def test_terminate_kills_a_worker_that_holds_the_gil():
    assert finish(worker_jobs.terminate_a_worker_that_holds_the_gil).told("status") == [-signal.SIGKILL]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_stuck_worker_exits_when_its_parent_is_killed(method):
    with Launch(worker_jobs.end_a_stuck_worker, "parent killed", method) as job:
        assert job.status() == -signal.SIGKILL
    (worker,) = job.told("worker")
    wait_until(lambda: has_exited(worker))


def test_terminate_kills_a_worker_that_is_still_starting():
    assert finish(worker_jobs.terminate_a_starting_worker).told("status") == [-signal.SIGKILL]


def test_sigterm_ends_a_parent_that_waits_for_a_starting_worker():
    with Launch(worker_jobs.start_a_worker_that_never_reads_its_dataset) as job:
        job.wait_for("starting")
        parent = psutil.Process(job.pid)
        wait_until(lambda: any("spawn_main" in str(child.cmdline()) for child in parent.children()))
        job.signal(signal.SIGTERM)
        status = job.status()
        job.signal(signal.SIGKILL)  # for the worker
    assert status == -signal.SIGTERM


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred since Python 3.14")
def test_a_process_starts_although_its_target_has_an_unresolvable_annotation():
    def exit_with(status: OnlyForTypeCheckers):  # noqa: F821
        os._exit(status)

    process = multiprocessing.get_context("fork").Process(target=exit_with, args=(7,))
    process.start()
    process.join()
    assert process.exitcode == 7


def test_workers_leak_no_file_descriptors():
    counts = finish(worker_jobs.count_descriptors_after_each_epoch).told("descriptors")
    assert min(counts[-4:]) <= max(counts[:4])  # a queue's thread may close its pipe a moment later


UNGUARDED_SCRIPT = """
import sys
import cloudckpt, torch

loader = torch.utils.data.DataLoader(range(8), num_workers=1, multiprocessing_context=sys.argv[2])
for epoch, batches in cloudckpt.Checkpointer(sys.argv[1]).epochs({}, loader, 1):
    list(batches)
"""


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_worker_that_imports_an_unguarded_script_claims_nothing_and_names_the_guard(tmp_path, method):
    (tmp_path / "train.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "train.py", tmp_path / "run", method]
    job = subprocess.run(command, capture_output=True, text=True)
    assert job.returncode == 1
    assert "ConfigError: A child process" in job.stderr and 'if __name__ == "__main__":' in job.stderr
    assert len(cloudckpt.status(tmp_path / "run").launches) == 1
