"""Hashes of a state's initial structure, which tell a change by training from a change by the user.

The *structure* of a value is the keys, shapes and dtypes of its tensors, and the keys of its objects. If two
launches start with the same structure, then training made every difference from the checkpoint.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
import xxhash
from torch.nn.parameter import is_lazy

from cloudckpt._device.torch_compat import unwrap_module
from cloudckpt._state.containers import is_stateful
from cloudckpt._state.markers import PerRank
from cloudckpt._state.values.traversal import iter_branches

type StructureHashes = dict[str, str]  # by the `repr` of a top-level key

MAX_KEY_COUNT = 100  # a state with more keys has one hash, since every save stores the hashes
_ALL_KEYS = ""
_MAX_DEPTH = 32  # ends a cycle, which the save reports


class InitialStructure:
    """The structure that a launch's state had before its first restore. Each save stores `hashes`."""

    def __init__(self) -> None:
        self.hashes: StructureHashes | None = None
        self._state_id: int | None = None  # no reference, which would keep the state's memory alive

    def get_hashes(self, state: Mapping[Any, Any], targets: Mapping[Any, Any]) -> StructureHashes:
        """Hash `targets`, the `omit_plain_data` of `state`. In a rollback, the recorded hashes count."""
        is_rollback = id(state) == self._state_id
        return self.hashes if self.hashes is not None and is_rollback else _hash_structure(targets)

    def record(self, state: Mapping[Any, Any], hashes: StructureHashes) -> None:
        """Call after a restore of the whole `state`, with the `hashes` from before it."""
        if self.hashes is None:
            self.hashes, self._state_id = hashes, id(state)


def _hash_structure(state: Mapping[Any, Any]) -> StructureHashes:
    structures = {repr(key): _describe_structure(value, 0) for key, value in state.items()}
    if len(structures) > MAX_KEY_COUNT:
        structures = {_ALL_KEYS: repr(sorted(structures.items()))}
    return {name: xxhash.xxh3_64_hexdigest(text.encode()) for name, text in structures.items()}


def has_same_structure(first: StructureHashes | None, second: StructureHashes | None, key: Any) -> bool:
    """Whether two launches started with the same structure under `key`, or both without that key."""
    if first is None or second is None:
        return False
    return all(first.get(name) == second.get(name) for name in (repr(key), _ALL_KEYS))


def is_new_key(previous: StructureHashes | None, key: Any) -> bool:
    """Whether the previous launch is known to have started without `key`."""
    return previous is not None and repr(key) not in previous and _ALL_KEYS not in previous


@lru_cache(maxsize=1024)
def _describe_tensor(dtype: torch.dtype, shape: torch.Size) -> str:
    return f"{dtype}{list(shape)}"


def _describe_structure(value: Any, depth: int) -> str:
    """Return an empty string for plain data."""
    if isinstance(value, torch.Tensor):
        if value.is_nested or (type(value) is not torch.Tensor and is_lazy(value)):
            return "no shape"
        return _describe_tensor(value.dtype, value.shape)
    if isinstance(value, PerRank):
        return _describe_structure(value.value, depth + 1)
    if isinstance(value, torch.nn.Module):  # without names, to which inner wrappers add prefixes
        return repr([_describe_structure(buffer, depth) for buffer in unwrap_module(value).buffers()])
    if is_stateful(value) or depth > _MAX_DEPTH:
        return "object"
    branches = iter_branches(value)
    texts = [f"({key!r}:{text})" for key, item in branches if (text := _describe_structure(item, depth + 1))]
    return "".join(sorted(texts))
