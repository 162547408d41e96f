"""The storage backends: loopback servers, local directories, or the user's bucket."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks import tools
from benchmarks.relay import Relay
from benchmarks.sink import Sink

_TMPFS = "/dev/shm"
_BUCKET = "bench"


@dataclass(frozen=True)
class Address:
    """The URI, endpoint and region that an implementation connects to."""

    uri: str
    endpoint: str | None = None
    region: str | None = None

    def __truediv__(self, name: object) -> "Address":
        return replace(self, uri=f"{self.uri}/{name}")

    @property
    def bucket(self) -> str:
        return self.uri.split("/")[2]

    @property
    def key(self) -> str:
        return self.uri.split("/", 3)[3]


@dataclass(frozen=True)
class Backend:
    address: Address
    clear: Callable[[], None]
    direct_address: Address | None = None
    read_counters: Callable[[], dict[str, float]] = dict  # cumulative server metrics


def restrict_to_loopback() -> None:
    """Hide the user's cloud accounts from the SDKs, here and in every process started later."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        del os.environ[name]
    closed_port = "http://127.0.0.1:9"
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        AWS_ACCESS_KEY_ID="benchmark",
        AWS_SECRET_ACCESS_KEY="benchmark-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL=closed_port,
        STORAGE_EMULATOR_HOST=closed_port,
        no_proxy="127.0.0.1",
    )


@contextmanager
def create_directory(parent: str | Path = tools.TOOLS_DIRECTORY) -> Iterator[Backend]:
    os.makedirs(parent, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="cloudckpt-bench-", dir=os.path.abspath(parent)) as path:

        def clear() -> None:
            _clear_directory(Path(path))
            os.sync()  # or the next fsync would flush these deletions

        yield Backend(Address(path), clear)


def create_tmpfs_directory() -> AbstractContextManager[Backend]:
    return create_directory(_TMPFS)


@contextmanager
def start_minio() -> Iterator[Backend]:
    with tempfile.TemporaryDirectory(prefix="cloudckpt-bench-", dir=_TMPFS) as directory:
        data, log_path = Path(directory, "data"), Path(directory, "log")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            host = f"127.0.0.1:{probe.getsockname()[1]}"
        environment = os.environ | {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        }
        command = [
            tools.find_or_install_minio(),
            "server",
            "--address",
            host,
            "--certs-dir",
            f"{directory}/certs",
            str(data),
        ]
        with log_path.open("w") as output:
            server = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            address = Address(f"s3://{_BUCKET}/runs", f"http://{host}", os.environ["AWS_DEFAULT_REGION"])
            _wait_for_minio(server, address, log_path)
            bucket = get_s3_bucket(address)
            bucket.create()

            def clear() -> None:
                bucket.objects.delete()
                _clear_directory(data / ".minio.sys/tmp/.trash")  # MinIO would keep it in memory for minutes

            cpu_times = psutil.Process(server.pid).cpu_times
            yield Backend(address, clear, read_counters=lambda: {"server_cpu_seconds": sum(cpu_times()[:2])})
        finally:
            server.kill()
            server.wait()


@contextmanager
def start_relayed_minio() -> Iterator[Backend]:
    with start_minio() as direct, Relay(int(str(direct.address.endpoint).rpartition(":")[2])) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        address = replace(direct.address, endpoint=f"http://127.0.0.1:{relay.server_address[1]}")

        def read_counters() -> dict[str, float]:
            # The relay's threads are all that runs in this process during a measurement.
            cpu = direct.read_counters()["server_cpu_seconds"] + time.process_time()
            return {"server_cpu_seconds": cpu, "requests": relay.request_count}

        try:
            yield Backend(address, direct.clear, direct.address, read_counters)
        finally:
            relay.shutdown()


@contextmanager
def start_sink() -> Iterator[Backend]:
    with Sink() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = Address(f"s3://{_BUCKET}/runs", server.url, os.environ["AWS_DEFAULT_REGION"])

        def read_counters() -> dict[str, float]:
            return {"server_cpu_seconds": time.process_time(), "received_mib": server.received_bytes / 2**20}

        try:
            yield Backend(address, server.objects.clear, read_counters=read_counters)
        finally:
            server.shutdown()


@contextmanager
def start_gcs_server() -> Iterator[Backend]:
    from tests.support.gcs_server import GcsServer

    with GcsServer(_BUCKET) as server:  # type: ignore[no-untyped-call]
        yield Backend(Address(f"gs://{_BUCKET}/runs", server.url), server.buckets[_BUCKET].clear)


def get_backend_factory(uri: str) -> Callable[[], AbstractContextManager[Backend]]:
    """Return the factory of the built-in backend with the same scheme as `uri`."""
    scheme = uri.partition("://")[0] if "://" in uri else ""
    if scheme not in ("", "s3", "gs"):
        raise SystemExit(f"Cannot measure {uri}. Set --uri to a directory, or an s3:// or gs:// prefix.")
    return {"": create_directory, "s3": start_relayed_minio, "gs": start_gcs_server}[scheme]


@contextmanager
def create_user_prefix(uri: str) -> Iterator[Backend]:
    """Create a unique prefix under `uri`, with the user's credentials. Nothing else is modified."""
    if get_backend_factory(uri) is create_directory:
        with create_directory(os.path.expanduser(uri)) as backend:
            yield backend
        return
    address = Address(uri.rstrip("/")) / f"cloudckpt-bench-{uuid.uuid4().hex}"
    if uri.startswith("gs://"):
        backend = Backend(address, lambda: _clear_gcs_prefix(address))
    else:
        address = _resolve_endpoint(address)
        bucket = get_s3_bucket(address)
        backend = Backend(address, lambda: bucket.objects.filter(Prefix=f"{address.key}/").delete())
    try:
        yield backend
    finally:
        backend.clear()


def get_gcs_bucket(address: Address) -> Any:
    from google.cloud import storage

    if address.endpoint is None:
        return storage.Client().bucket(address.bucket)
    options = {"api_endpoint": address.endpoint}
    return storage.Client(client_options=options, use_auth_w_custom_endpoint=False).bucket(address.bucket)


def _clear_gcs_prefix(address: Address) -> None:
    for blob in list(get_gcs_bucket(address).list_blobs(prefix=f"{address.key}/")):
        blob.delete()


def get_s3_bucket(address: Address) -> Any:
    import boto3

    s3 = boto3.resource("s3", endpoint_url=address.endpoint, region_name=address.region)
    return s3.Bucket(address.bucket)


def _resolve_endpoint(address: Address) -> Address:
    """Fill in the endpoint and region as boto3 finds them, for the clients that cannot."""
    from botocore.exceptions import BotoCoreError, ClientError

    client = get_s3_bucket(address).meta.client
    try:
        region = client.head_bucket(Bucket=address.bucket).get("BucketRegion") or client.meta.region_name
    except (BotoCoreError, ClientError) as error:
        message = f"Cannot reach s3://{address.bucket}: {error}. Check its name and your credentials."
        raise SystemExit(message) from None
    endpoint = client.meta.endpoint_url
    return replace(address, endpoint=None if ".amazonaws.com" in endpoint else endpoint, region=region)


def _wait_for_minio(server: "subprocess.Popen[bytes]", address: Address, log_path: Path) -> None:
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(f"{address.endpoint}/minio/health/cluster", timeout=5):
            return
        time.sleep(0.05)
    raise SystemExit(f"MinIO did not start at {address.endpoint}. Its log:\n{log_path.read_text()}")


def _clear_directory(path: Path) -> None:
    for child in path.iterdir():
        with suppress(FileNotFoundError):  # MinIO clears its trash too
            shutil.rmtree(child) if child.is_dir() else child.unlink()
