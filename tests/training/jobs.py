"""Training scripts for `Launch`, and the datasets that their workers must be able to import."""

import contextlib
import logging
import multiprocessing
import os
import random
import runpy
import signal
import sys
import time

import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import cloudckpt


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.005)


class Augmented(Dataset):
    """A sample is its index, then a draw from each global generator."""

    def __init__(self, size=14):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, *draws()])


class Stream(IterableDataset):
    """The same samples in a random order, shared out among the workers."""

    def __iter__(self):
        worker = get_worker_info()
        indices = list(range(worker.id, 14, worker.num_workers) if worker else range(14))
        random.shuffle(indices)
        return (Augmented()[index] for index in indices)


class _Saves(logging.Handler):
    """In the state, it tells when a save begins; in the log, what is restored, saved and backed up."""

    def __init__(self, tell):
        super().__init__()
        self.tell = tell
        logging.getLogger("cloudckpt").addHandler(self)
        logging.getLogger("cloudckpt").setLevel(logging.INFO)

    def emit(self, record):
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            self.tell(("warning", message))
        for kind in ("restored", "saved", "backed up"):
            if message.lower().startswith(f"{kind} step"):
                self.tell((kind, (record.args[0].id, record.args[0].step)))

    def __iter__(self):
        """The loop's checks ask no iterable for its state, so only a save does."""
        return iter(())

    def state_dict(self):
        self.tell("save begins")
        return {}

    def load_state_dict(self, state):
        pass


def train(tell, uri, options=None, *, steps, pause_at=None, workers=2, step_seconds=0, loss=None, **settings):
    """With dropout, shuffling, augmentation, workers, a scheduler and gradient accumulation.

    With `loss`, a function of the step, each step is reported and told of. `settings` go to the Checkpointer.
    """
    seed_everything(0)
    model = nn.Sequential(
        nn.Linear(4, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Linear(32, 32), nn.Linear(32, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.001)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 7)
    loader = DataLoader(Augmented(54), 4, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    batches = cloudckpt.Batches(loader)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "batches": batches}
    ckpt = cloudckpt.Checkpointer(uri, storage_options=options, **{"every": 5, "keep_last": 2} | settings)
    tell("restoring")
    for count, step in enumerate(ckpt.loop(state | {"saves": _Saves(tell)}, steps)):
        if not count:
            tell(("first", step))
            tell("training")
        optimizer.zero_grad()
        for batch in (next(batches), next(batches)):
            (model(batch) - batch[:, :1] / 54 - sum(draws())).square().mean().backward()
            if step == pause_at:
                pause_at = _pause(tell)
        optimizer.step()
        scheduler.step()
        time.sleep(step_seconds)
        if loss:
            ckpt.report(loss=loss(step + 1))
            tell(("reached", step + 1))


def _pause(tell):
    """In mid-step, until SIGWINCH, which the test sends after the signals that matter."""
    woken = []
    signal.signal(signal.SIGWINCH, lambda *_: woken.append(True))
    tell("paused")
    wait_until(lambda: woken)


def remove_worker_protection():
    """Workers then start as they do before `import cloudckpt`."""
    process_class = multiprocessing.process.BaseProcess
    process_class.start = process_class.start.__wrapped__


def count_with_workers(tell, uri, wrap, context=None, fetch_after=0):
    """Waits for a signal in the third step, and then fetches `fetch_after` more batches in that step.

    Without `wrap`, the workers are unprotected and die of the signal.
    """
    if not wrap:
        remove_worker_protection()
    loader = DataLoader(Augmented(1000), num_workers=2, multiprocessing_context=context)
    batches = cloudckpt.Batches(loader) if wrap else None
    state = {"count": torch.zeros(())}
    for step in cloudckpt.Checkpointer(uri, every=2).loop(state, 100):
        batches = batches or iter(loader)
        next(batches), next(batches)
        state["count"] += 0.5
        if step == 2:
            workers = multiprocessing.active_children()
            tell(("workers", [worker.pid for worker in workers]))
            _pause(tell)
            if not wrap:
                wait_until(lambda workers=workers: all(map(_is_zombie, workers)))
            for _ in range(fetch_after):
                next(batches)
        state["count"] += 0.5


def _is_zombie(worker):
    # Unlike is_alive(), this leaves the corpse for torch's handler to find.
    return os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def lose_a_worker(tell, uri, then_preempt):
    """A worker dies first. The trainer's own signal, if any, comes while torch's handler has the news."""
    for _ in cloudckpt.Checkpointer(uri).loop({}, 100):
        batches = iter(DataLoader(Augmented(1000), num_workers=1))
        next(batches)
        (worker,) = multiprocessing.active_children()
        if then_preempt:
            signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGTERM))
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3 if then_preempt else 0)
            os.kill(worker.pid, signal.SIGKILL)
            wait_until(lambda worker=worker: _is_zombie(worker))
            signal.raise_signal(signal.SIGCHLD)
        except RuntimeError as error:
            tell(("error", str(error)))
            return


def wait_for_half_a_batch(tell, uri):
    """As if the signal had killed the worker while it was sending."""
    remove_worker_protection()
    for _ in cloudckpt.Checkpointer(uri).loop({}, 100):
        batches = iter(DataLoader(range(99), num_workers=1, collate_fn=list))
        (worker,) = multiprocessing.active_children()
        _pause(tell)
        wait_until(lambda worker=worker: _is_zombie(worker))
        os.write(batches._worker_result_queue._writer.fileno(), b"\0\0\1\0half")
        list(batches)


def start_a_worker_late(tell, uri):
    """The second worker is still starting when it gets the group's SIGTERM, and then its parent's."""
    forks = []
    os.register_at_fork(before=lambda: forks.append(1), after_in_child=lambda: time.sleep(2 * len(forks) - 2))
    batches = cloudckpt.Batches(DataLoader(range(99), num_workers=2))
    for _ in cloudckpt.Checkpointer(uri).loop({"batches": batches}, 100):
        next(batches)
        _pause(tell)


def leave_after_a_signal(tell, uri, held):
    with cloudckpt.Checkpointer(uri, every=2) as ckpt:
        kept = [ckpt.loop({}, 100)]
        for step in kept[0] if held else kept.pop():
            if step == 2:
                try:
                    signal.raise_signal(signal.SIGTERM)
                    raise ValueError
                except ValueError:
                    break
    tell("went on")


def fork_a_child(tell, uri):
    for _ in cloudckpt.Checkpointer(uri).loop({}, 1):
        started = multiprocessing.Event()
        child = multiprocessing.Process(target=lambda started=started: (started.set(), wait_until(bool)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        tell(("child", child.exitcode))


def save_often(tell, uri, saves):
    """Tells by how many snapshots the memory in use has grown at most."""
    state = {"weights": torch.ones(2 << 20), "step": torch.zeros(())}
    memory = psutil.Process().memory_info
    with cloudckpt.Checkpointer(uri, keep_last=1) as ckpt:
        ckpt.save(0, state)
        before = peak = memory().rss
        for step in range(1, saves + 1):
            state["step"] += 1
            ckpt.save_async(step, state)
            peak = max(peak, memory().rss)
    tell(("growth", (peak - before) / state["weights"].nbytes))


def example(tell, path, folder, *arguments):
    os.chdir(folder)
    sys.argv = [path, *arguments]
    with open("output.txt", "w") as output, contextlib.redirect_stdout(output):
        runpy.run_path(path, run_name="__main__")
