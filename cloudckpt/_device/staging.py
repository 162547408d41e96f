"""Copy the bytes of device tensors and non-contiguous tensors through a pool of staging buffers.

The pool has one buffer per transfer thread. A thread enqueues the copies that fill its buffer and waits once,
for those only, so the device copies for some threads while the others hash and upload.
"""

import functools
import math
import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from cloudckpt._device import torch_compat
from cloudckpt._device.memory import view_as_integers
from cloudckpt._format.regions import TensorRegion, get_full_region, iter_range_regions
from cloudckpt._repository.transfer.chunks import STAGING_BUFFER_BYTES, StagedData

_thread_local = threading.local()
_accelerator_lock = threading.Lock()  # for other accelerators: MPS is not safe to use from several threads


@dataclass(slots=True)
class TensorBytes(StagedData):
    """The bytes `start` to `stop` of any dense tensor, in row-major order."""

    tensor: torch.Tensor
    start: int
    stop: int
    _tensor_version: int | None = field(init=False)

    def __post_init__(self) -> None:
        self._tensor_version = _get_reliable_version(self.tensor)

    def may_have_changed(self) -> bool:
        return self._tensor_version is None or self._tensor_version != _get_reliable_version(self.tensor)

    @classmethod
    @contextmanager
    def stage_batch(cls, batch: Sequence["TensorBytes"]) -> Iterator[list[memoryview]]:
        spans, end = [slice(0)] * len(batch), 0
        by_device: dict[torch.device, list[int]] = {}
        # The widest elements come first, which aligns every span without padding.
        for index, data in sorted(enumerate(batch), key=lambda item: -item[1].tensor.element_size()):
            spans[index] = slice(end, end := end + data.stop - data.start)
            by_device.setdefault(data.tensor.device, []).append(index)
        with _borrow_buffer(next((device for device in by_device if device.type == "cuda"), None)) as buffer:
            for device, indices in by_device.items():
                with device_copy_context(device):
                    for index in indices:
                        batch[index]._copy_to(buffer[spans[index]])
            view = buffer.numpy().data
            yield [view[span] for span in spans]

    def _copy_to(self, destination: torch.Tensor) -> None:
        source, item_size = view_as_integers(self.tensor), self.tensor.element_size()
        full_region = get_full_region(tuple(source.shape))
        regions = list(iter_range_regions(full_region, self.start // item_size, self.stop // item_size))
        for region, block in _split_by_region(destination.view(source.dtype), regions):
            block.copy_(region.slice_tensor(source, (0,) * source.ndim), non_blocking=source.is_cuda)


def _get_reliable_version(tensor: torch.Tensor) -> int | None:
    """Return the version counter. None for an inference tensor, which has none, and for shared memory."""
    if tensor.is_inference() or (tensor.is_cpu and tensor.untyped_storage().is_shared()):
        return None
    return torch_compat.get_version_counter(tensor)


def scatter_chunk(
    tensor: torch.Tensor,
    tensor_region: TensorRegion,
    chunk_regions: list[TensorRegion],
    data: memoryview,
    dtype: torch.dtype | None = None,
) -> None:
    """Copy the elements of a chunk that overlap `tensor`, which is `tensor_region` of the stored tensor.

    `dtype` is the chunk's dtype if it differs from the tensor's. The elements are then cast.
    """

    def copy_from(source: torch.Tensor) -> None:
        with device_copy_context(tensor.device):
            destination = tensor.detach() if dtype else view_as_integers(tensor)
            for region, block in _split_by_region(source.view(dtype or destination.dtype), chunk_regions):
                if overlap := region.intersect(tensor_region):
                    values = overlap.slice_tensor(block, region.offset)
                    view = overlap.slice_tensor(destination, tensor_region.offset)
                    view.copy_(values, non_blocking=tensor.is_cuda)

    if tensor.is_cuda:
        with _borrow_buffer(tensor.device) as buffer:
            buffer.numpy().data[: len(data)] = data
            copy_from(buffer[: len(data)])
    else:
        copy_from(torch.frombuffer(data, dtype=torch.uint8))


def _split_by_region(
    flat: torch.Tensor, regions: list[TensorRegion]
) -> Iterator[tuple[TensorRegion, torch.Tensor]]:
    blocks = flat.split([math.prod(region.size) for region in regions])
    for region, block in zip(regions, blocks, strict=True):
        yield region, block.view(region.size)


@contextmanager
def _borrow_buffer(gpu: torch.device | None) -> Iterator[torch.Tensor]:
    """Borrow this thread's buffer. A signal handler that saves meanwhile allocates its own.

    It is not returned to the pool after an error, since a copy or an abandoned request may still be using it.
    """
    # A pinned buffer is used only for GPUs, because a forked child, which has no CUDA, must not access it.
    kind = "pinned" if gpu else "plain"
    buffer: torch.Tensor | None = vars(_thread_local).pop(kind, None)
    if buffer is None and gpu:  # torch caches and reuses the buffers of threads that have exited
        with torch.cuda.device(gpu):  # a new thread would be on GPU 0
            buffer = torch.empty(STAGING_BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    elif buffer is None:  # mapped, because malloc would not release what short-lived threads free
        buffer = torch.frombuffer(mmap.mmap(-1, STAGING_BUFFER_BYTES, mmap.MAP_PRIVATE), dtype=torch.uint8)
    yield buffer
    setattr(_thread_local, kind, buffer)


@contextmanager
def device_copy_context(device: torch.device) -> Iterator[None]:
    """Context for copies to or from `device`. On CUDA it uses a side stream, and waits for that on exit."""
    with torch.inference_mode():
        if device.type != "cuda":
            with nullcontext() if device.type == "cpu" else _accelerator_lock:
                yield
            return
        with torch.cuda.device(device), torch.cuda.stream(_get_side_stream(device)):
            try:
                yield
            finally:
                event = torch.cuda.Event(blocking=True)  # sleep, to leave the core to hashing threads
                event.record()
                event.synchronize()


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the device's only side stream. torch caches device memory separately for each stream."""
    return torch.cuda.Stream(device)
