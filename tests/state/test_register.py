"""`register` teaches cloudckpt a class of the user's."""

import dataclasses
import re
import threading

import pydantic
import pytest
import torch
from torch import nn

import cloudckpt
from tests.state.support import Holder, exact, restore, save


def test_a_registered_class_is_rebuilt_and_the_live_instance_is_kept(uri):
    class Replay:
        def __init__(self, frames, head):
            self.frames, self.head, self.lock = frames, head, threading.Lock()

    saved, live = (Replay(torch.randn(n), nn.Linear(1, 1)) for n in (5, 0))
    with pytest.raises(cloudckpt.UnsupportedValueError, match=r"cloudckpt\.register"):
        save(uri, {"x": saved})
    cloudckpt.register(Replay, lambda replay: (replay.frames, replay.head), lambda plain: Replay(*plain))
    save(uri, {"x": saved})
    head = live.head
    assert restore(uri, {"x": live})["x"] is live
    assert live.head is head
    assert exact([live.frames, head.state_dict()]) == exact([saved.frames, saved.head.state_dict()])
    assert exact(cloudckpt.load(uri)["x"].frames) == exact(saved.frames)


def test_an_ordinary_class_needs_no_functions(uri):
    @cloudckpt.register
    class Meter:
        def __init__(self, total):
            self.total = total

    live = Meter(0)
    save(uri, {"one": Meter(3), "many": [Meter(4)]})
    assert (restore(uri, {"one": live, "many": []})["many"][0].total, live.total) == (4, 3)


def test_one_instance_in_two_places_stays_one_unless_the_saved_ones_differ(uri):
    @dataclasses.dataclass(eq=False)
    class Meter:
        total: int

    save(uri, {"one": Meter(3), "all": [Meter(3), Meter(4)]})
    live = Meter(0)
    same, other = restore(uri, {"one": live, "all": [live, live]})["all"]
    assert (same is live, live.total, other.total) == (True, 3, 4)


def test_shared_instances_are_never_changed(uri):
    class Task:
        def __init__(self, name):
            self.name = name

    tasks = {name: Task(name) for name in "ab"}
    cloudckpt.register(Task, lambda task: task.name, tasks.__getitem__)
    save(uri, {"x": tasks["b"], "scores": {tasks["a"]: 1}})
    assert restore(uri, {"x": tasks["a"], "scores": {}}) == {"x": tasks["b"], "scores": {tasks["a"]: 1}}
    assert tasks["a"].name == "a"


def test_from_plain_takes_what_was_saved_before_the_class_was_registered(uri):
    @dataclasses.dataclass
    class Size:
        bytes: int

    save(uri, {"x": Size(2048)})
    cloudckpt.register(Size, dataclasses.asdict, lambda plain: Size(plain["bytes"] // 1024))
    assert restore(uri, {"x": None}) == {"x": Size(2)}


@pytest.mark.parametrize("plain", [1, torch.ones(1)], ids=["number", "tensor"])
def test_a_function_that_fails_is_reported(uri, plain):
    class Picky:
        pass

    def refuse(_):
        raise KeyError("version")

    cloudckpt.register(Picky, refuse, refuse)
    with pytest.raises(cloudckpt.UnsupportedValueError, match=r"state\['x'\].*version"):
        save(uri, {"x": Picky()})
    cloudckpt.register(Picky, lambda _: plain, refuse)
    save(uri, {"x": Picky()})
    for read in (lambda: restore(uri, {"x": None}), lambda: cloudckpt.load(uri)):
        with pytest.raises(cloudckpt.MismatchError, match=r"Picky.*version"):
            read()


@pytest.mark.parametrize(
    "arguments",
    [(3,), (Holder, str), (Holder, str, str), (dict, str, str), (nn.Parameter, str, str), (re.Match,)],
    ids=["instance", "one function", "object", "built-in", "tensor", "written in C"],
)
def test_what_cannot_be_registered_is_refused(arguments):
    with pytest.raises(cloudckpt.ConfigError):
        cloudckpt.register(*arguments)


def test_load_rebuilds_what_a_registered_class_declares(uri):
    @dataclasses.dataclass
    class Inner:
        n: int

    @cloudckpt.register
    class Outer(pydantic.BaseModel):
        inner: Inner
        token: pydantic.SecretStr

    save(uri, {"x": Outer(inner=Inner(1), token="hunter2")})
    loaded = cloudckpt.load(uri)["x"]
    assert (type(loaded), loaded.inner, loaded.token) == (Outer, Inner(1), None)
