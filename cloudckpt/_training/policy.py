"""The rules that decide the action after a training step. Nothing here does I/O or blocks."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from cloudckpt._config.tuning import Tuning
from cloudckpt._distributed.communicator import PREEMPT, SAVE, STOP
from cloudckpt._training.schedule import Schedule

_RETRY_SECONDS = 30


class StepDecision(NamedTuple):
    """The action after `step` finished steps. For most steps there is none, and `save` is False."""

    step: int
    metrics: Mapping[str, Any]
    save: bool = False
    final: bool = False  # training ends with this save
    stopped: bool = False  # it ends early, and permanently
    must_exit: bool = False  # the job is preempted: save, flush the backup and exit
    mid_step: bool = False  # the script is inside a step, so a relaunch must not resume from this save
    best: bool = False  # a framework has selected this step as the best
    is_blocking: bool = False  # the loop was exited, so no later step would handle a failure


class SavePolicy:
    """Computes a `StepDecision` from the schedule, the reduced flags and the state of an outage.

    A reason to save persists until `record_save_start`, since a framework may apply a decision late.
    """

    def __init__(self, schedule: Schedule, tuning: Tuning, *, is_single_rank: bool) -> None:
        self._schedule, self._tuning, self._is_single_rank = schedule, tuning, is_single_rank
        self._flags = 0
        self._periodic_save_due = False
        self._last_step: int | None = None
        self._failing_since: float | None = None

    def poll_timer(self, is_saving: bool) -> int:
        """Return the SAVE flag if a timed save is due. Only rank 0's clock is used."""
        if is_saving or time.monotonic() < self._schedule.due_at:
            return 0
        self._schedule.restart_timer()
        return SAVE

    def decide_action(
        self, step: int, metrics: Mapping[str, Any], flags: int, *, last: bool, due: bool, is_saving: bool
    ) -> StepDecision:
        """`flags` are reduced across the ranks. `due` is a framework's own periodic save."""
        flags = self._flags = self._flags | flags
        if last or flags & STOP:
            return StepDecision(step, metrics, save=True, final=True, stopped=bool(flags & STOP))
        if flags & PREEMPT:
            return StepDecision(step, metrics, save=True, must_exit=True)
        interval = self._schedule.interval_steps
        if due or (interval and step % interval == 0 and step != self._last_step):
            # In an outage, waiting for each failing save in turn would halt training, so periodic saves are
            # skipped. Several ranks detect an outage at different steps, so they cannot skip any.
            self._periodic_save_due = not (
                self._is_single_rank and is_saving and self._failing_since is not None
            )
        self._last_step = step
        return StepDecision(step, metrics, self._periodic_save_due or bool(flags & SAVE))

    def record_save_start(self) -> None:
        """Clear all pending reasons to save."""
        self._flags, self._periodic_save_due = 0, False
        self._schedule.restart_timer()

    def record_save_success(self) -> None:
        self._failing_since = None

    def try_schedule_retry(self) -> bool:
        """Schedule a retry after an outage. Return False if the outage has exceeded `outage_limit`."""
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        self._schedule.set_due_within(min(_RETRY_SECONDS, self._tuning.retry_for))
        return now - self._failing_since < self._tuning.outage_limit
