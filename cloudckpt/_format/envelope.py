"""The envelope of every log record and manifest: a hash of the body, then the versioned body."""

import io

import msgspec
from xxhash import xxh3_128_hexdigest

from cloudckpt._errors import CheckpointError, ConfigError, CorruptionError

FORMAT_VERSION = 3
# The version of annotations and index pages, whose format did not change in version 3.
SIDECAR_FORMAT_VERSION = 2

_HEADER_TEMPLATE = b'{"xxh3":"%s","body":'
_BODY_OFFSET = len(_HEADER_TEMPLATE % (b"0" * 32))


class _VersionHeader(msgspec.Struct):
    version: int


def encode_envelope(value: msgspec.Struct) -> bytes:
    # Writing the hash in place afterwards avoids copying a large manifest.
    buffer = io.BytesIO(msgspec.json.encode({"xxh3": "0" * 32, "body": value}))
    with buffer.getbuffer() as view:
        view[:_BODY_OFFSET] = _HEADER_TEMPLATE % xxh3_128_hexdigest(view[_BODY_OFFSET:-1]).encode()
    return buffer.getvalue()


def decode_envelope[T: msgspec.Struct](data: bytes, struct_type: type[T], uri: str) -> T:
    body = memoryview(data)[_BODY_OFFSET:-1]
    if data[:_BODY_OFFSET] != _HEADER_TEMPLATE % xxh3_128_hexdigest(body).encode() or data[-1:] != b"}":
        raise CorruptionError(f"{uri} does not match its own hash")
    try:
        version = msgspec.json.decode(body, type=_VersionHeader).version
        if version > FORMAT_VERSION:
            raise ConfigError(
                f"{uri} has format version {version}, and this cloudckpt reads up to version "
                f"{FORMAT_VERSION}. Upgrade cloudckpt."
            )
        if version < 1:
            raise ValueError(f"there is no format version {version}")
        return msgspec.json.decode(body, type=struct_type)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise CorruptionError(f"{uri} is malformed: {error}") from None
    except MemoryError:
        raise CheckpointError(f"{uri} does not fit in memory. Read it on a machine with more.") from None
