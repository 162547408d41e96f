"""Restore a checkpoint into the user's state, or load it as plain values."""

import logging
from collections.abc import MutableMapping
from functools import partial
from typing import Any

from cloudckpt._errors import MismatchError
from cloudckpt._format.manifest import RankState
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._state import records, rng
from cloudckpt._state.decode import Decoder, SelectionSpec, decode_node, get_top_level_nodes, select_content
from cloudckpt._state.gradient_matcher import GradientMatcher
from cloudckpt._state.handlers.optimizer import select_local_zero_state
from cloudckpt._state.matcher import Matcher
from cloudckpt._state.restore import imported
from cloudckpt._state.restore.destinations import TensorDestinations
from cloudckpt._state.restore.plan import RestorePlan
from cloudckpt._state.restore.views import find_views
from cloudckpt._state.structure import StructureHashes, has_same_structure, is_new_key
from cloudckpt._state.values.traversal import omit_plain_data

_log = logging.getLogger("cloudckpt")


def load_tree(reader: CheckpointReader, only: SelectionSpec, rank: int | None = None) -> dict[Any, Any]:
    """Load the checkpoint as plain values on the CPU, with the per-rank values of `rank` or of all ranks."""
    content = select_content(reader.manifest.content, only, f"checkpoint {reader.commit.summary}")
    decoder = Decoder(content, rank)
    saved = decoder.decode_tree()
    records.resolve_tensor_classes(decoder.subclasses, None)
    if decoder.has_stored_names:
        saved = records.rebuild_registered(saved)
    destinations = TensorDestinations(reader)
    destinations.request_allocations(saved)
    destinations.fetch()
    tree: dict[Any, Any] = destinations.resolve_placeholders(saved)
    return tree


class StateRestorer:
    """One restore of a checkpoint into `state`, in three stages.

    The constructor matches the two and changes nothing. `fetch` reads the data into tensors. `apply` calls
    each object's `load_state_dict` and assigns the plain values.
    """

    def __init__(
        self,
        reader: CheckpointReader,
        state: MutableMapping[Any, Any],
        only: SelectionSpec,
        strict: bool,
        rank: int = 0,
        *,
        local_ranks: int = 1,
        is_other_run: bool = False,
        world_size: int = 1,
        structure: StructureHashes | None = None,
    ) -> None:
        content, is_full, targets = reader.manifest.content, only is None, omit_plain_data(state)
        if len(content.ranks) > 1:
            content = select_local_zero_state(content, get_top_level_nodes(content), targets, rank)
        self._description = f"checkpoint {reader.commit.summary} of {reader.location.uri}"
        destinations = TensorDestinations(reader, local_ranks)
        self.fetch = destinations.fetch
        plan = self._plan = RestorePlan(targets, destinations, strict, is_other_run)
        rank_state = content.ranks[rank % len(content.ranks)] if content.ranks else RankState()
        plan.is_changed_by_training = partial(has_same_structure, structure, rank_state.structure)
        plan.is_new_key = lambda key: is_full and is_new_key(rank_state.structure, key)
        plan.views = find_views(targets)
        matcher = Matcher(plan, imported.is_from_state_dicts(content, rank))
        has_rng = is_full and rank < len(content.ranks)
        self._rng_state = decode_node(content, content.ranks[rank].rng) if has_rng else None

        decoder = Decoder(select_content(content, only, self._description), rank)
        saved = decoder.decode_tree()
        if is_full and matcher.is_imported:
            saved = imported.adapt_top_level(state, saved, content)
        records.resolve_tensor_classes(decoder.subclasses, targets)
        plan.has_unresolved_subclass = any(subclass.error_message for subclass in decoder.subclasses)
        if decoder.has_stored_names:
            saved = records.rebuild_records(saved, targets, plan.add_mismatch, matcher.match_object_state)
        matcher.match_top_level(state, saved, is_full)
        self.has_gradients = is_full and GradientMatcher(plan, content, rank, world_size).match()
        plan.request_allocations(rank_state.device_keys)
        if plan.mismatches:
            report = "".join(f"\n  {mismatch}" for mismatch in plan.mismatches)
            if strict:
                raise MismatchError(
                    f"The state does not fit {self._description}, and nothing was changed:{report}\n"
                    "Pass strict=False to restore what fits, or name some keys in restore(only=...)."
                )
            _log.warning("Restoring what fits from %s. Left out:%s", self._description, report)

    def apply(self) -> None:
        self._plan.apply(self._description)
        if self._rng_state is not None:
            rng.set_rng_states(self._rng_state, self._plan.destinations.devices)
