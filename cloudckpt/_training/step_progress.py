"""How far the current step has trained, at a `break` or a `report` inside it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from cloudckpt._device.memory import has_memory, is_plain_tensor
from cloudckpt._device.shards import get_local_tensor
from cloudckpt._device.torch_compat import get_version_counter
from cloudckpt._state.gradients import StepHistory, get_step_history
from cloudckpt._state.optimizers import get_optimizer_chain, get_parameters
from cloudckpt._state.search import find_optimizers, iter_state_values
from cloudckpt._training.break_monitor import LoopExit

_MAX_TENSOR_PROBES = 4
_SAMPLE_SIZE = 1024


class _Probe:
    """Detects an update of some tensors, without a hook and without waiting for their device."""

    def __init__(self, tensors: list[torch.Tensor], optimizer: Any = None) -> None:
        self.first, self.last = tensors[0], tensors[-1]  # one of them may be unused
        # A fused step, or one through `.data`, changes no version counter.
        self._history = get_step_history(get_optimizer_chain(optimizer)[-1]) if optimizer else StepHistory()

    def read_version(self) -> int:
        return get_version_counter(self.first) + get_version_counter(self.last) + self._history.last_step_time


class StepProgress:
    """Has a probe for each optimizer in `state` or, if there is none, for its first modules and tensors."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._probes = _create_probes(state)
        self._versions = deque([self._read_versions()], maxlen=3)  # at the start of the latest steps

    def _read_versions(self) -> list[int]:
        return [probe.read_version() for probe in self._probes]

    def begin_step(self) -> None:
        self._versions.append(self._read_versions())

    def _list_updates(self) -> list[bool]:
        return [old != new for old, new in zip(self._versions[-1], self._read_versions(), strict=True)]

    @property
    def may_update(self) -> bool:
        """Whether a probe has not been updated in this step yet."""
        return not all(self._list_updates())

    def has_trained(self, loop_exit: LoopExit) -> bool:
        """Only a probe that each of the latest steps has updated is expected to be updated in this one."""
        updates = self._list_updates()
        is_expected = [len(set(history)) == len(history) for history in zip(*self._versions, strict=True)]
        return any(updates) or (loop_exit.has_begun and (loop_exit.has_ended or not any(is_expected)))

    def create_update_check(self) -> Callable[[], bool]:
        """Return a function for whether a probe was updated since. It also compares some of the values."""

        def sample_values() -> list[torch.Tensor]:
            tensors = _filter_readable(each for probe in self._probes for each in (probe.first, probe.last))
            return [
                tensor.detach().reshape(-1)[:_SAMPLE_SIZE].clone().view(torch.uint8) for tensor in tensors
            ]

        versions, samples = self._read_versions(), sample_values()
        return lambda: (
            versions != self._read_versions() or not all(map(torch.equal, samples, sample_values()))
        )


def _create_probes(state: Mapping[Any, Any]) -> list[_Probe]:
    probes = [
        _Probe(parameters, optimizer)
        for _, optimizer in find_optimizers(state)
        if (parameters := [parameter for parameter in get_parameters(optimizer) if parameter.requires_grad])
    ]
    if probes:
        return probes
    for _, value in iter_state_values(state):
        tensors = list(value.parameters()) if isinstance(value, torch.nn.Module) else [value]
        if tensors := [t for t in tensors if isinstance(t, torch.Tensor) and _has_version(t)]:
            probes.append(_Probe(tensors))
        if len(probes) == _MAX_TENSOR_PROBES:
            break
    return probes


def _has_version(tensor: torch.Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_inference())


def _filter_readable(tensors: Iterator[torch.Tensor | None]) -> Iterator[torch.Tensor]:
    for tensor in (get_local_tensor(tensor) for tensor in tensors if tensor is not None):
        if (
            is_plain_tensor(tensor)
            and tensor.is_floating_point()
            and not tensor.is_meta
            and has_memory(tensor)
        ):
            yield tensor


def contains_nan(state: Mapping[Any, Any], *, gradients: bool = False) -> bool:
    """Whether this rank has a NaN in a parameter or a buffer of `state`, or in their `gradients`."""
    tensors = [
        parameter for _, optimizer in find_optimizers(state) for parameter in get_parameters(optimizer)
    ]
    for _, value in iter_state_values(state):
        if isinstance(value, torch.nn.Module):
            tensors += [*value.parameters(), *value.buffers()]
        elif isinstance(value, torch.nn.Parameter):
            tensors.append(value)
    candidates = [*tensors, *(tensor.grad for tensor in tensors if gradients and tensor.is_leaf)]
    return any(tensor.isnan().any() for tensor in _filter_readable(iter(candidates)))
