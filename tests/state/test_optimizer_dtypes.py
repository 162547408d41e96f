"""Optimizer state keeps its saved dtype, whether torch's `load_state_dict` casts by default or does not."""

import sys
from contextvars import ContextVar

import pytest
import torch
from torch import nn

from tests.state.support import exact, restore, save

pytestmark = pytest.mark.filterwarnings("error::FutureWarning")


@pytest.fixture(autouse=True, params=["current default", "announced default"])
def _torch_default(request, monkeypatch):
    if request.param == "announced default":
        if not hasattr(torch.optim, "preserve_state_dtype_on_load"):
            pytest.skip("this torch has announced no change")
        preserving = ContextVar("preserve_state_dtype_on_load", default=True)
        for module in ("torch.optim._utils", "torch.optim.optimizer"):
            monkeypatch.setattr(sys.modules[module], "_preserve_state_dtype_on_load", preserving)
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1).half())])
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"moment": torch.ones(1)}}})
        assert optimizer.state_dict()["state"][0]["moment"].dtype is torch.float32


class Overriding(torch.optim.AdamW):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


class Named(torch.optim.AdamW):
    """Its state dict has a layout of its own, by parameter name."""

    def state_dict(self):
        standard = super().state_dict()
        return {"entries": {"weight": standard["state"].get(0, {})}, "groups": standard["param_groups"]}

    def load_state_dict(self, state_dict):
        standard = {"state": {0: state_dict["entries"]["weight"]}, "param_groups": state_dict["groups"]}
        super().load_state_dict(standard)


def make_hooked(parameters):
    optimizer = torch.optim.AdamW(parameters)
    optimizer.register_load_state_dict_post_hook(lambda _: None)
    return optimizer


each_optimizer = pytest.mark.parametrize(
    "make_optimizer", [torch.optim.AdamW, Overriding, Named, make_hooked]
)


def make_state(make_optimizer, dtype):
    model = nn.Linear(3, 3, bias=False).to(dtype)
    return {"model": model, "optimizer": make_optimizer(model.parameters())}


def get_entry(state):
    return state["optimizer"].state[state["model"].weight]


def take_step(state):
    state["model"].weight.grad = torch.randn_like(state["model"].weight)
    state["optimizer"].step()


@each_optimizer
def test_state_keeps_its_bits_and_dtypes(uri, make_optimizer):
    saved = make_state(make_optimizer, torch.bfloat16)
    take_step(saved)
    get_entry(saved).update(
        exp_avg=torch.randn(3, 3),
        indices=torch.tensor([2**40 + 1]),
        history=[torch.randn(2, dtype=torch.float64)],
        nested={"scale": torch.randn(2)},
    )
    save(uri, saved)
    live = restore(uri, make_state(make_optimizer, torch.bfloat16))
    assert exact(get_entry(live)) == exact(get_entry(saved))


class SelfCasting(torch.optim.AdamW):
    """Its load code casts the state itself, and runs none of torch's hooks."""

    def load_state_dict(self, state_dict):
        (parameter,) = self.param_groups[0]["params"]
        self.state[parameter] = {key: value.to(parameter) for key, value in state_dict["state"][0].items()}


def test_a_cast_by_load_code_without_hooks_is_undone(uri):
    saved = make_state(SelfCasting, torch.bfloat16)
    take_step(saved)
    get_entry(saved)["exp_avg"] = torch.randn(3, 3)
    save(uri, saved)
    restored = restore(uri, make_state(SelfCasting, torch.bfloat16))
    assert exact(get_entry(restored)["exp_avg"]) == exact(get_entry(saved)["exp_avg"])


@each_optimizer
def test_state_follows_its_parameter_to_a_new_dtype(uri, make_optimizer):
    saved = make_state(make_optimizer, torch.float32)
    take_step(saved)
    save(uri, saved)
    live = restore(uri, make_state(make_optimizer, torch.bfloat16), strict=False)
    assert exact(get_entry(live)["exp_avg"]) == exact(get_entry(saved)["exp_avg"].bfloat16())
    take_step(live)
    assert get_entry(live)["step"] == 2
