"""Collect the tensors of a state during encoding, and identify the parameters among them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from cloudckpt._device import sparse
from cloudckpt._device.memory import DTYPE_NAMES, TieDetector, has_memory, is_plain_tensor, resolve_signs
from cloudckpt._device.shards import get_local_shard, get_local_tensor, is_dtensor
from cloudckpt._device.subclasses import is_composite, iter_leaf_tensors
from cloudckpt._format.manifest import ITEM_SIZES, MAX_DIMS
from cloudckpt._format.regions import TensorRegion, get_full_region
from cloudckpt._state.files import SourceFile
from cloudckpt._state.values.key_path import KeyPath, make_unsupported_error


class ParameterTracker:
    """Identifies the parameters and buffers of a state, whatever order its values are encoded in."""

    def __init__(self) -> None:
        self._parameter_addresses: set[int] = set()
        self._buffer_addresses: set[int] = set()
        self._entry_addresses: set[int] = set()  # of modules' state dicts, where not yet known as parameters
        self._address_by_name: dict[str, int] = {}  # of the stored tensors, by name

    def record_stored(self, name: str, address: int) -> None:
        self._address_by_name[name] = address

    def record_tensors(self, parameters: Iterable[Any], buffers: Iterable[Any] = ()) -> None:
        self._parameter_addresses.update(_iter_addresses(parameters))
        self._buffer_addresses.update(_iter_addresses(buffers))

    def record_state_dict(self, state_dict: Mapping[Any, Any]) -> None:
        """Record a module's state dict. Without the module in the state, any entry may be a parameter."""
        entries = (value for key, value in state_dict.items() if not str(key).endswith("_extra_state"))
        is_parameter = self._parameter_addresses.__contains__
        self._entry_addresses.update(filterfalse(is_parameter, _iter_addresses(entries)))

    def get_parameter_names(self) -> set[str]:
        """The names of the stored tensors that are parameters."""
        return set(self._iter_names(self._parameter_addresses))

    def get_buffer_names(self) -> set[str]:
        """The names of the stored tensors that are buffers of a module in the state."""
        return set(self._iter_names(self._buffer_addresses))

    def iter_candidate_names(self) -> Iterator[str]:
        """Yield the names of parameters and other state dict entries, except known buffers."""
        return self._iter_names((self._entry_addresses - self._buffer_addresses) | self._parameter_addresses)

    def _iter_names(self, addresses: set[int]) -> Iterator[str]:
        return (name for name, address in self._address_by_name.items() if address in addresses)


def _iter_addresses(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
            yield value.data_ptr()  # inlined, because this blocks training
        elif isinstance(value, torch.Tensor):
            is_sparse = sparse.get_layout_name(value) in sparse.COMPONENT_NAMES
            components = sparse.get_components(value) if is_sparse else iter_leaf_tensors(value)
            yield from (component.data_ptr() for component in components if is_plain_tensor(component))


def _iter_leaf_addresses(tensors: Iterable[torch.Tensor]) -> Iterator[int]:
    leaves = (leaf for tensor in tensors for leaf in iter_leaf_tensors(tensor))
    return (leaf.data_ptr() for leaf in leaves if is_plain_tensor(leaf))


@dataclass(slots=True)
class CapturedTensor:
    """A tensor to store: its name, its global shape, and the region that this process holds."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    region: TensorRegion
    data: torch.Tensor | memoryview | SourceFile
    top_level_key: object = None  # the key of the state that contains it
    frozen: bool = False
    replica_index: int = 0  # among the ranks that hold the same region
    replica_count: int = 1


class TensorCollector:
    """Collects the data that is stored outside the tree, and names each tensor for the tree to reference.

    Tied tensors get one name, and so are stored once.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.tensors: list[CapturedTensor] = []
        self.devices: set[torch.device] = set()
        self.parameters = ParameterTracker()
        self.per_rank = False  # whether a per-rank value is being encoded
        self._rank, self._world_size = rank, size
        self._names: set[str] = set()
        self._tie_detector = TieDetector()
        # The references keep temporary tensors alive, so that their addresses are not reused.
        self._tied_tensors: dict[tuple[object, ...], tuple[str, torch.Tensor]] = {}
        self._frozen_addresses: set[int] = set()
        self._buffer_addresses: set[int] = set()

    def record_module(self, module: torch.nn.Module) -> None:
        """Record its frozen parameters and its buffers, which a state dict does not distinguish."""
        parameters, buffers = list(module.parameters()), list(module.buffers())
        self.parameters.record_tensors(parameters, buffers)
        self._frozen_addresses.update(_iter_leaf_addresses(p for p in parameters if not p.requires_grad))
        self._buffer_addresses.update(_iter_leaf_addresses(filterfalse(is_dtensor, buffers)))

    def add_tensor(self, tensor: torch.Tensor, path: KeyPath) -> str:
        """Add a dense tensor or a DTensor, and return its name."""
        is_dense = is_plain_tensor(tensor)
        _require_storable(tensor, is_dense, self.per_rank, path)
        dtype, shape = DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
        if not is_dense and is_dtensor(tensor):
            try:
                local, region, replica_index, replica_count = get_local_shard(tensor)
            except ValueError as error:
                description = f"a DTensor, and {error}"
                raise make_unsupported_error(path, description, "Redistribute it first") from None
        else:
            local, region = tensor, get_full_region(shape)
            replica_index, replica_count = self._rank, self._world_size
            shape = region.size  # one tuple for all tensors of this shape
        if local.is_conj() or local.is_neg():
            local = resolve_signs(local)

        key = (self.per_rank, self._tie_detector.get_key(local), shape, region)
        if key in self._tied_tensors:
            return self._tied_tensors[key][0]
        name, address = self._make_unique_name(path), local.data_ptr()
        is_frozen = address in self._frozen_addresses
        captured = CapturedTensor(name, dtype, shape, region, local, path[0], is_frozen)
        self._tied_tensors[key] = name, local
        self.parameters.record_stored(name, address)
        if not local.is_cpu:
            self.devices.add(local.device)
        # Buffers may differ between ranks. As in DDP, those of rank 0 count for all.
        if self.per_rank or not address or address not in self._buffer_addresses:
            self._add_captured(captured, replica_index, replica_count)
        elif self._rank == 0:
            self._add_captured(captured, 0, 1)
        return name

    def add_bytes(
        self,
        data: memoryview | SourceFile,
        path: KeyPath,
        dtype: str = "uint8",
        shape: tuple[int, ...] | None = None,
    ) -> str:
        """Add raw bytes as a tensor, flat unless a shape is given, and return its name."""
        shape = (data.nbytes,) if shape is None else shape
        assert math.prod(shape) * ITEM_SIZES[dtype] == data.nbytes
        name = self._make_unique_name(path)
        captured = CapturedTensor(name, dtype, shape, get_full_region(shape), data, path[0])
        self._add_captured(captured, self._rank, self._world_size)
        return name

    def _add_captured(self, captured: CapturedTensor, replica_index: int, replica_count: int) -> None:
        if not self.per_rank:
            captured.replica_index, captured.replica_count = replica_index, replica_count
        self.tensors.append(captured)

    def _make_unique_name(self, path: KeyPath) -> str:
        """Return a unique name. It spells the key path for readability, and no reader parses it."""
        base = "/".join(map(str, path))
        if "@" in base or not base.isascii():
            base = base.encode(errors="backslashreplace").decode().replace("@", "%40")
        suffix = f"@{self._rank}" if self.per_rank else ""
        name, attempt = base + suffix, 1
        while name in self._names:
            attempt += 1
            name = f"{base}#{attempt}{suffix}"
        self._names.add(name)
        return name


def _require_storable(tensor: torch.Tensor, is_dense: bool, per_rank: bool, path: KeyPath) -> None:
    """Reject a tensor that the format cannot hold, such as a DTensor inside a per-rank value."""
    local = tensor  # the local shard, which a save reads
    if not is_dense:
        if is_lazy(tensor):
            description = "a lazy tensor without a shape yet"
            raise make_unsupported_error(path, description, "Run a forward pass first")
        if is_composite(local := get_local_tensor(tensor)):
            description = f"a DTensor whose shards are each a {type(local).__name__}"
            advice = (
                "Sharded tensor subclasses are not supported: use plain weights and optimizer state, or DDP"
            )
            raise make_unsupported_error(path, description, advice)
        is_dense = is_plain_tensor(local) and not per_rank
    if tensor.dtype not in DTYPE_NAMES or not is_dense:
        description = f"a {type(tensor).__name__} of {tensor.dtype} with layout {tensor.layout}"
        advice = "Save plain tensors that hold its data, such as dequantize(), unbind() or to_local()"
        raise make_unsupported_error(path, description, advice)
    if local.is_meta or not has_memory(local):
        description = f"a tensor on {local.device} without memory"
        raise make_unsupported_error(path, description, "Give it its values first, or leave it out")
    if tensor.ndim > MAX_DIMS:
        raise make_unsupported_error(path, f"a tensor of more than {MAX_DIMS} dimensions", "Reshape it")
