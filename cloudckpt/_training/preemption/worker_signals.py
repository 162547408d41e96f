"""Keeps data loader workers alive through a preemption signal, so that the step can finish and be saved.

Schedulers signal the whole process group. A script may start its workers before it creates a Checkpointer,
and from any loader, so `import cloudckpt` hooks `multiprocessing`. Other processes start unchanged.

A worker starts with the signals blocked, and then replaces the block with a handler that does nothing. Its
subprocesses would inherit a block or SIG_IGN, but an executed program does not inherit a handler. Because the
worker ignores SIGTERM, a thread ends it when the parent calls `terminate` or exits.

This module does not import torch. It holds the uses of `multiprocessing`'s private names for workers.
"""

import inspect
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial, wraps
from multiprocessing import connection, forkserver, resource_tracker, util
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from cloudckpt._config.signals import parse_preemption_signals

type SignalSet = frozenset[int]

_TERMINATE_TIMEOUT_SECONDS = 5
_starting_worker_signals = ContextVar[SignalSet | None]("starting_worker_signals", default=None)
_signals_by_owner = weakref.WeakKeyDictionary[object, SignalSet]()


# In the parent


def register_signals(owner: object, signals: SignalSet) -> None:
    """While `owner` exists, new workers ignore `signals`. Without any owner, they ignore the default ones."""
    _signals_by_owner[owner] = signals
    _protect_resource_tracker(signals)


def _protect_resource_tracker(signals: SignalSet) -> None:
    """A loader's queues start the resource tracker, which must inherit `signals` as blocked to survive."""
    tracker_globals = vars(resource_tracker)
    tracker_globals["_IGNORED_SIGNALS"] = {*tracker_globals.get("_IGNORED_SIGNALS", ()), *signals}


def install_worker_hooks() -> None:
    """Protect each data loader worker that this process starts from now on."""
    start_process, connect_to_default_server = BaseProcess.start, forkserver.connect_to_new_process
    spawn_with_descriptors = util.spawnv_passfds

    @wraps(start_process)
    def start(process: Any) -> None:
        # A worker runs one of torchdata's loops, torch's, or a library's replacement for torch's.
        target = getattr(process, "_target", None)
        is_torchdata = (getattr(target, "__module__", None) or "").startswith("torchdata.")
        if is_torchdata or _find_init_function_index(target) is not None:
            _start_worker(process, start_process)
        else:
            start_process(process)

    def connect_to_new_process(descriptors: Any) -> tuple[int, int]:
        if (signals := _starting_worker_signals.get()) is not None:
            return _get_worker_fork_server(os.getpid(), signals).connect_to_new_process(descriptors)
        return connect_to_default_server(descriptors)

    def spawn_process(*args: Any) -> int:
        with _block_signals(signals) if (signals := _starting_worker_signals.get()) else nullcontext():
            return spawn_with_descriptors(*args)

    util.spawnv_passfds = spawn_process  # type: ignore[assignment]
    BaseProcess.start = start  # type: ignore[method-assign, assignment]
    forkserver.connect_to_new_process = connect_to_new_process  # type: ignore[assignment]
    _protect_resource_tracker(parse_preemption_signals(None))


def _find_init_function_index(target: Any) -> int | None:
    """Return the position of `init_fn` if `target` has the parameters of torch's worker loop.

    `inspect.signature` would evaluate the annotations of every process's target, which may fail.
    """
    function = target if inspect.isroutine(target) else getattr(target, "__call__", None)  # noqa: B004
    code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
    names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    return names.index("init_fn") if {"index_queue", "init_fn", "worker_id"} <= set(names) else None


@cache
def _get_worker_fork_server(parent_pid: int, signals: SignalSet) -> forkserver.ForkServer:
    """Return the fork server of this process's workers. A forked child has another `parent_pid`.

    The default server dies of a signal to the group, and torch's workers then exit. This one starts with
    `signals` blocked, which only workers may inherit.
    """
    server = forkserver.ForkServer()
    default_modules = vars(forkserver)["_forkserver"]._preload_modules
    server.set_forkserver_preload([*default_modules, "torch", __name__])
    return server


def _start_worker(process: Any, start_process: Callable[[Any], None]) -> None:
    signal_sets = list(_signals_by_owner.copy().values())
    signals = frozenset[int]().union(*(signal_sets or [parse_preemption_signals(None)]))
    parent_connection, worker_connection = multiprocessing.Pipe()
    process._target = partial(_run_worker, worker_connection, signals, process._target)
    # These two wait for the worker to read its arguments, so they block the signals only in `spawn_process`.
    is_spawned = (process._start_method or multiprocessing.get_start_method()) in ("spawn", "forkserver")
    token = _starting_worker_signals.set(signals)
    try:
        with nullcontext() if is_spawned else _block_signals(signals):
            start_process(process)
    finally:
        _starting_worker_signals.reset(token)
    popen: Any = weakref.proxy(process._popen)  # a reference cycle would keep its file descriptors open

    def terminate(_keep_open: object = worker_connection) -> None:  # so that the write cannot raise EPIPE
        parent_connection.send_bytes(b"")
        # A worker cannot react while it imports the script, or while native code holds its GIL.
        is_importing = is_spawned and not parent_connection.poll()
        if is_importing or popen.wait(_TERMINATE_TIMEOUT_SECONDS) is None:
            popen.kill()

    popen.terminate = terminate  # both `Process.terminate` and multiprocessing's exit handler call this


@contextmanager
def _block_signals(signals: SignalSet) -> Iterator[None]:
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


# In the worker


def _run_worker(
    worker_connection: Any, signals: SignalSet, target: Callable[..., None], /, *args: Any, **kwargs: Any
) -> None:
    _starting_worker_signals.set(None)  # a fork inherits the parent's value
    threading.Thread(
        target=_exit_with_parent, args=(worker_connection,), name="cloudckpt-worker-exit", daemon=True
    ).start()
    worker_connection.send_bytes(b"")
    if (index := _find_init_function_index(target)) is not None and index < len(args):
        # torch installs its own SIGTERM handler just before it calls `init_fn`.
        args = (*args[:index], partial(_initialize_worker, signals, args[index]), *args[index + 1 :])
    else:
        _ignore_signals(signals)
    target(*args, **kwargs)


def _exit_with_parent(worker_connection: Any) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    connection.wait([worker_connection, parent.sentinel])
    os._exit(0)  # torch reports any other status as a crash


def _initialize_worker(
    signals: SignalSet, init_function: Callable[[int], None] | None, worker_id: int
) -> None:
    _ignore_signals(signals)
    if init_function is not None:
        init_function(worker_id)
        _install_handlers(signals)  # `init_function` may have replaced them


def _ignore_signals(signals: SignalSet) -> None:
    """Make this worker, but not its subprocesses, ignore the preemption signals."""
    signal.set_wakeup_fd(-1)  # inherited by a fork, it would report this worker's signals to the parent
    _install_handlers(signals)
    _restore_defaults_in_forks(signals)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)


def _discard_signal(signal_number: int, frame: FrameType | None) -> None:
    pass


def _install_handlers(signals: SignalSet) -> None:
    for signal_number in signals:
        signal.signal(signal_number, _discard_signal)
        signal.siginterrupt(signal_number, False)  # a dataset's C code may not retry an interrupted read


def _restore_defaults_in_forks(signals: SignalSet) -> None:
    """A fork does inherit handlers. Signals are blocked until they are reset, so an early one is not lost."""
    forking_thread = threading.local()

    def block_signals() -> None:
        forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def restore_mask() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking_thread.mask)

    def reset_handlers() -> None:
        for signal_number in signals:
            if signal.getsignal(signal_number) is _discard_signal:
                signal.signal(signal_number, signal.SIG_DFL)
        restore_mask()

    os.register_at_fork(before=block_signals, after_in_parent=restore_mask, after_in_child=reset_handlers)
