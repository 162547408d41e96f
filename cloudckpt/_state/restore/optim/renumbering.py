"""Rewrite an optimizer's saved state dict for the order of the target's parameters."""

import math
from collections.abc import Iterator
from typing import Any

from cloudckpt._state.optimizers import get_group_sizes, is_optimizer_state
from cloudckpt._state.restore.optim.pairing import ParameterPairing, SavedEntry, TargetEntry
from cloudckpt._state.values.placeholders import Placeholder
from cloudckpt._state.values.traversal import find_placeholders, needs_target


class OptimizerMismatchError(Exception):
    """A mismatch for which none of an optimizer's state is restored."""


def make_layout_error(description: str) -> OptimizerMismatchError:
    """For positional data whose layout only its optimizer knows."""
    return OptimizerMismatchError(
        f"has other parameters or another order than in the checkpoint, and keeps {description}, which "
        "cannot be rearranged; give it its parameters as they were"
    )


class StateRenumberer:
    """Reorders per-parameter state. A parameter without a saved value keeps its current one.

    Besides torch's layout it supports those of wrappers: a dict keyed by index or by (group, index), and a
    list with a tensor shaped like each parameter, or one such list for each group.
    """

    def __init__(self, pairing: ParameterPairing) -> None:
        self._pairing, self._targets, self._saved = pairing, pairing.get_entries(), pairing.saved_entries
        self._saved_keys: dict[SavedEntry, Any] = {entry: index for index, entry in enumerate(self._saved)}

    def renumber_state(self, saved: Any, current: Any) -> Any:
        counts = [math.prod(entry.shape) for entry in self._saved if entry.shape is not None]
        counts = counts or [entry.parameter.numel() for entry in self._targets]
        stored_shapes = map(self._get_stored_shape, find_placeholders(saved))
        if sum(counts) > max(counts) and (sum(counts),) in stored_shapes:
            raise make_layout_error("one vector for all its parameters")
        return self._remap_value(saved, current, "")

    def _remap_value(self, saved: Any, current: Any, location: str) -> Any:
        if isinstance(saved, list | tuple):
            return self._remap_list(saved, current, location)
        if not isinstance(saved, dict):
            return saved
        current = current if isinstance(current, dict) else {}
        remapped = {}
        if is_optimizer_state(saved):
            if get_group_sizes(saved["param_groups"]) != self._pairing.saved_sizes:
                if not saved["state"]:  # such as one that only drives an inner scheduler
                    return saved
                raise make_layout_error(f"another optimizer's state under {location}")
            indices = (index for group in saved["param_groups"] for index in group["params"])
            self._saved_keys = dict(zip(self._saved, indices, strict=True))
            state = self._remap_dict(saved["state"], current.get("state", {}), location, by_index=True)
            remapped = {"state": state, "param_groups": self._remap_groups(saved["param_groups"])}
        rest = {key: value for key, value in saved.items() if key not in remapped}
        by_index = any(type(key) is int and needs_target(value) for key, value in rest.items())
        return remapped | self._remap_dict(rest, current, location, by_index)

    def _remap_dict(self, saved: Any, current: Any, location: str, by_index: bool) -> dict[Any, Any]:
        saved_keys: dict[SavedEntry, Any] = {}
        target_keys: dict[TargetEntry, Any] = {}
        if by_index:
            saved_keys, target_keys = self._saved_keys, {entry: i for i, entry in enumerate(self._targets)}
        elif any(type(key) is tuple for key in (*saved, *current)):
            saved_keys = {entry: (entry.group_index, entry.index) for entry in self._saved}
            target_keys = {entry: (entry.group_index, entry.index) for entry in self._targets}
        elif self._has_numbered_string_keys(saved):
            raise make_layout_error(f"numbered entries under {location}")
        remapped = {}
        for entry, key in target_keys.items():
            source, source_key = (saved, saved_keys[entry.saved]) if entry.saved else (current, key)
            if source_key in source:
                remapped[key] = source[source_key]
        known_keys = set(saved_keys.values())
        for key in [key for key in saved if key not in known_keys]:
            if (by_index or target_keys) and isinstance(key, int | tuple):
                raise make_layout_error(f"state for the unknown parameter {key} under {location}")
            remapped[key] = self._remap_value(saved[key], current.get(key), f"{location}[{key!r}]")
        return remapped

    def _has_numbered_string_keys(self, saved: dict[Any, Any]) -> bool:
        """Whether it has a tensor for each parameter under keys such as "3" or "slow_3"."""
        names = {name for entry in self._saved for name in entry.get_short_names()}
        numbered = [item for key, item in saved.items() if key not in names and str(key)[-1:].isdigit()]
        return len(numbered) == len(self._saved) > 1 and needs_target(numbered)

    def _remap_list(self, saved: Any, current: Any, location: str) -> Any:
        if self._shapes_match(saved, self._saved):
            items = dict(zip(self._saved, saved, strict=True))
            return [items[s.saved] if s.saved else current[n] for n, s in enumerate(self._targets)]
        saved_groups = self._pairing.saved_groups
        if len(saved) == len(saved_groups) and all(map(self._shapes_match, saved, saved_groups)):
            items = {entry: saved[entry.group_index][entry.index] for entry in self._saved}
            return [
                [items[entry.saved] if entry.saved else current[index][entry.index] for entry in group]
                for index, group in enumerate(self._pairing.groups)
            ]
        if needs_target(saved) or (type(saved) is list and len(saved) == len(self._saved) > 1):
            raise make_layout_error(f"a list under {location}")
        return saved

    def _shapes_match(self, items: Any, entries: list[SavedEntry]) -> bool:
        shapes = [entry.shape for entry in entries]
        is_comparable = isinstance(items, list) and None not in shapes
        return is_comparable and list(map(self._get_stored_shape, items)) == shapes

    def _get_stored_shape(self, value: Any) -> tuple[int, ...] | None:
        is_tensor = type(value) is Placeholder and value.tag == "tensor"
        return self._pairing.plan.destinations.stored_tensors[value.names[0]].shape if is_tensor else None

    def _remap_groups(self, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        pairing, groups, start = self._pairing, [], 0
        for index, (entries, source) in enumerate(zip(pairing.groups, pairing.source_indices, strict=True)):
            settings = pairing.optimizer.param_groups[index] if source is None else saved[source]
            group = {key: value for key, value in settings.items() if key != "param_names"}
            if source is not None and [entry.saved for entry in entries] != pairing.saved_groups[source]:
                for key, value in group.items():
                    if key != "params" and type(value) is list and len(value) == len(settings["params"]):
                        group[key] = _remap_setting(key, value, entries, source)
            group["params"] = list(range(start, start := start + len(entries)))
            groups.append(group)
        return groups


def _remap_setting(key: str, value: list[Any], entries: list[TargetEntry], source: int) -> list[Any]:
    """A list in a group that is as long as the group. Two floats, such as betas, are one setting."""
    if len(value) <= 2 and all(type(item) is float for item in value):
        return value
    indices = [entry.saved.index for entry in entries if entry.saved and entry.saved.group_index == source]
    if len(indices) != len(entries):
        raise make_layout_error(f"a list under {key!r} in its groups")
    return [value[index] for index in indices]


def iter_parameter_values(state: Any, entries: list[TargetEntry]) -> Iterator[tuple[TargetEntry, Any]]:
    """What a state dict in the target order holds for single parameters."""
    keys = dict(enumerate(entries)) | {(entry.group_index, entry.index): entry for entry in entries}
    pending = [state]
    for value in pending:
        if isinstance(value, list) and len(value) == len(entries):
            yield from zip(entries, value, strict=True)
        elif isinstance(value, dict):
            yield from ((keys[key], item) for key, item in value.items() if key in keys)
            pending += [item for key, item in value.items() if key not in keys and key != "param_groups"]
