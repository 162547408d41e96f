"""`SaveExecutor`, which runs the saves of a launch and owns their outcomes."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from msgspec.structs import replace

from cloudckpt._config.values import parse_count
from cloudckpt._engine.best_score import BestScoreTracker
from cloudckpt._engine.monitoring import LaunchMonitor
from cloudckpt._engine.ranks import RankGroup
from cloudckpt._engine.run_handle import PreemptionFlag, RunHandle
from cloudckpt._engine.save_operation import SaveAttempt, SaveOperation
from cloudckpt._errors import FencedError, StorageError, StoreFullError
from cloudckpt._format.records import Checkpoint, Summary, Timings, parse_metrics
from cloudckpt._state.encode import CapturedState
from cloudckpt._state.gc_pause import pause_gc
from cloudckpt._state.save.finite_check import FiniteResult
from cloudckpt._state.save.snapshot import DeferredCopy, SnapshotPool
from cloudckpt.stores._retry import POLL_SECONDS

type StateFactory = Callable[[], Mapping[Any, Any]]

_log = logging.getLogger("cloudckpt")


class SaveState(Enum):
    """The state of a rank's latest background save. A blocking save returns or raises, and stays in IDLE.

    IDLE -> RUNNING -> COMMITTED -> IDLE
                    -> FAILED -> FAILURE_RAISED -> IDLE
    """

    IDLE = auto()
    RUNNING = auto()
    COMMITTED = auto()  # until `finish`
    FAILED = auto()  # until `finish` raises the failure
    FAILURE_RAISED = auto()  # until the next save or, with several ranks, `finish_on_all_ranks`


class SaveExecutor:
    """Runs the saves of one launch, one at a time, and holds a background save's failure until it is raised.

    Every rank has one, and all must make the same saves. `capture_state` encodes a user's state.
    """

    def __init__(
        self,
        run: RunHandle,
        ranks: RankGroup,
        preemption: PreemptionFlag,
        monitor: LaunchMonitor,
        metadata: dict[str, Any],
        capture_state: Callable[[Mapping[Any, Any]], CapturedState],
    ) -> None:
        self._run, self._ranks, self._preemption, self._monitor = run, ranks, preemption, monitor
        self._metadata, self._capture_state = metadata, capture_state
        self.last_committed: SaveOperation | None = None
        self.save_count = 0
        self.wait_seconds = 0.0  # since the last save began; it counts toward the next save's stall
        self._stall_seconds = 0.0  # the total of the saves that have ended
        self._pending: SaveOperation | SaveState = SaveState.IDLE  # IDLE or FAILURE_RAISED without a save
        self.held: tuple[SaveOperation, Iterator[None]] | None = None  # a save that waits after its snapshot
        self._snapshots = SnapshotPool()
        self._lock = threading.Lock()  # DCP saves on its own thread, and sequence numbers must be unique
        self.scores = BestScoreTracker(run)
        self._has_warned_of_memory = False

    @property
    def state(self) -> SaveState:
        """This derives from the future, so it agrees with what the future's holder observes."""
        if not isinstance(pending := self._pending, SaveOperation):
            return pending
        if not pending.future.done():
            return SaveState.RUNNING
        return SaveState.COMMITTED if pending.future.exception() is None else SaveState.FAILED

    @property
    def is_saving(self) -> bool:
        """Whether `state` is RUNNING. Every training step reads this, so it is computed directly."""
        return isinstance(pending := self._pending, SaveOperation) and not pending.future.done()

    @property
    def has_failed(self) -> bool:
        return self.state in (SaveState.FAILED, SaveState.FAILURE_RAISED)

    @property
    def last_summary(self) -> Summary | None:
        return self.last_committed.summary if self.last_committed else None

    def create_summary(
        self, step: Any, metrics: Mapping[str, Any] | None, best: bool, final: bool, stopped: bool = False
    ) -> Summary:
        """Validate the arguments of a save before any work starts. The commit adds the order and sizes."""
        self._preemption.reset()
        best_metric, runtime = self._run.rules.best_metric, self._run.catalog.primary.runtime
        parsed = parse_metrics(metrics or {})
        step = parse_count("The step", step.item() if getattr(step, "ndim", None) == 0 else step, 0)
        if best and best_metric in parsed and parsed[best_metric] == "nan":
            _log.warning("Step %d is saved, but not as the best: its %s is NaN.", step, best_metric)
            best = False
        return Summary(
            id=runtime.generate_id(),
            step=step,
            generation=1,
            created=runtime.now(),
            metrics=parsed,
            final=bool(final),
            stopped=stopped,
            best=bool(best),
            resume=self._run.resume.rollback_target,
            preempted=self._preemption.is_requested,
            metadata=self._metadata,
        )

    def save_state(
        self,
        summary: Summary,
        make_state: StateFactory,
        *,
        background: bool = False,
        deferred_copy: DeferredCopy | None = None,
    ) -> "Future[Checkpoint]":
        """Save the user's objects. The failure of a `background` save is also raised by `finish`."""
        self.finish()  # outside the pause, since it may take long
        with pause_gc():
            return self._save(summary, lambda: self._capture_state(make_state()), background, deferred_copy)

    def hold_snapshot(self, summary: Summary, make_state: StateFactory) -> None:
        """Begin a save for `save_held_snapshot`. A single rank without the memory for it saves now."""
        self.finish()
        operation, self.held = SaveOperation(summary), None
        stages = self._run_stages(operation, lambda: self._capture_state(make_state()), True)
        with pause_gc():
            next(stages)
        if operation.has_snapshot:
            self.held = operation, stages
        elif self._ranks.communicator.size == 1:
            self.held = operation, stages
            self.save_held_snapshot()

    def save_held_snapshot(self) -> None:
        """Continue in the background. The previous save must be finished."""
        assert self.held is not None
        (operation, stages), self.held = self.held, None
        self.save_count, self._pending = self.save_count + 1, operation
        self.scores.record_start(operation.summary)
        _continue_in_background(operation, self._run_and_report(operation, stages))

    def save_partitioned[Nodes](
        self,
        summary: Summary,
        capture_nodes: Callable[[CapturedState], Nodes],
        merge_nodes: Callable[[list[Nodes]], Any],
    ) -> Checkpoint:
        """Save, blocking, a state whose tree no single rank holds.

        `capture_nodes` adds this rank's tensors to its argument, and returns this rank's nodes. On rank 0,
        `merge_nodes` builds the tree from the nodes of all ranks.
        """

        def capture() -> CapturedState:
            captured = CapturedState()
            with self._ranks.communicator.run_collective("plan") as collective:
                if by_rank := collective.gather(capture_nodes(captured)):
                    collective.set_result(merge_nodes(by_rank))
            captured.tree = collective.result
            return captured

        return self._save(summary, capture, False, None).result()

    def _save(
        self,
        summary: Summary,
        capture: Callable[[], CapturedState],
        background: bool,
        deferred_copy: DeferredCopy | None,
    ) -> "Future[Checkpoint]":
        self.finish()
        if self._pending is SaveState.FAILURE_RAISED:
            self._pending = SaveState.IDLE
        operation = SaveOperation(summary, self.wait_seconds, deferred_copy)
        if self.held:
            self._snapshots = SnapshotPool()  # the held snapshot keeps its buffers
        self.save_count, self.wait_seconds = self.save_count + 1, 0
        self.scores.record_start(summary)
        stages = self._run_and_report(operation, self._run_stages(operation, capture, background))
        next(stages)
        if background:
            self._pending = operation
            _continue_in_background(operation, stages)
        else:
            next(stages, None)
            self._record_commit(operation)
        if operation.exceeded_memory and not self._has_warned_of_memory:
            self._has_warned_of_memory = True
            _log.warning("A snapshot of the state does not fit in memory, so saves block training.")
        return operation.future

    def _run_and_report(self, operation: SaveOperation, stages: Iterator[None]) -> Iterator[None]:
        try:
            yield from stages
            self.scores.record_commit(operation.summary)
        except Exception:
            durations = operation.elapsed_seconds, operation.stall_seconds
            self._monitor.enqueue_event("save_failed", operation.summary.step, None, *durations)
            raise
        finally:
            self.scores.record_end()
            self._stall_seconds += operation.stall_seconds
        operation.future.set_result(operation.summary.to_checkpoint())

    def _run_stages(
        self, operation: SaveOperation, capture: Callable[[], CapturedState], background: bool
    ) -> Iterator[None]:
        """Yield once, at the point from which the save no longer needs the training thread."""
        run, communicator = self._run, self._ranks.communicator

        # 1. Capture the state, without copying it.
        captured = CapturedState()
        with self._defer_error(operation):
            captured = capture()
        run.claim(operation.summary.step)
        claimed_at = time.monotonic()

        # 2. For a background save, take a snapshot.
        if background and operation.local_error is None:
            with self._defer_error(operation):
                operation.has_snapshot = self._snapshots.take_snapshot(
                    captured, communicator.local_size, deferred_copy=operation.deferred_copy
                )
                operation.exceeded_memory = not operation.has_snapshot
            operation.released_at = time.monotonic() if operation.has_snapshot else None
        if self._preemption.is_requested:  # the signal came while this save blocked, so the job exits next
            operation.summary = replace(operation.summary, preempted=True)
        yield
        if operation.deferred_copy:
            with self._defer_error(operation):
                operation.deferred_copy.run()

        # 3. Agree, hash, upload and commit.
        with self._lock:
            saved, uri = self._attempt_with_failover(operation, captured)
        operation.summary, operation.duration_seconds = saved, time.monotonic() - claimed_at
        if run.writer and operation.finite_result:
            sizes = f"{saved.size / 1e6:,.1f} MB, {saved.uploaded_bytes / 1e6:,.1f} MB new"
            _log.info("Saved %s to %s in %.1f s: %s.", saved, uri, operation.duration_seconds, sizes)
            durations = operation.elapsed_seconds, operation.stall_seconds
            self._monitor.enqueue_event("saved", saved.step, saved, *durations)
            self._warn_if_newly_nonfinite(saved, operation.finite_result, run.writer.initial_latest)

    def _attempt_with_failover(
        self, operation: SaveOperation, captured: CapturedState
    ) -> tuple[Summary, str]:
        """Return the committed summary and its location's URI. A save to a full store is retried too."""
        run, communicator = self._run, self._ranks.communicator
        finalize = partial(self._finalize_summary, operation)
        prepare = run.writer.begin_save if run.writer else None
        while True:
            attempt = SaveAttempt(
                operation,
                captured,
                run.catalog.primary,
                run.writer,
                communicator,
                self._snapshots,
                finalize,
                prepare,
                run.open_target,
            )
            try:
                return attempt.execute(), attempt.location.uri
            except (StorageError, FencedError) as error:  # rank 0 alone may find that the cause is a fence
                if not run.prepare_retry(error):
                    raise
                prepare = run.reclaim_space if isinstance(error, StoreFullError) else None
            # The failed attempt may still commit, so the next needs a new id.
            operation.summary = replace(operation.summary, id=run.catalog.primary.runtime.generate_id())

    def _warn_if_newly_nonfinite(self, saved: Summary, result: FiniteResult, initial: Summary | None) -> None:
        """`initial` is the run's latest checkpoint at the launch's start."""
        previous = self.last_summary
        parent = previous or initial
        advice = "The last finite checkpoint is never pruned. A relaunch goes back to it after a NaN."
        if result.finite is False and not (previous and previous.finite is False):
            message = "The parameter %r of step %d holds NaN or inf. %s"
            _log.warning(message, result.tensor_name, saved.step, advice)
        elif result.finite is None and result.tensor_name and parent and parent.finite:
            message = "The tensor %r of step %d holds NaN or inf, and may be a parameter. %s"
            _log.warning(message, result.tensor_name, saved.step, advice)

    @contextmanager
    def _defer_error(self, operation: SaveOperation) -> Iterator[None]:
        """With several ranks, hold an error until a collective can raise it on all of them."""
        try:
            yield
        except Exception as error:
            if self._ranks.communicator.size == 1:
                raise
            operation.local_error = operation.local_error or error

    def _finalize_summary(self, operation: SaveOperation) -> Summary:
        timings = Timings(
            first_step=self._monitor.first_step,
            restore=self._monitor.restore_seconds,
            saves=self.save_count,
            stall=self._stall_seconds + operation.stall_seconds,
            save=operation.elapsed_seconds,
        )
        summary = operation.summary
        preempted = summary.preempted or (self._preemption.is_requested and not operation.has_snapshot)
        return replace(summary, preempted=preempted, timings=timings)

    def _wait_for_pending_save(self) -> None:
        """Wait until the state is not RUNNING."""
        if not isinstance(pending := self._pending, SaveOperation):
            return
        if pending.pid != os.getpid():
            self._pending = SaveState.IDLE  # a forked child does not have the save's thread
            return
        started_at = time.monotonic()
        while not wait([pending.future], POLL_SECONDS).done:
            pass
        self.wait_seconds += time.monotonic() - started_at

    def finish(self) -> None:
        """Wait for the background save, and raise its failure, once. This is not a collective."""
        if isinstance(self._pending, SaveOperation):
            self._wait_for_pending_save()
        if isinstance(pending := self._pending, SaveOperation):
            failure = pending.future.exception()
            self._pending = SaveState.IDLE if failure is None else SaveState.FAILURE_RAISED
            if failure is not None:
                raise failure
            self._record_commit(pending)

    def finish_on_all_ranks(self, try_finish: Callable[[], bool]) -> bool:
        """Wait for the background save, and return whether it did not fail. All ranks must call this.

        `try_finish` calls `finish`, and returns False for a failure that it tolerates. Each rank decides that
        by its own clock and preemption signal, so if it raises on one rank, this raises on all.
        """
        self._wait_for_pending_save()
        communicator = self._ranks.communicator
        if communicator.size == 1 or not self.has_failed:
            return try_finish()
        try:
            try_finish()
        except Exception:
            with suppress(Exception), communicator.run_collective("failed save"):
                raise  # this only notifies the other ranks, so that each keeps its own error
            raise
        finally:
            if self._pending is SaveState.FAILURE_RAISED:
                self._pending = SaveState.IDLE
        communicator.run_on_coordinator("failed save", lambda: None)
        return False

    def _record_commit(self, operation: SaveOperation) -> None:
        self.last_committed = operation
        self.scores.warn_if_metric_missing(is_training=True)

    def release_snapshots(self) -> None:
        self._snapshots = SnapshotPool()


def _continue_in_background(operation: SaveOperation, stages: Iterator[None]) -> None:
    """Run the remaining stages, on a thread if there is a snapshot. The future receives any failure."""

    def run_remaining_stages() -> None:
        try:
            next(stages, None)
        except BaseException as error:
            _log.warning("Step %d was not saved: %s", operation.summary.step, error)  # it may never be raised
            operation.future.set_exception(error)
            if not isinstance(error, Exception):
                raise

    if operation.has_snapshot:
        with suppress(RuntimeError):  # the interpreter is exiting, or has no threads left
            # The interpreter waits for a non-daemon thread before it exits.
            threading.Thread(target=run_remaining_stages, name="cloudckpt-save", daemon=False).start()
            return
    run_remaining_stages()
