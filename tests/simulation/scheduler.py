"""Actors that take turns: one runs at a time, and a seeded generator picks the next at every `pause`."""

import math

from greenlet import greenlet

_MAX_PAUSES = 60_000  # a schedule needs about a thousand, and each backup_wait that runs out 12,000


class Killed(BaseException):
    """Unwinds the actors of a process that has crashed. They reach the store no more."""


class ViolationError(Exception):
    """A invariant was broken."""


class Process:
    def __init__(self, name):
        self.name = name
        self.dead = False
        self.cut_off = None, 0  # a location that it cannot reach, and until which pause


class Scheduler:
    """Each actor stands for a thread. They are greenlets, which switch many times faster."""

    def __init__(self, random):
        self.random = random
        self.pauses = 0
        self.failure = None
        self.current = None
        self._actors = []
        self._dispatcher = greenlet.getcurrent()
        self._switch_rate = random.choice([0.05, 0.15, 0.5])

    def spawn(self, process, work):
        def main():
            try:
                self._check_alive(self.current)
                work()
            except Killed:
                pass
            except Exception as error:
                self.fail(error)
            self._actors.remove(self.current)

        self._actors.append(_Actor(process, greenlet(main, self._dispatcher)))

    def run(self):
        """Until every actor has ended. Raises the first failure."""
        while self._actors:
            self.current = self._choose()
            self.current.greenlet.switch()
        if self.failure:
            raise self.failure

    def pause(self, *, stall=0):
        """Perhaps let others run. To `stall` is to sit out that many of their pauses."""
        actor = self.current
        self._check_alive(actor)
        self.pauses += 1
        if self.pauses > _MAX_PAUSES:
            self.fail(ViolationError("the schedule does not end"))
        if stall or self.random.random() < self._switch_rate:
            actor.wakes_at = self.pauses + stall
            self._dispatcher.switch()
        self._check_alive(actor)

    def wait_until(self, condition, pauses=None):
        """Let others run until the condition holds, or until that many of their pauses have passed."""
        actor = self.current
        self._check_alive(actor)
        actor.awaits, actor.deadline = condition, math.inf if pauses is None else self.pauses + pauses
        self._dispatcher.switch()
        actor.awaits = None
        self._check_alive(actor)

    def fail(self, error):
        """Out of band, so that the code under test cannot catch it."""
        self.failure = self.failure or error

    def _check_alive(self, actor):
        if actor.process.dead or self.failure:
            raise Killed

    def _choose(self):
        able = [
            actor
            for actor in self._actors
            if not actor.awaits or actor.process.dead or actor.deadline <= self.pauses or actor.awaits()
        ]
        if not able:  # all wait, so the first time-out is what happens next
            first = min(self._actors, key=lambda actor: actor.deadline)
            if first.deadline < math.inf:
                able, self.pauses = [first], math.ceil(first.deadline)
        if not able:
            self.fail(ViolationError("every actor waits for another"))
        able = able or self._actors
        awake = [actor for actor in able if actor.wakes_at <= self.pauses]
        return self.random.choice(awake) if awake else min(able, key=lambda actor: actor.wakes_at)


class _Actor:
    def __init__(self, process, runner):
        self.process, self.greenlet = process, runner
        self.wakes_at = 0
        self.awaits, self.deadline = None, math.inf
