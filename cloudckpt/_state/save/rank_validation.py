"""Validate that replicated values are equal across ranks, and that shards cover each tensor exactly once.

Each of the two conditions on shards (exact coverage, equal replicas) is expressed as terms that sum to zero
if it holds, and otherwise only on a hash collision. Tensors are hashed into buckets with one sum each, so
only the shards of a bucket with a nonzero sum need to be gathered and compared.
"""

import json
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from cloudckpt._errors import MismatchError
from cloudckpt._format.manifest import Shape, StoredShard, StoredTensor
from cloudckpt._format.nodes import RawNode, SequenceNode, parse_node
from cloudckpt._format.regions import REGION_HASH_MODULUS, hash_region

_BUCKET_COUNT = 64
_PER_RANK_HINT = "Make it the same on every rank, or wrap it in cloudckpt.PerRank."


def get_bucket_index(name: str) -> int:
    return _hash_text(name) % _BUCKET_COUNT


class ShardChecksums:
    """One rank's terms of each bucket's sum."""

    def __init__(self) -> None:
        self._sums = [0] * _BUCKET_COUNT

    def add_shard(self, name: str, shard: StoredShard, replica_count: int, *, is_stored: bool) -> None:
        """Add a shard that this rank holds. Exactly one of its `replica_count` replicas stores it."""
        term = _hash_text(name) * hash_region(shard.offset, shard.size) if is_stored else 0
        if replica_count > 1:
            term += (replica_count - 1 if is_stored else -1) * _hash_text(f"{name} {shard}")
        self._sums[get_bucket_index(name)] += term

    def get_checksums(self) -> list[int]:
        return [total % REGION_HASH_MODULUS for total in self._sums]


def find_mismatched_buckets(tensors: dict[str, StoredTensor], sums_by_rank: list[list[int]]) -> list[int]:
    """Return the buckets whose checksums do not add up to the `tensors` that are listed without shards."""
    sums = [sum(terms) for terms in zip(*sums_by_rank, strict=True)]
    for name, tensor in tensors.items():
        if not tensor.shards:
            origin = (0,) * len(tensor.shape)
            sums[get_bucket_index(name)] -= _hash_text(name) * hash_region(origin, tensor.shape)
    return [bucket for bucket, total in enumerate(sums) if total % REGION_HASH_MODULUS]


def _hash_text(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def require_same_tree(expected_json: bytes, tree: Any, rank: int) -> None:
    """Raise MismatchError unless `tree` encodes to `expected_json`, which is rank 0's tree."""
    if (actual_json := msgspec.json.encode(tree)) != expected_json:
        expected, actual = (
            json.loads(text, object_hook=_drop_modes) for text in (expected_json, actual_json)
        )
        if msgspec.json.encode(expected) != msgspec.json.encode(actual):
            path = _find_first_difference(expected, actual)
            raise MismatchError(f"{path} differs between rank 0 and rank {rank}. {_PER_RANK_HINT}")


def _drop_modes(raw: dict[str, Any]) -> RawNode:
    """Keep only the files of a `Folder`. Each machine has its own umask, so rank 0's modes are stored."""
    return {"folder": parse_node(raw).get_items()} if "folder" in raw else raw


class TensorMerger:
    """Merges the tensors of several ranks, keeping each shard once."""

    def __init__(self) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._shards: dict[tuple[str, Shape], StoredShard] = {}

    def add_rank(self, tensors: dict[str, StoredTensor], rank: int) -> dict[str, StoredTensor]:
        """Add the next rank's tensors, and return those that are new or have a new shard."""
        added = {}
        for name, tensor in tensors.items():
            if name not in self.tensors:
                self.tensors[name], added[name] = StoredTensor(tensor.dtype, tensor.shape, []), tensor
            merged = self.tensors[name]
            is_equal = (merged.dtype, merged.shape) == (tensor.dtype, tensor.shape)
            for shard in tensor.shards:
                if (name, shard.offset) not in self._shards:
                    self._shards[name, shard.offset], added[name] = shard, tensor
                    merged.shards.append(shard)
                is_equal = is_equal and self._shards[name, shard.offset] == shard
            if not is_equal:
                raise MismatchError(
                    f"The tensor {name!r} differs between rank {rank} and a lower one. {_PER_RANK_HINT}"
                )
        return added


def _find_first_difference(raw: RawNode, other_raw: RawNode, path: str = "state") -> str:
    """Return the key path of the first value that differs between two unequal nodes."""
    node, other = parse_node(raw), parse_node(other_raw)
    if type(node) is not type(other) or node.tag != other.tag:
        return path
    left, right = node.get_subscripts(), other.get_subscripts()
    if isinstance(node, SequenceNode) and len(left) != len(right):
        return path
    for subscript in left | right:
        if subscript not in left or subscript not in right:
            return path + subscript
        if msgspec.json.encode(left[subscript]) != msgspec.json.encode(right[subscript]):
            return _find_first_difference(left[subscript], right[subscript], path + subscript)
    return path if list(left) == list(right) else f"The key order of {path}"
