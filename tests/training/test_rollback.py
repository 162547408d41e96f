import pytest
import torch
from torch import nn

import cloudckpt
from cloudckpt import Checkpointer, checkpoints


def train(folder, data, *, die_after_rollback=False, copy=lambda state: state):
    """The guide's recipe. It gives the steps that ran, each with its batch, and the weights."""
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    batches, seen = cloudckpt.Batches(data), []
    state = {"nets": {"model": model}, "optimizer": optimizer, "batches": batches}
    with Checkpointer(folder, every=3) as ckpt:
        for step in ckpt.loop(state, 8):
            if die_after_rollback and seen and step < seen[-1][0]:
                break
            batch = next(batches)
            seen.append((step, batch))
            loss = model(torch.rand(1) * batch).square().sum()
            loss.backward()
            if not loss.isfinite():
                restored = ckpt.restore(copy(state))
                for _ in range(step + 1 - restored.step):
                    next(batches)
                continue
            optimizer.step()
            optimizer.zero_grad()
    return seen, model.state_dict()


SPIKY = [1, 2, 3, 4, 5, float("inf"), 7, 8, 9, 10, 11]


@pytest.mark.parametrize("copy", [lambda state: state, lambda state: state | {"nets": dict(state["nets"])}])
def test_the_loop_goes_on_from_the_restored_step_as_if_the_bad_batches_had_never_been(tmp_path, copy):
    seen, weights = train(tmp_path / "spiky", SPIKY, copy=copy)
    assert [step for step, _ in seen] == [0, 1, 2, 3, 4, 5, 3, 4, 5, 6, 7]
    _, clean = train(tmp_path / "clean", SPIKY[:3] + SPIKY[6:])
    torch.testing.assert_close(weights, clean, rtol=0, atol=0)


def test_a_relaunch_does_not_undo_the_rollback(tmp_path):
    train(tmp_path, SPIKY, die_after_rollback=True)
    assert train(tmp_path, SPIKY)[0][0] == (3, 7)


@pytest.mark.parametrize("other", ["a part", "other objects"])
def test_a_restore_of_anything_else_leaves_the_step(tmp_path, other):
    state, seen = {"weight": torch.zeros(1)}, []
    with Checkpointer(tmp_path, every=2) as ckpt:
        for step in ckpt.loop(state, 5):
            seen.append(step)
            if step == 3 and other == "a part":
                ckpt.restore(state, only="weight")
            elif step == 3:
                ckpt.restore({"weight": torch.zeros(1)})
    assert seen == list(range(5))


def test_metrics_from_before_a_rollback_do_not_describe_its_save(tmp_path):
    state, rolled_back = {}, False
    with Checkpointer(tmp_path, every=2, best_metric="loss") as ckpt:
        for step in ckpt.loop(state, 4):
            if step == 3 and not rolled_back:
                ckpt.report(loss=0)
                rolled_back = ckpt.restore(state)
    assert [(saved.step, dict(saved.metrics)) for saved in checkpoints(tmp_path)] == [
        (2, {}),
        (2, {}),
        (4, {}),
    ]
