"""A tree of the small plain values of a state, each with the text that a checkpoint stores for it."""

import copy
import random
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from cloudckpt._errors import UnsupportedValueError
from cloudckpt._format.nodes import JSON_SCALAR_TYPES
from cloudckpt._format.outline import format_node
from cloudckpt._state.containers import replace_items
from cloudckpt._state.markers import Folder, PerRank, RankLocal
from cloudckpt._state.optimizers import is_optimizer, is_optimizer_state
from cloudckpt._state.save.dry_run import DryRunEncoder, might_start_loading, revert_side_effects
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._state.values.adapters.base import RecordComponents
from cloudckpt._state.values.adapters.registry import get_type_adapter
from cloudckpt._state.values.traversal import LEAF_TYPES, AttributeKey, get_children, is_container

HASH_PREFIX = "#"
_EMPTY_CONTAINER_TEXT = HASH_PREFIX + xxh3_64_hexdigest(b"{}")
_MAX_NODES, _MAX_ITEMS = 4000, 500  # for one key of the state, and one container. Anything larger is data.
_MAX_DEPTH = 24
_DATA_KINDS = ("config", "custom")  # the opaque records whose data is traversed
_NON_SETTING_TYPES = (
    *(torch.Tensor, torch.nn.Module, np.ndarray, bytes, bytearray, PerRank, RankLocal, Folder, Iterator),
    *(torch.Generator, random.Random, np.random.Generator, np.random.RandomState),
)
# Only numbers are stored and logged as they are. Text may be a secret, so only its hash is stored.
_NUMERIC_PATTERN = re.compile(r"(?:[-+.,\d\[\]() e]|inf|nan|True|False|None){1,80}")


class Role(Enum):
    """What a node is a part of. Its descendants inherit `SCHEDULE`."""

    PLAIN = auto()
    SCHEDULE = auto()  # an optimizer's options or a scheduler's state
    GROUP_LIST = auto()  # an optimizer's `param_groups`
    GROUP = auto()
    SCHEDULER = auto()


@dataclass(slots=True, eq=False)
class SettingNode:
    """A leaf has `text`, and a container has `children`. A value that is not a setting has neither."""

    name: str  # the key path, as it is stored and logged
    value: Any
    role: Role = Role.PLAIN
    text: str | None = None
    content: Any = None  # a copy of a leaf, or the container that holds the children, such as a state dict
    children: dict[Any, "SettingNode"] | None = None
    content_type: type | None = None  # of a container
    is_released: bool = False  # `value` was dropped, so only the children or `content` can be applied

    def iter_nodes(self) -> Iterator["SettingNode"]:
        pending = [self]
        for node in pending:
            yield node
            pending += node.children.values() if node.children else ()

    def release_objects(self) -> None:
        """Drop each reference that leads to tensors or stateful objects, so that they can be freed."""
        children = list((self.children or {}).values())
        for child in children:
            child.release_objects()
        if any(child.is_released for child in children):
            self.content, self.is_released = None, True
        elif self.text is None and self.children is None:
            self.is_released = type(self.value) is not set  # pydantic lists its assigned fields in a set
        elif type(self.value) not in JSON_SCALAR_TYPES:
            self.is_released = get_state_accessor(self.value) is not None
        if self.is_released:
            self.value = None

    def contains_role(self, role: Role) -> bool:
        return any(node.role is role for node in self.iter_nodes())

    def get_texts(self) -> dict[str, str]:
        return {node.name: node.text for node in self.iter_nodes() if node.text is not None}


def take_snapshot(state: Mapping[Any, Any]) -> dict[Any, SettingNode]:
    """Return a node for each key of `state` that may hold settings. This calls each object's `state_dict`."""
    with revert_side_effects():
        return {
            key: _SnapshotBuilder().build_node(f"state[{_format_key(key)}]", value, Role.PLAIN, 0)
            for key, value in state.items()
            if not isinstance(value, torch.Tensor | torch.nn.Module)
        }


class _SnapshotBuilder:
    def __init__(self) -> None:
        self._node_count = 0

    def build_node(self, name: str, value: Any, role: Role, depth: int) -> SettingNode:
        node = SettingNode(name, value, role)
        if self._node_count >= _MAX_NODES or depth > _MAX_DEPTH:
            return node
        if role is Role.SCHEDULE and isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if type(value) in JSON_SCALAR_TYPES:
            self._set_leaf(node, value, repr(value))
        elif not isinstance(value, _NON_SETTING_TYPES):
            self._add_content(node, _get_content(value), depth)
        return node

    def _set_leaf(self, node: SettingNode, content: Any, text: str) -> None:
        self._node_count += 1
        is_numeric = _NUMERIC_PATTERN.fullmatch(text)
        node.text = text if is_numeric else HASH_PREFIX + xxh3_64_hexdigest(text.encode())
        node.content = content

    def _add_content(self, node: SettingNode, content: Any, depth: int) -> None:
        is_collection = is_container(content) or isinstance(content, set | frozenset)
        if content is None or (is_collection and hasattr(content, "__len__") and len(content) > _MAX_ITEMS):
            return
        if _is_leaf(content):
            encoder = DryRunEncoder({})
            encoder.code_reference_depth = 1  # a field may name a class or a function
            try:
                text = format_node(encoder.encode(content, (node.name,)))
            except UnsupportedValueError:  # the loop or the save rejects it
                return
            if not encoder.collector.tensors:  # the text would not show its data
                self._set_leaf(node, copy.copy(content) if is_collection else content, text)
            return
        self._node_count += 1
        items = dict(get_children(content))
        has_groups = is_optimizer(node.value) or is_optimizer_state(content)
        if {"last_epoch", "_last_lr"} <= items.keys():
            node.role = Role.SCHEDULER
        node.content, node.content_type, node.children = content, type(content), {}
        node.text = None if items else _EMPTY_CONTAINER_TEXT
        for key, item in items.items():
            name, role = f"{node.name}[{_format_key(key)}]", _get_child_role(node.role)
            if has_groups and key == "param_groups":
                role = Role.GROUP_LIST
            elif has_groups or _is_bookkeeping(key, node.role):
                node.children[key] = SettingNode(name, item)
                continue
            node.children[key] = self.build_node(name, item, role, depth + 1)


def _get_content(value: Any) -> Any:
    """Return what holds the settings of `value`, or None if it has none."""
    if is_optimizer(value):
        return {"param_groups": value.param_groups}
    if accessor := get_state_accessor(value):
        try:
            state = None if might_start_loading(value) else accessor.get_state()
        except Exception:  # many objects have no state dict until they have been used
            return None
        return copy.copy(state) if is_container(state) else None  # the object may clear its own as it loads
    adapter = get_type_adapter(type(value))
    if adapter and adapter.kind in _DATA_KINDS:
        try:
            data = adapter.decompose(value).data
        except Exception:  # the save reports it
            return None
        return data if is_container(data) else None
    return value


def has_separate_content(value: Any) -> bool:
    """Whether `value` is an object or a config, whose settings only `write_content` can change."""
    adapter = get_type_adapter(type(value))
    return get_state_accessor(value) is not None or (adapter is not None and adapter.kind in _DATA_KINDS)


def _is_leaf(content: Any) -> bool:
    if adapter := get_type_adapter(type(content)):
        return adapter.is_opaque
    if isinstance(content, list | tuple | deque):
        return all(type(item) in LEAF_TYPES for item in content)
    return not is_container(content)


def _get_child_role(role: Role) -> Role:
    return Role.PLAIN if role is Role.PLAIN else Role.GROUP if role is Role.GROUP_LIST else Role.SCHEDULE


def _is_bookkeeping(key: Any, role: Role) -> bool:
    if role is Role.GROUP:
        return key in ("params", "param_names")
    # `_last_lr` is only a scheduler's copy of the learning rate.
    return key.name.endswith("__") if type(key) is AttributeKey else type(key) is str and key == "_last_lr"


def _format_key(key: Any) -> str:
    if type(key) in JSON_SCALAR_TYPES:
        return repr(key)
    if type(key) is AttributeKey:
        return repr(f".{key.name}")
    try:
        return format_node(DryRunEncoder({}).encode_key(key, ()))
    except UnsupportedValueError:  # the loop or the save rejects it
        return type(key).__name__


def rebuild_value(node: SettingNode) -> Any:
    """Return the value as it was at the snapshot: the object itself if it is unchanged, or else a copy."""
    if node.children is None:
        is_mutable = isinstance(node.content, list | set | deque)
        return copy.copy(node.content) if is_mutable and node.content != node.value else node.value
    if node.content is not node.value:
        return node.value  # a config is detached from the state, and an object cannot be copied
    items = {key: rebuild_value(child) for key, child in node.children.items()}
    current = dict(get_children(node.value))
    if items.keys() == current.keys() and all(item is current[key] for key, item in items.items()):
        return node.value
    adapter = get_type_adapter(type(node.value))
    if adapter:
        return replace_items(
            adapter.build(type(node.value), adapter.decompose(node.value), node.value), items
        )
    return replace_items(copy.copy(node.value), items)


def write_children(node: SettingNode, items: dict[Any, Any]) -> Any:
    """Give the node's value exactly these `items`. Return it, or a new value if it is immutable."""
    return write_content(node, replace_items(node.content, items))


def write_content(node: SettingNode, content: Any) -> Any:
    """The inverse of `_get_content`."""
    value = node.value
    if is_optimizer(value):
        return value  # its groups were changed in place
    if accessor := get_state_accessor(value):
        accessor.set_state(content)
        return value
    adapter = get_type_adapter(type(value))
    if adapter is None or adapter.kind not in _DATA_KINDS:
        return content
    components = RecordComponents(content, adapter.decompose(value).attributes)
    value = adapter.update_opaque(value, adapter.build(type(value), components, value))
    if adapter.kind == "config":
        _delete_other_keys(value, content)
    return value


def _delete_other_keys(config: Any, data: Any) -> None:
    """Delete the keys that `data` lacks from an OmegaConf config. Its adapter keeps those of a struct."""
    if type(data) is dict:
        with sys.modules["omegaconf"].flag_override(config, ["readonly", "struct"], [False, False]):
            for key in [key for key in config if key not in data]:
                del config[key]
    for key, item in get_children(data):
        if type(item) in (dict, list):
            _delete_other_keys(config[key], item)
