"""Falling back to another copy when a read fails, at three levels.

1. `CheckpointReader` reads a corrupted chunk or rank manifest from another location.
2. If that fails too, `FallbackSearch` selects the next copy, and `retry_with_next_copy` starts over with it.
3. If a checkpoint was pruned while it was read, that is not corruption: its selector is resolved again.
"""

import logging
from collections.abc import Callable, Iterable

from cloudckpt._errors import CorruptionError, NotFoundError, StorageError
from cloudckpt._format.records import Commit, Summary
from cloudckpt._repository.log.catalog import Catalog, CheckpointSelector, LogHeads
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.transfer.reader import CheckpointReader

type ReadFailure = CorruptionError | StorageError

_log = logging.getLogger("cloudckpt")
_MAX_RESTARTS = 100


class FallbackSearch:
    """Opens the copies of the checkpoint that `selector` names one by one, until one can be read.

    Only "latest" and "finite" continue with older checkpoints.
    """

    reader: CheckpointReader  # of the current copy

    def __init__(
        self, catalog: Catalog, selector: CheckpointSelector, heads: LogHeads, *, skip_mid_step: bool = False
    ) -> None:
        self._skip_mid_step = skip_mid_step
        self.catalog, self.selector, self._heads = catalog, selector, dict(heads)
        self._candidates = catalog.iter_read_candidates(selector, self._heads)
        self._corruption_messages: dict[tuple[str, str], str] = {}  # by location and manifest
        self._restart_count = 0

    def open_next_copy(self, failure: ReadFailure | None) -> CheckpointReader:
        """Return the next copy to try, given the `failure` of the current one. Raise if there is none."""
        if failure is not None:
            data_keys = self.reader.stored_manifest.get_object_sizes()
            self._handle_read_failure(self.reader.location, self.reader.commit, failure, data_keys)
        while candidate := next(self._candidates, None):
            location, commit = candidate
            if self._skip_mid_step and commit.summary.mid_step:
                continue
            if (location.uri, commit.manifest) not in self._corruption_messages:
                try:
                    others = [other for other in self._heads if other is not location]
                    self.reader = CheckpointReader.open(location, commit, others)
                    return self.reader
                except (CorruptionError, StorageError) as error:
                    self._handle_read_failure(location, commit, error, ())
        cause = next(iter(self._corruption_messages.values()), "its log and manifests cannot be read")
        note = " Tensors that were being restored hold partial data." if self.catalog.is_trainer else ""
        raise CorruptionError(
            f"{self.catalog.primary.uri} has no intact checkpoint {self.selector!r}: {cause}.{note} "
            "Run `cloudckpt verify` to see what is left."
        )

    def get_annotated_summary(self) -> Summary:
        """Return the current summary with its own location's annotations. The other may be slow."""
        location = self.reader.location
        return self.catalog.annotate_summary(self.reader.commit.summary, {location: self._heads[location]})

    def _handle_read_failure(
        self, location: Location, commit: Commit, failure: ReadFailure, data_keys: Iterable[str]
    ) -> None:
        catalog = self.catalog
        if isinstance(failure, StorageError):
            if len(self._heads) == 1 or (catalog.is_trainer and location is not catalog.primary):
                raise failure
            del self._heads[location]
            catalog.handle_unreachable(location, failure, self._heads)
            try:
                catalog.resolve_selector(self.selector, self._heads)
            except NotFoundError:
                raise failure from None  # a caller would take a `NotFoundError` for pruning
            self._restart_search()
        elif location.was_pruned(commit):
            self._heads = catalog.read_heads()
            self._restart_search()
        else:
            message = f"{commit.summary} is corrupted: {failure}"
            self._corruption_messages[location.uri, commit.manifest] = message
            _log.warning("Checkpoint %s.", message)
            location.corrupted_keys.update(data_keys)

    def _restart_search(self) -> None:
        self._restart_count += 1
        if self._restart_count >= _MAX_RESTARTS:
            raise StorageError(
                f"{self.catalog.primary.uri} is pruned faster than it can be read. Raise keep_last.",
                transient=True,
            )
        self._candidates = self.catalog.iter_read_candidates(self.selector, self._heads)


def retry_with_next_copy[Copy, T](
    open_next_copy: Callable[[ReadFailure | None], Copy], consume: Callable[[Copy], T]
) -> T:
    """Call `consume` with each copy in turn, while it fails from corruption or an outage.

    `open_next_copy` receives the previous failure, and raises when no copy is left.
    """
    failure: ReadFailure | None = None
    while True:
        copy = open_next_copy(failure)
        try:
            return consume(copy)
        except (CorruptionError, StorageError) as error:
            failure = error


def read_with_fallback[T](
    catalog: Catalog,
    selector: CheckpointSelector,
    consume: Callable[[CheckpointReader], T],
    heads: LogHeads | None = None,
) -> T:
    """Return the result of `consume` for the first readable copy that `selector` names."""
    search = FallbackSearch(catalog, selector, heads or catalog.read_heads())
    return retry_with_next_copy(search.open_next_copy, consume)


def read_exact_checkpoint[T](
    catalog: Catalog, selector: CheckpointSelector, consume: Callable[[CheckpointReader], T]
) -> T:
    """Like `read_with_fallback`, but a corrupted "latest" raises: only a job resumes from an older one."""
    heads = catalog.read_heads()
    summary = catalog.resolve_selector(selector, heads)

    def consume_annotated(reader: CheckpointReader) -> T:
        reader.summary = catalog.annotate_summary(reader.commit.summary, heads)
        return consume(reader)

    while True:
        try:
            return read_with_fallback(catalog, summary.id, consume_annotated, heads)
        except NotFoundError:
            heads = catalog.read_heads()
            pruned, summary = summary, catalog.resolve_selector(selector, heads)
            if summary.id == pruned.id:
                raise
