"""Reading one location: its log, and the manifests that the log commits."""

import copy
import logging
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from cloudckpt._config.tuning import Tuning
from cloudckpt._config.uri import Uri, get_scheme
from cloudckpt._errors import ConfigError, CorruptionError, NotFoundError, StorageError
from cloudckpt._format import keys
from cloudckpt._format.annotations import METRICS_KIND, Annotation, AnnotationBody
from cloudckpt._format.envelope import decode_envelope
from cloudckpt._format.index import IndexEntries, IndexPage
from cloudckpt._format.manifest import MAX_MANIFEST_BYTES, Manifest, validate_manifest
from cloudckpt._format.records import MAX_RECORD_BYTES, Commit, LogRecord, Metrics
from cloudckpt._repository.runtime import Runtime, parallel_map
from cloudckpt.stores._registry import open_store
from cloudckpt.stores._retry import RetryingStore

_log = logging.getLogger("cloudckpt")

MAX_READ_ATTEMPTS = 3  # a hash mismatch may be a transfer error, so only the last one counts as corruption
SHORT_TIMEOUT_SECONDS = 5  # for optional work, and for a location that a job can do without
_LISTING_TIMEOUT_SECONDS = 2


@dataclass(frozen=True)
class LogHead:
    """A snapshot of the end of a log (rule 1)."""

    sequence_number: int  # -1 in an empty run
    record: LogRecord | None  # the newest readable one
    latest_commit: Commit | None
    manifest_keys: Sequence[str]  # listed before the log was read

    @classmethod
    def from_record(cls, record: LogRecord, manifest_keys: Sequence[str] = ()) -> "LogHead":
        return cls(record.sequence_number, record, record.latest_commit, manifest_keys)

    @property
    def is_intact(self) -> bool:
        return self.sequence_number == (self.record.sequence_number if self.record else -1)

    @property
    def highest_launch(self) -> int:
        """The highest launch number that the location has seen, or 0."""
        commit = self.latest_commit
        return max(self.record.launch if self.record else 0, commit.effective_launch if commit else 0)

    @property
    def is_being_removed(self) -> bool:
        return self.record is not None and self.record.removing


@dataclass(frozen=True)
class CommitHistory:
    """The manifests up to a head."""

    commits: list[Commit]  # oldest first
    uncommitted_keys: list[str]  # their log record is readable, and commits something else
    unreadable_keys: list[str]  # neither the manifest nor its log record can be read


@dataclass(frozen=True)
class StoredIndexPage:
    """One stored page of the index. A corrupted page has no entries."""

    entries: IndexEntries
    size: int


def _commits_any(record: LogRecord | None, manifest_keys: Container[str]) -> bool:
    return bool(record and record.new_commit and record.new_commit.manifest in manifest_keys)


class ProgressMonitor:
    """Measures for how long the store calls of some locations have made no progress. It must be polled."""

    def __init__(self, *locations: "Location") -> None:
        self._stores, self._clock = [each.store for each in locations], locations[0].runtime.monotonic
        self._progress_count, self._changed_at = -1, 0.0

    def measure_idle_seconds(self) -> float:
        if (count := sum(store.progress_count for store in self._stores)) != self._progress_count:
            self._changed_at, self._progress_count = self._clock(), count
        return self._clock() - self._changed_at


class Location:
    """One URI that holds a run, as its primary or its backup. It reads and caches, but never writes."""

    index_batch_size = 4  # fewer objects than this are read one by one, and do not get an index page
    listing_page_size = 1000  # the keys that a bucket lists in one call

    def __init__(self, store: RetryingStore, tuning: Tuning, runtime: Runtime) -> None:
        self.store = store
        self.uri = store.uri
        self.tuning = tuning
        self.runtime = runtime
        self.corrupted_keys: set[str] = set()  # no later save may reuse these
        self.own_claim_nonces: set[str] = set()  # of this process's claims, even those that seemed to fail
        self.index_entries: IndexEntries = {}  # from the pages that have been read
        self._page_cache: dict[str, StoredIndexPage] = {}
        self._record_cache: dict[int, LogRecord] = {}
        self._late_metrics_cache: dict[Annotation, AnnotationBody] = {}

    @classmethod
    def open(
        cls, uri: Uri, options: Mapping[str, Any] | None = None, tuning: Tuning | None = None
    ) -> "Location":
        tuning = tuning or Tuning()
        return cls(open_store(uri, options, tuning), tuning, Runtime())

    def fork(self) -> "Location":
        """Return the same location, with store calls that are cancelled independently of this one's."""
        other = copy.copy(self)
        other.store = self.store.clone()
        other.store.abandons_reads = True
        return other

    @contextmanager
    def cancel_if_stalled(self, timeout: float = math.inf) -> Iterator[None]:
        """Fail all store calls in the block, as in an outage, once one is blocked and none makes progress.

        That takes as long as a request and its retries may take, or `timeout` if that is shorter. After a
        preemption signal it takes a few seconds, unless this is a directory that is only busy.
        """
        monitor, stalled_seconds, busy_until = ProgressMonitor(self), 0.0, -math.inf
        timeout = min(timeout, self.tuning.request_timeout + self.tuning.retry_for)

        def check_progress(seconds: float) -> None:
            nonlocal stalled_seconds, busy_until
            seconds, limit = min(seconds, monitor.measure_idle_seconds()), timeout
            if (retry_limit := self.store.retry_limit()) < math.inf:
                limit = min(timeout, max(retry_limit, 1), SHORT_TIMEOUT_SECONDS)
            if seconds > limit and not stalled_seconds:
                if seconds <= timeout and self.runtime.monotonic() < busy_until:
                    return
                if seconds <= timeout and self._is_responsive_directory():
                    busy_until = self.runtime.monotonic() + limit
                else:
                    stalled_seconds = seconds
            if stalled_seconds:
                message = f"{self.uri} has made no progress for {stalled_seconds:.0f} s."
                raise StorageError(f"{message} Check the network, and the endpoint or mount.", transient=True)

        with self.store.cancel_when(check_progress):
            yield

    def _is_responsive_directory(self) -> bool:
        """An `fsync` reports no progress. A busy disk still answers a listing, and a dead mount does not."""
        if get_scheme(self.uri) == "file":
            with self.try_with_timeout(_LISTING_TIMEOUT_SECONDS) as location:
                location.store.has_matching_key(keys.LOG_PREFIX, bool)
                return True
        return False

    @contextmanager
    def try_with_timeout(self, timeout: float = SHORT_TIMEOUT_SECONDS) -> Iterator["Location"]:
        """Run optional work. The block ends silently at a store call that fails or times out."""

        def check_timeout(seconds: float) -> None:
            if seconds > timeout:
                raise StorageError(f"{self.uri} has not answered for {seconds:.0f} s.")

        other = self.fork()
        with suppress(StorageError), other.store.cancel_when(check_timeout):
            yield other

    def map_parallel[T, R](self, call: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return parallel_map(call, items, self.tuning.concurrency)

    def read_head(self) -> LogHead:
        head = self.read_head_unchecked()
        if head.is_being_removed:
            raise ConfigError(
                f"{self.uri} is being deleted, or its deletion was interrupted. "
                f"To finish that, run `cloudckpt rm {self.uri}` again."
            )
        return head

    def read_head_unchecked(self) -> LogHead:
        for _ in range(MAX_READ_ATTEMPTS):
            if head := self._find_head(self.list_manifests()):
                return head
        raise StorageError(f"{self.uri} lists a manifest that it does not hold. Try again.", transient=True)

    def _find_head(self, manifests: list[str]) -> LogHead | None:
        """Find the head from this listing of `manifests`. Return None if a listed manifest does not exist."""
        if manifests:
            start = keys.parse_sequence_number(manifests[-1], keys.MANIFEST_PREFIX) or 0
        else:
            start = max(self.list_sequence_numbers(), default=-1)
            if start < 0:
                return LogHead(-1, None, None, [])
        # Probing one sequence number further than needed skips a lost record.
        last, probe = start - 1, start
        while probe <= last + 2:
            if self._has_record(probe):
                last = probe
            probe += 1
        if last < start and self._is_record_lost(start, manifests):
            if manifests and not self.has_object(manifests[-1]):
                return None
            last = start
        if record := self._try_read_record(last):
            return LogHead.from_record(record, manifests)
        earlier = (number for number in reversed(self.list_sequence_numbers()) if number < last)
        record = next(filter(None, map(self._try_read_record, earlier)), None)
        head = LogHead(last, record, record.latest_commit if record else None, manifests)
        newest = max(self.read_history(head).commits, key=lambda commit: commit.sort_key, default=None)
        return LogHead(last, record, newest, manifests)

    def _is_record_lost(self, sequence_number: int, manifests: list[str]) -> bool:
        """Whether a manifest without a record was once committed, as opposed to being in progress."""
        if not self._has_record(sequence_number - 1):
            return True  # no writer skips a sequence number
        previous = self._try_read_record(sequence_number - 1)
        commit = previous.latest_commit if previous else None
        if commit is None or commit.manifest in manifests or self.has_object(commit.manifest):
            return False
        return not self._has_record(sequence_number)  # only a later commit lets that one be pruned

    def read_history(self, head: LogHead) -> CommitHistory:
        """Classify the manifests up to `head` by their index entries or log records."""
        numbers = {
            key: keys.parse_sequence_number(key, keys.MANIFEST_PREFIX) or 0 for key in head.manifest_keys
        }
        self.prefetch_index(key for key, number in numbers.items() if number not in self._record_cache)
        entries = self.index_entries
        indexed = {key: entry.commit for key in numbers if (entry := entries.get(key)) and entry.commit}
        last, latest = head.sequence_number, head.latest_commit
        needed = {number for key, number in numbers.items() if number <= last and key not in indexed}
        records: dict[int, LogRecord | None] = {number: self._record_cache.get(number) for number in needed}
        # Only a fresh read may show that a manifest is uncommitted (rule 6). A cached record may be from a
        # run that has been deleted since, and the manifest from its replacement.
        unread = sorted(number for number, record in records.items() if not _commits_any(record, numbers))
        for number in unread:
            self._record_cache.pop(number, None)
        records.update(zip(unread, self.map_parallel(self._try_read_record, unread), strict=True))
        self._record_cache = {number: record for number, record in records.items() if record}
        if head.record:
            self._record_cache[head.record.sequence_number] = head.record

        history = CommitHistory([], [], [])
        for key, number in numbers.items():
            if number > last or (latest and key == latest.manifest):
                continue
            if key in indexed:
                history.commits.append(indexed[key])
            elif (record := records[number]) is None:
                self._add_from_manifest(key, history)
            elif record.new_commit and record.new_commit.manifest == key:
                history.commits.append(record.new_commit)
            else:
                history.uncommitted_keys.append(key)
        history.commits.sort(key=lambda commit: commit.sort_key)
        if latest:
            history.commits.append(latest)  # even if it is not listed: that is corruption, not an empty run
        return history

    def prefetch_index(self, unread: Iterable[str]) -> None:
        """Fill `index_entries` before the `unread` objects are read, if that may save store calls."""
        if sum(key not in self.index_entries for key in unread) < self.index_batch_size:
            return
        try:
            self.read_index_pages()
        except StorageError as error:
            if error.transient:
                raise
            self.report_corruption(keys.INDEX_PREFIX, f"Going on without the index, which is slower: {error}")

    @property
    def has_seen_index(self) -> bool:
        """Whether the last listing had any index pages, intact or corrupted."""
        return bool(self._page_cache)

    def read_index_pages(self) -> dict[str, StoredIndexPage]:
        """Return the current index pages, and add their entries to `index_entries`."""
        for _ in range(MAX_READ_ATTEMPTS):
            stored = self.store.list(keys.INDEX_PREFIX)
            sizes = {key: size for key, size in stored if keys.is_valid_key(key, keys.INDEX_PREFIX)}
            pages = {key: page for key in sorted(sizes) if (page := self._read_index_page(key, sizes[key]))}
            if len(pages) == len(sizes):
                break  # otherwise a page has just been replaced by one that the listing may lack
        for key in self._page_cache.keys() - pages.keys():
            self._page_cache.pop(key, None)
        return pages

    def _read_index_page(self, key: str, size: int) -> StoredIndexPage | None:
        if page := self._page_cache.get(key):
            return page
        try:
            entries = self._read_object(key, MAX_MANIFEST_BYTES, IndexPage).to_entries()
        except NotFoundError:
            return None
        except CorruptionError as error:
            self.report_corruption(key, f"{error}; skipping it. The next launch writes it anew.")
            entries = {}
        self.index_entries.update(entries)
        page = self._page_cache[key] = StoredIndexPage(entries, size)
        return page

    def read_latest_at(self, sequence_number: int) -> Commit | None:
        """Return the latest commit as of `sequence_number`, skipping unreadable records."""
        record = next(filter(None, map(self._try_read_record, range(sequence_number, -1, -1))), None)
        return record.latest_commit if record else None

    def _add_from_manifest(self, key: str, history: CommitHistory) -> None:
        """A manifest is written after all its data, so one whose record is lost is still usable."""
        try:
            history.commits.append(Commit(key, self.read_manifest(key).summary))
        except NotFoundError:
            return  # pruned since the listing
        except CorruptionError as error:
            self.report_corruption(key, f"{error}; skipping it.")
            history.unreadable_keys.append(key)

    def list_manifests(self) -> list[str]:
        listed = (entry.key for entry in self.store.list(keys.MANIFEST_PREFIX))
        return sorted({key for key in listed if keys.is_valid_key(key, keys.MANIFEST_PREFIX)})

    def read_record(self, sequence_number: int) -> LogRecord:
        """Raises NotFoundError or CorruptionError."""

        def validate(record: LogRecord) -> None:
            named = (commit.sequence_number for commit in (record.latest_commit, record.added) if commit)
            if record.sequence_number != sequence_number or max(record.claim, *named, 0) > sequence_number:
                raise CorruptionError(f"{self.uri}/{key} belongs at another sequence number")

        key, cached = keys.format_record_key(sequence_number), self._record_cache.get(sequence_number)
        record = cached or self._read_object(key, MAX_RECORD_BYTES, LogRecord, validate)
        self._record_cache[sequence_number] = record
        return record

    def find_record(self, sequence_number: int) -> LogRecord | None:
        """Return None, without a warning, if the record is missing or corrupted."""
        with suppress(NotFoundError, CorruptionError):
            return self.read_record(sequence_number)
        return None

    def read_manifest(self, key: str, checkpoint_id: str | None = None) -> Manifest:
        """Raises NotFoundError or CorruptionError."""

        def validate(manifest: Manifest) -> None:
            foreign = checkpoint_id is not None and manifest.summary.id != checkpoint_id
            if foreign or manifest.sequence_number != keys.parse_sequence_number(key, keys.MANIFEST_PREFIX):
                raise CorruptionError(f"{self.uri}/{key} describes another checkpoint")
            try:
                validate_manifest(manifest)
            except ValueError as error:
                raise CorruptionError(f"{self.uri}/{key} is malformed: {error}") from None

        return self._read_object(key, MAX_MANIFEST_BYTES, Manifest, validate)

    def read_annotation(self, annotation: Annotation) -> AnnotationBody:
        """Raises NotFoundError or CorruptionError."""

        def validate(body: AnnotationBody) -> None:
            if body.label != annotation.label:
                raise CorruptionError(f"{self.uri}/{annotation.key} belongs under another name")

        cached = self._late_metrics_cache.get(annotation)
        body = cached or self._read_object(annotation.key, MAX_RECORD_BYTES, AnnotationBody, validate)
        if annotation.kind == METRICS_KIND:
            self._late_metrics_cache[annotation] = body
        return body

    def read_late_metrics(self, annotation: Annotation) -> Metrics:
        """Return the values, from the index if possible. Raises NotFoundError or CorruptionError."""
        return (self.index_entries.get(annotation.key) or self.read_annotation(annotation)).metrics

    def prefetch_late_metrics(self, annotations: Iterable[Annotation]) -> None:
        self.prefetch_index(each.key for each in annotations if each not in self._late_metrics_cache)

    def was_pruned(self, commit: Commit) -> bool:
        """Whether `commit` was pruned. Pruning deletes the manifest first, and never the latest commit's."""
        if commit.manifest in self.list_manifests():
            return False
        latest_commit = self.read_head().latest_commit
        return latest_commit is not None and latest_commit.manifest != commit.manifest

    def report_corruption(self, key: str, warning: str) -> None:
        if key not in self.corrupted_keys:
            self.corrupted_keys.add(key)
            _log.warning("%s", warning)

    def _read_object[T: Struct](
        self, key: str, limit: int, struct_type: type[T], validate: Callable[[T], None] = lambda value: None
    ) -> T:
        uri = f"{self.uri}/{key}"

        def attempt() -> T:
            data = bytearray()
            with self.store.read(key) as file:
                while block := file.read(min(limit, 1 << 20)):
                    data += block
                    if len(data) > limit:
                        raise CorruptionError(f"{uri} is larger than the limit of {limit} bytes")
            validate(value := decode_envelope(bytes(data), struct_type, uri))
            return value

        for _ in range(MAX_READ_ATTEMPTS - 1):
            try:
                return attempt()
            except CorruptionError as error:
                _log.debug("Reading again: %s", error)
        return attempt()

    def has_object(self, key: str, size: int = 0) -> bool:
        """Whether the object exists, with at least `size` bytes."""
        try:
            with self.store.read(key, max(size - 1, 0), max(size, 1)) as last_byte:
                return bool(last_byte.read()) or not size
        except NotFoundError:
            return False

    def list_sequence_numbers(self) -> list[int]:
        """Return the sequence numbers of the stored log records, in order."""
        entries = self.store.list(keys.LOG_PREFIX)
        numbers = {keys.parse_sequence_number(entry.key, keys.LOG_PREFIX) for entry in entries}
        return sorted(number for number in numbers if number is not None)

    def _has_record(self, sequence_number: int) -> bool:
        try:
            self.read_record(sequence_number)
        except NotFoundError:
            return False
        except CorruptionError as error:
            self.report_corruption(keys.format_record_key(sequence_number), f"{error}; skipping it.")
        return True

    def _try_read_record(self, sequence_number: int) -> LogRecord | None:
        key = keys.format_record_key(sequence_number)
        try:
            return self.read_record(sequence_number)
        except NotFoundError:
            self.report_corruption(key, f"{self.uri}/{key} is missing; skipping it.")
        except CorruptionError as error:
            self.report_corruption(key, f"{error}; skipping it.")
        return None
