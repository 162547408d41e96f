"""The stored runs of version 2 open for ever, and another reader finds the same in them."""

import random
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch

import cloudckpt
from cloudckpt._cli import main
from tests.format import reader
from tests.format import v2_values as values
from tests.format.test_version_1 import make_torch
from tests.format.v2_values import STORED, small
from tests.state.records import whole
from tests.state.support import exact

TAG = "v1.0-rc_1"
STEPS = {
    "features": [10, 20, 11, 30, 12, 13, 40],
    "overtaken": [10, 20, 15],
    "adopted": [10, 20, 15, 16, 17, 18],
    "upgraded": [10, 20, 30],
}


@pytest.fixture
def copy(tmp_path):
    def locations(name):
        folder = shutil.copytree(STORED / name, tmp_path / name)
        return folder / "primary", folder / "backup"

    return locations


@pytest.fixture(params=["primary and backup", "primary alone", "backup alone"])
def features(request, copy):
    """The arguments that name the run. Each location has parts of its own, and only the backup an index."""
    primary, backup = copy("features")
    if request.param == "backup alone":
        shutil.rmtree(primary)
    return {"uri": primary, "backup": None if request.param == "primary alone" else backup}


def steps(uri, backup=None):
    return [checkpoint.step for checkpoint in cloudckpt.checkpoints(uri, backup=backup)]


def read_independently(run, which):
    checkpoint = reader.Checkpoint(*run.copies[run.find(which)["id"]], make_torch)
    return checkpoint.value(checkpoint.content["tree"])


def check_plain(state):
    """Of the last checkpoint of `features`, bar its records, and with no class of the script's."""
    assert list(state) == list(values.blank("unused"))
    assert whole(state["standard"]) == whole(values.standard())
    assert exact(state["quantized"]) == exact(
        {
            "class": "tests.format.v2_values.Quantized",
            "dtype": torch.float32,
            "shape": (2, 3),
            "tensors": {"codes": values.codes()},
            "context": {"scale": 0.25},
        }
    )
    assert exact(dict(state["model"])) == exact(dict(values.weights()))
    momenta = {index: {"momentum_buffer": values.gradient(name)} for index, name in enumerate("abcd")}
    assert exact(state["zero"]["state"]) == exact(momenta)
    assert exact(state["wrapper"]["state"]) == exact({0: {"basis": values.column_major()}})
    assert exact(state["wrapper"]["wrapped_optimizers"]["base"]["state"]) == exact({1: momenta[1]})
    assert exact(state["sharded"]) == exact(values.sharded())
    assert exact(state["own"]) == exact([values.own(rank) for rank in range(values.RANKS)])
    assert state["own files"] == [values.own_files(rank) for rank in range(values.RANKS)]


def test_it_lists_its_checkpoints_with_their_marks():
    listed = cloudckpt.checkpoints(STORED / "features/primary", backup=STORED / "features/backup")
    assert [(c.step, c.metrics, c.tags, c.finite, c.final) for c in listed] == [
        (10, {"score": 0.25, "norm": float("inf")}, (), True, False),
        (20, {"score": 0.75}, (), True, False),
        (11, {"score": 0.5, "bleu": float("-inf")}, (TAG,), True, False),
        (30, {}, (), False, False),
        (12, {"score": 0.125}, (), True, False),
        (13, {"score": 0.125}, (), True, False),
        (40, {"score": 1.0}, (), True, True),
    ]
    assert all(checkpoint.metadata == values.METADATA for checkpoint in listed)


def test_its_launches_are_told():
    status = cloudckpt.status(STORED / "features/primary", backup=STORED / "features/backup")
    assert [(launch.host, launch.ranks) for launch in status.launches] == [
        (values.HOST, ranks) for ranks in (1, 1, 1, values.RANKS)
    ]


def test_it_loads_with_exactly_the_expected_values(features):
    loaded = cloudckpt.load(**features)
    check_plain(loaded)
    known = {"factory": defaultdict(list, {2: [2]}), "custom": values.Interval(2, 5)}  # built in, registered
    assert whole(loaded["records"]) == whole(values.plain_records() | known)
    assert exact(cloudckpt.load(**features, which=f"tag:{TAG}")) == exact(small(11))
    with pytest.raises(cloudckpt.NotFoundError):
        cloudckpt.load(**features, which="tag:gone")


def test_it_restores_with_exactly_the_expected_values(features, tmp_path):
    state = values.blank(tmp_path / "files")
    with cloudckpt.Checkpointer(**features) as checkpointer:
        assert checkpointer.restore(state).step == 40
    seed = values.seed_of(0)
    assert random.random() == random.Random(seed).random()
    assert np.random.rand() == np.random.RandomState(seed).rand()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(seed))

    assert whole(state["standard"]) == whole(values.standard())
    assert whole(state["records"]) == whole(values.records())
    assert (exact(state["quantized"].codes), state["quantized"].scale) == (exact(values.codes()), 0.25)
    model, wrapper = state["model"], state["wrapper"]
    assert exact(dict(model.state_dict())) == exact(dict(values.weights()))
    for name, parameter in model.items():
        assert exact(state["zero"].state[parameter]) == exact({"momentum_buffer": values.gradient(name)})
    basis = wrapper.state[model["a"]]["basis"]
    assert (exact(basis), basis.stride()) == (exact(values.column_major()), (1, 3))
    assert exact(wrapper.base.state[model["b"]]) == exact({"momentum_buffer": values.gradient("b")})
    assert exact(state["sharded"]) == exact(values.sharded())
    assert exact(state["own"].value) == exact(values.own(0))
    assert {file.name: file.read_bytes() for file in (tmp_path / "files").iterdir()} == values.own_files(0)


def test_a_job_goes_on_and_prunes_by_the_stored_marks(copy, tmp_path, verify):
    primary, backup = copy("features")
    state = values.blank(tmp_path / "files")
    rules = {"keep_last": 1, "best_metric": "score", "best_mode": "max"}
    with cloudckpt.Checkpointer(primary, backup=backup, **rules) as checkpointer:
        checkpointer.restore(state)
        checkpointer.save(50, state, metrics={"score": 0.875})  # only a late metric beats that
    assert steps(primary) == steps(backup) == [10, 11, 40, 50]  # marked best, tagged, best and final, last
    assert len(cloudckpt.load(primary, "best")["own"]) == values.RANKS
    check_plain(cloudckpt.load(primary, 40))
    assert whole(cloudckpt.load(backup)["standard"]) == whole(values.standard())
    assert verify(primary) == verify(backup) == 0


def test_a_condemned_copy_is_deleted_whatever_the_rules(copy):
    primary, _ = copy("features")
    assert steps(primary) == [10, 11, 12, 13, 40]
    with cloudckpt.Checkpointer(primary, keep_last=9) as checkpointer:
        checkpointer.save(50, small(50))
    assert steps(primary) == [10, 11, 13, 40, 50]


@pytest.mark.parametrize("name", STEPS)
def test_it_passes_verify(name, copy, verify):
    primary, backup = copy(name)
    assert verify(primary) == verify(backup) == verify(primary, "--backup", backup) == 0


@pytest.mark.parametrize(("name", "kept"), [("overtaken", [16]), ("adopted", [19]), ("upgraded", [10, 31])])
def test_a_job_goes_on_from_the_latest_of_both_locations(name, kept, copy, verify, caplog):
    primary, backup = copy(name)
    assert steps(primary, backup) == STEPS[name]
    for step in STEPS[name]:
        assert exact(cloudckpt.load(primary, step, backup=backup)["weight"]) == exact(small(step)["weight"])
    state, latest = small(0) | {"lr": 0.25}, STEPS[name][-1]
    with cloudckpt.Checkpointer(primary, backup=backup, keep_last=1) as checkpointer:
        assert checkpointer.restore(state, strict=False).step == latest
        checkpointer.save(latest + 1, state)
    assert "state['lr'] was 0.5 and is now 0.25" in caplog.text
    assert steps(primary) == steps(backup) == kept
    assert exact(cloudckpt.load(backup)["weight"]) == exact(small(latest)["weight"])
    assert verify(primary, "--backup", backup) == 0


@pytest.mark.parametrize("location", ["primary", "backup"])
def test_the_upgraded_run_holds_both_versions_and_shares_data_between_them(location):
    run = STORED / "upgraded" / location
    assert [record["version"] for record in reader.log(run)] == [1, 1, 1, 2, 2]
    _, old, new = reader.commits(run)
    assert reader.needs(run, old) & reader.needs(run, new)
    assert exact(cloudckpt.load(run)["same"]) == exact(small(20)["weight"])


def test_a_stopped_run_stays_stopped(copy):
    primary, _ = copy("stopped")
    with cloudckpt.Checkpointer(primary) as checkpointer:
        assert list(checkpointer.loop(small(0), 10)) == []


def test_a_job_goes_on_from_a_claim_over_a_damaged_log_and_reuses_no_data(tmp_path):
    run = shutil.copytree(STORED.with_name("v2_damaged"), tmp_path / "run")
    assert steps(run) == [10, 20, 30]
    for step in steps(run):
        assert exact(cloudckpt.load(run, step)) == exact(small(step))
    state = small(0)
    with cloudckpt.Checkpointer(run, keep_last=1) as checkpointer:
        next(checkpointer.loop(state))  # another launch that ends before it saves
    assert main(["prune", str(run), "--keep-last", "1"]) == main(["verify", str(run)]) == 1
    assert steps(run) == [10, 20, 30]
    with cloudckpt.Checkpointer(run, keep_last=1) as checkpointer:
        assert checkpointer.restore(state).step == 30
        uploaded = [checkpointer.save(step, state).uploaded_bytes for step in (40, 50)]
    assert uploaded == [state["weight"].nbytes, 0]
    assert steps(run) == [50]
    assert exact(cloudckpt.load(run)) == exact(small(30))


def test_a_half_deleted_run_is_refused_until_it_is_gone(copy):
    primary, _ = copy("half_deleted")
    with pytest.raises(ValueError, match="being deleted"):
        reader.Run(primary)
    with pytest.raises(cloudckpt.CheckpointError, match="cloudckpt rm"):
        cloudckpt.load(primary)
    cloudckpt.remove(primary)
    assert not [path for path in primary.rglob("*") if path.is_file()]


def test_another_reader_finds_the_same_values(features):
    run = reader.Run(features["uri"], features["backup"])
    state = read_independently(run, "latest")
    check_plain(state)
    assert whole(state["records"]) == whole(values.plain_records())
    checkpoint = reader.Checkpoint(*run.copies[run.find("latest")["id"]])
    assert [checkpoint.value(rank["rng"])["python"] for rank in checkpoint.content["ranks"]] == [
        random.Random(values.seed_of(rank)).getstate() for rank in range(values.RANKS)
    ]


@pytest.mark.parametrize(
    ("primary", "backup"),
    [
        *((f"v2/{name}/primary", f"v2/{name}/backup") for name in STEPS),
        *((f"v2/{name}/backup", None) for name in STEPS),
        ("v1_stale/disk", "v1_stale/backup"),
    ],
)
def test_another_reader_finds_the_same_checkpoints_under_the_same_names(primary, backup):
    primary, backup = STORED.parent / primary, backup and STORED.parent / backup
    run = reader.Run(primary, backup)
    assert [(s["id"], s["metrics"], tuple(s["tags"]), s.get("metadata", {})) for s in run.summaries] == [
        (c.id, c.metrics, c.tags, c.metadata) for c in cloudckpt.checkpoints(primary, backup=backup)
    ]
    names = ["latest", "best", "final", "finite", f"tag:{TAG}", "tag:old", "tag:gone"]
    for which in [*names, *(summary["step"] for summary in run.summaries)]:
        if run.find(which) is None:
            with pytest.raises(cloudckpt.NotFoundError):
                cloudckpt.load(primary, which, backup=backup)
        else:
            key, value = next(iter(read_independently(run, which).items()))
            assert whole(cloudckpt.load(primary, which, backup=backup)[key]) == whole(value)


def test_the_index_repeats_what_the_other_objects_say(copy):
    _, run = copy("features")
    said = {commit["manifest"]: (commit, reader.needs(run, commit)) for commit in reader.commits(run)}
    for mark in reader.marks(run, "metrics"):
        said[f"marks/{mark['path'].name}"] = reader.unseal(mark["path"])["metrics"]
    index = reader.index(run)
    assert {key.partition("/")[0] for key in index} == {"manifests", "marks"}
    assert index == {key: said[key] for key in index} != said

    listed = cloudckpt.checkpoints(run)
    shutil.rmtree(run / "index")
    assert cloudckpt.checkpoints(run) == listed
