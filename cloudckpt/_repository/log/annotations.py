"""Reading and replicating annotations, and the deletion guards that order them against pruning (rule 10).

A checkpoint copy has numbered deletion guards, each owned by whoever creates it first. A pruner that has seen
N annotations on the copy must close guard N, which tombstones the copy permanently. Whoever relies on N
annotations first opens the guards below N, which blocks every pruner that has seen fewer.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import compress

from msgspec.structs import replace

from cloudckpt._errors import CorruptionError, NotFoundError, StorageError
from cloudckpt._format import keys
from cloudckpt._format.annotations import (
    GUARD_KIND,
    METRICS_KIND,
    PERMANENT_SEQUENCE_NUMBER,
    TAG_KIND,
    UNTAG_KIND,
    Annotation,
    make_deletion_guard,
    parse_annotation_key,
)
from cloudckpt._format.records import Commit, Metrics, RetentionRules, Summary
from cloudckpt._repository import retention
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.runtime import parallel_map


class AnnotationListing:
    """The annotations of one location, from one listing."""

    def __init__(self, location: Location) -> None:
        self.location = location
        entries = sorted(set(location.store.list(keys.ANNOTATION_PREFIX)))
        sizes = {parsed: size for key, size in entries if (parsed := parse_annotation_key(key))}
        self.annotations = list(sizes)
        self.permanent_labels = {annotation.label for annotation in sizes if annotation.is_permanent}
        self._by_copy_id: dict[tuple[int, str], list[Annotation]] = {}
        for annotation in sizes:
            self._by_copy_id.setdefault(annotation.copy_id, []).append(annotation)
        guards = [annotation for annotation in sizes if annotation.kind == GUARD_KIND]
        self.open_guards = {guard for guard in guards if not sizes[guard]}
        closed = [guard for guard in guards if sizes[guard]]
        tombstones = compress(closed, location.map_parallel(self._is_tombstone, closed))
        self.tombstoned = {guard.copy_id for guard in tombstones}

    def get_annotations(self, commit: Commit) -> list[Annotation]:
        """Return the tags of that copy, including removed ones, and its late metrics."""
        return [each for each in self._by_copy_id.get(commit.copy_id, ()) if each.kind != GUARD_KIND]

    def get_guard_indices(self, commit: Commit) -> set[int]:
        stored = self._by_copy_id.get(commit.copy_id, ())
        return {guard.number for guard in stored if guard.kind == GUARD_KIND}

    def has_missing_annotation(self, commit: Commit) -> bool:
        """Each annotation opens one guard, so a surplus guard shows that one was lost or not listed."""
        return max(self.get_guard_indices(commit), default=-1) >= len(self.get_annotations(commit))

    def protect_from_pruning(self, commit: Commit) -> bool:
        """Make every pruner respect the listed annotations of `commit`. Return False if it is tombstoned."""
        for index in sorted(set(range(len(self.get_annotations(commit)))) - self.get_guard_indices(commit)):
            guard = make_deletion_guard(commit, index)
            if not self._create_open_guard(guard.key) and self._is_tombstone(guard):
                return False
        return commit.copy_id not in self.tombstoned

    def try_tombstone(self, commit: Commit) -> bool:
        """Acquire the right to delete `commit`. Return False if it has an annotation that is not listed."""
        if commit.copy_id in self.tombstoned:
            return True
        guard = make_deletion_guard(commit, len(self.get_annotations(commit)))
        return self.location.store.create(guard.key, guard.encode_body()) or self._is_tombstone(guard)

    def _create_open_guard(self, key: str) -> bool:
        """Return False if it exists. A role that may not overwrite can get a permission error instead."""
        try:
            return self.location.store.create(key, b"")
        except StorageError as error:
            if error.transient or not self.location.has_object(key):
                raise
            return False

    def _is_tombstone(self, guard: Annotation) -> bool:
        """Whether a pruner closed `guard`. A corrupted guard never tombstones a checkpoint."""
        with suppress(NotFoundError, CorruptionError):
            self.location.read_annotation(guard)
            return True
        return False


class AnnotationView:
    """The merged annotations of several locations. Annotations are immutable, so they cannot conflict."""

    def __init__(self, *listings: AnnotationListing) -> None:
        self.listings = listings
        self.read_errors: list[str] = []  # of the late metrics that were requested
        self._listed = [annotation for listing in listings for annotation in listing.annotations]

    @cached_property
    def latest_untags(self) -> dict[str, Annotation]:
        """The newest untag of each tag name. It removes the tags with lower timestamps."""
        untags = (each for each in self._listed if each.kind == UNTAG_KIND)
        return {untag.tag_name: untag for untag in sorted(untags, key=lambda untag: untag.number)}

    @cached_property
    def _active_annotations(self) -> dict[str, dict[str, list[tuple[Location, Annotation]]]]:
        """The stored copies of each active annotation, by checkpoint id and then by label, oldest first."""
        stored = [
            (listing.location, annotation)
            for listing in self.listings
            for annotation in listing.annotations
            if annotation.kind in (TAG_KIND, METRICS_KIND)
            and annotation.copy_id not in listing.tombstoned
            and not self._is_untagged(annotation)
        ]
        found: dict[str, dict[str, list[tuple[Location, Annotation]]]] = {}
        for location, annotation in sorted(stored, key=lambda item: item[1].label):
            by_label = found.setdefault(annotation.checkpoint_id, {})
            by_label.setdefault(annotation.label, []).append((location, annotation))
        return found

    def _is_untagged(self, annotation: Annotation) -> bool:
        untag = self.latest_untags.get(annotation.tag_name) if annotation.kind == TAG_KIND else None
        return untag is not None and annotation.number < untag.number

    def get_annotations(self, checkpoint_id: str, kind: str | None = None) -> list[Annotation]:
        """Return the active annotations of `checkpoint_id`, oldest first."""
        annotations = (stored[0][1] for stored in self._active_annotations.get(checkpoint_id, {}).values())
        return [annotation for annotation in annotations if kind in (None, annotation.kind)]

    def find_tags(self, name: str) -> list[Annotation]:
        """Return the tags called `name`, oldest first. There are several only after a race or in a move."""
        tags = (tag for each in self._active_annotations for tag in self.get_annotations(each, TAG_KIND))
        return sorted((tag for tag in tags if tag.tag_name == name), key=lambda tag: tag.number)

    def compute_next_timestamp(self, now: float) -> int:
        """Return a timestamp above all listed ones. Only the clock orders it against unlisted annotations."""
        newest = max((each.number for each in self._listed if each.kind != GUARD_KIND), default=0)
        return max(int(now * 1e6), newest + 1)

    def annotate_summaries(self, summaries: Sequence[Summary], *, metrics: bool = True) -> list[Summary]:
        """Return `summaries` with their tags and, if `metrics` is true, their late metrics."""
        late = self.read_late_metrics(summary.id for summary in summaries) if metrics else {}
        return [
            replace(
                summary,
                tags=tuple(sorted({tag.tag_name for tag in self.get_annotations(summary.id, TAG_KIND)})),
                metrics={**summary.metrics, **late.get(summary.id, {})},
            )
            for summary in summaries
        ]

    def read_late_metrics(self, checkpoint_ids: Iterable[str] | None = None) -> dict[str, Metrics]:
        """Return late metrics by id, for `checkpoint_ids` or all stored copies. The latest values win."""
        stored_ids = {each.checkpoint_id: None for each in self._listed if not each.is_permanent}
        ids = stored_ids if checkpoint_ids is None else checkpoint_ids
        annotations = [late for each in ids for late in self.get_annotations(each, METRICS_KIND)]
        first_copies = [self._active_annotations[each.checkpoint_id][each.label][0] for each in annotations]
        for location in (listing.location for listing in self.listings):
            location.prefetch_late_metrics(each for owner, each in first_copies if owner is location)
        thread_count = self.listings[0].location.tuning.concurrency if self.listings else 1
        found: dict[str, Metrics] = {}
        results = parallel_map(self.read_metric_values, annotations, thread_count)
        for annotation, values in zip(annotations, results, strict=True):
            found.setdefault(annotation.checkpoint_id, {}).update(values or {})
        return found

    def read_metric_values(self, annotation: Annotation) -> Metrics | None:
        """Return the metrics from any intact copy of `annotation`, or None if there is no such copy."""
        if annotation.kind != METRICS_KIND:
            return {}
        errors = []
        by_label = self._active_annotations.get(annotation.checkpoint_id, {})
        for location, stored in by_label.get(annotation.label, ()):
            try:
                with suppress(NotFoundError):  # its checkpoint has been pruned since the listing
                    return location.read_late_metrics(stored)
            except CorruptionError as error:
                errors.append(str(error))
                location.report_corruption(stored.key, f"{error}; skipping it.")
        self.read_errors += errors[:1]
        return None

    def is_demoted(self, summary: Summary, rules: RetentionRules) -> bool:
        """Whether a late metric has left the stored `summary` with a worse score than it once had."""
        late = map(self.read_metric_values, self.get_annotations(summary.id, METRICS_KIND))
        values = (each for each in (summary.metrics, *late) if each and rules.best_metric in each)
        scores = [retention.compute_score(each, rules) for each in values]
        ranks = [math.inf if score is None else score for score in scores]
        return bool(ranks) and ranks[-1] > min(ranks)

    def preserve_late_metrics(self, location: Location, checkpoint_id: str) -> None:
        """Make the late metrics of `checkpoint_id` outlive its copy in `location` (rule 10)."""
        late = self.get_annotations(checkpoint_id, METRICS_KIND)
        self.write_annotations(location, PERMANENT_SEQUENCE_NUMBER, late)

    def write_annotations(
        self, location: Location, sequence_number: int, annotations: Iterable[Annotation]
    ) -> None:
        """Store `annotations` for the copy of their checkpoint at `sequence_number`."""
        for annotation in annotations:
            if (values := self.read_metric_values(annotation)) is not None:
                key = annotation.with_sequence_number(sequence_number).key
                location.store.create(key, annotation.encode_body(values))

    def replicate_to(self, target: AnnotationListing) -> None:
        """Write the annotations that the location of `target` lacks, for the checkpoints that it holds."""
        location, own = target.location, AnnotationView(target)
        # These are written even if the target has nothing to apply them to, since a third location may.
        for name, untag in self.latest_untags.items():
            if name not in own.latest_untags or own.latest_untags[name].number < untag.number:
                location.store.create(untag.key, untag.encode_body())
        permanent = (a for a in self._listed if a.is_permanent and a.label not in target.permanent_labels)
        self.write_annotations(location, PERMANENT_SEQUENCE_NUMBER, permanent)
        labels = {annotation.label for annotation in target.annotations}
        if all(label in labels for annotations in self._active_annotations.values() for label in annotations):
            return
        for commit in location.read_history(location.read_head()).commits:
            stored = {annotation.label for annotation in target.get_annotations(commit)}
            missing = (each for each in self.get_annotations(commit.summary.id) if each.label not in stored)
            self.write_annotations(location, commit.sequence_number, missing)
