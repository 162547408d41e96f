"""Connection errors, and HTTP bodies that move between a socket and the caller's memory without a copy."""

import http.client
import io
import ssl
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from cloudckpt._errors import StorageError
from cloudckpt.stores._adapter import MIB, iter_body_views, translate_errors
from cloudckpt.stores._protocol import Body

TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524}  # 52x: Cloudflare's own
_SEND_BLOCK_BYTES = 2 * MIB  # small enough to be sent within the request timeout on a slow link
_READ_BLOCK_BYTES = 8 * MIB  # the most that must be read again when a connection breaks


def make_network_error(
    action: str, error: BaseException, ca_setting: str, host: str | None = None
) -> StorageError:
    """Describe a connection failure by its root cause. Library messages may quote a secret URL."""
    server = host or "the server"  # it may be a credential service, and not the store
    while not isinstance(error, ssl.SSLCertVerificationError):
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause is None:
            reason = getattr(error, "strerror", None) or type(error).__name__
            problem = f"Cannot {action}: the connection to {server} failed ({reason})."
            return StorageError(f"{problem} Check the network and the endpoint.", transient=True)
        error = cause
    return StorageError(
        f"Cannot {action}: the certificate of {server} is not trusted ({error.verify_message}). "
        f"Name your certificate authority's file in {ca_setting}."
    )


def iter_body_blocks(body: Body, start: int, stop: int) -> Generator[memoryview, None, None]:
    with closing(iter_body_views(body, start, stop)) as source:
        for view in source:
            for offset in range(0, len(view), _SEND_BLOCK_BYTES):
                yield view[offset : offset + _SEND_BLOCK_BYTES]


class RequestBody:
    """A range of a `Body` as a file-like object for HTTP libraries. Close it after the request."""

    def __init__(self, body: Body, start: int, stop: int) -> None:
        self._body, self._start, self._stop = body, start, stop
        self._position = 0
        self._blocks = iter_body_blocks(body, start, stop)

    def __len__(self) -> int:
        return self._stop - self._start

    def read(self, size: int | None = -1) -> memoryview | bytes:
        """Return the next block even if it exceeds `size`, because many small sends contend for the GIL."""
        if size is None or size < 0:
            block: memoryview | bytes = b"".join(map(bytes, self._blocks))
        else:
            block = next(self._blocks, b"")
        self._position += len(block)
        return block

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.close()
        self._position = offset + (0, self._position, len(self))[whence]
        self._blocks = iter_body_blocks(self._body, self._start + self._position, self._stop)
        return self._position

    def close(self) -> None:
        self._blocks.close()


def make_range_header(start: int, stop: int | None) -> dict[str, str]:
    if not start and stop is None:
        return {}
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"}


class ResponseBody:
    """The `Stream` over the response to a GET with `make_range_header`. `body` is botocore's or urllib3's.

    Their public `read` copies every byte, so this reads from the underlying `http.client` response. That
    needs private attributes. If one is missing, it falls back to the public `read`.
    """

    def __init__(self, uri: str, body: Any, headers: Mapping[str, str], start: int, stop: int | None) -> None:
        self._action = f"read {uri}"
        self._response = getattr(body, "_raw_stream", body)  # from botocore's body to urllib3's response
        inner = getattr(self._response, "_fp", None)  # from urllib3's response to http.client's
        self._raw_response = inner if isinstance(inner, http.client.HTTPResponse) else None
        # Interrupts a blocked read from another thread. Available since urllib3 2.3.
        self.interrupt = getattr(self._response, "shutdown", None)
        self._unread_bytes = int(headers.get("content-length", 0))
        self._remaining_range_bytes = None if stop is None else stop - start
        if not headers.get("content-range", "bytes 0-").startswith(f"bytes {start}-"):
            self.close()
            raise StorageError(f"Cannot read {uri}: the server ignored the byte range. Check any proxy.")

    def readinto(self, buffer: memoryview, /) -> int:
        buffer = buffer[: self._remaining_range_bytes]
        if not buffer:
            return 0
        with translate_errors(lambda error: make_network_error(self._action, error, "the storage options")):
            count = self._fill_buffer(buffer)
            if not count and self._unread_bytes > 0:
                raise http.client.IncompleteRead(b"")
        self._unread_bytes -= count
        if self._remaining_range_bytes is not None:
            self._remaining_range_bytes -= count
        return count

    def _fill_buffer(self, buffer: memoryview) -> int:
        if self._raw_response:
            return self._raw_response.readinto(buffer[:_READ_BLOCK_BYTES])
        block = self._response.read(min(len(buffer), MIB))
        buffer[: len(block)] = block
        return len(block)

    def close(self) -> None:
        if not (self._raw_response and self._raw_response.isclosed() and self._unread_bytes <= 0):
            self._response.close()  # a connection with unread bytes cannot be used again
        if self._raw_response:
            self._response.release_conn()  # urllib3 did not see the reads, so it has not done this itself
