"""A dtype that only a newer torch has is named, is not taken for damage, and spoils no other key."""

import re
import shutil
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

import cloudckpt
from cloudckpt._cli import main
from cloudckpt._device.memory import DTYPES
from cloudckpt._format.manifest import ITEM_SIZES
from cloudckpt._tools.importers.importer import import_checkpoints
from cloudckpt.integrations.dcp import StorageReader
from tests.format import v1_values as values
from tests.format import v3_values
from tests.format.mutate import rewrite
from tests.state.support import exact, noise, restore, save


@pytest.fixture(params=v3_values.DTYPES)
def dtype_name(request, monkeypatch):
    """A dtype that torch 2.10 lacks. A newer torch needs the attribute, so only DTYPES loses it."""
    monkeypatch.delitem(DTYPES, request.param, raising=False)
    return request.param


@pytest.fixture
def message(dtype_name):
    return f"{dtype_name}, which torch {re.escape(torch.__version__)} lacks"


def relabel_tensor(manifest, dtype_name):
    """Give a stored tensor of the same item size this dtype, and return the tensor's name."""
    name = f"data/dtypes/{'int32' if ITEM_SIZES[dtype_name] == 4 else 'int8'}"
    manifest["version"], manifest["content"]["tensors"][name][0] = 3, dtype_name
    return name


HOLDERS = {
    "tensor": None,
    "value": lambda node: [1, node],
    "key": lambda node: {"dict": [[node, 1]]},
    "member of a set": lambda node: {"set": [node]},
}


@pytest.fixture(params=HOLDERS)
def newer(request, tmp_path, dtype_name):
    """The stored run. Its last checkpoint has the dtype under "data", and the one before is readable."""

    def replace_data(manifest):
        (pair,) = (pair for pair in manifest["content"]["tree"]["dict"] if pair[0] == "data")
        if make_holder := HOLDERS[request.param]:
            pair[1] = make_holder({"dtype": dtype_name})
        else:
            relabel_tensor(manifest, dtype_name)

    run = shutil.copytree(values.RUN, tmp_path / "run")
    rewrite(run, replace_data)
    return run


def test_latest_names_the_dtype_and_neither_falls_back_nor_changes_the_state(
    newer, message, tmp_path, caplog
):
    with pytest.raises(cloudckpt.ConfigError, match=message + ".*only="):
        cloudckpt.load(newer)
    state = values.blank(tmp_path / "files")
    with pytest.raises(cloudckpt.ConfigError, match=message):
        restore(newer, state)
    assert not state["frozen"].any()
    assert "corrupt" not in caplog.text


def test_all_the_other_keys_load_and_restore(newer, tmp_path):
    expected = values.loaded()
    del expected["data"]
    assert exact(cloudckpt.load(newer, only=expected)) == exact(expected)
    state = restore(newer, values.blank(tmp_path / "files"), only=expected)
    assert exact([state["frozen"], state["sharded"]]) == exact([expected["frozen"], expected["sharded"]])


@pytest.fixture
def two_tensors(run, dtype_name):
    def replace_tree(manifest):
        scales = {"tensor": relabel_tensor(manifest, dtype_name)}
        manifest["content"]["tree"] = {"dict": [["frozen", {"tensor": "frozen"}], ["scales", scales]]}

    rewrite(run, replace_tree)
    return run


def test_a_live_tensor_in_its_place_is_no_mere_mismatch(two_tensors, message):
    with pytest.raises(cloudckpt.ConfigError, match=message):
        restore(two_tensors, {"frozen": values.frozen(), "scales": torch.zeros(2, dtype=torch.uint8)})


def test_a_dtype_that_no_torch_has_is_still_damage(run):
    rewrite(run, lambda manifest: manifest["content"].update(tree={"dict": [["x", {"dtype": "load"}]]}))
    with pytest.raises(cloudckpt.CorruptionError, match="malformed"):
        cloudckpt.load(run, 20)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_loads_the_other_tensors(two_tensors, message):
    with cloudckpt.Checkpointer(two_tensors) as checkpointer:
        state = {"frozen": torch.zeros_like(values.frozen())}
        dcp.load(state, storage_reader=StorageReader(checkpointer))
        assert exact(state["frozen"]) == exact(values.frozen())
        with pytest.raises(dcp.CheckpointException, match=message):
            dcp.load({"scales": torch.zeros(2)}, storage_reader=StorageReader(checkpointer))


def write_pt(path, value, dtype_name):
    """As a newer torch would write it: `value` holds float8_e5m2, which is then renamed."""
    torch.save({"weight": torch.ones(1), "scales": value}, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(b"float8_e5m2\n", f"{dtype_name}\n".encode()))


@pytest.mark.parametrize(
    "value", [torch.empty(4, dtype=torch.float8_e5m2), torch.float8_e5m2], ids=["tensor", "dtype"]
)
def test_an_import_names_the_dtype(value, dtype_name, message, tmp_path, monkeypatch):
    write_pt(tmp_path / "old.pt", value, dtype_name)
    monkeypatch.delattr(torch, dtype_name, raising=False)
    (failure,) = import_checkpoints(tmp_path / "old.pt", tmp_path / "run").failed
    assert re.search(message, failure.cause) and "corrupted" not in failure.cause


@pytest.fixture(params=v3_values.DTYPES)
def tensor(request):
    """Every byte value, in a dtype that this torch has."""
    if not hasattr(torch, request.param):
        pytest.skip(f"torch {torch.__version__} lacks {request.param}")
    return v3_values.make_bits().view(getattr(torch, request.param)).view(8, -1)


def test_a_background_save_and_a_restore_in_place_keep_the_bits(tensor, tmp_path):
    saved = {"plain": tensor, "strided": tensor.t()}
    with cloudckpt.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save_async(1, saved)
    targets = {key: noise(tensor.dtype, *value.shape[::-1]).t() for key, value in saved.items()}
    restore(tmp_path, dict(targets))
    assert exact(targets) == exact(saved)


def test_export_and_import_keep_the_bits(tensor, tmp_path, capsys):
    run, file, name = str(tmp_path / "run"), tmp_path / "out.pt", str(tensor.dtype).removeprefix("torch.")
    save(run, {"x": tensor})
    assert main(["show", run]) == 0 and name in capsys.readouterr().out
    assert main(["export", run, str(file), "--dtype", "float16"]) == 0
    assert exact(torch.load(file)) == exact({"x": tensor})
    assert not import_checkpoints(file, tmp_path / "imported").failed
    assert exact(cloudckpt.load(tmp_path / "imported")["model"]["x"]) == exact(tensor)
    assert main(["export", run, str(tmp_path / "out.safetensors")]) != 0
    assert f"which is {name}. Export to a .pt file" in capsys.readouterr().err


@pytest.mark.skipif(not hasattr(torch, "bcomplex32"), reason="needs bcomplex32")
def test_a_conjugate_view_of_bcomplex32_is_saved_and_restored(tmp_path):
    def make_complex(*parts):
        return torch.tensor(parts, dtype=torch.bfloat16).view(torch.bcomplex32)

    save(tmp_path, {"x": make_complex(1, 2, 3, -4).conj()})
    assert exact(cloudckpt.load(tmp_path)["x"]) == exact(make_complex(1, -2, 3, 4))
    base = make_complex(0, 0, 0, 0)
    restore(tmp_path, {"x": base.conj()})
    assert exact(base) == exact(make_complex(1, 2, 3, -4))


@pytest.mark.skipif(not hasattr(torch, "float8_e5m3fnu"), reason="needs float8_e5m3fnu")
def test_float8_e5m3fnu_is_cast_only_without_strict(tmp_path):
    save(tmp_path, {"x": torch.tensor([0.5, 3.0]).to(torch.float8_e5m3fnu), "y": torch.tensor([0.5, 3.0])})
    state = {"x": torch.zeros(2), "y": torch.zeros(2, dtype=torch.float8_e5m3fnu)}
    with pytest.raises(cloudckpt.MismatchError, match="float8_e5m3fnu"):
        restore(tmp_path, state)
    restore(tmp_path, state, strict=False)
    assert state["x"].tolist() == state["y"].float().tolist() == [0.5, 3.0]
