"""Read-only discovery of the objects that belong to a run, and of the runs under a prefix."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from cloudckpt._errors import CheckpointError, ConfigError, NotFoundError, StorageError
from cloudckpt._format import annotations, keys
from cloudckpt._format.records import Checkpoint
from cloudckpt._repository.log.catalog import Catalog, LogHeads
from cloudckpt._repository.log.location import Location
from cloudckpt.stores import Entry
from cloudckpt.stores._retry import RetryingStore

_log = logging.getLogger("cloudckpt")
_MAX_HINT_DIRECTORIES = 200  # a mistyped URI, such as a home directory, must still be rejected quickly


def is_run_key(key: str) -> bool:
    numbers = (keys.parse_sequence_number(key, p) for p in keys.RUN_PREFIXES if p != keys.ANNOTATION_PREFIX)
    return any(number is not None for number in numbers) or annotations.parse_annotation_key(key) is not None


def list_run_objects(location: Location) -> list[Entry]:
    entries = (entry for prefix in keys.RUN_PREFIXES for entry in location.store.list(prefix))
    return [entry for entry in entries if is_run_key(entry.key)]


def compute_stored_bytes(location: Location) -> int:
    """Return the size of the run's objects in `location`, including those not yet pruned."""
    return sum(entry.size for entry in list_run_objects(location))


@dataclass(frozen=True, kw_only=True)
class Run:
    """One run of a sweep. A value that could not be read is None.

    Attributes:
        uri: The run's URI.
        name: Its path from the prefix, or "." for the prefix itself.
        latest: Its latest checkpoint.
        best: Its best checkpoint.
        best_metric: The metric that selects `best`.
        checkpoints: The number of checkpoints in either location.
        stored_bytes: The size of its objects in the primary.
        backup_bytes: The size of its objects in the backup.
        error: Why the run cannot be read in full, or None if it can.
    """

    uri: str
    name: str
    latest: Checkpoint | None = None
    best: Checkpoint | None = None
    best_metric: str | None = None
    checkpoints: int | None = None
    stored_bytes: int | None = None
    backup_bytes: int | None = None
    error: str | None = None


def list_runs(prefix: Catalog) -> list[Run]:
    """Return the runs under `prefix`, sorted by name. Each run's backup has the same relative path."""
    found: dict[str, StorageError | None] = {}
    for location in reversed(prefix.locations):
        found.update(_find_run_directories(location))

    def describe_run(directory: str) -> Run:
        opened = (Location(at.store.with_prefix(directory), at.tuning, at.runtime) for at in prefix.locations)
        catalog = Catalog(*opened)
        run = Run(uri=catalog.primary.uri, name=directory[:-1] or ".")
        try:
            listing_error = found[directory]
            return replace(run, error=str(listing_error)) if listing_error else _summarize_run(run, catalog)
        except CheckpointError as error:
            _raise_if_transient(error)
            return replace(run, error=str(error))

    directories = sorted(found, key=lambda directory: directory.split("/"))
    return prefix.primary.map_parallel(describe_run, directories)


def read_existing_heads(catalog: Catalog) -> LogHeads:
    """Read the heads of a run that must exist, so that a mistyped URI is not shown as an empty run."""
    heads = catalog.read_heads()
    if all(head.sequence_number < 0 for head in heads.values()):
        catalog.reject_foreign_checkpoints()
        catalog.reject_foreign_directories(heads)
        raise make_missing_run_error(catalog)
    return heads


def make_missing_run_error(catalog: Catalog) -> NotFoundError:
    """Return the error for a URI that holds no run. It includes a hint if there are runs below the URI."""
    uri, advice = catalog.primary.uri, "Check the URI."
    with suppress(StorageError, ConfigError):  # the hint must not cause another error
        scans = (_find_run_directories(location, _MAX_HINT_DIRECTORIES) for location in catalog.locations)
        if any(not error for scan in scans for _, error in scan):
            advice = f"There are runs below it, which `cloudckpt ls -r {uri}` lists."
    return NotFoundError(f"There is no run at {uri}. {advice}")


def _find_run_directories(
    location: Location, limit: int | None = None
) -> Iterator[tuple[str, StorageError | None]]:
    """Yield the directory of each run, and each directory that cannot be listed with its error.

    The search is breadth-first, and ends after `limit` directories.
    """
    store = location.store
    top = store.folders("")
    if top is None:
        problem = f"The store of {store.uri} has no `folders` method, so runs below it cannot be found."
        if not _is_run_directory(store, ""):
            raise ConfigError(f"{problem} Name one run, or upgrade the store's plug-in.")
        _log.warning("%s", problem)
        yield "", None
        return

    def scan(directory: str) -> tuple[bool, Sequence[str]] | StorageError:
        """Return whether `directory` is a run, and which of its children may contain other runs."""
        try:
            children = (store.folders(directory) or ()) if directory else top
            if not _is_run_directory(store, directory, children):
                return False, children
            # A run's own directories are large, so one is listed only if it is a run too, such as "data".
            own = {directory + name for name in keys.RUN_PREFIXES}
            return True, [each for each in children if each not in own or _is_run_directory(store, each)]
        except StorageError as error:
            _raise_if_transient(error)
            return error

    level, visited = [""], 0
    while level := level[: None if limit is None else limit - visited]:
        visited += len(level)
        next_level: list[str] = []
        for directory, result in zip(level, location.map_parallel(scan, level), strict=True):
            if isinstance(result, StorageError):
                yield directory, result
                continue
            is_run, children = result
            next_level += children
            if is_run:
                yield directory, None
        level = next_level


def _is_run_directory(store: RetryingStore, directory: str, children: Sequence[str] | None = None) -> bool:
    """Whether `directory` has a log record or a manifest. `children` are its subdirectories, if known."""
    run = store.with_prefix(directory)
    return any(
        run.has_matching_key(prefix, partial(keys.is_valid_key, prefix=prefix))
        for prefix in (keys.LOG_PREFIX, keys.MANIFEST_PREFIX)
        if children is None or directory + prefix in children
    )


def _summarize_run(run: Run, catalog: Catalog) -> Run:
    heads = catalog.read_heads()
    latest, best = catalog.find_latest(heads), catalog.find_best(heads)
    record = catalog.get_latest_record(heads)
    sizes: dict[Location | None, int] = {location: compute_stored_bytes(location) for location in heads}
    return replace(
        run,
        latest=latest.to_checkpoint() if latest else None,
        best=best.to_checkpoint() if best else None,
        best_metric=record.rules.best_metric if record else None,
        checkpoints=len(catalog.list_summaries(heads)),
        stored_bytes=sizes.get(catalog.primary),
        backup_bytes=sizes.get(catalog.backup),
        error=_describe_corruption(heads),
    )


def _describe_corruption(heads: LogHeads) -> str | None:
    """Describe any corruption that is visible without reading a manifest."""
    for location, head in heads.items():
        latest_commit = head.latest_commit
        is_unlisted = latest_commit and latest_commit.manifest not in head.manifest_keys
        if not head.is_intact or (is_unlisted and location.read_head() == head):
            return f"{location.uri} is corrupted. Run `cloudckpt verify` on it."
    return None


def _raise_if_transient(error: CheckpointError) -> None:
    """One unreadable run must not hide the others. But an outage would time out again for each run."""
    if isinstance(error, StorageError) and error.transient:
        raise error
