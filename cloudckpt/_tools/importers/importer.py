"""Reads the checkpoints of a source, orders them chronologically, and writes them into a run."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cloudckpt._config.tuning import Tuning
from cloudckpt._config.uri import Uri
from cloudckpt._engine.save_operation import SaveAttempt, SaveOperation
from cloudckpt._errors import MismatchError, NotFoundError, UnsupportedValueError
from cloudckpt._format.manifest import validate_estimated_size
from cloudckpt._format.records import Checkpoint, Summary
from cloudckpt._repository.log.catalog import Catalog
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.log.stored_backup import attach_stored_backup
from cloudckpt._repository.maintenance.import_destination import ImportDestination
from cloudckpt._state.encode import capture_state
from cloudckpt._state.save.partitioning import split_into_chunks
from cloudckpt._tools.importers import trainer
from cloudckpt._tools.importers.assembler import StateAssembler
from cloudckpt._tools.importers.converter import hash_tensors, parse_whole_number
from cloudckpt._tools.importers.discovery import find_checkpoints
from cloudckpt._tools.importers.file_groups import FileGroup, GroupKind
from cloudckpt._tools.importers.formats import NotACheckpointError, UnreadableFileError
from cloudckpt._tools.importers.sources import Source, create_temporary_directory, open_source

_STOP_JOB_ADVICE = "Stop the job that writes it, and import again."
_STEP_KEYS = ("global_step", "step", "iteration", "iter", "iter_num")
_log = logging.getLogger("cloudckpt")


class ImportFailure(NamedTuple):
    file: str
    cause: str


@dataclass(eq=False)
class SourceCheckpoint:
    """The data needed to order a source checkpoint and to detect its duplicates, without its state."""

    group: FileGroup
    epoch: int | None
    declared_step: int | None  # the step in its contents or its name
    hashes: frozenset[int]
    has_model: bool
    step: int = 0
    ordered_by_epoch: bool = False  # whether it is ordered by its epoch first, and only then by its step

    def is_duplicate_of(self, other: "SourceCheckpoint") -> bool:
        is_same_time = self.epoch in (None, other.epoch) and self.declared_step in (None, other.declared_step)
        return is_same_time and self.hashes <= other.hashes


class CheckpointSeries:
    """The checkpoints of one source, in order.

    Only one is in memory at a time: `scan_checkpoints` reads each to order it, and `open_state` rereads it.
    """

    def __init__(self, trust_pickle: bool) -> None:
        self.failures: list[ImportFailure] = []
        self._scan_assembler = StateAssembler(trust_pickle, self.record_failure, warn=False)
        self._import_assembler = StateAssembler(trust_pickle, self.record_failure, warn=True)

    def record_failure(self, file: str, cause: str) -> None:
        if (file, cause) not in self.failures:  # both passes may report it
            self.failures.append(ImportFailure(file, cause))

    def scan_checkpoints(self, source: Source) -> list[SourceCheckpoint]:
        """Return the intact checkpoints, oldest first."""
        groups = find_checkpoints(source, self.record_failure)
        found = _merge_duplicates([*filter(None, map(self._inspect_group, groups))])
        _assign_steps(found)
        return self._sort_checkpoints(found)

    @contextmanager
    def open_state(self, ckpt: SourceCheckpoint) -> Iterator[dict[str, Any]]:
        """Yield the state to store. The files that it references exist until the block ends."""
        with create_temporary_directory() as directory:
            with _translate_not_found(ckpt.group):
                if ckpt.group.kind is GroupKind.TRAINER:
                    state = trainer.build_state(ckpt.group, directory)
                else:
                    state = self._import_assembler.build_state(ckpt.group)
                    if hash_tensors(state) != ckpt.hashes:
                        raise UnreadableFileError(f"The file changed during the import. {_STOP_JOB_ADVICE}")
            self._import_assembler.add_attachments(ckpt.group, state)
            yield state

    def _inspect_group(self, group: FileGroup) -> SourceCheckpoint | None:
        try:
            with _translate_not_found(group):
                if group.kind is GroupKind.TRAINER:
                    hashes = trainer.verify_and_hash_files(group.source)
                    return SourceCheckpoint(group, None, group.number, hashes, has_model=True)
                state = self._scan_assembler.build_state(group)
                hashes = hash_tensors(state)
        except UnreadableFileError as error:
            if group.must_be_checkpoint or not isinstance(error, NotACheckpointError):
                self.record_failure(group.name, str(error))
            return None
        metadata = state.get("metadata")
        fields = {**metadata, **state} if isinstance(metadata, dict) else state
        # DCP's recipes keep the step in an object, whose state is nested one level down.
        children = state.values() if group.kind is GroupKind.DCP else ()
        steps = (value.get(key) for key in _STEP_KEYS for value in children if isinstance(value, dict))
        epoch = _find_first_integer(fields.get("epoch"), group.epoch)
        step = _find_first_integer(*map(fields.get, _STEP_KEYS), group.number, *steps)
        return SourceCheckpoint(group, epoch, step, hashes, "model" in state)

    def _sort_checkpoints(self, found: list[SourceCheckpoint]) -> list[SourceCheckpoint]:
        """Order by epoch if all have one, since some scripts restart the step in each epoch; else by step."""
        by_epoch = all(ckpt.epoch is not None for ckpt in found if ckpt.declared_step is not None)
        for ckpt in found:
            ckpt.ordered_by_epoch = by_epoch and ckpt.epoch is not None

        def get_sort_key(ckpt: SourceCheckpoint) -> tuple[float, int, bool, bool]:
            # One without an epoch has a step above 0 only if `_assign_steps` put it last.
            default_epoch = math.inf if by_epoch and ckpt.step else -1
            epoch = (ckpt.epoch or 0) if ckpt.ordered_by_epoch else default_epoch
            return epoch, ckpt.step, ckpt.group.final, not ckpt.group.best

        by_key: dict[object, SourceCheckpoint] = {}
        found = sorted(found, key=lambda ckpt: (not ckpt.has_model, ckpt.group.name))
        for ckpt in sorted(found, key=get_sort_key):
            first = by_key.setdefault(get_sort_key(ckpt), ckpt)
            if first is not ckpt and not ckpt.is_duplicate_of(first):
                self.record_failure(
                    ckpt.group.name,
                    f"{first.group.name} is step {ckpt.step} too, with other tensors. "
                    "Import this file into a run of its own.",
                )
        return [*by_key.values()]


@contextmanager
def _translate_not_found(group: FileGroup) -> Iterator[None]:
    """A running job may delete an old checkpoint directory. That fails only this checkpoint."""
    try:
        yield
    except NotFoundError as error:
        if group.kind is GroupKind.FILES:
            raise
        raise UnreadableFileError(f"A file went away during the import. {_STOP_JOB_ADVICE}") from error


def _find_first_integer(*values: Any) -> int | None:
    scalars = (v.item() if isinstance(v, torch.Tensor) and not v.ndim else v for v in values)
    return next((number for number in map(parse_whole_number, scalars) if number is not None), None)


def _assign_steps(found: list[SourceCheckpoint]) -> None:
    """Assign each checkpoint a step. An unnumbered one gets 0, unless its name flags it as last or final."""
    for ckpt in found:
        ckpt.step = _find_first_integer(ckpt.declared_step, ckpt.epoch) or 0
    unnumbered = [ckpt for ckpt in found if ckpt.declared_step is None and ckpt.epoch is None]
    trailing = [ckpt for ckpt in unnumbered if ckpt.group.final or ckpt.group.last]
    last_step = max((ckpt.step for ckpt in found if ckpt not in trailing), default=-1)
    for step, ckpt in enumerate(sorted(trailing, key=lambda ckpt: ckpt.group.final), last_step + 1):
        ckpt.step = step


def _merge_duplicates(found: list[SourceCheckpoint]) -> list[SourceCheckpoint]:
    """Merge each duplicate, such as model_best.t7, into the newest checkpoint that it duplicates."""

    def get_priority(ckpt: SourceCheckpoint) -> tuple[bool, int, int, bool]:
        return ckpt.declared_step is not None, len(ckpt.hashes), ckpt.declared_step or 0, not ckpt.group.best

    kept: list[SourceCheckpoint] = []
    for ckpt in sorted(found, key=get_priority, reverse=True):
        # A final one is never merged: it may appear only after its original was imported.
        original = None if ckpt.group.final else next(filter(ckpt.is_duplicate_of, kept), None)
        if original is None:
            kept.append(ckpt)
        else:
            original.group.best |= ckpt.group.best
            original.group.attachments = ckpt.group.attachments | original.group.attachments
    return kept


class ImportedCheckpoint(NamedTuple):
    file: str
    checkpoint: Checkpoint
    best: bool


class ImportResult(NamedTuple):
    """Files are named as they are within the source. Names and causes are untrusted text."""

    imported: list[ImportedCheckpoint]  # oldest first
    skipped: list[str]  # valid, but not newer than the destination's latest
    failed: list[ImportFailure]


def import_checkpoints(
    source: Uri,
    run: Uri | Catalog,
    *,
    storage_options: Mapping[str, Any] | None = None,
    source_storage_options: Mapping[str, Any] | None = None,
    force: bool = False,
    trust_pickle: bool = False,
    tuning: Tuning | None = None,
) -> ImportResult:
    """Add to `run` each checkpoint of `source` that is newer than the run's latest.

    A file that is corrupted or foreign is listed in the result. A source or destination that cannot be
    reached raises, as does a run that a trainer has written to, unless `force` is set.
    """
    if not isinstance(run, Catalog):
        run = attach_stored_backup(Catalog(Location.open(run, storage_options, tuning)))
    destination = _DestinationRun(run, force=force)
    with open_source(source, source_storage_options, tuning or Tuning()) as files:
        series = CheckpointSeries(trust_pickle)
        checkpoints = series.scan_checkpoints(files)
        if not checkpoints and not series.failures:
            raise NotFoundError(
                f"{files.display_uri} holds no old checkpoint. Name a file, or its own directory."
            )
        result = ImportResult([], [], series.failures)
        for checkpoint in checkpoints:
            name = checkpoint.group.name
            if not destination.is_older_than(checkpoint):
                result.skipped.append(name)
                continue
            try:
                with series.open_state(checkpoint) as state:
                    summary = destination.save_checkpoint(checkpoint, state)
            except (UnreadableFileError, UnsupportedValueError, MismatchError) as error:
                series.record_failure(name, str(error))
                continue
            _log.info("Imported %r as %s.", name, summary)
            result.imported.append(ImportedCheckpoint(name, summary.to_checkpoint(), summary.best))
    return result


class _DestinationRun(ImportDestination):
    """Saves source checkpoints into the run, which it claims at the first save."""

    def is_older_than(self, checkpoint: SourceCheckpoint) -> bool:
        if (latest := self.latest) is None:
            return True
        epoch = latest.metrics.get("epoch")
        if checkpoint.ordered_by_epoch and isinstance(epoch, float) and checkpoint.epoch != epoch:
            return (checkpoint.epoch or 0) > epoch
        return (checkpoint.step, checkpoint.group.final) > (latest.step, latest.final)

    def save_checkpoint(self, checkpoint: SourceCheckpoint, state: dict[str, Any]) -> Summary:
        captured = capture_state(state, with_rng=False)
        location, runtime, group = self.location, self.location.runtime, checkpoint.group
        if (writer := self.writer) is None:
            # Validate the manifest size first, so that a rejected import fences no job and creates no run.
            content, _ = split_into_chunks(captured, location.tuning.concurrency)
            validate_estimated_size(content, checkpoint.step, location.store.adapter.object_size)
            writer = self.claim_run()
        summary = Summary(
            id=runtime.generate_id(),
            step=checkpoint.step,
            generation=1,
            created=runtime.now(),
            metrics=group.metrics | ({} if checkpoint.epoch is None else {"epoch": float(checkpoint.epoch)}),
            final=group.final,
            best=group.best,
        )
        try:
            return SaveAttempt(
                SaveOperation(self.assign_order(summary)), captured, location, writer
            ).execute()
        except MismatchError as error:  # on one rank, only changed data causes it; its advice is for a job
            raise UnreadableFileError(f"A file changed during the import. {_STOP_JOB_ADVICE}") from error
