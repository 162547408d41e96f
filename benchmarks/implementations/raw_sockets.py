"""The upper bound of any client's throughput with an S3 server."""

import http.client
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import SplitResult, urlsplit

from benchmarks.backends import Address, get_s3_bucket
from benchmarks.implementations.base import Implementation, TransferOptions
from benchmarks.states import State, flatten_tensors, get_state_dicts

_RequestFunction = Callable[[http.client.HTTPConnection, str, list[memoryview]], None]


class RawSockets(Implementation):
    """Transfers only the tensors' bytes, with no hash, checksum, metadata or commit.

    Each connection transfers an equal partition as one object. The URLs are signed before the measurement.
    """

    def __init__(self, address: Address, device: str, transfer_options: TransferOptions) -> None:
        super().__init__(address, device, transfer_options)
        presign_url = get_s3_bucket(address).meta.client.generate_presigned_url
        objects = [{"Bucket": address.bucket, "Key": (address / n).key} for n in range(self.threads)]
        self._put_urls = [urlsplit(presign_url("put_object", parameters)) for parameters in objects]
        self._get_urls = [urlsplit(presign_url("get_object", parameters)) for parameters in objects]

    def save(self, step: int, state: State) -> None:
        self._transfer_state(_put_object, self._put_urls, state)

    def restore(self, step: int, state: State) -> None:
        self._transfer_state(_get_object, self._get_urls, state)

    def _transfer_state(self, request: _RequestFunction, urls: list[SplitResult], state: State) -> None:
        pairs = [(tensor, tensor.cpu()) for _, tensor in flatten_tensors(get_state_dicts(state))]
        views = [host.reshape(-1).numpy().data.cast("B") for _, host in pairs]

        def transfer_partition(url: SplitResult, partition: list[memoryview]) -> None:
            connection_class = (
                http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
            )
            with closing(connection_class(url.netloc)) as connection:
                request(connection, f"{url.path}?{url.query}", partition)

        with ThreadPoolExecutor(len(urls)) as pool:
            list(pool.map(transfer_partition, urls, _partition_views(views, len(urls))))
        if request is _get_object:
            for tensor, host in pairs:
                tensor.copy_(host)  # a no-op unless the tensor is on a device


def _partition_views(views: list[memoryview], count: int) -> list[list[memoryview]]:
    size = -(-sum(map(len, views)) // count)
    partitions: list[list[memoryview]] = [[] for _ in range(count)]
    position = 0
    for view in views:
        while view:
            fragment = view[: size - position % size]
            partitions[position // size].append(fragment)
            position, view = position + len(fragment), view[len(fragment) :]
    return partitions


def _put_object(connection: http.client.HTTPConnection, path: str, partition: list[memoryview]) -> None:
    connection.request("PUT", path, iter(partition), {"Content-Length": str(sum(map(len, partition)))})
    _get_response(connection).read()


def _get_object(connection: http.client.HTTPConnection, path: str, partition: list[memoryview]) -> None:
    connection.request("GET", path)
    response = _get_response(connection)
    for view in partition:
        response.readinto(view)


def _get_response(connection: http.client.HTTPConnection) -> http.client.HTTPResponse:
    response = connection.getresponse()
    if response.status != 200:
        raise OSError(f"{connection.host} returned HTTP {response.status}: {response.read(400)!r}")
    return response
