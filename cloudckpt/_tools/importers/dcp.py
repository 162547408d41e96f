"""Reads a `torch.distributed.checkpoint` directory as the state dict that was saved.

The metadata gives the byte range of each item in the data files, and each item is in `torch.save` format.
Like every pickle here, they are parsed into records of calls and never executed.
"""

import io
import itertools
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from cloudckpt._format.regions import TensorRegion, is_exact_cover
from cloudckpt._state.dcp_keys import unflatten_entries
from cloudckpt._state.values.key_path import KeyPath
from cloudckpt._tools.importers.converter import MAX_DEPTH, MAX_VALUES, hash_tensors, prefix_paths
from cloudckpt._tools.importers.file_groups import FailureCallback
from cloudckpt._tools.importers.file_reader import (
    FileContents,
    collect_garbage_if_large,
    open_input_file,
    read_pytorch,
)
from cloudckpt._tools.importers.formats import (
    FileFormat,
    UnreadableFileError,
    make_corrupted_error,
    make_truncated_error,
)
from cloudckpt._tools.importers.pickles import PickleConverter, PickledCall, parse_pickle
from cloudckpt._tools.importers.sources import Source

_METADATA_PATTERN = re.compile(r"(__\d+)?\.metadata")  # ranks that save without collectives write one each
_DATA_SUFFIX = ".distcp"
_RANK_MISMATCH_MESSAGE = (
    "Two ranks have saved different values under this name. Save again with a key for each rank."
)


def is_dcp_file(name: str) -> bool:
    return name.endswith(_DATA_SUFFIX) or bool(_METADATA_PATTERN.fullmatch(name))


def has_checkpoint(directory: Source) -> bool:
    return any(
        name.endswith(_DATA_SUFFIX) or b"torch.distributed" in directory.read_header(name)
        for name in filter(is_dcp_file, directory.file_names)
    )


class _ItemExtent(NamedTuple):
    """The byte range of one item, or of one of its shards."""

    file: str
    start: int
    length: int
    name: str
    offsets: tuple[int, ...]  # of the shard in its tensor


@dataclass
class _StateItem:
    """One value of the flattened state dict. Only a tensor has a shape and a dtype."""

    path: KeyPath
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    value: Any = None
    shards: dict[tuple[int, ...], tuple[int, ...]] = field(default_factory=dict)  # sizes, by offsets


def read_checkpoint(directory: Source, trust_pickle: bool, report: FailureCallback) -> FileContents:
    """Raise `UnreadableFileError` unless every item is complete. Pass unreferenced data to `report`."""
    items, extents = _read_metadata(directory)
    collect_garbage_if_large(sum(extent.length for extent in extents))
    contents = FileContents(FileFormat.ZIP, None, [], {})
    unread = {name for name in directory.file_names if name.endswith(_DATA_SUFFIX)}
    for name, file_extents in itertools.groupby(sorted(extents), lambda extent: extent.file):
        if name not in directory.file_names:
            raise UnreadableFileError(f"{name} is missing. Put the files of all ranks into one directory.")
        with open_input_file(directory.get_local_path(name)) as file:
            size, read_bytes = file.seek(0, io.SEEK_END), 0
            for extent in file_extents:
                try:
                    if extent.start + extent.length > size:
                        raise make_truncated_error(f"it ends at byte {size:,}")
                    file.seek(extent.start)
                    loaded = read_pytorch(io.BytesIO(file.read(extent.length)), trust_pickle, extent.name)
                    _assign_value(items[extent.name], extent.offsets, loaded.tree)
                except UnreadableFileError as error:
                    raise UnreadableFileError(f"In {name}, at {extent.name}: {error}") from error
                contents.notes.extend(loaded.notes)
                contents.unmapped.update(prefix_paths(extent.name, loaded.unmapped))
                read_bytes += extent.length
        if read_bytes >= size:
            unread.discard(name)
    for name in sorted(unread):
        if directory.read_header(name):  # a rank with nothing to save writes an empty file
            report(
                name,
                "It holds data that the metadata does not name, perhaps of an earlier save to this "
                "directory. The checkpoint is imported without that data.",
            )
    for name, item in items.items():
        if not _is_covered(item):
            raise UnreadableFileError(
                f"The shards of {name} do not make up the whole of it. Put the files of all ranks into one "
                "directory, or use an earlier checkpoint."
            )
    try:
        tree = unflatten_entries([(item.path, item.value) for item in items.values()], dict)
    except (IndexError, TypeError) as error:
        raise make_corrupted_error("the key paths in its metadata do not make a tree") from error
    return contents._replace(tree=tree)


def _read_metadata(directory: Source) -> tuple[dict[str, _StateItem], list[_ItemExtent]]:
    files = sorted(filter(_METADATA_PATTERN.fullmatch, directory.file_names))
    if not files:
        raise UnreadableFileError(
            "The directory has no .metadata, so its save did not finish or that hidden file was not copied. "
            "Use a whole copy or an earlier checkpoint."
        )
    items: dict[str, _StateItem] = {}
    extents: list[_ItemExtent] = []
    for name in [".metadata"] if ".metadata" in files else files:
        with open_input_file(directory.get_local_path(name)) as file:
            try:
                metadata = parse_pickle(file).state
                paths = metadata.get("planner_data") or {}
                file_items = {
                    key: _parse_item(paths.get(key, (key,)), metadata_call)
                    for key, metadata_call in metadata["state_dict_metadata"].items()
                }
                items = file_items | items
                for index, info in metadata["storage_data"].items():
                    extents.append(_parse_extent(index.state, info.state, file_items))
            except UnreadableFileError:
                raise
            except Exception as error:  # a malformed pickle can raise any exception
                raise UnreadableFileError(
                    f"{name} is truncated or corrupted ({type(error).__name__}: {str(error)[:200]}). "
                    "Use a whole copy or an earlier checkpoint."
                ) from error
    positions: dict[KeyPath, int] = defaultdict(int)  # the gaps of a list are filled, so they count too
    for item in items.values():
        for depth, key in enumerate(item.path):
            if type(key) is int:
                positions[item.path[:depth]] = max(key, positions[item.path[:depth]])
    if sum(positions.values()) > MAX_VALUES:
        raise UnreadableFileError(
            f"The lists of the checkpoint hold over {MAX_VALUES:,} values. Save tensors instead."
        )
    return items, extents


def _parse_item(path: KeyPath, metadata_call: PickledCall) -> _StateItem:
    if not 0 < len(path) <= MAX_DEPTH or type(path[0]) is not str:
        raise ValueError(f"a key path is empty or over {MAX_DEPTH} deep")
    _validate_counts([key for key in path if type(key) is not str])
    if metadata_call.name.endswith(".BytesStorageMetadata"):
        return _StateItem(tuple(path))
    properties = metadata_call.state["properties"].state
    dtype = PickleConverter().to_plain(properties["dtype"] if isinstance(properties, dict) else properties[0])
    if not isinstance(dtype, torch.dtype):
        raise ValueError("a tensor has no dtype")
    return _StateItem(tuple(path), _parse_size(metadata_call.state["size"]), dtype)


def _parse_extent(index: dict[str, Any], info: dict[str, Any], items: dict[str, _StateItem]) -> _ItemExtent:
    if transforms := info.get("transform_descriptors"):
        raise UnreadableFileError(
            f"The items are encoded with {str(transforms)[:80]}. Load the checkpoint with PyTorch, and save "
            "it again without extensions."
        )
    start, length = _validate_counts([info["offset"], info["length"]])
    offsets = () if items[index["fqn"]].shape is None else _parse_size(index["offset"])
    return _ItemExtent(str(info["relative_path"]), start, length, index["fqn"], offsets)


def _parse_size(size: Any) -> tuple[int, ...]:
    return _validate_counts(size.args[0] if isinstance(size, PickledCall) else size)


def _validate_counts(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("a size or a position is no count")
    return tuple(values)


def _assign_value(item: _StateItem, offsets: tuple[int, ...], value: Any) -> None:
    if item.shape is None:
        if item.shards and (hash_tensors(item.value), repr(item.value)) != (hash_tensors(value), repr(value)):
            raise UnreadableFileError(_RANK_MISMATCH_MESSAGE)
        item.value, item.shards[()] = value, ()
        return
    mismatch = f"a shard does not fit its tensor of {item.dtype} and shape {list(item.shape)}"
    is_same_dtype = isinstance(value, torch.Tensor) and value.dtype == item.dtype
    if not (is_same_dtype and value.ndim == len(offsets) == len(item.shape)):
        raise make_corrupted_error(mismatch)
    ends = [start + size for start, size in zip(offsets, value.shape, strict=True)]
    if value.numel() and any(end > size for end, size in zip(ends, item.shape, strict=True)):
        raise make_corrupted_error(mismatch)
    if item.value is None:
        try:
            item.value = value if value.shape == item.shape else torch.empty(item.shape, dtype=item.dtype)
        except RuntimeError:
            raise UnreadableFileError(
                f"A tensor of shape {list(item.shape)} does not fit in memory. Import it on a larger machine."
            ) from None
    if value.numel():
        region = item.value[tuple(map(slice, offsets, ends))]
        if offsets in item.shards:
            if item.shards[offsets] != value.shape or hash_tensors(region) != hash_tensors(value):
                raise UnreadableFileError(_RANK_MISMATCH_MESSAGE)
        elif item.value is not value:
            region.copy_(value)
        item.shards[offsets] = tuple(value.shape)


def _is_covered(item: _StateItem) -> bool:
    """Whether the item was read, and each element of a tensor lies in exactly one shard."""
    if item.shape is None:
        return bool(item.shards)
    if item.value is None and not math.prod(item.shape):
        item.value = torch.empty(item.shape, dtype=item.dtype)
    return is_exact_cover(item.shape, [TensorRegion(*shard) for shard in item.shards.items()])
