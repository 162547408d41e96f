"""The checks of `doctor`. Writers, readers and garbage collection ignore the keys of its test objects."""

import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from cloudckpt._config.uri import get_scheme
from cloudckpt._config.values import format_size
from cloudckpt._errors import CheckpointError, NotFoundError, StorageError
from cloudckpt._format import keys
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.maintenance.verification import find_corrupted_chunks
from cloudckpt._repository.runtime import parallel_map
from cloudckpt._repository.transfer.chunks import Chunk, ChunkPack
from cloudckpt._repository.transfer.progress import show_progress
from cloudckpt._repository.transfer.upload import upload_objects
from cloudckpt.stores._inspector import BucketInspector, CheckResult
from cloudckpt.stores._registry import get_backend

_OBJECT_COUNT, _CHUNKS_PER_OBJECT = 3, 5
_CHUNK_BYTES = 4 << 20  # an object of 20 MiB is a multipart upload on S3
_REQUIRED_PREFIXES = (keys.LOG_PREFIX, keys.MANIFEST_PREFIX, keys.DATA_PREFIX, keys.ANNOTATION_PREFIX)
_TEST_PAYLOAD = b"Written by `cloudckpt doctor`. Safe to delete.\n"
_SMALL_WRITE_CHECKS = ("write", "read back", "create-if-absent", "free space", "write log")
_WRITE_CHECKS = (*_SMALL_WRITE_CHECKS, "multipart", "throughput")


def diagnose_location(location: Location) -> list[CheckResult]:
    probe = _LocationProbe(location)
    if probe.run_check("list", probe.check_list):
        probe.run_check("read", probe.check_read)
        try:
            if probe.check_settings():
                probe.run_write_checks()
        finally:
            if probe.cleanup_keys:
                probe.run_check("clean-up", probe.delete_test_objects)
    completed = {check.name for check in probe.checks}
    skipped = [name for name in _WRITE_CHECKS if name not in completed]
    return probe.checks + [CheckResult(name, "skip", probe.skip_reason) for name in skipped]


class _LocationProbe:
    """Runs the checks on one location, and records the keys that it writes for the cleanup."""

    def __init__(self, location: Location) -> None:
        self.checks: list[CheckResult] = []
        self._is_local = get_scheme(location.uri) == "file"
        self.skip_reason = "Fix the failure above first."
        self._location = location
        self._inspector: BucketInspector[Any] | None = None
        self._object_name = f"doctor-{location.runtime.generate_id()}"
        self._test_key = keys.MANIFEST_PREFIX + self._object_name
        self.cleanup_keys: list[str] = []  # keys that may exist now
        self._test_directory: Path | None = None

    def run_check(self, name: str, check: Callable[[], str | CheckResult]) -> bool:
        """Record the result of `check`, which returns its finding or raises. Return False if it failed."""
        try:
            result = check()
        except CheckpointError as error:
            result = CheckResult(name, "fail", str(error))
        self.checks.append(result if isinstance(result, CheckResult) else CheckResult(name, "ok", result))
        return self.checks[-1].status != "fail"

    def check_list(self) -> str:
        self._location.store.list(keys.MANIFEST_PREFIX)
        return "The directory can be listed." if self._is_local else "The credentials work."

    def check_read(self) -> str:
        try:
            with self._location.store.read(keys.LOG_PREFIX + self._object_name) as file:
                file.read(1)
        except NotFoundError:
            latest = self._location.read_head().latest_commit
            return f"The latest checkpoint is {latest.summary}." if latest else "There is no checkpoint yet."
        raise StorageError("The store served an object that does not exist. Check the endpoint.")

    def check_settings(self) -> bool:
        """Return whether the test objects may be written."""
        location, backend = self._location, get_backend(self._location.uri)
        if backend is None or backend.inspector_class is None:
            return True
        cls: type[BucketInspector[Any]] = backend.import_class(backend.inspector_class, location.uri)
        self._inspector = cls(location.store.adapter, _REQUIRED_PREFIXES, location.tuning.request_timeout)
        self.checks += self._inspector.check_settings()
        if not self._inspector.allows_test_objects:
            self.skip_reason = "Nothing is written to this bucket, for the reason above."
        return self._inspector.allows_test_objects

    def run_write_checks(self) -> None:
        if self._is_local:
            self._use_test_directory()
        # Test deletion first, so that nothing is written that cannot be removed.
        if not (self.run_check("delete", self._check_delete) and self.run_check("write", self._check_write)):
            return
        readable = self.run_check("read back", self._check_read_after_write)
        self.run_check("create-if-absent", self._check_conditional_create)
        # A lock is detectable only on an existing object, so delete a small one before writing large ones.
        if not self.run_check("free space", self._check_space_reclaimed):
            return
        reclaims_space = self.checks[-1].status == "ok"
        self.run_check("write log", self._check_log_write)
        can_abort = True
        if self._inspector and self._inspector.lists_uploads:
            can_abort = self.run_check("abort", partial(self._check_upload_abort, self._inspector))
        if can_abort and readable and reclaims_space:
            self._check_multipart_transfer()

    def _use_test_directory(self) -> None:
        """Test in a temporary directory. Creating and removing the run's own could break a starting job."""
        root = Path(self._location.uri)
        for directory in (root / name for name in (keys.LOG_PREFIX, keys.MANIFEST_PREFIX, keys.DATA_PREFIX)):
            if directory.is_dir() and not os.access(directory, os.W_OK | os.X_OK):
                detail = f"{directory} is not writable. Check its owner and permissions."
                self.checks.append(CheckResult("write", "fail", detail))
        parent = next(path for path in [root, *root.parents] if path.is_dir())
        self._test_directory = parent / f".{self._object_name}"
        self._location = Location.open(self._test_directory, None, self._location.tuning)

    def _check_delete(self) -> str:
        test_keys = [self._test_key, keys.DATA_PREFIX + self._object_name]
        self._location.store.delete(test_keys)
        self.cleanup_keys += test_keys
        return "Pruning is allowed."

    def _check_write(self) -> str:
        self._location.store.create(self._test_key, _TEST_PAYLOAD)
        return "Objects can be created."

    def _check_read_after_write(self) -> str:
        key = self._test_key
        with self._location.store.read(key) as file:
            if file.read(2 * len(_TEST_PAYLOAD)) != _TEST_PAYLOAD:
                raise StorageError("The store returned other bytes than it was given. Check the endpoint.")
        if key not in {entry.key for entry in self._location.store.list(keys.MANIFEST_PREFIX)}:
            raise StorageError("A new object is not listed at once. Use a store with consistent listings.")
        return "A new object is read and listed at once."

    def _check_conditional_create(self) -> str | CheckResult:
        if not self._location.store.create(self._test_key, _TEST_PAYLOAD):
            return "A second writer is fenced off."
        detail = "The store overwrites instead, so fencing is off. Never run two jobs on one URI at once."
        return CheckResult("create-if-absent", "warn", detail)

    def _check_space_reclaimed(self) -> str | CheckResult:
        key = self._test_key
        if self._inspector:
            self._inspector.detect_versioning(key)
        self._location.store.delete([key])
        if not self._inspector or not (reason := self._inspector.delete_versions([key])):
            return "A test object can be removed again."
        if self._inspector.expires_versions:
            return "A lifecycle rule removes what is deleted."
        self.skip_reason = "Large test objects are not written, since they might stay for ever."
        detail = f"A deleted object stays as an old version, and no rule is known to remove it. {reason}"
        return CheckResult("free space", "warn", detail)

    def _check_log_write(self) -> str | CheckResult:
        key = keys.LOG_PREFIX + self._object_name
        try:
            self._location.store.delete([key])
        except StorageError as error:
            if error.transient:
                raise
            detail = "These credentials cannot delete in log/, as is right for a job, so it was not tried."
            return CheckResult("write log", "skip", detail)
        self.cleanup_keys.append(key)
        self._location.store.create(key, _TEST_PAYLOAD)
        return "Checkpoints can be committed."

    def _check_upload_abort(self, inspector: BucketInspector[Any]) -> str:
        inspector.require_abort_permission(keys.DATA_PREFIX + self._object_name)
        self._location.store.abort_uploads(lambda key: False)
        return "Unfinished uploads can be listed and aborted."

    def _check_multipart_transfer(self) -> None:
        location, threads = self._location, self._location.tuning.concurrency
        blocks = [memoryview(os.urandom(_CHUNK_BYTES)) for _ in range(_CHUNKS_PER_OBJECT)]
        pack = ChunkPack([Chunk(len(block), block, hash=xxh3_128_hexdigest(block)) for block in blocks])
        extents = pack.get_extents()
        names = [f"{keys.DATA_PREFIX}{self._object_name}-{number}" for number in range(_OBJECT_COUNT)]
        self.cleanup_keys += names
        total, times = pack.size * _OBJECT_COUNT, [time.perf_counter()]

        def transfer_objects() -> str:
            with show_progress("Measuring", 2 * total) as advance:
                upload_objects(location, dict.fromkeys(names, pack), advance, threads)
                times.append(time.perf_counter())

                def verify_object(key: str) -> bool:
                    return not find_corrupted_chunks(location, key, extents, advance, _CHUNKS_PER_OBJECT)

                if not all(parallel_map(verify_object, names, threads)):
                    raise StorageError("A large object came back changed. Check the endpoint and any proxy.")
                times.append(time.perf_counter())
            return "Large objects upload and download intact."

        if self.run_check("multipart", transfer_objects):
            up, down = (format_size(total / (times[n + 1] - times[n])) for n in (0, 1))
            detail = f"{up}/s up and {down}/s down, over {format_size(total)}."
            self.checks.append(CheckResult("throughput", "ok", detail))

    def delete_test_objects(self) -> str | CheckResult:
        try:
            self._location.store.delete(self.cleanup_keys)
            if self._test_directory and self._test_directory.exists():
                shutil.rmtree(self._test_directory)
        except (StorageError, OSError) as error:
            objects = f"the objects named {self._object_name}* under {self._location.uri}"
            raise StorageError(f"{error} Delete {self._test_directory or objects} by hand.") from None
        if self._inspector and (reason := self._inspector.delete_versions(self.cleanup_keys)):
            detail = f"Old versions of the test objects stay until a lifecycle rule expires them. {reason}"
            return CheckResult("clean-up", "warn", detail)
        return "The test objects are deleted."
