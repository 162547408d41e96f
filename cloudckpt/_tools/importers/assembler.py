"""Assembles the files of one checkpoint into a state that `restore({"model": m, "optimizer": o})` loads."""

import logging
import re
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cloudckpt._errors import NotFoundError
from cloudckpt._tools.importers import dcp
from cloudckpt._tools.importers.converter import (
    UNMAPPED_KEY,
    UnmappedTensors,
    hash_tensors,
    iter_tensors,
    join_key_path,
    parse_whole_number,
    prefix_paths,
)
from cloudckpt._tools.importers.file_groups import FailureCallback, FileGroup, GroupKind, prefix_failures
from cloudckpt._tools.importers.file_reader import FileContents, collect_garbage_if_large, read_file
from cloudckpt._tools.importers.formats import FileFormat, NotACheckpointError, UnreadableFileError

_log = logging.getLogger("cloudckpt")
_MAX_LOGGED_NOTES = 10
_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "model")
_OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_state", "optimState")
_WRAPPER_PREFIX = re.compile(r"(module|_orig_mod)\.")


@dataclass(frozen=True)
class StateAssembler:
    """Builds the state of a `FileGroup`. With `warn`, it logs the values that were converted or dropped."""

    trust_pickle: bool
    report: FailureCallback
    warn: bool

    def build_state(self, group: FileGroup) -> dict[str, Any]:
        """Return the group's state without its attachments. Raises `UnreadableFileError`."""
        state, unmapped = self._read_group_state(group)
        if next(iter_tensors(state), None) is None and group.kind is GroupKind.FILES:
            if unmapped:
                raise UnreadableFileError(
                    f"The file's only tensors, such as {next(iter(unmapped))}, are no weights or state of "
                    "any object. Save a state dict instead."
                )
            raise NotACheckpointError(
                "The file holds no tensors, so it is no checkpoint. Check that it is the file you meant."
            )
        if group.optimizer_file:
            try:
                contents = self._read_group_file(group, group.optimizer_file)
                _insert_preserving_old(state, "optimizer", contents.tree)
                unmapped |= prefix_paths("optimizer", contents.unmapped)
            except UnreadableFileError as error:
                self.report(group.optimizer_file, f"{error} {group.name} is imported without it.")
                group.optimizer_file = None
        if unmapped:
            _insert_preserving_old(state, UNMAPPED_KEY, unmapped)
        return group.extra_state | state

    def add_attachments(self, group: FileGroup, state: dict[str, Any]) -> None:
        for key, attachment in group.attachments.items():
            try:
                attached, unmapped = self._read_group_state(attachment)
            except UnreadableFileError as error:
                if attachment.must_be_checkpoint or not isinstance(error, NotACheckpointError):
                    self.report(attachment.name, f"{error} {group.name} is imported without it.")
                continue
            if unmapped:
                _insert_preserving_old(attached, UNMAPPED_KEY, unmapped)
            is_bare_model = attached.keys() - {"metadata"} == {"model"}
            _insert_preserving_old(state, key, attached["model"] if is_bare_model else attached)

    def _read_group_state(self, group: FileGroup) -> tuple[dict[str, Any], UnmappedTensors]:
        if group.kind is GroupKind.DCP:
            report = prefix_failures(group.name, self.report)
            contents = dcp.read_checkpoint(group.source, self.trust_pickle, report)
            self._log_notes(group.name, contents)
            return contents.tree, contents.unmapped  # no key is renamed: dcp.load asks for each by name
        first, *rest = (self._read_group_file(group, name) for name in group.model_files)
        for name, shard in zip(group.model_files[1:], rest, strict=True):
            _merge_shard(first.tree, shard.tree, name)
            first.unmapped.update(prefix_paths(name, shard.unmapped))
        return normalize_state(first.tree, first.format), first.unmapped

    def _read_group_file(self, group: FileGroup, name: str) -> FileContents:
        try:
            path = group.source.get_local_path(name)
        except NotFoundError:
            if name in group.source.file_names and not group.source.is_directory:
                raise
            raise UnreadableFileError(
                f"{name} is missing from the directory. Put it back beside the file that names it."
            ) from None
        collect_garbage_if_large(path.stat().st_size)
        contents = read_file(path, trust_pickle=self.trust_pickle)
        self._log_notes(name, contents)
        return contents

    def _log_notes(self, name: str, contents: FileContents) -> None:
        notes = [*contents.notes, *(f"{p} kept as an array under {UNMAPPED_KEY}" for p in contents.unmapped)]
        if self.warn and notes:
            if len(notes) > _MAX_LOGGED_NOTES:
                notes[_MAX_LOGGED_NOTES:] = [f"{len(notes) - _MAX_LOGGED_NOTES} more"]
            _log.warning("In %s: %s.", name, "; ".join(notes))


def _merge_shard(tree: Any, shard: Any, name: str, path: str = "") -> None:
    """Merge a shard's entries into `tree`. If both have a plain value under one key, the first is kept."""
    if isinstance(tree, dict) and isinstance(shard, dict):
        for key, value in shard.items():
            if tree.setdefault(key, value) is not value:
                _merge_shard(tree[key], value, name, join_key_path(path, key))
    elif not hash_tensors(shard) <= hash_tensors(tree):
        raise UnreadableFileError(
            f"{name} and an earlier shard hold different tensors as {path or 'their top value'}. Join the "
            "shards with the tool that wrote them."
        )


def normalize_state(tree: Any, file_format: FileFormat) -> dict[str, Any]:
    if _is_state_dict(tree, scalars=True):
        tree = {"model": tree}
    elif not isinstance(tree, dict):
        tree = {"value": tree}
    state = {str(key): value for key, value in tree.items()}
    if len(state) < len(tree):
        state = {"value": tree}  # two keys, such as 1 and "1", would collide as text
    optimizers = state.get("optimizer_states")  # Lightning's
    if isinstance(optimizers, list) and len(optimizers) == 1 and "optimizer" not in state:
        state["optimizer"] = state.pop("optimizer_states")[0]
    _normalize_key(state, _MODEL_KEYS, "model")
    _normalize_key(state, _OPTIMIZER_KEYS, "optimizer")
    if "pytorch-lightning_version" in state and isinstance(weights := state.get("model"), dict):
        names = dict(zip(_strip_wrapper_prefixes(weights), weights, strict=False))
        if wrapped := {bare: name for bare, name in names.items() if bare != name}:
            state["lightning_names"] = wrapped  # Lightning loads weights only under their full names
    for key, value in state.items():
        if key == "model" or _is_state_dict(value):
            state[key] = _strip_wrapper_prefixes(value)
            if file_format not in (FileFormat.ZIP, FileFormat.SAFETENSORS) and _is_state_dict(value):
                _add_batch_norm_counters(state[key])
        elif isinstance(value, dict) and value.keys() >= {"state", "param_groups"}:
            state[key] = _renumber_parameters(value)
        elif all(tensor.ndim == 0 for tensor in iter_tensors(value)):
            state[key] = _convert_scalar_tensors(value)
    is_torch7 = file_format in (FileFormat.TORCH7, FileFormat.TORCH7_ASCII)
    if is_torch7 and parse_whole_number(state.get("epoch")) is not None:
        state["epoch"] = int(state["epoch"])
    return state


def _is_state_dict(value: Any, *, scalars: bool = False) -> bool:
    """Whether `value` maps names to tensors, ignoring extra state. If all are 0-d, only with `scalars`."""
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        return False
    items = [item for key, item in value.items() if not key.endswith("_extra_state")]
    are_tensors = all(isinstance(item, torch.Tensor) for item in items)
    return are_tensors and any(scalars or item.ndim for item in items)


def _insert_preserving_old(state: dict[str, Any], name: str, value: Any) -> None:
    """Set a key, and move its previous value to old_KEY. Some scripts store the architecture in "model"."""
    unused_key = name
    while unused_key in state:
        unused_key = f"old_{unused_key}"
    if unused_key != name:
        state[unused_key] = state[name]
    state[name] = value


def _normalize_key(state: dict[str, Any], aliases: tuple[str, ...], name: str) -> None:
    alias = next((key for key in aliases if isinstance(state.get(key), dict)), name)
    if alias != name:
        _insert_preserving_old(state, name, state.pop(alias))


def _strip_wrapper_prefixes(weights: Any) -> Any:
    """Remove the prefix that DataParallel, DDP or torch.compile adds to every key."""
    while isinstance(weights, dict) and weights and all(_WRAPPER_PREFIX.match(str(key)) for key in weights):
        weights = OrderedDict((key.partition(".")[2], value) for key, value in weights.items())
    if isinstance(weights, dict) and any("._orig_mod." in str(key) for key in weights):
        return OrderedDict((str(key).replace("._orig_mod.", "."), value) for key, value in weights.items())
    return weights


def _add_batch_norm_counters(weights: dict[str, Any]) -> None:
    """Batch norm has had a counter since PyTorch 0.4.1, and starts it at 0 when it loads older weights."""
    if not any(key.endswith("num_batches_tracked") for key in weights):
        for key in [key for key in weights if key.rpartition(".")[2] == "running_var"]:
            weights[key.removesuffix("running_var") + "num_batches_tracked"] = torch.tensor(0)


def _renumber_parameters(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Number an optimizer's parameters by their position in the groups. Before 2020 torch used addresses."""
    try:
        groups = optimizer["param_groups"]
        addresses = dict.fromkeys(address for group in groups for address in group["params"])
        position = {address: index for index, address in enumerate(addresses) if isinstance(address, int)}
        return optimizer | {
            "state": {position[address]: item for address, item in optimizer["state"].items()},
            "param_groups": [group | {"params": [position[p] for p in group["params"]]} for group in groups],
        }
    except (AttributeError, KeyError, TypeError):
        return optimizer  # not torch.optim's layout, so it stays as it is


def _convert_scalar_tensors(value: Any) -> Any:
    """Convert metrics to numbers, or `restore` would need a target tensor for each. Weights stay tensors."""
    if isinstance(value, torch.nn.Parameter) or hasattr(value, "_metadata"):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.item()
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _convert_scalar_tensors(item)) for key, item in value.items())
    return type(value)(map(_convert_scalar_tensors, value)) if type(value) in (list, tuple) else value
