import json
import runpy
import time
from pathlib import Path

import pytest
import torch

import cloudckpt
from cloudckpt._cli import main
from tests.run.states import HASTY, job, save_steps, state_at, where
from tests.support import fault_proxy as faults


@pytest.fixture
def while_waiting(monkeypatch):
    """A list of functions. Each pause of the watcher calls the next, and a pause too many fails."""
    actions = []

    class Clock:
        monotonic = staticmethod(time.monotonic)
        sleep = staticmethod(lambda seconds: actions.pop(0)())

    monkeypatch.setattr("cloudckpt._api.functions.time", Clock)
    return actions


def test_it_waits_for_the_run_follows_it_and_ends_with_the_final_checkpoint(location, while_waiting, caplog):
    with job(location) as ckpt:
        while_waiting += [
            lambda: None,
            lambda: [ckpt.save(step, state_at(step)) for step in (1, 2)],
            lambda: None,
            lambda: ckpt.save(3, state_at(3), final=True),
        ]
        assert list(cloudckpt.watch(**where(location))) == cloudckpt.checkpoints(**where(location))
    assert len(cloudckpt.checkpoints(**where(location))) == 3
    assert caplog.text.count("no run at") == 1


def test_a_final_checkpoint_that_the_run_has_gone_on_from_does_not_end_it(tmp_path, while_waiting):
    ckpt = cloudckpt.Checkpointer(tmp_path)
    ckpt.save(1, {}, final=True)
    ckpt.save(2, {})
    while_waiting.append(lambda: ckpt.save(3, {}, final=True))
    assert [found.step for found in cloudckpt.watch(tmp_path)] == [1, 2, 3]


def test_a_slow_caller_is_not_handed_what_was_pruned_meanwhile(tmp_path, while_waiting):
    with cloudckpt.Checkpointer(tmp_path, keep_last=2) as ckpt:
        ckpt.save(1, {}), ckpt.save(2, {})
        watching = cloudckpt.watch(tmp_path, interval=1e-9)
        assert next(watching).step == 1
        ckpt.save(3, {}), ckpt.save(4, {}, final=True)
    assert [found.step for found in watching] == [3, 4]


def test_it_follows_a_run_that_is_deleted_and_begun_again_between_two_looks(tmp_path, while_waiting):
    def train(*steps):
        with cloudckpt.Checkpointer(tmp_path) as ckpt:
            for step in steps:
                ckpt.save(step, {}, final=step == 30)

    train(1, 2, 3)
    while_waiting += [lambda: (cloudckpt.remove(tmp_path, force=True), train(10, 20)), lambda: train(30)]
    assert [found.step for found in cloudckpt.watch(tmp_path)] == [1, 2, 3, 10, 20, 30]


def test_it_outlasts_an_outage_and_ends_at_a_refusal(gcs, proxy_for, while_waiting, caplog):
    proxy = proxy_for(gcs)
    save_steps(gcs, [1])
    proxy.on("*", "", faults.status(503), times=None)
    while_waiting += [lambda: None, proxy.heal, lambda: proxy.on("*", "", faults.status(403), times=None)]
    watching = cloudckpt.watch(**where(proxy.location), tuning=HASTY)
    assert next(watching).step == 1
    with pytest.raises(cloudckpt.StorageError, match="403"):
        next(watching)
    assert caplog.text.count("Still watching") == 1


def test_it_sees_what_only_the_backup_holds(tmp_path):
    with cloudckpt.Checkpointer(tmp_path / "lost", backup=tmp_path / "backup") as ckpt:
        ckpt.save(1, {}, final=True)
    assert [found.step for found in cloudckpt.watch(tmp_path / "new", backup=tmp_path / "backup")] == [1]


@pytest.mark.parametrize("interval", [0, "soon", -1])
def test_a_bad_interval_is_refused_at_the_call(tmp_path, interval):
    with pytest.raises(cloudckpt.ConfigError, match="interval"):
        cloudckpt.watch(tmp_path, interval=interval)


def test_the_command_prints_a_line_for_each(tmp_path, capsys):
    ckpt = cloudckpt.Checkpointer(tmp_path)
    first, last = ckpt.save(1, {}, metrics={"loss": 0.5}), ckpt.save(2, {}, final=True)
    assert main(["watch", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"step 1 ({first.id})  0 B  loss=0.5\nstep 2 ({last.id})  0 B  final\n"
    assert main(["watch", str(tmp_path), "--json"]) == 0
    assert [json.loads(line)["checkpoint"]["step"] for line in capsys.readouterr().out.splitlines()] == [1, 2]


def test_the_examples_evaluator_holds_a_checkpoint_while_the_trainer_goes_on(
    tmp_path, while_waiting, monkeypatch
):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/evaluator.py"))
    uri, load, kept = str(tmp_path), cloudckpt.load, []
    with cloudckpt.Checkpointer(uri, keep_last=1, best_metric="val_loss") as ckpt:
        model = example["build_model"]()
        ckpt.save(1, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})

    def load_late(*arguments, **options):
        if not kept:
            example["train_model"](uri, 300)
            kept.extend(found.step for found in cloudckpt.checkpoints(uri))
        return load(*arguments, **options)

    monkeypatch.setattr(cloudckpt, "load", load_late)
    while_waiting.append(lambda: None)
    example["score_checkpoints"](uri)
    assert kept == [1, 300]
    first, last = cloudckpt.checkpoints(uri)
    assert last.metrics["val_loss"] < first.metrics["val_loss"] and first.tags == last.tags == ()
