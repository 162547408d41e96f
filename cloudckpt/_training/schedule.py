"""The schedule of periodic saves, and the tuning of its interval for `every="auto"`."""

import logging
import math
import re
import time

from cloudckpt._config.uri import get_scheme
from cloudckpt._config.values import format_value, parse_count, parse_duration, try_parse_number
from cloudckpt._errors import ConfigError
from cloudckpt._format.records import FailureStatistics
from cloudckpt._repository.run_writer import RunWriter

_log = logging.getLogger("cloudckpt")
_FIRST_SAVE_SECONDS = 60  # an early save measures whether saves fit the grace period
_MIN_LOGGED_CHANGE_RATIO = 1.25
_PRIOR_UPTIME_SECONDS = 4 * 3600  # a run starts with a prior of one crash in this time
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 10, 4 * 3600
_INITIAL_INTERVAL_SECONDS = 60  # until the cost of a save is measured


class Schedule:
    """Determines when periodic saves are due: by steps, by time, or never if `every` is None."""

    def __init__(self, every: object) -> None:
        self.interval_steps, self._interval_seconds = 0, math.inf
        self.is_auto = isinstance(every, str) and every.strip().lower() == "auto"
        if self.is_auto:
            every = None  # `set_interval` follows
        elif isinstance(every, str):
            every = re.sub(r"(?i)(?<=\d)\s*steps?\s*$", "", every)
        if try_parse_number(every) is not None:
            self.interval_steps = parse_count("every", every, 1)
        elif every is not None:
            try:
                self._interval_seconds = parse_duration("every", every)
            except ConfigError as error:
                raise ConfigError(
                    f"{error} A whole number counts steps, and 'auto' chooses by itself."
                ) from None
        if not self._interval_seconds:
            raise ConfigError(
                f"every cannot be {format_value(every)}. Give a number of steps, or a duration above zero."
            )
        self.is_periodic = self.is_auto or self.interval_steps > 0 or self._interval_seconds < math.inf
        self.restart_timer()

    def restart_timer(self) -> None:
        self._restarted_at = time.monotonic()
        self.due_at = self._restarted_at + self._interval_seconds

    def set_interval(self, interval: float) -> None:
        self._interval_seconds, self.due_at = interval, self._restarted_at + interval

    def set_due_within(self, delay: float) -> None:
        self.due_at = min(self.due_at, time.monotonic() + delay)


def estimate_crash_interval(statistics: FailureStatistics) -> float:
    return (statistics.uptime + _PRIOR_UPTIME_SECONDS) / (statistics.crashes + 1)


def compute_optimal_interval(statistics: FailureStatistics) -> float:
    """Return the seconds between the starts of saves, by Daly's refinement of Young's formula.

    Frequent saves cost training time, and rare ones lose more in each crash. The sum is minimal near sqrt(2 *
    cost * time between crashes).
    """
    cost, crash_interval = statistics.save_cost, estimate_crash_interval(statistics)
    if cost is None:
        return _INITIAL_INTERVAL_SECONDS
    ratio = min(cost / (2 * crash_interval), 1)
    interval = math.sqrt(2 * cost * crash_interval) * (1 + math.sqrt(ratio) / 3 + ratio / 9)
    return min(max(interval, _MIN_INTERVAL_SECONDS), max(_MAX_INTERVAL_SECONDS, 2 * cost))


class IntervalTuner:
    """On rank 0, sets the interval of `every="auto"`, and warns if a save exceeds the grace period."""

    def __init__(
        self, schedule: Schedule, uri: str, rank_count: int, grace_period: tuple[float, str] | None
    ) -> None:
        self._schedule, self._grace_period = schedule, grace_period
        self._is_local = get_scheme(uri) == "file"
        self._steps_before_exit = 1 if rank_count == 1 else 2  # flag reduction takes one more
        self._save_count, self._total_stall_seconds, self._is_warmed_up = 0, 0.0, False
        self._step_counts, self._step_totals = {False: 0, True: 0}, {False: 0.0, True: 0.0}  # by save overlap
        self._step_seconds = self._save_seconds = self._backup_seconds = self._logged_interval = 0.0
        self._step_started_at, self._step_overlaps_save, self._stall_seconds = time.monotonic(), False, 0.0

    def start(self, writer: RunWriter) -> None:
        self._step_started_at = time.monotonic()
        if self._schedule.is_auto:
            self._update_interval(writer)
            if not writer.last_record.rules.is_pruning_enabled:
                _log.warning('every="auto" may save often, and nothing is pruned. Set keep_last.')
        if self._grace_period and self._schedule.is_periodic:
            self._schedule.set_due_within(_FIRST_SAVE_SECONDS)

    def record_step_end(self, writer: RunWriter, is_saving: bool) -> None:
        now = time.monotonic()
        self._step_seconds, self._step_started_at = now - self._step_started_at, now
        if self._is_warmed_up:  # the first step compiles and allocates
            self._step_counts[self._step_overlaps_save] += 1
            self._step_totals[self._step_overlaps_save] += self._step_seconds
        self._is_warmed_up, self._step_overlaps_save = True, is_saving
        if self._grace_period and self._save_seconds and self._backup_seconds != writer.replication_seconds:
            self._backup_seconds = writer.replication_seconds  # replication ends after the commit
            self._warn_if_too_slow(writer, *self._grace_period)

    def record_save_start(self, stall_seconds: float) -> None:
        self._save_count += 1
        self._total_stall_seconds += stall_seconds
        self._stall_seconds = stall_seconds
        self._step_started_at, self._step_overlaps_save = time.monotonic(), True

    def record_step_wait(self, seconds: float) -> None:
        """Add a step's wait for a deferred copy to the stall."""
        self._total_stall_seconds += seconds
        self._step_started_at += seconds  # so that it does not count again, as a slower step

    def record_commit(self, writer: RunWriter, seconds: float) -> None:
        self._save_seconds = seconds
        if self._save_count:  # a save costs its stall, plus the slowdown of the concurrent steps
            counts, totals = self._step_counts, self._step_totals
            slowdown = totals[True] - counts[True] * totals[False] / counts[False] if counts[False] else 0.0
            writer.record_save_cost((self._total_stall_seconds + max(0.0, slowdown)) / self._save_count)
        if self._schedule.is_auto:
            self._update_interval(writer)
        if self._grace_period:
            self._warn_if_too_slow(writer, *self._grace_period)

    def _update_interval(self, writer: RunWriter) -> None:
        statistics = writer.failure_statistics
        interval = compute_optimal_interval(statistics)
        # `interval` is between the starts of saves, but the timer starts at the end of the stall.
        self._schedule.set_interval(max(interval - self._stall_seconds, interval / 2))
        low, high = sorted([interval, self._logged_interval])
        if statistics.save_cost is None:
            _log.info('every="auto": the first save comes in %.0f s, to measure what one costs.', interval)
        elif high > _MIN_LOGGED_CHANGE_RATIO * low:
            self._logged_interval = interval
            _log.info(
                'every="auto": saving every %.0f s. A save costs %.2f s of training, and a crash is expected '
                "every %.1f h, after %d in %.1f h.",
                *(interval, statistics.save_cost, estimate_crash_interval(statistics) / 3600),
                *(statistics.crashes, statistics.uptime / 3600),
            )

    def _warn_if_too_slow(self, writer: RunWriter, grace_period: float, source: str) -> None:
        # A local directory may be lost with the machine, so its replication must fit too.
        backup_seconds = writer.replication_seconds if self._is_local else 0.0
        if self._steps_before_exit * self._step_seconds + self._save_seconds + backup_seconds > grace_period:
            self._grace_period = None
            backup_note = f", and its copy to the backup {backup_seconds:.1f} s" if backup_seconds else ""
            _log.warning(
                "A step takes %.1f s and a save %.1f s%s, which will not fit the %g s of warning (%s). A "
                "preemption may lose the work since the last save: save more often or lengthen the warning.",
                *(self._step_seconds, self._save_seconds, backup_note, grace_period, source),
            )
