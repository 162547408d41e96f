"""Google Cloud Storage, through its JSON API."""

import base64
import io
import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import reduce
from typing import Any

import google_crc32c
import msgspec
import requests

from cloudckpt._config.values import parse_choice
from cloudckpt._errors import StorageError
from cloudckpt.stores._adapter import MIB, translate_errors
from cloudckpt.stores._bucket import BUSY_ADVICE, CORRUPTION_ADVICE, BucketStore, ListingPage
from cloudckpt.stores._gcs.client import GcsApiClient, get_error_reason
from cloudckpt.stores._http import RequestBody, ResponseBody, iter_body_blocks, make_range_header
from cloudckpt.stores._protocol import Body, Stream, Upload

_STORAGE_CLASSES = ("standard", "nearline", "coldline", "archive")


class _ObjectMetadata(msgspec.Struct):
    name: str
    size: int = 0
    crc32c: str = ""


class _ListResponse(msgspec.Struct, rename="camel"):
    items: list[_ObjectMetadata] = []
    prefixes: list[str] = []
    next_page_token: str | None = None


class GcsStore(BucketStore[GcsApiClient]):
    object_size = 64 * MIB  # an object uses one connection, so smaller objects upload in parallel
    _bucket_exists = False

    def __init__(self, uri: str, options: Mapping[str, Any], *, timeout: float, connections: int) -> None:
        super().__init__(GcsApiClient(uri, options, timeout, connections))
        self._encryption = {"kmsKeyName": key} if (key := self.api.options.get("kms_key")) else {}
        if self.storage_class:
            parse_choice("storage_class", self.api.options["storage_class"], _STORAGE_CLASSES)

    @property
    def client(self) -> Any:
        """The `google.cloud.storage.Client`."""
        return self.api.get_connection().client

    def create(self, key: str, data: bytes) -> bool:
        name, boundary = self.prefix + key, secrets.token_hex(16)
        preamble = (
            f"--{boundary}\r\ncontent-type: application/json; charset=UTF-8\r\n\r\n"
            f"{json.dumps({**self._build_metadata(key), 'crc32c': _compute_crc32c([data])})}\r\n"
            f"--{boundary}\r\ncontent-type: application/octet-stream\r\n\r\n"
        )
        query = {"uploadType": "multipart", "ifGenerationMatch": "0", **self._encryption}
        headers = {"Content-Type": f"multipart/related; boundary={boundary}"}
        data = b"".join([preamble.encode(), data, f"\r\n--{boundary}--".encode()])
        url, action = "/upload" + self.api.objects_path, f"write {self.api.uri}/{name}"
        response = self.api(
            "write", name, "POST", url, params=query, headers=headers, data=data, expect=[412]
        )
        if response.status_code != 412:
            _require_name(_parse_response(response, _ObjectMetadata, action), name, action)
        elif "constraints/" in (reason := get_error_reason(response)):
            raise StorageError(
                f"Cannot {action}: HTTP 412 ({reason}). "
                "Meet the organization's policy, for example with the storage option kms_key."
            )
        return response.status_code != 412

    def upload(self, key: str, body: Body, *, replace: bool = False) -> Upload:
        precondition = {} if replace else {"ifGenerationMatch": "0"}
        query = {"uploadType": "resumable", **self._encryption, **precondition}
        return _ResumableUpload(self.api, query, self._build_metadata(key), body)

    def _build_metadata(self, key: str) -> dict[str, str]:
        storage_class = {"storageClass": self.storage_class} if self._uses_storage_class(key) else {}
        return {"name": self.prefix + key, **storage_class}

    def _open_range(self, name: str, start: int, stop: int | None) -> Stream | None:
        url = f"/download{self.api.format_object_path(name)}?alt=media"
        headers = {"Accept-Encoding": "identity", **make_range_header(start, stop)}
        response = self.api("read", name, "GET", url, headers=headers, stream=True, expect=[404, 416])
        if response.status_code == 404:
            self._require_bucket(response)
            return None
        if response.status_code == 416:
            return io.BytesIO()
        return ResponseBody(f"{self.api.uri}/{name}", response.raw, response.headers, start, stop)

    def _require_bucket(self, response: requests.Response) -> None:
        """A missing object and a missing bucket both give 404. A listing fails only for a missing bucket."""
        if not (self._bucket_exists and "No such object" in response.text):
            next(self._iter_pages(self.prefix, "/", maxResults="1"))

    def _iter_pages(self, prefix: str, delimiter: str | None, **query: str | None) -> Iterator[ListingPage]:
        query.update(prefix=prefix, delimiter=delimiter, fields="items(name,size),prefixes,nextPageToken")
        while True:
            response = self.api("list", prefix, "GET", self.api.objects_path, params=query)
            page = _parse_response(response, _ListResponse, f"list {self.api.uri}/{prefix}")
            self._bucket_exists = True
            yield ((item.name, item.size) for item in page.items), page.prefixes
            if not page.next_page_token:
                return
            query["pageToken"] = page.next_page_token

    def _delete_object(self, name: str) -> None:
        response = self.api("delete", name, "DELETE", self.api.format_object_path(name), expect=[404])
        if response.status_code == 404:
            self._require_bucket(response)

    def abort_uploads(self, doomed: Callable[[str], bool]) -> None:
        """GCS has no listing of unfinished resumable uploads. They expire after a week."""


class _ResumableUpload:
    """The `Upload` of one GCS object. After a failure, `send` resumes at the server's offset."""

    parts = 1

    def __init__(
        self, api: GcsApiClient, query: dict[str, str], metadata: dict[str, str], body: Body
    ) -> None:
        self._api, self._query, self._metadata, self._body = api, query, metadata, body
        self._name = metadata["name"]
        self._verb = "write" if "ifGenerationMatch" in query else "replace"
        self._action = f"{self._verb} {api.uri}/{self._name}"
        self._session_url: str | None = None  # a secret: the URL grants write access to the object
        self._crc32c = ""
        self._is_complete = False

    def send(self, part: int) -> None:
        if self._is_complete:
            return
        # An empty request queries how many bytes the server has received.
        response = self._send_from_offset(self._body.size) if self._session_url else None
        if response is None or response.status_code in (404, 410):
            response = self._start_session()
            if response.status_code != 412:
                response = self._send_from_offset(0)
        elif response.status_code == 308:
            last_received = int(response.headers.get("Range", "-").rpartition("-")[2] or -1)
            response = self._send_from_offset(last_received + 1)
        self._verify_completion(response)
        self._is_complete = True

    def _start_session(self) -> requests.Response:
        self._session_url = None
        blocks = iter_body_blocks(self._body, 0, self._body.size)
        with translate_errors(self._make_checksum_error), closing(blocks):
            self._crc32c = _compute_crc32c(blocks)
        response = self._send_request(
            "POST",
            "/upload" + self._api.objects_path,
            params=self._query,
            json={**self._metadata, "crc32c": self._crc32c},
            headers={"X-Upload-Content-Length": str(self._body.size)},
            expect=[412],
        )
        self._session_url = response.headers.get("Location")
        return response

    def _make_checksum_error(self, error: Exception) -> StorageError:
        return StorageError(f"Cannot {self._action}: {error}. Run: pip install --upgrade google-crc32c")

    def _send_from_offset(self, start: int) -> requests.Response:
        if not self._session_url:
            raise StorageError(f"Cannot {self._action}: the server began no upload. Check the endpoint.")
        size = self._body.size
        headers = {
            "Content-Range": f"bytes {start}-{size - 1}/{size}" if start < size else f"bytes */{size}",
            "X-Goog-Hash": f"crc32c={self._crc32c}",
        }
        with closing(RequestBody(self._body, start, size)) as body:
            expect = [308, 400, 404, 410, 412]
            response = self._send_request(
                "PUT", self._session_url, headers=headers, data=body or b"", expect=expect
            )
        if response.status_code == 400:
            self._session_url = None  # the session has corrupted data, so the retry starts a new one
            message = f"Cannot {self._action}: HTTP 400 ({get_error_reason(response)}). {CORRUPTION_ADVICE}"
            raise StorageError(message, transient=True)
        return response

    def _verify_completion(self, response: requests.Response) -> None:
        """Raise `StorageError` unless the stored object matches the body."""
        if response.status_code in (308, 404, 410):
            raise StorageError(f"Cannot {self._action}: the upload broke off. {BUSY_ADVICE}", transient=True)
        conflict = get_error_reason(response) if response.status_code == 412 else None
        if conflict is not None:  # the key exists, perhaps from an attempt whose response was lost
            response = self._api(
                "read", self._name, "GET", self._api.format_object_path(self._name), expect=[404]
            )
        if response.status_code != 404:
            stored = _parse_response(response, _ObjectMetadata, self._action)
            if stored.name != self._name:
                self._session_url = None
            _require_name(stored, self._name, self._action)
            if (stored.size, stored.crc32c) == (self._body.size, self._crc32c):
                return
        if conflict is not None:
            raise StorageError(
                f"Cannot {self._action}: HTTP 412 ({conflict}). Check for another job under this prefix."
            )
        raise StorageError(f"Cannot {self._action}: the server stored other bytes. Check the endpoint.")

    def _send_request(self, method: str, url: str, **arguments: Any) -> requests.Response:
        return self._api(self._verb, self._name, method, url, **arguments)

    def finish(self) -> None:
        """A no-op: GCS creates the object when its last byte arrives."""

    def abort(self) -> None:
        if self._session_url and not self._is_complete:
            self._send_request("DELETE", self._session_url, expect=[404, 410, 499])  # 499 means cancelled
            self._session_url = None


def _require_name(stored: _ObjectMetadata, name: str, action: str) -> None:
    """Verify the stored name, because it is sent in the request body, where no checksum covers it."""
    if stored.name != name:
        message = f"Cannot {action}: it was stored as {stored.name!r}. {CORRUPTION_ADVICE}"
        raise StorageError(message, transient=True)


def _parse_response[T](response: requests.Response, struct_type: type[T], action: str) -> T:
    try:
        return msgspec.json.decode(response.content, type=struct_type, strict=False)  # sizes are strings
    except (msgspec.DecodeError, ValueError):
        message = f"Cannot {action}: the reply is not one of GCS. Check the endpoint."
        raise StorageError(message, transient=True) from None


def _compute_crc32c(source: Iterable[bytes | memoryview]) -> str:
    crc: int = reduce(google_crc32c.extend, source, 0)
    return base64.b64encode(crc.to_bytes(4, "big")).decode()
