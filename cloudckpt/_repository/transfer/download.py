"""Downloading chunks in coalesced ranges, directly into their destinations, and verifying each hash."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from xxhash import xxh3_128_hexdigest

from cloudckpt._errors import NotFoundError
from cloudckpt._format.manifest import DataObject, Extent
from cloudckpt._repository.log.location import MAX_READ_ATTEMPTS, Location
from cloudckpt._repository.runtime import parallel_map
from cloudckpt._repository.transfer.progress import ProgressCallback

# A buffer of the chunk's length to fill, or a function that receives the verified bytes and must copy them.
type ChunkDestination = memoryview | Callable[[memoryview], None]
type ChunkDestinations = Mapping[str, Sequence[ChunkDestination]]  # by chunk hash
type ChunkIndex = dict[str, tuple[str, Extent]]  # by chunk hash: the object key and the extent

_MAX_GAP_BYTES = 256 << 10  # reading across this much costs less than another request
_MIN_RANGE_BYTES, _MAX_RANGE_BYTES = 4 << 20, 32 << 20


def build_chunk_index(objects: Iterable[DataObject]) -> ChunkIndex:
    return {extent.hash: (data.key, extent) for data in objects for extent in data.chunks}


def download_chunks(
    location: Location,
    index: ChunkIndex,
    destinations: ChunkDestinations,
    on_progress: ProgressCallback,
    thread_count: int,
) -> set[str]:
    """Deliver every intact chunk to its `destinations`, and return the hashes of the other chunks."""

    def read_range(task: tuple[str, list[Extent]]) -> list[Extent]:
        key, extents = task
        for _ in range(MAX_READ_ATTEMPTS):
            start, stop = extents[0].offset, extents[-1].offset + extents[-1].length
            try:
                with location.store.read(key, start, stop) as file:
                    failed = _read_into_destinations(file, extents, destinations)
            except NotFoundError:
                break
            on_progress(sum(extent.length for extent in extents) - sum(extent.length for extent in failed))
            extents = failed
            if not extents:
                break
        return extents

    ranges = list(_coalesce_ranges([index[chunk] for chunk in destinations], thread_count))
    # Longest first, so that the threads finish together.
    ranges.sort(key=lambda task: -sum(extent.length for extent in task[1]))
    return {extent.hash for failed in parallel_map(read_range, ranges, thread_count) for extent in failed}


def _coalesce_ranges(
    requested: list[tuple[str, Extent]], thread_count: int
) -> Iterator[tuple[str, list[Extent]]]:
    total = sum(extent.length for _, extent in requested)
    limit = min(max(total // thread_count, _MIN_RANGE_BYTES), _MAX_RANGE_BYTES)
    by_object: dict[str, list[Extent]] = {}
    for key, extent in requested:
        by_object.setdefault(key, []).append(extent)
    for key, extents in by_object.items():
        extents.sort(key=lambda extent: extent.offset)
        first, end = 0, extents[0].offset
        for position, extent in enumerate(extents):
            too_long = extent.offset + extent.length - extents[first].offset > limit
            if position > first and (too_long or extent.offset - end > _MAX_GAP_BYTES):
                yield key, extents[first:position]
                first = position
            end = extent.offset + extent.length
        yield key, extents[first:]


def _read_into_destinations(
    file: io.BufferedReader, extents: list[Extent], destinations: ChunkDestinations
) -> list[Extent]:
    failed = []
    position = extents[0].offset
    scratch = memoryview(bytearray())

    def get_scratch(length: int) -> memoryview:
        nonlocal scratch
        if len(scratch) < length:
            scratch = memoryview(bytearray(length))
        return scratch[:length]

    for extent in extents:
        for skipped in range(position, extent.offset, _MAX_GAP_BYTES):
            file.readinto(get_scratch(min(_MAX_GAP_BYTES, extent.offset - skipped)))
        position = extent.offset + extent.length
        targets = destinations[extent.hash]
        buffer = targets[0] if isinstance(targets[0], memoryview) else get_scratch(extent.length)
        if file.readinto(buffer) != extent.length or xxh3_128_hexdigest(buffer) != extent.hash:
            failed.append(extent)
            continue
        for target in targets:
            if not isinstance(target, memoryview):
                target(buffer)
            elif target is not buffer:
                target[:] = buffer
    return failed
