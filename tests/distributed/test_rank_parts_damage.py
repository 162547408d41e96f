"""Damage to the ranks' parts of a manifest is found, read around and repaired."""

import json
from pathlib import Path
from unittest import mock

import pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import cloudckpt
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.maintenance.garbage_collection import GarbageCollector
from cloudckpt._repository.runtime import Runtime
from cloudckpt.stores._retry import RetryingStore
from tests.distributed.jobs import assert_same, launch
from tests.distributed.rank_parts import (
    expected,
    manifest,
    part,
    part_keys,
    restore,
    state_of,
)
from tests.format import reader
from tests.format.mutate import rewrite, rewrite_part


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_damage_to_parts_and_their_data_is_found_healed_and_repaired(places, harm, cli, caplog):
    run, backup = places
    data = next(data["key"] for data in part(run, 3)["objects"] if data["size"] > 1000)
    harmed = [(run, data), (run, part_keys(run)[1]), (run, part_keys(run)[2]), (backup, part_keys(backup)[0])]
    for place, key in harmed:
        harm(place / key)
    with pytest.raises(cloudckpt.CorruptionError, match="missing or changed"):
        cloudckpt.load(run, 2)
    assert_same(cloudckpt.load(run, 2, backup=backup), expected(2))
    assert f"Corruption in {run / harmed[1][1]} was read from {backup}" in caplog.text

    found = cli("verify", run, "--backup", backup, "--json", status=1).json["damage"]
    assert {(Path(damage["uri"]), damage["key"]) for damage in found} == set(harmed)
    cli("verify", run, "--backup", backup, "--repair")
    for place in places:
        cli("prune", place, "--keep-last", 1)
        cli("verify", place)
        assert_same(cloudckpt.load(place, 2), expected(2))


@pytest.mark.parametrize("step", [1, 2])
def test_a_collector_beside_the_repair_of_a_part_takes_none_of_its_new_data(places, step, cli):
    run, backup = places
    flip(run / reader.unseal(sorted(run.glob("manifests/*"))[step - 1])["parts"][1][0])
    plans, upload = [], RetryingStore.upload

    def plan_and_upload(store, *arguments, **options):
        collector = GarbageCollector(Location(store, cloudckpt.Tuning(), Runtime()))
        plans.append((collector, collector.plan_deletions()))
        return upload(store, *arguments, **options)

    with mock.patch.object(RetryingStore, "upload", plan_and_upload):
        cli("verify", run, "--backup", backup, "--repair")
    assert len(plans) > 2
    for collector, plan in plans:
        collector.execute_plan(plan)
    assert_same(cloudckpt.load(run, step), expected(step))


def test_the_repair_of_a_part_that_is_cut_off_can_be_made_again(places, cli):
    run, backup = places
    flip(run / part_keys(run)[1])
    upload = RetryingStore.upload

    def only_manifests(store, key, *arguments, **options):
        if key.startswith("data/"):
            raise cloudckpt.StorageError("cut off")
        return upload(store, key, *arguments, **options)

    with mock.patch.object(RetryingStore, "upload", only_manifests):
        assert "cut off" in cli("verify", run, "--backup", backup, "--repair", status=4).err
    assert_same(cloudckpt.load(run, 2, backup=backup), expected(2))
    cli("verify", run, "--backup", backup, "--repair")
    cli("prune", run, "--keep-last", 1)
    assert_same(cloudckpt.load(run, 2), expected(2))


def test_a_part_is_left_as_it_is_if_the_other_copy_lacks_its_data(places, cli):
    run, backup = places
    flip(run / part_keys(run)[1])
    for data in part(backup, 1)["objects"]:
        (backup / data["key"]).unlink()
    before = manifest(run)
    cli("verify", run, "--backup", backup, "--repair", status=1)
    assert manifest(run) == before


@pytest.mark.parametrize("lost", ["part", "manifest"])
def test_a_repair_keeps_what_a_live_job_may_reuse_though_an_earlier_part_is_damaged_too(places, lost, cli):
    run, backup = places
    reusable = {run / key for key in manifest(run)["parts"][1][3]}
    flip(run / reader.unseal(min(run.glob("manifests/*")))["parts"][1][0])
    flip(run / part_keys(run)[1] if lost == "part" else max(run.glob("manifests/*")))
    cli("verify", run, "--backup", backup, "--repair")
    cli("prune", run, "--keep-last", 1)
    assert reusable <= set(run.glob("data/*"))
    cli("verify", run)


def test_a_lost_manifest_is_rebuilt_with_its_parts(places, cli):
    run, backup = places
    flip(max(run.glob("manifests/*")))
    cli("verify", run, "--backup", backup, "--repair")
    cli("verify", run)
    assert_same(cloudckpt.load(run, 2), expected(2))


def reshard_and_go_on(rank, run, backup):
    mesh, layout = (
        init_device_mesh("cpu", (3,)),
        {"rows": [Shard(1)], "hybrid": [Shard(1)], "whole": [Shard(0)]},
    )
    steps = [restore(rank, mesh, layout, place)[0] for place in (backup, run)]
    steps.append(restore(rank, mesh, layout, run, backup=backup)[0])
    with cloudckpt.Checkpointer(run, resume="none", keep_last=1) as ckpt:
        ckpt.save(3, state_of(rank, mesh, layout, 3))
    return [*steps, restore(rank, mesh, layout, run)[0]]


def test_three_ranks_reshard_and_agree_on_a_fallback_from_a_damaged_part(places, cli):
    run, backup = places
    flip(run / part_keys(run)[2])
    assert launch(3, reshard_and_go_on, run, backup) == [[2, 1, 2, 3]] * 3
    cli("verify", run)


def shard_of(name, change):
    return lambda part: change(part["tensors"][name][2][0])


def moved(*offset):
    return shard_of("rows", lambda shard: shard.__setitem__(0, offset))


MALFORMED = {
    "an object of another run": (lambda p: p["objects"][0].update(key="../data/x"), "not a data object"),
    "a chunk in no object": (lambda p: p.update(objects=[]), "in no object"),
    "a shard outside its tensor": (moved(6, 3), "not covered"),
    "a shard of fewer dimensions": (moved(0), "not covered"),
    "shards that overlap": (moved(0, 2), "not covered"),
    "shards that disagree": (moved(0, 0), "differs between two rank manifests"),
    "a missing shard": (lambda p: p["tensors"].pop("rows"), "not covered"),
    "another dtype": (lambda p: p["tensors"]["rows"].__setitem__(0, "int32"), "another in the manifest"),
    "a tensor of the manifest": (
        lambda p: p["tensors"].update(whole=p["tensors"]["own@1"]),
        "another in the",
    ),
    "a tensor of another rank": (
        lambda p: p["tensors"].update({"own@0": p["tensors"]["own@1"]}),
        "two ranks",
    ),
    "deep JSON": (lambda p: p["rank"].update(rng=json.loads("[" * 300 + "]" * 300)), "nested more than"),
    "no rank": (lambda p: p.pop("rank"), "malformed"),
}


@pytest.mark.parametrize(("change", "reason"), MALFORMED.values(), ids=list(MALFORMED))
def test_a_malformed_part_is_damage(places, change, reason, cli):
    rewrite_part(places[0], 1, change)
    with pytest.raises(cloudckpt.CorruptionError, match=reason):
        cloudckpt.load(places[0], 2)
    assert reason in cli("verify", places[0], status=1).out


@pytest.mark.parametrize(
    ("index", "value", "reason"),
    [(0, "../other", "not a data object"), (1, 2**40, "268435456"), (3, {"log/x": 1}, "not a data object")],
)
def test_a_malformed_entry_of_a_part_is_damage(places, index, value, reason):
    rewrite(places[0], lambda manifest: manifest["parts"][0].__setitem__(index, value))
    with pytest.raises(cloudckpt.CorruptionError, match=reason):
        cloudckpt.load(places[0], 2)


def test_verify_notices_data_that_pruning_would_not_know_of(places, cli):
    rewrite(places[0], lambda manifest: manifest["parts"][0][3].popitem())
    assert "does not name all the data" in cli("verify", places[0], status=1).out
