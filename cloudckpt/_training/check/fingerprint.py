"""Hash the state, and the script's variables that the state does not cover."""

import os
import random
import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from types import FrameType
from typing import Any, Literal

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from cloudckpt._config.check import ObservedValue, hash_text
from cloudckpt._device.memory import has_memory, is_plain_tensor, resolve_signs, view_as_integers
from cloudckpt._device.shards import is_dtensor
from cloudckpt._format.nodes import RawNode, SequenceNode, parse_node
from cloudckpt._format.outline import OutlineBuilder, OutlineEntry, OutlinePath
from cloudckpt._state.encode import CapturedState
from cloudckpt._state.markers import PerRank
from cloudckpt._state.optimizers import get_parameters
from cloudckpt._state.references import get_attributes, iter_references
from cloudckpt._state.save.partitioning import split_into_chunks
from cloudckpt._state.search import iter_state_values
from cloudckpt._training.data.determinism import GENERATOR_TYPES
from cloudckpt._training.frames import iter_frames

# These bound the time for a variable that holds a whole dataset. The state is always hashed completely.
_MAX_ELEMENTS = 1 << 22
_MAX_ITEMS = 2000
_MAX_DEPTH = 3
_LAUNCH_RECORD_KEYS = {"cloudckpt.position", "variables", "loaders"}  # that record differs between launches
_NUMBER_TYPES = bool, int, float, complex, np.number, np.bool_
_NUMBER_TEXT = re.compile(r"-?(\d[\d.e+-]*|inf)|nan|True|False|None")
_MODULE_ATTRIBUTES = vars(torch.nn.Module()).keys() - {"training"}
_LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib") + os.sep,
    __file__.rsplit(os.sep, 3)[0] + os.sep,  # cloudckpt, which may be installed as editable
    "<frozen ",
)


class _CheckOutline(OutlineBuilder):
    """Lists the items of a sequence separately, so that a time among them excludes no other item.

    It omits the files of a `Folder`. All launches of a check share that directory, and append to its logs.
    """

    def add_node(self, path: OutlinePath, raw: RawNode) -> None:
        if type(raw) is dict and "folder" in raw:
            return
        if isinstance(node := parse_node(raw), SequenceNode) and len(node.items) <= _MAX_ITEMS:
            self._add_children(path, enumerate(node.items))
        else:
            super().add_node(path, raw)


def hash_state(captured: CapturedState, thread_count: int) -> list[ObservedValue]:
    """Return the entries that `cloudckpt diff` would compare for this rank, and the random generators."""
    in_memory = [tensor for tensor in captured.tensors if isinstance(tensor.data, torch.Tensor | memoryview)]
    content, _ = split_into_chunks(replace(captured, tensors=in_memory), thread_count)
    builder = _CheckOutline(content)
    builder.add_node((), content.tree)
    values = [
        _hash_entry(tuple(key.text for key in path if key.text != "rank 0"), entry)
        for path, entry in builder.entries.items()
        if not _LAUNCH_RECORD_KEYS.issubset(key.text for key in path)
    ]
    for name, node in captured.rank_state.rng["dict"] if captured.rank_state.rng else ():
        values.append(ObservedValue("generator", (name,), "", hash_text(repr(node)), "generator"))
    return values


def _hash_entry(path: tuple[str, ...], entry: OutlineEntry) -> ObservedValue:
    tensor, text = entry
    digest = hash_text(repr(entry))
    if tensor:
        label = f"{tensor.dtype} {list(tensor.shape)} #{digest[:6]}"
        return ObservedValue("state", path, label, digest, "tensor")
    if _NUMBER_TEXT.fullmatch(text):
        return ObservedValue("state", path, text, digest, "number")
    is_long_list = text.startswith(("[", "("))
    return ObservedValue("state", path, "(not shown)", digest, "tensor" if is_long_list else "other")


@cache
def is_script_file(filename: str) -> bool:
    return not (filename.startswith(_LIBRARY_DIRECTORIES) or f"-packages{os.sep}" in filename)


def get_script_frames() -> list[FrameType]:
    return [frame for frame in iter_frames() if is_script_file(frame.f_code.co_filename)]


def get_script_variables() -> dict[str, Any]:
    """Return the globals and locals of the user's frames. An inner frame's name hides an outer one's."""
    variables: dict[str, Any] = {}
    for frame in get_script_frames():
        variables = {**frame.f_globals, **frame.f_locals, **variables}
    return {name: value for name, value in variables.items() if not name.startswith("__")}


class VariableHasher:
    """Hashes what the script's variables hold outside `state`. It calls no `state_dict`.

    The state's own hashes cannot show that training uses other objects than the state holds.
    """

    def __init__(self, state: Mapping[Any, Any], captured: CapturedState) -> None:
        self._state, self._variables = state, get_script_variables()
        self._saved_ids = {id(value) for _, value in iter_state_values(state)}
        saved_tensors = (tensor.data for tensor in captured.tensors if isinstance(tensor.data, torch.Tensor))
        self._saved_addresses = {tensor.untyped_storage().data_ptr() for tensor in saved_tensors}
        self._tensor_digests: dict[int, tuple[Any, bytes]] = {}  # the reference keeps each id unique

    def find_rebound_names(self) -> list[str]:
        names = []
        for name in self._variables.keys() & self._state.keys():
            variable, saved = self._variables[name], self._state[name]
            saved = saved.value if isinstance(saved, PerRank) else saved
            are_numbers = isinstance(variable, _NUMBER_TYPES) and isinstance(saved, _NUMBER_TYPES)
            if variable is not saved and not (are_numbers and variable == saved):
                names.append(name)
        return sorted(names)

    def hash_variables(self, stepped_optimizers: Iterable[Optimizer]) -> list[ObservedValue]:
        values = []
        for name, variable in self._variables.items():
            if not (type(variable) is dict and all(self._state.get(k) is v for k, v in variable.items())):
                values += [self._hash_value("variable", *item) for item in _find_attributes(name, variable)]
        for index, optimizer in enumerate(stepped_optimizers):
            values.append(self._hash_value("optimizer", (f"{type(optimizer).__name__} {index}",), optimizer))
        return [value for value in values if value]

    def _hash_value(
        self, source: Literal["variable", "optimizer"], path: tuple[str, ...], value: Any
    ) -> ObservedValue | None:
        """Return None if `value` holds nothing that can be hashed, outside the state."""
        with suppress(Exception), torch.no_grad():  # any object of the script may get here
            leaves = list(self._iter_leaves(value, _MAX_DEPTH))
            if not leaves:
                return None
            digest, text = xxh3_128_hexdigest(b"".join(map(self._hash_leaf, leaves))), type(value).__name__
            count = sum(leaf.numel() for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim)
            if count or isinstance(value, LRScheduler):
                return ObservedValue(source, path, f"{text} #{digest[:6]}", digest, "tensor", count)
            if value is None or isinstance(value, (*_NUMBER_TYPES, torch.Tensor)):
                return ObservedValue(source, path, f"{leaves[0]}", digest, "number")
            kind: Any = "generator" if isinstance(value, GENERATOR_TYPES) else "other"
            return ObservedValue(source, path, text, digest, kind)
        return None

    def _iter_leaves(self, value: Any, depth: int) -> Iterator[Any]:
        children: Iterable[Any] = ()
        if value is None or isinstance(value, (*_NUMBER_TYPES, str)):
            yield value
        elif isinstance(value, torch.Tensor):
            if (tensor := self._get_unsaved_tensor(value)) is not None:
                yield tensor
        elif isinstance(value, torch.nn.Module):
            # If its parameters are saved, the buffers that are not saved are caches.
            if any(self._get_unsaved_tensor(parameter) is not None for parameter in value.parameters()):
                children = *value.parameters(), *value.buffers()
        elif isinstance(value, Optimizer):
            parameters = get_parameters(value)
            entries = [item for p in parameters for _, item in sorted(value.state.get(p, {}).items())]
            children = (item for item in (*parameters, *entries) if isinstance(item, torch.Tensor))
        elif id(value) in self._saved_ids:
            return
        elif isinstance(value, LRScheduler):
            yield value.last_epoch
        elif isinstance(value, np.ndarray):
            yield value
        elif isinstance(value, torch.Generator):
            yield value.get_state().numpy()
        elif isinstance(value, np.random.Generator):
            yield repr(value.bit_generator.state)
        elif isinstance(value, np.random.RandomState | random.Random):
            yield repr(value.getstate() if isinstance(value, random.Random) else value.get_state()[1:])
        elif isinstance(value, dict | list | tuple | deque | set):
            yield len(value)
            if depth and not isinstance(value, set):
                items = value.values() if isinstance(value, dict) else value
                children = islice(items, _MAX_ITEMS if depth == _MAX_DEPTH else _MAX_ITEMS // 100)
        for child in children:
            yield from self._iter_leaves(child, depth - 1)

    def _get_unsaved_tensor(self, tensor: Any) -> torch.Tensor | None:
        local: torch.Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
        is_readable = (
            is_plain_tensor(local)
            and not (local.is_meta or local.is_quantized)
            and local.numel()
            and has_memory(local)
        )
        return (
            local if is_readable and local.untyped_storage().data_ptr() not in self._saved_addresses else None
        )

    def _hash_leaf(self, leaf: Any) -> bytes:
        if isinstance(leaf, np.ndarray):
            return b"" if leaf.dtype.hasobject else xxh3_128_digest(_sample_elements(leaf).tobytes())
        if not isinstance(leaf, torch.Tensor):
            return ascii(leaf).encode()
        if id(leaf) not in self._tensor_digests:
            # A copy, since `numpy` makes a storage unresizable.
            sample = view_as_integers(resolve_signs(_sample_elements(leaf))).to("cpu", copy=True)
            self._tensor_digests[id(leaf)] = leaf, xxh3_128_digest(sample.numpy().tobytes())
        return self._tensor_digests[id(leaf)][1]


def _sample_elements(array: Any) -> Any:
    """Return a strided view of a tensor or an array, with at most `_MAX_ELEMENTS` elements."""
    while np.prod(array.shape) > _MAX_ELEMENTS:
        array = array[(*[slice(None)] * int(np.argmax(array.shape)), slice(None, None, 2))]
    return array


def _find_attributes(name: str, variable: Any) -> list[tuple[tuple[str, ...], Any]]:
    """Return `variable` and the attributes of the objects in it whose classes the script defines."""

    def is_leaf(path: tuple[str, ...], value: Any) -> bool:
        filename = getattr(sys.modules.get(type(value).__module__), "__file__", None)
        return not (len(path) < _MAX_DEPTH and filename and is_script_file(filename))

    return [((name,), variable)] + [
        ((*map(str, path), key), attribute)
        for path, owner in iter_references({name: variable}, is_leaf)
        if not is_leaf(path, owner)
        for key, attribute in get_attributes(owner).items()
        if not (key in _MODULE_ATTRIBUTES and isinstance(owner, torch.nn.Module))
    ]
