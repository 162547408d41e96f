import signal
import time

import pytest


@pytest.fixture(autouse=True)
def earlier_handlers():
    """The signals that reached the handlers from before the loop. These also keep pytest alive."""
    received = []
    numbers = (signal.SIGTERM, signal.SIGUSR1)
    before = [signal.signal(number, lambda number, _: received.append(number)) for number in numbers]
    yield received
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


@pytest.fixture
def skip_time(monkeypatch):
    """A function that moves the monotonic clock on by so many seconds."""
    real, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(skipped))
    return skipped.append
