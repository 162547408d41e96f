"""Find and encode the gradients that no optimizer step has consumed yet.

A hook stamps each gradient with its version counter after `optimizer.step()`. A gradient is *pending* if
it has no stamp, or was written since. So a loop that calls `zero_grad()` at a step's start saves none.
"""

import time
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from cloudckpt._device import torch_compat
from cloudckpt._device.memory import is_plain_tensor
from cloudckpt._device.shards import get_local_shard, get_local_tensor, is_dtensor
from cloudckpt._state.accelerate import get_pending_accumulation_steps
from cloudckpt._state.optimizers import get_optimizer_chain, get_parameters
from cloudckpt._state.parameter_names import ParameterNames
from cloudckpt._state.search import find_all_optimizers, has_state_dict, iter_state_values
from cloudckpt._state.values.key_path import format_key_path

# An attribute, since torch refuses to swap the memory of a tensor that has a weak reference.
_STAMP = "cloudckpt_consumed_version"
_RESTORE_STAMP = "cloudckpt_restored_version"
_ANY_VERSION = -1
_MIN_NEW_TENSOR_COUNT = 3  # any first step finds new tensors, and DDP replaces its bucket views once
# The step of each ends in a graph break of torch's own, so leaving the compiler there splits no graph.
_GRAPH_BREAKING_TYPES = tuple(
    getattr(torch.optim, name)
    for name in "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
)


@dataclass
class StepHistory:
    """An optimizer's steps, as the hook has recorded them."""

    step_count: int = 0  # since its last restore
    last_step_time: int = 0  # from `perf_counter_ns`
    new_tensor_count: int = 0  # of the latest consecutive steps that found only new gradient tensors
    will_repeat_step: bool = False  # whether a relaunch would compute the pending gradients again


_histories = WeakIdKeyDictionary()  # by optimizer


@cache
def install_step_hook() -> None:
    """The hook is never removed, since each change would make `torch.compile` recompile the step."""
    stamp_eagerly = torch_compat.disable_compilation(_stamp_gradients)

    def handle_step(optimizer: Any, *_: object) -> None:
        # A graph cannot read version counters, so the gradients of any other compiled step stay pending.
        if not torch.compiler.is_compiling() or type(optimizer) in _GRAPH_BREAKING_TYPES:
            stamp_eagerly(optimizer)

    register_optimizer_step_post_hook(handle_step)


def get_step_history(optimizer: Any) -> StepHistory:
    history: StepHistory = _histories.setdefault(optimizer, StepHistory())
    return history


def list_stepped_optimizers(start_time: int) -> list[Any]:
    """Return the optimizers that have stepped since `start_time`, in the order of their last steps."""
    stepped = [optimizer for optimizer, history in _histories.items() if history.last_step_time > start_time]
    return sorted(stepped, key=lambda optimizer: _histories[optimizer].last_step_time)


def _stamp_gradients(optimizer: Any) -> None:
    history = get_step_history(optimizer)
    history.step_count, history.last_step_time = history.step_count + 1, time.perf_counter_ns()
    gradients = [gradient for p in get_parameters(optimizer) if (gradient := p.grad) is not None]
    # If the script drops its gradients between steps, it will drop these too, with whatever is added to
    # them. A GAN's generator loss adds to the discriminator's gradients in this way.
    are_new = gradients and not any(map(hasattr, gradients, repeat(_STAMP)))
    history.new_tensor_count = history.new_tensor_count + 1 if are_new else 0
    are_dropped = history.new_tensor_count >= _MIN_NEW_TENSOR_COUNT
    for gradient in gradients:
        setattr(gradient, _STAMP, _ANY_VERSION if are_dropped else _get_version(gradient))


def _get_version(gradient: torch.Tensor) -> int:
    """FSDP2 accumulates into the local shard, which has a counter of its own."""
    if gradient.is_inference():  # it has no counter
        return 0
    version = torch_compat.get_version_counter(gradient)
    return version + _get_version(get_local_tensor(gradient)) if is_dtensor(gradient) else version


def _is_pending(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and vars(gradient).get(_STAMP) not in (_ANY_VERSION, _get_version(gradient))


def _get_histories(optimizer: Any) -> list[StepHistory]:
    return [_histories[member] for member in get_optimizer_chain(optimizer) if member in _histories]


def _needs_gradients(optimizer: Any) -> bool:
    """An optimizer with a state but no history has run steps before the hook was installed."""
    if histories := _get_histories(optimizer):
        return not any(history.will_repeat_step for history in histories)
    return not getattr(optimizer, "state", None)


def record_explicit_save(state: Mapping[Any, Any], step_count: int | None) -> None:
    """Detect a custom loop that resumes from the start of an accumulation, and so needs no gradients.

    Its steps are optimizer steps, and its `state` has no loader that could resume between two of them.
    `step_count` is the number of steps since the restore, or None if the loop is known to count batches.
    """
    for history in _histories.values():
        history.will_repeat_step = False
    if not any(history.step_count == step_count for history in _histories.values()):
        return
    objects = [value for _, value in iter_state_values(state) if has_state_dict(value)]
    if any(map(_is_loader, objects)) or get_pending_accumulation_steps(state):
        return
    for _, optimizer in find_all_optimizers(state):
        if histories := _get_histories(optimizer):
            histories[0].will_repeat_step = max(history.step_count for history in histories) == step_count


def _is_loader(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, torch.nn.Module)


def record_restore(state: Mapping[Any, Any]) -> None:
    """Record that the optimizers' state does not come from steps that the hook has missed."""
    for _, optimizer in find_all_optimizers(state):
        for member in get_optimizer_chain(optimizer):
            vars(get_step_history(member)).update(vars(StepHistory()))  # a loop may hold it


def _iter_gradients(state: Mapping[Any, Any]) -> Iterator[torch.Tensor]:
    for _, optimizer in find_all_optimizers(state):
        yield from (parameter.grad for parameter in get_parameters(optimizer) if parameter.grad is not None)


def stamp_restored_gradients(state: Mapping[Any, Any]) -> None:
    for gradient in _iter_gradients(state):
        setattr(gradient, _RESTORE_STAMP, _get_version(gradient))


def has_added_to_restored_gradients(state: Mapping[Any, Any]) -> bool:
    """Whether one backward pass, and no `zero_grad`, has written to a gradient since its restore stamp."""
    if any(_is_loader(value) for _, value in iter_state_values(state) if has_state_dict(value)):
        return False  # the loader has resumed inside the accumulation
    return any(
        getattr(gradient, _RESTORE_STAMP, None) == _get_version(gradient) - 1
        and bool(get_local_tensor(gradient).any())
        for gradient in _iter_gradients(state)
    )


def index_parameters(state: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """Return the parameters by name. One that only an optimizer holds is named by its index there."""
    names = ParameterNames(state)
    parameters = {".".join(filter(None, name)): value for name, value in names.parameters.items()}
    for path, optimizer in find_all_optimizers(state):
        for index, parameter in enumerate(get_parameters(optimizer)):
            if not names.get_names(parameter):
                parameters[format_key_path((*path, index))] = parameter
    return parameters


def find_fsdp_parameters(modules: Iterable[Any]) -> dict[int, torch_compat.FsdpParameter]:
    """Return FSDP2's record of each parameter in `modules`, by the id of the sharded parameter."""
    found = (item for module in modules for item in torch_compat.iter_fsdp_parameters(module))
    return {id(item.sharded): item for item in found}


def collect_pending_gradients(
    state: Mapping[Any, Any], optimizers: list[Any], modules: Iterable[Any]
) -> list[dict[str, Any]]:
    """Return this rank's entries for the field `gradients`, which docs/format-values.md describes."""
    fsdp_parameters = find_fsdp_parameters(modules) if optimizers else {}
    entries: dict[int, list[dict[str, Any]]] = {}
    for optimizer in optimizers:
        for parameter in get_parameters(optimizer) if _needs_gradients(optimizer) else ():
            described = _describe_gradient(parameter) if _is_pending(parameter.grad) else []
            if fsdp_parameter := fsdp_parameters.get(id(parameter)):
                if (unreduced := fsdp_parameter.get_unreduced_gradient()) is not None:
                    described.append({"kind": "unreduced", "data": get_local_tensor(unreduced)})
                if fsdp_parameter.is_partly_reduced():
                    described.append({"kind": "unavailable"})
            if described:
                entries[id(parameter)] = described
    parameters = index_parameters(state) if entries else {}
    return [
        {"name": name, **entry}
        for name, parameter in parameters.items()
        for entry in entries.pop(id(parameter), ())
    ]


def _describe_gradient(parameter: Any) -> list[dict[str, Any]]:
    gradient = parameter.grad
    local = get_local_tensor(gradient).detach()
    if not is_plain_tensor(local):
        return [{"kind": "whole", "data": local} if local.is_sparse else {"kind": "unavailable"}]
    is_zero = _STAMP in vars(gradient) and not local.any()  # after `zero_grad(set_to_none=False)`
    if not is_dtensor(gradient):
        return [{"kind": "zero"} if is_zero else {"kind": "whole", "data": local}]
    if gradient.placements == parameter.placements:
        entry = {"kind": "zero"} if is_zero else {"kind": "shard", "data": local}
        return [{**entry, "offset": list(get_local_shard(gradient).region.offset)}]
    placements = [
        item.reduce_op if item.is_partial() else getattr(item, "dim", None) for item in gradient.placements
    ]
    return [{"kind": "placed", "data": local, "placements": placements}]


def clear_gradients(state: Mapping[Any, Any], except_ids: Container[int] = ()) -> None:
    """Drop the gradients of the optimizers' parameters, except those whose ids are in `except_ids`."""
    for _, optimizer in find_all_optimizers(state):
        for parameter in get_parameters(optimizer):
            if id(parameter) not in except_ids:
                parameter.grad = None


def assign_gradient(parameter: torch.Tensor, value: torch.Tensor) -> None:
    """Set a pending gradient. An existing tensor is kept, since a CUDA graph may hold its address."""
    current = parameter.grad
    if current is not None and is_plain_tensor(current) and is_plain_tensor(value):
        vars(current).pop(_STAMP, None)
        current.detach().copy_(value)
        return
    dtype = getattr(parameter, "grad_dtype", parameter.dtype) or value.dtype
    if is_plain_tensor(value) and is_plain_tensor(parameter):  # autograd gives it the parameter's strides
        value = torch.empty_like(parameter, dtype=dtype, requires_grad=False).copy_(value)
    parameter.grad = value.to(parameter.device, dtype)
