"""Modules, as their state dicts without wrapper prefixes.

An ordinary entry is validated here, and read directly into the module's memory. An entry that custom load
code will see is read into a copy, which that code validates, as after `torch.load`.
"""

from typing import Any

import torch
from torch import nn

from cloudckpt._device.subclasses import is_composite
from cloudckpt._format.nodes import RawNode
from cloudckpt._state.handlers.base import EncodeContext, MatchContext, Setter
from cloudckpt._state.handlers.objects import ObjectHandler
from cloudckpt._state.handlers.tensor import (
    check_compatible,
    find_mismatch,
    is_reshaped,
    make_copy_placeholder,
    restore_in_place,
)
from cloudckpt._state.restore.imported import align_wrapper_prefixes
from cloudckpt._state.restore.mismatches import FREED_STORAGE_MESSAGE, is_storage_freed
from cloudckpt._state.restore.module_loader import ModuleLayout, ModuleLoader
from cloudckpt._state.restore.plan import RestorePlan
from cloudckpt._state.stateful import find_state_module, get_unwrapped_state_dict
from cloudckpt._state.values.key_path import KeyPath
from cloudckpt._state.values.placeholders import (
    Placeholder,
    SavedSelection,
    is_saved_tensor,
    make_constant_placeholder,
    unwrap_object,
)


class ModuleHandler(ObjectHandler):
    """An `nn.Module`. It is stored like any other object, under the same tag."""

    def is_target(self, value: Any) -> bool:
        return isinstance(value, nn.Module)

    def encode(self, value: nn.Module, encoder: EncodeContext, path: KeyPath) -> RawNode:
        state = get_unwrapped_state_dict(value)
        encoder.collector.record_module(value)
        return self._encode_state(value, state, encoder, path)

    def match(self, target: Any, saved: Any, matcher: MatchContext, path: KeyPath, assign: Setter) -> None:
        """Entries that `only` does not select are neither passed to the module nor reported as missing."""
        is_selected = saved.is_selected if type(saved) is SavedSelection else lambda _: True
        state = unwrap_object(saved)
        if matcher.is_imported:
            state = align_wrapper_prefixes(target, state)
        if isinstance(state, dict) and all(isinstance(name, str) for name in state):
            layout = ModuleLayout(find_state_module(target, state.keys()), state, is_selected)
            _match_entries(matcher, layout, state, path)
        else:
            matcher.plan.add_mismatch(path, "is a module here and no state dict in the checkpoint")


def _match_entries(matcher: MatchContext, layout: ModuleLayout, saved: dict[str, Any], path: KeyPath) -> None:
    plan = matcher.plan
    loader = ModuleLoader(plan, layout, path)
    if tied_names := layout.find_tied_names(layout.missing_names, saved):
        saved = {**saved, **{name: saved[tied_name] for name, tied_name in tied_names.items()}}
    hooked = {name: t for name, t in layout.own_tensors.items() if layout.hook_may_change_value(name)}
    plan.resizable_tensor_ids.update(map(id, hooked.values()))
    entries = {}
    for name, value in saved.items():
        target, entry_path = layout.target_entries.get(name), (*path, name)
        is_extra_state = name.endswith("_extra_state")
        is_tensor = is_saved_tensor(value) and not is_extra_state
        is_object = name in layout.target_entries and (is_extra_state or not isinstance(target, torch.Tensor))
        has_load_hook = layout.hook_may_change_value(name)
        if has_load_hook and is_tensor:
            entries[name] = _request_copy(plan, layout, name, value)
        elif has_load_hook or is_object:
            entries[name] = matcher.match_object_state(target, value, entry_path)
        elif (tensor := _find_target(plan, layout, name, value)) is not None and (
            type(layout.own_tensors.get(name)) is torch.Tensor
            and is_reshaped(plan, tensor, value, entry_path)
        ):
            loader.resized_buffers.add(name)
            entries[name] = _request_copy(plan, layout, name, value)
        elif tensor is not None:
            entries[name] = _match_entry(matcher, tensor, value, entry_path)
        elif is_tensor and (layout.hook_may_change_keys(name) or loader.accept_unset_buffer(name)):
            entries[name] = _request_copy(plan, layout, name, value)
        elif layout.hook_may_change_keys(name):
            entries[name] = matcher.match_object_state(None, value, entry_path)
        else:
            plan.add_mismatch(entry_path, "is only in the checkpoint")
    missing = [n for n in layout.missing_names if n not in saved and not layout.hook_may_change_keys(n)]
    # A tensor that is tied to one whose module has load code may yet be loaded through that.
    pending = layout.find_tied_names(missing, hooked)
    for name in missing:
        if name not in pending:
            plan.add_mismatch((*path, name), "is not in the checkpoint")
            entries[name] = make_constant_placeholder(layout.target_entries[name])
    # Target tensors stay out of the load action, so that its traversals need not visit each of them.
    unread = {name: value for name, value in entries.items() if not isinstance(value, torch.Tensor)}
    for name in [name for name, value in unread.items() if not plan.check_buildable(value, (*path, name))]:
        del entries[name], unread[name]
    plan.add_load_action(
        path, [unread, layout.build_metadata()], lambda read: loader.load_entries(entries | read[0], read[1])
    )


def _request_copy(plan: RestorePlan, layout: ModuleLayout, name: str, saved: Placeholder) -> Placeholder:
    target = layout.target_entries.get(name, layout.own_tensors.get(name))
    if isinstance(target, torch.Tensor):
        return plan.destinations.request_copy(saved, target, target.device)
    return plan.destinations.request_copy(saved, None, layout.get_entry_device(name))


def _find_target(plan: RestorePlan, layout: ModuleLayout, name: str, saved: Any) -> torch.Tensor | None:
    """The state dict's entry. If that is absent or was converted, the tensor that torch would load into."""
    target: torch.Tensor | None = layout.target_entries.get(name)
    own_tensor = layout.own_tensors.get(name)
    if own_tensor is None or target is None:
        return own_tensor if target is None else target
    if is_composite(own_tensor) and not find_mismatch(plan, own_tensor, saved):
        return own_tensor  # the state dict holds another wrapper, so the context would not reach the module
    converted = target.dtype != own_tensor.dtype and find_mismatch(plan, target, saved)
    return own_tensor if converted else target


def _match_entry(matcher: MatchContext, target: torch.Tensor, saved: Any, path: KeyPath) -> Any:
    """Return the value to pass to `load_state_dict`. A mismatched entry keeps its current value."""
    plan = matcher.plan
    if not check_compatible(plan, target, saved, path):
        return target
    if not plan.destinations.can_bind(target):
        if is_storage_freed(target):
            plan.add_mismatch(path, FREED_STORAGE_MESSAGE)
            return target
        return make_copy_placeholder(target, saved)
    if not restore_in_place(matcher, target, saved, path):
        plan.add_mismatch(path, "is tied to another tensor here, and differs from it in the checkpoint")
    return target
