"""The result of matching a checkpoint to its targets, before anything is read or changed."""

import logging
from collections.abc import Callable, Container, Mapping
from contextvars import ContextVar
from enum import IntEnum, auto
from typing import Any, NamedTuple

import torch

from cloudckpt._errors import CheckpointError, MismatchError
from cloudckpt._state.restore.destinations import TensorDestinations
from cloudckpt._state.values.key_path import KeyPath, format_key_path
from cloudckpt._state.values.traversal import find_placeholders

_log = logging.getLogger("cloudckpt")
# The `strict` of the running restore, for a `load_state_dict` of ours, even one that a user's object calls.
is_strict_restore = ContextVar("is_strict_restore", default=True)

# Takes a target, its saved value and their path, and returns the value to pass to the owning object.
type ObjectStateMatcher = Callable[[Any, Any, KeyPath], Any]


class Phase(IntEnum):
    """The order of load actions. Within a phase, they run in the order in which they were added."""

    PARAM_GROUPS = auto()  # schedulers need their optimizer's final groups when they load
    VALUES = auto()  # modules, schedulers, other objects and plain data
    OPTIMIZER_STATE = auto()  # later, because some schedulers set the learning rate when they load
    GRADIENTS = auto()  # the parameters have their final shapes


class LoadAction(NamedTuple):
    """A saved value, and the function that applies it once its tensors are read."""

    phase: Phase
    path: KeyPath
    saved: Any
    apply: Callable[[Any], object]


class RestorePlan:
    """The destination of each tensor, the load actions that follow the read, and the mismatches."""

    def __init__(
        self, state: Mapping[Any, Any], destinations: TensorDestinations, strict: bool, is_other_run: bool
    ) -> None:
        self.state = state  # only for searches: it is the result of `omit_plain_data`
        self.destinations, self.strict = destinations, strict
        self.has_unresolved_subclass = False  # whether any saved tensor subclass has an `error_message`
        self.is_other_run = is_other_run  # whether the checkpoint is that of `init_from`
        self.mismatches: list[str] = []
        # Whether training, and not the user, made any difference in structure under this top-level key.
        self.is_changed_by_training: Callable[[Any], bool] = lambda _: False
        self.is_new_key: Callable[[Any], bool] = lambda _: False  # whether the user added this top-level key
        self.views: dict[int, object] = {}  # the result of `find_views`
        self.added_values: list[tuple[KeyPath, Any]] = []  # the saved values under keys that training added
        self._load_actions: list[LoadAction] = []
        # The ids of tensors that a module's custom load code may yet resize, so their shapes prove nothing.
        self.resizable_tensor_ids: set[int] = set()
        self.replaced_contexts: list[str] = []  # the tensor subclasses whose saved context replaces another
        self._casts: dict[tuple[torch.dtype, torch.dtype], list[str]] = {}

    def add_mismatch(self, path: KeyPath, text: str) -> None:
        self.mismatches.append(f"{format_key_path(path)} {text}")

    def request_cast(
        self, path: KeyPath, mismatch: str, saved_dtype: torch.dtype, target_dtype: torch.dtype
    ) -> str | None:
        """Record a cast between floating dtypes and return None, or return the mismatch if strict."""
        if self.strict:
            return f"{mismatch}; strict=False would cast it"
        self._casts.setdefault((saved_dtype, target_dtype), []).append(f"{format_key_path(path)} {mismatch}")
        return None

    def add_load_action(
        self, path: KeyPath, saved: Any, apply: Callable[[Any], object], phase: Phase = Phase.VALUES
    ) -> None:
        """Schedule a call of `apply` with the value of `saved`, once its tensors are read."""
        if self.check_buildable(saved, path):
            self._load_actions.append(LoadAction(phase, path, saved, apply))

    def check_buildable(self, saved: Any, path: KeyPath) -> bool:
        """Whether the class of each tensor inside the saved value is known. If not, add a mismatch."""
        for placeholder in find_placeholders(saved) if self.has_unresolved_subclass else ():
            if placeholder.subclass and placeholder.subclass.error_message:
                self.add_mismatch(path, placeholder.subclass.error_message)
                return False
        return True

    def request_allocations(self, device_keys: Container[str] = ()) -> None:
        """Request new memory for each tensor that a load action needs and that has no destination.

        An added value under one of `device_keys` goes to the accelerator of the state's other tensors.
        """
        device = min(self.destinations.devices, key=str, default=None)
        for path, saved in self.added_values:
            if device and repr(path[0]) in device_keys:
                self.destinations.request_allocations(saved, torch.empty(0, device=device))
        for action in self._load_actions:
            self.destinations.request_allocations(action.saved)

    def apply(self, description: str) -> None:
        """Run the load actions, phase by phase. `description` names the checkpoint in errors."""
        # The actions reference the plan. Left in it, they would keep the state alive in a cycle.
        actions, self._load_actions = self._load_actions, []
        for _, path, saved, apply in sorted(actions, key=lambda action: action.phase):
            token = is_strict_restore.set(self.strict)
            try:
                apply(self.destinations.resolve_placeholders(saved))
            except CheckpointError:
                raise
            except Exception as error:
                raise MismatchError(
                    f"{format_key_path(path)} rejected its value from {description}: {error!r}. The state is "
                    "partly restored. Build the object as it was when saved, or leave it out with only=."
                ) from error
            finally:
                is_strict_restore.reset(token)
        # Only a garbage collection frees the plan, and training needs the memory of the copies before that.
        self.destinations.release_copies()
        self.state = {}  # it references the tensors that were replaced
        for dtypes, casts in self._casts.items():
            _log.warning("Cast %d tensor(s) from %s to %s. The first: %s.", len(casts), *dtypes, casts[0])
        if self.replaced_contexts:
            _log.warning(
                "%d tensor(s) had other settings than in the checkpoint, and took the saved ones. The first: "
                "%s. To change those, convert the tensors after the restore.",
                *(len(self.replaced_contexts), self.replaced_contexts[0]),
            )
