"""What goes in comes back bit for bit and with its type, or is refused when it is saved."""

import argparse
import collections
import datetime
import re
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch

import cloudckpt
from tests.state.support import Holder, every_value, exact, noise, restore, save

DENSE = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")},
    key=str,
)


def test_every_kind_of_value_loads_as_it_was_saved(location):
    save(location.uri, every_value(), storage_options=location.options)
    assert exact(cloudckpt.load(location.uri, storage_options=location.options)) == exact(every_value())


def test_every_kind_of_value_is_assigned_to_a_placeholder(uri):
    save(uri, every_value())
    assert exact(restore(uri, dict.fromkeys(every_value()))) == exact(every_value())


def test_every_kind_of_value_restores_over_its_like(uri):
    save(uri, every_value())
    assert exact(restore(uri, every_value())) == exact(every_value())


@pytest.mark.parametrize("dtype", DENSE, ids=str)
def test_every_dense_dtype_keeps_its_bits(uri, dtype):
    def make():
        return {
            "plain": noise(dtype, 5, 64),
            "strided": noise(dtype, 64, 5).t(),
            "0-d": noise(dtype),
            "dtype": dtype,
        }

    state = make()
    with cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.save(1, state)
        checkpointer.save_async(2, state)
    for step in (1, 2):
        assert exact(cloudckpt.load(uri, step)) == exact(restore(uri, make(), step)) == exact(state)


def test_tensors_are_filled_in_place_and_keep_their_strides(uri):
    saved = every_value()["tensors"]
    save(uri, saved)
    live = every_value()["tensors"]
    for name, tensor in live.items():
        (tensor[0] if name == "expanded" else tensor).detach().zero_()
    before = {name: (id(tensor), tensor.data_ptr(), tensor.stride()) for name, tensor in live.items()}
    assert exact(restore(uri, live)) == exact(saved)
    assert {name: (id(tensor), tensor.data_ptr(), tensor.stride()) for name, tensor in live.items()} == before


def test_an_expanded_tensor_that_cannot_hold_the_values_is_replaced(uri):
    save(uri, {"x": torch.arange(4.0)})
    assert restore(uri, {"x": torch.zeros(1).expand(4)})["x"].tolist() == [0, 1, 2, 3]


def test_a_sparse_tensor_is_filled_in_place(uri):
    save(uri, {"x": torch.eye(3).to_sparse()})
    live = torch.zeros(3, 3).to_sparse()
    restore(uri, {"x": live})
    assert torch.equal(live.to_dense(), torch.eye(3))


@pytest.mark.parametrize("background", [False, True])
def test_non_contiguous_tensors_of_many_chunks(uri, background):
    def make():
        return {
            "permuted": noise(torch.float32, 131, 97, 211).permute(2, 0, 1),
            "long rows": noise(torch.bfloat16, 2_300_001, 2).t(),
            "gaps": noise(torch.complex128, 700_001)[::2],
        }

    state = make()
    with cloudckpt.Checkpointer(uri) as checkpointer:
        (checkpointer.save_async if background else checkpointer.save)(1, state)
    assert exact(cloudckpt.load(uri)) == exact(restore(uri, make())) == exact(state)


def test_a_view_stores_only_its_own_bytes_and_no_gradient(uri):
    weight = torch.nn.Parameter(torch.randn(10))
    weight.grad = torch.randn(10)
    assert save(uri, {"weight": weight, "view": torch.randn(10_000)[:5]}).uploaded_bytes == 60
    assert cloudckpt.load(uri)["weight"].grad is None


def test_keys_that_spell_the_same_path_stay_apart(uri):
    state = {"a/b": torch.zeros(1), "a": {"b": torch.ones(1)}, 1: torch.ones(2), "1": torch.zeros(2)}
    state |= {"1#2": torch.ones(3), "r@0": torch.ones(4), "\udcff": torch.ones(5)}
    save(uri, state | {"r": cloudckpt.PerRank(torch.zeros(4))})
    assert exact(cloudckpt.load(uri)) == exact(state | {"r": torch.zeros(4)})


def test_a_namespace_may_have_any_name(uri):
    state = {"args": argparse.Namespace()}
    vars(state["args"]).update({"self": 1, "with-dash": 2})
    save(uri, state)
    assert cloudckpt.load(uri) == state


def test_numpys_rng_state_is_ordinary_data(uri):
    state = {"legacy": np.random.get_state(), "new": np.random.default_rng(1).bit_generator.state}
    save(uri, state)
    assert exact(cloudckpt.load(uri)) == exact(state)


def test_containers_keep_their_identity_since_the_script_holds_them(uri):
    def make(n):
        return {
            "list": [n] * n,
            "set": set(range(n)),
            "replay": deque(range(n), maxlen=9),
            "seen": Counter("ab" * n),
            "args": argparse.Namespace(n=n),
            "history": OrderedDict(loss=[0.5] * n, **{f"only in {n}": 1}),
            "array": np.full(3, n),
            "buffer": bytearray(n),
        }

    save(uri, make(3))
    mine = make(1)
    losses = mine["history"]["loss"]
    restore(uri, dict(mine))
    assert exact(mine) == exact(make(3))
    assert losses == [0.5] * 3


def test_a_state_dict_keeps_its_metadata_in_a_dict_that_was_empty(uri):
    saved = {"best": torch.nn.BatchNorm1d(2).state_dict()}
    save(uri, saved)
    assert exact(restore(uri, {"best": OrderedDict()})) == exact(saved)


@pytest.mark.parametrize("item", [float("nan"), np.float32("nan"), np.array([1, np.nan])], ids=repr)
def test_one_container_under_two_keys_stays_one_with_nan_or_arrays_inside(uri, item):
    saved = [{"loss": item}]
    save(uri, {"a": saved, "b": saved})
    history = []
    state = restore(uri, {"a": history, "b": history})
    assert state["a"] is state["b"] is history and exact(history) == exact(saved)


@pytest.mark.parametrize(
    "items",
    [(1, True), (1, 1.0), (0.0, -0.0), (np.ones(1), np.ones(1, "f4")), ({1: 1, 2: 2}, {2: 2, 1: 1})],
    ids=repr,
)
def test_one_container_under_two_keys_is_split_for_values_that_only_compare_equal(uri, items):
    save(uri, saved := {"a": [items[0]], "b": [items[1]]})
    history = []
    assert exact(restore(uri, {"a": history, "b": history})) == exact(saved)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("best", [1, 2])
def test_one_array_in_two_places_gives_each_its_own_values(uri, order, best):
    def state_with(best, current):
        return dict([("best", argparse.Namespace(weights=best)), ("current", current)][::order])

    save(uri, saved := state_with(np.full(3, best), np.full(3, 2)))
    live = np.full(3, 0)
    state = restore(uri, state_with(live, live))
    assert exact(state) == exact(saved) and state["current"] is live


@pytest.mark.parametrize(
    "items",
    [({1}, {2}), ([1], [1, 2]), ({"a": 1}, {"b": 1}), (b"a", b"b"), (None, [1]), ([1], [1])],
    ids=repr,
)
def test_one_container_with_a_tensor_under_two_keys_is_split_if_only_plain_data_differs(uri, items):
    save(uri, saved := {key: [torch.ones(1), item] for key, item in zip("ab", items, strict=True)})
    live = [torch.zeros(1), None]
    state = restore(uri, {"a": live, "b": live})
    assert exact(state) == exact(saved)
    assert state["a"] is live and (state["b"] is live) == (items[0] == items[1])


def test_one_container_under_two_keys_is_split_only_if_the_values_differ(uri):
    save(uri, {"a": [1], "b": [1], "c": [2]})
    state = restore(uri, dict.fromkeys("abc", []))  # noqa: RUF024
    assert state == {"a": [1], "b": [1], "c": [2]}
    assert state["a"] is state["b"]


@pytest.mark.parametrize(
    "wrap", [lambda *x: list(x), lambda *x: x, lambda *x: deque(x), lambda m, n: argparse.Namespace(m=m, n=n)]
)
def test_objects_inside_any_container_are_restored(uri, wrap):
    saved, live = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    save(uri, {"x": wrap(saved, 7)})
    assert restore(uri, {"x": wrap(live, 0)}) == {"x": wrap(live, 7)}
    assert exact(live.state_dict()) == exact(saved.state_dict())


class _TensorKind(torch.Tensor):
    pass


def _without_memory():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    return tensor


def _cycle():
    items = []
    items.append(items)
    return items


def _object_cycle():
    holder = Holder()
    holder.state_dict = lambda: holder
    return holder


UNSUPPORTED = {
    "object": object,
    "function": lambda: len,
    "class": lambda: torch.nn.Linear,
    "lambda in a record": lambda: argparse.Namespace(act=lambda x: x),
    "method in a record": lambda: argparse.Namespace(add=[].append),
    "object in a record": lambda: collections.namedtuple("Point", "x")(object()),
    "tensor in a key's record": lambda: {collections.namedtuple("Point", "x")(torch.ones(1)): 1},
    "subclass of a date": lambda: type("Day", (datetime.date,), {})(2020, 1, 1),
    "object array": lambda: np.array([{}]),
    "masked array": lambda: np.ma.array([1], mask=[True]),
    "tensor as a key": lambda: {torch.ones(1): 1},
    "tensor subclass": lambda: torch.ones(1).as_subclass(_TensorKind),
    "meta": lambda: torch.ones(1, device="meta"),
    "freed": _without_memory,
    "lazy": lambda: torch.nn.LazyLinear(2),
    "65 dimensions": lambda: torch.empty([1] * 65),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(1), 1, 0, torch.qint8),
    "unsorted sparse": lambda: torch.sparse_csr_tensor(
        [0, 2], [1, 0], [1, 2], (1, 2), check_invariants=False
    ),
    "cycle": _cycle,
    "cycle of objects": _object_cycle,
}


@pytest.mark.parametrize("make", UNSUPPORTED.values(), ids=list(UNSUPPORTED))
def test_anything_else_is_refused_at_save_time_with_its_path_and_a_way_out(uri, make):
    with pytest.raises(cloudckpt.UnsupportedValueError) as refusal:
        save(uri, {"fine": torch.ones(1), "config": {"bad": [make()]}})
    assert re.fullmatch(
        r"Cannot save state\['config'\]\['bad'\]\[0\].*: it is .+\. [A-Z].+\.", str(refusal.value)
    )
    assert not uri.exists()


@pytest.mark.parametrize("kind", [lambda x: [x], lambda x: {"k": x}, lambda x: Holder(k=x), "state dict"])
def test_whatever_depth_can_be_saved_can_be_loaded(uri, kind):
    def state_dict(item):
        outer = OrderedDict(k=item)
        outer._metadata = {}
        return outer

    wrap = state_dict if kind == "state dict" else kind
    value = torch.nn.Parameter(torch.eye(2).to_sparse())
    with (
        cloudckpt.Checkpointer(uri) as checkpointer,
        pytest.raises(cloudckpt.UnsupportedValueError, match="deep"),
    ):
        for depth in range(1, 100):
            value = wrap(value)
            if depth > 25:
                checkpointer.save(depth, {"x": value})
    deepest = cloudckpt.checkpoints(uri)[-1].step
    assert "x" in cloudckpt.load(uri, deepest)


def test_a_serializer_that_raises_half_way_leaves_no_checkpoint(location):
    class Broken(Holder):
        def state_dict(self):
            raise OSError("half way")

    with cloudckpt.Checkpointer(location.uri, storage_options=location.options) as checkpointer:
        checkpointer.save(1, {"a": torch.ones(3)})
        for attempt in (checkpointer.save, checkpointer.save_async):
            with pytest.raises(OSError, match="half way"):
                attempt(2, {"a": torch.zeros(3), "b": Broken(), "c": torch.zeros(3)})
        assert [c.step for c in cloudckpt.checkpoints(location.uri, storage_options=location.options)] == [1]
        assert checkpointer.save(2, {"a": torch.zeros(3)}).step == 2


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.device("meta")], ids=["inference", "meta"]
)
def test_neither_inference_mode_nor_a_default_device_changes_a_value(uri, context):
    state, live = every_value(), every_value()
    with context(), cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.save(1, state)
        checkpointer.save_async(2, state).result()
        results = [cloudckpt.load(uri, 1), cloudckpt.load(uri, 2), restore(uri, live)]
    assert exact(results) == exact([state] * 3)
    assert not results[0]["tensors"]["parameter"].is_inference()
