"""The protocols that a storage adapter implements.

A key is a relative path such as `data/000000000007-1f2e`. An adapter attempts each call once, with a timeout,
and is thread-safe and fork-safe. It raises `StorageError` for every failure, with `transient=True` if a retry
may succeed. The one exception is a missing *key*, which raises `NotFoundError`; a missing bucket or a denied
request never does.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class Entry(NamedTuple):
    """One object of a listing.

    Attributes:
        key: The object's path from the store's root.
        size: The object's size in bytes.
    """

    key: str
    size: int


class Body(Protocol):
    """Bytes to upload. They can be read any number of times, from several threads."""

    @property
    def size(self) -> int:
        """The length in bytes."""

    def views(self, start: int, stop: int) -> Iterator[memoryview]:
        """Iterate over a byte range.

        Args:
            start: The offset of the first byte.
            stop: The offset after the last byte.

        Returns:
            Views of the bytes, in order. A view is valid until the next one is requested.
        """


class Stream(Protocol):
    """An open byte range of one object."""

    def readinto(self, buffer: memoryview, /) -> int:
        """Read the next bytes.

        Args:
            buffer: The destination, which need not be filled completely.

        Returns:
            The number of bytes read. 0 only at the end of the range or of the object.

        Raises:
            StorageError: The read failed. A truncated response is a transient error.
        """

    def close(self) -> None:
        """Release the connection or the file."""


class Upload(Protocol):
    """The upload of one object. Nothing is visible under its key until the object is complete."""

    @property
    def parts(self) -> int:
        """The number of parts that `send` must send; at least 1."""

    def send(self, part: int) -> None:
        """Send one part. Parts are sent in any order, concurrently, and again after a failure.

        Args:
            part: The index of the part, from 0.

        Raises:
            StorageError: The request failed.
        """

    def finish(self) -> None:
        """Make the object durable and visible. A retry succeeds if only the response was lost.

        Raises:
            StorageError: The request failed.
        """

    def abort(self) -> None:
        """Discard the sent parts, unless the object is already complete, as it may be after the last `send`.

        Raises:
            StorageError: The request failed.
        """


class Store(Protocol):
    """The objects under one URI, with consistent reads and listings.

    Two more methods are optional. `folders(folder)` yields the direct subdirectories of `folder`, each as a
    path from the store's root that ends in "/". `cloudckpt.runs` needs it to search below a prefix. `walk()`
    yields an `Entry` for every object at any depth. An import needs it to search subdirectories.
    """

    @property
    def object_size(self) -> int:
        """The size in bytes at which data objects upload fastest."""

    def create(self, key: str, data: bytes) -> bool:
        """Durably write a small object, unless its key exists.

        Args:
            key: The object's key.
            data: The object's contents.

        Returns:
            Whether this call wrote the object. A store without conditional writes overwrites it and returns
                True.

        Raises:
            StorageError: The request failed.
        """

    def upload(self, key: str, body: Body, *, replace: bool = False) -> Upload:
        """Start the upload of an object.

        Args:
            key: The object's key. Keys are unique, so it exists already only if `replace` is true.
            body: The object's contents.
            replace: Whether to overwrite an existing object.

        Returns:
            The upload, with no part sent yet.

        Raises:
            StorageError: The request failed.
        """

    def read(self, key: str, start: int = 0, stop: int | None = None) -> Stream:
        """Open a byte range of an object.

        Args:
            key: The object's key.
            start: The offset of the first byte.
            stop: The offset after the last byte, or None for the end of the object.

        Returns:
            A stream that ends early, or is empty, if the object is shorter than the range.

        Raises:
            NotFoundError: The key does not exist.
            StorageError: The request failed.
        """

    def list(self, folder: str) -> Iterator[Entry]:
        """List the objects directly in a directory.

        Args:
            folder: "" for the root, or a key prefix that ends in "/".

        Returns:
            The entries, in any order.

        Raises:
            StorageError: The request failed.
        """

    def delete(self, keys: Sequence[str]) -> None:
        """Delete objects.

        Args:
            keys: Any number of keys. A missing key counts as deleted.

        Raises:
            StorageError: The request failed.
        """

    def abort_uploads(self, doomed: Callable[[str], bool]) -> None:
        """Abort unfinished uploads.

        Args:
            doomed: Called with the key of each unfinished upload. Returns True to abort that upload.

        Raises:
            StorageError: The request failed.
        """


class StoreFactory(Protocol):
    """The target of a `cloudckpt.stores` entry point, whose name is the URI scheme."""

    def __call__(self, uri: str, options: Mapping[str, Any], *, timeout: float, connections: int) -> Store:
        """Validate the options and create a store, without sending a request.

        Args:
            uri: The normalized URI, without a trailing slash.
            options: The user's storage options.
            timeout: The seconds for which a request may make no progress.
            connections: The number of concurrent requests to allow for.

        Returns:
            The store for `uri`.

        Raises:
            ConfigError: An option is unknown or invalid.
        """
