"""Detects that a relaunch has restarted a loader's iterator that the state lacks.

An iterator has restarted if the first step of a relaunch leaves it where the first step of an earlier launch
did. Only one that consecutive steps read counts, unlike a validation loader's.
"""

import dis
import gc
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import IOBase
from operator import length_hint
from types import CodeType, FunctionType, GeneratorType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from cloudckpt._device.torch_compat import LoaderView, get_loader_view, install_loader_read_hook
from cloudckpt._state.references import (
    find_arrays,
    get_attributes,
    get_used_globals,
    has_type,
    iter_references,
)
from cloudckpt._training.data.batches import Batches, notify_read_observers, read_observers
from cloudckpt._training.data.determinism import compute_hash
from cloudckpt._training.data.reader import LoaderReader
from cloudckpt._training.data.sampling import describe_sampler, measure_length
from cloudckpt._training.frames import get_locals, is_assigned_periodically, iter_frames

_log = logging.getLogger("cloudckpt")

LEAF_TYPES = (torch.nn.Module, torch.optim.Optimizer, Dataset, DataLoader)
_HASHED_ELEMENT_COUNT = 4096
_TORCH_RANDOM_SAMPLERS = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")

type _Record = dict[str, Any]


def get_source_view(iterator: Any) -> LoaderView:
    if not has_type(iterator, Batches):
        return get_loader_view(iterator) or LoaderView(None, None)
    view = get_loader_view(iterator._loader) or LoaderView(iterator._loader, None)
    return view._replace(batch_count=iterator._read_count)


def hash_setup(view: LoaderView) -> int:
    """Hash the integers and sequences through which a script could make a loader begin at a later sample.

    Unless torch shuffles it, a dataset or a sampler may read its offset from any object that it refers to.
    """
    order = describe_sampler(view.index_sampler)[0]
    is_shuffled = order.is_standard and order.kind != "sequential"
    roots = {"dataset": view.dataset, "sampler": None if order.is_standard else view.index_sampler}
    numbers: list[Any] = []
    for _, value in iter_references(roots, lambda _, v: is_shuffled or has_type(v, torch.nn.Module)):
        items = [*(value if type(value) is dict else get_attributes(value)).values()]
        if type(value) is FunctionType:
            items += get_used_globals(value.__code__, value.__globals__).values()
            items += gc.get_referents(*value.__closure__ or ())
        elif type(value) in (list, tuple, range):
            items += [len(value), *value[:2]]
        elif type(value) in (np.ndarray, torch.Tensor):
            with suppress(Exception):  # such as for an empty or a sparse tensor
                head = value[(0,) * (value.ndim - 1)][:2] if value.ndim else value
                numbers += [value.shape, head.tolist()]
        numbers += [int(item) for item in items if has_type(item, (int, np.integer))]
    return compute_hash(type(view.dataset).__name__, order, numbers)


def _hash_batch(batch: Any) -> int | None:
    with suppress(Exception):  # such as for a sparse tensor
        arrays = [array.reshape(-1) for array in find_arrays(batch)]
        samples = [array[:: len(array) // _HASHED_ELEMENT_COUNT + 1].tolist() for array in arrays]
        return compute_hash(samples or batch)
    return None


def _has_position(iterator: Any) -> bool:
    """False if each batch may be an independent draw, or if the script may have moved a stream."""
    view = get_source_view(iterator)
    order, batch_size = describe_sampler(view.index_sampler)
    if has_type(iterator, Batches) or order.kind in _TORCH_RANDOM_SAMPLERS:
        return True
    if order.is_standard:  # workers have generators of their own, which no resume restores
        return order.kind != "sequential" or view.sources is None or _reads_index(view.dataset)
    parts = iter_references(dict(enumerate(view.sources or ())), lambda _, v: not has_type(v, Iterator))
    return any(_is_inside_sequence(part, batch_size) for _, part in parts)


def _is_inside_sequence(value: Any, batch_size: int) -> bool:
    """Whether `value` is reading a file from its start, or a sequence that is longer than a batch."""
    if type(value) is GeneratorType and value.gi_frame:
        # Python 3.15 iterates a list or a tuple without an iterator object, by keeping it on the stack.
        referents, variables = gc.get_referents(value), get_locals(value.gi_frame).values()
        total_count, named_count = (
            sum(type(item) in (list, tuple) and len(item) > batch_size for item in items)
            for items in (referents, variables)
        )
        has_file = any(has_type(item, IOBase) for item in referents)
        return total_count > named_count or (has_file and "seek" not in value.gi_code.co_names)
    return type(value).__name__ in ("list_iterator", "tuple_iterator", "iterator") and length_hint(value) > 0


def _reads_index(dataset: object) -> bool:
    """False if `__getitem__` ignores its argument, as one that draws a random crop of a corpus does."""
    method = getattr(type(dataset), "__getitem__", None)
    if type(method) is not FunctionType or method.__code__.co_argcount < 2:
        return True
    arguments = [instruction.argval for instruction in dis.get_instructions(method)]
    return any(method.__code__.co_varnames[1] in (a if type(a) is tuple else (a,)) for a in arguments)


class _IteratorTrace:
    """The reads of an iterator that the first step of a launch uses."""

    def __init__(self, iterator: Any, batch: Any, step: int) -> None:
        view = get_source_view(iterator)
        self.reference, self._step = weakref.ref(iterator), step
        self._count = view.batch_count or 0
        self._step_start_count, self._has_position, self._has_ended = self._count - 1, False, False
        self._first_hash = self._step_hash = _hash_batch(batch)
        self._record: _Record = {}

    def add_read(self, iterator: Any, batch: Any) -> None:
        count = get_source_view(iterator).batch_count or 0
        self._has_ended |= count <= self._count  # persistent workers reuse their iterator
        if not self._has_ended:
            if self._count == self._step_start_count:
                self._step_hash = _hash_batch(batch)
            self._count = count

    def end_step(self, saved_records: list[_Record]) -> bool:
        """Call after each of the first two steps. Returns whether that step has advanced the iterator."""
        iterator, stride = self.reference(), self._count - self._step_start_count
        if iterator is None or self._has_ended or not stride:
            return False
        view, self._step_start_count = get_source_view(iterator), self._count
        self._has_position |= _has_position(iterator)
        if self._record:
            self._record |= {"stride": stride, "distinct_batches": len({self._first_hash, self._step_hash})}
            return True
        period = measure_length(view.index_sampler)
        is_shuffled = describe_sampler(view.index_sampler)[0].kind != "sequential"
        if has_type(iterator, Batches) and is_shuffled and stride != period:  # unless it is for validation
            period = 0  # a new `Batches` repeats the shuffle of epoch 0
        key = {"setup": hash_setup(view), "batch": self._first_hash}
        record = key | {"count": self._count, "step": self._step, "stride": stride, "period": period}
        matches = (r for r in saved_records if r["count"] == self._count and key.items() & r.items())
        self._record = next(matches, record)
        return True

    def may_have_restarted(self, is_older_than_loop: bool, is_periodic: bool) -> bool:
        """With `is_periodic`, the script replaces the iterator at an interval that is unknown at first."""
        record, period = self._record, self._record["period"]
        used_count = (self._step - record["step"]) * record["stride"]
        offset = used_count % period if period else used_count
        if not offset or (is_periodic and offset == used_count):
            return False
        distinct_count: int = record.get("distinct_batches", 2 if is_older_than_loop else 0)
        return distinct_count == 2

    def is_restart_certain(self) -> bool:
        repeats_batch = "distinct_batches" in self._record and self._record["batch"] == self._first_hash
        return self._has_position or repeats_batch

    def get_record(self) -> _Record:
        if self._has_ended or self.reference() is None:
            self._record["period"] = self._count  # the script begins a new iterator after that many batches
        return self._record


class IteratorMonitor:
    """Observes each read of a DataLoader or a `Batches` in a loop, wherever the script keeps the iterator."""

    def __init__(
        self, objects: dict[str, Any], records: list[_Record], step: int, code: CodeType, saved_ids: set[int]
    ) -> None:
        self._saved_records, self._step, self._code, self._saved_ids = records, step, code, saved_ids
        self._thread_id, self._is_grad_enabled = threading.get_ident(), torch.is_grad_enabled()
        self._initial_ids = {name: id(value) for name, value in objects.items() if has_type(value, Iterator)}
        self._direct_names = {name for name in self._initial_ids if get_loader_view(objects[name])}
        self._traces: weakref.WeakKeyDictionary[Any, _IteratorTrace | None] = weakref.WeakKeyDictionary()
        self._active_traces: list[_IteratorTrace] | None = None  # until the first step ends
        install_loader_read_hook(notify_read_observers)
        read_observers.append(self._observe_read)

    def close(self) -> None:
        read_observers.remove(self._observe_read)

    def _observe_read(self, iterator: Any, batch: Any) -> None:
        if trace := self._traces.get(iterator):
            trace.add_read(iterator, batch)
        elif self._active_traces is None and iterator not in self._traces:
            is_evaluation = self._is_grad_enabled and not torch.is_grad_enabled()
            is_ignored = is_evaluation or self._is_saved(iterator)
            self._traces[iterator] = None if is_ignored else _IteratorTrace(iterator, batch, self._step)

    def _is_saved(self, iterator: Any) -> bool:
        """Whether the state holds a part of the iterator's loader, or an object that is now reading it."""
        if threading.get_ident() != self._thread_id:  # its stack does not show on whose behalf it reads
            return id(iterator) not in self._initial_ids.values()
        view = get_source_view(iterator)
        parts = [
            iterator,
            view.dataset,
            view.index_sampler,
            get_attributes(view.index_sampler).get("sampler"),
        ]
        frames = itertools.takewhile(lambda frame: frame.f_code is not self._code, iter_frames())
        parts += [get_locals(frame).get("self") for frame in frames]
        return any(id(part) in self._saved_ids or has_type(part, LoaderReader) for part in parts)

    def find_restarts(self, find_objects: Callable[[], dict[str, Any]]) -> Iterator[str]:
        """Call after each of the first two steps."""
        is_second_step = self._active_traces is not None
        traces = list(self._traces.values()) if self._active_traces is None else self._active_traces
        self._active_traces = [trace for trace in traces if trace and trace.end_step(self._saved_records)]
        for trace in self._active_traces if self._saved_records else ():
            iterator, objects = trace.reference(), find_objects()
            name = next((name for name, value in objects.items() if _wraps_iterator(value, iterator)), "")
            is_older_than_loop = bool(name) and self._initial_ids.get(name) == id(objects[name])
            is_replaced = name in self._direct_names and not is_older_than_loop  # so the script restarts it
            is_periodic = not is_older_than_loop and is_assigned_periodically(self._code, name)
            if is_replaced or not trace.may_have_restarted(is_older_than_loop, is_periodic):
                continue
            view = get_source_view(iterator)
            subject = f"`{name}`" if name else f"the loader over `{type(view.dataset).__name__}`"
            advice = "Read the loader through a cloudckpt.Batches, and put that in the state."
            if trace.is_restart_certain():
                yield (
                    f"The position of {subject} is not in the state, so this launch reads it from the first "
                    f"batch again. {advice}"
                )
            elif view.sources is None and is_second_step:
                _log.warning("Unless the script seeks in it, %s has restarted. %s", subject, advice)

    def get_records(self) -> list[_Record]:
        traces = self._active_traces
        return self._saved_records if traces is None else [trace.get_record() for trace in traces]


def _wraps_iterator(value: Any, iterator: Any) -> bool:
    parts = iter_references({"": value}, lambda _, part: has_type(part, LEAF_TYPES))
    return has_type(value, Iterator) and any(part is iterator for _, part in parts)
