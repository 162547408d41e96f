"""Find the tensors and arrays of a state that are views of its other tensors."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

from cloudckpt._device.memory import get_view_key, is_plain_tensor
from cloudckpt._device.shards import get_local_tensor
from cloudckpt._state.search import find_nested_objects, iter_state_values


def find_views(state: Mapping[Any, Any]) -> dict[int, object]:
    """Return by id the values whose memory is restored through a module, a parameter or a larger value.

    Training may have replaced such a view with a copy, whose saved values must not be written through it.
    Identical views of a tensor are left to `TensorDestinations`, which compares their hashes without a copy.
    """
    objects, by_id = [], {}
    for path, value in iter_state_values(state):
        if type(value) is np.ndarray or (type(value) is torch.Tensor and is_plain_tensor(value)):
            by_id[id(value)] = value
        else:
            objects.append((path, value))
    if not (candidates := list(by_id.values())):
        return {}
    owners = [value for _, value in (*objects, *find_nested_objects(objects))]
    modules = [value for value in owners if isinstance(value, torch.nn.Module)]
    weights = chain(
        (value for value in owners if type(value) is torch.nn.Parameter),
        *(chain(module.parameters(), module.buffers()) for module in modules),
    )
    tensors = [tensor for tensor in map(get_local_tensor, weights) if is_plain_tensor(tensor)]
    candidate_bounds, weight_bounds = list(map(_get_bounds, candidates)), list(map(_get_bounds, tensors))
    if not _has_overlap(candidate_bounds + weight_bounds):
        return {}
    starts: list[int] = []
    stops: list[int] = []
    for start, stop in sorted(
        bounds for t, bounds in zip(tensors, weight_bounds, strict=True) if bounds[1] - bounds[0] == t.nbytes
    ):
        if stops and start <= stops[-1]:
            stops[-1] = max(stops[-1], stop)
        else:
            starts.append(start)
            stops.append(stop)
    weight_keys = set(map(get_view_key, tensors))
    views: dict[int, object] = {}
    outer: Any = None
    outer_stop = 0
    ranges = sorted((start, -stop, i) for i, (start, stop) in enumerate(candidate_bounds) if start)
    for start, negated_stop, index in ranges:
        value, stop, weight_index = candidates[index], -negated_stop, bisect_right(starts, start) - 1
        if stop <= outer_stop or (weight_index >= 0 and stop <= stops[weight_index]):
            key = get_view_key(value) if type(value) is torch.Tensor else None
            is_tied = key in weight_keys or (type(outer) is torch.Tensor and key == get_view_key(outer))
            if not is_tied and stop > start:
                views[id(value)] = value
        elif stop - start == value.nbytes:  # a value with gaps does not restore its whole range
            outer, outer_stop = value, stop
    return views


def _has_overlap(bounds: list[tuple[int, int]]) -> bool:
    starts, stops = np.sort(np.fromiter(chain.from_iterable(bounds), np.uint64).reshape(-1, 2), axis=0).T
    return bool((starts[1:] < stops[:-1]).any())


def _get_bounds(value: Any) -> tuple[int, int]:
    if type(value) is np.ndarray:
        return byte_bounds(value)
    start = value.data_ptr()
    if value.is_contiguous():
        return start, start + value.nbytes
    last_index = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    return start, start + (last_index + 1) * value.element_size()
