"""Tagging, untagging and adding late metrics. Nothing here writes the log, so no job can be fenced."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from cloudckpt._errors import ConfigError, NotFoundError, StorageError
from cloudckpt._format.annotations import make_annotation, make_untag
from cloudckpt._format.records import Metrics, Summary
from cloudckpt._repository.log.annotations import AnnotationListing, AnnotationView
from cloudckpt._repository.log.catalog import Catalog, CheckpointSelector, LogHeads
from cloudckpt._repository.log.location import Location

_log = logging.getLogger("cloudckpt")


def add_tag(
    catalog: Catalog, heads: LogHeads, selector: CheckpointSelector, name: str, *, move: bool
) -> Summary:
    """A move removes the old tag only after the new one is stored, so that a failed move loses nothing."""
    summary = catalog.resolve_selector(selector, heads)
    others = [holder for holder in catalog.find_tagged(name, heads) if holder.id != summary.id]
    if others and not move:
        raise ConfigError(
            f"The tag {name!r} is on {others[-1]} of {catalog.primary.uri}. To move it to {summary}, pass "
            "move=True, or --move on the command line."
        )
    _annotate_copies(catalog, heads, summary, name, None)
    if others:
        _write_untag(catalog, heads, name)
    return _refresh_annotations(heads, summary)


def remove_tag(catalog: Catalog, heads: LogHeads, name: str) -> Summary:
    """Return the checkpoint that had the tag."""
    summary = catalog.resolve_selector(f"tag:{name}", heads)
    _write_untag(catalog, heads, name)
    return _refresh_annotations(heads, summary)


def add_late_metrics(
    catalog: Catalog, heads: LogHeads, selector: CheckpointSelector, metrics: Metrics
) -> Summary:
    summary = catalog.resolve_selector(selector, heads)
    _annotate_copies(catalog, heads, summary, None, metrics)
    return _refresh_annotations(heads, summary)


def _annotate_copies(
    catalog: Catalog, heads: LogHeads, summary: Summary, name: str | None, metrics: Metrics | None
) -> None:
    """Annotate every copy of the checkpoint. It is enough that one copy survives pruning."""
    runtime = catalog.primary.runtime
    timestamp = catalog.read_annotations(heads).compute_next_timestamp(runtime.now())
    nonce = runtime.generate_id()
    survives = False
    for location, commit in sorted(catalog.find_copies(summary, heads), key=lambda c: c[0] is catalog.backup):
        annotation = make_annotation(commit, timestamp, nonce, name)
        with _tolerate_stored_backup_failure(catalog, location, is_stored=survives):
            location.store.create(annotation.key, annotation.encode_body(metrics))
            # The manifest is checked last, because a pruned checkpoint's guards are deleted after it.
            is_protected = AnnotationListing(location).protect_from_pruning(commit)
            is_protected = is_protected and not location.read_head_unchecked().is_being_removed
            survives |= is_protected and location.has_object(commit.manifest)
    if not survives:
        raise NotFoundError(
            f"Checkpoint {summary} of {catalog.primary.uri} has just been pruned. Take a newer one, or raise "
            "keep_last."
        )
    if any(head.record and head.record.version < 2 for head in heads.values()):
        _log.warning(
            "%s was last written by an older release of cloudckpt. A trainer of that release ignores tags "
            "and late metrics, and may prune this checkpoint: upgrade it before it runs again.",
            catalog.primary.uri,
        )


def _write_untag(catalog: Catalog, heads: LogHeads, name: str) -> None:
    """Remove the tags called `name` that existed at `heads`, and none that have been added since."""
    untag = make_untag(name, catalog.read_annotations(heads).find_tags(name)[-1].number + 1)
    for location, head in heads.items():
        if head.sequence_number >= 0:
            with _tolerate_stored_backup_failure(catalog, location, is_stored=True):
                location.store.create(untag.key, untag.encode_body())


@contextmanager
def _tolerate_stored_backup_failure(
    catalog: Catalog, location: Location, *, is_stored: bool
) -> Iterator[None]:
    """The caller may lack the right to write to a backup that it has not named.

    It is enough that the annotation `is_stored` in the primary, from where a job replicates it.
    """
    try:
        yield
    except StorageError as error:
        if location in catalog.named_locations or not is_stored:
            raise
        _log.warning("The backup gets this change at the job's next save or launch. %s", error)


def _refresh_annotations(heads: LogHeads, summary: Summary) -> Summary:
    return AnnotationView(*map(AnnotationListing, heads)).annotate_summaries([summary])[0]
