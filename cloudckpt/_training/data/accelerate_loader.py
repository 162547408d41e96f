"""The position of a loader that Accelerate has prepared. Nothing here imports Accelerate.

A prepared loader wraps a plain one. It reads a step ahead to learn where the epoch ends, and moves batches to
the device. With `dispatch_batches`, rank 0 reads for all ranks.
"""

import copy
import logging
import sys
import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch.utils.data import IterableDataset

from cloudckpt._state.markers import RankLocal
from cloudckpt._state.restore.plan import is_strict_restore
from cloudckpt._state.search import iter_state_values
from cloudckpt._state.values.key_path import format_key_path
from cloudckpt._training.data.cursor import LoaderCursor
from cloudckpt._training.data.determinism import use_seed
from cloudckpt._training.data.reader import END_OF_EPOCH

_log = logging.getLogger("cloudckpt")


def is_prepared_loader(loader: object) -> bool:
    module = sys.modules.get("accelerate.data_loader")
    return module is not None and isinstance(loader, module.DataLoaderAdapter)


class PreparedCursor:
    """A cursor for a prepared loader. It feeds a copy of that loader from a cursor over the base loader."""

    def __init__(self, prepared: Any) -> None:
        self._base_loader = prepared.base_dataloader
        self._dispatches_batches = hasattr(prepared, "slice_fn")
        reads_for_all = (
            self._dispatches_batches
            and not prepared.split_batches
            and not getattr(prepared, "submesh_tp", None)
        )
        self._reads_per_step = prepared.state.num_processes if reads_for_all else 1
        self._rng_types = getattr(prepared, "rng_types", None)
        self._seed = int(torch.randint(2**62, (), device="cpu"))
        self._sampler = prepared.get_sampler()
        self._base_cursor: LoaderCursor | None = None  # created after Accelerate syncs the generators
        self._iterator: Iterator[Any] | None = None
        self._positions: dict[int, dict[str, Any]] = {}  # by index, from the next batch on
        self._has_read_last_batch = False
        self.epoch = self.index = 0
        self._base_offset = 0  # the batches that an earlier number of ranks read beyond `index`

        self.wrapper: Any = object.__new__(getattr(prepared, "prepared_type", type(prepared)))
        vars(self.wrapper).update(vars(prepared), skip_batches=0)
        vars(self.wrapper).pop("cloudckpt_cursor", None)
        self._skip_count = prepared.skip_batches

    def next_batch(self) -> Any:
        if self._iterator is None:
            if self._has_read_last_batch:
                return END_OF_EPOCH
            self._iterator = self._open_epoch()
        while (batch := next(self._iterator, END_OF_EPOCH)) is not END_OF_EPOCH:
            self.index += 1
            self._has_read_last_batch = self.wrapper.end_of_dataloader
            if self.index > self._skip_count:
                break
        return batch

    def _open_epoch(self) -> Iterator[Any]:
        wrapper = self.wrapper
        # A weak proxy, since a cycle would keep the loader's workers running until some later collection.
        base_batches = PreparedCursor._iterate_base_batches(weakref.proxy(self))
        wrapper.base_dataloader = _BaseLoaderProxy(self._base_loader, base_batches)
        wrapper.iteration = self.epoch
        if self._dispatches_batches:
            self._get_base_cursor()  # only rank 0 reads `base_batches`
        else:  # in mid-epoch, the ranks' generators must stay as they were restored
            wrapper.rng_types = None if self.index else self._rng_types
        iterator: Iterator[Any] = iter(wrapper)
        if self._dispatches_batches and self.index:
            next(iterator)  # the epoch's first batch, which `_iterate_base_batches` repeats
        return iterator

    def _iterate_base_batches(self) -> Iterator[Any]:
        cursor = self._get_base_cursor()
        if self._dispatches_batches and self.index:
            # The epoch's last batch is padded with samples of its first, so the wrapper must see that.
            position = cursor.state_dict()
            cursor.load_state_dict(position | {"index": 0})
            yield from [cursor.next_batch() for _ in range(self._reads_per_step)]
            cursor.load_state_dict(position)
        while True:
            self._positions = {n: p for n, p in self._positions.items() if n >= self._base_index}
            self._positions[cursor.index] = copy.deepcopy(cursor.state_dict())
            if (batch := cursor.next_batch()) is END_OF_EPOCH:
                return
            yield batch

    def _get_base_cursor(self) -> LoaderCursor:
        if self._base_cursor is None:
            with nullcontext() if "torch" in (self._rng_types or ()) else use_seed(self._seed):
                self._base_cursor = LoaderCursor(
                    self._base_loader, split_between_ranks=not self._dispatches_batches
                )
        return self._base_cursor

    @property
    def _base_index(self) -> int:
        return self.index * self._reads_per_step + self._base_offset

    @property
    def is_known_to_have_more(self) -> bool:
        return not self._has_read_last_batch

    def seek(self, index: int) -> None:
        self.index, self._base_offset = index, 0
        self._get_base_cursor().seek(self._base_index)

    def stop_workers(self) -> None:
        positions = self._positions  # the wrapper has read ahead, so only these have the position
        self._close_iterator()
        self._positions = positions
        if self._base_cursor:
            self._base_cursor.stop_workers()

    def advance_epoch(self) -> None:
        self._close_iterator()
        self._get_base_cursor().advance_epoch()
        self.epoch, self.index, self._has_read_last_batch = self.epoch + 1, 0, False
        self._base_offset = 0

    def _close_iterator(self) -> None:
        if self._iterator is not None:
            self.wrapper.end()
        self._iterator, self._positions = None, {}
        self.wrapper.base_dataloader = self._base_loader

    def state_dict(self) -> dict[str, Any]:
        base_state = self._base_cursor and (
            self._positions.get(self._base_index) or self._base_cursor.state_dict()
        )
        return {
            "plain": base_state and base_state | {"index": self._base_index},
            "seed": self._seed,
            "sampler_seed": getattr(self._sampler, "initial_seed", None),  # with use_seedable_sampler
            "took_last": self._has_read_last_batch,
        }

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        self._close_iterator()
        self._base_offset = 0
        if "plain" not in state:
            self._load_v1_state(state)
            return
        self._seed, self._has_read_last_batch = state["seed"], state["took_last"]
        if state["sampler_seed"] is not None and hasattr(self._sampler, "initial_seed"):
            self._sampler.initial_seed = state["sampler_seed"]
        if state["plain"] is None:
            self._base_cursor, self.epoch, self.index = None, 0, 0
        else:
            cursor = self._get_base_cursor()
            cursor.load_state_dict(state["plain"], strict=strict)
            self.epoch = cursor.epoch
            self.index, self._base_offset = divmod(cursor.index, self._reads_per_step)

    def _load_v1_state(self, state: dict[str, Any]) -> None:
        """Format version 1 holds a `LoaderCursor`'s state, with that of a stateful loader inside."""
        loader_state = state["loader"] or {}
        self.epoch, self.index = state["epoch"], state["index"]
        self._has_read_last_batch = bool(loader_state.get("_iterator_finished"))
        is_stream = isinstance(self._base_loader.dataset, IterableDataset)
        stream = loader_state if loader_state and is_stream else None
        cursor = self._get_base_cursor()
        position = {"epoch": self.epoch, "index": self._base_index, "loader": stream}
        cursor.load_state_dict(cursor.state_dict() | position)


class _BaseLoaderProxy:
    """Replaces the base loader inside the wrapper for one epoch."""

    def __init__(self, base_loader: Any, batches: Iterator[Any]) -> None:
        self._base_loader, self._batches = base_loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        return len(self._base_loader)

    def __getattr__(self, name: str) -> Any:
        if name == "state_dict":  # the wrapper would call it at every batch, on an unused loader
            raise AttributeError(name)
        return getattr(self._base_loader, name)


class _ResumableLoaderMixin(RankLocal):
    """Makes a prepared loader resumable when it is placed directly in the state."""

    cloudckpt_cursor: PreparedCursor
    prepared_type: type
    is_restored = False

    def __iter__(self) -> Iterator[Any]:
        cursor = self.cloudckpt_cursor
        if cursor.index and not (self.is_restored and cursor.is_known_to_have_more):
            cursor.advance_epoch()
        self.is_restored = False
        while (batch := cursor.next_batch()) is not END_OF_EPOCH:
            self.end_of_dataloader = cursor.wrapper.end_of_dataloader
            self.remainder = cursor.wrapper.remainder
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return self.cloudckpt_cursor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "plain" in state:
            self.cloudckpt_cursor.load_state_dict(state, strict=is_strict_restore.get())
            self.is_restored = True
        else:  # a stateful loader saved its own state, and only it can resume from that
            _set_class(self, self.prepared_type)
            self.load_state_dict(state)


def make_loaders_resumable(state: object, *, unless_stateful: bool = False) -> None:
    """Make the prepared loaders in `state` resumable. The script holds them, so this changes their class."""
    if "accelerate.data_loader" not in sys.modules:
        return
    for path, loader in iter_state_values(state):
        if not is_prepared_loader(loader) or isinstance(loader, _ResumableLoaderMixin):
            continue
        if unless_stateful and loader.use_stateful_dataloader:
            continue
        if loader.iteration or loader in loader.gradient_state.dataloader_references:
            _log.warning(
                "%s has been read already, and that pass is not followed. For an exact resume, begin the "
                "loop or call restore() before you take a batch from it.",
                format_key_path(path),
            )
        loader.cloudckpt_cursor = PreparedCursor(loader)
        loader_type: type = type(loader)
        _set_class(loader, _create_resumable_type(loader_type))


def _set_class(value: object, loader_type: type) -> None:
    """Accelerate hides `__class__` behind a property without a setter."""
    vars(object)["__class__"].__set__(value, loader_type)


@cache
def _create_resumable_type(loader_type: type) -> type:
    return type(loader_type.__name__, (_ResumableLoaderMixin, loader_type), {"prepared_type": loader_type})
