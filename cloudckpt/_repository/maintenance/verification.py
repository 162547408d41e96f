"""Verifying one location: its log, annotations, manifests and rank manifests, and each needed chunk once."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from cloudckpt._errors import CorruptionError, NotFoundError
from cloudckpt._format import keys
from cloudckpt._format.annotations import UNTAG_KIND, Annotation, make_deletion_guard
from cloudckpt._format.manifest import Extent, RankManifest, merge_data_objects, validate_across_ranks
from cloudckpt._format.records import Commit
from cloudckpt._repository.log.annotations import AnnotationListing
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.runtime import parallel_map
from cloudckpt._repository.transfer.download import ChunkDestinations, download_chunks
from cloudckpt._repository.transfer.progress import ProgressCallback, show_progress
from cloudckpt._repository.transfer.rank_manifests import read_rank_manifest


@dataclass(frozen=True)
class Corruption:
    """One object that is missing or changed."""

    key: str
    problem: str
    affected_commits: list[Commit] = field(default_factory=list)  # the checkpoints that need the object


@dataclass
class ObjectUsage:
    """The extents of one data object that the stored checkpoints reference."""

    size: int
    references: list[tuple[Commit, list[Extent]]] = field(default_factory=list)

    def get_extents(self, checkpoint_id: str | None = None) -> set[Extent]:
        chosen = (extents for c, extents in self.references if checkpoint_id in (None, c.summary.id))
        return {extent for extents in chosen for extent in extents}

    def find_referencing_commits(self, chunks: set[str]) -> list[Commit]:
        return [commit for commit, extents in self.references if any(e.hash in chunks for e in extents)]


class ReferenceInventory:
    """The manifests of a location at one head, and the data that they reference."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.head = location.read_head()
        history = location.read_history(self.head)
        self.commits = history.commits
        self.object_usage: dict[str, ObjectUsage] = {}
        self.unreadable_manifests: set[str] = set()  # including those with an unreadable rank manifest
        self._corruptions = [Corruption(key, "cannot be read") for key in history.unreadable_keys]
        results = location.map_parallel(self._read_references, self.commits)
        for commit, found in zip(self.commits, results, strict=True):
            for key, size, extents in found:
                self.object_usage.setdefault(key, ObjectUsage(size)).references.append((commit, extents))

    def _read_references(self, commit: Commit) -> list[tuple[str, int, list[Extent]]]:
        try:
            manifest = self.location.read_manifest(commit.manifest, commit.summary.id)
        except (NotFoundError, CorruptionError) as error:
            self._record_read_error(commit.manifest, error, commit)
            return []

        def read(rank: int) -> RankManifest | None:
            try:
                return read_rank_manifest(self.location, manifest, rank)
            except CorruptionError as error:
                self._record_read_error(manifest.rank_refs[rank].key, error, commit)
                return None

        # Several checkpoints are read at once, so each gets its share of the threads.
        thread_count = max(1, self.location.tuning.concurrency // len(self.commits))
        rank_manifests = [*filter(None, parallel_map(read, range(len(manifest.rank_refs)), thread_count))]
        if len(rank_manifests) == len(manifest.rank_refs) > 0:
            try:
                validate_across_ranks(manifest, rank_manifests)
            except ValueError as error:
                self._corruptions.append(Corruption(commit.manifest, f"is malformed: {error}", [commit]))
        objects = manifest.objects + [data for each in rank_manifests for data in each.objects]
        return [(data.key, data.size, data.chunks) for data in merge_data_objects(objects) if data.chunks]

    def _record_read_error(self, key: str, error: Exception, commit: Commit) -> None:
        self.unreadable_manifests.add(commit.manifest)
        self._corruptions.append(self._make_corruption(key, error, commit))

    def count_bytes(self, checkpoint_id: str | None = None) -> int:
        """Return how many bytes of data `find_corruptions` reads."""
        usages = self.object_usage.values()
        return sum(extent.length for usage in usages for extent in usage.get_extents(checkpoint_id))

    def find_corruptions(self, checkpoint_id: str | None = None) -> list[Corruption]:
        """Return the corruptions that affect `checkpoint_id`, or all in the location if that is None."""
        found = [*self._corruptions, *self._verify_data(checkpoint_id)]
        if checkpoint_id:
            found = [each for each in found if checkpoint_id in (c.summary.id for c in each.affected_commits)]
        # Checked last, since a checkpoint that was pruned while it was read is not corrupted.
        affected = {commit.manifest: commit for corruption in found for commit in corruption.affected_commits}
        pruned = {key for key, commit in affected.items() if self.location.was_pruned(commit)}
        confirmed = [] if checkpoint_id else self._verify_log()
        for corruption in sorted(found, key=lambda corruption: corruption.key):
            commits = [commit for commit in corruption.affected_commits if commit.manifest not in pruned]
            if commits or not corruption.affected_commits:
                confirmed.append(Corruption(corruption.key, corruption.problem, commits))
        return confirmed + self._verify_annotations(checkpoint_id)

    def _verify_data(self, checkpoint_id: str | None) -> list[Corruption]:
        stored = {entry.key: entry.size for entry in self.location.store.list(keys.DATA_PREFIX)}
        needed = [key for key, usage in self.object_usage.items() if usage.get_extents(checkpoint_id)]
        thread_count = self.location.tuning.concurrency

        def verify_object(on_progress: ProgressCallback, key: str) -> Corruption | None:
            usage = self.object_usage[key]
            commits = [commit for commit, _ in usage.references]
            if key not in stored:
                return Corruption(key, "is missing", commits)
            if stored[key] != usage.size:
                return Corruption(key, f"has {stored[key]} bytes instead of {usage.size}", commits)
            extents, threads_per_key = usage.get_extents(checkpoint_id), max(1, thread_count // len(needed))
            if bad := find_corrupted_chunks(self.location, key, extents, on_progress, threads_per_key):
                commits = usage.find_referencing_commits(bad)
                return Corruption(key, f"has {len(bad)} changed chunk(s)", commits)
            return None

        label = f"Verifying {self.location.uri[-30:]!r}"
        with show_progress(label, self.count_bytes(checkpoint_id)) as on_progress:
            return [*filter(None, parallel_map(partial(verify_object, on_progress), needed, thread_count))]

    def _verify_annotations(self, checkpoint_id: str | None) -> list[Corruption]:
        # The second listing has every annotation that a guard in the first was opened for.
        first, listing = AnnotationListing(self.location), AnnotationListing(self.location)
        commits = [commit for commit in self.commits if checkpoint_id in (None, commit.summary.id)]
        commits = [commit for commit in commits if commit.copy_id not in listing.tombstoned]
        copies = {commit.copy_id for commit in commits}
        annotations = [
            each
            for each in listing.annotations
            if each.copy_id in copies
            or ((each.kind == UNTAG_KIND or each.is_permanent) and not checkpoint_id)
            if each not in listing.open_guards
        ]
        found = [*filter(None, self.location.map_parallel(self._verify_annotation, annotations))]
        for commit in commits:
            is_missing = first.has_missing_annotation(commit) and listing.has_missing_annotation(commit)
            if is_missing and self.location.has_object(commit.manifest):
                guard = make_deletion_guard(commit, max(listing.get_guard_indices(commit)))
                problem = f"shows that a tag or late metric of {commit.summary} is missing"
                found.append(Corruption(guard.key, problem))
        return found

    def _verify_annotation(self, annotation: Annotation) -> Corruption | None:
        try:
            with suppress(NotFoundError):  # collected since the listing
                self.location.read_annotation(annotation)
        except CorruptionError as error:
            return self._make_corruption(annotation.key, error)
        return None

    def _verify_log(self) -> list[Corruption]:
        numbers, last = self.location.list_sequence_numbers(), self.head.sequence_number
        # Records past the head are a running job's, unless a gap hides them from every reader.
        if numbers and numbers[-1] > self.location.read_head().sequence_number:
            last = numbers[-1]
        numbers = [number for number in numbers if number <= last]
        found = [*filter(None, self.location.map_parallel(self._verify_record, numbers))]
        for before, after in zip([-1, *numbers], [*numbers, last + 1], strict=True):
            if missing := after - before - 1:
                more = f", as are the next {missing - 1}" if missing > 1 else ""
                found.append(Corruption(keys.format_record_key(before + 1), f"is missing{more}"))
        return sorted(found, key=lambda corruption: corruption.key)

    def _verify_record(self, sequence_number: int) -> Corruption | None:
        try:
            self.location.read_record(sequence_number)
        except (NotFoundError, CorruptionError) as error:
            return self._make_corruption(keys.format_record_key(sequence_number), error)
        return None

    def _make_corruption(self, key: str, error: Exception, *commits: Commit) -> Corruption:
        problem = "is missing" if isinstance(error, NotFoundError) else str(error)
        return Corruption(key, problem.removeprefix(f"{self.location.uri}/{key} "), list(commits))


def find_corrupted_chunks(
    location: Location, key: str, extents: Iterable[Extent], on_progress: ProgressCallback, thread_count: int
) -> set[str]:
    """Return the hashes of the corrupted chunks among `extents` of one object. No other copy is read."""
    index = {extent.hash: (key, extent) for extent in extents}
    destinations: ChunkDestinations = {chunk: [lambda data: None] for chunk in index}
    return download_chunks(location, index, destinations, on_progress, thread_count)
