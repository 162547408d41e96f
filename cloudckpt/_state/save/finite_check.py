"""Check a state's parameters for NaN and inf, from the bits of each chunk as it is hashed."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from cloudckpt._state.encode import CapturedState
from cloudckpt._state.files import DtypeSpan, SourceFile
from cloudckpt._state.values.collector import CapturedTensor


def _all_bits_below(size: int, limit: int, data: memoryview) -> bool:
    """Whether the bits of every float of `size` bytes, without the sign, are below `limit`.

    As signed integers, the positive floats are the largest. As unsigned integers, the negative floats are.
    """
    sign = 1 << (8 * size - 1)
    signed, unsigned = np.frombuffer(data, f"i{size}"), np.frombuffer(data, f"u{size}")
    return int(signed.max()) < limit and int(unsigned.max()) < sign + limit


def _lacks_nan_byte(nan: int, data: memoryview) -> bool:
    """The finite check for one-byte floats that have one NaN encoding and no inf."""
    return not (np.frombuffer(data, np.uint8) == nan).any()


_INFINITY_BITS = {  # by dtype: the size of a float, and the bits of inf. Those of NaN are higher.
    "float64": (8, 0x7FF0_0000_0000_0000),
    "complex128": (8, 0x7FF0_0000_0000_0000),
    "float32": (4, 0x7F80_0000),
    "complex64": (4, 0x7F80_0000),
    "float16": (2, 0x7C00),
    "complex32": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "bcomplex32": (2, 0x7F80),
    "float8_e5m2": (1, 0x7C),
}
# By dtype: whether a buffer holds only finite numbers. The other dtypes have no non-finite values.
FINITE_CHECKS: dict[str, Callable[[memoryview], bool]] = {
    **{name: partial(_all_bits_below, size, inf) for name, (size, inf) in _INFINITY_BITS.items()},
    "float8_e4m3fn": partial(_all_bits_below, 1, 0x7F),
    "float8_e4m3fnuz": partial(_lacks_nan_byte, 0x80),
    "float8_e5m2fnuz": partial(_lacks_nan_byte, 0x80),
    "float8_e5m3fnu": partial(_lacks_nan_byte, 0xFF),
    "float8_e8m0fnu": partial(_lacks_nan_byte, 0xFF),
}
# The suffix of the stored name of a weight or a weights file. A per-rank value appends its rank.
_WEIGHT_NAME = re.compile(r"([./](weight|bias)|model[^/]*\.safetensors)(@\d+)?$")
_BATCH_SIZE = 64


class FiniteResult(NamedTuple):
    """The result of the check on one rank, or merged over all ranks."""

    finite: bool | None
    tensor_name: str | None = None  # the first tensor that prevents `finite` from being True
    has_known_parameters: bool = False
    has_nan: bool = False


def select_tensors_to_check(capture: CapturedState) -> set[str]:
    """If a state has no known parameter, any floating tensor except a scalar is treated as one."""
    names = set(capture.parameters.iter_candidate_names())
    others = [tensor for tensor in capture.tensors if tensor.name not in names]
    if not names:
        names = {tensor.name for tensor in others if tensor.shape}
        others = [tensor for tensor in others if not tensor.shape]
    names |= _find_weight_names(capture, others)
    return {tensor.name for tensor in capture.tensors if tensor.name in names and _has_floats(tensor)}


def _find_weight_names(capture: CapturedState, tensors: list[CapturedTensor]) -> set[str]:
    """Select weights by name, which is the only way to recognize a plain dict of a model's weights."""
    names = {tensor.name for tensor in tensors if _WEIGHT_NAME.search(tensor.name)}
    return names and names - capture.parameters.get_buffer_names()


def _has_floats(tensor: CapturedTensor) -> bool:
    data = tensor.data
    return bool(data.float_spans) if isinstance(data, SourceFile) else tensor.dtype in FINITE_CHECKS


def check_small_tensors(capture: CapturedState, dtype: str, tensors: list[tuple[str, memoryview]]) -> None:
    """`check_chunk` for small named tensors, in batches. A NumPy call costs more than copying one."""
    for start in range(0, len(tensors), _BATCH_SIZE):
        batch = tensors[start : start + _BATCH_SIZE]
        if not FINITE_CHECKS[dtype](memoryview(b"".join([data for _, data in batch]))):
            for name, data in batch:
                _record_if_nonfinite(capture, name, dtype, data)


def check_chunk(capture: CapturedState, tensor: CapturedTensor, offset: int, data: memoryview) -> None:
    """Add the tensor to `capture.nonfinite_names` if its chunk at `offset` holds NaN or inf."""
    full_span = DtypeSpan(tensor.dtype, 0, offset + len(data))
    for dtype, start, stop in tensor.data.float_spans if isinstance(tensor.data, SourceFile) else [full_span]:
        overlap = data[max(start - offset, 0) : max(stop - offset, 0)]
        _record_if_nonfinite(capture, tensor.name, dtype, overlap)


def _record_if_nonfinite(capture: CapturedState, name: str, dtype: str, data: memoryview) -> None:
    if data and not FINITE_CHECKS[dtype](data):
        capture.nonfinite_names.add(name)
        size, inf = _INFINITY_BITS.get(dtype, (None, 0))  # without inf, every non-finite element is NaN
        if size is None or not _all_bits_below(size, inf + 1, data):
            capture.nan_names.add(name)


def compute_finite_result(capture: CapturedState) -> FiniteResult:
    """Return this rank's result. Call it after `split_into_chunks`.

    Inf in a tensor that may be a buffer is inconclusive, because masks contain inf.
    """
    if not capture.nonfinite_names:
        has_parameters = next(capture.parameters.iter_candidate_names(), None) is not None
        is_checked = has_parameters or select_tensors_to_check(capture)
        return FiniteResult(True if is_checked else None, None, has_parameters)
    candidates = set(capture.parameters.iter_candidate_names())
    nonfinite = [tensor.name for tensor in capture.tensors if tensor.name in capture.nonfinite_names]
    weights = candidates or _find_weight_names(capture, capture.tensors)
    parameters = capture.parameters.get_parameter_names()
    nan_names = capture.nan_names & (parameters | weights)
    weight = next((name for name in nonfinite if name in parameters or name in nan_names), None)
    return FiniteResult(False if weight else None, weight or nonfinite[0], bool(candidates), bool(nan_names))


def merge_finite_results(results: Sequence[FiniteResult]) -> FiniteResult:
    """Return the worst result. Ranks with no known parameter count only if no rank has one."""
    relevant = [result for result in results if result.has_known_parameters] or results
    return min(
        relevant, key=lambda r: (not r.has_nan, r.finite is not False, not r.tensor_name, not r.finite)
    )
