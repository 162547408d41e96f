"""After an interrupt, no thread of a restore writes into the tensors, and no work is left stuck."""

import _thread
import itertools
import signal
import sys
import threading

import pytest
import torch

from cloudckpt import Checkpointer, Tuning
from cloudckpt._repository.maintenance.garbage_collection import GarbageCollector
from cloudckpt._repository.runtime import Runtime
from cloudckpt._repository.transfer import download
from tests.run.states import job, listed, state_at
from tests.training.jobs import wait_until

THREADS = 3
ERRORS = [KeyboardInterrupt, SystemExit, RuntimeError]  # torch's SIGCHLD handler raises the last
MAIN = threading.main_thread()


@pytest.fixture
def restore(tmp_path, monkeypatch):
    """Restores a checkpoint that is read in one range for each thread."""
    monkeypatch.setattr(download, "_MIN_RANGE_BYTES", 1)
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {index: torch.full((100_000,), index + 1.0) for index in range(THREADS)})
    state = {index: torch.zeros(100_000) for index in range(THREADS)}
    return lambda: Checkpointer(tmp_path, tuning=Tuning(concurrency=THREADS)).restore(state)


class Writers:
    """Holds each helper thread just before it writes into a tensor, until `go` is set."""

    def __init__(self, monkeypatch):
        self.held, self.go, self.on_main = [], threading.Event(), bool
        self._deliver = download._read_into_destinations
        monkeypatch.setattr(download, "_read_into_destinations", self._hold)

    def _hold(self, *arguments):
        if threading.current_thread() is MAIN:
            self.on_main()
            return self._deliver(*arguments)
        self.held.append(threading.current_thread())
        try:
            self.go.wait()
            return self._deliver(*arguments)
        finally:
            self.held.remove(threading.current_thread())


@pytest.fixture
def writers(monkeypatch):
    writers = Writers(monkeypatch)
    yield writers
    writers.go.set()


@pytest.fixture
def raise_on_signal():
    """Sets what the handler of SIGUSR2 raises, in turn. Returns the list of those not raised yet."""
    left = []

    def handler(number, frame):
        if left:
            raise left.pop(0)

    earlier = signal.signal(signal.SIGUSR2, handler)
    yield left
    signal.signal(signal.SIGUSR2, earlier)


def wait_until_main_waits(or_else):
    """Until the main thread waits for the helpers. A restore that does not wait ends instead."""
    wait_until(lambda: or_else() or sys._current_frames()[MAIN.ident].f_code.co_name == "wait_for_workers")


def interrupt_the_wait(restore, writers, errors, left, release=True):
    """Returns what restore raised, and how many threads were still about to write at that moment."""
    began, ended = threading.Event(), threading.Event()
    writers.on_main = lambda: (wait_until(lambda: len(writers.held) == THREADS - 1), began.set())

    def interrupt():
        began.wait()
        for error in errors:
            wait_until_main_waits(ended.is_set)
            if not ended.is_set():
                left.append(error)
                wait_until(lambda: signal.pthread_kill(MAIN.ident, signal.SIGUSR2) or not left)
        wait_until_main_waits(ended.is_set)
        if release and not ended.is_set():
            writers.go.set()

    thread = threading.Thread(target=interrupt)
    thread.start()
    try:
        restore()
    except BaseException as error:
        return error, len(writers.held)
    finally:
        ended.set()
        thread.join()
    pytest.fail("The interrupt was swallowed.")


@pytest.mark.parametrize("kind", ERRORS)
def test_a_signal_while_waiting_for_the_other_threads(restore, writers, raise_on_signal, kind):
    error = kind()
    assert interrupt_the_wait(restore, writers, [error], raise_on_signal) == (error, 0)


def test_a_handlers_error_as_a_thread_starts_is_not_taken_for_a_lack_of_threads(restore):
    def raise_after_the_start(frame, event, function):
        if event == "c_return" and function is _thread.start_new_thread:
            raise RuntimeError("from a signal handler")

    sys.setprofile(raise_after_the_start)
    try:
        with pytest.raises(RuntimeError, match="from a signal handler"):
            restore()
    finally:
        sys.setprofile(None)


def test_later_signals_neither_end_the_wait_nor_hide_ctrl_c(restore, writers, raise_on_signal):
    errors = [RuntimeError(), KeyboardInterrupt(), RuntimeError()]
    assert interrupt_the_wait(restore, writers, errors, raise_on_signal) == (errors[1], 0)


def test_a_second_ctrl_c_gives_up_waiting(restore, writers, raise_on_signal):
    errors = [KeyboardInterrupt(), KeyboardInterrupt()]
    assert interrupt_the_wait(restore, writers, errors, raise_on_signal, release=False) == (errors[1], 2)


@pytest.mark.parametrize("kind", ERRORS)
def test_an_interrupt_at_each_line_that_starts_or_awaits_the_threads(restore, writers, kind):
    def run(target):
        """Whether the restore had as many lines as `target`."""
        error, lines, ended = kind(), itertools.count(), threading.Event()

        def trace_calls(frame, event, argument):
            if (
                frame.f_code.co_name != "parallel_map"
                or frame.f_back.f_code is not download.download_chunks.__code__
            ):
                return None
            sys.settrace(lambda inner, *_: trace_lines if inner.f_globals is frame.f_globals else None)
            return trace_lines

        def trace_lines(frame, event, argument):
            if event == "line" and next(lines) == target:
                raise error
            return trace_lines

        def release():
            wait_until_main_waits(ended.is_set)
            writers.go.set()

        writers.go.clear()
        writers.on_main = lambda: wait_until(lambda: len(writers.held) == THREADS - 1)
        thread, earlier = threading.Thread(target=release), sys.gettrace()
        thread.start()
        sys.settrace(trace_calls)
        try:
            restore()
        except kind as raised:
            assert (raised, writers.held) == (error, [])
            return True
        finally:
            sys.settrace(earlier)
            ended.set()
            thread.join()
        assert next(lines) <= target, "The interrupt was swallowed."
        return False

    assert sum(itertools.takewhile(bool, map(run, itertools.count()))) > 10


def test_pruning_without_a_thread_goes_on_after_ctrl_c(local, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(Runtime, "start_thread", lambda *arguments: False)
    ckpt = job(local, keep_last=1)
    ckpt.save(1, state_at(1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GarbageCollector, "plan_deletions", interrupt)
        ckpt.save(2, state_at(2))
    ckpt.save(3, state_at(3))
    assert listed(local) == [3]
    ckpt.close()
