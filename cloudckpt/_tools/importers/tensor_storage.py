"""Builds tensors from raw bytes. Every size that a file declares is validated before use."""

import io
import math
from collections.abc import Sequence
from typing import IO

import torch

from cloudckpt._device import torch_compat
from cloudckpt._tools.importers.formats import UnreadableFileError, make_corrupted_error, make_truncated_error

MAX_DIMENSIONS = 64
# With a stride of 0, a few bytes represent any number of elements, and each would be stored.
MAX_REPEATED_ELEMENTS = 2**22
_BLOCK_BYTES = 16 * 2**20

# Torch7 and PyTorch name their storage classes after the same stems.
STORAGE_DTYPES = {
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "Float": torch.float32,
    "Double": torch.float64,
    "Bool": torch.bool,
    "BFloat16": torch.bfloat16,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "Untyped": torch.uint8,
}


def reject_newer_dtype(name: str) -> None:
    """Report a dtype that needs a newer torch, so that it is not treated as corruption or dropped."""
    if missing := torch_compat.describe_if_missing_dtype(name.removeprefix("torch.")):
        raise UnreadableFileError(f"The file holds {missing}. Import it with that torch.")


class BoundedReader:
    """A file of known length that raises on a read past its end."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._size = file.seek(0, io.SEEK_END)
        file.seek(0)

    @property
    def remaining_bytes(self) -> int:
        return self._size - self.file.tell()

    def require_bytes(self, count: int) -> None:
        if count < 0:
            raise make_corrupted_error(f"a length before byte {self.file.tell():,} is negative")
        if count > self.remaining_bytes:
            raise make_truncated_error(
                f"{count:,} bytes are due at byte {self.file.tell():,} and {self.remaining_bytes:,} are left"
            )

    def read(self, count: int) -> bytes:
        self.require_bytes(count)
        return _read_exact_bytes(self.file, count)

    def read_tensor(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        self.require_bytes(count * dtype.itemsize)
        return read_elements(self.file, count, dtype)


def read_elements(file: IO[bytes], count: int, dtype: torch.dtype) -> torch.Tensor:
    elements = torch.empty(count, dtype=dtype)
    memory = elements.view(torch.uint8).numpy().data
    for start in range(0, len(memory), _BLOCK_BYTES):
        memory[start : start + _BLOCK_BYTES] = _read_exact_bytes(file, min(_BLOCK_BYTES, len(memory) - start))
    return elements


def _read_exact_bytes(file: IO[bytes], count: int) -> bytes:
    data = file.read(count)
    if len(data) < count:
        raise make_truncated_error("it ended while it was read")
    return data


def make_strided_view(
    storage: torch.Tensor, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    """Return a strided view of a flat `storage`. `offset` counts elements from 0."""
    if len(shape) != len(strides) or len(shape) > MAX_DIMENSIONS or min(offset, 0, *shape, *strides) < 0:
        raise make_corrupted_error("a tensor has an impossible shape, stride or offset")
    count = math.prod(shape)
    if max(count, math.prod(filter(None, shape))) > len(storage) + MAX_REPEATED_ELEMENTS:
        raise UnreadableFileError(
            f"A tensor of shape {list(shape)} rests on only {len(storage):,} stored elements. "
            "The file is corrupted, or the tensor must be saved again after .contiguous()."
        )
    if count == 0:
        return storage.new_empty(tuple(shape))
    strides = [stride if size > 1 else 1 for size, stride in zip(shape, strides, strict=True)]
    if offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= len(storage):
        raise make_corrupted_error(
            f"a tensor of shape {list(shape)} reaches past its {len(storage):,} stored elements"
        )
    return storage[offset:].as_strided(tuple(shape), strides)
