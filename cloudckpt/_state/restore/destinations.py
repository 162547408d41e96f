"""Assign each stored tensor the memory or file that it is read into, and fetch the data."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from cloudckpt._device.host_memory import get_free_memory
from cloudckpt._device.memory import (
    DTYPES,
    DirectViewFactory,
    TieDetector,
    has_memory,
    is_plain_tensor,
    synchronize_devices,
)
from cloudckpt._device.shards import get_local_shard, get_local_tensor, is_dtensor
from cloudckpt._device.staging import scatter_chunk
from cloudckpt._device.subclasses import flatten_subclass, get_inner_tensors
from cloudckpt._errors import CheckpointError
from cloudckpt._format.manifest import ITEM_SIZES, Manifest
from cloudckpt._format.nodes import FolderContent
from cloudckpt._format.regions import TensorRegion, get_full_region, iter_range_regions
from cloudckpt._repository.transfer.download import ChunkDestination
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._state.markers import Folder
from cloudckpt._state.restore.directory import DirectoryDestination
from cloudckpt._state.restore.mismatches import find_tensor_mismatch
from cloudckpt._state.values.numpy_data import can_overwrite_array
from cloudckpt._state.values.placeholders import TENSOR_TAGS, Placeholder, is_saved_tensor
from cloudckpt._state.values.traversal import find_placeholders, resolve_placeholders

_log = logging.getLogger("cloudckpt")

_CPU = torch.device("cpu")
_ASSUMED_FREE_BYTES = 64 << 20  # smaller allocations skip the query for free memory
_COPY_MEMORY_FRACTION = 0.8  # of the free memory


class _CopyRequest(NamedTuple):
    """A request for a tensor copy to pass to a module's custom load code."""

    template: torch.Tensor | None
    device: torch.device
    can_read_in_place: bool  # whether `template` itself could take the saved values


def _intern_manifest_fields(manifest: Manifest) -> None:
    """Deduplicate the dtypes, shapes and hashes, of which parsing gives each tensor its own copies."""
    hashes = (extent.hash for data in manifest.objects for extent in data.chunks)
    intern: Callable[[Any, Any], Any] = {value: value for value in hashes}.setdefault
    for tensor in manifest.content.tensors.values():
        tensor.dtype, tensor.shape = intern(tensor.dtype, tensor.dtype), intern(tensor.shape, tensor.shape)
        for shard in tensor.shards:
            shard.offset, shard.size = intern(shard.offset, shard.offset), intern(shard.size, shard.size)
            shard.chunks[:] = map(intern, shard.chunks, shard.chunks)


def _get_local_region(tensor: torch.Tensor) -> tuple[torch.Tensor, TensorRegion]:
    """Return this rank's shard of `tensor`, and its region in the global tensor."""
    if is_dtensor(tensor):
        return get_local_shard(tensor)[:2]
    return tensor, get_full_region(tuple(tensor.shape))


class TensorDestinations:
    """Records the destination of each stored tensor: a target tensor, new memory or a file.

    Nothing is allocated or changed until `fetch` reads the data. `resolve_placeholders` then builds the
    values.
    """

    def __init__(self, reader: CheckpointReader, local_ranks: int = 1) -> None:
        self._reader, self._local_ranks = reader, local_ranks
        self.stored_tensors = reader.manifest.content.tensors  # each one's dtype, shape and shards, by name
        _intern_manifest_fields(reader.manifest)
        self.devices: set[torch.device] = set()
        self._tensors: dict[str, torch.Tensor] = {}
        self._whole_tensors: list[tuple[str, torch.Tensor]] = []
        self._regions: list[tuple[str, torch.Tensor, TensorRegion]] = []
        self._tie_detector = TieDetector()
        self._name_by_memory: dict[object, str] = {}
        self._allocators: dict[str, Callable[[], torch.Tensor]] = {}
        self._reserved_names: dict[object, str] = {}  # like `_name_by_memory`, for what a module will load
        self._copies: dict[tuple[str, object], torch.Tensor] = {}
        self._requested_copies: dict[tuple[str, object], _CopyRequest] = {}
        self._new_cpu_bytes = 0
        self._directories: list[DirectoryDestination] = []
        self._by_chunk: dict[str, list[ChunkDestination]] = {}

    def can_bind(self, target: torch.Tensor) -> bool:
        """Whether the tensor has memory of its own for each element."""
        local = target
        if not is_plain_tensor(target):
            if components := get_inner_tensors(target):
                return all(map(self.can_bind, components))
            if not is_plain_tensor(local := get_local_tensor(target)):
                return False
        if local.is_meta or local.is_conj() or local.is_neg() or not has_memory(local):
            return False
        return local.is_contiguous() or all(
            stride or length <= 1 for length, stride in zip(local.shape, local.stride(), strict=True)
        )

    def _is_template(self, target: torch.Tensor) -> bool:
        """Whether `empty_like` of it could take one stored tensor."""
        return self.can_bind(target) and (is_plain_tensor(target) or is_dtensor(target))

    def bind_if_compatible(self, saved: Any, target: object) -> bool:
        """Bind `saved` to `target` if that is a compatible tensor, and return whether it was bound."""
        if not is_saved_tensor(saved) or not isinstance(target, torch.Tensor):
            return False
        return (
            self.can_bind(target)
            and not find_tensor_mismatch(self.stored_tensors, saved, target)
            and self.bind_placeholder(saved, target)
        )

    def bind_placeholder(self, saved: Placeholder, target: torch.Tensor) -> bool:
        """Call `bind_tensor` for a compatible saved value or, for a subclass, for its inner tensors."""
        if saved.subclass:
            components = flatten_subclass(target)[0]
            return all(
                self.bind_placeholder(component, components[name])
                for name, component in saved.subclass.components.items()
            )
        return saved.tag == "tensor" and self.bind_tensor(saved.names[0], target)

    def bind_tensor(self, name: str, target: torch.Tensor) -> bool:
        """Read into a tensor of the stored shape. If its dtype differs, each chunk is cast on arrival.

        Return False if its memory is already the destination of different values.
        """
        local = get_local_tensor(target)
        key = self._tie_detector.get_key(local)
        first = self._name_by_memory.get(key, self._reserved_names.get(key, name))
        if first != name and not self._stored_tensors_equal(first, name, target):
            return False
        if key not in self._name_by_memory:
            self._name_by_memory[key] = name
            self._whole_tensors.append((name, target))
            if not local.is_cpu:
                self.devices.add(local.device)
        if target.dtype == DTYPES[self.stored_tensors[name].dtype]:
            self._tensors.setdefault(name, target)
        return True

    def _stored_tensors_equal(self, first_name: str, second_name: str, target: torch.Tensor) -> bool:
        """Whether two stored tensors have the same bytes within this rank's shard of `target`."""
        if self.stored_tensors[first_name].shape != self.stored_tensors[second_name].shape:
            return False
        region = _get_local_region(target)[1]
        self._reader.locate_regions([(first_name, region), (second_name, region)])
        return self.stored_tensors[first_name] == self.stored_tensors[second_name]

    def bind_array(self, saved: Placeholder, target: np.ndarray[Any, Any]) -> bool:
        """Read directly into `target` if that is a compatible array, and return whether it was bound."""
        if not (can_overwrite_array(target, saved) and target.nbytes and target.flags.c_contiguous):
            return False
        stored = self.stored_tensors[saved.names[0]]
        raw = torch.from_numpy(target.reshape(-1).view(np.uint8))
        return self.bind_tensor(saved.names[0], raw.view(DTYPES[stored.dtype]).view(stored.shape))

    def bind_region(self, name: str, target: torch.Tensor, region: TensorRegion) -> None:
        """Read one region of a stored tensor into a plain tensor of that size and the stored dtype."""
        self._regions.append((name, target, region))
        if not target.is_cpu:
            self.devices.add(target.device)

    def _make_allocator(
        self, name: str, template: torch.Tensor | None, device: torch.device
    ) -> Callable[[], torch.Tensor]:
        stored = self.stored_tensors[name]
        dtype = DTYPES[stored.dtype]
        if device != _CPU:
            self.devices.add(device)
        if template is not None and self._is_template(template) and template.shape == stored.shape:
            return partial(torch.empty_like, template, dtype=dtype, requires_grad=False)
        return partial(torch.empty, stored.shape, dtype=dtype, device=device)

    def request_allocations(self, saved: Any, template: torch.Tensor | None = None) -> None:
        """Request new memory for each tensor inside `saved` that has no destination yet.

        It is on the device of `template`, and is sharded like it if the shapes are equal.
        """
        for placeholder in find_placeholders(saved):
            source = template if placeholder.tag in TENSOR_TAGS else None
            if placeholder.subclass and source is not None:  # its inner tensors share only the device
                source = torch.empty(0, device=source.device)
            device = _CPU if source is None or source.is_cpu or source.is_meta else source.device
            for name in placeholder.names:
                if name not in self._tensors and name not in self._allocators:
                    self._allocators[name] = self._make_allocator(name, source, device)
                    if device is _CPU and not is_dtensor(source):
                        self._new_cpu_bytes += self.stored_tensors[name].nbytes

    def request_copy(
        self, saved: Placeholder, target: torch.Tensor | None, device: torch.device
    ) -> Placeholder:
        """Return a placeholder for a private copy of `saved`, for code that will load it into `target`.

        The copy is on `device`, and is sharded like `target` if the shapes are equal.
        """
        placement = (target.device_mesh, target.placements) if is_dtensor(target) else device  # type: ignore[union-attr]
        template = target if saved.tag == "tensor" else None
        is_compatible = False
        if template is not None and self._is_template(template):
            memory_key = self._tie_detector.get_key(get_local_tensor(template))
            self._reserved_names.setdefault(memory_key, saved.names[0])
            is_compatible = not find_tensor_mismatch(self.stored_tensors, saved, template)
        copy = _CopyRequest(template, _CPU if device.type == "meta" else device, is_compatible)
        for name in saved.names:
            self._requested_copies.setdefault((name, placement), copy)
        return replace(
            saved, names=(), build=lambda: saved.build(*(self._copies[n, placement] for n in saved.names))
        )

    def release_copies(self) -> None:
        self._copies.clear()

    def bind_directory(self, content: FolderContent, target: Folder) -> None:
        if content.files:
            self._directories.append(DirectoryDestination(target, content))

    def fetch(self) -> None:
        self._allocate_requested()
        self._map_tensor_chunks()
        try:
            for name, write in chain.from_iterable(item.create_files() for item in self._directories):
                for shard in self.stored_tensors[name].shards:
                    for chunk, start, _ in self._get_chunk_spans(shard.chunks):
                        self._by_chunk.setdefault(chunk, []).append(partial(write, start))
            synchronize_devices(self.devices)
            self._reader.fetch_chunks(self._by_chunk)
            for directory in self._directories:
                directory.publish_files()
        finally:
            self._by_chunk.clear()  # a thread that is still ending would keep the tensors alive
            for directory in self._directories:
                directory.close()

    def _map_tensor_chunks(self) -> None:
        """Map each chunk to its destinations. The binding tables are dropped first, to free memory."""
        regions = [(name, *_get_local_region(tensor)) for name, tensor in self._whole_tensors] + self._regions
        self._whole_tensors, self._allocators, self._name_by_memory = [], {}, {}
        self._tie_detector = TieDetector()
        self._reader.locate_regions((name, region) for name, _, region in regions)
        view_factory = DirectViewFactory()
        for name, tensor, region in regions:
            self._add_chunk_destinations(name, tensor, region, view_factory)

    def resolve_placeholders(self, saved: Any) -> Any:
        with torch.inference_mode(False):
            return resolve_placeholders(saved, self._tensors.__getitem__)

    def _allocate_requested(self) -> None:
        required_bytes = self._new_cpu_bytes
        try:
            if required_bytes > _ASSUMED_FREE_BYTES and required_bytes > get_free_memory():
                raise MemoryError(f"it needs {required_bytes} bytes, and {get_free_memory()} are free")
            with torch.inference_mode(False):  # training cannot update an inference tensor
                for name, allocate in self._allocators.items():
                    if name not in self._tensors:
                        self._tensors[name] = allocate()
                        self._whole_tensors.append((name, self._tensors[name]))
                if self._requested_copies:
                    self._allocate_copies(max(0, get_free_memory() - required_bytes))
        except (MemoryError, RuntimeError) as error:
            raise CheckpointError(
                f"Checkpoint {self._reader.commit.summary} of {self._reader.location.uri} does not fit in "
                f"memory: {error}. Select a subset with only=."
            ) from None

    def _allocate_copies(self, free_bytes: int) -> None:
        """Allocate each copy on its device, or else on the host. If both are full, read in place."""
        budget_bytes = max(_COPY_MEMORY_FRACTION * free_bytes / self._local_ranks, _ASSUMED_FREE_BYTES)
        in_place_count = 0
        # Requests that cannot be read in place are allocated first.
        requests = sorted(self._requested_copies.items(), key=lambda item: item[1].can_read_in_place)
        for key, (template, device, is_compatible) in requests:
            name, on_host = key[0], device == _CPU
            copy = None if on_host else self._try_to_allocate(name, template, device)
            if copy is None:
                is_shard = on_host and is_dtensor(template) and is_compatible
                size = get_local_tensor(template).nbytes if is_shard else self.stored_tensors[name].nbytes
                is_over_budget = size > budget_bytes and is_compatible
                if is_over_budget and template is not None and self.bind_tensor(name, template):
                    self._copies[key], in_place_count = template, in_place_count + 1
                    continue
                budget_bytes, free_bytes = budget_bytes - size, free_bytes - size
                copy = self._try_to_allocate(name, template if on_host else None, _CPU)
            if copy is None or free_bytes < -_ASSUMED_FREE_BYTES:
                raise MemoryError(f"a module's own load code needs a copy of {name}")
            self._copies[key] = copy
            self._whole_tensors.append((name, copy))
        if in_place_count:
            _log.warning(
                "There is no memory for a copy of %d tensor(s) that a module's own load code will see, so "
                "they are read straight into the module. That is right unless the code drops or exchanges "
                "them, or reads their former values. If it does, move it to the child that needs it.",
                in_place_count,
            )

    def _try_to_allocate(
        self, name: str, template: torch.Tensor | None, device: torch.device
    ) -> torch.Tensor | None:
        try:
            return self._make_allocator(name, template, device)()
        except torch.OutOfMemoryError:
            return None

    def _get_chunk_spans(self, chunks: list[str]) -> list[tuple[str, int, int]]:
        spans, start, index = [], 0, self._reader.chunk_index
        for chunk in chunks:
            stop = start + index[chunk][1].length
            spans.append((chunk, start, stop))
            start = stop
        return spans

    def _add_chunk_destinations(
        self, name: str, tensor: torch.Tensor, region: TensorRegion, view_factory: DirectViewFactory
    ) -> None:
        stored = self.stored_tensors[name]
        item_size, dtype = ITEM_SIZES[stored.dtype], DTYPES[stored.dtype]
        cast_from = None if tensor.dtype == dtype else dtype
        for shard in stored.shards:
            is_same = (shard.offset, shard.size) == region and not cast_from
            view = view_factory.get_view(tensor) if is_same else None
            if view is not None and len(shard.chunks) == 1:
                self._by_chunk.setdefault(shard.chunks[0], []).append(view)
            elif view is not None:
                for chunk, start, stop in self._get_chunk_spans(shard.chunks):
                    self._by_chunk.setdefault(chunk, []).append(view[start:stop])
            elif (shard_region := TensorRegion(shard.offset, shard.size)).intersect(region):
                for chunk, start, stop in self._get_chunk_spans(shard.chunks):
                    element_range = start // item_size, stop // item_size
                    chunk_regions = list(iter_range_regions(shard_region, *element_range))
                    if any(chunk_region.intersect(region) for chunk_region in chunk_regions):
                        scatter = partial(scatter_chunk, tensor, region, chunk_regions, dtype=cast_from)
                        self._by_chunk.setdefault(chunk, []).append(scatter)
