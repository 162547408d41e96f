"""Every tensor of a source is either in the import or the cause of a failure."""

import functools
import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import cloudckpt
from cloudckpt._tools.importers.importer import import_checkpoints
from tests.legacy import lua, old_files
from tests.legacy.make_torchscript import SCALE, TORCHSCRIPT_DIRECTORY, Scaled, make_source_module
from tests.legacy.old_files import save_epoch

WEIGHTS, HIDDEN = {"w": torch.ones(2)}, torch.tensor([3.0, 1.0, 4.0])


def dumps(value, zipped=True):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return file.getvalue()


def others(tree):
    return [array.tolist() for array in tree["other_tensors"].values()]


@pytest.mark.parametrize("second", ["zip", "pre-zip", "large", "pickle"])
@pytest.mark.parametrize("first", ["zip", "pre-zip", "tar"])
def test_a_file_with_a_second_checkpoint_after_the_first_is_refused(old, refused, first, second):
    path = old_files.save_tar(old / "x.pt", WEIGHTS)
    head = path.read_bytes() if first == "tar" else dumps(WEIGHTS, first == "zip")
    more = torch.ones(100_000) if second == "large" else HIDDEN
    path.write_bytes(head + (pickle.dumps(more) if second == "pickle" else dumps(more, second == "zip")))
    assert "outside its checkpoint" in (cause := refused(path)) or "other data follows" in cause


@pytest.mark.parametrize("zipped", [True, False])
def test_padding_after_a_checkpoint_is_harmless(old, imported, zipped):
    (old / "x.pt").write_bytes(dumps(WEIGHTS, zipped) + bytes(512))
    assert_close(imported(old), {"model": WEIGHTS})


@pytest.mark.parametrize("member", ["archive/data/7", "archive/ema.pt", "notes.txt"])
def test_a_zip_member_that_nothing_refers_to_is_refused_if_it_holds_tensors(old, run, member):
    (old / "x.pt").write_bytes(dumps(WEIGHTS))
    with zipfile.ZipFile(old / "x.pt", "a") as archive:
        archive.writestr(member, HIDDEN.numpy().tobytes())
    failed = import_checkpoints(old, run).failed
    assert [member in failure.cause for failure in failed] == ([] if member == "notes.txt" else [True])


class Table(dict):
    pass


class Averager:
    def __init__(self, shadow):
        self.shadow = shadow

    def __call__(self):
        pass


def with_attribute(holder, value=HIDDEN):
    holder.shadow = value
    return holder


HOLDERS = {
    "attribute of a module": lambda: with_attribute(nn.ReLU(), [HIDDEN]),
    "attribute of a dict": lambda: with_attribute(Table(a=1)),
    "attribute of a parameter": lambda: with_attribute(nn.Parameter(WEIGHTS["w"])),
    "attribute of a tensor": lambda: with_attribute(torch.ones(2)),
    "bfloat16": lambda: with_attribute(nn.ReLU(), HIDDEN.bfloat16()),
    "array": lambda: with_attribute(nn.ReLU(), HIDDEN.numpy()),
    "optimizer without its model": lambda: torch.optim.SGD([nn.Parameter(HIDDEN)]),
}


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_tensor_that_no_state_dict_has_is_kept_aside(old, run, imported, caplog, holder, trust):
    torch.save({"state_dict": WEIGHTS, "holder": HOLDERS[holder]()}, old / "x.pt")
    assert others(imported(old, trust_pickle=trust)) == [HIDDEN.tolist()]
    assert "under other_tensors" in caplog.text


@pytest.mark.parametrize("holder", [Averager(HIDDEN), functools.partial(torch.add, HIDDEN)])
def test_trusted_code_that_is_dropped_leaves_its_tensors(old, imported, holder):
    torch.save({"state_dict": WEIGHTS, "holder": holder}, old / "x.pt")
    assert others(imported(old, trust_pickle=True)) == [HIDDEN.tolist()]


@pytest.mark.parametrize("name", ["scripted.pt", "traced.pt"])
def test_the_plain_attributes_of_a_torchscript_module_are_no_weights(run, imported, name):
    source, target = make_source_module(), Scaled()
    assert SCALE.tolist() in others(imported(TORCHSCRIPT_DIRECTORY / name))
    cloudckpt.Checkpointer(run).restore({"model": target})
    assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_frozen_torchscript_module_has_no_weights_to_import(refused):
    assert "constants" in refused(TORCHSCRIPT_DIRECTORY / "frozen.pt")


def test_torch7_keeps_what_is_no_scratch(old, imported):
    model = lua.module("nn.Normalize", weight=torch.ones(2), mean=HIDDEN, finput=HIDDEN + 1)
    tree = imported(lua.save(old / "x.t7", {"model": model, "hook": lua.Function(8, [HIDDEN + 2])}))
    assert others(tree) == [HIDDEN.tolist(), (HIDDEN + 2).tolist()]


def save_shards(folder, shards):
    for name, tensors in shards.items():
        safetensors.torch.save_file(tensors, folder / name)
    places = {key: name for name, tensors in shards.items() for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("named", ["", "model.safetensors.index.json"])
def test_an_index_joins_its_shards_whatever_their_names(old, run, imported, named):
    shards = {"part-1.safetensors": {"module.a": HIDDEN}, "part-2.safetensors": WEIGHTS}
    save_shards(old, shards)
    assert_close(imported(old / named), {"model": {"module.a": HIDDEN} | WEIGHTS})
    (old / "part-2.safetensors").unlink()
    assert [failure.file for failure in import_checkpoints(old / named, run).failed] == ["model.safetensors"]


def test_an_index_that_was_left_behind_is_passed_over(old, imported):
    save_shards(old, {"gone.safetensors": WEIGHTS})
    (old / "gone.safetensors").rename(old / "model.safetensors")
    assert_close(imported(old), {"model": WEIGHTS})


def test_shards_are_joined_under_every_key_and_may_not_disagree(old, run, imported):
    torch.save({"model": WEIGHTS}, old / "x-00001-of-00002.pt")
    torch.save({"model": {"w": HIDDEN}}, old / "x-00002-of-00002.pt")
    assert "different tensors as model.w" in import_checkpoints(old, run).failed[0].cause
    torch.save({"model": WEIGHTS, "ema": {"w": HIDDEN}}, old / "x-00002-of-00002.pt")
    assert_close(imported(old), {"model": WEIGHTS, "ema": {"w": HIDDEN}})


def test_tensors_in_other_formats_and_in_subfolders_are_named(old, run):
    save_epoch(old, 1)
    for folder in ("deep/er", "logs", ".cache"):
        (old / folder).mkdir(parents=True)
    save_epoch(old / "deep/er", 2), save_epoch(old / ".cache", 3)
    np.savez(old / "ema.npz", w=HIDDEN.numpy()), np.save(old / "logs/losses.npy", HIDDEN.numpy())
    (old / "state.pkl").write_bytes(pickle.dumps(WEIGHTS)), (old / "args.pkl").write_bytes(pickle.dumps({}))
    (old / "epoch-0.pth.gz").write_bytes(b"\x1f\x8b\x08")
    result = import_checkpoints(old, run)
    assert [item.checkpoint.step for item in result.imported] == [10]
    assert sorted(failure.file for failure in result.failed) == [
        "deep/er",
        "ema.npz",
        "epoch-0.pth.gz",
        "state.pkl",
    ]


@pytest.mark.parametrize(
    "content",
    [dumps(WEIGHTS), dumps(WEIGHTS, zipped=False), safetensors.torch.save(WEIGHTS)],
    ids=["zip", "pre-zip", "safetensors"],
)
def test_a_checkpoint_in_a_subfolder_is_known_by_its_content(old, run, content):
    save_epoch(old, 1)
    (old / "earlier").mkdir(), (old / "logs").mkdir()
    for name in "abcde":
        (old / f"earlier/{name}.txt").write_text("4\n")
    (old / "earlier/state.dat").write_bytes(content)
    np.savez(old / "logs/losses.npz", train=HIDDEN.numpy())
    [failure] = import_checkpoints(old, run).failed
    assert failure.file == "earlier" and "state.dat" in failure.cause


def test_a_subfolder_that_cannot_be_listed_is_named(old, run, monkeypatch):
    save_epoch(old, 1)
    (old / "checkpoint-20").mkdir(), (old / "lost+found").mkdir()
    scandir = os.scandir

    def refuse_subfolders(path):  # permissions would not stop root
        if path in [old / "checkpoint-20", old / "lost+found"]:
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse_subfolders)
    [failure] = import_checkpoints(old, run).failed
    assert failure.file == "checkpoint-20" and "Permission denied" in failure.cause


@pytest.mark.parametrize("loops", [False, True])
def test_a_broken_link_that_is_named_like_a_checkpoint_is_reported(old, run, loops):
    save_epoch(old, 1)
    (old / "logs").mkdir()
    checkpoints = ["checkpoint-20", "epoch-9.pth", "logs/best.pt"]
    for name in [*checkpoints, "logs/debug-1.log", "logs/latest-run", ".epoch-10.pth"]:
        (old / name).symlink_to(old / name if loops else "unmounted/disk")
    result = import_checkpoints(old, run)
    assert len(result.imported) == 1
    assert sorted(failure.file for failure in result.failed) == checkpoints
    assert all("link" in failure.cause for failure in result.failed)


def test_a_store_that_cannot_show_subfolders_is_a_warning(old, run, s3, imported, monkeypatch, caplog):
    s3.put("x.pt", dumps(WEIGHTS))
    monkeypatch.delattr("cloudckpt.stores._bucket.BucketStore.walk")
    assert_close(imported(s3.uri, source_storage_options=s3.options), {"model": WEIGHTS})
    assert "subdirectories are not searched" in caplog.text
