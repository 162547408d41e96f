"""Kill training jobs at random moments, on two disks with a slow bucket as backup, and check each resume.

Before some kills the disk fails or hangs, so that the job must save to the bucket.

A seed fixes the disks, the outages, the signals and what each kill aims at. Timing decides where it lands.
"""

import argparse
import errno
import gc
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cloudckpt
from tests.training.jobs import train
from tests.training.launcher import Launch, finish
from tests.training.ledger import Ledger, loss, passed_over
from tests.training.slow_bucket import SlowBucket

_STEP_SECONDS = 0.03
_AIMS = {"start": 8, "restore": 12, "save": 20, "training": 60}
_SIGNALS = {"SIGKILL": 55, "SIGTERM": 25, "SIGTERM and then SIGKILL": 20}
_SWITCH, _WIPE = 0.6, 0.12  # the chances that a launch lands on the other disk, and on a wiped one
_OUTAGES = {None: 75, "fails": 15, "hangs": 10}  # of the disk, once the job is training


class Result(NamedTuple):
    counts: Counter
    slowest_exit: float  # seconds from a SIGTERM


def drill(folder, kills, seed, runs):
    """Share the kills out among independent runs. Raises AssertionError if a check fails in any."""
    failed = threading.Event()

    def one(number):
        with SlowBucket() as bucket:
            # Loader workers make a launch dearer, so only the second run has them.
            workers = 2 if number == 1 else 0
            run = _Run(f"{folder}/{number}", bucket, random.Random(f"{seed}/{number}"), workers)
            try:
                for _ in range(number, kills, runs):
                    run.kill_a_launch()
                    if failed.is_set():
                        return None
                run.finish_and_compare()
            except Exception as error:
                failed.set()
                raise AssertionError(f"{run.last_launches()}\nSeed {seed}, run {number}: {error}") from error
            return Result(run.counts, run.slowest_exit)

    with ThreadPoolExecutor(runs) as pool:
        try:
            results = list(pool.map(one, range(min(runs, kills))))
        finally:
            failed.set()  # Ctrl-C stops the runs too
    return Result(sum((r.counts for r in results), Counter()), max(r.slowest_exit for r in results))


class _Run:
    """One training run, which moves between two disks that share a bucket."""

    def __init__(self, folder, bucket, chance, workers):
        self.counts, self.slowest_exit = Counter(), 0.0
        self._folder, self._bucket, self._chance, self._workers = folder, bucket, chance, workers
        self._disks = [f"{folder}/a", f"{folder}/b"]  # the one in use comes first
        self._backup = {"backup": bucket.uri, "backup_storage_options": bucket.quick_options}
        self._ledger, self._recent = Ledger(), deque(maxlen=6)
        self._restore_seconds = 0.5  # as last measured

    def kill_a_launch(self):
        chance = self._chance
        if chance.random() < _SWITCH:
            self._disks.reverse()
        disk = self._disks[0]
        if chance.random() < _WIPE and os.path.exists(disk):
            shutil.rmtree(disk)
            self._ledger.wipe(disk)
            self.counts["launches on a wiped disk"] += 1
        self.counts["launches on a stale disk"] += self._ledger.is_stale(disk)
        aim, signals = (chance.choices(list(odds), odds.values())[0] for odds in (_AIMS, _SIGNALS))

        with self._launch(disk, f"{signals}, aimed at {aim}", steps=None, loss=loss) as job:
            self._wait_for(job, aim)
            outage = self._start_outage(disk) if aim in ("save", "training") else None
            job.catch_up()
            self.counts.update(["kills", f"kills by {signals}", f"kills {_phase(job.events)}"])
            self.counts["kills during a copy, whatever else went on"] += self._bucket.copying.is_set()
            status = self._kill(job, signals)
        Path(f"{disk}.{outage}").unlink(missing_ok=True)
        self.counts["launches that failed over"] += any("tried again in" in w for w in job.told("warning"))
        allowed = {-signal.SIGKILL} if "SIGKILL" in signals else set()
        if "SIGTERM" in signals:  # a job that has not entered its loop has no handler yet
            allowed |= {143} if job.told("restored") or job.told("first") else {143, -signal.SIGTERM}
        assert status in allowed, f"The launch ended with status {status}."
        self._check(job, status, disk, had_outage=bool(outage))

    def finish_and_compare(self):
        """Finish on each disk, since either may hold the best. No metric is reported, so the best is old."""
        for disk in self._disks:
            steps = max((work.step for work in self._ledger.made.values()), default=0) + 10
            with self._launch(disk, "left to finish", steps=steps) as job:
                status = job.status()
            assert status == 0, f"The launch ended with status {status}."
            self._check(job, status, disk, scored=False)
            left = [cloudckpt.checkpoints(disk), self._in_bucket()]
            assert max(map(len, left)) <= 3, f"Retention keeps the last two and the best, not {left}."

        self.counts["steps"] = steps
        self._compare(disk, "final", steps)
        if best := self._ledger.best_not_wiped():
            self._compare(disk, "best", best.step)

    def last_launches(self):
        return "\n".join(
            f"{title}: {[event for event in job.events if event[0] != 'reached']}, "
            f"reached {job.told('reached')[-1:]}"
            for title, job in self._recent
        )

    def _launch(self, disk, plan, **options):
        self._bucket.copying.clear()
        backup = self._backup | {"backup_storage_options": self._bucket.slow_options}
        options |= {"workers": self._workers, "step_seconds": _STEP_SECONDS, "best_metric": "loss"}
        job = Launch(_train, disk, **backup, **options)
        self._recent.append((f"Launch {self._ledger.launch + 1} on {disk} ({plan})", job))
        return job

    def _wait_for(self, job, aim):
        if aim != "start":
            job.wait_for("restoring")
        if aim in ("save", "training"):
            began = time.monotonic()
            job.wait_for("training")
            self._restore_seconds = time.monotonic() - began
        if aim == "save":
            for _ in range(self._chance.randint(1, 4)):
                job.wait_for("save begins")
        longest = {"start": 0.02, "restore": self._restore_seconds, "save": 0.02, "training": 1.5}[aim]
        time.sleep(self._chance.uniform(0, longest))

    def _start_outage(self, disk):
        if outage := self._chance.choices(list(_OUTAGES), _OUTAGES.values())[0]:
            Path(f"{disk}.{outage}").touch()
            self.counts[f"kills while the disk {outage}"] += 1
            time.sleep(self._chance.uniform(0, 1.5))
        return outage

    def _kill(self, job, signals):
        began = time.monotonic()
        job.signal(signal.SIGKILL if signals == "SIGKILL" else signal.SIGTERM)
        if signals == "SIGTERM and then SIGKILL":
            time.sleep(self._chance.uniform(0, 0.6))
            job.signal(signal.SIGKILL)
        status = job.status()
        if signals == "SIGTERM":
            self.slowest_exit = max(self.slowest_exit, time.monotonic() - began)
        self.counts["kills after a SIGTERM, as the job was leaving"] += (
            signals != "SIGKILL" and status == -signal.SIGKILL
        )
        self.counts["launches that left with status 143"] += status == 143
        return status

    def _check(self, job, status, disk, *, scored=True, had_outage=False):
        ledger = self._ledger
        before = ledger.best_not_wiped()
        ledger.enter(
            job,
            status,
            disk,
            cloudckpt.checkpoints(disk),
            self._in_bucket(),
            scored=scored,
            had_outage=had_outage,
        )
        self.counts["launches that saved a new best"] += ledger.best_not_wiped() != before
        self.counts["launches that passed a history over"] += passed_over(job)
        self.counts["resumes checked"] += len(job.told("first"))
        self.counts["saves"] += len(job.told("saved"))
        self.counts["copies"] += len(job.told("backed up"))

    def _in_bucket(self):
        return cloudckpt.checkpoints(self._bucket.uri, storage_options=self._bucket.quick_options)

    def _compare(self, disk, which, steps):
        unbroken = f"{self._folder}/unbroken-{which}"
        finish(_train, unbroken, steps=steps, every=steps, workers=self._workers)
        actual = cloudckpt.load(disk, which, **self._backup)
        found = actual["model"]["1.num_batches_tracked"].item() // 2  # two batches a step
        assert found == steps, f'"{which}" has trained for {found} steps, not {steps}.'
        assert_same_training(actual, cloudckpt.load(unbroken, "final"))


def _train(tell, disk, **options):
    def inject_outage(event, arguments):
        if event in ("open", "os.scandir", "os.link") and str(arguments[0]).startswith(f"{disk}/"):
            while os.path.exists(f"{disk}.hangs"):
                time.sleep(0.1)
            if os.path.exists(f"{disk}.fails"):
                raise OSError(errno.EIO, "Injected by the drill")

    sys.addaudithook(inject_outage)
    gc.freeze()  # or a collection would copy every page that the job shares with the fork server
    train(tell, disk, tuning=cloudckpt.Tuning(retry_for=0.5), **options)


def assert_same_training(actual, expected):
    import torch

    for part in (lambda tree: tree["model"], lambda tree: tree["optimizer"]["state"]):
        torch.testing.assert_close(part(actual), part(expected), rtol=0, atol=0)
    assert actual["scheduler"] == expected["scheduler"]


def _phase(events):
    if "training" not in events:
        return "while claiming or restoring" if "restoring" in events else "while starting"
    since = events[events.index("training") :]
    saving = since.count("save begins") > sum(event[0] == "saved" for event in since)
    return "inside a save" if saving else "between saves"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--runs", type=int, default=4, help="independent runs, side by side")
    options = parser.parse_args()
    os.environ.update(
        CLOUDCKPT_PREEMPTION="signals",
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        OMP_NUM_THREADS="1",
    )
    print(f"{options.kills} kills in {options.runs} runs, seed {options.seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        result = drill(folder, options.kills, options.seed, options.runs)
    for name, count in sorted(result.counts.items()):
        print(f"{count:6} {name}")
    print(f"{result.slowest_exit:6.1f} seconds from SIGTERM to exit, at most")
    print("No resume was behind what was safe, and the best survived.")
    print("The best and the final weights equal an unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
