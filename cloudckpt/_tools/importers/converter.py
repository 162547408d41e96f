"""Converts the values that a reader returns to plain data, and finds the tensors that the result lacks."""

import argparse
import enum
import pathlib
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from cloudckpt._device import sparse
from cloudckpt._device.memory import get_view_key, resolve_signs
from cloudckpt._state.values.traversal import build_state_dict
from cloudckpt._tools.importers.formats import UnreadableFileError

MAX_DEPTH = 60  # a checkpoint allows 64, and the tree may yet be put under a key or two
MAX_VALUES = 2_000_000  # a shared value counts each time that it appears, since it is stored each time
MAX_PATH_LENGTH = 200  # for the path of an unmapped tensor, which may be at any depth

type Array = torch.Tensor | np.ndarray[Any, Any]

_ADVICE = "Save a state dict instead."
_SCALAR_TYPES = (bool, int, float, complex, str, bytes)
_PLAIN_TYPES = (type(None), *_SCALAR_TYPES, torch.Size, torch.dtype, torch.device)
UNMAPPED_KEY = "other_tensors"

type UnmappedTensors = dict[str, np.ndarray[Any, Any]]


class UnconvertibleValueError(Exception):
    """A value has no plain representation. The message describes the value."""


class ValueConverter:
    """Converts an object graph to plain data. `notes` lists each value that was dropped or lost its class."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._ancestors: set[int] = set()
        self._value_count = 0

    def to_plain(self, value: Any, path: str = "") -> Any:
        """Return `value` as plain data. If it is unconvertible, add a note and return None."""
        self.count_value()
        if type(value) in _PLAIN_TYPES:
            return value
        if len(self._ancestors) >= MAX_DEPTH:
            raise UnreadableFileError(f"Values nest over {MAX_DEPTH} deep at {path[:80]}. {_ADVICE}")
        if id(value) in self._ancestors:
            self.add_note(path, "dropped (it contains itself)")
            return None
        self._ancestors.add(id(value))
        try:
            return self.convert_node(value, path)
        except UnconvertibleValueError as error:
            self.add_note(path, f"dropped ({error})")
            return None
        finally:
            self._ancestors.remove(id(value))

    def count_value(self) -> None:
        self._value_count += 1
        if self._value_count > MAX_VALUES:
            raise UnreadableFileError(f"The file unfolds to over {MAX_VALUES:,} values. {_ADVICE}")

    def add_note(self, path: str, description: str) -> None:
        self.notes.append(f"{path or 'the top value'} {description}")

    def convert_node(self, value: Any, path: str) -> Any:
        """Convert a value that is not already plain. Subclasses add the node types of their format."""
        if isinstance(value, torch.Tensor):
            return convert_parameter(value) if isinstance(value, torch.nn.Parameter) else value.detach()
        if isinstance(value, np.ndarray | np.generic):
            return self.to_plain(value.tolist(), path) if value.dtype.kind in "OV" else value
        if isinstance(value, pathlib.PurePath):
            return value
        if isinstance(value, argparse.Namespace):
            return argparse.Namespace(**self.convert_pairs(vars(value).items(), path))
        if isinstance(value, Mapping):
            pairs = self.convert_pairs(value.items(), path)
            if isinstance(value, OrderedDict) and hasattr(value, "_metadata"):
                return make_state_dict(pairs)
            return type(value)(pairs) if type(value) in (OrderedDict, Counter) else pairs  # type: ignore[call-arg]
        if isinstance(value, deque):
            return deque(self.convert_items(value, path), value.maxlen)
        if isinstance(value, bytearray):
            return bytes(value)
        for cls in (list, tuple, set, frozenset):
            if isinstance(value, cls):
                items = self.convert_items(value, path)
                return cls(items) if cls is tuple or all(map(_is_valid_key, items)) else items
        if isinstance(value, enum.Enum):
            return self.to_plain(value.value, path)
        for scalar_type in _SCALAR_TYPES:
            if isinstance(value, scalar_type):
                return scalar_type(value)  # type: ignore[arg-type]
        if not isinstance(value, type) and callable(getattr(value, "state_dict", None)):
            return self.to_plain(value.state_dict(), path)
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        return self.convert_attributes(name, {} if callable(value) else getattr(value, "__dict__", {}), path)

    def convert_attributes(self, name: str, fields: Mapping[Any, Any], path: str) -> Any:
        """Convert an instance of an unknown class to a dict of its attributes."""
        if name.startswith("omegaconf.") and fields.keys() & {"_content", "_val"}:
            return self.to_plain(fields.get("_content", fields.get("_val")), path)
        if not fields:
            raise UnconvertibleValueError(name)
        self.add_note(path, f"kept as a dict of attributes ({name})")
        return self.convert_pairs(fields.items(), path)

    def convert_items(self, values: Iterable[Any], path: str) -> list[Any]:
        return [self.to_plain(value, f"{path}[{index}]") for index, value in enumerate(values)]

    def convert_pairs(self, pairs: Iterable[tuple[Any, Any]], path: str) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for index, (original, value) in enumerate(pairs):
            key = self.to_plain(original, f"a key of {path or 'the top value'}")
            if not _is_valid_key(key) or key in result or (key is None and original is not None):
                key, value = f"#{index}", {"key": original, "value": value}
                self.add_note(join_key_path(path, key), "holds an entry whose key cannot be a key here")
            result[key] = self.to_plain(value, join_key_path(path, key))
        return result


def parse_whole_number(value: Any) -> int | None:
    """Return `value` as a nonnegative integer, or None. Lua has only floats, and safetensors only text."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
        return int(value)
    is_number = isinstance(value, int | float | np.integer | np.floating)
    return int(value) if is_number and 0 <= value < 2**62 and value == int(value) else None


def join_key_path(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def convert_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """Convert a parameter to a tensor. A 0-d one stays a `Parameter`, to distinguish it from a metric."""
    return tensor.detach() if tensor.ndim else torch.nn.Parameter(tensor.detach(), requires_grad=False)


def make_state_dict(entries: dict[Any, Any]) -> OrderedDict[Any, Any]:
    """Build a module's state dict. With only 0-d tensors, `_metadata` distinguishes it from metrics."""
    return build_state_dict(entries, None if any(tensor.ndim for tensor in iter_tensors(entries)) else {})


def _is_valid_key(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_valid_key, value))
    return type(value) in _PLAIN_TYPES or isinstance(value, np.generic | pathlib.PurePath)


def iter_tensors(tree: Any) -> Iterator[Array]:
    """Yield the tensors and arrays of a plain tree."""
    if isinstance(tree, torch.Tensor | np.ndarray):
        yield tree
    elif isinstance(tree, argparse.Namespace):
        yield from iter_tensors(vars(tree))
    elif isinstance(tree, dict | list | tuple | deque):
        for value in tree.values() if isinstance(tree, dict) else tree:
            yield from iter_tensors(value)


def find_unmapped(all_tensors: Iterable[tuple[str, Array]], tree: Any) -> UnmappedTensors:
    """Return, by path, those of `all_tensors` whose elements `tree` lacks, so that an import drops none.

    They become NumPy arrays, since a strict restore needs a target tensor for each stored tensor.
    """
    mapped = [*_iter_dense_components(tree)]
    views = {get_view_key(tensor) for tensor in mapped if isinstance(tensor, torch.Tensor)}
    candidates = [
        (path, tensor)
        for path, tensor in all_tensors
        if tensor.nbytes and not (isinstance(tensor, torch.Tensor) and get_view_key(tensor) in views)
    ]
    hashes = {*map(_hash_tensor, mapped)} if candidates else set()
    found: UnmappedTensors = {}
    for path, tensor in candidates:
        if (digest := _hash_tensor(tensor)) not in hashes:
            hashes.add(digest)
            found[f"{path}#{len(found)}" if path in found else path] = _to_numpy(tensor)
    return found


def prefix_paths(prefix: str, unmapped: UnmappedTensors) -> UnmappedTensors:
    return {join_key_path(prefix, path): array for path, array in unmapped.items()}


def hash_tensors(tree: Any) -> frozenset[int]:
    return frozenset(map(_hash_tensor, _iter_dense_components(tree)))


def _hash_tensor(tensor: Array) -> int:
    if isinstance(tensor, np.ndarray):
        return xxhash.xxh3_128_intdigest(tensor.tobytes())
    flat = resolve_signs(tensor.detach()).contiguous()
    return xxhash.xxh3_128_intdigest(flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data)


def _iter_dense_components(tree: Any) -> Iterator[Array]:
    for tensor in iter_tensors(tree):
        if isinstance(tensor, np.ndarray):
            yield tensor
            continue
        is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_ordinary or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            raise UnreadableFileError(
                "A checkpoint holds only ordinary and sparse tensors. Convert the others and save again."
            )
        yield from [tensor] if tensor.layout == torch.strided else sparse.get_components(tensor)


def _to_numpy(tensor: Array) -> np.ndarray[Any, Any]:
    if isinstance(tensor, np.ndarray):
        return tensor
    try:
        return tensor.numpy(force=True)
    except TypeError:  # NumPy lacks bfloat16 and the 8-bit floats, and float32 holds each of them exactly
        return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32).numpy(force=True)
