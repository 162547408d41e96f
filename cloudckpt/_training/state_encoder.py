"""Encodes the user's state: for a save, and as a dry run that shows early whether a save would fail."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import torch

from cloudckpt._device.memory import synchronize_devices
from cloudckpt._engine.ranks import RankGroup
from cloudckpt._errors import ConfigError, MismatchError
from cloudckpt._format.manifest import ManifestContent
from cloudckpt._state.encode import CapturedState, capture_state
from cloudckpt._state.gc_pause import pause_gc
from cloudckpt._state.gradients import install_step_hook
from cloudckpt._state.optimizers import is_optimizer_state
from cloudckpt._state.restore.type_resolver import RestorabilityCheck
from cloudckpt._state.save.dry_run import DryRunEncoder
from cloudckpt._state.save.partitioning import split_into_chunks
from cloudckpt._state.save.rank_validation import require_same_tree
from cloudckpt._state.search import iter_state_values
from cloudckpt._state.structure import InitialStructure
from cloudckpt._state.values.key_path import KeyPath, format_key_path
from cloudckpt._training.data.accelerate_loader import make_loaders_resumable
from cloudckpt._training.settings.initial_settings import InitialSettings

_log = logging.getLogger("cloudckpt")
# These keys identify the state dict of a scheduler, and of a GradScaler.
_STATE_DICT_KEY_SETS = [{"last_epoch", "_last_lr"}, {"scale", "_growth_tracker"}]


def reject_state_dicts(state: Mapping[Any, Any]) -> None:
    """A state dict is a copy or a stale view, so a loop would save it but never restore its owner."""
    for path, value in iter_state_values(state, every_dict=True):
        if isinstance(value, dict):
            has_known_keys = any(keys <= value.keys() for keys in _STATE_DICT_KEY_SETS)
            if "_metadata" in getattr(value, "__dict__", ()) or is_optimizer_state(value) or has_known_keys:
                raise ConfigError(
                    f"{format_key_path(path)} is a state dict, so its owner would never be restored. Pass "
                    "the object itself, without .state_dict(). To keep a copy of weights as data, wrap it in "
                    "dict()."
                )


class StateEncoder:
    """Encodes the states of one launch as this rank holds them. Every rank must make the same calls."""

    def __init__(self, ranks: RankGroup, concurrency: int, uri: str) -> None:
        self._ranks, self._concurrency = ranks, concurrency
        self.initial_settings, self.restorability_check = InitialSettings(ranks, uri), RestorabilityCheck()
        self.initial_structure = InitialStructure()
        install_step_hook()

    def capture(self, state: Mapping[Any, Any]) -> CapturedState:
        make_loaders_resumable(state, unless_stateful=True)
        captured = capture_state(state, self._ranks.rank, self._ranks.communicator.size)
        self.restorability_check.warn_if_unresolvable(captured.record_paths)
        captured.rank_state.structure = self.initial_structure.hashes
        if self._ranks.rank == 0:
            captured.rank_state.settings = self.initial_settings.get_stored_texts()
        return captured

    def create_dry_run(self, state: Mapping[Any, Any]) -> DryRunEncoder:
        return DryRunEncoder(state, self._ranks.rank, self._ranks.communicator.size)

    def validate_before_training[Result](self, encode: Callable[[], Result]) -> Result:
        """Return this rank's result of `encode`, unless it raises on any rank."""
        with pause_gc(), self._ranks.communicator.run_collective("check the state"):
            return encode()

    def validate_after_first_step(self, state: Mapping[Any, Any]) -> None:
        """Also warn about errors that would fail a save now, but may be gone before the first save."""
        communicator = self._ranks.communicator
        with communicator.run_collective("check the state") as collective:
            encoder = _WarningEncoder(state, communicator.rank, communicator.size)
            tree = encoder.encode_state().tree
            self.restorability_check.warn_if_unresolvable(encoder.record_paths)
            if collective.wait_for_all() and communicator.size > 1:
                collective.set_result(msgspec.json.encode(tree))
        if communicator.size == 1:
            return
        with communicator.run_collective("compare the states") as comparison:
            mismatch = None
            try:
                require_same_tree(collective.result, tree, communicator.rank)
            except MismatchError as error:
                mismatch = str(error)
            if first_mismatch := next(filter(None, comparison.gather(mismatch)), None):
                _log.warning("A save would fail now: %s", first_mismatch)

    def compute_fingerprint(self, state: Mapping[Any, Any]) -> tuple[ManifestContent, set[torch.device]]:
        """Return this rank's values with the hashes of its tensors, and the devices of those tensors."""
        with pause_gc():
            encoder = self.create_dry_run(state)
            captured, devices = encoder.encode_state(), encoder.collector.devices
            synchronize_devices(devices)  # the hashing threads do not wait for device work
            return split_into_chunks(captured, self._concurrency, self._ranks.communicator.size)[0], devices

    def has_changed(self, state: Mapping[Any, Any], fingerprint: ManifestContent) -> bool:
        """Whether the `state` of any rank differs from its `fingerprint`."""
        return self._ranks.communicator.reduce_any("undo", self.compute_fingerprint(state)[0] != fingerprint)


class _WarningEncoder(DryRunEncoder):
    """A dry run that logs a failing `state_dict` call instead of raising its error."""

    def handle_error(self, path: KeyPath, error: Exception) -> None:
        _log.warning("A save would fail now: %s cannot give its state dict: %r", format_key_path(path), error)
