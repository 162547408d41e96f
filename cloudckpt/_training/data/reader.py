"""Reads a loader reproducibly, from any batch of any epoch."""

import copy
import logging
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import length_hint
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from cloudckpt._device import torch_compat
from cloudckpt._device.torch_compat import SNAPSHOT_LAG
from cloudckpt._distributed.communicator import get_rank
from cloudckpt._errors import ConfigError
from cloudckpt._state.references import has_type, iter_references
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._training.data.determinism import (
    GLOBAL_GENERATORS,
    BatchSeeder,
    DrawRecorder,
    GeneratorStates,
    LoaderGenerators,
    SeededIndices,
    StreamWorker,
    compute_hash,
    get_generator_states,
    use_seed,
)
from cloudckpt._training.data.sampling import (
    ReplaySampler,
    SampleOrder,
    get_index_sampler,
    skip_samples,
    uses_torch_iteration,
)

_log = logging.getLogger("cloudckpt")

END_OF_EPOCH = object()  # the sentinel returned instead of a batch
_MAIN_PROCESS = -1  # in place of a worker's id
_GLOBAL_DRAWS = "global"  # the main process's global generators are seeded, so only their hash is recorded


@dataclass
class StreamPosition:
    """What a loader with a state of its own needs to resume inside an epoch."""

    loader_state: Any = None
    draws: dict[int, GeneratorStates] = field(default_factory=dict)  # as of `loader_state`, by worker id
    finished_workers: set[int] = field(default_factory=set)


class Remainder(NamedTuple):
    """The rest of an epoch that began with another batch size or number of ranks."""

    order: SampleOrder
    sample_count: int  # the samples of `order` that come before it
    first_index: int


class LoaderReader:
    """Reads a loader one epoch at a time.

    It resumes in one of three ways: it replays a map-style DataLoader's sampler, or loads the loader's own
    state, or else loads the epoch's earlier batches again and drops them.

    Loading and training cannot change each other's random draws. The global generators are seeded for
    each batch from its position and from one seed, which is drawn when this object is made.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        if isinstance(loader, Iterator):
            raise ConfigError(
                "The batches must come from something that can be iterated again. Pass the loader, not "
                "iter(loader)."
            )
        self._original_loader: Any = loader
        self._loader: Any = loader  # replaced by a copy if it is adaptable
        self._is_adaptable = uses_torch_iteration(loader, DataLoader)
        self._is_stream = self._is_adaptable and isinstance(getattr(loader, "dataset", None), IterableDataset)
        self._is_stateful = get_state_accessor(loader) is not None
        self._copied_settings: dict[str, Any] = {}
        self._worker_count: int = getattr(loader, "num_workers", 0)  # in this epoch
        self._seed = int(torch.randint(2**62, (), device="cpu"))
        self.epoch = self.index = 0  # `index` counts the batches taken in this epoch
        self._is_exhausted = False
        self._iterator: Iterator[Any] | None = None
        self._generators = LoaderGenerators(loader)
        self._generators_at_epoch_start = self._generators.states
        self._replay_sampler = ReplaySampler(self._generators) if self._can_replay_sampler() else None
        self._remainder: Remainder | None = None
        self._stream = StreamPosition()
        self._latest_draws: dict[int, GeneratorStates] = {}
        self._recorder: DrawRecorder | None = None
        # A loader may carry state from one epoch to the next, such as its sampler's generator. This is
        # its state at the end of the last epoch.
        self._epoch_end_state: dict[str, Any] | None = None
        self._must_load_epoch_end_state = self._has_started = False
        self._initial_state: Any = None  # the loader's own before its first batch, to rewind it
        if self._is_adaptable:
            self._update_loader_copy()

    # Reading

    def next_batch(self) -> Any:
        """Return the epoch's next batch, or END_OF_EPOCH."""
        if self._iterator is None:
            self._open_epoch()
        batch = self._fetch_batch()
        if batch is END_OF_EPOCH and not self.index:
            raise ConfigError("The loader yields no batch. Check its dataset and drop_last.")
        self._is_exhausted = batch is END_OF_EPOCH
        return batch

    def _fetch_batch(self) -> Any:
        assert self._iterator is not None
        seed = self._derive_seed("batch", self.index)
        try:
            if self._replay_sampler is not None:
                with use_seed(seed, () if self._worker_count else self._generators.of_samples.values()):
                    batch = next(self._iterator, END_OF_EPOCH)
            else:
                with self._generators.use_loading_states(), use_seed(seed):
                    batch = self._fetch_and_record() if self._recorder else next(self._iterator, END_OF_EPOCH)
        except Exception:
            self.index += 1  # a DataLoader moves past a bad batch, if the caller continues
            raise
        self.index += batch is not END_OF_EPOCH
        if batch is END_OF_EPOCH and not self.index and self._must_load_epoch_end_state:
            self._must_load_epoch_end_state = False  # the loader resumed from the end of the earlier epoch
            self._start_iterator(0, StreamPosition())
            return self._fetch_batch()
        return batch

    def _fetch_and_record(self) -> Any:
        assert self._iterator is not None and self._recorder is not None
        seeded_states = get_generator_states(GLOBAL_GENERATORS)
        batch: Any = next(self._iterator, END_OF_EPOCH)
        if batch is END_OF_EPOCH:
            return batch
        draws = {_MAIN_PROCESS: self._recorder.record_batch()}
        global_states = get_generator_states(GLOBAL_GENERATORS)
        if global_states != seeded_states or _GLOBAL_DRAWS in self._latest_draws.get(_MAIN_PROCESS, ()):
            draws[_MAIN_PROCESS][_GLOBAL_DRAWS] = compute_hash(global_states)
        has_stream_workers = self._is_adaptable and self._worker_count
        if has_stream_workers:
            batch, worker_id, message = batch
            draws[worker_id] = pickle.loads(message)
        self._latest_draws = self._latest_draws | draws
        if not (has_stream_workers and self._loader.state_dict().get(SNAPSHOT_LAG)):
            self._stream.draws = self._latest_draws
        return batch

    def _skip_batches(self, count: int) -> bool:
        """Load `count` batches and drop them. Returns False if the epoch has fewer."""
        return all(self._fetch_batch() is not END_OF_EPOCH for _ in range(count))

    @property
    def is_known_to_have_more(self) -> bool:
        """Whether the loader's length proves that the epoch has another batch."""
        return self.index < get_known_length(self._original_loader)

    def stop_workers(self) -> None:
        """Stop the workers of a loader that will not be read again, and keep the position."""
        if self._loader is not self._original_loader:
            self._stream, self._iterator = self._get_stream_position(), None
            torch_compat.clear_loader_iterator(self._loader)

    def advance_epoch(self) -> None:
        """Advance to the next epoch, even if batches remain in this one."""
        if self._recorder and self._iterator is not None:
            loader_state = copy.deepcopy(self._get_stream_position().loader_state)
            self._epoch_end_state = {"loader": loader_state, "ran_out": self._is_exhausted}
            self._must_load_epoch_end_state = False
        self.epoch, self._iterator = self.epoch + 1, None
        self.seek(0)
        self._generators_at_epoch_start = self._generators.states

    def seek(self, index: int) -> None:
        """Resume from another batch of the same epoch. Call it right after `load_state_dict`."""
        self.index, self._stream, self._remainder = index, StreamPosition(), None

    # Opening an epoch

    def _open_epoch(self) -> None:
        generators, seed_key = self._generators, (self._seed, self.epoch)
        generators.refresh_generators()
        self._generators_at_epoch_start = generators.states
        if components := [c for c in self._get_components() if callable(getattr(c, "set_epoch", None))]:
            with generators.use_loading_states(), use_seed(compute_hash(*seed_key, "set_epoch")):
                for component in components:
                    component.set_epoch(self.epoch)
            generators.refresh_generators()
        self._opening_states = generators.states
        if not self.index:
            self._worker_count = getattr(self._original_loader, "num_workers", 0)
        if self._is_adaptable:
            self._update_loader_copy()
        else:
            for loader in find_data_loaders(self._original_loader):
                if loader.persistent_workers:  # they would carry state that no checkpoint holds
                    torch_compat.clear_loader_iterator(loader)
        index, position = self.index, self._stream
        try:
            if self._is_resumable_state(position.loader_state) and any(position.draws.values()):
                self._resume_verified(index, position)
            else:
                self._start_iterator(index, position)
        except BaseException:
            self.index, self._stream, self._iterator = index, position, None
            generators.states = self._generators_at_epoch_start
            raise

    def _resume_verified(self, index: int, position: StreamPosition) -> None:
        """Resume a stream from its state if that restores its draws, and else from the epoch's start.

        The recorded states are wrong for a stream that also draws from those generators as it opens. To
        detect that, this reads a few batches twice, with and without an opening before them.
        """
        self._must_load_epoch_end_state = self._epoch_end_state is not None
        if not (self._epoch_end_state or self._has_started):
            self._start_iterator(0, StreamPosition())  # for `_initial_state`
        count = max(1, self._worker_count)
        self._start_iterator(index, copy.deepcopy(position))
        has_batches = self._skip_batches(count)
        midpoint = copy.deepcopy(self._get_stream_position())
        if has_batches and self._skip_batches(count):
            expected = self._latest_draws
            self._start_iterator(index + count, midpoint)
            self._skip_batches(count)
            is_exact = all(
                draws.items() <= expected[key].items() for key, draws in self._latest_draws.items()
            )
            if not is_exact and index > count:
                _log.warning(
                    "The loader draws random numbers as it opens, so its state alone does not resume it, and "
                    "%d batches are loaded again. To avoid that, shuffle with a separate generator.",
                    index,
                )
        else:  # too few batches remain to tell. A sampler's order is in its state
            is_exact = self._is_adaptable and not self._is_stream
        if is_exact:
            self._start_iterator(index, position)
            return
        initial_state = None if self._epoch_end_state else copy.deepcopy(self._initial_state)
        self._start_iterator(0, StreamPosition(initial_state))
        self._skip_batches(index)

    def _start_iterator(self, index: int, position: StreamPosition) -> None:
        """Create the iterator whose next batch is number `index`."""
        self._iterator = None
        self.index = self._remainder.first_index if self._remainder else 0
        loader_state = position.loader_state
        if self._is_resumable_state(loader_state):
            self.index = index
            if any(position.draws.values()) and self._is_adaptable and loader_state.get(SNAPSHOT_LAG):
                self.index -= loader_state[SNAPSHOT_LAG]  # so that the draws of those batches are recorded
                loader_state = loader_state | {SNAPSHOT_LAG: 0}
        else:
            loader_state, position = None, StreamPosition()
        if self._replay_sampler is not None:
            self._prepare_replay(index)
        if loader_state is None and self._must_load_epoch_end_state:
            self._load_epoch_end_state()
        self._generators.states = self._opening_states
        with self._generators.use_loading_states():
            if self._is_stateful and self._replay_sampler is None:
                self._prepare_recording(position, loader_state)
            if self._is_adaptable:
                self._loader.generator.manual_seed(self._derive_seed("workers"))
            if loader_state is not None:
                self._loader.load_state_dict(loader_state)
            with use_seed(self._derive_seed("start")):
                self._iterator = iter(self._loader)
        if self._recorder and not (self._has_started or loader_state or self._epoch_end_state):
            with suppress(Exception), use_seed(0):  # a loader need not have a state before its first batch
                self._initial_state = copy.deepcopy(self._get_stream_position().loader_state)
        self._has_started = True
        self._skip_batches(index - self.index)
        self.index = index

    def _is_resumable_state(self, loader_state: Any) -> bool:
        if loader_state is None or not self._is_stateful:
            return False
        # For a stream without a state, torchdata would skip the used batches as this class does, but it
        # miscounts them, and the next resume fails.
        return not self._is_stream or any(
            _find_values_by_key(loader_state, key) for key in ("dataset_state", "dataset_iter_state")
        )

    def _load_epoch_end_state(self) -> None:
        assert self._epoch_end_state is not None
        loader_state = copy.deepcopy(self._epoch_end_state["loader"])
        # A stream's workers begin each epoch with a new copy of the dataset.
        if not self._is_resumable_state(loader_state) or (self._is_stream and self._worker_count):
            return
        with self._generators.use_loading_states(), use_seed(self._derive_seed("start")):
            self._loader.load_state_dict(loader_state)
            if not self._epoch_end_state["ran_out"]:
                iter(self._loader)  # it was left half read, and the next iteration starts over
            elif self._is_adaptable:
                self._loader.state_dict()  # torchdata applies the state now, and not with the workers' seed

    def _prepare_replay(self, index: int) -> None:
        assert self._replay_sampler is not None
        original, first_index = self._original_loader, self._remainder.first_index if self._remainder else 0
        sampler = get_index_sampler(original)
        if self._remainder:
            sampler = skip_samples(sampler, self._remainder.order, self._remainder.sample_count, self.epoch)
        skip_count = 0
        if not self._is_stateful:  # torchdata counts the sampler's batches, and skips them itself
            self.index, skip_count = index, index - first_index
        states = {path: self._opening_states[path] for path in self._generators.of_samples}
        seeder = BatchSeeder(original, {} if self._worker_count else self._generators.of_samples, states)
        self._loader.worker_init_fn, self._loader.collate_fn = seeder.initialize_worker, seeder.collate
        wrap = SeededIndices if self._worker_count else seeder.begin_batch
        # The seeds of a dataset's generators follow from their states, so ranks that seed them alike agree.
        hashes = {path: compute_hash(state) for path, state in states.items()}
        seed, epoch, rank = self._seed, self.epoch, get_rank()

        def attach_seeds(offset: int, indices: Any) -> Any:
            number = first_index + offset
            seeds = {path: compute_hash(state_hash, epoch, number) for path, state_hash in hashes.items()}
            return wrap(compute_hash(seed, epoch, "batch", number, rank), seeds, indices)

        self._replay_sampler.prepare_epoch(sampler, (seed, epoch), skip_count, attach_seeds)

    def _prepare_recording(self, position: StreamPosition, loader_state: Any) -> None:
        finished_workers = set()
        if self._is_adaptable and self._worker_count:
            ended_flags = _find_values_by_key(loader_state, "fetcher_ended")
            finished_workers = position.finished_workers | {n for n, flag in enumerate(ended_flags) if flag}
            worker = StreamWorker(self._original_loader, position.draws, finished_workers)
            self._loader.worker_init_fn, self._loader.collate_fn = worker.initialize_worker, worker.collate
        self._stream = StreamPosition(None, position.draws, finished_workers)
        self._latest_draws = position.draws
        self._recorder = DrawRecorder(self._generators.by_path, position.draws.get(_MAIN_PROCESS))

    def _can_replay_sampler(self) -> bool:
        if not self._is_adaptable or self._is_stream:
            return False
        # torchdata itself resumes a sampler that has a state. A DistributedSampler is replayed all the
        # same, since its order depends only on the epoch.
        return not self._is_stateful or all(
            isinstance(sampler, DistributedSampler) or not get_state_accessor(sampler)
            for sampler in self._get_samplers()
        )

    def _update_loader_copy(self) -> None:
        """Copy the loader, unless its settings are those of the last copy, whose workers may persist."""
        loader, previous = self._original_loader, self._copied_settings
        settings = {name: value for name, value in vars(loader).items() if not name.startswith("_")}
        settings["num_workers"] = self._worker_count
        if previous and all(previous.get(name) is value for name, value in settings.items()):
            return
        self._loader, self._copied_settings = copy.copy(loader), settings
        attributes = vars(self._loader)  # DataLoader rejects setting some of these after construction
        attributes.update(generator=torch.Generator(), in_order=True, num_workers=self._worker_count)
        attributes.update(
            {"prefetch_factor": loader.prefetch_factor or 2} if self._worker_count else {"timeout": 0}
        )
        torch_compat.clear_loader_iterator(self._loader)
        if self._replay_sampler is not None:
            attributes["sampler" if loader.batch_sampler is None else "batch_sampler"] = self._replay_sampler
        if self._replay_sampler is None or self._is_stateful or hasattr(loader.dataset, "set_epoch"):
            # Persistent workers would carry state from epoch to epoch that no checkpoint holds.
            attributes["persistent_workers"] = False

    def _derive_seed(self, *purpose: object) -> int:
        return compute_hash(self._seed, self.epoch, *purpose, get_rank())

    def _get_samplers(self) -> list[Any]:
        outer = [getattr(self._original_loader, name, None) for name in ("sampler", "batch_sampler")]
        inner = [getattr(sampler, "batch_sampler", None) for sampler in outer]  # inside Accelerate's shards
        return outer + [getattr(sampler, "sampler", None) for sampler in (*outer, *inner)]

    def _get_components(self) -> list[Any]:
        """The loader, its dataset and its samplers, each once."""
        loader = self._original_loader
        components = [loader, getattr(loader, "dataset", None), *self._get_samplers()]
        return list({id(component): component for component in components}.values())

    def _get_stream_position(self) -> StreamPosition:
        if not self._is_stateful or self._iterator is None:
            return self._stream
        with self._generators.use_loading_states():
            return replace(self._stream, loader_state=self._loader.state_dict())


def find_data_loaders(loader: object) -> list[DataLoader[Any]]:
    """Return `loader` if it is a DataLoader, and else those that it wraps, as a prefetcher does."""
    if type(loader) in (list, tuple):
        return []
    references = iter_references(
        {"loader": loader}, lambda _, value: has_type(value, (DataLoader, Dataset, Iterator))
    )
    return [value for _, value in references if has_type(value, DataLoader)]


def get_known_length(loader: object) -> int:
    """Return the number of batches in an epoch, or 0. An iterable dataset's length is only a hint."""
    return 0 if isinstance(getattr(loader, "dataset", loader), IterableDataset) else length_hint(loader)


def _find_values_by_key(tree: object, key: str) -> list[Any]:
    """The values that are set under `key`, at any depth of a StatefulDataLoader's state."""
    if not isinstance(tree, dict):
        return []
    if tree.get(key) is not None:
        return [tree[key]]
    return [value for child in tree.values() for value in _find_values_by_key(child, key)]
