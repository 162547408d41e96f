"""The stored run of version 3 opens on every supported Python, and older runs are continued in place."""

import builtins
import shutil
from collections import defaultdict

import pytest
import torch

import cloudckpt
from tests.format import reader
from tests.format import v3_values as values
from tests.format.mutate import rewrite
from tests.format.v2_values import STORED
from tests.state.support import exact, restore, save

frozendict = getattr(builtins, "frozendict", None)


def make_expected_mappings():
    if frozendict:
        return values.make_mappings(frozendict, frozendict)
    return values.make_mappings(dict, lambda items: frozenset(items.items()))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(values.RUN, tmp_path / "stored")


def list_versions(run, pattern):
    return [reader.unseal(path)["version"] for path in sorted(run.glob(pattern))]


def test_frozendicts_load_and_restore_as_documented_for_this_python(stored):
    expected = make_expected_mappings()
    assert exact(cloudckpt.load(stored, only=expected)) == exact(expected)
    assert exact(restore(stored, dict.fromkeys(expected), only=expected)) == exact(expected)


def test_a_frozendict_restores_into_the_tensors_of_a_dict(stored):
    weight = torch.zeros(3)
    state = restore(stored, {"config": {"width": 0, "inner": {"weight": weight}}}, only="config")
    assert weight.tolist() == [0, 1, 2] and state["config"]["width"] == 3


def test_a_frozendict_factory_and_an_unknown_sentinel_load(stored):
    loaded = cloudckpt.load(stored, only=["factory", "marker"])
    assert type(loaded["factory"]) is defaultdict and type(loaded["factory"]["new"]) is (frozendict or dict)
    assert loaded["marker"] == "__main__.UNSET"


def test_a_frozendict_key_never_displaces_a_frozenset_key(stored):
    keys = [{"frozendict": []}, {"frozenset": []}]
    tree = {"dict": [["mapping", {"dict": [[keys[0], 1], [keys[1], 2]]}], ["set", {"set": keys}]]}
    rewrite(stored, lambda manifest: manifest["content"].update(tree=tree))
    loaded = cloudckpt.load(stored)
    assert list(loaded["mapping"].values()) == [1, 2] and len(loaded["set"]) == 2


@pytest.mark.parametrize("name", values.DTYPES)
def test_a_new_dtype_keeps_its_bits_or_is_named(stored, name):
    if hasattr(torch, name):
        expected = values.make_bits().view(getattr(torch, name))
        assert exact(cloudckpt.load(stored, only=name)[name]) == exact(expected)
    else:
        with pytest.raises(cloudckpt.ConfigError, match=name):
            cloudckpt.load(stored, only=name)


def test_another_reader_finds_the_same_in_it(stored):
    checkpoint = reader.Checkpoint(stored, reader.commits(stored)[-1])
    state = checkpoint.value(checkpoint.content["tree"])
    kind = frozendict or reader.FrozenDict
    assert type(state["config"]) is kind and state["config"]["width"] == 3
    assert state["keys"] == values.make_mappings(kind, kind)["keys"]
    for name, length in zip(values.DTYPES, (64, 256), strict=True):
        assert state[name] == ("tensor", name, [length], bytes(range(256)))


def test_a_folder_has_its_modes_and_symlinks(tmp_path):
    run = shutil.copytree(values.RUN.with_name("v3_folder"), tmp_path / "run")
    restore(run, {"files": cloudckpt.Folder(root := tmp_path / "files")})
    modes = [(root / name).stat().st_mode & 0o777 for name in (".", "private", "private/run.sh")]
    assert modes == [0o700, 0o700, 0o500] and str((root / "latest").readlink()) == "private"
    checkpoint = reader.Checkpoint(run, reader.commits(run)[-1])
    expected = {"files": {"latest/run.sh": b"true", "private/run.sh": b"true"}}
    assert checkpoint.value(checkpoint.content["tree"]) == cloudckpt.load(run) == expected


def test_a_run_of_version_2_is_continued_in_place(tmp_path):
    run = shutil.copytree(STORED / "upgraded" / "primary", tmp_path / "run")
    before, versions = cloudckpt.load(run), list_versions(run, "log/*")
    save(run, {"new": 1}, step=40)
    assert list_versions(run, "log/*") == [*versions, 3, 3]  # the claim and the commit
    assert exact(cloudckpt.load(run, 30)) == exact(before) and cloudckpt.load(run) == {"new": 1}


def test_marks_stay_readable_for_a_job_that_writes_version_2(tmp_path):
    run = shutil.copytree(STORED / "upgraded" / "primary", tmp_path / "run")
    cloudckpt.tag(run, 30, "kept")
    assert set(list_versions(run, "marks/*.json")) == {2}
    assert max(list_versions(run, "log/*")) == 2


def test_an_accumulation_has_its_gradients_and_its_initial_structure(tmp_path):
    run = shutil.copytree(values.RUN.with_name("v3_accumulation"), tmp_path / "run")
    weight = torch.nn.Parameter(torch.zeros(2))
    state = {"weight": weight, "optimizer": torch.optim.SGD([weight]), "losses": torch.zeros(0), "rate": 0.5}
    restore(run, state)
    assert (weight.grad.tolist(), state["losses"].tolist()) == ([2, 3], [4])
    checkpoint = reader.Checkpoint(run, reader.commits(run)[-1])
    (entry,) = checkpoint.value(checkpoint.content["ranks"][0]["gradients"])
    assert entry["data"] == ("tensor", "float32", [2], weight.grad.numpy().tobytes())


def test_stored_mid_step_checkpoint_is_loaded_but_not_resumed(tmp_path):
    run = shutil.copytree(values.RUN.with_name("v3_break"), tmp_path / "run")
    assert cloudckpt.load(run)["weight"] == 1
    assert cloudckpt.Checkpointer(run).restore({"weight": torch.nn.Parameter(torch.ones(1))}).step == 2


def test_a_stored_link_names_the_backup_of_the_original_run(tmp_path, caplog):
    run = shutil.copytree(values.RUN.with_name("v3_link"), tmp_path / "run")
    assert cloudckpt.status(run).backup_lag is None
    assert "s3://bucket/run" in caplog.text and "belongs to /mnt/disk/run" in caplog.text
