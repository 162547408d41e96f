"""Pair an optimizer's parameters with the saved ones: by name, or else by position."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from cloudckpt._state.parameter_names import ParameterName, ParameterNames, get_optimizer_baseline
from cloudckpt._state.restore.plan import RestorePlan
from cloudckpt._state.values.placeholders import SavedParameter

type SavedRecords = list[list[SavedParameter]] | None  # by group

_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")


@dataclass(eq=False)
class ParameterEntry:
    """One position in the parameter groups of a target or saved optimizer."""

    group_index: int
    index: int
    names: list[ParameterName]  # from the state
    module_order: int  # in its module
    param_name: str | None  # from the optimizer itself

    def get_short_names(self) -> set[str]:
        """The names that hold under any key of the state, and with or without wrappers."""
        keys = (self.param_name, *(key for _, key in self.names))
        return {_WRAPPER_PREFIX.sub("", key) for key in keys if key}

    def format_label(self) -> str:
        if self.names:
            return ".".join(filter(None, self.names[0]))
        return self.param_name or f"parameter {self.index} of group {self.group_index}"


@dataclass(eq=False)
class SavedEntry(ParameterEntry):
    record: SavedParameter | None

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.record.shape if self.record else None

    def was_changed_in_training(self) -> bool:
        return self.record is not None and self.record.changed


@dataclass(eq=False)
class TargetEntry(ParameterEntry):
    parameter: torch.Tensor
    saved: SavedEntry | None = None


def format_entries(entries: Sequence[ParameterEntry]) -> str:
    more = f" and {len(entries) - 3} more" if len(entries) > 3 else ""
    return ", ".join(entry.format_label() for entry in entries[:3]) + more


def _build_saved_group(index: int, group: dict[str, Any], records: SavedRecords) -> list[SavedEntry]:
    entries = []
    for position in range(len(group["params"])):
        record = records[index][position] if records else None
        names, order = (record.names, record.order) if record else ([], 0)
        entries.append(SavedEntry(index, position, names, order, _get_param_name(group, position), record))
    return entries


def _get_param_name(group: dict[str, Any], index: int) -> str | None:
    """torch.distributed.checkpoint stores the names in place of the indices."""
    names = group.get("param_names")
    has_names = isinstance(names, list) and len(names) == len(group["params"])
    name = group["param_names" if has_names else "params"][index]
    return name if isinstance(name, str) else None


class ParameterPairing:
    """The groups that the optimizer is to have, and the saved parameter for each of their members.

    They are the target groups, with or without the last ones if those were added in mid-run.
    """

    def __init__(
        self, plan: RestorePlan, optimizer: Any, groups: list[Any], records: SavedRecords, has_state: bool
    ) -> None:
        """`groups` are the `param_groups` of the saved state dict."""
        self.plan, self.optimizer, self.has_state = plan, optimizer, has_state
        self.saved_groups = saved = [_build_saved_group(i, group, records) for i, group in enumerate(groups)]
        self.saved_entries = [entry for group in saved for entry in group]
        self.saved_sizes = list(map(len, saved))
        self.has_saved_names = any(entry.names or entry.param_name for entry in self.saved_entries)
        self._names = ParameterNames(plan.state)
        self.baseline = get_optimizer_baseline(optimizer, self._names)
        self.groups = [
            [self._make_entry(index, i, p, _get_param_name(group, i)) for i, p in enumerate(group["params"])]
            for index, group in enumerate(optimizer.param_groups)
        ]
        self.added_groups: list[list[TargetEntry]] = []
        self.removed_groups: list[list[TargetEntry]] = []
        self.has_same_sizes = list(map(len, self.groups)) == self.saved_sizes

        self._pair_by_name(excluded_ids=plan.resizable_tensor_ids)
        self._pair_renamed_modules()
        self._pair_by_name(excluded_ids=set())
        if self.has_same_sizes or self.has_saved_names:
            self._pair_by_position()
        if self.has_same_sizes and not has_state and self.get_unpaired_targets():
            # Where no parameter has state, groups of the same sizes fit whatever they hold.
            for entry, saved_entry in zip(self.get_entries(), self.saved_entries, strict=True):
                entry.saved, saved_entry.record = saved_entry, None
        self._add_groups()
        self._remove_groups()
        self.source_indices = list(map(self._find_source_index, range(len(self.groups))))

    def get_entries(self) -> list[TargetEntry]:
        return [entry for group in self.groups for entry in group]

    def get_pairs(self) -> list[tuple[TargetEntry, SavedEntry]]:
        return [(entry, entry.saved) for entry in self.get_entries() if entry.saved]

    def get_unpaired_targets(self) -> list[TargetEntry]:
        return [entry for entry in self.get_entries() if entry.saved is None]

    def get_unpaired_saved(self) -> list[SavedEntry]:
        claimed = {saved for _, saved in self.get_pairs()}
        return [entry for entry in self.saved_entries if entry not in claimed]

    def _make_entry(self, group: int, index: int, parameter: torch.Tensor, name: str | None) -> TargetEntry:
        names, order = self._names.get_names(parameter), self._names.get_module_order(parameter)
        return TargetEntry(group, index, names, order, name, parameter)

    def _find_by_full_name(self, saved: SavedEntry) -> torch.Tensor | None:
        """The target parameter that has the saved one's full name, in the optimizer or not."""
        return next((self._names.parameters[n] for n in saved.names if n in self._names.parameters), None)

    def _pair_by_name(self, excluded_ids: set[int]) -> None:
        """Full names go first, since the weights follow them."""
        name_getters: tuple[Callable[[ParameterEntry], Iterable[Hashable]], ...] = (
            lambda entry: entry.names,
            lambda entry: [entry.param_name] if entry.param_name else [],
            ParameterEntry.get_short_names,
        )
        for get_names in name_getters:
            targets, saved = self.get_unpaired_targets(), self.get_unpaired_saved()
            target_counts = Counter(name for entry in targets for name in get_names(entry))
            saved_counts = Counter(name for entry in saved for name in get_names(entry))
            unique = {n: s for s in saved for n in get_names(s) if target_counts[n] == saved_counts[n] == 1}
            claimed = set()
            for entry in [entry for entry in targets if id(entry.parameter) not in excluded_ids]:
                for found in (unique[name] for name in sorted(get_names(entry), key=str) if name in unique):
                    if found not in claimed and not self._is_different_parameter(entry, found):
                        entry.saved = found
                        claimed.add(found)
                        break

    def _is_different_parameter(self, target: TargetEntry, saved: SavedEntry) -> bool:
        """Whether the state shows that the saved parameter is not this one."""
        differ = bool(target.names) and set(target.names).isdisjoint(saved.names)
        return differ and self._find_by_full_name(saved) is not None

    def _pair_renamed_modules(self) -> None:
        """A module's load code may rename one key to the old name of another. Then only its order helps."""
        renamed = [s for s in self.get_unpaired_saved() if s.names and self._find_by_full_name(s) is None]
        for owner in {entry.names[0][0] for entry in renamed}:
            targets = _select_module_entries(self.get_unpaired_targets(), owner)
            saved = _select_module_entries(self.get_unpaired_saved(), owner)
            has_load_code = all(id(entry.parameter) in self.plan.resizable_tensor_ids for entry in targets)
            if has_load_code and len(targets) == len(saved) and all(map(_shapes_match, targets, saved)):
                for entry, saved_entry in zip(targets, saved, strict=True):
                    entry.saved = saved_entry

    def _may_be_renamed(self, target: TargetEntry, saved: SavedEntry) -> bool:
        if not target.names or not saved.names or not set(target.names).isdisjoint(saved.names):
            return True
        # Under strict=False a parameter with a new name keeps its new weights, which old state does not suit.
        takes_weights = self.plan.strict or id(target.parameter) in self.plan.resizable_tensor_ids
        return self._find_by_full_name(saved) is None and (
            takes_weights or bool(target.get_short_names() & saved.get_short_names())
        )

    def _pair_by_position(self) -> None:
        unclaimed = set(self.get_unpaired_saved())
        for group, saved_group in zip(self.groups, self.saved_groups, strict=False):
            targets = [entry for entry in group if entry.saved is None]
            saved = [entry for entry in saved_group if entry in unclaimed]
            if len(targets) == len(saved):
                for entry, saved_entry in zip(targets, saved, strict=True):
                    entry.saved = saved_entry if self._may_be_renamed(entry, saved_entry) else None

    def _add_groups(self) -> None:
        """Re-add the last saved groups, if the state has all their parameters and the optimizer has none."""
        unclaimed = set(self.get_unpaired_saved())
        parameter_ids = {id(entry.parameter) for entry in self.get_entries()}
        # strict=False is also how a job leaves a group out on purpose.
        restores_all = self.plan.strict and not self.get_unpaired_targets()
        for group in self.saved_groups[len(self.groups) :]:
            if not all(s in unclaimed and (restores_all or s.was_changed_in_training()) for s in group):
                return
            entries = []
            for saved in group:
                parameter = self._find_parameter(saved)
                if parameter is None or id(parameter) in parameter_ids:
                    return
                entries.append(self._make_entry(len(self.groups), saved.index, parameter, saved.param_name))
                entries[-1].saved = saved
            parameter_ids.update(id(entry.parameter) for entry in entries)
            self.groups.append(entries)
            self.added_groups.append(entries)

    def _find_parameter(self, saved: SavedEntry) -> torch.Tensor | None:
        if (present := self._find_by_full_name(saved)) is not None:
            return present
        names = saved.get_short_names()
        found = {id(p): p for (_, key), p in self._names.parameters.items() if key in names}
        return found.popitem()[1] if len(found) == 1 else None

    def _remove_groups(self) -> None:
        """In a rollback, remove the groups that this process has added since the checkpoint."""
        extra_groups = self.groups[len(self.saved_groups) :]
        extra = [entry for group in extra_groups for entry in group]
        is_new = not any(entry.saved or id(entry.parameter) in self.baseline.parameter_ids for entry in extra)
        if extra_groups and is_new and self.plan.strict:
            self.groups, self.removed_groups = self.groups[: len(self.saved_groups)], extra_groups

    def _find_source_index(self, index: int) -> int | None:
        """Return the index of the saved group whose settings the group at `index` takes.

        That is the same index if the two share a parameter, else the one that most parameters come from.
        """
        origins = Counter(entry.saved.group_index for entry in self.groups[index] if entry.saved)
        if origins:
            return index if index in origins else origins.most_common(1)[0][0]
        return index if self.saved_groups[index : index + 1] == [[]] else None


def _select_module_entries[Entry: ParameterEntry](entries: list[Entry], module_path: str) -> list[Entry]:
    selected = (entry for entry in entries if entry.names and entry.names[0][0] == module_path)
    return sorted(selected, key=lambda entry: entry.module_order)


def _shapes_match(target: TargetEntry, saved: SavedEntry) -> bool:
    return saved.shape is None or is_lazy(target.parameter) or target.parameter.shape == saved.shape
