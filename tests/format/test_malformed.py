"""A record or manifest with a right hash and wrong content gives a typed error, and does no harm."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

import cloudckpt
from tests.format.mutate import rewrite, write_sealed
from tests.state.support import restore


def tree(node):
    return lambda manifest: manifest["content"].update(tree={"dict": [["x", node]]})


def tensor(*record):
    return lambda manifest: manifest["content"]["tensors"].update(frozen=record)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def first_object(**fields):
    return lambda manifest: manifest["objects"][0].update(fields)


def cyclic(manifest):
    for rank in manifest["content"]["ranks"]:
        rank["values"] = [[{"per_rank": 0}]]


def shared_orders(manifest):
    tree([{"optimizer": [None, [], {"per_rank": 0}]}] * 2)(manifest)
    for rank in manifest["content"]["ranks"]:
        rank["values"] = [{"dict": []}]


MALFORMED = {
    "an object of another run": (
        first_object(key="../other/data/000000000001-" + "0" * 16),
        "not a data object",
    ),
    "an object that is no data": (first_object(key="log/000000000000.json"), "not a data object"),
    "an object of a later slot": (first_object(key="data/000000000099-" + "0" * 16), "not a data object"),
    "a chunk beyond its object": (first_object(size=1), "beyond the end"),
    "a chunk over the limit": (first_object(size=2**30, chunks=[["0" * 32, 0, 2**24 + 1]]), "16777216"),
    "a shape without bytes": (tensor("uint8", [2**40], []), "not covered"),
    "a shard without bytes": (tensor("uint8", [2**40], [[[0], [2**40], []]]), "do not add up"),
    "too many dimensions": (tensor("uint8", [0] * 65, []), "64"),
    "an unknown dtype": (tensor("object", [0], []), "unknown dtype"),
    "deep JSON": (tree(nested(300)), "nested more than 256"),
    "deep values": (tree(nested(70)), "nested more than 64"),
    "an unknown tag": (tree({"pickle": "gAQu"}), "bad tag"),
    "an array of pointers": (tree({"ndarray": ["|O", [350], "frozen"]}), "pointers"),
    "an array of negative size": (tree({"ndarray": ["|V0", [-1], "data/shapes/1"]}), "ndarray.*>= 0"),
    "text beyond Unicode": (tree({"numpy_scalar": ["<U1", "/////w=="]}), "malformed"),
    "a number that is not base64": (tree({"numpy_scalar": ["<f4", "AAAA!AA=="]}), "malformed"),
    "bytes used twice": (tree([{"blob": "frozen"}] * 2), "used twice"),
    "a cycle of per-rank values": (cyclic, "used twice"),
    "dimension orders used twice": (shared_orders, "used twice"),
    "indices outside a sparse tensor": (
        tree({"sparse": ["sparse_coo", [1], False, [{"tensor": f"data/sparse/0/{n}"} for n in (0, 1)]]}),
        "inconsistent with indices",
    ),
}


@pytest.mark.parametrize(("change", "reason"), MALFORMED.values(), ids=list(MALFORMED))
def test_a_malformed_manifest_is_damage(run, change, reason):
    rewrite(run, change)
    with pytest.raises(cloudckpt.CorruptionError, match=reason):
        cloudckpt.load(run, 20)
    assert list(cloudckpt.load(run)) == ["frozen"]  # the one before


@pytest.mark.parametrize(
    "name", ["\x1b[2J\x1b]0;title\x07", "\x9b2J\r\u202e", "\x1b" + "x" * 10**6], ids=range(3)
)
def test_text_from_a_manifest_reaches_errors_and_the_log_short_and_without_escapes(run, caplog, name):
    rewrite(run, tree({"device": name}))
    with pytest.raises(cloudckpt.CorruptionError, match=r"\\x(1b|9b)") as raised:
        cloudckpt.load(run, 20)
    cloudckpt.load(run)
    assert "malformed" in caplog.text
    for text in [str(raised.value), *caplog.messages]:
        assert text.isprintable() and len(text) < 10_000


def test_a_log_line_spells_out_control_characters_and_keeps_other_text(caplog):
    logging.getLogger("cloudckpt").warning("The key %s", "größe\u3000値\x1b[2J")
    assert caplog.messages == ["The key größe\u3000値\\x1b[2J"]


def test_a_manifest_too_deep_to_parse_or_too_large_to_read_is_damage(run):
    path = max(run.glob("manifests/*"))
    write_sealed(path, b'{"version":1,"content":{"tree":' + b"[" * 10**6 + b"]" * 10**6 + b"}}")
    with pytest.raises(cloudckpt.CorruptionError, match="malformed"):
        cloudckpt.load(run, 20)
    os.truncate(path, (256 << 20) + 1)
    with pytest.raises(cloudckpt.CorruptionError, match="larger than the limit"):
        cloudckpt.load(run, 20)


def test_a_small_manifest_that_describes_a_terabyte_allocates_nothing(run):
    def inflate(manifest):
        manifest["objects"].append(manifest["objects"][0] | {"size": 2**24, "chunks": [["f" * 32, 0, 2**24]]})
        tensor("uint8", [2**41], [[[0], [2**41], ["f" * 32] * 2**17]])(manifest)

    rewrite(run, inflate)
    with pytest.raises(cloudckpt.CheckpointError, match="does not fit in memory: it needs"):
        cloudckpt.load(run, 20)


@pytest.mark.parametrize("name", ["../escaped", "{tmp}/escaped", "a/../../escaped", "a\0", {"str": "7aCA"}])
def test_a_file_cannot_be_named_outside_its_folder(run, tmp_path, name):
    rewrite(run, tree({"folder": [[name.format(tmp=tmp_path) if isinstance(name, str) else name, "frozen"]]}))
    with pytest.raises(cloudckpt.CorruptionError):
        restore(run, {"x": cloudckpt.Folder(tmp_path / "files")}, 20)
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize(
    "entry",
    [
        ["a", "link", "../b"],
        ["a", "link", "/b"],
        ["../a", "link", "b"],
        [".", "link", "b"],
        ["a", "mode", 0o4755],
    ],
)
def test_a_symlink_cannot_leave_its_folder_and_a_mode_cannot_set_the_user_id(run, tmp_path, entry):
    rewrite(run, tree({"folder": [["b", "frozen"], entry]}))
    with pytest.raises(cloudckpt.CorruptionError):
        restore(run, {"x": cloudckpt.Folder(tmp_path / "files")}, 20)
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("folder", ["log", "manifests"])
def test_a_newer_version_asks_for_an_upgrade_and_is_not_stepped_past(run, folder):
    write_sealed(max((run / folder).iterdir()), {"version": 4})
    with pytest.raises(cloudckpt.ConfigError, match="Upgrade"):
        cloudckpt.load(run)


def test_unknown_fields_are_ignored(run):
    def extend(manifest):
        manifest["later"] = manifest["summary"]["later"] = 1
        record = manifest["content"]["tensors"]["frozen"]
        for array in (record, record[2][0], manifest["objects"][0]["chunks"][0]):
            array.append("later")

    rewrite(run, extend)
    assert cloudckpt.load(run, 20)["frozen"].tolist() == list(range(700))


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_mutated_records_and_manifests_give_a_value_or_a_typed_error(run, tmp_path):
    command = [sys.executable, "-m", "tests.format.mutate", run, "0", "300"]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-3000:]
    outcomes = json.loads(child.stdout)
    assert outcomes["value"] > 50 and outcomes["CorruptionError"] > 50
    assert sorted(os.listdir(tmp_path)) == ["restored", "run"]
    assert os.listdir(tmp_path / "restored") == ["files"]
