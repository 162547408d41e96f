"""The peers on S3 and GCS."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save, save

from benchmarks.backends import Address, get_gcs_bucket
from benchmarks.implementations.base import Implementation, TorchSave
from benchmarks.states import State


class Boto3(TorchSave):
    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        # Unsigned bodies, as over https; the default CRC32 stays.
        config = Config(max_pool_connections=self.threads, s3={"payload_signing_enabled": False})
        return boto3.Session().client("s3", endpoint_url=self.address.endpoint, config=config)

    @cached_property
    def _transfer_config(self) -> Any:
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(
            max_concurrency=self.threads,
            multipart_chunksize=self.part_size,
            preferred_transfer_client="classic",
        )
        config.max_in_memory_upload_chunks = self.threads  # or fewer parts than threads are in flight
        return config

    @contextmanager
    def open_writer(self, address: Address) -> Iterator[io.BytesIO]:
        yield (file := io.BytesIO())
        file.seek(0)
        self._client.upload_fileobj(file, address.bucket, address.key, Config=self._transfer_config)

    def open_reader(self, address: Address) -> io.BytesIO:
        file = io.BytesIO()
        self._client.download_fileobj(address.bucket, address.key, file, Config=self._transfer_config)
        file.seek(0)
        return file


class S3fs(TorchSave):
    """Whole-object calls, which transfer parts concurrently; a file from `open` sends one at a time."""

    environment = "s3fs"

    @cached_property
    def _filesystem(self) -> Any:
        import s3fs  # type: ignore[import-not-found]

        return s3fs.S3FileSystem(
            endpoint_url=self.address.endpoint,
            max_concurrency=self.threads,
            config_kwargs={"max_pool_connections": self.threads, "s3": {"payload_signing_enabled": False}},
            skip_instance_cache=True,
        )

    @contextmanager
    def open_writer(self, address: Address) -> Iterator[io.BytesIO]:
        yield (file := io.BytesIO())
        self._filesystem.pipe_file(address.uri, file.getvalue(), chunksize=self.part_size)

    def open_reader(self, address: Address) -> io.BytesIO:
        return io.BytesIO(self._filesystem.cat_file(address.uri, chunksize=self.part_size))


def _get_connector_options(implementation: Implementation) -> dict[str, Any]:
    from s3torchconnector import S3ClientConfig

    address = implementation.address
    config = S3ClientConfig(part_size=implementation.part_size, force_path_style=address.endpoint is not None)
    return {"region": address.region, "endpoint": address.endpoint, "s3client_config": config}


class Connector(TorchSave):
    environment = "s3torchconnector"
    part_mib = 8  # its default

    @cached_property
    def _checkpoint(self) -> Any:
        from s3torchconnector import S3Checkpoint

        return S3Checkpoint(**_get_connector_options(self))

    def open_writer(self, address: Address) -> Any:
        return self._checkpoint.writer(address.uri)

    def open_reader(self, address: Address) -> Any:
        return self._checkpoint.reader(address.uri)


class BlobOpen(TorchSave):
    @cached_property
    def _bucket(self) -> Any:
        return get_gcs_bucket(self.address)

    def open_writer(self, address: Address) -> Any:
        return self._bucket.blob(address.key).open("wb", ignore_flush=True)

    def open_reader(self, address: Address) -> Any:
        return self._bucket.blob(address.key).open("rb")


class DcpConnector(Implementation):
    """Reads with the connector's default, the DCP-optimized reader."""

    environment = Connector.environment
    threads = 8  # as in the connector's README
    part_mib = Connector.part_mib
    _stager: Any = None

    @cached_property
    def _client(self) -> Any:
        from s3torchconnector._s3client import S3Client

        return S3Client(**_get_connector_options(self))

    def _create_storage(self, name: str, step: int, **options: Any) -> Any:
        import s3torchconnector.dcp

        storage_class = getattr(s3torchconnector.dcp, name)
        storage = storage_class(self.address.region, (self.address / step).uri, **options)
        storage.fs._client = self._client  # the default client, not yet opened, accepts no endpoint
        return storage

    def _create_writer(self, step: int) -> Any:
        return self._create_storage("S3StorageWriter", step, thread_count=self.threads)

    def save(self, step: int, state: State) -> None:
        save(state, storage_writer=self._create_writer(step), no_dist=True)

    def save_async(self, step: int, state: State) -> Any:
        return async_save(
            state, storage_writer=self._create_writer(step), async_stager=self._stager, no_dist=True
        )

    def restore(self, step: int, state: State) -> None:
        load(state, storage_reader=self._create_storage("S3StorageReader", step), no_dist=True)


class DcpCachedStager(DcpConnector):
    """Keeps one stager, so that its buffers are reused, and pinned on a GPU."""

    @cached_property
    def _stager(self) -> Any:
        uses_gpu = self.device != "cpu"
        options = StagingOptions(
            use_pinned_memory=uses_gpu,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=uses_gpu,
        )
        return DefaultStager(options)

    def close(self) -> None:
        self._stager.close()
