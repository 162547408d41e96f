"""Copy each of the user's files before the job first changes it, so that the command can restore it.

The command also installs this source as the job's `sitecustomize`, so it imports only the standard library.
"""

import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

ORIGINALS_DIRECTORY = "originals"  # it has the path of each changed file in NAME, and a copy in NAME.original
ORIGINAL_SUFFIX = ".original"
_SYSTEM_DIRECTORIES = "/dev/", "/proc/", "/sys/"
# If the command upgrades a package, a restore of the old files would mix two versions of it.
_PYTHON_DIRECTORIES = "/__pycache__/", "/site-packages/", "/dist-packages/"
# These functions, by module, open their second argument in native code, with no audit event.
_NATIVE_WRITERS = {
    **dict.fromkeys(("torch", "torch.serialization"), "save"),
    **dict.fromkeys(("safetensors", "safetensors.torch", "safetensors.numpy"), "serialize_file"),
}


def install_write_hooks(check_directory: str) -> "Callable[[Any], None]":
    """Return the function that copies a path. If it fails, it aborts the operation that would change that."""
    excluded_directories = (*_SYSTEM_DIRECTORIES, os.path.realpath(check_directory) + os.sep)

    def copy_originals(target: Any, *, is_recursive: bool = False) -> None:
        if not isinstance(target, (str, bytes, os.PathLike)):  # a file descriptor or a buffer
            return
        path = os.path.realpath(os.fsdecode(target))
        if path.startswith(excluded_directories) or any(name in path for name in _PYTHON_DIRECTORIES):
            return
        _copy_original(path, Path(check_directory, ORIGINALS_DIRECTORY))
        for directory, _, names in os.walk(path) if is_recursive else ():
            for name in names:
                copy_originals(os.path.join(directory, name))

    @cache  # `pickle` requires that all names of a function are one object
    def wrap_writer(write: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(write)
        def copy_and_write(*arguments: Any, **options: Any) -> Any:
            copy_originals(arguments[1] if arguments[1:] else options.get("f", options.get("filename")))
            return write(*arguments, **options)

        vars(copy_and_write)["copies_originals"] = True
        return copy_and_write

    def wrap_imported_writers() -> None:
        for module_name, name in _NATIVE_WRITERS.items():
            namespace = getattr(sys.modules.get(module_name), "__dict__", {})
            if name in namespace and not hasattr(namespace[name], "copies_originals"):
                namespace[name] = wrap_writer(namespace[name])

    def handle_audit_event(event: str, arguments: "tuple[Any, ...]") -> None:
        if event == "exec":  # a module is about to run, and may bind a writer of an imported one
            wrap_imported_writers()
        elif event == "open":
            path, _, flags = arguments
            # An append needs no copy. A new file is recorded, so that its later rename restores nothing.
            is_append = flags & os.O_APPEND and not flags & os.O_TRUNC and os.path.exists(path)
            if flags & (os.O_WRONLY | os.O_RDWR) and not is_append:
                copy_originals(path)
        # With a `dir_fd`, as inside `shutil.rmtree`, the path is not relative to the working directory.
        elif event == "os.truncate" or (event == "os.remove" and arguments[1] < 0):
            copy_originals(arguments[0])
        elif event == "os.rename":
            copy_originals(arguments[0], is_recursive=True)
            copy_originals(arguments[1])
        elif event == "shutil.rmtree":
            copy_originals(arguments[0], is_recursive=True)

    wrap_imported_writers()
    sys.addaudithook(handle_audit_event)
    return copy_originals


def _copy_original(path: str, directory: Path) -> None:
    """Record `path` once for all processes and launches. A file that the job creates has no copy."""
    record_path = directory / hashlib.sha256(os.fsencode(path)).hexdigest()
    with record_path.open("ab", buffering=0) as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        try:
            if not record_path.stat().st_size:
                if os.path.isfile(path):
                    shutil.copy2(path, record_path.with_suffix(ORIGINAL_SUFFIX))
                record.write(os.fsencode(path))  # last, since it marks the copy as complete
        finally:
            fcntl.flock(record, fcntl.LOCK_UN)  # a forked worker may hold the descriptor
