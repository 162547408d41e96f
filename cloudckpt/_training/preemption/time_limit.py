"""Predicts the last step after which a job can still save and exit within its `time_limit`."""

import logging
import time

import psutil

from cloudckpt._distributed.communicator import PREEMPT, SAVE
from cloudckpt._engine.run_handle import RunHandle
from cloudckpt._engine.save import SaveExecutor

_log = logging.getLogger("cloudckpt")


class TimeLimit:
    """Measures the steps, saves and replications of one training session on rank 0, whose clock decides."""

    def __init__(self, seconds: float, run: RunHandle, saver: SaveExecutor, rank_count: int) -> None:
        self._limit_seconds, self._run, self._saver, self._rank_count = seconds, run, saver, rank_count
        self._started_at = time.monotonic() - (time.time() - psutil.Process().create_time())
        self._margin_seconds = min(seconds / 20, 120)  # for the job's time before this process, and the exit
        self._unmeasured_seconds = min(seconds / 20, 300)  # assumed for a save or a replication
        self._step_seconds = self._save_seconds = self._backup_seconds = 0.0  # the longest of each
        self._total_seconds = 0.0  # of all intervals but the first
        self._interval_count = self._flags = 0
        self.start(None)

    def start(self, step: int | None) -> None:
        self._first_step, self._polled_at = step, time.monotonic()

    def poll_flags(self, step: int) -> int:
        """Return PREEMPT if the job must exit after `step`, or SAVE if it must make its first save.

        The time between two calls counts as a step, so that an evaluation at an epoch's end is one too.
        """
        if self._flags & PREEMPT or step == self._first_step:  # every launch finishes a step
            return self._flags & PREEMPT
        now, writer, save = time.monotonic(), self._run.writer, self._saver.last_committed
        interval, self._polled_at, elapsed = now - self._polled_at, now, now - self._started_at
        # The first step may include an evaluation, but also compilation that never repeats.
        repeatable_seconds = interval if self._interval_count else min(interval, self._limit_seconds / 10)
        self._total_seconds += interval if self._interval_count else 0
        mean_seconds = self._total_seconds / max(1, self._interval_count)
        self._interval_count += 1
        self._step_seconds = max(self._step_seconds, repeatable_seconds)
        self._save_seconds = max(self._save_seconds, save.duration_seconds if save else 0)
        self._backup_seconds = max(self._backup_seconds, writer.replication_seconds if writer else 0)

        # An evaluation may follow the next step, and the reduction of the ranks' flags takes one more step.
        reserve = max(self._step_seconds, interval) + min(self._rank_count, 2) * mean_seconds
        # The last save and its replication may each wait for one that is in progress.
        reserve += self._margin_seconds + 2 * (self._save_seconds or self._unmeasured_seconds)
        reserve += 2 * (self._backup_seconds or self._unmeasured_seconds) if self._run.catalog.backup else 0
        if elapsed + reserve > self._limit_seconds:
            message = "%.0f s of time_limit (%g s) have passed, and a step and a save may take %.0f s."
            _log.warning(message, elapsed, self._limit_seconds, reserve)
            self._flags = PREEMPT
        elif elapsed > self._limit_seconds / 4 and not (self._flags or self._saver.save_count):
            self._flags = SAVE  # it is measured, and is progress even if a later step overruns the limit
        else:
            return 0
        return self._flags
