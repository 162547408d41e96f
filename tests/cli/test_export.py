import dataclasses
import enum
import os
import resource

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from tests.cli.runs import at, flip, job, shared_object, state_at, train


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    return model


def save(place, state):
    with job(place) as ckpt:
        ckpt.save(1, state)


@pytest.fixture
def trained(local):
    model = tied_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=np.float64(0.1))
    model(torch.arange(5)).sum().backward()
    optimizer.step()
    save(local, {"model": model, "optimizer": optimizer})
    return model, optimizer


def test_a_chosen_checkpoint_is_exported_whole(cli, location, tmp_path):
    train(location)
    out = tmp_path / "out.pt"
    result = cli("export", *at(location), out, "--checkpoint", 2, "--json").json
    assert (result["checkpoint"]["step"], result["file"], result["size"]) == (2, str(out), out.stat().st_size)
    torch.testing.assert_close(torch.load(out, weights_only=True), state_at(2), rtol=0, atol=0)
    assert os.listdir(tmp_path) == ["out.pt"]


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts:FutureWarning")
def test_dtype_casts_floats_but_keeps_ties_and_counters(cli, local, trained, tmp_path):
    assert not cli("export", local.uri, tmp_path / "out.pt", "--dtype", "bfloat16").err
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    weights, adam = loaded["model"], loaded["optimizer"]["state"][0]
    assert torch.equal(weights["0.weight"], trained[0][0].weight.bfloat16())
    assert weights["0.weight"].data_ptr() == weights["2.weight"].data_ptr()
    dtypes = weights["1.num_batches_tracked"].dtype, adam["step"].dtype, adam["exp_avg"].dtype
    assert dtypes == (torch.int64, torch.float32, torch.bfloat16)
    trained[1].load_state_dict(loaded["optimizer"])


@pytest.mark.parametrize(
    ("name", "load"), [("m.pt", torch.load), ("m.safetensors", safetensors.torch.load_file)]
)
def test_only_model_gives_a_state_dict_for_a_strict_load(cli, local, trained, tmp_path, name, load):
    assert not cli("export", local.uri, tmp_path / name, "--only", "model").err
    model = tied_model()
    model.load_state_dict(load(tmp_path / name))
    torch.testing.assert_close(model.state_dict(), trained[0].state_dict(), rtol=0, atol=0)
    (tmp_path / "plain").touch()
    assert (tmp_path / name).stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_safetensors_of_a_whole_state_says_what_it_lacks(cli, local, trained, tmp_path):
    assert "param_groups" in cli("export", local.uri, tmp_path / "all.safetensors").err
    with safetensors.safe_open(tmp_path / "all.safetensors", "pt") as file:
        assert {"model.2.weight", "optimizer.state.0.exp_avg"} < set(file.keys())
        assert (file.metadata()["format"], file.metadata()["step"]) == ("pt", "1")


def test_transformers_loads_a_tied_model(cli, local, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    save(local, {"model": model})
    config.save_pretrained(tmp_path)
    cli("export", local.uri, tmp_path / "model.safetensors", "--only", "model")
    loaded, report = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_overflow_and_values_that_need_pickle_are_warned_of(cli, local, tmp_path):
    save(local, {"big": torch.tensor([1e9]), "array": np.arange(3)})
    warnings = cli("export", local.uri, tmp_path / "out.pt", "--dtype", "float16").err
    assert "infinite in 'big'" in warnings and "weights_only=False" in warnings
    assert torch.load(tmp_path / "out.pt", weights_only=False)["array"].tolist() == [0, 1, 2]


class Phase(enum.Enum):
    WARM = 1


@dataclasses.dataclass
class Progress:
    phase: Phase
    mean: torch.Tensor
    activation: type


def test_records_become_plain_data(cli, local, tmp_path):
    progress = Progress(Phase.WARM, torch.ones(2), nn.GELU)
    save(local, {"progress": progress, "config": OmegaConf.create({"a": [1]}), Phase.WARM: torch.zeros(1)})
    assert not cli("export", local.uri, tmp_path / "out.pt", "--dtype", "float16").err
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    assert (loaded["config"], loaded["progress"]["phase"]) == ({"a": [1]}, 1)
    assert loaded["progress"]["mean"].dtype == torch.float16
    assert (
        "'progress.activation"
        in cli(
            "export", local.uri, tmp_path / "out.safetensors", "--only", "progress", "--only", "Phase.WARM"
        ).err
    )
    assert set(safetensors.torch.load_file(tmp_path / "out.safetensors")) == {"progress.mean", "1"}


def test_a_tensor_subclass_is_given_in_parts_or_refused(cli, local, tmp_path):
    save(local, {"pair": TwoTensor(torch.ones(2), torch.zeros(2)), "plain": torch.ones(1)})
    assert (
        "'pair', which is no plain dense tensor (TwoTensor)"
        in cli("export", local.uri, tmp_path / "a.safetensors", status=2).err
    )
    assert (
        "parts for each tensor subclass: 'pair'"
        in cli("export", local.uri, tmp_path / "a.pt", "--dtype", "float16").err
    )
    loaded = torch.load(tmp_path / "a.pt", weights_only=True)
    assert (loaded["pair"]["tensors"]["a"].dtype, loaded["plain"].dtype) == (torch.float32, torch.float16)


@pytest.mark.parametrize(
    "state",
    [
        {"a.b": torch.ones(1), "a": {"b": torch.ones(2)}},
        {"a": torch.eye(2).to_sparse()},
        {"a": torch.ones(1, dtype=torch.complex128)},
        {"a": 1},
    ],
)
def test_what_safetensors_cannot_hold_is_refused(cli, local, tmp_path, state):
    save(local, state)
    assert ".pt file" in cli("export", local.uri, tmp_path / "out.safetensors", status=2).err
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "words", [["out.txt"], ["s3://b/out.pt"], ["no/out.pt"], ["out.pt", "--only", "modle"]]
)
def test_a_wrong_request_writes_nothing(cli, local, tmp_path, monkeypatch, words):
    train(local, [1])
    monkeypatch.chdir(tmp_path)
    cli("export", local.uri, *words, status=2)
    assert not os.listdir()


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_an_existing_file_is_replaced_only_by_force_and_only_whole(cli, local, tmp_path, name):
    train(local, [1])
    out = tmp_path / name
    out.write_bytes(b"old")
    assert "--force" in cli("export", local.uri, out, status=2).err

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # as good as a full disk
    try:
        assert "free space" in cli("export", local.uri, out, "--force", status=4).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    flip(local, shared_object(local))
    cli("export", local.uri, out, "--force", status=1)
    assert (os.listdir(tmp_path), out.read_bytes()) == ([name], b"old")
    cli("export", local.uri, out, "--force", "--only", "model")
    assert out.read_bytes() != b"old"
