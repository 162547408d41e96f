"""What a launch reports about itself: its events and its start."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from cloudckpt._format.records import Checkpoint, Summary

_log = logging.getLogger("cloudckpt")
IMPORT_TIME = time.time()  # of the package, which approximates the start of the process
IMPORT_ENVIRONMENT = dict(os.environ)  # without the variables that the script sets, such as a random seed

type EventKind = Literal["started", "saved", "save_failed", "backed_up", "preempted"]


@dataclass(frozen=True, kw_only=True)
class Event:
    """The argument of `on_event`. docs/watching.md defines the attributes for each kind.

    Attributes:
        kind: "started", "saved", "save_failed", "backed_up" or "preempted".
        step: The step that the event refers to.
        checkpoint: The checkpoint that the event refers to, if there is one.
        seconds: The duration of the operation.
        stall_seconds: How long the operation blocked training.
    """

    kind: EventKind
    step: int
    checkpoint: Checkpoint | None = None
    seconds: float = 0.0
    stall_seconds: float = 0.0


class LaunchMonitor:
    """Records how a launch started, and queues events from any thread for dispatch on the training thread."""

    def __init__(self, on_event: Callable[[Event], object] | None) -> None:
        self.on_event = on_event
        self.started_at: float | None = None  # the Unix time of the first restore
        self.first_step: int | None = None
        self.restore_seconds = 0.0
        self.resumed_summary: Summary | None = None  # the source of the last restore of the whole state
        self._pending_events: deque[Event] = deque()
        self._is_dispatching = False

    def record_start(self, summary: Summary | None, step: int) -> None:
        """Call once the whole state is restored from `summary`, or is fresh. Only the first call emits."""
        self.resumed_summary = summary
        if self.first_step is None:
            self.first_step = step
            self.enqueue_event("started", step, summary, self.restore_seconds, self.restore_seconds)
        self.dispatch_events()

    def enqueue_event(
        self, kind: EventKind, step: int, summary: Summary | None = None, seconds: float = 0, stall: float = 0
    ) -> None:
        if self.on_event is not None:
            checkpoint = summary.to_checkpoint() if summary else None
            event = Event(kind=kind, step=step, checkpoint=checkpoint, seconds=seconds, stall_seconds=stall)
            self._pending_events.append(event)

    def dispatch_events(self) -> None:
        """An error in `on_event` is only logged, as it must not prevent the next save."""
        while self._pending_events and self.on_event is not None and not self._is_dispatching:
            event, self._is_dispatching = self._pending_events.popleft(), True
            try:
                self.on_event(event)
            except Exception:
                _log.warning("on_event failed on %r at step %d.", event.kind, event.step, exc_info=True)
            finally:
                self._is_dispatching = False
