"""What the drill's launches have made safe, and the checks that follow from it."""

import random
from collections import defaultdict
from typing import NamedTuple


class Work(NamedTuple):
    """A checkpoint's place in the run. A later launch's is newer, even at a lower step."""

    launch: int
    step: int


NOTHING = Work(0, 0)


def loss(step):
    """Noise on a slow descent, which sets a record about once in thirty steps."""
    return random.Random(step).random() - step / 500


def best(works):
    return min(works, key=lambda work: loss(work.step), default=None)


class Ledger:
    """The drill's own account of one run. It numbers the launches itself, and never asks for "latest"."""

    def __init__(self):
        self.launch = 0
        self.made = {}  # id: Work
        self.backed_up = set()  # all that has ever reached the bucket
        self.committed = defaultdict(set)  # disk: all that it has held since it was last wiped
        self.unscored = set()  # what was saved by a launch that reported no loss, and so is never the best
        self.left_at = NOTHING  # the newest work of a launch that left with status 143

    def wipe(self, disk):
        self.committed[disk].clear()

    def is_stale(self, disk):
        return NOTHING < self._on(disk) < self._in_backup()

    def best_not_wiped(self):
        return best(self.backed_up.union(*self.committed.values()) - self.unscored)

    def enter(self, job, status, disk, on_disk, in_bucket, *, scored=True, had_outage=False):
        """Check a launch that has ended, given the checkpoints that its disk and the bucket list now."""
        # After a failover, a killed launch's commit may reach the bucket after the listing, and no disk.
        self.backed_up |= self._works(each for each in job.told("restored") if each[0] not in self.made)
        self.launch += 1
        resumed = self._check_resume(job, disk)
        unshipped = self._on(disk) if self._on(disk) > self._in_backup() else None

        # A kill can fall between a commit and its log line, so the listings count as well.
        on_disk, in_bucket = (
            self._works((saved.id, saved.step) for saved in listed) for listed in (on_disk, in_bucket)
        )
        self.committed[disk] |= on_disk | self._works(job.told("saved"))
        self.backed_up |= in_bucket | self._works(job.told("backed up"))
        if not scored:
            self.unscored |= {work for work in self.made.values() if work.launch == self.launch}
        # The last launch's copy may have landed after the bucket was listed. This launch has then passed
        # over its disk's work, and may have added that to the bucket only as an older checkpoint.
        found = self.backed_up | self._works(job.told("restored"))
        if unshipped in self.backed_up and unshipped == max(w for w in found if w.launch < self.launch):
            self._adopt(unshipped, disk)

        self._check_best(self.backed_up, in_bucket, "The bucket")
        self._check_best(self.committed[disk], on_disk | in_bucket, "The disk, even with the bucket,")
        if status == 143 and resumed:
            reached = max((Work(self.launch, step) for step in job.told("reached")), default=resumed)
            self.left_at = max(self.left_at, reached)
            if not had_outage:  # otherwise the disk may have failed before its best was copied
                self._check_best(self.committed[disk], in_bucket, "After status 143, the bucket")

    def _check_resume(self, job, disk):
        """The work that the launch went on from; None if it was ended before its first step."""
        if not job.told("first"):
            return None
        resumed = max((self.made[name] for name, _ in job.told("restored")), default=NOTHING)
        assert job.told("first") == [resumed.step], f"It restored {resumed}, and began at another step."
        own = self._on(disk)
        for safe, why in [
            (self._in_backup(), "was backed up"),
            (self.left_at, "was reached by a launch that left with status 143"),
            (own, "was committed on this disk"),
        ]:
            assert resumed >= safe, f"It resumed from {resumed}, though {safe} {why}."
        # A launch that has failed over has later work in the backup than on its disk.
        is_continued = any(work.launch == own.launch and work > own for work in self.backed_up)
        if NOTHING < own < resumed and own not in self.backed_up and not is_continued:
            assert passed_over(job), f"It passed over {own} without a warning."
        return resumed

    def _check_best(self, had, has, where):
        if wanted := best(had - self.unscored):
            kept = any(loss(work.step) <= loss(wanted.step) for work in has - self.unscored)
            assert kept, f"{where} lacks the best, {wanted}, and has nothing as good: {sorted(has)}."

    def _adopt(self, work, disk):
        """This launch has shipped the earlier work that it went on from, so that ranks as its own."""
        adopted = Work(self.launch, work.step)
        self.made = {name: adopted if made == work else made for name, made in self.made.items()}
        self.committed[disk].add(adopted)
        self.backed_up.add(adopted)

    def _on(self, disk):
        return max(self.committed[disk], default=NOTHING)

    def _in_backup(self):
        return max(self.backed_up, default=NOTHING)

    def _works(self, checkpoints):
        """An id that is new was made by the launch that has just ended."""
        return {self.made.setdefault(name, Work(self.launch, step)) for name, step in checkpoints}


def passed_over(job):
    return any("is superseded" in warning for warning in job.told("warning"))
