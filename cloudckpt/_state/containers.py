"""Distinguish plain data from values that are restored in place, and overwrite plain data."""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cloudckpt._format.manifest import StoredTensor
from cloudckpt._state.handlers.registry import SCALAR_TYPES, find_in_place_handler
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._state.values.adapters.base import UNSET, RecordComponents
from cloudckpt._state.values.adapters.registry import get_type_adapter
from cloudckpt._state.values.numpy_data import can_overwrite_array, get_array_bytes
from cloudckpt._state.values.placeholders import Placeholder, SavedObject
from cloudckpt._state.values.traversal import (
    IMMUTABLE_TYPES,
    LEAF_TYPES,
    contains_match,
    get_children,
    get_items_dict,
    is_container,
    iter_branches,
    pair_children,
    replace_children,
    set_children,
)


def is_stateful(value: Any) -> bool:
    return type(value) not in SCALAR_TYPES and get_state_accessor(value) is not None


def contains_target(value: Any) -> bool:
    """Whether `value` is or contains anything that must be restored in place."""
    return contains_match(value, find_in_place_handler)


def copy_containers(value: Any) -> Any:
    """Copy the containers in `value`, and share its tensors and objects."""
    if isinstance(value, set):
        return copy.copy(value)
    adapter = get_type_adapter(type(value))
    if is_stateful(value) or (adapter.is_opaque if adapter else not is_container(value)):
        return value
    new = adapter.build(type(value), adapter.decompose(value), value) if adapter else copy.copy(value)
    return set_children(new, {key: copy_containers(child) for key, child in get_children(value)})


def saved_values_differ(first: Any, second: Any, stored: Mapping[str, StoredTensor]) -> bool:
    """Whether two saved values differ in plain data or in a tensor. Objects are not compared."""
    if SavedObject in (type(first), type(second)):
        return False
    if type(first) is Placeholder and type(second) is Placeholder:
        first_data, second_data = ([stored[name] for name in value.names] for value in (first, second))
        return first.tag == second.tag and first_data != second_data
    left, right = dict(get_children(first)), dict(get_children(second))
    if left.keys() != right.keys():
        return True
    if not left:
        return not _values_equal(first, second)
    return any(saved_values_differ(item, right[key], stored) for key, item in left.items())


def overwrite_plain_value(target: Any, value: Any, overwritten: dict[int, object]) -> Any:
    """Return what replaces `target`. A container is filled in place, as the training code may reference it.

    `overwritten` holds the containers that were already filled. If one appears under a second key and the
    saved values differ, the second key gets a separate container.
    """
    if value is target:  # such as a field that the checkpoint lacks. Clearing it would lose its items
        return target
    cls = type(target)
    if cls is not type(value) or id(target) in overwritten:
        return target if _values_equal(target, value) else value
    result = target
    if (adapter := get_type_adapter(cls)) and adapter.is_opaque:
        result = adapter.update_opaque(target, value)
    elif adapter:
        pairs = zip(adapter.decompose(target), adapter.decompose(value), strict=True)
        components = RecordComponents(*(overwrite_plain_value(*pair, overwritten) for pair in pairs))
        result = adapter.update_container(target, components)
    elif (items := get_items_dict(target)) is not None:
        nested = (pair for pair in items.items() if type(pair[1]) not in LEAF_TYPES)
        result = replace_items(target, _overwrite_children(nested, get_items_dict(value), overwritten))
        if cls is defaultdict:
            target.default_factory = value.default_factory
        if cls is OrderedDict:
            vars(target).update(vars(value))  # a state dict's metadata
    elif cls in (list, tuple, bytearray) or (cls is deque and target.maxlen == value.maxlen):
        # Of a sequence's items, only records are kept, as the script may reference them.
        records = (pair for pair in iter_branches(target) if _contains_record(pair[1]))
        value = _overwrite_children(records, value, overwritten)
        if cls is tuple:
            return value
        target.clear()
        target.extend(value)
    elif cls is set:
        target.clear()
        target.update(value)
    elif cls is np.ndarray and can_overwrite_array(target, value):
        target[...] = value
    else:
        return value
    if result is target:
        overwritten[id(target)] = target
    return result


def _overwrite_children(children: Iterable[Any], value: Any, overwritten: dict[int, object]) -> Any:
    """Overwrite these `children` of a target from `value`, and return `value` with the results."""
    merged = {
        key: overwrite_plain_value(child, saved, overwritten)
        for key, child, saved in pair_children(children, value, UNSET)
        if saved is not UNSET
    }
    return replace_children(value, merged)


def replace_items(container: Any, items: dict[Any, Any]) -> Any:
    """Like `set_children`, but keep an immutable `container` that has these `items` already.

    The script may reference it.
    """
    if type(container) in IMMUTABLE_TYPES:
        current = dict(get_children(container))
        has_same_keys = type(container) is tuple or _values_equal(list(current), list(items))
        if has_same_keys and all(map(_is_same_item, current.values(), items.values())):
            return container
    return set_children(container, items)


def _is_same_item(first: Any, second: Any) -> bool:
    return first is second or (type(first) in SCALAR_TYPES and _values_equal(first, second))


def _contains_record(value: Any) -> bool:
    return contains_match(value, lambda item: get_type_adapter(type(item)))


def _values_equal(first: Any, second: Any) -> bool:
    """Whether two values are the same data. Unlike with `==`, NaN equals itself, and 1 is not 1.0 or True."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) in (float, complex):
        return bool(first == second != 0 or repr(first) == repr(second))  # the text tells NaN and -0.0
    if type(first) is np.ndarray or isinstance(first, np.generic):
        has_same_layout = (first.dtype, first.shape) == (second.dtype, second.shape)
        return has_same_layout and get_array_bytes(first) == get_array_bytes(second)
    # Compare a record's components. It may lack `==`, and a config's would resolve interpolations.
    if (adapter := get_type_adapter(type(first))) and adapter.kind not in ("code", "secret"):
        return all(map(_values_equal, adapter.decompose(first), adapter.decompose(second)))
    if is_container(first):
        left, right = dict(get_children(first)), dict(get_children(second))
        return list(left) == list(right) and all(map(_values_equal, left.values(), right.values()))
    try:
        return bool(first == second)
    except (ValueError, RuntimeError):  # the `==` of a tensor gives no single bool
        return False
