"""The loop's own entry in a checkpoint, stored next to the user's state.

The *position* holds the offset of `epochs` in its loader. In format version 2, it also held gradients.
"""

import logging
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

from cloudckpt._engine.restore import fill_from_rank
from cloudckpt._format.manifest import ManifestContent
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._state import gradients
from cloudckpt._state.decode import get_top_level_nodes
from cloudckpt._state.markers import PerRank
from cloudckpt._state.optimizers import get_parameters
from cloudckpt._state.search import find_optimizers

_log = logging.getLogger("cloudckpt")

type LoopPosition = dict[str, Any]
_POSITION_KEY = "cloudckpt.position"


def attach_position(state: Mapping[Any, Any], position: LoopPosition) -> Mapping[Any, Any]:
    """Return the state to save. `position` comes from `epochs` or is empty."""
    if not isinstance(state, Mapping):
        return state  # the save rejects it
    position = {key: value for key, value in position.items() if key != "gradients"}
    return {**state, _POSITION_KEY: PerRank(position)} if position else state


def read_epoch(reader: CheckpointReader) -> int:
    """Return the epoch in which a checkpoint resumes, which is 0 unless `epochs` saved it."""
    position: LoopPosition = {}
    if _POSITION_KEY in get_top_level_nodes(reader.manifest.content):
        fill_from_rank(reader, {_POSITION_KEY: PerRank(position)}, 0)
    return int(position["batches"]["epoch"]) if "batches" in position else 0


@contextmanager
def restore_position(state: MutableMapping[Any, Any], content: ManifestContent) -> Iterator[LoopPosition]:
    """Wrap a restore of the whole `state`. On exit, the yielded dict holds the position."""
    position: LoopPosition = {}
    if _POSITION_KEY not in get_top_level_nodes(content):
        yield position
        return
    state[_POSITION_KEY] = PerRank(position)
    try:
        yield position
    finally:
        del state[_POSITION_KEY]
    if "gradients" in position:
        _assign_gradient_list(state, position["gradients"] or [])
        position["gradients"] = None  # the parameters hold them now


def _assign_gradient_list(state: Mapping[Any, Any], saved: list[Any]) -> None:
    """Version 2 stored a gradient or None for each parameter of the optimizers, in order."""
    if not saved:
        return
    gradients.clear_gradients(state)
    parameters = [
        parameter for _, optimizer in find_optimizers(state) for parameter in get_parameters(optimizer)
    ]
    pairs = [(p, gradient) for p, gradient in zip(parameters, saved, strict=False) if gradient is not None]
    if len(saved) != len(parameters) or any(p.shape != gradient.shape for p, gradient in pairs):
        _log.warning("The checkpoint's unfinished accumulation is for other parameters, and is dropped.")
        return
    for parameter, gradient in pairs:
        gradients.assign_gradient(parameter, gradient)
