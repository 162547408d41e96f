"""One handler in the registry is all that a new type of value needs, even if it is restored in place."""

from collections import deque
from dataclasses import dataclass

import pytest

import cloudckpt
from cloudckpt._state.handlers import registry
from cloudckpt._state.handlers.base import InPlaceHandler
from tests.state.support import Holder, restore, save


class Buffer:
    def __init__(self, data):
        self.data = data


class BufferHandler(InPlaceHandler):
    tag, types = "buffer", (Buffer,)

    def encode(self, value, encoder, path):
        return {self.tag: encoder.collector.add_bytes(memoryview(value.data), path)}

    def decode(self, node, decoder):
        return decoder.create_placeholder(self, (node.body,), lambda tensor: tensor.numpy().tobytes())

    def is_target(self, value):
        return isinstance(value, Buffer)

    def match(self, target, saved, matcher, path, assign):
        matcher.plan.add_load_action(path, saved, lambda data: setattr(target, "data", data))


@dataclass(frozen=True)
class Slot:
    value: object


@pytest.fixture(autouse=True)
def register_handler(monkeypatch):
    monkeypatch.setattr(registry, "HANDLERS", (*registry.HANDLERS, BufferHandler()))


WRAPPERS = {
    "bare": (lambda value: value, lambda value: value),
    "containers": (lambda value: {"a": [1, (deque([value]), 2)]}, lambda outer: outer["a"][1][0][0]),
    "record": (lambda value: Slot([value]), lambda outer: outer.value[0]),
    "object": (lambda value: Holder(items=[value]), lambda outer: outer.items[0]),
    "per rank": (lambda value: cloudckpt.PerRank([value]), lambda outer: outer.value[0]),
}


@pytest.mark.parametrize(("wrap", "unwrap"), WRAPPERS.values(), ids=list(WRAPPERS))
def test_its_value_is_filled_in_place_wherever_it_is_nested(uri, wrap, unwrap):
    save(uri, {"x": wrap(Buffer(b"saved"))})
    target = Buffer(b"initial")
    state = restore(uri, {"x": wrap(target)})
    assert unwrap(state["x"]) is target
    assert target.data == b"saved"


def test_its_value_loads_without_a_target_and_is_a_mismatch_in_a_restore(uri):
    save(uri, {"x": [Buffer(b"saved")]})
    assert cloudckpt.load(uri) == {"x": [b"saved"]}
    with pytest.raises(cloudckpt.MismatchError, match=r"state\['x'\] is only in the checkpoint"):
        restore(uri, {})
