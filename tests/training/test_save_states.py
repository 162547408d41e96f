"""The transitions of `SaveState`."""

import threading

import pytest

from cloudckpt import Checkpointer, StorageError
from cloudckpt._engine.save import SaveState
from cloudckpt._engine.save_operation import SaveAttempt


def test_a_background_save_is_running_and_then_committed_until_it_is_finished(tmp_path, monkeypatch):
    gate, execute = threading.Event(), SaveAttempt.execute
    monkeypatch.setattr(SaveAttempt, "execute", lambda attempt: gate.wait(60) and execute(attempt))
    with Checkpointer(tmp_path) as checkpointer:
        saver, future = checkpointer._launch.saver, checkpointer.save_async(1, {"x": 1})
        states = [saver.state]
        gate.set()
        future.result()
        states.append(saver.state)
        checkpointer.wait()
        assert [*states, saver.state] == [SaveState.RUNNING, SaveState.COMMITTED, SaveState.IDLE]


def test_a_failure_is_raised_once_and_remembered_until_the_next_save(tmp_path, monkeypatch):
    def raise_storage_error(attempt):
        raise StorageError("injected")

    with Checkpointer(tmp_path) as checkpointer:
        saver = checkpointer._launch.saver
        with monkeypatch.context() as patch:
            patch.setattr(SaveAttempt, "execute", raise_storage_error)
            assert checkpointer.save_async(1, {"x": 1}).exception()
        assert saver.state is SaveState.FAILED
        with pytest.raises(StorageError, match="injected"):
            checkpointer.wait()
        checkpointer.wait()
        assert saver.state is SaveState.FAILURE_RAISED
        checkpointer.save(2, {"x": 1})
        assert saver.state is SaveState.IDLE
