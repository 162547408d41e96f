"""Detect optimizers and their wrappers, and inspect their state dicts."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from cloudckpt._device import torch_compat

# The key that a checkpoint adds to a wrapper's state dict, for the wrapped optimizers that it omits.
WRAPPED_OPTIMIZERS_KEY = "wrapped_optimizers"
_NON_OPTIMIZER_TYPES = torch.Tensor, nn.Module, Mapping, type


def is_optimizer(value: Any) -> bool:
    """Whether `value` has a state dict and parameter groups. Many wrappers do not subclass `Optimizer`."""
    if isinstance(value, _NON_OPTIMIZER_TYPES):
        return False
    try:
        has_methods = callable(value.state_dict) and callable(value.load_state_dict)
        is_object = has_methods and hasattr(value, "__dict__")
        return is_object and _is_param_group_list(value.param_groups, torch.Tensor)
    except (AttributeError, KeyError):  # an object that exposes a dict's keys as attributes raises KeyError
        return False


def is_optimizer_state(value: object) -> bool:
    """Whether `value` has the layout of `Optimizer.state_dict()`."""
    if not isinstance(value, dict) or not isinstance(value.get("state"), dict):
        return False
    return _is_param_group_list(value.get("param_groups"), (int, str))


def _is_param_group_list(groups: object, parameter_type: type | tuple[type, ...]) -> bool:
    return isinstance(groups, list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list)
        and all(isinstance(parameter, parameter_type) for parameter in group["params"])
        for group in groups
    )


def get_parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def get_group_sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def get_optimizer_chain(optimizer: Any) -> list[Any]:
    """Return `optimizer` and the optimizers that it wraps, outermost first."""
    chain, outer_ids = [optimizer], set(map(id, get_parameters(optimizer)))
    for wrapper in chain:
        for value in vars(wrapper).values():
            if is_optimizer(value) and not any(value is known for known in chain):
                inner_ids = set(map(id, get_parameters(value)))
                if inner_ids <= outer_ids or inner_ids & outer_ids:
                    chain.append(value)
    return chain


def get_wrapped_optimizers(chain: list[Any]) -> dict[str, Any]:
    """Return the optimizers of `chain` except the outermost, by the attributes that hold them."""
    inner_ids = set(map(id, chain[1:]))
    attributes = {id(value): (name, value) for wrapper in chain for name, value in vars(wrapper).items()}
    return dict(pair for key, pair in attributes.items() if key in inner_ids)


def is_state_omitted(optimizer: Any, state_dict: Any) -> bool:
    """Whether `optimizer` has a per-parameter tensor, such as `exp_avg`, whose key is not in `state_dict`."""
    state = getattr(optimizer, "state", None)
    entries = map(state.get, get_parameters(optimizer)) if isinstance(state, dict) else ()
    items = (item for entry in entries if isinstance(entry, dict) for item in entry.items())
    missing_keys = {key for key, value in items if isinstance(value, torch.Tensor)}
    pending = [state_dict]
    while missing_keys and pending:
        value = pending.pop()
        if value is optimizer:
            return False
        if isinstance(value, dict):
            missing_keys.difference_update(value)
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
    return bool(missing_keys)


def find_zero_optimizer(chain: list[Any]) -> Any:
    """Return the `ZeroRedundancyOptimizer`, or None. Its `optim` has the state of this rank's parameters."""
    module = sys.modules.get("torch.distributed.optim")  # slow to import, and loaded if there is one
    zero_class = getattr(module, "ZeroRedundancyOptimizer", ())
    return next((optimizer for optimizer in chain if isinstance(optimizer, zero_class)), None)


def find_remote_indices(zero: Any) -> set[int]:
    """Return the indices of the parameters whose state `zero` keeps on other ranks."""
    local_ids = set(map(id, get_parameters(zero.optim)))
    return {index for index, parameter in enumerate(get_parameters(zero)) if id(parameter) not in local_ids}


def get_local_state_dict(chain: list[Any]) -> Any:
    """Return the state dict. If the state is partitioned over ranks, it has only this rank's partition."""
    zero = find_zero_optimizer(chain)
    with torch_compat.skip_zero_gather(zero) if zero else nullcontext():
        return chain[0].state_dict()


def iter_standard_states(state: Any, group_sizes: list[int]) -> Iterator[dict[str, Any]]:
    """Yield each dict in `state` that has torch's layout and these `group_sizes`, outermost first."""
    if isinstance(state, dict):
        is_standard = is_optimizer_state(state)
        if is_standard and get_group_sizes(state["param_groups"]) == group_sizes:
            yield state
        for key, value in state.items():
            if not is_standard or key not in ("state", "param_groups"):
                yield from iter_standard_states(value, group_sizes)
