"""Handles a scheduler, a loader's iterator or a prefetched batch that a script keeps outside the state.

A script may advance a scheduler or an iterator to the restored step by itself, even inside the loop, and
restoring it would then advance it twice. So a relaunch restores only what the loop's code shows to be safe.
It observes the rest, and raises an error if one has restarted.
"""

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

import torch

from cloudckpt._device.torch_compat import get_loader_view
from cloudckpt._distributed.communicator import Communicator
from cloudckpt._errors import ConfigError, MismatchError
from cloudckpt._state.references import (
    find_arrays,
    format_reference,
    get_attributes,
    has_type,
    iter_references,
)
from cloudckpt._state.search import has_state_dict, iter_state_values
from cloudckpt._training.data.batches import Batches
from cloudckpt._training.data.iterator_positions import IteratorPositions
from cloudckpt._training.data.iterators import LEAF_TYPES, IteratorMonitor
from cloudckpt._training.data.schedulers import SchedulerMonitor, read_counters
from cloudckpt._training.frames import assign_variable, find_live_names, find_loop_frame, read_variables

_log = logging.getLogger("cloudckpt")

_POSITION_FIELD = "variables"
_PREFETCHER_METHODS = ("__next__", "__iter__", "next", "get")


class ScriptVariables:
    """Searches the variables at the loop's start and after its first two steps only."""

    def __init__(self, communicator: Communicator, strict: bool) -> None:
        self._communicator, self._strict = communicator, strict
        self._is_enabled = False  # on all ranks or none, since their states must have the same keys
        self._is_active = self.is_observing = False

    def start(self, state: Mapping[Any, Any], position: Mapping[str, Any] | None, step: int) -> None:
        """Call on every rank, after the restore and before the first step. `init_from` has no `position`."""
        frame = find_loop_frame()
        assert frame is not None
        self._code, self._start_step, self._step_count = frame.f_code, step, 0
        values = [value for _, value in iter_state_values(state)]
        datasets = [view.dataset for value in values if (view := get_loader_view(value))]
        self._saved_ids = {id(state), *map(id, datasets), *map(id, filter(has_state_dict, values))}
        saved, objects = (position or {}).get(_POSITION_FIELD, {}), self._find_objects()
        # For each value that may be a prefetched batch: its owner, its name there, and its initial array.
        self._batch_holders: dict[str, tuple[Any, str, weakref.ref[Any]]] = {}
        with self._communicator.run_collective("restore the script's variables"):
            self._positions = IteratorPositions(frame, self._saved_ids, saved.get("iterators", {}))
            values += self._positions.get_iterators()
            self._saved_ids.update(id(iterator) for iterator, _ in self._positions.restored.values())
            stale_names = self._restore_batches(frame, objects, values, saved.get("batches", {}))
        self._stale_names = [] if position is None else stale_names
        self._schedulers = SchedulerMonitor(objects, saved.get("schedulers", {}))
        self._iterators = IteratorMonitor(
            objects, saved.get("loaders", []), step, self._code, self._saved_ids
        )
        self._is_active = self.is_observing = True
        self._agree_on_recording()

    def _agree_on_recording(self) -> None:
        has_variables = any(self._create_record().values()) or bool(self._batch_holders)
        self._is_enabled = self._communicator.reduce_any("script variables", has_variables)

    def close(self) -> None:
        """Release the script's objects. An explicit save after the loop stores the record as of now."""
        if self._is_active:
            self._iterators.close()
            self._final_record, self._is_active = self._create_record(), False
            del self._schedulers, self._batch_holders

    def _restore_batches(
        self, frame: FrameType, objects: dict[str, Any], values: list[Any], saved: Any
    ) -> list[str]:
        """Restore each value whose arrays have the length of a first batch. Returns those that are stale."""
        readers = {id(value): value for value in values if has_type(value, Batches) and value._read_count}
        if not readers:
            return []
        if any(batches._first_caller == (frame.f_code, frame.f_lasti) for batches in readers.values()):
            raise ConfigError(
                "zip() takes a batch before the loop has restored or saved, so a relaunch would skip one. "
                "Put the loop first: zip(ckpt.loop(...), batches)."
            )
        holders: dict[str, tuple[Any, str]] = {name: (None, name) for name in find_live_names(frame)}
        for name, owner in objects.items():
            if not readers.keys().isdisjoint(map(id, get_attributes(owner).values())):
                holders.pop(name, None)
                holders |= {f"{name}.{key}": (owner, key) for key in get_attributes(owner)}
        lengths = {length for batches in readers.values() for length in batches._first_batch_lengths}
        state_ids, stale_names = set(map(id, values)), []
        for name, (owner, key) in holders.items():
            value = self._read_value(owner, key)
            arrays = [a for a in find_arrays(value) if a.shape[:1] in lengths and id(a) not in state_ids]
            if not arrays:
                continue
            self._batch_holders[name] = owner, key, weakref.ref(arrays[0])
            try:
                batch = _convert_batch(saved.get(name), value)
                assign_variable(frame, key, batch) if owner is None else setattr(owner, key, batch)
            except TypeError:
                if owner is None or any(hasattr(type(owner), method) for method in _PREFETCHER_METHODS):
                    stale_names.append(name)
        return stale_names if any(batches._has_moved for batches in readers.values()) else []

    def _read_value(self, owner: Any, name: str) -> Any:
        """Return an attribute of `owner`, or if that is None, a variable of the loop's frame."""
        return (read_variables(self._code) if owner is None else get_attributes(owner)).get(name)

    def _get_reassigned_batches(self) -> dict[str, Any]:
        batches = {
            name: self._read_value(owner, key) for name, (owner, key, _) in self._batch_holders.items()
        }
        return {
            name: batch
            for name, batch in batches.items()
            if batch is not None and all(a is not self._batch_holders[name][2]() for a in find_arrays(batch))
        }

    def observe_step(self) -> None:
        """Call on every rank after each step while `is_observing`, before the step is saved."""
        self._step_count += 1
        if self._step_count == 1:
            with self._communicator.run_collective("check the script's variables"):
                self._positions.validate_first_step()
                self._reject_restarts()
            self._agree_on_recording()
        else:  # ranks may end their loops at different steps, so this has no collective
            self._reject_restarts()
            self.is_observing = bool(self._schedulers.lagging)

    def _reject_restarts(self) -> None:
        problems = [
            f"`{name}` holds a batch that was fetched ahead and is not in the state, so this launch trains "
            "on the first batch again and skips another. Call next() at the start of each step, or keep that "
            "batch in the state, in a cloudckpt.PerRank."
            for name in (self._stale_names if self._step_count == 1 else ())
            if name in self._get_reassigned_batches()
        ]
        problems += self._schedulers.find_restarts(self._step_count == 1 and self._start_step != 1)
        problems += self._iterators.find_restarts(self._find_objects) if self._step_count <= 2 else []
        for problem in problems:
            if self._strict:
                raise MismatchError(
                    f"{problem} Pass strict=False to continue from a checkpoint that lacks it."
                )
            _log.warning("%s", problem)

    def extend_position(self, get_position: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the loop's position with what a relaunch needs."""
        if not self._is_enabled:
            return get_position()
        return get_position() | {
            _POSITION_FIELD: self._create_record() if self._is_active else self._final_record
        }

    def _create_record(self) -> dict[str, Any]:
        batches = {}
        for name, batch in self._get_reassigned_batches().items():
            with suppress(TypeError):
                batches[name] = _convert_batch(batch, batch)
        return {
            "schedulers": self._schedulers.get_records(),
            "loaders": self._iterators.get_records(),
            "iterators": self._positions.get_records(),
            "batches": batches,
        }

    def _find_objects(self) -> dict[str, Any]:
        """Return the objects outside the state that the variables reach, by their expressions."""

        def is_leaf(_: object, value: Any) -> bool:
            is_opaque = id(value) in self._saved_ids or has_type(value, (*LEAF_TYPES, Iterator))
            return is_opaque or bool(read_counters(value))

        references = iter_references(read_variables(self._code), is_leaf)
        return {format_reference(path): v for path, v in references if id(v) not in self._saved_ids}


def _convert_batch(batch: Any, template: Any) -> Any:
    """Return `batch` on the devices of `template`. Raises TypeError unless it holds only tensors."""
    if type(batch) is type(template) is torch.Tensor and not batch.requires_grad:
        return batch.to(template.device)
    if type(batch) is type(template) is dict and batch.keys() == template.keys():
        return {key: _convert_batch(item, template[key]) for key, item in batch.items()}
    if type(batch) is type(template) and type(batch) in (list, tuple) and len(batch) == len(template):
        return type(batch)(map(_convert_batch, batch, template))
    raise TypeError(type(batch))
