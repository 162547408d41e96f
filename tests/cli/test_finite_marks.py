"""The commands show which checkpoints are finite, and take "finite" as a name."""

import pytest
import torch

import cloudckpt


@pytest.fixture
def diverged(tmp_path):
    with cloudckpt.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(0, {"weight": None})
        for step, value in enumerate([1.0, 2.0, torch.nan], 1):
            ckpt.save(step, {"weight": torch.nn.Parameter(torch.tensor([value]))})
    return tmp_path / "run"


def test_ls_and_show_say_what_is_finite(cli, diverged):
    listed = cli("ls", diverged, "--json").json["checkpoints"]
    assert [each["finite"] for each in listed] == [None, True, True, False]
    rows = cli("ls", diverged).out.splitlines()[-4:]
    marks = [[word for word in row.split() if "finite" in word] for row in rows]
    assert marks == [[], [], ["last-finite"], ["not-finite"]]
    assert ", not finite" in cli("show", diverged).out
    assert cli("show", diverged, "--json").json["checkpoint"]["finite"] is False


def test_every_command_takes_the_name(cli, diverged, tmp_path):
    assert "step 2" in cli("show", diverged, "--checkpoint", "finite").out
    assert cli("diff", diverged, "finite", "latest", "--json").json["a"]["step"] == 2
    cli("verify", diverged, "--checkpoint", "finite")
    cli("copy", diverged, tmp_path / "copy", "--checkpoint", "finite")
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(tmp_path / "copy")] == [2]
    cli("export", diverged, tmp_path / "model.pt", "--checkpoint", "finite")
    assert torch.load(tmp_path / "model.pt")["weight"].item() == 2
