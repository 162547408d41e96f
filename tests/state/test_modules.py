"""Modules: wrappers, ties, and those that load in their own way."""

from collections import namedtuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

import cloudckpt
from tests.state.support import Holder, exact, restore, save


class Net(nn.Module):
    def __init__(self, wrap_child=lambda child: child):
        super().__init__()
        self.block = nn.Sequential(wrap_child(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))))
        self.module = nn.Linear(3, 1)  # no wrapper, in spite of its name


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


WRAPPED = {
    "DataParallel": lambda: nn.DataParallel(Net()),
    "compiled": lambda: compiled(Net()),
    "DDP over a compiled child": lambda: nn.parallel.DistributedDataParallel(Net(compiled)),
    "compiled DDP": lambda: compiled(nn.parallel.DistributedDataParallel(Net(nn.DataParallel))),
    "activation checkpointing": lambda: Net(lambda child: checkpoint_wrapper(compiled(child))),
    "DataParallel over TorchScript": pytest.param(
        lambda: nn.DataParallel(Net(torch.jit.script)),
        marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
    ),
}


def values(module):
    return exact([tensor.detach().cpu() for tensor in module.state_dict().values()])


@pytest.mark.parametrize("wrapped", WRAPPED.values(), ids=list(WRAPPED))
def test_wrappers_leave_no_trace(uri, process_group, wrapped):
    first, bare, last = wrapped(), Net(), wrapped()
    save(uri, {"model": first})
    assert list(cloudckpt.load(uri)["model"]) == list(bare.state_dict())
    Net().load_state_dict(cloudckpt.load(uri)["model"])
    save(uri, restore(uri, {"model": bare}), step=2)
    restore(uri, {"model": last})
    assert values(first) == values(bare) == values(last)


def test_a_real_mismatch_under_a_wrapper_raises(uri):
    save(uri, {"model": nn.DataParallel(Net(compiled))})
    other = Net()
    other.module = nn.Linear(3, 2)
    with pytest.raises(cloudckpt.MismatchError, match=r"\['module.weight'\] is float32 \[2, 3\] here"):
        restore(uri, {"model": other})


def language_model(tied=True):
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def test_tied_weights_are_stored_once_and_stay_tied(uri):
    model, live = language_model(), language_model()
    checkpoint = save(uri, {"model": model, "parameters": [model[0].weight, model[1].weight]})
    assert checkpoint.size == checkpoint.uploaded_bytes == 3200
    loaded = cloudckpt.load(uri)
    assert loaded["model"]["0.weight"] is loaded["model"]["1.weight"]
    assert loaded["parameters"][0] is loaded["parameters"][1]
    restore(uri, {"model": live}, only="model")
    assert live[0].weight is live[1].weight
    assert values(live) == values(model)


def test_tied_weights_fill_an_untied_model_and_leave_it_untied(uri):
    model, live = language_model(), language_model(tied=False)
    save(uri, {"model": model})
    restore(uri, {"model": live})
    assert values(live) == values(model)
    assert live[0].weight.data_ptr() != live[1].weight.data_ptr()


def test_different_weights_do_not_fit_a_tied_model(uri):
    save(uri, {"model": language_model(tied=False)})
    with pytest.raises(cloudckpt.MismatchError, match="is tied"):
        restore(uri, {"model": language_model()})


def test_a_copy_that_starts_as_an_alias_of_the_model_does_not_overwrite_it(uri):
    model, live = nn.Linear(2, 2), nn.Linear(2, 2)
    save(uri, {"best": torch.zeros(2, 2), "model": model})
    state = restore(uri, {"best": live.weight.detach(), "model": live})
    assert values(live) == values(model)
    assert not state["best"].any()


def test_a_lazy_model_and_its_optimizer_take_their_shapes_from_the_checkpoint(uri):
    def make():
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
        return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}

    def train(state):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(15.0).view(5, 3)).pow(3).sum().backward()
        state["optimizer"].step()
        return values(state["model"])

    state = make()
    train(state)
    save(uri, state)
    assert train(restore(uri, make())) == train(state)


class Odd(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.extra = {"calls": n, "table": torch.arange(n)}
        self.register_buffer("repeated", torch.full((3,), float(n)).expand(2, 3))
        self.register_buffer("adjacency", (torch.arange(9.0).view(3, 3) % n).to_sparse())
        self.register_buffer("cache", torch.full((1,), n), persistent=False)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_and_expanded_and_sparse_buffers(uri):
    save(uri, {"model": nn.Sequential(Odd(5))})
    live = restore(uri, {"model": nn.Sequential(Odd(2))})["model"]
    assert exact(live.state_dict()) == exact(nn.Sequential(Odd(5)).state_dict())
    assert live[0].cache.item() == 2


def test_buffers_that_a_module_sizes_as_it_loads(uri):
    observer = PerChannelMinMaxObserver()
    observer(torch.randn(4, 5))
    save(uri, {"observer": observer})
    assert values(restore(uri, {"observer": PerChannelMinMaxObserver()})["observer"]) == values(observer)


@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.spectral_norm,
        lambda module: prune.random_unstructured(module, "weight", 0.5),
    ],
)
def test_parametrized_modules_compute_the_same(uri, change):
    model, live, batch = change(nn.Linear(4, 3)), change(nn.Linear(4, 3)), torch.randn(2, 4)
    model(batch)
    save(uri, {"model": model})
    restore(uri, {"model": live})
    assert torch.equal(live(batch), model(batch))


def test_load_hooks_run_and_see_the_saved_version(uri):
    class Versioned(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.loaded_version = metadata["version"]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    model = nn.Sequential(Versioned(1, 1))
    model[0]._version = 7
    save(uri, {"model": nn.DataParallel(model)})
    assert restore(uri, {"model": nn.Sequential(Versioned(1, 1))})["model"][0].loaded_version == 7


def test_a_model_built_in_inference_mode_is_restored_outside_it(uri):
    model = Net()
    save(uri, {"model": model})
    with torch.inference_mode():
        live = Net()
    assert values(restore(uri, {"model": live})["model"]) == values(model)


Pair = namedtuple("Pair", "count tensor")


@pytest.mark.parametrize(
    ("pack", "get_count"),
    [
        (lambda *items: cloudckpt.PerRank(items), lambda state: state.value[0]),
        (lambda *items: cloudckpt.PerRank(Pair(*items)), lambda state: state.value.count),
        (lambda count, _: Holder(count=count), lambda state: state.count),
    ],
    ids=["tuple", "named tuple", "object"],
)
def test_extra_state_is_restored_before_its_module_reads_it(uri, pack, get_count):
    class Counting(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.count = count

        def get_extra_state(self):
            return pack(self.count, torch.ones(1))

        def set_extra_state(self, state):
            self.count = get_count(state)

    save(uri, {"model": Counting(7)})
    assert restore(uri, {"model": Counting(0)})["model"].count == 7
