"""The command line shows a tensor subclass by its parts."""

import torch

from tests.state.support import save
from tests.state.test_subclasses import Recipe, Scaled, scaled


def test_show_diff_and_export(cli, tmp_path):
    uri, first = tmp_path / "run", scaled(nested=True)
    save(uri, {"x": torch.nn.Parameter(first)})
    save(uri, {"x": Scaled(first.codes, first.scale + 1, Recipe(factor=2.0))}, step=2)
    shown = cli("show", uri).out
    assert "Scaled float32 [2, 3]" in shown
    assert "int8" in shown
    changed = cli("diff", uri, 1, 2).out
    assert "scale" in changed
    assert "factor" in changed
    assert "codes" not in changed
    cli("export", uri, tmp_path / "x.pt")
    assert torch.equal(torch.load(tmp_path / "x.pt")["x"]["tensors"]["scale"], first.scale + 1)
    assert "no plain dense tensor" in cli("export", uri, tmp_path / "x.safetensors", status=2).err
