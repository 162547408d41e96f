"""Resolve the ambiguities of an imported checkpoint against the targets. Others must match exactly."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from cloudckpt._device.memory import copy_or_replace, is_plain_tensor
from cloudckpt._format.manifest import ManifestContent
from cloudckpt._state.stateful import make_key_unwrapper
from cloudckpt._state.values.placeholders import Placeholder
from cloudckpt._state.values.traversal import (
    build_state_dict,
    find_placeholders,
    iter_branches,
    replace_children,
)

_WRAPPER_PREFIX = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def is_from_state_dicts(content: ManifestContent, rank: int) -> bool:
    """Whether an import or DCP wrote it. They alone see no target objects, and so store no RNG state."""
    return not content.ranks or content.ranks[rank % len(content.ranks)].rng is None


def adapt_top_level(
    state: Mapping[Any, Any], saved: dict[Any, Any], content: ManifestContent
) -> dict[Any, Any]:
    """Adapt the top-level entries, so that a full restore needs no target for auxiliary ones.

    Those are entries of 0-d tensors, which are restored as numbers, and everything in a Trainer's output
    except its final model.
    """

    def is_scalar(value: Placeholder) -> bool:
        return value.tag == "tensor" and not content.tensors[value.names[0]].shape

    if "model" in state and "model" in saved and getattr(saved.get("checkpoint"), "tag", None) == "folder":
        return {key: value for key, value in saved.items() if key in state}
    return {
        key: _convert_to_numbers(value)
        if key not in state and all(map(is_scalar, find_placeholders(value)))
        else value
        for key, value in saved.items()
    }


def _convert_to_numbers(value: Any) -> Any:
    if type(value) is Placeholder:
        return Placeholder("number", value.names, lambda tensor: value.build(tensor).item())
    return replace_children(value, {key: _convert_to_numbers(child) for key, child in iter_branches(value)})


def align_wrapper_prefixes(module: nn.Module, saved: Any) -> Any:
    """Return the state dict with each `module.` and `_orig_mod.` prefix as `module` has it.

    The keys alone do not distinguish DDP's `module` from a real child of that name, as in an EMA wrapper.
    """
    if not isinstance(saved, dict) or not all(isinstance(name, str) for name in saved):
        return saved
    paths = (f"{path}." for path, _ in module.named_modules())
    if not any(map(_WRAPPER_PREFIX.search, [*saved, *paths])):
        return saved
    target_names = set(map(make_key_unwrapper(module), module.state_dict()))
    missing = _index_by_unwrapped_name(target_names - saved.keys())
    extra = _index_by_unwrapped_name(saved.keys() - target_names)
    renamed = {name: missing[stem] for stem, name in extra.items() if stem in missing}
    entries = {renamed.get(name) or name: value for name, value in saved.items()}
    return build_state_dict(entries, getattr(saved, "_metadata", None))


def _index_by_unwrapped_name(names: set[str]) -> dict[str, str]:
    """Index `names` by their spelling without wrapper prefixes. Ambiguous names are omitted."""
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(_WRAPPER_PREFIX.sub("", name), []).append(name)
    return {stem: group[0] for stem, group in found.items() if len(group) == 1}


def can_represent(target: torch.Tensor, saved: Any) -> bool:
    """Whether `saved` is a number that the 0-d `target` holds exactly. An import stores those as numbers."""
    is_number = type(saved) in (bool, int, float, complex)
    if not is_number or target.ndim or not is_plain_tensor(target) or target.is_meta:
        return False
    try:
        converted = torch.tensor(saved, dtype=target.dtype).item()
    except (OverflowError, RuntimeError, TypeError, ValueError):
        return False
    return type(converted) is type(saved) and repr(converted) == repr(saved)  # as text, NaN equals itself


def assign_number(target: torch.Tensor, number: complex) -> None:
    copy_or_replace(target, torch.tensor(number, dtype=target.dtype))
