"""An optimizer's groups come back, also after a run has added one or has frozen parameters."""

import pytest
import torch
from torch.optim import lr_scheduler

import cloudckpt
from tests.state.optimizers import every_wrapper, job, moments, saved, train
from tests.state.support import restore
from tests.state.wrappers import WRAPPERS, Forwarding


def test_settings_and_schedule_follow_their_group(uri):
    def make(groups):
        state, rates = job(groups=groups), {"ab": 0.1, "c": 0.7}
        for group, name in zip(state["optimizer"].param_groups, groups, strict=True):
            group["lr"] = rates[name]
        functions = [lambda step, name=name: rates[name] ** step for name in groups]
        return state | {"scheduler": lr_scheduler.LambdaLR(state["optimizer"], functions)}

    unbroken = train(saved(uri, make(("ab", "c"))))
    assert train(restore(uri, make(("c", "ab")))) == unbroken


def test_a_move_to_another_group_is_a_warning(uri, caplog):
    state = job(groups=("ab", "c"))
    state["optimizer"].param_groups[1]["lr"] = 0.5
    saved(uri, state)
    optimizer = restore(uri, job(groups=("a", "bc")))["optimizer"]
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.5]
    assert "state['model'].b.bias in another group" in caplog.text


def unfreezing(wrap=WRAPPERS["bare"]):
    state = job(wrap, ["bc"])
    state["model"]["a"].requires_grad_(False)
    return state


def unfreeze(state):
    state["optimizer"].add_param_group({"params": list(state["model"]["a"].requires_grad_().parameters())})
    state["optimizer"].param_groups[-1]["lr"] = 0.03


@every_wrapper
@pytest.mark.parametrize("strict", [True, False])
def test_a_group_added_in_mid_run_comes_back_at_every_relaunch(uri, wrap, strict, caplog):
    state = saved(uri, unfreezing(wrap))
    unfreeze(state)
    unbroken = train(saved(uri, state), 6)
    saved(uri, restore(uri, unfreezing(wrap), strict=strict))
    assert train(restore(uri, unfreezing(wrap), strict=strict)) == unbroken
    assert not caplog.messages


@every_wrapper
def test_a_rollback_takes_out_a_later_group(uri, wrap):
    state = saved(uri, unfreezing(wrap))
    unfreeze(state)
    unbroken = train(state)
    restore(uri, state)
    assert len(state["optimizer"].param_groups) == 1 and not state["model"]["a"].weight.requires_grad
    unfreeze(state)
    assert train(state) == unbroken


def test_a_group_from_the_launch_is_left_out_only_on_request(uri, caplog):
    state = saved(uri, job(groups=("bc", "a")))
    fresh = restore(uri, unfreezing(), strict=False)
    assert len(fresh["optimizer"].param_groups) == 1 and not fresh["model"]["a"].weight.requires_grad
    assert moments(fresh, "b") == moments(state, "b")
    assert train(restore(uri, unfreezing())) == train(state)
    assert "a.bias again, in a group that only the checkpoint has" in caplog.text


def test_no_group_is_added_unless_all_fits(uri):
    unfreeze(state := unfreezing())
    saved(uri, state)
    fresh = unfreezing()
    with pytest.raises(cloudckpt.MismatchError, match="'extra'"):
        restore(uri, fresh | {"extra": torch.ones(1)})
    with pytest.raises(cloudckpt.MismatchError, match=r"groups of \[4\] parameters here and of \[4, 2\]"):
        restore(uri, {"optimizer": fresh["optimizer"]}, only="optimizer")
    assert len(fresh["optimizer"].param_groups) == 1 and not fresh["model"]["a"].weight.requires_grad


@pytest.mark.parametrize("kind", ["LambdaLR", "CosineAnnealingWarmRestarts", "StepLR"])
def test_a_scheduler_goes_on_over_an_added_group(uri, kind):
    def make():
        state, argument = unfreezing(), (lambda step: 0.9**step) if kind == "LambdaLR" else 4
        return state | {"scheduler": getattr(lr_scheduler, kind)(state["optimizer"], argument)}

    unfreeze(state := saved(uri, make()))
    if kind != "StepLR":  # which needs no list
        state["scheduler"].base_lrs.append(0.03)
    if kind == "LambdaLR":
        state["scheduler"].lr_lambdas *= 2
    unbroken = train(saved(uri, state))
    assert train(restore(uri, make())) == unbroken


@pytest.mark.parametrize("at_launch", [False, True])
def test_freezing_in_mid_run_is_repeated(uri, at_launch):
    def make():
        state = job()
        state["model"]["a"].requires_grad_(at_launch)
        return state

    state = saved(uri, make())
    state["model"]["a"].requires_grad_(not at_launch)
    unbroken = train(saved(uri, state), 6)
    saved(uri, restore(uri, make()))
    assert train(restore(uri, make())) == unbroken


def test_a_new_run_is_told_of_the_freezing_that_it_inherits(uri, tmp_path, caplog):
    state = saved(uri, job())
    state["model"]["a"].requires_grad_(False)
    saved(uri, state)
    with cloudckpt.Checkpointer(tmp_path / "new", init_from=uri) as ckpt:
        ckpt.restore(fresh := job())
    assert not fresh["model"]["a"].weight.requires_grad
    assert "state['model'].a.bias, as the run in init_from did" in caplog.text


def test_what_a_relaunch_freezes_stays_frozen(uri, caplog):
    saved(uri, job())
    fresh = job()
    fresh["model"]["a"].requires_grad_(False)
    assert not restore(uri, fresh)["model"]["a"].weight.requires_grad
    assert "another requires_grad than in the checkpoint for state['model'].a.weight" in caplog.text


@pytest.mark.parametrize("in_loop", [True, False])
def test_a_run_that_unfreezes_before_its_first_save(tmp_path, in_loop):
    def launch(name, cut=None):
        state = job(Forwarding, ["ab"])
        model = state["model"]
        model["b"].requires_grad_(False), model["c"].requires_grad_(False)
        with cloudckpt.Checkpointer(tmp_path / name, every=3) as ckpt:
            steps = ckpt.loop(state, steps=6) if in_loop else range(3 if ckpt.restore(state) else 0, 6)
            for step in steps:
                if step == cut:
                    break
                if step == 1:
                    state["optimizer"].add_param_group({"params": model.requires_grad_()["c"].parameters()})
                result = train(state, 1)
                if step == 2 and not in_loop:
                    ckpt.save(3, state)
        return result

    with torch.random.fork_rng():
        unbroken = launch("whole")
    launch("cut", cut=4)
    assert launch("cut") == unbroken
