"""Resumes a sampler inside an epoch, also with another batch size or number of ranks."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import length_hint
from typing import Any, NamedTuple

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from cloudckpt._training.data.determinism import LoaderGenerators, compute_hash, use_seed

_BLOCK_SIZE = 64  # swapping the generators' states costs more than drawing one batch of indices
_STANDARD_KINDS = ("sequential", "random", "distributed")


class SampleOrder(NamedTuple):
    """Identifies the order of an epoch's samples before it is divided into batches and between ranks."""

    kind: str  # one of `_STANDARD_KINDS`, or a class name
    length: int
    parameter: int | None = None  # a DistributedSampler's seed, or a custom batch sampler's batch size

    @property
    def is_standard(self) -> bool:
        """Whether the order can be generated without its sampler."""
        return self.kind in _STANDARD_KINDS


def uses_torch_iteration(value: object, base: type) -> bool:
    """False for a subclass of `base` with its own `__iter__`."""
    iterate = getattr(type(value), "__iter__", None)
    return isinstance(value, base) and iterate.__module__.startswith(("torch.", "torchdata."))


def get_index_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _unwrap_sampler(sampler: Any) -> tuple[str, int] | None:
    """Return the attribute that holds a wrapper's inner sampler, and how many of its items make one."""
    if uses_torch_iteration(sampler, BatchSampler):
        return "sampler", sampler.batch_size
    if type(sampler).__name__ == "BatchSamplerShard":  # Accelerate's
        return "batch_sampler", 1 if sampler.split_batches else sampler.num_processes
    return None


def describe_sampler(sampler: Any) -> tuple[SampleOrder, int]:
    """Return the order, and the number of its samples that all ranks together take for one batch each."""
    if wrapped := _unwrap_sampler(sampler):
        order, stride = describe_sampler(getattr(sampler, wrapped[0]))
        return order, stride * wrapped[1]
    if uses_torch_iteration(sampler, DistributedSampler):
        kind, seed = ("distributed", int(sampler.seed)) if sampler.shuffle else ("sequential", None)
        return SampleOrder(kind, len(sampler.dataset), seed), sampler.num_replicas
    kind, length = type(sampler).__name__, measure_length(sampler)
    if type(sampler) is SequentialSampler:
        kind = "sequential"
    elif type(sampler) is RandomSampler and not (sampler.replacement or sampler.generator):
        kind = "random" if length == len(sampler.data_source) else kind
    batch_size = getattr(sampler, "batch_size", None)
    return SampleOrder(kind, length, batch_size if type(batch_size) is int else None), 1


def measure_length(iterable: object) -> int:
    """Return the length or 0. A custom `__len__` may raise any error, or shuffle to count its batches."""
    with suppress(Exception), use_seed(0):
        return length_hint(iterable)
    return 0


def skip_samples(sampler: Any, order: SampleOrder, sample_count: int, epoch: int) -> Any:
    """Return a sampler like `sampler` over the samples of `order` that follow the first `sample_count`."""
    if not (wrapped := _unwrap_sampler(sampler)):
        return _RemainingSamples(sampler, order, sample_count, epoch)
    wrapper = copy.copy(sampler)
    setattr(wrapper, wrapped[0], skip_samples(getattr(sampler, wrapped[0]), order, sample_count, epoch))
    return wrapper


class _RemainingSamples:
    def __init__(self, sampler: Any, order: SampleOrder, sample_count: int, epoch: int) -> None:
        self._sampler, self._order, self._sample_count, self._epoch = sampler, order, sample_count, epoch

    def __iter__(self) -> Iterator[Any]:
        if self._order.is_standard:
            return self._iterate_standard_order()
        return itertools.islice(self._sampler, self._sample_count, None)

    def _iterate_standard_order(self) -> Iterator[int]:
        kind, length, seed = self._order
        source: Any = range(length)
        if kind == "random":
            source = RandomSampler(source)
        elif kind == "distributed":
            source = DistributedSampler(source, num_replicas=1, rank=0, seed=seed or 0)
            source.set_epoch(self._epoch)
        indices = list(source)
        yield from (indices[self._sample_count + offset] for offset in self._get_rank_offsets())

    def _get_rank_offsets(self) -> Any:
        sampler = self._sampler
        offsets: Any = range(max(0, self._order.length - self._sample_count))
        if not uses_torch_iteration(sampler, DistributedSampler):
            return offsets
        return DistributedSampler(
            offsets, sampler.num_replicas, sampler.rank, shuffle=False, drop_last=sampler.drop_last
        )

    def __len__(self) -> int:
        return len(self._get_rank_offsets())


class ReplaySampler:
    """Replaces a loader's sampler. It redraws the epoch's indices and skips the consumed ones."""

    def __init__(self, generators: LoaderGenerators) -> None:
        self._generators = generators

    def prepare_epoch(
        self, sampler: Any, seed_key: tuple[int, int], skip_count: int, wrap: Callable[[int, Any], Any]
    ) -> None:
        """`wrap` takes the number and the indices of a batch of `sampler`, and returns what to yield."""
        self._sampler, self._seed_key, self._skip_count, self._wrap = sampler, seed_key, skip_count, wrap

    def __iter__(self) -> Iterator[Any]:
        seed_key, skip_count, wrap = self._seed_key, self._skip_count, self._wrap
        with self._generators.use_loading_states(), use_seed(compute_hash(*seed_key, "sampler")):
            indices = iter(self._sampler)
        for first in itertools.count(0, _BLOCK_SIZE):
            with self._generators.use_loading_states(), use_seed(compute_hash(*seed_key, "sampler", first)):
                drawn = list(itertools.islice(indices, _BLOCK_SIZE))
            for index, batch in enumerate(drawn, first):
                if index >= skip_count:
                    yield wrap(index, batch)
            if len(drawn) < _BLOCK_SIZE:
                return

    def __len__(self) -> int:
        return len(self._sampler)
