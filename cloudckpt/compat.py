"""The three functions of the usual `utils.py`, for scripts that change only their import and `logdir`.

None of them is collective: in a distributed job any rank may load, and one rank saves.
"""

import logging
import os
import re
from typing import Any

from cloudckpt._api.checkpointer import Checkpointer
from cloudckpt._config.uri import Uri
from cloudckpt._errors import ConfigError, NotFoundError, StorageError
from cloudckpt._format.records import Checkpoint
from cloudckpt._repository.log.catalog import FOREIGN_FILE_PATTERN
from cloudckpt.stores._registry import normalize_uri

__all__ = ["get_last_checkpoint_file_name", "load_checkpoint", "save_checkpoint"]

_log = logging.getLogger("cloudckpt")
# A name holds the run, the checkpoint's id and the backup, so it also works in another process.
_NAME_PATTERN = re.compile(r"(?P<uri>.+?)#(?P<id>[0-9a-f]{16})(?:#(?P<backup>.+))?")
# One writer for each process and run. A new one for each call would reclaim the run from a newer job.
_checkpointers: dict[tuple[int, str], tuple[Checkpointer, str | None]] = {}


def save_checkpoint(
    logdir: Uri, epoch: int, global_step: int, model: Any, optimizer: Any, backup: Uri | None = None
) -> str:
    """Save a checkpoint, and wait for its replication.

    Args:
        logdir: The run's directory or bucket URI.
        epoch: The epoch that has just ended.
        global_step: The number of finished steps.
        model: The model to save.
        optimizer: The optimizer to save, or None.
        backup: A second URI, to which the checkpoint is replicated. A storage failure there is only logged.

    Returns:
        The checkpoint's name, for `load_checkpoint`.

    Raises:
        CheckpointError: The save failed.
    """
    uri = normalize_uri(logdir)
    checkpointer, backup = _get_checkpointer(uri, backup)
    state = {"epoch": epoch, "global_step": global_step, **_build_state(model, optimizer)}
    saved = checkpointer.save(global_step, state, metrics={"epoch": epoch})
    try:
        checkpointer.wait()  # such a script never closes anything, and this may be its last line
    except StorageError as error:
        _log.warning("%s", error)
    return _format_checkpoint_name(uri, saved, backup)


def get_last_checkpoint_file_name(logdir: Uri, backup: Uri | None = None) -> str | None:
    """Find the latest checkpoint of a run.

    Args:
        logdir: The run's directory or bucket URI.
        backup: The URI of the backup, if there is one.

    Returns:
        The checkpoint's name, for `load_checkpoint`, or None if both locations are empty.

    Raises:
        CheckpointError: A store is unreachable, or `logdir` holds only files in an old format.
    """
    latest = _find_latest_checkpoint(logdir, backup)
    return _format_checkpoint_name(logdir, latest, backup) if latest else None


def load_checkpoint(
    name: Uri, model: Any, optimizer: Any, use_gpu: bool = False, remove_module_keys: bool = True
) -> tuple[int, int]:
    """Restore a model and an optimizer in place.

    Args:
        name: A checkpoint's name, or a run's URI for its latest checkpoint.
        model: The model to restore.
        optimizer: The optimizer to restore, or None.
        use_gpu: Ignored, since each tensor is restored on its parameter's device.
        remove_module_keys: Ignored, since a checkpoint loads into a model with or without DataParallel.

    Returns:
        `(epoch + 1, global_step)`, from the saved values.

    Raises:
        NotFoundError: The checkpoint does not exist.
        MismatchError: `model` or `optimizer` does not match the checkpoint.
        ConfigError: `name` is a file in an old format.
    """
    match = _NAME_PATTERN.fullmatch(os.fspath(name)) if isinstance(name, str | os.PathLike) else None
    uri = normalize_uri(match["uri"] if match else name)
    is_file = not match and (os.path.isfile(uri) or FOREIGN_FILE_PATTERN.fullmatch(uri.rpartition("/")[2]))
    if is_file and not os.path.isdir(uri):
        raise ConfigError(
            f"{uri} names a file in an old format. Run `cloudckpt import {uri} NEW_LOGDIR`, "
            "then load get_last_checkpoint_file_name(NEW_LOGDIR)."
        )
    checkpointer, backup = _get_checkpointer(uri, match["backup"] if match else None)
    # Only "latest" falls back to an older checkpoint if this one is corrupted, as a resume should.
    latest = _find_latest_checkpoint(uri, backup) if match else None
    which = match["id"] if match and not (latest and latest.id == match["id"]) else "latest"
    state = _build_state(model, optimizer)
    restored = checkpointer.restore(state, which, only=list(state))
    if restored is None:
        raise NotFoundError(f"{uri} holds no checkpoint. Load what get_last_checkpoint_file_name returns.")
    return int(restored.metrics.get("epoch", -1)) + 1, restored.step


def _build_state(model: Any, optimizer: Any) -> dict[str, Any]:
    return {"model": model} if optimizer is None else {"model": model, "optimizer": optimizer}


def _format_checkpoint_name(logdir: Uri, checkpoint: Checkpoint, backup: Uri | None) -> str:
    name = f"{normalize_uri(logdir)}#{checkpoint.id}"
    return f"{name}#{normalize_uri(backup)}" if backup else name


def _find_latest_checkpoint(logdir: Uri, backup: Uri | None) -> Checkpoint | None:
    """Restore nothing, but fail as a resume would, since old files or an outage are not an empty run."""
    with Checkpointer(logdir, backup=backup or None, distributed=False) as checkpointer:
        return checkpointer.restore({}, only=[])


def _get_checkpointer(uri: str, backup: Uri | None) -> tuple[Checkpointer, str | None]:
    """Return this process's Checkpointer for `uri`, and its backup. `backup=None` keeps the current one."""
    key, backup_uri = (os.getpid(), uri), normalize_uri(backup) if backup else None
    if key in _checkpointers and backup_uri not in (None, _checkpointers[key][1]):
        _checkpointers.pop(key)[0].close()
    if key not in _checkpointers:
        _checkpointers[key] = Checkpointer(uri, backup=backup_uri, distributed=False), backup_uri
    return _checkpointers[key]
