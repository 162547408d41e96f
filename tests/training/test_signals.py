import os
import signal
import sys
import threading

import pytest
import torch

import cloudckpt
from cloudckpt import Checkpointer, Preempted, checkpoints
from cloudckpt._training.preemption.main_thread import WAKEUP_SIGNAL
from tests.training import jobs
from tests.training.launcher import Launch, finish

NOTICES = [signal.SIGTERM, signal.SIGUSR1]


def steps(folder):
    return [checkpoint.step for checkpoint in checkpoints(folder)]


class Signalling:
    """A value that raises SIGTERM when it is restored, and when it is saved once it is `armed`."""

    armed = False

    def state_dict(self):
        if self.armed:
            signal.raise_signal(signal.SIGTERM)
        return {}

    def load_state_dict(self, state):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("number", NOTICES)
def test_a_signal_finishes_the_step_saves_and_flushes_the_backup(tmp_path, number):
    state = {"count": torch.zeros(())}
    with pytest.raises(Preempted) as raised:
        for step in Checkpointer(tmp_path / "run", backup=tmp_path / "backup").loop(state, 9):
            for _ in range(3 if step == 2 else 0):
                signal.raise_signal(number)
            state["count"] += 1
    assert raised.value.code == 143
    assert [(saved.step, saved.final) for saved in checkpoints(tmp_path / "run")] == [(3, False)]
    assert cloudckpt.load(tmp_path / "backup")["count"] == 3


@pytest.mark.parametrize("total", [2, 9], ids=["final save", "periodic save"])
def test_a_signal_during_a_save_needs_no_further_step(tmp_path, total):
    value = Signalling()
    with pytest.raises(Preempted):
        for step in Checkpointer(tmp_path, every=2).loop({"signal": value}, total):
            value.armed = step == 1
    assert [(saved.step, saved.final) for saved in checkpoints(tmp_path)] == [(2, total == 2)]


def test_a_signal_during_the_restore_leaves_before_the_first_step(tmp_path):
    Checkpointer(tmp_path).save(1, {"signal": Signalling()})
    with pytest.raises(Preempted):
        next(Checkpointer(tmp_path).loop({"signal": Signalling()}, 9))
    assert steps(tmp_path) == [1]


def test_an_earlier_handler_runs_once_after_the_save_and_is_put_back(tmp_path):
    seen = []

    def earlier(number, frame):
        seen.append(steps(tmp_path))
        sys.exit(7)

    signal.signal(signal.SIGTERM, earlier)
    with pytest.raises(SystemExit, match="7"):
        for _ in Checkpointer(tmp_path).loop({}, 9):
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
    assert seen == [[1]]
    assert signal.getsignal(signal.SIGTERM) is earlier


def test_handlers_are_put_back_however_the_loop_ends(tmp_path):
    before = list(map(signal.getsignal, NOTICES))
    with Checkpointer(tmp_path) as ckpt:
        list(ckpt.loop({}, 1))
        for _ in ckpt.loop({}, 9):
            assert list(map(signal.getsignal, NOTICES)) != before
            break
        assert list(map(signal.getsignal, NOTICES)) == before
        progress_bar = ckpt.loop({}, 9)
        next(progress_bar)
    assert list(map(signal.getsignal, NOTICES)) == before


@pytest.mark.parametrize("held", [False, True])
def test_a_signal_is_not_lost_when_the_loop_is_left_in_mid_step(tmp_path, held):
    with Launch(jobs.leave_after_a_signal, tmp_path, held) as job:
        assert job.status() == -signal.SIGTERM
    assert steps(tmp_path) == [2]


def test_a_child_forked_in_the_loop_can_still_be_terminated(tmp_path):
    assert finish(jobs.fork_a_child, tmp_path).told("child") == [-signal.SIGTERM]


def test_a_loop_on_another_thread_hears_the_main_threads_signal(tmp_path):
    ckpt, stepping, signalled, ended = Checkpointer(tmp_path), threading.Event(), threading.Event(), []

    def train():
        try:
            for _ in ckpt.loop({}, 9):
                stepping.set()
                signalled.wait()
        except Preempted as preempted:
            ended.append(preempted)

    with pytest.raises(Preempted), ckpt.preemption():
        thread = threading.Thread(target=train)
        thread.start()
        stepping.wait()
        signal.raise_signal(signal.SIGTERM)
        signalled.set()
        thread.join()
    assert (len(ended), steps(tmp_path)) == (1, [1])


def test_a_loop_on_another_thread_trains_and_warns_if_it_cannot_install_handlers(tmp_path, caplog):
    thread = threading.Thread(target=lambda: list(Checkpointer(tmp_path).loop({}, 3)))
    previous_handler = signal.signal(WAKEUP_SIGNAL, signal.SIG_DFL)  # as after an import on another thread
    thread.start()
    thread.join()
    signal.signal(WAKEUP_SIGNAL, previous_handler)
    assert steps(tmp_path) == [3]
    assert "main thread only" in caplog.text


def test_a_loop_written_by_hand_saves_and_leaves_at_its_check(tmp_path, earlier_handlers):
    with pytest.raises(Preempted), Checkpointer(tmp_path, every=1) as ckpt, ckpt.preemption() as preemption:
        for step in range(9):
            if step == 4:
                signal.raise_signal(signal.SIGUSR1)
            assert preemption.requested == (step == 4)
            preemption.check(step + 1, {})
    assert (steps(tmp_path), earlier_handlers) == ([5], [signal.SIGUSR1])


@pytest.mark.parametrize("fails", [False, True])
def test_a_notice_that_no_check_saw_is_raised_as_the_block_ends(tmp_path, caplog, fails):
    ckpt = Checkpointer(tmp_path)
    with pytest.raises(Preempted), ckpt.preemption():
        ckpt.save_async(1, {})
        signal.raise_signal(signal.SIGTERM)
        if fails:
            raise RuntimeError("the worker is gone")
    assert steps(tmp_path) == [1]
    assert ("the worker is gone" in caplog.text) == fails


def preempt_group(folder, number, **options):
    with Launch(jobs.count_with_workers, folder, **options) as job:
        job.wait_for("paused")
        job.signal(number)
        job.signal(signal.SIGWINCH)
        status = job.status()
    for worker in job.told("workers")[0]:
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)
    return status


@pytest.mark.parametrize(
    ("number", "context"),
    [(signal.SIGTERM, "fork"), (signal.SIGUSR1, "fork"), (signal.SIGTERM, "forkserver")],
)
def test_the_workers_of_batches_survive_a_signal_to_the_group(tmp_path, number, context):
    assert preempt_group(tmp_path, number, wrap=True, context=context, fetch_after=20) == 143
    assert cloudckpt.load(tmp_path)["count"] == steps(tmp_path)[-1] == 3


def test_a_worker_that_was_signalled_while_starting_does_not_hold_up_the_exit(tmp_path):
    with Launch(jobs.start_a_worker_late, tmp_path) as job:
        job.wait_for("paused")
        job.signal(signal.SIGTERM)
        job.signal(signal.SIGWINCH)
        assert job.status() == 143


def test_the_death_of_unprotected_workers_spoils_neither_the_step_nor_the_save(tmp_path):
    assert preempt_group(tmp_path, signal.SIGTERM, wrap=False) == 143
    assert cloudckpt.load(tmp_path)["count"] == steps(tmp_path)[-1] == 3


def test_a_step_that_needs_the_dead_workers_is_not_saved_and_the_job_ends_as_terminated(tmp_path):
    with Launch(jobs.count_with_workers, tmp_path, wrap=False, fetch_after=20) as job:
        job.wait_for("paused")
        job.signal(signal.SIGTERM)
        job.signal(signal.SIGWINCH)
        assert job.status() == -signal.SIGTERM
    assert cloudckpt.load(tmp_path)["count"] == steps(tmp_path)[-1] == 2


def test_a_loader_does_not_wait_for_ever_on_a_worker_that_the_signal_killed(tmp_path):
    with Launch(jobs.wait_for_half_a_batch, tmp_path) as job:
        job.wait_for("paused")
        job.signal(signal.SIGTERM)
        job.signal(signal.SIGWINCH)
        assert job.status() == -signal.SIGTERM


def test_a_worker_may_be_signalled_before_the_trainer(tmp_path):
    with Launch(jobs.lose_a_worker, tmp_path, then_preempt=True) as job:
        assert job.status() == 143
    assert steps(tmp_path) == [1]


def test_a_worker_that_dies_with_no_preemption_is_still_an_error(tmp_path):
    (error,) = finish(jobs.lose_a_worker, tmp_path, then_preempt=False).told("error")
    assert "DataLoader worker" in error
