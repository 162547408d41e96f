"""Schedulers, whose lists have an item for each group of their optimizer."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from cloudckpt._state.optimizers import is_optimizer
from cloudckpt._state.search import iter_state_values
from cloudckpt._state.stateful import get_state_accessor

_log = logging.getLogger("cloudckpt")

_PER_GROUP_ATTRIBUTE = re.compile(r"(^|_)(lrs?|momentums|base_values)$")
# A scheduler state that an older torch saved lacks these attributes.
_OPTIONAL_ATTRIBUTES = frozenset(["default_min_lr"])


def find_scheduler_mismatch(target: object, saved: object) -> str | None:
    """Detect the state of another scheduler class, which torch would load, mixing their attributes."""
    if not isinstance(target, LRScheduler) or not type(target).__module__.startswith("torch.optim"):
        return None
    names = {name for name in target.state_dict() if not name.startswith("_")}
    missing = sorted(names - _OPTIONAL_ATTRIBUTES - set(saved if isinstance(saved, dict) else ()))
    class_name = type(target).__name__
    return f"is a {class_name}, and the checkpoint's has no {', '.join(missing)}" if missing else None


def find_schedulers(state: Mapping[Any, Any]) -> dict[tuple[Any, int], Any]:
    """Return the objects that hold an `optimizer`, also inside others, by the state's key and an index."""
    found: dict[tuple[Any, int], Any] = {}
    visited_ids: set[int] = set()
    for key, root in state.items():
        values, indices = [value for _, value in iter_state_values(root, (key,))], count()
        for value in values:
            is_excluded = id(value) in visited_ids or isinstance(value, nn.Module) or is_optimizer(value)
            if not is_excluded and get_state_accessor(value):
                visited_ids.add(id(value))
                attributes = getattr(value, "__dict__", {})
                if is_optimizer(attributes.get("optimizer")):
                    found[key, next(indices)] = value
                for item in attributes.values():  # a long list is data, such as a replay buffer
                    values += item if isinstance(item, list | tuple) and len(item) <= 64 else [item]
    return found


@contextmanager
def remap_groups(scheduler: Any, sources: list[int | None], saved_count: int) -> Iterator[None]:
    """Wrap the load of a scheduler whose groups differ in count or order from the `saved_count` saved ones.

    `sources` has, for each group, the index of the saved group whose settings it takes.
    """
    attributes = vars(scheduler)
    originals = {key: value for key, value in attributes.items() if type(value) is list}
    # Functions are not saved, but the scheduler loads their attributes by position.
    functions = originals.get("lr_lambdas", [])
    padded = (functions + functions[-1:] * len(sources))[: len(sources)]
    if functions:
        by_source = dict(zip(sources, padded, strict=True))
        attributes["lr_lambdas"] = [by_source.get(index, SimpleNamespace()) for index in range(saved_count)]
    yield
    was_remapped = False
    for key, value in list(attributes.items()):
        # A scheduler that was never told of an added group has shorter lists, and keeps them.
        was_loaded = type(value) is list and value is not originals.get(key) and len(value) == saved_count
        is_per_group = was_loaded and _PER_GROUP_ATTRIBUTE.search(key)
        if is_per_group and all(isinstance(item, int | float | torch.Tensor) for item in value):
            defaults = originals.get(key, []) + value[-1:] * len(sources)
            attributes[key] = [defaults[i] if s is None else value[s] for i, s in enumerate(sources)]
            was_remapped = True
    if padded:
        attributes["lr_lambdas"] = padded if was_remapped else functions
        if was_remapped and len(padded) > len(functions):
            _log.warning(
                "A checkpoint holds no functions, so the %s uses that of its last group for the groups that "
                "came back. If they had another, set it in its lr_lambdas after the restore.",
                type(scheduler).__name__,
            )
