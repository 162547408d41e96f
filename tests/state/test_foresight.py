"""A job hears while it trains, and not at its relaunch, that a class needs `register`."""

import dataclasses
from collections import defaultdict

import pytest

import cloudckpt
from tests.state.records import every_record
from tests.state.support import Holder, restore


@dataclasses.dataclass
class Top:
    step: int


def train(uri, state, make):
    with cloudckpt.Checkpointer(uri, every=1) as ckpt:
        for step in ckpt.loop(state, steps=3):
            state["top"] = make(step)


def test_a_class_that_a_relaunch_will_not_know_is_named_once(uri, caplog):
    train(uri, {"top": None}, Top)
    assert caplog.text.count("state['top'] holds a Top") == caplog.text.count("register(Top)") == 1
    with pytest.raises(cloudckpt.MismatchError, match=r"register\(Top\)"):
        train(uri, {"top": None}, Top)


def test_a_loop_names_it_after_the_first_step(uri, caplog):
    state = {"top": None}
    with cloudckpt.Checkpointer(uri, every=100) as ckpt:
        for step in ckpt.loop(state, steps=2):
            assert ("register(Top)" in caplog.text) == (step == 1)
            state["top"] = Top(step)


def test_classes_that_the_state_shows_from_the_start_are_not_named(uri, caplog):
    train(uri, {"top": None, "holder": Holder(values=every_record(1))}, lambda _: every_record(2))
    assert "register" not in caplog.text


def test_a_factory_that_a_relaunch_will_not_know_is_named(uri, caplog):
    def nested():
        return defaultdict(lambda: defaultdict(lambda: 0))

    state = {"top": None, "nested": nested()}
    with cloudckpt.Checkpointer(uri, every=1) as ckpt:
        for _ in ckpt.loop(state, steps=2):
            state["nested"]["a"]["b"] += 1
            state["top"] = defaultdict(lambda: 1.0)
    assert [record.getMessage()[:45] for record in caplog.records if record.levelname == "WARNING"] == [
        "state['top'] holds a defaultdict of <lambda a"
    ]
    assert restore(uri, {"nested": nested()}, only="nested")["nested"] == {"a": {"b": 2}}


def test_a_state_too_large_to_search_is_warned_of_too(uri, caplog, monkeypatch):
    monkeypatch.setattr("cloudckpt._state.restore.type_resolver._MAX_SEARCH_VALUES", 3)
    train(uri, {"top": None}, Top)
    assert "register(Top)" in caplog.text
