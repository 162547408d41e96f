"""What the stored run of version 1 holds. Neither it nor these values may ever change."""

import argparse
import struct
from collections import Counter, OrderedDict, deque
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import torch

import cloudckpt

RUN = Path(__file__).with_name("v1")
FILES = {"config.json": b"{}", "empty": b"", "sub/n\u00e9.bin": bytes(range(200))}
SEEDS = (100, 101)  # of each rank's global generators, just before the last save
_DTYPES = """
bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2
bits1x8 bits2x4 bits4x2 bits8 bits16 uint1 uint2 uint3 uint4 uint5 uint6 uint7
int1 int2 int3 int4 int5 int6 int7
uint16 int16 float16 bfloat16 uint32 int32 float32 complex32 uint64 int64 float64 complex64 complex128
"""


def grid():
    return torch.arange(24.0).view(4, 6)


def frozen():
    """In both checkpoints, in several chunks."""
    return torch.arange(700, dtype=torch.int32)


def data():
    dtypes = {name: getattr(torch, name) for name in _DTYPES.split()}
    tied = torch.nn.Parameter(grid())
    return {
        "json": [None, True, -(2**63), 2**63 - 1, 0.1, -0.0, 1e16, 2.0, "na\u00efve\0"],
        "numbers": [
            2**63,
            -(10**30),
            float("-inf"),
            struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0],
            1 - 2j,
        ],
        "text": ["lone \udcff", b"\0\xff", bytes(range(256)) * 24, bytearray(b"abc")],
        "keys": {1: "int", "1": "str", (1, ("a", None)): "tuple", b"k": "bytes"},
        "collections": [(1, [2]), {1, "a"}, frozenset([2.5]), range(9, -20, -3), deque([1], 5), deque()],
        "mappings": [OrderedDict(b=1, a=2), Counter({7: 2}), argparse.Namespace(lr=0.1)],
        "paths": [Path("/a/b c"), PurePosixPath("x/\udcff"), PureWindowsPath("C:/x")],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 3)],
        "numpy": [
            np.float32(0.1),
            np.str_("\u00e9"),
            np.arange(6, dtype=np.float16).reshape(2, 3),
            np.array([1, 2], ">i4"),
            np.array([(1, [2.0, 3.0])], [("a", "u1"), ("b", "<f4", (2,))]),
        ],
        "dtypes": {
            name: torch.arange(2 * dtype.itemsize, dtype=torch.uint8).view(dtype)
            for name, dtype in dtypes.items()
        },
        "shapes": [torch.tensor(3.5), torch.empty(0, 3), grid().t()],
        "parameters": [tied, tied, torch.nn.Parameter(torch.eye(2).to_sparse(), requires_grad=False)],
        "sparse": [
            torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,), check_invariants=True),
            grid().to_sparse_csr(),
            grid().to_sparse_csc(),
            grid().to_sparse_bsr((2, 3)),
            grid().to_sparse_bsc((2, 3)),
        ],
    }


def model_state():
    state = OrderedDict(weight=grid()[:2, :3], bias=torch.tensor([0.5, -0.5]))
    state._metadata = OrderedDict({"": {"version": 1}})
    return state


def optimizer_state():
    group = {
        "lr": 0.25,
        "momentum": 0.5,
        "dampening": 0,
        "weight_decay": 0,
        "nesterov": False,
        "params": [0, 1],
    }
    return {"state": {1: {"momentum_buffer": torch.tensor([1.0, 2.0])}}, "param_groups": [group]}


def sharded():
    """Saved as DTensors: by uneven rows, and by columns."""
    return [torch.arange(15.0).view(5, 3), grid() + 100]


def own(rank):
    return {"rank": rank, "seen": torch.arange(rank + 2)}


def loaded():
    """What `load` gives for the last checkpoint."""
    return {
        "frozen": frozen(),
        "data": data(),
        "model": model_state(),
        "optimizer": optimizer_state(),
        "sharded": sharded(),
        "own": [own(0), own(1)],
        "files": FILES,
    }


def blank(folder):
    """A state to restore the last checkpoint into, in one process."""
    model = torch.nn.Linear(3, 2)
    return {
        "frozen": torch.zeros_like(frozen()),
        "data": None,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "sharded": [torch.zeros_like(tensor) for tensor in sharded()],
        "own": cloudckpt.PerRank(None),
        "files": cloudckpt.Folder(folder),
    }
