"""A run's checkpoints as the .ckpt files that Lightning reads."""

import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cloudckpt._engine.run_handle import RunHandle
from cloudckpt._errors import StorageError
from cloudckpt._format.records import Summary
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._state.decode import get_top_level_nodes
from cloudckpt._state.restorer import load_tree
from cloudckpt._state.values.traversal import get_children, replace_children
from cloudckpt.integrations._lightning import hyperparameters, layout


def export_checkpoint(reader: CheckpointReader, weights_only: bool) -> dict[str, Any]:
    """For `cloudckpt export`. `weights_only` omits what Lightning's `save_weights_only` does."""
    checkpoint = _read_checkpoint(reader)
    hyperparameters.warn_if_inexact(checkpoint)
    for key in ("optimizer_states", "lr_schedulers", "callbacks") if weights_only else ():
        checkpoint.pop(key, None)
    return checkpoint


def _read_checkpoint(reader: CheckpointReader) -> dict[str, Any]:
    """Return the content of a .ckpt file. As in Lightning's own files, it has rank 0's values."""
    description = f"checkpoint {reader.commit.summary} of {reader.location.uri}"
    keys = layout.get_checkpoint_keys(get_top_level_nodes(reader.manifest.content), description)
    state = load_tree(reader, keys, rank=0)
    checkpoint: dict[str, Any] = _convert_numpy_scalars(layout.to_checkpoint(state, description))
    hyperparameters.make_loadable(checkpoint)
    if not layout.is_imported(state):
        loop = checkpoint["loops"]["fit_loop"]
        epochs, batches = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
        # With `max_steps`, Lightning would count a finished epoch's batches for the next one, and skip it.
        if epochs["started"] == epochs["completed"] and batches["is_last_batch"]:
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
    return checkpoint


def _convert_numpy_scalars(value: Any) -> Any:
    """Lightning loads with `weights_only`, which rejects NumPy scalars."""
    if isinstance(value, np.bool_ | np.number):
        return value.item()
    return replace_children(value, {key: _convert_numpy_scalars(child) for key, child in get_children(value)})


class CkptFileCache:
    """Files for the best and the latest checkpoint. Each is written when its path is first requested."""

    def __init__(self, run: RunHandle) -> None:
        self._run = run
        self._paths: dict[str, Path] = {}

    def _find_summary(self, which: str) -> tuple[Summary | None, str | None]:
        """Return the "best" or the "latest", and the run's `best_metric`."""
        catalog = self._run.catalog
        heads = catalog.read_heads()
        record = catalog.get_latest_record(heads)
        best_metric = record.rules.best_metric if record else None
        if which == "best" and ((best := catalog.find_best(heads)) or best_metric):
            return best, best_metric
        return catalog.find_latest(heads), best_metric  # as for Lightning, also the best without a metric

    def get_best_score(self) -> torch.Tensor | None:
        best, best_metric = self._find_summary("best")
        score = best.metrics.get(best_metric) if best and best_metric else None
        return None if score is None else torch.tensor(float(score))

    def ensure_file(self, which: str, directory: Path) -> str:
        """The file's path, or Lightning's empty string if there is no such checkpoint yet."""
        summary, _ = self._find_summary(which)
        if summary is None:
            return ""
        path = directory.absolute() / f"step={summary.step}-{summary.id}.ckpt"
        if not path.exists():
            # Written outside the read, which would attribute a StorageError to the run's store.
            _write_ckpt_file(path, self._run.read_locally(summary.id, _read_checkpoint))
        outdated, self._paths[which] = self._paths.get(which), path
        if outdated and outdated not in self._paths.values():
            outdated.unlink(missing_ok=True)
        return str(path)


def _write_ckpt_file(path: Path, checkpoint: dict[str, Any]) -> None:
    """Write atomically, since several ranks may write `path` concurrently."""
    temporary = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise StorageError(
            f"Cannot write {path}: {error}. Check the free space and the permissions, or pass another "
            "dirpath= to CloudCheckpoint."
        ) from None
