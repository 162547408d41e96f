"""The files of a `Folder`, as sources of chunks. `restore/directory.py` writes them back.

A save stores the files as they were when it began. Large files are held open, so deleting one is harmless.
Small files are copied immediately, and so are large files that exceed the file descriptor budget.
"""

import io
import os
import tempfile
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from cloudckpt._errors import MismatchError, StorageError
from cloudckpt._format.manifest import ITEM_SIZES

_SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class DtypeSpan(NamedTuple):
    """A byte range that holds elements of one dtype."""

    dtype: str
    start: int
    stop: int


class _HeaderEntry(msgspec.Struct):
    dtype: str
    data_offsets: tuple[int, int]


def parse_float_spans(prefix: memoryview) -> list[DtypeSpan]:
    """Parse a safetensors header. Returns [] if it is malformed, or if an element could span two chunks."""
    data_start = 8 + int.from_bytes(prefix[:8], "little")
    try:
        header = msgspec.json.decode(prefix[8:data_start], type=dict[str, object])
        entries = [
            msgspec.convert(entry, _HeaderEntry) for name, entry in header.items() if name != "__metadata__"
        ]
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return []  # it is saved like any other file
    spans = [
        DtypeSpan(_SAFETENSORS_DTYPES[entry.dtype], *(data_start + offset for offset in entry.data_offsets))
        for entry in entries
        if entry.dtype in _SAFETENSORS_DTYPES
    ]
    is_aligned = not any(bound % ITEM_SIZES[dtype] for dtype, *bounds in spans for bound in bounds)
    return spans if is_aligned else []


SMALL_FILE_BYTES = 1 << 20
_MAX_IN_MEMORY_BYTES = 64 << 20  # the excess is copied to a temporary file
_BLOCK_BYTES = 256 << 10  # a divisor of the chunk size, so no block spans two chunks
_HEADER_BYTES = 16 * _BLOCK_BYTES  # enough for the names of 30,000 tensors
_COPY_ATTEMPTS = 20
_ZIP_SIGNATURES = b"PK\x03\x04", b"PK\x05\x06"  # of the first entry, and of the end record
_ZIP_END_RECORD_BYTES = 22
_COARSE_MTIME_SECONDS = 10  # the resolution of an mtime in whole seconds, with a margin for clock skew


@contextmanager
def translate_os_errors(operation: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot {operation} {error.filename or path}: {error.strerror}. Check the path, its "
            "permissions, the free space and the limit on open files."
        ) from None


class SourceFile(ABC):
    """A file that is being saved."""

    path: Path
    nbytes: int

    @abstractmethod
    def read(self, start: int, stop: int) -> memoryview: ...

    @cached_property
    def float_spans(self) -> list[DtypeSpan]:
        """The byte ranges that are known to hold floating tensors."""
        if self.path.suffix != ".safetensors":
            return []
        spans = parse_float_spans(self.read(0, min(self.nbytes, _HEADER_BYTES)))
        return spans if all(span.stop <= self.nbytes for span in spans) else []


class OpenFile(SourceFile):
    """An open file, which may be appended to. All reads together return one version of it, or one fails.

    Size and mtime cannot distinguish an append from a longer rewrite. So each block is hashed now, and must
    have that hash at each read. A large archive is not hashed, and must keep its size and mtime instead.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a FIFO
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.close.atexit = False
        status = os.fstat(self._descriptor)
        self.nbytes, self._mtime_ns = status.st_size, status.st_mtime_ns
        self._block_hashes: dict[int, int] = {}  # by offset
        # On a file system such as Lustre, a rewrite within the same second keeps the mtime.
        has_reliable_mtime = self._mtime_ns % 10**9 or time.time() - status.st_mtime > _COARSE_MTIME_SECONDS
        self._is_archive = (
            self.nbytes > SMALL_FILE_BYTES and has_reliable_mtime and self._is_complete_archive()
        )
        if not self._is_archive:
            self._hash_to_end()

    def _is_complete_archive(self) -> bool:
        """Whether it is a whole safetensors or zip file, as from `torch.save`. No writer appends to those."""
        read_at = partial(os.pread, self._descriptor)
        if self.path.suffix == ".safetensors":
            spans = parse_float_spans(memoryview(read_at(_HEADER_BYTES, 0)))
            return any(span.stop == self.nbytes for span in spans)
        return (read_at(4, 0), read_at(4, self.nbytes - _ZIP_END_RECORD_BYTES)) == _ZIP_SIGNATURES

    def _hash_to_end(self) -> None:
        """This also sets `nbytes`, since the size from `fstat` may be that of an older version."""
        is_empty, self.nbytes = not self.nbytes, 0  # a file in /proc reports no size, and may be endless
        while not (is_empty or self.nbytes % _BLOCK_BYTES) and (
            block := os.pread(self._descriptor, _BLOCK_BYTES, self.nbytes)
        ):
            self._block_hashes[self.nbytes] = xxh3_64_intdigest(block)
            self.nbytes += len(block)

    def read(self, start: int, stop: int) -> memoryview:
        """`start` and `stop` must be block boundaries, or the end of the file."""
        with translate_os_errors("read", self.path):
            data = memoryview(os.pread(self._descriptor, stop - start, start))
            if len(data) == stop - start and self._is_unchanged(data, start):
                return data
        raise MismatchError(
            f"{self.path} changed while it was being saved, so nothing was committed. Write a new file "
            "and rename it over the old one, or call wait() first."
        )

    def _is_unchanged(self, data: memoryview, start: int) -> bool:
        """If two passes over the blocks agree, the file had all of them at the time between the passes."""
        if self._is_archive:
            status = os.fstat(self._descriptor)
            return (status.st_size, status.st_mtime_ns) == (self.nbytes, self._mtime_ns)
        return all(
            xxh3_64_intdigest(data[offset : offset + _BLOCK_BYTES]) == self._block_hashes[start + offset]
            for offset in range(0, len(data), _BLOCK_BYTES)
        )


class _CopiedFile(SourceFile):
    def __init__(self, original: SourceFile, read: Callable[[int, int], memoryview]) -> None:
        self.path, self.nbytes, self._read = original.path, original.nbytes, read

    def read(self, start: int, stop: int) -> memoryview:
        return self._read(start, stop)


class FileCopier:
    """Copies files into memory up to `_MAX_IN_MEMORY_BYTES`, and then into one anonymous temporary file."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._free_memory = directory, _MAX_IN_MEMORY_BYTES

    def copy_file(self, path: Path) -> SourceFile:
        """Copy one version of the file. If it is rewritten during the copy, retry."""
        for _ in range(_COPY_ATTEMPTS - 1):
            with suppress(MismatchError):
                return self._copy_once(path)
            time.sleep(0.005)
        return self._copy_once(path)

    def _copy_once(self, path: Path) -> SourceFile:
        with closing(OpenFile(path)) as file:
            if file.nbytes > self._free_memory:
                return self._copy_to_temporary_file(file)
            content = file.read(0, file.nbytes)
            self._free_memory -= file.nbytes
            return _CopiedFile(file, lambda start, stop: content[start:stop])

    def _copy_to_temporary_file(self, file: SourceFile) -> SourceFile:
        try:
            offset = self._spill_file.tell()
            for start in range(0, file.nbytes, SMALL_FILE_BYTES):
                data = file.read(start, min(start + SMALL_FILE_BYTES, file.nbytes))
                while data:
                    data = data[self._spill_file.write(data) :]
        except OSError as error:
            raise StorageError(
                f"Cannot copy the files of {self._directory} to a temporary file: {error.strerror}. Set "
                "TMPDIR to a directory with enough free space."
            ) from None
        return _CopiedFile(file, partial(self._read_spilled, offset))

    @cached_property
    def _spill_file(self) -> io.FileIO:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it lives as long as the copies)
        weakref.finalize(self, file.close).atexit = False
        return file

    def _read_spilled(self, offset: int, start: int, stop: int) -> memoryview:
        with translate_os_errors("read the copy of", self._directory):
            return memoryview(os.pread(self._spill_file.fileno(), stop - start, offset + start))
