import argparse
import builtins
import dataclasses
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import cloudckpt
from cloudckpt._tools.importers.importer import import_checkpoints
from tests.legacy import old_files
from tests.legacy.old_files import network, train

containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "pre-zip"])
WEIGHTS = {"w": torch.arange(6.0).view(2, 3)}


def save(path, value, zipped=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=zipped, **options)
    return path


@containers
@pytest.mark.parametrize("kind", [torch.optim.Adam, lambda p: torch.optim.SGD(p, 0.01, momentum=0.9)])
def test_training_carries_on_exactly_from_an_address_keyed_checkpoint(old, run, zipped, kind):
    model, resumed = network(), network(seed=1)
    optimizer, resumed_optimizer = kind(model.parameters()), kind(resumed.parameters())
    train(model, optimizer, range(3))
    saved, address = optimizer.state_dict(), lambda index: 140_000_000_000_000 - 72 * index
    aged = {
        "state": {
            address(index): {key: int(item) if key == "step" else item for key, item in state.items()}
            for index, state in saved["state"].items()
        },
        "param_groups": [
            {key: item for key, item in group.items() if key not in ("foreach", "fused", "maximize")}
            | {"params": [*map(address, group["params"])]}
            for group in saved["param_groups"]
        ],
    }
    weights = {f"module.{key}": tensor for key, tensor in model.state_dict().items()}
    contents = {"epoch": np.int64(7), "global_step": 3, "state_dict": weights, "optimizer": aged}
    save(old / "epoch-0007.pth", contents | {"best_prec1": torch.tensor(0.5), "loss": np.float32(2)}, zipped)
    import_checkpoints(old, run)

    state = {"model": resumed, "optimizer": resumed_optimizer}
    with cloudckpt.Checkpointer(run) as checkpointer:
        assert checkpointer.restore(state).step == 3
    assert (state["epoch"], state["best_prec1"], state["loss"]) == (7, 0.5, 2)
    assert cloudckpt.load(run)["optimizer"]["param_groups"][0]["params"] == [*range(6)]
    train(model, optimizer, range(3, 6))
    train(resumed, resumed_optimizer, range(3, 6))
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_weights_from_before_batch_norm_had_a_counter_restore_strictly(old, run):
    weights = {key: tensor for key, tensor in network().state_dict().items() if "num_batches" not in key}
    import_checkpoints(save(old / "x.th", weights, zipped=False), run)
    with cloudckpt.Checkpointer(run) as checkpointer:
        checkpointer.restore({"model": (model := network(seed=1))})
    assert_close(model.state_dict(), network().state_dict())


@containers
@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_arrays_and_plain_values_come_back_with_their_types(old, imported, caplog, zipped, protocol):
    base = torch.arange(12.0)
    tensors = {str(dtype): base.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.cfloat, torch.int8)}
    tensors |= {"view": base[2:10].view(2, 4).T, "empty": torch.ones(0, 3), "parameter": nn.Parameter(base)}
    tensors |= {"sparse": torch.eye(3).to_sparse(), "conjugate": (base * 1j).conj()}
    if zipped:  # PyTorch itself cannot read these from the older container
        tensors["new dtype"] = base.to(torch.uint16)
    arrays = [np.arange(6, dtype=">i4"), np.asfortranarray(np.eye(2, 3)), np.array(["é"]), np.zeros((0, 2))]
    plain = [
        *(argparse.Namespace(lr=0.1), pathlib.Path("/a/b"), Counter({30: 1}), deque([1], 5), deque(), {1}),
        *(frozenset([(1, 2)]), OrderedDict(a=1), b"\xff", b"", 1j, 2**70, np.float32(0.1), np.bool_(True)),
        *(torch.Size([1]), torch.float16, torch.device("cuda", 1)),
    ]
    contents = {"tensors": tensors, "arrays": arrays, "plain": plain, "default": defaultdict(list, a=[1])}
    tree = imported(save(old / "x.pt", contents, zipped, pickle_protocol=protocol))
    assert_close(tree["tensors"], tensors, rtol=0, atol=0)
    assert [(a.shape, a.tolist()) for a in tree["arrays"]] == [(a.shape, a.tolist()) for a in arrays]
    assert [(type(value), value) for value in tree["plain"]] == [(type(value), value) for value in plain]
    assert tree["default"] == {"a": [1]}
    assert not caplog.messages


@pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="new in Python 3.15")
@pytest.mark.parametrize("trust", [False, True])
def test_a_frozendict_of_tensors_becomes_a_dict(old, imported, trust):
    torch.save({"scales": builtins.frozendict(first=torch.ones(2)), "step": 3}, old / "last.pt")
    state = imported(old, trust_pickle=trust)
    assert type(state["scales"]) is dict and state["scales"]["first"].tolist() == [1, 1]
    assert set(state) == {"scales", "step"}


@containers
def test_a_whole_pickled_model_and_optimizer_become_state_dicts(old, imported, zipped):
    model = network()
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    train(model, optimizer := torch.optim.Adam(model.parameters()), range(2))
    tree = imported(save(old / "x.pt", {"model": nn.DataParallel(model), "optimizer": optimizer}, zipped))
    assert_close(tree["model"], model.state_dict())
    assert_close(tree["optimizer"]["state"], optimizer.state_dict()["state"])


def test_the_earliest_tar_format_is_read_whatever_its_name(old, imported):
    assert_close(imported(old_files.save_tar(old / "critic.t7", WEIGHTS))["model"], WEIGHTS)


def test_usual_names_become_model_and_optimizer_and_displace_nothing(old, imported):
    optimizer = torch.optim.SGD(network().parameters()).state_dict()
    tree = imported(
        save(old / "x.ckpt", {"model": "vgg", "state_dict": WEIGHTS, "optimizer_states": [optimizer]})
    )
    assert (tree["old_model"], [*tree["model"]], tree["optimizer"]) == ("vgg", ["w"], optimizer)


class Average(nn.Module):
    """An EMA wrapper, all of whose keys start with `module.`."""

    def __init__(self, module):
        super().__init__()
        self.module = module


WRAPPED = {
    "ema": (Average, Average),
    "parallel ema": (lambda net: nn.DataParallel(Average(net)), Average),
    "averaged": (lambda net: AveragedModel(nn.DataParallel(net)), AveragedModel),
    "parallel child": (lambda net: nn.Sequential(nn.DataParallel(net)), nn.Sequential),
}


@pytest.mark.parametrize("kind", WRAPPED)
@pytest.mark.parametrize("key", ["model", "ema"])
def test_a_child_called_module_restores_whether_it_was_real_or_a_wrapper(old, run, kind, key):
    source, target = (wrap(network(seed)) for seed, wrap in enumerate(WRAPPED[kind]))
    import_checkpoints(save(old / "x.pt", {key: source.state_dict()}), run)
    cloudckpt.Checkpointer(run).restore({key: target})
    assert_close([*target.state_dict().values()], [*source.state_dict().values()], rtol=0, atol=0)


@pytest.mark.parametrize("trust", [False, True])
def test_0_d_weights_restore_and_scores_need_no_place(old, run, imported, trust):
    def weights(value):
        scalars = nn.ParameterDict({"t": nn.Parameter(torch.tensor(value))})
        leaf = torch.tensor(value, requires_grad=True)
        return {"log_alpha": nn.Parameter(torch.tensor(value)), "leaf": leaf, "scalars": scalars}

    saved, live = weights(0.1), weights(0.0)
    saved |= {"scalars": saved["scalars"].state_dict(), "loss": saved["leaf"] * 2, "code": Settings(1)}
    tree = imported(save(old / "x.pt", saved), trust_pickle=trust)
    assert_close([tree["log_alpha"], tree["scalars"]], [saved["log_alpha"], saved["scalars"]])
    cloudckpt.Checkpointer(run).restore(state := dict(live))
    assert [live["log_alpha"], live["leaf"], live["scalars"]["t"]] == [torch.tensor(0.1)] * 3
    assert state["loss"] == saved["loss"].item()
    cloudckpt.Checkpointer(run).restore(without := {})
    assert (without["log_alpha"], without["scalars"]) == (tree["leaf"], {"t": tree["leaf"]})
    assert type(without["log_alpha"]) is float
    with pytest.raises(cloudckpt.MismatchError, match="leaf"):
        cloudckpt.Checkpointer(run).restore({"leaf": torch.tensor(0)}, only="leaf")


def test_safetensors_shards_make_one_checkpoint_only_when_all_are_there(old, run, imported):
    safetensors.torch.save_file(
        {"a": torch.ones(2)}, old / "model-00001-of-00002.safetensors", {"step": "40"}
    )
    assert "1 of its 2 shards" in import_checkpoints(old, run).failed[0].cause
    safetensors.torch.save_file({"b": torch.zeros(2)}, old / "model-00002-of-00002.safetensors")
    assert_close(imported(old)["model"], {"a": torch.ones(2), "b": torch.zeros(2)})
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(run)] == [40]


class Toucher:
    """Unpickling it makes a file."""

    def __init__(self, path, payload=None):
        self.path, self.payload = path, payload

    def __reduce__(self):
        return touch, (self.path, self.payload)


def touch(path, payload):
    path.touch()
    return payload


@dataclasses.dataclass
class Settings:
    rate: float


@containers
def test_no_code_runs_without_trust_and_what_is_lost_is_named(old, imported, caplog, zipped):
    contents = {"state_dict": WEIGHTS, "hook": Toucher(old / "ran"), "settings": Settings(0.1)}
    tree = imported(save(old / "x.pt", contents, zipped))
    assert not (old / "ran").exists()
    assert (tree["hook"], tree["settings"]) == (None, {"rate": 0.1})
    assert "hook dropped" in caplog.text
    assert "settings kept as a dict" in caplog.text


@containers
def test_tensors_that_only_code_can_rebuild_need_trust(old, imported, refused, zipped):
    path = save(
        old / "x.pt", {"state_dict": Toucher(old / "ran", WEIGHTS), "settings": Settings(0.1)}, zipped
    )
    assert "--trust-pickle" in refused(path)
    assert not (old / "ran").exists()
    tree = imported(path, trust_pickle=True)
    assert_close(tree["model"], WEIGHTS)
    assert tree["settings"] == {"rate": 0.1}


def test_trusted_code_that_fails_is_named(old, refused):
    path = save(old / "x.pt", Toucher(old / "no" / "folder", WEIGHTS))
    assert "code failed: FileNotFoundError" in refused(path, trust_pickle=True)


def test_an_omegaconf_config_becomes_plain_data(old, imported):
    from omegaconf import OmegaConf

    config = {"model": {"layers": [1, 2]}, "name": None}
    tree = imported(
        save(old / "x.ckpt", {"state_dict": WEIGHTS, "hyper_parameters": OmegaConf.create(config)})
    )
    assert tree["hyper_parameters"] == config


WRITERS = {
    "zip": lambda path, tensors: save(path, tensors),
    "pre-zip": lambda path, tensors: save(path, tensors, zipped=False),
    "tar": old_files.save_tar,
    "safetensors": lambda path, tensors: safetensors.torch.save_file(tensors, path),
    "ocaml": old_files.save_multi,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_truncated_file_is_called_truncated(old, refused, kind):
    WRITERS[kind](old / "x.pt", {"w": torch.ones(10_000)})
    data = (old / "x.pt").read_bytes()
    for length in [*range(300, 6000, 97), 20_000, 40_000]:
        (old / "x.pt").write_bytes(data[:length])
        assert "truncated" in refused(old / "x.pt"), length


def test_a_flipped_bit_in_a_zips_tensor_is_found(old, refused):
    data = bytearray(save(old / "x.pt", {"w": torch.ones(10_000)}).read_bytes())
    data[20_000] ^= 1
    (old / "x.pt").write_bytes(data)
    assert "CRC" in refused(old / "x.pt")


def test_a_zip_saved_without_checksums_is_not_damaged(old, imported):
    torch.serialization.set_crc32_options(False)
    try:
        save(old / "x.pt", WEIGHTS)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_close(imported(old / "x.pt")["model"], WEIGHTS)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x1f\x8b\x08", "compressed"),
        (b"\x80\x04K\x01.", "torch.save did not write"),
        (b"hello", "starts with b'hello'"),
        (b"\x01\0\0\0" + bytes(8), "no tensors"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(old, refused, data, cause):
    (old / "x.pth").write_bytes(data)
    assert cause in refused(old / "x.pth")
