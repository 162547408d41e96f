"""Invert the flattening of `torch.distributed.checkpoint`, which drops empty dicts and stringifies keys."""

import re
from collections.abc import Callable
from typing import Any

from cloudckpt._state.values.key_path import KeyPath


def unflatten_entries(
    entries: list[tuple[KeyPath, Any]], as_dict: Callable[[dict[Any, Any]], Any], depth: int = 0
) -> Any:
    """Build the tree that has each value at its key path. `as_dict` converts each mapping."""
    if len(entries) == 1 and len(entries[0][0]) == depth:
        return entries[0][1]
    groups: dict[Any, list[tuple[KeyPath, Any]]] = {}
    for entry in entries:
        groups.setdefault(entry[0][depth], []).append(entry)
    children = {key: unflatten_entries(group, as_dict, depth + 1) for key, group in groups.items()}
    if children and all(type(key) is int for key in children):
        return [children.get(index, as_dict({})) for index in range(max(children) + 1)]
    # Convert numeric keys back to ints. An optimizer or a MultiStepLR would silently ignore the key "0".
    if depth and all(re.fullmatch(r"0|[1-9][0-9]*", key) for key in children):
        children = {int(key): child for key, child in children.items()}
    elif depth and list(children) == ["param_groups"]:
        children = {"state": as_dict({}), **children}
    return as_dict(children)
