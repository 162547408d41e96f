"""Manifests and rank manifests: the state's tree, its tensors, and the extents of their bytes."""

import gc
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.json import encode
from msgspec.structs import replace

from cloudckpt._errors import MismatchError, UnsupportedValueError
from cloudckpt._format import keys
from cloudckpt._format.records import HexId, NonNegativeInt, Summary, UnixTime
from cloudckpt._format.regions import COVERAGE_ERROR_TEXT, is_exact_cover, is_within_bounds

MAX_MANIFEST_BYTES = 256 << 20
MAX_CHUNK_BYTES = 16 << 20
MAX_JSON_DEPTH = 256
MAX_DIMS = 64

ITEM_SIZES = {
    name: size
    for size, names in {
        1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
        "float8_e5m3fnu float4_e2m1fn_x2 bits1x8 bits2x4 bits4x2 bits8 "
        "uint1 uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6 int7",
        2: "uint16 int16 float16 bfloat16 bits16",
        4: "uint32 int32 float32 complex32 bcomplex32",
        8: "uint64 int64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}

type Shape = Annotated[tuple[NonNegativeInt, ...], Meta(max_length=MAX_DIMS)]

# Upper bounds on the JSON bytes of an extent, a data object, a rank manifest reference, and an object in one.
_EXTENT_BYTES, _OBJECT_BYTES, _RANK_MANIFEST_REF_BYTES, _OBJECT_REF_BYTES = 58, 110, 130, 50
_HASH_BYTES = 32
_PLAIN_VALUE_ADVICE = "Keep long lists of numbers in tensors or NumPy arrays."


class StoredShard(Struct, array_like=True, gc=False):
    """A region of a tensor. Its row-major bytes are the concatenation of `chunks`, named by their hashes."""

    offset: Shape
    size: Shape
    chunks: list[str]


class StoredTensor(Struct, array_like=True, gc=False):
    """A tensor's dtype and global shape, with those of its shards that are known."""

    dtype: str
    shape: Shape
    shards: list[StoredShard]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


class Extent(Struct, array_like=True, frozen=True, gc=False):
    """The byte range of one chunk in a data object."""

    hash: str
    offset: NonNegativeInt
    length: Annotated[int, Meta(ge=1, le=MAX_CHUNK_BYTES)]


class DataObject(Struct):
    """One stored object of concatenated chunks."""

    key: str
    size: NonNegativeInt
    created: UnixTime
    chunks: list[Extent]  # only those that the checkpoint needs


class RankState(Struct):
    """The state that belongs to one rank only."""

    rng: Any = None
    values: list[Any] = []
    settings: dict[str, str] = {}  # rank 0 only: the launch's settings before its restore
    structure: dict[str, str] | None = None  # hashes of the state's structure before the launch's restore
    device_keys: list[str] = []  # the `repr` of each top-level key whose tensors were all on accelerators
    gradients: Any = None  # the node of the gradients that no optimizer step has consumed


class ManifestContent(Struct):
    """The state without the extents of its bytes. It is the same in every copy of a checkpoint."""

    tree: Any
    tensors: dict[str, StoredTensor]
    ranks: Sequence[RankState] = []

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class RankManifest(Struct):
    """One rank's share of a manifest: its own values and their tensors, and its shards of shared tensors."""

    rank: RankState
    tensors: dict[str, StoredTensor]
    objects: list[DataObject]


class RankManifestRef(Struct, array_like=True, gc=False):
    """A manifest's reference to a rank manifest, which is stored as a data object."""

    key: str
    size: Annotated[int, Meta(ge=1, le=MAX_MANIFEST_BYTES)]
    hash: str
    objects: dict[str, NonNegativeInt]  # the sizes of its data objects, so that pruning need not read it
    groups: list[int]  # a hint for readers: ranks in the same group held the same shards


class Manifest(Struct, kw_only=True):
    """One checkpoint copy. With `rank_refs`, `content` has no ranks, and only unsharded tensors' shards."""

    version: int
    run: HexId
    sequence_number: NonNegativeInt = field(name="slot")
    parent: HexId | None
    summary: Summary
    content: ManifestContent
    objects: list[DataObject]
    rank_refs: list[RankManifestRef] = field(default=[], name="parts")

    def get_object_sizes(self) -> dict[str, int]:
        """Return the size of every data object that the checkpoint needs, rank manifests included."""
        sizes = {data.key: data.size for data in self.objects}
        for ref in self.rank_refs:
            sizes |= ref.objects
            sizes[ref.key] = ref.size
        return sizes


def strip_object_sizes(rank_refs: Iterable[RankManifestRef]) -> list[RankManifestRef]:
    """Return the references without their long `objects` tables, which other ranks do not need."""
    return [replace(ref, objects={}) for ref in rank_refs]


def merge_data_objects(objects: Iterable[DataObject]) -> list[DataObject]:
    """Return each object once, with the union of the extents of all its occurrences."""
    found: dict[str, tuple[DataObject, dict[int, Extent]]] = {}
    for data in objects:
        found.setdefault(data.key, (data, {}))[1].update((chunk.offset, chunk) for chunk in data.chunks)
    return [replace(data, chunks=[chunks[at] for at in sorted(chunks)]) for data, chunks in found.values()]


def finalize_manifest(manifest: Manifest) -> None:
    """Merge its objects, set its sizes and validate it. With `rank_refs`, its summary must have the size."""
    manifest.objects, summary = merge_data_objects(manifest.objects), manifest.summary
    prefix = keys.format_data_key(manifest.sequence_number, "")
    sizes, rank_keys = manifest.get_object_sizes().items(), {ref.key for ref in manifest.rank_refs}
    uploaded = sum(size for key, size in sizes if key.startswith(prefix) and key not in rank_keys)
    total = summary.size if manifest.rank_refs else manifest.content.nbytes
    manifest.summary = replace(summary, size=total, uploaded_bytes=uploaded)
    try:
        validate_manifest(manifest)  # reject now what a restore would reject
    except ValueError as error:
        raise make_incomplete_state_error(summary.step, str(error)) from None


def make_incomplete_state_error(step: int, problem: str) -> MismatchError:
    return MismatchError(f"Step {step} was not saved: {problem}. Every rank must save the same state.")


def validate_manifest(manifest: Manifest) -> None:
    """Raise ValueError unless the manifest accounts for every byte of its tensors, inside its own run.

    A tensor without shards may be left to the rank manifests, which are validated when they are read.
    """
    _validate_data_keys(manifest.get_object_sizes(), manifest.sequence_number)
    content, lengths = manifest.content, _collect_chunk_lengths(manifest.objects)
    if manifest.rank_refs and content.ranks:
        raise ValueError("it has both ranks and rank manifests")
    for name, tensor in content.tensors.items():
        is_sharded = bool(manifest.rank_refs) and not tensor.shards and 0 not in tensor.shape
        if problem := _find_tensor_error(tensor, lengths, is_complete=not is_sharded):
            raise ValueError(f"tensor {name!r} {problem}")
    _validate_depth([content.tree, *([rank.rng, rank.values, rank.gradients] for rank in content.ranks)])


def validate_rank_manifest(
    rank_manifest: RankManifest, shared: dict[str, StoredTensor], sequence_number: int
) -> None:
    """Like `validate_manifest`, for a rank manifest whose manifest has the `shared` tensors."""
    _validate_data_keys((data.key for data in rank_manifest.objects), sequence_number)
    lengths = _collect_chunk_lengths(rank_manifest.objects)
    for name, tensor in rank_manifest.tensors.items():
        known = shared.get(name)
        if known and (known.shards or (known.dtype, known.shape) != (tensor.dtype, tensor.shape)):
            raise ValueError(f"tensor {name!r} is another in the manifest")
        if problem := _find_tensor_error(tensor, lengths, is_complete=not known):
            raise ValueError(f"tensor {name!r} {problem}")
    _validate_depth([[rank_manifest.rank.rng, rank_manifest.rank.values, rank_manifest.rank.gradients]])


def validate_across_ranks(manifest: Manifest, rank_manifests: Sequence[RankManifest]) -> None:
    """Raise ValueError unless the `rank_manifests`, each valid by itself, form one complete state."""
    shared = manifest.content.tensors
    shards = {name: {shard.offset: shard for shard in tensor.shards} for name, tensor in shared.items()}
    own_names: set[str] = set()
    for ref, rank_manifest in zip(manifest.rank_refs, rank_manifests, strict=True):
        if any(ref.objects.get(data.key) != data.size for data in rank_manifest.objects):
            raise ValueError(f"it does not name all the data of {ref.key}")
        own = rank_manifest.tensors.keys() - shared.keys()
        if duplicates := own & own_names:
            raise ValueError(f"tensor {min(duplicates)!r} is in the rank manifests of two ranks")
        own_names |= own
        for name in rank_manifest.tensors.keys() - own:
            if any(shards[name].setdefault(s.offset, s) != s for s in rank_manifest.tensors[name].shards):
                raise ValueError(f"tensor {name!r} differs between two rank manifests")
    for name, tensor in shared.items():
        if not is_exact_cover(tensor.shape, list(shards[name].values())):
            raise ValueError(f"tensor {name!r} {COVERAGE_ERROR_TEXT}")


def _validate_data_keys(data_keys: Iterable[str], last_sequence_number: int) -> None:
    for key in data_keys:
        sequence_number = keys.parse_sequence_number(key, keys.DATA_PREFIX)
        if sequence_number is None or sequence_number > last_sequence_number:
            raise ValueError(f"{key!r} is not a data object of this checkpoint's run")


def _collect_chunk_lengths(objects: list[DataObject]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for data in objects:
        end = 0
        for chunk in data.chunks:
            if chunk.offset < end or lengths.setdefault(chunk.hash, chunk.length) != chunk.length:
                raise ValueError(f"the chunks of {data.key} overlap or disagree")
            end = chunk.offset + chunk.length
        if end > data.size:
            raise ValueError(f"a chunk lies beyond the end of {data.key}")
    return lengths


def _find_tensor_error(tensor: StoredTensor, lengths: dict[str, int], *, is_complete: bool) -> str | None:
    item_size = ITEM_SIZES.get(tensor.dtype)
    if item_size is None:
        return f"has the unknown dtype {tensor.dtype!r}"
    for shard in tensor.shards:
        stored = 0
        for chunk in shard.chunks:
            length = lengths.get(chunk)
            if length is None or length % item_size:
                return "names a chunk that is in no object, or that splits an element"
            stored += length
        if not stored or stored != math.prod(shard.size) * item_size:
            return "has a shard whose chunks do not add up to its size"
    if is_complete:
        return None if is_exact_cover(tensor.shape, tensor.shards) else COVERAGE_ERROR_TEXT
    in_bounds = all(is_within_bounds(shard, tensor.shape) for shard in tensor.shards)
    return None if in_bounds else COVERAGE_ERROR_TEXT


def _validate_depth(level: list[Any]) -> None:
    for _ in range(MAX_JSON_DEPTH):
        level = gc.get_referents(*level)  # the items of the lists and dicts, with no Python code per node
        if not level:
            return
    raise ValueError(f"the tree is nested more than {MAX_JSON_DEPTH} deep")


def validate_estimated_size(
    content: ManifestContent, step: int, object_size: int, rank_data_bytes: Sequence[int] = ()
) -> None:
    """Before an upload, raise if the manifest of `content` will exceed the limit once it includes extents.

    `rank_data_bytes` has the data size of each rank manifest. The packing of the data is not known yet, so
    the commit validates the exact size again.
    """
    size = len(encode(content))
    object_refs = sum(1 + each // object_size for each in rank_data_bytes)
    ref_bytes = _RANK_MANIFEST_REF_BYTES * len(rank_data_bytes) + _OBJECT_REF_BYTES * object_refs
    if size + size // _HASH_BYTES * (_EXTENT_BYTES + _OBJECT_BYTES) + ref_bytes <= MAX_MANIFEST_BYTES:
        return  # it fits even if it consisted only of chunk hashes, so the tensors need not be counted
    chunk_count = _count_chunks(content)
    object_count = min(chunk_count, 1 + content.nbytes // object_size)
    size += _EXTENT_BYTES * chunk_count + _OBJECT_BYTES * object_count + ref_bytes
    if size > MAX_MANIFEST_BYTES:
        raise _make_size_error(size, content, step, len(rank_data_bytes), ref_bytes)


def validate_encoded_size(
    size: int, content: ManifestContent, step: int, rank_refs: Sequence[RankManifestRef] = ()
) -> None:
    """Raise if `size`, the encoded size of `content` and `rank_refs`, exceeds the limit."""
    if size > MAX_MANIFEST_BYTES:
        raise _make_size_error(size, content, step, len(rank_refs), len(encode(rank_refs)))


def _make_size_error(
    size: int, content: ManifestContent, step: int, rank_count: int, ref_bytes: int
) -> UnsupportedValueError:
    pairs: list[Any] = content.tree["dict"] if content.tree else []
    causes = [
        (len(encode(node)), f"the keys and plain values under state[{key!r}]", _PLAIN_VALUE_ADVICE)
        for key, node in pairs
    ]
    causes += [
        (len(encode(content.ranks)), "plain values inside PerRank", _PLAIN_VALUE_ADVICE),
        (ref_bytes, f"the names of the data of {rank_count:,} ranks", "Save the state as several runs."),
    ]
    tensor_count, chunk_count = len(content.tensors), _count_chunks(content)
    advice = "Shard the state over more ranks."
    if chunk_count < 2 * tensor_count:
        advice = "Join small tensors into larger ones."
    rest = size - sum(cause[0] for cause in causes)
    causes.append((rest, f"{tensor_count:,} tensors in {chunk_count:,} chunks", advice))
    cause_bytes, cause, advice = max(causes)
    return UnsupportedValueError(
        f"Step {step} was not saved: its manifest needs {size:,} bytes, and the limit is "
        f"{MAX_MANIFEST_BYTES:,}. Of those, {cause_bytes:,} are for {cause}. {advice}"
    )


def _count_chunks(content: ManifestContent) -> int:
    return sum(len(shard.chunks) for tensor in content.tensors.values() for shard in tensor.shards)
