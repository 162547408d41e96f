"""cloudckpt and its peers. Each imports its own SDK, so that no process loads an unused one."""

from benchmarks.implementations.base import Cloudckpt, Implementation, PlainCopy, TransferOptions
from benchmarks.implementations.bucket import BlobOpen, Boto3, Connector, DcpCachedStager, DcpConnector, S3fs
from benchmarks.implementations.local import (
    DcpDirectory,
    Orbax,
    Safetensors,
    TorchFile,
    TorchMmap,
    TorchSnapshot,
)
from benchmarks.implementations.raw_sockets import RawSockets

__all__ = ["IMPLEMENTATIONS", "Implementation", "TransferOptions"]

IMPLEMENTATIONS: dict[str, type[Implementation]] = {
    "cloudckpt": Cloudckpt,
    "cloudckpt-overlap": Cloudckpt,
    "torch+boto3": Boto3,
    "torch+s3fs": S3fs,
    "torch+connector": Connector,
    "dcp+connector": DcpConnector,
    "dcp-async": DcpConnector,
    "dcp-async-cached": DcpCachedStager,
    "plain-copy": PlainCopy,
    "torch+blob.open": BlobOpen,
    "torch": TorchFile,
    "torch-mmap": TorchMmap,
    "safetensors": Safetensors,
    "dcp": DcpDirectory,
    "torchsnapshot": TorchSnapshot,
    "orbax": Orbax,
    "bare-sockets": RawSockets,
}
