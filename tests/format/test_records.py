"""The tags of records and of the standard library's values: as documented, as shown, and when malformed."""

import copy
import json
import logging
import random
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch

import cloudckpt
from cloudckpt._cli import main
from tests.format import reader
from tests.format.mutate import mutate, outcome, rewrite, write_sealed
from tests.format.test_version_1 import read_independently, tags_in
from tests.state.records import Best, Phase, Shape, every_record, whole
from tests.state.support import exact, restore, save


@pytest.fixture
def stored(tmp_path):
    save(tmp_path, every_record(2))
    return tmp_path


def test_another_reader_finds_the_same_plain_data(stored):
    (manifest,) = stored.glob("manifests/*")
    page = (Path(__file__).parents[2] / "docs/format-values.md").read_text()
    assert all(
        re.search(rf"^\|[^|]*`{tag}`", page, re.M)
        for tag in tags_in(reader.unseal(manifest)["content"]["tree"])
    )

    rewrite(stored, lambda manifest: manifest["content"]["tree"]["dict"].pop(2))  # its keys cannot be dicts
    loaded, read = cloudckpt.load(stored), read_independently(stored)
    del loaded["members"], read["members"]  # equal as plain data
    assert whole(loaded.pop("standard")[:-1]) == whole(read.pop("standard")[:-1])
    assert loaded == read


def test_show_and_diff_spell_records_out(stored, capsys):
    def cli(*words):
        assert main([words[0], str(stored), *words[1:], "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    shown = {"/".join(entry["path"]): entry.get("repr") for entry in cli("show")["entries"]}
    expected = {
        "enums/0": "Phase.DECAY",
        "flags/0": "Parts.HEAD|BODY",
        "flags/1": "Parts(16)",
        "keys/Best(loss=2, step=0)": "3",
        "config/(class)": "Config",
        "config/best/loss": "0.5",
        "config/.note": "'lr=0.2'",
        "code/layer": "torch.nn.modules.activation.ReLU",
        "version": "TorchVersion('2.2.0')",
        "omegaconf/same": "'${n}'",
        "standard/1": "datetime('2020-10-25T02:30:00', zone('Europe/Berlin'), 1)",
    }
    assert {path: shown.get(path) for path in expected} == expected

    changed = every_record(2)
    changed["config"].lr, changed["enums"][0] = 5, every_record(1)["enums"][0]
    with cloudckpt.Checkpointer(stored) as checkpointer:
        checkpointer.save(2, changed)
    assert [change["path"] for change in cli("diff", "1", "2")["changes"]] == [
        ["enums", "0"],
        ["config", "lr"],
    ]


def holding(node):
    return lambda manifest: manifest["content"].update(tree={"dict": [["x", node]]})


@pytest.mark.parametrize(
    "node",
    [
        {"record": ["pickle", "m:C", None, []]},
        {"record": ["fields", "m:C", [1], []]},
        {"record": ["named_tuple", "m:C", {"dict": [[1, 1]]}, []]},
        {"dict": [[{"record": ["custom", "m:C", {"tensor": "max/values"}, []]}, 1]]},
        {"fraction": ["1e999999999", None]},
        {"zone": ["../../etc/passwd"]},
        {"torch_constant": "load"},
        {"default_dict": [[], 3]},
    ],
    ids=json.dumps,
)
def test_a_malformed_body_is_damage(stored, node):
    rewrite(stored, holding(node))
    with pytest.raises(cloudckpt.CorruptionError, match="malformed"):
        cloudckpt.load(stored, 1)


def test_a_missing_time_zone_is_no_damage(stored):
    rewrite(stored, holding({"zone": ["Mars/Olympus"]}))
    with pytest.raises(cloudckpt.ConfigError, match="tzdata"):
        cloudckpt.load(stored)


@pytest.mark.parametrize("kind", ["fields", "custom", "code", "enum", "subclass"])
@pytest.mark.parametrize("name", ["planted:Thing", "os:mkdir"])
def test_nothing_is_imported_or_called_because_a_checkpoint_names_it(stored, monkeypatch, kind, name):
    (stored / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(stored)
    data = {"dict": []} if kind == "fields" else str(stored / "made")
    rewrite(stored, holding({"record": [kind, name, data, []]}))
    assert type(cloudckpt.load(stored)["x"]) in (dict, str)
    with pytest.raises(cloudckpt.MismatchError, match="register"):
        restore(stored, {"x": None})
    assert "planted" not in sys.modules and not (stored / "made").exists()


def test_mutated_records_give_a_value_or_a_typed_error(stored, caplog, capsys):
    caplog.set_level(logging.ERROR, "cloudckpt")
    (path,) = stored.glob("manifests/*")
    original, outcomes = reader.unseal(path), Counter()
    for seed in range(150):
        manifest = copy.deepcopy(original)
        mutate(manifest["content"]["tree"], random.Random(seed), "escaped")
        write_sealed(path, manifest)
        outcomes[outcome(cloudckpt.load, stored, 1)] += 1
        outcomes[outcome(restore, stored, every_record(1), 1, strict=seed % 2 == 0)] += 1
        main(["show", str(stored)])
        assert "Traceback" not in capsys.readouterr().err
    assert min(outcomes[name] for name in ("value", "CorruptionError", "MismatchError")) > 10


def test_export_names_a_records_tensors_by_its_fields(tmp_path):
    run, weights = tmp_path / "run", torch.ones(2)
    save(run, {"best": Best(weights, 3), "by phase": {Phase.DECAY: Shape(weights * 2)}})
    assert main(["export", str(run), str(tmp_path / "out.safetensors")]) == 0
    assert sorted(safetensors.torch.load_file(tmp_path / "out.safetensors")) == [
        "best.loss",
        "by phase.2.width",
    ]
    assert main(["export", str(run), str(tmp_path / "out.pt")]) == 0
    assert exact(torch.load(tmp_path / "out.pt", weights_only=True)) == exact(cloudckpt.load(run))
