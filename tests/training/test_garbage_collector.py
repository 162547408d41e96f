"""A save or restore pauses the garbage collector, and the pause must not outlast it in any process."""

import gc
import weakref
from contextlib import ExitStack

import pytest
import torch

from cloudckpt import Checkpointer
from tests.training import worker_jobs
from tests.training.launcher import finish
from tests.training.worker_jobs import collector_runs, held_on_a_thread, save_or_restore


@pytest.fixture(autouse=True)
def collector_settings():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)
    gc.enable()


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("from_another_thread", [False, True])
@pytest.mark.parametrize("call", ["save", "restore"])
def test_a_worker_forked_in_a_pause_collects_as_the_user_chose(tmp_path, call, from_another_thread, enabled):
    job = finish(worker_jobs.start_a_worker_in_a_pause, tmp_path, call, from_another_thread, enabled)
    assert (set(job.told("parent")), set(job.told("worker"))) == ({False}, {enabled})


def test_a_child_forked_in_a_pause_has_pauses_of_its_own(tmp_path):
    assert finish(worker_jobs.save_in_a_child_forked_in_a_pause, tmp_path).told("child") == [False, True]


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("ends_first", [0, 1])
def test_overlapping_pauses_last_until_both_end_and_change_no_setting(tmp_path, ends_first, enabled):
    gc.set_threshold(901, 11, 12)
    settings = gc.get_threshold()
    gc.enable() if enabled else gc.disable()
    with ExitStack() as save, ExitStack() as restore:
        save.enter_context(held_on_a_thread(tmp_path / "a", "save"))
        restore.enter_context(held_on_a_thread(tmp_path / "b", "restore"))
        (save, restore)[ends_first].close()
        assert not collector_runs()
    assert (collector_runs(), gc.isenabled(), gc.get_threshold()) == (enabled, enabled, settings)


def test_what_the_user_sets_during_a_pause_is_kept(tmp_path):
    save_or_restore(tmp_path, "save", lambda: (gc.disable(), gc.set_threshold(901)))
    assert (gc.isenabled(), gc.get_threshold()[0]) == (False, 901)


def test_a_resumed_loop_leaves_no_cycle_that_holds_the_state(tmp_path):
    gc.disable()
    for epochs in (1, 2):
        model = torch.nn.Linear(1, 1)
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        with Checkpointer(tmp_path) as ckpt:
            for _ in ckpt.epochs(state, [1], epochs):
                model(torch.ones(1)).sum().backward()
                state["optimizer"].step()
        weight = weakref.ref(model.weight)
        del model, state, _
    assert weight() is None
