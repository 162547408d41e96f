"""Small jobs with an optimizer, and ways to train, save and compare them."""

import pytest
from torch import nn, optim

from tests.state.support import exact, save
from tests.state.wrappers import WRAPPERS

every_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def layers(*names, **widths):
    """Layers of one shape, so that state in the wrong place would load without an error."""
    return nn.ModuleDict({name: nn.Linear(3, widths.get(name, 3)) for name in names or "abc"})


def job(wrap=WRAPPERS["bare"], groups=("abc",), model=None):
    model = layers() if model is None else model
    listed = [{"params": [p for name in group for p in model[name].parameters()]} for group in groups]
    return {"optimizer": wrap(optim.Adam(listed, lr=0.1)), "model": model}


def train(state, steps=3):
    model = state["model"]
    for _ in range(steps):
        model.zero_grad()
        sum((p * 3).sin().sum() for p in model.parameters()).backward()
        state["optimizer"].step()
        if "scheduler" in state:
            state["scheduler"].step()
    return exact(dict(sorted(model.state_dict().items())))


def saved(uri, state):
    train(state)
    save(uri, state, resume="none")  # so that it may follow an earlier save
    return state


def moments(state, name):
    optimizer = getattr(state["optimizer"], "base", state["optimizer"])
    return exact(optimizer.state.get(state["model"][name].weight, {}))
