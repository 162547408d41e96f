"""Makes the random draws of data loading reproducible, in the main process and in DataLoader workers.

A map-style dataset can load any batch by itself, so its generators are seeded for each batch. A stream's
draws depend on the earlier ones, so its generators run on, and their states are recorded.
"""

import pickle
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from xxhash import xxh3_64_intdigest

from cloudckpt._state.references import format_reference, has_type, iter_references
from cloudckpt._state.stateful import get_state_accessor

type GeneratorStates = dict[str, Any]  # plain data, by the path of each generator

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
GLOBAL_GENERATORS: dict[str, Any] = {
    "random": random.seed.__self__,  # type: ignore[attr-defined]
    "numpy.random": np.random.rand.__self__,  # type: ignore[attr-defined]
    "torch.random": torch.default_generator,
}


def compute_hash(*values: object) -> int:
    return xxh3_64_intdigest(repr(values).encode())


def get_generator_state(generator: Any) -> Any:
    """Return the state as plain data, which can be compared and hashed."""
    accessor = get_state_accessor(generator)
    assert accessor is not None
    return _convert_to_plain(accessor.get_state())


def _convert_to_plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _convert_to_plain(item) for key, item in state.items()}
    if isinstance(state, torch.Tensor):
        return state.numpy().tobytes()
    return state.tolist() if isinstance(state, np.ndarray) else state


def get_generator_states(generators: Mapping[str, Any]) -> GeneratorStates:
    return {path: get_generator_state(generator) for path, generator in generators.items()}


def set_generator_states(generators: Mapping[str, Any], states: GeneratorStates) -> None:
    for path, generator in generators.items():
        if (state := states.get(path)) is not None and (accessor := get_state_accessor(generator)):
            is_bytes = isinstance(state, bytes)
            accessor.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8) if is_bytes else state)


def _seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        initial_seed = generator.initial_seed()
        generator.manual_seed(seed)
        if generator is not torch.default_generator and generator.device.type == "cpu":
            data = generator.get_state()  # a dataset may derive fixed draws from `initial_seed() + index`
            data.numpy()[:8].view(np.uint64)[0] = initial_seed
            generator.set_state(data)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(seed % 2**32)
        except TypeError:  # only MT19937 can be seeded that way
            state = generator.get_state(legacy=False)
            generator.set_state(state | getattr(np.random, state["bit_generator"])(seed).state)
    else:
        generator.seed(seed)


def _get_global_generators() -> list[Any]:
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # for a GPU prefetcher
    return [*GLOBAL_GENERATORS.values(), *(torch.cuda.default_generators[device] for device in devices)]


@contextmanager
def use_seed(seed: int, others: Iterable[Any] = ()) -> Iterator[None]:
    """Seed the global generators for the block, and restore their states and those of `others` after it.

    This keeps loading and training from changing each other's draws.
    """
    generators = _get_global_generators()
    accessors = [accessor for each in (*generators, *others) if (accessor := get_state_accessor(each))]
    states = [accessor.get_state() for accessor in accessors]
    for generator in generators:
        _seed_generator(generator, seed)
    try:
        yield
    finally:
        for accessor, state in zip(accessors, states, strict=True):
            accessor.set_state(state)


def find_generators(**roots: object) -> dict[str, Any]:
    """Return the generators that `roots` refer to, except the global ones, by their path and type."""

    def is_running_iterator(_: object, value: object) -> bool:
        return has_type(value, Iterator) and not has_type(value, IterableDataset) and not is_root(value)

    def is_root(value: object) -> bool:
        return any(value is root for root in roots.values())

    return {
        f"{format_reference(path)}: {type(getattr(value, 'bit_generator', value)).__name__}": value
        for path, value in iter_references(roots, is_running_iterator)
        if type(value) in GENERATOR_TYPES and value not in GLOBAL_GENERATORS.values()
    }


class LoaderGenerators:
    """Loading's own states for the generators that a loader refers to.

    Other code, such as a validation loader, may draw from the same generators. To keep those draws from
    changing the training data, the generators have loading's states only inside `use_loading_states`.
    """

    def __init__(self, loader: object) -> None:
        self._loader, self._is_active = loader, False
        self.by_path: dict[str, Any] = {}
        self.of_samples: dict[str, Any] = {}  # those of the dataset and the collate function
        self.states: GeneratorStates = {}
        self.refresh_generators()
        for generator in self.by_path.values():
            if isinstance(generator, torch.Generator):
                # Advance it, so that two loaders which share it shuffle differently.
                torch.rand((), generator=generator, device=generator.device)

    def refresh_generators(self) -> None:
        """Search the loader again. A generator that has replaced another keeps its own state."""
        roots = {name: getattr(self._loader, name, None) for name in ("dataset", "collate_fn")}
        self.of_samples = find_generators(**roots)
        others = find_generators(loader=self._loader).items()
        found = {path: value for path, value in others if value not in self.of_samples.values()}
        found |= self.of_samples
        new = {path: value for path, value in found.items() if self.by_path.get(path) is not value}
        self.by_path, self.states = found, self.states | get_generator_states(new)

    @contextmanager
    def use_loading_states(self) -> Iterator[None]:
        if self._is_active:
            yield
            return
        outer_states, self._is_active = get_generator_states(self.by_path), True
        try:
            set_generator_states(self.by_path, self.states)
            yield
        finally:
            self.states, self._is_active = self.states | get_generator_states(self.by_path), False
            set_generator_states(self.by_path, outer_states)


class DrawRecorder:
    """Records the generators that a stream draws from while it yields batches.

    A generator that is used only as the stream opens, such as to shuffle its shards, is left out. It must
    have its initial state when the stream opens again.
    """

    def __init__(self, generators: Mapping[str, Any], restored: GeneratorStates | None) -> None:
        set_generator_states(generators, restored or {})
        self._generators, self._used_paths = generators, set(restored or ())
        self._initial_states = None if restored is not None else get_generator_states(generators)
        self._previous_states: GeneratorStates | None = None

    def record_batch(self) -> GeneratorStates:
        """Call after each batch. Returns the states to restore for the next one."""
        states = get_generator_states(self._generators)
        baseline = self._previous_states or self._initial_states or states
        changed_paths = {path for path in states if states[path] != baseline[path]}
        if self._previous_states:  # the first batch's draws may be those of the opening
            self._used_paths |= changed_paths
        self._previous_states = states
        return {path: states[path] for path in states if path in self._used_paths | changed_paths}


def _find_worker_generators(collate_fn: object) -> dict[str, Any]:
    return find_generators(dataset=getattr(get_worker_info(), "dataset", None), collate_fn=collate_fn)


class BatchSeeder:
    """The `worker_init_fn` and `collate_fn` of a map-style loader, which seed its generators for each batch.

    A dataset may draw a fixed value, such as a split, when it first needs it. So a generator has its initial
    state until a batch draws from it. That batch is loaded again with the generator seeded, so that it does
    not depend on where the launch began. A dataset with a state dict may count its samples, so its generators
    are seeded from the start, as are those of the collate function.
    """

    in_worker: "BatchSeeder"  # the instance of this process, if it is a worker

    def __init__(self, loader: Any, generators: dict[str, Any], states: GeneratorStates) -> None:
        self._dataset, self._is_batched = loader.dataset, loader.batch_sampler is not None
        self._worker_init_fn, self._collate_fn = loader.worker_init_fn, loader.collate_fn
        self._generators = generators  # a worker finds its own
        self._set_initial_states(states)
        self._worker_keys: dict[str, str] = {}  # for the generators that `worker_init_fn` has changed

    def _set_initial_states(self, states: GeneratorStates) -> None:
        self._initial_states, may_reload = states, not get_state_accessor(self._dataset)
        self._unused_states = {p: s for p, s in states.items() if may_reload and p.startswith("dataset")}

    def initialize_worker(self, worker_id: int) -> None:
        if self._worker_init_fn:
            self._worker_init_fn(worker_id)
        BatchSeeder.in_worker, self._generators = self, _find_worker_generators(self._collate_fn)
        states = get_generator_states(self._generators)
        # Generators with equal states get equal seeds, as for an image and its mask.
        self._worker_keys = {
            path: next(key for key in states if states[key] == state)
            for path, state in states.items()
            if state != self._initial_states.get(path)
        }
        self._set_initial_states(states)

    def begin_batch(self, seed: int, seeds_by_path: dict[str, int], indices: Any) -> Any:
        """Seed the generators for the batch with `indices`, and return those."""
        self._arguments = seed, seeds_by_path, indices
        for generator in _get_global_generators():
            _seed_generator(generator, seed)
        set_generator_states(self._generators, self._unused_states)
        for path in self._generators.keys() - self._unused_states.keys():
            key = self._worker_keys.get(path)
            own_seed = None if key else seeds_by_path.get(path)
            _seed_generator(self._generators[path], own_seed or compute_hash(seed, key or path))
        return indices

    def _detect_first_draws(self) -> bool:
        """Remove from `_unused_states` each generator that has changed. Returns whether there was one."""
        unused = self._unused_states
        self._unused_states = {
            p: s for p, s in unused.items() if get_generator_state(self._generators[p]) == s
        }
        return len(self._unused_states) < len(unused)

    def collate(self, samples: Any) -> Any:
        if not self._detect_first_draws():
            batch = self._collate_fn(samples)
            if not self._detect_first_draws():  # the collate function may share the dataset's generator
                return batch
        indices = [self.begin_batch(*self._arguments)]
        options: Any = (
            {"batch_sampler": indices} if self._is_batched else {"sampler": indices, "batch_size": None}
        )
        loader = DataLoader(self._dataset, collate_fn=self.collate, generator=torch.Generator(), **options)
        return next(iter(loader))


class SeededIndices(NamedTuple):
    """A message that carries a batch's indices to a worker, together with seeds.

    Unpickling it seeds the worker's generators and gives the plain indices. So a batch's augmentation does
    not depend on the batches before it, and the dataset needs no wrapper.
    """

    seed: int
    seeds_by_path: dict[str, int]
    indices: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin_worker_batch, tuple(self)


def _begin_worker_batch(*arguments: Any) -> Any:
    return BatchSeeder.in_worker.begin_batch(*arguments)


class StreamWorker:
    """The `worker_init_fn` and `collate_fn` of a loader that resumes from its own state.

    They restore the worker's generators, and attach their states to each batch.
    """

    def __init__(self, loader: Any, draws: dict[int, GeneratorStates], finished_workers: set[int]) -> None:
        self._worker_init_fn, self._collate_fn = loader.worker_init_fn, loader.collate_fn
        self._draws, self._finished_workers = draws, finished_workers

    def initialize_worker(self, worker_id: int) -> None:
        if self._worker_init_fn:
            self._worker_init_fn(worker_id)
        generators = GLOBAL_GENERATORS | _find_worker_generators(self._collate_fn)
        self._worker_id, self._recorder = worker_id, DrawRecorder(generators, self._draws.get(worker_id))

    def collate(self, samples: Any) -> list[Any]:
        # torchdata restarts a worker that had finished its stream. Many datasets rewind when they finish,
        # so that worker would repeat its samples.
        if self._worker_id in self._finished_workers:
            raise StopIteration
        batch = self._collate_fn(samples)
        # As bytes, which `pin_memory` does not traverse.
        return [batch, self._worker_id, pickle.dumps(self._recorder.record_batch())]
