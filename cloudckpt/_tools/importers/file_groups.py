"""Groups the files of one directory into checkpoints."""

import enum
import json
import mmap
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from cloudckpt._format.records import Metric
from cloudckpt._tools.importers import formats
from cloudckpt._tools.importers.converter import parse_whole_number
from cloudckpt._tools.importers.file_reader import read_file
from cloudckpt._tools.importers.formats import (
    TORCH7_ROOT,
    FileFormat,
    NotACheckpointError,
    UnreadableFileError,
    detect_format,
    make_corrupted_error,
)
from cloudckpt._tools.importers.sources import Source

_NUMBERED_FILE_PATTERN = re.compile(r"(.+)\.(\d+|final)")  # ocaml-torch
# With PyTorch's extensions, only zero-padded numbers denote shards: epoch-3-of-10.pt is a full checkpoint.
_SHARD_PATTERN = re.compile(
    r"(.+)-\d+-of-(\d+(?=\.safetensors|\.bin)|0\d{4})(\.safetensors|\.bin|\.pt|\.pth)"
)
_RANK_SHARD_PATTERN = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_INDEX_PATTERN = re.compile(r"(.+\.(?:safetensors|bin|pt|pth))\.index(\.\w+)?\.json")
_OPTIM_STATE_PATTERN = re.compile(r"optimState(_.+\.t7)")

# Takes the name of a file or directory, and the cause of its failure.
type FailureCallback = Callable[[str, str], None]


def prefix_failures(directory: str, report: FailureCallback) -> FailureCallback:
    """Return a callback that prefixes each name with `directory`, and calls `report`."""
    return lambda name, cause: report(f"{directory}/{name}", cause)


class GroupKind(enum.Enum):
    """How a checkpoint is spread over files."""

    FILES = "a file, or its shards"
    DCP = "a directory of torch.distributed.checkpoint"
    TRAINER = "a directory of the Transformers Trainer"


@dataclass(eq=False)
class FileGroup:
    """The files of one checkpoint."""

    name: str
    source: Source  # the directory that holds them
    model_files: list[str]  # the model's file, or its shards
    number: int | None
    epoch: int | None
    kind: GroupKind = GroupKind.FILES
    optimizer_file: str | None = None
    extra_state: dict[str, Any] = field(default_factory=dict)
    attachments: dict[str, "FileGroup"] = field(default_factory=dict)  # more files, by state key
    metrics: dict[str, Metric] = field(default_factory=dict)
    best: bool = False
    final: bool = False
    last: bool = False
    must_be_checkpoint: bool = True  # False if only its header suggests that it is a checkpoint

    @classmethod
    def from_name(cls, name: str, source: Source, model_files: list[str]) -> Self:
        """Create a group with the step, the epoch and the flags that `name` indicates."""
        words, number = formats.split_words(name), formats.parse_number(name)
        group = cls(name, source, model_files, number, formats.parse_epoch(name))
        group.best, group.final = "best" in words, "final" in words
        group.last = bool(words & {"last", "latest"})
        return group


def find_groups(source: Source, names: list[str], report: FailureCallback) -> list[FileGroup]:
    """Group the files in `names` into checkpoints."""
    files = _find_candidate_files(source, names) if source.is_directory else dict.fromkeys(names, True)
    shard_sets = _extract_indexed_shards(source, names, files, report)
    shard_sets += _extract_numbered_shards(files, report)
    groups = {name: FileGroup.from_name(name, source, [name]) for name in sorted(files)}
    for name, group in groups.items():
        group.must_be_checkpoint = files[name]
    for name, shard_names in shard_sets:
        group = FileGroup.from_name(name, source, shard_names)
        group.name = shard_names[0] if name in groups else name
        groups[group.name] = group
    for name in [*groups] if source.is_directory else ():
        if optim := _OPTIM_STATE_PATTERN.fullmatch(name):
            del groups[name]
            if model := groups.get(f"model{optim[1]}"):
                model.optimizer_file = name
            else:
                report(name, f"Its model, model{optim[1]}, is missing. Put that file back beside it.")
    for name in [name for name in groups if re.fullmatch(r"(.*[-_])?latest.*\.t7", name)]:
        try:
            tree = read_file(source.get_local_path(name)).tree
        except UnreadableFileError:
            continue  # it stays a group, and is reported when that is read
        if isinstance(tree, dict) and isinstance(tree.get("modelFile"), str):
            del groups[name]
            _apply_latest_pointer(tree, source, groups)
    return [*groups.values()]


def read_json(source: Source, name: str) -> dict[str, Any]:
    try:
        value = json.loads(source.get_local_path(name).read_bytes())
    except OSError as error:
        raise UnreadableFileError(
            f"{name} cannot be read: {error.strerror}. Check it and try again."
        ) from error
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise UnreadableFileError(
            f"{name} is truncated or corrupted. Use a whole copy or an earlier checkpoint."
        )
    return value


def _extract_indexed_shards(
    source: Source, names: list[str], files: dict[str, bool], report: FailureCallback
) -> list[tuple[str, list[str]]]:
    """Return each model that an index file describes, with its shards, and remove those from `files`."""
    shard_sets = []
    for name in sorted(names):
        if not (index := _INDEX_PATTERN.fullmatch(name)) or formats.is_ignored(name):
            continue
        files.pop(name, None)
        try:
            shards = _parse_shard_names(read_json(source, name))
        except UnreadableFileError as error:
            report(name, str(error))
            continue
        missing = [shard for shard in shards if shard not in names] if source.is_directory else []
        if missing == shards and index[1] in files:
            continue  # the model was saved again as one file, and the index is stale
        for shard in shards:
            files.pop(shard, None)
        if missing:
            report(index[1], _format_missing_shards(len(shards) - len(missing), len(shards)))
        else:
            shard_sets.append((index[1], shards))
    return shard_sets


def _parse_shard_names(index: dict[str, Any]) -> list[str]:
    weight_map = index.get("weight_map")
    shards = [*weight_map.values()] if isinstance(weight_map, dict) else []
    if not shards or not all(isinstance(name, str) and re.fullmatch(r"[^/\\\0]+", name) for name in shards):
        raise make_corrupted_error("its weight_map does not name files of this directory")
    return sorted(set(shards))


def _extract_numbered_shards(files: dict[str, bool], report: FailureCallback) -> list[tuple[str, list[str]]]:
    """Return each model whose shards are numbered in their names, and remove those from `files`."""
    shard_sets: dict[tuple[str, int], list[str]] = {}
    for name in sorted(files):
        if _RANK_SHARD_PATTERN.fullmatch(name):
            del files[name]
            report(
                name, "It holds one rank's parts of tensors. Consolidate the directory with PyTorch first."
            )
        elif shard := _SHARD_PATTERN.fullmatch(name):
            del files[name]
            shard_sets.setdefault((shard[1] + shard[3], int(shard[2])), []).append(name)
    for (name, count), shards in shard_sets.items():
        if len(shards) != count:
            report(name, _format_missing_shards(len(shards), count))
    return [(name, shards) for (name, count), shards in shard_sets.items() if len(shards) == count]


def _format_missing_shards(present: int, count: int) -> str:
    return f"{present} of its {count} shards are here. Import a directory with all."


def _apply_latest_pointer(pointer: dict[str, Any], source: Source, groups: dict[str, FileGroup]) -> None:
    """Flag the checkpoint that latest.t7 points to, ignoring the possibly stale directories in its paths."""
    paths = (str(pointer.pop(key, "")) for key in ("modelFile", "optimFile"))
    model, optimizer = (re.split(r"[/\\]", path)[-1] for path in paths)
    group = groups.setdefault(model, FileGroup.from_name(model, source, [model]))
    groups.pop(optimizer, None)
    group.optimizer_file = optimizer or group.optimizer_file
    group.extra_state, group.last = {str(key): value for key, value in pointer.items()}, True
    group.best |= pointer.get("isBestModel") is True
    if (epoch := parse_whole_number(pointer.get("epoch"))) is not None:
        group.extra_state["epoch"] = epoch


def _find_candidate_files(source: Source, names: list[str]) -> dict[str, bool]:
    """Map each candidate file to whether it must be a checkpoint. Logs and similar files are excluded."""
    visible = [name for name in names if not formats.is_ignored(name)]
    found = {}
    for name in visible:
        if formats.is_tensor_filename(name) or _is_pickle_of_tensors(source, name):
            found[name] = True
        elif _has_supported_header(source, name):
            found[name] = False
    bases = {name: match[1] for name in visible if (match := _NUMBERED_FILE_PATTERN.fullmatch(name))}
    found_bases = {bases[name] for name in found if name in bases}
    return found | {name: True for name, base in bases.items() if base in found_bases}


def _is_pickle_of_tensors(source: Source, name: str) -> bool:
    """Whether `pickle.dump` wrote tensors to the file. It cannot be imported, but must be reported."""
    if not name.endswith((".pkl", ".pickle", ".p")):
        return False
    try:
        path = source.get_local_path(name)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return data.find(b"_load_from_bytes") >= 0
    except (OSError, ValueError):  # an empty file cannot be mapped
        return False


def _has_supported_header(source: Source, name: str) -> bool:
    try:
        header = source.read_header(name)
        kind = detect_format(header)
    except NotACheckpointError:
        return False
    except OSError:
        return True  # the later read reports the cause
    # Many files start with a small number, as Torch7's do.
    return kind not in (FileFormat.TORCH7, FileFormat.TORCH7_ASCII) or bool(TORCH7_ROOT.match(header))
