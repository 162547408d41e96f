"""A .safetensors file and a folder are written chunk by chunk."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import cloudckpt
from cloudckpt._device.memory import DTYPES
from tests.cli.runs import at, flip, job, shared_object, train
from tests.distributed.jobs import assert_same, launch


def save(place, state, **settings):
    with job(place, **settings) as ckpt:
        ckpt.save(1, state)


def test_each_dtype_is_written_as_the_library_writes_it(cli, local, tmp_path):
    torch.manual_seed(0)
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3), "größe": torch.ones(3, 5).t()}
    for name, dtype in DTYPES.items():
        tensor = torch.randint(2, (3, 16), dtype=torch.uint8).view(dtype)
        try:
            safetensors.torch.save({name: tensor})
        except (KeyError, safetensors.SafetensorError):
            continue
        tensors[name] = tensor
    assert {"bool", "bfloat16", "float8_e4m3fn", "int64"} < set(tensors)
    save(local, tensors | {"array": np.arange(6, dtype=np.int16).reshape(2, 3)})
    cli("export", local.uri, tmp_path / "out.safetensors")

    written = (tmp_path / "out.safetensors").read_bytes()
    tensors["array"] = torch.arange(6, dtype=torch.int16).view(2, 3)
    expected = safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})
    assert dict(safetensors.deserialize(written)) == dict(safetensors.deserialize(expected))
    length = int.from_bytes(written[:8], "little")
    header = json.loads(written[8 : 8 + length])
    for name, tensor in tensors.items():
        assert (8 + length + header[name]["data_offsets"][0]) % tensor.element_size() == 0


def test_a_cast_spans_chunks_and_spares_counters_and_arrays(cli, local, tmp_path):
    wide = torch.randn(1_200_001)
    wide[-1] = 1e9
    kept = {"step": torch.tensor(4097.0), "count": torch.arange(3)}
    save(local, {"a": wide, "tied": wide, "array": np.ones(2), **kept})
    warning = cli("export", local.uri, tmp_path / "out.safetensors", "--dtype", "float16").err
    assert "infinite in 'a', 'tied'" in warning
    expected = {"a": wide.half(), "tied": wide.half(), "array": torch.ones(2, dtype=torch.float64), **kept}
    assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors"), expected)


def whole_tensors():
    """Each with the placements to save it in. A shard of the first is longer than a chunk."""
    cube = torch.arange(105.0).view(3, 5, 7)
    return {
        "columns": (torch.arange(1100 * 2001.0).view(1100, 2001), [Replicate(), Shard(1)]),
        "one row": (torch.arange(4.0).view(1, 4), [Replicate(), Shard(0)]),
        **{f"cube {a} {b}": (cube, [Shard(a), Shard(b)]) for a in range(3) for b in range(3) if a != b},
    }


def save_sharded(rank, place):
    mesh = init_device_mesh("cpu", (2, 2))
    save(place, {name: distribute_tensor(whole, mesh, how) for name, (whole, how) in whole_tensors().items()})


def test_shards_are_joined(cli, local, tmp_path):
    launch(4, save_sharded, local)
    for dtype in ("float32", "bfloat16"):
        cli("export", local.uri, tmp_path / "out.safetensors", "--dtype", dtype, "--force")
        expected = {name: whole.to(getattr(torch, dtype)) for name, (whole, _) in whole_tensors().items()}
        assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors"), expected)


def test_damage_is_read_from_the_backup(cli, local, s3, tmp_path):
    train(local, [1], backup=s3)
    flip(local, shared_object(local))
    out = tmp_path / "out.safetensors"
    assert "verify" in cli("export", local.uri, out, status=1).err
    assert not os.listdir(tmp_path)
    assert "was read from" in cli("export", *at(local, s3), out, "--only", "frozen").err
    assert_same(safetensors.torch.load_file(out)["a"], torch.arange(50_000.0))


PEAKS = """
import json, sys
import cloudckpt._tools.export.tensor_files
from cloudckpt._cli import main
from tests.state.peak_memory import extra
print(json.dumps([extra(lambda: main(words) and sys.exit(1)) for words in json.loads(sys.argv[1])]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_does_not_grow_with_a_tensor_or_a_file(local, tmp_path):
    mib = 192
    (tmp_path / "in").mkdir()
    weight = torch.arange(mib << 18, dtype=torch.int32).view(torch.float32)  # no two chunks are alike
    weight.numpy().tofile(tmp_path / "in/weight")
    save(local, {"model": {"weight": weight}, "folder": cloudckpt.Folder(tmp_path / "in")})
    (tmp_path / "in/weight").unlink()
    # Each thread holds one chunk, so with the default number of them the limit would prove little.
    (tmp_path / "config.json").write_text(json.dumps({"uri": local.uri, "tuning": {"concurrency": 4}}))
    commands = [
        ["export", "--config", "config.json", "--force", *words]
        for words in (
            ["out.safetensors", "--only", "model"],
            ["out.safetensors", "--only", "model", "--dtype", "bfloat16"],
            ["out/", "--only", "folder"],
            ["out.pt", "--only", "model"],
        )
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", PEAKS, json.dumps(commands)]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment)
    *streamed, in_memory = json.loads(output.splitlines()[-1])
    assert max(streamed) < mib / 2 < in_memory
    assert (tmp_path / "out/weight").stat().st_size == mib << 20
    local.clear()
    for name in ("out.safetensors", "out/weight", "out.pt"):
        (tmp_path / name).unlink()
