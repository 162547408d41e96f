"""`strict=False` casts between floating dtypes."""

import logging

import pytest
import torch
from torch import nn

import cloudckpt
from tests.state.support import Holder, exact, restore, save


def state(dtype):
    return {
        "model": nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(dtype),
        "tensors": [
            torch.randn(2, 3).to(dtype).t(),
            torch.randn(()).to(dtype),
            torch.randn(3).to(dtype).expand(2, 3),
            torch.randn(2, 2).to(dtype).to_sparse(),
            nn.Parameter(torch.randn(2).to(dtype)),
        ],
        "object": Holder(average=torch.randn(4).to(dtype), repeated=torch.randn(1).to(dtype).expand(3)),
    }


def tensors(state):
    found = [*state["model"].state_dict().values(), *state["tensors"], *vars(state["object"]).values()]
    return [tensor.detach() for tensor in found]


@pytest.mark.parametrize(
    ("there", "here"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16), (torch.float16, torch.float64)],
)
def test_every_kind_of_tensor_is_cast_with_one_warning(uri, there, here, caplog):
    saved, live = state(there), state(here)
    held = live["model"][0].weight, live["tensors"][0], live["object"].average
    save(uri, saved)
    with pytest.raises(cloudckpt.MismatchError, match="strict=False would cast it"):
        restore(uri, live)
    with caplog.at_level(logging.WARNING):
        restore(uri, live, strict=False)
    assert exact(tensors(live)) == exact([t.to(here) if t.is_floating_point() else t for t in tensors(saved)])
    now = live["model"][0].weight, live["tensors"][0], live["object"].average
    assert list(map(id, now)) == list(map(id, held))
    (warning,) = caplog.messages
    assert warning.startswith(
        f"Cast 13 tensor(s) from {there} to {here}. The first: state['model']['0.weight']"
    )


def test_a_tensor_of_several_chunks_is_cast(uri):
    weight = torch.randn(1100, 1001)
    save(uri, {"x": weight})
    live = restore(uri, {"x": torch.empty(1100, 1001, dtype=torch.bfloat16)}, strict=False)
    assert torch.equal(live["x"], weight.bfloat16())


def test_a_cast_does_not_reach_a_tensor_that_was_tied_to_it(uri):
    weight = torch.randn(3)
    save(uri, {"low": weight, "full": Holder(weight=weight)})
    live = restore(uri, {"low": torch.zeros(3).half(), "full": Holder(weight=None)}, strict=False)
    assert exact([live["low"], live["full"].weight]) == exact([weight.half(), weight])


@pytest.mark.parametrize(
    "here", [torch.zeros(3, dtype=torch.int64), torch.zeros(3, dtype=torch.complex64), torch.zeros(4).half()]
)
def test_other_dtypes_and_shapes_are_left_out(uri, here, caplog):
    save(uri, {"x": torch.ones(3)})
    assert not restore(uri, {"x": here}, strict=False)["x"].any()
    assert "Left out" in caplog.text
    assert "Cast" not in caplog.text


def test_a_strict_restore_gives_an_object_the_saved_dtype(uri):
    save(uri, {"x": Holder(best=torch.tensor(0.1, dtype=torch.float64))})
    assert restore(uri, {"x": Holder(best=torch.tensor(0.0))})["x"].best.item() == 0.1
