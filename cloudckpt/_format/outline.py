"""Flatten a stored tree to the entries that `show` and `diff` print. No tensor data is read."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from cloudckpt._format import nodes
from cloudckpt._format.manifest import ManifestContent, StoredTensor
from cloudckpt._format.nodes import JSON_SCALAR_TYPES, SCALAR_PARSERS, RawNode, get_short_name, parse_node

# For each NumPy type code, the `struct` format that reads it without NumPy.
_STRUCT_FORMATS = dict(zip("b1 i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split(), "?bBhHiIqQefd", strict=True))  # noqa: SIM905
# The body of each of these is a list of constructor arguments.
_ARGUMENT_TAGS = frozenset("datetime time date timedelta timezone zone uuid decimal fraction slice".split())  # noqa: SIM905
_INLINE_TAGS = _ARGUMENT_TAGS | {"int", "float", "str", "numpy_scalar"}  # a list of these takes one line


class OutlineKey(NamedTuple):
    """One key or index in the path of an entry."""

    text: str  # as it is printed
    literal: str  # distinguishes the key 1 from the key "1"


type OutlinePath = tuple[OutlineKey, ...]


class OutlineEntry(NamedTuple):
    """One line of an outline: a stored tensor, or else the text of a plain value."""

    tensor: StoredTensor | None = None
    text: str = ""


class OutlineBuilder:
    """Traverses a stored tree and collects its `entries`."""

    def __init__(self, content: ManifestContent) -> None:
        self.entries: dict[OutlinePath, OutlineEntry] = {}
        self._content = content
        self._visited_rank_indices: set[int] = set()

    def add_node(self, path: OutlinePath, raw: RawNode) -> None:
        match node := parse_node(raw):
            case nodes.TensorNode(name=name) | nodes.ArrayNode(name=name):
                self.entries[path] = OutlineEntry(self._content.tensors[name])
            case nodes.MappingNode():
                self._add_children(path, node.pairs)
            case nodes.SequenceNode() if not all(map(_is_inline, node.items)):
                self._add_children(path, enumerate(node.items))
            case nodes.ObjectNode(state=child) | nodes.ParameterNode(data=child):
                self.add_node(path, child)
            case nodes.FolderNode():
                self._add_children(path, [(file, {"blob": name}) for file, name in node.get_items()])
            case nodes.SparseNode():
                fields = {"layout": node.layout, "shape": node.shape, "parts": node.components}
                self._add_children(path, fields.items())
            case nodes.SubclassNode():
                self._add_class_label(path, f"{get_short_name(node.class_name)} {node.dtype} {node.shape}")
                self._add_children(path, [*node.components, ("(context)", node.context)])
            case nodes.PerRankNode(index=index) if ranks := self._content.ranks:
                if index in self._visited_rank_indices:  # a cycle would never end
                    raise ValueError("a per-rank value is used twice")
                self._visited_rank_indices.add(index)
                self._add_children(path, [(f"rank {n}", rank.values[index]) for n, rank in enumerate(ranks)])
            case nodes.RecordNode() if not _is_inline_record(node):
                self._add_class_label(path, get_short_name(node.class_name))
                self.add_node(path, node.data)
                if attributes := node.get_public_attributes():
                    self._add_children(path, [(f".{name}", value) for name, value in attributes])
            case _:
                self.entries[path] = OutlineEntry(text=format_node(raw))

    def _add_children(self, path: OutlinePath, pairs: Iterable[tuple[RawNode, RawNode]]) -> None:
        """Add pairs of key and value nodes below `path`. Without any, it is shown as an empty dict."""
        pairs = list(pairs)
        if not pairs:
            self.entries[path] = OutlineEntry(text="{}")
        for key, value in pairs:
            child_path = (*path, make_outline_key(key))
            if type(value) in JSON_SCALAR_TYPES:  # the most frequent case skips the parsing
                self.entries[child_path] = OutlineEntry(text=repr(value))
            else:
                self.add_node(child_path, value)

    def _add_class_label(self, path: OutlinePath, text: str) -> None:
        self.entries[*path, OutlineKey("(class)", "(class)")] = OutlineEntry(text=text)


def make_outline_key(key: RawNode) -> OutlineKey:
    return OutlineKey(format_key(key), format_node(key))


def format_key(key: RawNode) -> str:
    return key if type(key) is str else format_node(key)


def format_node(raw: RawNode) -> str:
    """Format a node on one line. Different values need different texts, because `diff` compares them."""
    if type(raw) in JSON_SCALAR_TYPES:
        return repr(raw)
    match node := parse_node(raw):
        case nodes.SequenceNode(tag="tuple"):
            return f"({_join_nodes(node.items)})" if node.items else "tuple()"
        case nodes.SequenceNode():
            return f"[{_join_nodes(node.items)}]"
        case nodes.SetNode():
            return f"{{{_join_nodes(node.members)}}}" if node.members else f"{node.tag}()"
        case nodes.MappingNode(tag="frozendict"):
            items = ", ".join(f"{format_node(key)}: {format_node(value)}" for key, value in node.pairs)
            return f"frozendict({{{items}}})"
        case nodes.MappingNode():
            return "{}"  # a mapping with items is never put on one line
        case nodes.RecordNode():
            return _format_record(node)
        case nodes.ValueNode(tag=tag, body=body) if tag in SCALAR_PARSERS:
            value = SCALAR_PARSERS[tag](body)
            return f"{value:#x}" if tag == "int" else repr(value)
        case nodes.ValueNode(tag=tag, body=arguments) if tag in _ARGUMENT_TAGS:
            return f"{tag}({_join_nodes(arguments)})"
        case nodes.ValueNode(tag="path", body=[_, text]):
            return f"Path({format_node(text)})"
        case nodes.ValueNode(tag="numpy_scalar", body=[str(code), data]) if code[1:] in _STRUCT_FORMATS:
            layout = (">" if code[0] == ">" else "<") + _STRUCT_FORMATS[code[1:]]
            return repr(struct.unpack(layout, nodes.from_base64(data))[0])
    return f"{node.tag}({raw[node.tag]!r})"  # as it is stored, which also suits an unknown tag


def _format_record(node: nodes.RecordNode) -> str:
    name = get_short_name(node.class_name)
    if node.kind == "code":
        return node.class_name.replace(":", ".")
    if node.kind == "secret":
        return f"{name}(not stored)"
    if node.kind == "enum" and (member_names := dict(node.attributes)["names"]):
        return f"{name}.{'|'.join(member_names)}"
    if type(node.data) is dict and "dict" in node.data:
        fields = (f"{key}={format_node(value)}" for key, value in node.data["dict"])
        return f"{name}({', '.join(fields)})"
    return f"{name}({format_node(node.data)})"


def _join_nodes(items: Iterable[RawNode]) -> str:
    return ", ".join(map(format_node, items))


def _is_inline(raw: RawNode) -> bool:
    return type(raw) in JSON_SCALAR_TYPES or (type(raw) is dict and raw.keys() <= _INLINE_TAGS)


def _is_inline_record(node: nodes.RecordNode) -> bool:
    return node.kind in ("enum", "code", "secret") or (_is_inline(node.data) and not node.attributes)
