"""The part of an export that needs no torch: its options, its output format, and the directory format."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cloudckpt._config.uri import get_scheme
from cloudckpt._errors import ConfigError
from cloudckpt._format import nodes
from cloudckpt._format.manifest import ManifestContent, StoredTensor
from cloudckpt._format.outline import OutlinePath, format_key, make_outline_key
from cloudckpt._format.records import Summary
from cloudckpt._repository.log.catalog import Catalog, CheckpointSelector
from cloudckpt._repository.transfer.fallback import read_exact_checkpoint
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._tools.export.file_writer import (
    FileDestination,
    format_name_list,
    stream_to_files,
    write_atomically,
)
from cloudckpt._tools.outline import apply_selection, build_outline
from cloudckpt.stores._registry import normalize_uri

_SUFFIXES = (".pt", ".pth", ".safetensors", ".ckpt")

_log = logging.getLogger("cloudckpt")

type FileTensors = dict[str, tuple[StoredTensor, int]]  # with the mode, by path inside the directory

_TRAINER_KEYS = {"checkpoint", "best", "best_step"}  # what the Transformers callback stores
# The files and directories that the Trainer and Accelerate's save_state write only to resume training.
_TRAINING_STATE_PATTERN = re.compile(
    r"(^|/)((optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|random_states|custom_checkpoint)"
    r"(_\d+)?\.(pt|pth|bin|pkl)|optimizer_\d+|training_args\.bin|trainer_state\.json)(/|\Z)"
)


@dataclass
class CheckpointExporter:
    """Writes a checkpoint to a local file or directory. The name of `output` selects the format.

    The constructor validates the options without reading the run, and raises `ConfigError`.
    """

    output: str
    only: Sequence[str]
    dtype: str | None
    weights_only: bool
    force: bool
    read_lightning: Callable[[CheckpointReader, bool], dict[str, Any]]  # takes `weights_only` too

    def __post_init__(self) -> None:
        self.path, self._is_directory = _resolve_output_path(self.output, self.force)
        self._suffix = None if self._is_directory else self.path.suffix.lower()
        if self._is_directory and self.dtype:
            raise ConfigError("A directory's files are written as they were stored. Leave --dtype out.")
        if self._suffix == ".ckpt" and self.only:
            raise ConfigError(
                "Lightning needs the whole of a .ckpt file. Use --weights-only instead of --only."
            )
        if self.weights_only and not (self._is_directory or self._suffix == ".ckpt"):
            raise ConfigError(
                "--weights-only is for a directory or a .ckpt file. Otherwise, name the model's key with "
                "--only."
            )

    def export_checkpoint(self, catalog: Catalog, selector: CheckpointSelector) -> tuple[Summary, int]:
        """Return the exported checkpoint and the size of the output in bytes."""
        # Report an invalid selector or --only before the slow import of torch.
        read_exact_checkpoint(catalog, selector, lambda r: build_outline(r.manifest.content, self.only))
        return read_exact_checkpoint(catalog, selector, self._write_output)

    def _write_output(self, reader: CheckpointReader) -> tuple[Summary, int]:
        with write_atomically(self.path, self._is_directory) as temporary:
            if self._is_directory:
                _write_directory(reader, temporary, self.only, self.weights_only)
            else:
                self._write_file(reader, temporary)
            files = temporary.rglob("*") if self._is_directory else [temporary]
            return reader.summary, sum(file.stat().st_size for file in files if file.is_file())

    def _write_file(self, reader: CheckpointReader, path: Path) -> None:
        from cloudckpt._tools.export import tensor_files  # it imports torch

        if self._suffix == ".ckpt":
            tensor_files.write_torch_file(self.read_lightning(reader, self.weights_only), path, self.dtype)
        elif self._suffix == ".safetensors":
            tensor_files.write_safetensors(reader, path, self.only, self.dtype)
        else:
            tensor_files.write_pt(reader, path, self.only, self.dtype)


def _resolve_output_path(text: str, force: bool) -> tuple[Path, bool]:
    """Return the output path, and whether it is a directory."""
    uri = normalize_uri(text)
    path = Path(uri)
    is_directory = text.endswith("/") or path.is_dir()
    if get_scheme(uri) != "file" or not (is_directory or path.suffix.lower() in _SUFFIXES):
        raise ConfigError(
            f"Cannot export to {uri}. Name a local file that ends in {', '.join(_SUFFIXES)}, or a local "
            "directory with a / at its end."
        )
    if not path.parent.is_dir():
        raise ConfigError(f"There is no directory {path.parent}. Create it first.")
    if path.is_dir():
        if not force and any(path.iterdir()):
            raise ConfigError(
                f"{path} is not empty. Choose another directory, or pass --force to write into it."
            )
    elif os.path.lexists(path):
        if is_directory:
            raise ConfigError(f"{path} is not a directory. Choose another name.")
        if not force:
            raise ConfigError(f"{path} exists. Choose another name, or pass --force to replace it.")
    return path, is_directory


def _write_directory(reader: CheckpointReader, path: Path, only: Sequence[str], weights_only: bool) -> None:
    """Write the files of the `Folder` values. It reads the raw tree, since decoding imports torch."""
    content, summary = reader.manifest.content, reader.commit.summary
    with nodes.raise_as_corruption():
        state = {format_key(key): node for key, node in content.tree["dict"]}
        # An import may have added a final model. If the checkpoint is the best, it is stored only once.
        is_trainer = state.keys() >= _TRAINER_KEYS
        if is_trainer and (not only or (set(only) == {"best"} and state["best_step"] == summary.step)):
            only = ["checkpoint"]
        files = _collect_files(apply_selection([content], only)[0])
    if weights_only:
        files = {name: data for name, data in files.items() if not _TRAINING_STATE_PATTERN.search(name)}
    if not files:
        raise ConfigError(
            f"Checkpoint {summary} has no directory with {'weights' if weights_only else 'files'} under "
            f"{format_name_list(only or list(state)) or 'any key'}. `cloudckpt show` lists what it has. "
            "Tensors go to a .pt or .safetensors file."
        )
    for name, (_, mode) in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).touch(mode | 0o600, exist_ok=False)  # names may collide if case is ignored
    stream_to_files(reader, [FileDestination(data, path / name) for name, (data, _) in files.items()])


def _collect_files(content: ManifestContent) -> FileTensors:
    """Return the files of the `Folder` in `content`. If there are several, each becomes a subdirectory."""
    folders: dict[OutlinePath, dict[int, FileTensors]] = {}
    skipped_keys = []
    for key, value in nodes.parse_node(content.tree).get_items() or ():
        found = list(_iter_folders(content, value, (make_outline_key(key),)))
        for path, rank, node in found:
            saved = node.parse_content(content.tensors)
            folders.setdefault(path, {})[rank] = {
                file: (content.tensors[name], _get_effective_mode(saved.modes, file))
                for file, name in saved.files.items()
            }
        if not found:
            skipped_keys.append(format_key(key))
    if folders and skipped_keys:
        _log.warning("Only directories are written, which leaves out %s.", format_name_list(skipped_keys))
    if len(folders) == 1:
        return _merge_rank_files(*folders.values())
    # A key may contain any text, and must not escape the output directory.
    dotted_paths = (".".join(key.text for key in path) or "value" for path in folders)
    names = [re.sub(r"^\.", "%2E", quote(text, safe=" ")) for text in dotted_paths]
    if len(set(names)) != len(names):
        raise ConfigError("Two directories would get the same name. Choose one with --only.")
    return _prefix_file_paths(dict(zip(names, map(_merge_rank_files, folders.values()), strict=True)))


def _get_effective_mode(modes: dict[str, int], file: str) -> int:
    """Return the file's mode, without the group or the others if they could not enter its directories."""
    mode = modes.get(file, 0o666)
    for parent in Path(file).parents:
        denied_bits = ~modes.get(str(parent), 0o777) & 0o011
        mode &= ~(denied_bits * 0o7)
    return mode


def _iter_folders(
    content: ManifestContent, raw: nodes.RawNode, path: OutlinePath, rank: int | None = None
) -> Iterator[tuple[OutlinePath, int, nodes.FolderNode]]:
    """Yield each `Folder` below `raw` with its path and rank. `rank` is None outside a per-rank value."""
    match node := nodes.parse_node(raw):
        case nodes.FolderNode():
            yield path, rank or 0, node
        case nodes.PerRankNode(index=index) if rank is None:
            for owner, rank_state in enumerate(content.ranks):
                yield from _iter_folders(content, rank_state.values[index], path, owner)
        case nodes.ObjectNode(state=child) | nodes.RecordNode(data=child) if node.get_items() is None:
            yield from _iter_folders(content, child, path, rank)
        case _:
            for key, child in node.get_items() or ():
                if type(child) not in nodes.JSON_SCALAR_TYPES:
                    yield from _iter_folders(content, child, (*path, make_outline_key(key)), rank)


def _merge_rank_files(ranks: dict[int, FileTensors]) -> FileTensors:
    """Merge the files of all ranks. If ranks disagree on a file, each rank gets a subdirectory."""
    merged = {name: data for files in ranks.values() for name, data in files.items()}
    if all(merged[name][0] == data for files in ranks.values() for name, (data, _) in files.items()):
        return merged
    return _prefix_file_paths({f"rank-{rank}": files for rank, files in ranks.items()})


def _prefix_file_paths(directories: dict[str, FileTensors]) -> FileTensors:
    return {f"{prefix}/{name}": data for prefix, files in directories.items() for name, data in files.items()}
