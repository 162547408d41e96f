"""PyTorch training checkpoints in a directory, S3 or GCS."""

import importlib
from typing import TYPE_CHECKING, Any

from cloudckpt._api.functions import annotate, checkpoints, load, remove, runs, tag, untag, watch
from cloudckpt._config.tuning import Tuning
from cloudckpt._engine.monitoring import Event
from cloudckpt._errors import (
    CheckpointError,
    ConfigError,
    CorruptionError,
    FencedError,
    MismatchError,
    NotFoundError,
    Preempted,
    StorageError,
    UnsupportedValueError,
)
from cloudckpt._format.records import Checkpoint
from cloudckpt._repository.log.discovery import Run
from cloudckpt._repository.log.status import LaunchStatus, RunStatus, status
from cloudckpt._state.markers import Folder, PerRank
from cloudckpt._state.registration import register
from cloudckpt._training.preemption.main_thread import enable_main_thread_calls as _enable_main_thread_calls
from cloudckpt._training.preemption.worker_signals import install_worker_hooks as _install_worker_hooks

if TYPE_CHECKING:
    from cloudckpt._api.checkpointer import Checkpointer
    from cloudckpt._training.data.batches import Batches
    from cloudckpt._training.loop import Preemption

__all__ = [
    "Batches",
    "Checkpoint",
    "CheckpointError",
    "Checkpointer",
    "ConfigError",
    "CorruptionError",
    "Event",
    "FencedError",
    "Folder",
    "LaunchStatus",
    "MismatchError",
    "NotFoundError",
    "PerRank",
    "Preempted",
    "Preemption",
    "Run",
    "RunStatus",
    "StorageError",
    "Tuning",
    "UnsupportedValueError",
    "annotate",
    "checkpoints",
    "load",
    "register",
    "remove",
    "runs",
    "status",
    "tag",
    "untag",
    "watch",
]

_install_worker_hooks()
_enable_main_thread_calls()

# These import torch, which takes seconds and which most CLI commands do not need.
_LAZY = {
    "Batches": "_training.data.batches",
    "Checkpointer": "_api.checkpointer",
    "Preemption": "_training.loop",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'cloudckpt' has no attribute {name!r}")
        return getattr(importlib.import_module(f"cloudckpt.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
