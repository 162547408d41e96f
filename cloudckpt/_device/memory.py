"""Tensor memory as regions and byte views, and detection of tied tensors."""

import ctypes
import sys
from collections.abc import Hashable

import torch

from cloudckpt._device import torch_compat
from cloudckpt._errors import ConfigError
from cloudckpt._format.manifest import ITEM_SIZES

if sys.byteorder != "little":
    raise ConfigError("Checkpoints hold little-endian tensors. Use a little-endian machine.")

DTYPES = torch_compat.DtypeTable({name: getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)})
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Tensors are copied as integers, which preserves every bit and works for dtypes that have no copy kernel.
_BIT_DTYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_IMAGINARY_SIGN = -(1 << 31)  # of a 4-byte complex number, as an int32


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a dense `Tensor` or `Parameter`, and not a subclass."""
    is_base_type = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
    return is_base_type and tensor.layout is torch.strided and not tensor.is_nested


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor's storage still holds all its elements.

    Weight offloading shrinks a storage, while its views keep their shape and offset.
    """
    if not (size := tensor.nbytes):
        return True
    if not tensor.is_contiguous():
        dims = zip(tensor.shape, tensor.stride(), strict=True)
        last_index = sum((length - 1) * stride for length, stride in dims)
        size = (last_index + 1) * tensor.itemsize
    if offset := int(tensor.storage_offset()):
        size += offset * tensor.itemsize
    return size <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0


def can_cast(saved: torch.dtype, target: torch.dtype) -> bool:
    """Whether these are two different floating dtypes, neither of which packs two values in an element."""
    return saved != target and all(
        dtype.is_floating_point and not str(dtype).endswith("x2") for dtype in (saved, target)
    )


def get_view_key(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return a key that is equal for tensors that are the same view of the same memory."""
    address = tensor.data_ptr() or (tensor.untyped_storage(), tensor.storage_offset())
    return address, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu or tensor.device


def view_as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(_BIT_DTYPE_BY_SIZE[tensor.element_size()])


def resolve_signs(tensor: torch.Tensor) -> torch.Tensor:
    """Apply the tensor's lazy conjugation and negation. It is copied only if it has either."""
    if tensor.is_conj() and DTYPE_NAMES.get(tensor.dtype) == "bcomplex32":  # torch has no kernel for it
        return (view_as_integers(tensor.conj()) ^ _IMAGINARY_SIGN).view(tensor.dtype)
    return tensor.resolve_conj().resolve_neg()


def copy_or_replace(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Copy `value` into a `target` that has no direct view, and return it. If impossible, return `value`."""
    if target.is_sparse:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            return target.copy_(value)
    if not is_plain_tensor(target) or not (target.numel() and has_memory(target)):
        return value
    # The tensor is conjugate or expanded. If expanded, `value` must be constant along its broadcast dims.
    distinct = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    bits = view_as_integers(value)
    if 0 in target.stride() and not torch.equal(bits[distinct].expand_as(bits), bits):
        return value
    with torch.inference_mode():
        destination, source = target.detach()[distinct], value[distinct]
        if destination.is_conj():
            destination, source = destination.conj(), resolve_signs(source.conj())
        destination.copy_(source)
    return target


def synchronize_devices(devices: set[torch.device]) -> None:
    """Wait for pending kernels. Copies run on side streams, which would not wait for them."""
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)


_AddressSpace = ctypes.c_ubyte * (1 << 62)
_FIRST_ADDRESS = 1  # a buffer cannot begin at 0


class DirectViewFactory:
    """Makes zero-copy byte views of tensors. Each view keeps all the tensors alive.

    The views are slices of one buffer that spans the address space, so no tensor needs its own buffer object.
    Converting through NumPy would be slower, and would make the storage permanently unresizable.
    """

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []
        span = _AddressSpace.from_address(_FIRST_ADDRESS)
        span.owner = self._tensors  # type: ignore[attr-defined]
        self._memory = memoryview(span).cast("B")

    def get_view(self, tensor: torch.Tensor) -> memoryview | None:
        """Return a zero-copy view of the tensor's bytes, or None unless it is a contiguous CPU tensor."""
        if not (tensor.is_cpu and tensor.is_contiguous()):
            return None
        self._tensors.append(tensor)
        start = tensor.data_ptr() - _FIRST_ADDRESS
        return self._memory[start : start + tensor.nbytes]


class TieDetector:
    """`get_view_key` at a fraction of its time and memory, since few tensors share an address."""

    def __init__(self) -> None:
        self._first_by_address: dict[int, torch.Tensor] = {}

    def get_key(self, tensor: torch.Tensor) -> Hashable:
        """Return a key that is equal for tensors that are the same view of the same memory."""
        address = tensor.data_ptr()
        first = self._first_by_address.setdefault(address, tensor)
        if first is tensor or get_view_key(first) == get_view_key(tensor):
            return address
        return get_view_key(tensor)
