"""Conversion between Lightning's checkpoint dict and the keys of a run."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from cloudckpt._errors import MismatchError, UnsupportedValueError
from cloudckpt._state.markers import PerRank
from cloudckpt._state.stateful import get_state_accessor
from cloudckpt._state.values.key_path import KeyPath, format_key_path
from cloudckpt._state.values.traversal import get_children

_SAVED_KEYS = ("state_dict", "optimizer_states", "trainer")
_VERSION_KEY = "pytorch-lightning_version"
_SCORE_KEYS = ("best_score", "best_model_score", "current_score", "kth_value")  # of Lightning's own callbacks


def to_state(checkpoint: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """Return the state to save. This mutates `checkpoint`."""
    weights, optimizers = checkpoint.pop("state_dict"), checkpoint.pop("optimizer_states")
    _reject_stateful_objects(checkpoint, ("trainer",))
    return {
        "state_dict": _StateDictModule(weights, module),
        "optimizer_states": optimizers,
        "trainer": PerRank(checkpoint),  # timers and unsynced metrics differ between ranks
    }


def is_imported(state: Mapping[Any, Any]) -> bool:
    """Whether `cloudckpt import` made this state of a file that Lightning wrote."""
    return _VERSION_KEY in state


def get_checkpoint_keys(state: Mapping[Any, Any], description: str) -> list[Any]:
    """The keys of `state` that Lightning's checkpoint is made from."""
    if is_imported(state):
        return list(state)
    if all(key in state for key in _SAVED_KEYS):
        return list(_SAVED_KEYS)
    raise MismatchError(
        f"Lightning cannot use {description}: CloudCheckpoint did not save it, and it is not an imported "
        f".ckpt file. Its keys are {', '.join(map(repr, list(state)[:10])) or 'none'}. Check the URI, or "
        "read it with cloudckpt.load()."
    )


def to_checkpoint(state: Mapping[Any, Any], description: str) -> dict[str, Any]:
    """Lightning's checkpoint, from one rank's values of a state."""
    checkpoint = {key: state[key] for key in get_checkpoint_keys(state, description)}
    if not is_imported(state):
        return dict(checkpoint.pop("trainer")) | checkpoint
    # The import has named these for a plain loop, and made numbers of the scores.
    if "model" in checkpoint:
        checkpoint["state_dict"] = checkpoint.pop("model")
    if names := checkpoint.pop("lightning_names", None):  # with wrappers, such as torch.compile's
        checkpoint["state_dict"] = {names.get(key, key): w for key, w in checkpoint["state_dict"].items()}
    if "old_model" in checkpoint:
        checkpoint["model"] = checkpoint.pop("old_model")
    if "optimizer" in checkpoint and "optimizer_states" not in checkpoint:
        checkpoint["optimizer_states"] = [checkpoint.pop("optimizer")]
    for _, saved in get_children(checkpoint.get("callbacks")):
        for name, value in list(get_children(saved)):
            if name in _SCORE_KEYS and isinstance(value, float):
                saved[name] = torch.tensor(value)
    return checkpoint


class _StateDictModule(nn.Module):
    """A state dict as Lightning's hooks left it, wrapped as a module so that rank 0's buffers are kept."""

    def __init__(self, weights: dict[str, Any], module: nn.Module) -> None:
        super().__init__()
        self._weights, self._module_parameters = weights, list(module.parameters())
        self._buffer_names = {name for name, _ in module.named_buffers(remove_duplicate=False)}

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        return self._weights

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return iter(self._module_parameters)

    def buffers(self, recurse: bool = True) -> Iterator[torch.Tensor]:
        return (self._weights[name] for name in self._buffer_names if name in self._weights)


def _reject_stateful_objects(value: Any, path: KeyPath) -> None:
    """Lightning has no target object to load one into, so it would come back as its state dict."""
    if get_state_accessor(value):
        raise UnsupportedValueError(
            f"Cannot save {format_key_path(path)}: it is a {type(value).__qualname__}, which would come "
            "back as a dict. Save its state instead."
        )
    for key, child in get_children(value) if len(path) < 16 else ():
        _reject_stateful_objects(child, (*path, key))
