"""Small runs side by side, and a store plug-in with only the methods that the first release asked for."""

from types import SimpleNamespace

import pytest
import torch

from cloudckpt.stores import _registry
from cloudckpt.stores._local import LocalStore
from tests.cli.runs import job
from tests.support.locations import Location


def below(place, name):
    return Location.of(f"{place.uri}/{name}", place.options)


def state_at(step):
    return {"frozen": torch.arange(20_000.0), "weight": torch.full((500,), float(step))}


def finished(place, steps=(1,), backup=None, final=True, **settings):
    with job(place, backup, **settings) as ckpt:
        for step in steps:
            ckpt.save(
                step, state_at(step), metrics={"loss": abs(step - 2)}, final=final and step == steps[-1]
            )
            ckpt.wait()


@pytest.fixture
def plugin(monkeypatch):
    """`old://PATH` is a folder. The fixture is a list of functions, which are called before each call."""
    hooks = []

    def open_store(uri, options, **limits):
        store = LocalStore(uri.removeprefix("old:/"), options, **limits)

        def hooked(name):
            def call(*arguments, **keywords):
                for hook in [*hooks]:
                    hook(name, *arguments)
                return getattr(store, name)(*arguments, **keywords)

            return call

        names = ("create", "upload", "read", "list", "delete", "abort_uploads")
        return SimpleNamespace(object_size=store.object_size, **{name: hooked(name) for name in names})

    monkeypatch.setattr(
        _registry, "find_store_plugins", lambda: {"old": SimpleNamespace(load=lambda: open_store)}
    )
    return hooks
