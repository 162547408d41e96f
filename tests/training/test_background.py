import signal
import subprocess
import sys
from concurrent.futures import wait
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import cloudckpt
from cloudckpt import Checkpointer, Preempted, StorageError, Tuning
from tests.support.fault_proxy import stall, status
from tests.training import jobs
from tests.training.jobs import draws, seed_everything, wait_until
from tests.training.launcher import Launch, finish


@pytest.fixture
def proxy(proxy_for, gcs):
    return proxy_for(gcs)


def through(proxy, every=2, **tuning):
    place = proxy.location
    return Checkpointer(place.uri, storage_options=place.options, every=every, tuning=Tuning(**tuning))


def load(place, which="latest"):
    return cloudckpt.load(place.uri, which, storage_options=place.options)


def steps(place):
    return [saved.step for saved in cloudckpt.checkpoints(place.uri, storage_options=place.options)]


@pytest.fixture
def heal_when_awaited(proxy, monkeypatch):
    """Keep a background save stalled until someone waits for it. A caller that does not wait overtakes it."""

    def arm(rule):
        wait_until(lambda: rule.hits)
        monkeypatch.setattr("cloudckpt._engine.save.wait", heal_and_wait)

    def heal_and_wait(saves, timeout):
        if not saves[0].done():
            monkeypatch.setattr("cloudckpt._engine.save.wait", wait)
            proxy.heal()
        return wait(saves, timeout)

    return arm


def test_changes_after_save_async_do_not_reach_the_checkpoint(proxy, gcs):
    state = {"weights": torch.ones(1000), "step": torch.ones(()), "array": np.ones(3), "list": [{"a": 1}]}
    with through(proxy) as ckpt:
        ckpt.save(0, {})
        proxy.on("*", "", stall, times=None)
        future = ckpt.save_async(1, state)
        for key in ("weights", "step", "array"):
            state[key] *= 7
        state["list"][0]["a"] = 7
        assert not future.done()
        proxy.heal()
        assert future.result().step == 1
    old = load(gcs)
    assert (old["weights"].sum(), old["step"], old["array"].sum(), old["list"]) == (1000, 1, 3, [{"a": 1}])


def test_the_next_save_and_a_restore_wait_for_the_save_in_flight(proxy, gcs, heal_when_awaited):
    state = {"weights": torch.ones(9)}
    with through(proxy) as ckpt:
        rule = proxy.on("write", "data/", stall)
        first = ckpt.save_async(1, state)
        heal_when_awaited(rule)
        second = ckpt.save_async(2, {"weights": torch.zeros(9)})
        assert first.done()
        second.result()

        rule = proxy.on("write", "data/", stall)
        ckpt.save_async(3, {"weights": torch.full((9,), 3.0)})
        heal_when_awaited(rule)
        assert ckpt.restore(state).step == 3
    assert [load(gcs, step)["weights"].sum() for step in (1, 2, 3)] == [9, 0, 27]


CALLS = {
    "save": lambda ckpt: ckpt.save(2, {}),
    "save_async": lambda ckpt: ckpt.save_async(2, {}),
    "restore": lambda ckpt: ckpt.restore({}),
    "loop": lambda ckpt: next(ckpt.loop({})),
    "wait": Checkpointer.wait,
    "close": Checkpointer.close,
}


@pytest.mark.parametrize("call", CALLS)
def test_a_failed_background_save_is_raised_once_by_the_next_call(proxy, call):
    proxy.on("write", "manifests/", status(403))
    with through(proxy) as ckpt:
        future = ckpt.save_async(1, {})
        with pytest.raises(StorageError) as raised:
            CALLS[call](ckpt)
        assert raised.value is future.exception()


def test_a_failed_save_does_not_hide_the_scripts_own_error(proxy, caplog):
    proxy.on("write", "manifests/", status(403))
    with pytest.raises(ZeroDivisionError), through(proxy) as ckpt:
        ckpt.save_async(1, {})
        raise ZeroDivisionError
    assert "Step 1 was not saved" in caplog.text


EXIT_WITHOUT_CLOSE = """
import atexit, sys, threading, torch, cloudckpt
uri, endpoint, backup = sys.argv[1:]
ckpt = cloudckpt.Checkpointer(uri, storage_options={"endpoint_url": endpoint}, backup=backup, keep_last=1)
ckpt.save(1, {})
future = ckpt.save_async(2, {"weights": torch.ones(9)})
atexit.register(lambda: print("saved:", future.done()))  # runs before the exit hook that ends the backup

def tell_of_the_exit():
    threading.main_thread().join()
    print("ending", flush=True)

threading.Thread(target=tell_of_the_exit).start()
"""


def test_exit_without_close_finishes_the_save_the_backup_and_pruning(proxy_for, s3, local):
    proxy = proxy_for(s3)
    rule = proxy.on("write", "data/", stall)
    command = [sys.executable, "-c", EXIT_WITHOUT_CLOSE, s3.uri, proxy.url, local.uri]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "ending\n"  # the interpreter has begun to exit
        wait_until(lambda: rule.hits or script.poll() is not None)
        proxy.heal()
        assert script.stdout.readline() == "saved: True\n"
    assert script.returncode == 0
    assert steps(s3) == [2]
    assert load(local)["weights"].sum() == 9


def test_memory_stays_at_one_snapshot_over_a_thousand_saves(tmp_path):
    (growth,) = finish(jobs.save_often, tmp_path, 1000).told("growth")
    assert growth < 2
    assert cloudckpt.load(tmp_path)["step"] == 1000


def test_a_snapshot_that_would_not_fit_becomes_a_blocking_save(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    with Checkpointer(tmp_path) as ckpt:
        assert all(ckpt.save_async(step, {"weights": torch.ones(1000)}).done() for step in (1, 2))
    assert caplog.text.count("does not fit in memory") == 1
    assert cloudckpt.load(tmp_path, 2)["weights"].sum() == 1000


def test_saving_draws_from_no_global_generator(proxy_for, bucket):
    proxy = proxy_for(bucket)
    rule = proxy.on("write", "manifests/", status(503), times=3)
    seed_everything(1)
    expected = draws()
    seed_everything(1)
    with through(proxy) as ckpt:
        ckpt.save_async(1, {"weights": torch.ones(9)})
    assert (rule.hits, draws()) == (3, expected)


def test_a_bucket_that_cannot_be_written_fails_before_the_first_step(proxy_for, bucket):
    proxy = proxy_for(bucket)
    proxy.on("write", "", status(403), times=None)
    with pytest.raises(StorageError):
        next(through(proxy).loop({}, 10))


def test_training_goes_on_through_an_outage_and_the_save_is_tried_again(proxy_for, bucket, caplog):
    proxy = proxy_for(bucket)
    with through(proxy, every="1ms", retry_for=0) as ckpt:
        for step in ckpt.loop({}):
            if step == 0:
                proxy.on("*", "", status(503), times=None)
            elif caplog.text.count("Training goes on") >= 2:
                proxy.heal()
                if steps(bucket):
                    break
    assert "was not saved" in caplog.text
    assert steps(bucket)[0] > 2


def test_once_a_save_has_failed_training_does_not_wait_for_the_next(proxy, gcs):
    proxy.on("write", "manifests/", status(503))
    proxy.on("write", "manifests/", stall)
    for step in through(proxy, retry_for=0).loop({}, 50):
        if step == 49:
            assert steps(gcs) == []
            proxy.heal()
    assert steps(gcs)[-1] == 50


def test_an_outage_beyond_the_limit_stops_the_job(proxy):
    proxy.on("write", "manifests/", status(503), times=None)
    with pytest.raises(StorageError, match="outage_limit"):
        for _ in through(proxy, retry_for=0, outage_limit=0.2).loop({}):
            pass


def test_being_denied_stops_the_job(proxy, caplog):
    proxy.on("write", "manifests/", status(403), times=None)
    with pytest.raises(StorageError):
        for _ in through(proxy).loop({}):
            pass
    assert "Training goes on" not in caplog.text


def test_the_final_save_sits_out_an_outage(proxy, gcs):
    rule = proxy.on("write", "manifests/", status(503))
    assert list(through(proxy, retry_for=0).loop({}, 1)) == [0]
    assert (rule.hits, steps(gcs)) == (1, [1])


@pytest.mark.parametrize("preempted", [False, True])
def test_the_last_save_gives_up_at_the_limit_or_when_preempted(proxy, preempted):
    proxy.on("write", "manifests/", status(503), times=None)
    with pytest.raises(StorageError):
        for _ in through(proxy, retry_for=0, outage_limit="1h" if preempted else 0.1).loop({}, 1):
            if preempted:
                signal.raise_signal(signal.SIGTERM)


def test_a_preemption_with_an_upload_in_flight_commits_both_saves(proxy, gcs, heal_when_awaited):
    rule = proxy.on("write", "manifests/", stall)
    with pytest.raises(Preempted):
        for step in through(proxy).loop({}, 9):
            if step == 2:
                signal.raise_signal(signal.SIGTERM)
                heal_when_awaited(rule)
    assert steps(gcs) == [2, 3]


def test_sigterm_then_sigkill_with_an_upload_in_flight_leaves_the_last_good_checkpoint(proxy, gcs):
    rule = proxy.on("write", "manifests/", stall, skip=1)
    with Launch(jobs.train, gcs.uri, proxy.location.options, steps=99) as job:
        wait_until(lambda: rule.hits)
        job.signal(signal.SIGTERM)
        job.signal(signal.SIGKILL)
        assert job.status() == -signal.SIGKILL
    assert finish(jobs.train, gcs.uri, gcs.options, steps=6).told("first") == [5]


def test_a_check_for_preemption_does_not_hide_a_failed_save(proxy):
    with through(proxy, retry_for=0) as ckpt, ckpt.preemption() as preemption:
        ckpt.save(1, {"step": 1})
        proxy.on("write", "manifests/", status(503))
        ckpt.save_async(2, {"step": 2}, best=True).exception()
        with pytest.raises(StorageError, match="503"):
            preemption.check(3, {"step": 3})
