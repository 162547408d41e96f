"""The types that a decoded tree holds in place of values that cannot be built yet."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import msgspec

from cloudckpt._format.nodes import FolderContent
from cloudckpt._state.values.adapters.base import FROZENDICT

TENSOR_TAGS = ("tensor", "sparse", "tensor_subclass")  # of the placeholders that become torch tensors


@dataclass(slots=True, eq=False)
class Placeholder:
    """A value whose data has not been read yet. `build` constructs it from the tensors in `names`."""

    tag: str
    names: tuple[str, ...]
    build: Callable[..., Any]
    needs_target: bool = False  # as its handler declares
    folder: FolderContent | None = None
    shape: tuple[int, ...] = ()  # of a sparse tensor, a tensor subclass or an array
    dtype: Any = None  # of a tensor subclass or an array
    layout: str = "strided"
    subclass: "SavedSubclass | None" = None

    __hash__ = None  # type: ignore[assignment]  # so a tree that has one as a key is rejected


@dataclass(slots=True, eq=False)
class SavedSubclass:
    """The components of a tensor subclass. Until `cls` is resolved, it is built as plain data."""

    name: str
    components: dict[str, Placeholder]
    context: Any
    context_node: Any
    cls: Any = None
    error_message: str | None = None  # why a restore cannot build it


class SavedParameter(msgspec.Struct, array_like=True):
    """What a checkpoint records of one of an optimizer's parameters."""

    names: list[tuple[str, str]]  # the path of a module or a tensor, and the key in that module
    order: int  # its index among the parameters of the first of those modules
    trainable: bool
    changed: bool  # whether it joined the optimizer, or was frozen or unfrozen, in mid-run
    dtype: str | None = None
    shape: tuple[int, ...] | None = None


@dataclass(slots=True)
class SavedObject:
    """A saved object, as the result of its `state_dict()`."""

    state: Any
    per_rank: bool = False  # whether the state holds a per-rank value
    parameters: list[list[SavedParameter]] | None = None  # of an optimizer, by group
    is_state_dict: bool = False  # whether the owner's state held the optimizer's state dict, not the object


class SavedSelection(dict[Any, Any]):
    """The items that `only` selects from a container, a record or an object's state, by key or index."""

    is_selected: Callable[[Any], bool]  # whether `only` names a key, which the checkpoint may lack
    _metadata: dict[str, Any]  # only of a module's state dict


@dataclass(slots=True, eq=False)
class SavedRecord:
    """A record whose class is not resolved yet or, if it is opaque, whose tensors are not read yet."""

    kind: str
    name: str
    data: Any
    attributes: dict[str, Any]
    has_tensors: bool
    build: Callable[[Any, dict[str, Any]], Any] | None = None  # takes the data and the attributes

    def __hash__(self) -> int:
        if self.has_tensors:
            raise TypeError("a key holds a tensor")
        return id(self)

    def __str__(self) -> str:
        """As a key, it is part of the name of an exported tensor."""
        return str(to_plain_key(self))

    def to_plain(self) -> Any:
        """Return the plain data that replaces the record when its class is unknown."""
        if self.kind == "fields":
            return self.data | {key: item for key, item in self.attributes.items() if not key.endswith("__")}
        if self.kind == "named_tuple":
            return tuple(self.data.values())
        return self.name.replace(":", ".") if self.kind == "code" else self.data


@dataclass(slots=True)
class SavedFactory:
    """The unresolved factory of a defaultdict."""

    name: str

    def __call__(self) -> Any:
        raise KeyError(f"the factory {self.name} is not known")


def to_plain_key(key: Any) -> Any:
    """Convert a decoded key to hashable plain data: the dicts and lists of its records become tuples."""
    if type(key) is SavedRecord:
        return to_plain_key(key.to_plain())
    if type(key) in (set, frozenset):
        return frozenset(map(to_plain_key, key))
    if type(key) in FROZENDICT:
        return type(key)({to_plain_key(name): to_plain_key(item) for name, item in key.items()})
    if type(key) is tuple or type(key).__hash__ is None:
        return tuple(map(to_plain_key, key.values() if isinstance(key, dict) else key))
    return key


def make_unique_key(key: Any, existing_keys: Container[Any]) -> Any:
    """Wrap `key` in tuples until it is unique. Members of two enums can be equal as plain data."""
    while key in existing_keys:
        key = (key,)
    return key


def is_saved_tensor(saved: Any) -> bool:
    return type(saved) is Placeholder and saved.tag in TENSOR_TAGS


def make_constant_placeholder(value: Any) -> Placeholder:
    """Return a placeholder that resolves to `value`, which no traversal then enters."""
    return Placeholder("constant", (), lambda: value)


def unwrap_object(saved: Any) -> Any:
    return saved.state if type(saved) is SavedObject else saved
