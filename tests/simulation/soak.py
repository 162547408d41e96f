"""Runs many schedules in a process pool, whose workers cannot import functions from a `__main__.py`."""

import io
import logging
import multiprocessing
import sys
import time

from tests.simulation.world import World

logging.getLogger("cloudckpt").setLevel(logging.ERROR)  # the schedules warn of every fault


def run_schedule(seed):
    world = World(seed)
    try:
        world.run()
    except Exception as error:
        return seed, len(world.network.trace), repr(error)
    return seed, len(world.network.trace), None


def hide_progress_bars():
    """A worker's failures go back to the parent, and on a terminal each transfer would draw a bar."""
    sys.stderr = io.StringIO()


def run_schedules(count, first_seed):
    started, calls, failures = time.monotonic(), 0, 0
    with multiprocessing.Pool(initializer=hide_progress_bars) as pool:
        for seed, made, failure in pool.imap(
            run_schedule, range(first_seed, first_seed + count), chunksize=10
        ):
            if seed > first_seed and not seed % 1000:
                print(f"{seed - first_seed} schedules so far, {failures} failed", flush=True)
            calls += made
            if failure:
                failures += 1
                print(f"{failure}\n  python -m tests.simulation --seed {seed}", flush=True)
    print(f"{count} schedules, {calls} store calls, {failures} failed, {time.monotonic() - started:.0f} s")
    return failures
