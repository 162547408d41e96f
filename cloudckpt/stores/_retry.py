"""The store wrapper that retries transient failures with backoff and makes blocking requests cancellable."""

import copy
import io
import logging
import math
import mmap
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import tenacity

from cloudckpt._errors import StorageError
from cloudckpt.stores._protocol import Body, Entry, Store, Stream, Upload

# The main thread waits for other threads at this interval. Python runs signal handlers only on the main
# thread, and a signal does not wake it if it is delivered to another thread, or just before the wait.
POLL_SECONDS = 0.1
_log = logging.getLogger("cloudckpt")
type _Entries = list[Entry]  # inside the class, `list` is the method
_DELETES_PER_TRY = 100
_MAX_PRIVATE_READ_BYTES = 1 << 20
_PROGRESS_BYTES = 1 << 20  # of a request body, which count as one unit of progress
_jitter = random.SystemRandom()  # never the global generator, which the job seeds and restores

# Takes the elapsed seconds of a call, including retries, and raises to cancel the call.
type CancellationCheck = Callable[[float], None]


def call_cancellable[T](
    call: Callable[[], T], check: Callable[[], None], interrupt: Callable[[], None] | None = None
) -> T:
    """Run `call` on a new thread, and wait until it returns or `check` raises.

    After `check` raises, the call keeps running in the background unless `interrupt` is given.
    """
    future: Future[T] = Future()

    def run(future: "Future[T]") -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            del future  # break the reference cycle through the traceback

    try:
        try:
            threading.Thread(target=run, args=[future], name="cloudckpt-request", daemon=True).start()
        except RuntimeError:  # interpreter shutdown, or the thread limit
            run(future)
        while not wait([future], POLL_SECONDS).done:
            check()
    except BaseException:
        if not future.cancel() and interrupt:
            with suppress(OSError, RuntimeError, ValueError):  # the read has just completed
                interrupt()
            wait([future])
        raise
    try:
        return future.result()
    finally:
        # An error's traceback references this frame. That cycle would keep every caller's frame alive, and
        # with them the user's state.
        del future


class RetryingStore:
    """Wraps an adapter, and retries a call with backoff for `retry_for` seconds after its first failure."""

    def __init__(self, adapter: Store, uri: str, retry_for: float) -> None:
        self.adapter = adapter
        self.uri = uri
        self.retry_limit: Callable[[], float] = lambda: math.inf  # may shorten `retry_for` at any moment
        self.progress_count = 0  # changes when a call succeeds, or a cancellable upload sends a block
        # Whether a read that cannot be interrupted is cancellable too. That costs a copy of its bytes.
        self.abandons_reads = False
        self._retry_for = retry_for
        self._cancellation_checks: list[CancellationCheck] = []

    def clone(self) -> "RetryingStore":
        """Return a wrapper of the same adapter with independent `cancel_when` blocks."""
        other = copy.copy(self)
        other._cancellation_checks = []
        return other

    @contextmanager
    def cancel_when(self, check: CancellationCheck) -> Iterator[None]:
        """Cancel each call that any thread starts inside this block, even a blocked one, when `check` raises.

        A cancelled request may still take effect, like one that has timed out.
        """
        self._cancellation_checks.append(check)
        try:
            yield
        finally:
            self._cancellation_checks.remove(check)

    def call_once[T](self, call: Callable[[], T], interrupt: Callable[[], None] | None = None) -> T:
        """Call without retries. After a cancellation the call keeps running, unless `interrupt` ends it."""
        if not self._cancellation_checks:
            return call()
        return call_cancellable(call, self._make_cancellation_check(), interrupt)

    def call_with_retry[T](self, call: Callable[[], T], *, cancellable: bool = True) -> T:
        """Retry transient failures. Unless `cancellable`, cancellation takes effect only between attempts."""
        check = self._make_cancellation_check()
        needs_thread = cancellable and self._cancellation_checks
        check()

        def attempt() -> T:
            result = call_cancellable(call, check) if needs_thread else call()
            self.progress_count += 1
            return result

        try:
            return attempt()  # most calls succeed, and tenacity's set-up would hold the GIL for each
        except StorageError as error:
            if not error.transient or not self._retry_for:
                raise
            _log.debug("Trying again: %s", error)
        check()
        return self._retry_with_backoff(attempt, check)

    def _make_cancellation_check(self) -> Callable[[], None]:
        """Return a function that raises once a call that starts now is cancelled."""
        checks, started_at = self._cancellation_checks.copy(), time.monotonic()

        def check() -> None:
            for registered in checks:
                if registered in self._cancellation_checks:
                    registered(time.monotonic() - started_at)

        return check

    def _retry_with_backoff[T](self, attempt: Callable[[], T], check: Callable[[], None]) -> T:
        failed_at = time.monotonic()

        def is_expired() -> bool:
            return time.monotonic() - failed_at >= min(self._retry_for, self.retry_limit())

        def sleep(seconds: float) -> None:
            deadline = time.monotonic() + seconds
            while (remaining := deadline - time.monotonic()) > 0 and not is_expired():
                time.sleep(min(remaining, POLL_SECONDS))
                check()

        max_delay = tenacity.wait_exponential(multiplier=0.1, max=min(10, self._retry_for / 10))
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, StorageError) and error.transient
            ),
            wait=lambda state: _jitter.uniform(0, max_delay(state)),
            stop=lambda _: is_expired(),
            sleep=sleep,
            reraise=True,
        )(attempt)

    def create(self, key: str, data: bytes) -> bool:
        """False may also mean that an earlier attempt of this call wrote the object."""
        return self.call_with_retry(lambda: self.adapter.create(key, data))

    def upload(self, key: str, body: Body, *, replace: bool = False) -> Upload:
        body = _MonitoredBody(self, body) if self._cancellation_checks else body
        upload = self.call_with_retry(lambda: self.adapter.upload(key, body, replace=replace))
        return _RetryingUpload(self, upload)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> io.BufferedReader:
        """Open a byte range as a file. After a connection failure, reading resumes at the current offset."""
        return io.BufferedReader(_ResumingStream(self, key, start, stop), buffer_size=128 * 1024)

    def list(self, folder: str) -> _Entries:
        return self.call_with_retry(lambda: [*self.adapter.list(folder)])

    def walk(self) -> _Entries:
        """List the objects at any depth, or only those at the top level if the adapter has no `walk`."""
        walk = getattr(self.adapter, "walk", partial(self.adapter.list, ""))
        return self.call_with_retry(lambda: [*walk()])

    def folders(self, folder: str) -> Sequence[str] | None:
        """List the direct subdirectories of `folder`, each ending in "/". None if the adapter cannot."""
        folders = getattr(self.adapter, "folders", None)
        return None if folders is None else self.call_with_retry(lambda: sorted(set(folders(folder))))

    def has_matching_key(self, folder: str, predicate: Callable[[str], bool]) -> bool:
        """Whether a key directly in `folder` satisfies `predicate`. The listing stops at the first match."""
        return self.call_with_retry(lambda: any(predicate(entry.key) for entry in self.adapter.list(folder)))

    def with_prefix(self, prefix: str) -> "RetryingStore":
        """Return a read-only view below `prefix`, which need not be valid in a URI. It shares connections."""
        other = self.clone()
        if prefix:
            other.adapter = cast(Store, _PrefixedReader(self.adapter, prefix))
            other.uri = f"{self.uri.rstrip('/')}/{prefix[:-1]}"
        return other

    def remove_if_empty(self, folder: str) -> None:
        """Remove an empty directory. Only a file system adapter has such directories, and this method."""
        if remove := getattr(self.adapter, "remove_if_empty", None):
            remove(folder)

    def delete(self, keys: Sequence[str]) -> None:
        # Each key may need a request, so a long list that restarted after each failure might never finish.
        for start in range(0, len(keys), _DELETES_PER_TRY):
            self.call_with_retry(partial(self.adapter.delete, keys[start : start + _DELETES_PER_TRY]))

    def abort_uploads(self, doomed: Callable[[str], bool]) -> None:
        self.call_with_retry(lambda: self.adapter.abort_uploads(doomed))


class _MonitoredBody:
    """A `Body` that counts its blocks as progress, which distinguishes a slow upload from a blocked one."""

    def __init__(self, store: RetryingStore, body: Body) -> None:
        self._store, self._body, self.size = store, body, body.size

    def views(self, start: int, stop: int) -> Iterator[memoryview]:
        for view in self._body.views(start, stop):
            for offset in range(0, view.nbytes, _PROGRESS_BYTES):
                yield view.cast("B")[offset : offset + _PROGRESS_BYTES]
                self._store.progress_count += 1


class _RetryingUpload:
    def __init__(self, store: RetryingStore, upload: Upload) -> None:
        self._store, self._upload, self.parts = store, upload, upload.parts

    def send(self, part: int) -> None:
        self._store.call_with_retry(lambda: self._upload.send(part))

    def finish(self) -> None:
        self._store.call_with_retry(self._upload.finish)

    def abort(self) -> None:
        # No retries: the save has already failed, and garbage collection removes what remains.
        self._store.call_once(self._upload.abort)


class _ResumingStream(io.RawIOBase):
    """A byte range of an object that is reopened at the current offset after a failure."""

    def __init__(self, store: RetryingStore, key: str, start: int, stop: int | None) -> None:
        self._store, self._key, self._position, self._stop = store, key, start, stop
        self._stream: Stream | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._stop is not None and self._position >= self._stop:
            return 0
        count = self._store.call_with_retry(lambda: self._read_once(memoryview(buffer)), cancellable=False)
        self._position += count
        return count

    def _read_once(self, buffer: memoryview) -> int:
        store = self._store
        if self._stream is None:
            self._stream = store.call_once(partial(store.adapter.read, self._key, self._position, self._stop))
        try:
            # A read must never continue in the background, since it would keep writing to `buffer`.
            if interrupt := getattr(self._stream, "interrupt", None):
                return store.call_once(partial(self._stream.readinto, buffer), interrupt)
            if not (store.abandons_reads and len(buffer)):
                return self._stream.readinto(buffer)
            # A `bytearray` would be filled with zeros, and then stay resident in each thread's malloc arena.
            private_buffer = memoryview(mmap.mmap(-1, min(len(buffer), _MAX_PRIVATE_READ_BYTES)))
            count = store.call_once(partial(self._stream.readinto, private_buffer))
            buffer[:count] = private_buffer[:count]
            return count
        except StorageError:
            self._close_stream()
            raise

    def _close_stream(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def close(self) -> None:
        self._close_stream()
        super().close()


class _PrefixedReader:
    """The `read` and `list` of a `Store`, for the objects below `prefix`, which ends in "/"."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def read(self, key: str, start: int = 0, stop: int | None = None) -> Stream:
        return self._store.read(self._prefix + key, start, stop)

    def list(self, folder: str) -> Iterator[Entry]:
        for key, size in self._store.list(self._prefix + folder):
            yield Entry(key.removeprefix(self._prefix), size)
