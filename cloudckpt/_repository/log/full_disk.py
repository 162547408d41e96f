"""Claiming a location that has no space for the claim, because a killed save has filled it.

That save's objects must not be deleted before the claim: if its job still runs, it could commit them.
"""

from collections.abc import Iterator

from cloudckpt._format import keys
from cloudckpt._format.envelope import encode_envelope
from cloudckpt._format.records import LogRecord
from cloudckpt._repository.log.location import Location


def find_uncommitted_keys(location: Location, claim: LogRecord) -> list[str]:
    """Return the keys of the save that `claim` would fence, if deleting them frees enough space for it."""
    store, first = location.store, claim.sequence_number
    # An earlier attempt may have been killed between creating its empty record and deleting.
    records = store.list(keys.LOG_PREFIX)
    empty = {keys.parse_sequence_number(key, keys.LOG_PREFIX) for key, size in records if not size}
    committed = claim.latest_commit.sequence_number if claim.latest_commit else -1
    while first - 1 in empty and first - 1 > committed:
        first -= 1
    found = [
        entry
        for prefix in (keys.MANIFEST_PREFIX, keys.DATA_PREFIX)
        for entry in store.list(prefix)
        if keys.parse_sequence_number(entry.key, prefix) in range(first, claim.sequence_number + 1)
    ]
    is_enough = sum(entry.size for entry in found) >= len(encode_envelope(claim))
    return [entry.key for entry in found] if is_enough else []


def claim_by_deleting(location: Location, claim: LogRecord, keys_to_delete: list[str]) -> bool:
    """Create the record as an empty file, which needs no space, delete `keys_to_delete`, then write it.

    Return False if the record exists. A crash in between leaves a corrupted record, which readers skip.
    """
    store = location.store.adapter  # the bare adapter, so that no preemption signal interrupts this
    key = keys.format_record_key(claim.sequence_number)
    if not store.create(key, b""):
        return False
    store.delete(keys_to_delete)
    upload = store.upload(key, BytesBody(encode_envelope(claim)), replace=True)
    upload.send(0)
    upload.finish()
    return True


class BytesBody:
    """A `Body` of bytes in memory."""

    def __init__(self, data: bytes) -> None:
        self._data, self.size = memoryview(data), len(data)

    def views(self, start: int, stop: int) -> Iterator[memoryview]:
        yield self._data[start:stop]
