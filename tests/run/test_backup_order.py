"""The backup gets the latest first, then the best and the last finite one, then the rest."""

import re
import signal
import threading
from contextlib import nullcontext

import pytest
import torch

import cloudckpt
from cloudckpt._cli import main
from tests.run.states import HASTY, blank, job, listed, loaded, save_steps, state_at
from tests.support import fault_proxy as faults
from tests.training.jobs import wait_until


class Gate:
    """Holds each copy at its manifest, until the test lets one through."""

    def __init__(self, proxy):
        self.arrivals, self._passes = 0, threading.Semaphore(0)
        proxy.on("write", "manifests/", self._hold, times=None)

    def _hold(self, exchange):
        self.arrivals += 1
        self._passes.acquire(timeout=120)
        faults.forward(exchange)

    def await_copy(self, number):
        wait_until(lambda: self.arrivals >= number)

    def let_through(self, copies=1):
        self._passes.release(copies)


@pytest.fixture
def proxy(gcs, proxy_for, caplog):
    caplog.set_level("INFO", "cloudckpt")
    return proxy_for(gcs)


@pytest.fixture
def heard():
    """A handler of the program's own, which also keeps pytest alive."""
    received = []
    earlier = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    yield received
    signal.signal(signal.SIGTERM, earlier)


def shipped(caplog):
    return [int(step) for step in re.findall(r"Backed up step (\d+)", caplog.text)]


def save(ckpt, steps, best=None):
    for step in steps:
        ckpt.save(step, state_at(step), metrics={"loss": 0 if step == best else 1 / step})


def test_after_a_latest_come_the_best_the_new_latest_and_the_rest(local, gcs, proxy, caplog):
    gate = Gate(proxy)
    with job(local, proxy.location, best_metric="loss") as ckpt:
        save(ckpt, [1])
        gate.await_copy(1)
        save(ckpt, [2, 3, 4, 5, 6], best=3)
        assert ckpt.backup_lag == 6
        gate.let_through(99)
    assert shipped(caplog) == [1, 3, 6, 5, 4, 2]
    assert listed(gcs) == [1, 2, 3, 4, 5, 6] == [loaded(gcs, step) for step in range(1, 7)]
    assert (loaded(gcs), loaded(gcs, "best")) == (6, 3)
    assert main(["verify", gcs.uri, "-o", f"endpoint_url={gcs.options['endpoint_url']}"]) == 0


def test_a_backup_that_starts_late_gets_the_latest_the_best_and_what_retention_keeps(local, proxy, caplog):
    save_steps(local, range(1, 8), losses=[5, 1, 5, 5, 5, 5, 5], best_metric="loss")
    with job(local, proxy.location, keep_last=3) as ckpt:
        next(ckpt.loop(blank()))
    assert shipped(caplog) == [7, 2, 6, 5]


def test_a_slow_backup_skips_to_the_latest_does_not_starve_the_best_and_says_so_once(local, proxy, caplog):
    gate = Gate(proxy)
    with job(local, proxy.location, best_metric="loss", keep_last=2) as ckpt:
        save(ckpt, [1])
        for copy in range(1, 5):  # four saves come during each copy
            gate.await_copy(copy)
            save(ckpt, range(4 * copy - 2, 4 * copy + 2), best=7)
            gate.let_through()
        gate.let_through(99)
    assert shipped(caplog) == [1, 5, 7, 13, 17, 16]
    assert caplog.text.count("cannot keep up") == 1


def diverging(step):
    return {"weight": torch.nn.Parameter(torch.tensor([step if step <= 3 else torch.nan, 0.0]))}


def test_the_last_finite_checkpoint_goes_between_two_latest_ones(local, proxy, caplog):
    gate = Gate(proxy)
    with job(local, proxy.location, keep_last=1) as ckpt:
        for step in range(1, 7):
            ckpt.save(step, diverging(step))
            gate.await_copy(1)
        gate.let_through(99)
    assert shipped(caplog) == [1, 3, 6]


def test_a_preemption_sends_the_last_finite_checkpoint_too(local, gcs, proxy, heard):
    stuck = proxy.on("write", "data/", faults.stall)
    with pytest.raises(cloudckpt.Preempted), job(local, proxy.location) as ckpt, ckpt.preemption():
        for step in range(1, 7):
            ckpt.save(step, diverging(step))
            wait_until(lambda: stuck.hits)
        signal.raise_signal(signal.SIGTERM)
    assert listed(gcs) == [3, 6]


@pytest.mark.parametrize("call", ["wait", "close"])
def test_a_notice_in_the_last_wait_cuts_off_an_older_copy_and_sends_the_latest(
    local, gcs, proxy, heard, call
):
    stuck = proxy.on("write", "data/", faults.stall)
    ckpt = job(local, proxy.location)
    save(ckpt, [1])
    wait_until(lambda: stuck.hits)
    save(ckpt, [2, 3, 4])
    before = signal.getsignal(signal.SIGTERM)

    def send_notice():
        wait_until(lambda: signal.getsignal(signal.SIGTERM) != before)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    threading.Thread(target=send_notice).start()
    getattr(ckpt, call)()
    assert (listed(gcs), heard) == ([4], [signal.SIGTERM])
    ckpt.close()


def test_a_preemption_sends_the_latest_and_the_best_and_waits_for_no_pruning(
    gcs, proxy, proxy_for, new_location, heard
):
    primary = new_location("gcs")
    save_steps(primary, range(1, 6), losses=[5, 1, 5, 5, 5], best_metric="loss")
    slow_primary = proxy_for(primary)
    pruning = slow_primary.on("delete", "", faults.stall, times=None)
    copying = proxy.on("write", "manifests/", faults.stall)
    with (
        pytest.raises(cloudckpt.Preempted),
        job(slow_primary.location, proxy.location, keep_last=4, every=6) as ckpt,
    ):
        for step in ckpt.loop(blank()):
            if step == 6:
                wait_until(lambda: pruning.hits and copying.hits)
                signal.raise_signal(signal.SIGTERM)
    assert listed(gcs) == [2, 7]
    assert listed(primary) == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("fault", [503, 403])
def test_close_retries_the_best_or_says_that_the_backup_lacks_it(local, gcs, proxy, fault):
    save_steps(local, [1, 2], losses=[0, 1], best_metric="loss", keep_last=1)
    rule = proxy.on("write", "manifests/", faults.status(fault), skip=1, times=1 if fault == 503 else None)
    ckpt = job(local, proxy.location, keep_last=1, tuning=HASTY)
    next(ckpt.loop(blank()))
    wait_until(lambda: rule.hits)
    with pytest.raises(cloudckpt.StorageError, match="1 checkpoint") if fault == 403 else nullcontext():
        ckpt.close()
    assert listed(gcs) == ([2] if fault == 403 else [1, 2])


def test_a_job_that_only_ever_saves_on_preemption_still_prunes(local, new_location, heard):
    backup = new_location("local")
    for _ in range(5):
        with pytest.raises(cloudckpt.Preempted), job(local, backup, keep_last=1) as ckpt:
            for _ in ckpt.loop(blank()):
                ckpt.wait()
                signal.raise_signal(signal.SIGTERM)
    assert listed(local) == listed(backup) == [4, 5]


def test_catching_up_makes_the_same_requests_for_each_checkpoint(new_location, proxy_for):
    listings = []
    for count in (5, 15):
        primary, backup = proxy_for(new_location("gcs")), proxy_for(new_location("gcs"))
        save_steps(primary.location, range(count), keep_last=99)
        primary.requests.clear()
        with job(primary.location, backup.location, keep_last=99) as ckpt:
            next(ckpt.loop(blank()))
        listings.append(len(primary.seen("list") + backup.seen("list")))
        assert len(listed(backup.location)) == count
    assert listings[1] < listings[0] + 20  # background pruning varies by a few; a listing each would add 20
