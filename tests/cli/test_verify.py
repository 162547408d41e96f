import pytest
import torch

from tests.cli.runs import (
    assert_loads,
    at,
    contents,
    flip,
    job,
    manifest_of,
    shared_object,
    state_at,
    steps_in,
    train,
    under,
)
from tests.support.fault_proxy import flip_reply, forward, status

HARMS = {
    "flip": flip,
    "cut": lambda place, key: place.put(key, place.get(key)[:-1]),
    "remove": lambda place, key: place.remove(key),
}


@pytest.fixture
def backup(new_location):
    return new_location("local")


def damage(result):
    return [(d["key"], [c["step"] for c in d["checkpoints"]], d["repaired"]) for d in result.json["damage"]]


def test_shared_bytes_are_read_once_and_nothing_is_written(cli, bucket, proxy_for):
    train(bucket)
    proxy = proxy_for(bucket)
    result = cli("verify", *at(proxy.location), "--repair", "--json").json
    stored = {key: len(bucket.get(key)) for key in under(bucket, "data/")}
    assert result["damage"] == []
    assert [(place["checkpoints"], place["size"]) for place in result["checked"]] == [
        (3, sum(stored.values()))
    ]
    assert [len(proxy.seen("read", key)) for key in stored] == [1] * len(stored)
    assert not proxy.seen("write|delete")


@pytest.mark.parametrize("harm", HARMS)
def test_damaged_data_is_reported_then_restored_under_its_name(cli, location, backup, harm):
    train(location, backup=backup)
    key, before = shared_object(location), contents(location)
    HARMS[harm](location, key)
    assert damage(cli("verify", *at(location, backup), "--json", status=1)) == [(key, [1, 2, 3], False)]
    assert damage(cli("verify", *at(location, backup), "--repair", "--json")) == [(key, [1, 2, 3], True)]
    assert contents(location) == before


def test_every_object_of_either_place_is_checked(cli, local, backup):
    train(local, backup=backup)
    for place in (local, backup):
        for key, data in contents(place).items():
            flip(place, key)
            found = cli("verify", *at(local, backup), "--json", status=1).json["damage"]
            assert [(d["uri"], d["key"]) for d in found] == [(place.uri, key)]
            place.put(key, data)


def test_each_copy_mends_the_other(cli, local, backup):
    train(local, backup=backup)
    before = contents(local), contents(backup)
    flip(local, shared_object(local), 0)
    flip(backup, shared_object(backup), -1)
    assert cli("verify", *at(local, backup), "--repair").out.count("repaired data/") == 2
    assert (contents(local), contents(backup)) == before


def test_nothing_is_rewritten_unless_every_chunk_can_be_had(cli, local, backup):
    train(local, backup=backup)
    for place in (local, backup):
        flip(place, shared_object(place))
    before = contents(local), contents(backup)
    assert "intact in neither copy" in cli("verify", *at(local, backup), "--repair", status=1).out
    assert "no backup was named" in cli("verify", local.uri, "--repair", "--no-backup", status=1).out
    assert (contents(local), contents(backup)) == before


def test_repairing_one_checkpoint_keeps_what_the_others_need(cli, local, backup):
    big, small = torch.arange(50_000.0), torch.arange(100.0) + 0.5
    with job(local, backup) as ckpt:
        ckpt.save(1, {"model": {"big": big, "small": small}})
        ckpt.wait()
        ckpt.save(2, {"model": {"big": big, "small": -small}})
    key, before = shared_object(local), contents(local)
    flip(local, key, -1)
    cli("verify", local.uri, "--checkpoint", 2)
    assert damage(cli("verify", local.uri, "--json", status=1)) == [(key, [1], False)]
    flip(local, key, 0)
    cli("verify", *at(local, backup), "--checkpoint", 2, "--repair")
    assert contents(local) == before

    cli("prune", backup.uri, "--keep-last", 1)
    local.remove(key)
    refusal = cli("verify", *at(local, backup), "--repair", status=1).out
    assert f"delete {manifest_of(local, 1)} and run" in refusal and key not in under(local, "data/")
    local.remove(manifest_of(local, 1))
    cli("verify", *at(local, backup), "--repair")
    assert local.get(key) == before[key][: big.nbytes] + bytes(small.nbytes)


@pytest.mark.parametrize(
    ("kind", "step", "harm"),
    [
        ("local", 1, "flip"),
        ("local", 3, "remove"),
        ("s3", 3, "cut"),
        ("gcs", 2, "flip"),
        ("gcs", 3, "remove"),
    ],
)
def test_a_manifest_is_rebuilt_under_its_name(cli, new_location, backup, kind, step, harm):
    location = new_location(kind)
    train(location, backup=backup)
    key, log = manifest_of(location, step), under(location, "log/")
    HARMS[harm](location, key)
    assert "no backup was named" in cli("verify", *at(location), "--repair", "--no-backup", status=1).out
    assert damage(cli("verify", *at(location, backup), "--repair", "--json")) == [(key, [step], True)]
    assert (manifest_of(location, step), under(location, "log/")) == (key, log)
    cli("prune", *at(location))
    cli("verify", *at(location))
    for each in (1, 2, 3):
        assert_loads(location, each)


def test_a_manifest_that_the_backup_lacks_can_be_given_up(cli, local, backup):
    train(local, backup=backup)
    key = manifest_of(local, 2)
    flip(local, key)
    backup.remove(manifest_of(backup, 2))
    assert f"delete {key}" in cli("verify", *at(local, backup), "--repair", status=1).out
    local.remove(key)
    cli("verify", *at(local, backup))


def test_a_live_job_goes_on_after_its_latest_manifest_is_rebuilt(cli, local, backup):
    with job(local, backup) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.wait()
        shared = shared_object(local)
        flip(local, manifest_of(local, 1))
        cli("verify", *at(local, backup), "--repair")
        cli("prune", local.uri)
        assert shared in under(local, "data/")  # the job's next save may be leaning on it already
        ckpt.save(2, state_at(2))
    cli("verify", *at(local, backup))
    assert_loads(local, 2)


def test_a_live_jobs_pruning_does_not_undo_a_repair(cli, local, backup):
    with job(local, backup, keep_last=5) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state_at(step))
            ckpt.wait()
        flip(local, manifest_of(local, 1))
        cli("verify", *at(local, backup), "--repair")
        ckpt.save(3, state_at(3))
    cli("verify", local.uri)


@pytest.mark.parametrize("harm", ["flip", "remove"])
def test_log_damage_is_named_and_its_way_out_works(cli, local, backup, new_location, harm):
    train(local, backup=backup)
    key = under(local, "log/")[1]
    HARMS[harm](local, key)
    result = cli("verify", *at(local, backup), "--repair", "--json", status=1)
    assert damage(result) == [(key, [], False)] and "cloudckpt copy" in result.json["damage"][0]["advice"]
    fresh = new_location("local")
    cli("copy", local.uri, fresh.uri)
    cli("verify", *at(fresh, backup))
    assert steps_in(fresh) == [1, 2, 3]


@pytest.mark.parametrize("moment", ["manifests/0", "data/0"])
def test_a_checkpoint_pruned_meanwhile_is_not_damage(cli, s3, proxy_for, moment):
    train(s3)
    proxy = proxy_for(s3)
    doomed = [manifest_of(s3, 1), min(under(s3, "data/000000000001"), key=lambda key: len(s3.get(key)))]

    def prune_first(exchange):
        for key in doomed:
            s3.remove(key)
        forward(exchange)

    rule = proxy.on("read", next(key for key in doomed if key.startswith(moment)), prune_first)
    cli("verify", *at(proxy.location))
    assert rule.hits == 1


def test_a_flip_on_the_way_is_not_damage(cli, gcs, proxy_for):
    train(gcs)
    proxy = proxy_for(gcs)
    rule = proxy.on("read", "data/0", flip_reply)
    cli("verify", *at(proxy.location))
    assert rule.hits == 1


def test_a_backup_that_is_absent_refused_or_foreign_does_not_pass(cli, local, gcs, proxy_for):
    train(local, [1])
    assert "no run here" in cli("verify", *at(local, gcs), status=1).out
    proxy = proxy_for(gcs)
    proxy.on("*", "", status(403), times=None)
    cli("verify", *at(local, proxy.location), status=4)
    train(gcs, [1])
    assert "different run" in cli("verify", *at(local, gcs), "--repair", status=2).err
