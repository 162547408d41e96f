"""Copy a captured state to host buffers, immediately or deferred, so that training can continue."""

import logging
import math
import mmap
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch

from cloudckpt._device.host_memory import HostBuffer, fits_in_memory
from cloudckpt._device.memory import DirectViewFactory, synchronize_devices, view_as_integers
from cloudckpt._device.staging import device_copy_context
from cloudckpt._device.torch_compat import get_version_counter
from cloudckpt._errors import MismatchError
from cloudckpt._state.encode import CapturedState
from cloudckpt._state.files import OpenFile
from cloudckpt._state.values.collector import CapturedTensor

_log = logging.getLogger("cloudckpt")

type CopySource = tuple[CapturedTensor, torch.Tensor | memoryview]  # with its original data
type DeferredSource = tuple[CapturedTensor, torch.Tensor]
type CopyTask = tuple[torch.Tensor | memoryview, memoryview]  # source and destination

ALIGNMENT = 64
_DIRECT_COPY_BYTES = 256 << 10  # below this size, memcpy is faster than torch's multithreaded copy
_GROWTH_FACTOR = 1.02  # a state that grows a little does not need a new buffer at each save
_MAX_OVERSIZE_FACTOR = 1.05


def plan_copies(sources: Iterable[CopySource], memory: memoryview) -> Iterator[CopyTask]:
    """Point each captured tensor at an aligned slice of `memory`, and yield the copy that fills it."""
    end = 0
    # In descending order of alignment, each tensor is aligned with no gap before it.
    for captured, data in sorted(sources, key=lambda source: -math.gcd(source[1].nbytes, ALIGNMENT)):
        captured.data = memory[end : (end := end + data.nbytes)]
        yield data, captured.data


def run_copies(copies: Iterable[CopyTask]) -> None:
    """Block until every copy is complete. The kernels that write their sources must have finished."""
    by_device: defaultdict[torch.device, list[tuple[torch.Tensor, memoryview]]] = defaultdict(list)
    views = DirectViewFactory()
    for source, destination in copies:
        if isinstance(source, memoryview):
            destination[:] = source
        elif len(destination) < _DIRECT_COPY_BYTES and (view := views.get_view(source)) is not None:
            destination[:] = view
        else:
            by_device[source.device].append((source, destination))
    for device, group in by_device.items():
        with device_copy_context(device):
            for tensor, destination in group:
                bits = view_as_integers(tensor)
                host_tensor = torch.frombuffer(destination, dtype=bits.dtype).view(bits.shape)
                host_tensor.copy_(bits, non_blocking=bits.is_cuda)


class ConcurrentWriteError(MismatchError):
    """A tensor may have been modified before its deferred copy completed."""


class DeferredCopy:
    """The copies of one snapshot that the save thread plans and runs. `select_tensors` chooses them."""

    def __init__(self, select_tensors: Callable[[CapturedState], set[str]]) -> None:
        self.select_tensors = select_tensors
        self._groups: list[tuple[list[DeferredSource], list[int], memoryview]] = []
        self._finished = threading.Event()
        self._pid = os.getpid()
        self._wait_started_at: float | None = None
        self._finished_at = 0.0
        self._wait_interrupted = False

    def add_sources(self, sources: list[DeferredSource], memory: memoryview) -> None:
        # A detached tensor keeps its memory, even if the parameter is moved or its `data` is replaced.
        sources = [(captured, tensor.detach()) for captured, tensor in sources]
        self._groups.append((sources, [get_version_counter(tensor) for _, tensor in sources], memory))

    def run(self) -> None:
        try:
            run_copies(copy for sources, _, memory in self._groups for copy in plan_copies(sources, memory))
            # Not every write increments the version counter, so this check is best-effort.
            for sources, versions, _ in self._groups:
                for (captured, tensor), version in zip(sources, versions, strict=True):
                    if self._wait_interrupted or get_version_counter(tensor) != version:
                        raise ConcurrentWriteError(
                            f"The tensor {captured.name!r} was written while a save was copying it. With "
                            "overlap=True, only an optimizer's step() may write its parameters and state. "
                            "Turn overlap off."
                        )
        finally:
            self._groups, self._finished_at = [], time.monotonic()
            self._finished.set()

    def wait(self) -> float:
        """Block until `run` has returned or raised, and return the seconds waited."""
        if self._finished.is_set() or not self._groups or self._pid != os.getpid():
            return 0.0
        started_at = time.monotonic()
        self._wait_started_at = self._wait_started_at or started_at
        try:
            self._finished.wait()
        except BaseException:
            self._wait_interrupted = True  # an interrupt, after which the caller may write anything
            raise
        return time.monotonic() - started_at

    @property
    def stall_seconds(self) -> float:
        """How long training waited for the copy. Valid after `run` has finished."""
        return max(0.0, self._finished_at - self._wait_started_at) if self._wait_started_at else 0.0


class SnapshotPool:
    """Takes snapshots, and reuses their memory: a pinned buffer for GPU tensors, and one for the rest."""

    def __init__(self) -> None:
        self._buffers: dict[bool, HostBuffer] = {}  # keyed by whether it is pinned for a GPU
        self._last_thread: tuple[int, int] | None = None  # the process and thread that took the last snapshot

    def get_idle_buffers(self) -> list[memoryview]:
        """Return the last snapshot's memory, for a blocking save that ends before the next snapshot."""
        # DCP saves from a thread of its own, while training may take the next snapshot.
        is_idle = self._last_thread == (os.getpid(), threading.get_ident())
        return [memoryview(buffer) for buffer in self._buffers.values()] if is_idle else []

    def take_snapshot(
        self, capture: CapturedState, local_rank_count: int, *, deferred_copy: DeferredCopy | None = None
    ) -> bool:
        """Point the capture's tensors at copies. Returns False, and changes none, if they would not fit.

        The tensors that `deferred_copy` selects refer to the user's memory until it has run.
        """
        self._last_thread = os.getpid(), threading.get_ident()
        deferred_names = deferred_copy.select_tensors(capture) if deferred_copy else set()
        immediate: dict[bool, list[CopySource]] = {False: [], True: []}
        deferred: dict[bool, list[DeferredSource]] = {False: [], True: []}
        sizes = {False: 0, True: 0}
        gpus: set[torch.device] = set()
        for captured in capture.tensors:
            if isinstance(data := captured.data, torch.Tensor) and (size := data.nbytes):
                if on_gpu := data.is_cuda:
                    gpus.add(data.device)
                (deferred if captured.name in deferred_names else immediate)[on_gpu].append((captured, data))
                sizes[on_gpu] += size
            elif isinstance(data, memoryview) and data.nbytes:
                immediate[False].append((captured, data))
                sizes[False] += data.nbytes
        sizes = {on_gpu: size + (ALIGNMENT if deferred[on_gpu] else 0) for on_gpu, size in sizes.items()}
        if not self._reserve_buffers(sizes, next(iter(gpus), None), local_rank_count):
            return False

        copies: list[CopyTask] = []
        for on_gpu, buffer in self._buffers.items():
            memory = memoryview(buffer)
            copies += plan_copies(immediate[on_gpu], memory)
            if deferred_copy and deferred[on_gpu]:
                used = sum(data.nbytes for _, data in immediate[on_gpu])
                deferred_copy.add_sources(deferred[on_gpu], memory[used + -used % ALIGNMENT :])
        synchronize_devices(gpus)
        run_copies(copies)
        # Only a file that is held open can still change. The others were copied when they were captured.
        capture.may_change = any(type(captured.data) is OpenFile for captured in capture.tensors)
        return True

    def _reserve_buffers(self, sizes: dict[bool, int], gpu: torch.device | None, rank_count: int) -> bool:
        self._buffers = {key: old for key, old in self._buffers.items() if _can_reuse(old, sizes[key])}
        missing = [on_gpu for on_gpu, size in sizes.items() if size and on_gpu not in self._buffers]
        new_sizes = {on_gpu: int(sizes[on_gpu] * _GROWTH_FACTOR) for on_gpu in missing}
        if new_sizes and not fits_in_memory(sum(new_sizes.values()), rank_count):
            return False
        try:
            for on_gpu, size in new_sizes.items():
                self._buffers[on_gpu] = HostBuffer.allocate(size, gpu if on_gpu else None)
        except OSError as error:
            _log.info("No memory for a snapshot: %s", error)
            return False
        return True


def _can_reuse(buffer: HostBuffer, size: int) -> bool:
    """Whether `buffer` fits `size` closely, and is not a parent's, to which a forked child must not write."""
    max_size = max(size * _MAX_OVERSIZE_FACTOR, mmap.PAGESIZE)
    return buffer.pid == os.getpid() and size <= len(buffer) <= max_size
