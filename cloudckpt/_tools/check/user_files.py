"""Restore the user's files that a check's job has changed, and find those that have no copy to restore."""

import filecmp
import inspect
import os
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from xxhash import xxh3_64_intdigest

from cloudckpt._errors import ConfigError
from cloudckpt._training.check import originals

_MAX_WATCHED_FILES = 10_000  # the working directory may contain a dataset
_TAIL_BYTES = 4096
# The job's own `sitecustomize` still runs. If there is none, `site` ignores the ImportError.
_STARTUP_SOURCE = """
install_write_hooks({!a})
sys.path.remove(os.path.dirname(__file__))
del sys.modules["sitecustomize"]
import sitecustomize
"""


class FileGuard:
    """Guards the user's files for one check. Its temporary `directory` must be on the job's PYTHONPATH."""

    def __init__(self, directory: str) -> None:
        self._originals = Path(directory, originals.ORIGINALS_DIRECTORY)
        self._originals.mkdir()
        source = inspect.getsource(originals) + _STARTUP_SOURCE.format(directory)
        self._watched: dict[str, tuple[os.stat_result, int]] = {}
        for path in islice(_iter_files(os.getcwd()), _MAX_WATCHED_FILES):
            with suppress(OSError):
                status = os.stat(path)
                self._watched[path] = status, _hash_tail(path, status.st_size)
        Path(directory, "sitecustomize.py").write_text(source)

    def restore_originals(self) -> None:
        """After an error, the caller must keep the temporary directory."""
        failures = []
        for original in self._originals.glob(f"*{originals.ORIGINAL_SUFFIX}"):
            path = os.fsdecode(original.with_suffix("").read_bytes())
            try:
                if path and not (os.path.isfile(path) and filecmp.cmp(original, path, shallow=False)):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    os.replace(shutil.copy2(original, Path(path).with_name(original.name)), path)
                with suppress(OSError):  # the job wrote equal bytes, perhaps to a file of another owner
                    shutil.copystat(original, path)
            except OSError as error:
                failures.append(f"{original} to {path} ({error.strerror})")
        if failures:
            raise ConfigError(
                f"The check could not restore files that the job changed. Copy {', and '.join(failures)}."
            )

    def find_overwritten_paths(self) -> list[str]:
        """Return the watched files that were removed, or changed other than by an append."""
        return sorted(path for path, before in self._watched.items() if not _is_intact(path, *before))


def _iter_files(root: str) -> Iterator[str]:
    """Yield the regular files under `root`, breadth first, except hidden ones and bytecode."""
    directories = deque([root])
    while directories:
        with suppress(OSError), os.scandir(directories.popleft()) as entries:
            for entry in islice(entries, _MAX_WATCHED_FILES // 10):
                if entry.name.startswith((".", "__pycache__")):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)
                elif entry.is_file(follow_symlinks=False):  # a tracker retargets its symlinks in each launch
                    yield entry.path


def _hash_tail(path: str, size: int) -> int:
    with open(path, "rb") as file:
        return xxh3_64_intdigest(file.read(size - file.seek(max(0, size - _TAIL_BYTES))))


def _is_intact(path: str, before: os.stat_result, tail_hash: int) -> bool:
    with suppress(OSError):
        status = os.stat(path)
        if (status.st_size, status.st_mtime_ns) == (before.st_size, before.st_mtime_ns):
            return True
        is_tail_enough = status.st_size > before.st_size or before.st_size <= _TAIL_BYTES
        return is_tail_enough and _hash_tail(path, before.st_size) == tail_hash
    return False
