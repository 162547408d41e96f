"""Optimizers, and the state that some of them partition across the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from cloudckpt._device import torch_compat
from cloudckpt._format.manifest import ManifestContent
from cloudckpt._format.nodes import ObjectNode, OptimizerNode, PerRankNode, RawNode, raise_as_corruption
from cloudckpt._state import optimizers
from cloudckpt._state.handlers import dim_orders
from cloudckpt._state.handlers.base import DecodeContext, EncodeContext, Handler, MatchContext, Setter
from cloudckpt._state.handlers.objects import ObjectHandler, encode_per_rank
from cloudckpt._state.markers import PerRank
from cloudckpt._state.optimizers import get_parameters
from cloudckpt._state.parameter_names import ParameterNames, describe_parameters
from cloudckpt._state.restore.optim.matcher import match_optimizer
from cloudckpt._state.search import find_optimizers
from cloudckpt._state.values.key_path import KeyPath, make_unsupported_error
from cloudckpt._state.values.placeholders import SavedObject, SavedParameter, SavedSelection

_SELECTION_MISMATCH = "is an optimizer, whose state and groups fit only together; name all of it in only="


class OptimizerHandler(ObjectHandler):
    """An optimizer, as its state dict, a description of each parameter, and its non-default dim orders."""

    tag = "optimizer"

    def is_target(self, value: Any) -> bool:
        return optimizers.is_optimizer(value)

    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        collector, chain = encoder.collector, optimizers.get_optimizer_chain(value)
        zero = optimizers.find_zero_optimizer(chain)
        if zero and torch_compat.zero_overlaps_with_ddp(zero):
            label = "a ZeroRedundancyOptimizer with overlap_with_ddp=True, whose state torch cannot load"
            raise make_unsupported_error(path, label, "Build it without that option")
        collector.parameters.record_tensors(get_parameters(value))
        encoder.optimizers.append(value)
        owned_optimizers, encoder.owned_optimizers = encoder.owned_optimizers, []
        state = optimizers.get_local_state_dict(chain)
        if zero:
            _wrap_zero_partition(state, zero, collector.per_rank)
        elif len(chain) > 1 and isinstance(state, dict):
            state = _add_omitted_optimizers(state, chain, encoder)
        is_empty = optimizers.is_optimizer_state(state) and len(state) == 2 and not state["state"]
        # A per-rank module may have other names on each rank, so only a per-rank optimizer can use them.
        names = ParameterNames(encoder.state, collector.per_rank)
        parameters = describe_parameters(value, names, has_state=bool(zero) or not is_empty)
        first_index = len(collector.tensors)
        state_node = encoder.encode(state, path)
        orders = dim_orders.find_nondefault_orders(collector.tensors[first_index:], get_parameters(value))
        is_joined = zero and not collector.per_rank
        orders_node = encoder.encode(_DictPartition(orders) if is_joined else PerRank(orders), path)
        encoder.owned_optimizers = owned_optimizers
        return {self.tag: [state_node, msgspec.to_builtins(parameters), orders_node]}

    def decode(self, node: ObjectNode, decoder: DecodeContext) -> SavedObject:
        assert isinstance(node, OptimizerNode)
        saved = super().decode(node, decoder)
        saved.is_state_dict = node.dim_orders is None
        if not saved.is_state_dict:
            dim_orders.apply_orders(saved, decoder.decode(_select_rank_node(node.dim_orders, decoder)))
        saved.parameters = msgspec.convert(node.parameters, list[list[SavedParameter]])
        return saved

    def match(self, target: Any, saved: Any, matcher: MatchContext, path: KeyPath, assign: Setter) -> None:
        if type(saved) is SavedSelection:
            matcher.defer_match(matcher.plan.add_mismatch, path, _SELECTION_MISMATCH)
        else:
            matcher.defer_match(
                match_optimizer, matcher.plan, target, saved, path, matcher.match_object_state
            )


def encode_owned_state(state: Any, encoder: EncodeContext, path: KeyPath) -> RawNode | None:
    """If `state` is the state dict of an object's optimizer, encode it with the names of the parameters."""
    if (optimizer := _find_source(state, encoder.owned_optimizers)) is None:
        return None
    names = ParameterNames(encoder.state, encoder.collector.per_rank)
    parameters = msgspec.to_builtins(describe_parameters(optimizer, names, has_state=True))
    state_node = {"dict": encoder.encode_pairs(state.items(), path)}
    return {OptimizerHandler.tag: [state_node, parameters, None]}


def _find_source(state: Any, candidates: list[Any]) -> Any:
    """Return the optimizer whose state dict is `state`, or None if that is ambiguous or it has no state."""
    if not optimizers.is_optimizer_state(state) or not state["state"]:
        return None
    sizes = optimizers.get_group_sizes(state["param_groups"])
    matches = list(
        {id(o): o for o in candidates if optimizers.get_group_sizes(o.param_groups) == sizes}.values()
    )
    if len(matches) > 1:  # a state dict shares the per-parameter dicts of its optimizer
        entry_ids = set(map(id, state["state"].values()))
        matches = [o for o in matches if entry_ids & set(map(id, getattr(o, "state", {}).values()))]
    return matches[0] if len(matches) == 1 else None


def _select_rank_node(raw: RawNode, decoder: DecodeContext) -> RawNode:
    """Return the reader's own value or rank 0's, without making the enclosing object a per-rank one."""
    match raw:
        case {"per_rank": int(index)} if index >= 0:
            decoder.reject_reuse(index)
            ranks = decoder.content.ranks
            return ranks[(decoder.rank or 0) % len(ranks)].values[index]
    return raw


def _add_omitted_optimizers(state: dict[Any, Any], chain: list[Any], encoder: EncodeContext) -> Any:
    """Some wrappers, such as the usual SAM, omit the state of the optimizer that takes their steps."""
    saved_ids = {id(optimizer) for _, optimizer in find_optimizers(encoder.state)}
    omitted = {
        name: wrapped
        for name, wrapped in optimizers.get_wrapped_optimizers(chain).items()
        if id(wrapped) not in saved_ids and optimizers.is_state_omitted(wrapped, state)
    }
    return state | {optimizers.WRAPPED_OPTIMIZERS_KEY: omitted} if omitted else state


def _wrap_zero_partition(state: Any, zero: Any, per_rank: bool) -> None:
    """Mark the state of a `ZeroRedundancyOptimizer` inside `state` as this rank's partition."""
    remote = optimizers.find_remote_indices(zero)
    group_sizes = optimizers.get_group_sizes(zero.param_groups)
    for innermost in list(optimizers.iter_standard_states(state, group_sizes))[-1:]:
        local = {index: entry for index, entry in innermost["state"].items() if index not in remote}
        # Per-rank values are never joined. There, None marks the state that another rank has.
        innermost["state"] = local | dict.fromkeys(sorted(remote)) if per_rank else _DictPartition(local)


@dataclass
class _DictPartition:
    items: dict[Any, Any]


class JoinedHandler(Handler):
    """A dict of which each rank stores some items. Every reader gets them all."""

    tag, types = "joined", (_DictPartition,)

    def encode(self, value: _DictPartition, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return encode_per_rank(self.tag, PerRank(value.items), encoder, path)

    def decode(self, node: PerRankNode, decoder: DecodeContext) -> Any:
        decoder.reject_reuse(node.index)
        partitions = [decoder.decode(rank.values[node.index]) for rank in decoder.content.ranks]
        joined = {key: item for partition in partitions for key, item in partition.items()}
        # If several process groups each hold a full copy, a rank gets its own items back.
        joined |= partitions[(decoder.rank or 0) % len(partitions)]
        return dict(sorted(joined.items()))


def select_local_zero_state(
    content: ManifestContent, top_level: Mapping[Any, Any], state: Mapping[Any, Any], rank: int
) -> ManifestContent:
    """Reduce each ZeRO optimizer to what this rank saved, if that is enough, so no other manifest is read.

    It is enough if the optimizer has the same named parameters in the same order, and this rank saved the
    state of each one that it now updates. `top_level` is the result of `get_top_level_nodes(content)`.
    """
    pairs = []
    for key, (key_node, node) in top_level.items():
        chain = optimizers.get_optimizer_chain(state[key]) if optimizers.is_optimizer(state.get(key)) else []
        if zero := optimizers.find_zero_optimizer(chain):
            values = content.ranks[rank % len(content.ranks)].values
            names = ParameterNames(state, per_rank=False)
            with raise_as_corruption():
                node = _select_local_node(node, values, zero, names)
        pairs.append([key_node, node])
    return msgspec.structs.replace(content, tree={"dict": pairs})


def _select_local_node(node: Any, values: list[Any], zero: Any, names: ParameterNames) -> Any:
    match node:
        case {"optimizer": [{"dict": [["state", {"joined": state}], *rest]}, records, {"joined": orders}]}:
            saved_names = [[list(map(tuple, record[0])) for record in group] for group in records]
            target_names = [list(map(names.get_names, group["params"])) for group in zero.param_groups]
            needed = set(range(len(get_parameters(zero)))) - optimizers.find_remote_indices(zero)
            saved = {index for index, _ in values[state]["dict"]}
            if target_names == saved_names and all(map(all, target_names)) and needed <= saved:
                return {"optimizer": [{"dict": [["state", values[state]], *rest]}, records, values[orders]]}
    return node
