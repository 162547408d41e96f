"""Sequences, sets and mappings. The matcher traverses them itself, so their handlers only convert."""

from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from cloudckpt._format import nodes
from cloudckpt._format.nodes import JSON_SCALAR_TYPES, RawNode
from cloudckpt._state.handlers.base import DecodeContext, EncodeContext, Handler
from cloudckpt._state.values.adapters.base import FROZENDICT, get_stored_name, is_anonymous
from cloudckpt._state.values.adapters.registry import BUILT_IN_FACTORIES
from cloudckpt._state.values.key_path import KeyPath
from cloudckpt._state.values.placeholders import SavedFactory, make_unique_key
from cloudckpt._state.values.traversal import build_state_dict


class _ContainerHandler(Handler):
    can_be_key = True  # a key can hold any container, as the data of a record

    def __init__(self, tag: str, *types: type) -> None:
        self.tag, self.types = tag, types


class SequenceHandler(_ContainerHandler):
    def encode(self, value: Iterable[Any], encoder: EncodeContext, path: KeyPath) -> RawNode:
        items = encoder.encode_items(value, path)
        return {self.tag: items} if self.tag else items

    def decode(self, node: nodes.SequenceNode, decoder: DecodeContext) -> Any:
        return self.types[0](decoder.decode_items(node.items))


class DequeHandler(_ContainerHandler):
    def encode(self, value: deque[Any], encoder: EncodeContext, path: KeyPath) -> RawNode:
        return {self.tag: [encoder.encode_items(value, path), value.maxlen]}

    def decode(self, node: nodes.DequeNode, decoder: DecodeContext) -> Any:
        return deque(decoder.decode_items(node.items), node.maxlen)


class SetHandler(_ContainerHandler):
    def encode(self, value: Iterable[Any], encoder: EncodeContext, path: KeyPath) -> RawNode:
        members = (encoder.encode_key(member, (*path, "member")) for member in value)
        # Sorted, because the order of a set differs between processes and the ranks must agree.
        return {self.tag: sorted(members, key=msgspec.json.encode)}

    def decode(self, node: nodes.SetNode, decoder: DecodeContext) -> Any:
        members: set[Any] = set()
        for raw in node.members:
            is_bare = type(raw) in JSON_SCALAR_TYPES
            members.add(raw if is_bare else make_unique_key(decoder.decode_key(raw), members))
        return self.types[0](members)


class MappingHandler(_ContainerHandler):
    """A mapping, as a list of key and value nodes."""

    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return {self.tag: encoder.encode_pairs(value.items(), path)}

    def decode(self, node: nodes.MappingNode, decoder: DecodeContext) -> Any:
        items, cls = decoder.decode_pairs(node.pairs), self.types[0]
        return items if cls is dict else cls(items)


class NamespaceHandler(MappingHandler):
    allows_code_references = True

    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return super().encode(vars(value), encoder, path)

    def decode(self, node: nodes.MappingNode, decoder: DecodeContext) -> Any:
        namespace = self.types[0]()
        vars(namespace).update(decoder.decode_pairs(node.pairs))
        return namespace


class FrozenDictHandler(MappingHandler):
    """A Python without frozendict reads one as a dict, or inside a key as a frozenset of its items."""

    def decode(self, node: nodes.MappingNode, decoder: DecodeContext) -> Any:
        items = decoder.decode_pairs(node.pairs)
        if FROZENDICT:
            return FROZENDICT[0](items)
        if decoder.in_key:
            with suppress(TypeError):  # a record that hashes by identity may hold an unhashable one
                return frozenset(items.items())
        return items


class StateDictHandler(_ContainerHandler):
    """An OrderedDict with `_metadata`, where a module's state dict keeps the versions of its modules."""

    def can_encode(self, value: Any, encoder: EncodeContext) -> bool:
        return isinstance(getattr(value, "_metadata", None), dict)

    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        encoder.collector.parameters.record_state_dict(value)
        metadata = encoder.encode(value._metadata, (*path, "_metadata"))
        return {self.tag: [encoder.encode_pairs(value.items(), path), metadata]}

    def decode(self, node: nodes.StateDictNode, decoder: DecodeContext) -> Any:
        if not isinstance(metadata := decoder.decode(node.metadata), dict):
            raise nodes.make_body_error(self.tag)
        return build_state_dict(decoder.decode_pairs(node.pairs), metadata)


class DefaultDictHandler(_ContainerHandler):
    """A defaultdict, with the name of its factory."""

    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        factory = None if value.default_factory is None else get_stored_name(value.default_factory)
        record_count = len(encoder.record_paths)
        pairs = encoder.encode_pairs(value.items(), path)
        if factory and factory not in BUILT_IN_FACTORIES:
            # A restore needs this factory, and finds the anonymous ones inside by calling it.
            for name in filter(is_anonymous, list(encoder.record_paths)[record_count:]):
                del encoder.record_paths[name]
            encoder.record_paths.setdefault(factory, path)
        return {self.tag: [pairs, factory]}

    def decode(self, node: nodes.DefaultDictNode, decoder: DecodeContext) -> Any:
        decoder.has_stored_names = True
        factory = None if node.factory_name is None else SavedFactory(node.factory_name)
        return defaultdict(factory, decoder.decode_pairs(node.pairs))
