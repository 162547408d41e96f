"""Fixtures that give a test an empty place in each kind of store."""

import contextlib
import copy
import os
import secrets
from functools import cache, cached_property
from pathlib import Path

import pytest

from cloudckpt._config.tuning import Tuning
from cloudckpt._config.uri import get_scheme
from cloudckpt.stores._registry import normalize_uri, open_store
from tests.support.fault_proxy import FaultProxy
from tests.support.s3_server import s3_server

KINDS = ("local", "s3", "gcs")
BUCKET = "bucket"

os.environ["DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA"] = "true"  # a background request of the SDK


class Location:
    """A `uri` with its storage `options`. Its methods go behind cloudckpt's back, to look or do damage.

    `keys()` is sorted and recursive; `get`, `put` and `remove` take the same relative keys.
    """

    def __init__(self, uri, options=None):
        self.uri, self.options = uri, options or {}
        self._direct_options = self.options

    @staticmethod
    def of(uri, options=None):
        uri = normalize_uri(uri)
        return {"file": _Folder, "s3": _S3, "gs": _Gcs}[get_scheme(uri)](uri, options)

    def with_options(self, **options):
        """The same place, reached another way. The raw methods keep the first way."""
        other = copy.copy(self)
        other.options = {**self.options, **options}
        return other

    def store(self, **tuning):
        return open_store(self.uri, self.options, Tuning(**tuning))

    def clear(self):
        self._adapter.delete(self.keys())  # a preempted job's pruning may still be deleting them too

    @cached_property
    def _adapter(self):
        return open_store(self.uri, self._direct_options, Tuning()).adapter


class _Folder(Location):
    kind = "local"

    def keys(self):
        return sorted(str(path.relative_to(self.uri)) for path in Path(self.uri).rglob("*") if path.is_file())

    def get(self, key):
        return Path(self.uri, key).read_bytes()

    def put(self, key, data):
        Path(self.uri, key).parent.mkdir(parents=True, exist_ok=True)
        Path(self.uri, key).write_bytes(data)

    def remove(self, key):
        Path(self.uri, key).unlink()


class _S3(Location):
    kind = "s3"

    def keys(self):
        bucket, prefix = self._adapter.bucket, self._adapter.prefix
        pages = self._adapter.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return sorted(item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", ()))

    def get(self, key):
        return self._adapter.client.get_object(**self._address(key))["Body"].read()

    def put(self, key, data):
        self._adapter.client.put_object(**self._address(key), Body=bytes(data))

    def remove(self, key):
        self._adapter.client.delete_object(**self._address(key))

    def _address(self, key):
        return {"Bucket": self._adapter.bucket, "Key": self._adapter.prefix + key}


class _Gcs(Location):
    kind = "gcs"

    def keys(self):
        blobs = self._adapter.client.list_blobs(self._adapter.bucket, prefix=self._adapter.prefix)
        return sorted(blob.name.removeprefix(self._adapter.prefix) for blob in blobs)

    def get(self, key):
        return self._blob(key).download_as_bytes(checksum=None)

    def put(self, key, data):
        self._blob(key).upload_from_string(bytes(data), "application/octet-stream")

    def remove(self, key):
        self._blob(key).delete()

    def _blob(self, key):
        return self._adapter.client.bucket(self._adapter.bucket).blob(self._adapter.prefix + key)


@pytest.fixture(scope="session")
def s3_endpoint():
    import botocore.session

    with s3_server(BUCKET) as url, pytest.MonkeyPatch.context() as patch:
        # Every client would parse S3's description anew, which takes longer than most tests.
        patch.setattr(botocore.session, "create_loader", cache(botocore.session.create_loader))
        yield url


@pytest.fixture(scope="session")
def gcs_server():
    from tests.support.gcs_server import GcsServer

    with GcsServer(BUCKET) as server:
        yield server


@pytest.fixture
def new_location(request, tmp_path_factory):
    """`new_location(kind)` is a fresh, empty Location. A folder does not exist yet."""

    def make(kind):
        if kind == "local":
            return Location.of(tmp_path_factory.mktemp("store") / "run")
        server = request.getfixturevalue({"s3": "s3_endpoint", "gcs": "gcs_server"}[kind])
        options = {"endpoint_url": server if kind == "s3" else server.url}
        location = Location.of(f"{kind}://{BUCKET}/{secrets.token_hex(6)}/run", options)
        request.addfinalizer(location.clear)  # the servers keep everything in memory
        return location

    return make


@pytest.fixture
def local(new_location):
    return new_location("local")


@pytest.fixture
def s3(new_location):
    return new_location("s3")


@pytest.fixture
def gcs(new_location):
    return new_location("gcs")


@pytest.fixture(params=KINDS)
def location(request, new_location):
    return new_location(request.param)


@pytest.fixture(params=KINDS[1:])
def bucket(request, new_location):
    return new_location(request.param)


@pytest.fixture
def proxy_for():
    """`proxy_for(location)` is a FaultProxy in front of an S3 or GCS location."""
    with contextlib.ExitStack() as stack:
        yield lambda location: stack.enter_context(FaultProxy(location))
