"""Applies the settings that a relaunch has changed to the restored state.

A checkpoint cannot distinguish an edited learning rate from one that a scheduler changed. So each launch
stores the small values that its state had before the restore, and the next launch compares its own with them.
"""

import logging
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any
from weakref import WeakKeyDictionary

import torch

from cloudckpt._engine.ranks import RankGroup
from cloudckpt._engine.restore import RestoreResult
from cloudckpt._errors import MismatchError
from cloudckpt._repository.log.catalog import read_uris
from cloudckpt._state.restore.optim.schedulers import find_schedulers
from cloudckpt._training.settings import inputs, schedules
from cloudckpt._training.settings.generated import LaunchContext
from cloudckpt._training.settings.merge import (
    ANY_TEXT,
    IGNORED_PREFIX,
    INPUTS_NAME,
    MergePlan,
    MergePlanner,
    StoredSettings,
    apply_plan,
)
from cloudckpt._training.settings.snapshot import Role, SettingNode, take_snapshot

_log = logging.getLogger("cloudckpt")

# The URIs of the runs that each optimizer or module has been used with, in this process.
_used_uris: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
_launched_uris: set[str] = set()  # the inputs of this process do not explain its second launch of a run


class InitialSettings:
    """The settings that this launch's script gave its state. Every rank must make the same calls."""

    def __init__(self, ranks: RankGroup, uri: str) -> None:
        self._ranks, self._uri = ranks, uri
        self.values: dict[str, str] = {}  # by key path. Each save stores them
        self._initial_texts: dict[str, str] = {}  # as `values` were before any merge
        self._input_record = ""
        self._nodes: dict[Any, SettingNode] = {}  # by key of the state
        self._schedulers: dict[Any, schedules.SchedulerSnapshot] = {}
        self._recorded_keys: set[Any] = set()
        self._is_state_reused = False  # whether an earlier Checkpointer has used the same objects
        self._is_uri_reused = False
        self._has_read_run = False  # before the script built a part of its state
        self._has_merged = False
        self._job_changes: dict[str, str] = {}  # relative to the checkpoint that was restored last
        self._logged_names: set[str] = set()

    def get_stored_texts(self) -> dict[str, str]:
        return self.values | {INPUTS_NAME: self._input_record} if self.values else {}

    def record_partial_restore(self) -> None:
        """The script may compute initial values from what it has restored."""
        read_uris.add(self._uri)

    def record_before_restore(self, state: Mapping[Any, Any]) -> None:
        """Record the settings under the keys of `state` that this launch has not seen yet."""
        if not (unseen := {key: value for key, value in state.items() if key not in self._recorded_keys}):
            return
        if not self._recorded_keys:
            self._is_state_reused = _record_use(state, self._uri)
            self._is_uri_reused = self._uri in _launched_uris
            _launched_uris.add(self._uri)
        self._has_read_run |= bool(self._recorded_keys) or self._uri in read_uris
        read_uris.discard(self._uri)
        self._recorded_keys.update(unseen)
        nodes = take_snapshot(unseen)
        texts = {name: text for node in nodes.values() for name, text in node.get_texts().items()}
        self._nodes |= nodes
        self._initial_texts |= texts
        self.values = self.values | texts
        self._input_record = inputs.create_record() if self._ranks.rank == 0 else ""
        owners = {key: node.value for key, node in nodes.items() if node.contains_role(Role.SCHEDULER)}
        for key, scheduler in schedules.select_outermost(find_schedulers(owners)).items():
            self._schedulers[key] = schedules.SchedulerSnapshot.capture(scheduler)
        for node in nodes.values():
            node.release_objects()

    def apply_changes(
        self, state: MutableMapping[Any, Any], restored: RestoreResult, *, is_selected: bool = False
    ) -> None:
        """Call after a restore of `state`. `is_selected` says that the script has named the checkpoint."""
        self._job_changes, previous = {}, StoredSettings(restored.settings)
        if is_selected and not self._has_merged and not self._has_optimizer():
            self.values = previous.texts or self.values  # the script reads a checkpoint, and does not train
            read_uris.add(self._uri)
            return
        has_own_settings = self._has_merged and previous.texts == self.values
        self._has_merged = True
        if restored.summary is None:
            return
        has_changes = not has_own_settings and previous.texts not in ({}, self._initial_texts)
        # A `state_dict` may be slow, and may gather from all ranks. So all ranks call it, or none.
        has_changes, self._is_state_reused = self._ranks.communicator.run_on_coordinator(
            "settings", lambda: (has_changes, self._is_state_reused)
        )
        owners = {key: state[key] for key, _ in self._schedulers if key in state}
        schedulers = {} if self._is_state_reused else schedules.select_outermost(find_schedulers(owners))
        if not has_changes and not any(map(schedules.has_changed_function, schedulers.values())):
            return
        before = {key: schedules.SchedulerSnapshot.capture(value) for key, value in schedulers.items()}
        plan = self._merge_settings(state, restored, previous) if has_changes else MergePlan()
        for (key, _), reason in schedules.update_schedulers(schedulers, self._schedulers, before):
            plan.conflicts[f"The scheduler in state[{key!r}]"] = reason
        if plan.conflicts:
            raise MismatchError(
                f"Checkpoint {restored.summary} of {self._uri} cannot continue with these changed settings:"
                f"{_format_lines(plan.applied | plan.conflicts)}\nThe run is unchanged. Relaunch with the "
                "previous settings, or load the weights with cloudckpt.load and train them in another URI."
            )
        self._job_changes = {name: plan.applied[name] for name in plan.job_changes}
        self._log_plan(plan)

    def reject_changes_to_finished_run(self, step: int) -> None:
        """Call if no step is left, since the job would report the result of other settings as its own."""
        if self._job_changes:
            raise MismatchError(
                f"{self._uri} has no step left to train after step {step}, and was trained with other "
                f"settings:{_format_lines(self._job_changes)}\nThe run is unchanged. Give each job its own "
                'URI, raise the number of steps to continue with the new settings, set resume="none" to '
                "start over, or relaunch with the previous settings."
            )

    def _has_optimizer(self) -> bool:
        return any(node.contains_role(Role.GROUP_LIST) for node in self._nodes.values())

    def _merge_settings(
        self, state: MutableMapping[Any, Any], restored: RestoreResult, previous: StoredSettings
    ) -> MergePlan:
        communicator, summary = self._ranks.communicator, restored.summary
        with communicator.run_collective("read the settings"):
            nodes = take_snapshot(state)
        pairs = [(key, self._nodes[key], node) for key, node in nodes.items() if key in self._nodes]
        others = {key: node for key, node in nodes.items() if key not in self._recorded_keys}

        def create_plan() -> MergePlan:
            assert summary is not None
            context = LaunchContext(
                previous.input_record,
                is_new_job=self._is_uri_reused or restored.init_from_uri is not None,
                rank_ratio=communicator.size / summary.claimant.ranks if summary.claimant else 1,
                step=summary.step if self._has_read_run else None,
            )
            return MergePlanner(previous, context).create_plan(pairs, list(others.values()))

        plan = communicator.run_on_coordinator("merge the settings", create_plan)
        if self._is_state_reused:
            self.values = previous.texts
            reason = "an earlier Checkpointer has used these objects, so it may not be an initial value"
            return MergePlan(ignored={name: f"{text}; {reason}" for name, text in plan.applied.items()})
        with communicator.run_collective("apply the settings"):
            apply_plan(plan, state, pairs)
            for key in [key for key, node in others.items() if node.name in plan.removed]:
                del state[key]
        values = StoredSettings(self._initial_texts)
        replaced = {name for parent in plan.inherited for name in values.get_subtree(parent)}
        self.values = {name: text for name, text in values.texts.items() if name not in replaced}
        for name in plan.inherited:
            self.values |= previous.get_subtree(name)
        for name in plan.ignored:
            self.values |= {IGNORED_PREFIX + path: text for path, text in values.get_subtree(name).items()}
        self.values |= dict.fromkeys(plan.variable_names, ANY_TEXT)
        return plan

    def _log_plan(self, plan: MergePlan) -> None:
        applied = plan.applied | dict.fromkeys(sorted(plan.removed), "was removed")
        sections = {
            "These settings differ from the previous launch's, and their new values apply:%s": applied,
            "These values differ from the previous launch's, and keep the checkpoint's:%s\nTo change one, "
            "assign it after the restore, such as in the first step.": plan.ignored,
        }
        for message, changes in sections.items():
            unlogged = {name: text for name, text in changes.items() if name not in self._logged_names}
            self._logged_names.update(unlogged)
            if unlogged and self._ranks.rank == 0:
                _log.warning(message, _format_lines(unlogged))


def _format_lines(descriptions: dict[str, str]) -> str:
    return "".join(f"\n  {name} {description}" for name, description in descriptions.items())


def _record_use(state: Mapping[Any, Any], uri: str) -> bool:
    """Return whether the state's optimizers, or its modules if it has none, were already used with `uri`."""
    values = [value for value in state.values() if not isinstance(value, torch.Tensor)]
    optimizers: list[Any] = [value for value in values if isinstance(value, torch.optim.Optimizer)]
    objects: list[Any] = optimizers or [value for value in values if isinstance(value, torch.nn.Module)]
    uri_sets = [_used_uris.setdefault(value, set()) for value in objects if isinstance(value, Hashable)]
    is_reused = bool(uri_sets) and all(uri in uris for uris in uri_sets)
    for uris in uri_sets:
        uris.add(uri)
    return is_reused
