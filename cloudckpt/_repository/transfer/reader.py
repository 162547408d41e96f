"""Reading one checkpoint from one location. Corrupted chunks and rank manifests come from the others."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from msgspec import structs

from cloudckpt._errors import CorruptionError, NotFoundError, StorageError
from cloudckpt._format.manifest import Manifest, RankManifest
from cloudckpt._format.records import Commit
from cloudckpt._format.regions import TensorRegion, get_full_region
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.transfer.download import (
    ChunkDestinations,
    ChunkIndex,
    build_chunk_index,
    download_chunks,
)
from cloudckpt._repository.transfer.progress import show_progress
from cloudckpt._repository.transfer.rank_manifests import RankManifestReader, read_rank_manifest

type ChunkDownloader = Callable[[Location, ChunkIndex, ChunkDestinations], set[str]]  # returns the failures

_log = logging.getLogger("cloudckpt")
_MAX_NEARBY_CHECKPOINTS = 3  # in another location, in which to search for a chunk
_RECOVERED_WARNING = "Corruption in %s was read from %s. `cloudckpt verify --repair` repairs it."
_UNAVAILABLE_WARNING = "The other copy cannot be read in place of corrupted data: %s"


def _read_committed_manifest(location: Location, commit: Commit) -> Manifest:
    """Raises CorruptionError, also if the manifest is missing."""
    try:
        return location.read_manifest(commit.manifest, commit.summary.id)
    except NotFoundError:
        raise CorruptionError(f"{location.uri}/{commit.manifest} is missing") from None


@dataclass(eq=False, repr=False)
class CheckpointReader:
    """Reads the content and the chunks of the checkpoint copy in `location`.

    Rank manifests are read on demand. The content gets a rank's values and their tensors on first access,
    and a sharded tensor gets its shards from `locate_regions`.
    """

    location: Location
    commit: Commit
    stored_manifest: Manifest
    others: Sequence[Location] | None = None  # the locations to fall back to; None disables the fallback

    def __post_init__(self) -> None:
        # By the key of a data object in another location: the corrupted rank manifest that led to it.
        self._corrupted_by_fallback_key: dict[str, str] = {}
        self.summary = self.commit.summary  # `read_exact_checkpoint` adds the tags and late metrics
        self.manifest = stored = self.stored_manifest  # its content grows as rank manifests are read
        self.rank_manifest_reader: RankManifestReader | None = None
        if stored.rank_refs:
            self.rank_manifest_reader = RankManifestReader(
                self.location, self.commit, stored, self._read_rank
            )
            self.manifest = structs.replace(stored, content=self.rank_manifest_reader.content)

    @classmethod
    def open(cls, location: Location, commit: Commit, others: Sequence[Location] | None = None) -> Self:
        return cls(location, commit, _read_committed_manifest(location, commit), others)

    @cached_property
    def chunk_index(self) -> ChunkIndex:
        rank_reader = self.rank_manifest_reader
        return rank_reader.chunk_index if rank_reader else build_chunk_index(self.manifest.objects)

    def locate_regions(self, requested: Iterable[tuple[str, TensorRegion]]) -> None:
        """Give each named tensor at least the shards that cover its requested region."""
        if self.rank_manifest_reader:
            self.rank_manifest_reader.locate_regions(requested)

    def locate_all_tensors(self) -> None:
        tensors = self.stored_manifest.content.tensors
        self.locate_regions((name, get_full_region(tensor.shape)) for name, tensor in tensors.items())

    def open_rank_manifest(self, rank: int) -> tuple[RankManifest, "CheckpointReader"]:
        """Return the rank manifest of `rank`, and a reader whose index has only its chunks."""
        reader = replace(self)
        assert reader.rank_manifest_reader
        return reader.rank_manifest_reader.restrict_index_to_rank(rank), reader

    def fetch_chunks(self, destinations: ChunkDestinations, thread_count: int | None = None) -> None:
        """Deliver the verified chunks, or raise CorruptionError and leave some destinations unfilled."""
        thread_count = thread_count or self.location.tuning.concurrency
        total = sum(self.chunk_index[chunk][1].length for chunk in destinations)
        with show_progress("Reading", total) as on_progress:
            download = partial(download_chunks, on_progress=on_progress, thread_count=thread_count)
            if failed := download(self.location, self.chunk_index, destinations):
                self._recover_chunks({chunk: destinations[chunk] for chunk in failed}, download)

    def _list_fallback_locations(self) -> Sequence[Location]:
        return () if self.others is None or self.location.was_pruned(self.commit) else self.others

    def _read_rank(self, rank: int) -> RankManifest:
        """The objects of another copy's rank manifest are not here, so their chunks will fall back too."""
        try:
            return read_rank_manifest(self.location, self.stored_manifest, rank)
        except CorruptionError:
            key = self.stored_manifest.rank_refs[rank].key
            self.location.corrupted_keys.add(key)
            for other, manifest in self._other_manifests:
                try:
                    replacement = read_rank_manifest(other, manifest, rank)
                except (CorruptionError, StorageError) as error:
                    _log.warning(_UNAVAILABLE_WARNING, error)
                    continue
                self._corrupted_by_fallback_key.update((data.key, key) for data in replacement.objects)
                _log.warning(_RECOVERED_WARNING, f"{self.location.uri}/{key}", other.uri)
                return replacement
            raise

    @cached_property
    def _other_manifests(self) -> list[tuple[Location, Manifest]]:
        """The manifests of the other copies that have as many rank manifests as this one."""
        copies, checkpoint_id = [], self.commit.summary.id
        for other in self._list_fallback_locations():
            try:
                commits = other.read_history(other.read_head()).commits
                keys = [commit.manifest for commit in commits if commit.summary.id == checkpoint_id]
                copies += [(other, other.read_manifest(key, checkpoint_id)) for key in keys]
            except (CorruptionError, NotFoundError, StorageError) as error:
                _log.warning(_UNAVAILABLE_WARNING, error)
        rank_count = len(self.stored_manifest.rank_refs)
        return [(other, manifest) for other, manifest in copies if len(manifest.rank_refs) == rank_count]

    def _recover_chunks(self, failed: ChunkDestinations, download: ChunkDownloader) -> None:
        missing, keys = set(failed), {self.chunk_index[chunk][0] for chunk in failed}
        ranks = self.rank_manifest_reader.find_referencing_ranks(keys) if self.rank_manifest_reader else []
        keys = {self._corrupted_by_fallback_key.get(key, key) for key in keys}
        self.location.corrupted_keys.update(keys)
        uris = f"{self.location.uri}/{min(keys)}" + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
        for other in self._list_fallback_locations():
            try:
                for index in self._iter_chunk_indexes(other, ranks):
                    available = {chunk: failed[chunk] for chunk in missing if chunk in index}
                    corrupted = download(other, index, available)
                    other.corrupted_keys.update(index[chunk][0] for chunk in corrupted)
                    missing -= available.keys() - corrupted
                    if not missing:
                        _log.warning(_RECOVERED_WARNING, uris, other.uri)
                        return
            except StorageError as error:
                _log.warning(_UNAVAILABLE_WARNING, error)
        raise CorruptionError(f"data is missing or changed in {uris}")

    def _iter_chunk_indexes(self, other: Location, ranks: list[int]) -> Iterator[ChunkIndex]:
        """Yield the indexes of the nearest checkpoints in `other`, and of their manifests for `ranks`."""
        generation = self.commit.summary.generation
        commits = other.read_history(other.read_head()).commits
        nearest = sorted(commits, key=lambda commit: abs(commit.summary.generation - generation))
        for commit in nearest[:_MAX_NEARBY_CHECKPOINTS]:
            try:
                manifest = _read_committed_manifest(other, commit)
            except CorruptionError as error:
                other.report_corruption(commit.manifest, f"{error}; skipping it.")
                continue
            yield build_chunk_index(manifest.objects)
            for rank in (rank for rank in ranks if rank < len(manifest.rank_refs)):
                try:
                    yield build_chunk_index(read_rank_manifest(other, manifest, rank).objects)
                except CorruptionError as error:
                    other.report_corruption(manifest.rank_refs[rank].key, f"{error}; skipping it.")
