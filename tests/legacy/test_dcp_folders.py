import copy
import dataclasses
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import cloudckpt
from cloudckpt._cli import main
from cloudckpt._tools.importers.importer import import_checkpoints
from cloudckpt.integrations.dcp import StorageReader
from tests.distributed.jobs import assert_same, launch
from tests.legacy.old_files import network, train
from tests.legacy.test_pytorch import Toucher

pytestmark = pytest.mark.filterwarnings("ignore")
PLAIN = {"name": "é", "sizes": [1, 2], "pair": (0.9, None), "raw": b"\0", "groups": [{"a": 1}, {"a": 2}]}
WHOLE = {
    "rows": torch.arange(15.0).view(5, 3),
    "columns": torch.arange(6).view(2, 3).bfloat16(),
    "one row": torch.ones(1, 2),  # the second rank's shard is empty
    "copied": torch.arange(3),
    "empty": torch.ones(0, 2),
}


def job(seed):
    model = network(seed)
    optimizer = torch.optim.Adam(model.parameters())
    return {"model": model, "optim": optimizer, "lr": torch.optim.lr_scheduler.MultiStepLR(optimizer, [4])}


def go_on(objects, steps):
    for step in steps:
        train(objects["model"], objects["optim"], [step])
        objects["lr"].step()


@pytest.mark.parametrize("by_name", [False, True])
def test_training_carries_on_exactly_through_the_checkpointer(old, run, by_name):
    source, resumed = job(0), job(1)
    go_on(source, range(3))
    named = dict(zip(["model", "optim"], get_state_dict(source["model"], source["optim"]), strict=True))
    dcp.save(source | (named if by_name else {}) | {"step": 3}, checkpoint_id=old)
    assert main(["import", str(old), str(run)]) == 0
    assert cloudckpt.Checkpointer(run).restore(resumed).step == 3
    go_on(source, range(3, 6)), go_on(resumed, range(3, 6))
    assert_same(resumed["model"].state_dict(), source["model"].state_dict())


def test_dcp_loads_from_the_import_what_it_loads_from_the_folder(old, run, imported):
    def state(seed):
        model = nn.DataParallel(network(seed))
        tensors = {
            "state_dict": model.state_dict(),
            "list": [torch.rand(2), (torch.rand(1),)],
            "t": torch.rand(()),
        }
        return {"tensors": tensors, "plain": copy.deepcopy(PLAIN) | {"seed": seed}}

    dcp.save(state(0), storage_writer=dcp.FileSystemWriter(old, single_file_per_rank=False))
    assert imported(old)["plain"] == state(0)["plain"]
    dcp.load(loaded := state(1), storage_reader=StorageReader(cloudckpt.Checkpointer(run)))
    assert_same(loaded["tensors"], state(0)["tensors"])
    assert loaded["plain"] == state(0)["plain"]


def sharded(factor):
    mesh = init_device_mesh("cpu", (2,))
    places = {"columns": Shard(1), "copied": Replicate(), "empty": Replicate()}
    return {key: distribute_tensor(t * factor, mesh, [places.get(key, Shard(0))]) for key, t in WHOLE.items()}


def save_and_load_on_two_ranks(rank, folder, run):
    dcp.save({"app": sharded(1), f"rank{rank}": torch.tensor(rank)}, checkpoint_id=folder / "step-7")
    dcp.save({"app": sharded(1)}, checkpoint_id=folder / "alone", use_collectives=False)
    if rank == 0:
        assert not import_checkpoints(folder / "step-7", run).failed
    torch.distributed.barrier()
    through_dcp, direct = sharded(0), sharded(0)
    dcp.load({"app": through_dcp}, storage_reader=StorageReader(cloudckpt.Checkpointer(run)))
    cloudckpt.Checkpointer(run).restore({"app": direct}, only="app")
    for state in (through_dcp, direct):
        assert_same({key: tensor.full_tensor() for key, tensor in state.items()}, WHOLE)


@pytest.fixture(scope="module")
def of_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    launch(2, save_and_load_on_two_ranks, folder, folder / "run")
    return folder


def test_the_shards_of_two_ranks_are_joined(of_two_ranks):
    assert_same(
        cloudckpt.load(of_two_ranks / "run", 7),
        {"app": WHOLE, "rank0": torch.tensor(0), "rank1": torch.tensor(1)},
    )


def test_ranks_that_saved_without_collectives_are_joined_only_if_all_are_there(
    of_two_ranks, old, run, imported
):
    shutil.copytree(of_two_ranks / "alone", old, dirs_exist_ok=True)
    assert_same(imported(old), {"app": WHOLE})
    (old / "__1.metadata").unlink(), (old / "__1_0.distcp").unlink()
    assert "do not make up the whole" in import_checkpoints(old, run).failed[0].cause


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def move_shard(offset):
    def edit(metadata):
        index = next(i for i in metadata.storage_data if i.fqn == "app.rows" and i.offset[0])
        metadata.storage_data[dataclasses.replace(index, offset=(offset, 0))] = metadata.storage_data.pop(
            index
        )

    return lambda folder: edit_metadata(folder, edit)


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / ".metadata").unlink(), "has no .metadata"),
        (lambda folder: (folder / "__1_0.distcp").unlink(), "__1_0.distcp is missing"),
        (cut(".metadata"), ".metadata is truncated"),
        (cut("__1_0.distcp"), "truncated"),
        (move_shard(2), "do not make up the whole"),
        (move_shard(4), "does not fit"),
    ],
)
def test_a_folder_that_is_not_whole_is_refused(of_two_ranks, old, refused, damage, cause):
    damage(folder := shutil.copytree(of_two_ranks / "step-7", old / "step-7"))
    assert cause in refused(folder)


def test_compressed_items_are_refused(old, refused):
    def compress(metadata):
        for place in metadata.storage_data.values():
            place.transform_descriptors = ["stream.zstd/1"]

    dcp.save(WHOLE, checkpoint_id=old)
    edit_metadata(old, compress)
    assert "encoded with ['stream.zstd/1']" in refused(old)


def test_items_in_safetensors_form_are_refused(old, refused):
    form = dcp.filesystem.SerializationFormat.SAFETENSORS
    dcp.save({"w": torch.ones(3)}, storage_writer=dcp.FileSystemWriter(old, serialization_format=form))
    assert "safetensors form" in refused(old)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_one_file_of_a_folder_is_refused(of_two_ranks, refused, name):
    assert "Import the directory" in refused(of_two_ranks / "step-7" / name)


def test_data_of_an_earlier_save_to_the_folder_is_named(of_two_ranks, old, run):
    shutil.copytree(of_two_ranks / "step-7", old, dirs_exist_ok=True)
    dcp.save(WHOLE, checkpoint_id=old)
    assert [failure.file for failure in import_checkpoints(old, run).failed] == ["old/__1_0.distcp"]
    assert_same(cloudckpt.load(run), WHOLE)


def test_no_code_runs_from_the_metadata_or_an_item(old, imported, caplog, tmp_path):
    dcp.save({"w": torch.ones(2), "hook": Toucher(tmp_path / "ran")}, checkpoint_id=old)
    edit_metadata(old, lambda metadata: setattr(metadata, "storage_meta", Toucher(tmp_path / "ran")))
    assert imported(old)["hook"] is None
    assert "hook dropped" in caplog.text
    assert not (tmp_path / "ran").exists()


def test_each_subfolder_is_a_checkpoint_with_the_files_beside_it(old, run, location):
    for name, step in {"step-9": 9, "10": 10, "newest": 11, "step-12": 12}.items():
        dcp.save({"app": {"w": torch.full((2,), step), "step": torch.tensor(step)}}, checkpoint_id=old / name)
    (old / "step-12/.metadata").unlink()
    torch.save({"note": "kept"}, old / "10/meta.pt")
    for path in filter(lambda path: path.is_file(), old.rglob("*")):
        location.put(str(path.relative_to(old)), path.read_bytes())
    result = import_checkpoints(location.uri, run, source_storage_options=location.options)
    assert [(item.file, item.checkpoint.step) for item in result.imported] == [
        ("step-9", 9),
        ("10", 10),
        ("newest", 11),
    ]
    assert [failure.file for failure in result.failed] == ["step-12"]
    assert cloudckpt.load(run, 10)["meta.pt"] == {"note": "kept"}
    assert cloudckpt.load(run)["app"]["w"].tolist() == [11, 11]
