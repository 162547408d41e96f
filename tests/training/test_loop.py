import gc
import pickle
import time
import weakref

import numpy as np
import pytest
import torch

import cloudckpt
from cloudckpt import Checkpointer, ConfigError, FencedError, checkpoints


def count(folder, steps, body=lambda ckpt, step: None, **settings):
    """The steps that one launch yields. The state counts them too."""
    state, yielded = {"tensor": torch.zeros(()), "plain": 0}, []
    with Checkpointer(folder, **settings) as ckpt:
        for step in ckpt.loop(state, steps):
            assert state["tensor"] == state["plain"] == step
            yielded.append(step)
            state["tensor"] += 1
            if body(ckpt, step) == "break":
                break
            state["plain"] += 1
    return yielded


def saved(folder):
    return [(checkpoint.step, checkpoint.final) for checkpoint in checkpoints(folder)]


@pytest.mark.parametrize("every", [3, "3", " 3 steps"])
def test_it_saves_every_so_many_steps_and_ends_with_a_final_checkpoint(tmp_path, every):
    assert count(tmp_path, 7, every=every) == list(range(7))
    assert saved(tmp_path) == [(3, False), (6, False), (7, True)]


def test_it_saves_when_the_duration_has_passed(tmp_path, monkeypatch):
    real, skipped = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])

    def take_four_hours(ckpt, step):
        ckpt.wait()
        skipped[0] += 4 * 3600

    count(tmp_path, 8, take_four_hours, every="10h")
    assert saved(tmp_path) == [(3, False), (6, False), (8, True)]


def test_a_finished_job_yields_nothing_until_steps_is_raised(tmp_path):
    count(tmp_path, 3)
    assert count(tmp_path, 3) == count(tmp_path, 2) == []
    assert saved(tmp_path) == [(3, True)]
    assert count(tmp_path, 5) == [3, 4]


def test_start_numbers_only_a_fresh_run(tmp_path):
    assert list(Checkpointer(tmp_path).loop({}, 12, start=10)) == [10, 11]
    assert list(Checkpointer(tmp_path).loop({}, 13, start=5)) == [12]


def test_stop_saves_its_step_as_final_and_ends_the_run_for_good(tmp_path):
    assert count(tmp_path, None, lambda ckpt, step: step == 2 and ckpt.stop()) == [0, 1, 2]
    assert saved(tmp_path) == [(3, True)]
    assert count(tmp_path, 100) == []
    assert count(tmp_path, 4, resume=3) == [3]


def test_a_break_saves_the_state_as_it_is_and_the_save_in_flight_commits(tmp_path):
    count(tmp_path, 9, lambda _, step: step == 4 and "break", every=2)
    assert saved(tmp_path) == [(2, False), (4, False), (5, False)]
    assert cloudckpt.load(tmp_path) == {"tensor": 5, "plain": 4}
    assert count(tmp_path, 6) == [4, 5]


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit])
def test_an_exception_saves_no_half_step_and_the_save_in_flight_commits(tmp_path, kind):
    def fail(_, step):
        if step == 4:
            raise kind

    with pytest.raises(kind):
        count(tmp_path, 9, fail, every=2)
    assert count(tmp_path, 6) == [4, 5]


def test_a_new_best_is_saved_with_its_metrics_and_remembered_by_a_relaunch(tmp_path):
    def report(ckpt, step):
        ckpt.report(loss=torch.tensor([float("nan"), 5, 3, 4, 9, 3.5, 2, 8][step]))

    count(tmp_path, 5, report, best_metric="loss")
    count(tmp_path, 8, report, best_metric="loss")
    losses = [(checkpoint.step, checkpoint.metrics["loss"]) for checkpoint in checkpoints(tmp_path)]
    assert losses == [(2, 5), (3, 3), (5, 9), (7, 2), (8, 8)]
    assert cloudckpt.load(tmp_path, "best")["plain"] == 7


@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_a_metric_is_taken_when_it_is_reported(tmp_path, make):
    total = make(())

    def report(ckpt, step):
        total[...] = [3, 1, 2][step]
        ckpt.report(loss=total)
        total[...] = 0

    count(tmp_path, 3, report, best_metric="loss")
    assert [checkpoint.metrics["loss"] for checkpoint in checkpoints(tmp_path)] == [3, 1, 2]


def test_a_bad_metric_is_refused_when_reported_not_at_the_last_save(tmp_path):
    ckpt = Checkpointer(tmp_path)
    for _ in ckpt.loop({}, 1):
        with pytest.raises(ConfigError, match="'loss' is a Tensor"):
            ckpt.report(loss=torch.ones(2))
    assert saved(tmp_path) == [(1, True)]


def test_a_misspelt_best_metric_is_pointed_out(tmp_path, caplog):
    count(tmp_path, 2, lambda ckpt, _: ckpt.report(val_loss=1), best_metric="valloss")
    assert "Did you mean 'val_loss'" in caplog.text


@pytest.mark.parametrize("name", ["model", "optimizer", "scheduler", "scaler"])
def test_a_state_dict_is_refused_in_favour_of_its_object(tmp_path, name):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    owners = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    owners["scaler"] = torch.amp.GradScaler("cpu")
    with pytest.raises(ConfigError, match=rf"state\['all'\]\['{name}'\] is a state dict.*Pass the object"):
        Checkpointer(tmp_path).loop({"all": owners | {name: owners[name].state_dict()}}, 1)


def test_a_job_that_has_been_replaced_stops(tmp_path):
    def replace(_, step):
        if step == 0:
            count(tmp_path, 1)

    with pytest.raises(FencedError):
        count(tmp_path, 100, replace, every=2)
    assert saved(tmp_path) == [(1, True)]


def test_calls_out_of_place_say_so(tmp_path):
    ckpt = Checkpointer(tmp_path)
    for call in (ckpt.stop, ckpt.report):
        with pytest.raises(ConfigError, match="only inside loop"):
            call()
    for _ in ckpt.loop({}, 1):
        with pytest.raises(ConfigError, match="in a loop already"):
            next(ckpt.loop({}, 1))
    ckpt.close()
    with pytest.raises(ConfigError, match="is closed"):
        ckpt.save(2, {})


def test_a_relaunch_that_names_no_metric_still_saves_each_new_best(tmp_path):
    count(tmp_path, 2, lambda ckpt, step: ckpt.report(loss=5 + step), best_metric="loss")
    count(tmp_path, 6, lambda ckpt, step: ckpt.report(loss=1 if step == 3 else 9))
    assert cloudckpt.load(tmp_path, "best")["plain"] == 4


def test_a_break_after_stop_saves_the_final_checkpoint(tmp_path):
    count(tmp_path, 5, lambda ckpt, step: ckpt.stop() or "break")
    assert saved(tmp_path) == [(1, True)]


def test_the_relaunch_of_a_stopped_run_says_how_to_go_on(tmp_path, caplog):
    count(tmp_path, 5, lambda ckpt, step: ckpt.stop())
    assert count(tmp_path, 5) == []
    assert "resume=1" in caplog.text


def test_a_state_that_has_gained_a_key_resumes_unless_strict(tmp_path):
    count(tmp_path, 2)
    state = {"tensor": torch.zeros(()), "new": torch.ones(1)}
    with Checkpointer(tmp_path) as ckpt:
        with pytest.raises(cloudckpt.MismatchError, match="strict=False"):
            next(ckpt.loop(state, 3))
        assert list(ckpt.loop(state, 3, strict=False)) == [2]
    assert (state["tensor"], cloudckpt.load(tmp_path)["new"]) == (2, 1)


def test_starting_afresh_from_another_run_is_a_contradiction(tmp_path):
    with pytest.raises(ConfigError, match="init_from"):
        Checkpointer(tmp_path / "new", resume="none", init_from=tmp_path / "old")


@pytest.mark.parametrize("with_backup", [False, True])
def test_a_loop_that_has_ended_keeps_no_reference_to_the_state(tmp_path, with_backup):
    gc.disable()  # a cycle would hold tensors and loaders' workers until some later collection
    try:
        for steps in (3, 6):
            state = {"batches": cloudckpt.Batches([1, 2, 3])}
            alive = weakref.ref(state["batches"])
            with Checkpointer(tmp_path / "run", backup=tmp_path / "backup" if with_backup else None) as ckpt:
                list(ckpt.loop(state, steps))
            del state
            assert alive() is None
    finally:
        gc.enable()


def test_preempted_can_leave_a_process_pool():
    assert pickle.loads(pickle.dumps(cloudckpt.Preempted())).code == 143
