"""Reapply a run's changes to its optimizer's groups, and warn about ambiguous pairings."""

import logging
from dataclasses import dataclass
from typing import Any

from cloudckpt._device import torch_compat
from cloudckpt._state.optimizers import find_zero_optimizer
from cloudckpt._state.restore.optim.loading import set_parameter_state
from cloudckpt._state.restore.optim.pairing import ParameterPairing, TargetEntry, format_entries
from cloudckpt._state.values.key_path import KeyPath, format_key_path

_log = logging.getLogger("cloudckpt")


@dataclass
class GroupUpdater:
    """Gives an optimizer the pairing's groups, and its parameters their `requires_grad`."""

    chain: list[Any]
    pairing: ParameterPairing
    path: KeyPath

    def log_parameters(self, entries: list[TargetEntry], text: str, level: int = logging.WARNING) -> None:
        """Log `text` if there are any `entries`. Their names replace its braces."""
        if entries:
            _log.log(level, "%s %s", format_key_path(self.path), text.format(format_entries(entries)))

    def update_groups(self, added_settings: list[dict[str, Any]]) -> None:
        pairing = self.pairing
        added = [entry for group in pairing.added_groups for entry in group]
        reapplied = self._restore_requires_grad(set(added))
        for index, entries in enumerate(pairing.added_groups):
            # A wrapper and its optimizer may both be in the state, and the first adds the group for both.
            if len(pairing.optimizer.param_groups) < len(pairing.groups):
                _add_group(pairing.optimizer, entries, added_settings[index] if added_settings else {})
        self.log_parameters(
            [entry for entry in added if entry.saved and not entry.saved.was_changed_in_training()],
            "trains {} again, in a group that only the checkpoint has. To drop it, pass strict=False.",
        )
        if pairing.plan.is_other_run:
            self.log_parameters(
                reapplied + [e for e in added if e.saved and e.saved.was_changed_in_training()],
                "froze, unfroze or added {}, as the run in init_from did while it trained. To keep this "
                "job's choice, change them again after the restore.",
            )
        else:
            self.log_parameters(reapplied, "froze or unfroze {}, as the run had done.", logging.INFO)
        if pairing.removed_groups:
            self._remove_groups()
        self._warn_about_moves()

    def _restore_requires_grad(self, added: set[TargetEntry]) -> list[TargetEntry]:
        """Reapply and return the mid-run changes of `requires_grad`. A launch's initial values stay."""
        reapplied, unchanged = [], []
        for target in self.pairing.get_entries():
            record = target.saved.record if target.saved else None
            if target in added:
                target.parameter.requires_grad = record.trainable if record else True
            elif record and record.trainable != target.parameter.requires_grad:
                if record.changed:
                    target.parameter.requires_grad = record.trainable
                    reapplied.append(target)
                else:
                    unchanged.append(target)
        self.log_parameters(
            unchanged,
            "has another requires_grad than in the checkpoint for {}, and keeps this job's. If the run had "
            "frozen or unfrozen them as it went, do that again after the restore.",
        )
        return reapplied

    def _remove_groups(self) -> None:
        removed = [entry for group in self.pairing.removed_groups for entry in group]
        for member in self.chain:
            del member.param_groups[len(self.pairing.groups) :]
            for entry in removed:
                set_parameter_state(member, entry.parameter, None)
        if zero := find_zero_optimizer(self.chain):
            torch_compat.clear_zero_partition(zero)
        for entry in removed:
            entry.parameter.requires_grad = self.pairing.baseline.trainable.get(id(entry.parameter), True)
            entry.parameter.grad = None
        self.log_parameters(
            removed,
            "no longer trains {}, whose group is newer than this checkpoint. To keep it, pass strict=False.",
        )

    def _warn_about_moves(self) -> None:
        pairs, sources = self.pairing.get_pairs(), self.pairing.source_indices
        names = [(target, target.get_short_names(), saved.get_short_names()) for target, saved in pairs]
        renamed = [target for target, new, old in names if new and old and new.isdisjoint(old)]
        self.log_parameters(
            renamed if self.pairing.has_state else [],
            "gave {} the state that was saved under another name, going by their order. That is right if "
            "they were only renamed; if not, leave the optimizer out with only=.",
        )
        self.log_parameters(
            [target for target, saved in pairs if sources[target.group_index] != saved.group_index],
            "has {} in another group than the checkpoint has. They keep their state and take the saved "
            "settings of their new group; to use others, set them after the restore.",
        )


def _add_group(optimizer: Any, entries: list[TargetEntry], settings: dict[str, Any]) -> None:
    group = {key: value for key, value in settings.items() if key != "param_names"}
    group["params"] = [entry.parameter for entry in entries]
    if any("param_names" in other for other in optimizer.param_groups):
        group["param_names"] = [entry.param_name or entry.format_label() for entry in entries]
    optimizer.add_param_group(group)
