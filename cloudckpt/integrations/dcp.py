"""Storage for `torch.distributed.checkpoint`, through a Checkpointer and in its format."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.futures import Future

from cloudckpt._api.checkpointer import Checkpointer, get_launch
from cloudckpt._device import torch_compat
from cloudckpt._device.memory import DTYPE_NAMES, DTYPES, is_plain_tensor, resolve_signs, synchronize_devices
from cloudckpt._device.shards import get_local_shard, is_dtensor
from cloudckpt._device.subclasses import is_composite
from cloudckpt._engine.restore import fetch_regions
from cloudckpt._errors import ConfigError, NotFoundError, UnsupportedValueError
from cloudckpt._format.manifest import ManifestContent, Shape
from cloudckpt._format.nodes import get_short_name
from cloudckpt._format.records import Checkpoint
from cloudckpt._format.regions import TensorRegion
from cloudckpt._repository.log.catalog import parse_checkpoint_selector
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._state.dcp_keys import unflatten_entries
from cloudckpt._state.decode import decode_state
from cloudckpt._state.encode import CapturedState, capture_state, encode_key
from cloudckpt._state.markers import Folder, PerRank
from cloudckpt._state.restore.type_resolver import TypeResolver
from cloudckpt._state.save.partitioning import compute_replica_groups
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._state.values.collector import CapturedTensor
from cloudckpt._state.values.key_path import KeyPath, format_key_path
from cloudckpt._state.values.placeholders import Placeholder, SavedObject
from cloudckpt._state.values.traversal import iter_branches

__all__ = ["StorageReader", "StorageWriter"]

# What one rank reports, by DCP's name for each item: every item's key path, and the nodes of those it writes.
type _RankItems = tuple[dict[str, KeyPath], dict[str, Any]]


class _StorageBase:
    """The methods of DCP's interface that the writer and the reader share."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        torch_compat.register_frame_reducer()

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            raise ConfigError(f"The location is {self._uri}. Leave checkpoint_id out.")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            f"A {type(self).__name__} cannot leave its process. Use async_save's default thread."
        )


class StorageWriter(_StorageBase, storage.StorageWriter):
    """The `storage_writer` for one `dcp.save` or `dcp.async_save`. Every rank constructs one.

    Args:
        checkpointer: The run to save to.
        step: The number of finished steps.
        metrics: Numbers to store with the checkpoint, by name.
        best: Whether to mark the checkpoint as the best.
        final: Whether training ends with this checkpoint.

    Attributes:
        checkpoint: The committed checkpoint, or None before the commit.

    Raises:
        CheckpointError: An argument is invalid, or the run cannot be claimed.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        step: int,
        *,
        metrics: Mapping[str, Any] | None = None,
        best: bool = False,
        final: bool = False,
    ) -> None:
        launch = get_launch(checkpointer, type(self).__name__)
        super().__init__(launch.run.uri)
        self.checkpoint: Checkpoint | None = None
        self._saver, self._summary = launch.saver, launch.saver.create_summary(step, metrics, best, final)
        self._is_used = False
        launch.run.claim(self._summary.step)
        launch.monitor.dispatch_events()  # of earlier saves, which DCP may have run on its own thread

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if self._is_used:
            raise ConfigError("A StorageWriter serves one save. Make a new one, with the new step.")
        self._is_used = True

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[Any]]:
        capture = partial(_capture_plan, plan, planner)
        self.checkpoint = self._saver.save_partitioned(self._summary, capture, _merge_rank_items)
        return _create_completed_future([])

    def finish(self, metadata: Metadata, results: list[list[Any]]) -> None:
        """Do nothing, since the ranks have committed in `write_data`."""


class StorageReader(_StorageBase, storage.StorageReader):
    """The `storage_reader` for `dcp.load`. Every rank constructs one.

    Args:
        checkpointer: The run to restore from.
        which: The checkpoint, selected as in `cloudckpt.load`. None follows the `resume` setting.

    Attributes:
        checkpoint: The selected checkpoint, the same on all ranks, or None if there is nothing to resume.

    Raises:
        CheckpointError: The selected checkpoint does not exist, or cannot be read.
    """

    def __init__(self, checkpointer: Checkpointer, which: str | int | None = None) -> None:
        launch = get_launch(checkpointer, type(self).__name__)
        super().__init__(launch.run.uri)
        self._metadata_error: Exception | None = None
        selector = None if which is None else parse_checkpoint_selector(which)
        restored = launch.restorer.restore(self._set_reader, selector)
        self._executor, self._rank = launch.restorer.executor, launch.ranks.rank
        self.checkpoint: Checkpoint | None = restored.summary.to_checkpoint() if restored.summary else None
        launch.monitor.record_start(restored.summary, restored.step)

    def _set_reader(self, reader: CheckpointReader) -> None:
        """DCP requests the tensors later, so this restore only selects the checkpoint."""
        self._reader = reader

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """`dcp.load` swallows an error from this method, calls it again with `rank`, and then fails with an
        AssertionError. So that second call defers the error to `set_up_storage_reader`."""
        try:
            if self.checkpoint is None:
                raise NotFoundError(f"{self._uri} has nothing to resume. Check reader.checkpoint first.")
            metadata, self._saved_values = _flatten_content(self._reader.manifest.content, self._rank)
            return metadata
        except Exception as error:
            if "rank" not in kwargs:
                raise
            self._metadata_error = error
            return Metadata({})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        error, self._metadata_error = self._metadata_error, None
        if error is not None:
            raise error

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        with self._executor.fetch_collectively():
            self._read_items(plan, planner)
        return _create_completed_future(None)

    def _read_items(self, plan: LoadPlan, planner: LoadPlanner) -> None:
        saved = self._saved_values
        tensor_items = [item for item in plan.items if item.type is LoadItemType.TENSOR]
        value_items = [item for item in plan.items if item.type is LoadItemType.BYTE_IO]
        regions = [
            (
                saved[item.storage_index.fqn].names[0],
                TensorRegion(tuple(item.storage_offsets), tuple(item.lengths)),
                planner.resolve_tensor(item).detach(),
            )
            for item in tensor_items
        ]
        nodes = {item.storage_index.fqn: saved[item.storage_index.fqn] for item in value_items}
        buffers, values = fetch_regions(self._reader, regions, nodes)
        for item, (_, _, target), buffer in zip(tensor_items, regions, buffers, strict=True):
            planner.commit_tensor(item, target if buffer is target else target.copy_(buffer))
        for item in value_items:
            # The planner unpickles this. It is built here from validated plain data, and was never stored.
            pickled = io.BytesIO()
            torch.save(values[item.storage_index.fqn], pickled)
            pickled.seek(0)
            planner.load_bytes(item, pickled)


def _create_completed_future(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _capture_plan(plan: SavePlan, planner: SavePlanner, captured: CapturedState) -> _RankItems:
    """Add to `captured` the tensors that `plan` assigns to this rank, and return this rank's items."""
    if not isinstance(planner, DefaultSavePlanner):
        raise ConfigError(
            f"{type(planner).__name__} offers plain values only pickled. Derive it from DefaultSavePlanner."
        )
    captured.replica_groups = compute_replica_groups(_iterate_shards(planner.state_dict))
    paths, nodes, devices, tensors = dict(planner.mappings), {}, set(), captured.tensors
    for item in plan.items:
        fqn = item.index.fqn
        path = paths.setdefault(fqn, (fqn,))
        if item.tensor_data is None:
            value = planner.lookup_object(item.index)  # resolve_data would pickle it
            _reject_stateful_objects(value, path)
            encoded = capture_state({fqn: value}, with_rng=False)
            _reject_unregistered_types(encoded, path)
            nodes[fqn] = encoded.tree["dict"][0][1]
            tensors += encoded.tensors
            continue
        data: Any = planner.resolve_data(item)
        if data.dtype not in DTYPE_NAMES or not is_plain_tensor(data) or data.is_meta:
            raise UnsupportedValueError(
                f"Cannot save {format_key_path(path)}: it is a {type(data).__name__} of {data.dtype} with "
                f"layout {data.layout} on {data.device}. Save dense tensors that hold its data."
            )
        name = fqn.replace("/", "%2F")  # cannot collide with an array's name inside a plain value
        region = TensorRegion(tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes))
        data = resolve_signs(data.detach())
        tensors.append(
            CapturedTensor(name, DTYPE_NAMES[data.dtype], tuple(item.tensor_data.size), region, data, path[0])
        )
        nodes[fqn] = {"tensor": name}
        devices.add(data.device)
    synchronize_devices(devices)
    return paths, nodes


def _iterate_shards(flat: dict[str, Any]) -> Iterator[tuple[str, Shape, int]]:
    """The plan gives each shard to one of its replicas, so only the state shows which ranks hold it."""
    for fqn, value in flat.items():
        if is_dtensor(value):
            with suppress(ValueError):  # a restore then only searches more rank manifests
                _, region, _, replicas = get_local_shard(value)
                if region.size != value.shape:
                    yield fqn, region.offset, replicas


def _reject_stateful_objects(value: Any, path: KeyPath) -> None:
    """DCP would replace a stateful object with its saved state instead of restoring it."""
    if isinstance(value, PerRank | Folder) or get_state_accessor(value) or is_composite(value):
        raise UnsupportedValueError(
            f"Cannot save {format_key_path(path)} through DCP: it is a {type(value).__name__}. Pass its "
            "state dict, or use Checkpointer.save."
        )
    for key, child in iter_branches(value):
        _reject_stateful_objects(child, (*path, key))


def _reject_unregistered_types(captured: CapturedState, path: KeyPath) -> None:
    """DCP empties the target state before it loads, so no target could reveal a record's class."""
    for name in captured.record_paths:
        if TypeResolver.for_restore(None).resolve_name(name) is None:
            raise UnsupportedValueError(
                f"Cannot save {format_key_path(path)} through DCP: it holds a {get_short_name(name)}, which "
                f"could not be rebuilt. Call cloudckpt.register({get_short_name(name)}) at the start of the "
                "script."
            )


def _merge_rank_items(by_rank: list[_RankItems]) -> Any:
    paths = {fqn: path for items, _ in by_rank for fqn, path in items.items()}
    nodes = {fqn: node for _, items in by_rank for fqn, node in items.items()}
    entries = [(path, nodes[fqn]) for fqn, path in paths.items() if fqn in nodes]
    return unflatten_entries(entries, lambda items: {"dict": [[encode_key(k), v] for k, v in items.items()]})


def _flatten_content(content: ManifestContent, rank: int) -> tuple[Metadata, dict[str, Any]]:
    """DCP's metadata, and the saved value for each of its names. Each tensor is a single chunk."""
    placeholders: dict[torch.Tensor, Placeholder] = {}

    def substitute_meta_tensors(value: Any) -> Any:
        if type(value) is SavedObject:
            return substitute_meta_tensors(value.state)
        if type(value) is Placeholder and value.tag == "tensor":
            placeholders[tensor := torch.empty(0, device="meta")] = value
            return tensor
        if isinstance(value, dict):
            return {key: substitute_meta_tensors(child) for key, child in value.items()}
        if type(value) is list:  # DCP goes into a list only if it holds a tensor or a dict
            return [substitute_meta_tensors(child) for child in value]
        return value

    planner = DefaultSavePlanner(flatten_sharded_tensors=False)
    planner.set_up_planner(substitute_meta_tensors(decode_state(content, rank)))
    metadata, saved = Metadata({}, planner.mappings), {}
    for fqn, value in planner.state_dict.items():
        if isinstance(value, torch.Tensor):
            saved[fqn] = placeholders[value]
            stored = content.tensors[saved[fqn].names[0]]
            size = torch.Size(stored.shape)
            chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            # A dtype that this torch lacks is an error only if its tensor is read.
            properties = TensorProperties(DTYPES.get(stored.dtype, torch.uint8))
            metadata.state_dict_metadata[fqn] = TensorStorageMetadata(properties, size, [chunk])
        else:
            saved[fqn], metadata.state_dict_metadata[fqn] = value, BytesStorageMetadata()
    return metadata, saved
