import argparse
import collections
import pathlib

import numpy as np
import pytest
import torch

import cloudckpt
from cloudckpt._format.manifest import StoredShard, StoredTensor
from cloudckpt._format.outline import OutlineEntry
from cloudckpt._tools.outline import classify_change
from tests.cli.runs import at, contents, flip, job, manifest_of, state_at, train, under


def test_ls_marks_checkpoints_and_writes_nothing(cli, location, new_location):
    backup = new_location("local")
    first, _ = train(location, [1, 2], backup, best_metric="loss")
    with job(location, best_metric="loss") as ckpt:
        ckpt.save(3, state_at(3), metrics={"loss": float("nan")}, final=True)
    location.remove(manifest_of(location, 1))
    before = contents(location), contents(backup)

    listed = cli("ls", *at(location, backup), "--json").json["checkpoints"]
    assert listed[0] == {
        "id": first.id,
        "step": 1,
        "metrics": {"loss": 1},
        "created": first.created.isoformat(timespec="seconds"),
        "final": False,
        "finite": True,
        "tags": [],
        "size": 236_128,
        "uploaded_bytes": 236_128,
        "metadata": {},
        "latest": False,
        "best": False,
        "in_primary": False,
        "in_backup": True,
    }
    assert (listed[2]["metrics"], listed[2]["uploaded_bytes"]) == ({"loss": "nan"}, 128)
    rows = [line.split() for line in cli("ls", *at(location, backup)).out.splitlines()[1:]]
    assert [[row[0], *row[7:]] for row in rows] == [
        ["1", "backup-only", "loss=1"],
        ["2", "best", "backup", "loss=0"],
        ["3", "latest", "final", "loss=nan"],
    ]
    assert cli("ls", *at(location), "--json").json["checkpoints"][0]["in_backup"] is None
    assert (contents(location), contents(backup)) == before


def test_ls_of_a_run_that_has_not_saved_yet_is_empty(cli, local):
    with job(local) as ckpt:
        for _ in ckpt.loop(state_at(0), steps=1):
            assert cli("ls", local.uri, "--json").json == {"checkpoints": []}


def test_checkpoint_picks_by_name_step_or_id(cli, local):
    saved = train(local, best_metric="loss")
    for which, step in [("latest", 3), ("best", 2), ("1", 1), (saved[1].id, 2)]:
        assert cli("show", local.uri, "--checkpoint", which, "--json").json["checkpoint"]["step"] == step
    assert "1, 2, 3" in cli("show", local.uri, "--checkpoint", "final", status=3).err
    assert "'latest'" in cli("show", local.uri, "--checkpoint", "latst", status=2).err


def test_a_damaged_latest_is_an_error_not_an_older_checkpoint(cli, local):
    train(local)
    flip(local, manifest_of(local, 3))
    assert "step 3" in cli("show", local.uri, status=1).err


def test_show_spells_out_every_kind_of_value(cli, local, tmp_path):
    (tmp_path / "a.txt").write_text("abc")
    plain = [None, 1.5, -float("inf"), 2j, "é", "\udc80", b"\0", (1, 2), [], {}, {3}, range(4), [1, "a"]]
    state = {
        "plain": dict(enumerate(plain)),
        "model": torch.nn.Linear(3, 2, bias=False, dtype=torch.bfloat16),
        "parameter": torch.nn.Parameter(torch.ones(1)),
        "array": np.zeros((2, 5), np.int16),
        "number": np.float32(0.5),
        "path": pathlib.Path("/a"),
        "args": argparse.Namespace(lr=2),
        "queue": collections.deque([torch.ones(0)]),
        "own": cloudckpt.PerRank(7),
        "files": cloudckpt.Folder(tmp_path),
        "sparse": torch.eye(2).to_sparse(),
        "blob": bytes(100_000),
    }
    with job(local) as ckpt:
        ckpt.save(1, state)
    entries = {"/".join(e.pop("path")): e for e in cli("show", local.uri, "--json").json["entries"]}
    assert [entries[f"plain/{n}"]["repr"] for n in range(len(plain))] == [repr(value) for value in plain]
    assert entries["model/weight"] == {"dtype": "bfloat16", "shape": [2, 3], "size": 12}
    sizes = {
        "parameter": 4,
        "array": 20,
        "queue/0": 0,
        "files/a.txt": 3,
        "sparse/parts/1": 8,
        "blob": 100_000,
    }
    assert {path: entries[path]["size"] for path in sizes} == sizes
    texts = {"number": "0.5", "path": "Path('/a')", "args/lr": "2", "own/rank 0": "7"}
    assert {path: entries[path]["repr"] for path in texts} == texts
    lines = cli("show", local.uri, "--only", "model").out.splitlines()[2:]
    assert lines[0] == "model" and lines[1].split() == ["weight", "bfloat16", "[2,", "3]", "12", "B"]
    assert len(lines) == 2


def test_diff_works_from_manifests_alone(cli, local):
    same = torch.ones(4)
    a = {"same": same, "values": torch.zeros(4), "shape": torch.ones(4), "gone": 1, "n": {1: 0, "1": 0}}
    b = {"same": same, "values": torch.ones(4), "shape": torch.ones(2, 2), "new": 2, "n": {1: 5, "1": 0}}
    with job(local) as ckpt:
        ckpt.save(1, a)
        ckpt.save(2, b)
    for key in under(local, "data/"):
        local.remove(key)
    found = cli("diff", local.uri, 1, "latest", "--json").json
    assert [(change["path"], change["change"]) for change in found["changes"]] == [
        (["values"], "changed"),
        (["shape"], "changed"),
        (["gone"], "removed"),
        (["n", "1"], "changed"),
        (["new"], "added"),
    ]
    assert (found["a"]["step"], found["b"]["step"], found["unchanged"]) == (1, 2, 2)
    assert "float32 [4] -> float32 [2, 2]" in cli("diff", local.uri, 1, 2).out
    assert "1 different, 0 unchanged" in cli("diff", local.uri, 1, 2, "--only", "new").out
    assert cli("diff", local.uri, 2, 2, "--json").json["changes"] == []


@pytest.mark.parametrize(("boxes", "change"), [([(0, 4)], "resharded"), ([(2, 2), (0, 2)], None)])
def test_diff_does_not_guess_across_shard_layouts(boxes, change):
    def entry(boxes):
        return OutlineEntry(
            StoredTensor("int8", (4,), [StoredShard((at,), (size,), [f"{at}+{size}"]) for at, size in boxes])
        )

    assert classify_change(entry([(0, 2), (2, 2)]), entry(boxes)) == change
