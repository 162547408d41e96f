"""Restores an iterator outside the state if the loop's code shows that the script does not seek in it."""

import weakref
from types import FrameType
from typing import Any

from cloudckpt._device.torch_compat import skip_loader_indices
from cloudckpt._errors import ConfigError
from cloudckpt._state.references import has_type, iter_references
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._training.data.batches import Batches
from cloudckpt._training.data.determinism import find_generators
from cloudckpt._training.data.iterators import LEAF_TYPES, get_source_view, hash_setup
from cloudckpt._training.data.sampling import describe_sampler
from cloudckpt._training.frames import is_read_once_per_step, read_variables


class IteratorPositions:
    """Its constructor restores the iterators among the variables of `frame`."""

    def __init__(self, frame: FrameType, saved_ids: set[int], saved: dict[str, Any]) -> None:
        self._iterators: dict[str, tuple[weakref.ref[Any], int]] = {}  # each with its `hash_setup`
        self.restored: dict[str, tuple[Any, int]] = {}  # each with its batch count, until the first step ends
        variables = read_variables(frame.f_code)
        for name, iterator in variables.items():
            view = get_source_view(iterator)
            if (
                view.batch_count is not None
                and saved_ids.isdisjoint(map(id, (iterator, view.dataset)))
                and describe_sampler(view.index_sampler)[0].is_standard
                and _is_private(frame, name, variables)
                and is_read_once_per_step(frame, name)
            ):
                self._iterators[name] = weakref.ref(iterator), hash_setup(view)
                setup_hash, position = saved.get(name, (None, None))
                if setup_hash == hash_setup(view) and _seek_iterator(iterator, position):
                    self.restored[name] = iterator, get_source_view(iterator).batch_count or 0

    def validate_first_step(self) -> None:
        restored, self.restored = self.restored, {}
        for name, (iterator, count) in restored.items():
            if (get_source_view(iterator).batch_count or 0) > count + 1:
                raise ConfigError(
                    f"cloudckpt restored the position of `{name}`, and the first step advanced it further "
                    "through another reference. Read it through a cloudckpt.Batches in the state, and "
                    "delete any code that skips batches."
                )

    def get_iterators(self) -> list[Any]:
        return [reference() for reference, _ in self._iterators.values()]

    def get_records(self) -> dict[str, Any]:
        return {
            name: [setup_hash, position]
            for name, (reference, setup_hash) in self._iterators.items()
            if (iterator := reference()) is not None and (position := _get_position(iterator))
        }


def _is_private(frame: FrameType, name: str, variables: dict[str, Any]) -> bool:
    """Whether no other variable, attribute or function that the search finds refers to that iterator."""
    others = {key: value for key, value in variables.items() if key != name}
    references = iter_references(others, lambda _, value: has_type(value, LEAF_TYPES))
    return name not in frame.f_code.co_cellvars and all(v is not variables[name] for _, v in references)


def _get_position(iterator: Any) -> dict[str, Any] | None:
    if has_type(iterator, Batches):
        return None if get_state_accessor(iterator._loader) else iterator.state_dict()
    view = get_source_view(iterator)
    return {"index": view.batch_count, "stride": describe_sampler(view.index_sampler)[1]}


def _seek_iterator(iterator: Any, position: dict[str, Any]) -> bool:
    """Move an iterator to a result of `_get_position`. Returns whether that was possible."""
    if has_type(iterator, Batches):
        if "seed" in position:
            iterator.load_state_dict(position)
        return "seed" in position
    view = get_source_view(iterator)
    if view.batch_count or "seed" in position or find_generators(dataset=view.dataset):
        return False
    order, stride = describe_sampler(view.index_sampler)
    is_repeatable = order.kind == "sequential" and stride == position["stride"]
    return is_repeatable and skip_loader_indices(iterator, position["index"])
