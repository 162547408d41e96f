"""What the tests of both clouds' credentials do with a `Checkpointer`."""

import traceback

import pytest

from cloudckpt import Checkpointer, StorageError, Tuning, checkpoints
from tests.support.credential_server import SECRET


def opened(location, **tuning):
    return Checkpointer(location.uri, storage_options=location.options, every=1, tuning=Tuning(**tuning))


def failed_save(ckpt):
    """The error of a save, which must show no secret, even in its traceback."""
    with pytest.raises(StorageError) as raised:
        ckpt.save(2, {"epoch": 2})
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    return raised.value


def steps(location):
    return [checkpoint.step for checkpoint in checkpoints(location.uri, storage_options=location.options)]


def train(location, before_second_step=lambda: None, **tuning):
    """Run a loop of two steps, and return the last step that is stored."""
    with opened(location, **tuning) as ckpt:
        for number, _ in enumerate(ckpt.loop({}, 2)):
            if number == 1:
                ckpt.wait()
                before_second_step()
    return steps(location)[-1]
