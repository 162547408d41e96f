"""Makes a resumed Trainer read the same batches as an uninterrupted one.

The Trainer skips the batches that it has trained on and sets the global generators to their states at the
save. That is not enough if loading draws from them too. A sampler drew its order when the epoch began,
and Accelerate's loader is one batch ahead, which it made before the last step. So the states at those two
moments are kept as well, inside the Trainer's RNG file, where the Trainer ignores them. So is the position,
which the Trainer cannot compute for a dataset without a length.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch
from accelerate.data_loader import (  # type: ignore[import-untyped]
    DataLoaderDispatcher,
    DataLoaderShard,
    skip_first_batches,
)
from transformers import Trainer
from transformers.trainer import safe_globals  # type: ignore[attr-defined]
from transformers.trainer_utils import has_length

from cloudckpt._state import rng

_RNG_FILE_KEY = "cloudckpt"
_CPU_DEVICES = {torch.device("cpu")}


class DataPositionTracker:
    """Tracks the position in the Trainer's training loader, for one call of `train`."""

    def __init__(
        self, trainer: Trainer, loader: Any, resume_directory: Path | None, patches: ExitStack
    ) -> None:
        self._trainer, self._loader, self._resume_directory = trainer, loader, resume_directory
        self._get_batch_samples, self._load_rng_state = trainer.get_batch_samples, trainer._load_rng_state
        self._batches: Iterator[Any] | None = None  # of this epoch, once the Trainer has asked for any
        self._is_exhausted = False
        self._epoch = self._batch_count = 0  # the position: an epoch, and the batches read in it
        self._rng_states: dict[str, Any] = {}  # from before the epoch's "first" and "last" batches
        patches.enter_context(patch.object(trainer, "get_batch_samples", self._get_next_samples))
        if resume_directory:
            self._read_position(resume_directory)
            # The Trainer would do this after the next epoch's callbacks and batches have made their draws.
            self._load_rng_state(str(resume_directory))
            patches.enter_context(patch.object(trainer, "_load_rng_state", lambda _: None))

    @staticmethod
    def is_supported(trainer: Trainer, loader: Any) -> bool:
        """A Trainer that customizes loading or skipping is not supported."""
        trainer_skip, default_skip = (
            getattr(t, "get_resumed_dataloader", None) for t in (type(trainer), Trainer)
        )
        is_prepared = isinstance(loader, DataLoaderShard | DataLoaderDispatcher)
        return is_prepared and trainer_skip is default_skip and not trainer.args.ignore_data_skip

    def end_epoch(self) -> None:
        """If the epoch ends only because training does, its position stays, for a later and longer run."""
        self._batches = None
        if self._is_exhausted or not self._trainer.control.should_training_stop:
            self._epoch, self._batch_count = self._epoch + 1, 0
            self._rng_states, self._is_exhausted = {}, False

    def write_position(self, directory: Path) -> None:
        """Add the position and the states to the RNG file that this rank has just written."""
        if (file := self._get_rng_path(directory)).is_file():
            position = {"epoch": self._epoch, "done": self._batch_count, "draws": self._rng_states}
            torch.save(_read_rng_file(file) | {_RNG_FILE_KEY: position}, file)

    def _get_rng_path(self, directory: Path) -> Path:
        args = self._trainer.args
        suffix = "" if args.world_size == 1 else f"_{args.process_index}"
        return directory / f"rng_state{suffix}.pth"

    def _read_position(self, directory: Path) -> None:
        """A directory saved without cloudckpt has no position. A new rank uses the first rank's."""
        step, accumulation = self._trainer.state.global_step, self._trainer.args.gradient_accumulation_steps
        files = filter(
            Path.is_file, [self._get_rng_path(directory), *sorted(directory.glob("rng_state*.pth"))]
        )
        position = _read_rng_file(file).get(_RNG_FILE_KEY, {}) if (file := next(files, None)) else {}
        if has_length(self._loader):
            self._epoch, steps = divmod(step, max(math.ceil(len(self._loader) / accumulation), 1))
            self._batch_count = steps * accumulation
        else:
            self._epoch = position.get("epoch", 0)
            self._batch_count = position.get("done", step * accumulation)
        self._rng_states = position.get("draws", {}) if self._batch_count else {}

    def _get_next_samples(self, epoch_iterator: Iterator[Any], *arguments: Any, **options: Any) -> Any:
        if self._batches is None:
            self._rng_states.setdefault("first", rng.get_rng_states(_CPU_DEVICES))
            self._loader.set_epoch(self._epoch)
            if self._resume_directory:
                epoch_iterator = self._skip_consumed_batches(self._resume_directory)
                self._resume_directory = None
            self._batches = self._count_batches(epoch_iterator)
        return self._get_batch_samples(self._batches, *arguments, **options)

    def _count_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        rng_states = rng.get_rng_states(_CPU_DEVICES)
        for batch in batches:
            self._batch_count, self._rng_states["last"] = self._batch_count + 1, rng_states
            yield batch
            rng_states = rng.get_rng_states(_CPU_DEVICES)
        self._is_exhausted = True

    def _skip_consumed_batches(self, directory: Path) -> Iterator[Any]:
        """The rest of the resumed epoch. Two batches are read again, each under the states that matter."""
        if not self._batch_count:
            return cast(Iterator[Any], iter(self._loader))
        batches: Iterator[Any] = iter(skip_first_batches(self._loader, max(self._batch_count - 2, 0)))
        for moment in ("first", "last")[: self._batch_count]:
            if moment in self._rng_states:
                rng.set_rng_states(self._rng_states[moment], _CPU_DEVICES)
            next(batches, None)
        self._load_rng_state(str(directory))
        return batches


def _read_rng_file(file: Path) -> dict[str, Any]:
    with safe_globals():  # type: ignore[no-untyped-call]
        states: dict[str, Any] = torch.load(file, weights_only=True)
    return states
