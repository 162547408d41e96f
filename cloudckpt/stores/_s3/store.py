"""The `Store` for Amazon S3 and S3-compatible services."""

import base64
import hashlib
import io
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import batched
from typing import Any

from zlib_ng import zlib_ng

from cloudckpt._errors import ConfigError, StorageError
from cloudckpt.stores._adapter import MIB, iter_body_views, translate_errors
from cloudckpt.stores._bucket import BucketStore, ListingPage
from cloudckpt.stores._http import RequestBody, ResponseBody, make_range_header
from cloudckpt.stores._protocol import Body, Stream, Upload
from cloudckpt.stores._s3.client import ExpectContinueBody, S3ApiClient, S3Error

_MAX_PARTS = 10_000
_MAX_PART_SIZE = 5 * 1024 * MIB
_MAX_KEYS_PER_DELETE = 1000


class S3Store(BucketStore[S3ApiClient]):
    object_size = 256 * MIB
    _deletes_in_batches = True

    def __init__(self, uri: str, options: Mapping[str, Any], *, timeout: float, connections: int) -> None:
        super().__init__(S3ApiClient(uri, options, timeout, connections))
        if self.storage_class in ("GLACIER", "DEEP_ARCHIVE"):
            raise ConfigError(f"A job cannot resume from storage_class {self.storage_class}. Try GLACIER_IR.")

    @property
    def client(self) -> Any:
        """The boto3 client."""
        return self.api.get_connection()

    def create(self, key: str, data: bytes) -> bool:
        name = self.prefix + key
        arguments = self._get_write_arguments(key) | _compute_checksum([data], self.api.checksum)
        try:
            self.api("put_object", name, Body=data, IfNoneMatch="*", **arguments)
        except S3Error as error:
            if error.status == 412:
                return False
            if error.code != "NotImplemented":
                raise
            self.api("put_object", name, Body=data, **arguments)  # Backblaze B2 has no conditional writes
        return True

    def upload(self, key: str, body: Body, *, replace: bool = False) -> Upload:
        return _S3Upload(self.api, self.prefix + key, body, self._get_write_arguments(key))

    def _get_write_arguments(self, key: str) -> dict[str, str]:
        arguments = {"StorageClass": self.storage_class} if self._uses_storage_class(key) else {}
        if kms_key := self.api.options.get("kms_key"):
            arguments.update(ServerSideEncryption="aws:kms", SSEKMSKeyId=kms_key)
        return arguments

    def _open_range(self, name: str, start: int, stop: int | None) -> Stream | None:
        try:
            response = self.api("get_object", name, **make_range_header(start, stop))
        except S3Error as error:
            if error.code == "NoSuchKey":
                return None
            if error.status == 416:
                return io.BytesIO()
            raise
        headers = response["ResponseMetadata"]["HTTPHeaders"]
        return ResponseBody(f"{self.api.uri}/{name}", response["Body"], headers, start, stop)

    def _iter_pages(self, prefix: str, delimiter: str | None) -> Iterator[ListingPage]:
        # This also works for directory buckets, which need a prefix that ends in "/" and lack StartAfter.
        arguments = {"Delimiter": delimiter} if delimiter else {}
        for page in self._iter_listing_pages("list_objects_v2", prefix, ["ContinuationToken"], **arguments):
            objects = ((item["Key"], item["Size"]) for item in page.get("Contents", ()))
            yield objects, (item["Prefix"] for item in page.get("CommonPrefixes", ()))

    def _iter_listing_pages(
        self, operation: str, prefix: str, markers: Sequence[str], **query: str
    ) -> Iterator[Any]:
        """Yield every page of a listing. botocore's paginators would treat a malformed page as the last."""
        cursor: dict[str, str] = {}
        while True:
            yield (page := self.api(operation, prefix, **query, **cursor))
            if page.get("IsTruncated") is False:
                return
            previous, cursor = cursor, {m: page[f"Next{m}"] for m in markers if page.get(f"Next{m}")}
            if not cursor or cursor == previous:
                problem = "the reply is not a whole S3 listing"
                raise StorageError(f"Cannot list {self.api.uri}/{prefix}: {problem}. Check the endpoint.")

    def delete(self, keys: Sequence[str]) -> None:
        for batch in batched(keys, _MAX_KEYS_PER_DELETE):
            if not (self._deletes_in_batches and self._delete_batch(batch)):
                self._deletes_in_batches = False
                super().delete(batch)

    def _delete_batch(self, keys: Sequence[str]) -> bool:
        """Return False if the service rejects DeleteObjects, as some do without a Content-MD5."""
        batch = {"Objects": [{"Key": self.prefix + key} for key in keys], "Quiet": True}
        try:
            response = self.api("delete_objects", self.prefix, Delete=batch)
        except S3Error as error:
            if error.status in (400, 405, 501) and not error.transient:
                return False
            raise
        for failure in response.get("Errors", ()):
            if failure.get("Code") != "NoSuchKey":
                raise self.api.make_response_error("delete_object", failure.get("Key", self.prefix), failure)
        return True

    def _delete_object(self, name: str) -> None:
        with _suppress_error_codes("NoSuchKey"):
            self.api("delete_object", name)

    def abort_uploads(self, doomed: Callable[[str], bool]) -> None:
        uploads = self._list_uploads(self.prefix)
        if not uploads and self.prefix and ".amazonaws.com" not in self.client.meta.endpoint_url:
            # MinIO matches a prefix only if it is a whole key, so list the bucket, if the policy allows it.
            with _suppress_error_codes("AccessDenied"):
                uploads = self._list_uploads("")
        for upload in uploads:
            name = upload["Key"]
            if name.startswith(self.prefix) and doomed(name.removeprefix(self.prefix)):
                _abort_upload(self.api, name, upload["UploadId"])

    def _list_uploads(self, prefix: str) -> Sequence[Any]:
        pages = self._iter_listing_pages("list_multipart_uploads", prefix, ["KeyMarker", "UploadIdMarker"])
        return [upload for page in pages for upload in page.get("Uploads", ())]


class _S3Upload:
    """The `Upload` of one S3 object: a single PUT, or a multipart upload of equal parts, as R2 requires."""

    def __init__(self, api: S3ApiClient, name: str, body: Body, write_arguments: dict[str, str]) -> None:
        self._api, self._name, self._body, self._write_arguments = api, name, body, write_arguments
        self._part_size = _compute_part_size(body.size)
        if self._part_size > _MAX_PART_SIZE:
            raise StorageError(f"Cannot write {name}: {body.size} bytes is too much for one S3 object.")
        self.parts = max(1, -(-body.size // self._part_size))
        self._attempted_parts: set[int] = set()
        self._completed_parts: dict[int, dict[str, Any]] = {}
        self._upload_token = secrets.token_hex(8)  # distinguishes this object from one that it replaces
        if self.parts > 1:
            arguments: dict[str, Any] = {"Metadata": {"upload": self._upload_token}, **write_arguments}
            if api.checksum == "crc32":
                arguments["ChecksumAlgorithm"] = "CRC32"
            self._upload_id: str = api("create_multipart_upload", name, **arguments)["UploadId"]

    def send(self, part: int) -> None:
        start = part * self._part_size
        stop = min(start + self._part_size, self._body.size)
        views = iter_body_views(self._body, start, stop)
        with translate_errors(self._make_checksum_error), closing(views):
            checksum = _compute_checksum(views, self._api.checksum)
        body_type = ExpectContinueBody if part in self._attempted_parts else RequestBody
        self._attempted_parts.add(part)
        with closing(body_type(self._body, start, stop)) as body:
            if self.parts == 1:
                self._api("put_object", self._name, Body=body, **checksum, **self._write_arguments)
                return
            response = self._call_multipart("upload_part", PartNumber=part + 1, Body=body, **checksum)
        crc = checksum if self._api.checksum == "crc32" else {}
        self._completed_parts[part] = {"PartNumber": part + 1, "ETag": response["ETag"], **crc}

    def _call_multipart(self, operation: str, **arguments: Any) -> Any:
        return self._api(operation, self._name, UploadId=self._upload_id, **arguments)

    def _make_checksum_error(self, error: Exception) -> StorageError:
        return StorageError(f"Cannot checksum {self._name}: {error}. Try the other checksum storage option.")

    def finish(self) -> None:
        if self.parts == 1:
            return
        completed = {"Parts": [self._completed_parts[part] for part in range(self.parts)]}
        try:
            self._call_multipart("complete_multipart_upload", MultipartUpload=completed)
        except S3Error as error:
            if error.code != "NoSuchUpload" or not self._is_stored():
                raise

    def _is_stored(self) -> bool:
        """Whether an earlier attempt completed this upload, and only its response was lost."""
        with _suppress_error_codes("404", "NoSuchKey"):
            head = self._api("head_object", self._name)
            tokens = head.get("Metadata", {}).values()
            return head["ContentLength"] == self._body.size and self._upload_token in tokens
        return False

    def abort(self) -> None:
        if self.parts > 1:
            _abort_upload(self._api, self._name, self._upload_id)


def _compute_part_size(size: int) -> int:
    """Use 16 MiB parts to spread a small object over more connections, and otherwise 32 MiB parts.

    Larger parts need fewer requests. They exceed 32 MiB only to stay within S3's limit on the part count.
    """
    preferred = 16 if size <= 224 * MIB else 32
    return max(preferred, -(-size // (_MAX_PARTS * MIB))) * MIB


def _compute_checksum(blocks: Iterable[bytes | memoryview], algorithm: str) -> dict[str, str]:
    """Return the checksum as request arguments.

    If botocore computed it, it would send the body with chunked encoding, which some services store as data.
    """
    if algorithm == "md5":
        digest = hashlib.md5(usedforsecurity=False)
        for block in blocks:
            digest.update(block)
        return {"ContentMD5": base64.b64encode(digest.digest()).decode()}
    crc = 0
    for block in blocks:
        crc = zlib_ng.crc32(block, crc)  # five times as fast as zlib's
    return {"ChecksumCRC32": base64.b64encode(crc.to_bytes(4, "big")).decode()}


def _abort_upload(api: S3ApiClient, name: str, upload_id: str) -> None:
    with _suppress_error_codes("NoSuchUpload"):
        api("abort_multipart_upload", name, UploadId=upload_id)


@contextmanager
def _suppress_error_codes(*codes: str) -> Iterator[None]:
    """Suppress an `S3Error` that has one of these codes."""
    try:
        yield
    except S3Error as error:
        if error.code not in codes:
            raise
