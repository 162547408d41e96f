"""Scripts for `Launch` that watch loader workers, and what those workers must be able to import."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

import cloudckpt
from tests.training.jobs import wait_until

# Each child signals itself. It ends with status 0 only if the signal is blocked, ignored or handled.


def _popen(number):
    return subprocess.Popen(["sh", "-c", f"kill -{number} $$; exit 0"]).wait()


def _system(number):
    return os.waitstatus_to_exitcode(os.system(f"kill -{number} $$; exit 0"))


def _process(method):
    def run(number):
        multiprocessing.current_process().daemon = False  # a daemon may not have children
        child = multiprocessing.get_context(method).Process(target=signal.raise_signal, args=(number,))
        child.start()
        child.join()
        return child.exitcode

    return run


def _fork_and_signal_at_once(number):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.read(reader, 1)
        os._exit(0)
    os.kill(child, number)
    os.write(writer, b"!")
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


CHILDREN = {
    "Popen": _popen,
    "system": _system,
    "fork": _process("fork"),
    "spawn": _process("spawn"),
    "fork, signalled at once": _fork_and_signal_at_once,
}


class StartsChildren(Dataset):
    """Its one sample is the exit status of each kind of child, and of one that `init` started."""

    def init(self, worker):
        self.from_init = _popen(signal.SIGTERM.value)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        statuses = {"worker_init_fn": self.from_init}
        for name, child in CHILDREN.items():
            statuses[name] = child(signal.SIGTERM.value)
        for number in (signal.SIGTERM, signal.SIGUSR1):  # forking has not cost the worker its protection
            signal.raise_signal(number)
        return statuses


def start_children_in_a_worker(tell, uri, method):
    sys.modules["__main__"].__spec__ = sys.modules["__main__"].__file__ = None  # for spawn to import nothing
    dataset = StartsChildren()
    loader = DataLoader(
        dataset, None, num_workers=1, multiprocessing_context=method, worker_init_fn=dataset.init
    )
    for _ in cloudckpt.Checkpointer(uri).loop({}, 1):
        tell(("statuses", next(cloudckpt.Batches(loader))))


def start_a_child_in_the_sampler(tell):
    class Sampler:
        def __iter__(self):
            tell(("status", _popen(signal.SIGTERM.value)))
            return iter(range(9))

    next(cloudckpt.Batches(DataLoader(range(9), sampler=Sampler(), num_workers=1)))


class SignalledOnArrival(list):
    """A dataset that signals the spawned worker which unpickles it."""

    def __reduce__(self):
        return _signal_and_return, (list(self),)


def _signal_and_return(value=None):
    os.kill(os.getpid(), signal.SIGTERM)
    os.kill(os.getpid(), signal.SIGUSR1)
    return value


def _restore_default_handlers(worker):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def signal_a_starting_worker(tell, method):
    os.register_at_fork(after_in_child=_signal_and_return)
    loader = DataLoader(
        SignalledOnArrival(range(3)),
        None,
        num_workers=1,
        multiprocessing_context=method,
        worker_init_fn=_restore_default_handlers,
        collate_fn=_signal_and_return,
    )
    batches = cloudckpt.Batches(loader)
    tell(("batches", [next(batches) for _ in range(3)]))


def _hang_after_the_first(index):
    if index:
        threading.Event().wait()
    return index


def _hold_the_gil_after_the_first(index):
    if index:
        time.sleep(0.5)  # for the queue's thread to send the first batch
        os.write(int(os.environ["STUCK_DESCRIPTOR"]), b"!")
        ctypes.PyDLL(None).sleep(600)
    return index


def terminate_a_worker_that_holds_the_gil(tell):
    reader, writer = os.pipe()
    os.environ["STUCK_DESCRIPTOR"] = str(writer)
    batches = iter(DataLoader(range(9), None, num_workers=1, collate_fn=_hold_the_gil_after_the_first))
    next(batches)
    (worker,) = multiprocessing.active_children()
    os.read(reader, 1)
    wait_until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_SLEEPING)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise for the killed worker
    worker.terminate()
    worker.join()
    tell(("status", worker.exitcode))


def end_a_stuck_worker(tell, how, method):
    multiprocessing.set_start_method(method, force=True)
    batches = cloudckpt.Batches(DataLoader(range(9), None, num_workers=1, collate_fn=_hang_after_the_first))
    next(batches)
    (worker,) = multiprocessing.active_children()
    tell(("worker", worker.pid))
    if how == "terminate":
        worker.terminate()
        worker.join()
        tell(("status", worker.exitcode))
    elif how == "parent killed":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        sys.batches = batches  # so that it is still in use when the process exits


class SlowToUnpickle(list):
    def __reduce__(self):
        return time.sleep, (600,)


def terminate_a_starting_worker(tell):
    _batches = iter(DataLoader(SlowToUnpickle([0]), num_workers=1, multiprocessing_context="forkserver"))
    (worker,) = multiprocessing.active_children()
    worker._popen.wait = None  # it must not wait for a worker that cannot react yet
    worker.terminate()
    del worker._popen.wait
    worker.join()
    tell(("status", worker.exitcode))


def start_a_worker_that_never_reads_its_dataset(tell):
    dataset = [SlowToUnpickle(), "x" * 1_000_000]  # the second item fills the pipe
    tell("starting")
    iter(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))


def _get_parent_pid(_):
    return os.getppid()


def read_epochs_from_a_fork_server(tell):
    """Tells the parent of each epoch's worker, and how another child of a fork server takes SIGTERM."""
    multiprocessing.set_start_method("forkserver", force=True)
    batches = cloudckpt.Batches(DataLoader([0], num_workers=1, collate_fn=_get_parent_pid))
    tell(("parents", {next(batches) for _ in range(3)} - {os.getpid()}))
    tell(("status", _process("forkserver")(signal.SIGTERM)))


def count_descriptors_after_each_epoch(tell):
    gc.disable()
    loader = DataLoader([0], num_workers=2)
    for _ in range(12):
        list(loader)
        tell(("descriptors", psutil.Process().num_fds()))


def _create_loader(kind):
    """It has 12 batches. Those of a DataLoader are text, and too large for a pipe's buffer."""
    rows = [str(index % 10) * 200_000 for index in range(12)]
    if kind == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(rows, num_workers=1)
    if kind == "nodes":
        from torchdata.nodes import IterableWrapper, Loader, ParallelMapper

        return Loader(ParallelMapper(IterableWrapper(rows), list, 1, method="process", max_concurrent=1))
    if kind == "file_system":
        torch.multiprocessing.set_sharing_strategy("file_system")
        return DataLoader(torch.ones(12, 8), num_workers=1)
    return DataLoader(rows, num_workers=1, persistent_workers=kind == "persistent")


def _signal_own_group(signal_number):
    """From another process, because torch's workers treat a signal from their parent differently."""
    code = f"import os; os.killpg({os.getpid()}, {int(signal_number)})"
    subprocess.run([sys.executable, "-c", code], start_new_session=True, check=True)


def signal_the_group_in_a_step(tell, uri, method, signal_number, kind):
    """The loader starts before the Checkpointer exists. After the signal it is read out, and read again."""
    multiprocessing.set_start_method(method, force=True)
    warnings.filterwarnings("error", "resource_tracker")
    loader = _create_loader(kind)
    batches = iter(loader)
    state = {"batch_count": 0}
    for _ in cloudckpt.Checkpointer(uri).loop(state, 9):
        next(batches)
        _signal_own_group(signal_number)
        tell(("family", [child.pid for child in psutil.Process().children(recursive=True)]))
        state["batch_count"] = 1
        while next(batches, None) is not None:
            state["batch_count"] += 1
        state["batch_count"] += len(list(loader))


def signal_the_group_with_a_configured_signal(tell, uri, method):
    multiprocessing.set_start_method(method, force=True)
    warnings.filterwarnings("error", "resource_tracker")
    state = {"batch_count": 0}
    for _ in cloudckpt.Checkpointer(uri, preemption_signals=["SIGHUP"]).loop(state, 9):
        batches = iter(_create_loader("plain"))
        next(batches)
        _signal_own_group(signal.SIGHUP)
        state["batch_count"] = 1 + len(list(batches)) + len(list(_create_loader("plain")))


def _is_sigusr1_handled(_):
    return callable(signal.getsignal(signal.SIGUSR1))


def inspect_workers_of_checkpointers(tell, uri):
    loader, checkpointers = DataLoader([0], num_workers=1, collate_fn=_is_sigusr1_handled), []
    for signals in ([], ["SIGUSR1"], []):
        checkpointers.append(cloudckpt.Checkpointer(uri, preemption_signals=signals))
        tell(("is_handled", *loader))


def signal_the_group_during_validation(tell, uri, method):
    multiprocessing.set_start_method(method, force=True)
    state = {"batch_count": 0}
    checkpointer = cloudckpt.Checkpointer(uri, best_metric="loss")
    for _, batches in checkpointer.epochs(state, DataLoader(range(3)), 9):
        list(batches)
        for _ in _create_loader("plain"):
            state["batch_count"] += 1
            if state["batch_count"] == 2:
                _signal_own_group(signal.SIGTERM)
        checkpointer.report(loss=0.5)


# The garbage collector


def collector_runs():
    """Whether making many objects sets off a collection."""
    runs = []
    gc.callbacks.append(lambda *event: runs.append(event))
    _kept = [[] for _ in range(20_000)]
    gc.callbacks.pop()
    return bool(runs)


class Calls:
    """A value that calls `action` whenever it is saved or restored."""

    def __init__(self, action):
        self.action = action

    def state_dict(self):
        self.action()
        return {}

    def load_state_dict(self, state):
        self.action()


def save_or_restore(uri, call, action):
    with cloudckpt.Checkpointer(uri) as ckpt:
        ckpt.save(1, {"value": Calls(bool)})
        state = {"value": Calls(action)}
        ckpt.save(2, state) if call == "save" else ckpt.restore(state)


@contextlib.contextmanager
def held_on_a_thread(uri, call):
    """Another thread is in the middle of a save or restore until the block ends."""
    inside, go = threading.Event(), threading.Event()
    thread = threading.Thread(target=save_or_restore, args=(uri, call, lambda: (inside.set(), go.wait())))
    thread.start()
    try:
        wait_until(inside.is_set)
        yield
    finally:
        go.set()
        thread.join()


def start_a_worker_in_a_pause(tell, uri, call, from_another_thread, enabled):
    def start_worker():
        loader = DataLoader([0], num_workers=1, collate_fn=lambda _: collector_runs())
        tell(("parent", collector_runs()))
        tell(("worker", next(cloudckpt.Batches(loader))))

    gc.enable() if enabled else gc.disable()
    if from_another_thread:
        with held_on_a_thread(uri, call):
            start_worker()
    else:
        save_or_restore(uri, call, start_worker)


def save_in_a_child_forked_in_a_pause(tell, folder):
    def in_child():
        save_or_restore(folder / "child", "save", lambda: tell(("child", collector_runs())))
        tell(("child", collector_runs()))

    with held_on_a_thread(folder / "parent", "save"):
        child = multiprocessing.Process(target=in_child)
        child.start()
        child.join()
