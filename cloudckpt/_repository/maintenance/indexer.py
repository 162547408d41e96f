"""Writing the index of one location (rule 11). A failure here only makes a later launch slower."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from cloudckpt._errors import CorruptionError, NotFoundError, StorageError
from cloudckpt._format import keys
from cloudckpt._format.annotations import METRICS_KIND, Annotation
from cloudckpt._format.envelope import encode_envelope
from cloudckpt._format.index import IndexEntries, IndexEntry, split_into_pages
from cloudckpt._format.records import Commit
from cloudckpt._repository.log.annotations import AnnotationListing
from cloudckpt._repository.log.location import Location, StoredIndexPage

type CommitReferences = Sequence[tuple[Commit, Collection[str]]]  # each commit with its data keys

_log = logging.getLogger("cloudckpt")
_PAGE_BYTES = 32 << 20
_PAGE_GROWTH_FACTOR = 16  # the size ratio of successive pages, which keeps pages few and rewrites rare


class Indexer:
    """Keeps the index up to date with the checkpoints that a collection retains, and with later commits."""

    def __init__(self, location: Location, read_references: Callable[[Commit], Iterable[str]]) -> None:
        self._location, self._read_references = location, read_references
        self._checkpoint_entries: IndexEntries = {}
        self._indexed_up_to: int | None = None  # `_checkpoint_entries` is complete up to this sequence number
        self._unwritten_count = 0  # entries that wait for a batch to fill
        self._pages: dict[str, StoredIndexPage] | None = None  # None until they have been read
        self._has_warned = False

    def update_index(
        self, sequence_number: int, references: CommitReferences, listing: AnnotationListing
    ) -> None:
        """Index the checkpoints that a collection up to `sequence_number` retained, with their data keys."""
        self._indexed_up_to, self._checkpoint_entries = sequence_number, {}
        for commit, data in references:
            self._add_entry(commit, data)
        with self._log_storage_errors():
            self._write_pages(listing)

    def is_behind(self, sequence_number: int) -> bool:
        """Whether the unindexed commits up to `sequence_number` fill a batch."""
        if self._indexed_up_to is None or sequence_number <= self._indexed_up_to:
            return False
        new = sequence_number - self._indexed_up_to
        fills_batch = new + self._unwritten_count >= self._location.index_batch_size
        return fills_batch and self._is_index_needed(new + len(self._checkpoint_entries))

    def index_new_commits(self, sequence_number: int) -> None:
        """Add the commits since the last call. Unlike a collection, this lists no manifests and no data."""
        if self._indexed_up_to is None or not self.is_behind(sequence_number):
            return
        with self._log_storage_errors():
            while self._indexed_up_to < sequence_number:
                with suppress(NotFoundError, CorruptionError):  # the next collection looks into that
                    if commit := self._location.read_record(self._indexed_up_to + 1).new_commit:
                        self._add_entry(commit, self._read_references(commit))
                self._indexed_up_to += 1
            self._write_pages(AnnotationListing(self._location))

    def _add_entry(self, commit: Commit, data: Iterable[str]) -> None:
        # Without its record, a manifest is only assumed to be committed.
        if keys.format_record_key(commit.sequence_number) not in self._location.corrupted_keys:
            self._checkpoint_entries[commit.manifest] = IndexEntry(commit=commit, data=tuple(sorted(data)))

    def _is_index_needed(self, entries: int) -> bool:
        """A short run needs no index."""
        return entries >= 2 * self._location.index_batch_size

    def _write_pages(self, listing: AnnotationListing) -> None:
        location = self._location
        ids = {entry.commit.summary.id for entry in self._checkpoint_entries.values() if entry.commit}
        late = [a for a in listing.annotations if a.kind == METRICS_KIND and a.checkpoint_id in ids]
        self._unwritten_count = len(self._checkpoint_entries)
        has_index = self._pages or location.has_seen_index
        if not (has_index or self._is_index_needed(len(self._checkpoint_entries) + len(late))):
            return
        pages = location.read_index_pages() if self._pages is None else self._pages
        self._pages = None  # after a failure, it is not known which pages there are
        current = self._checkpoint_entries | self._read_metric_entries(late)
        fresh, replaced = _plan_next_page(pages, current, location.index_batch_size)
        self._unwritten_count = len(fresh)
        if replaced or len(fresh) >= location.index_batch_size:
            for page in split_into_pages(fresh, _PAGE_BYTES):
                key = keys.format_index_key(self._indexed_up_to or 0, location.runtime.generate_id())
                data = encode_envelope(page)
                location.store.create(key, data)
                pages[key] = StoredIndexPage(page.to_entries(), len(data))
            self._unwritten_count = 0
            location.store.delete(replaced)
        self._pages = {key: page for key, page in pages.items() if key not in replaced}

    def _read_metric_entries(self, annotations: list[Annotation]) -> IndexEntries:
        def read_entry(annotation: Annotation) -> IndexEntry | None:
            with suppress(NotFoundError, CorruptionError):  # the reader that needs the values reports this
                return IndexEntry(metrics=self._location.read_late_metrics(annotation))
            return None

        entries = self._location.map_parallel(read_entry, annotations)
        return {each.key: entry for each, entry in zip(annotations, entries, strict=True) if entry}

    @contextmanager
    def _log_storage_errors(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
            _log.log(level, "The index was not updated, so the next launch may start more slowly: %s", error)


def _plan_next_page(
    pages: dict[str, StoredIndexPage], current: IndexEntries, batch_size: int
) -> tuple[IndexEntries, list[str]]:
    """Return the entries of the next page, and the keys of the pages that it replaces.

    It gets the `current` entries that no page has, and absorbs the pages that are small or half outdated.
    """
    fresh, valid = dict(current), {}  # `valid` has each page's current entries, less those of a larger page
    for key in sorted(pages, key=lambda key: (-len(pages[key].entries), key)):
        stored = pages[key].entries.items()
        valid[key] = {name: fresh.pop(name) for name, entry in stored if fresh.get(name) == entry}
    replaced: list[str] = []
    for key in sorted(valid, key=lambda key: len(valid[key])):
        is_outdated = 2 * len(valid[key]) <= len(pages[key].entries)
        is_small = len(valid[key]) <= _PAGE_GROWTH_FACTOR * len(fresh) and 2 * pages[key].size < _PAGE_BYTES
        if is_outdated or (is_small and (replaced or len(fresh) >= batch_size)):
            fresh |= valid[key]
            replaced.append(key)
    return fresh, replaced
