"""Brings a scheduler whose arguments have changed to the restored step of its new schedule.

Most of torch's schedulers compute each learning rate from the previous one, so new arguments alone would
continue from a rate of the old schedule. A replay from the initial state works for every such formula.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from cloudckpt._state.values.traversal import LEAF_TYPES

# The options of a parameter group from which a scheduler computes its values.
_RATE_OPTIONS = ("initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum")


@dataclass
class SchedulerSnapshot:
    """A copy of the plain attributes of a scheduler and of those inside it, and of the learning rates."""

    classes: list[type]
    attributes: list[dict[str, Any]]
    rates: list[Any]
    rate_options: list[list[Any]]

    @classmethod
    def capture(cls, scheduler: Any) -> "SchedulerSnapshot":
        members, groups = list(_iter_members(scheduler)), scheduler.optimizer.param_groups
        attributes = [{k: _copy_data(v) for k, v in vars(m).items() if _is_data(v)} for m in members]
        options = [[_copy_data(group.get(key)) for key in _RATE_OPTIONS] for group in groups]
        return cls(list(map(type, members)), attributes, [_copy_data(g["lr"]) for g in groups], options)

    def get_step_count(self) -> int:
        counts = (attributes["last_epoch"] for attributes in self.attributes if "last_epoch" in attributes)
        return int(next(counts, 0))

    def get_arguments(self) -> str:
        """Return a text that changes with the schedule's shape, and not with the learning rates."""
        ignored = ("base_lrs", "_last_lr")
        return repr([{k: v for k, v in member.items() if k not in ignored} for member in self.attributes])


def select_outermost(schedulers: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return torch's schedulers and their subclasses, except those that another one holds."""
    found = {key: value for key, value in schedulers.items() if isinstance(value, LRScheduler)}
    inner_ids = {id(i) for s in found.values() for i in (*vars(s).values(), *getattr(s, "_schedulers", ()))}
    return {key: scheduler for key, scheduler in found.items() if id(scheduler) not in inner_ids}


def has_changed_function(scheduler: Any) -> bool:
    """Whether a `LambdaLR`, as Transformers builds it, now gives other rates than it saved.

    A checkpoint holds no function. Only a `partial` of plain values is tested, since a closure may depend on
    variables that the script has not set yet.
    """
    functions = getattr(scheduler, "lr_lambdas", ())
    return (
        type(scheduler) is torch.optim.lr_scheduler.LambdaLR
        and all(type(f) is partial and _is_data([f.args, f.keywords]) for f in functions)
        and all(type(rate) is float for rate in scheduler._last_lr)
        and _compute_rates(scheduler) != scheduler._last_lr
    )


def _compute_rates(scheduler: Any) -> list[Any]:
    pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
    return [base * function(scheduler.last_epoch) for base, function in pairs]


def update_schedulers(
    schedulers: Mapping[Any, Any],
    initial: Mapping[Any, SchedulerSnapshot],
    restored: Mapping[Any, SchedulerSnapshot],
) -> Iterator[tuple[Any, str]]:
    """Call after the merge. Yield the key of each scheduler that cannot follow it, with the reason.

    `initial` has each scheduler as the script built it, and `restored` has it before the merge.
    """
    keys_by_optimizer: dict[int, list[Any]] = {}
    for key, scheduler in schedulers.items():
        keys_by_optimizer.setdefault(id(scheduler.optimizer), []).append(key)
    for keys in keys_by_optimizer.values():
        members = [schedulers[key] for key in keys]
        merged = {key: SchedulerSnapshot.capture(schedulers[key]) for key in keys}
        if all(repr(merged[key]) == repr(restored[key]) for key in keys):
            for scheduler in filter(has_changed_function, members):  # a replay would reset its `base_lrs`
                scheduler._last_lr = _compute_rates(scheduler)
                for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=False):
                    _set_rate(group, rate)
            continue
        if not all(key in initial and _can_replay(initial[key], restored[key]) for key in keys):
            _follow_scaled_rates(members)
            continue
        counts = {restored[key].get_step_count() - initial[key].get_step_count() for key in keys}
        if len(counts) > 1:
            if any(merged[key].get_arguments() != restored[key].get_arguments() for key in keys):
                yield keys[0], "shares its optimizer with a scheduler that has taken another number of steps"
            _follow_scaled_rates(members)
            continue
        try:
            _replay_steps(members, [initial[key] for key in keys], step_count := counts.pop())
        except (ValueError, ArithmeticError) as error:
            yield keys[0], f"cannot take the {step_count} steps that it had taken: {error}"


def _can_replay(initial: SchedulerSnapshot, restored: SchedulerSnapshot) -> bool:
    """Whether the schedule depends only on the step count. A class with its own `step` may use anything."""
    has_torch_step = all(cls.step.__module__.startswith("torch.optim") for cls in initial.classes)  # type: ignore[attr-defined]
    uses_metrics = any(issubclass(cls, ReduceLROnPlateau) for cls in initial.classes)
    has_same_layout = initial.classes == restored.classes and len(initial.rates) == len(restored.rates)
    return has_torch_step and has_same_layout and not uses_metrics


def _replay_steps(schedulers: list[Any], initial: list[SchedulerSnapshot], step_count: int) -> None:
    _load_snapshots(schedulers, initial)
    with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has not stepped
        for _ in range(step_count):
            for scheduler in schedulers:
                scheduler.step()


def _load_snapshots(schedulers: list[Any], snapshots: list[SchedulerSnapshot]) -> None:
    for scheduler, snapshot in zip(schedulers, snapshots, strict=True):
        for member, attributes in zip(_iter_members(scheduler), snapshot.attributes, strict=True):
            vars(member).update(_copy_data(attributes))
        for group, rate in zip(scheduler.optimizer.param_groups, snapshot.rates, strict=True):
            _set_rate(group, rate)


def _follow_scaled_rates(schedulers: list[Any]) -> None:
    """Without a replay, the merge's scaled rates stay. Update the schedulers' own copies of them."""
    for member in (member for scheduler in schedulers for member in _iter_members(scheduler)):
        groups = member.optimizer.param_groups
        if isinstance(member, ReduceLROnPlateau):
            for group, minimum in zip(groups, member.min_lrs, strict=False):
                _set_rate(group, max(float(group["lr"]), minimum))
        for index, group in enumerate(groups[: len(getattr(member, "base_lrs", ()))]):
            member.base_lrs[index] = _copy_data(group.get("initial_lr", member.base_lrs[index]))
        member._last_lr = [_copy_data(group["lr"]) for group in groups]


def _set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(float(rate))
    else:
        group["lr"] = rate


def _iter_members(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _iter_members(inner)


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return type(value) in LEAF_TYPES or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _copy_data(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value if type(value) in LEAF_TYPES else copy.deepcopy(value)
