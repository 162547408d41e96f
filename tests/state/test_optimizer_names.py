"""Optimizer state finds its parameter by name, and comes back in a form that suits it."""

import pytest
import torch
from torch import nn, optim

import cloudckpt
from tests.state.optimizers import every_wrapper, job, layers, moments, saved, train
from tests.state.support import exact, restore, save


@every_wrapper
@pytest.mark.parametrize("groups", [("ab", "c"), ("ba", "c"), ("c", "ab"), ("a", "cb"), ("cba",)], ids=str)
def test_state_follows_the_name(uri, wrap, groups):
    unbroken = train(state := saved(uri, job(wrap, ("ab", "c"))))
    fresh = job(wrap, groups)
    order = [list(map(id, group["params"])) for group in fresh["optimizer"].param_groups]
    assert train(restore(uri, fresh)) == unbroken
    assert [list(map(id, group["params"])) for group in fresh["optimizer"].param_groups] == order
    assert train(restore(uri, state)) == unbroken


def test_load_gives_torchs_own_state_dict(uri):
    state = saved(uri, job())
    assert exact(cloudckpt.load(uri)["optimizer"]) == exact(state["optimizer"].state_dict())


def test_a_state_dict_without_names_goes_by_position(uri):
    train(state := job())
    save(uri, {"optimizer": state["optimizer"].state_dict()})
    assert moments(restore(uri, job(groups=["cba"]), only="optimizer"), "c") == moments(state, "a")


def test_the_optimizers_own_names_need_no_module(uri):
    def make(order, prefix):
        model = layers()
        named = [pair for name in order for pair in model[name].named_parameters(prefix + name)]
        return {"model": model, "optimizer": optim.Adam(named)}

    train(state := make("abc", "module."))
    save(uri, {"optimizer": state["optimizer"]})
    fresh = make("cab", "")
    restore(uri, {"optimizer": fresh["optimizer"]})
    assert [moments(fresh, name) for name in "abc"] == [moments(state, name) for name in "abc"]
    assert fresh["optimizer"].param_groups[0]["param_names"][0] == "c.weight"


@pytest.mark.parametrize(
    "hold",
    [
        lambda m: {"net": m},
        lambda m: {"nets": [{"x": nn.DataParallel(m)}]},
        lambda m: {"model": m, "a": m["a"]},
    ],
    ids=["renamed key", "nested and wrapped", "shared"],
)
def test_names_hold_wherever_the_module_lies(uri, hold, caplog):
    state, fresh = saved(uri, job()), job(groups=["bca"])
    restore(uri, {"optimizer": fresh["optimizer"], **hold(fresh["model"])}, only="optimizer")
    assert [moments(fresh, name) for name in "abc"] == [moments(state, name) for name in "abc"]
    assert not caplog.messages


def test_modules_with_the_same_keys_tied_weights_and_loose_parameters(uri):
    def make(step):
        model, loose = layers(), [nn.Parameter(torch.randn(3)) for _ in range(2)]
        model["c"].weight = model["b"].weight
        every = nn.ParameterList([*model.parameters(), *loose])
        return {**model, "loose": loose, "optimizer": optim.Adam(list(every)[::step])}, every

    (state, every), (fresh, every_fresh) = make(1), make(-1)
    train(state | {"model": every})
    save(uri, state)
    restore(uri, fresh)
    assert train(fresh | {"model": every_fresh}) == train(state | {"model": every})


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("order", ["bcd", "dbc"])
def test_keys_that_a_load_hook_shifts(uri, order, strict):
    def shift(module, entries, prefix, *_):
        moved = {chr(ord(key[0]) + 1) + key[1:]: entries.pop(key) for key in list(entries)}
        entries.update(moved)

    state, fresh = saved(uri, job()), job(groups=[order], model=layers(*"bcd"))
    fresh["model"].register_load_state_dict_pre_hook(shift)
    restore(uri, fresh, strict=strict)
    assert [moments(fresh, name) for name in "bcd"] == [moments(state, name) for name in "abc"]


def test_a_renamed_parameter_goes_by_its_place_with_a_warning(uri, caplog):
    state, fresh = saved(uri, job()), job(groups=["bax"], model=layers(*"abx"))
    restore(uri, fresh, only="optimizer")
    assert [moments(fresh, name) for name in "abx"] == [moments(state, name) for name in "abc"]
    assert "x.bias the state that was saved under another name" in caplog.text


@every_wrapper
def test_other_parameters_are_a_mismatch_and_nothing_changes(uri, wrap):
    saved(uri, job(wrap, ["ab"]))
    fresh = job(wrap, ["ac"])
    before = exact([fresh["model"].state_dict(), fresh["optimizer"].state_dict()])
    with pytest.raises(cloudckpt.MismatchError, match=r"trains state\['model'\].c.weight.* here, and not in"):
        restore(uri, fresh)
    assert exact([fresh["model"].state_dict(), fresh["optimizer"].state_dict()]) == before


def test_state_that_spans_parameters_is_not_rearranged(uri):
    model = nn.Linear(3, 3)
    optimizer = optim.LBFGS(model.parameters(), max_iter=2)
    optimizer.step(lambda: (loss := model(torch.ones(3)).square().sum(), loss.backward())[0])
    save(uri, {"model": model, "optimizer": optimizer})
    with pytest.raises(cloudckpt.MismatchError, match="one vector for all its parameters"):
        restore(uri, {"model": model, "optimizer": optim.LBFGS([model.bias, model.weight])})


@every_wrapper
@pytest.mark.parametrize("head", ["c", "x"], ids=["resized", "replaced"])
def test_without_strict_the_parameters_that_fit_get_their_state(uri, wrap, head):
    state = saved(uri, job(wrap))
    fresh = restore(uri, job(wrap, [head + "ab"], layers("a", "b", head, c=5)), strict=False)
    assert moments(fresh, head) == exact({})
    train(state), train(fresh)
    assert [moments(fresh, name) for name in "ab"] == [moments(state, name) for name in "ab"]


def test_state_is_left_out_with_the_weights_that_a_hook_drops(uri, caplog):
    def keep_head(module, entries, prefix, *_):
        entries.update(module.state_dict(prefix=prefix))

    state, fresh = saved(uri, job()), job(model=layers(c=5))
    fresh["model"]["c"].register_load_state_dict_pre_hook(keep_head)
    restore(uri, fresh)
    assert (moments(fresh, "a"), moments(fresh, "c")) == (moments(state, "a"), exact({}))
    assert "leaves out the saved state of state['model'].c.weight" in caplog.text


def test_state_suits_a_parameter_that_its_module_resizes(uri):
    def resize(module, entries, prefix, *_):
        for name, parameter in module.named_parameters():
            parameter.data = torch.empty_like(entries[prefix + name])

    state, fresh = saved(uri, job(model=layers(c=5))), job()
    fresh["model"]["c"].register_load_state_dict_pre_hook(resize)
    assert train(restore(uri, fresh)) == train(state)


@pytest.mark.parametrize("kind", [optim.NAdam, optim.Adafactor])
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float64)], ids=str
)
def test_without_strict_state_follows_its_parameter_to_another_dtype(uri, kind, dtypes):
    state, fresh = (
        {"model": (m := layers().to(dtype)), "optimizer": kind(m.parameters())} for dtype in dtypes
    )
    saved(uri, state)
    restore(uri, fresh, strict=False)
    old, new = (each["optimizer"].state[each["model"]["a"].weight] for each in (state, fresh))
    assert exact(new) == exact(
        {key: value.to(dtypes[1]) if value.ndim else value for key, value in old.items()}
    )
    train(fresh)


def test_a_load_hook_may_change_groups_and_shapes(uri):
    def adapt(optimizer, state):
        del state["param_groups"][1]
        state["state"] = {number: state["state"][number] for number in (0, 1)}

    def widen(optimizer, state):
        for entry in (state["state"][0], state["state"][1]):
            entry.update({key: torch.cat([value, value]) for key, value in entry.items() if value.ndim})

    state = saved(uri, job(groups=("a", "bc")))
    for hook, model, groups in (adapt, layers("a"), ["a"]), (widen, layers(a=6), ("a", "bc")):
        fresh = job(groups=groups, model=model)
        fresh["optimizer"].register_load_state_dict_pre_hook(hook)
        restore(uri, fresh, only="optimizer")
        old, new = (each["optimizer"].state[each["model"]["a"].weight]["exp_avg"] for each in (state, fresh))
        assert new.shape == model["a"].weight.shape and torch.equal(new[:3], old)


def test_what_a_load_hook_changes_is_not_put_back(uri):
    state, fresh = (job(model=layers().bfloat16()) for _ in range(2))
    state["optimizer"].state[state["model"]["a"].weight].update(step=torch.tensor(1.0), master=torch.ones(3))
    save(uri, state)
    weight = fresh["model"]["a"].weight
    fresh["optimizer"].register_load_state_dict_post_hook(lambda own: own.state[weight]["master"].zero_())
    assert not restore(uri, fresh)["optimizer"].state[weight]["master"].any()


def test_column_major_state_comes_back_column_major(uri):
    def with_bases(transposed):
        state = job()
        for name in "ab":
            basis = torch.randn(3, 3)
            entry = {"step": torch.ones(()), "basis": basis.t() if name == transposed else basis}
            state["optimizer"].state[state["model"][name].weight] = entry
        return state

    save(uri, state := with_bases("a"))
    for fresh in job(), with_bases("a"), with_bases("b"):
        entries = restore(uri, fresh)["optimizer"].state
        assert [entries[fresh["model"][name].weight]["basis"].stride() for name in "ab"] == [(1, 3), (3, 1)]
        assert moments(fresh, "a") == moments(state, "a")
