"""Decompose sparse tensors into their dense components, and rebuild them."""

from collections.abc import Sequence
from functools import cache

import torch

from cloudckpt._device import torch_compat

_ROW_COMPONENTS = "crow_indices", "col_indices", "values"
_COLUMN_COMPONENTS = "ccol_indices", "row_indices", "values"
COMPONENT_NAMES = {
    "sparse_coo": ("indices", "values"),
    "sparse_csr": _ROW_COMPONENTS,
    "sparse_bsr": _ROW_COMPONENTS,
    "sparse_csc": _COLUMN_COMPONENTS,
    "sparse_bsc": _COLUMN_COMPONENTS,
}


def get_layout_name(tensor: torch.Tensor) -> str:
    return _format_layout(tensor.layout)


@cache
def _format_layout(layout: torch.layout) -> str:
    return str(layout).removeprefix("torch.")


def get_components(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_sparse:
        return torch_compat.get_coo_components(tensor.detach())
    return [getattr(tensor.detach(), name)() for name in COMPONENT_NAMES[get_layout_name(tensor)]]


def build_tensor(
    layout: str, shape: list[int], coalesced: bool, components: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Raises RuntimeError for invalid indices, which would let a checkpoint write out of bounds.

    The result is on the CPU, since a failed check on a GPU makes the device unusable for the process.
    """
    *indices, values = (component.cpu() for component in components)
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(
            indices[0], values, shape, device="cpu", is_coalesced=coalesced, check_invariants=True
        )
    compressed, plain = indices
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=getattr(torch, layout), device="cpu", check_invariants=True
    )
