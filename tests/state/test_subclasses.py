"""Tensor subclasses that have `__tensor_flatten__`."""

import dataclasses
import enum

import pytest
import torch
from torch import nn

import cloudckpt
from tests.state.support import Holder, exact, restore, save


class Rounding(enum.Enum):
    DOWN = 1
    UP = 2


@dataclasses.dataclass
class Recipe:
    rounding: Rounding = Rounding.DOWN
    factor: float = 1.0


class Scaled(torch.Tensor):
    """Has only the operations that a module needs to hold it, so a restore cannot lean on `copy_`."""

    def __new__(cls, codes, scale, recipe):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scale, recipe):
        self.codes, self.scale, self.recipe = codes, scale, recipe

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.recipe

    @classmethod
    def __tensor_unflatten__(cls, inner, recipe, size, stride):
        return cls(inner["codes"], inner["scale"], recipe)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args, kwargs=None):
        if operation is not torch.ops.aten.detach.default:
            return NotImplemented
        return cls(args[0].codes, args[0].scale, args[0].recipe)

    __torch_function__ = torch._C._disabled_torch_function_impl


def scaled(nested=False, shape=(2, 3), kind=Scaled, **recipe):
    codes = scaled(shape=shape, **recipe) if nested else torch.randint(99, shape, dtype=torch.int8)
    return kind(codes, torch.rand(2), Recipe(**recipe))


def parts(tensor):
    if not hasattr(tensor, "__tensor_flatten__"):
        return exact(tensor.detach())
    names, context = tensor.__tensor_flatten__()
    return type(tensor), tensor.dtype, context, {name: parts(getattr(tensor, name)) for name in names}


def new_class():
    """One that no other test has registered."""
    return type(f"Scaled{len(Scaled.__subclasses__())}", (Scaled,), {})


def everywhere(**options):
    model = nn.Module()
    model.weight = nn.Parameter(scaled(**options), requires_grad=False)
    model.register_buffer("table", scaled(**options))
    return {"model": model, "bare": [scaled(**options)], "object": Holder(x=nn.Parameter(scaled(**options)))}


def tensors(state):
    return [state["model"].weight, state["model"].table, state["bare"][0], state["object"].x]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("recipe", [{}, {"rounding": Rounding.UP, "factor": 0.5}], ids=["same", "changed"])
def test_a_live_subclass_is_filled_in_place_and_takes_the_saved_context(uri, nested, recipe, caplog):
    saved, live = everywhere(nested=nested, **recipe), everywhere(nested=nested)
    before = [(id(tensor), tensor.scale.data_ptr()) for tensor in tensors(live)]
    save(uri, saved)
    restore(uri, live)
    assert list(map(parts, tensors(live))) == list(map(parts, tensors(saved)))
    assert [(id(tensor), tensor.scale.data_ptr()) for tensor in tensors(live)] == before
    assert ("had other settings than in the checkpoint" in caplog.text) == bool(recipe)


def test_a_background_save_takes_the_values_of_its_moment(uri):
    tensor = scaled(nested=True)
    expected = parts(tensor)
    with cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.save_async(1, {"x": tensor})
        tensor.codes.codes.zero_()
        tensor.scale.zero_()
    assert parts(restore(uri, {"x": tensor})["x"]) == expected


def test_load_gives_plain_data_until_the_classes_are_declared(uri):
    kind = new_class()
    tensor = nn.Parameter(scaled(kind=kind))
    save(uri, {"x": tensor})
    plain = cloudckpt.load(uri)["x"]
    assert (plain["class"], plain["dtype"]) == (f"{__name__}.{kind.__name__}", torch.float32)
    assert (plain["shape"], plain["context"]) == ((2, 3), {"rounding": 1, "factor": 1.0})
    assert exact(plain["tensors"]) == exact({"codes": tensor.codes, "scale": tensor.scale})
    with torch.serialization.safe_globals([kind]):
        assert cloudckpt.load(uri)["x"]["context"] == plain["context"]  # a Recipe is still unknown
    with torch.serialization.safe_globals([kind, Recipe]):
        loaded = cloudckpt.load(uri)["x"]
    assert isinstance(loaded, nn.Parameter)
    assert parts(loaded) == parts(tensor)


def test_without_a_live_tensor_the_class_comes_from_another_or_from_register(uri, caplog):
    kind = new_class()
    tensor = scaled(kind=kind)
    save(uri, {"object": Holder(x=tensor), "other": scaled(kind=kind, shape=(1,)), "recipe": Recipe()})
    live = restore(uri, {"object": Holder(x=None), "other": scaled(kind=kind, shape=(1,))}, only="object")
    assert parts(live["object"].x) == parts(tensor)

    live = {"object": Holder(x=None), "recipe": Recipe()}
    with pytest.raises(
        cloudckpt.MismatchError, match=rf"(?s)nothing was changed.*register\({kind.__name__}\)"
    ):
        restore(uri, live, only="object")
    assert restore(uri, live, only="object", strict=False)["object"].x is None
    cloudckpt.register(kind)
    assert parts(restore(uri, live, only="object")["object"].x) == parts(tensor)


MISFITS = {
    "is a plain tensor here and a Scaled": lambda: (scaled(), torch.ones(2, 3)),
    "is a Scaled here and a plain tensor": lambda: (torch.ones(2, 3), scaled()),
    r"is float32 \[4\] here and float32 \[2, 3\]": lambda: (scaled(), scaled(shape=(4,))),
    "has a codes that is a Scaled here": lambda: (scaled(), scaled(nested=True)),
}


@pytest.mark.parametrize("words", MISFITS)
def test_a_subclass_that_differs_is_a_mismatch(uri, words):
    there, here = MISFITS[words]()
    before = parts(here)
    save(uri, {"x": there})
    with pytest.raises(cloudckpt.MismatchError, match=words):
        restore(uri, {"x": here})
    assert parts(restore(uri, {"x": here}, strict=False)["x"]) == before


class Unbuildable(Scaled):
    @classmethod
    def __tensor_unflatten__(cls, *_):
        raise NotImplementedError


def optimizer_with(tensor):
    optimizer = torch.optim.SGD([parameter := nn.Parameter(torch.ones(2, 3))])
    optimizer.state[parameter]["momentum_buffer"] = tensor
    return optimizer


REFUSED = {
    "put together again": lambda: scaled(kind=Unbuildable),
    r"\['context'\]: it is a builtins.object": lambda: Scaled(torch.ones(1), torch.ones(1), object()),
    "an object in its context": lambda: Scaled(torch.ones(1), torch.ones(1), [nn.ReLU()]),
    "new optimizer could not rebuild. Call cloudckpt.register": lambda: optimizer_with(scaled()),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_could_not_be_restored_is_not_saved(uri, words):
    with pytest.raises(cloudckpt.UnsupportedValueError, match=words):
        save(uri, {"x": [REFUSED[words]()]})


def test_a_dcp_save_refuses_a_subclass_inside_a_value(uri):
    import torch.distributed.checkpoint as dcp

    from cloudckpt.integrations.dcp import StorageWriter

    with cloudckpt.Checkpointer(uri) as ckpt, pytest.raises(dcp.CheckpointException, match="it is a Scaled"):
        dcp.save({"x": (1, scaled())}, storage_writer=StorageWriter(ckpt, 1))


def test_a_context_may_hold_tensors_classes_and_devices(uri):
    def make(number):
        return Scaled(torch.ones(1), torch.ones(1), (torch.rand(2), Recipe, torch.device("cuda", number)))

    save(uri, {"x": (tensor := make(1))})
    noise, kind, device = restore(uri, {"x": make(0)})["x"].recipe
    assert (noise.tolist(), kind, device.type) == (tensor.recipe[0].tolist(), Recipe, "cuda")
