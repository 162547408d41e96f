import json

import pytest
import torch

import cloudckpt
from tests.cli.runs import (
    assert_loads,
    at,
    contents,
    flip,
    job,
    manifest_of,
    options,
    shared_object,
    state_at,
    steps_in,
    train,
    under,
)
from tests.support.fault_proxy import forward, status


@pytest.fixture
def copy(cli):
    def run(source, target, *words, status=0):
        return cli("copy", source.uri, target.uri, *options(src=source, dst=target), *words, status=status)

    return run


@pytest.fixture
def target(new_location):
    return new_location("local")


def written(result):
    return [item["step"] for item in result.json["written"]]


@pytest.mark.parametrize("kinds", [("local", "s3"), ("s3", "gcs"), ("gcs", "local")])
def test_a_copy_is_the_same_run_and_a_second_one_claims_nothing(cli, copy, new_location, kinds):
    source, target = map(new_location, kinds)
    saved = train(source, [5, 2, 3], best_metric="loss", keep_last=9)
    assert written(copy(source, target, "--json")) == [5, 2, 3]
    assert cloudckpt.checkpoints(target.uri, storage_options=target.options) == saved
    assert_loads(target, 2)
    assert "keep_last=9 keep_best=1 best_metric=loss" in cli("prune", *at(target)).out
    cli("verify", *at(source, target))  # it can serve as the backup
    before = contents(target)
    again = copy(source, target, "--json").json
    assert again == {"written": [], "skipped": [{"source": c.id} for c in saved], "failed": []}
    assert contents(target) == before


def test_one_checkpoint_is_copied_only_if_it_is_newer(copy, local, target):
    train(local, best_metric="loss")
    assert written(copy(local, target, "--checkpoint", "best", "--json")) == [2]
    assert "skipped 1 not newer" in copy(local, target, "--checkpoint", 1).out
    assert written(copy(local, target, "--json")) == [3]
    copy(local, target, "--checkpoint", 9, status=3)


def test_an_interrupted_copy_is_picked_up_and_leaves_no_garbage(cli, copy, local, bucket, proxy_for):
    train(local)
    proxy = proxy_for(bucket)
    proxy.on("write", "manifests/", status(403), skip=1, times=None)
    copy(local, proxy.location, status=4)
    assert steps_in(bucket) == [1]
    resumed = copy(local, bucket, "--json").json["written"]
    assert [(item["step"], item["uploaded_bytes"]) for item in resumed] == [(2, 128), (3, 128)]
    assert cli("prune", *at(bucket), "--dry-run", "--json").json["freed_bytes"] == 0


def test_another_run_is_refused_even_with_force(copy, local, target):
    train(local)
    train(target, [1])
    before = contents(target)
    assert "different run" in copy(local, target, "--force", status=2).err
    assert contents(target) == before


def test_a_trainers_run_needs_force_which_fences_its_job(copy, local, target):
    train(local)
    copy(local, target, "--checkpoint", 1)
    with job(target) as ckpt:
        ckpt.save(7, state_at(7))
        copy(local, target, "--checkpoint", 1)
        assert "--force" in copy(local, target, status=2).err
        assert written(copy(local, target, "--force", "--json")) == [3]
        with pytest.raises(cloudckpt.FencedError):
            ckpt.save(8, state_at(8))


def test_a_job_that_starts_during_a_copy_is_not_fenced(copy, s3, target, proxy_for):
    train(s3, [1])
    proxy = proxy_for(s3)
    with job(target) as ckpt:

        def start_job(exchange):
            ckpt.save(7, state_at(7))
            ckpt.wait()
            forward(exchange)

        proxy.on("read", "manifests/0", start_job)
        assert "Another writer" in copy(proxy.location, target, status=4).err
        ckpt.save(8, state_at(8))
    assert steps_in(target) == [7, 8]


def test_damage_is_never_copied(cli, copy, local, target, new_location):
    backup = new_location("local")
    saved = train(local, backup=backup)
    flip(local, manifest_of(local, 2))
    result = copy(local, target, "--json", "--no-backup", status=1)
    assert (written(result), [item["source"] for item in result.json["failed"]]) == ([1, 3], [saved[1].id])
    flip(local, shared_object(local))
    healed = new_location("local")
    assert written(copy(local, healed, "--backup", backup.uri, "--json")) == [1, 2, 3]
    cli("verify", healed.uri)


def old_file(epoch):
    return {"epoch": epoch, "global_step": 10 * epoch, "state_dict": {"module.w": torch.full((2,), epoch)}}


def test_import_takes_the_whole_files_and_names_the_others(cli, location, tmp_path):
    for epoch in (1, 2):
        torch.save(old_file(epoch), tmp_path / f"epoch-{epoch:04d}.pth")
    (tmp_path / "epoch-0003.pth").write_bytes((tmp_path / "epoch-0002.pth").read_bytes()[:300])
    result = cli("import", tmp_path, *at(location), "--json", status=1)
    assert written(result) == [10, 20] and result.json["written"][0]["source"] == "epoch-0001.pth"
    assert [item["source"] for item in result.json["failed"]] == ["epoch-0003.pth"]
    assert result.err.startswith("error: epoch-0003.pth: ")
    assert cloudckpt.load(location.uri, storage_options=location.options)["model"]["w"].tolist() == [2, 2]
    (tmp_path / "epoch-0003.pth").unlink()
    log = under(location, "log/")
    assert "skipped 2" in cli("import", tmp_path, *at(location)).out
    assert under(location, "log/") == log


def test_import_from_a_bucket_into_a_trainers_run_needs_force(cli, s3, local, tmp_path):
    torch.save(old_file(1), tmp_path / "old")
    s3.put("epoch-0001.pth", (tmp_path / "old").read_bytes())
    train(local, [1])
    words = ["import", s3.uri, local.uri, *options(src=s3)]
    assert "--force" in cli(*words, status=2).err
    cli(*words, "--force")
    assert steps_in(local) == [1, 10]


class Custom:
    def __reduce__(self):
        return json.loads, ("5",)


def test_import_runs_code_only_with_trust_pickle(cli, local, target, tmp_path):
    torch.save({**old_file(1), "extra": Custom()}, tmp_path / "old.pt")
    assert "json.loads" in cli("import", tmp_path / "old.pt", local.uri).err
    cli("import", tmp_path / "old.pt", target.uri, "--trust-pickle")
    assert [cloudckpt.load(place.uri).get("extra") for place in (local, target)] == [None, 5]
