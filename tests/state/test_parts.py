"""`only` with dotted paths and wildcards, in `load` and `restore`."""

import copy
import dataclasses
from collections import deque
from typing import NamedTuple

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import cloudckpt
from cloudckpt.stores._local import LocalStore
from tests.state.support import Holder, exact, restore, save


def network(classes=3, width=4, **more):
    body = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
    return nn.ModuleDict({"body": body, "head": nn.Linear(width, classes), "header": nn.Linear(1, 1), **more})


def changed_names(module, before):
    return [name for name, value in module.state_dict().items() if not torch.equal(value, before[name])]


def snapshot(module):
    return copy.deepcopy(module.state_dict())


@dataclasses.dataclass
class Progress:
    step: int
    weights: torch.Tensor


class Pair(NamedTuple):
    left: int
    right: int


@pytest.mark.parametrize(
    ("only", "names"),
    [
        ("model.head.*", ["head.weight", "head.bias"]),
        ("model.head", ["head.weight", "head.bias"]),
        ("model.head.bias", ["head.bias"]),
        ("model.head*.weight", ["head.weight", "header.weight"]),
        ("*.[01].bias", ["body.0.bias", "body.1.bias"]),
        (["model.head.b?as", "model.head", "model.body.0.bias"], ["body.0.bias", "head.weight", "head.bias"]),
    ],
)
def test_a_path_chooses_entries_of_a_state_dict(uri, only, names):
    save(uri, {"model": (model := network()), "step": 1})
    loaded = cloudckpt.load(uri, only=only)
    assert list(loaded) == ["model"]
    assert exact(dict(loaded["model"])) == exact({name: model.state_dict()[name] for name in names})
    assert not network().load_state_dict(loaded["model"], strict=False).unexpected_keys


def test_a_name_as_it_is_written_wins_over_its_other_readings(uri):
    odd = {"a[0]": 1, "a0": 2, "*": 3, 7: {"x": 4, "y": 5}, "list": [6, [7, 8]]}
    save(uri, {"a": {"b": 1}, "a.b": 2, "a*": 3, "odd": odd, 1: {"x": 1, "y": 2}})
    for only, expected in {
        "a.b": {"a.b": 2},
        "a*": {"a*": 3},
        "a.?": {"a": {"b": 1}, "a.b": 2},
        "odd.a[0]": {"odd": {"a[0]": 1}},
        "odd.a[01]": {"odd": {"a0": 2}},
        "odd.*": {"odd": {"*": 3}},
        "odd.7.y": {"odd": {7: {"y": 5}}},
        "odd.list.1.0": {"odd": {"list": {1: {0: 7}}}},
        "1.x": {1: {"x": 1}},
        ("odd.7.x", "odd", 1): {"odd": odd, 1: {"x": 1, "y": 2}},
    }.items():
        assert exact(cloudckpt.load(uri, only=only)) == exact(expected)


def test_a_path_that_matches_nothing_is_refused_with_a_suggestion(uri):
    save(uri, {"model": network(), "many": dict.fromkeys(range(500))})
    for only, advice in {
        "model.haed.*": "Did you mean 'model.head'",
        "modle.head.*": "Did you mean 'model'",
        "model.head.bais": "Did you mean 'model.head.bias'",
        "*.gamma": "Valid: many, model",
        "many.x": "480 more",
    }.items():
        with pytest.raises(cloudckpt.MismatchError, match=advice):
            cloudckpt.load(uri, only=["model", only])
    with pytest.raises(cloudckpt.MismatchError, match="haed"):
        restore(uri, {"model": network()}, only="model.haed", strict=False)


def test_only_the_chosen_bytes_are_read(uri, monkeypatch):
    model = network(classes=100, width=512)
    save(uri, {"model": model, "other": torch.randn(100_000)})
    read, lengths = LocalStore.read, []

    def counted(store, key, start=0, stop=None):
        if key.startswith("data/"):
            lengths.append(stop - start)
        return read(store, key, start, stop)

    monkeypatch.setattr(LocalStore, "read", counted)
    size = model["head"].weight.nbytes + model["head"].bias.nbytes
    cloudckpt.load(uri, only="model.head.*")
    assert sum(lengths) == size
    restore(uri, {"model": network(classes=100, width=512)}, only="model.head.*")
    assert sum(lengths) == 2 * size


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel, torch.compile])
def test_a_body_is_restored_under_a_new_head(uri, wrap, caplog):
    saved = network(gone=nn.Linear(1, 1))
    saved["body"](torch.randn(5, 4))
    save(uri, {"model": saved})
    before = snapshot(live := network(classes=7, new=nn.Linear(1, 1)))
    restore(uri, {"model": wrap(live)}, only="model.body.*")
    assert exact(live["body"].state_dict()) == exact(saved["body"].state_dict())
    assert all(name.startswith("body.") for name in changed_names(live, before))
    assert not caplog.text


def test_strict_judges_the_chosen_part(uri, caplog):
    save(uri, {"model": network()})
    live = network(classes=7)
    live["body"].append(nn.Linear(1, 1))
    before = snapshot(live)
    for only, problem in {
        "model.head": r"head.weight'\] is float32 \[7, 4\] here",
        "model.body": r"body.2.weight'\] is not in the checkpoint",
    }.items():
        with pytest.raises(cloudckpt.MismatchError, match=problem):
            restore(uri, {"model": live}, only=only)
    assert not changed_names(live, before)
    restore(uri, {"model": live}, only="model.body", strict=False)
    assert changed_names(live, before) == ["body.0.weight", "body.0.bias"]
    assert "body.2.weight" in caplog.text and "head" not in caplog.text


def test_a_chosen_top_level_key_that_the_checkpoint_lacks_is_a_mismatch(uri):
    save(uri, {"model.weight": torch.ones(1, 1)})
    assert list(cloudckpt.load(uri, only="model")) == ["model.weight"]
    with pytest.raises(cloudckpt.MismatchError, match=r"state\['model'\] is not in the checkpoint"):
        restore(uri, {"model": nn.Linear(1, 1)}, only="model")


def test_a_tied_weight_is_restored_under_either_name(uri):
    def tied():
        model = nn.ModuleDict({"embed": nn.Embedding(3, 4), "head": nn.Linear(4, 3)})
        model["head"].weight = model["embed"].weight
        return model

    save(uri, {"model": (saved := tied())})
    for only in ("model.embed", "model.head.weight"):
        before = snapshot(live := tied())
        restore(uri, {"model": live}, only=only)
        assert live["head"].weight is live["embed"].weight
        assert torch.equal(live["head"].weight, saved["head"].weight)
        assert torch.equal(live["head"].bias, before["head.bias"])


def test_load_code_sees_only_the_chosen_entries(uri):
    class Doubling(nn.ModuleDict):
        def load_state_dict(self, state):
            return super().load_state_dict({name: 2 * value for name, value in state.items()})

    save(uri, {"model": (saved := network())})
    before = snapshot(live := Doubling(network()))
    restore(uri, {"model": live}, only="model.head.bias")
    assert changed_names(live, before) == ["head.bias"]
    assert torch.equal(live["head"].bias, 2 * saved["head"].bias)


def test_containers_and_records_keep_their_other_items(uri):
    def state(n):
        progress = Progress(n, torch.full((2,), n))
        progress.note = n
        config = OmegaConf.create({"optim": {"lr": n, "decay": n}, "seed": "${optim.lr}"})
        return {
            "nets": [network(), network()],
            "progress": progress,
            "plain": {"a": n, "pair": Pair(n, n), "recent": deque([n, n], maxlen=2), "tuple": (n, n)},
            "config": config,
        }

    save(uri, saved := state(2))
    live = state(1)
    held, recent = dict(live), live["plain"]["recent"]
    before = [snapshot(net) for net in live["nets"]]
    paths = ["nets.1.head.bias", "progress.weights", "progress.note", "config.optim.lr"]
    restore(uri, live, only=[*paths, "plain.pair.right", "plain.recent.0", "plain.tuple.1"])
    assert all(live[key] is held[key] for key in held)
    assert list(map(changed_names, live["nets"], before)) == [[], ["head.bias"]]
    assert torch.equal(live["nets"][1]["head"].bias, saved["nets"][1]["head"].bias)
    assert (live["progress"].step, live["progress"].weights.tolist(), live["progress"].note) == (1, [2, 2], 2)
    assert exact(live["plain"]) == exact({"a": 1, "pair": Pair(1, 2), "recent": recent, "tuple": (1, 2)})
    assert list(recent) == [2, 1]
    assert OmegaConf.to_object(live["config"]) == {"optim": {"lr": 2, "decay": 1}, "seed": 2}
    assert cloudckpt.load(uri, only="progress.step") == {"progress": {"step": 2}}
    assert restore(uri, {}, only="plain.a") == restore(uri, {"plain": None}, only="plain.a")
    with pytest.raises(cloudckpt.MismatchError, match=r"\['nets'\]\[1\] is only in the checkpoint"):
        restore(uri, {"nets": [network()]}, only="nets.1.head")


def test_an_object_gets_its_own_state_with_the_part_in_it(uri):
    class Refilling(Holder):
        def load_state_dict(self, state):
            self.history.clear()
            self.history.extend(state.pop("history"))
            super().load_state_dict(state)

    class Extra(nn.Module):
        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    def state(n):
        extra = Extra()
        extra.extra = {"pair": (n, n)}
        return {"job": Refilling(net=network(), history=[n], counts={"a": n, "b": n}), "extra": extra}

    save(uri, saved := state(2))
    live = state(1)
    before = snapshot(net := live["job"].net)
    restore(uri, live, only=["job.counts.a", "job.net.head.bias", "extra._extra_state.pair.0"])
    assert (live["job"].history, live["job"].counts, live["job"].net) == ([1], {"a": 2, "b": 1}, net)
    assert changed_names(net, before) == ["head.bias"]
    assert torch.equal(net["head"].bias, saved["job"].net["head"].bias)
    assert live["extra"].extra == {"pair": (2, 1)}


def test_part_of_an_optimizer_can_be_loaded_and_not_restored(uri):
    def job():
        model = nn.Linear(2, 2)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.5)}

    saved = job()
    saved["model"](torch.ones(2)).sum().backward()
    saved["optimizer"].step()
    save(uri, saved)
    assert cloudckpt.load(uri, only="*.lr") == {"optimizer": {"param_groups": {0: {"lr": 0.5}}}}
    with pytest.raises(cloudckpt.MismatchError, match=r"is an optimizer.*name all of it"):
        restore(uri, job(), only="optimizer.state")
    whole = restore(uri, job(), only="optimizer.*")
    assert exact(whole["optimizer"].state_dict()) == exact(saved["optimizer"].state_dict())


def test_a_path_chooses_files_of_a_folder(uri, tmp_path):
    for name in ("a.json", "b.bin", "sub/c.bin"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(name)
    save(uri, {"files": cloudckpt.Folder(tmp_path / "in")})
    assert cloudckpt.load(uri, only="files.sub") == {"files": {"sub/c.bin": b"sub/c.bin"}}
    restore(uri, {"files": cloudckpt.Folder(tmp_path / "out")}, only="files.*.json")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["a.json"]


def test_no_wildcard_matches_the_position_of_a_loop(uri):
    with cloudckpt.Checkpointer(uri, every=1) as ckpt:
        for _, batches in ckpt.epochs({"x": 1}, torch.utils.data.DataLoader(range(2)), epochs=1):
            list(batches)
    assert restore(uri, {}, 1, only="*") == {"x": 1}
    assert list(cloudckpt.load(uri, 1, only="cloudckpt.position")) == ["cloudckpt.position"]
