"""Encode the user's state as a JSON tree and the tensors that it names. No tensor is copied here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from cloudckpt._device.memory import synchronize_devices
from cloudckpt._errors import ConfigError
from cloudckpt._format.manifest import RankState
from cloudckpt._format.nodes import MAX_DEPTH, RawNode
from cloudckpt._state import rng
from cloudckpt._state.gradients import collect_pending_gradients
from cloudckpt._state.handlers.base import EncodeContext
from cloudckpt._state.handlers.optimizer import encode_owned_state
from cloudckpt._state.handlers.registry import SCALAR_HANDLERS_BY_TYPE, get_candidate_handlers
from cloudckpt._state.handlers.tensor import TENSOR_HANDLER
from cloudckpt._state.structure import MAX_KEY_COUNT
from cloudckpt._state.values.collector import CapturedTensor, ParameterTracker, TensorCollector
from cloudckpt._state.values.key_path import KeyPath, make_unsupported_error

_MAX_VALUE_DEPTH = MAX_DEPTH - 4  # the nodes of a tensor add levels of their own
# Bound once, because CPython does not optimize method calls on imported names.
_get_scalar_handler, _encode_tensor = SCALAR_HANDLERS_BY_TYPE.get, TENSOR_HANDLER.encode
_UNSUPPORTED_HINT = (
    "Pass its class to cloudckpt.register, give it state_dict() and load_state_dict(), or convert it to "
    "tensors and plain data"
)


@dataclass
class CapturedState:
    """One process's state, encoded for a save. Until a snapshot, its tensors share the user's memory."""

    tree: Any = None
    rank_state: RankState = field(default_factory=RankState)
    tensors: list[CapturedTensor] = field(default_factory=list)
    record_paths: dict[str, KeyPath] = field(default_factory=dict)  # as in `EncodeContext`
    may_change: bool = True  # whether the data of some tensor can still change
    parameters: ParameterTracker = field(default_factory=ParameterTracker)
    nonfinite_names: set[str] = field(default_factory=set)  # the tensors that chunking found NaN or inf in
    nan_names: set[str] = field(default_factory=set)  # those of them that hold NaN
    # For the rank manifest, if `tensors` do not show the replicas.
    replica_groups: list[int] = field(default_factory=list)


def capture_state(
    state: Mapping[Any, Any], rank: int = 0, size: int = 1, *, with_rng: bool = True
) -> CapturedState:
    if not isinstance(state, Mapping):
        raise ConfigError(f"The state is a {type(state).__name__}. Pass a dict, such as {{'model': model}}.")
    collector = TensorCollector(rank, size)
    encoder = Encoder(collector, state)
    tree = {"dict": encoder.encode_pairs(state.items(), ())}
    generators = encoder.encode(rng.get_rng_states(collector.devices), ("rng",)) if with_rng else None
    rank_state = RankState(generators, encoder.per_rank_nodes)
    if collector.devices and len(state) <= MAX_KEY_COUNT:
        cpu_keys = {t.top_level_key for t in collector.tensors if getattr(t.data, "is_cpu", True)}
        rank_state.device_keys = [repr(key) for key in state if key not in cpu_keys]
    if with_rng and (pending := collect_pending_gradients(state, encoder.optimizers, encoder.modules)):
        collector.per_rank = True
        rank_state.gradients = encoder.encode(pending, ("cloudckpt.gradients",))
    synchronize_devices(collector.devices)
    return CapturedState(
        tree, rank_state, collector.tensors, encoder.record_paths, parameters=collector.parameters
    )


def encode_key(key: Any) -> Any:
    """Return the node of a mapping's key, for a caller that builds a tree itself."""
    return Encoder(TensorCollector(0, 1), {}).encode_key(key, (key,))


class Encoder(EncodeContext):
    """Traverses a state and dispatches each value to its handler."""

    def encode(self, value: Any, path: KeyPath) -> RawNode:
        cls: type = type(value)
        if scalar_handler := _get_scalar_handler(cls):
            return scalar_handler.encode(value, self, path)
        if self._depth >= _MAX_VALUE_DEPTH:
            description = f"nested more than {_MAX_VALUE_DEPTH} deep, or a cycle"
            raise make_unsupported_error(path[:8], description, "Flatten it")
        if cls is torch.Tensor and value.layout is torch.strided and not self.in_key:
            return _encode_tensor(value, self, path)  # the most frequent case, which blocks training
        if self.owned_optimizers and cls is dict and (node := encode_owned_state(value, self, path)):
            return node
        for handler in get_candidate_handlers(cls):
            if (not self.in_key or handler.can_be_key) and handler.can_encode(value, self):
                self._depth += 1
                self.code_reference_depth += handler.allows_code_references
                node = handler.encode(value, self, path)
                self.code_reference_depth -= handler.allows_code_references
                self._depth -= 1
                return node
        if self.in_key:
            description = f"a {cls.__qualname__} used as a key or in a set"
            raise make_unsupported_error(path, description, "Use its name or index")
        raise make_unsupported_error(path, f"a {cls.__module__}.{cls.__qualname__}", _UNSUPPORTED_HINT)

    def encode_items(self, values: Iterable[Any], path: KeyPath) -> list[RawNode]:
        # Scalars skip the call of `encode`, which matters in a list of a million numbers.
        # Small integers skip their handler too, since the random generators put 1,250 of them in every save.
        return [
            value
            if type(value) is int and 0 <= value < 2**32
            else handler.encode(value, self, (*path, index))
            if (handler := _get_scalar_handler(type(value)))
            else self.encode(value, (*path, index))
            for index, value in enumerate(values)
        ]
