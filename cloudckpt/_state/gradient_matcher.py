"""Restore pending gradients, also on another number of ranks or with another sharding."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import msgspec
import torch

from cloudckpt._device.shards import get_local_shard, get_local_tensor, is_dtensor
from cloudckpt._format.manifest import ManifestContent
from cloudckpt._format.nodes import raise_as_corruption
from cloudckpt._format.regions import TensorRegion, get_full_region
from cloudckpt._state import gradients
from cloudckpt._state.containers import saved_values_differ
from cloudckpt._state.decode import decode_node
from cloudckpt._state.restore.plan import Phase, RestorePlan
from cloudckpt._state.search import find_all_optimizers, find_nested_objects, iter_state_values

_ADVICE = "resume from a checkpoint that follows an optimizer step"


class _Entry(msgspec.Struct):
    """One rank's gradient of one parameter."""

    name: str
    kind: Literal["whole", "unreduced", "shard", "placed", "zero", "unavailable"]
    data: Any = None
    offset: tuple[int, ...] = ()
    placements: list[str | int | None] = []


class GradientMatcher:
    """Adds the gradients in `content` to `plan`, for `rank` of `world_size` ranks."""

    def __init__(self, plan: RestorePlan, content: ManifestContent, rank: int, world_size: int) -> None:
        self._plan, self._content, self._rank = plan, content, rank
        self._world_size, self._saved_size = world_size, len(content.ranks)
        self._entries: dict[int, dict[tuple[str, bool], _Entry]] = {}

    def _read_entries(self, saved_rank: int) -> dict[tuple[str, bool], _Entry]:
        if saved_rank not in self._entries:
            decoded = decode_node(self._content, self._content.ranks[saved_rank].gradients)
            with raise_as_corruption():
                entries = msgspec.convert(decoded or [], list[_Entry])
            self._entries[saved_rank] = {(entry.name, entry.kind == "unreduced"): entry for entry in entries}
        return self._entries[saved_rank]

    def _get_weights(self) -> dict[int, int]:
        """Return the saved ranks to average, with weights that preserve the mean over all ranks."""
        size, start, stop = (
            self._world_size,
            self._rank * self._saved_size,
            (self._rank + 1) * self._saved_size,
        )
        ranks = range(start // size, -(-stop // size))
        return {rank: min(stop, (rank + 1) * size) - max(start, rank * size) for rank in ranks}

    def match(self) -> bool:
        """Return whether the checkpoint has gradients for this rank."""
        plan, weights = self._plan, self._get_weights() if self._saved_size else {}
        found = (item for rank in weights for item in self._read_entries(rank).items())
        entries = dict(sorted(found, key=lambda item: item[1].kind != "zero"))  # any other kind overrides it
        if not entries or not find_all_optimizers(plan.state):  # nothing would consume or clear them
            return False
        parameters = gradients.index_parameters(plan.state)
        ids = {id(parameters.get(name)) for name, is_unreduced in entries if not is_unreduced}
        plan.add_load_action((), None, lambda _: gradients.clear_gradients(plan.state, ids), Phase.GRADIENTS)
        items = list(iter_state_values(plan.state))
        values = [value for _, value in (*items, *find_nested_objects(items))]
        fsdp_parameters = gradients.find_fsdp_parameters(v for v in values if isinstance(v, torch.nn.Module))
        for key, entry in entries.items():
            parameter, mismatch = parameters.get(entry.name), None
            if parameter is None:
                continue  # the match of its module or optimizer reports it
            fsdp_parameter = fsdp_parameters.get(id(parameter)) if entry.kind == "unreduced" else None
            assign = partial(_assign_local, parameter)
            if entry.kind == "unavailable":
                mismatch = "that could not be saved, such as one that HSDP had not all-reduced"
            elif entry.kind == "shard" or (entry.kind == "zero" and entry.offset):
                self._add_shards(key, entry, parameter)
            elif entry.kind == "zero":
                self._add_action(entry, None, partial(_assign_zeros, parameter))
            elif entry.kind == "placed":
                if self._world_size == self._saved_size and _has_mesh_ndim(parameter, len(entry.placements)):
                    self._add_action(entry, entry.data, partial(_assign_placed, parameter, entry.placements))
                else:
                    mismatch = f"that is not reduced, and needs the same mesh of {self._saved_size} rank(s)"
            elif fsdp_parameter:
                self._add_average(key, weights, parameter, fsdp_parameter.set_unreduced_gradient)
            elif is_dtensor(parameter):  # no reduction will follow, so each shard needs the mean of all ranks
                self._add_average(key, dict.fromkeys(range(self._saved_size), 1), parameter, assign)
            else:
                self._add_average(key, weights, parameter, assign)
            if mismatch:
                plan.mismatches.append(f"{entry.name} has an accumulated gradient {mismatch}; {_ADVICE}")
        return True

    def _add_action(self, entry: _Entry, saved: Any, apply: Any) -> None:
        self._plan.add_load_action((f"gradient of {entry.name}",), saved, apply, Phase.GRADIENTS)

    def _add_average(
        self, key: tuple[str, bool], weights: Mapping[int, int], parameter: torch.Tensor, assign: Any
    ) -> None:
        entries = [self._read_entries(rank).get(key) for rank in weights]
        sources = [entry.data if entry else None for entry in entries]
        stored = self._plan.destinations.stored_tensors
        if not any(saved_values_differ(sources[0], source, stored) for source in sources[1:]):
            sources = sources[:1]

        def assign_average(tensors: list[Any]) -> None:
            total = sum(weights.values())
            terms = [
                t * (w / total) for t, w in zip(tensors, weights.values(), strict=False) if t is not None
            ]
            average = tensors[0] if len(tensors) == 1 else sum(terms[1:], terms[0])
            # Without `strict`, a parameter of another shape is left out, and so is its gradient.
            if average is not None and (self._plan.strict or average.shape == parameter.shape):
                assign(average)

        self._add_action(next(filter(None, entries)), sources, assign_average)

    def _add_shards(self, key: tuple[str, bool], first: _Entry, parameter: torch.Tensor) -> None:
        stored, region = self._plan.destinations.stored_tensors, _get_region(parameter)

        def get_saved_region(entry: _Entry) -> TensorRegion:
            return TensorRegion(entry.offset, stored[entry.data.names[0]].shape)

        entries = [first] if first.data else []
        if get_saved_region(first) != region if first.data else self._world_size != self._saved_size:
            found = (self._read_entries(rank).get(key) for rank in range(self._saved_size))
            entries = [entry for entry in found if entry and entry.kind == "shard"]
        sources = {
            r: e.data
            for e in entries
            if len((r := get_saved_region(e)).size) == parameter.ndim and r.intersect(region)
        }

        def assign_shards(tensors: list[torch.Tensor]) -> None:
            local = torch.zeros(region.size, dtype=tensors[0].dtype if tensors else parameter.dtype)
            for source, tensor in zip(sources, tensors, strict=True):
                common = source.intersect(region)
                assert common is not None
                local[_get_slices(common, region)] = tensor[_get_slices(common, source)]
            gradients.assign_gradient(parameter, _wrap_local(parameter, local))

        self._add_action(first, list(sources.values()), assign_shards)


def _get_region(parameter: torch.Tensor) -> TensorRegion:
    return (
        get_local_shard(parameter).region
        if is_dtensor(parameter)
        else get_full_region(tuple(parameter.shape))
    )


def _get_slices(inner: TensorRegion, outer: TensorRegion) -> tuple[slice, ...]:
    starts = [start - origin for start, origin in zip(inner.offset, outer.offset, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, inner.size, strict=True))


def _has_mesh_ndim(parameter: Any, ndim: int) -> bool:
    return is_dtensor(parameter) and parameter.device_mesh.ndim == ndim


def _wrap_local(parameter: Any, local: torch.Tensor, placements: Any = None) -> torch.Tensor:
    if not is_dtensor(parameter):
        return local
    from torch.distributed.tensor import DTensor

    if placements is None:  # an empty shard has the region of size 0 in every dimension
        local, placements = local.reshape(get_local_tensor(parameter).shape), parameter.placements
    return DTensor.from_local(
        local, parameter.device_mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )


def _assign_zeros(parameter: torch.Tensor, _: None) -> None:
    gradients.assign_gradient(parameter, torch.zeros_like(parameter))


def _assign_local(parameter: torch.Tensor, whole: torch.Tensor) -> None:
    if is_dtensor(parameter):
        local = whole[_get_slices(_get_region(parameter), get_full_region(tuple(whole.shape)))]
        whole = _wrap_local(parameter, local.clone())
    gradients.assign_gradient(parameter, whole)


def _assign_placed(parameter: torch.Tensor, placements: list[Any], local: torch.Tensor) -> None:
    from torch.distributed.tensor import Partial, Replicate, Shard

    decoded = [Replicate() if p is None else Partial(p) if type(p) is str else Shard(p) for p in placements]
    gradients.assign_gradient(parameter, _wrap_local(parameter, local, decoded))
