"""A Trainer that is cut off after every step ends with the bits of one that was never interrupted."""

import os
import random
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback, default_data_collator

import cloudckpt
from cloudckpt._cli import main
from cloudckpt.integrations.transformers import CloudCheckpoint, resume
from tests.distributed.jobs import checkpointer, history, launch, load, steps
from tests.integrations.trainers import (
    BEST,
    During,
    as_rank,
    assert_alike,
    build,
    crash,
    preempt,
    signal_in,
    train,
    unbroken,
)

pytestmark = pytest.mark.filterwarnings("ignore")
LAST = 7


def masking(rows):
    """As a collator for masked language models does, with a draw from each global generator."""
    batch = default_data_collator(rows)
    mask = torch.rand(batch["input_ids"].shape) < 0.3
    batch["input_ids"] = batch["input_ids"].masked_fill(mask, random.randrange(8) + np.random.randint(8))
    return batch


class Stream(torch.utils.data.IterableDataset):
    """It has no length, and each pass starts at another row."""

    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(self.rows[self.epoch :] + self.rows[: self.epoch])


class DrawsBetweenEpochs(TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        torch.rand(1)

    on_epoch_end = on_epoch_begin


BY_LENGTH = {"train_sampling_strategy": "group_by_length"}
BY_EPOCH = {"eval_strategy": "epoch"}
# Unless a job says otherwise, an epoch is five batches and so three steps, of which the last is short.
JOBS = {
    "plateau": BY_EPOCH
    | {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    | {"metric_for_best_model": "distance", "greater_is_better": True},
    "lora by length": {"lora": True, "eval_strategy": "steps", "eval_steps": 2}
    | {"collator": masking, "gradient_accumulation_steps": 1, **BY_LENGTH},
    "masking a stream": {"collator": masking, "dataset": Stream, "rows": 12},
    "only the best": BEST
    | {"save_strategy": "best", "eval_strategy": "steps", "eval_steps": 1}
    | {"callbacks": lambda: [DrawsBetweenEpochs()]},
    "best of epochs": BEST | BY_EPOCH | {"save_strategy": "best"},
    "early stopping": BEST
    | {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "eval_on_start": True, "max_steps": 9}
    | {"callbacks": lambda: [EarlyStoppingCallback(3)], "restore_callback_states_from_checkpoint": True},
}


def cut_after_every_step(location, job, cut, settings=(), last=LAST, **more):
    options = {"rows": 10, "max_steps": last} | JOBS[job] | more
    callbacks = options.pop("callbacks", list)
    expected = unbroken(*callbacks(), **options)
    for step in range(1, last):
        with suppress(cloudckpt.Preempted, ZeroDivisionError):
            train(location, *callbacks(), cut(step), settings=settings, **options)
        assert steps(location) == list(range(1, step + 1))
    assert_alike(train(location, *callbacks(), settings=settings, **options), expected)
    assert (history(location)[-1].step, history(location)[-1].final) == (last, True)
    # Those launches took one step each. This one goes on into the following epochs.
    assert_alike(train(location, *callbacks(), settings={"resume": 2}, **options), expected)


def crash_after(step):
    return During(step + 1, crash)


@pytest.mark.parametrize("job", JOBS)
def test_a_preemption_in_every_step(local, job):
    cut_after_every_step(local, job, signal_in)


def test_a_stream_goes_on_where_it_ended_when_the_limit_is_raised(local):
    options = JOBS["masking a stream"] | {"lr_scheduler_type": "constant"}
    train(local, max_steps=4, **options)
    assert_alike(train(local, max_steps=LAST, **options), unbroken(max_steps=LAST, **options))


def test_a_loader_with_workers_resumes_in_mid_epoch(local):
    options = {"rows": 10, "max_steps": 5, "dataloader_num_workers": 1}
    preempt(local, signal_in(4), **options)
    assert steps(local) == [4]
    assert_alike(train(local, **options), unbroken(**options))


def test_a_crash_after_each_of_the_trainers_own_saves(local):
    cut_after_every_step(local, "plateau", crash_after, last=5, save_steps=1)


def on_two_ranks(rank, adapter, stream, s3, shared):
    as_rank(rank)
    options = {"per_device_train_batch_size": 1, "ddp_backend": "gloo"}
    cut = partial(cut_after_every_step, cut=crash_after, settings={"every": 1}, last=5, **options)
    cut(adapter, "plateau", lora=True, collator=masking, **BY_LENGTH)
    cut(stream, "masking a stream")

    own_draws = During(1, lambda: torch.manual_seed(rank))
    preempt(s3, own_draws, *[signal_in(2)] * rank, **options)  # each rank has a disk of its own
    with pytest.raises(cloudckpt.Preempted), checkpointer(s3) as ckpt:
        trainer = build(shared, [CloudCheckpoint(ckpt), *[signal_in(5)] * rank], **options)
        with resume(trainer) as folder:
            trainer.train(resume_from_checkpoint=folder)
    assert_alike(train(s3, **options), unbroken(own_draws, **options))


def test_two_ranks_with_their_own_disks_or_one_resume_exactly(new_location, s3, tmp_path):
    """All in one launch, since each rank takes long to import Transformers."""
    adapter = new_location("local")
    launch(2, on_two_ranks, adapter, new_location("local"), s3, tmp_path / "shared")
    assert steps(s3) == [3, 6, 10]
    assert list(load(s3, 3)["checkpoint"][1]) == ["rng_state_1.pth"]
    assert not load(s3, 6)["checkpoint"][1]

    assert main(["export", adapter.uri, f"{tmp_path}/out/"]) == 0
    assert {"adapter_model.safetensors", "rng_state_0.pth", "rng_state_1.pth"} < set(
        os.listdir(tmp_path / "out")
    )
