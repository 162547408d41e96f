"""Exact comparison, a value of every kind, and a save followed by a restore."""

import argparse
import builtins
import struct
from collections import Counter, OrderedDict, deque
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import torch

import cloudckpt


def save(uri, state, step=1, **options):
    with cloudckpt.Checkpointer(uri, **options) as checkpointer:
        return checkpointer.save(step, state)


def restore(uri, state, *which, **options):
    with cloudckpt.Checkpointer(uri) as checkpointer:
        assert checkpointer.restore(state, *which, **options) is not None
    return state


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if tensor.element_size() < 16:
        tensor = tensor.view(
            {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
        )
    return tensor.numpy().tobytes()


def exact(value):
    """Plain data that is equal only for values with the same types, order and bits."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        trainable = isinstance(value, torch.nn.Parameter) and value.requires_grad
        if value.layout is torch.strided:
            return kind, value.dtype, tuple(value.shape), trainable, bits(value)
        if value.is_sparse:
            parts = [value._indices(), value._values(), value.is_coalesced()]
        elif value.layout in (torch.sparse_csr, torch.sparse_bsr):
            parts = [value.crow_indices(), value.col_indices(), value.values()]
        else:
            parts = [value.ccol_indices(), value.row_indices(), value.values()]
        return kind, value.layout, tuple(value.shape), trainable, exact(parts)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if kind in (float, complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, dict | getattr(builtins, "frozendict", dict)):
        return (
            kind,
            [(exact(k), exact(v)) for k, v in value.items()],
            exact(getattr(value, "_metadata", None)),
        )
    if kind is argparse.Namespace:
        return kind, exact(vars(value))
    if kind in (list, tuple, deque):
        return kind, [exact(item) for item in value], getattr(value, "maxlen", None)
    if kind in (set, frozenset):
        return kind, sorted(repr(exact(item)) for item in value)
    if kind is range:
        return kind, value.start, value.stop, value.step
    return kind, bytes(value) if kind is bytearray else value


def noise(dtype, *shape):
    """Arbitrary bits, NaN payloads among them."""
    count = torch.Size(shape).numel() * dtype.itemsize
    return (
        torch.randint(2 if dtype is torch.bool else 256, (count,), dtype=torch.uint8).view(dtype).view(shape)
    )


def every_value():
    grid = torch.arange(24.0).view(4, 6)
    return {
        "scalars": [None, True, 0, -(2**63), 2**63, -(10**40), 0.1, -0.0, 1e16, 5e-324, 1 - 2j],
        "not finite": [
            float("inf"),
            -float("inf"),
            struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0],
        ],
        "text": ["", "naïve \U0001f600\0", "lone \udcff"],
        "bytes": [b"", b"\0\xff", bytes(range(256)) * 300, bytearray(b"abc"), bytearray()],
        "keys": {
            1: "int",
            "1": "str",
            (1, ("a", None)): "tuple",
            2.5: 0,
            None: 0,
            b"k": 0,
            frozenset([1]): 0,
        },
        "looks like a tag": {"tensor": "scalars"},
        "collections": [(), (1, [2]), {1, "a", (2, 3)}, frozenset([b"x"]), range(9, -(2**70), -3)],
        "deque": deque([1, torch.ones(2)], maxlen=5),
        "ordered": OrderedDict(b=1, a=2),
        "counter": Counter({"a": 2, 7: -1}),
        "paths": [Path("/a/b c"), PurePosixPath("x/\udcff"), PureWindowsPath("C:/x")],
        "namespace": argparse.Namespace(lr=0.1, nested=argparse.Namespace(sizes=(1, 2))),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 3)],
        "numpy scalars": [np.float32(0.1), np.float64("nan"), np.int8(-3), np.bool_(True), np.str_("é")],
        "arrays": [
            np.arange(6, dtype=np.float16).reshape(2, 3),
            np.arange(12).reshape(3, 4).T[::2],
            np.array(2.5),
            np.empty((0, 3)),
            np.array([1, 2], ">i4"),
            np.array(["ab", "c"]),
            np.array(["2020-01-02"], "datetime64[D]"),
            np.array([(1, [2.0, 3.0])], [("a", "u1"), ("b", "f4", (2,))]),
        ],
        "tensors": {
            "0-d": torch.tensor(3.5),
            "empty": torch.empty(0, 3),
            "transposed": grid.clone().t(),
            "sliced": grid.clone()[1:, ::2],
            "offset": grid.clone()[2:],
            "expanded": torch.arange(3.0).expand(4, 3),
            "channels-last": torch.arange(120.0).view(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "conjugate": torch.tensor([1 + 2j]).conj(),
            "negated": torch.tensor([1 + 2j]).conj().imag,
            "parameter": torch.nn.Parameter(grid.clone()),
            "frozen": torch.nn.Parameter(grid.clone(), requires_grad=False),
        },
        "sparse": [
            grid.to_sparse(),
            grid.to_sparse(1),
            torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,), check_invariants=True),
            torch.zeros(2, 2).to_sparse(),
            grid.to_sparse_csr(),
            grid.to_sparse_csc(),
            grid.to_sparse_bsr((2, 3)),
            grid.to_sparse_bsc((2, 3)),
        ],
        "state dict": torch.nn.BatchNorm1d(2).state_dict(),
    }


class Holder:
    """An object whose state is its attributes, as a scheduler's is."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)
