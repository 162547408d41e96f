"""NumPy's number types, and byte views of arrays and tensors."""

from typing import Any

import numpy as np
import torch

_NUMBER_CODES = ("b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16")
# Scripts collect long lists of these numbers, so they have fast paths.
NUMBER_DTYPES: dict[str, np.dtype[Any]] = {dtype.str: dtype for dtype in map(np.dtype, _NUMBER_CODES)}
NUMBER_DESCRIPTIONS: dict[type, str] = {dtype.type: dtype.str for dtype in NUMBER_DTYPES.values()}


def get_array_bytes(value: np.ndarray[Any, Any] | np.generic) -> memoryview:
    """Return its bytes in row-major order. Those of a contiguous array are not copied."""
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data if value.nbytes else memoryview(b"")


def can_overwrite_array(target: np.ndarray[Any, Any], saved: Any) -> bool:
    return target.flags.writeable and (target.shape, target.dtype) == (saved.shape, saved.dtype)


def to_byte_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Return the tensor's bytes as a flat array, which shares its memory if that is on the CPU."""
    if not tensor.numel():
        return np.empty(0, np.uint8)
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy()
