"""The end of training and of a launch: which work is flushed, and which exception is raised."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import NoReturn

from cloudckpt._engine.monitoring import LaunchMonitor
from cloudckpt._engine.ranks import RankGroup
from cloudckpt._engine.run_handle import RunHandle
from cloudckpt._engine.save import SaveExecutor
from cloudckpt._errors import CheckpointError, Preempted, PreemptedUnsaved, StorageError
from cloudckpt._training.preemption.listener import PreemptionListener
from cloudckpt._training.preemption.state import PreemptionState

_log = logging.getLogger("cloudckpt")


@dataclass
class ShutdownHandler:
    """Flushes a launch's pending work when training ends, is preempted, or the launch is closed."""

    _run: RunHandle
    _ranks: RankGroup
    _preemption: PreemptionState
    _monitor: LaunchMonitor
    _saver: SaveExecutor
    _session_count: int = 0  # of the training sessions in progress
    _has_emitted_preempted: bool = False  # the event is emitted once in a session

    @contextmanager
    def handle_preemption(self) -> Iterator[PreemptionListener]:
        """Wrap a training session. After a preemption signal it raises `Preempted`, whatever else failed."""
        self._preemption.reset()
        communicator = self._ranks.communicator  # connect first, so that a signal ends a wait for a dead rank
        self._has_emitted_preempted = is_abandoned = False
        try:
            with self._preemption.listen() as listener:
                self._session_count += 1
                try:
                    yield listener
                    if listener.is_preempted:
                        self._saver.finish()
                        self._flush_or_warn()
                except GeneratorExit:
                    if is_abandoned := listener.is_preempted:
                        _log.warning("Preempted, and the loop was left in mid-step. That step is not saved.")
                        self._flush_or_warn()
                    raise
                except CheckpointError as error:
                    is_transient = isinstance(error, StorageError) and error.transient
                    is_outage = is_transient or communicator.is_disconnected
                    if not (is_outage and self._preemption.is_requested) or isinstance(error, Preempted):
                        raise
                    _log.warning("Preempted in an outage, so the newest work may be lost: %s", error)
                    self._flush_or_warn()
                    raise PreemptedUnsaved from error
                except Exception:
                    if not listener.is_preempted:
                        raise
                    # Most likely the same signal has killed a subprocess that the step needs.
                    _log.warning("Preempted, and then the step failed. It is not saved.", exc_info=True)
                    self._flush_or_warn()
                finally:
                    self._session_count -= 1
                    self._dispatch_events(self._preemption.is_requested)  # before the user's signal handlers
        finally:
            if is_abandoned:
                listener.reraise_signals()  # a generator that is being closed cannot raise
        if listener.is_preempted:
            raise Preempted

    def exit_on_preemption(self, step: int | None) -> NoReturn:
        """Flush the backup and raise `Preempted`. All ranks call this, once nothing is left to save."""
        self._preemption.set_requested()
        self._ranks.communicator.run_on_coordinator("leave", self._flush_or_warn)
        if self._ranks.rank == 0:
            when = "before the first step" if step is None else f"at step {step}"
            _log.warning("Preempted %s. Run the same command again to go on.", when)
        raise Preempted from None

    def flush(self) -> None:
        """Finish the background save, replication and pruning, and raise any failure."""
        with self._listen_while_flushing(may_raise=True):
            self._saver.finish()
            if self._run.writer:
                self._run.writer.wait()

    def close(self, *, failing: bool) -> None:
        """Flush and close. If the caller is `failing` with its own exception, failures are only logged."""
        if self._run.is_closed:
            return
        try:
            with self._listen_while_flushing(may_raise=not failing):
                if failing:
                    self._flush_or_warn()
                else:
                    try:
                        self.flush()
                    except CheckpointError:
                        self._flush_or_warn()  # replicate the saves that preceded the failed one
                        raise
                self._saver.scores.warn_if_metric_missing()
        finally:
            self._saver.release_snapshots()
            self._run.close()

    def _flush_or_warn(self) -> None:
        """Finish pending work without a collective, and only log failures."""
        with suppress(CheckpointError):  # the save has logged it
            self._saver.finish()
        if self._run.writer:
            self._run.writer.wait_or_warn()

    @contextmanager
    def _listen_while_flushing(self, *, may_raise: bool) -> Iterator[None]:
        has_work = self._saver.is_saving or (self._run.writer and self._run.writer.has_backup)
        with self._preemption.listen_while_flushing(may_raise=may_raise) if has_work else nullcontext():
            try:
                yield
            finally:
                self._dispatch_events(self._preemption.is_requested and not self._session_count)

    def _dispatch_events(self, is_preempted: bool) -> None:
        if is_preempted and not self._has_emitted_preempted:
            self._has_emitted_preempted = True
            latest = self._saver.last_summary or self._monitor.resumed_summary
            step = latest.step if latest else self._monitor.first_step or 0
            self._monitor.enqueue_event("preempted", step, latest, self._preemption.seconds_since_signal)
        self._monitor.dispatch_events()
