"""The `checkpoint-N` directories of the Transformers Trainer. Their files are stored as they are.

The state has the layout that `cloudckpt.integrations.transformers` stores, so `resume` takes it.
"""

import hashlib
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from cloudckpt._errors import ConfigError, NotFoundError
from cloudckpt._format.records import parse_metrics
from cloudckpt._state.markers import Folder, PerRank
from cloudckpt._tools.importers import formats
from cloudckpt._tools.importers.converter import parse_whole_number
from cloudckpt._tools.importers.file_groups import FileGroup, GroupKind, find_groups, read_json
from cloudckpt._tools.importers.file_reader import open_input_file, verify_file
from cloudckpt._tools.importers.formats import UnreadableFileError
from cloudckpt._tools.importers.sources import Source
from cloudckpt._training.metrics import limit_metrics

STATE_FILE, ARGUMENTS_FILE = "trainer_state.json", "training_args.bin"
INCOMPLETE_MESSAGE = (
    f"The Trainer did not finish writing this directory: {STATE_FILE}, which comes last, is missing. "
    "Use an earlier checkpoint."
)

_log = logging.getLogger("cloudckpt")
_WEIGHTS_PATTERN = re.compile(r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)")
_SHARDED_WEIGHTS_PATTERN = re.compile(r"pytorch_model_fsdp.*|global_step\d+")  # by FSDP and DeepSpeed
_OPTIMIZER_PATTERN = re.compile(r"(.*-)?optimizer.*|global_step\d+")
_INCOMPLETE_MARKER_FILE = "checkpoint-is-incomplete.txt"

# A file's path in the checkpoint, the directory that contains it, and its name.
type _SourceFile = tuple[str, Source, str]


def is_checkpoint_name(name: str) -> bool:
    return bool(re.fullmatch(r"(tmp-)?checkpoint-\d+", name))


def is_weights_file(name: str) -> bool:
    return bool(_WEIGHTS_PATTERN.fullmatch(name))


def has_training_state(directory: Source) -> bool:
    """Whether the Trainer wrote more to the directory than a model, even if it did not finish."""
    files = directory.file_names
    is_trainer = STATE_FILE in files or (ARGUMENTS_FILE in files and is_checkpoint_name(directory.name))
    has_state = any(name.startswith(("scheduler.", "rng_state")) for name in files)
    return is_trainer and (has_state or _has_entry(directory, _OPTIMIZER_PATTERN))


def _has_entry(directory: Source, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, directory.file_names + directory.directory_names))


def build_group(name: str, directory: Source) -> FileGroup:
    """Describe the directory as a checkpoint, with the step, metrics and flags that the Trainer recorded."""
    if STATE_FILE not in directory.file_names:
        raise UnreadableFileError(INCOMPLETE_MESSAGE)
    state = read_json(directory, STATE_FILE)
    try:
        step = parse_whole_number(state["global_step"])
        if step is None:
            raise ValueError("global_step is no step")
        logged = {
            key: value
            for entry in state.get("log_history") or ()
            if entry.get("step") == step
            for key, value in entry.items()
            if isinstance(value, int | float) and key != "step"
        }
        metrics = parse_metrics(limit_metrics(logged, None))
        control = (state.get("stateful_callbacks") or {}).get("TrainerControl", {}).get("args", {})
        final = bool(control.get("should_training_stop")) or 0 < state.get("max_steps", 0) <= step
    except (AttributeError, ConfigError, KeyError, TypeError, ValueError) as error:
        raise UnreadableFileError(
            f"{STATE_FILE} is not as the Trainer writes it ({error!r}). Use another copy."
        ) from error
    best = step in (state.get("best_global_step"), _parse_best_step(state))
    return FileGroup(
        name, directory, [], step, None, GroupKind.TRAINER, metrics=metrics, best=best, final=final
    )


def apply_trainer_state(groups: list[FileGroup], directory: Source) -> list[FileGroup]:
    """Give a model that was saved without its optimizer the step and metrics of the state beside it."""
    try:
        saved = build_group(directory.name, directory)
    except UnreadableFileError:
        return groups  # the model is complete without that file
    for group in groups:
        if is_weights_file(group.name):
            group.number, group.metrics = saved.number, saved.metrics
    return groups


def _parse_best_step(state: dict[str, Any]) -> int | None:
    match = re.search(r"checkpoint-(\d{1,18})$", str(state.get("best_model_checkpoint")))
    return int(match[1]) if match else None


def verify_and_hash_files(directory: Source) -> frozenset[int]:
    """Hash each file, without unpickling. Raises `UnreadableFileError` unless the directory is intact."""
    hashes = set()
    for _, parent, name in _iter_verified_files(directory):
        with open_input_file(parent.get_local_path(name)) as file:
            hashes.add(hashlib.file_digest(file, xxhash.xxh3_128).intdigest())
    return frozenset(hashes)


def build_state(group: FileGroup, link_root: Path) -> dict[str, Any]:
    """Return the state to store. Its directories are created under `link_root`, and contain links."""
    directory, best_step = group.source, _parse_best_step(read_json(group.source, STATE_FILE))
    current, best = link_root / "checkpoint", link_root / "best"
    _link_files(_iter_files(directory), current)
    if best_step not in (None, group.number):
        try:
            sibling = directory.open_sibling(f"checkpoint-{best_step}")
            _link_files(_iter_verified_files(sibling, skip="optimizer.pt"), best)
        except (NotFoundError, UnreadableFileError):
            _log.warning(
                "%r names checkpoint-%d as its best, which is gone or not whole. After a resume from it, "
                "load_best_model_at_end cannot load that one.",
                group.name,
                best_step,
            )
            best, best_step = link_root / "none", None
    best.mkdir(exist_ok=True)
    if not _has_entry(directory, _OPTIMIZER_PATTERN):
        _log.warning(
            "%r holds no optimizer state, so a resume from it would reset the optimizer.", group.name
        )
    return {"checkpoint": PerRank(Folder(current)), "best": PerRank(Folder(best)), "best_step": best_step}


def _link_files(files: Iterable[_SourceFile], target: Path) -> None:
    for path, directory, name in files:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        directory.link_file(name, target / path)


def _iter_files(directory: Source, prefix: str = "") -> Iterator[_SourceFile]:
    for name in directory.file_names:
        yield prefix + name, directory, name
    for name in directory.directory_names:
        yield from _iter_files(directory.open_subdirectory(name), f"{prefix}{name}/")


def _iter_verified_files(directory: Source, skip: str = "") -> Iterator[_SourceFile]:
    """Verify and yield one file at a time, since a remote source caches only its latest downloads."""
    if _INCOMPLETE_MARKER_FILE in directory.file_names:
        raise UnreadableFileError(
            f"The Trainer has left {_INCOMPLETE_MARKER_FILE} in this directory. Use an earlier checkpoint."
        )

    def raise_failure(name: str, cause: str) -> None:
        raise UnreadableFileError(f"In {name}: {cause}")

    models = find_groups(directory, [name for name in directory.file_names if "model" in name], raise_failure)
    if not models and not _has_entry(directory, _SHARDED_WEIGHTS_PATTERN):
        raise UnreadableFileError("The directory holds no model. Use a whole copy or an earlier checkpoint.")
    for path, parent, name in _iter_files(directory):
        if path == skip:
            continue
        if formats.has_checkpoint_extension(name) or is_weights_file(name):
            try:
                verify_file(parent.get_local_path(name))
            except UnreadableFileError as error:
                raise_failure(path, str(error))
        yield path, parent, name
