"""Exports of stored folders. Those of a real Trainer are in tests/integrations."""

import os
import resource
import subprocess
import sys

import pytest
import torch

import cloudckpt
from tests.cli.runs import at, flip, job, shared_object, train
from tests.distributed.jobs import launch

FILES = {"config.json": b"{}", "empty": b"", "deep/er/weights.bin": bytes(range(256)) * 20_000}


def folder_with(path, files):
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return cloudckpt.Folder(path)


def files_in(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


@pytest.fixture
def store(tmp_path_factory):
    """Save a state in which each dict of bytes has become a Folder."""

    def with_folders(value):
        if not isinstance(value, dict):
            return value
        if all(isinstance(data, bytes) for data in value.values()):
            return folder_with(tmp_path_factory.mktemp("folder"), value)
        return {key: with_folders(item) for key, item in value.items()}

    def save(place, state, backup=None):
        with job(place, backup) as ckpt:
            ckpt.save(1, with_folders(state))

    return save


def test_the_one_folder_is_written_and_the_rest_is_named(cli, location, store, tmp_path):
    store(location, {"nested": {"files": FILES}, "model": torch.ones(1)})
    result = cli("export", *at(location), f"{tmp_path}/out/", "--json")
    assert files_in(tmp_path) == under("out", FILES)
    assert (result.json["file"], result.json["size"]) == (f"{tmp_path}/out", sum(map(len, FILES.values())))
    assert "leaves out 'model'" in result.err


def test_several_folders_become_subfolders_inside_the_target(cli, local, store, tmp_path):
    one = {"a": b"1"}
    store(local, {"first": one, "more": {"x": one, "y": one}, "../up": one, "..": one})
    cli("export", local.uri, f"{tmp_path}/all/")
    assert not cli("export", local.uri, f"{tmp_path}/one/", "--only", "first").err
    names = ["first", "more.x", "more.y", "%2E.%2Fup", "%2E."]
    assert files_in(tmp_path) == {f"all/{name}/a": b"1" for name in names} | {"one/a": b"1"}


def test_a_directory_is_exported_without_importing_torch(local, store, tmp_path):
    files = {"config.json": b"{}", os.fsdecode(b"not-utf-8-\xff"): b"1"}
    store(local, {"files": files, "model": torch.ones(1)})
    script = "import sys, cloudckpt._cli as cli; sys.exit(cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "export", local.uri, tmp_path], check=True)
    assert files_in(tmp_path) == files


def save_on_each_rank(rank, place, path):
    folders = {"joined": {"same": b"s", f"own{rank}": b"o"}, "rivals": {"log": bytes([rank])}}
    with job(place) as ckpt:
        state = {key: folder_with(path / f"{key}{rank}", files) for key, files in folders.items()}
        ckpt.save(1, {key: cloudckpt.PerRank(folder) for key, folder in state.items()})


def test_the_folders_of_ranks_are_joined_unless_a_file_differs(cli, local, tmp_path):
    launch(2, save_on_each_rank, local, tmp_path)
    cli("export", local.uri, f"{tmp_path}/out/")
    assert files_in(tmp_path / "out/joined") == {"same": b"s", "own0": b"o", "own1": b"o"}
    assert files_in(tmp_path / "out/rivals") == {"rank-0/log": b"\0", "rank-1/log": b"\1"}


def test_weights_only_does_not_even_read_the_training_state(cli, local, store, tmp_path):
    kept = ["model.safetensors", "pytorch_model.bin", "tokenizer.json", "scheduler/scheduler_config.json"]
    dropped = [
        *("optimizer.pt", "optimizer_1.bin", "optimizer_0/.metadata", "scheduler.pt", "scaler.pt"),
        *("rng_state.pth", "rng_state_12.pth", "random_states_0.pkl", "training_args.bin"),
    ]
    store(local, {"files": dict.fromkeys(kept, b"kept") | dict.fromkeys(dropped, b"dropped")})
    key = shared_object(local)
    flip(local, key, local.get(key).index(b"dropped"))
    cli("export", local.uri, tmp_path, "--weights-only")
    assert files_in(tmp_path) == dict.fromkeys(kept, b"kept")


def test_a_folder_with_files_needs_force_and_loses_no_other_file(cli, local, store, tmp_path):
    store(local, {"files": FILES})
    before = {"config.json": b"old", "deep/notes": b"mine"}
    folder_with(tmp_path, before)
    assert "--force" in cli("export", local.uri, tmp_path, status=2).err
    assert "not a directory" in cli("export", local.uri, f"{tmp_path}/config.json/", "--force", status=2).err
    (tmp_path / "empty").mkdir()
    assert "in the way" in cli("export", local.uri, tmp_path, "--force", status=2).err
    assert files_in(tmp_path) == before
    (tmp_path / "empty").rmdir()
    assert "still holds 'deep/notes' from" in cli("export", local.uri, tmp_path, "--force").err
    assert files_in(tmp_path) == before | FILES
    assert sorted(os.listdir(tmp_path)) == ["config.json", "deep", "empty"]


@pytest.mark.parametrize("target", ["", "new/"])
def test_a_failure_leaves_nothing_and_the_backup_mends_damage(cli, local, s3, store, tmp_path, target):
    store(local, {"files": FILES}, backup=s3)
    out = f"{tmp_path}/{target}"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # as good as a full disk
    try:
        (line,) = cli("export", *at(local, s3), out, status=4).err.splitlines()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "free space" in line
    flip(local, shared_object(local))
    cli("export", local.uri, out, status=1)
    assert not os.listdir(tmp_path)
    cli("export", *at(local, s3), out)
    assert files_in(tmp_path / target) == FILES


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["out/"], ".safetensors file"),
        (["out"], "a / at its end"),
        (["out/", "--dtype", "float16"], "Leave --dtype out"),
        (["out.pt", "--weights-only"], "--only"),
        (["s3://bucket/out/"], "local"),
    ],
)
def test_a_wrong_request_says_what_to_do(cli, local, tmp_path, monkeypatch, words, advice):
    train(local, [1])
    monkeypatch.chdir(tmp_path)
    assert advice in cli("export", local.uri, *words, status=2).err
    assert not os.listdir()
