import importlib
import os
import runpy
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
from transformers import EarlyStoppingCallback, GPT2LMHeadModel

import cloudckpt
from cloudckpt._cli import main
from cloudckpt.integrations.transformers import CloudCheckpoint, resume
from tests.distributed.jobs import assert_same, checkpointer, history, load, steps
from tests.integrations.reports import assert_each_launch_is_reported
from tests.integrations.trainers import (
    BEST,
    During,
    assert_alike,
    assert_as_unbroken,
    build,
    crash,
    preempt,
    signal_in,
    train,
    unbroken,
)
from tests.support.fault_proxy import stall, status

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLE = Path(__file__).parents[2] / "examples/transformers_trainer.py"
BY_STEPS = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1}


def test_preempted_twice_and_resumed_from_s3_ends_as_an_unbroken_run(s3):
    handler = signal.getsignal(signal.SIGTERM)
    preempt(s3, signal_in(3), save_steps=5)
    preempt(s3, signal_in(8, signal.SIGUSR1), save_steps=5)
    assert_as_unbroken(train(s3, During(8, crash), save_steps=5))
    assert [(c.step, c.final) for c in history(s3)] == [(3, False), (5, False), (8, False), (10, True)]
    assert signal.getsignal(signal.SIGTERM) == handler


def test_requests_and_time_limit_save_and_preempt_a_trainer(local, tmp_path):
    with pytest.raises(cloudckpt.Preempted), checkpointer(local) as ckpt:
        callbacks = [CloudCheckpoint(ckpt), During(2, ckpt.request_save), During(3, ckpt.request_preemption)]
        trainer = build(tmp_path / "output", callbacks)
        with resume(trainer) as directory:
            trainer.train(resume_from_checkpoint=directory)
    for _ in range(2):  # step 4 ends an epoch
        preempt(local, settings={"time_limit": "1ms"})
    assert steps(local) == [2, 3, 4, 5]
    assert_as_unbroken(train(local))


def test_a_preemption_in_the_last_step_of_an_epoch_keeps_its_evaluation(local):
    options = {"eval_strategy": "epoch", "save_strategy": "no"}
    preempt(local, signal_in(4), **options)
    assert history(local)[0].metrics["eval_distance"] == 0
    assert_as_unbroken(train(local, **options), **options)
    assert steps(local) == [4, 10]


@pytest.mark.parametrize("strategy", ["steps", "best"])
def test_the_best_model_is_loaded_at_the_end_though_its_checkpoint_was_pruned(local, strategy):
    options, settings = BEST | BY_STEPS | {"save_strategy": strategy}, {"keep_last": 1, "keep_best": 0}
    preempt(local, signal_in(7), settings=settings, **options)
    assert main(["prune", local.uri]) == 0  # a preempted job leaves that to the next
    assert steps(local) == [7]
    resumed = train(local, settings=settings, **options)
    expected = unbroken(**options)
    assert resumed.state.best_model_checkpoint.endswith("checkpoint-4")
    assert_alike(resumed, expected)
    assert_alike(train(local, settings=settings, **options), expected)


def test_the_trainers_best_is_the_runs_best_and_is_uploaded_once(local, tmp_path):
    trainer = train(local, settings={"keep_last": 1}, **BEST, **BY_STEPS)
    best, last = history(local)
    assert (best.step, last.step) == (4, 10)
    assert last.size - last.uploaded_bytes >= len(load(local)["best"]["model.safetensors"])

    checkpointer(local).restore({"checkpoint": cloudckpt.Folder(tmp_path)}, "best", only="checkpoint")
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path).state_dict(), trainer.model.state_dict())


def test_every_and_best_metric_make_the_trainer_save(local):
    settings = {"every": 7, "best_metric": "eval_distance"}
    train(local, settings=settings, eval_strategy="steps", eval_steps=3, save_strategy="no")
    assert steps(local) == [3, 7, 10]


def test_training_goes_on_and_rotates_a_folder_away_while_it_is_uploaded(s3, proxy_for, tmp_path):
    proxy = proxy_for(s3)
    proxy.on("write", "data/", status(503), times=None)

    def rotate():
        shutil.rmtree(tmp_path / "checkpoint-3")
        assert not steps(s3)
        proxy.heal()

    with pytest.raises(ZeroDivisionError), checkpointer(proxy.location) as ckpt:
        trainer = build(tmp_path, [CloudCheckpoint(ckpt), During(4, rotate), During(5, crash)], save_steps=3)
        with resume(trainer) as folder:
            trainer.train(resume_from_checkpoint=folder)
    assert steps(s3) == [3]
    assert_as_unbroken(train(s3))


def test_once_a_save_has_failed_training_does_not_wait_for_the_next(gcs, proxy_for):
    proxy = proxy_for(gcs)
    proxy.on("write", "manifests/", status(503))
    proxy.on("write", "manifests/", stall)

    def heal():
        assert steps(gcs) == []
        proxy.heal()

    train(proxy.location, During(10, heal), settings={"tuning": cloudckpt.Tuning(retry_for=0)}, save_steps=1)
    assert steps(gcs)[-1] == 10


def test_a_save_in_flight_is_finished_before_the_restore(gcs, proxy_for, tmp_path):
    proxy = proxy_for(gcs)
    proxy.on("write", "manifests/", status(403))
    with checkpointer(proxy.location) as ckpt:
        saving = ckpt.save_async(0, {})
        with (
            pytest.raises(cloudckpt.StorageError) as raised,
            resume(build(tmp_path, [CloudCheckpoint(ckpt)])),
        ):
            pass
        assert raised.value is saving.exception()


def test_the_trainers_own_save_on_sigterm_gives_way(local):
    handler = signal.getsignal(signal.SIGTERM)
    preempt(local, signal_in(3), enable_jit_checkpoint=True)
    assert [(c.step, c.final) for c in history(local)] == [(3, False)]
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_a_finished_run_trains_no_more_until_its_limit_is_raised(local, strategy):
    train(local, save_strategy=strategy)
    before = history(local)
    assert_as_unbroken(train(local, During(11, crash), save_strategy=strategy))
    assert history(local) == before
    assert train(local, save_strategy=strategy, max_steps=11).state.global_step == steps(local)[-1] == 11


def test_each_launch_says_how_it_starts_and_sends_its_events(local, caplog):
    def cut(location, **options):
        preempt(location, signal_in(2), max_steps=5, **options)

    assert_each_launch_is_reported(local, caplog, cut, partial(train, max_steps=5))


def test_a_rollback_in_the_old_output_dir_rotates_the_abandoned_folders_away(local, tmp_path):
    for last, settings in ((6, {}), (4, {"resume": 2})):
        with checkpointer(local, **settings) as ckpt:
            trainer = build(
                tmp_path, [CloudCheckpoint(ckpt)], max_steps=last, save_steps=1, save_total_limit=2
            )
            with resume(trainer) as folder:
                trainer.train(resume_from_checkpoint=folder)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-3", "checkpoint-4"]
    assert history(local)[-1].step == 4


def test_a_resume_leaves_no_backup_of_a_replaced_file_in_output_dir(local, tmp_path):
    train(local, max_steps=2)
    (weights_path := tmp_path / "checkpoint-2/model.safetensors").parent.mkdir()
    weights_path.write_bytes(b"of another launch")
    with checkpointer(local) as ckpt, resume(build(tmp_path, [CloudCheckpoint(ckpt)], max_steps=2)):
        assert weights_path.read_bytes() != b"of another launch"
    assert os.listdir(tmp_path) == ["checkpoint-2"] and not list(tmp_path.rglob(".cloudckpt-*"))


def test_early_stopping_keeps_its_count_and_ends_the_run_for_good(local):
    options = BEST | BY_STEPS | {"restore_callback_states_from_checkpoint": True, "max_steps": 20}
    preempt(local, EarlyStoppingCallback(3), signal_in(7), **options)
    assert train(local, EarlyStoppingCallback(3), **options).state.global_step == 10
    assert_as_unbroken(train(local, EarlyStoppingCallback(3), **options), EarlyStoppingCallback(3), **options)


def test_the_backup_resumes_a_run_whose_primary_is_lost(new_location):
    settings = {"backup": new_location("local").uri}
    preempt(new_location("local"), signal_in(6), settings=settings)
    assert_as_unbroken(train(new_location("local"), During(6, crash), settings=settings))


def test_a_second_job_fences_the_first(local):
    def take_over():
        with checkpointer(local) as other:
            other.save(1, {})

    with pytest.raises(cloudckpt.FencedError):
        train(local, During(2, take_over))
    assert steps(local) == [1]


def test_training_that_would_start_over_is_refused(local, tmp_path):
    preempt(local, signal_in(2))
    trainer = build(tmp_path, [CloudCheckpoint(checkpointer(local))])
    with pytest.raises(cloudckpt.ConfigError, match=r"outside resume\(\)"):
        trainer.train()
    with pytest.raises(cloudckpt.ConfigError, match="at step 2"), resume(trainer):
        trainer.train()
    with pytest.raises(cloudckpt.ConfigError, match="0 CloudCheckpoint"), resume(build(tmp_path, [])):
        pass
    with pytest.raises(cloudckpt.ConfigError, match="save_only_model"):
        train(local, save_only_model=True)
    assert steps(local) == [2]


@pytest.mark.parametrize("lora", [False, True])
def test_from_pretrained_takes_an_export_of_the_weights(local, tmp_path, lora):
    trainer = train(local, lora=lora, max_steps=2)
    assert main(["export", local.uri, f"{tmp_path}/model/", "--weights-only"]) == 0
    assert {file.suffix for file in (tmp_path / "model").iterdir()} <= {".json", ".safetensors", ".md"}
    if lora:
        loaded = peft.PeftModel.from_pretrained(build(tmp_path, []).model, tmp_path / "model")
    else:
        loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "model")
    assert_same(loaded.state_dict(), trainer.model.state_dict())


def test_an_export_gives_the_best_folder_or_one_that_the_trainer_resumes_alone(local, tmp_path):
    options = BEST | BY_STEPS
    best = train(local, **options).model.state_dict()
    for number, words in enumerate(["--checkpoint best", "--only best", "--checkpoint 4 --only best"]):
        assert main(["export", local.uri, f"{tmp_path}/{number}/", *words.split()]) == 0
        assert_same(GPT2LMHeadModel.from_pretrained(tmp_path / str(number)).state_dict(), best)

    assert main(["export", local.uri, f"{tmp_path}/checkpoint-2/", "--checkpoint", "2"]) == 0
    alone = build(tmp_path, [During(2, crash)], **options)
    alone.train(resume_from_checkpoint=True)
    assert_same(alone.model.state_dict(), best)


def test_the_trainer_is_left_as_it_was_found(local):
    options = BEST | BY_STEPS | {"save_strategy": "best", "eval_on_start": True}
    preempt(local, signal_in(3), **options)
    trainer = train(local, **options)
    assert trainer.args.eval_on_start
    assert not [name for name in vars(trainer) if callable(getattr(type(trainer), name, None))]


def test_the_example_runs_and_resumes(local, tmp_path, monkeypatch):
    for total in "35":
        arguments = ["--uri", local.uri, "--steps", total, "--output-dir", str(tmp_path / total)]
        monkeypatch.setattr(sys, "argv", ["", *arguments])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert steps(local) == [3, 5]


@pytest.mark.parametrize("missing", ["transformers", "accelerate"])
def test_without_the_framework_the_import_names_the_extra(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, "cloudckpt.integrations.transformers")
    with pytest.raises(ImportError, match=r"pip install '/path/to/cloudckpt\[transformers\]'"):
        importlib.import_module("cloudckpt.integrations.transformers")
