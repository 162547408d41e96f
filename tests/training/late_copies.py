"""Holding the late copy of an overlapped save back until someone waits for it, or for its save.

Whatever writes a tensor without waiting is thus sure to come first.
"""

import threading
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from cloudckpt._state.save.snapshot import DeferredCopy


@dataclass
class Held:
    names: set = field(default_factory=set)  # of all the tensors that were copied late
    gate: threading.Event = field(default_factory=threading.Event)
    while_waiting: object = lambda: None

    @property
    def is_holding(self):
        return bool(self.names) and not self.gate.is_set()


@contextmanager
def held_back():
    held = Held()
    add, run = DeferredCopy.add_sources, DeferredCopy.run

    class Ended(threading.Event):
        def wait(self):
            held.while_waiting()
            held.gate.set()
            return super().wait()

    def adding(late, sources, memory):
        held.names.update(captured.name for captured, _ in sources)
        held.gate.clear()
        late._finished = Ended()
        add(late, sources, memory)

    def running(late):
        assert not isinstance(late._finished, Ended) or held.gate.wait(120), "nobody has waited"
        run(late)

    def waiting(saves, timeout):
        held.gate.set()
        return wait(saves, timeout)

    with (
        mock.patch.multiple(DeferredCopy, add_sources=adding, run=running),
        mock.patch("cloudckpt._engine.save.wait", waiting),
    ):
        try:
            yield held
        finally:
            held.gate.set()
