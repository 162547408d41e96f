"""Export of the values that --only selects to a .safetensors file, or to one that `torch.load` reads."""

import json
import logging
import math
import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cloudckpt._device.subclasses import is_composite
from cloudckpt._errors import UnsupportedValueError
from cloudckpt._format.manifest import ITEM_SIZES, ManifestContent, StoredTensor
from cloudckpt._format.nodes import get_short_name
from cloudckpt._format.selection import get_top_level_names
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._state.decode import decode_state, get_top_level_nodes
from cloudckpt._state.restorer import load_tree
from cloudckpt._state.values.key_path import KeyPath
from cloudckpt._state.values.placeholders import Placeholder, SavedObject, to_plain_key
from cloudckpt._state.values.traversal import get_children, replace_children
from cloudckpt._tools.export.file_writer import FileDestination, format_name_list, stream_to_files

_log = logging.getLogger("cloudckpt")

_SUBCLASS_KEYS = {"class", "dtype", "shape", "tensors", "context"}  # `load`'s form of a tensor subclass

type _TensorEntries = dict[str, tuple[StoredTensor, str]]  # each with its dtype in the file

_MAX_HEADER_BYTES = 100_000_000  # the library's limit
_DTYPE_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
}


def _get_selected_keys(content: ManifestContent, only: Sequence[str]) -> list[Any]:
    """Return the keys and paths to decode. --only spells a key as `show` prints it."""
    names = dict(zip(get_top_level_nodes(content), get_top_level_names(content), strict=True))
    keys = [key for key, name in names.items() if not only or name in only]
    return keys + [path for path in only if path not in names.values()]


def _unwrap_selection(state: dict[Any, Any], only: Sequence[str]) -> Any:
    """Return the value to export: `state`, or the single top-level value or container that --only names."""
    if not only or len(state) != 1:
        return state
    name, value = "", state
    while len(only) == 1 and isinstance(value, dict) and len(value) == 1 and only[0].startswith(name):
        ((key, value),) = value.items()
        name += f"{key}."
        if name == f"{only[0]}." and list(get_children(value)):
            return value
    return next(iter(state.values()))


def _iter_leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if type(value) is SavedObject:
        yield from _iter_leaves(value.state, path)
    elif items := list(get_children(value)):
        for key, child in items:
            yield from _iter_leaves(child, (*path, to_plain_key(key)))
    else:
        yield path, value


class DtypeConverter:
    """Casts floating-point tensors to `dtype`, unless it is None, and records those that overflow."""

    def __init__(self, dtype: str | None) -> None:
        self._dtype = dtype
        self._overflowed_keys: dict[object, None] = {}

    def get_output_dtype(self, key: object, dtype: str, ndim: int) -> str:
        """Return the dtype to write. A step count must stay exact, and 8-bit floats need their scales."""
        is_counter = key == "step" and not ndim
        is_cast = dtype in ("float64", "float32", "float16", "bfloat16") and not is_counter
        return self._dtype if self._dtype and is_cast else dtype

    def cast_tensor(self, key: object, tensor: torch.Tensor) -> torch.Tensor:
        result = tensor.detach().to(getattr(torch, str(self._dtype)))
        # The minimum and maximum are checked first, since that needs no temporary tensor.
        is_dense = result.layout is torch.strided and result.numel()
        has_nonfinite = is_dense and not all(map(math.isfinite, result.aminmax()))
        if has_nonfinite and (result.isinf() != tensor.isinf()).any():
            self._overflowed_keys[key] = None
        return result

    def log_overflows(self) -> None:
        if self._overflowed_keys:
            names = format_name_list(list(self._overflowed_keys))
            _log.warning("Values too large for %s became infinite in %s.", self._dtype, names)


def write_pt(reader: CheckpointReader, path: Path, only: Sequence[str], dtype: str | None) -> None:
    state = load_tree(reader, _get_selected_keys(reader.manifest.content, only))
    write_torch_file(_unwrap_selection(state, only), path, dtype)


def _convert_values(value: Any, dtype: str | None) -> Any:
    """Cast the tensors, and convert NumPy scalars, which `weights_only` rejects, to Python numbers."""
    converter = DtypeConverter(dtype)
    cast_cache: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # so that tied tensors stay tied
    subclass_keys: list[object] = []

    def visit(key: object, node: Any) -> Any:
        # A tensor subclass is not cast, since its context describes the dtypes of its components.
        if type(node) is dict and node.keys() == _SUBCLASS_KEYS:
            subclass_keys.append(key)
            return node
        if is_composite(node):
            return node
        if isinstance(node, torch.Tensor):
            stored_dtype = str(node.dtype).removeprefix("torch.")
            if converter.get_output_dtype(key, stored_dtype, node.dim()) == stored_dtype:
                return node
            if id(node) not in cast_cache:
                cast_cache[id(node)] = node, converter.cast_tensor(key, node)
            return cast_cache[id(node)][1]
        if isinstance(node, np.bool_ | np.number):
            return node.item()
        return replace_children(node, {name: visit(name, child) for name, child in get_children(node)})

    value = visit(None, value)
    converter.log_overflows()
    if subclass_keys:
        _log.warning(
            "The file has a dict of parts for each tensor subclass: %s. For real tensors, restore the "
            "checkpoint in Python and call torch.save.",
            format_name_list(subclass_keys),
        )
    return value


def write_torch_file(value: Any, path: Path, dtype: str | None) -> None:
    value = _convert_values(value, dtype)
    try:
        with path.open("wb") as file:
            torch.save(value, file)
    except RuntimeError as error:  # how torch reports a failed write
        raise error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error)) from None
    try:
        torch.load(path, weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        _log.warning(
            "The state holds values, such as NumPy arrays, that torch.load takes only with "
            "weights_only=False. --only can leave them out."
        )


def write_safetensors(reader: CheckpointReader, path: Path, only: Sequence[str], dtype: str | None) -> None:
    """Stream to the file: the header's length in eight bytes, the JSON header, then the row-major tensors.

    The safetensors library is not used, since it needs all tensors in memory.
    """
    converter, summary = DtypeConverter(dtype), reader.commit.summary
    entries, omitted = _collect_entries(reader.manifest.content, only, converter)
    metadata = {"format": "pt", "step": str(summary.step), "checkpoint": summary.id}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    # The widest elements go first, so that each tensor is aligned for a reader that maps the file.
    for name, (stored, new_dtype) in sorted(entries.items(), key=lambda item: -ITEM_SIZES[item[1][1]]):
        code, shape = _DTYPE_CODES[new_dtype], list(stored.shape)
        start, end = end, end + math.prod(shape) * ITEM_SIZES[new_dtype]
        if code == "F4":  # safetensors counts 4-bit values, and torch counts pairs
            shape[-1] *= 2
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    data_start = path.write_bytes(_encode_header(header))

    destinations = []
    for name, (stored, new_dtype) in entries.items():
        convert = partial(_cast_chunk, converter, name, stored.dtype) if new_dtype != stored.dtype else None
        offset = data_start + header[name]["data_offsets"][0]
        destinations.append(FileDestination(stored, path, offset, convert))
    stream_to_files(reader, destinations)
    converter.log_overflows()
    if omitted:
        names = format_name_list(omitted)
        _log.warning("safetensors holds only tensors, so it lacks %s. A .pt file has all.", names)


def _collect_entries(
    content: ManifestContent, only: Sequence[str], converter: DtypeConverter
) -> tuple[_TensorEntries, list[str]]:
    """Return the file's tensors, and the names of the other values. A tied tensor appears under each name."""
    entries: _TensorEntries = {}
    omitted = []
    state = decode_state(content, None, _get_selected_keys(content, only))
    for path, value in _iter_leaves(_unwrap_selection(state, only)):
        name = ".".join(map(str, path)) or "value"
        if not _is_tensor(value):
            omitted.append(name)
            continue
        if value.tag not in ("tensor", "ndarray"):
            kind = get_short_name(value.subclass.name) if value.subclass else value.tag
            raise _make_unsupported_error(f"{name!r}, which is no plain dense tensor ({kind})")
        if name in entries or name == "__metadata__":
            raise _make_unsupported_error(f"{name!r}, whose name is taken")
        stored = content.tensors[value.names[0]]
        if stored.dtype not in _DTYPE_CODES or (_DTYPE_CODES[stored.dtype] == "F4" and not stored.shape):
            raise _make_unsupported_error(f"{name!r}, which is {stored.dtype}")
        dtype = converter.get_output_dtype(path[-1] if path else None, stored.dtype, len(stored.shape))
        entries[name] = stored, dtype if value.tag == "tensor" else stored.dtype
    if not entries:
        raise UnsupportedValueError(
            "safetensors cannot hold a state without tensors. Export it to a .pt file, or a stored directory "
            "such as a Trainer's to a name that ends in /."
        )
    return entries, omitted


def _is_tensor(value: object) -> bool:
    """Whether `value` is a tensor of any layout, or an array with a tensor dtype."""
    if type(value) is not Placeholder:
        return False
    if value.tag == "ndarray":
        return value.dtype.isnative and value.dtype.name in ITEM_SIZES
    return value.tag not in ("blob", "bytearray", "folder")


def _encode_header(header: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise _make_unsupported_error("a name that is not valid Unicode") from None
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise _make_unsupported_error(f"as many as {len(header) - 1} tensors")
    return len(text).to_bytes(8, "little") + text


def _cast_chunk(converter: DtypeConverter, name: str, dtype: str, data: memoryview) -> memoryview:
    chunk = converter.cast_tensor(name, torch.frombuffer(data, dtype=getattr(torch, dtype)))
    return chunk.view(torch.uint8).numpy().data


def _make_unsupported_error(subject: str) -> UnsupportedValueError:
    return UnsupportedValueError(f"safetensors cannot hold {subject}. Export to a .pt file, or use --only.")
