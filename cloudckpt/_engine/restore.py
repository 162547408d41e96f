"""`RestoreExecutor`, which selects a checkpoint, and plans, fetches and applies it on every rank."""

import copy
import logging
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from cloudckpt._device.memory import DTYPES, get_view_key
from cloudckpt._engine.monitoring import LaunchMonitor
from cloudckpt._engine.ranks import RankGroup
from cloudckpt._engine.run_handle import RunHandle
from cloudckpt._errors import CorruptionError, NotFoundError
from cloudckpt._format.manifest import Manifest, RankState, strip_object_sizes
from cloudckpt._format.records import Commit, Summary
from cloudckpt._format.regions import TensorRegion
from cloudckpt._repository.log.catalog import CheckpointSelector
from cloudckpt._repository.transfer.fallback import FallbackSearch, ReadFailure, retry_with_next_copy
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._state import records
from cloudckpt._state.decode import SelectionSpec, get_top_level_nodes
from cloudckpt._state.restore.destinations import TensorDestinations
from cloudckpt._state.restorer import StateRestorer
from cloudckpt._state.structure import StructureHashes

type CheckpointConsumer = Callable[[CheckpointReader], object]

_log = logging.getLogger("cloudckpt")


@dataclass(frozen=True)
class RestoreResult:
    summary: Summary | None = None  # None if there was nothing to resume
    stopped: bool = False  # the checkpoint ends a run that was stopped permanently
    settings: dict[str, str] = field(default_factory=dict)  # the initial settings of the launch that saved it
    init_from_uri: str | None = None  # set if the checkpoint came from `init_from`
    position: dict[str, Any] = field(default_factory=dict)  # of the loop that saved it

    @property
    def step(self) -> int:
        return self.summary.step if self.summary else 0


class _RestoreCandidate(NamedTuple):
    """One copy of a checkpoint, which rank 0 broadcasts for every rank to read."""

    location_index: int  # into `ResumePolicy.locations`
    commit: Commit
    manifest: Manifest
    stopped: bool
    summary: Summary  # with its annotations


@dataclass
class RestoreExecutor:
    """Runs the restores of one launch. Every rank has one, and all must make the same restores."""

    _run: RunHandle
    _ranks: RankGroup
    _monitor: LaunchMonitor

    def restore(self, consume: CheckpointConsumer, which: CheckpointSelector | None) -> RestoreResult:
        """Select the checkpoint `which`, or else the one that `resume` names, and `consume` it on all ranks.

        `consume` must fail on all ranks or on none, as `fill_state` and `fetch_collectively` ensure.
        """
        monitor, started_at = self._monitor, time.monotonic()
        monitor.started_at = monitor.started_at or self._run.catalog.primary.runtime.now()
        heads = search = None
        with self._ranks.communicator.run_collective("restore") as collective:
            if collective.wait_for_all():
                heads = self._run.catalog.read_heads()
                search = self._run.resume.create_search(heads, which, self._run.writer)
                collective.set_result(search is not None)
        result = RestoreResult()
        if collective.result:
            result = self._consume_with_fallback(search, consume, started_at)
        self._run.restored_heads, self._run.restored_id = heads, result.summary.id if result.summary else None
        monitor.restore_seconds += time.monotonic() - started_at
        return result

    def read_resume_checkpoint[T](self, read: Callable[[CheckpointReader], T], *, if_stopped: T) -> T | None:
        """`read` the checkpoint that this rank would resume from, if any. This is not a collective."""
        run = self._run
        if (search := run.resume.create_search(run.catalog.read_heads(), None, run.writer)) is None:
            return None
        return retry_with_next_copy(
            search.open_next_copy, lambda reader: if_stopped if self._is_stopped(search) else read(reader)
        )

    def _is_stopped(self, search: FallbackSearch) -> bool:
        resumes_latest = search.selector in ("latest", "finite") and search.catalog is self._run.catalog
        return resumes_latest and search.reader.commit.summary.stopped

    def _consume_with_fallback(
        self, search: FallbackSearch | None, consume: CheckpointConsumer, started_at: float
    ) -> RestoreResult:
        """After corruption or an outage, try the next copy. Only rank 0 has the `search`."""
        run_locations = self._run.catalog.locations

        def read_copy(candidate: _RestoreCandidate) -> RestoreResult:
            location, summary = self._run.resume.locations[candidate.location_index], candidate.commit.summary
            others = [other for other in run_locations if location in run_locations and other is not location]
            commit, manifest = candidate.commit, candidate.manifest
            reader = search.reader if search else CheckpointReader(location, commit, manifest, others)
            settings = self._read_rank_manifest(reader)
            consume(reader)
            if self._ranks.rank == 0:
                seconds = time.monotonic() - started_at
                _log.info("Restored %s from %s in %.1f s.", summary, location.uri, seconds)
                if summary.finite is False:
                    _log.warning("The parameters of %s hold NaN or inf.", summary)
            init_from_uri = None if location in run_locations else location.uri
            return RestoreResult(candidate.summary, candidate.stopped, settings, init_from_uri)

        def open_next_copy(failure: ReadFailure | None) -> _RestoreCandidate:
            assert search is not None
            reader = search.open_next_copy(failure)
            stored = reader.stored_manifest
            manifest = replace(stored, rank_refs=strip_object_sizes(stored.rank_refs))
            stopped = self._is_stopped(search)
            index = self._run.resume.locations.index(reader.location)
            return _RestoreCandidate(index, reader.commit, manifest, stopped, search.get_annotated_summary())

        def broadcast_next_copy(failure: ReadFailure | None) -> _RestoreCandidate:
            return self._ranks.communicator.run_on_coordinator("offer", lambda: open_next_copy(failure))

        return retry_with_next_copy(broadcast_next_copy, read_copy)

    def _read_rank_manifest(self, reader: CheckpointReader) -> dict[str, str]:
        """Read the rank manifest most likely to hold this rank's shards. Return rank 0's saved settings."""
        communicator, saved_ranks = self._ranks.communicator, reader.manifest.content.ranks
        with communicator.run_collective("read the rank manifests") as collective:
            saved_rank = 0
            if reader.rank_manifest_reader:
                saved_rank = communicator.rank * len(saved_ranks) // communicator.size
                reader.rank_manifest_reader.preferred_rank = saved_rank
            rank_state = saved_ranks[saved_rank] if saved_ranks else RankState()
            if collective.wait_for_all():
                collective.set_result(rank_state.settings)
        settings: dict[str, str] = collective.result
        return settings

    def fill_state(
        self,
        state: MutableMapping[Any, Any],
        only: SelectionSpec,
        strict: bool,
        reader: CheckpointReader,
        structure: StructureHashes | None = None,
    ) -> bool:
        """Plan, fetch and apply. No rank changes its `state` until the plans of all ranks are valid.

        `structure` is that of the launch's initial state. Return whether gradients were restored.
        """
        communicator = self._ranks.communicator
        with communicator.run_collective("match"):
            is_other_run = reader.location not in self._run.catalog.locations
            rank, local_size = communicator.rank, communicator.local_size
            restorer = StateRestorer(
                reader,
                state,
                only,
                strict,
                rank,
                local_ranks=local_size,
                is_other_run=is_other_run,
                world_size=communicator.size,
                structure=structure,
            )
        with self.fetch_collectively():
            restorer.fetch()
        with communicator.run_collective("load"):
            restorer.apply()
        saved_rank_count = len(reader.manifest.content.ranks)
        if rank == 0 and only is None and saved_rank_count not in (0, communicator.size):
            _log.warning(
                "%d rank(s) saved this checkpoint and %d restore it. Shared and sharded state is exact; "
                "random draws, data order and other per-rank values cannot be.",
                *(saved_rank_count, communicator.size),
            )
        return restorer.has_gradients

    def fill_stored_keys(
        self, state: dict[Any, Any], targets: Mapping[str, Any], reader: CheckpointReader
    ) -> None:
        """Replace the items of `state` with all stored ones. A key in `targets` loads into that object."""
        state.clear()
        state.update({key: targets.get(key) for key in get_top_level_nodes(reader.manifest.content)})
        self.fill_state(state, None, True, reader)

    @contextmanager
    def fetch_collectively(self) -> Iterator[None]:
        """Wrap every rank's reads. Rank 0 collects the corrupted keys, so that no save reuses them."""
        communicator, corrupted_keys = self._ranks.communicator, self._run.catalog.primary.corrupted_keys
        with communicator.run_collective("read") as collective:
            yield
            # Rank 0 may hold the keys of a whole checkpoint, and a gather pads all messages to the longest.
            corrupted_keys.update(*collective.gather(corrupted_keys if communicator.rank else set()))

    @contextmanager
    def fetch_once_per_disk(self, disk: Hashable) -> Iterator[bool]:
        """Like `fetch_collectively`, for files. Yield whether this is the lowest rank that names `disk`."""
        is_first = bool(self._ranks.deduplicate_items("disks", lambda: [disk]))
        with self.fetch_collectively():
            yield is_first


def fill_from_rank(reader: CheckpointReader, state: dict[str, Any], saved_rank: int) -> None:
    """Fill the keys of `state` with the values that `saved_rank` saved. Use it in `fetch_collectively`."""
    restorer = StateRestorer(reader, state, list(state), True, saved_rank)
    restorer.fetch()
    restorer.apply()


def fetch_regions(
    reader: CheckpointReader, regions: Iterable[tuple[str, TensorRegion, torch.Tensor]], nodes: dict[str, Any]
) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """Fetch for a framework that plans its own restore. Use it in `fetch_collectively`.

    Each of `regions` is a stored tensor's name, a region of it, and a target. Return the tensor that holds
    each region, which is the target unless the caller must copy from a buffer, and the values of `nodes`.
    """
    destinations = TensorDestinations(reader)
    nodes = records.rebuild_records(copy.deepcopy(nodes), None)  # the caller may fetch them again
    for node in nodes.values():
        destinations.request_allocations(node)
    buffers, bound_views = [], set()
    for name, region, target in regions:
        buffer, dtype = target, DTYPES[destinations.stored_tensors[name].dtype]
        # The caller's copy casts the dtype, and makes the last of several tied targets win.
        if target.dtype != dtype or not destinations.can_bind(target) or get_view_key(target) in bound_views:
            buffer = torch.empty(region.size, dtype=dtype, device="cpu")
        bound_views.add(get_view_key(target))
        destinations.bind_region(name, buffer, region)
        buffers.append(buffer)
    try:
        destinations.fetch()
    except CorruptionError as error:
        description = f"Checkpoint {reader.commit.summary} of {reader.location.uri}"
        if reader.location.was_pruned(reader.commit):
            raise NotFoundError(f"{description} was pruned while it was read. Make a new reader.") from None
        raise CorruptionError(
            f"{description} is corrupted: {error}. The tensors hold partial data. Run `cloudckpt verify`, "
            "and pass an earlier step as resume=."
        ) from None
    return buffers, {key: destinations.resolve_placeholders(node) for key, node in nodes.items()}
