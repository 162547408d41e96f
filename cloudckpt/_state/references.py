"""Search the objects that an object refers to, without calling any of their methods."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from logging import Logger
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from cloudckpt._state.values.key_path import KeyPath

_MAX_OBJECT_COUNT = 10_000
_MAX_CONTAINER_LENGTH = 1024  # a longer container is data, such as a dataset's samples
_SCALAR_TYPES = frozenset([int, float, bool, str, bytes, type(None)])
_OPAQUE_TYPES = (type, ModuleType, CodeType, FrameType, Logger, torch.Tensor, np.ndarray)
_LOADING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__call__")


def has_type(value: object, types: type | tuple[type, ...]) -> bool:
    """`isinstance`, except that it does not read `__class__`, which would resolve a lazy proxy."""
    return issubclass(type(value), types)


def iter_references(
    roots: Mapping[Any, Any], is_leaf: Callable[[KeyPath, Any], bool]
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each object that is reachable from `roots` once, breadth first, with the path to it."""
    queue: deque[tuple[KeyPath, Any]] = deque(((name,), root) for name, root in roots.items())
    visited: dict[int, object] = {}  # the references keep the ids unique
    while queue and len(visited) < _MAX_OBJECT_COUNT:
        path, value = queue.popleft()
        if id(value) in visited:
            continue
        visited[id(value)] = value
        yield path, value
        if has_type(value, _OPAQUE_TYPES) or is_leaf(path, value):
            continue
        is_internal = str(type(value).__module__).startswith("cloudckpt._")
        if not is_internal and len(visited) + len(queue) < _MAX_OBJECT_COUNT:
            children = _iter_children(value)
            queue.extend(((*path, key), child) for key, child in children if type(child) not in _SCALAR_TYPES)


def format_reference(path: KeyPath) -> str:
    return "".join(f".{key}" if type(key) is str else f"[{key}]" for key in path).removeprefix(".")


def find_arrays(batch: object) -> list[Any]:
    """Return the tensors and NumPy arrays in `batch`."""
    references = iter_references({"": batch}, lambda _, value: callable(value) or has_type(value, Iterator))
    return [value for _, value in references if type(value) in (torch.Tensor, np.ndarray)]


def get_attributes(value: object) -> dict[str, Any]:
    """Return the instance attributes of `value`, including its slots."""
    state: Any = None
    with suppress(Exception):  # for an unset slot, this calls the class's `__getattr__`
        state = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def get_used_globals(code: CodeType, namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {name: namespace[name] for name in code.co_names if name in namespace}


def _iter_children(value: Any) -> Iterator[tuple[Any, Any]]:
    attributes = get_attributes(value)
    if type(value) is FunctionType:
        yield from get_used_globals(value.__code__, value.__globals__).items()
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield from ((name, content) for content in gc.get_referents(cell))
        attributes |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    elif type(value) is MethodType:
        attributes = {"__self__": value.__self__, "__func__": value.__func__}
    elif has_type(value, partial):
        attributes |= {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif has_type(value, dict):
        if dict.__len__(value) <= _MAX_CONTAINER_LENGTH:
            yield from list(dict.items(value))
    elif type(value) in (list, tuple) or (hasattr(type(value), "_fields") and has_type(value, tuple)):
        if len(value) <= _MAX_CONTAINER_LENGTH:
            yield from enumerate(value)
    elif has_type(value, (Iterator, CellType)) and not attributes:  # such as a generator or `enumerate`
        yield from enumerate(gc.get_referents(value))
    yield from attributes.items()
    for name in _LOADING_METHODS:  # for the global variables that they use
        if type(method := getattr(type(value), name, None)) is FunctionType:
            yield name, method
