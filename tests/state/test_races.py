"""State that changes while it is being saved: the checkpoint holds the old values, or there is none."""

import os
import shutil
import threading
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch

import cloudckpt
from tests.state.support import Holder, every_value, exact


@pytest.fixture
def held_back(monkeypatch):
    """Within it, a background save does not begin until the block ends."""

    @contextmanager
    def hold():
        go, run = threading.Event(), threading.Thread.run
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "run", lambda thread: (go.wait(), run(thread)))
            try:
                yield
            finally:
                go.set()

    return hold


def wreck(value):
    if isinstance(value, torch.Tensor):
        dense = value.detach()
        dense = (
            dense if value.layout is torch.strided else dense._values() if value.is_sparse else dense.values()
        )
        dense.untyped_storage().fill_(1)
    elif isinstance(value, np.ndarray):
        value[...] = np.zeros((), value.dtype)
    elif isinstance(value, bytearray):
        value[:] = b"\1" * len(value)
    elif isinstance(value, dict) or (hasattr(value, "__dict__") and not isinstance(value, os.PathLike)):
        items = value if isinstance(value, dict) else vars(value)
        wreck(list(items.values()))
        items.clear()
    elif hasattr(value, "clear"):
        for item in value:
            wreck(item)
        value.clear()


def test_every_kind_of_value_may_change_once_save_async_returns(uri, held_back):
    state = every_value() | {"object": Holder(items=[1], t=torch.ones(2)), "own": cloudckpt.PerRank([1])}
    with cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.save(0, {})
        with held_back():
            future = checkpointer.save_async(1, state)
            wreck(state)
            assert not future.done()
    expected = every_value() | {"object": {"items": [1], "t": torch.ones(2)}, "own": [1]}
    assert exact(cloudckpt.load(uri)) == exact(expected)


def test_training_on_does_not_alter_the_parameters_or_step_counts_being_saved(uri, held_back):
    model = torch.nn.Linear(300, 300)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(torch.randn(300)).sum().backward()
        optimizer.step()
        return exact({"model": model.state_dict(), "optimizer": optimizer.state_dict()})

    expected = {}
    with cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.save(0, {})
        for number in (1, 2):  # the second reuses the buffers of the first
            expected[number] = step()
            with held_back():
                checkpointer.save_async(number, {"model": model, "optimizer": optimizer})
                step()
            checkpointer.wait()
    assert {number: exact(cloudckpt.load(uri, number)) for number in expected} == expected


def test_a_snapshot_that_does_not_fit_is_saved_before_the_call_returns(uri, monkeypatch):
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=1000))
    with cloudckpt.Checkpointer(uri) as checkpointer:
        assert checkpointer.save_async(1, {"x": torch.ones(1000)}).done()
    assert cloudckpt.load(uri)["x"].sum() == 1000


def test_files_may_be_deleted_and_small_ones_rewritten_once_save_async_returns(uri, tmp_path, held_back):
    folder, files = tmp_path / "files", {"small": b"old", "large": bytes(2 << 20)}
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    with cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.save(0, {})
        with held_back():
            checkpointer.save_async(1, {"files": cloudckpt.Folder(folder)})
            (folder / "small").write_bytes(b"new")
            shutil.rmtree(folder)
    assert cloudckpt.load(uri) == {"files": files}


def test_a_large_file_that_is_rewritten_fails_the_save(uri, tmp_path, held_back):
    file = tmp_path / "files" / "large"
    file.parent.mkdir()
    file.write_bytes(bytes(2 << 20))
    os.utime(file, (0, 0))
    with cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.save(0, {})
        with held_back():
            checkpointer.save_async(1, {"files": cloudckpt.Folder(file.parent)})
            file.write_bytes(b"\1" * (2 << 20))
        with pytest.raises(cloudckpt.MismatchError, match="large changed"):
            checkpointer.wait()
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(uri)] == [0]


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, torch.Tensor.t])
def test_a_tensor_that_changes_during_a_blocking_save_commits_nothing(uri, monkeypatch, layout):
    tensor, fsync = layout(torch.zeros(300, 300)), os.fsync
    with cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.save(1, {"x": tensor})
        tensor += 1
        with monkeypatch.context() as patch, pytest.raises(cloudckpt.MismatchError, match="changed while"):
            patch.setattr(os, "fsync", lambda file: (tensor.add_(1), fsync(file)))
            checkpointer.save(2, {"x": tensor})
        assert not cloudckpt.load(uri)["x"].any()
        checkpointer.save(2, {"x": tensor})
    assert torch.equal(cloudckpt.load(uri)["x"], tensor)
