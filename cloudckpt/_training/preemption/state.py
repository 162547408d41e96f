"""Whether a launch is preempted: by a signal, a request, its time limit or another rank."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from cloudckpt._errors import CheckpointError, Preempted, PreemptedUnsaved
from cloudckpt._repository.run_writer import RunWriter
from cloudckpt._training.preemption.listener import (
    PreemptionListener,
    get_first_signal_time,
    is_listening,
    notify_listeners,
)
from cloudckpt._training.preemption.main_thread import enable_main_thread_calls
from cloudckpt._training.preemption.platforms import get_shortest_grace_period
from cloudckpt._training.preemption.worker_signals import register_signals

_log = logging.getLogger("cloudckpt")
_RETRY_SECONDS = 3  # for each failing request, if the grace period is unknown
_RETRY_FRACTION = 0.25  # the same, as a fraction of a known grace period
_USABLE_FRACTION = 0.75  # of a known grace period; the rest is for the backup and for exiting
_DEFAULT_USABLE_SECONDS = 5


class PreemptionState:
    """Is requested while this process has a preemption signal, and from `set_requested` until `reset`."""

    def __init__(self, grace_period: float, signals: frozenset[int], time_limit: float | None) -> None:
        self.grace_period = (grace_period, "grace_period") if grace_period else None  # seconds, and source
        self.signals, self.time_limit = signals, time_limit
        self.is_save_requested = False  # until the end of a step
        self._has_pending_request = False  # from `request_preemption` until a session ends on it
        self._session_count = 0
        self._requested_at: float | None = None
        register_signals(self, signals)
        enable_main_thread_calls()

    def request_preemption(self) -> None:
        """Act as a preemption signal, now or when the next training session starts. This takes no lock."""
        self._has_pending_request = True
        if self._session_count:
            notify_listeners()

    @property
    def is_requested(self) -> bool:
        return (self._requested_at or get_first_signal_time()) is not None

    @property
    def usable_seconds(self) -> float:
        """How long after a preemption signal to wait for a step to end."""
        return _USABLE_FRACTION * self.grace_period[0] if self.grace_period else _DEFAULT_USABLE_SECONDS

    @property
    def is_deadline_exceeded(self) -> bool:
        """Whether the job is preempted, with no time known to be left to retry a save."""
        is_expired = not self.grace_period or self.seconds_since_signal > self.usable_seconds
        return self.is_requested and is_expired

    @property
    def seconds_since_signal(self) -> float:
        signaled_at = get_first_signal_time() or self._requested_at
        return time.monotonic() - signaled_at if signaled_at else 0.0

    def get_retry_limit(self) -> float:
        if not self.is_requested:
            return math.inf
        return _RETRY_FRACTION * self.grace_period[0] if self.grace_period else _RETRY_SECONDS

    def set_requested(self) -> None:
        """Record a preemption that the ranks have agreed on, or that must outlive the listener."""
        self._requested_at = self._requested_at or time.monotonic()

    def reset(self) -> None:
        """Clear the request, since a program may catch `Preempted` and continue."""
        if not is_listening():
            self._requested_at = None

    @contextmanager
    def listen(self, *, for_training: bool = True) -> Iterator[PreemptionListener]:
        listener = PreemptionListener(self.signals, for_training=for_training)
        self._session_count += for_training
        try:
            self.grace_period = self.grace_period or get_shortest_grace_period(listener.cloud)
            if for_training and self._has_pending_request:
                notify_listeners()
            yield listener
        finally:
            self._session_count -= for_training
            self._requested_at = self._requested_at or listener.signaled_at
            if is_preempted := for_training and self._requested_at is not None:
                self._has_pending_request = False
            listener.close()
            if is_preempted:
                listener.request_submitit_requeue(self.usable_seconds)

    @contextmanager
    def listen_while_flushing(self, *, may_raise: bool) -> Iterator[None]:
        """Wrap a wait for the backup, so that a signal shortens the wait and only then ends the process.

        A training loop that is already listening handles the signal itself.
        """
        if is_listening():
            yield
            return
        failure = None
        with self.listen(for_training=False) as listener:
            try:
                yield
            except CheckpointError as error:
                if not listener.has_fatal_signal:
                    raise
                _log.warning("%s", error)
                failure = error
        if listener.has_fatal_signal and may_raise:
            raise (PreemptedUnsaved if failure else Preempted) from failure
        listener.reraise_signals()

    def flush_at_exit(self, writer: RunWriter) -> None:
        """The exit handler of a program that never calls `close`. It must not keep the snapshot alive."""
        with self.listen_while_flushing(may_raise=False) if writer.has_backup else nullcontext():
            writer.wait_or_warn()
