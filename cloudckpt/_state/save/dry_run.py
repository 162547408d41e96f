"""Encode a state without saving it, and without side effects on the job."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from cloudckpt._device import torch_compat
from cloudckpt._device.memory import has_memory, is_plain_tensor
from cloudckpt._errors import UnsupportedValueError
from cloudckpt._format.manifest import RankState
from cloudckpt._state import rng
from cloudckpt._state.encode import CapturedState, Encoder
from cloudckpt._state.markers import Folder, RankLocal
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._state.values.collector import TensorCollector
from cloudckpt._state.values.key_path import KeyPath, format_key_path
from cloudckpt._state.values.traversal import LEAF_TYPES, PLAIN_CONTAINER_TYPES

_log = logging.getLogger("cloudckpt")
_PLAIN_TYPES = PLAIN_CONTAINER_TYPES | LEAF_TYPES


class DryRunEncoder(Encoder):
    """Rejects only values that no save could store. A value that training may still fix becomes None."""

    def __init__(self, state: Mapping[Any, Any], rank: int = 0, size: int = 1) -> None:
        super().__init__(TensorCollector(rank, size), state)

    def encode_state(self) -> CapturedState:
        with revert_side_effects():
            tree = {"dict": self.encode_pairs(self.state.items(), ())}
        return CapturedState(tree, RankState(None, self.per_rank_nodes), self.collector.tensors)

    def encode(self, value: Any, path: KeyPath) -> Any:
        if type(value) in _PLAIN_TYPES:
            return super().encode(value, path)
        if isinstance(value, torch.Tensor):
            return None if _is_unmaterialized(value) else super().encode(value, path)
        if isinstance(value, Folder):  # it may be created later
            return None
        if get_state_accessor(value) is None:
            return super().encode(value, path)
        if might_start_loading(value):
            return None
        try:
            with self._preserve_traversal_state():
                return super().encode(value, path)
        except UnsupportedValueError:
            raise
        except Exception as error:  # many objects have no state dict until they have been used
            self.handle_error(path, error)
            return None

    @contextmanager
    def _preserve_traversal_state(self) -> Iterator[None]:
        """Restore the encoder's position, so that the traversal can continue after a value raises."""
        previous = self._depth, self.in_key, self.code_reference_depth, self.collector.per_rank
        try:
            yield
        finally:
            self._depth, self.in_key, self.code_reference_depth, self.collector.per_rank = previous

    def handle_error(self, path: KeyPath, error: Exception) -> None:
        _log.debug("%s cannot give its state yet: %r", format_key_path(path), error)


def _is_unmaterialized(tensor: torch.Tensor) -> bool:
    if is_lazy(tensor) or tensor.is_meta:
        return True
    return is_plain_tensor(tensor) and not (tensor.numel() and has_memory(tensor))


def might_start_loading(value: object) -> bool:
    """`state_dict` on a loader that has not been iterated may start its workers and draw its shuffle."""
    if isinstance(value, RankLocal | Iterator | Mapping | torch.nn.Module):
        return False
    if callable(getattr(value, "step", None)):
        return False  # possibly a list of optimizers or schedulers, but not a loader
    candidates = [value, *getattr(value, "__dict__", {}).values()]
    if loaders := [item for item in candidates if isinstance(item, DataLoader) and get_state_accessor(item)]:
        return not all(map(torch_compat.has_loader_started, loaders))
    return isinstance(value, Iterable)


@contextmanager
def revert_side_effects() -> Iterator[None]:
    """A `state_dict` may draw random numbers, and DCP's helpers step a new optimizer to create its state."""
    initial_groups: dict[Optimizer, list[dict[str, Any]]] = {}

    def record_groups(optimizer: Optimizer, *_: object) -> None:
        if not optimizer.state:
            initial_groups.setdefault(optimizer, [dict(group) for group in optimizer.param_groups])

    rng_states = rng.get_rng_states(set())
    try:
        with register_optimizer_step_pre_hook(record_groups):
            yield
    finally:
        rng.set_rng_states(rng_states, set())
        for optimizer, groups in initial_groups.items():
            optimizer.state.clear()
            for group, initial in zip(optimizer.param_groups, groups, strict=True):
                # Some optimizers count their steps here. The helpers set `lr` to 0, and then restore it.
                initial.update({key: group[key] for key in group.keys() & {"lr"}})
                group.clear()
                group.update(initial)
