"""Runs functions on the main thread, which alone may set signal handlers, for a loop on another thread.

The caller sends `WAKEUP_SIGNAL`, whose handler is permanent. A permanent handler for the preemption signals
themselves would keep SIGTERM from ending a process that hangs in native code outside any loop.
"""

import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

# No other code may use this signal. SIGURG, for example, is how a Go library preempts its goroutines.
if sys.platform == "linux":
    WAKEUP_SIGNAL = signal.SIGRTMIN + 11
else:
    WAKEUP_SIGNAL = signal.SIGEMT

_TIMEOUT_SECONDS, _RESEND_SECONDS = 2, 0.1
_pending_calls: deque[tuple[Callable[[], None], threading.Event]] = deque()
_handler_lock = threading.Lock()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def enable_main_thread_calls() -> None:
    """This has no effect on another thread, or if the program handles `WAKEUP_SIGNAL` itself."""
    if is_main_thread() and signal.getsignal(WAKEUP_SIGNAL) == signal.SIG_DFL:
        signal.signal(WAKEUP_SIGNAL, _run_pending_calls)


def call_on_main_thread(function: Callable[[], None]) -> bool:
    """Return whether `function` ran within the timeout. The main thread raises its exception."""
    if is_main_thread():
        function()
        return True
    finished, deadline = threading.Event(), time.monotonic() + _TIMEOUT_SECONDS
    if signal.getsignal(WAKEUP_SIGNAL) is _run_pending_calls:
        _pending_calls.append((function, finished))
    while signal.getsignal(WAKEUP_SIGNAL) is _run_pending_calls and time.monotonic() < deadline:
        # A signal that arrives just before the main thread blocks does not wake it, so this repeats.
        signal.pthread_kill(threading.main_thread().ident or 0, WAKEUP_SIGNAL)
        if finished.wait(_RESEND_SECONDS):
            return True
    return False


def _run_pending_calls(*_: object) -> None:
    if _handler_lock.locked():  # this call has interrupted an earlier one, which empties the queue
        return
    with _handler_lock:
        while _pending_calls:
            function, finished = _pending_calls.popleft()
            try:
                function()
            finally:
                finished.set()
