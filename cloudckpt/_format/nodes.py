"""The schema of a stored tree. docs/format-values.md describes each tag.

A *raw node* is JSON: a scalar, a list, or `{tag: body}`. `parse_node` validates one level of it and returns a
typed `Node`, whose children are still raw. So a reader parses only what it visits, and a list of a million
numbers needs no object for each.
"""

import base64
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec

from cloudckpt._errors import CheckpointError, CorruptionError
from cloudckpt._format.manifest import MAX_DIMS, StoredTensor

type RawNode = Any

MAX_DEPTH = 64
JSON_SCALAR_TYPES = frozenset([type(None), bool, int, float, str])
FIELD_KINDS = ("fields", "named_tuple")  # the record kinds whose data is a dict with a key for each field
_RecordKind = Literal["fields", "named_tuple", "subclass", "enum", "code", "config", "secret", "custom"]
RECORD_KINDS = get_args(_RecordKind)
_Shape = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=MAX_DIMS)]


class Node(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A parsed node. The fields after `tag` are its body, or the items of its body if there are several."""

    tag: str  # empty for a bare JSON scalar or list

    def get_items(self) -> Iterable[Any] | None:
        """Return the key and value nodes that `only` can select among, or None if the value is atomic."""
        return None

    def get_subscripts(self) -> dict[str, RawNode]:
        """Return the children by the subscript that names each in a message, such as "['lr']"."""
        return {}


class ValueNode(Node):
    """A scalar, or any other value whose body only its handler interprets."""

    body: Any


class SequenceNode(Node):
    items: Any

    def get_items(self) -> Iterable[Any]:
        return enumerate(self.items)

    def get_subscripts(self) -> dict[str, RawNode]:
        return {f"[{index}]": item for index, item in enumerate(self.items)}


class DequeNode(SequenceNode):
    items: list[RawNode]
    maxlen: int | None

    def get_subscripts(self) -> dict[str, RawNode]:
        return {}  # items shift as it fills, so a message names the whole deque


class SetNode(Node):
    members: Any


class MappingNode(Node):
    pairs: Any  # key and value nodes

    def get_items(self) -> Any:
        return self.pairs

    def get_subscripts(self) -> dict[str, RawNode]:
        return {f"[{key!r}]": value for key, value in self.pairs}


class StateDictNode(MappingNode):
    metadata: RawNode


class DefaultDictNode(MappingNode):
    factory_name: str | None


class SelectionNode(MappingNode):
    """The items that `only` selects from a container. It is not JSON, so no manifest can hold one."""

    is_selected: Callable[[Any], bool]  # whether `only` names a key, which the checkpoint may lack
    metadata: RawNode = None  # of a state dict


class TensorNode(Node):
    """A dense tensor, or bytes that are stored as one."""

    name: str


class ArrayNode(Node):
    dtype: RawNode
    shape: _Shape
    name: str


class SparseNode(Node):
    layout: str
    shape: _Shape
    is_coalesced: bool
    components: list[RawNode]


class SubclassNode(Node):
    class_name: str
    dtype: str
    shape: _Shape
    strides: _Shape
    components: list[Any]  # name and tensor nodes
    context: RawNode


class ParameterNode(Node):
    data: RawNode
    requires_grad: bool


class FolderContent(NamedTuple):
    """A `Folder` by relative path, where "." is the directory itself."""

    files: dict[str, str]  # the name of each file's tensor
    modes: dict[str, int]  # of files and directories. Versions 1 and 2 have none
    links: dict[str, str]  # the directory that each symlink points to


class FolderNode(Node):
    entries: Any  # [path, tensor name] for a file, and [path, kind, value] for a mode or a link

    def get_items(self) -> list[Any]:
        return [entry for entry in self.entries if len(entry) != 3]

    def get_mode_entries(self) -> list[Any]:
        return [entry for entry in self.entries if len(entry) == 3 and entry[1] == "mode"]

    def parse_content(self, tensors: Mapping[str, StoredTensor]) -> FolderContent:
        """Raises unless the entries are safe to write."""
        content = FolderContent({}, {}, {})
        for entry in self.entries:
            match entry:
                case [path, str(name)] if (file := _parse_relative_path(path)) not in content.files:
                    if len(tensors[name].shards) != bool(tensors[name].nbytes):  # as in a rank manifest
                        raise ValueError(f"the file {file!r} is sharded")
                    content.files[file] = name
                case [path, "mode", int(mode)] if 0 <= mode <= 0o777:
                    content.modes[path if path == "." else _parse_relative_path(path)] = mode
                case [path, "link", target]:
                    target = target if target == "." else _parse_relative_path(target)
                    content.links[_parse_relative_path(path)] = target
                case _:
                    raise make_body_error(self.tag)
        return content


def _parse_relative_path(raw: RawNode) -> str:
    path: str = raw if type(raw) is str else SCALAR_PARSERS["str"](raw["str"])
    if {"", ".", ".."} & set(path.split("/")) or 0 in os.fsencode(path):
        raise ValueError(f"the file {path!r} lies outside its directory")
    return path


class PerRankNode(Node):
    index: int  # into each rank's `RankState.values`

    def __post_init__(self) -> None:
        if not isinstance(self.index, int) or self.index < 0:
            raise make_body_error(self.tag)


class ObjectNode(Node):
    state: RawNode

    def get_subscripts(self) -> dict[str, RawNode]:
        return {"": self.state}  # messages name an object and its state alike


class OptimizerNode(ObjectNode):
    parameters: Any  # by group, a description of each
    dim_orders: RawNode

    def get_subscripts(self) -> dict[str, RawNode]:
        return {"": self.state, "'s list of parameters": self.parameters}


class RecordNode(Node):
    kind: _RecordKind
    class_name: str
    data: RawNode
    attributes: list[Any]  # name and value nodes

    def get_public_attributes(self) -> list[Any]:
        return [(name, value) for name, value in self.attributes if not str(name).endswith("__")]

    def get_items(self) -> Iterable[Any] | None:
        items = None if self.kind == "enum" else parse_node(self.data).get_items()
        return None if items is None else chain(items, self.get_public_attributes())

    def get_subscripts(self) -> dict[str, RawNode]:
        attributes = {f".{name}": value for name, value in self.attributes}
        return {".__class__": self.class_name, "": self.data} | attributes


def _parse_fields(node_type: type[Node], tag: str, body: Any) -> Node:
    if type(body) is not list:
        raise make_body_error(tag)
    try:
        return msgspec.convert([tag, *body], node_type)
    except msgspec.ValidationError as error:
        raise ValueError(f"{make_body_error(tag)}: {error}") from None


_TAGS_BY_NODE_TYPE: dict[type[Node], str] = {
    SequenceNode: "tuple",
    DequeNode: "deque",
    SetNode: "set frozenset",
    MappingNode: "dict ordered_dict counter frozendict namespace simple_namespace",
    StateDictNode: "state_dict",
    DefaultDictNode: "default_dict",
    TensorNode: "tensor blob bytearray",
    ArrayNode: "ndarray",
    SparseNode: "sparse",
    SubclassNode: "tensor_subclass",
    ParameterNode: "parameter",
    FolderNode: "folder",
    PerRankNode: "per_rank joined",
    ObjectNode: "object",
    OptimizerNode: "optimizer",
    RecordNode: "record",
}
# A node type with one field is its own parser. Those are the frequent ones, so they skip `msgspec.convert`.
_PARSERS: dict[str, Callable[..., Node]] = {
    tag: node_type if len(node_type.__struct_fields__) == 2 else partial(_parse_fields, node_type)
    for node_type, tags in _TAGS_BY_NODE_TYPE.items()
    for tag in tags.split()
}


def get_parser(tag: str) -> Callable[[str, Any], Node]:
    """Return the function that makes a node of `tag` and a body. An unlisted tag gives a `ValueNode`."""
    return _PARSERS.get(tag, ValueNode)


def parse_node(raw: RawNode) -> Node:
    """Parse one level of `raw`. A malformed node may raise any error."""
    if type(raw) is dict:
        ((tag, body),) = raw.items()
        return get_parser(tag)(tag, body)
    if type(raw) is list:
        return SequenceNode("", raw)
    return raw if type(raw) is SelectionNode else ValueNode("", raw)


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


# For each built-in scalar that bare JSON cannot hold, the function from its body to its value.
SCALAR_PARSERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda body: int(body, 16),
    "float": lambda body: struct.unpack(">d", bytes.fromhex(body))[0],
    "complex": lambda body: complex(*struct.unpack(">dd", bytes.fromhex(body))),
    "str": lambda body: from_base64(body).decode(errors="surrogatepass"),
    "range": lambda body: range(*(int(number, 16) for number in body)),
    "bytes": from_base64,
}


def get_short_name(name: str) -> str:
    """Return the last component of a stored class name, which survives a move of the class."""
    return name.rpartition(":")[2].rpartition(".")[2]


def make_body_error(tag: str) -> ValueError:
    return ValueError(f"bad body for the tag {tag!r}")


@contextmanager
def raise_as_corruption() -> Iterator[None]:
    """Convert any error from reading a stored tree to a `CorruptionError`."""
    try:
        yield
    except MemoryError:
        raise CheckpointError("The checkpoint does not fit in memory. Select a subset with only=.") from None
    except CheckpointError:
        raise
    except Exception as error:  # torch, NumPy and Python each raise their own types for bad arguments
        raise CorruptionError(f"its tree is malformed ({type(error).__name__}: {error})") from None
