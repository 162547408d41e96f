"""Classes of every family that is stored as a record, a value of each, and an exact comparison."""

import argparse
import collections
import dataclasses
import datetime as dt
import enum
import functools
import typing
import uuid
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import torch
from omegaconf import OmegaConf

from tests.state.support import exact


class Phase(enum.Enum):
    WARMUP = enum.auto()
    DECAY = enum.auto()


class Split(str, enum.Enum):  # noqa: UP042 (the mixin form is under test)
    TRAIN = "train"
    VAL = "val"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Parts(enum.IntFlag):
    HEAD = 1
    BODY = 2


class Activation(enum.Enum):
    RELU = torch.nn.ReLU
    GELU = torch.nn.GELU


class Best(typing.NamedTuple):
    loss: float
    step: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Shape:
    width: int
    depths: tuple[int, ...] = ()


@dataclasses.dataclass
class Config:
    lr: float
    shape: Shape
    tags: list[str] = dataclasses.field(default_factory=list)
    activation: typing.Callable = torch.nn.functional.gelu
    best: "Best | None" = None
    doubled: float = dataclasses.field(init=False)

    def __post_init__(self):
        self.doubled, self.note = self.lr * 2, f"lr={self.lr}"

    @functools.cached_property
    def halved(self):
        return self.lr / 2


class Settings(pydantic.BaseModel, extra="allow"):
    rate: float = pydantic.Field(alias="learning-rate")
    phase: Phase = Phase.WARMUP
    site: pydantic.HttpUrl = pydantic.HttpUrl("https://example.invalid/")
    _calls: int = 0

    @pydantic.field_validator("rate")
    @classmethod
    def scaled(cls, rate):
        return rate * 8


class Frozen(pydantic.RootModel[tuple[int, ...]], frozen=True):
    pass


class ItemsAsAttributes(dict):
    __setattr__ = dict.__setitem__

    def __getattr__(self, name):
        return self[name] if name in self else super().__getattribute__(name)


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self

    def __deepcopy__(self, memo):  # an optimizer copies its groups
        return OwnDict(**self)


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Window(collections.deque):
    def __init__(self, items, size):
        super().__init__(items, size)
        self.unit = "tokens"


class Tree(collections.defaultdict):
    def __init__(self, factory=None, **items):
        super().__init__(Tree, items)


class Arguments(argparse.Namespace):
    pass


BASES = [list, tuple, set, frozenset, collections.OrderedDict, collections.Counter, collections.UserDict]
SCALARS = [int, float, complex, str, Decimal, Fraction]
SUBCLASSES = {
    base: type(f"My{base.__name__}", (base,), {"__module__": __name__}) for base in [*BASES, *SCALARS]
}


def every_record(n):
    """The values for 1 and 2 differ in all that can."""
    settings = Settings(**{"learning-rate": n, "phase": Phase(n), f"extra{n}": n})
    settings._calls = n
    return {
        "enums": [Phase(n), Level(n), Split("train" if n == 1 else "val"), list(Activation)[n - 1]],
        "flags": [Parts(n + 1), Parts(n * 8), Parts(0)],
        "keys": {Phase(n): 1, (Split.VAL, Shape(n)): 2, Best(n): 3, dt.date(2020, 1, n): 4},
        "members": {Phase(n), Level(n)},
        "config": Config(n / 10, Shape(n, (n,) * n), ["a"] * n, best=Best(0.5, n) if n == 2 else None),
        "code": SimpleNamespace(layer=torch.nn.ReLU, make=functools.partial(torch.optim.SGD, lr=n)),
        "max": torch.arange(3.0).mul(n).max(0),
        "version": type(torch.__version__)(f"2.{n}.0"),
        "pydantic": [settings, Frozen((n,) * n)],
        "omegaconf": OmegaConf.create({"n": n, "same": "${n}", "later": "???", "list": [{"a": n}] * n}),
        "dicts": [kind(a=[n], **{f"only{n}": n}) for kind in (ItemsAsAttributes, OwnDict, Mirrored, Tree)],
        "collections": [SUBCLASSES[base]({n: n}) for base in BASES],
        "scalars": [SUBCLASSES[base](n) for base in SCALARS],
        "window": Window([n], n + 1),
        "arguments": Arguments(n=n),
        "standard": every_standard_value(n),
    }


def every_standard_value(n):
    return [
        dt.datetime(2020, 1, n, 3, 4, 5, 6),
        dt.datetime(2020, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=n - 1),
        dt.datetime(1, 1, n, tzinfo=dt.timezone(dt.timedelta(hours=-n), "ship")),
        dt.time(n, tzinfo=dt.UTC),
        dt.date(2020, 1, n),
        dt.timedelta(days=-n, microseconds=1),
        uuid.UUID(int=n),
        Decimal(f"-{n}.10"),
        Decimal("NaN"),
        Fraction(n, 3**50),
        slice(None, n),
        np.dtype(f">i{n}"),
        [torch.channels_last, torch.sparse_coo],
        SimpleNamespace(n=n),
        collections.defaultdict(list, {n: [n]}),
    ]


def whole(value):
    """Like `exact`, and it also sees into records: through what pickle would store of them."""
    if isinstance(value, enum.Enum | type) or callable(value) and not isinstance(value, functools.partial):  # noqa: RUF021
        return type(value), value
    if OmegaConf.is_config(value):
        return type(value), OmegaConf.to_container(value)
    if type(value) in (list, tuple):
        return type(value), [whole(item) for item in value]
    if type(value) is dict:
        return [(whole(key), whole(item)) for key, item in value.items()]
    if isinstance(value, torch.Tensor) or type(value) in (type(None), bool, int, float, str, bytes):
        return exact(value)
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if isinstance(value, OwnDict):
        return type(value), whole(dict(value)), vars(value) is value
    if isinstance(value, pydantic.AnyUrl | Decimal | complex | torch.memory_format | torch.layout):
        return type(value), str(value)
    _, arguments, *rest = value.__reduce_ex__(4)
    parts = [list(part) if isinstance(part, typing.Iterator) else part for part in rest]
    states = [dict(sorted(part.items())) if type(part) is dict else part for part in parts]
    return type(value), whole(arguments), whole(states)
