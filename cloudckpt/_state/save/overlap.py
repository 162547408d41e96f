"""`Tuning(overlap=True)`: select the tensors whose copy may be deferred, and make steps wait for it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from cloudckpt._device import torch_compat
from cloudckpt._device.memory import is_plain_tensor
from cloudckpt._device.shards import get_local_tensor
from cloudckpt._device.subclasses import iter_leaf_tensors
from cloudckpt._state.encode import CapturedState
from cloudckpt._state.optimizers import get_optimizer_chain, get_parameters

type _Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# These wrappers write nothing themselves.
_FORWARDING_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer")
_FULLGRAPH_MESSAGE = (
    "with cloudckpt's overlap=True, every optimizer's step has a hook. Compile the step without "
    "fullgraph=True, or turn overlap off"
)

_active_guards: WeakSet["OverlapGuard"] = WeakSet()


def wait_for_deferred_copies() -> None:
    """Wait for every run's copies. A restore from another run may write the same tensors undetected."""
    for guard in list(_active_guards):
        guard.wait()


class OverlapGuard:
    """Until `close`, makes every optimizer step that could write a tensor of a deferred copy call `wait`.

    The hooks are torch's global ones, so they also cover an optimizer that is created after the save. They
    stay registered between saves, since each change would make `torch.compile` recompile the step. Not every
    step runs them: a wrapper's may not, and a CUDA graph replay does not. So a tensor's copy is deferred only
    if a hooked step was observed to update it.
    """

    def __init__(
        self, optimizers: Callable[[], Iterable[Any]], is_saving: Callable[[], bool], wait: Callable[[], None]
    ) -> None:
        self._get_optimizers, self._is_saving, self.wait = optimizers, is_saving, wait
        self._updated_parameter_ids = WeakIdKeyDictionary()  # by optimizer: those that had gradients
        self._has_seen_cuda_graph = False
        self._saved_optimizer_ids: set[int] = set()  # of the last save
        self._deferred_storages: set[int] = set()  # their addresses, in the last save
        pre_hook = torch.compiler.disable(self._before_step, reason=_FULLGRAPH_MESSAGE)
        post_hook = torch.compiler.disable(self._after_step, reason=_FULLGRAPH_MESSAGE)
        self._hooks = register_optimizer_step_pre_hook(pre_hook), register_optimizer_step_post_hook(post_hook)
        _active_guards.add(self)

    def close(self) -> None:
        _active_guards.discard(self)
        for hook in self._hooks:
            hook.remove()

    def _must_wait(self, optimizer: Optimizer) -> bool:
        if id(optimizer) in self._saved_optimizer_ids:
            return True
        return self._is_saving() and any(
            not is_plain_tensor(tensor) or _get_storage_address(tensor) in self._deferred_storages
            for tensor in map(get_local_tensor, get_parameters(optimizer))
        )

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> _Arguments | None:
        if not self._must_wait(optimizer):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        # torch's optimizers write nothing before they call the closure. Other optimizers and pre-hooks may.
        runs_closure_first = callable(closure) and type(optimizer).step.__module__.startswith("torch.optim.")
        if runs_closure_first and not torch_compat.has_step_pre_hooks(optimizer):
            # The closure is the forward and backward pass, as under Lightning, so the wait comes after it.
            return (optimizer,), kwargs | {"closure": partial(self._run_and_wait, closure)}
        self.wait()
        return None

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _run_and_wait(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self.wait()
        return loss

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._has_seen_cuda_graph = True
        if optimizer not in self._updated_parameter_ids:
            updated = {id(p) for p in get_parameters(optimizer) if p.grad is not None}
            self._updated_parameter_ids[optimizer] = updated

    def select_tensors(self, capture: CapturedState) -> set[str]:
        """Return the names of the captured tensors that only a step writes. Call it once per save."""
        chains = map(get_optimizer_chain, self._get_optimizers())
        optimizers = [o for chain in chains for o in chain if type(o).__name__ not in _FORWARDING_WRAPPERS]
        updated = filter(is_plain_tensor, self._iter_updated_tensors(optimizers))
        sizes = {tensor.data_ptr(): tensor.nbytes for tensor in updated}
        self._updated_parameter_ids.clear()
        self._saved_optimizer_ids, self._deferred_storages = set(map(id, optimizers)), set()
        if self._has_seen_cuda_graph or not sizes:
            return set()
        buffers, storages, excluded = capture.parameters.get_buffer_names(), {}, set()
        for captured in capture.tensors:
            if isinstance(data := captured.data, torch.Tensor):
                is_updated = sizes.get(data.data_ptr()) == data.nbytes and captured.name not in buffers
                if is_updated and (data.is_cpu or data.is_cuda) and not data.is_inference():
                    storages[captured.name] = _get_storage_address(data)
                else:
                    excluded.add(_get_storage_address(data))
        # A tensor that shares its storage with any other tensor in the state may be written through that.
        self._deferred_storages = set(storages.values()) - excluded
        return {name for name, storage in storages.items() if storage in self._deferred_storages}

    def _iter_updated_tensors(self, optimizers: list[Any]) -> Iterator[torch.Tensor]:
        unguarded = [o for o in optimizers if o not in self._updated_parameter_ids or _may_skip_hooks(o)]
        excluded = {id(parameter) for optimizer in unguarded for parameter in get_parameters(optimizer)}
        for optimizer in optimizers:
            updated = self._updated_parameter_ids.get(optimizer, set()) - excluded
            for parameter in [p for p in get_parameters(optimizer) if id(p) in updated and p.requires_grad]:
                yield get_local_tensor(parameter)  # not a subclass's leaves: a forward pass may write them
                entry = optimizer.state.get(parameter)
                for value in entry.values() if isinstance(entry, dict) else ():
                    if type(value) is torch.Tensor:
                        yield value
                    elif isinstance(value, torch.Tensor):
                        yield from iter_leaf_tensors(value)


def _get_storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _may_skip_hooks(optimizer: Any) -> bool:
    """A schedule-free optimizer writes in train() and eval(). A capturable one may be graph-replayed."""
    return hasattr(optimizer, "eval") or any(group.get("capturable") for group in optimizer.param_groups)
