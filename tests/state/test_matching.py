"""A state that does not fit is reported whole and left alone; `only` and `strict` take a part."""

import logging

import pytest
import torch
from torch import nn, optim

import cloudckpt
from tests.state.support import Holder, exact, restore, save


def stepped(kind, model):
    optimizer = kind(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer


@pytest.fixture
def saved(uri):
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("same", "wider", "typed", "gone")})
    state = {"model": model, "optimizer": stepped(optim.Adam, model), "epoch": 3, "dropped": torch.ones(1)}
    save(uri, state)
    return state


def changed():
    layers = {
        name: nn.Linear(2, 3 if name == "wider" else 2, bias=False)
        for name in ("same", "wider", "typed", "new")
    }
    model = nn.ModuleDict(layers)
    model["typed"].half()
    return {"model": model, "optimizer": optim.Adam(model.parameters()), "epoch": 0, "added": 1}


MISFITS = [
    "state['model']['wider.weight'] is float32 [3, 2] here and float32 [2, 2] in the checkpoint",
    "state['model']['typed.weight'] is float16 [2, 2] here and float32 [2, 2] in the checkpoint",
    "state['model']['new.weight'] is not in the checkpoint",
    "state['model']['gone.weight'] is only in the checkpoint",
    "state['optimizer'] has parameter 1 of shape [3, 2], and saved state of [2, 2]",
    "state['added'] is not in the checkpoint",
    "state['dropped'] is only in the checkpoint",
]


def test_a_mismatch_is_reported_whole_before_anything_changes(uri, saved):
    def everything():
        return exact([live["model"].state_dict(), live["optimizer"].state_dict(), torch.get_rng_state()])

    live = changed()
    before = everything()
    with pytest.raises(cloudckpt.MismatchError, match="strict=False") as error:
        restore(uri, live)
    assert [misfit for misfit in MISFITS if misfit not in str(error.value)] == []
    assert everything() == before
    assert live["epoch"] == 0


def test_without_strict_what_fits_is_loaded_and_the_rest_is_logged(uri, saved, caplog):
    live = changed()
    expected = {key: tensor.clone() for key, tensor in live["model"].state_dict().items()}
    expected["same.weight"] = saved["model"]["same"].weight.detach()
    expected["typed.weight"] = saved["model"]["typed"].weight.detach().half()
    with caplog.at_level(logging.WARNING):
        restore(uri, live, strict=False)
    assert [misfit for misfit in MISFITS if misfit not in caplog.text] == []
    assert exact(dict(live["model"].state_dict())) == exact(expected)
    assert (live["epoch"], live["added"], len(live["optimizer"].state)) == (3, 1, 2)


def test_only_restores_the_named_keys_and_ignores_the_others(uri, saved):
    live = restore(uri, changed(), only=["epoch", "dropped"])
    assert (live["epoch"], live["dropped"].tolist(), len(live["optimizer"].state)) == (3, [1], 0)
    assert cloudckpt.load(uri, only="epoch") == {"epoch": 3}


def test_only_reads_no_other_bytes(uri):
    save(uri, {"model": torch.ones(1000), "optimizer": torch.zeros(2000)})
    max((uri / "data").iterdir(), key=lambda path: path.stat().st_size).unlink()
    assert cloudckpt.load(uri, only="model")["model"].sum() == 1000
    with pytest.raises(cloudckpt.CorruptionError):
        cloudckpt.load(uri)


def test_only_with_an_unknown_key_names_the_nearest(uri, saved):
    for read in (lambda: cloudckpt.load(uri, only="modle"), lambda: restore(uri, changed(), only="modle")):
        with pytest.raises(cloudckpt.MismatchError, match="Did you mean 'model'"):
            read()


def test_plain_values_are_added_to_the_dict(uri):
    save(uri, {"epoch": 3, "history": {"loss": [1.0]}})
    assert restore(uri, {}) == {"epoch": 3, "history": {"loss": [1.0]}}


def sgd():
    return optim.SGD(nn.Linear(1, 1).parameters())


OTHER_KINDS = {
    "number for a tensor": lambda: (1.0, torch.ones(())),
    "dense for sparse": lambda: (torch.eye(2), torch.eye(2).to_sparse()),
    "sparse of another shape": lambda: (torch.eye(3).to_sparse(), torch.eye(2).to_sparse()),
    "tensor for a module": lambda: (torch.ones(1), nn.Linear(1, 1)),
    "module on the meta device": lambda: (nn.Linear(1, 1), nn.Linear(1, 1, device="meta")),
    "module for an optimizer": lambda: (nn.Linear(1, 1), sgd()),
    "Adam for SGD": lambda: (stepped(optim.Adam, nn.Linear(1, 1)), sgd()),
    "fewer parameters": lambda: (optim.SGD([nn.Parameter(torch.ones(1))]), sgd()),
    "another scheduler": lambda: (optim.lr_scheduler.StepLR(sgd(), 1), optim.lr_scheduler.LinearLR(sgd())),
    "shorter list": lambda: ([torch.ones(1)], [torch.ones(1), torch.ones(1)]),
    "list for a dict": lambda: ([torch.ones(1)], {"a": torch.ones(1)}),
    "number for a folder": lambda: (1, cloudckpt.Folder("unused")),
}


@pytest.mark.parametrize("make", OTHER_KINDS.values(), ids=list(OTHER_KINDS))
def test_a_value_of_another_kind_is_a_mismatch(uri, make):
    there, here = make()
    save(uri, {"first": torch.ones(1), "x": there})
    live = {"first": torch.zeros(1), "x": here}
    with pytest.raises(cloudckpt.MismatchError, match=r"nothing was changed:\n  state\['x'\]"):
        restore(uri, live)
    assert live["first"] == 0


def test_an_object_that_refuses_its_state_is_named(uri):
    class Picky(Holder):
        def load_state_dict(self, state):
            raise KeyError("momentum")

    save(uri, {"x": Holder(a=1)})
    with pytest.raises(cloudckpt.MismatchError, match=r"state\['x'\] rejected .*momentum.*partly restored"):
        restore(uri, {"x": Picky()})
