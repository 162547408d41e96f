"""The store adapter for a directory on a local disk, NFS or a FUSE mount."""

import errno
import fcntl
import filecmp
import io
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Any

from cloudckpt._config.values import validate_keys
from cloudckpt._errors import NotFoundError, StorageError, StoreFullError
from cloudckpt.stores._adapter import MIB, STORE_FULL_ADVICE, iter_body_views, translate_errors
from cloudckpt.stores._protocol import Body, Entry, Stream, Upload

_TEMPORARY_PATTERN = re.compile(r"\.(.+)\.[0-9a-f]{16}\.tmp")
_UNSUPPORTED_ERRNOS = {errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_TRANSIENT_ERRNOS = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.EIO,
    errno.EMFILE,
    errno.ENFILE,
    errno.ESTALE,
    errno.ETIMEDOUT,
}
_ADVICE_BY_ERRNOS = {
    (errno.EACCES, errno.EPERM): "Check the directory's owner and permissions.",
    (errno.EROFS,): "Choose a directory on a writable mount.",
    (errno.ENOTDIR, errno.EEXIST, errno.EISDIR): "Move what is in the way, or choose another directory.",
    (errno.ENOSYS, errno.ENOTSUP): "If this is a mounted bucket, use its s3:// or gs:// URI instead.",
    (errno.ENOENT,): "Check whether another job or a clean-up is working in this directory.",
}


class LocalStore:
    """The `Store` for a directory. A file is written under a temporary name, and published when complete."""

    object_size = 256 * MIB

    def __init__(self, uri: str, options: Mapping[str, Any], *, timeout: float, connections: int) -> None:
        validate_keys("storage option for a directory:", options, ())
        self._root = Path(uri)

    def create(self, key: str, data: bytes) -> bool:
        path = self._root / key
        temporary = _make_temporary_path(path)
        with _translate_os_errors("write", path):
            _create_directory(path.parent)
            _write_new_file(temporary, [memoryview(data)])
            try:
                if not _try_hard_link(temporary, path):
                    _write_new_file(path, [memoryview(data)])  # exclusive too, but briefly incomplete
                return True
            except FileExistsError:
                return False
            except FileNotFoundError:  # garbage collection mistook the temporary file for an orphan
                raise StorageError(f"{path} was deleted half written. Try again.", transient=True) from None
            finally:
                _try_unlink(temporary)
                _sync_directory(path.parent)  # also if it existed: an earlier attempt may have failed here

    def upload(self, key: str, body: Body, *, replace: bool = False) -> Upload:
        return _FileUpload(self._root / key, body, replace)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> Stream:
        path = self._root / key
        with _translate_os_errors("read", path):
            try:
                return _FileStream(path, start, stop)
            except FileNotFoundError:
                raise NotFoundError(f"{path} does not exist.") from None

    def list(self, folder: str) -> Iterator[Entry]:
        path = self._root / folder
        with _translate_os_errors("list", path):
            for entry in _scan_directory(path):
                with suppress(FileNotFoundError):  # deleted since it was listed
                    if _is_file(entry) and not _TEMPORARY_PATTERN.fullmatch(entry.name):
                        yield Entry(folder + entry.name, entry.stat().st_size)

    def folders(self, folder: str) -> Iterator[str]:
        """Follow a symlink only if it leads neither into the root nor to an ancestor of `folder`."""
        path = self._root / folder
        with _translate_os_errors("list", path):
            root, visited = self._root.resolve(), [each.resolve() for each in (path, *path.parents)]
            for entry in _scan_directory(path):
                if entry.is_symlink():
                    target = Path(os.path.realpath(entry))
                    is_visited = target.is_relative_to(root) or any(v.is_relative_to(target) for v in visited)
                    if not is_visited and os.path.isdir(target):
                        yield f"{folder}{entry.name}/"
                elif entry.is_dir() and entry.name != "lost+found":  # readable only by root
                    yield f"{folder}{entry.name}/"

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):  # not empty, or a symlink or a mount point
            (self._root / folder).rmdir()

    def delete(self, keys: Sequence[str]) -> None:
        paths = [self._root / key for key in keys]
        for path in paths:
            with _translate_os_errors("delete", path):
                path.unlink(missing_ok=True)
        # A deleted manifest must not reappear after a power failure once its data is deleted.
        for directory in {path.parent for path in paths}:
            with _translate_os_errors("delete in", directory), suppress(FileNotFoundError):
                _sync_directory(directory)

    def abort_uploads(self, doomed: Callable[[str], bool]) -> None:
        with _translate_os_errors("list", self._root):
            unfinished = [*self._iter_temporary_files("")]
        self.delete([temporary for key, temporary in unfinished if doomed(key)])

    def _iter_temporary_files(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Yield the key of each unfinished upload below `prefix`, and the key of its temporary file."""
        for entry in _scan_directory(self._root / prefix):
            if entry.is_dir(follow_symlinks=False):
                with suppress(PermissionError):  # owned by another user, like lost+found
                    yield from self._iter_temporary_files(f"{prefix}{entry.name}/")
            elif match := _TEMPORARY_PATTERN.fullmatch(entry.name):
                yield prefix + match[1], prefix + entry.name


class _FileUpload:
    """The `Upload` of one file: `send` writes a temporary file, and `finish` publishes it."""

    parts = 1

    def __init__(self, path: Path, body: Body, replace: bool) -> None:
        self._path, self._body, self._replace = path, body, replace
        self._temporary_path = _make_temporary_path(path)
        self._is_published = False

    def send(self, part: int) -> None:
        blocks = iter_body_views(self._body, 0, self._body.size)
        with _translate_os_errors("write", self._path), closing(blocks):
            _create_directory(self._path.parent)
            self._temporary_path.unlink(missing_ok=True)
            _write_new_file(self._temporary_path, blocks)

    def finish(self) -> None:
        with _translate_os_errors("write", self._path):
            if not self._is_published:
                self._publish_file()
                self._is_published = True
            _try_unlink(self._temporary_path)
            _sync_directory(self._path.parent)

    def _publish_file(self) -> None:
        try:
            if self._replace or not _try_hard_link(self._temporary_path, self._path):
                os.replace(self._temporary_path, self._path)
        except FileExistsError:
            if not filecmp.cmp(self._temporary_path, self._path, shallow=False):
                raise
        except FileNotFoundError:
            # NFS resends a rename whose response was lost, and then reports that the source is missing.
            if self._replace or self._path.stat().st_size != self._body.size:
                raise

    def abort(self) -> None:
        with _translate_os_errors("delete", self._temporary_path):
            self._temporary_path.unlink(missing_ok=True)


class _FileStream:
    def __init__(self, path: Path, start: int, stop: int | None) -> None:
        self._path, self._position, self._stop = path, start, stop
        self._file = io.FileIO(path)

    def readinto(self, buffer: memoryview, /) -> int:
        if self._stop is not None:
            buffer = buffer[: max(0, self._stop - self._position)]
        with _translate_os_errors("read", self._path):
            count = os.preadv(self._file.fileno(), [buffer], self._position)
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()


def _translate_os_errors(verb: str, path: Path) -> AbstractContextManager[None]:
    def translate_error(error: Exception) -> StorageError:
        code = getattr(error, "errno", None) or 0
        reason = os.strerror(code) if code else error
        if code in (errno.ENOSPC, errno.EDQUOT):
            return StoreFullError(f"Cannot {verb} {path}: {reason}. {STORE_FULL_ADVICE}")
        matches = (advice for codes, advice in _ADVICE_BY_ERRNOS.items() if code in codes)
        advice = next(matches, "Check the disk or the mount.")
        return StorageError(f"Cannot {verb} {path}: {reason}. {advice}", transient=code in _TRANSIENT_ERRNOS)

    return translate_errors(translate_error)


def _make_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(8)}.tmp")


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    try:
        return [*os.scandir(directory)]
    except FileNotFoundError:
        return []


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError as error:
        if error.errno == errno.ELOOP:  # a symlink loop
            return False
        raise


def _write_new_file(path: Path, blocks: Iterable[memoryview]) -> None:
    """Durably write a new file. On failure, remove it."""
    file = io.FileIO(path, "x")
    try:
        with file:
            for block in blocks:
                while block:
                    block = block[file.write(block) :]
            _sync_descriptor(file.fileno())
    except BaseException as error:
        # gcsfuse reports ESTALE on close if another host created the file first. That file must stay.
        if getattr(error, "errno", None) != errno.ESTALE:
            _try_unlink(path)
        raise


def _try_hard_link(source: Path, target: Path) -> bool:
    """Hard-link `source` as `target`, which must not exist. Return False if the mount has no hard links."""
    try:
        os.link(source, target)
    except OSError as error:
        if source.stat().st_nlink > 1:  # NFS can report failure after it has made the link
            return True
        if error.errno in _UNSUPPORTED_ERRNOS:
            return False
        raise
    return True


def _try_unlink(path: Path) -> None:
    with suppress(OSError):  # must not mask the write's result; `abort_uploads` removes leftovers
        path.unlink()


def _create_directory(directory: Path) -> None:
    if not directory.is_dir():
        _create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        _sync_directory(directory.parent)


def _sync_directory(directory: Path) -> None:
    with suppress(PermissionError):  # a directory can be writable and not readable
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def _sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's cache
            fcntl.fcntl(descriptor, full_sync)
    except OSError as error:
        if error.errno not in {*_UNSUPPORTED_ERRNOS, errno.ENOTTY}:
            raise
