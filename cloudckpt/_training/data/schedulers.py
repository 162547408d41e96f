"""Detects that a relaunch has restarted a scheduler that the state lacks."""

import copy
import dis
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any

from torch.optim import lr_scheduler

from cloudckpt._state.references import get_attributes, has_type
from cloudckpt._training.data.determinism import use_seed

_STEP_PARAMETER = re.compile("step|epoch|iter|update")
_RECURSIVE_TYPES = (lr_scheduler.ExponentialLR, lr_scheduler.LambdaLR, lr_scheduler.MultiplicativeLR)


def read_counters(value: Any) -> dict[str, float]:
    """Return the numbers that grow as `value` advances, by attribute, if it is a scheduler."""
    value_type: type = type(value)
    is_torch_scheduler = has_type(value, lr_scheduler.LRScheduler)
    names = ["last_epoch"] if is_torch_scheduler else _find_counter_names(value_type)
    attributes = get_attributes(value) if names else {}
    counters = {name: attributes[name] for name in names if type(attributes.get(name)) in (int, float)}
    if has_type(value, lr_scheduler.ReduceLROnPlateau):  # a script may set `last_epoch`, as timm does
        counters["best"] = float(value.best if value.mode == "max" else -value.best)
    return counters


@cache
def _find_counter_names(value_type: type) -> list[str]:
    """Return the attributes that a custom scheduler increments, and also reads for another purpose."""
    step = getattr(value_type, "step", None)
    if (
        type(step) is not FunctionType
        or not hasattr(value_type, "state_dict")
        or hasattr(value_type, "zero_grad")
    ):
        return []
    code = step.__code__
    if not step.__defaults__ and _STEP_PARAMETER.search(" ".join(code.co_varnames[1 : code.co_argcount])):
        return []  # the script passes the step
    members = {name: member for base in value_type.__mro__[::-1] for name, member in vars(base).items()}
    read_counts: Counter[str] = Counter()
    incremented, is_scheduler = set(), "schedul" in value_type.__name__.lower()
    for name, member in members.items():
        method = member.fget if type(member) is property else member
        if type(method) is not FunctionType or name.endswith(("state_dict", "__init__", "__repr__")):
            continue
        loaded = set()
        instructions = list(dis.get_instructions(method))
        accesses = {b.opname for a, b in itertools.pairwise(instructions) if a.argrepr == "'lr'"}
        # Unlike a logger, a scheduler assigns the learning rate without reading it.
        is_scheduler |= accesses == {"STORE_SUBSCR"} and "param_groups" in method.__code__.co_names
        for instruction in instructions:
            if instruction.opname == "LOAD_ATTR":
                loaded.add(instruction.argval)
                read_counts[instruction.argval] += 1
            elif instruction.opname == "STORE_ATTR" and instruction.argval in loaded:
                incremented.add(instruction.argval)
                read_counts[instruction.argval] -= 1
    return sorted(name for name in incremented if read_counts[name] > 0 and is_scheduler)


def _depends_on_step_count(scheduler: Any, offset: Any) -> bool:
    """Whether the learning rates would differ if `last_epoch` were larger by `offset`."""
    if type(scheduler) is lr_scheduler.StepLR:
        return bool(offset % scheduler.step_size)
    is_custom = has_type(scheduler, lr_scheduler.LRScheduler) and not scheduler.__module__.startswith(
        "torch."
    )
    if not (is_custom or type(scheduler) in _RECURSIVE_TYPES):
        return True

    def compute_rates(count: int) -> Any:
        probe = copy.copy(scheduler)
        vars(probe).update(last_epoch=count, _step_count=count + 1, _get_lr_called_within_step=True)
        with use_seed(0):
            return probe.get_lr()

    with suppress(Exception):  # such as a count beyond the schedule's end
        return any(compute_rates(2**power) != compute_rates(2**power + offset) for power in range(32))
    return True


class SchedulerMonitor:
    """Compares each counter with its saved value, after the step in which it first changes."""

    def __init__(self, objects: dict[str, Any], saved: dict[str, dict[str, float]]) -> None:
        self._schedulers = {name: value for name, value in objects.items() if read_counters(value)}
        # The initial and the saved value of each counter that is behind, by scheduler and attribute.
        self.lagging = {
            (name, key): (value, saved[name][key])
            for name, counters in self._read_all().items()
            for key, value in counters.items()
            if saved.get(name, {}).get(key, value) > value and saved[name][key]
        }

    def _read_all(self) -> dict[str, dict[str, float]]:
        return {name: read_counters(scheduler) for name, scheduler in self._schedulers.items()}

    def get_records(self) -> dict[str, dict[str, float]]:
        records = self._read_all()
        for (name, key), (_, saved) in self.lagging.items():
            records[name][key] = saved
        return records

    def find_restarts(self, may_catch_up: bool) -> Iterator[str]:
        """Unless `may_catch_up`, a counter that goes to a saved value of 1 has made one ordinary step."""
        for (name, key), (initial, saved) in list(self.lagging.items()):
            scheduler = self._schedulers[name]
            if (value := read_counters(scheduler).get(key, initial)) == initial:
                continue
            del self.lagging[name, key]
            is_behind = value < saved or (value == saved == 1 and not may_catch_up)
            if is_behind and _depends_on_step_count(scheduler, saved - initial):
                yield (
                    f"The scheduler `{name}` is not in the state, so it has restarted: its {key} was "
                    f"{abs(saved)} at the checkpoint. Put it in the state. For this run, also set that value "
                    "before the loop."
                )
