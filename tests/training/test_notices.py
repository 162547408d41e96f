"""A notice is heard from a launch's first moment to its last. The time-outs here are too long to wait out."""

import os
import signal
import threading
import time
from dataclasses import replace

import pytest
import torch
from tqdm import tqdm

import cloudckpt
from cloudckpt import Checkpointer, Preempted, StorageError, Tuning
from tests.run.states import blank, job, listed, save_steps, state_at, where
from tests.support import fault_proxy as faults
from tests.training.jobs import wait_until
from tests.training.launcher import Launch

PATIENT = Tuning(retry_for="1h", request_timeout="1h", backup_wait="1h")


def signal_once(condition):
    """The signal lands on another thread, as it may in any process, so it does not wake the main one."""

    def send():
        wait_until(condition)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=send).start()


@pytest.mark.parametrize(
    ("method", "path", "fault"),
    [
        ("*", "", faults.status(500)),
        ("*", "", faults.stall),
        ("write", "log/", faults.status(500)),
        ("write", "log/", faults.stall),
        ("read", "data/", faults.status(500)),
        ("read", "data/", faults.stall),
        ("read", "data/", faults.stall_reply),
    ],
    ids=["find 500", "find hang", "claim 500", "claim hang", "restore 500", "restore hang", "half a body"],
)
def test_a_signal_ends_a_start_that_the_store_holds_up(bucket, proxy_for, method, path, fault):
    save_steps(bucket, [1])
    proxy = proxy_for(bucket)
    rule = proxy.on(method, path, fault, times=None)
    signal_once(lambda: rule.hits)
    with pytest.raises(Preempted) as leaving, job(proxy.location, tuning=PATIENT) as ckpt:
        next(ckpt.loop(blank()))
    assert type(leaving.value) is Preempted
    assert listed(bucket) == [1]


@pytest.mark.parametrize("last", [False, True], ids=["periodic save", "final save"])
def test_a_signal_ends_the_retries_of_a_save_and_tells_of_the_loss(gcs, proxy_for, caplog, last):
    proxy = proxy_for(gcs)
    rule = proxy.on("write", "manifests/", faults.status(500), times=None)
    signal_once(lambda: rule.hits > 1)
    tuning = Tuning(retry_for="1h", grace_period=1)
    with pytest.raises(Preempted) as leaving, job(proxy.location, every=1, tuning=tuning) as ckpt:
        list(ckpt.loop({}, 1 if last else None))
    assert leaving.value.code == 143 and isinstance(leaving.value, StorageError)
    assert "the newest work may be lost" in caplog.text


@pytest.mark.parametrize("failing", ["small", "large"])
def test_a_signal_ends_the_retries_of_one_upload_of_several(s3, proxy_for, failing):
    refused = []

    def refuse_one(exchange):
        if (exchange.length < 1 << 20) != (failing == "small"):
            return faults.forward(exchange)
        refused.append(exchange.path)
        return faults.status(500)(exchange)

    proxy = proxy_for(s3)
    proxy.on("write", "data/", refuse_one, times=None)
    signal_once(lambda: len(refused) > 3)
    state = {"small": torch.ones(100_000), "large": torch.ones(400_000)}
    with pytest.raises(Preempted), job(proxy.location, tuning=Tuning(retry_for="1h", grace_period=1)) as ckpt:
        list(ckpt.loop(state, 1))
    assert listed(s3) == []


def test_the_preemption_save_still_outlasts_a_blip(gcs, proxy_for):
    proxy = proxy_for(gcs)
    rule = proxy.on("write", "manifests/", faults.status(503), times=3)
    with pytest.raises(Preempted):
        for _ in job(proxy.location).loop({}):
            signal.raise_signal(signal.SIGTERM)
    assert (rule.hits, listed(gcs)) == (3, [1])


def test_the_preemption_save_is_tried_again_while_the_notice_lasts(gcs, proxy_for):
    proxy = proxy_for(gcs)
    proxy.on("write", "manifests/", faults.status(503), times=2)
    with pytest.raises(Preempted):
        for _ in job(proxy.location, tuning=Tuning(retry_for=0, grace_period="1h")).loop({}):
            signal.raise_signal(signal.SIGTERM)
    assert listed(gcs) == [1]


def test_a_preempted_job_gives_up_on_a_backup_that_is_down(local, gcs, proxy_for, caplog):
    proxy = proxy_for(gcs)
    tuning = Tuning(backup_wait="1h", grace_period=1)
    with pytest.raises(Preempted), job(local, proxy.location, tuning=tuning) as ckpt:
        for _ in ckpt.loop({}):
            proxy.on("*", "", faults.status(500), times=None)
            signal.raise_signal(signal.SIGTERM)
    assert listed(local) == [1] and "1 checkpoint(s) behind" in caplog.text


def test_an_earlier_failure_does_not_make_a_preempted_job_give_up_on_a_slow_copy(
    local, gcs, proxy_for, caplog
):
    proxy = proxy_for(gcs)
    proxy.on("write", "manifests/", faults.status(403))
    proxy.on("write", "manifests/", lambda exchange: (time.sleep(1.5), faults.forward(exchange)))
    tuning = Tuning(grace_period=0.01)  # a failing backup is given up at once
    with pytest.raises(Preempted), job(local, proxy.location, every=1, tuning=tuning) as ckpt:
        for step in ckpt.loop({}):
            if step == 1:
                wait_until(lambda: "falling behind" in caplog.text)
                signal.raise_signal(signal.SIGTERM)
    assert listed(gcs) == [2]


def test_a_preempted_job_does_not_wait_for_a_backup_that_hung_from_the_start(local, gcs, proxy_for):
    save_steps(local, [1], gcs)
    proxy = proxy_for(gcs)
    proxy.on("*", "", faults.stall, times=None)
    with (
        pytest.raises(Preempted),
        job(local, proxy.location, tuning=replace(PATIENT, grace_period=1)) as ckpt,
    ):
        for _ in ckpt.loop(blank()):
            signal.raise_signal(signal.SIGTERM)
    assert listed(local) == [1, 2]


@pytest.mark.parametrize("method", ["*", "write"])
def test_a_start_waits_only_once_for_a_backup_that_hangs(local, gcs, proxy_for, caplog, method):
    save_steps(local, [1], gcs)
    proxy = proxy_for(gcs)
    proxy.on(method, "", faults.stall, times=None)
    with job(local, proxy.location, tuning=PATIENT) as ckpt:
        for step in ckpt.loop(blank(), 2):
            assert step == 1 and "has not answered" in caplog.text
            assert len(proxy.seen(method)) <= 2  # the start's, and the one that goes on in the background
            proxy.heal()
    assert listed(gcs) == [1, 2]


def drain(tell, settings, ending):
    """Ends with three checkpoints that the backup lacks."""
    ckpt = Checkpointer(**settings, every=1, tuning=PATIENT)
    if ending == "loop":
        for step in ckpt.loop({"weights": (weights := torch.zeros(9))}, 3):
            weights += 1
            if step == 1:
                wait_until(lambda: os.path.exists(f"{settings['uri']}/go"))
        return
    for step in (1, 2, 3):
        ckpt.save(step, state_at(step))
        wait_until(lambda: os.path.exists(f"{settings['uri']}/go"))
    default = signal.getsignal(signal.SIGTERM)
    threading.Thread(
        target=lambda: (wait_until(lambda: signal.getsignal(signal.SIGTERM) != default), tell("waiting"))
    ).start()
    ckpt.close()


@pytest.mark.parametrize("ending", ["loop", "close"])
def test_a_signal_in_the_final_drain_sends_the_final_model_and_exits_143(local, gcs, proxy_for, ending):
    proxy = proxy_for(gcs)
    stuck = proxy.on("write", "data/", faults.stall)
    with Launch(drain, where(local, proxy.location), ending) as launch:
        wait_until(lambda: stuck.hits)
        local.put("go", b"")
        wait_until(lambda: 3 in listed(local))
        if ending == "close":
            launch.wait_for("waiting")
        launch.signal(signal.SIGTERM)
        assert launch.status() == 143
    assert listed(gcs) == [3]


HOLDERS = {"variable": lambda steps: steps, "iterator": iter, "progress bar": lambda steps: tqdm(steps)}


def break_and_go_on(tell, uri, holder):
    held = HOLDERS[holder](Checkpointer(uri, tuning=Tuning(grace_period=0.1)).loop({}, 9))
    for _ in held:
        break
    signal.raise_signal(signal.SIGTERM)
    wait_until(bool)


@pytest.mark.parametrize("holder", HOLDERS)
def test_after_a_break_a_loop_that_is_still_held_does_not_swallow_sigterm(tmp_path, holder):
    with Launch(break_and_go_on, tmp_path, holder) as launch:
        assert launch.status() == -signal.SIGTERM


@pytest.mark.parametrize("moment", ["last step", "between"])
def test_a_loop_that_is_read_in_pieces_still_saves_on_a_signal(tmp_path, moment):
    steps = Checkpointer(tmp_path).loop({}, 12)
    with pytest.raises(Preempted):
        for epoch in range(3):
            for _, step in zip(range(4), steps, strict=False):
                if (moment, step) == ("last step", 7):
                    signal.raise_signal(signal.SIGTERM)
            if (moment, epoch) == ("between", 1):
                signal.raise_signal(signal.SIGTERM)
    # The first slice saves as it ends, since it may be the only one.
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(tmp_path)] == [4, 8]
    assert next(iter(Checkpointer(tmp_path).loop({}, 12))) == 8


def fork_in_a_save(tell, settings):
    with Checkpointer(**settings) as ckpt:
        ckpt.save_async(1, {"weights": torch.ones(9)})
        if child := os.fork():
            tell(("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
            tell("child has left")
    if not child:
        os._exit(7)


def test_a_child_forked_during_a_background_save_can_leave_its_with_block(gcs, local, proxy_for):
    proxy = proxy_for(gcs)
    proxy.on("write", "data/", faults.stall)
    with Launch(fork_in_a_save, where(proxy.location, local)) as launch:
        launch.wait_for("child has left")
        proxy.heal()
        assert (launch.status(), launch.told("child")) == (0, [7])
    assert listed(gcs) == listed(local) == [1]


@pytest.mark.parametrize(("primary", "warnings"), [("local", 1), ("gcs", 0)])
def test_the_copy_counts_against_the_notice_if_the_primary_is_a_folder(
    new_location, proxy_for, skip_time, caplog, primary, warnings
):
    proxy = proxy_for(new_location("gcs"))
    proxy.on("write", "manifests/", lambda exchange: (skip_time(40), faults.forward(exchange)))
    with job(new_location(primary), proxy.location, every=2, tuning=Tuning(grace_period=30)) as ckpt:
        for step in ckpt.loop({}, 5):
            if step == 2:
                ckpt.wait()
                skip_time(-40)  # the step itself was quick
    assert caplog.text.count("its copy to the backup 40.") == warnings
