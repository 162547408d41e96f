"""The public functions, which read and manage a stored run without a `Checkpointer`."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cloudckpt._config.tuning import Tuning
from cloudckpt._config.uri import Uri
from cloudckpt._config.values import Duration, parse_duration
from cloudckpt._errors import ConfigError, StorageError
from cloudckpt._format.annotations import parse_tag_name
from cloudckpt._format.records import Checkpoint, Summary, parse_metrics
from cloudckpt._repository.log.catalog import Catalog, LogHeads, parse_checkpoint_selector
from cloudckpt._repository.log.deletion_detection import copy_without_cache, is_record_deleted
from cloudckpt._repository.log.discovery import Run, list_runs
from cloudckpt._repository.log.stored_backup import attach_stored_backup
from cloudckpt._repository.maintenance import tagging
from cloudckpt._repository.maintenance.removal import CheckpointRemoval, RunRemoval
from cloudckpt._repository.transfer.fallback import read_with_fallback
from cloudckpt._state.gc_pause import pause_gc

_log = logging.getLogger("cloudckpt")
_INITIAL_POLL_SECONDS = 0.05
DEFAULT_INTERVAL = "5s"


def load(
    uri: Uri,
    which: str | int = "latest",
    *,
    only: str | Iterable[str] | None = None,
    backup: Uri | None = None,
    storage_options: Mapping[str, Any] | None = None,
    backup_storage_options: Mapping[str, Any] | None = None,
    tuning: Tuning | None = None,
) -> dict[Any, Any]:
    """Load a checkpoint as plain values on the CPU.

    Args:
        uri: The run's directory or bucket URI.
        which: "latest", "best", "final", "finite", "tag:NAME", a step or a checkpoint id.
        only: The key paths to load, such as "model.backbone.*", or None for all.
        backup: The URI of the backup, if there is one.
        storage_options: The options of the primary store.
        backup_storage_options: The options of the store at `backup`.
        tuning: Timeouts and concurrency.

    Returns:
        The saved state, with a state dict in place of each stateful object.

    Raises:
        NotFoundError: The checkpoint does not exist.
        CorruptionError: No intact copy is left to fall back to.
        StorageError: A store rejected a request or is unreachable.
    """
    from cloudckpt._state.restorer import load_tree  # imports torch

    catalog = Catalog.open(uri, storage_options, backup, backup_storage_options, tuning)
    started_at = time.monotonic()
    selection = only if only is None or isinstance(only, str) else list(only)
    with pause_gc():
        tree, reader = read_with_fallback(
            catalog, parse_checkpoint_selector(which), lambda reader: (load_tree(reader, selection), reader)
        )
    seconds = time.monotonic() - started_at
    _log.info("Loaded %s from %s in %.1f s.", reader.commit.summary, reader.location.uri, seconds)
    return tree


def checkpoints(
    uri: Uri,
    *,
    backup: Uri | None = None,
    storage_options: Mapping[str, Any] | None = None,
    backup_storage_options: Mapping[str, Any] | None = None,
    tuning: Tuning | None = None,
) -> list[Checkpoint]:
    """List a run's checkpoints, including those that only the backup holds.

    Args:
        uri: The run's directory or bucket URI.
        backup: The URI of the backup, if there is one.
        storage_options: The options of the primary store.
        backup_storage_options: The options of the store at `backup`.
        tuning: Timeouts and concurrency.

    Returns:
        The checkpoints, oldest first.

    Raises:
        StorageError: A store rejected a request or is unreachable.
    """
    catalog = Catalog.open(uri, storage_options, backup, backup_storage_options, tuning)
    return [summary.to_checkpoint() for summary in catalog.list_summaries(catalog.read_heads())]


def watch(
    uri: Uri,
    *,
    interval: Duration = DEFAULT_INTERVAL,
    backup: Uri | None = None,
    storage_options: Mapping[str, Any] | None = None,
    backup_storage_options: Mapping[str, Any] | None = None,
    tuning: Tuning | None = None,
) -> Iterator[Checkpoint]:
    """Follow a run's checkpoints until its latest is final. The run need not exist yet.

    Args:
        uri: The run's directory or bucket URI.
        interval: The longest time between two polls.
        backup: The URI of the backup, if there is one.
        storage_options: The options of the primary store.
        backup_storage_options: The options of the store at `backup`.
        tuning: Timeouts and concurrency.

    Returns:
        An iterator that yields each checkpoint once, starting with the existing ones.

    Raises:
        ConfigError: `interval` is not a duration above zero.
        StorageError: During iteration, a store failed in a way that is not transient.
    """
    catalog = Catalog.open(uri, storage_options, backup, backup_storage_options, tuning)
    return (summary.to_checkpoint() for summary in RunWatcher(catalog, interval).iterate_checkpoints())


class RunWatcher:
    """Polls one run, and tracks which checkpoints it has yielded."""

    def __init__(self, catalog: Catalog, interval: Duration) -> None:
        self._catalog, self._interval = catalog, parse_duration("interval", interval)
        if not self._interval:
            raise ConfigError(f"interval cannot be {interval!r}. Give a duration above zero, such as '5s'.")
        self._seen_ids: set[str] = set()
        self._heads: LogHeads = {}  # from the last successful poll
        self._is_store_unavailable = False

    def iterate_checkpoints(self) -> Iterator[Summary]:
        delay = _INITIAL_POLL_SECONDS
        while True:
            summaries = self._poll_checkpoints()
            unseen = [summary for summary in summaries if summary.id not in self._seen_ids]
            polled_at = time.monotonic()
            for summary in unseen:
                self._seen_ids.add(summary.id)
                yield summary
                if time.monotonic() - polled_at > self._interval and summary is not summaries[-1]:
                    break  # the caller took long, so some of the others may be pruned by now
            else:
                if summaries and summaries[-1].final:
                    return
                delay = _INITIAL_POLL_SECONDS if unseen else min(2 * delay, self._interval)
                time.sleep(min(delay, self._interval))

    def _poll_checkpoints(self) -> list[Summary]:
        """Return the run's checkpoints, or an empty list during an outage."""
        try:
            if self._was_run_replaced():
                self._catalog = Catalog(*map(copy_without_cache, self._catalog.locations))
            catalog = self._catalog
            heads = catalog.read_heads()
            summaries = catalog.list_summaries(heads)
            if not self._heads and all(head.sequence_number < 0 for head in heads.values()):
                catalog.reject_foreign_checkpoints()
                _log.warning("There is no run at %s yet. Waiting for one.", catalog.primary.uri)
        except StorageError as error:
            if not error.transient:
                raise
            if not self._is_store_unavailable:
                _log.warning("Still watching, though the store does not answer: %s", error)
            self._is_store_unavailable = True
            return []
        self._is_store_unavailable, self._heads = False, heads
        return summaries

    def _was_run_replaced(self) -> bool:
        """Whether the catalog's cached records belong to a run that has been deleted."""
        for location, head in self._heads.items():
            with location.try_with_timeout() as bounded:
                if head.record and is_record_deleted(bounded, head.record):
                    return True
        return False


def tag(
    uri: Uri,
    which: str | int,
    name: str,
    *,
    move: bool = False,
    backup: Uri | None = None,
    storage_options: Mapping[str, Any] | None = None,
    backup_storage_options: Mapping[str, Any] | None = None,
    tuning: Tuning | None = None,
) -> Checkpoint:
    """Protect a checkpoint from pruning until it is untagged, and make "tag:NAME" select it.

    Args:
        uri: The run's directory or bucket URI.
        which: "latest", "best", "final", "finite", "tag:NAME", a step or a checkpoint id.
        name: The name of the tag.
        move: Whether to move the tag if another checkpoint has it.
        backup: The URI of the backup, if there is one.
        storage_options: The options of the primary store.
        backup_storage_options: The options of the store at `backup`.
        tuning: Timeouts and concurrency.

    Returns:
        The tagged checkpoint.

    Raises:
        NotFoundError: The checkpoint does not exist, or has been pruned.
        ConfigError: `name` is invalid, or another checkpoint has it and `move` is False.
    """
    selector, name = parse_checkpoint_selector(which), parse_tag_name(name)
    catalog = attach_stored_backup(Catalog.open(uri, storage_options, backup, backup_storage_options, tuning))
    return tagging.add_tag(catalog, catalog.read_heads(), selector, name, move=move).to_checkpoint()


def untag(
    uri: Uri,
    name: str,
    *,
    backup: Uri | None = None,
    storage_options: Mapping[str, Any] | None = None,
    backup_storage_options: Mapping[str, Any] | None = None,
    tuning: Tuning | None = None,
) -> None:
    """Remove a tag, so that the retention rules apply to its checkpoint again.

    Args:
        uri: The run's directory or bucket URI.
        name: The name of the tag.
        backup: The URI of the backup, if there is one.
        storage_options: The options of the primary store.
        backup_storage_options: The options of the store at `backup`.
        tuning: Timeouts and concurrency.

    Raises:
        NotFoundError: No checkpoint has the tag.
    """
    name = parse_tag_name(name)
    catalog = attach_stored_backup(Catalog.open(uri, storage_options, backup, backup_storage_options, tuning))
    tagging.remove_tag(catalog, catalog.read_heads(), name)


def annotate(
    uri: Uri,
    which: str | int,
    metrics: Mapping[str, Any],
    *,
    backup: Uri | None = None,
    storage_options: Mapping[str, Any] | None = None,
    backup_storage_options: Mapping[str, Any] | None = None,
    tuning: Tuning | None = None,
) -> Checkpoint:
    """Add or replace metrics of a checkpoint. They count for "best" and for retention.

    Args:
        uri: The run's directory or bucket URI.
        which: "latest", "best", "final", "finite", "tag:NAME", a step or a checkpoint id.
        metrics: At least one number, by name.
        backup: The URI of the backup, if there is one.
        storage_options: The options of the primary store.
        backup_storage_options: The options of the store at `backup`.
        tuning: Timeouts and concurrency.

    Returns:
        The checkpoint, with its new metrics.

    Raises:
        NotFoundError: The checkpoint does not exist, or has been pruned.
        ConfigError: `metrics` is empty or invalid.
    """
    if not isinstance(metrics, Mapping) or not metrics:
        raise ConfigError("metrics must map at least one name to a number, such as {'val_loss': 0.25}.")
    selector, parsed = parse_checkpoint_selector(which), parse_metrics(metrics)
    catalog = attach_stored_backup(Catalog.open(uri, storage_options, backup, backup_storage_options, tuning))
    return tagging.add_late_metrics(catalog, catalog.read_heads(), selector, parsed).to_checkpoint()


def runs(
    prefix: Uri,
    *,
    backup: Uri | None = None,
    storage_options: Mapping[str, Any] | None = None,
    backup_storage_options: Mapping[str, Any] | None = None,
    tuning: Tuning | None = None,
) -> list[Run]:
    """List the runs at and below a prefix.

    Args:
        prefix: A directory or bucket URI.
        backup: The prefix of the runs' backups.
        storage_options: The options of the primary store.
        backup_storage_options: The options of the store at `backup`.
        tuning: Timeouts and concurrency.

    Returns:
        The runs, sorted by name.

    Raises:
        StorageError: A store rejected a request or is unreachable.
    """
    return list_runs(Catalog.open(prefix, storage_options, backup, backup_storage_options, tuning))


def remove(
    uri: Uri,
    *,
    checkpoint: str | int | None = None,
    force: bool = False,
    backup: Uri | None = None,
    storage_options: Mapping[str, Any] | None = None,
    backup_storage_options: Mapping[str, Any] | None = None,
    tuning: Tuning | None = None,
) -> list[Checkpoint]:
    """Delete a run, or one of its checkpoints, without confirmation.

    Args:
        uri: The run's directory or bucket URI.
        checkpoint: The checkpoint to delete, selected as in `load`. None deletes the whole run.
        force: Whether to delete a tagged or recovery checkpoint, or a whole run that may be active.
        backup: The URI of the backup, if there is one.
        storage_options: The options of the primary store.
        backup_storage_options: The options of the store at `backup`.
        tuning: Timeouts and concurrency.

    Returns:
        The deleted checkpoints.

    Raises:
        ConfigError: The deletion needs `force`, or `checkpoint` is ambiguous or a location's latest.
        NotFoundError: The run or `checkpoint` does not exist.
    """
    catalog = Catalog.open(uri, storage_options, backup, backup_storage_options, tuning)
    catalog = catalog if checkpoint is None else attach_stored_backup(catalog)
    removal = plan_removal(catalog, checkpoint, force=force)
    for warning in removal.warnings:
        _log.warning("%s", warning)
    removal.execute()
    return [summary.to_checkpoint() for summary in removal.checkpoints]


def plan_removal(
    catalog: Catalog, checkpoint: str | int | None, *, force: bool
) -> RunRemoval | CheckpointRemoval:
    if checkpoint is None:
        return RunRemoval(catalog, force=force)
    return CheckpointRemoval(catalog, parse_checkpoint_selector(checkpoint), force=force)
