"""Streams stored tensors to files chunk by chunk, and renames the output when it is complete."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from cloudckpt._errors import CheckpointError, ConfigError
from cloudckpt._format.manifest import ITEM_SIZES, StoredShard, StoredTensor
from cloudckpt._repository.transfer.download import ChunkDestination
from cloudckpt._repository.transfer.reader import CheckpointReader

_log = logging.getLogger("cloudckpt")


@contextmanager
def write_atomically(output: Path, is_directory: bool) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `output` when the block ends.

    An existing directory is filled and not replaced, since it may be a mount point or contain other files.
    """
    try:
        parent = output if output.is_dir() else output.parent
        with TemporaryDirectory(".tmp", ".cloudckpt-", parent) as directory:
            temporary = Path(directory, "output")  # unlike `directory`, it gets the default permissions
            if is_directory:
                temporary.mkdir()
            yield temporary
            for path in filter(Path.is_file, Path(directory).rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            untouched: list[Path] = []
            renames = list(_plan_renames(temporary, output, untouched))  # raises before anything is renamed
            for source, target in renames:
                source.replace(target)
        if names := [str(path.relative_to(output)) for path in untouched if os.path.lexists(path)]:
            _log.warning(
                "%s still holds %s from before, which a loader may take too.", output, format_name_list(names)
            )
    except OSError as error:
        # A StorageError would be attributed to the run's store, and cause a retry from the backup.
        raise CheckpointError(
            f"Cannot write {output}: {error.strerror or error}. Check the free space and the permissions."
        ) from None


def _plan_renames(source: Path, target: Path, untouched: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield the renames that move `source` to `target`. Add the paths that stay unchanged to `untouched`."""
    if source.is_dir() and target.is_dir():
        untouched += sorted(path for path in target.iterdir() if not (source / path.name).exists())
        for child in source.iterdir():
            yield from _plan_renames(child, target / child.name, untouched)
    elif os.path.lexists(target) and source.is_dir() != target.is_dir():
        raise ConfigError(f"{target} is in the way, so nothing was written. Move it, or choose another name.")
    else:
        yield source, target


class FileDestination(NamedTuple):
    """A stored tensor, and the offset in an existing file at which its row-major bytes are written."""

    tensor: StoredTensor
    file: Path
    offset: int = 0
    convert: Callable[[memoryview], memoryview] | None = None  # casts the elements to another dtype


def stream_to_files(reader: CheckpointReader, destinations: Iterable[FileDestination]) -> None:
    """Read and verify each chunk once, and write it to every destination that contains it."""
    writers: dict[str, list[ChunkDestination]] = {}
    reader.locate_all_tensors()
    for destination in destinations:
        for shard in destination.tensor.shards:
            start = 0
            for chunk in shard.chunks:
                stop = start + reader.chunk_index[chunk][1].length // ITEM_SIZES[destination.tensor.dtype]
                writers.setdefault(chunk, []).append(partial(_write_chunk, destination, shard, start, stop))
                start = stop
    reader.fetch_chunks(writers)


def _write_chunk(
    destination: FileDestination, shard: StoredShard, start: int, stop: int, data: memoryview
) -> None:
    data = destination.convert(data) if destination.convert else data
    item_size = len(data) // (stop - start)
    with destination.file.open("r+b") as file:
        for position, count in _iter_contiguous_ranges(destination.tensor.shape, shard, start, stop):
            file.seek(destination.offset + position * item_size)
            file.write(data[: count * item_size])
            data = data[count * item_size :]


def _iter_contiguous_ranges(
    shape: tuple[int, ...], shard: StoredShard, start: int, stop: int
) -> Iterator[tuple[int, int]]:
    """Map elements `start` to `stop` of a shard to contiguous (position, count) ranges of the full tensor."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    last_sharded_dim = max((dim for dim, size in enumerate(shape) if shard.size[dim] != size), default=0)
    length = math.prod(shard.size[last_sharded_dim:])
    origin = sum(index * stride for index, stride in zip(shard.offset, strides, strict=True))
    while start < stop:
        range_index, range_offset = divmod(start, length)
        position, count = origin + range_offset, min(length - range_offset, stop - start)
        for dim in reversed(range(last_sharded_dim)):
            range_index, index = divmod(range_index, shard.size[dim])
            position += index * strides[dim]
        yield position, count
        start += count


def format_name_list(names: Sequence[object]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")
