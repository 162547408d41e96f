"""The traversal that matches a decoded tree to the user's state, and fills a `RestorePlan`."""

from collections import defaultdict, deque
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch

from cloudckpt._state import containers
from cloudckpt._state.containers import contains_target, is_stateful
from cloudckpt._state.encode import Encoder
from cloudckpt._state.handlers.base import MatchContext, Setter
from cloudckpt._state.handlers.registry import find_in_place_handler
from cloudckpt._state.optimizers import is_optimizer_state
from cloudckpt._state.restore.optim.matcher import match_owned_state
from cloudckpt._state.restore.plan import RestorePlan
from cloudckpt._state.values.adapters.base import RecordComponents, TypeAdapter
from cloudckpt._state.values.adapters.registry import get_type_adapter
from cloudckpt._state.values.collector import TensorCollector
from cloudckpt._state.values.key_path import KeyPath
from cloudckpt._state.values.placeholders import Placeholder, SavedObject, SavedSelection, unwrap_object
from cloudckpt._state.values.traversal import (
    IMMUTABLE_TYPES,
    MAPPING_TYPES,
    AttributeKey,
    contains_match,
    contains_object,
    get_children,
    get_items_dict,
    is_container,
    iter_branches,
    iter_tensors,
    needs_target,
    pair_children,
    replace_children,
)


class Matcher(MatchContext):
    """Traverses containers and records, and dispatches each in-place target to its handler.

    If a module shares memory with another value, the module's saved values take precedence. So modules are
    matched first, and everything else that binds memory is deferred.
    """

    def __init__(self, plan: RestorePlan, is_imported: bool) -> None:
        super().__init__(plan, is_imported)
        self._deferred: list[Callable[[], None]] | None = []
        self._overwritten: dict[int, object] = dict(plan.views)  # a view is restored through its base
        self._containers: dict[int, tuple[Any, Any]] = {}  # by id: each target, with its first saved value

    def match_top_level(self, state: MutableMapping[Any, Any], saved: dict[Any, Any], is_full: bool) -> None:
        keys = list(state) if is_full else [key for key in saved if key in state]
        if type(saved) is SavedSelection:
            keys += [key for key in state if key not in saved and saved.is_selected(key)]
        self._match_dict(state, keys, saved, (), add_all=not is_full)
        deferred, self._deferred = self._deferred, None
        for match in deferred or ():
            match()

    def match(self, target: Any, saved: Any, path: KeyPath, assign: Setter) -> None:
        if saved is target:  # a field that the checkpoint lacks, or a singleton such as None
            return
        if type(saved) is SavedSelection and not saved:  # only other ranks have the selected items
            return
        if handler := find_in_place_handler(target):
            handler.match(target, saved, self, path, assign)
        elif type(saved) is SavedSelection:
            self.defer_match(self._match_selection, target, saved, path, assign)
        elif contains_target(target):
            self._match_container(target, unwrap_object(saved), path, assign)
        else:
            self._match_plain(target, saved, path, assign)

    def match_object_state(self, target: Any, saved: Any, path: KeyPath) -> Any:
        """An object inside the state of another is restored in place, and passed to its owner as it is."""
        if saved is target:
            return saved
        if type(saved) is SavedSelection:
            return self._overlay_selection(target, saved, path)
        handler = find_in_place_handler(target)
        if handler and (matched := handler.match_in_object(target, saved, self, path)) is not NotImplemented:
            return matched
        if type(saved) is SavedObject and saved.is_state_dict and not is_stateful(target):
            state = match_owned_state(self.plan, saved, path, self.match_object_state)
            return self.match_object_state(target, saved.state, path) if state is None else state
        if type(saved) is SavedObject:
            mismatch = "is an object in the checkpoint and none here; create it before restoring"
            self.plan.add_mismatch(path, mismatch)
        elif needs_target(saved) or contains_target(target):
            matched = {
                key: self.match_object_state(target_child, child, (*path, key))
                for key, child, target_child in pair_children(get_children(saved), target)
            }
            return replace_children(saved, matched)
        return saved

    def defer_match(self, match: Callable[..., None], *arguments: Any) -> None:
        if self._deferred is None:
            match(*arguments)
        else:
            self._deferred.append(partial(match, *arguments))

    def create_encoder(self) -> Encoder:
        return Encoder(TensorCollector(0, 1), {})

    def match_immediately(self, target: Any, saved: Any, path: KeyPath, assign: Setter) -> None:
        deferred, self._deferred = self._deferred, None
        self.match(target, saved, path, assign)
        self._deferred = deferred

    def _add_assignment(self, path: KeyPath, target: Any, assign: Setter, build: Callable[[], Any]) -> None:
        """Plan to replace `target` with `build()`. It is deferred, to follow the children's load actions."""
        self.defer_match(
            self.plan.add_load_action, path, None, lambda _: _assign_if_new(assign, target, build())
        )

    def _add_type_mismatch(self, target: Any, path: KeyPath) -> None:
        name = type(target).__name__
        self.plan.add_mismatch(path, f"is a {name} here and something else in the checkpoint")

    def _is_replaceable(self, target: Any, saved: Any, path: KeyPath) -> bool:
        """Whether training made `saved` out of `target`, and a restore can build it without any target."""
        if (
            not self.plan.is_changed_by_training(path[0])
            or contains_object(saved)
            or is_optimizer_state(saved)
        ):
            return False
        return not contains_match(target, _must_keep_identity)

    def _match_plain(self, target: Any, saved: Any, path: KeyPath, assign: Setter) -> None:
        self.defer_match(self._bind_arrays, target, saved)
        overwrite = partial(containers.overwrite_plain_value, target, overwritten=self._overwritten)
        self.plan.add_load_action(path, saved, lambda value: _assign_if_new(assign, target, overwrite(value)))

    def _bind_arrays(self, target: Any, saved: Any) -> None:
        """Read directly into the compatible NumPy arrays in `target`, if it is or nests mappings."""
        if type(target) is type(saved) and isinstance(target, MAPPING_TYPES):
            for _, child, target_child in pair_children(iter_branches(saved), target):
                self._bind_arrays(target_child, child)
        is_array = type(target) is np.ndarray and type(saved) is Placeholder and saved.tag == "ndarray"
        if (
            is_array
            and id(target) not in self.plan.views
            and self.plan.destinations.bind_array(saved, target)
        ):
            # No other reference to the same array may overwrite it.
            self._overwritten[id(target)], saved.build = target, lambda _: target

    def _match_container(self, target: Any, saved: Any, path: KeyPath, assign: Setter) -> None:
        """Match a container or a record that holds tensors or objects."""
        _, first_saved = self._containers.setdefault(id(target), (target, saved))
        stored = self.plan.destinations.stored_tensors
        if first_saved is not saved and containers.saved_values_differ(first_saved, saved, stored):
            # The target is aliased, as after `best = current`, and the two saved values have diverged.
            target = containers.copy_containers(target)
            self.plan.add_load_action(path, None, lambda _: assign(target))
        adapter = get_type_adapter(type(target))
        is_resized = (
            type(target) in (list, tuple, deque) and type(saved) is type(target) and len(saved) != len(target)
        )
        if (is_resized or not (adapter or is_container(saved))) and self._is_replaceable(target, saved, path):
            self.plan.destinations.request_allocations(saved, next(iter_tensors(target), None))
            self._match_plain(target, saved, path, assign)
            return
        if adapter and (type(saved) is type(target) or not isinstance(target, dict)):
            self._match_record(adapter, target, saved, path, assign)
            return
        items: Any = get_items_dict(target)
        if items is not None and (saved_items := get_items_dict(saved)) is not None:
            self._match_dict(items, list(items), saved_items, path, add_all=isinstance(saved, defaultdict))
        elif isinstance(target, list | tuple | deque) and isinstance(saved, list | tuple | deque):
            if len(target) != len(saved):
                mismatch = f"has {len(target)} items here and {len(saved)} in the checkpoint"
                self.plan.add_mismatch(path, mismatch)
            items = dict(enumerate(target)) if isinstance(target, tuple) else target
            for index, (item, value) in enumerate(zip(target, saved, strict=False)):
                self.match(item, value, (*path, index), partial(items.__setitem__, index))
        else:
            self._add_type_mismatch(target, path)
            return
        if type(target) in IMMUTABLE_TYPES:  # `items` is a copy
            self._add_assignment(path, target, assign, partial(containers.replace_items, target, items))

    def _match_record(
        self, adapter: TypeAdapter, target: Any, saved: Any, path: KeyPath, assign: Setter
    ) -> None:
        """Match the record's components like other containers, and then put them back into it."""
        components = list(adapter.decompose(target))
        if type(saved) is type(target):
            saved_components = list(adapter.decompose(saved))
        elif type(saved) is dict and type(components[0]) is dict and set(saved) <= set(components[0]):
            saved_components = [saved]  # the script kept these in a dict when it saved them
        elif contains_match(target, is_stateful):
            self._add_type_mismatch(target, path)
            return
        else:
            self._match_plain(target, saved, path, assign)
            return
        for index, component in enumerate(saved_components):
            self.match(components[index], component, path, partial(components.__setitem__, index))
        self._add_assignment(
            path, target, assign, lambda: adapter.update_container(target, RecordComponents(*components))
        )

    def _match_dict(
        self, target: MutableMapping[Any, Any], keys: list[Any], saved: Any, path: KeyPath, add_all: bool
    ) -> None:
        """A key that only the checkpoint has is added if it holds plain data, or always with `add_all`."""
        for key in keys:
            if key in saved:
                self.match(target[key], saved[key], (*path, key), partial(target.__setitem__, key))
            # The structure has the plain values only at the top level, so the user may have added another.
            elif (not path or contains_target(target[key])) and self._is_replaceable(
                target[key], None, (*path, key)
            ):
                self.plan.add_load_action((*path, key), None, partial(target.pop, key))
            elif path or not self.plan.is_new_key(key) or contains_match(target[key], _is_trainable):
                self.plan.add_mismatch((*path, key), "is not in the checkpoint")
        for key, value in saved.items():
            if key in target:
                continue
            if add_all or not needs_target(value):
                self.plan.add_load_action((*path, key), value, partial(target.__setitem__, key))
            elif self._is_replaceable(None, value, (*path, key)):
                self.plan.added_values.append(((*path, key), value))
                self.plan.add_load_action((*path, key), value, partial(target.__setitem__, key))
            else:
                self.plan.add_mismatch((*path, key), "is only in the checkpoint")

    def _match_selection(self, target: Any, saved: SavedSelection, path: KeyPath, assign: Setter) -> None:
        """Match the selected items of a container or a record. The others keep their current values."""
        adapter = get_type_adapter(type(target))
        if adapter and adapter.is_opaque:
            data, attributes = adapter.decompose(target)

            def update_record(data: Any) -> None:
                new = adapter.build(type(target), RecordComponents(data, attributes), target)
                assign(adapter.update_opaque(target, new))

            self.plan.add_load_action(path, self._overlay_selection(data, saved, path), update_record)
        elif adapter or is_container(target):
            self._match_selected_items(target, saved, path, assign)
        elif target is None:
            self.plan.add_load_action(path, saved, assign)
        else:
            self._add_type_mismatch(target, path)

    def _overlay_selection(self, current: Any, saved: SavedSelection, path: KeyPath) -> Placeholder:
        """Return a placeholder for an object's `current` state, with the selected items restored into it."""
        result = [containers.copy_containers(current)]  # the object may clear its containers before it loads
        self.match_immediately(result[0], saved, path, partial(result.__setitem__, 0))
        return Placeholder("constant", (), lambda: result[0])

    def _match_selected_items(self, target: Any, saved: Any, path: KeyPath, assign: Setter) -> None:
        items = dict(get_children(target))
        keys = {key.name: key for key in items if type(key) is AttributeKey}
        keys |= {key: key for key in items if type(key) is not AttributeKey}
        for name, key in keys.items():
            if name in saved:
                set_item = partial(items.__setitem__, key)
                self.match_immediately(items[key], saved[name], (*path, name), set_item)
            elif saved.is_selected(name) and contains_target(items[key]):
                self.plan.add_mismatch((*path, name), "is not in the checkpoint")
        add_all = isinstance(target, defaultdict) or not contains_target(target)
        for name in [name for name in saved if name not in keys]:
            if get_items_dict(target) is not None and (add_all or not needs_target(saved[name])):
                self.plan.add_load_action((*path, name), saved[name], partial(items.__setitem__, name))
            else:
                self.plan.add_mismatch((*path, name), "is only in the checkpoint")
        self.plan.add_load_action(path, None, lambda _: assign(replace_children(target, items)))


def _must_keep_identity(value: Any) -> bool:
    """Whether `value` is a target that the script or an optimizer references, unlike a plain tensor."""
    return type(value) is not torch.Tensor and find_in_place_handler(value) is not None


def _is_trainable(value: Any) -> bool:
    return isinstance(value, np.ndarray) or find_in_place_handler(value) is not None


def _assign_if_new(assign: Setter, target: Any, value: Any) -> None:
    if value is not target:
        assign(value)
