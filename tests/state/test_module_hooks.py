"""A module's own load code has the last word on its state, as it has after `torch.load`."""

import copy
import gc
import logging
import weakref
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import cloudckpt
from tests.state.support import exact, restore, save
from tests.state.test_modules import compiled, language_model, process_group, values  # noqa: F401


class Lookup(nn.Module):
    """Its table is empty until it is trained, and takes the saved size."""

    def __init__(self, size=0):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.register_buffer("table", torch.rand(size))

    def load_state_dict(self, state):
        self.table = torch.empty_like(state["table"])
        return super().load_state_dict(state)


class FreshHead(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.Linear(2, 2))

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({k: v for k, v in state.items() if k.startswith("0.")}, strict=False)


class Packed(nn.Linear):
    """Saves under names and in a dtype of its own."""

    def __init__(self):
        super().__init__(2, 3)

    def state_dict(self, *args, **options):
        return {"w": self.weight.detach().t().half(), "rest": {"b": self.bias.detach(), "format": 2}}

    def load_state_dict(self, state):
        return super().load_state_dict({"weight": state["w"].t(), "bias": state["rest"]["b"]})


class Positions(nn.Module):
    def __init__(self, length):
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(1, 2, length))

    def _load_from_state_dict(self, state, prefix, *rest):
        key = prefix + "embedding"
        state[key] = nn.functional.interpolate(state[key], self.embedding.shape[-1], mode="linear")
        super()._load_from_state_dict(state, prefix, *rest)


class Assigning(nn.Linear):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state, strict, assign=True)


def hooked(before=None, after=None, module=None):
    module = nn.Linear(2, 2) if module is None else module
    if before:
        module.register_load_state_dict_pre_hook(lambda own, state, prefix, *_: before(own, state, prefix))
    if after:
        module.register_load_state_dict_post_hook(lambda _, keys: after(keys))
    return module


def average(module, state, prefix):
    state[prefix + "weight"] = (state[prefix + "weight"] + module.weight) / 2


def double_in_place(module, state, prefix):
    state[prefix + "weight"].mul_(2)


def reset(module, state, prefix):
    module.reset_parameters()


def rename(module, state, prefix):
    state[prefix + "weight"] = state.pop(prefix + "kernel")


def widen(module, state, prefix):
    state[prefix + "weight"] = state[prefix + "weight"].float()
    state[prefix + "bias"] = state[prefix + "bias"].float()


def nothing(*_):
    pass


def old_layer():
    return nn.ParameterDict({"kernel": torch.randn(2, 2), "bias": torch.randn(2)})


def old_weight_norm():
    return nn.ParameterDict(
        {"weight_g": torch.rand(2, 1), "weight_v": torch.rand(2, 2), "bias": torch.rand(2)}
    )


def old_batch_norm():
    module = nn.BatchNorm1d(2)
    module(torch.randn(4, 2))
    module._version, module.num_batches_tracked = 1, None
    return module


def child(module):
    return nn.Sequential(nn.Linear(2, 2), nn.Sequential(module))


# Each gives the module that is saved, and the one that is restored.
CASES = {
    "resize": lambda: (Lookup(5), Lookup()),
    "drop": lambda: (FreshHead(), FreshHead()),
    "own format": lambda: (Packed(), Packed()),
    "assign on the meta device": lambda: (nn.Linear(2, 2), Assigning(2, 2, device="meta")),
    "interpolate": lambda: (child(Positions(3)), child(Positions(7))),
    "read the live value": lambda: (child(nn.Linear(2, 2)), child(hooked(average))),
    "change the saved value": lambda: (child(nn.Linear(2, 2)), child(hooked(double_in_place))),
    "reset first": lambda: (child(nn.Linear(2, 2)), child(hooked(reset))),
    "rename": lambda: (child(old_layer()), child(hooked(rename))),
    "convert": lambda: (child(nn.Linear(2, 2).half()), child(hooked(widen))),
    "forgive a missing key": lambda: (
        child(nn.Linear(2, 2, bias=False)),
        child(hooked(after=lambda keys: keys.missing_keys.clear())),
    ),
    "forgive an extra key": lambda: (
        child(nn.Linear(2, 2)),
        child(hooked(after=lambda keys: keys.unexpected_keys.clear(), module=nn.Linear(2, 2, bias=False))),
    ),
    "old weight norm": lambda: (
        child(old_weight_norm()),
        child(parametrizations.weight_norm(nn.Linear(2, 2))),
    ),
    "old batch norm": lambda: (child(old_batch_norm()), child(nn.BatchNorm1d(2))),
}
WRAPPERS = {
    "bare": lambda module: module,
    "compiled DataParallel": lambda module: compiled(nn.DataParallel(module)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=list(WRAPPERS))
@pytest.mark.parametrize("make", CASES.values(), ids=list(CASES))
def test_the_result_is_that_of_load_state_dict(uri, make, wrap, caplog):
    torch.manual_seed(1)
    model, expected = make()
    torch.manual_seed(1)
    _, live = make()
    expected.load_state_dict(copy.deepcopy(model.state_dict()))
    save(uri, {"model": wrap(model)})
    restore(uri, {"model": wrap(live)})
    assert exact(dict(nn.Module.state_dict(live.cpu()))) == exact(dict(nn.Module.state_dict(expected)))
    assert not caplog.records


@pytest.mark.usefixtures("process_group")
def test_an_override_runs_under_ddp(uri):
    model, live = Lookup(5), Lookup()
    save(uri, {"model": model})
    restore(uri, {"model": nn.parallel.DistributedDataParallel(live)})
    assert values(live) == values(model)


@pytest.mark.parametrize("wrap", [compiled, checkpoint_wrapper, lambda m: checkpoint_wrapper(compiled(m))])
def test_a_hook_below_a_wrapper_finds_its_old_keys(uri, wrap):
    old, layer = old_layer(), hooked(rename)
    save(uri, {"model": child(old)})
    restore(uri, {"model": child(wrap(layer))})
    assert torch.equal(layer.weight, old["kernel"])


def test_hooks_run_once_and_none_of_ours_stays(uri):
    calls = []
    live = child(hooked(lambda *_: calls.append("before"), lambda _: calls.append("after")))
    save(uri, {"model": live})
    restore(uri, {"model": live})
    assert calls == ["before", "after"]
    live.load_state_dict(copy.deepcopy(live).double().state_dict())  # a hook of ours would refuse the dtype


def test_the_copies_are_freed_without_a_garbage_collection(uri):
    copies = []
    live = hooked(lambda _, state, prefix: copies.append(weakref.ref(state["weight"])))
    state = {"model": live, "optimizer": torch.optim.SGD(live.parameters()), "x": [torch.ones(1), 1]}
    save(uri, state)
    gc.disable()
    try:
        restore(uri, state)
        assert [reference() for reference in copies] == [None]
    finally:
        gc.enable()


class Adapter(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))


class TrainableOnly(Adapter):
    def state_dict(self, *args, **options):
        return {k: v.clone() for k, v in super().state_dict(*args, **options).items() if "0." not in k}


class TrainableOnlyWithOverride(TrainableOnly):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state, strict)


def trainable_only_by_hook():
    def leave_out(module, state, prefix, metadata):
        del state[prefix + "0.weight"], state[prefix + "0.bias"]

    module = Adapter()
    module.register_state_dict_post_hook(leave_out)
    return module


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=list(WRAPPERS))
@pytest.mark.parametrize("make", [TrainableOnly, TrainableOnlyWithOverride, trainable_only_by_hook])
def test_weights_that_a_module_does_not_save_are_not_missing(uri, make, wrap):
    model, live = make(), make()
    frozen = values(live[0])
    save(uri, {"model": model})
    assert list(cloudckpt.load(uri)["model"]) == ["1.weight", "1.bias"]
    restore(uri, {"model": wrap(live)})
    assert (values(live[0]), values(live[1])) == (frozen, values(model[1]))

    save(uri, {"model": (whole := Adapter())}, step=2)
    restore(uri, {"model": wrap(live)})
    assert values(live[0]) == values(whole[0])


class Rounding(nn.Linear):
    def state_dict(self, *args, **options):
        return {key: value.half() for key, value in super().state_dict(*args, **options).items()}


class Transposing(nn.Linear):
    def state_dict(self, *args, **options):
        return {key: value.t() for key, value in super().state_dict(*args, **options).items()}

    def load_state_dict(self, state):
        return super().load_state_dict({key: value.t() for key, value in state.items()})


class Prefixing(nn.Linear):
    def state_dict(self, *args, **options):
        return {f"net.{key}": value for key, value in super().state_dict(*args, **options).items()}

    def load_state_dict(self, state):
        return super().load_state_dict({name: state[f"net.{name}"] for name in ("weight", "bias")})


@pytest.mark.parametrize("as_object", [True, False], ids=["the wrapper", "its state dict"])
@pytest.mark.parametrize(
    "make",
    [
        TrainableOnly,
        TrainableOnlyWithOverride,
        *(partial(k, 2, 2) for k in (Rounding, Transposing, Prefixing)),
    ],
)
def test_behind_a_wrapper_no_weight_is_lost_that_torch_would_save(uri, make, as_object):
    """The first release stored the wrapper's state dict, which ignores what an override returns."""
    model, live = make(), make()
    wrapper = nn.DataParallel(model)
    bare = {key.removeprefix("module."): value for key, value in wrapper.state_dict().items()}
    save(uri, {"model": wrapper if as_object else bare})
    restore(uri, {"model": nn.DataParallel(live)})
    assert exact(nn.Module.state_dict(live)) == exact(nn.Module.state_dict(model))


def test_fabrics_wrapper_is_read_in_place_and_names_its_parameters(uri, caplog):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu")

    def make(step):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        return model, torch.optim.Adam(list(model.parameters())[::step])

    (model, optimizer), (live, live_optimizer) = make(1), make(-1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    save(uri, {"model": model, "optimizer": optimizer})
    state = dict(zip(("model", "optimizer"), fabric.setup(live, live_optimizer), strict=True))
    restore(uri, state)
    assert values(live) == values(model)
    assert exact(live_optimizer.state[live[0].bias]) == exact(optimizer.state[model[0].bias])
    assert not [record for record in caplog.records if record.name == "cloudckpt"]
    live[1].bias = nn.Parameter(torch.ones(3))
    with pytest.raises(cloudckpt.MismatchError, match="nothing was changed"):  # so no copy was made
        restore(uri, state, only="model")


def test_without_memory_for_a_copy_the_weights_are_read_in_place(uri, monkeypatch, caplog):
    size = 18 << 20
    save(uri, {"model": nn.ParameterDict({"weight": torch.ones(size), "kernel": torch.ones(1)})})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=0))

    def drop_kernel(module, state, prefix):
        del state["kernel"]

    live = hooked(drop_kernel, module=nn.ParameterDict({"weight": torch.zeros(size)}))
    assert restore(uri, {"model": live})["model"]["weight"].all()
    assert "no memory for a copy of 1 tensor(s)" in caplog.text
    with pytest.raises(cloudckpt.CheckpointError, match=r"does not fit in memory.*load code needs a copy"):
        restore(uri, {"model": hooked(nothing)})


def test_a_module_that_saves_rounded_copies_takes_those_and_full_weights(uri):
    model, live = Rounding(2, 2), Rounding(2, 2)
    save(uri, {"model": model})
    assert torch.equal(restore(uri, {"model": live})["model"].weight, model.weight.half().float())
    save(uri, {"model": (full := nn.Linear(2, 2))}, step=2)
    assert torch.equal(restore(uri, {"model": live})["model"].weight, full.weight)


@pytest.mark.parametrize("hook", [None, nothing])
def test_a_buffer_that_is_none_until_used(uri, hook):
    def make(mean):
        module = nn.Module()
        module.register_buffer("mean", mean)
        return hooked(hook, module=child(module))

    save(uri, {"model": make(torch.arange(3.0))})
    assert restore(uri, {"model": make(None)})["model"][1][0].mean.tolist() == [0, 1, 2]


def test_ordinary_parts_are_checked_before_any_hook_runs(uri):
    calls = []
    save(uri, {"model": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))})
    live = nn.Sequential(hooked(lambda *_: calls.append(1)), nn.Linear(2, 2, bias=False))
    live.extend([nn.BatchNorm1d(3), nn.BatchNorm1d(2)])
    before = values(live)
    with pytest.raises(cloudckpt.MismatchError, match="nothing was changed") as error:
        restore(uri, {"model": live})
    for line in ("'1.bias'] is only in", "'2.running_mean'] is float32 [3] here", "'3.weight'] is not in"):
        assert line in str(error.value)
    assert (values(live), calls) == (before, [])


LATE_MISMATCHES = {
    "shape": (lambda: nn.Linear(3, 2), "size mismatch for 1.0.weight"),
    "dtype": (lambda: nn.Linear(2, 2).double(), "float64 .* strict=False would cast it"),
    "missing": (lambda: nn.Linear(2, 2, bias=False), "Missing key.*1.0.bias"),
    "extra": (
        lambda: nn.ParameterDict({**nn.Linear(2, 2).state_dict(), "x": torch.ones(1)}),
        "Unexpected.*1.0.x",
    ),
}


@pytest.mark.parametrize(("make", "words"), LATE_MISMATCHES.values(), ids=list(LATE_MISMATCHES))
def test_what_a_hook_does_not_mend_is_still_a_mismatch(uri, make, words):
    save(uri, {"model": child(make())})
    with pytest.raises(cloudckpt.MismatchError, match=f"(?s){words}.*partly restored"):
        restore(uri, {"model": child(hooked(nothing))})


def test_a_hook_does_not_hide_that_a_module_has_no_memory(uri):
    save(uri, {"model": nn.Linear(2, 2)})
    with pytest.raises(cloudckpt.MismatchError, match="to_empty"):
        restore(uri, {"model": hooked(nothing, module=nn.Linear(2, 2, device="meta"))})


class WithoutStrict(nn.Sequential):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.finished = True


class WithStrict(nn.Sequential):
    def load_state_dict(self, state, strict=True):
        self.finished = super().load_state_dict(state, strict).missing_keys == ["2.bias"]


@pytest.mark.parametrize("kind", [WithoutStrict, WithStrict])
def test_without_strict_an_override_loads_what_fits_and_runs_to_its_end(uri, kind, caplog):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(3, 2), nn.Linear(2, 2, bias=False), nn.Linear(1, 1))
    live = kind(nn.Linear(2, 2).double(), nn.Linear(2, 2), nn.Linear(2, 2))
    kept = live[1].weight.clone()
    save(uri, {"model": model})
    with caplog.at_level(logging.WARNING):
        restore(uri, {"model": live}, strict=False)
    assert live.finished
    assert torch.equal(live[0].weight, model[0].weight.double())
    assert torch.equal(live[1].weight, kept)
    for line in (
        "'1.weight'] is float32 [2, 2] here",
        "'2.bias'] is not in",
        "'3.bias'] is only in",
        "Cast 2",
    ):
        assert line in caplog.text


class Delegating(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state, strict=True):
        return self.inner.load_state_dict(state, strict)


def test_a_module_that_hands_its_state_to_a_child_is_judged_too(uri, caplog):
    save(uri, {"model": (model := nn.Linear(2, 2, bias=False))})
    for inner, words in (
        (nn.Linear(3, 2, bias=False), "size mismatch"),
        (copy.deepcopy(model).half(), "cast"),
    ):
        with pytest.raises(cloudckpt.MismatchError, match=words):
            restore(uri, {"model": Delegating(inner)})
    live = restore(uri, {"model": Delegating(nn.Linear(2, 2).half())}, strict=False)["model"]
    assert torch.equal(live.inner.weight, model.weight.half())
    assert "['bias'] is not in the checkpoint" in caplog.text


def test_an_alias_of_a_hooked_weight_gets_its_own_values(uri):
    model, live = nn.Linear(2, 2), hooked(nothing)
    save(uri, {"best": torch.zeros(2, 2), "model": model})
    state = restore(uri, {"best": live.weight.detach(), "model": live})
    assert values(live) == values(model)
    assert not state["best"].any()


@pytest.mark.parametrize("hook", [None, nothing])
@pytest.mark.parametrize("kept", ["0.weight", "1.weight"])
def test_one_name_of_a_tied_weight_is_enough(uri, kept, hook):
    weight, live = torch.randn(100, 8), hooked(hook, module=language_model())
    save(uri, {"model": {kept: weight}})
    restore(uri, {"model": compiled(live)})
    assert live[0].weight is live[1].weight
    assert torch.equal(live[0].weight, weight)
    with pytest.raises(cloudckpt.MismatchError, match="is not in the checkpoint"):
        restore(uri, {"model": language_model(tied=False)})


def test_one_old_name_of_a_tied_weight_is_enough(uri):
    weight, live = torch.randn(100, 8), language_model()
    hooked(rename, module=live[0])
    save(uri, {"model": {"0.kernel": weight}})
    restore(uri, {"model": live})
    assert torch.equal(live[1].weight, weight)
