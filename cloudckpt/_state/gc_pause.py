"""Pause Python's cyclic garbage collector during work that stalls training."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()  # a signal handler may save while its thread holds this
_active_pauses: set[object] = set()  # on all threads
_saved_threshold = 0


@contextmanager
def pause_gc() -> Iterator[None]:
    """Pause automatic garbage collection for the block. A child that is forked meanwhile is not paused.

    Each tensor allocates a few short-lived objects, and scanning them takes half the time of a save of many
    tensors. Do not use this around background work: training relies on the collector to free its tensors.

    The pause sets the threshold to 0, so it does not interfere with the user's `gc.enable` and `gc.disable`.
    """
    global _saved_threshold
    pause = object()
    try:
        with _lock:
            if not _active_pauses:
                _saved_threshold = gc.get_threshold()[0]
            _active_pauses.add(pause)
            if len(_active_pauses) == 1:
                gc.set_threshold(0)
        yield
    finally:
        _end_pauses({pause})


def _end_pauses(pauses: set[object]) -> None:
    with _lock:
        # A nonzero threshold was set by the user during the pause, and is preserved.
        if _active_pauses and _active_pauses <= pauses and gc.get_threshold()[0] == 0:
            gc.set_threshold(_saved_threshold)
        _active_pauses.difference_update(pauses)


def _reset_after_fork() -> None:
    _end_pauses(set(_active_pauses))
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_reset_after_fork)
