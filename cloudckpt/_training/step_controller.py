"""The action between two training steps: a save, a stop, an exit on preemption, or usually nothing."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from cloudckpt._distributed.communicator import (
    EVALUATED,
    PREEMPT,
    SAVE,
    SAVE_FAILED,
    STOP,
    Communicator,
    FlagReducer,
)
from cloudckpt._engine.monitoring import LaunchMonitor
from cloudckpt._engine.run_handle import RunHandle
from cloudckpt._engine.save import SaveExecutor, StateFactory
from cloudckpt._errors import StorageError
from cloudckpt._format.records import Summary
from cloudckpt._state.accelerate import get_pending_accumulation_steps
from cloudckpt._state.save.overlap import OverlapGuard
from cloudckpt._state.save.snapshot import ConcurrentWriteError, DeferredCopy
from cloudckpt._training.policy import SavePolicy, StepDecision
from cloudckpt._training.preemption.listener import PreemptionListener
from cloudckpt._training.preemption.state import PreemptionState
from cloudckpt._training.preemption.time_limit import TimeLimit
from cloudckpt._training.schedule import IntervalTuner, Schedule
from cloudckpt._training.shutdown import ShutdownHandler

type OptimizerSource = Callable[[], Iterable[Any]]

_log = logging.getLogger("cloudckpt")


class StepController:
    """Controls one training session. After each step, a loop calls `decide_action`, then `apply_decision`.

    All ranks must make the same calls. Without a `schedule`, the caller makes its own saves, and a save that
    fails in an outage raises instead of being retried.
    """

    def __init__(
        self,
        run: RunHandle,
        communicator: Communicator,
        preemption: PreemptionState,
        monitor: LaunchMonitor,
        saver: SaveExecutor,
        shutdown: ShutdownHandler,
        listener: PreemptionListener,
        schedule: Schedule | None,
    ) -> None:
        self._run, self._communicator, self._preemption = run, communicator, preemption
        self._monitor, self._saver, self._shutdown, self._listener = monitor, saver, shutdown, listener
        self._retries_saves = schedule is not None
        self._schedule = schedule or Schedule(None)
        self._policy = SavePolicy(self._schedule, run.tuning, is_single_rank=communicator.size == 1)
        self._flag_reducer = FlagReducer(communicator)
        self._interval_tuner = IntervalTuner(
            self._schedule, run.uri, communicator.size, preemption.grace_period
        )
        seconds = preemption.time_limit if communicator.rank == 0 else None
        self._time_limit = TimeLimit(seconds, run, saver, communicator.size) if seconds else None
        self._last_save = self._saver.last_committed
        self._step: int | None = None
        self._has_exited_loop = self._has_finished = False
        self._deferred_step_count = 0  # steps for which the due save has been deferred
        self._overlap: OverlapGuard | None = None
        self._deferred_copy: DeferredCopy | None = None  # of the latest background save
        self._must_repeat_save = False
        self._shared_best_score = math.inf  # of the saved steps, while all ranks report equal scores
        self._save_count_at_reduce = 0  # the save count at the last flag reduction

    @property
    def best_metric(self) -> str | None:
        return self._run.rules.best_metric

    @property
    def last_summary(self) -> Summary | None:
        """The summary of this launch's last committed save."""
        return self._saver.last_summary

    @property
    def has_preemption_signal(self) -> bool:
        """Whether this process has received a preemption signal or request. Other ranks may not have."""
        return self._listener.is_preempted

    @property
    def has_started(self) -> bool:
        """Whether there may be unsaved training progress."""
        has_manual_save = not self._retries_saves and self._saver.last_committed is not None
        return self._step is not None or has_manual_save

    def handle_loop_exit(self) -> None:
        """Call when a `for` over the loop ends. If no step follows, a signal must still end the process.

        Only the first call counts: a loop that continues afterwards is consumed in slices, as by `islice`.
        """
        self.wait_for_copy()
        if not self._has_exited_loop:
            self._has_exited_loop, step = True, self._step
            self._listener.reraise_when_idle(lambda: self._step != step, self._preemption.usable_seconds)

    def start(self, step: int, optimizers: OptimizerSource | None, *, finished: bool) -> None:
        """Call once the state is restored to `step`. If the run is `finished`, no step follows.

        `optimizers` returns the optimizers whose tensors are in the state. Without it, overlap is disabled.
        """
        self._step = step
        if finished:
            return
        self._schedule.restart_timer()
        self._exit_if_preempted()
        if self._run.writer:
            self._interval_tuner.start(self._run.writer)
        if self._time_limit:
            self._time_limit.start(step)
        if optimizers and self._run.tuning.overlap and not self._overlap:
            self._overlap = OverlapGuard(optimizers, lambda: self._saver.is_saving, self.wait_for_copy)

    def wait_for_copy(self) -> None:
        """Wait for the deferred copy, after which the state may be modified."""
        if self._deferred_copy and self._saver.is_saving:
            self._interval_tuner.record_step_wait(self._deferred_copy.wait())

    def close(self) -> None:
        """Call when training ends, for any reason."""
        try:
            self.wait_for_copy()
        finally:
            self._disable_overlap()

    def _disable_overlap(self) -> None:
        if self._overlap:
            self._overlap.close()
        self._overlap = None

    def decide_action(
        self,
        step: int,
        metrics: Mapping[str, Any],
        *,
        last: bool = False,
        stop: bool = False,
        due: bool = False,
    ) -> StepDecision:
        """Agree with the other ranks on the action after `step` finished steps. Calls may be repeated.

        `last` is the end of training, `stop` an early stop, and `due` a framework's own periodic save.
        """
        writer, is_saving = self._run.writer, self._saver.is_saving
        if step != self._step and writer:
            self._interval_tuner.record_step_end(writer, is_saving)
        self._step = step
        # The ranks' save threads end at different steps, so the ranks agree on a failure before handling it.
        is_unresolved = self._communicator.size > 1 and (is_saving or self._saver.has_failed)
        if not (is_saving or is_unresolved):
            self._handle_save_result(False)
        if writer:
            self._monitor.dispatch_events()
            if self._communicator.size == 1:
                writer.require_not_fenced()
            elif writer.is_fenced:
                self._must_repeat_save = True  # only rank 0 knows, and a save raises on all ranks
        flags = self._compute_local_flags(metrics, is_saving) | (STOP if stop else 0)
        if self._time_limit and not (last or stop):
            flags |= self._time_limit.poll_flags(step)
        if is_unresolved and not is_saving:
            flags |= SAVE_FAILED
        flags = self._flag_reducer.reduce_flags(flags, urgent=last or stop or bool(flags & EVALUATED))
        decision = self._policy.decide_action(step, metrics, flags, last=last, due=due, is_saving=is_saving)
        # SAVE_FAILED is stale if another save has begun since. Before a last save, `apply_decision` waits.
        is_stale = self._save_count_at_reduce != self._saver.save_count
        self._save_count_at_reduce = self._saver.save_count
        if flags & SAVE_FAILED and not (is_stale or decision.final or decision.must_exit):
            self.wait_for_save()
        return decision

    def agree_on_exit(self) -> bool:
        """Call at a `break`. Return whether all ranks exit here, after which collectives are possible."""
        is_unanimous = self._flag_reducer.agree_on_exit()
        if is_unanimous:
            self.wait_for_save()
        return is_unanimous

    def hold_snapshot(self, step: int, metrics: Mapping[str, Any], make_state: StateFactory) -> bool:
        """Take a snapshot for `save_held_snapshot`. Return False if `metrics` cannot be the best."""
        if self._communicator.size == 1:
            may_be_best = self._saver.scores.is_new_best(metrics)
        else:  # only rank 0 knows, and a collective inside a step could deadlock with the script's own
            score = self._saver.scores.compute_score(metrics)
            may_be_best = self._shared_best_score == math.inf or (
                score is not None and score < self._shared_best_score
            )
        if may_be_best:
            self.wait_for_save()
            summary = self._create_summary(StepDecision(step, metrics, mid_step=True))
            self._saver.hold_snapshot(summary, make_state)
        return may_be_best

    def save_held_snapshot(self, metrics: Mapping[str, Any], is_outdated: bool) -> bool:
        """Save the held snapshot if it `is_outdated` on any rank. Return False if a rank lacks it.

        All ranks must call this.
        """
        self.wait_for_save()  # a save uses the same process group
        local = is_outdated, self._saver.held is not None, self._saver.scores.compute_score(metrics)
        is_outdated, is_held, scores = self._communicator.reduce_on_coordinator(
            "scored weights",
            local,
            lambda ranks: (any(r[0] for r in ranks), all(r[1] for r in ranks), {r[2] for r in ranks}),
        )
        if len(scores) > 1:
            self._shared_best_score = math.inf
        elif (score := scores.pop()) is not None:
            self._shared_best_score = min(self._shared_best_score, score)
        if is_outdated and is_held:
            self._saver.save_held_snapshot()
        return is_held or not is_outdated

    def discard_held_snapshot(self) -> None:
        self._saver.held = None

    def defer_for_accumulation(self, state: Mapping[Any, Any]) -> bool:
        """Return whether to defer a due save because gradients are only partly accumulated.

        If each step has several batches, no step may ever end an accumulation. So a save is deferred for the
        length of one accumulation at most.
        """
        self._deferred_step_count += 1
        return self._deferred_step_count < get_pending_accumulation_steps(state)

    def _compute_local_flags(self, metrics: Mapping[str, Any], is_saving: bool) -> int:
        flags = PREEMPT if self.has_preemption_signal else 0
        if self._preemption.is_save_requested or self._listener.is_at_risk or self._must_repeat_save:
            self._preemption.is_save_requested = self._listener.is_at_risk = self._must_repeat_save = False
            flags |= SAVE
        if self._communicator.rank == 0:
            flags |= self._policy.poll_timer(is_saving)
        if metrics:
            self._saver.scores.metric_names.update(metrics)
            if self.best_metric in metrics:
                flags |= EVALUATED | (SAVE if self._saver.scores.is_new_best(metrics) else 0)
        return flags

    def apply_decision(
        self, decision: StepDecision, make_state: StateFactory, *, preparation_seconds: float = 0
    ) -> None:
        """Save if `decision.save` is set, and raise `Preempted` if the job must exit.

        `preparation_seconds` is the time that a framework has already spent on this save.
        """
        if not decision.save:
            return
        self._saver.wait_seconds += preparation_seconds
        self._deferred_step_count = 0
        if decision.final or decision.must_exit or decision.is_blocking:
            self._flag_reducer.wait_for_last_reduction()
            if decision.must_exit:
                self._preemption.set_requested()
            self.wait_for_save(superseded=True)
            self._save_with_retries(decision, make_state)
            if decision.must_exit:
                self._shutdown.exit_on_preemption(decision.step)
        else:
            started_at = time.monotonic() - preparation_seconds
            self.wait_for_save()
            self._deferred_copy = DeferredCopy(self._overlap.select_tensors) if self._overlap else None
            self._saver.save_state(
                self._create_summary(decision), make_state, background=True, deferred_copy=self._deferred_copy
            )
            self._interval_tuner.record_save_start(time.monotonic() - started_at)
            # If a signal came during the snapshot, exit with this save. Several ranks must agree first.
            if self._communicator.size == 1 and self.has_preemption_signal:
                if not self.wait_for_save():
                    self._save_with_retries(decision, make_state)
                self._shutdown.exit_on_preemption(decision.step)
        if not decision.mid_step:  # a relaunch skips that, so it replaces no due save
            self._policy.record_save_start()
            self._must_repeat_save = False

    def finish_training(self) -> None:
        """Call once the last step of training is saved. It waits for the backup and for pruning.

        A second call runs no collective, since the user's code may have destroyed the process group by then.
        """
        if self._has_finished:
            self._shutdown.flush()
            return
        self._has_finished = True
        self._flag_reducer.wait_for_last_reduction()
        self._saver.finish()
        self._monitor.dispatch_events()
        self._saver.scores.warn_if_metric_missing()
        self._exit_if_preempted()
        # The launcher would kill rank 0 if another rank exited first. A signal to any rank ends the wait.
        flush_steps = self._run.writer.flush() if self._run.writer else iter(())
        while self._communicator.run_on_coordinator("flush", lambda: any(True for _ in flush_steps)):
            self._exit_if_preempted()
        self._exit_if_preempted()

    def wait_for_save(self, *, superseded: bool = False) -> bool:
        """Wait for the background save. Return False after a recoverable failure, such as an outage.

        A save is `superseded` if a newer one follows immediately, which compensates for its failure. All
        ranks must call this. If it raises on one, it raises on all.
        """
        return self._saver.finish_on_all_ranks(partial(self._handle_save_result, superseded))

    def _handle_save_result(self, superseded: bool) -> bool:
        """Finish the save on this rank. Return False for a recoverable failure, and raise any other."""
        try:
            self._saver.finish()
        except ConcurrentWriteError:
            _log.warning("Training goes on without overlap, and the save is made again.")
            self._disable_overlap()
            self._must_repeat_save = True
            return False
        except StorageError as error:
            if not (error.transient and (self._retries_saves or superseded or self.has_preemption_signal)):
                raise
            if self._preemption.is_requested:  # by this rank's signal, or by the ranks' agreement
                return False
            if not self._policy.try_schedule_retry():
                limit = self._run.tuning.outage_limit
                raise StorageError(
                    f"No save has succeeded within outage_limit ({limit:g} s), so the job stops. {error}",
                    transient=True,
                ) from None
            _log.warning("Training goes on, and the save is tried again.")
            return False
        if (save := self._saver.last_committed) and save is not self._last_save:
            self._last_save = save
            self._policy.record_save_success()
            if self._run.writer:
                self._interval_tuner.record_commit(self._run.writer, save.duration_seconds)
        return True

    def _create_summary(self, decision: StepDecision) -> Summary:
        best, final, stopped = decision.best, decision.final, decision.stopped
        summary = self._saver.create_summary(decision.step, decision.metrics, best, final, stopped)
        return replace(summary, mid_step=decision.mid_step)

    def _save_with_retries(self, decision: StepDecision, make_state: StateFactory) -> None:
        """No later save would replace this one, so retry through an outage until a deadline passes."""
        while True:
            try:
                self._saver.save_state(self._create_summary(decision), make_state)
                return
            except StorageError as error:
                if not error.transient:
                    raise
                if self._communicator.reduce_any("preemption signal", self._preemption.is_requested):
                    self._preemption.set_requested()
                is_expired = self._preemption.is_deadline_exceeded or not self._policy.try_schedule_retry()
                if self._communicator.reduce_any("outage", is_expired):
                    raise
                _log.warning("Step %d, the last, was not saved and is tried again: %s", decision.step, error)
                time.sleep(min(1, self._run.tuning.outage_limit / 10))

    def _exit_if_preempted(self) -> None:
        """Call this only when the current step is saved already."""
        if self._communicator.reduce_any("preemption signal", self.has_preemption_signal):
            self._shutdown.exit_on_preemption(self._step)
