"""Tensor subclasses that expose their inner tensors through torch's `__tensor_flatten__` protocol."""

from collections.abc import Iterator
from typing import Any

import torch

from cloudckpt._device.memory import get_view_key, is_plain_tensor
from cloudckpt._device.shards import get_local_tensor

# DTensors, the results of pending collectives, and jagged tensors.
_EXCLUDED_MODULES = ("torch.distributed.", "torch.nested.")
_BASE_TENSOR_TYPES = torch.Tensor, torch.nn.Parameter


def is_composite(value: object) -> bool:
    """Whether `value` is a tensor whose class implements the flatten protocol."""
    return (
        type(value) not in _BASE_TENSOR_TYPES
        and isinstance(value, torch.Tensor)
        and has_flatten_protocol(type(value))
    )


def has_flatten_protocol(cls: object) -> bool:
    return (
        isinstance(cls, type)
        and issubclass(cls, torch.Tensor)
        and not cls.__module__.startswith(_EXCLUDED_MODULES)
        and hasattr(cls, "__tensor_flatten__")
        and hasattr(cls, "__tensor_unflatten__")
    )


def list_safe_globals() -> list[object]:
    """Return the classes and functions on `torch.load`'s allowlist. torchao adds its own on import."""
    return [item[0] if isinstance(item, tuple) else item for item in torch.serialization.get_safe_globals()]


def flatten_subclass(tensor: Any) -> tuple[dict[str, Any], Any]:
    """Return the inner tensors by name, and the context: the other data needed to rebuild `tensor`."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def get_inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return [] for a non-composite tensor, and for one that fails to flatten, which a save rejects."""
    try:
        components = flatten_subclass(tensor)[0].values() if is_composite(tensor) else ()
    except (NotImplementedError, AttributeError):
        return []
    return [component for component in components if isinstance(component, torch.Tensor)]


def collect_tensor_classes(tensor: torch.Tensor) -> set[type]:
    return {type(tensor)}.union(*map(collect_tensor_classes, get_inner_tensors(tensor)))


def iter_leaf_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the tensors that hold the data of `tensor` in this process."""
    tensor = get_local_tensor(tensor)
    if components := get_inner_tensors(tensor):
        for component in components:
            yield from iter_leaf_tensors(component)
    else:
        yield tensor


def clone_tensor(tensor: Any) -> Any:
    """A subclass is cloned component by component, since some, such as torchao's states, lack `clone`."""
    if not is_composite(tensor):
        return tensor.detach().clone()
    inner, context = flatten_subclass(tensor)
    copies = {name: clone_tensor(component) for name, component in inner.items()}
    return tensor.__tensor_unflatten__(copies, context, tensor.shape, tensor.stride())


def copy_context(target: torch.Tensor, rebuilt: torch.Tensor) -> None:
    """Copy the attributes of `rebuilt`, except its inner tensors, to `target` in place."""
    inner = flatten_subclass(target)[0]
    vars(target).update({name: value for name, value in vars(rebuilt).items() if name not in inner})


def get_memory_key(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return a key that is equal for tied tensors."""
    return tuple(
        get_view_key(leaf) if is_plain_tensor(leaf) else id(leaf) for leaf in iter_leaf_tensors(tensor)
    )
