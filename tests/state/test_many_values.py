"""Long containers of plain values and many small tensors, which are handled in bulk."""

import math
import tracemalloc
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import cloudckpt
from tests.state.support import Holder, exact, restore, save

LONG = range(300)


@dataclass(frozen=True)
class Point:
    x: int


def plain_containers():
    mixed = [(index, index / 7, math.nan, -math.inf, "text", None, True, 2**70)[index % 8] for index in LONG]
    return {
        "list": mixed,
        "tuple": tuple(mixed),
        "deque": deque(mixed, 400),
        "dict": dict(enumerate(mixed)),
        "pairs": list(enumerate(mixed)),
        "dicts": [{"loss": value, (1, 2): {3}} for value in mixed],
    }


def test_long_plain_containers_come_back_exactly(uri):
    save(uri, {"plain": plain_containers(), "object": Holder(**plain_containers())})
    history = [0.5]
    state = {"plain": {"list": history, "dict": {1: 1, "stale": 2}}, "object": Holder()}
    restore(uri, state)
    assert state["plain"]["list"] is history
    for values in state["plain"], state["object"].state_dict(), cloudckpt.load(uri)["plain"]:
        assert exact(values) == exact(plain_containers())


@pytest.mark.parametrize("depth", range(7))
@pytest.mark.parametrize(
    "wrap",
    [lambda x: [1, x], lambda x: (x, "a"), lambda x: deque([x]), lambda x: {"a": x}, lambda x: {1: x}],
    ids=["list", "tuple", "deque", "names", "numbers"],
)
def test_a_tensor_and_a_record_are_found_among_plain_data_at_any_depth(uri, wrap, depth):
    def among_plain(value):
        for _ in range(depth):
            value = wrap(value)
        return [(1, 2.0), {"step": 1}, value]

    def state_with(tensor, point):
        return {"tensor": among_plain(tensor), "key": among_plain({point: 1}), "member": among_plain({point})}

    save(uri, saved := state_with(torch.ones(2), Point(1)))
    state = state_with(live := torch.zeros(2), Point(0))
    restore(uri, state)
    assert live.tolist() == [1, 1]
    assert (state["key"], state["member"]) == (saved["key"], saved["member"])


@pytest.mark.parametrize("culprit", [0, 63, 64, 149])
def test_the_one_small_parameter_that_is_not_finite_is_named(uri, caplog, culprit):
    model = nn.ParameterList(torch.ones(3) for _ in range(150))
    model[culprit].data[2] = math.nan
    with cloudckpt.Checkpointer(uri) as ckpt:
        assert ckpt.save(1, {"model": model}).finite is False
    assert f"'model/{culprit}' of step 1 holds NaN" in caplog.text


def test_views_that_begin_at_one_address_are_tied_only_if_they_are_the_same(uri):
    grid = torch.arange(4.0).view(2, 2)
    views = {"grid": grid, "row": grid[0], "turned": grid.t(), "row again": grid[0], "again": grid.view(2, 2)}
    save(uri, views)
    loaded = cloudckpt.load(uri)
    assert all(torch.equal(loaded[name], view) for name, view in views.items())
    assert loaded["again"] is loaded["grid"] and loaded["row again"] is loaded["row"]


@pytest.mark.parametrize("code", "?bBhHiIlLqQefdFD")
def test_numpy_numbers_keep_their_class_and_their_bits(uri, code):
    dtype = np.dtype(code)
    bits = np.random.default_rng(0).integers(0, 2 if code == "?" else 256, 300 * dtype.itemsize, np.uint8)
    numbers = list(bits.view(dtype))
    save(uri, {"list": numbers, "by key": {dtype.type(1): [{"loss": numbers[0]}]}})
    state = {"list": [dtype.type(0)], "by key": {}}
    restore(uri, state)
    assert [(n.dtype, n.tobytes()) for n in state["list"]] == [(dtype, n.tobytes()) for n in numbers]
    assert [key.dtype for key in state["by key"]] == [dtype]
    assert state["by key"][1][0]["loss"].tobytes() == numbers[0].tobytes()


class Celsius(float):
    pass


class Batch(list):
    pass


def test_subclasses_of_plain_types_among_plain_data_keep_their_class(uri):
    def state_with(value):
        return {"log": [*LONG, (np.float32(1), Celsius(value)), {"batch": Batch([torch.tensor(value)])}]}

    save(uri, state_with(2.0))
    state = state_with(0.0)
    live = state["log"][-1]["batch"][0]
    restore(uri, state)
    assert type(state["log"][-2][1]) is Celsius and state["log"][-2][1] == 2
    assert type(state["log"][-1]["batch"]) is Batch and live == 2


def test_a_list_that_many_samples_share_is_searched_once(uri):
    model, words = nn.Linear(1, 1), list(range(5000))
    save(uri, {"model": model})
    restore(uri, {"model": model})
    model.samples = [{"words": words} for _ in range(2000)]
    tracemalloc.start()
    try:
        restore(uri, {"model": model})
        assert tracemalloc.get_traced_memory()[1] < 20e6  # once for each sample, it takes 80 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("left", [0, 396])
@pytest.mark.parametrize("part", [slice(None), slice(50, None), slice(1, None, 2)], ids=str)
def test_a_view_of_a_storage_that_was_shrunk_is_neither_read_nor_written(uri, part, left):
    view = torch.zeros(100)[part]
    view.untyped_storage().resize_(left)
    with pytest.raises(cloudckpt.UnsupportedValueError, match="without memory"):
        save(uri, {"view": view})
    save(uri, {"view": torch.ones(100)[part]})
    state = {"view": view}
    restore(uri, state)
    is_replaced = state["view"] is not view  # apart from the assertion, which would print the view
    assert is_replaced
    assert state["view"].eq(1).all()


@pytest.mark.parametrize("has_load_code", [False, True])
def test_a_parameter_whose_memory_was_freed_does_not_fit(uri, has_load_code):
    saved, model = nn.Linear(10, 10), nn.Linear(10, 10)
    save(uri, {"model": saved})
    model.weight.untyped_storage().resize_(0)
    if has_load_code:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(cloudckpt.MismatchError, match=r"weight.*memory freed"):
        restore(uri, {"model": model})
    restore(uri, {"model": model}, strict=False)
    assert torch.equal(model.bias, saved.bias)


def test_load_code_may_give_a_freed_parameter_its_memory_back(uri):
    def reload(module, *_):
        module.weight.untyped_storage().resize_(module.weight.nbytes)

    saved, model = nn.Linear(10, 10), nn.Linear(10, 10)
    save(uri, {"model": saved})
    model.weight.untyped_storage().resize_(0)
    model.register_load_state_dict_pre_hook(reload)
    restore(uri, {"model": model})
    assert torch.equal(model.weight, saved.weight)
