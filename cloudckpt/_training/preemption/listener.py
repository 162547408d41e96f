"""Receives preemption signals from the operating system and from the cloud's metadata service."""

import _thread
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import Any

from cloudckpt._config.signals import get_submitit_signal
from cloudckpt._device import torch_compat
from cloudckpt._errors import ConfigError, Preempted
from cloudckpt._training.preemption.main_thread import call_on_main_thread, is_main_thread
from cloudckpt._training.preemption.platforms import MetadataClient, detect_cloud

_log = logging.getLogger("cloudckpt")
_POLL_SECONDS = 0.1
# Slurm signals a job's processes one by one, so a worker may die before this process gets its signal.
_SIGNAL_WAIT_SECONDS = 1
_RECHECK_SECONDS = 1
# Slurm starts a grace period with several signals within this time, and ends it with another SIGTERM.
_SIGNAL_BURST_SECONDS = 10
_active_listeners: list["PreemptionListener"] = []  # a signal reaches them all, whichever thread made them
_latest_training_listener: list["PreemptionListener"] = []  # kept even after it is closed


def is_listening() -> bool:
    return bool(_active_listeners)


def _is_process_preempted() -> bool:
    return any(listener.is_preempted for listener in _active_listeners + _latest_training_listener)


def get_first_signal_time() -> float | None:
    """Return the monotonic time of the first preemption signal that an active listener has received."""
    times = (listener.signaled_at for listener in _active_listeners if listener.signaled_at is not None)
    return min(times, default=None)


def notify_listeners() -> None:
    """Record a preemption signal. This takes no lock, so any thread or signal handler may call it."""
    for listener in tuple(_active_listeners):
        listener.signaled_at = listener.signaled_at or time.monotonic()


def _raise_signal(signal_number: int) -> None:
    """Linux drops a signal for process 1 that has no handler, so that process must end itself."""
    if os.getpid() == 1 and signal.getsignal(signal_number) == signal.SIG_DFL:
        os._exit(128 + signal_number)
    signal.raise_signal(signal_number)


@cache
def _warn_about_pid_1() -> None:
    _log.warning(
        "This is process 1 of its container, so a SIGTERM that comes before training starts is lost. Set "
        "`shareProcessNamespace: true` in the pod, or use `docker run --init` or an init such as tini."
    )


class PreemptionListener:
    """Listens for `signals` and polls the cloud until `close`. A preemption signal only sets a flag.

    A listener that is not `for_training` only covers a short wait. It installs no worker guard, and installs
    its handlers only if it is made on the main thread.
    """

    def __init__(self, signals: frozenset[int], *, for_training: bool) -> None:
        self.cloud = detect_cloud()
        self.signaled_at: float | None = get_first_signal_time()
        self.is_at_risk = False  # triggers a save, but not an exit
        self._pid = os.getpid()
        self._previous_handlers: dict[int, Any] = {}
        self._received_signals: list[int] = []
        self._submitit_error: BaseException | None = None  # deferred until the loop has saved
        self._closed = threading.Event()
        self._is_on_main_thread = is_main_thread()
        _active_listeners.append(self)
        if for_training:
            _latest_training_listener[:] = [self]
        if for_training or self._is_on_main_thread:
            is_installed = call_on_main_thread(partial(self._install_handlers, signals, for_training))
            if signals and not (is_installed or any(other._previous_handlers for other in _active_listeners)):
                _log.warning(
                    "Python delivers signals to the main thread only, which has not installed this loop's "
                    "handlers, so SIGTERM may end this job unsaved. Import cloudckpt on the main thread, and "
                    "do not block that thread in native code."
                )
        if self.cloud:
            with suppress(RuntimeError):  # the interpreter is exiting
                poll = partial(self._poll_metadata, self.cloud)
                threading.Thread(target=poll, name="cloudckpt-watch", daemon=True).start()

    def _install_handlers(self, signals: frozenset[int], for_training: bool) -> None:
        if self._closed.is_set():  # the main thread was blocked for the whole loop
            return
        if for_training:
            _dead_worker_guard.install()
            if self._pid == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                _warn_about_pid_1()
        for signal_number in signals:
            # None means a handler that was not set from Python, and cannot be restored.
            self._previous_handlers[signal_number] = signal.getsignal(signal_number) or signal.SIG_DFL
            signal.signal(signal_number, self._handle_signal)

    @property
    def is_preempted(self) -> bool:
        return self.signaled_at is not None

    def close(self) -> None:
        """Restore the previous handlers and call them. If called earlier, one might exit during a save."""
        if self._closed.is_set():
            return
        self._closed.set()
        _active_listeners.remove(self)
        # Otherwise the handlers stay, and forward each signal.
        if self._previous_handlers and (is_main_thread() or not self._is_on_main_thread):
            call_on_main_thread(self._restore_handlers)

    def _restore_handlers(self) -> None:
        for signal_number, previous_handler in self._previous_handlers.items():
            if signal.getsignal(signal_number) == self._handle_signal:
                signal.signal(signal_number, previous_handler)
        for signal_number in self._received_signals:
            if callable(self._previous_handlers[signal_number]):
                self._previous_handlers[signal_number](signal_number, None)
        # `Preempted` ends only the loop's thread, and the program must not continue as if it had finished.
        if self.has_fatal_signal and not self._is_on_main_thread:
            if not threading.main_thread().is_alive():  # it only waits for other threads, and cannot raise
                self.reraise_signals()
            raise Preempted

    def request_submitit_requeue(self, wait_seconds: float) -> None:
        """Call after a preempted loop's `close`. submitit's handler requeues the job, and exits, on rank 0.

        After SIGTERM, only submitit's own signal distinguishes a preemption from `scancel`, so this waits for
        it. The other ranks wait too, since Slurm may kill rank 0 when one of them exits.
        """
        if self._submitit_error:
            raise self._submitit_error
        signal_number = get_submitit_signal()
        if not (signal_number and callable(handler := signal.getsignal(signal_number))):
            return
        if signal_number not in self._received_signals:
            if self.signaled_at and signal.SIGTERM in self._received_signals:
                wait_seconds -= time.monotonic() - self.signaled_at  # the script's cleanup precedes SIGKILL
            else:
                call_on_main_thread(partial(handler, signal_number, None))
        if not is_listening():  # otherwise `handler` is an outer listener's, which forwards the signal later
            time.sleep(max(0, wait_seconds))

    def _requeue_before_kill(self) -> None:
        """Call submitit's handler now, since the step or the save may not end before SIGKILL."""
        number = get_submitit_signal()
        if number and number in self._received_signals and callable(self._previous_handlers[number]):
            self._received_signals.remove(number)
            try:
                self._previous_handlers[number](number, None)
            except (SystemExit, Exception) as error:
                self._submitit_error = error

    @property
    def has_fatal_signal(self) -> bool:
        """Whether a received signal would have terminated the process without this listener."""
        return any(self._previous_handlers[number] == signal.SIG_DFL for number in self._received_signals)

    def reraise_signals(self) -> None:
        """Redeliver each received signal that had no handler. Use it after `close`, if nothing can raise."""
        for signal_number in self._received_signals:
            if self._previous_handlers[signal_number] == signal.SIG_DFL:
                _raise_signal(signal_number)

    def reraise_when_idle(self, is_in_use: Callable[[], bool], seconds: float) -> None:
        """Until `is_in_use` returns True, redeliver a signal to its previous handler after `seconds`."""

        def poll_until_idle() -> None:
            while not self._closed.wait(_POLL_SECONDS) and not is_in_use():
                signaled_at = self.signaled_at if self._received_signals else None
                if signaled_at and time.monotonic() - signaled_at > seconds:
                    self.close()
                    if self._is_on_main_thread:  # otherwise `close` has delivered the signal
                        os.kill(self._pid, self._received_signals[0])

        # This is called from a finalizer, where the interrupted code may hold the locks of threading.Thread.
        if not sys.is_finalizing():
            with suppress(RuntimeError):
                _thread.start_new_thread(poll_until_idle, ())

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        previous_handler = self._previous_handlers[signal_number]
        is_forked = os.getpid() != self._pid
        if is_forked and signal_number != signal.SIGTERM:
            pass  # meant for its parent
        elif is_forked or self._closed.is_set():  # a forked child must still die on SIGTERM
            if callable(previous_handler):
                previous_handler(signal_number, frame)
            elif previous_handler == signal.SIG_DFL:
                signal.signal(signal_number, previous_handler)
                _raise_signal(signal_number)
        else:
            if signal_number not in self._received_signals:
                self._received_signals.append(signal_number)
            self.signaled_at = self.signaled_at or time.monotonic()  # even if `close` is in progress
            notify_listeners()
            is_late = time.monotonic() - self.signaled_at > _SIGNAL_BURST_SECONDS
            if is_late and signal_number == signal.SIGTERM:
                self._requeue_before_kill()

    def _poll_metadata(self, cloud: MetadataClient) -> None:
        has_reported_risk = False
        logged_errors: set[str] = set()  # a transient error must not hide a later, permanent one
        while not self._closed.is_set():
            try:
                if cloud.is_preempted():
                    self.signaled_at = self.signaled_at or time.monotonic()
                    return
                if not has_reported_risk and cloud.is_at_risk():
                    self.is_at_risk = has_reported_risk = True
            except OSError as error:
                if str(error) not in logged_errors:
                    logged_errors.add(str(error))
                    _log.warning("Cannot ask %s for preemption signals, still trying: %s", cloud.name, error)
            self._closed.wait(cloud.poll_seconds)


class _DeadWorkerGuard:
    """A SIGCHLD handler that defers torch's error about dead workers during a preemption.

    A worker still dies if it gets SIGKILL, or if it was started before `import cloudckpt`. torch then raises
    from its own SIGCHLD handler, wherever the main thread is: in a step's arithmetic, or in the last save.
    This handler raises that error only inside the loader that lost the worker, which might otherwise wait
    forever on a lock or a message that the worker left behind.

    It stays installed after a loop, since workers may take longer to die than the last save takes.
    """

    _previous_handler: Any = None
    _deferred_error: str | None = None

    def install(self) -> None:
        if self._previous_handler is None:
            try:
                # Otherwise the first DataLoader would put torch's handler in front of this one.
                torch_compat.install_sigchld_handler()
            except ConfigError as error:  # the rest of preemption handling works without this guard
                _log.warning("%s", error)
                return
            self._previous_handler = signal.getsignal(signal.SIGCHLD)
            if callable(self._previous_handler):
                signal.signal(signal.SIGCHLD, self._handle_sigchld)

    def _handle_sigchld(self, signal_number: int, frame: FrameType | None) -> None:
        try:
            self._previous_handler(signal_number, frame)
        except RuntimeError as error:
            deadline = time.monotonic() + _SIGNAL_WAIT_SECONDS
            while not _is_process_preempted():
                if not is_listening() or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
            is_first, self._deferred_error = self._deferred_error is None, str(error)
            if is_first:
                # threading.Thread could deadlock here, since the interrupted code may hold its locks.
                _thread.start_new_thread(self._repeat_sigchld, ())
        if self._deferred_error and torch_compat.is_waiting_for_dead_worker(frame):
            raise RuntimeError(self._deferred_error)

    def _repeat_sigchld(self) -> None:
        """Keep running the handler, since the main thread may enter the broken loader at any later time."""
        while _is_process_preempted():
            time.sleep(_RECHECK_SECONDS)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGCHLD)
        self._deferred_error = None


_dead_worker_guard = _DeadWorkerGuard()
