"""Call an optimizer's `load_state_dict`, after its state is matched and read."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.optim import Optimizer

from cloudckpt._device import torch_compat
from cloudckpt._device.memory import is_plain_tensor
from cloudckpt._device.shards import get_local_tensor
from cloudckpt._state import optimizers
from cloudckpt._state.optimizers import get_parameters
from cloudckpt._state.parameter_names import get_dtype_name

# State of torch's own optimizers that has the shape and the dtype of its parameter.
PER_ELEMENT_KEYS = frozenset(
    [
        "acc_delta",
        "ax",
        "exp_avg",
        "exp_avg_sq",
        "exp_inf",
        "grad_avg",
        "max_exp_avg_sq",
        "momentum_buffer",
        "square_avg",
        "step_size",
        "sum",
    ]
)


def uses_default_load(optimizer: Any) -> bool:
    return getattr(optimizer.load_state_dict, "__func__", None) is Optimizer.load_state_dict


def iter_parameter_states(
    standard_state: dict[str, Any], parameters: list[torch.Tensor]
) -> Iterator[tuple[Any, dict[str, Any], Any]]:
    """Yield each parameter that has state in `standard_state`, with its group and that state."""
    positions = ((group, index) for group in standard_state["param_groups"] for index in group["params"])
    for parameter, (group, index) in zip(parameters, positions, strict=True):
        if isinstance(entry := standard_state["state"].get(index), dict):
            yield parameter, group, entry


def get_parameter_states(chain: list[Any], parameter: torch.Tensor) -> list[dict[Any, Any]]:
    """Return the distinct state dicts that the optimizers in `chain` keep for `parameter`."""
    tables = (getattr(member, "state", None) for member in chain)
    found = (table.get(parameter) for table in tables if isinstance(table, dict))
    return list({id(entry): entry for entry in found if isinstance(entry, dict)}.values())


def set_parameter_state(member: Any, parameter: torch.Tensor, entry: dict[Any, Any] | None) -> None:
    if isinstance(table := getattr(member, "state", None), dict):
        table.pop(parameter, None)
        if entry:
            table[parameter] = entry


def load_optimizer_state(chain: list[Any], state_dict: Any, saved_dtypes: dict[int, str]) -> None:
    """Load `state_dict`, and preserve its values exactly as they were saved.

    torch may cast state to its parameter's dtype, and rebuilds every iterable. That would round the float32
    moments of bfloat16 weights, convert indices to floats, and corrupt strings, so those values are
    reassigned. `saved_dtypes` has, by id, the former dtype of each parameter whose state is cast with it.
    """
    optimizer, preserved = chain[0], []
    is_default_load = uses_default_load(optimizer) and not any(torch_compat.get_load_hook_flags(optimizer))
    sizes = optimizers.get_group_sizes(optimizer.param_groups)
    for standard_state in optimizers.iter_standard_states(state_dict, sizes):
        for parameter, _, entry in iter_parameter_states(standard_state, get_parameters(optimizer)):
            saved_dtype = saved_dtypes.get(id(parameter))
            for key, value in entry.items():
                if _must_preserve_value(parameter, key, value, saved_dtype, is_default_load):
                    preserved.append((parameter, key, value))
                    if is_default_load:
                        entry[key] = torch.empty(0, device="cpu")  # so that no second copy is made
        if is_default_load:
            standard_state["param_groups"] = list(map(_convert_to_range, standard_state["param_groups"]))
    call_load_state_dict(chain, state_dict, cast=bool(saved_dtypes))
    if zero := optimizers.find_zero_optimizer(chain):
        # Otherwise the local optimizer would keep what the checkpoint lacks, have a fused optimizer's `step`
        # on the wrong device, and hold its state a second time in `zero.state`.
        for parameter in get_parameters(zero.optim):
            set_parameter_state(zero.optim, parameter, zero.state.get(parameter))
        zero.state.clear()
    for parameter, key, value in preserved:
        for entry in get_parameter_states(chain, parameter):
            if is_default_load or _is_cast_of(entry.get(key), value, parameter.dtype):
                entry[key] = value


def call_load_state_dict(chain: list[Any], state_dict: Any, *, cast: bool) -> None:
    """With `cast`, torch casts the state to each parameter's dtype. Otherwise it keeps the saved dtypes.

    The choice is always explicit, because torch's default differs between its versions.
    """
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        if preserve_dtype := torch_compat.find_state_dtype_context():
            stack.enter_context(preserve_dtype(not cast))
        elif not cast:
            for member in chain:
                with suppress(AttributeError):  # a wrapper that skips `Optimizer.__init__` has no hooks
                    _add_dtype_hooks(member, stack)
        chain[0].load_state_dict(state_dict)


def _add_dtype_hooks(optimizer: Any, stack: ExitStack) -> None:
    """For a torch that always casts: undo the cast before any other hook or subclass sees the state.

    Hooks reach a state dict of any layout. `load_optimizer_state` covers load code that runs no hooks.
    """
    states: list[dict[str, Any]] = []

    def undo_casts(loaded: Any) -> None:
        for parameter, _, entry in iter_parameter_states(states.pop(), get_parameters(loaded)):
            current = loaded.state.get(parameter, {})
            for key in entry.keys() & current.keys() - {"step"}:
                current[key] = _undo_cast(current[key], entry[key], parameter.dtype)

    stack.enter_context(optimizer.register_load_state_dict_pre_hook(lambda _, state: states.append(state)))
    stack.enter_context(optimizer.register_load_state_dict_post_hook(undo_casts, prepend=True))


def _undo_cast(loaded: Any, saved: Any, dtype: torch.dtype) -> Any:
    if isinstance(saved, torch.Tensor):
        was_cast = saved.dtype != dtype and _is_cast_of(loaded, saved, dtype)
        return saved.to(loaded.device) if was_cast else loaded
    if type(loaded) is dict and isinstance(saved, dict):
        return {key: _undo_cast(item, saved.get(key), dtype) for key, item in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(_undo_cast(item, old, dtype) for item, old in zip(loaded, saved, strict=True))
    return loaded


def _convert_to_range(group: dict[str, Any]) -> dict[str, Any]:
    """torch searches a group's indices once for each state tensor, which takes O(1) in a range."""
    indices = group["params"]
    span = range(indices[0], indices[0] + len(indices)) if indices and type(indices[0]) is int else range(0)
    return {**group, "params": span} if list(span) == indices else group


def relink_param_groups(chain: list[Any], previous_groups: list[dict[str, Any]]) -> None:
    """Share the new list of groups that a load creates, or a wrapper would miss learning rate changes."""
    new_groups = (member.param_groups for member in chain if member.param_groups is not previous_groups)
    loaded = next(new_groups, previous_groups)
    for member in reversed(chain):  # from the inside, since an outer one may only forward the attribute
        if member.param_groups is not loaded:
            member.param_groups = loaded


def _must_preserve_value(
    parameter: torch.Tensor, key: Any, value: Any, saved_dtype: str | None, is_default_load: bool
) -> bool:
    if isinstance(value, torch.Tensor):
        is_per_element = value.ndim > 0 or key in PER_ELEMENT_KEYS
        follows_parameter = is_per_element and get_dtype_name(value) == saved_dtype
        return key != "step" and value.dtype != parameter.dtype and not follows_parameter
    is_history = isinstance(value, list) and any(isinstance(item, torch.Tensor) for item in value)
    return is_default_load and isinstance(value, Iterable) and not (saved_dtype and is_history)


def _is_cast_of(loaded: object, saved: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether the optimizer's custom load code left nothing but torch's cast of the saved tensor."""
    if not isinstance(loaded, torch.Tensor) or loaded.dtype != dtype or loaded.shape != saved.shape:
        return False
    loaded_local, saved_local = get_local_tensor(loaded), get_local_tensor(saved)
    return not (is_plain_tensor(loaded_local) and is_plain_tensor(saved_local)) or torch.allclose(
        loaded_local, saved_local.to(loaded_local), 0, 0, equal_nan=True
    )
