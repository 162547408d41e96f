"""Select and open the files that a save stores of a `Folder`."""

import logging
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from cloudckpt._errors import StorageError
from cloudckpt._format.keys import LOG_PREFIX, MANIFEST_PREFIX, RUN_PREFIXES
from cloudckpt._state.files import SMALL_FILE_BYTES, FileCopier, OpenFile, SourceFile, translate_os_errors

_log = logging.getLogger("cloudckpt")

RESERVED_PREFIX = ".cloudckpt-"  # of the names that a restore or an export creates, which no save stores
# What symlinks to directories may add to a save. They may lead to a dataset, or to exponentially many paths.
_MAX_LINKED_ENTRIES = 100_000
_LINKED_BYTES_WARNING_THRESHOLD = 1 << 30  # not a limit: a symlink may lead to outputs on another disk
# The end of the path of a run's object, or of its temporary file.
_RUN_KEY_PATTERN = re.compile(
    rf"/({'|'.join(RUN_PREFIXES)})\.?(\d{{12}}-[0-9a-f]{{16}}|\d{{18}}\.untag|(?P<record>\d{{12}}\.json))[^/]*$"
)


class DirectoryListing:
    """What a save stores of `directory`, by relative path. docs/folders.md has the rules for symlinks."""

    def __init__(self, directory: Path) -> None:
        self._root = Path(os.path.realpath(directory))
        self._statuses: dict[str, os.stat_result] = {}  # of the files, in sorted order
        self._aliases: dict[str, list[str]] = {}  # the relative paths of each file, by its real path
        self.modes: dict[str, int] = {}  # of the files, and of the directories that contain any
        self.links: dict[str, str] = {}  # the symlinks to directories inside it, with their targets
        self._linked_entry_count = self._listed_bytes = 0
        with translate_os_errors("read", directory):
            self._add_directory(self._root, ".", ())
            self.files = self._open_files()

    def _add_directory(self, directory: Path, name: str, followed_links: tuple[Path, ...]) -> None:
        """`directory` is a real path, and `followed_links` are the symlinks that `name` passes through."""
        file_count, prefix = len(self._statuses), "" if name == "." else f"{name}/"
        with os.scandir(directory) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        # One symlink to a directory inside the root only gives other names to files that are stored anyway.
        if len(followed_links) > 1 or (followed_links and not directory.is_relative_to(self._root)):
            self._linked_entry_count += len(entries)
        if self._linked_entry_count > _MAX_LINKED_ENTRIES:
            raise StorageError(
                f"Cannot save {self._root}: its symlinks to directories, such as {followed_links[0]}, lead "
                f"to more than {_MAX_LINKED_ENTRIES:,} entries. Remove the symlinks from it. To save a "
                "symlink's target, give that directory a Folder of its own."
            )
        for entry in entries:
            if entry.name.startswith(RESERVED_PREFIX):
                continue
            with suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    self._add_directory(Path(entry), prefix + entry.name, followed_links)
                elif os.path.isfile(entry):
                    self._add_file(entry, prefix + entry.name)
                elif os.path.isdir(entry):
                    self._add_directory_link(Path(entry), prefix + entry.name, followed_links)
        if len(self._statuses) > file_count:
            self.modes[name] = directory.stat().st_mode & 0o777

    def _add_file(self, entry: os.DirEntry[str], name: str) -> None:
        if not is_run_object(entry.path, entry.path):
            status = self._statuses[name] = entry.stat()
            self.modes[name] = status.st_mode & 0o777
            self._listed_bytes += status.st_size
            real_path = os.path.realpath(entry) if entry.is_symlink() else entry.path
            self._aliases.setdefault(real_path, []).append(name)

    def _add_directory_link(self, link: Path, name: str, followed_links: tuple[Path, ...]) -> None:
        target = Path(os.path.realpath(link))
        if not followed_links and target.is_relative_to(self._root):
            self.links[name] = target.relative_to(self._root).as_posix()
        prefix = os.path.join(target, "")  # `is_relative_to` is too slow for thousands of symlinks
        if any(str(path).startswith(prefix) for path in (*followed_links, link)):
            if not target.is_relative_to(self._root):
                _warn_of_cycle(link, target)
            return
        previous_bytes = self._listed_bytes
        self._add_directory(target, name, (*followed_links, link))
        is_large = self._listed_bytes - previous_bytes > _LINKED_BYTES_WARNING_THRESHOLD
        if is_large and not target.is_relative_to(self._root):
            _warn_of_large_target(link, target)
        if name not in self.modes:  # an empty target is not stored, so the restored symlink would dangle
            self.links.pop(name, None)

    def _open_files(self) -> dict[str, SourceFile]:
        """Omit any file that is deleted before it is opened. All symlinks to a file share one version."""
        groups = sorted(self._aliases.values(), key=lambda names: self._statuses[names[0]].st_size)
        first_kept_open = len(groups) - _get_descriptor_budget()
        files: dict[str, SourceFile] = {}
        copier = FileCopier(self._root)
        for index, names in enumerate(groups):
            path, status = self._root / names[0], self._statuses[names[0]]
            with suppress(FileNotFoundError):
                is_copied = status.st_size <= SMALL_FILE_BYTES or index < first_kept_open
                files |= dict.fromkeys(names, copier.copy_file(path) if is_copied else OpenFile(path))
        return {name: files[name] for name in self._statuses if name in files}


def is_run_object(path: str, content_path: str | Path) -> bool:
    """Whether the file at the absolute `path`, whose bytes are in `content_path`, belongs to a stored run."""
    match = _RUN_KEY_PATTERN.search(path)
    if not match or not match["record"]:
        return bool(match)
    # A user's file may have a name like that of a log record.
    if match[1] != LOG_PREFIX:
        return False
    if os.path.isdir(f"{path[: match.start()]}/{MANIFEST_PREFIX}"):
        return True
    with open(content_path, "rb") as file:
        return b'{"xxh3":"'.startswith(file.read(9))


@cache
def _warn_of_cycle(link: Path, target: Path) -> None:
    _log.warning(
        "The symlink %s is not saved, because its target %s leads back to it. To save files from there, "
        "link to them or to their subdirectory instead.",
        *(link, target),
    )


@cache
def _warn_of_large_target(link: Path, target: Path) -> None:
    _log.warning(
        "Each save stores over %d GiB from %s, through the symlink %s. To omit that, move the symlink.",
        *(_LINKED_BYTES_WARNING_THRESHOLD >> 30, target, link),
    )


def _get_descriptor_budget() -> int:
    """Return half of the unused file descriptors. The rest are reserved for loaders and connections."""
    import psutil  # the CLI imports this module too, and must start quickly

    return max(0, os.sysconf("SC_OPEN_MAX") - int(psutil.Process().num_fds())) // 2
