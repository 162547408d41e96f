"""Finds the checkpoints of a source: its files, the directory itself, or its subdirectories."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

from cloudckpt._errors import NotFoundError, StorageError
from cloudckpt._tools.importers import dcp, formats, trainer
from cloudckpt._tools.importers.file_groups import (
    FailureCallback,
    FileGroup,
    GroupKind,
    find_groups,
    prefix_failures,
)
from cloudckpt._tools.importers.formats import UnreadableFileError, has_checkpoint_signature
from cloudckpt._tools.importers.sources import Source

_MAX_READS_PER_SUFFIX = 3  # a subdirectory may be a data set of a million files
_MAX_SEARCH_DEPTH = 6  # also ends a loop of links


def find_checkpoints(source: Source, report: FailureCallback) -> list[FileGroup]:
    """Every file with tensors is either in a returned group or passed to `report`."""
    if not source.is_directory:
        if source.file_names and dcp.is_dcp_file(source.file_names[0]):
            report(
                source.file_names[0],
                "It is one part of a distributed checkpoint. Import the directory that holds it.",
            )
            return []
        return find_groups(source, source.file_names, report)
    _report_broken_links(source, report)
    subdirectories = _open_subdirectories(source, report)
    trainer_dirs = {name: d for name, d in subdirectories.items() if trainer.STATE_FILE in d.file_names}
    if not trainer_dirs and trainer.has_training_state(source):
        return _build_trainer_groups({source.name: source}, report)

    trainer_groups = _build_trainer_groups(trainer_dirs, report)
    if dcp.has_checkpoint(source):
        groups = [_build_dcp_group(source, report)]
    elif trainer_groups:
        groups = []
        _attach_to_last_checkpoint(trainer_groups, source, "", report)
    else:
        groups = trainer.apply_trainer_state(find_groups(source, source.file_names, report), source)
    for name, directory in subdirectories.items():
        if name in trainer_dirs:
            continue
        report_inside, files = prefix_failures(name, report), directory.file_names
        if dcp.has_checkpoint(directory):
            groups.append(_build_dcp_group(directory, report_inside))
        elif trainer.is_checkpoint_name(name) and (trainer_dirs or trainer.ARGUMENTS_FILE in files):
            if files:
                report(name, trainer.INCOMPLETE_MESSAGE)
            continue
        elif trainer_groups and any(map(trainer.is_weights_file, files)):
            _attach_to_last_checkpoint(trainer_groups, directory, f"{name}/", report_inside)
        else:
            _report_skipped_directories(name, directory, report, _MAX_SEARCH_DEPTH)
            continue
        for child_name, child in _open_subdirectories(directory, report_inside).items():
            _report_skipped_directories(child_name, child, report_inside, _MAX_SEARCH_DEPTH)
    return groups + trainer_groups


def _open_subdirectories(source: Source, report: FailureCallback) -> dict[str, Source]:
    found = {}
    for name in sorted(name for name in source.directory_names if not formats.is_ignored(name)):
        try:
            found[name] = source.open_subdirectory(name)
        except StorageError as error:
            report(name, f"{error} It may hold checkpoints.")
        else:
            _report_broken_links(found[name], prefix_failures(name, report))
    return found


def _report_broken_links(directory: Source, report: FailureCallback) -> None:
    """Report broken links named like a tensor file or a numbered directory, since one may be the newest."""
    for name in sorted(name for name in directory.broken_links if not formats.is_ignored(name)):
        is_numbered = "." not in name and formats.parse_number(name) is not None
        if is_numbered or formats.is_tensor_filename(name):
            report(name, "It is a link that leads nowhere. Mount or fetch what it points to, or delete it.")


def _build_trainer_groups(directories: dict[str, Source], report: FailureCallback) -> list[FileGroup]:
    groups = []
    for name, directory in directories.items():
        try:
            groups.append(trainer.build_group(name, directory))
        except UnreadableFileError as error:
            report(name, str(error))
    return groups


def _build_dcp_group(directory: Source, report: FailureCallback) -> FileGroup:
    """Attach the files that a script saved beside DCP's files to the checkpoint, under their names."""
    group = replace(FileGroup.from_name(directory.name, directory, []), kind=GroupKind.DCP)
    names = [name for name in directory.file_names if not dcp.is_dcp_file(name)]
    group.attachments = {other.name: other for other in find_groups(directory, names, report)}
    return group


def _attach_to_last_checkpoint(
    trainer_groups: list[FileGroup], directory: Source, prefix: str, report: FailureCallback
) -> None:
    """Add the directory's files, such as a final model, to the Trainer's last checkpoint.

    As a checkpoint of its own, such a file could be the latest, and no Trainer could resume from it.
    """
    last = max(trainer_groups, key=lambda step: step.number or 0)
    names = [name for name in directory.file_names if name != trainer.ARGUMENTS_FILE]
    for group in find_groups(directory, names, report):
        if trainer.is_weights_file(group.name) and f"{prefix}model" not in last.attachments:
            last.attachments[f"{prefix}model"] = group
            last.final |= not prefix
        elif group.number is None or not group.must_be_checkpoint:
            last.attachments[prefix + group.name] = group
        else:
            report(group.name, "It is a checkpoint, but not the Trainer's. Import it into a run of its own.")


def _report_skipped_directories(name: str, directory: Source, report: FailureCallback, depth: int) -> None:
    """Report `directory`, or else each of its subdirectories, if it has a file with tensors."""
    if file := _find_tensor_file(directory):
        report(
            name, f"This subdirectory holds tensors, as in {file}, and is not imported. Import it on its own."
        )
    elif depth:
        for child_name, child in _open_subdirectories(directory, prefix_failures(name, report)).items():
            _report_skipped_directories(f"{name}/{child_name}", child, report, depth - 1)


def _find_tensor_file(directory: Source) -> str | None:
    """Return a file whose name or header shows that it contains tensors."""
    visible = sorted(name for name in directory.file_names if not formats.is_ignored(name))
    if named := next(filter(formats.is_tensor_filename, visible), None):
        return named
    read_counts: Counter[str] = Counter()
    for name in visible:
        read_counts[suffix := PurePath(name).suffix.strip(".0123456789")] += 1
        may_read = read_counts[suffix] <= _MAX_READS_PER_SUFFIX
        with suppress(OSError, NotFoundError):  # an unreadable log file, or one that was just rotated
            if may_read and has_checkpoint_signature(directory.read_header(name)):
                return name
    return None
