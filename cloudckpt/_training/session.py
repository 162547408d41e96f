"""The start of training, which is the same for every kind of loop: claim, restore, start."""

import logging
import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cloudckpt._engine.monitoring import LaunchMonitor
from cloudckpt._engine.ranks import RankGroup
from cloudckpt._engine.restore import CheckpointConsumer, RestoreExecutor, RestoreResult
from cloudckpt._engine.run_handle import RunHandle
from cloudckpt._engine.save import SaveExecutor
from cloudckpt._errors import ConfigError, Interrupted, NotFoundError
from cloudckpt._repository.log.catalog import CheckpointSelector
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._state import gradients
from cloudckpt._state.decode import SelectionSpec
from cloudckpt._state.gc_pause import pause_gc
from cloudckpt._state.parameter_names import record_optimizer_baselines
from cloudckpt._state.save.overlap import wait_for_deferred_copies
from cloudckpt._state.values.traversal import omit_plain_data
from cloudckpt._training.data.accelerate_loader import make_loaders_resumable
from cloudckpt._training.position import LoopPosition, restore_position
from cloudckpt._training.preemption.state import PreemptionState
from cloudckpt._training.shutdown import ShutdownHandler
from cloudckpt._training.state_encoder import StateEncoder
from cloudckpt._training.step_controller import OptimizerSource, StepController
from cloudckpt._training.step_progress import contains_nan

_log = logging.getLogger("cloudckpt")


@dataclass
class RestoreRunner:
    """Runs a launch's claim and restores between its saves, and lets a preemption signal cancel them."""

    executor: RestoreExecutor
    _run: RunHandle
    _ranks: RankGroup
    _encoder: StateEncoder
    _saver: SaveExecutor
    _preemption: PreemptionState
    _shutdown: ShutdownHandler
    controller: StepController | None = None  # of the active training session

    def claim(self) -> None:
        """Claim the run before a restore, so that no earlier job can commit after the restored checkpoint."""
        with self._interrupt_on_preemption():
            self._run.claim()

    def restore(
        self,
        consume: CheckpointConsumer,
        which: CheckpointSelector | None = None,
        has_nan: Callable[[], bool] | None = None,
    ) -> RestoreResult:
        """Have every rank `consume` the checkpoint `which`, or else the one that `resume` names.

        `has_nan` returns whether the restored values hold NaN. Format version 2 does not tell NaN from inf.
        """
        self._saver.finish()  # a save uses the same process group
        wait_for_deferred_copies()
        self._preemption.reset()
        with self._interrupt_on_preemption():
            restored = self.executor.restore(consume, which)
        summary, is_default = restored.summary, which is None and self._run.resume.selector == "latest"
        if not (is_default and summary and summary.finite is False) or restored.stopped:
            return restored
        if summary.has_nan is False or (has_nan and not has_nan()):
            return restored
        with suppress(NotFoundError), self._interrupt_on_preemption():
            finite = self.executor.restore(consume, "finite")
            message = "The job resumes from %s, the last finite checkpoint. To override, set resume=%d."
            _log.warning(message, finite.summary, summary.step)
            return finite
        if not (summary.has_nan or has_nan):
            return restored  # it may hold only inf
        raise NotFoundError(
            f"The parameters of {summary} hold NaN, and {restored.init_from_uri or self._run.uri} has no "
            f"intact finite checkpoint. Start over at another URI, or set resume={summary.step} to continue."
        )

    def restore_state(
        self,
        state: MutableMapping[Any, Any],
        which: CheckpointSelector | None = None,
        *,
        only: SelectionSpec = None,
        strict: bool,
    ) -> RestoreResult:
        """Restore into the user's objects."""
        if not isinstance(state, MutableMapping):
            raise ConfigError(
                f"The state is a {type(state).__name__}. Pass a dict, such as {{'model': model}}."
            )
        position: LoopPosition = {}

        def fill_whole_state(reader: CheckpointReader) -> None:
            with restore_position(state, reader.manifest.content) as restored_position:
                if self.executor.fill_state(state, None, strict, reader, structure):
                    restored_position["gradients"] = None  # the parameters hold them
            position.update(restored_position)

        def has_nan() -> bool:
            return self._ranks.communicator.reduce_any("NaN", contains_nan(state))

        with pause_gc():
            targets = omit_plain_data(state)
            make_loaders_resumable(targets)
            record_optimizer_baselines(targets)
            gradients.record_restore(targets)
            structure = self._encoder.initial_structure.get_hashes(state, targets)
            if only is not None:
                self._encoder.initial_settings.record_partial_restore()
                selection = only if isinstance(only, str) else list(only)
                return self.restore(
                    partial(self.executor.fill_state, state, selection, strict, structure=structure),
                    which,
                    has_nan,
                )
            self._encoder.restorability_check.record_initial_state(targets)
            self._encoder.initial_settings.record_before_restore(state)
            restored = self.restore(fill_whole_state, which, has_nan)
            self._encoder.initial_settings.apply_changes(state, restored, is_selected=which is not None)
        self._encoder.initial_structure.record(state, structure)
        return replace(restored, position=position)

    @contextmanager
    def _interrupt_on_preemption(self) -> Iterator[None]:
        """Before the first step there is nothing to save, so a preemption signal cancels any request."""
        if self.controller is None or self.controller.has_started:
            yield
            return
        try:
            with ExitStack() as stack:
                for location in self._run.resume.locations:
                    stack.enter_context(location.store.cancel_when(self._raise_if_preempted))
                yield
        except Interrupted:
            self._shutdown.exit_on_preemption(None)

    def _raise_if_preempted(self, seconds: float) -> None:
        if self._preemption.is_requested:
            raise Interrupted("The job was preempted as it started.")


@dataclass
class TrainingSession:
    """What a training loop uses: it calls `resume` and `start`, and then `controller` after each step."""

    controller: StepController
    restorer: RestoreRunner
    encoder: StateEncoder
    ranks: RankGroup
    _monitor: LaunchMonitor
    uri: str
    restored: RestoreResult = field(default_factory=RestoreResult)

    def resume(self, consume: CheckpointConsumer) -> RestoreResult:
        """Claim the run, and have every rank `consume` the checkpoint to resume from, if there is one."""
        self.restorer.claim()
        self.restored = self.restorer.restore(consume)
        return self.restored

    def resume_state(self, state: MutableMapping[Any, Any], strict: bool) -> RestoreResult:
        """Like `resume`, into the user's objects."""
        self.restorer.claim()
        self.restored = self.restorer.restore_state(state, strict=strict)
        return self.restored

    def start(self, step: int, optimizers: OptimizerSource | None = None, *, finished: bool) -> None:
        """Report that training continues from `step` or is `finished`, and start `controller`."""
        if self.ranks.rank == 0:
            _log_start_message(self.uri, self.restored, step, finished)
        self._monitor.record_start(self.restored.summary, step)
        self.controller.start(step, optimizers, finished=finished)


def _log_start_message(uri: str, restored: RestoreResult, step: int, finished: bool) -> None:
    if restored.stopped:
        _log.warning("This run was stopped early. To go on, set resume=%d.", step)
    elif origin := restored.init_from_uri:
        suffix = ", with no step left to do" if finished else ""
        _log_or_print(f"Starting {uri} from step {step} of {origin}{suffix}.")
    elif finished:
        _log_or_print(f"{uri} is finished already, at step {step}.")
    elif restored.summary:
        _log_or_print(f"Resumed {uri} from step {step}.")
    else:
        _log_or_print(f"Starting fresh in {uri}, at step {step}.")


def _log_or_print(line: str) -> None:
    """Log `line`, or print it if the program has not configured logging."""
    if _log.hasHandlers() or _log.level != logging.NOTSET:
        _log.info("%s", line)
    elif sys.stderr is not None:
        with suppress(OSError, ValueError):  # a closed stream must not stop a job
            print(f"cloudckpt: {line}", file=sys.stderr, flush=True)
