"""Instances of the user's classes: objects that have a state, records, and per-rank values."""

from functools import partial
from typing import Any

from torch import nn

from cloudckpt._format import nodes
from cloudckpt._format.nodes import FIELD_KINDS, RawNode, get_short_name, make_body_error
from cloudckpt._state.handlers.base import (
    DecodeContext,
    EncodeContext,
    Handler,
    InPlaceHandler,
    MatchContext,
    Setter,
)
from cloudckpt._state.markers import PerRank, RankLocal
from cloudckpt._state.optimizers import is_optimizer
from cloudckpt._state.restore.optim.schedulers import find_scheduler_mismatch
from cloudckpt._state.search import iter_attribute_objects
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._state.values.adapters.base import get_stored_name
from cloudckpt._state.values.adapters.registry import get_type_adapter
from cloudckpt._state.values.key_path import KeyPath, make_unsupported_error
from cloudckpt._state.values.placeholders import SavedObject, SavedRecord, SavedSelection, unwrap_object
from cloudckpt._state.values.traversal import needs_target


class PerRankHandler(InPlaceHandler):
    """A per-rank value. Its node goes into the rank's own list, and the shared tree holds only the index."""

    tag, base_types = "per_rank", (PerRank, RankLocal)

    def can_encode(self, value: Any, encoder: EncodeContext) -> bool:
        # Inside a per-rank value, a RankLocal is an object like any other.
        return isinstance(value, PerRank) or not encoder.collector.per_rank

    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return encode_per_rank(self.tag, value, encoder, path)

    def decode(self, node: nodes.PerRankNode, decoder: DecodeContext) -> Any:
        decoder.per_rank_count += 1
        decoder.reject_reuse(node.index)
        ranks = decoder.content.ranks
        selected = ranks if decoder.rank is None else [ranks[decoder.rank % len(ranks)]]
        values = [decoder.decode(rank.values[node.index]) for rank in selected]
        return values if len(values) > 1 else values[0]

    def is_target(self, value: Any) -> bool:
        return isinstance(value, PerRank)

    def match(self, target: Any, saved: Any, matcher: MatchContext, path: KeyPath, assign: Setter) -> None:
        matcher.match(target.value, saved, path, partial(setattr, target, "value"))


def encode_per_rank(tag: str, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
    """Encode a `PerRank` or a `RankLocal`. Inside another per-rank value, a `PerRank` is only unwrapped."""
    if encoder.collector.per_rank:
        return encoder.encode(value.value, path)
    encoder.collector.per_rank = True
    encoder.per_rank_nodes.append(encoder.encode(value, path))
    encoder.collector.per_rank = False
    return {tag: len(encoder.per_rank_nodes) - 1}


class ObjectHandler(InPlaceHandler):
    """A generator or any other object with a state, as that state. Its class is not stored."""

    tag, base_types = "object", (object,)
    allows_code_references = True

    def is_target(self, value: Any) -> bool:
        return get_state_accessor(value) is not None

    def can_encode(self, value: Any, encoder: EncodeContext) -> bool:
        return self.is_target(value)

    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        accessor = get_state_accessor(value)
        assert accessor is not None
        return self._encode_state(value, accessor.get_state(), encoder, path)

    def _encode_state(self, owner: Any, state: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        attributes = [value for _, value in iter_attribute_objects(owner, path)]
        optimizers, outer = list(filter(is_optimizer, attributes)), encoder.owned_optimizers
        encoder.optimizers += optimizers
        encoder.modules += [value for value in (owner, *attributes) if isinstance(value, nn.Module)]
        encoder.owned_optimizers = outer + optimizers
        try:
            return {self.tag: encoder.encode(state, path)}
        finally:
            encoder.owned_optimizers = outer

    def decode(self, node: nodes.ObjectNode, decoder: DecodeContext) -> SavedObject:
        per_rank_count = decoder.per_rank_count
        state = decoder.decode(node.state)
        return SavedObject(state, per_rank=decoder.per_rank_count > per_rank_count)

    def match(self, target: Any, saved: Any, matcher: MatchContext, path: KeyPath, assign: Setter) -> None:
        matcher.defer_match(_match_object, target, saved, matcher, path)

    def match_in_object(self, target: Any, saved: Any, matcher: MatchContext, path: KeyPath) -> Any:
        is_object = type(saved) is SavedObject
        return super().match_in_object(target, saved, matcher, path) if is_object else NotImplemented


def _match_object(target: Any, saved: Any, matcher: MatchContext, path: KeyPath) -> None:
    """Only the object can validate a state, so its current state is used only to find destinations."""
    plan, accessor, state = matcher.plan, get_state_accessor(target), unwrap_object(saved)
    assert accessor is not None
    if type(saved) is SavedSelection:
        state = matcher.match_object_state(accessor.get_state(), saved, path)
    elif mismatch := find_scheduler_mismatch(target, state):
        plan.add_mismatch(path, mismatch)
        return
    # Get the current state only if it is needed: a data loader starts its workers to return it.
    elif needs_target(state) or (type(saved) is SavedObject and saved.per_rank):
        mismatch_count = len(plan.mismatches)
        state = matcher.match_object_state(accessor.get_state(), state, path)
        if len(plan.mismatches) > mismatch_count:
            return
    plan.add_load_action(path, state, accessor.set_state)


class RecordHandler(Handler):
    """An instance that a `TypeAdapter` decomposes, as its components and the name of its class."""

    tag, base_types = "record", (object,)
    can_be_key = allows_code_references = True

    def can_encode(self, value: Any, encoder: EncodeContext) -> bool:
        return get_type_adapter(type(value)) is not None

    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        adapter = get_type_adapter(type(value))
        assert adapter is not None
        name = get_stored_name(adapter.get_named_object(value))
        # Outside a record or an object, code is most likely a mistake: a model's class instead of the model.
        if adapter.kind == "code" and callable(value) and encoder.code_reference_depth == 1:
            description = f"the class or function {get_short_name(name)}, and a checkpoint holds no code"
            advice = "Save an instance or its name, or make it a field of a dataclass"
            raise make_unsupported_error(path, description, advice)
        if adapter.kind == "secret" and encoder.in_key:
            advice = "Make it a field or a value"
            raise make_unsupported_error(path, "a secret used as a key or in a set", advice)
        if rejection := adapter.get_rejection_reason(value):
            raise make_unsupported_error(path, *rejection)
        try:
            data, attributes = adapter.decompose(value)
        except Exception as error:
            description = f"a {get_short_name(name)} that could not be made plain ({error!r})"
            advice = "Give cloudckpt.register a to_plain that takes it"
            raise make_unsupported_error(path, description, advice) from error
        if not _has_string_keys(adapter.kind, data, attributes):
            description = f"a {get_short_name(name)} with a field whose name is no str"
            raise make_unsupported_error(path, description, "Use a dict")
        encoder.record_paths.setdefault(name, path)
        data_node = encoder.encode(data, path)
        return {self.tag: [adapter.kind, name, data_node, encoder.encode_pairs(attributes.items(), path)]}

    def decode(self, node: nodes.RecordNode, decoder: DecodeContext) -> Any:
        placeholder_count, decoder.has_stored_names = decoder.placeholder_count, True
        data, attributes = decoder.decode(node.data), decoder.decode_pairs(node.attributes)
        if not _has_string_keys(node.kind, data, attributes):
            raise make_body_error(self.tag)
        has_tensors = decoder.placeholder_count > placeholder_count
        return SavedRecord(node.kind, node.class_name, data, attributes, has_tensors)


def _has_string_keys(kind: str, data: Any, attributes: dict[Any, Any]) -> bool:
    fields = data if kind in FIELD_KINDS else {}
    return type(fields) is dict and all(type(key) is str for key in [*fields, *attributes])
