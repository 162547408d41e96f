"""Detecting that a run has been deleted, and perhaps replaced, while a process reads or writes it."""

import logging

from cloudckpt._errors import CorruptionError, FencedError, NotFoundError, StorageError
from cloudckpt._format import keys
from cloudckpt._format.records import Commit, LogRecord
from cloudckpt._repository.log.location import Location

_log = logging.getLogger("cloudckpt")


def copy_without_cache(location: Location) -> Location:
    return Location(location.store, location.tuning, location.runtime)


def is_record_deleted(location: Location, record: LogRecord) -> bool:
    """Whether `record` is gone from the log, or has been replaced. Only a deletion of the run does that."""
    try:
        return copy_without_cache(location).read_record(record.sequence_number).nonce != record.nonce
    except CorruptionError:
        return False
    except NotFoundError:
        return True


def confirm_commit(location: Location, previous: LogRecord, record: LogRecord) -> None:
    """Validate the commit in `record`, which is in the log. If a deletion broke it, undo it and raise.

    A deletion frees the writer's next sequence number, so nothing else would fence the writer. But it holds
    that number until all else is gone. So if `previous` still exists after the commit, no deletion preceded
    it.
    """
    commit, is_broken = record.new_commit, False
    assert commit is not None
    # The save is committed, so a store failure must not fail it now.
    with location.try_with_timeout() as timed:
        if is_record_deleted(timed, previous):
            is_broken = not _is_commit_complete(timed, commit) or _has_different_run(timed, record)
            if not is_broken:
                _log.warning(
                    "%s has lost earlier files, or was deleted. This job goes on saving there.", location.uri
                )
    if not is_broken:
        return
    try:
        location.store.delete([commit.manifest, keys.format_record_key(record.sequence_number)])
    except StorageError as error:  # a trainer's role may not delete in the log
        _log.warning("An incomplete save stays until `cloudckpt rm` is run again. %s", error)
    raise FencedError(
        f"The run at {location.uri} was deleted, so step {commit.summary.step} is not saved, and this job "
        "saves nothing more. Let it end."
    )


def _is_commit_complete(location: Location, commit: Commit) -> bool:
    try:
        sizes = location.read_manifest(commit.manifest).get_object_sizes()
        return all(location.has_object(key, size) for key, size in sizes.items())
    except NotFoundError:
        return False


def _has_different_run(location: Location, record: LogRecord) -> bool:
    """Whether another run has started in `location`. Its first record would have sequence number 0."""
    first = copy_without_cache(location).find_record(0)
    return first is not None and first.run != record.run
