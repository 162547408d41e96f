"""Detect and describe mismatches between a saved tensor and its target."""

from collections.abc import Mapping, Sequence

import torch
from torch.nn.parameter import is_lazy

from cloudckpt._device.memory import DTYPES, can_cast, has_memory, is_plain_tensor
from cloudckpt._device.shards import get_local_shard, get_local_tensor, is_dtensor
from cloudckpt._device.sparse import get_layout_name
from cloudckpt._device.subclasses import flatten_subclass, is_composite
from cloudckpt._format.manifest import StoredTensor
from cloudckpt._format.nodes import get_short_name
from cloudckpt._state.values.placeholders import TENSOR_TAGS, Placeholder

type StoredTensors = Mapping[str, StoredTensor]  # a checkpoint's tensors, by name
_PLAIN_TENSOR_LABEL = "plain tensor"
META_DEVICE_MESSAGE = "is on the meta device; give it memory with to_empty() first"
FREED_STORAGE_MESSAGE = "has had its memory freed; give it memory again first"


def format_tensor_mismatch(target: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> str:
    """Describe how `target` differs from a saved tensor of that `dtype` and `shape`."""
    target_shape = shape if is_lazy(target) else target.shape
    target_label, saved_label = (str(name).removeprefix("torch.") for name in (target.dtype, dtype))
    return f"is {target_label} {list(target_shape)} here and {saved_label} {list(shape)} in the checkpoint"


def find_tensor_mismatch(stored: StoredTensors, saved: Placeholder, target: torch.Tensor) -> str | None:
    """How the target tensor differs in shape or dtype from the stored one, if it does."""
    is_plain = is_plain_tensor(target) and not saved.subclass
    if not is_plain and (mismatch := _find_sharding_mismatch(target) or _find_class_mismatch(saved, target)):
        return mismatch
    dtype, shape = _get_dtype_and_shape(stored, saved)
    if target.dtype != dtype or not (is_lazy(target) or target.shape == shape):
        return format_tensor_mismatch(target, dtype, shape)
    if saved.subclass:
        return _find_component_mismatch(stored, saved.subclass.components, flatten_subclass(target)[0])
    return None


def _find_class_mismatch(saved: Placeholder, target: torch.Tensor) -> str | None:
    target_label = type(target).__name__ if is_composite(target) else _PLAIN_TENSOR_LABEL
    saved_label = get_short_name(saved.subclass.name) if saved.subclass else _PLAIN_TENSOR_LABEL
    if target_label == saved_label:
        return None
    return f"is a {target_label} here and a {saved_label} in the checkpoint"


def _find_component_mismatch(
    stored: StoredTensors, saved: dict[str, Placeholder], target: dict[str, torch.Tensor]
) -> str | None:
    if saved.keys() != target.keys():
        return f"is made of {', '.join(target)} here and of {', '.join(saved)} in the checkpoint"
    for name, component in saved.items():
        if mismatch := find_tensor_mismatch(stored, component, target[name]):
            return f"has a {name} that {mismatch}"
    return None


def get_castable_dtype(stored: StoredTensors, saved: object, target: torch.Tensor) -> torch.dtype | None:
    """Return the saved tensor's dtype, if a cast between floating dtypes makes it match `target`."""
    if type(saved) is not Placeholder or saved.tag not in TENSOR_TAGS or target.is_meta:
        return None
    is_subclass = saved.subclass or is_composite(target)
    if is_subclass or saved.layout != get_layout_name(target) or _find_sharding_mismatch(target):
        return None
    dtype, shape = _get_dtype_and_shape(stored, saved)
    return dtype if can_cast(dtype, target.dtype) and (is_lazy(target) or target.shape == shape) else None


def _get_dtype_and_shape(stored: StoredTensors, saved: Placeholder) -> tuple[torch.dtype, tuple[int, ...]]:
    if saved.subclass:
        return saved.dtype, saved.shape
    data = stored[saved.names[-1]]
    return DTYPES[data.dtype], data.shape if saved.tag == "tensor" else saved.shape


def _find_sharding_mismatch(target: torch.Tensor) -> str | None:
    if is_dtensor(target):
        try:
            get_local_shard(target)
        except ValueError as error:
            return f"is a DTensor, and {error}; redistribute it first"
    return None


def is_storage_freed(target: torch.Tensor) -> bool:
    """Whether its storage was shrunk, as offloading does. torch's copy into it would crash the process."""
    local = get_local_tensor(target)
    return is_plain_tensor(local) and not local.is_meta and not has_memory(local)
