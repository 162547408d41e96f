"""Counting the bytes that a save copies out of tensors, whichever of its parts does it."""

from contextlib import contextmanager
from unittest import mock

import psutil
import torch


@contextmanager
def crossings(*tensors):
    """Yields a function: how many times over these tensors have been copied so far."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    copy, sizes = torch.Tensor.copy_, []

    def counted(target, source, **options):
        if source.untyped_storage().data_ptr() in storages:
            sizes.append(source.nbytes)
        return copy(target, source, **options)

    with mock.patch.object(torch.Tensor, "copy_", counted):
        yield lambda: sum(sizes) / sum(tensor.nbytes for tensor in tensors)


@contextmanager
def free_memory_of(size):
    """A block in which the machine seems to have this many bytes free, and no folder on tmpfs."""
    memory = psutil.virtual_memory()._replace(available=size)
    with mock.patch.multiple(psutil, virtual_memory=lambda: memory, disk_partitions=lambda **_: []):
        yield
