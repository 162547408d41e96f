"""Parses the stream that Lua's torch.save writes into a graph of tables, objects and tensors."""

import re
import struct
from collections.abc import Generator
from typing import IO, Any

import numpy as np
import torch

from cloudckpt._tools.importers.formats import (
    TruncatedFileError,
    UnreadableFileError,
    make_corrupted_error,
    make_truncated_error,
)
from cloudckpt._tools.importers.tensor_storage import (
    MAX_DIMENSIONS,
    STORAGE_DTYPES,
    BoundedReader,
    make_strided_view,
)

MAX_NESTING = 100_000  # an nngraph model nests several levels for each of its nodes
MAX_VALUES = 10_000_000

_NIL, _NUMBER, _STRING, _TABLE, _OBJECT, _BOOLEAN, _OLD_FUNCTION, _FUNCTION_2014, _FUNCTION = range(9)
_ARRAY_CLASS = re.compile(
    r"torch\.(?:Cuda)?(Byte|Char|Short|Int|Long|Half|Float|Double|(?<=Cuda))(Tensor|Storage)"
)

# Parsing one value yields whenever it needs the next value of the stream, so nesting uses no call stack.
type _ParseGenerator = Generator[None, Any, Any]


class LuaNode:
    """A table (`kind` is None), a function or a class instance. Nodes compare by identity, as in Lua."""

    def __init__(self, kind: str | None = None) -> None:
        self.kind = kind
        self.pairs: list[tuple[Any, Any]] = []  # not a dict, in which true and 1 are the same key
        self.upvalues: Any = None

    def get_fields(self) -> dict[str, Any]:
        return {key: value for key, value in self.pairs if isinstance(key, str)}

    def get_array_values(self) -> list[Any]:
        """The values under the keys 1, 2, ... up to the first gap."""
        by_number = {key: value for key, value in self.pairs if isinstance(key, float)}
        values: list[Any] = []
        while len(values) + 1 in by_number:
            values.append(by_number[len(values) + 1])
        return values


def parse_torch7(file: IO[bytes], *, text: bool) -> Any:
    """Return the file's root value. The width of a C long is not recorded, so both widths are tried."""
    failures = []
    for long_dtype in [torch.int64] if text else [torch.int64, torch.int32]:
        parser = _Parser((_TextReader if text else _BinaryReader)(file, long_dtype))
        try:
            return parser.parse_root()
        except UnreadableFileError as error:
            is_truncated = isinstance(error, TruncatedFileError)
            failures.append((len(parser.refs), is_truncated, file.tell(), str(error)))
    raise UnreadableFileError(max(failures)[-1])  # the attempt that parsed the most had the correct width


class _BinaryReader(BoundedReader):
    def __init__(self, file: IO[bytes], long_dtype: torch.dtype) -> None:
        super().__init__(file)
        self._long_dtype = long_dtype

    def read_integer(self) -> int:
        return int.from_bytes(self.read(4), "little", signed=True)

    def read_number(self) -> float:
        return float(struct.unpack("<d", self.read(8))[0])

    def read_string(self) -> bytes:
        return self.read(self.read_integer())

    def read_longs(self, count: int) -> list[int]:
        return self.read_array(count, torch.int64).tolist()

    def read_array(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return self.read_tensor(count, self._long_dtype if dtype == torch.int64 else dtype).to(dtype)


class _TextReader(_BinaryReader):
    def read_integer(self) -> int:
        return self.read_longs(1)[0]

    def read_number(self) -> float:
        return self.read_array(1, torch.float64).item()

    def read_string(self) -> bytes:
        return self.read_array(self.read_integer(), torch.uint8).numpy().tobytes()

    def read_array(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        self.require_bytes(count)
        position = f"at byte {self.file.tell():,}"
        if count == 0 or dtype.itemsize == 1:  # bytes are stored raw, and an empty array has no line
            raw = self.read_tensor(count, dtype)
            if count and self.read(1) != b"\n":
                raise make_corrupted_error(f"the string {position} is longer than it says")
            return raw
        line = self.file.readline()
        if not line.endswith(b"\n"):
            raise make_truncated_error(f"the line {position} has no end")
        kind = float if dtype.is_floating_point else int
        try:
            numbers = np.fromiter((kind(word[0]) for word in re.finditer(rb"\S+", line)), kind)
        except (ValueError, OverflowError):
            raise make_corrupted_error(f"the line {position} holds something other than numbers") from None
        if len(numbers) != count:
            raise make_corrupted_error(f"the line {position} holds {len(numbers):,} numbers, not {count:,}")
        return torch.from_numpy(numbers).to(dtype)


class _Parser:
    """Builds the graph of a Torch7 file's values, without recursion."""

    def __init__(self, stream: _BinaryReader) -> None:
        self._stream = stream
        self.refs: dict[int, Any] = {}
        self._storage_ids: set[int] = set()

    def parse_root(self) -> Any:
        stack, value, value_count = [self._parse_value()], None, 1
        while stack:
            try:
                stack[-1].send(value)
            except StopIteration as done:
                stack.pop()
                value = done.value
                continue
            stack.append(self._parse_value())
            value, value_count = None, value_count + 1
            if len(stack) > MAX_NESTING or value_count > MAX_VALUES:
                raise UnreadableFileError(
                    f"The file has over {MAX_VALUES:,} values or nests over {MAX_NESTING:,} deep. "
                    "Save the weights alone from Lua."
                )
        if self._stream.remaining_bytes:
            raise make_corrupted_error(f"{self._stream.remaining_bytes:,} bytes follow its Torch7 value")
        return value

    def _parse_value(self) -> _ParseGenerator:
        stream = self._stream
        tag = stream.read_integer()
        if tag == _NIL:
            return None
        if tag == _NUMBER:
            return stream.read_number()
        if tag == _STRING:
            return _decode_string(stream.read_string())
        if tag == _BOOLEAN:
            return stream.read_integer() == 1
        if tag == _OLD_FUNCTION:
            return (yield from self._parse_function(LuaNode("function")))
        if tag not in (_TABLE, _OBJECT, _FUNCTION_2014, _FUNCTION):
            raise UnreadableFileError(
                f"No Torch7 value starts with {tag}, found before byte {stream.file.tell():,}. "
                "The file is corrupted, or holds a class with a writer of its own: save the weights alone."
            )
        ref = stream.read_integer()
        if ref in self.refs:
            return self.refs[ref]
        node = self.refs[ref] = LuaNode()  # before its body, which may refer to it
        if tag == _TABLE:
            return (yield from self._parse_pairs(node, stream.read_integer()))
        if tag == _OBJECT:
            self.refs[ref] = yield from self._parse_object(node)
            return self.refs[ref]
        return (yield from self._parse_function(node))

    def _parse_function(self, node: LuaNode) -> _ParseGenerator:
        node.kind = "function"
        self._stream.read_string()  # bytecode, never run
        node.upvalues = yield  # they may define refs that are used later
        return node

    def _parse_pairs(self, node: LuaNode, count: int) -> _ParseGenerator:
        self._stream.require_bytes(count)
        for _ in range(count):
            key = yield
            node.pairs.append((key, (yield)))
        return node

    def _parse_object(self, node: LuaNode) -> _ParseGenerator:
        stream = self._stream
        name, version = stream.read_string(), 0.0
        if match := re.fullmatch(rb"V (\d+(\.\d*)?)", name):
            name, version = stream.read_string(), float(match[1])
        kind = node.kind = name.decode(errors="replace")
        if array := _ARRAY_CLASS.fullmatch(kind):
            dtype = STORAGE_DTYPES[array[1] or "Float"]
            if array[2] == "Tensor":
                return (yield from self._parse_tensor(dtype))
            storage = stream.read_array(stream.read_longs(1)[0], dtype)
            self._storage_ids.add(id(storage))
            return storage
        if kind.startswith("tds."):
            return (yield from self._parse_tds_container(node, stream.read_longs(1)[0]))
        if kind == "nn.GPU" or (kind == "nn.DataParallelTable" and version >= 2):
            yield  # which devices it used
        body = yield
        node.pairs = body.pairs if isinstance(body, LuaNode) else [("value", body)]
        return node

    def _parse_tds_container(self, node: LuaNode, count: int) -> _ParseGenerator:
        kind, node.kind = node.kind, None  # equivalent to tables
        if kind == "tds.Hash":
            return (yield from self._parse_pairs(node, count))
        if kind != "tds.Vec":
            return count  # an atomic counter
        self._stream.require_bytes(count)
        for index in range(count):
            node.pairs.append((index + 1.0, (yield)))
        return node

    def _parse_tensor(self, dtype: torch.dtype) -> _ParseGenerator:
        stream = self._stream
        dimensions = stream.read_integer()
        if not 0 <= dimensions <= MAX_DIMENSIONS:
            raise make_corrupted_error(f"a tensor claims {dimensions} dimensions")
        shape, strides = stream.read_longs(dimensions), stream.read_longs(dimensions)
        (offset,) = stream.read_longs(1)
        storage = yield
        if dimensions == 0:  # empty: Torch7 has no scalar tensors
            return torch.empty(0, dtype=dtype)
        if id(storage) not in self._storage_ids or storage.dtype != dtype:
            raise make_corrupted_error(f"a tensor of shape {shape} has no storage of its type")
        return make_strided_view(storage, offset - 1, shape, strides)


def _decode_string(data: bytes) -> str | bytes:
    """Lua has one type for text and for binary data, so a string that is not UTF-8 stays bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
