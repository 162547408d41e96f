"""`cloudckpt.runs` and `cloudckpt ls -r`."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from xxhash import xxh3_128_hexdigest

import cloudckpt
from cloudckpt.stores._local import LocalStore
from tests.cli.runs import at, flip, under
from tests.cli.sweeps import below, finished, plugin  # noqa: F401
from tests.support.locations import Location


def runs_in(place, **arguments):
    return {run.name: run for run in cloudckpt.runs(place.uri, storage_options=place.options, **arguments)}


def test_a_sweep_is_listed_with_steps_scores_and_bytes(location, cli):
    first, second = below(location, "lr=0.1 é+%41#"), below(location, "group/b")
    finished(first, (1, 2, 3), best_metric="loss")
    finished(second, (5,))
    size = sum(len(first.get(key)) for key in under(first, ""))
    first.put("notes.txt", b"not the run's")
    location.put("other/log/events.json", b"not a run")

    other, run = cloudckpt.runs(location.uri, storage_options=location.options)
    assert (run.uri, run.latest.step, run.best.step, run.checkpoints) == (first.uri, 3, 2, 3)
    assert (run.best_metric, run.stored_bytes, run.backup_bytes, run.error) == ("loss", size, None, None)
    assert (other.name, other.latest.step, other.best) == ("group/b", 5, None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.uri = ""

    listed = cli("ls", "-r", *at(location), "--json").json["runs"][1]
    assert (listed["uri"], listed["best"]["metrics"], listed["stored_bytes"]) == (
        first.uri,
        {"loss": 0},
        size,
    )
    assert "loss=0 at 2" in cli("ls", "-r", *at(location)).out
    assert f"ls -r {location.uri}" in cli("ls", *at(location), status=3).err
    assert "ls -r" not in cli("ls", *at(below(location, "other")), status=3).err
    cli("ls", "-r", *at(below(location, "other")), status=3)


def test_a_run_may_hold_others_under_any_name(location):
    names = [".", "data", "data/deeper", "eval", "log"]
    for step, name in enumerate(names):
        finished(location if name == "." else below(location, name), (step,))
    assert [(name, run.latest.step) for name, run in runs_in(location).items()] == list(
        zip(names, range(5), strict=True)
    )


def test_the_root_of_a_bucket(bucket):
    finished(bucket)
    scheme, _, name, prefix = bucket.uri.split("/", 3)
    assert runs_in(Location.of(f"{scheme}//{name}", bucket.options))[prefix].uri == bucket.uri


def test_data_is_listed_only_to_add_up_its_bytes(local, monkeypatch):
    finished(below(local, "a"))
    listed = []
    for name in ("list", "folders"):
        method = getattr(LocalStore, name)
        monkeypatch.setattr(LocalStore, name, lambda s, at, m=method: listed.append(at) or m(s, at))
    runs_in(local)
    assert listed.count("a/data/") == 1


def test_backups_are_matched_by_name(local, gcs, cli):
    for name in ("both", "lost-disk"):
        finished(below(local, name), (1, 2), backup=below(gcs, name))
    below(local, "lost-disk").clear()
    found = runs_in(local, backup=gcs.uri, backup_storage_options=gcs.options)
    assert [(run.latest.step, run.stored_bytes > 0, run.backup_bytes > 0) for run in found.values()] == [
        (2, True, True),
        (2, False, True),
    ]
    assert "BACKUP" in cli("ls", "-r", *at(local, gcs)).out


def test_links_are_followed_but_never_in_a_circle(local, new_location, cli):
    outside = new_location("local")
    finished(below(local, "a"))
    finished(below(outside, "b"))
    links = {"latest": "a", "a/up": "..", "above": "..", "self": "self", "broken": "none", "far": outside.uri}
    for name, target in links.items():
        Path(local.uri, name).symlink_to(target)
    Path(outside.uri, "b/back").symlink_to(local.uri)
    Path(outside.uri, "b/round").symlink_to(outside.uri)
    assert list(runs_in(local)) == ["a", "far/b"]
    assert "ls -r" in cli("ls", local.uri, status=3).err


def test_names_that_no_uri_could_have(local, cli):
    names = ["$lr", "a\x1b[2J\n", "end ", os.fsdecode(b"\xff")]
    for name in names:
        finished(below(local, "plain"))
        Path(local.uri, "plain").rename(Path(local.uri, name))
    assert [run["name"] for run in cli("ls", "-r", local.uri, "--json").json["runs"]] == names
    assert "\x1b" not in cli("ls", "-r", local.uri).out


def test_bad_runs_do_not_hide_good_ones(local, cli, monkeypatch):
    places = {name: below(local, name) for name in ("damaged", "forbidden", "good", "newer", "no-manifest")}
    for place in places.values():
        finished(place, (1, 2))
    flip(places["damaged"], under(places["damaged"], "log/")[-1])
    places["no-manifest"].remove(under(places["no-manifest"], "manifests/")[-1])
    body = json.dumps({"version": 99}).encode()
    sealed = b'{"xxh3":"%s","body":%s}' % (xxh3_128_hexdigest(body).encode(), body)
    places["newer"].put(under(places["newer"], "log/")[-1], sealed)

    def scandir(path, real=os.scandir):  # permissions would not stop a test that runs as root
        if "/forbidden" in str(path):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    found = runs_in(local)
    assert (found["good"].error, found["good"].latest.step) == (None, 2)
    words = {"damaged": "verify", "no-manifest": "verify", "forbidden": "denied", "newer": "version 99"}
    assert all(word in found[name].error for name, word in words.items())
    assert "5 runs" in cli("ls", "-r", local.uri, status=1).out
    with pytest.raises(cloudckpt.StorageError, match="denied"):
        runs_in(places["forbidden"])


def test_a_store_that_cannot_list_folders_says_so(local, plugin, caplog):  # noqa: F811
    finished(below(local, "a"))
    assert [run.latest.step for run in cloudckpt.runs(f"old://{local.uri}/a")] == [1]
    assert "no `folders` method" in caplog.text
    with pytest.raises(cloudckpt.ConfigError, match="no `folders` method"):
        cloudckpt.runs(f"old://{local.uri}")


def test_listing_and_deleting_need_no_torch(local):
    finished(local)
    script = (
        "import sys, cloudckpt as c; c.remove(c.runs(sys.argv[1])[0].uri); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, local.uri], check=True)
    assert under(local, "") == []
