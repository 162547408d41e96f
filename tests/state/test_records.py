"""Dataclasses, enums and other records come back with their classes, which only the script can supply."""

import collections
import dataclasses
import datetime as dt
import enum
import sys
import types
import typing
from functools import partial

import pydantic
import pytest
import torch
from torch import nn

import cloudckpt
from tests.state.records import (
    Best,
    Config,
    ItemsAsAttributes,
    Level,
    Mirrored,
    OwnDict,
    Phase,
    Shape,
    Split,
    every_record,
    every_standard_value,
    whole,
)
from tests.state.support import Holder, exact, restore, save


class WithExtraState(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, value):
        self.value = value


def optimizer_with(value):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.param_groups[0]["value"] = value
    return optimizer


PLACES = {
    "the state": (lambda value: value, lambda place: place),
    "beside a module": (lambda value: [nn.Linear(1, 1), value], lambda place: place[1]),
    "an object": (lambda value: Holder(value=value), lambda place: place.value),
    "extra state": (lambda value: nn.Sequential(WithExtraState(value)), lambda place: place[0].value),
    "a group": (optimizer_with, lambda place: place.param_groups[0]["value"]),
    "per rank": (cloudckpt.PerRank, lambda place: place.value),
}


@pytest.mark.parametrize(("wrap", "unwrap"), PLACES.values(), ids=list(PLACES))
def test_every_record_comes_back_with_its_class(uri, wrap, unwrap, caplog):
    save(uri, {"x": wrap(every_record(2))})
    restored = unwrap(restore(uri, {"x": wrap(every_record(1))})["x"])
    for name, value in every_record(2).items():
        assert whole(restored[name]) == whole(value), name
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_class_may_be_revealed_anywhere_in_the_state(uri):
    save(uri, {"x": every_record(2), "elsewhere": None})
    restored = restore(uri, {"x": None, "elsewhere": Holder(inside=every_record(1))}, only="x")["x"]
    for name, value in every_record(2).items():
        assert whole(restored[name]) == whole(value), name


def test_load_gives_plain_data_for_classes_that_it_does_not_know(uri):
    save(uri, every_record(2))
    loaded = cloudckpt.load(uri)
    assert exact(loaded["enums"] + loaded["flags"]) == exact([2, 2, "val", "GELU", 3, 16, 0])
    assert loaded["config"] == {
        "lr": 0.2,
        "shape": {"width": 2, "depths": (2, 2)},
        "tags": ["a", "a"],
        "activation": "torch._C._nn.gelu",
        "best": (0.5, 2),
        "doubled": 0.4,
        "note": "lr=0.2",
    }
    assert loaded["keys"] == {2: 1, ("val", (2, ())): 2, (2, 0): 3, dt.date(2020, 1, 2): 4}
    assert len(loaded["members"]) == 2
    assert exact(loaded["max"]) == exact((torch.tensor(4.0), torch.tensor(2)))
    assert exact(loaded["version"]) == exact("2.2.0")
    assert exact(loaded["omegaconf"]) == exact(
        {"n": 2, "same": "${n}", "later": "???", "list": [{"a": 2}] * 2}
    )
    assert whole(loaded["standard"]) == whole(every_standard_value(2))


def test_the_script_keeps_its_mutable_records(uri):
    save(uri, every_record(2))
    state = every_record(1)
    config, settings, dicts = state["config"], state["pydantic"][0], list(state["dicts"])
    tags, frozen, window, inner = config.tags, config.shape, state["window"], state["omegaconf"].list
    assert config.halved == 0.05
    restore(uri, state)
    assert (config.lr, config.halved, tags, settings.rate) == (0.2, 0.1, ["a", "a"], 16)
    assert (list(window), window.maxlen, len(inner), frozen) == ([2], 3, 2, Shape(1, (1,)))
    assert [sorted(items) for items in dicts] == [["a", "only2"]] * 4
    assert all(items.a is items["a"] for items in dicts[:3])


@dataclasses.dataclass
class Training:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    average: torch.Tensor
    step: int


@dataclasses.dataclass(frozen=True)
class FrozenTraining:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    average: torch.Tensor
    step: int


TupleTraining = collections.namedtuple("TupleTraining", "model optimizer average step")


@pytest.mark.parametrize(
    "kind",
    [Training, FrozenTraining, TupleTraining, ItemsAsAttributes, OwnDict, Mirrored, types.SimpleNamespace],
)
def test_modules_and_tensors_inside_a_record_are_filled_in_place(uri, kind):
    def make(step):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters(), lr=step)
        return kind(model=model, optimizer=optimizer, average=torch.randn(3), step=step)

    saved, live = make(7), make(0)
    save(uri, {"x": saved})
    restored = restore(uri, {"x": live})["x"]
    assert (restored is live) == (kind not in (FrozenTraining, TupleTraining))
    assert (type(restored), restored.step, live.optimizer.param_groups[0]["lr"]) == (kind, 7, 7)
    assert restored.model is live.model and restored.average is live.average
    assert exact([live.model.state_dict(), live.average]) == exact([saved.model.state_dict(), saved.average])


def test_records_may_be_the_keys_of_the_state(uri):
    save(uri, {Split.TRAIN: torch.ones(1), Level.HIGH: 5, Phase.DECAY: 3})  # both of the value 2
    state = restore(uri, {Split.TRAIN: torch.zeros(1), Phase.DECAY: 0}, only=[Phase.DECAY])
    assert state == {Split.TRAIN: 0, Phase.DECAY: 3}
    assert restore(uri, state | {Level.HIGH: 0}) == {Split.TRAIN: 1, Phase.DECAY: 3, Level.HIGH: 5}


class Moments(typing.NamedTuple):
    mean: torch.Tensor
    phase: Phase


class Averager(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["moments"] = Moments(parameter.detach() / 2, Phase.DECAY)


def test_an_object_knows_the_records_of_its_own_module(uri):
    saved, live = (Averager([nn.Parameter(torch.ones(2))]) for _ in range(2))
    saved.step()
    save(uri, {"optimizer": saved})
    restore(uri, {"optimizer": live})
    assert whole(list(live.state.values())) == whole(list(saved.state.values()))


def test_annotations_reveal_classes(uri):
    @dataclasses.dataclass
    class Progress:
        broken: "NotImported" = None  # noqa: F821
        history: "dict[Split, list[Best]]" = dataclasses.field(default_factory=dict)

    class Run(pydantic.BaseModel):
        config: typing.Optional[Config] = None  # noqa: UP045

    saved = {"progress": Progress(None, {Split.VAL: [Best(1.0)]}), "run": Run(), "shape": Shape(3)}
    save(uri, saved)
    assert whole(restore(uri, {"progress": Progress(), "run": Run(), "shape": None})) == whole(saved)


def test_an_unknown_class_is_a_mismatch_that_register_mends(uri, caplog):
    @dataclasses.dataclass
    class Top:
        loss: float

    save(uri, {"step": 5, "top": [Top(0.5)]})
    state = {"step": 0, "top": []}
    with pytest.raises(cloudckpt.MismatchError, match=r"state\['top'\]\[0\] is a Top .*register\(Top\)"):
        restore(uri, state)
    assert state == {"step": 0, "top": []}
    assert restore(uri, state, strict=False) == {"step": 5, "top": [{"loss": 0.5}]}
    assert "register(Top)" in caplog.text
    assert cloudckpt.register(Top) is Top
    assert restore(uri, {"top": None}) == cloudckpt.load(uri) == {"step": 5, "top": [Top(0.5)]}


def test_a_loader_is_asked_for_its_state_only_if_that_has_records(uri):
    class Loader(Holder):
        def __iter__(self):
            return iter(())

        def state_dict(self):
            asked.append(self)

    save(uri, {"loader": Holder(position=3), "phase": Phase.DECAY})
    asked, live = [], Loader(position=0)
    restore(uri, {"loader": live, "phase": Phase.WARMUP})
    assert (live.position, asked) == (3, [])


def define(name, fields, module="script", **options):
    cls = dataclasses.make_dataclass(name, fields, **options)
    cls.__module__ = module
    return cls


def test_a_class_may_move_to_another_module(uri):
    old, new = define("Options", ["n"], "__main__"), define("Options", ["n"], "package.options")
    save(uri, {"one": old(1), "many": [old(2)]})
    assert restore(uri, {"one": new(0), "many": []}) == {"one": new(1), "many": [new(2)]}


def test_a_renamed_class_is_restored_with_a_warning(uri, caplog):
    new = define("Options", ["n"])
    save(uri, {"x": define("Opts", ["n"])(1)})
    assert restore(uri, {"x": new(0)}) == {"x": new(1)}
    assert "saved as script:Opts and is restored as script:Options" in caplog.text


def test_another_class_is_not_taken_for_the_live_one(uri, monkeypatch):
    warmup, decay = define("Warmup", ["steps"]), define("Decay", ["steps"])
    monkeypatch.setitem(sys.modules, "script", types.SimpleNamespace(Warmup=warmup, Decay=decay))
    save(uri, {"phase": decay(5)})
    with pytest.raises(cloudckpt.MismatchError, match=r"register\(Decay\)"):
        restore(uri, {"phase": warmup(1)})
    assert restore(uri, {"phase": warmup(1), "next": decay(0)}, only="phase")["phase"] == decay(5)


@pytest.mark.parametrize("slots", [False, True])
def test_a_class_may_gain_and_lose_fields(uri, caplog, slots):
    old = define("Options", ["kept", "lost"], slots=slots)
    new = define("Options", ["kept", ("gained", int, 3)], slots=slots)
    save(uri, {"one": old(1, 2), "many": [old(5, 6)] * 2})
    state = restore(uri, {"one": new(0, 9), "many": []})
    assert state == {"one": new(1, 9), "many": [new(5, 3)] * 2}
    assert not hasattr(state["one"], "lost")
    assert (caplog.text.count("'gained'"), caplog.text.count("'lost'")) == (1, 1)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", [list, set, collections.deque, bytearray, dict.fromkeys])
def test_a_gained_field_keeps_the_items_of_this_launch(uri, kind, frozen):
    old, new = define("Options", ["kept"], frozen=frozen), define("Options", ["kept", "new"], frozen=frozen)
    save(uri, {"one": old(1), "many": [old(2)]})
    state = restore(uri, {"one": new(0, kind([3, 4])), "many": [new(0, kind([5]))]})
    assert state == {"one": new(1, kind([3, 4])), "many": [new(2, kind([5]))]}


def test_a_record_that_is_left_out_keeps_its_items(uri):
    old, new = define("Options", ["sizes"]), define("Settings", ["steps"])
    save(uri, {"many": [old([1]), 2]})
    assert restore(uri, {"many": [new([3]), 0]}, strict=False) == {"many": [new([3]), 2]}


def test_a_field_that_cannot_be_made_up_or_dropped_is_a_mismatch(uri):
    old, new = define("Options", ["weights"]), define("Options", ["model"])
    save(uri, {"one": old(torch.ones(1)), "many": [old(1)]})
    with pytest.raises(cloudckpt.MismatchError) as error:
        restore(uri, {"one": new(nn.Linear(1, 1)), "many": []})
    assert "state['one']['model'] is not in the checkpoint" in str(error.value)
    assert "state['one']['weights'] is only in the checkpoint" in str(error.value)
    assert "no value for the new field 'model'" in str(error.value)


def test_enum_members_go_by_name(uri):
    old, flags = enum.Enum("Mode", "A B"), enum.Flag("Bits", "X Y")
    new, new_flags = enum.Enum("Mode", "FIRST A B"), enum.Flag("Bits", "W X Y")
    save(uri, {"mode": old.B, "bits": flags.X | flags.Y})
    restored = restore(uri, {"mode": new.A, "bits": new_flags.W})
    assert restored == {"mode": new.B, "bits": new_flags.X | new_flags.Y}
    with pytest.raises(cloudckpt.MismatchError, match="no member B"):
        restore(uri, {"mode": enum.Enum("Mode", "A C").A, "bits": new_flags.W})


def test_a_defaultdict_makes_what_its_saved_keys_need(uri):
    def make():
        return {
            "counts": collections.defaultdict(lambda: collections.defaultdict(lambda: 10)),
            "meters": collections.defaultdict(lambda: Holder(total=0)),
            "levels": collections.defaultdict(lambda: Level.LOW),
            "sums": collections.defaultdict(lambda: torch.zeros(1), first=torch.zeros(1)),
        }

    saved = make()
    saved["counts"]["a"]["b"] += 1
    saved["meters"]["loss"].total = 5
    saved["levels"]["a"] = Level.HIGH
    saved["sums"]["second"] += 2
    save(uri, saved)
    live = restore(uri, make())
    assert (live["counts"]["a"]["b"], live["counts"]["a"]["c"], live["meters"]["loss"].total) == (11, 10, 5)
    assert (live["levels"]["a"] is Level.HIGH, live["sums"]["second"]) == (True, 2)
    assert cloudckpt.load(uri)["counts"] == {"a": {"b": 11}}
    with pytest.raises(cloudckpt.MismatchError, match=r"state\['counts'\] is a defaultdict .*register"):
        restore(uri, {}, only="counts")


def test_a_changed_function_stays_the_live_one_and_is_named(uri, caplog):
    save(uri, {"x": types.SimpleNamespace(act=torch.tanh)})
    assert restore(uri, {"x": types.SimpleNamespace(act=torch.sigmoid)})["x"].act is torch.sigmoid
    assert "tanh and is restored as" in caplog.text
    with pytest.raises(cloudckpt.MismatchError, match=r"register\(tanh\)"):
        restore(uri, {"x": None})


def test_a_zone_of_another_library_keeps_its_instant(uri):
    parsed = pydantic.TypeAdapter(dt.datetime).validate_python("2020-01-02T03:04:05+02:00")
    save(uri, {"x": parsed})
    assert cloudckpt.load(uri)["x"].isoformat() == parsed.isoformat()


def test_plain_data_that_was_saved_stays_plain_beside_a_live_record(uri):
    save(uri, {"shape": {"width": 3}, "items": {"a": 1}, "best": None})
    live = {"shape": Shape(1), "items": ItemsAsAttributes(), "best": Best(torch.ones(1))}
    assert exact(restore(uri, live)) == exact({"shape": {"width": 3}, "items": {"a": 1}, "best": None})


def test_an_object_that_a_record_lacks_here_is_named(uri, caplog):
    save(uri, {"best": Best(0.5, nn.Linear(1, 1))})
    assert list(restore(uri, {"best": Best(9.0)})["best"].step) == ["weight", "bias"]
    assert "state['best'] gets only the state dict of the saved 'step'" in caplog.text


def test_a_key_of_an_unknown_class_is_a_mismatch(uri):
    save(uri, {"x": {Best(Shape(1)): 1}})
    with pytest.raises(cloudckpt.MismatchError, match=r"register\(Shape\)"):
        restore(uri, {"x": {Best(0): 0}})


@pytest.mark.parametrize("factory", [lambda: 0, partial(collections.deque, maxlen=2)])
def test_a_factory_is_never_taken_for_another(uri, factory):
    save(uri, {"x": collections.defaultdict(factory, a=1)})
    with pytest.raises(cloudckpt.MismatchError, match="is a defaultdict of"):
        restore(uri, {"x": None, "other": collections.defaultdict(lambda: "wrong")}, only="x")
    assert (
        restore(uri, {"x": None, "other": collections.defaultdict(factory)}, only="x")["x"].default_factory
        is factory
    )


@pytest.mark.parametrize("kind", [dict, dataclasses.make_dataclass("Entry", ["step", "weights"])])
def test_one_value_with_tensors_in_two_places_stays_one_unless_the_saved_ones_differ(uri, kind):
    def entry(n):
        return kind(step=n, weights=torch.full((2,), n))

    for step, best in enumerate([2, 3]):
        save(uri, saved := {"current": entry(2), "best": entry(best)}, step)
        live = restore(uri, dict.fromkeys(saved, held := entry(0)))
        assert repr(live) == repr(saved)
        assert live["current"] is held and (live["best"] is held) == (best == 2)
