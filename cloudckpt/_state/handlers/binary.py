"""Bytes, files and NumPy data. Short values are stored inside the tree, and long ones as tensors."""

import binascii
import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import numpy.lib.format as npy

from cloudckpt._format import nodes
from cloudckpt._format.manifest import ITEM_SIZES
from cloudckpt._format.nodes import RawNode, ValueNode, from_base64, make_body_error, to_base64
from cloudckpt._state.directory_listing import DirectoryListing
from cloudckpt._state.handlers.base import (
    DecodeContext,
    EncodeContext,
    Handler,
    InPlaceHandler,
    MatchContext,
    Setter,
)
from cloudckpt._state.markers import Folder
from cloudckpt._state.values.key_path import KeyPath, make_unsupported_error
from cloudckpt._state.values.numpy_data import (
    NUMBER_DESCRIPTIONS,
    NUMBER_DTYPES,
    get_array_bytes,
    to_byte_array,
)
from cloudckpt._state.values.placeholders import Placeholder, unwrap_object

INLINE_BYTES = 64 << 10
_get_description = NUMBER_DESCRIPTIONS.get  # bound once, for lists of a million numbers


class BytesHandler(Handler):
    """Bytes that are stored in the tree: short values, and keys, which cannot wait for tensor data."""

    tag, types = "bytes", (bytes,)
    can_be_key = True

    def can_encode(self, value: bytes, encoder: EncodeContext) -> bool:
        return len(value) <= INLINE_BYTES or encoder.in_key

    def encode(self, value: bytes, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return {self.tag: to_base64(value)}

    def decode(self, node: ValueNode, decoder: DecodeContext) -> Any:
        return from_base64(node.body)


class BlobHandler(Handler):
    """Bytes or a bytearray that is stored as a tensor."""

    def __init__(self, tag: str, cls: type) -> None:
        self.tag, self.types = tag, (cls,)

    def encode(self, value: bytes | bytearray, encoder: EncodeContext, path: KeyPath) -> RawNode:
        return {self.tag: encoder.collector.add_bytes(memoryview(bytes(value)), path)}

    def decode(self, node: nodes.TensorNode, decoder: DecodeContext) -> Any:
        cls = self.types[0]
        return decoder.create_placeholder(self, (node.name,), lambda data: cls(to_byte_array(data).data))


class FolderHandler(InPlaceHandler):
    """The files of a `Folder`, each as a tensor. Without a target, they load as a dict of bytes."""

    tag, types = "folder", (Folder,)

    def encode(self, value: Folder, encoder: EncodeContext, path: KeyPath) -> RawNode:
        listing, encode_path = DirectoryListing(value.path), partial(encoder.encode_key, path=path)
        entries = [
            [encode_path(name), encoder.collector.add_bytes(file, (*path, name))]
            for name, file in listing.files.items()
        ]
        entries += ([encode_path(name), "mode", mode] for name, mode in listing.modes.items())
        entries += ([encode_path(name), "link", encode_path(to)] for name, to in listing.links.items())
        return {self.tag: entries}

    def decode(self, node: nodes.FolderNode, decoder: DecodeContext) -> Any:
        content = node.parse_content(decoder.content.tensors)
        files = content.files

        def build(*tensors: Any) -> dict[str, bytes]:
            return {file: to_byte_array(data).tobytes() for file, data in zip(files, tensors, strict=True)}

        placeholder = decoder.create_placeholder(self, tuple(files.values()), build)
        placeholder.folder = content
        return placeholder

    def match(self, target: Folder, saved: Any, matcher: MatchContext, path: KeyPath, assign: Setter) -> None:
        if type(saved := unwrap_object(saved)) is not Placeholder or saved.folder is None:
            matcher.plan.add_mismatch(path, "is a Folder here and something else in the checkpoint")
            return
        matcher.plan.destinations.bind_directory(saved.folder, target)


class NumpyScalarHandler(Handler):
    """A NumPy scalar, as its dtype and its bytes."""

    tag, base_types = "numpy_scalar", (np.generic,)
    can_be_key = True

    def encode(self, value: np.generic, encoder: EncodeContext, path: KeyPath) -> RawNode:
        if description := _get_description(type(value)):
            return {self.tag: [description, binascii.b2a_base64(value.data, newline=False).decode()]}
        array = np.asarray(value)
        return {self.tag: [_encode_dtype(array.dtype, encoder, path), to_base64(array.tobytes())]}

    def decode(self, node: ValueNode, decoder: DecodeContext) -> Any:
        match node.body:
            case [description, data] if type(description) is str and description in NUMBER_DTYPES:
                array = np.frombuffer(from_base64(data), NUMBER_DTYPES[description])
                if len(array) == 1:
                    return array[0]
            case [description, data]:
                array = np.frombuffer(from_base64(data), _decode_dtype(description, decoder))
                return array.copy().reshape(())[()]
        raise make_body_error(self.tag)


class NumpyDtypeHandler(Handler):
    tag, base_types = "numpy_dtype", (np.dtype,)
    can_be_key = True

    def encode(self, value: np.dtype[Any], encoder: EncodeContext, path: KeyPath) -> RawNode:
        return {self.tag: _encode_dtype(value, encoder, path)}

    def decode(self, node: ValueNode, decoder: DecodeContext) -> Any:
        return _decode_dtype(node.body, decoder)


class NdarrayHandler(Handler):
    """An array, as a tensor of its own dtype if the format has that, and of bytes otherwise."""

    tag, types = "ndarray", (np.ndarray,)

    def encode(self, value: np.ndarray[Any, Any], encoder: EncodeContext, path: KeyPath) -> RawNode:
        description, data = _encode_dtype(value.dtype, encoder, path), get_array_bytes(value)
        if value.dtype.isnative and value.dtype.name in ITEM_SIZES:
            name = encoder.collector.add_bytes(data, path, value.dtype.name, value.shape)
        else:
            name = encoder.collector.add_bytes(data, path)
        return {self.tag: [description, list(value.shape), name]}

    def decode(self, node: nodes.ArrayNode, decoder: DecodeContext) -> Any:
        dtype, shape = _decode_dtype(node.dtype, decoder), tuple(node.shape)
        if math.prod(shape) * dtype.itemsize != decoder.content.tensors[node.name].nbytes:
            raise ValueError(f"the array {node.name!r} does not fit its bytes")
        placeholder = decoder.create_placeholder(
            self, (node.name,), lambda data: np.ndarray(shape, dtype, buffer=to_byte_array(data))
        )
        return replace(placeholder, shape=shape, dtype=dtype)


def _encode_dtype(dtype: np.dtype[Any], encoder: EncodeContext, path: KeyPath) -> RawNode:
    description = None if dtype.hasobject else npy.dtype_to_descr(dtype)
    if description is None or npy.descr_to_dtype(description) != dtype:
        advice = "Use tolist(), or a built-in dtype"
        raise make_unsupported_error(path, f"NumPy data of dtype {dtype}", advice)
    return encoder.encode(description, path)


def _decode_dtype(description: RawNode, decoder: DecodeContext) -> np.dtype[Any]:
    dtype: np.dtype[Any] = npy.descr_to_dtype(decoder.decode(description))
    if dtype.hasobject:
        raise ValueError("a NumPy dtype holds pointers")
    return dtype
