import re
import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import cloudckpt
from cloudckpt import compat
from cloudckpt._tools.importers.importer import import_checkpoints
from cloudckpt.compat import get_last_checkpoint_file_name, load_checkpoint, save_checkpoint
from tests.legacy.old_files import network, save_epoch, train


@pytest.fixture(autouse=True)
def relaunch():
    """Forgets what a new process would not know."""

    def forget():
        while compat._checkpointers:
            compat._checkpointers.popitem()[1][0].close()

    yield forget
    forget()


def script(logdir, epochs, backup=None):
    """The usual training script."""
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    start = step = 0
    if name := get_last_checkpoint_file_name(logdir, backup):
        start, step = load_checkpoint(name, model, optimizer)
    for epoch in range(start, epochs):
        train(model, optimizer, range(step, step + 2))
        step += 2
        save_checkpoint(logdir, epoch, step, model, optimizer, backup)
    return model.state_dict()


def test_a_relaunched_script_ends_like_an_unbroken_one(run, tmp_path, relaunch):
    script(run, 2)
    relaunch()
    assert_close(script(run, 4), script(tmp_path / "unbroken", 4), rtol=0, atol=0)
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(run)] == [2, 4, 6, 8]


def test_the_backup_alone_is_enough_as_soon_as_a_save_returns(run, tmp_path, s3, monkeypatch, relaunch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
    assert get_last_checkpoint_file_name(run, s3.uri) is None
    script(run, 2, s3.uri)
    assert len(cloudckpt.checkpoints(s3.uri)) == 2
    relaunch()
    shutil.rmtree(run)
    assert_close(script(run, 3, s3.uri), script(tmp_path / "unbroken", 3), rtol=0, atol=0)


def test_a_wrapped_model_loads_bare_by_name_and_without_an_optimizer(run):
    model = network()
    first = save_checkpoint(run, 4, 0, nn.DataParallel(model), torch.optim.Adam(model.parameters()))
    save_checkpoint(f"{run}/", 5, 0, network(seed=2), None)
    other = network(seed=1)
    assert load_checkpoint(first, other, None) == (5, 0)
    assert_close(other.state_dict(), model.state_dict())
    assert load_checkpoint(run, other, None) == (6, 0)


def test_a_backup_can_be_named_in_some_calls_only(run, tmp_path):
    for epoch, backup in enumerate([None, tmp_path / "backup", None]):
        save_checkpoint(run, epoch, epoch, network(), None, backup)
    assert cloudckpt.load(tmp_path / "backup")["epoch"] == 2


def test_a_replaced_script_stays_fenced(run):
    save_checkpoint(run, 0, 1, network(), None)
    with cloudckpt.Checkpointer(run) as successor:
        successor.save(2, {"model": network()})
    for step in (3, 4):
        with pytest.raises(cloudckpt.FencedError):
            save_checkpoint(run, 1, step, network(), None)


def test_a_script_that_never_loaded_cannot_bury_a_run(run, relaunch):
    script(run, 2)
    relaunch()
    assert get_last_checkpoint_file_name(run)
    with pytest.raises(cloudckpt.ConfigError, match="without having restored"):
        save_checkpoint(run, 0, 2, network(), None)


def test_a_damaged_last_checkpoint_gives_the_one_before(run, relaunch):
    script(run, 2)
    relaunch()
    max((run / "data").iterdir()).write_bytes(b"")
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    assert load_checkpoint(get_last_checkpoint_file_name(run), model, optimizer) == (1, 2)


def test_an_empty_run_cannot_be_loaded(run):
    with pytest.raises(cloudckpt.NotFoundError):
        load_checkpoint(run, network(), None)


def test_old_files_give_the_import_command_and_never_a_fresh_start(old, run):
    path = save_epoch(old, 7)
    for call in (
        lambda: get_last_checkpoint_file_name(old),
        lambda: get_last_checkpoint_file_name(run, backup=old),
        lambda: save_checkpoint(old, 0, 1, network(), None),
        lambda: load_checkpoint(old, network(), None),
        lambda: load_checkpoint(path, network(), None),
    ):
        with pytest.raises(cloudckpt.ConfigError, match=re.escape(f"cloudckpt import {old}")):
            call()
    assert [*old.iterdir()] == [path]


def test_a_script_carries_on_from_its_imported_folder(old, run, tmp_path):
    model = network()
    train(model, optimizer := torch.optim.Adam(model.parameters()), range(4))
    contents = {"state_dict": model.state_dict(), "optimizer": optimizer.state_dict(), "ema": torch.ones(2)}
    torch.save({"epoch": 1, "global_step": 4, **contents}, old / "epoch-0001.pth")
    import_checkpoints(old, run)
    assert_close(script(run, 3), script(tmp_path / "unbroken", 3), rtol=0, atol=0)
    assert import_checkpoints(old, run).skipped == ["epoch-0001.pth"]
