"""A tiny real Trainer, and launches of it."""

import gc
import os
import signal
import tempfile

import peft
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import cloudckpt
from cloudckpt.integrations.transformers import CloudCheckpoint, resume
from tests.distributed.jobs import assert_same, checkpointer

# Each Trainer collects garbage, and half of a test's time would go to walking what the imports have made.
gc.freeze()

BEST = {"load_best_model_at_end": True, "metric_for_best_model": "distance", "greater_is_better": False}


class During(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.action()


def signal_in(step, number=signal.SIGTERM):
    return During(step, lambda: signal.raise_signal(number))


def crash():
    raise ZeroDivisionError


def build(output, callbacks, *, rows=16, lora=False, collator=None, dataset=list, **options):
    """By default, four steps an epoch on one rank. The nearer to step 4, the better the evaluation."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (rows, 8))]
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))
    defaults = {"max_steps": 10, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    defaults |= {"use_cpu": True, "disable_tqdm": True, "learning_rate": 0.01, "report_to": "none"}
    trainer = Trainer(
        model,
        TrainingArguments(output, **defaults | options),
        data_collator=collator,
        train_dataset=dataset(data),
        eval_dataset=data[:4],
        callbacks=list(callbacks),
        compute_metrics=lambda _: {"distance": abs(trainer.state.global_step - 4)},
    )
    return trainer


def as_rank(rank):
    """Tell the Trainer of the two ranks that `launch` has started."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="9")  # the group exists


def train(location, *callbacks, settings=(), **options):
    """One launch, on an empty disk."""
    with tempfile.TemporaryDirectory() as output, checkpointer(location, **dict(settings)) as ckpt:
        trainer = build(output, [CloudCheckpoint(ckpt), *callbacks], **options)
        with resume(trainer) as folder:
            trainer.train(resume_from_checkpoint=folder)
    return trainer


def preempt(location, *callbacks, **options):
    with pytest.raises(cloudckpt.Preempted) as leaving:
        train(location, *callbacks, **options)
    assert leaving.value.code == 143


def assert_as_unbroken(trainer, *callbacks, **options):
    assert_alike(trainer, unbroken(*callbacks, **options))


def unbroken(*callbacks, **options):
    """A Trainer that has never met cloudckpt, after its training."""
    with tempfile.TemporaryDirectory() as output:
        trainer = build(output, callbacks, **options)
        trainer.train()
    return trainer


def assert_alike(one, other):
    assert one.state.global_step == other.state.global_step
    assert_same(one.model.state_dict(), other.model.state_dict())
