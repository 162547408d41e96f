"""The names of a state's parameters, and the metadata that a checkpoint stores for an optimizer's."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from cloudckpt._device.torch_compat import unwrap_module
from cloudckpt._state.markers import RankLocal
from cloudckpt._state.optimizers import get_optimizer_chain, get_parameters
from cloudckpt._state.search import find_optimizers, iter_attribute_objects, iter_state_values
from cloudckpt._state.stateful import make_key_unwrapper
from cloudckpt._state.values.key_path import KeyPath, format_key_path
from cloudckpt._state.values.placeholders import SavedParameter

type ParameterName = tuple[str, str]  # the key path of a module or tensor, and the key inside that module


class ParameterNames:
    """An index of a state's module parameters and standalone tensors. A tied one has several names."""

    def __init__(self, state: Mapping[Any, Any], per_rank: bool = True) -> None:
        self.parameters: dict[ParameterName, torch.Tensor] = {}
        self._names: dict[int, list[ParameterName]] = {}
        self._order: dict[int, int] = {}
        owners = []
        for path, value in iter_state_values(state, per_rank=per_rank):
            self._add_names(path, value, ())
            if not isinstance(value, torch.Tensor | dict | list | tuple) and (
                per_rank or not isinstance(value, RankLocal)
            ):
                owners.append((path, value))
        # An attribute names only the parameters that the state does not hold directly.
        named_ids = set(self._names)
        for owner_path, owner in owners:
            for path, value in iter_attribute_objects(owner, owner_path):
                self._add_names(path, value, named_ids)

    def _add_names(self, path: KeyPath, value: Any, excluded_ids: Container[int]) -> None:
        if isinstance(value, torch.Tensor) and id(value) not in excluded_ids:
            self._add_name(value, (format_key_path(path), ""), 0)
        elif isinstance(value, nn.Module):
            module = unwrap_module(value)
            module_path, unwrap_key = format_key_path(path), make_key_unwrapper(module)
            for order, (key, parameter) in enumerate(module.named_parameters(remove_duplicate=False)):
                if id(parameter) not in excluded_ids:
                    name = unwrap_key(key).encode(errors="backslashreplace").decode()
                    self._add_name(parameter, (module_path, name), order)

    def _add_name(self, parameter: torch.Tensor, name: ParameterName, order: int) -> None:
        self.parameters[name] = parameter
        self._names.setdefault(id(parameter), []).append(name)
        self._order.setdefault(id(parameter), order)

    def get_names(self, parameter: torch.Tensor) -> list[ParameterName]:
        return self._names.get(id(parameter), [])

    def get_module_order(self, parameter: torch.Tensor) -> int:
        """Return its index among the parameters of the first module that contains it."""
        return self._order.get(id(parameter), 0)


class OptimizerBaseline(NamedTuple):
    """An optimizer as this process first saved or restored it. Any later difference is a mid-run change.

    Parameters are keyed by id, since torch refuses to swap the memory of a tensor that has a weak reference.
    """

    parameter_ids: set[int]
    trainable: dict[int, bool]


_baselines = WeakIdKeyDictionary()


def get_optimizer_baseline(optimizer: Any, names: ParameterNames) -> OptimizerBaseline:
    if optimizer not in _baselines:
        parameters = get_parameters(optimizer)
        trainable = {id(p): p.requires_grad for p in (*names.parameters.values(), *parameters)}
        _baselines[optimizer] = OptimizerBaseline(set(map(id, parameters)), trainable)
    baseline: OptimizerBaseline = _baselines[optimizer]
    return baseline


def record_optimizer_baselines(state: Mapping[Any, Any]) -> None:
    """Record each optimizer's baseline, also in a launch that has nothing to restore."""
    for _, optimizer in find_optimizers(state):
        if optimizer not in _baselines:
            names = ParameterNames(state)
            for member in get_optimizer_chain(optimizer):
                get_optimizer_baseline(member, names)


def describe_parameters(optimizer: Any, names: ParameterNames, has_state: bool) -> list[list[SavedParameter]]:
    """Return the metadata of each parameter, by group.

    It must be equal on all ranks. Without optimizer state, the order and shapes of parameters are irrelevant
    and may differ between ranks, so they are omitted.
    """
    baseline = get_optimizer_baseline(optimizer, names)

    def describe_parameter(parameter: torch.Tensor) -> SavedParameter:
        trainable = parameter.requires_grad
        key, order = id(parameter), names.get_module_order(parameter)
        changed = key not in baseline.parameter_ids or baseline.trainable[key] != trainable
        saved = SavedParameter(names.get_names(parameter), order, trainable, changed)
        if has_state and not is_lazy(parameter):
            saved.dtype, saved.shape = get_dtype_name(parameter), tuple(parameter.shape)
        return saved

    groups = [list(map(describe_parameter, group["params"])) for group in optimizer.param_groups]
    if not has_state:
        for group, records in zip(optimizer.param_groups, groups, strict=True):
            if "param_names" not in group:  # these are stored in the optimizer's order
                records.sort(key=lambda saved: saved.names)
    return groups


def get_dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
