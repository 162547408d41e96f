"""Which states count as finite."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import cloudckpt
from cloudckpt._device.memory import DTYPE_NAMES
from cloudckpt._state.save.finite_check import FINITE_CHECKS
from cloudckpt.integrations.dcp import StorageWriter

FLOATS = {
    name: dtype
    for dtype, name in DTYPE_NAMES.items()
    if (dtype.is_floating_point or dtype.is_complex) and not name.startswith("float4")
}


def finite(uri, state):
    """The verdict, which must be the same for a blocking and a background save."""
    with cloudckpt.Checkpointer(uri, resume="none") as ckpt:
        blocking, background = ckpt.save(1, state), ckpt.save_async(2, state).result()
    assert blocking.finite is background.finite is cloudckpt.checkpoints(uri)[-1].finite
    return blocking.finite


def linear(value=0.0):
    model = nn.Linear(2, 2)
    model.weight.data[1, 1] = value
    model.register_buffer("mask", torch.full((2, 2), -math.inf))
    return model


def plain(value=0.0):
    model = linear(value)
    del model.mask
    return model


def owned(value):
    tensor = torch.tensor([1.0, value], requires_grad=True)
    return {"tensor": tensor, "optimizer": torch.optim.SGD([tensor]), "best_loss": torch.tensor(math.inf)}


def transposed(value):
    tensor = torch.zeros(1100, 1000)  # two chunks
    tensor[-1, -1] = value
    return {"weight": nn.Parameter(tensor.t())}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", FLOATS)
def test_the_bits_of_every_floating_dtype_are_read_as_torch_reads_them(name):
    real = FLOATS[name].to_real()
    size = real.itemsize
    # Every pattern of the top 12 bits, which hold the exponent, with the lowest and the highest mantissa.
    top, rest = min(8 * size, 12), max(8 * size - 12, 0)
    patterns = {(high << rest) + low for high in range(1 << top) for low in (0, (1 << rest) - 1)}
    encoded = [pattern.to_bytes(size, "little") for pattern in patterns]
    expected = torch.frombuffer(bytearray(b"".join(encoded)), dtype=real).double().isfinite().tolist()
    one = b"\1" * size
    assert [FINITE_CHECKS[name](memoryview(one + data)) for data in encoded] == expected
    assert set(expected) == {True, False}


@pytest.mark.parametrize(
    "make",
    [
        lambda value: {"model": linear(value), "best_loss": torch.tensor(math.inf)},
        lambda value: {"model": linear(value).bfloat16().requires_grad_(False)},
        lambda value: {"models": [linear(), cloudckpt.PerRank(linear(value))]},
        lambda value: {"weights": (model := linear(value)).state_dict(), "model": model},
        lambda value: {"weight": nn.Parameter(torch.tensor([complex(1, value)]))},
        lambda value: {"weight": nn.Parameter(torch.tensor([1, value]).to_sparse())},
        owned,
        transposed,
    ],
)
def test_parameters_decide_and_nothing_else_does(uri, make):
    assert [finite(uri, make(value)) for value in (1.0, math.nan, -math.inf)] == [True, False, False]


@pytest.mark.parametrize(
    "make",
    [
        lambda value: {"model": plain(value).state_dict(), "best_loss": torch.tensor(math.inf)},
        lambda value: {"model": plain(value).state_dict(), "teacher": linear()},
        lambda value: {"model": dict(plain(value).state_dict()), "best_loss": torch.tensor(math.inf)},
    ],
)
def test_in_a_state_dict_nan_decides_and_inf_leaves_the_answer_open(uri, make, caplog):
    assert [finite(uri, make(value)) for value in (1.0, math.inf, math.nan)] == [True, None, False]
    assert caplog.text.count("'model/weight' of step 1 holds NaN or inf, and may be") == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda value: {"student": dict(plain(value).state_dict()), "teacher": linear()},
        lambda value: {"table": torch.tensor([value])},
    ],
)
def test_nan_in_what_need_not_be_a_weight_leaves_the_answer_open(uri, make):
    assert [finite(uri, make(value)) for value in (1.0, math.nan)] == [True, None]


def test_a_buffer_does_not_count_even_if_it_is_named_like_a_weight(uri):
    loss = nn.CrossEntropyLoss(weight=torch.tensor([math.nan]))
    assert finite(uri, {"model": linear(), "loss": loss}) is True


@pytest.mark.parametrize("container", [lambda entries: entries, dict], ids=["state dict", "plain dict"])
def test_a_state_dict_with_an_infinite_mask_keeps_its_last_good_checkpoint(uri, container):
    with cloudckpt.Checkpointer(uri, keep_last=1) as ckpt:
        for step, value in enumerate([1, 2, math.nan, math.nan]):
            ckpt.save(step, {"model": container(linear(value).state_dict())})
    assert [(c.step, c.finite) for c in cloudckpt.checkpoints(uri)] == [(1, None), (3, False)]
    assert cloudckpt.load(uri, "finite")["model"]["weight"][1, 1] == 2


def test_a_state_without_floating_tensors_is_unknown(uri):
    assert finite(uri, {"epoch": 3, "weights": b"opaque" * 20_000}) is None


@pytest.mark.parametrize("length", [3, 3 << 20])
@pytest.mark.parametrize("where", [0, -1])
def test_the_weights_in_a_safetensors_file_are_checked(uri, tmp_path, length, where):
    (folder := tmp_path / "files").mkdir()
    weight = torch.ones(length, dtype=torch.bfloat16)
    tensors = {"ids": torch.full((5,), -1), "bias": torch.ones(3), "weight": weight, "empty": torch.ones(0)}
    for value, expected in [(1, True), (math.inf, None), (math.nan, False)]:
        weight[where] = value
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        assert finite(uri, {"files": cloudckpt.Folder(folder)}) is expected


@pytest.mark.parametrize(
    "header",
    [
        b"",
        b"\xff" * 8,
        b"[1]",
        *(b'{"w":{"dtype":"F32","data_offsets":[%s]}}' % ends for ends in (b"1,4", b"0,80", b"0")),
    ],
)
def test_a_malformed_safetensors_file_is_saved_as_unknown(uri, tmp_path, header):
    (folder := tmp_path / "files").mkdir()
    (folder / "model.safetensors").write_bytes((56).to_bytes(8, "little") + header.ljust(56) + bytes(8))
    assert finite(uri, {"files": cloudckpt.Folder(folder)}) is None


def test_the_snapshot_is_judged_and_not_the_live_model(uri):
    model = linear()
    with cloudckpt.Checkpointer(uri) as ckpt:
        saving = ckpt.save_async(1, {"model": model})
        model.weight.data.fill_(math.nan)
        assert saving.result().finite is True


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_saves_through_dcp_keep_their_last_finite_checkpoint(uri):
    with cloudckpt.Checkpointer(uri, keep_last=1) as ckpt:
        for step, value in enumerate([1, 2, math.nan, math.nan]):
            dcp.save({"model": plain(value).state_dict()}, storage_writer=StorageWriter(ckpt, step))
    assert [(c.step, c.finite) for c in cloudckpt.checkpoints(uri)] == [(1, True), (3, False)]
