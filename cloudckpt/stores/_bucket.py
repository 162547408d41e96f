"""The base classes of the clouds' stores and API clients: options, connections and error classification."""

import io
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal
from urllib.parse import urlsplit

from cloudckpt._config.values import parse_boolean, validate_keys
from cloudckpt._errors import ConfigError, NotFoundError, StorageError
from cloudckpt.stores._backend import DATA_PREFIX
from cloudckpt.stores._http import TRANSIENT_STATUSES
from cloudckpt.stores._protocol import Entry, Stream

BUSY_ADVICE = "The service is busy or unavailable. Try again later."
CORRUPTION_ADVICE = (
    "The bytes changed on their way. Check the network, and that nothing alters the state in a save."
)
PUBLIC_BUCKET_ADVICE = "To read a public bucket, set the storage option anonymous to true."
REQUESTER_PAYS_ADVICE = "For a requester-pays bucket, set the storage option requester_pays to true."
RETRY_LATER_ADVICE = "That service is busy or down. Try again later."
_CREDENTIAL_GRACE_SECONDS = 3.0
_MAX_OPTION_LENGTH = 2048  # the length of the longest KMS key name
_FLAG_NAMES = ("anonymous", "requester_pays")

# Why an SDK has no credentials: a credential service is unavailable or rejected the request, no source of
# credentials was found, or it is either an outage or a misconfiguration, like a failed credential process.
type FailureCause = Literal["outage", "denied", "missing", "unknown"]
# A cause and a message. It never quotes an SDK's message, which may contain secrets.
type CredentialFailure = tuple[FailureCause, str]
type ListingPage = tuple[Iterable[tuple[str, int]], Iterable[str]]  # names with sizes, and common prefixes


class BucketClient[Connection](ABC):
    """Sends each request for one bucket once, and raises only cloudckpt's errors."""

    service: str
    option_names: Collection[str]  # the cloud's own storage options, which are strings

    def __init__(self, uri: str, options: Mapping[str, Any], timeout: float, pool_size: int) -> None:
        scheme, _, path = uri.partition("://")
        self.bucket, _, prefix = path.partition("/")
        self.uri, self.prefix = f"{scheme}://{self.bucket}", prefix and prefix + "/"
        names = [*self.option_names, "endpoint_url", "kms_key", "storage_class", *_FLAG_NAMES]
        validate_keys(f"{self.service} storage option", options, names)
        self.options = _parse_string_options(options)
        self._anonymous, self._requester_pays = (_parse_flag(name, options.get(name)) for name in _FLAG_NAMES)
        if self._anonymous and self._requester_pays:
            raise ConfigError(
                "The storage options anonymous and requester_pays are both true, but a requester-pays bucket "
                "needs credentials to bill. Remove one of them."
            )
        self._timeout, self._pool_size = timeout, pool_size
        self._has_succeeded = False
        self._first_unknown_failure_at: float | None = None
        # By process id, since a forked child must not share its parent's sockets or inherit a held lock.
        self._connections: dict[int, Connection] = {}
        self._locks: dict[int, threading.Lock] = {}

    @abstractmethod
    def _create_connection(self) -> Connection: ...

    def get_connection(self) -> Connection:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            if pid not in self._connections:
                self._connections[pid] = self._create_connection()
            return self._connections[pid]

    def _discard_connection(self, stale: Connection) -> None:
        """Make the next request reload the credentials, unless another thread has replaced `stale`."""
        pid = os.getpid()
        with self._locks[pid]:
            if self._connections.get(pid) is stale:
                del self._connections[pid]

    def _make_credential_error(self, action: str, cause: FailureCause, message: str) -> StorageError:
        """Once a request has succeeded, the configuration is valid, and only a denial is permanent.

        Before that, an unknown cause is retried for `_CREDENTIAL_GRACE_SECONDS`, which covers a brief outage
        and still reports a misconfiguration promptly.
        """
        transient = cause == "outage" or (self._has_succeeded and cause != "denied")
        if cause == "unknown" and not transient:
            self._first_unknown_failure_at = self._first_unknown_failure_at or time.monotonic()
            transient = time.monotonic() - self._first_unknown_failure_at < _CREDENTIAL_GRACE_SECONDS
        return StorageError(f"Cannot {action}: {message}", transient=transient)

    def _classify_status(self, status: int, permission: str, denial_advice: str) -> tuple[bool, str]:
        """Return whether an HTTP error is transient, and the advice for it."""
        if status in TRANSIENT_STATUSES or status == 409:
            return True, BUSY_ADVICE
        if status not in (401, 403):
            return False, "Check the endpoint and the storage options."
        if self._anonymous:
            return False, (
                f"The storage option anonymous sends no credentials, and the bucket does not grant "
                f"{permission} to everyone. Remove the option to use your credentials."
            )
        return False, denial_advice


class BucketStore[Api: BucketClient[Any]](ABC):
    """The `Store` for a prefix of a bucket. An object's *name* is that prefix followed by its key."""

    def __init__(self, api: Api) -> None:
        self.api, self.bucket, self.prefix = api, api.bucket, api.prefix
        self.storage_class = api.options.get("storage_class", "").upper()

    @abstractmethod
    def _open_range(self, name: str, start: int, stop: int | None) -> Stream | None:
        """Return None if the object does not exist."""

    @abstractmethod
    def _iter_pages(self, prefix: str, delimiter: str | None) -> Iterator[ListingPage]: ...

    @abstractmethod
    def _delete_object(self, name: str) -> None: ...

    def _uses_storage_class(self, key: str) -> bool:
        """Only data objects get the storage class, since colder classes bill a minimum size per object."""
        return bool(self.storage_class) and key.startswith(DATA_PREFIX)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> Stream:
        if stop is not None and stop <= start:
            return io.BytesIO()
        if (stream := self._open_range(self.prefix + key, start, stop)) is None:
            raise NotFoundError(f"{self.api.uri}/{self.prefix}{key} does not exist.")
        return stream

    def list(self, folder: str) -> Iterator[Entry]:
        return self._iter_entries(self.prefix + folder, "/")

    def walk(self) -> Iterator[Entry]:
        return self._iter_entries(self.prefix, None)

    def folders(self, folder: str) -> Iterator[str]:
        for _, prefixes in self._iter_pages(self.prefix + folder, "/"):
            yield from (prefix.removeprefix(self.prefix) for prefix in prefixes)

    def _iter_entries(self, prefix: str, delimiter: str | None) -> Iterator[Entry]:
        for objects, _ in self._iter_pages(prefix, delimiter):
            for name, size in objects:
                if name != prefix:  # web consoles create an empty object as a directory marker
                    yield Entry(name.removeprefix(self.prefix), size)

    def delete(self, keys: Sequence[str]) -> None:
        names = [self.prefix + key for key in keys]
        with ThreadPoolExecutor(16, "cloudckpt-delete") as pool:
            try:
                results = pool.map(self._delete_object, names)
            except RuntimeError:  # no thread can start during interpreter shutdown
                results = map(self._delete_object, names)
            list(results)


def _parse_string_options(options: Mapping[str, Any]) -> dict[str, str]:
    """Return the options that are set, except the flags. No error quotes a value, which may be a secret."""
    parsed = {}
    for name, value in options.items():
        if name in _FLAG_NAMES:
            continue
        if not isinstance(value, str | os.PathLike | None):
            raise ConfigError(f"The storage option {name} must be a string, not {type(value).__name__}.")
        if text := os.fspath(value or "").strip():
            parsed[name] = text
        if name == "endpoint_url" and text and not _is_valid_endpoint(text):
            raise ConfigError("endpoint_url must look like https://host:port, with no credentials or query.")
        if len(text) > _MAX_OPTION_LENGTH or re.search(r"[\x00-\x1f\ud800-\udfff]", text):
            limit = f"one line of text, of at most {_MAX_OPTION_LENGTH} characters"
            raise ConfigError(f"The storage option {name} must be {limit}.")
    return parsed


def _is_valid_endpoint(text: str) -> bool:
    try:
        url = urlsplit(text)
        has_address = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return has_address and "@" not in url.netloc and not url.query


def _parse_flag(name: str, value: object) -> bool:
    try:
        return value not in (None, "") and parse_boolean(name, value)
    except ConfigError:  # its message quotes the value, which may be a misplaced secret
        raise ConfigError(f"The storage option {name} must be true or false.") from None
