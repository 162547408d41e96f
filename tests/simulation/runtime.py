"""The clock, ids and threads that the code under test gets from a schedule."""

from contextlib import nullcontext

from cloudckpt._repository.runtime import Runtime

_EPOCH = 1e9
_PAUSES_A_SECOND = 40


class SimulatedRuntime(Runtime):
    """Time passes with the schedule's pauses, and a thread is one more actor of the current process."""

    def __init__(self, scheduler):
        self._scheduler = scheduler

    def now(self):
        return _EPOCH + self.monotonic()

    def monotonic(self):
        return self._scheduler.pauses / _PAUSES_A_SECOND

    def generate_id(self):
        return f"{self._scheduler.random.getrandbits(64):016x}"

    def start_thread(self, name, work):
        self._scheduler.spawn(self._scheduler.current.process, work)
        return True

    def create_condition(self):
        return _Condition(self._scheduler)


class _Condition(nullcontext):
    """Only one actor runs at a time, so there is nothing to lock, and waiters look for themselves."""

    def __init__(self, scheduler):
        super().__init__()
        self._scheduler = scheduler

    def notify_all(self):
        pass

    def wait_for(self, predicate, timeout=None):
        if not predicate():
            self._scheduler.wait_until(predicate, None if timeout is None else timeout * _PAUSES_A_SECOND)
        return predicate()
