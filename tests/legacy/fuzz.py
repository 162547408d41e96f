"""Mutates whole files: the reader must give a tree or name a cause. `python -m tests.legacy.fuzz SECONDS`."""

import itertools
import random
import struct
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from cloudckpt._tools.importers.assembler import normalize_state
from cloudckpt._tools.importers.file_reader import read_file
from cloudckpt._tools.importers.formats import UnreadableFileError
from tests.legacy import lua

NUMBERS = [*range(-1, 12), 64, 65, 2**16, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]


def torch7_files():
    flat = lua.Storage(torch.arange(8.0))
    layer = lua.Object(
        "nn.Linear", weight=lua.View(flat, 1, [2, 3], [3, 1]), bias=lua.View(flat, 7, [2], [1])
    )
    folded = lua.Object("nn.SpatialConvolutionMM", weight=torch.ones(1, 4), kH=2, kW=2)
    norm = lua.Object("nn.BatchNormalization", output=True, running_std=torch.ones(2), eps=0.5)
    shape = lua.Storage(torch.tensor([1, 4]))
    normed = lua.Object("nn.WeightNorm", modules=[folded], v=torch.ones(1, 4), g=torch.ones(1), viewOut=shape)
    model = lua.Object("nn.Sequential", modules=[layer, norm, normed])
    root = {
        "model": lua.Object("nn.DataParallelTable", version="V 3", before=[[1]], modules=[model]),
        "state": lua.Pairs([(layer, [{"t": 1}]), (True, lua.Function(8, [model])), (1, lua.Function(6, []))]),
        "hash": lua.Object(
            "tds.Hash", version="V 0", count=1, before=["k", torch.ones(2, dtype=torch.uint8)]
        ),
    }
    root["self"] = root
    return [lua.dumps(root), lua.dumps(root, long="i", cuda=True), lua.dumps(root, text=True)]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at, other, number = rng.randrange(len(data)), rng.randrange(len(data)), rng.choice(NUMBERS)
        length, new = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, bytes([number % 256])),
                (4, struct.pack("<q", number)[:4]),
                (8, struct.pack("<q", number)),
                (8, struct.pack("<d", rng.choice([float("nan"), float("inf"), 1e300, -1, 0]))),
                (1, str(number).encode()),
                (rng.randrange(16), data[other : other + rng.randrange(1, 32)]),
            ]
        )
        data[at : at + length] = new
    return data


def attempt(path, files, seed):
    rng = random.Random(seed)
    path.write_bytes(mutate(rng.choice(files), rng))
    try:
        contents = read_file(path)
        normalize_state(contents.tree, contents.format)
    except UnreadableFileError:
        return "refused"
    except Exception as error:
        raise AssertionError(f"seed {seed}") from error
    return "read"


if __name__ == "__main__":
    end, files = time.monotonic() + float(sys.argv[1]), torch7_files()
    with tempfile.TemporaryDirectory() as folder:
        seeds = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())
        print(Counter(attempt(Path(folder, "file"), files, seed) for seed in seeds))
