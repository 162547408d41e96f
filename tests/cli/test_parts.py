"""--only with dotted paths and wildcards."""

import pytest
import torch
from safetensors.torch import load_file

import cloudckpt
from tests.cli.runs import job


@pytest.fixture
def run(local, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.json", "b.bin"):
        (tmp_path / "in" / name).write_text(name)
    with job(local) as ckpt:
        for step in (1, 2):
            names = ["body", "head", "new"][: step + 1]
            model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in names})
            own = cloudckpt.PerRank({"a": step, "b": step})
            files = cloudckpt.Folder(tmp_path / "in")
            ckpt.save(step, {"model": model, "app": {"net": model, "n": 1}, "own": own, "files": files})
    return local.uri


def test_show_and_diff_list_what_matches(cli, run):
    shown = cli("show", run, "--only", "model.head.*", "--only", "own.b", "--json").json["entries"]
    paths = [["model", "head.weight"], ["model", "head.bias"], ["own", "rank 0", "b"]]
    assert [entry["path"] for entry in shown] == paths
    diff = cli("diff", run, 1, 2, "--only", "model.head.bias", "--only", "model.new.w*", "--json").json
    changes = [(change["path"][1], change["change"]) for change in diff["changes"]]
    assert (changes, diff["unchanged"]) == ([("head.bias", "changed"), ("new.weight", "added")], 0)


def test_a_path_that_matches_nothing_is_a_usage_error(cli, run, tmp_path):
    for words in (["show", run], ["diff", run, 1, 2], ["export", run, tmp_path / "out.pt"]):
        assert "Did you mean 'model.head'" in cli(*words, "--only", "model.haed.*", status=2).err


@pytest.mark.parametrize(("name", "read"), [("out.pt", torch.load), ("out.safetensors", load_file)])
def test_an_export_keeps_the_names_that_the_model_has(cli, run, tmp_path, name, read):
    whole = cloudckpt.load(run)["model"]
    for only, names in {
        "model.head.*": ["head.weight", "head.bias"],
        "model.head.bias": ["head.bias"],
        "app.net": list(whole),
    }.items():
        assert not cli("export", run, tmp_path / name, "--only", only, "--force").err
        torch.testing.assert_close(read(tmp_path / name), {n: whole[n] for n in names}, rtol=0, atol=0)


def test_some_files_of_a_folder_are_exported(cli, run, tmp_path):
    assert not cli("export", run, f"{tmp_path}/out/", "--only", "files.*.json").err
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["a.json"]
