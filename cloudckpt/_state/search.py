"""Search a user's state for objects."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from cloudckpt._device.torch_compat import get_submodules
from cloudckpt._state.markers import PerRank
from cloudckpt._state.optimizers import is_optimizer
from cloudckpt._state.references import get_attributes, iter_references
from cloudckpt._state.values.key_path import KeyPath
from cloudckpt._state.values.traversal import iter_branches

_MAX_DEPTH = 8
_MAX_ATTRIBUTE_DEPTH = 4
_MAX_ATTRIBUTE_LENGTH = 64  # a longer container in an attribute is data, such as a replay buffer


def iter_state_values(
    value: Any, path: KeyPath = (), per_rank: bool = True, every_dict: bool = False, tensors: bool = True
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield `value` and the objects in its containers, with their paths. No `state_dict` is called.

    Unless `per_rank` is set, the contents of a `PerRank` are omitted. `every_dict` adds dicts of plain data.
    Unless `tensors` is set, instances of exactly `torch.Tensor` are skipped.
    """
    if per_rank and isinstance(value, PerRank):
        value = value.value
    yield path, value
    if len(path) < _MAX_DEPTH:
        is_root = not path and isinstance(value, Mapping)
        for key, child in value.items() if is_root else iter_branches(value, every_dict):
            if type(child) is not torch.Tensor:
                yield from iter_state_values(child, (*path, key), per_rank, every_dict, tensors)
            elif tensors:  # no recursive call, since a state may hold many tensors
                yield (*path, key), child


def find_optimizers(state: Mapping[Any, Any]) -> list[tuple[KeyPath, Any]]:
    return [item for item in iter_state_values(state, tensors=False) if is_optimizer(item[1])]


def find_all_optimizers(state: Mapping[Any, Any]) -> list[tuple[KeyPath, Any]]:
    """Like `find_optimizers`, followed by those in the attributes of the state's objects."""
    objects = list(iter_state_values(state, tensors=False))
    return [item for item in (*objects, *find_nested_objects(objects)) if is_optimizer(item[1])]


def find_nested_objects(values: Iterable[tuple[KeyPath, Any]]) -> list[tuple[KeyPath, Any]]:
    """Return the result of `iter_attribute_objects` for each object in a result of `iter_state_values`."""
    owners = (item for item in values if has_state_dict(item[1]))
    return [item for path, owner in owners for item in iter_attribute_objects(owner, path)]


def iter_attribute_objects(owner: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the modules, optimizers and parameters that the attributes of `owner` reach, with their paths."""
    submodule_dict_ids = set()  # a module's own traversal covers its submodules

    def is_leaf(keys: KeyPath, value: Any) -> bool:
        if len(keys) > _MAX_ATTRIBUTE_DEPTH:
            return True
        if type(value) in (dict, list, tuple):
            return not 0 < len(value) <= _MAX_ATTRIBUTE_LENGTH or id(value) in submodule_dict_ids
        return not has_state_dict(value) or is_optimizer(value)

    for keys, value in iter_references({"": owner}, is_leaf):
        if not has_state_dict(value):
            continue
        value_path = *path, *keys[1:]
        if isinstance(value, torch.nn.Module):
            submodule_dict_ids.add(id(get_submodules(value)))
        if value is not owner and (isinstance(value, torch.nn.Module) or is_optimizer(value)):
            yield value_path, value
        if not is_leaf(keys, value):  # a list of parameters may have any order, so an index in it is no name
            attributes = get_attributes(value).items()
            yield from (((*value_path, key), p) for key, p in attributes if type(p) is torch.nn.Parameter)


def has_state_dict(value: Any) -> bool:
    return type(value) is not torch.Tensor and hasattr(type(value), "state_dict")
