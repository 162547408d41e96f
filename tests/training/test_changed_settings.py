import argparse
import dataclasses

import pydantic
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler

from cloudckpt import Batches, Checkpointer


def launch(folder, caplog, steps, *, lr=0.1, length=50, by_hand=False, **config):
    """The warnings of one launch."""
    torch.manual_seed(steps)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length),
        "batches": Batches([1, 2, 3]),
        "generator": torch.Generator().manual_seed(steps),
        "config": argparse.Namespace(**{"dropout": 0.1, "token": "first-secret"} | config),
        "tokens": 0,
    }
    caplog.clear()
    with Checkpointer(folder, every=1) as ckpt:
        if by_hand:
            ckpt.restore(state)
            ckpt.save(steps, state)
        for _ in ckpt.loop(state, steps):
            model(torch.rand(1) * next(state["batches"])).sum().backward()
            optimizer.step()
            state["scheduler"].step()
            state["tokens"] += 10
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_values_that_training_has_moved_do_not_warn(tmp_path, caplog):
    assert [launch(tmp_path, caplog, steps) for steps in (2, 4, 6)] == [[], [], []]


@pytest.mark.parametrize("by_hand", [False, True])
def test_each_changed_setting_is_named_in_one_warning_once(tmp_path, caplog, by_hand):
    launch(tmp_path, caplog, 2, by_hand=by_hand)
    changed = {"lr": 0.02, "length": 90, "dropout": 0.3, "by_hand": by_hand}
    (warning,) = launch(tmp_path, caplog, 4, **changed)
    assert "state['optimizer']['param_groups'][0]['initial_lr'] was 0.1 and is now 0.02" in warning
    assert "state['scheduler']['T_max'] was 50 and is now 90" in warning
    assert "state['config']['dropout'] was 0.1 and is now 0.3" in warning
    assert "their new values apply" in warning
    assert "tokens" not in warning and "token'" not in warning and "weight_decay" not in warning
    assert launch(tmp_path, caplog, 6, **changed) == []


def test_a_learning_rate_that_is_a_tensor_is_a_setting_too(tmp_path, caplog):
    launch(tmp_path, caplog, 2, lr=torch.tensor(0.5))
    (warning,) = launch(tmp_path, caplog, 4, lr=torch.tensor(0.25))
    assert "['initial_lr'] was 0.5 and is now 0.25" in warning


def test_changed_text_is_named_and_neither_logged_nor_stored(tmp_path, caplog):
    launch(tmp_path, caplog, 2)
    (warning,) = launch(tmp_path, caplog, 4, token="second-secret")
    assert "state['config']['token'] has changed" in warning
    assert "secret" not in warning
    assert not any(b"second-secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@dataclasses.dataclass(frozen=True)
class Frozen:
    lr: float
    token: str


class Model(pydantic.BaseModel):
    lr: float
    token: str


@pytest.mark.parametrize("kind", [Frozen, Model, lambda **values: OmegaConf.create(values | {"open": "???"})])
def test_the_fields_of_a_config_are_named_and_its_text_is_kept_secret(tmp_path, caplog, kind):
    list(Checkpointer(tmp_path).loop({"config": kind(lr=0.1, token="first-secret")}, 1))
    list(Checkpointer(tmp_path).loop({"config": kind(lr=0.2, token="second-secret")}, 2))
    assert "state['config']['lr'] was 0.1 and is now 0.2" in caplog.text
    assert "state['config']['token'] has changed" in caplog.text and "-secret" not in caplog.text
    assert not any(b"second-secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_the_length_of_a_warmup_is_found_behind_much_data(tmp_path, caplog):
    for length in (5, 9):
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
        parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [length])
        list(Checkpointer(tmp_path).loop({"data": [[0] * 100] * 100, "scheduler": scheduler}, length))
    assert "state['scheduler']['_milestones'] was [5] and is now [9]" in caplog.text


class Everything:
    """One object for the model and the optimizer, as scripts for torch.distributed.checkpoint have."""

    def __init__(self, lr):
        self.model = nn.Sequential(*(nn.LayerNorm(1) for _ in range(240)))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr)

    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        both = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **both)


def test_a_learning_rate_is_found_behind_many_tensors(tmp_path, caplog):
    for step, lr in enumerate((0.1, 0.2)):
        with Checkpointer(tmp_path) as ckpt:
            ckpt.restore(state := {"all": Everything(lr)})
            assert state["all"].optimizer.param_groups[0]["lr"] == lr
            ckpt.save(step, state)
    assert "state['all']['optimizer']['param_groups'][0]['lr'] was 0.1 and is now 0.2" in caplog.text


def test_a_new_value_that_the_checkpoint_has_already_does_not_warn(tmp_path, caplog):
    state = {"limit": 1}
    for _ in Checkpointer(tmp_path).loop(state, 1):
        state["limit"] = 2
    list(Checkpointer(tmp_path).loop({"limit": 2}, 2))
    assert not caplog.records
