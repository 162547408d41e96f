"""Measure free host memory, and allocate buffers that return to the system once they are unreferenced.

torch's pinned-memory allocator is unsuitable: it rounds each size up to a power of two, and caches freed
blocks.
"""

import ctypes
import logging
import mmap
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from cloudckpt._config.uri import get_scheme

_log = logging.getLogger("cloudckpt")

_HOST_REGISTER_PORTABLE = 1  # cudaHostRegisterPortable
_MAX_FREE_MEMORY_FRACTION = 0.8
_CGROUPS = [  # root, limit file, usage file, key of the reclaimable bytes in memory.stat
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
_BLOCK_BYTES = 64 << 20
_RESERVED_BYTES_PER_RANK = 1 << 30  # for staging buffers, requests and other concurrent allocations
_MEMORY_FILESYSTEMS = "tmpfs", "ramfs", "rootfs"


def get_free_memory() -> int:
    """Return the bytes of available memory, within the cgroup limits of the container or Slurm job."""
    free = [psutil.virtual_memory().available]
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = [Path(line.split(":", 2)[2]) for line in lines if line.split(":")[1] in ("", "memory")]
    for root, limit, used, reclaimable in _CGROUPS:
        for directory in {Path(f"{root}/{group}") for path in groups for group in (path, *path.parents)}:
            with suppress(OSError, ValueError):  # no such group, or no limit on it
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                headroom = int((directory / limit).read_text()) - int((directory / used).read_text())
                free.append(headroom + int(statistics.get(reclaimable, 0)))
    return int(min(free))


def fits_in_memory(size: int, local_rank_count: int) -> bool:
    """Whether each of this machine's ranks can allocate `size` more bytes."""
    return size * local_rank_count <= _MAX_FREE_MEMORY_FRACTION * get_free_memory()


class HostBuffer(mmap.mmap):
    """An anonymous memory mapping, optionally pinned. Create it with `allocate`. Every view keeps it alive.

    The mapping is shared: a private one would incur copy-on-write after each fork of a loader's worker.
    """

    pid: int
    _registration: tuple[torch.device, int] | None = None  # the device and address of the pinning
    # A class attribute, because the interpreter clears this module's globals before it frees the last buffer.
    _is_finalizing = staticmethod(sys.is_finalizing)

    @classmethod
    def allocate(cls, size: int, pin_for: torch.device | None) -> "HostBuffer":
        buffer = cls(-1, size)
        buffer.pid = os.getpid()
        if pin_for:
            buffer._pin_memory(pin_for)
        return buffer

    def _pin_memory(self, device: torch.device) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        with torch.cuda.device(device):
            code = int(torch.cuda.cudart().cudaHostRegister(address, len(self), _HOST_REGISTER_PORTABLE))
        if not code:
            self._registration = device, address
            return
        _clear_cuda_error(device)
        _log.warning(
            "Cannot pin %.0f MB for a snapshot (CUDA error %d), so saves copy from the GPU more slowly. "
            "Free some host memory, or raise the limit on locked memory.",
            *(len(self) / 1e6, code),
        )

    def __del__(self) -> None:
        if self._is_finalizing() or vars(self).get("pid") != os.getpid():
            return
        if self._registration:
            device, address = self._registration
            with torch.cuda.device(device):
                if int(torch.cuda.cudart().cudaHostUnregister(address)):
                    _clear_cuda_error(device)
        if sys.platform == "linux":
            with suppress(OSError):  # unsupported in some sandboxes
                self.madvise(mmap.MADV_REMOVE)  # otherwise forked workers would retain the pages


def _clear_cuda_error(device: torch.device) -> None:
    """CUDA reports a failed call again at this thread's next kernel launch, which must not be training's."""
    with suppress(RuntimeError):
        torch.ones(1, device=device)


class SpareMemory:
    """Optional memory for one save: an idle snapshot's buffers, then new blocks while enough stays free.

    Free memory is measured again for each block, since a preemption signal makes every job on the machine
    save at once. New blocks are not pinned, which would take longer than a second copy from the device.
    """

    def __init__(self, idle_buffers: list[memoryview], uri: str, local_rank_count: int) -> None:
        self._free_views, self._uri, self._local_rank_count = idle_buffers, uri, local_rank_count
        self._blocks: list[mmap.mmap] = []
        self._reserved_bytes = 0
        self._is_exhausted = False
        self._lock = threading.Lock()

    def allocate(self, length: int) -> memoryview | None:
        with self._lock:
            if all(len(view) < length for view in self._free_views) and not self._is_exhausted:
                self._is_exhausted = not self._add_block()
            for index, view in enumerate(self._free_views):
                if len(view) >= length:
                    self._free_views[index] = view[length:]
                    return view[:length]
            return None

    def close(self) -> None:
        """Release the new blocks immediately. An error's traceback may reference them for a long time."""
        for block in self._blocks:
            with suppress(OSError):  # the process has locked its memory
                block.madvise(mmap.MADV_DONTNEED)
        self._blocks, self._free_views = [], []

    def _add_block(self) -> bool:
        free = get_free_memory()
        if not self._blocks:
            if _is_on_memory_filesystem(self._uri):
                return False  # the checkpoint itself needs the memory
            headroom = int(free * (1 - _MAX_FREE_MEMORY_FRACTION))
            self._reserved_bytes = max(headroom, _RESERVED_BYTES_PER_RANK * self._local_rank_count)
        if free - _BLOCK_BYTES * self._local_rank_count < self._reserved_bytes:
            return False
        try:
            # The outer mapping verifies that an address space limit leaves enough for the upload.
            with mmap.mmap(-1, _RESERVED_BYTES_PER_RANK, mmap.MAP_PRIVATE):
                block = mmap.mmap(-1, _BLOCK_BYTES, mmap.MAP_PRIVATE)
        except OSError as error:
            _log.info("No memory for a copy of the state: %s", error)
            return False
        if sys.platform == "linux":
            with suppress(OSError):  # the kernel may lack huge pages
                block.madvise(mmap.MADV_HUGEPAGE)  # small-page faults would cost five times the copy
        self._blocks.append(block)
        self._free_views = [memoryview(block)]
        return True


def _is_on_memory_filesystem(uri: str) -> bool:
    if get_scheme(uri) != "file":
        return False
    directory = Path(uri).resolve()
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    filesystem = next((types[path] for path in (directory, *directory.parents) if path in types), None)
    return filesystem in _MEMORY_FILESYSTEMS
