"""A store in memory, behind a network that reorders, fails, loses replies and delivers late."""

import io
from functools import partial
from typing import NamedTuple

from cloudckpt._errors import NotFoundError, StorageError
from cloudckpt.stores import Entry
from cloudckpt.stores._retry import RetryingStore
from tests.simulation.scheduler import Killed, Process

_ATTEMPTS = 2  # few, so that calls also fail for good


class Outage(NamedTuple):
    """The pauses during which one process gets no reply from a location."""

    location_name: str = ""
    start: float = 0
    stop: float = 0
    delivers_late: bool = True  # whether a write may still take effect


class Network:
    """Every store call passes through `call`."""

    def __init__(self, scheduler):
        self.scheduler, self.random = scheduler, scheduler.random
        self.trace = []
        self.outages = {}  # by process
        self.fault_rate = self.random.choice([0, 0.03, 0.1, 0.25])
        self.crash_rate = self.random.choice([0, 0.002, 0.01])
        self.stall_rate = self.random.choice([0.01, 0.04])
        self.page_size = self.random.choice([1, 3, 1000])

    def disable_faults(self):
        self.fault_rate = self.crash_rate = self.stall_rate = 0
        self.page_size = 1000

    def call(self, what, effect, *, writes=False):
        draw, process = self.random.random, self.scheduler.current.process
        # The moment before a deletion guard is created is short, and is where annotating and pruning race.
        stall_rate = self.stall_rate * (15 if what[1] == "create" and what[2].endswith(".gate") else 1)
        self.scheduler.pause(stall=self._delay() if draw() < stall_rate else 0)
        crashes = draw() < self.crash_rate * (3 if writes else 1)
        outcome = "ok"
        if crashes or draw() < self.fault_rate / (1 if writes else 8):
            outcome = self.random.choice(["dropped", "reply lost", "late"]) if writes else "dropped"
        outage = self.outages.get(process)
        if outage and outage.location_name == what[0] and outage.start <= self.scheduler.pauses < outage.stop:
            outcome = (
                self.random.choice(["dropped", "late"]) if writes and outage.delivers_late else "dropped"
            )
        elif what[0] == process.cut_off[0] and self.scheduler.pauses < process.cut_off[1]:
            outcome = "dropped"
        elif outcome == "dropped" and not writes:  # failures come in bursts, so reads too can fail for good
            process.cut_off = what[0], self.scheduler.pauses + self.random.randrange(5)
        self.trace.append((process.name, what, outcome + ", crash" * crashes))
        if outcome == "ok":
            return effect()
        if outcome == "reply lost":
            effect()
        elif outcome == "late":  # beside the caller's next try, this is a duplicate
            self.scheduler.spawn(Process("network"), partial(self._deliver, what, effect))
        if crashes:
            process.dead = True
            raise Killed
        raise StorageError(f"{what}: {outcome}", transient=True)

    def _deliver(self, what, effect):
        self.scheduler.pause(stall=self._delay())
        self.trace.append(("network", what, "arrives"))
        effect()

    def _delay(self):
        return self.random.randint(1, self.random.choice([10, 100, 400]))


class MemoryStore:
    """One process's way to a `StoredLocation`."""

    object_size = 48

    def __init__(self, location, network, process):
        self._location, self._network, self._process = location, network, process

    def create(self, key, data):
        return self._write("create", key, lambda: self._location.create(key, data, self._process))

    def upload(self, key, body, *, replace=False):
        return _Upload(self._location, self._write, key, body)

    def read(self, key, start=0, stop=None):
        data = self._network.call((self._location.name, "read", key), lambda: self._location.objects.get(key))
        if data is None:
            raise NotFoundError(key)
        return io.BytesIO(data[start:stop])

    def list(self, prefix):
        """Each page is a moment of its own, and the order is not the names'."""
        objects, size, after = self._location.objects, self._network.page_size, ""

        def page():
            names = sorted(key[::-1] for key in objects if key.startswith(prefix) and key[::-1] > after)
            return [Entry(name[::-1], len(objects[name[::-1]])) for name in names[:size]], len(names) > size

        more = True
        while more:
            entries, more = self._network.call((self._location.name, "list", prefix), page)
            yield from entries
            after = entries[-1].key[::-1] if entries else ""

    def delete(self, keys):
        for key in keys:
            self._write("delete", key, partial(self._location.delete, key))

    def abort_uploads(self, doomed):
        uploads = self._location.uploads
        for key in filter(doomed, self._network.call((self._location.name, "list", "uploads"), uploads.copy)):
            self._write("abort", key, partial(uploads.pop, key, None))

    def _write(self, verb, key, effect):
        return self._network.call((self._location.name, verb, key), effect, writes=True)


class _Upload:
    parts = 1

    def __init__(self, location, write, key, body):
        self._location, self._write, self._key = location, write, key
        self._data = b"".join(map(bytes, body.views(0, body.size)))

    def send(self, part):
        self._write("send", self._key, partial(self._location.uploads.__setitem__, self._key, self._data))

    def finish(self):
        if not self._write("finish", self._key, partial(self._location.finish, self._key)):
            raise StorageError(f"The upload of {self._key} was aborted.")

    def abort(self):
        self._write("abort", self._key, partial(self._location.uploads.pop, self._key, None))


class NoBackoffStore(RetryingStore):
    """Tries again without sleeping, and starts no thread."""

    def call_once(self, call, interrupt=None):
        """An abandoned call is one that is not made. The network stands in for one that is left running."""
        for check in self._cancellation_checks:
            check(0)
        result = call()
        self.progress_count += 1
        return result

    def call_with_retry(self, call, *, cancellable=True):
        for _ in range(_ATTEMPTS - 1):
            try:
                return self.call_once(call)
            except StorageError as error:
                if not error.transient:
                    raise
        return self.call_once(call)
