"""The built-in types of Python 3.15. tests/format/test_version_3.py has what an older Python reads."""

import builtins
import dataclasses
import enum
import json

import numpy as np
import pytest
import torch
from torch import nn

import cloudckpt
from cloudckpt._cli import main
from tests.state.support import Holder, exact, restore, save

if not hasattr(builtins, "frozendict"):
    pytest.skip("needs Python 3.15", allow_module_level=True)

frozendict, sentinel = builtins.frozendict, builtins.sentinel
WARMUP, DONE = sentinel("WARMUP"), sentinel("DONE")


class Split(enum.Enum):
    TRAIN = 1
    TEST = 2


@dataclasses.dataclass
class Progress:
    value: object = None


class Settings(frozendict):
    pass


def make_values():
    return {
        "empty": frozendict(),
        "nested": frozendict(b=[frozendict(x=torch.arange(3.0))], a=frozendict({1: np.arange(2)})),
        "keys": {frozendict(a=1, b=frozendict(c=(2,))): 1, (frozendict(), 1): 2},
        "members": {frozendict(a=1), frozendict(a=2)},
    }


def test_it_loads_and_restores_with_its_type_and_order(uri):
    save(uri, frozendict(make_values()))
    assert exact(cloudckpt.load(uri)) == exact(make_values())
    assert exact(restore(uri, dict.fromkeys(make_values()))) == exact(make_values())


def make_training(count):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=count)
    inner = frozendict(weight=torch.randn(2), holder=Holder(count=count), count=count)
    return frozendict(model=model, optimizer=optimizer, inner=inner, history=[count], count=count)


def test_tensors_objects_and_lists_inside_are_restored_in_place(uri):
    saved, live = make_training(1), make_training(2)
    save(uri, {"job": saved})
    restored = restore(uri, {"job": live})["job"]
    assert type(restored) is type(restored["inner"]) is frozendict
    assert (restored["count"], restored["inner"]["count"], live["count"]) == (1, 1, 2)
    assert all(restored[key] is live[key] for key in ("model", "optimizer", "history"))
    assert live["model"].weight.equal(saved["model"].weight) and live["history"] == [1]
    assert live["optimizer"].param_groups[0]["lr"] == live["inner"]["holder"].count == 1
    assert live["inner"]["weight"].equal(saved["inner"]["weight"])


def test_plain_containers_inside_are_overwritten_in_place_and_an_unchanged_one_is_kept(uri):
    save(uri, {"x": frozendict(history=[1], array=np.ones(2), rate=0.5), "y": frozendict(a=1.0, b=2)})
    live = frozendict(history=[], array=np.zeros(2), rate=0.5)
    state = restore(uri, {"x": live, "y": frozendict(a=1, b=2)})
    assert state["x"] is live and live["history"] == [1] and live["array"].all()
    assert exact(state["y"]) == exact(frozendict(a=1.0, b=2))


def test_a_missing_tensor_is_a_mismatch(uri):
    save(uri, {"x": frozendict(a=torch.ones(1))})
    with pytest.raises(cloudckpt.MismatchError, match=r"\['x'\]\['b'\] is not in the checkpoint"):
        restore(uri, {"x": frozendict(a=torch.ones(1), b=torch.ones(1))})


def test_only_restores_the_named_items(uri):
    saved, live = make_training(1), make_training(2)
    save(uri, {"job": saved, frozendict(a=1): 5})
    job = restore(uri, {"job": live}, only=["job.inner.count", "job.model"])["job"]
    assert type(job) is type(job["inner"]) is frozendict
    assert (job["count"], job["inner"]["count"]) == (2, 1)
    assert live["model"].weight.equal(saved["model"].weight)
    assert type(cloudckpt.load(uri, only="job.inner")["job"]["inner"]) is frozendict
    assert cloudckpt.load(uri, only=[frozendict(a=1)]) == {frozendict(a=1): 5}


def test_records_are_rebuilt_in_its_keys_and_values_and_where_it_is_a_key(uri):
    saved = {"x": frozendict({Split.TEST: Progress(frozendict(a=1))}), frozendict(split=Split.TEST): 1}
    save(uri, saved)
    assert restore(uri, {"x": frozendict({Split.TRAIN: Progress()})}) == saved
    assert cloudckpt.load(uri) == {"x": frozendict({2: {"value": {"a": 1}}}), frozendict(split=2): 1}


def test_it_may_be_a_state_dict_a_field_or_a_per_rank_value(uri):
    def make_state(count):
        value = frozendict(weight=torch.full((2,), count), count=count)
        return {"object": Holder(value=value)}, {"record": Progress(value)}, {"own": cloudckpt.PerRank(value)}

    for step, (saved, live) in enumerate(zip(make_state(1), make_state(2), strict=True)):
        save(uri, saved, step)
        ((key, holder),) = restore(uri, live).items()
        assert exact(holder.value) == exact(saved[key].value)


def test_a_subclass_keeps_its_class_and_attributes(uri):
    saved, live = Settings(weight=torch.ones(2), count=1), Settings(weight=torch.zeros(2), count=2)
    saved.name = "saved"
    save(uri, {"x": saved, "plain": Settings(a=1), "keys": {Settings(a=1): 1}})
    state = restore(uri, {"x": live, "plain": Settings(a=2), "keys": {}})
    assert exact(state["x"]) == exact(saved) and state["x"].name == "saved" and live["weight"].all()
    assert exact([state["plain"], state["keys"]]) == exact([Settings(a=1), {Settings(a=1): 1}])
    assert type(cloudckpt.load(uri)["x"]) is frozendict


def test_it_may_be_a_config_metadata_and_metrics(uri):
    config = frozendict(
        uri=str(uri), tuning=frozendict(concurrency=2), metadata=frozendict(a=frozendict(b=1))
    )
    with cloudckpt.Checkpointer.from_config(config) as checkpointer:
        checkpointer.save(1, {}, metrics=frozendict(loss=0.5))
    (checkpoint,) = cloudckpt.checkpoints(uri)
    assert (checkpoint.metadata, checkpoint.metrics) == ({"a": {"b": 1}}, {"loss": 0.5})


def test_show_diff_and_export(uri, tmp_path, capsys):
    for step in (1, 2):
        save(uri, {"x": frozendict(weight=torch.ones(2), count=step), "y": {frozendict(a=step): 0}}, step)
    assert main(["show", str(uri), "--json"]) == 0
    shown = json.dumps(json.loads(capsys.readouterr().out))
    assert "weight" in shown and "frozendict({'a': 2})" in shown
    main(["diff", str(uri), "1", "2"])
    differences = capsys.readouterr().out
    for text in ("count", "{'a': 1}", "{'a': 2}"):
        assert text in differences
    assert "weight" not in differences
    assert main(["export", str(uri), str(tmp_path / "x.pt"), "--only", "x", "--dtype", "float16"]) == 0
    exported = torch.load(tmp_path / "x.pt", weights_only=False)
    assert exact(exported) == exact(frozendict(weight=torch.ones(2).half(), count=2))
    assert main(["export", str(uri), str(tmp_path / "x.safetensors")]) == 0
    assert b'"x.weight"' in (tmp_path / "x.safetensors").read_bytes()


def test_a_sentinel_keeps_its_identity(uri, caplog):
    saved = {"phase": DONE, "record": Progress(DONE), "keys": {DONE: 1}}
    with cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.restore({"record": Progress()})
        checkpointer.save(1, saved)
    assert not caplog.messages
    assert restore(uri, {"phase": WARMUP, "record": Progress(WARMUP), "keys": {}}) == saved
    assert cloudckpt.load(uri)["phase"] is DONE


def test_an_unknown_sentinel_is_never_replaced_by_the_live_one(uri):
    local = sentinel("LOCAL")
    save(uri, {"phase": local})
    with pytest.raises(cloudckpt.MismatchError, match=r"register\(LOCAL\)"):
        restore(uri, {"phase": WARMUP})
    assert restore(uri, {"phase": local})["phase"] is local
