"""The clock, random ids and threads, with the background tasks and parallel calls that run on them."""

import _thread
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from operator import length_hint
from typing import Protocol

from cloudckpt.stores._retry import POLL_SECONDS


class Runtime:
    """The protocol's sources of nondeterminism: time, ids and threads. The simulation replaces them."""

    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def generate_id(self) -> str:
        return secrets.token_hex(8)  # never the global generator, which the job seeds and restores

    def start_thread(self, name: str, callback: Callable[[], None]) -> bool:
        """Return False if no thread can be started, as when the interpreter is exiting."""
        return _try_start_thread(callback, name) is not None

    def create_condition(self) -> threading.Condition:
        return threading.Condition()


class PreemptionStatus(Protocol):
    """Reports whether a preemption signal has arrived. It is thread-safe, and may be polled."""

    @property
    def is_requested(self) -> bool: ...

    def get_retry_limit(self) -> float:
        """Return the seconds for which to retry a failing store. Infinite until a preemption signal."""


WAIT_POLL_SECONDS = 0.5  # how often a caller that waits for a task checks for a preemption signal


class BackgroundTask:
    """Runs `callback` on a thread after each `request_run`. Requests during a run share one more run."""

    def __init__(self, runtime: Runtime, name: str, callback: Callable[[], None]) -> None:
        self._runtime, self._name, self._callback = runtime, name, callback
        self._condition = runtime.create_condition()
        self._requested = self._running = self._sleep_interrupted = False
        self._error: Exception | None = None
        self.runs_inline = False  # no thread could be started, so `callback` blocks the requester

    def request_run(self) -> None:
        with self._condition:
            self._requested = True
            if self._running:
                return
            self._running = True
        self.runs_inline = False
        if not self._runtime.start_thread(self._name, self._run_pending):
            self.runs_inline = True
            try:
                self._run_pending()
            except BaseException:  # Ctrl-C reaches only this thread, and `wait` would never end after it
                self._running = False
                raise

    def sleep(self, seconds: float) -> bool:
        """Sleep between two attempts of `callback`. Return True if `interrupt_sleep` ended the sleep."""
        with self._condition:
            interrupted = self._condition.wait_for(lambda: self._sleep_interrupted, seconds)
            self._sleep_interrupted = False
        return interrupted

    def interrupt_sleep(self) -> None:
        with self._condition:
            self._sleep_interrupted = True
            self._condition.notify_all()

    def wait(self, timeout: float) -> bool:
        """Return whether the task is idle within `timeout`. Re-raise an exception of `callback`."""
        with self._condition:
            done = self._condition.wait_for(lambda: not self._running, timeout)
            error, self._error = self._error, None
        if error:
            raise error
        return done

    def _run_pending(self) -> None:
        while True:
            with self._condition:
                self._running, self._requested = self._requested, False
                if not self._running:
                    self._condition.notify_all()
                    return
            try:
                self._callback()
            except Exception as error:
                self._error = error


def parallel_map[Item, Result](
    call: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """Map `call` over `items`, starting them in order. The first failure stops the work and is raised.

    No call is still running when this returns or raises, so none can access a tensor later. That also holds
    when a signal handler raises. Only a second Ctrl-C abandons the wait.

    ThreadPoolExecutor rejects work once the main thread has ended, which is when the last save runs.
    """
    worker_count = min(thread_count, len(items)) - 1
    if worker_count < 1:
        return [call(item) for item in items]
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    pending = iter(range(1, len(items)))  # needs no lock, which an interrupt could leave held
    workers_running = threading.RLock()

    def next_index() -> int | None:
        return None if errors else next(pending, None)

    def run_calls(index: int | None) -> None:
        while index is not None:
            results[index] = call(items[index])
            index = next_index()

    def run_worker() -> None:
        try:
            run_calls(next_index())
        except BaseException as error:
            errors.append(error)

    def run_first_worker() -> None:
        # The first worker starts and joins the others, since no signal handler runs on its thread. Before
        # Python 3.13, an interrupted join marks a thread as ended while it still runs.
        if not workers_running.acquire(blocking=False):
            return  # the caller has done all the work, or has failed
        try:
            others: list[threading.Thread] = []
            for _ in range(worker_count - 1):
                if errors or not length_hint(pending) or not (other := _try_start_thread(run_worker)):
                    break
                others.append(other)
            run_worker()
            for other in others:
                other.join()
        finally:
            workers_running.release()

    def wait_for_workers() -> None:
        while not workers_running.acquire(timeout=POLL_SECONDS):
            pass

    try:
        try:
            _start_thread_uninterruptibly(run_first_worker)
            run_calls(0)  # the first item stays on the caller's thread, where Ctrl-C can reach it
        except BaseException as error:
            errors.insert(0, error)  # first, since it may have come from a signal handler
        wait_for_workers()
    except BaseException as interrupt:
        _wait_through_interrupts(wait_for_workers, interrupt, errors)
    if errors:
        raise next((error for error in errors if not isinstance(error, Exception)), errors[0])
    return [results[index] for index in range(len(items))]


def _try_start_thread(callback: Callable[[], None], name: str = "transfer") -> threading.Thread | None:
    """Return None if the interpreter is exiting or is out of threads. Existing threads then do the work."""
    thread = threading.Thread(target=callback, name=f"cloudckpt-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def _start_thread_uninterruptibly(run_calls: Callable[[], None]) -> None:
    """Start the thread from a raw thread, created by one C call: an interrupt can break `Thread.start`."""
    try:
        _thread.start_new_thread(_try_start_thread, (run_calls,))
    except RuntimeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise  # it has a frame below this one, so a signal handler raised it


def _wait_through_interrupts(
    wait: Callable[[], None], interrupt: BaseException, errors: list[BaseException]
) -> None:
    """Call `wait` until it returns, and insert each exception that interrupts it at the front of `errors`."""
    while True:
        if isinstance(interrupt, KeyboardInterrupt) and any(isinstance(e, KeyboardInterrupt) for e in errors):
            raise interrupt  # the second Ctrl-C
        try:
            errors.insert(0, interrupt)
            return wait()
        except BaseException as another:
            interrupt = another
