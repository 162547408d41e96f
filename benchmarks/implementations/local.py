"""The peers on a local disk, all with fsync."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from benchmarks.backends import Address
from benchmarks.implementations.base import Implementation, TorchSave
from benchmarks.states import State, flatten_tensors, get_state_dicts


@contextmanager
def _sync_on_exit(address: Address) -> Iterator[str]:
    """Yield a path for a file or a directory. On exit, fsync it, its contents and its parent."""
    path = Path(address.uri)
    path.parent.mkdir(parents=True, exist_ok=True)
    yield address.uri
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(_fsync, [*path.rglob("*"), path, path.parent]))


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _copy_into_state(state: State, saved: dict[str, torch.Tensor]) -> None:
    # An optimizer's load_state_dict would keep the mapped tensors, and so read nothing yet.
    for path, tensor in flatten_tensors(get_state_dicts(state)):
        tensor.copy_(saved[path])


class TorchFile(TorchSave):
    def open_writer(self, address: Address) -> Any:
        return _sync_on_exit(address)

    @contextmanager
    def open_reader(self, address: Address) -> Iterator[str]:
        yield address.uri


class TorchMmap(TorchFile):
    def restore(self, step: int, state: State) -> None:
        saved = torch.load((self.address / step).uri, weights_only=True, mmap=True, map_location="cpu")
        _copy_into_state(state, dict(flatten_tensors(saved)))


class Safetensors(Implementation):
    def save(self, step: int, state: State) -> None:
        from safetensors.torch import save_file

        tree = get_state_dicts(state)
        with _sync_on_exit(self.address / step) as path:
            save_file(
                dict(flatten_tensors(tree)), path, {"groups": json.dumps(tree["optimizer"]["param_groups"])}
            )

    def restore(self, step: int, state: State) -> None:
        from safetensors.torch import load_file

        _copy_into_state(state, load_file((self.address / step).uri))


class DcpDirectory(Implementation):
    threads = 8

    def save(self, step: int, state: State) -> None:
        with _sync_on_exit(self.address / step) as path:
            writer = FileSystemWriter(path, sync_files=True, thread_count=self.threads)
            save(state, storage_writer=writer, no_dist=True)

    def restore(self, step: int, state: State) -> None:
        load(state, storage_reader=FileSystemReader((self.address / step).uri), no_dist=True)


class TorchSnapshot(Implementation):
    environment = "torchsnapshot"

    @cached_property
    def _snapshot_class(self) -> Any:
        # TorchSnapshot 0.1 decorates three copy functions with torch.jit.script, which torch 2.16 lacks.
        with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
            from torchsnapshot import Snapshot  # type: ignore[import-not-found]
        return Snapshot

    def save(self, step: int, state: State) -> None:
        with _sync_on_exit(self.address / step) as path:
            self._snapshot_class.take(path, state)

    def restore(self, step: int, state: State) -> None:
        self._snapshot_class((self.address / step).uri).restore(state)


class Orbax(Implementation):
    """Orbax targets JAX. It saves NumPy views of the tensors, and restores new arrays to copy in."""

    environment = "orbax"

    @cached_property
    def _checkpointer(self) -> Any:
        # JAX looks for no accelerator and queries no metadata service, and Orbax serves no metrics.
        os.environ.update(
            JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", ENABLE_ORBAX_PROMETHEUS_TELEMETRY="false"
        )
        import orbax.checkpoint as ocp  # type: ignore[import-not-found]

        # Its default zstd compression would add time, and no other implementation compresses.
        return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))

    def save(self, step: int, state: State) -> None:
        arrays = {
            _escape_path(path): tensor.cpu().numpy()
            for path, tensor in flatten_tensors(get_state_dicts(state))
        }
        with _sync_on_exit(self.address / step) as path:
            self._checkpointer.save(path, arrays)

    def restore(self, step: int, state: State) -> None:
        arrays = self._checkpointer.restore((self.address / step).uri)
        for path, tensor in flatten_tensors(get_state_dicts(state)):
            tensor.copy_(torch.as_tensor(arrays[_escape_path(path)]))


def _escape_path(path: str) -> str:
    return path.replace("/", "_")
