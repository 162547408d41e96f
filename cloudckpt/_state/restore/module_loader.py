"""Index a module's entries and hooks, call its `load_state_dict`, and validate what the hooks produce."""

import inspect
import logging
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from cloudckpt._device import torch_compat
from cloudckpt._device.memory import can_cast, is_plain_tensor
from cloudckpt._device.shards import is_dtensor, shard_like
from cloudckpt._device.subclasses import get_memory_key, is_composite
from cloudckpt._errors import MismatchError
from cloudckpt._state.restore import mismatches
from cloudckpt._state.restore.plan import RestorePlan
from cloudckpt._state.stateful import make_key_unwrapper
from cloudckpt._state.values.key_path import KeyPath, format_key_path
from cloudckpt._state.values.traversal import build_state_dict, iter_tensors

_log = logging.getLogger("cloudckpt")

# These hooks, of FSDP and of activation checkpointing, only undo what their wrapper does to a state dict.
_WRAPPER_HOOK_PREFIX = "torch.distributed."
# This code only migrates the keys of older checkpoints, and changes no compatible value.
_MIGRATION_HOOK_PREFIX = "torch.nn."


class Submodule(NamedTuple):
    """One module of the tree, with the prefix of its keys."""

    module: nn.Module
    prefix: str  # in the root's state dict
    unwrapped_prefix: str  # in a checkpoint, which omits wrappers


class ModuleLayout:
    """Indexes a target module for a restore.

    A *key* belongs to the target's state dict. A *name* is the key without wrapper prefixes, as it is saved.
    """

    def __init__(self, root: nn.Module, saved: dict[Any, Any], is_selected: Callable[[str], bool]) -> None:
        self.root, self.unwrap_key = root, make_key_unwrapper(root)
        self.submodules = list(_iter_submodules(root, "", ""))
        self._submodule_by_prefix = {submodule.unwrapped_prefix: submodule for submodule in self.submodules}
        state = root.state_dict()
        keys = {self.unwrap_key(key): key for key in state}
        self.target_entries = {name: state[key] for name, key in keys.items()}
        self._wrapped_keys = {name: key for name, key in keys.items() if name != key}
        # What torch loads into. The state dict may leave some of it out, or hold copies.
        self.own_tensors = {
            submodule.unwrapped_prefix + name: tensor
            for submodule in self.submodules
            for name, tensor in torch_compat.get_own_tensors(submodule.module).items()
        }
        versions = getattr(state, "_metadata", {})
        self._versions = {self.unwrap_key(key): value for key, value in versions.items()}
        self._saved, self.is_selected = saved, is_selected
        self.missing_names = [name for name in self.target_entries if name not in saved and is_selected(name)]
        self._unexpected_names = [name for name in saved if name not in self.target_entries]
        self._value_prefixes, self._key_prefixes = self._find_hook_prefixes()

    def hook_may_change_value(self, name: str) -> bool:
        """Whether a module's own code sees this entry before it is loaded, and so may change or drop it."""
        return name.startswith(self._value_prefixes)

    def hook_may_change_keys(self, name: str) -> bool:
        """Whether a module's own code may accept this entry, though only one side has it."""
        return name.startswith(self._key_prefixes)

    def get_target_key(self, name: str) -> str:
        if name in self.target_entries:
            return self._wrapped_keys.get(name, name)
        submodule = self.find_submodule(name)
        return submodule.prefix + name.removeprefix(submodule.unwrapped_prefix)

    def find_submodule(self, name: str) -> Submodule:
        """The innermost module that contains the entry `name`."""
        prefix = name
        while prefix not in self._submodule_by_prefix:
            prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
        return self._submodule_by_prefix[prefix]

    def get_entry_device(self, name: str) -> torch.device:
        """Return the device for an entry without a target tensor: that of the nearest module's tensors."""
        modules = self.find_submodule(name).module, self.root
        tensors = (tensor for module in modules for tensor in chain(module.parameters(), module.buffers()))
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    def find_tied_names(self, names: Collection[str], candidates: Container[str]) -> dict[str, str]:
        """Map each of `names` whose tensor is tied to that of one of `candidates` to that candidate."""
        entries = (self.target_entries | self.own_tensors).items() if names else ()
        memory = {name: get_memory_key(value) for name, value in entries if isinstance(value, torch.Tensor)}
        name_by_memory = {key: name for name, key in memory.items() if name in candidates}
        return {name: name_by_memory[memory[name]] for name in names if memory.get(name) in name_by_memory}

    def get_unsaved_names(self) -> set[str]:
        """The tensors that the module leaves out of its state dict, as it may do with frozen weights."""
        if any(name not in self.own_tensors for name in self.missing_names):
            return set()  # one of them may be what it saves under a name that the checkpoint lacks
        return self.own_tensors.keys() - self.target_entries.keys()

    @cached_property
    def converted_dtypes(self) -> set[torch.dtype]:
        """The dtypes of the copies in the state dict. A module that saves in them expects them back."""
        own = set(map(get_memory_key, self.own_tensors.values()))
        return {t.dtype for t in iter_tensors(self.target_entries) if get_memory_key(t) not in own}

    def build_metadata(self) -> dict[str, Any] | None:
        """The saved versions of the modules, under their target paths. A new module has its own."""
        saved: dict[str, Any] | None = getattr(self._saved, "_metadata", None)
        if saved is None:
            return None
        versions = self._versions | saved
        names = {path: self.unwrap_key(path) for path, _ in self.root.named_modules(remove_duplicate=False)}
        return saved | {path: versions[name] for path, name in names.items() if name in versions}

    def _find_hook_prefixes(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """A module's load code reaches every entry below it, and no other."""
        if torch_compat.overrides_method(self.root, "load_state_dict"):
            return ("",), ("",)
        values, keys = [], []
        for module, _, prefix in self.submodules:
            pre_hooks, post_hooks = torch_compat.get_load_hook_origins(module)
            own_pre_hooks = [origin for origin in pre_hooks if not origin.startswith(_WRAPPER_HOOK_PREFIX)]
            has_post_hook = any(not origin.startswith(_WRAPPER_HOOK_PREFIX) for origin in post_hooks)
            if any(not origin.startswith(_MIGRATION_HOOK_PREFIX) for origin in own_pre_hooks):
                values.append(prefix)
            elif has_post_hook or (own_pre_hooks and self._may_need_migration(prefix)):
                keys.append(prefix)
        return tuple(values), tuple(values + keys)

    def _may_need_migration(self, prefix: str) -> bool:
        """Whether the module's entries were saved under other names, or by another version of its class."""
        missing = any(name.startswith(prefix) for name in self.missing_names)
        extra = any(name.startswith(prefix) for name in self._unexpected_names)
        if missing == extra:
            return missing
        path, saved_versions = prefix.removesuffix("."), getattr(self._saved, "_metadata", {})
        was_saved = any(name.startswith(prefix) for name in self._saved)
        return was_saved and saved_versions.get(path) != self._versions.get(path)


def _iter_submodules(module: nn.Module, prefix: str, unwrapped_prefix: str) -> Iterator[Submodule]:
    yield Submodule(module, prefix, unwrapped_prefix)
    wrapped = torch_compat.get_wrapped_child_name(module)
    for name, child in torch_compat.get_submodules(module).items():
        if child is not None:
            key_segment = "" if name in torch_compat.HIDDEN_WRAPPER_NAMES else f"{name}."
            name_segment = "" if name == wrapped else f"{name}."
            yield from _iter_submodules(child, prefix + key_segment, unwrapped_prefix + name_segment)


class ModuleLoader:
    """One call of `load_state_dict`, during which temporary hooks run after those of the modules."""

    def __init__(self, plan: RestorePlan, layout: ModuleLayout, path: KeyPath) -> None:
        self._plan, self._layout, self._path = plan, layout, path
        self._unset_buffers: set[str] = set()
        self.resized_buffers: set[str] = set()  # the saved tensors will replace these
        self._loaded_in_place: set[str] = set()
        self._errors: list[str] = []  # torch's own list, once it has begun to load
        self._skipped_messages: list[str] = []
        self._accepts_strict = "strict" in inspect.signature(layout.root.load_state_dict).parameters

    def accept_unset_buffer(self, name: str) -> bool:
        """Whether the name is that of a buffer that is still None. If so, it will get the saved tensor."""
        module, _, prefix = self._layout.find_submodule(name)
        if accepted := name.removeprefix(prefix) in torch_compat.get_unset_buffers(module):
            self._unset_buffers.add(name)
        return accepted

    def load_entries(self, entries: dict[str, Any], metadata: dict[str, Any] | None) -> None:
        layout = self._layout
        for name in self.resized_buffers:
            module, _, prefix = layout.find_submodule(name)
            setattr(module, name.removeprefix(prefix), torch.empty_like(entries[name]))
        state = {}
        for name, value in entries.items():
            # A subclass that was read in place is not copied onto itself, which it might reject or round.
            is_own_subclass = is_composite(value) and value is layout.own_tensors.get(name)
            if is_own_subclass and not layout.hook_may_change_keys(name):
                self._loaded_in_place.add(name)
            else:
                state[layout.get_target_key(name)] = value
        options = {"strict": False} if self._accepts_strict and not self._plan.strict else {}
        hooked = [sub for sub in layout.submodules if layout.hook_may_change_value(sub.unwrapped_prefix)]
        hooked += map(layout.find_submodule, self._unset_buffers)
        plain = (value for value in layout.target_entries.values() if type(value) is torch.Tensor)
        with (
            torch_compat.add_load_pre_hook(layout.root, self._capture_error_list),
            nn.Module.register_load_state_dict_post_hook(layout.root, self._filter_incompatible_keys),
            torch.inference_mode(any(map(torch.is_inference, plain))),
            torch.no_grad(),
            ExitStack() as stack,
        ):
            for submodule in {id(submodule.module): submodule for submodule in hooked}.values():
                hook = partial(self._prepare_entries, submodule)
                stack.enter_context(torch_compat.add_load_pre_hook(submodule.module, hook))
            try:
                result = layout.root.load_state_dict(build_state_dict(state, metadata), **options)
            except RuntimeError as error:
                raise MismatchError(
                    f"{format_key_path(self._path)} rejected its saved state. {str(error).strip()}\n"
                    "A module with custom load code is validated only while it loads, so the state is "
                    "partly restored. Build it as it was when saved, leave it out with only=, or pass "
                    "strict=False to restore what fits."
                ) from error
        if options:
            # An override may have loaded only a child, so that `_filter_incompatible_keys` never ran.
            self._record_skipped_keys(result)
        if self._skipped_messages:
            report = "".join(f"\n  {line}" for line in dict.fromkeys(self._skipped_messages))
            _log.warning("Restored what fits of %s. Left out:%s", format_key_path(self._path), report)

    def _capture_error_list(self, *arguments: Any) -> None:
        self._errors = arguments[-1]

    def _prepare_entries(
        self, submodule: Submodule, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
    ) -> None:
        """Runs just before torch copies the entries of one module."""
        for attribute in torch_compat.get_unset_buffers(submodule.module):
            if isinstance(value := state.get(prefix + attribute), torch.Tensor):
                setattr(submodule.module, attribute, value)
        for attribute, own_tensor in torch_compat.get_own_tensors(submodule.module).items():
            key, name = prefix + attribute, submodule.unwrapped_prefix + attribute
            value = state.get(key)
            if not isinstance(value, torch.Tensor) or not self._layout.hook_may_change_value(name):
                continue
            if is_dtensor(own_tensor) and is_plain_tensor(value) and value.shape == own_tensor.shape:
                state[key] = shard_like(own_tensor, value)  # it was renamed or resized, so it was read whole
            is_copied = not metadata.get("assign_to_params_buffers")
            if is_copied and (mismatch := self._find_mismatch(name, own_tensor, value)):
                errors = rest[-1] if self._plan.strict else self._skipped_messages
                errors.append(f"{format_key_path((*self._path, name))} {mismatch}")
                state[key] = own_tensor

    def _find_mismatch(self, name: str, own_tensor: torch.Tensor, value: torch.Tensor) -> str | None:
        """torch would silently cast any dtype, and load nothing into a tensor without memory."""
        if own_tensor.is_meta and not value.is_meta:
            return mismatches.META_DEVICE_MESSAGE
        if mismatches.is_storage_freed(own_tensor):
            return mismatches.FREED_STORAGE_MESSAGE
        same_dtype = value.dtype == own_tensor.dtype or value.dtype in self._layout.converted_dtypes
        if is_lazy(own_tensor) or (same_dtype and value.shape == own_tensor.shape):
            return None
        mismatch = mismatches.format_tensor_mismatch(own_tensor, value.dtype, value.shape)
        if value.shape != own_tensor.shape:
            # A strict load leaves this to torch, whose error an override may look for. torch also takes a
            # vector of one element for a scalar, as its first releases saved them.
            return None if self._plan.strict or (own_tensor.shape, value.shape) == ((), (1,)) else mismatch
        if not can_cast(value.dtype, own_tensor.dtype):
            return mismatch
        return self._plan.request_cast((*self._path, name), mismatch, value.dtype, own_tensor.dtype)

    def _filter_incompatible_keys(self, _: nn.Module, keys: Any) -> None:
        """Runs as the last hook, before torch raises an error for the lists in `keys`."""
        layout = self._layout
        missing = {layout.unwrap_key(key): key for key in keys.missing_keys}
        allowed = layout.get_unsaved_names() | self._loaded_in_place
        allowed.update(layout.find_tied_names(missing, layout.own_tensors.keys() - missing.keys()))
        allowed |= {name for name in missing if not layout.is_selected(name)}
        keys.missing_keys[:] = [key for name, key in missing.items() if name not in allowed]
        if not self._plan.strict:
            self._skipped_messages += self._errors
            self._errors.clear()
            self._record_skipped_keys(keys)
            if not self._accepts_strict:
                keys.missing_keys.clear()
                keys.unexpected_keys.clear()

    def _record_skipped_keys(self, keys: Any) -> None:
        texts = {"missing_keys": "is not in the checkpoint", "unexpected_keys": "is only in the checkpoint"}
        for kind, text in texts.items():
            names = map(self._layout.unwrap_key, getattr(keys, kind, ()))
            self._skipped_messages += [f"{format_key_path((*self._path, name))} {text}" for name in names]
