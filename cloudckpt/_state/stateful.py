"""Get and set the state of stateful objects, and remove wrappers such as DDP from a module's keys."""

import random
from collections import OrderedDict
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from cloudckpt._device.subclasses import get_memory_key
from cloudckpt._device.torch_compat import (
    get_submodules,
    get_wrapped_child_name,
    overrides_method,
    unwrap_module,
)
from cloudckpt._state.accelerate import get_accelerator_state, is_accelerator, load_accelerator_state
from cloudckpt._state.values.adapters.registry import get_type_adapter
from cloudckpt._state.values.traversal import build_state_dict


class StateAccessor(NamedTuple):
    """The getter and setter of an object's state."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def get_state_accessor(value: object) -> StateAccessor | None:
    """Return the accessor of `value`, or None if it is not a stateful object."""
    if isinstance(value, torch.Generator):
        return StateAccessor(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return StateAccessor(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        generator = value.bit_generator
        return StateAccessor(
            lambda: generator.state, lambda state: setattr(generator, "state", validate_rng_position(state))
        )
    if isinstance(value, np.random.RandomState):
        return StateAccessor(
            lambda: value.get_state(legacy=False), lambda state: value.set_state(validate_rng_position(state))
        )
    if is_accelerator(value):
        return StateAccessor(partial(get_accelerator_state, value), partial(load_accelerator_state, value))
    if isinstance(value, Mapping) and get_type_adapter(type(value)):
        return None  # on attribute access, a config would resolve that key and some dicts would insert it
    try:
        get_state, set_state = value.state_dict, value.load_state_dict  # type: ignore[attr-defined]
    except (AttributeError, KeyError):  # a dict that exposes its keys as attributes raises KeyError
        return None
    is_usable = callable(get_state) and callable(set_state) and not isinstance(value, type)
    return StateAccessor(get_state, set_state) if is_usable else None


def validate_rng_position(state: Any) -> Any:
    """Validate a NumPy generator's state. With an invalid position, NumPy would read out of bounds."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and state.get("buffer_pos", 0) >= 0):
        raise ValueError("the generator's position is out of range")
    return state


def _get_child(module: nn.Module | None, name: str) -> nn.Module | None:
    return get_submodules(module)[name] if module is not None and name in get_submodules(module) else None


def make_key_unwrapper(root: nn.Module) -> Callable[[str], str]:
    """Return a function that removes wrappers from keys of `root`. An ordinary child named "module" stays."""
    if not any(get_wrapped_child_name(module) for module in root.modules()):
        return lambda key: key

    def unwrap_key(key: str) -> str:
        module: nn.Module | None = root
        names = []
        for name in key.split("."):
            while module is not None and (child := get_wrapped_child_name(module)) and name != child:
                module = _get_child(module, child)  # a hook has already removed this wrapper's name
            if module is None or name != get_wrapped_child_name(module):
                names.append(name)
            module = _get_child(module, name)
        return ".".join(names)

    return unwrap_key


def find_state_module(module: nn.Module, saved_names: Set[str] | None = None) -> nn.Module:
    """Return the module whose `state_dict` to save, or whose `load_state_dict` receives `saved_names`.

    Usually that is the unwrapped module. But torch's wrappers ignore the result of its `state_dict` override.
    If the override only omits or converts weights, the wrapper's state dict is saved, since it loses nothing.
    Entries with the wrapper's names are loaded by the wrapper, since the inner module expects other names.
    """
    inner = unwrap_module(module)
    if inner is module or not overrides_method(inner, "state_dict"):
        return inner
    try:
        states = [module.state_dict(), nn.Module.state_dict(inner), inner.state_dict()]
    except TypeError:  # the override lacks the arguments that a wrapper passes
        return inner
    outer, default, overridden = map(_get_memory_keys, (module, inner, inner), states)
    names_match = overridden.keys() <= outer.keys() if saved_names is None else saved_names == outer.keys()
    return module if names_match and outer == default != overridden else inner


def _get_memory_keys(module: nn.Module, state: Mapping[str, Any]) -> dict[str, object]:
    unwrap_key = make_key_unwrapper(module)
    return {
        unwrap_key(key): get_memory_key(value)
        if torch.is_tensor(value) and not key.endswith("_extra_state")
        else None
        for key, value in state.items()
    }


def get_unwrapped_state_dict(module: nn.Module) -> "OrderedDict[str, Any]":
    module = find_state_module(module)
    state, unwrap_key = module.state_dict(), make_key_unwrapper(module)
    metadata = getattr(state, "_metadata", None)
    if isinstance(metadata, dict):  # a wrapper's entry comes first, so its child's replaces it
        metadata = OrderedDict((unwrap_key(key), value) for key, value in metadata.items())
    return build_state_dict({unwrap_key(key): value for key, value in state.items()}, metadata)
