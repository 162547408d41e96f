"""Jobs that `Launch`, submitit or Ray run in processes of their own."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import cloudckpt
from tests.training.jobs import wait_until


def train_until_sigterm(uri):
    with cloudckpt.Checkpointer(uri) as ckpt, ckpt.preemption() as preemption:
        for step in range(9):
            if step == 2:
                # Python defers a signal that arrives just before the main thread blocks, so this repeats.
                wait_until(lambda: preemption.requested or os.kill(os.getpid(), signal.SIGTERM))
            preemption.check(step + 1, {})


def train_on_thread(tell, uri, joins):
    thread = threading.Thread(target=train_until_sigterm, args=(uri,))
    thread.start()
    if joins:
        thread.join()
        tell("joined")


def train_with_late_checkpointer(tell, uri):
    """The process is older than the limit, and the Checkpointer is not."""
    time.sleep(1)
    for _ in cloudckpt.Checkpointer(uri, time_limit="1s").loop({}, 3):
        pass


class SubmititJob:
    """Is preempted by `cause` in step 2 of its first launch. It returns the steps of its last launch."""

    def __call__(self, directory, cause):
        rank, size = int(os.environ["SUBMITIT_LOCAL_GLOBALID"]), int(os.environ["SUBMITIT_LOCAL_NTASKS"])
        uri, state, steps = Path(directory, "run"), {"count": torch.zeros(())}, []
        if size > 1:
            store = f"file://{directory}/store-{uri.exists()}"
            dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=size, rank=rank)

        def handle_event(event):
            if event.kind == "preempted" and cause == "SIGTERM":  # Slurm's second signal comes after the save
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR2)).start()

        tuning = cloudckpt.Tuning(grace_period=2 if size > 1 else 60)
        ckpt = cloudckpt.Checkpointer(uri, on_event=handle_event, tuning=tuning)
        for step in ckpt.loop(state, 6):
            state["count"] += 1
            steps.append(step)
            if step == 2 and cause == "request":
                ckpt.request_preemption()
            elif step == 2:
                signal.raise_signal(signal.Signals[cause])
        return steps, int(state["count"])

    def checkpoint(self, *arguments):
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)
