"""Where a job starts, and who may write."""

import json
import threading

import pytest
from xxhash import xxh3_128_hexdigest

import cloudckpt
from cloudckpt import ConfigError, FencedError, NotFoundError, StorageError
from tests.run.states import (
    HASTY,
    blank,
    contents,
    job,
    keys_in,
    listed,
    loaded,
    resumed,
    save_steps,
    state_at,
    step_of,
    where,
)
from tests.support import fault_proxy as faults
from tests.support.locations import BUCKET, Location


@pytest.mark.parametrize("resume", ["latest", "best"])
def test_one_command_line_serves_both_launches(location, resume):
    assert resumed(location, resume=resume) is None
    save_steps(location, [1, 2], losses=[0, 1], best_metric="loss", resume=resume)
    assert resumed(location, resume=resume) == 2


def test_a_named_step_that_is_absent_is_an_error(location):
    with pytest.raises(NotFoundError, match="empty"):
        resumed(location, resume=5)
    save_steps(location, [1, 2])
    with pytest.raises(NotFoundError, match="1, 2"):
        resumed(location, resume=5)


@pytest.mark.parametrize("calls", ["list", "read"])
@pytest.mark.parametrize(
    "fault", [faults.status(403), faults.status(503), faults.stall], ids=["403", "503", "timeout"]
)
def test_a_store_that_does_not_answer_is_never_an_empty_run(bucket, proxy_for, fault, calls):
    save_steps(bucket, [1])
    proxy, tuning = proxy_for(bucket), cloudckpt.Tuning(retry_for=0, request_timeout=0.2)
    proxy.on(calls, "", fault, times=None)
    for read in (resumed, loaded):
        with pytest.raises(StorageError):
            read(proxy.location, tuning=tuning)


def test_a_missing_bucket_is_never_an_empty_run(bucket):
    absent = Location.of(bucket.uri.replace(BUCKET, "absent", 1), bucket.options)
    for read in (resumed, loaded, listed):
        with pytest.raises(StorageError, match="bucket"):
            read(absent)


@pytest.mark.parametrize(
    "name", ["latest.t7", "epoch-10.PTH", "model.safetensors", "checkpoint.500", "checkpoint.tar"]
)
def test_a_folder_of_old_checkpoints_is_never_an_empty_run(location, name):
    location.put(name, b"weights")
    with job(location) as ckpt:
        for start in (ckpt.restore, lambda state: ckpt.save(1, state), lambda state: next(ckpt.loop(state))):
            with pytest.raises(ConfigError, match="cloudckpt import"):
                start(state_at(1))
    assert location.keys() == [name]


def test_logs_and_configs_are_not_old_checkpoints(local):
    for name in ("train.log.1", "model.log.2", "log.3", "events.out.tfevents.123.host.45.0", "model.yaml"):
        local.put(name, b"text")
    assert resumed(local) is None


@pytest.mark.parametrize("resume", [100, "best"])
def test_a_rollback_happens_once(location, resume):
    save_steps(location, [100, 5000], losses=[0, 1], best_metric="loss")
    with job(location, resume=resume) as ckpt:
        assert next(ckpt.loop(blank())) == 100  # killed before its first commit
    assert resumed(location, resume=resume) == 100
    save_steps(location, [200], resume=resume, keep_last=1)
    assert resumed(location, resume=resume) == resumed(location) == 200


def test_a_rollback_happens_once_also_across_the_backup(local, gcs, new_location):
    save_steps(local, [100, 5000], gcs)
    assert resumed(new_location("local"), gcs, resume=100) == 100
    save_steps(new_location("local"), [200], gcs, resume=100)
    assert resumed(new_location("local"), gcs, resume=100) == resumed(local, gcs, resume=100) == 200


def test_stricter_retention_spares_the_target_of_a_rollback_until_the_first_commit(local, new_location):
    backup = new_location("local")
    save_steps(local, [100, 200], backup)
    save_steps(local, [300])  # the backup has some catching up to do
    for _ in range(2):
        with job(local, backup, resume=100, keep_last=1) as ckpt:
            assert next(ckpt.loop(blank())) == 100
    assert listed(local) == listed(backup) == [100, 200, 300]


def test_none_starts_afresh_with_a_warning(local, caplog):
    save_steps(local, [700])
    assert resumed(local, resume="none") is None
    assert "starting afresh" in caplog.text
    with job(local, resume="none") as ckpt:
        ckpt.save(100, state_at(100))
    assert listed(local) == [700, 100]
    assert resumed(local) == 100


@pytest.mark.parametrize("step", [100, 700])
def test_a_writer_that_never_restored_cannot_go_back(location, step):
    save_steps(location, [700])
    before = contents(location)
    with job(location, keep_last=1) as ckpt, pytest.raises(ConfigError, match="without having restored"):
        ckpt.save(step, state_at(step))
    assert contents(location) == before


def test_a_restore_that_failed_does_not_allow_starting_over(local):
    save_steps(local, [700])
    with job(local, keep_last=1) as ckpt:
        with pytest.raises(cloudckpt.MismatchError):
            ckpt.restore({"other": blank()["base"]})
        with pytest.raises(ConfigError):
            ckpt.save(1, state_at(1))
    assert listed(local) == [700]


def test_init_from_serves_only_while_the_run_is_empty(location, new_location):
    origin = new_location(location.kind)
    save_steps(origin, [10, 20])
    before = contents(origin)
    assert resumed(location, init_from=origin.uri) == 20
    assert resumed(location, init_from=origin.uri, resume=10) == 10
    save_steps(location, [11], init_from=origin.uri, resume=10)
    assert contents(origin) == before
    origin.clear()
    assert resumed(location, init_from=origin.uri, resume=10) == 11


def test_an_empty_init_from_is_an_error(local, new_location):
    with pytest.raises(NotFoundError, match="init_from"):
        resumed(local, init_from=new_location("local").uri)


def test_a_replaced_writer_never_commits_again(location):
    with job(location, keep_last=1) as old:
        old.save(1, state_at(1))
        save_steps(location, [2, 3], keep_last=1)
        for step in (8, 9):
            with pytest.raises(FencedError):
                old.save(step, state_at(step))
    assert listed(location) == [3]
    assert resumed(location) == 3


def test_a_writer_that_restored_before_another_claimed_is_the_stale_one(location):
    save_steps(location, [1])
    with job(location) as slow, job(location) as quick:
        slow.restore(blank())
        quick.restore(blank())
        quick.save(2, state_at(2))
        with pytest.raises(FencedError):
            slow.save(5, state_at(5))
        quick.save(3, state_at(3))
    assert listed(location) == [1, 2, 3]


def test_a_writer_is_not_fenced_by_its_own_claim(bucket, proxy_for):
    proxy = proxy_for(bucket)
    proxy.on("write", "log/", faults.lose_reply)
    with job(proxy.location, tuning=HASTY) as ckpt:
        ckpt.restore(blank())
        with pytest.raises(StorageError):
            ckpt.save(1, state_at(1))
        ckpt.save(1, state_at(1))
    assert listed(bucket) == [1]


def test_a_store_without_create_if_absent_serves_one_writer_with_one_warning(s3, proxy_for, caplog):
    def ignore_the_condition(exchange):
        del exchange.headers["If-None-Match"]
        faults.forward(exchange)

    proxy = proxy_for(s3)
    proxy.on("PUT", "", ignore_the_condition, times=None)
    save_steps(proxy.location, [1, 2, 3], keep_last=2)
    assert caplog.text.count("fencing is off") == 1
    assert listed(proxy.location) == [2, 3]
    assert resumed(proxy.location) == 3


def test_a_store_may_answer_a_taken_slot_with_a_refusal(gcs, proxy_for, caplog):
    def forbid_overwriting(exchange):
        answer = exchange.ask()
        faults.status(403)(exchange) if answer[0] == 412 else exchange.send(*answer)

    proxy = proxy_for(gcs)
    proxy.on("write", "log/0*1.json", faults.lose_reply)
    proxy.on("write", "log/", forbid_overwriting, times=None)
    with job(proxy.location) as old:
        old.save(1, state_at(1))
        save_steps(proxy.location, [2])
        with pytest.raises(FencedError):
            old.save(3, state_at(3))
    assert listed(gcs) == [1, 2]
    assert "fencing is off" not in caplog.text


def from_the_future(location, key):
    body = json.dumps({**json.loads(location.get(key))["body"], "version": 4}).encode()
    location.put(key, b'{"xxh3":"%s","body":%s}' % (xxh3_128_hexdigest(body).encode(), body))


@pytest.mark.parametrize("folder", ["log/", "manifests/"])
def test_a_newer_format_is_refused_by_name_and_is_not_damage(local, folder, caplog):
    save_steps(local, [1, 2])
    from_the_future(local, keys_in(local, folder)[-1])
    before = contents(local)
    for read in (resumed, loaded):
        with pytest.raises(ConfigError, match=r"version 4.*Upgrade"):
            read(local)
    with job(local, keep_last=1) as ckpt:
        for _ in range(2):
            with pytest.raises(ConfigError, match="version 4"):
                ckpt.save(3, state_at(3))
    assert "corrupt" not in caplog.text
    assert before.items() <= contents(local).items()


@pytest.mark.parametrize("folder", ["log/", "manifests/"])
def test_a_newer_format_is_never_pruned(local, folder, caplog):
    save_steps(local, [1, 2])
    from_the_future(local, keys_in(local, folder)[-2])
    before = contents(local)
    save_steps(local, [3], keep_last=1)
    assert "version 4" in caplog.text
    assert before.items() <= contents(local).items()


@pytest.mark.parametrize("keep_last", [2, None])
def test_finding_the_latest_costs_the_same_after_a_long_history(bucket, proxy_for, keep_last):
    proxy, counts = proxy_for(bucket), []
    for steps in (range(3), range(3, 25)):
        save_steps(bucket, steps, keep_last=keep_last)
        proxy.requests.clear()
        assert resumed(proxy.location) == steps[-1]
        # Checkpoints that are kept add a page of listing, a thousand at a time on a real service.
        counts.append(len(proxy.seen("*" if keep_last else "read")))
    assert counts[0] == counts[1] <= 8


def test_reading_never_writes(bucket, new_location, proxy_for):
    backup = new_location(bucket.kind)
    first, second = proxy_for(bucket), proxy_for(backup)
    assert resumed(first.location, second.location) is None
    with job(bucket, backup, best_metric="loss") as live:
        live.save(1, state_at(1), metrics={"loss": 1})
        live.wait()
        bucket.remove(keys_in(bucket, "data/")[0])  # not even to mend
        assert resumed(first.location, second.location, keep_last=1) == 1
        assert loaded(first.location, "best", second.location) == 1
        assert listed(first.location, second.location) == [1]
        live.save(2, state_at(2))
    assert first.seen("write|delete") == second.seen("write|delete") == []


def test_reading_an_absent_folder_does_not_make_it(tmp_path):
    absent = Location.of(tmp_path / "run")
    assert resumed(absent) is None
    assert listed(absent) == []
    assert [*tmp_path.iterdir()] == []


@pytest.mark.parametrize("moment", ["manifests/0", "data/"])
def test_a_checkpoint_pruned_while_it_is_read_is_not_damage(s3, proxy_for, caplog, moment):
    save_steps(s3, [1])
    proxy, once = proxy_for(s3), threading.Lock()

    def prune_first(exchange):
        with once:
            if listed(s3) == [1]:
                save_steps(s3, [2], keep_last=1)
        faults.forward(exchange)

    proxy.on("read", moment, prune_first, times=None)
    assert step_of(cloudckpt.load(**where(proxy.location))) == 2
    assert "corrupt" not in caplog.text.lower()


@pytest.mark.parametrize("key", ["checkpoint-500/model.safetensors", "step_10/__0_0.distcp", "7/notes.txt"])
def test_old_checkpoints_in_subdirectories_are_refused(local, key):
    local.put(key, b"old")
    if key.endswith(".txt"):
        assert save_steps(local, [1])
    else:
        with pytest.raises(cloudckpt.ConfigError, match="cloudckpt import"):
            save_steps(local, [1])
