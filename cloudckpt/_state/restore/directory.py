"""Write a saved `Folder` to a local directory without losing what is there. docs/folders.md has the rules.

The files are downloaded into a staging directory, and published once the whole checkpoint is verified. Each
file that differs is backed up before it changes, so a restore that is killed can simply be repeated.
"""

import errno
import fcntl
import hashlib
import logging
import os
import secrets
import shutil
import socket
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import psutil
from xxhash import xxh3_64, xxh3_64_hexdigest

from cloudckpt._config.check import redirect_output
from cloudckpt._format.nodes import FolderContent
from cloudckpt._state.directory_listing import RESERVED_PREFIX, is_run_object
from cloudckpt._state.files import translate_os_errors
from cloudckpt._state.markers import Folder

_log = logging.getLogger("cloudckpt")

_STAGING_PREFIX = f"{RESERVED_PREFIX}staging-"
_STALE_STAGING_SECONDS = 24 * 3600  # for another host's, whose lock this host may not see
_BLOCK_BYTES = 1 << 20
_MAX_REDUNDANT_BYTES = 64 << 10  # a backup omits a longer prefix that the restored file also has


class _Writer(NamedTuple):
    """A file descriptor that some process has open for writing."""

    pid: int
    descriptor: int
    flags: int


class DirectoryDestination:
    """One restore of `content` into `target`. Other processes may restore into it at the same time."""

    def __init__(self, target: Folder, content: FolderContent) -> None:
        self._root, self._content = Path(os.path.realpath(redirect_output(target.path))), content
        self._keeps_backups = target._keeps_backups
        self._host_prefix = f"{_STAGING_PREFIX}{xxh3_64_hexdigest(os.fsencode(socket.gethostname()))}-"
        self._staging = self._root / (self._host_prefix + secrets.token_hex(8))
        self._staged = {name: self._staging / str(index) for index, name in enumerate(content.files)}
        self._replaced_names: list[str] = []
        self._cleanup = ExitStack()
        self.close = self._cleanup.close

    def create_files(self) -> Iterator[tuple[str, Callable[[int, memoryview], None]]]:
        """Yield each file's tensor name, and a function that writes data at an offset of the staged file."""
        with translate_os_errors("write", self._root):
            self._root.mkdir(self._get_directory_mode("."), parents=True, exist_ok=True)
            with _lock_directory(self._root):
                self._remove_stale_staging()
                self._staging.mkdir(0o700)
                self._cleanup.enter_context(_lock_directory(self._staging))
                self._cleanup.callback(shutil.rmtree, self._staging, ignore_errors=True)
            for name, staged in self._staged.items():
                staged.touch(self._content.modes.get(name, 0o666) | 0o600)
                yield self._content.files[name], partial(self._write_staged, staged)

    def _write_staged(self, staged: Path, offset: int, data: memoryview) -> None:
        with translate_os_errors("write", self._root), staged.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    def _remove_stale_staging(self) -> None:
        for path in self._root.glob(f"{_STAGING_PREFIX}*"):
            with suppress(OSError), _lock_directory(path, fcntl.LOCK_NB) as is_locked:
                is_abandoned = is_locked and path.name.startswith(self._host_prefix)
                if is_abandoned or time.time() - path.stat().st_mtime > _STALE_STAGING_SECONDS:
                    shutil.rmtree(path)

    def publish_files(self) -> None:
        with translate_os_errors("write", self._root), _lock_directory(self._root):
            for name, target in self._content.links.items():
                self._publish_link(name, target)
            # An earlier release may have stored a run, whose objects only its writer may create.
            names = [
                name for name, to in self._staged.items() if not is_run_object(f"{self._root}/{name}", to)
            ]
            # Paths through symlinks come last, since their targets may have the saved bytes by then.
            for name in sorted(names, key=self._is_linked):
                self._publish_file(name)
        if names := self._replaced_names:
            _log.warning(
                "The restore replaced %d file(s) in %s that differed from the checkpoint, such as %r. Their "
                "previous versions are in %s, until you delete them.",
                *(len(names), self._root, names[0], self._backup_directory),
            )

    def _is_linked(self, name: str) -> bool:
        return os.path.realpath(path := self._root / name) != str(path)

    def _get_directory_mode(self, name: str) -> int:
        return self._content.modes.get(name, 0o777) | 0o700

    def _create_parents(self, name: str) -> None:
        """Make each ancestor of `name` a real directory, so that no write passes through a symlink."""
        for parent in map(str, reversed(Path(name).parents[:-1])):
            path = self._root / parent
            if path.is_symlink() or not path.is_dir():
                # A symlink's replacement links to each entry of its target, which so stays reachable.
                entries = list(path.resolve().iterdir()) if path.is_dir() else []
                self._back_up(parent)
                path.unlink(missing_ok=True)
                path.mkdir(self._get_directory_mode(parent), exist_ok=True)
                for entry in entries:
                    with suppress(FileExistsError):  # another host restores too
                        (path / entry.name).symlink_to(entry)

    def _publish_link(self, name: str, target: str) -> None:
        """Where this creates no symlink, the files that are stored below `name` become copies."""
        path, target_path = self._root / name, self._root / target
        if os.path.realpath(path) != str(target_path) and (path.is_symlink() or not path.exists()):
            self._create_parents(name)
            self._back_up(name)
            with suppress(OSError):  # the file system has no symlinks
                link = self._staging / secrets.token_hex(8)
                link.symlink_to(os.path.relpath(target_path, path.parent))
                link.replace(path)

    def _publish_file(self, name: str) -> None:
        path, staged, mode = self._root / name, self._staged[name], self._content.modes.get(name)
        if os.path.isfile(path):
            common_bytes = _count_common_bytes(path, staged)
            status, saved_bytes = path.stat(), staged.stat().st_size
            if common_bytes == status.st_size == saved_bytes:
                return
            writers, is_linked = self._writers_by_path.get(os.path.realpath(path), []), self._is_linked(name)
            if writers and (is_linked or not _can_follow_rewrite(writers)) and self._keeps_backups:
                copy = self._store_backup(name, staged) if common_bytes < saved_bytes else "a prefix of it"
                _log.warning("%s is being written, so it is not restored. The saved file is %s.", path, copy)
                return
            # A file that only grew may be a log that another host has open.
            has_grown = common_bytes == saved_bytes and status.st_nlink == 1
            is_in_place = bool(writers or has_grown) and not is_linked and os.access(path, os.W_OK)
            self._create_parents(name)
            if is_in_place and common_bytes == saved_bytes > _MAX_REDUNDANT_BYTES:
                self._back_up(name, start_offset=saved_bytes)
            elif is_linked or common_bytes < status.st_size:
                self._back_up(name, must_copy=is_in_place)
            mode = status.st_mode if mode is None else mode & (status.st_mode | 0o111)
            if is_in_place:
                _set_mode(path, mode | status.st_mode & 0o200)  # before private bytes are written
                _rewrite_in_place(path, staged, common_bytes, writers)
                return
        else:
            self._create_parents(name)
            self._back_up(name)
            mode = staged.stat().st_mode & (0o777 if mode is None else mode)  # the umask applies
        _set_mode(staged, mode)
        try:
            staged.replace(path)
        except OSError as error:
            if error.errno != errno.EXDEV:  # a subdirectory is a mount point
                raise
            Path(shutil.copy2(staged, path.with_name(f"{self._host_prefix}copy"))).replace(path)

    @cached_property
    def _writers_by_path(self) -> dict[str, list[_Writer]]:
        """The writable descriptors of all visible processes, by path."""
        writers: dict[str, list[_Writer]] = {}
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                for file in psutil.Process(pid).open_files():
                    if (flags := getattr(file, "flags", os.O_RDONLY)) & os.O_ACCMODE != os.O_RDONLY:
                        writers.setdefault(file.path, []).append(_Writer(pid, file.fd, flags))
        return writers

    @cached_property
    def _backup_directory(self) -> Path:
        """It is beside the root if possible, where a script that lists the root does not see it."""
        parent, user_id = self._root.parent, os.geteuid()
        status = parent.stat()
        is_owned = status.st_uid == user_id and not status.st_mode & stat.S_IWOTH
        is_usable = is_owned and status.st_dev == self._root.stat().st_dev and os.access(parent, os.W_OK)
        directory = (parent if is_usable else self._root) / f"{RESERVED_PREFIX}replaced-{user_id}"
        directory.mkdir(0o700, exist_ok=True)
        (directory / ".gitignore").write_text("*\n")
        return directory / self._root.name

    def _back_up(self, name: str, *, must_copy: bool = False, start_offset: int = 0) -> None:
        """Back up the file or symlink at `name`, which stays in place. A directory there raises OSError."""
        path, copy = self._root / name, self._staging / secrets.token_hex(8)
        if not (self._keeps_backups and os.path.lexists(path)):
            return
        self._replaced_names.append(name)
        if start_offset:
            with path.open("rb") as source, copy.open("wb") as destination:
                source.seek(start_offset)
                shutil.copyfileobj(source, destination)
        elif not must_copy:
            with suppress(OSError):  # the file system has no hard links
                os.link(path, copy, follow_symlinks=False)
        if not os.path.lexists(copy):
            shutil.copy2(path, copy, follow_symlinks=False)
        self._store_backup(name, copy, f"-from-byte-{start_offset}" if start_offset else "")

    def _store_backup(self, name: str, source: Path, suffix: str = "") -> Path:
        """Move `source` to the versions of `name`, which are never pruned. Equal files are one version."""
        version = secrets.token_hex(8)
        if source.is_file() and not source.is_symlink():
            with source.open("rb") as file:
                version = hashlib.file_digest(file, xxh3_64).hexdigest()
                os.fsync(file.fileno())
        # With this layout, no backup matches a pattern such as "*.json" or "*tfevents*".
        path = self._backup_directory / name
        versions = path.with_name(os.fsdecode(os.fsencode(path.name)[:250]) + "~")
        versions.mkdir(parents=True, exist_ok=True)
        if not (backup := versions / (version + suffix)).exists():
            shutil.move(source, backup)
        return backup


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # the file has another owner, or the file system has no modes
        path.chmod(mode & 0o777)


@contextmanager
def _lock_directory(path: Path, flags: int = 0) -> Iterator[bool]:
    """Yield whether the lock is held. Some file systems have no locks, or only within one host."""
    descriptor, is_locked = os.open(path, os.O_RDONLY | os.O_DIRECTORY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
            is_locked = True
        yield is_locked
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        os.close(descriptor)


def _count_common_bytes(first: Path, second: Path) -> int:
    """Return the shorter file's size if it is a prefix of the other, or else a shorter common length."""
    count = 0
    with first.open("rb") as first_file, second.open("rb") as second_file:
        while (block := first_file.read(_BLOCK_BYTES)) and (other := second_file.read(_BLOCK_BYTES)):
            if not (block.startswith(other) or other.startswith(block)):
                break
            count += min(len(block), len(other))
            if len(block) != len(other):  # `first` may grow meanwhile
                break
    return count


def _can_follow_rewrite(writers: list[_Writer]) -> bool:
    """Only this process's offsets can be moved. Processes that inherited a descriptor share its offset."""
    has_own = any(writer.pid == os.getpid() for writer in writers)
    return has_own or all(writer.flags & os.O_APPEND for writer in writers)


def _rewrite_in_place(path: Path, staged: Path, common_bytes: int, writers: list[_Writer]) -> None:
    """Keep the inode, so that open descriptors go on at the end of the saved bytes."""
    with staged.open("rb") as source, path.open("r+b") as file:
        previous_bytes = file.seek(0, os.SEEK_END)
        file.truncate(source.seek(file.seek(common_bytes)))
        shutil.copyfileobj(source, file)
    for pid, descriptor, flags in writers:
        if pid == os.getpid():
            with suppress(OSError):  # it has been closed
                is_sequential = flags & os.O_WRONLY or os.lseek(descriptor, 0, os.SEEK_CUR) >= previous_bytes
                if is_sequential and os.path.samestat(os.fstat(descriptor), path.stat()):
                    os.lseek(descriptor, 0, os.SEEK_END)
