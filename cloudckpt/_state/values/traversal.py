"""Traverse user values and decoded values through records and containers, skipping plain data in bulk."""

import argparse
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, compress
from types import SimpleNamespace
from typing import Any, cast

import torch

from cloudckpt._errors import MismatchError
from cloudckpt._format.nodes import JSON_SCALAR_TYPES, raise_as_corruption
from cloudckpt._state.values.adapters.base import FROZENDICT, RecordComponents
from cloudckpt._state.values.adapters.registry import get_type_adapter
from cloudckpt._state.values.numpy_data import NUMBER_DESCRIPTIONS
from cloudckpt._state.values.placeholders import (
    TENSOR_TAGS,
    Placeholder,
    SavedObject,
    SavedRecord,
    SavedSelection,
)

LEAF_TYPES: frozenset[type] = JSON_SCALAR_TYPES | {complex, bytes, *NUMBER_DESCRIPTIONS}
MAPPING_TYPES: tuple[type[Any], ...] = (dict, *FROZENDICT)
KEYED_TYPES: tuple[type[Any], ...] = (*MAPPING_TYPES, set, frozenset)  # iterating one gives its keys
IMMUTABLE_TYPES: frozenset[type] = frozenset([tuple, *FROZENDICT])  # containers that are rebuilt, not filled
_SEQUENCE_TYPES: frozenset[type] = frozenset([list, tuple, deque])
_NAMESPACE_TYPES: frozenset[type] = frozenset([argparse.Namespace, SimpleNamespace])
_CONTAINER_TYPES = _SEQUENCE_TYPES | _NAMESPACE_TYPES | IMMUTABLE_TYPES
# Only exact classes are plain, since a subclass may be a record or have a state dict.
PLAIN_CONTAINER_TYPES: frozenset[type] = frozenset([list, tuple, deque, set, frozenset, dict])
_MAX_PLAIN_DEPTH = 4  # how deep `are_plain` looks. The limit also ends a cycle
_DEDUPLICATION_LENGTH = 8  # the mean length above which deduplicating the containers is worth its cost


def are_plain(values: Collection[Any], without_dicts: bool = False) -> bool:
    """Whether these are only numbers, strings and built-in containers of such. No Python code runs per item.

    The answer is also False for plain data that is nested too deep, so False is inconclusive.
    """
    for _ in range(_MAX_PLAIN_DEPTH):
        classes = set(map(type, values))
        if classes <= LEAF_TYPES:
            return True
        containers = classes - LEAF_TYPES
        if not containers <= PLAIN_CONTAINER_TYPES or (without_dicts and dict in containers):
            break
        values = _filter_by_type(containers, classes, values)
        if sum(map(len, values)) > _DEDUPLICATION_LENGTH * len(values):  # many may be the same long list
            values = dict(zip(map(id, values), values, strict=True)).values()
        dicts = _filter_by_type({dict}, containers, values) if dict in containers else ()
        values = [*chain.from_iterable(values), *chain.from_iterable(map(dict.values, dicts))]
    return False


def _filter_by_type(selected: set[type], present: set[type], values: Collection[Any]) -> Collection[Any]:
    """Return the `values` of the `selected` classes. `present` has the classes of all of them."""
    is_selected = map(selected.__contains__, map(type, values))
    return values if selected == present else list(compress(values, is_selected))


def omit_plain_data(state: Mapping[Any, Any], depth: int = 0) -> dict[Any, Any]:
    """Copy `state` and its nested dicts, with None in place of each container of plain data.

    A search for tensors, objects or classes finds the same in the copy, and need not scan that data again.
    """
    result = dict(state)
    for key, value in state.items():
        if (cls := type(value)) in PLAIN_CONTAINER_TYPES:
            if are_plain(value) and (cls is not dict or are_plain(value.values())):
                result[key] = None
            elif cls is dict and depth < _MAX_PLAIN_DEPTH:
                result[key] = omit_plain_data(value, depth + 1)
    return result


@dataclass(frozen=True)
class AttributeKey:
    """The key of a record's attribute among its children, which no key of its data can equal."""

    name: str

    def __repr__(self) -> str:
        return repr(self.name)

    def __str__(self) -> str:
        return self.name


def is_container(value: Any) -> bool:
    """Whether `value` is a built-in container with children. A state may hold any subclass of dict."""
    return type(value) in _CONTAINER_TYPES or isinstance(value, dict)


def get_items_dict(value: Any) -> dict[Any, Any] | None:
    """Return the dict that holds the items of a mapping or a namespace. If immutable, a copy."""
    if isinstance(value, dict):
        return value
    if type(value) in _NAMESPACE_TYPES:
        return cast("dict[Any, Any]", vars(value))
    return dict(value) if type(value) in FROZENDICT else None


def get_children(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return the children of a container or a record, each with its key or index. Other values have none."""
    cls = type(value)
    if adapter := get_type_adapter(cls):
        return () if adapter.is_opaque else _get_record_children(*adapter.decompose(value))
    if cls in _SEQUENCE_TYPES:
        return enumerate(value)
    if (items := get_items_dict(value)) is not None:
        return items.items()
    if cls is SavedRecord:
        return _get_record_children(value.data, value.attributes)
    return [("state", value.state)] if cls is SavedObject else ()


def _get_record_children(data: Any, attributes: dict[str, Any]) -> list[tuple[Any, Any]]:
    children = get_children(data) if is_container(data) else [("data", data)]
    return [*children, *((AttributeKey(name), item) for name, item in attributes.items())]


def pair_children(
    children: Iterable[tuple[Any, Any]], other: Any, default: Any = None
) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each key and child of one value, with the child of `other` that has this key, or `default`.

    This is how the stages of a restore pair saved values with their targets.
    """
    by_key = other if type(other) is dict else None
    for key, child in children:
        if by_key is None:  # not before the loop, since a long container usually has nothing to pair
            by_key = dict(get_children(other))
        yield key, child, by_key.get(key, default)


def iter_branches(value: Any, every_dict: bool = False) -> Iterable[tuple[Any, Any]]:
    """The children that a search for tensors, objects or records must visit.

    Numbers and strings are left out, and a container of plain data, such as a list of a million pairs, has no
    branches at all. With `every_dict` no dict counts as plain, for a search that tests the dicts themselves.
    """
    cls = type(value)
    if cls is Placeholder or cls in LEAF_TYPES:
        return ()
    is_dict = cls is dict or cls is OrderedDict
    may_be_plain = is_dict or cls in PLAIN_CONTAINER_TYPES
    if may_be_plain and are_plain(value.values() if is_dict else value, every_dict):
        return ()
    # Not a list: making so many pairs at once would trigger the garbage collector.
    pairs = value.items() if is_dict else get_children(value)
    return (pair for pair in pairs if type(pair[1]) not in LEAF_TYPES)


def contains_match(
    value: Any, predicate: Callable[[Any], object], keys: bool = False, every_dict: bool = False
) -> bool:
    """Whether `value` or a branch inside it satisfies `predicate`. `keys` adds keys and set members."""
    if predicate(value):
        return True
    if type(value) is Placeholder:
        return False
    has_keys = keys and isinstance(value, KEYED_TYPES) and not are_plain(value)
    if has_keys and contains_match(list(value), predicate, keys, every_dict):
        return True
    branches = iter_branches(value, every_dict)
    return any(contains_match(child, predicate, keys, every_dict) for _, child in branches)


def needs_target(saved: Any) -> bool:
    """Whether a saved value is or contains anything that is restored in place, such as a tensor."""
    if type(saved) is Placeholder:
        return saved.needs_target
    return type(saved) is SavedObject or any(needs_target(child) for _, child in iter_branches(saved))


def contains_object(saved: Any) -> bool:
    """Whether a saved value is or contains an object or a `Folder`, which only a target can restore."""
    if type(saved) is Placeholder:
        return saved.needs_target and saved.tag not in TENSOR_TAGS
    return type(saved) is SavedObject or any(contains_object(child) for _, child in iter_branches(saved))


def iter_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    for _, child in iter_branches(value):
        yield from iter_tensors(child)


def set_children(value: Any, children: dict[Any, Any]) -> Any:
    """The inverse of `get_children`. Return `value` with exactly these `children`, or a copy if immutable."""
    cls = type(value)
    if adapter := get_type_adapter(cls):
        return adapter.update_container(value, _build_components(adapter.decompose(value).data, children))
    if cls in IMMUTABLE_TYPES:
        return cls(children.values() if cls is tuple else children)
    if cls is SavedRecord:
        value.data, value.attributes = _build_components(value.data, children)
    elif cls in _SEQUENCE_TYPES:
        value.clear()
        value.extend(children.values())
    elif (items := get_items_dict(value)) is not None:
        items.clear()
        items.update(children)
    return value


def _build_components(data: Any, children: dict[Any, Any]) -> RecordComponents:
    items = {key: child for key, child in children.items() if type(key) is not AttributeKey}
    attributes = {key.name: child for key, child in children.items() if type(key) is AttributeKey}
    return RecordComponents(set_children(data, items) if is_container(data) else items["data"], attributes)


def replace_children(value: Any, new: dict[Any, Any]) -> Any:
    """Like `set_children`, and the children that `new` lacks are kept."""
    return set_children(value, dict(get_children(value)) | new) if new else value


def build_state_dict(items: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> "OrderedDict[str, Any]":
    """Modules read their version from the state dict's `_metadata` attribute when they load it."""
    state = OrderedDict(items)
    if metadata is not None:
        state._metadata = metadata  # type: ignore[attr-defined]
    return state


def find_placeholders(value: Any) -> list[Placeholder]:
    if type(value) is Placeholder:
        return [value]
    found: list[Placeholder] = []
    for _, child in iter_branches(value):
        found += (child,) if type(child) is Placeholder else find_placeholders(child)
    if type(value) in (OrderedDict, SavedSelection):
        found += find_placeholders(vars(value))  # a state dict's metadata
    return found


def resolve_placeholders(value: Any, get_tensor: Callable[[str], Any]) -> Any:
    """Replace each placeholder with its value. `get_tensor` returns the fetched tensor of a name."""
    cls = type(value)
    if cls is Placeholder:
        tensors = list(map(get_tensor, value.names))
        try:
            return value.build(*tensors)
        except Exception:
            with raise_as_corruption():  # not around the call, where it would cost more than most builds
                raise
    if cls is SavedObject:
        return resolve_placeholders(value.state, get_tensor)
    if cls is SavedSelection:
        items = build_state_dict(value, value._metadata) if hasattr(value, "_metadata") else dict(value)
        return resolve_placeholders(items, get_tensor)
    if cls is SavedRecord:
        return _resolve_record(value, get_tensor)
    if cls is OrderedDict:
        resolve_placeholders(vars(value), get_tensor)  # a state dict's metadata
    changed = {
        key: new
        for key, old in iter_branches(value)
        if (new := resolve_placeholders(old, get_tensor)) is not old
    }
    return replace_children(value, changed)


def _resolve_record(record: SavedRecord, get_tensor: Callable[[str], Any]) -> Any:
    if record.build is None:
        return resolve_placeholders(record.to_plain(), get_tensor)
    components = [resolve_placeholders(item, get_tensor) for item in (record.data, record.attributes)]
    try:
        return record.build(*components)
    except Exception as error:
        raise MismatchError(
            f"A saved {record.name} cannot be rebuilt: {error!r}. Give cloudckpt.register a from_plain that "
            "takes what was saved."
        ) from error
