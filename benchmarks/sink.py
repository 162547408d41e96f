"""A loopback S3 server that discards the data, so that the client is the bottleneck of a save."""

import io
import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

_MAX_STORED_BYTES = 1 << 20  # smaller bodies are stored, since a client may read its own records back
_DISCARD_BUFFER = bytearray(64 << 20)  # recv_into needs a buffer even when it copies nothing
_ETAG = '"0123456789abcdef0123456789abcdef"'


class _Object(NamedTuple):
    size: int
    data: bytes | None  # None once discarded


class Sink(socketserver.ThreadingTCPServer):
    """One bucket that accepts any signature and any checksum, and counts the received bytes."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.objects: dict[str, _Object] = {}
        self.multipart_bytes: dict[str, int] = {}  # received so far, by key
        self.received_bytes = 0
        self.lock = threading.Lock()


class _RequestHandler(BaseHTTPRequestHandler):
    server: Sink
    rfile: io.BufferedReader
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _handle_request(self) -> None:
        url = urlsplit(self.path)
        key, query = _parse_key(url.path), parse_qs(url.query, keep_blank_values=True)
        body = self._receive_body()
        with self.server.lock:
            self.server.received_bytes += body.size
            if "uploads" in query or "uploadId" in query:
                status, response = self._handle_multipart(key, body, is_initiation="uploads" in query)
            elif "list-type" in query:
                status, response = HTTPStatus.OK, self._list_objects(query["prefix"][0])
            else:
                status, response = self._handle_object(key, body)
        self.send_response_only(status)
        self.send_header("ETag", _ETAG)
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.send_header("Content-Length", str(response.size))
        self.end_headers()
        if self.command != "HEAD" and response.data:
            self.wfile.write(response.data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle_request

    def _receive_body(self) -> _Object:
        size = int(self.headers.get("Content-Length", 0))
        if size < _MAX_STORED_BYTES:
            return _Object(size, self.rfile.read(size))
        remaining_bytes = size - len(self.rfile.read1(_MAX_STORED_BYTES))
        while remaining_bytes:
            # On a TCP socket, MSG_TRUNC makes Linux drop the bytes without copying them.
            flags = socket.MSG_TRUNC | socket.MSG_WAITALL
            if not (
                count := self.connection.recv_into(
                    _DISCARD_BUFFER, min(remaining_bytes, len(_DISCARD_BUFFER)), flags
                )
            ):
                raise ConnectionError("The client closed the connection before the end of the body.")
            remaining_bytes -= count
        return _Object(size, None)

    def _handle_object(self, key: str, body: _Object) -> tuple[HTTPStatus, _Object]:
        objects = self.server.objects
        if self.command == "DELETE":
            objects.pop(key, None)
            return HTTPStatus.NO_CONTENT, _EMPTY
        if source := self.headers.get("x-amz-copy-source"):
            objects[key] = objects[_parse_key(source)]
            return HTTPStatus.OK, _make_xml("CopyObjectResult", f"<ETag>{_ETAG}</ETag>")
        if self.command == "PUT":
            if key in objects and "If-None-Match" in self.headers:
                return HTTPStatus.PRECONDITION_FAILED, _make_error("PreconditionFailed")
            objects[key] = body
            return HTTPStatus.OK, _EMPTY
        if key not in objects:
            return HTTPStatus.NOT_FOUND, _make_error("NoSuchKey")
        if self.command == "HEAD" or (self.command == "GET" and objects[key].data is not None):
            return HTTPStatus.OK, objects[key]
        return HTTPStatus.NOT_IMPLEMENTED, _make_error("NotImplemented")

    def _handle_multipart(
        self, key: str, body: _Object, *, is_initiation: bool
    ) -> tuple[HTTPStatus, _Object]:
        multipart_bytes = self.server.multipart_bytes
        if self.command == "GET":
            return HTTPStatus.OK, _make_xml("ListMultipartUploadsResult", "<IsTruncated>false</IsTruncated>")
        if is_initiation:
            multipart_bytes[key] = 0
            return HTTPStatus.OK, _make_xml("InitiateMultipartUploadResult", "<UploadId>1</UploadId>")
        if self.command == "PUT":
            multipart_bytes[key] += body.size
            return HTTPStatus.OK, _EMPTY
        size = multipart_bytes.pop(key)
        if self.command == "DELETE":
            return HTTPStatus.NO_CONTENT, _EMPTY
        self.server.objects[key] = _Object(size, None)
        return HTTPStatus.OK, _make_xml("CompleteMultipartUploadResult", f"<ETag>{_ETAG}</ETag>")

    def _list_objects(self, prefix: str) -> _Object:
        contents = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{stored.size}</Size></Contents>"
            for key, stored in sorted(self.server.objects.items())
            if key.startswith(prefix)
        )
        return _make_xml("ListBucketResult", f"<IsTruncated>false</IsTruncated>{contents}")


_EMPTY = _Object(0, b"")


def _parse_key(path: str) -> str:
    return unquote(path).lstrip("/").partition("/")[2]


def _make_xml(root: str, content: str) -> _Object:
    data = f'<?xml version="1.0" encoding="UTF-8"?><{root}>{content}</{root}>'.encode()
    return _Object(len(data), data)


def _make_error(code: str) -> _Object:
    return _make_xml("Error", f"<Code>{code}</Code>")
