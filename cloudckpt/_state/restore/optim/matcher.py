"""Match an optimizer, whose state may not exist yet and whose parameters may have been reordered."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from cloudckpt._device import torch_compat
from cloudckpt._device.shards import is_dtensor
from cloudckpt._state import optimizers
from cloudckpt._state.optimizers import WRAPPED_OPTIMIZERS_KEY, get_group_sizes, is_optimizer_state
from cloudckpt._state.parameter_names import ParameterNames, get_dtype_name
from cloudckpt._state.restore.optim import loading, renumbering, schedulers
from cloudckpt._state.restore.optim.pairing import ParameterPairing, SavedEntry, TargetEntry, format_entries
from cloudckpt._state.restore.optim.param_groups import GroupUpdater
from cloudckpt._state.restore.optim.renumbering import OptimizerMismatchError
from cloudckpt._state.restore.plan import ObjectStateMatcher, Phase, RestorePlan
from cloudckpt._state.search import find_all_optimizers
from cloudckpt._state.values.key_path import KeyPath, format_key_path
from cloudckpt._state.values.placeholders import Placeholder, SavedObject, unwrap_object
from cloudckpt._state.values.traversal import contains_match, find_placeholders, iter_branches, needs_target

_log = logging.getLogger("cloudckpt")

# These options keep their current values, since they depend on this job's devices.
_DEVICE_OPTIONS = ("capturable", "foreach", "fused")


def match_optimizer(
    plan: RestorePlan, optimizer: Any, saved: Any, path: KeyPath, match_object_state: ObjectStateMatcher
) -> None:
    state = unwrap_object(saved)
    omitted = state.pop(WRAPPED_OPTIMIZERS_KEY, {}) if isinstance(state, dict) else {}
    for name, inner in omitted.items():  # first, so that the wrapper's state takes precedence
        member = optimizers.get_wrapped_optimizers(optimizers.get_optimizer_chain(optimizer)).get(name)
        if member is None:
            plan.add_mismatch(path, f"wraps an optimizer as its {name} in the checkpoint, and none here")
        else:
            match_optimizer(plan, member, inner, (*path, WRAPPED_OPTIMIZERS_KEY, name), match_object_state)
    try:
        _OptimizerMatcher(plan, optimizer, saved, path, match_object_state).run()
    except OptimizerMismatchError as error:
        plan.add_mismatch(path, str(error))


def match_owned_state(
    plan: RestorePlan, saved: SavedObject, path: KeyPath, match_state: ObjectStateMatcher
) -> Any:
    """Return the state dict that an object will pass to its optimizer, in the order of its parameters.

    Return None unless one optimizer has the saved parameters, since the object may yet build or extend it.
    """
    names, records = ParameterNames(plan.state), saved.parameters or []
    saved_names = {tuple(name) for group in records for record in group for name in record.names}
    candidates = {}
    for _, optimizer in find_all_optimizers(plan.state):
        parameters = optimizers.get_parameters(optimizer)
        has_same_sizes = sorted(get_group_sizes(optimizer.param_groups)) == sorted(map(len, records))
        if has_same_sizes and {name for p in parameters for name in names.get_names(p)} == saved_names:
            candidates[tuple(map(id, parameters))] = optimizer
    if len(candidates) != 1:
        return None
    try:
        (optimizer,) = candidates.values()
        return _OptimizerMatcher(plan, optimizer, saved, path, match_state).match_for_owner()
    except OptimizerMismatchError as error:
        plan.add_mismatch(path, str(error))
        return None


class _OptimizerMatcher:
    """Plans the restore of one optimizer.

    A *standard state* is a dict of torch's layout: the state dict itself, or one that a wrapper nests in it.
    """

    def __init__(
        self, plan: RestorePlan, optimizer: Any, saved: Any, path: KeyPath, match_state: ObjectStateMatcher
    ) -> None:
        self._plan, self._optimizer, self._path, self._match_state = plan, optimizer, path, match_state
        self._chain = optimizers.get_optimizer_chain(optimizer)
        self._groups = optimizer.param_groups
        self._linked_optimizers = [member for member in self._chain if member.param_groups is self._groups]
        saved = saved if type(saved) is SavedObject else SavedObject(saved)
        state, records = saved.state, saved.parameters
        self._state, self._per_rank = state, saved.per_rank
        self._has_pre_hook = any(torch_compat.get_load_hook_flags(member)[0] for member in self._chain)
        # A wrapper is assumed to forward the state, so the innermost optimizer validates it.
        self._has_custom_load = self._has_pre_hook or not loading.uses_default_load(self._chain[-1])

        sizes = get_group_sizes(self._groups) if records is None else list(map(len, records))
        if is_optimizer_state(state) and get_group_sizes(state["param_groups"]) != sizes:
            sizes, records = get_group_sizes(state["param_groups"]), None
        self._standard_states = states = list(optimizers.iter_standard_states(state, sizes))
        groups = states[0]["param_groups"] if states else [{"params": range(size)} for size in sizes]
        keys = (key for group in groups for key in group["params"])
        self._is_keyed_by_name = records is not None and str in map(type, keys)
        has_state = not is_optimizer_state(state) or len(state) > 2 or bool(state["state"])
        self._pairing = ParameterPairing(plan, optimizer, groups, records, has_state)
        self._updater = GroupUpdater(self._chain, self._pairing, path)
        # Parameters that custom load code may still resize, each with its saved shape.
        self._pending_shapes: dict[TargetEntry, tuple[int, ...]] = {}
        self._scheduler_loads = ExitStack()
        self._saved_dtypes: dict[int, str] = {}  # by id, of each parameter whose dtype has changed

    def run(self) -> None:
        plan, pairing = self._plan, self._pairing
        has_default_load = loading.uses_default_load(self._optimizer) and not self._has_pre_hook
        if has_default_load and not self._standard_states:
            raise OptimizerMismatchError("is an optimizer here and something else in the checkpoint")
        for target, saved in () if plan.strict else pairing.get_pairs():
            dtype, parameter = self._get_saved_dtype_and_shape(saved)[0], target.parameter
            if dtype and parameter.is_floating_point() and dtype != get_dtype_name(parameter):
                self._saved_dtypes[id(parameter)] = dtype
        has_unpaired = bool(pairing.get_unpaired_targets() or pairing.get_unpaired_saved())
        may_adapt = not pairing.has_same_sizes and (self._has_custom_load or not self._standard_states)
        if self._is_position_independent():
            state, load = self._match_to_current_state(self._state), self._load_unmodified
        elif has_unpaired and may_adapt and (plan.strict or not pairing.get_pairs()):
            # If the job continues after a rejection, nothing may have been read into the optimizer's memory.
            state = self._match_extra_state(self._state) if plan.strict else self._state
            load = self._try_custom_load
        else:
            if has_unpaired:
                self._report_unpaired()
            self._check_compatible()
            if has_unpaired and not pairing.get_pairs():
                return
            state, load = self._match_paired_state(), self._load_state
        plan.add_load_action(self._path, state, load, Phase.OPTIMIZER_STATE)

    def match_for_owner(self) -> Any:
        if self._pairing.get_unpaired_targets() or self._pairing.get_unpaired_saved():
            return None
        state = self._renumber_state()
        self._assign_destinations(state)
        return state

    def _renumber_state(self) -> Any:
        pairing, state = self._pairing, self._state
        if [[entry.saved for entry in group] for group in pairing.groups] != pairing.saved_groups:
            if not self._standard_states:
                raise renumbering.make_layout_error("its state in a layout of its own")
            current = optimizers.get_local_state_dict(self._chain) if pairing.get_unpaired_targets() else None
            state = renumbering.StateRenumberer(pairing).renumber_state(state, current)
        return state

    def _match_paired_state(self) -> Any:
        """Plan the changes of the groups, and return the state in the order of the target's parameters."""
        self._check_shapes()
        pairing, state = self._pairing, self._renumber_state()
        states = list(optimizers.iter_standard_states(state, list(map(len, pairing.groups))))
        if states and (zero := optimizers.find_zero_optimizer(self._chain)):
            _drop_remote_state(zero, states[-1])
        state = self._match_extra_state(state)
        self._assign_destinations(state)
        added = states[0]["param_groups"][len(self._groups) :] if states else []
        self._plan.add_load_action(self._path, list(map(dict, added)), self._load_groups, Phase.PARAM_GROUPS)
        return state

    def _is_position_independent(self) -> bool:
        """Whether the state dict is keyed by parameter names, or holds no tensors, as a scheduler's does."""
        if self._standard_states:
            return self._is_keyed_by_name and not loading.uses_default_load(self._optimizer)
        names = {name for entry in self._pairing.get_entries() for name in entry.get_short_names()}
        return not _contains_own_tensors(self._state) or contains_match(
            self._state,
            lambda value: isinstance(value, dict) and value and value.keys() <= names,
            every_dict=True,
        )

    # Mismatches

    def _report_unpaired(self) -> None:
        pairing, add_mismatch = self._pairing, partial(self._plan.add_mismatch, self._path)
        if not pairing.has_same_sizes:
            sizes, saved_sizes = get_group_sizes(self._groups), pairing.saved_sizes
            add_mismatch(f"has groups of {sizes} parameters here and of {saved_sizes} in the checkpoint")
        if pairing.has_saved_names and (targets := pairing.get_unpaired_targets()):
            add_mismatch(f"trains {format_entries(targets)} here, and not in the checkpoint")
        if pairing.has_saved_names and (saved := pairing.get_unpaired_saved()):
            add_mismatch(f"trains {format_entries(saved)} in the checkpoint, and not here")

    def _wraps_torch_optimizer(self) -> bool:
        """Whether the innermost optimizer is one of `torch.optim`, with all the groups and a saved state."""
        is_builtin = type(self._chain[-1]).__module__.startswith("torch.optim")
        has_all_groups = len(self._chain[-1].param_groups) == len(self._groups)
        return is_builtin and has_all_groups and bool(self._standard_states)

    def _check_compatible(self) -> None:
        if self._wraps_torch_optimizer() and not self._has_pre_hook:
            # A missing flag may come from an older torch, and is filled in on loading. A missing number, such
            # as `betas`, means that another kind of optimizer was saved.
            innermost, groups = self._chain[-1], self._standard_states[-1]["param_groups"]
            numbers = {key for key, value in innermost.defaults.items() if type(value) in (int, float, tuple)}
            if missing := sorted({key for group in groups for key in numbers - set(group)}):
                raise OptimizerMismatchError(
                    f"is a {type(innermost).__name__}, and the checkpoint's has no {', '.join(missing)}"
                )
        sharded = [saved for target, saved in self._pairing.get_pairs() if is_dtensor(target.parameter)]
        states = list(map(self._get_saved_state, sharded)) if self._standard_states else []
        if any(placeholder.subclass for placeholder in find_placeholders(states)):
            raise OptimizerMismatchError(
                "has sharded parameters, and its saved state is a tensor subclass, which cannot be split"
            )

    def _get_saved_state(self, saved: SavedEntry) -> Any:
        innermost = self._standard_states[-1]
        return innermost["state"].get(innermost["param_groups"][saved.group_index]["params"][saved.index])

    def _get_saved_dtype_and_shape(self, saved: SavedEntry) -> tuple[str | None, tuple[int, ...] | None]:
        """The parameter's dtype and shape. Without a record, the state of torch's optimizers shows them."""
        if saved.record and saved.shape is not None:
            return saved.record.dtype, saved.shape
        if self._wraps_torch_optimizer() and isinstance(entry := self._get_saved_state(saved), dict):
            for key, value in entry.items():
                if key in loading.PER_ELEMENT_KEYS and type(value) is Placeholder and value.tag == "tensor":
                    stored = self._plan.destinations.stored_tensors[value.names[0]]
                    return stored.dtype, stored.shape
        return None, None

    def _check_shapes(self) -> None:
        may_adapt = self._has_pre_hook or (self._plan.strict and self._has_custom_load)
        for index, target in enumerate(self._pairing.get_entries()):
            shape = self._get_saved_dtype_and_shape(target.saved)[1] if target.saved else None
            parameter = target.parameter
            if not target.saved or shape is None or is_lazy(parameter) or parameter.shape == shape:
                continue
            if len(self._chain) == 1 and self._standard_states and not self._get_saved_state(target.saved):
                continue
            if may_adapt or id(parameter) in self._plan.resizable_tensor_ids:
                self._pending_shapes[target] = shape
            else:
                shapes = f"shape {list(parameter.shape)}, and saved state of {list(shape)}"
                self._plan.add_mismatch(self._path, f"has parameter {index} of {shapes}")
                target.saved = None

    # Tensor destinations

    def _match_extra_state(self, state: Any) -> Any:
        """Match the entries outside torch's layout to the current state dict, as for any other object."""
        if not is_optimizer_state(state):
            return self._match_to_current_state(state)
        rest = {key: value for key, value in state.items() if key not in ("state", "param_groups")}
        return state | self._match_to_current_state(rest)

    def _match_to_current_state(self, saved: Any) -> Any:
        if not needs_target(saved) and not self._per_rank:
            return saved
        return self._match_state(optimizers.get_local_state_dict(self._chain), saved, self._path)

    def _assign_destinations(self, state: Any) -> None:
        """Read each tensor onto the device that the optimizer needs, so that loading makes no copy."""
        destinations, target_groups = self._plan.destinations, self._optimizer.param_groups
        entries = self._pairing.get_entries()
        parameters = [entry.parameter for entry in entries]
        unverified_ids = {id(target.parameter) for target in self._pending_shapes}
        for standard_state in optimizers.iter_standard_states(state, list(map(len, self._pairing.groups))):
            for index, group in enumerate(standard_state["param_groups"]):
                target_group = target_groups[min(index, len(target_groups) - 1)]
                group.update({key: target_group[key] for key in _DEVICE_OPTIONS if key in target_group})
                for key, value in group.items():
                    target = target_group.get(key)
                    destinations.request_allocations(value, target if torch.is_tensor(target) else None)
            for parameter, group, saved in loading.iter_parameter_states(standard_state, parameters):
                is_verified = id(parameter) not in unverified_ids
                existing = loading.get_parameter_states(self._chain, parameter) if is_verified else []
                for key, value in saved.items():
                    candidates = [current[key] for current in existing if key in current]
                    is_usable = len(candidates) == 1 and _has_default_layout(candidates[0], parameter)
                    target = candidates[0] if is_usable else None
                    if not destinations.bind_if_compatible(value, target):
                        on_host = key == "step" and not (group.get("capturable") or group.get("fused"))
                        destinations.request_allocations(value, None if on_host else parameter)
        for entry, value in renumbering.iter_parameter_values(state, entries):
            destinations.request_allocations(value, entry.parameter)

    # Load actions

    def _load_unmodified(self, state: Any) -> None:
        loading.call_load_state_dict(self._chain, state, cast=bool(self._saved_dtypes))
        loading.relink_param_groups(self._linked_optimizers, self._groups)

    def _try_custom_load(self, state: Any) -> None:
        """Pass mismatched groups to the custom load code. torch's rejects them and changes nothing."""
        try:
            self._load_unmodified(state)
        except ValueError as error:
            if self._plan.strict:
                raise
            path = format_key_path(self._path)
            _log.warning("%s is left out, since it rejected its state: %s", path, error)

    def _load_groups(self, added_settings: list[dict[str, Any]]) -> None:
        self._updater.update_groups(added_settings)
        pairing = self._pairing
        sources, saved_count = pairing.source_indices, len(pairing.saved_groups)
        if pairing.added_groups or pairing.removed_groups or sources != list(range(saved_count)):
            for scheduler in schedulers.find_schedulers(self._plan.state).values():
                if any(scheduler.optimizer is member for member in self._chain):
                    remap = schedulers.remap_groups(scheduler, sources, saved_count)
                    self._scheduler_loads.enter_context(remap)

    def _load_state(self, state: Any) -> None:
        self._scheduler_loads.close()
        previous_states = {
            target: [loading.get_parameter_states([member], target.parameter) for member in self._chain]
            for target, shape in self._pending_shapes.items()
            if target.parameter.shape != shape
        }
        loading.load_optimizer_state(self._chain, state, self._saved_dtypes)
        loading.relink_param_groups(self._linked_optimizers, self._groups)
        stale = list(filter(self._has_state_of_saved_shape, previous_states))
        rejected = [entry for entry in stale if id(entry.parameter) not in self._plan.resizable_tensor_ids]
        if self._plan.strict and rejected:
            raise ValueError(f"the saved state of {format_entries(rejected)} has another shape")
        for target in stale:
            for member, states in zip(self._chain, previous_states[target], strict=True):
                loading.set_parameter_state(member, target.parameter, states[0] if states else None)
        self._updater.log_parameters(stale, "leaves out the saved state of {}, which has another shape.")

    def _has_state_of_saved_shape(self, target: TargetEntry) -> bool:
        states = loading.get_parameter_states(self._chain, target.parameter)
        shape = self._pending_shapes[target]
        return any(torch.is_tensor(v) and v.shape == shape for entry in states for v in entry.values())


def _drop_remote_state(zero: Any, standard_state: dict[str, Any]) -> None:
    """Drop what a `ZeroRedundancyOptimizer` keeps on other ranks, so that it is not read."""
    remote, count = optimizers.find_remote_indices(zero), len(optimizers.get_parameters(zero))
    keys = [key for group in standard_state["param_groups"] for key in group["params"]]
    for index, key in enumerate(keys[:count]):
        if index in remote:
            standard_state["state"].pop(key, None)
        elif standard_state["state"].get(key, {}) is None:
            raise OptimizerMismatchError(
                "was saved inside a PerRank, and this rank now has other parameters; restore it on as many "
                "ranks as saved it, and then take it out of the PerRank"
            )


def _contains_own_tensors(saved: Any) -> bool:
    """The tensors of a nested optimizer object are excluded, since it pairs them itself."""
    if type(saved) is SavedObject:
        return saved.parameters is None
    if type(saved) is Placeholder:
        return needs_target(saved)
    return any(_contains_own_tensors(child) for _, child in iter_branches(saved))


def _has_default_layout(target: object, parameter: torch.Tensor) -> bool:
    """Whether it has the layout that new memory would get. Another may not be the saved tensor's."""
    if type(target) is not torch.Tensor or target.layout is not torch.strided:
        return True
    return target.is_contiguous() or target.stride() == parameter.stride()
