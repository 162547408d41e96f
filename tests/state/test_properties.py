"""Properties of the tree codec and of box geometry, on seeded examples."""

import argparse
import itertools
import math
import tempfile
from collections import Counter, OrderedDict, deque
from pathlib import PurePosixPath, PureWindowsPath

import numpy as np
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import cloudckpt
from cloudckpt._device.memory import DTYPES
from cloudckpt._device.staging import TensorBytes, scatter_chunk
from cloudckpt._format.manifest import StoredShard
from cloudckpt._format.regions import TensorRegion, is_exact_cover, iter_range_regions
from tests.state.support import bits, exact, noise, restore, save

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
shapes = st.lists(st.integers(1, 4), max_size=4).map(tuple)


@st.composite
def tensors(draw, shapes=shapes):
    """Of any dtype, with its dimensions in any order in memory, and perhaps with gaps."""
    dtype, shape = draw(st.sampled_from(list(DTYPES.values()))), draw(shapes)
    order, gap = draw(st.permutations(range(len(shape)))), draw(st.integers(1, 2))
    memory = noise(dtype, *(shape[dim] for dim in order), gap)[..., 0]
    return memory.permute([order.index(dim) for dim in range(len(shape))])


text = st.text(st.characters(exclude_categories=()), max_size=5)
dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.array_dtypes(max_size=2)
keys = st.recursive(
    st.one_of(
        st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), text, st.binary(max_size=4)
    ),
    lambda inner: st.lists(inner, max_size=2).map(tuple) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.integers(-(2**200), 2**200),
    st.binary(max_size=4).map(bytearray),
    st.sets(keys, max_size=3),
    text.map(PurePosixPath),
    st.just(PureWindowsPath("C:/a")),
    arrays.scalar_dtypes().flatmap(arrays.from_dtype).filter(lambda value: isinstance(value, np.generic)),
    arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    tensors(st.lists(st.integers(0, 3), max_size=3)),
)


def containers(inner):
    lists, dicts = st.lists(inner, max_size=3), st.dictionaries(keys, inner, max_size=3)
    named = st.dictionaries(st.sampled_from(["a", "b"]), inner).map(lambda items: argparse.Namespace(**items))
    return st.one_of(
        lists, lists.map(tuple), lists.map(deque), dicts, dicts.map(OrderedDict), dicts.map(Counter), named
    )


@settings(seeded, max_examples=100)
@given(st.dictionaries(keys, st.recursive(leaves, containers, max_leaves=8), min_size=1, max_size=4))
def test_any_tree_comes_back_exactly(state):
    expected = exact(state)
    with tempfile.TemporaryDirectory() as folder:
        save(folder, state)
        assert exact(cloudckpt.load(folder)) == expected
        assert exact(restore(folder, state)) == expected


def points(box):
    return list(itertools.product(*(range(start, start + size) for start, size in zip(*box, strict=True))))


def box_in(data, shape):
    offset = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    return TensorRegion(
        offset, tuple(data.draw(st.integers(1, n - at)) for n, at in zip(shape, offset, strict=True))
    )


def span_in(data, count):
    start = data.draw(st.integers(0, count - 1))
    return start, data.draw(st.integers(start + 1, count))


@seeded
@given(shapes, st.data())
def test_a_run_of_elements_becomes_few_boxes_in_order(shape, data):
    whole = box_in(data, shape)
    start, stop = span_in(data, math.prod(whole.size))
    parts = list(iter_range_regions(whole, start, stop))
    assert [point for part in parts for point in points(part)] == points(whole)[start:stop]
    assert len(parts) <= max(1, 2 * len(shape) - 1)


@seeded
@given(shapes, st.data())
def test_an_overlap_is_the_common_points(shape, data):
    one, other = box_in(data, shape), box_in(data, shape)
    common = one.intersect(other)
    assert set(points(common) if common else ()) == set(points(one)) & set(points(other))


@seeded
@given(st.lists(tensors(), min_size=1, max_size=3), st.data())
def test_staging_gives_the_row_major_bytes_of_any_layouts_and_dtypes_together(several, data):
    batch = [
        TensorBytes(
            False, tensor, *(index * tensor.element_size() for index in span_in(data, tensor.numel()))
        )
        for tensor in several
    ]
    expected = [bits(each.tensor)[each.start : each.stop] for each in batch]
    with TensorBytes.stage_batch(batch) as views:
        assert [bytes(view) for view in views] == expected


@seeded
@given(shapes, st.data())
def test_scattering_a_chunk_fills_just_its_part_of_a_box(shape, data):
    whole, origin = torch.arange(1, math.prod(shape) + 1).view(shape), (0,) * len(shape)
    shard, place = box_in(data, shape), box_in(data, shape)
    start, stop = span_in(data, math.prod(shard.size))
    chunk = shard.slice_tensor(whole, origin).flatten()[start:stop]
    target = torch.zeros(place.size, dtype=torch.int64)
    scatter_chunk(
        target, place, list(iter_range_regions(shard, start, stop)), memoryview(bytearray(bits(chunk)))
    )
    wanted = place.slice_tensor(whole, origin)
    assert torch.equal(target, wanted * torch.isin(wanted, chunk))


@settings(seeded, max_examples=200)
@given(shapes.filter(len), st.data())
def test_shards_are_accepted_exactly_when_they_cover_each_element_once(shape, data):
    parts = [TensorRegion((0,) * len(shape), shape)]
    for _ in range(data.draw(st.integers(0, 4))):
        offset, size = parts.pop(data.draw(st.integers(0, len(parts) - 1)))
        dim = data.draw(st.integers(0, len(shape) - 1))
        cut = data.draw(st.integers(1, size[dim]))
        for at, length in [(offset[dim], cut), (offset[dim] + cut, size[dim] - cut)]:
            if length:
                parts.append(
                    TensorRegion(
                        (*offset[:dim], at, *offset[dim + 1 :]), (*size[:dim], length, *size[dim + 1 :])
                    )
                )
    parts = parts[data.draw(st.integers(0, 1)) :]
    parts += [box_in(data, [size + 1 for size in shape]) for _ in range(data.draw(st.integers(0, 1)))]
    covered = sorted(point for part in parts for point in points(part)) == points(
        TensorRegion((0,) * len(shape), shape)
    )
    assert is_exact_cover(shape, [StoredShard(*part, []) for part in parts]) == covered
