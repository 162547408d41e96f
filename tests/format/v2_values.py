"""What the stored runs of version 2 hold. They name the classes here, so nothing here may ever change."""

import dataclasses
import datetime as dt
import enum
import functools
import typing
import uuid
from collections import OrderedDict, defaultdict
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import torch
from omegaconf import OmegaConf
from torch import nn

import cloudckpt

STORED = Path(__file__).with_name("v2")
HOST, RANKS = "localhost", 4
METADATA = {"commit": "abc123", "sweep": {"lr": [0.5, None]}}
RULES = {"keep_last": 9, "keep_best": 2, "keep_every": 1000, "keep_within": "1d"}
RULES |= {"best_metric": "score", "best_mode": "max"}


def seed_of(rank):
    """Of its global generators, just before the last save."""
    return 200 + rank


def small(step):
    """The state of every checkpoint but the last of `features`."""
    return {"weight": nn.Parameter(torch.full((3,), float(step))), "lr": 0.5}


def standard():
    return [
        dt.datetime(2020, 1, 2, 3, 4, 5, 6),
        dt.datetime(2020, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
        dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=-3), "ship")),
        dt.UTC,
        dt.date(2020, 1, 2),
        dt.timedelta(days=-2, seconds=3, microseconds=1),
        uuid.UUID(int=2**100),
        Decimal("-2.10"),
        Fraction(2, 3**50),
        slice(None, 2),
        np.dtype(">i2"),
        [torch.channels_last, torch.sparse_coo],
        SimpleNamespace(n=2),
        defaultdict(None, {2: [2]}),
    ]


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = 2


class Frozen(enum.IntFlag):
    HEAD = 1
    BODY = 2


class Best(typing.NamedTuple):
    loss: float
    weights: torch.Tensor


@dataclasses.dataclass
class Config:
    lr: float
    activation: type = nn.ReLU

    def __post_init__(self):
        self.note = f"lr={self.lr}"


class Account(pydantic.BaseModel):
    site: pydantic.HttpUrl
    private: pydantic.HttpUrl
    token: pydantic.SecretStr


class History(list):
    pass


class Options(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Interval:
    def __init__(self, low, high):
        self.low, self.high = low, high


cloudckpt.register(Interval, lambda interval: (interval.low, interval.high), lambda ends: Interval(*ends))


def records(n=2):
    """Stored with 2. With 1 it is a state to restore into, which has the same secrets."""
    config = OmegaConf.create({"n": n, "same": "${n}"})
    OmegaConf.set_struct(config, True)
    return {
        "enums": [Phase(n), Frozen(n + 1)],
        "keys": {Phase(n): n},
        "named tuple": Best(n / 4, torch.full((2,), n)),
        "dataclass": Config(n / 4),
        "pydantic": Account(site=f"https://{n}.invalid/", private="https://a:b@c.invalid/", token="t"),
        "subclasses": [History([n] * n), Options(n=n)],
        "omegaconf": config,
        "partial": functools.partial(nn.ReLU, inplace=n == 2),
        "factory": defaultdict(list, {n: [n]}),
        "custom": Interval(n, 5),
    }


def plain_records():
    return {
        "enums": [2, 3],
        "keys": {2: 2},
        "named tuple": (0.5, torch.full((2,), 2)),
        "dataclass": {"lr": 0.5, "activation": "torch.nn.modules.activation.ReLU", "note": "lr=0.5"},
        "pydantic": {"site": "https://2.invalid/", "private": None, "token": None},
        "subclasses": [[2, 2], {"n": 2}],
        "omegaconf": {"n": 2, "same": "${n}"},
        "partial": {"func": "torch.nn.modules.activation.ReLU", "args": (), "keywords": {"inplace": True}},
        "factory": defaultdict(None, {2: [2]}),
        "custom": (2, 5),
    }


class Quantized(torch.Tensor):
    """As little of a tensor subclass as a checkpoint needs."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], {"scale": self.scale}

    @staticmethod
    def __tensor_unflatten__(tensors, context, shape, strides):
        return Quantized(tensors["codes"], context["scale"])

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        assert function is torch.ops.aten.detach.default, function
        return Quantized(arguments[0].codes, arguments[0].scale)


def codes():
    return torch.arange(6, dtype=torch.int8).view(2, 3)


def model():
    """It has a parameter for each rank, so that ZeRO leaves none without a share."""
    return nn.ParameterDict({name: torch.zeros(2, 3) for name in "abcd"})


def gradient(name):
    return torch.arange(6.0).view(2, 3) + "abcd".index(name)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5)


def column_major():
    return torch.arange(9.0).view(3, 3).t()


class Wrapper(torch.optim.Optimizer):
    """Like the usual SAM, its state dict says nothing of the optimizer that takes its steps."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = sgd(self.param_groups)


def weights():
    """After one step from zero."""
    return OrderedDict((name, 0 - gradient(name) / 2) for name in "abcd")


def sharded():
    """Saved as DTensors on a mesh of two by two: in four boxes, and in two that have two replicas each."""
    return [torch.arange(15.0).view(5, 3), torch.arange(24.0).view(4, 6) + 100]


def own(rank):
    return {"rank": rank, "seen": torch.arange(rank + 2)}


def own_files(rank):
    return {f"rank-{rank}.txt": b"x" * rank}


def blank(folder):
    """A state to restore the last checkpoint into, in one process."""
    network = model()
    backwards = list(network.values())[::-1]  # so only the stored names can pair them with their state
    return {
        "standard": None,
        "records": records(1),
        "quantized": Quantized(torch.zeros_like(codes()), 1.0),
        "model": network,
        "zero": sgd(backwards),
        "wrapper": Wrapper(network.values()),
        "sharded": [torch.zeros_like(tensor) for tensor in sharded()],
        "own": cloudckpt.PerRank(None),
        "own files": cloudckpt.PerRank(cloudckpt.Folder(folder)),
    }
