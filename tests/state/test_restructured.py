"""A script restores whatever its training made of the state, and a change by the user is still refused."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import cloudckpt
from tests.state.support import exact, restore, save


@dataclass
class Statistics:
    values: torch.Tensor


def append_row(tensor):
    return torch.cat([tensor, torch.rand(1)])


def build_state(initial_length=0):
    torch.manual_seed(0)
    model, points = nn.Linear(2, 2), nn.Parameter(torch.ones(1))
    model.register_buffer("queue", torch.zeros(initial_length))
    return {
        "optimizer": torch.optim.Adam([points]),
        "points": points,
        "model": model,
        "losses": torch.zeros(initial_length),
        "total": torch.tensor(0),
        "lowest": torch.tensor(9.0),
        "history": [torch.zeros(1)],
        "by_name": {"first": torch.zeros(1), "inner": (torch.zeros(0), 1)},
        "record": Statistics(torch.zeros(0)),
        "local": cloudckpt.PerRank(torch.zeros(0)),
        "warmup": torch.zeros(1),
    }


def train_step(state, step):
    points, by_name = state["points"], state["by_name"]
    points.data = append_row(points.data)
    state["optimizer"].state.clear()
    points.grad = torch.rand_like(points)
    state["optimizer"].step()
    state["model"].queue = append_row(state["model"].queue)
    state["losses"] = append_row(state["losses"])
    state["total"] = state["total"] + torch.rand(())
    state["lowest"] = min(float(state["lowest"]), 1 / (step + 1))
    state["history"].append(torch.rand(2))
    by_name[step], by_name["inner"] = torch.rand(1), (append_row(by_name["inner"][0]), step)
    by_name.pop("first", None)
    state["record"].values = append_row(state["record"].values)
    state["local"].value = append_row(state["local"].value)
    state.pop("warmup", None)
    state.setdefault("best", {"weight": torch.rand(2)})


def train(uri, state, step_count):
    with cloudckpt.Checkpointer(uri) as ckpt:
        for step in ckpt.loop(state, steps=step_count):
            train_step(state, step)


def test_restructured_state_resumes_exactly(tmp_path):
    train(tmp_path / "expected", build_state(), 3)
    for step_count in (1, 2, 3):
        state = build_state()
        history, points = state["history"], state["points"]
        train(tmp_path / "run", state, step_count)
    assert state["history"] is history
    assert state["points"] is points
    assert exact(cloudckpt.load(tmp_path / "run")) == exact(cloudckpt.load(tmp_path / "expected"))


def test_rollback_reverts_the_structure(tmp_path):
    state = {"losses": torch.zeros(0)}
    with cloudckpt.Checkpointer(tmp_path, every=1) as ckpt:
        for step in ckpt.loop(state, steps=2):
            state["losses"] = append_row(state["losses"])
            state[step] = torch.ones(1)
        ckpt.restore(state, 1)
    assert (list(state), state["losses"].shape) == (["losses", 0], (1,))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("optimizer"), r"'optimizer'\] is only in the checkpoint"),
        (lambda state: state.pop("losses"), r"'losses'\] is only in the checkpoint"),
        (lambda state: state.update(added=torch.ones(1)), r"'added'\] is not in the checkpoint"),
        (lambda state: state.update(losses=torch.ones(5)), r"'losses'\] is float32 \[5\] here"),
        (lambda state: state.update(model=build_state(5)["model"]), r"'queue'\] is float32 \[5\] here"),
        (lambda state: setattr(state["model"], "bias", nn.Parameter(torch.ones(3))), r"'bias'\] is float32"),
    ],
)
def test_change_by_the_user_is_refused(tmp_path, change, message):
    train(tmp_path, build_state(), 1)
    change(state := build_state())
    with pytest.raises(cloudckpt.MismatchError, match=message):
        train(tmp_path, state, 2)


def test_object_that_training_added_is_refused(tmp_path):
    state = {}
    for _ in cloudckpt.Checkpointer(tmp_path).loop(state, steps=1):
        state["average"] = nn.Linear(1, 1)
    with pytest.raises(cloudckpt.MismatchError, match="is only in the checkpoint"):
        restore(tmp_path, {})


class ActorCritic:
    """Two optimizers of the same size, each with its parameters in the given order."""

    def __init__(self, order):
        self.networks = {name: nn.Linear(1, 1) for name in ("actor", "critic")}
        self.optimizers = [
            torch.optim.Adam([getattr(network, name) for name in order]) for network in self.networks.values()
        ]

    def state_dict(self):
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state):
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def get_optimizer_states(self):
        pairs = zip(self.optimizers, self.networks.values(), strict=True)
        return [optimizer.state[p] for optimizer, network in pairs for p in network.parameters()]


def test_optimizers_of_an_object_pair_by_name(tmp_path):
    saved = ActorCritic(["weight", "bias"])
    for optimizer in saved.optimizers:
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.rand_like(parameter)
        optimizer.step()
    save(tmp_path, {"agent": saved})
    restored = restore(tmp_path, {"agent": ActorCritic(["bias", "weight"])})["agent"]
    assert exact(restored.get_optimizer_states()) == exact(saved.get_optimizer_states())
    assert exact(cloudckpt.load(tmp_path)["agent"]) == exact(saved.state_dict())


@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.parametrize("owner", ["module", "tensor"])
@pytest.mark.parametrize(
    "create_view",
    [lambda t: t[1], lambda t: t[:, 1], lambda t: t.T, lambda t: t[1:].numpy(), lambda t: t.numpy().T],
)
def test_view_stays_a_view_unless_training_replaced_it(tmp_path, create_view, owner, is_replaced):
    def build():
        model = nn.Linear(3, 3)
        weight = model.weight.detach()
        return weight, {
            "nested": {"view": create_view(weight)},
            "base": model if owner == "module" else weight,
        }

    (saved_weight, saved), (weight, state) = build(), build()
    if owner == "tensor":  # of two values with the same range, the first is the base
        saved, state = dict(reversed(saved.items())), dict(reversed(state.items()))
    view = state["nested"]["view"]
    if is_replaced:
        saved["nested"]["view"] = saved["nested"]["view"] + 1
    save(tmp_path, saved)
    restore(tmp_path, state)
    assert torch.equal(weight, saved_weight)
    assert np.array_equal(state["nested"]["view"], saved["nested"]["view"])
    assert (state["nested"]["view"] is view) != is_replaced
