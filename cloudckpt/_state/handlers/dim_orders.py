"""The memory order of the dimensions of an optimizer's state tensors.

`eigh` and `qr` return column-major matrices, whose products round differently from those of row-major copies.
An optimizer that keeps them, such as SOAP, resumes exactly only if that order is restored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cloudckpt._device.memory import is_plain_tensor
from cloudckpt._state.values.collector import CapturedTensor
from cloudckpt._state.values.traversal import find_placeholders


def find_nondefault_orders(
    tensors: list[CapturedTensor], parameters: list[torch.Tensor]
) -> dict[str, list[int]]:
    """Map each tensor that is neither row-major nor strided like a parameter to its order."""
    parameter_layouts = {
        (parameter.shape, parameter.stride()) for parameter in parameters if _is_permuted(parameter)
    }
    return {
        tensor.name: _get_dim_order(data)
        for tensor in tensors
        if isinstance(data := tensor.data, torch.Tensor) and not data.is_contiguous()
        if _is_permuted(data)
        and data.shape == tensor.shape
        and (data.shape, data.stride()) not in parameter_layouts
    }


def apply_orders(saved: Any, orders: dict[str, list[int]]) -> None:
    """Make each placeholder in `saved` that `orders` names build its tensor in that order."""
    for placeholder in find_placeholders(saved) if orders else ():
        if placeholder.tag == "tensor" and (order := orders.get(placeholder.names[0])):
            placeholder.build = partial(_build_in_order, placeholder.build, order)


def _build_in_order(build: Callable[..., Any], order: list[int], tensor: torch.Tensor) -> Any:
    if type(tensor) is torch.Tensor and _get_dim_order(tensor) != order:
        # The new memory replaces the old, so only one tensor at a time is held twice.
        tensor.data = torch.empty_permuted(
            tensor.shape, order, dtype=tensor.dtype, device=tensor.device
        ).copy_(tensor)
    return build(tensor)


def _is_permuted(tensor: torch.Tensor) -> bool:
    if not is_plain_tensor(tensor) or tensor.is_contiguous():
        return False
    return all(tensor.stride()) and _get_dim_order(tensor) != list(range(tensor.ndim))


def _get_dim_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])
