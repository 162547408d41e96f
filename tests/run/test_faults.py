"""Whole saves and restores, with the real SDKs, through a network that fails."""

import itertools
import os
import threading

import pytest
import torch

import cloudckpt
from cloudckpt import CorruptionError, StorageError, Tuning
from tests.run.states import (
    HASTY,
    blank,
    job,
    keys_in,
    listed,
    loaded,
    noise,
    resumed,
    save_steps,
    state_at,
    step_of,
    stored_bytes,
    where,
)
from tests.support import fault_proxy as faults

FAULTS = {
    "503": faults.status(503),
    "429": faults.status(429),
    **{
        name: getattr(faults, name)
        for name in "reset lose_reply stall stall_reply cut_request cut_reply flip_request flip_reply".split()  # noqa: SIM905
    },
}


def tuning_for(fault, **more):
    return Tuning(request_timeout=0.3 if "stall" in fault else 60, **more)


@pytest.fixture
def proxy(bucket, proxy_for):
    return proxy_for(bucket)


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("tenacity.wait_exponential.__call__", lambda self, state: 0)


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_every_kind_of_request_changes_nothing(bucket, proxy, fault):
    save_steps(bucket, [1])
    requests = [*itertools.product(["read", "write"], ["log/", "manifests/", "data/"])]
    requests += [("list", "manifests/"), ("list", "data/"), ("delete", ""), ("write", "log/0*3")]
    rules = [proxy.on(kind, path, FAULTS[fault]) for kind, path in requests]
    save_steps(proxy.location, [2], keep_last=1, tuning=tuning_for(fault))
    assert [rule.hits for rule in rules] == [1] * len(rules)
    proxy.heal()
    assert listed(bucket) == [2]
    assert loaded(bucket) == 2


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_lasts_is_a_typed_error_and_harms_nothing(bucket, proxy, fault):
    save_steps(bucket, [1])
    with job(proxy.location, keep_last=1, tuning=tuning_for(fault, retry_for=0.05)) as ckpt:
        if not fault.endswith("_request"):  # a read has no body
            proxy.on("read", "data/", FAULTS[fault], times=None)
            if fault in ("cut_reply", "stall_reply"):  # each try brings half of what is left
                proxy.rules[0].times = 2
                proxy.on("read", "data/", faults.reset, times=None)
            with pytest.raises(CorruptionError if fault == "flip_reply" else StorageError):
                ckpt.restore(blank())
        if fault not in ("cut_reply", "stall_reply", "flip_reply"):  # the server has the right bytes
            proxy.on("PUT", "data/", FAULTS[fault], times=None)
            with pytest.raises(StorageError):
                ckpt.save(2, state_at(2))
        assert resumed(bucket) == 1
        proxy.heal()
        if "stall" in fault:  # on a busy machine, this job's timeout is too short for healthy requests
            save_steps(bucket, [3])
        else:
            ckpt.save(3, state_at(3))
    assert resumed(bucket) == 3


@pytest.mark.usefixtures("no_backoff")
def test_a_large_state_survives_every_fault_in_a_row(bucket, proxy):
    state = {"weights": noise(0, 5 << 20)}  # more than one part
    rules = [proxy.on(method, "data/", fault) for method in ("PUT", "read") for fault in FAULTS.values()]
    tuning = Tuning(request_timeout=2)
    with job(proxy.location, tuning=tuning) as ckpt:
        ckpt.save(1, state)
    assert torch.equal(cloudckpt.load(**where(proxy.location), tuning=tuning)["weights"], state["weights"])
    assert sum(rule.hits for rule in rules) >= 15


def arrive_late(exchange):
    faults.reset(exchange)
    exchange.released.wait()
    exchange.ask()


@pytest.mark.parametrize("fault", [faults.lose_reply, faults.reset, arrive_late])
def test_a_commit_of_unknown_outcome_is_settled_before_the_next_save(bucket, proxy, fault):
    with job(proxy.location, tuning=HASTY) as ckpt:
        ckpt.save(1, state_at(1))
        proxy.on("write", "log/", fault)
        with pytest.raises(StorageError):
            ckpt.save(2, state_at(2))
        assert resumed(bucket) == (2 if fault is faults.lose_reply else 1)
        ckpt.save(3, state_at(3))
        proxy.heal()
    assert listed(bucket) == [1, 2, 3] == [loaded(bucket, step) for step in (1, 2, 3)]


def test_a_save_cut_off_at_any_request_leaves_the_old_step_or_the_new(bucket, proxy):
    outcomes = []
    for allowed in itertools.count():
        bucket.clear()
        save_steps(bucket, [10], keep_last=1)
        ckpt = job(proxy.location, keep_last=1, tuning=HASTY)
        cut = proxy.on("write|delete", "", faults.reset, times=None, skip=allowed)
        try:
            ckpt.save(20, state_at(20))
            outcomes.append(20)
        except StorageError:
            outcomes.append(10)
        ckpt.close()
        proxy.heal()
        assert resumed(bucket) == outcomes[-1]
        save_steps(bucket, [20], keep_last=1)
        assert loaded(bucket) == 20
        assert (len(keys_in(bucket, "manifests/")), stored_bytes(bucket)) == (1, 8000)
        if not cut.hits:
            break
    assert outcomes.count(10) >= 5
    assert outcomes.count(20) >= 3


def test_a_save_killed_at_any_sync_leaves_the_old_step_or_the_new(local):
    outcomes = []
    for allowed in itertools.count():
        local.clear()
        save_steps(local, [10], keep_last=1)
        if not (child := os.fork()):
            calls = itertools.count()
            os.fsync = lambda _, calls=calls, allowed=allowed: next(calls) < allowed or os._exit(9)
            try:
                save_steps(local, [20], keep_last=1)
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcomes.append(resumed(local))
        save_steps(local, [20], keep_last=1)
        assert loaded(local) == 20
        assert len(local.keys()) - len(keys_in(local, "log/")) == 3
        if code != 9:
            break
    assert code == 0
    assert outcomes == sorted(outcomes)
    assert outcomes.count(10) >= 5
    assert outcomes.count(20) >= 3


def test_the_only_checkpoint_stays_while_the_next_is_stalled(bucket, proxy):
    arrived = threading.Event()
    with job(proxy.location, keep_last=1) as ckpt:
        ckpt.save(10, state_at(10))
        proxy.on("write", "data/", lambda exchange: arrived.set() or faults.stall(exchange))
        ckpt.save_async(20, state_at(20))
        assert arrived.wait(60)
        assert listed(bucket) == [10]
        assert resumed(bucket) == 10
        proxy.heal()
    assert listed(bucket) == [20]


def test_a_state_that_fails_half_way_leaves_no_checkpoint(local):
    class Broken:
        def state_dict(self):
            raise ZeroDivisionError

        def load_state_dict(self, state):
            pass

    with job(local) as ckpt, pytest.raises(ZeroDivisionError):
        ckpt.save(1, {"first": noise(1), "broken": Broken(), "last": noise(2)})
    assert listed(local) == []


def test_quick_saves_under_throttling_finish_and_rewrite_no_object(bucket, proxy):
    with job(proxy.location) as ckpt:
        ckpt.save(0, state_at(0))
        proxy.requests.clear()
        for step in range(1, 6):
            before = {key: bucket.get(key) for key in keys_in(bucket, "log/")}
            rules = [proxy.on("write", path, faults.status(429), times=2) for path in ("data/", "log/")]
            ckpt.save(step, state_at(step))
            assert [rule.hits for rule in rules] == [2, 2]
            assert before == {key: bucket.get(key) for key in before}
    assert listed(bucket) == [0, 1, 2, 3, 4, 5]
    assert {key.split("/")[0] for key in keys_in(bucket, "")} == {"data", "log", "manifests"}


def test_uneven_tensors_go_up_in_equal_parts_and_outlive_a_token(s3, proxy_for):
    proxy = proxy_for(s3)
    state = {"layers": [noise(seed, count) for seed, count in enumerate([5_000_001, 7, 3_000_003, 900_000])]}
    expiry = proxy.on("PUT", "partNumber", faults.status(400, "ExpiredToken"), skip=1)
    with job(proxy.location) as ckpt:
        ckpt.save(1, state)
    sizes = {request.path.split("partNumber=")[1][0]: request.size for request in proxy.seen("PUT", "partN")}
    assert expiry.hits == 1
    assert sizes["1"] == sizes["2"] > sizes["3"]
    assert all(map(torch.equal, cloudckpt.load(**where(s3))["layers"], state["layers"]))


def test_credentials_that_stay_expired_raise_in_the_training_thread(bucket, proxy):
    with job(proxy.location, tuning=Tuning(retry_for=0.1)) as ckpt:
        ckpt.save(1, state_at(1))
        expired = faults.status(400, "ExpiredToken") if bucket.kind == "s3" else faults.status(401)
        proxy.on("PUT", "data/", expired, times=None)
        ckpt.save_async(2, state_at(2))
        with pytest.raises(StorageError, match=r"(?i)credentials|log in|token"):
            ckpt.wait()
    assert resumed(bucket) == 1


def test_a_listing_with_a_wrong_name_misleads_neither_writer_nor_collector(bucket, proxy):
    garbled = []

    def garble(exchange):
        number, body, headers = exchange.ask()
        # A listing may have several pages, so only the one with this name counts.
        if b"manifests/000000000001" in body and next(listings) == skip:
            body = body.replace(b"manifests/000000000001", b"manifests/000001000001")
            garbled.append(skip)
        exchange.send(number, body, headers)

    proxy.on("list", "manifests/", garble, times=None)
    for skip in itertools.count():
        bucket.clear()
        save_steps(bucket, [1, 2])
        listings = itertools.count()
        with job(proxy.location) as ckpt:
            for _ in ckpt.loop(state := blank(), steps=3):
                ckpt.wait()  # otherwise the pruning that follows the claim races with the save
                assert step_of(state) == 2
                state.update(state_at(3))
        assert listed(bucket) == [1, 2, 3] == [loaded(bucket, step) for step in (1, 2, 3)]
        assert keys_in(bucket, "log/")[-1] == "log/000000000004.json"
        if skip not in garbled:  # this launch made no more listings
            break
    assert len(garbled) >= 4  # the claim and the restore list, and so does pruning before and after the save
