"""The jobs whose runs are stored in v2_frameworks: real models, adapters, and frameworks on two ranks.

Each job trains in the current directory from wherever its run stands, and returns a `Trace` for each rank.
Floating-point results differ between CPUs, so a trace has exact digests only of values that were restored.
"""

import hashlib
import os
import signal
from contextlib import suppress
from functools import partial
from typing import TypedDict

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.utils.data import DataLoader, IterableDataset

import cloudckpt
from cloudckpt.integrations.dcp import StorageReader, StorageWriter
from tests.distributed.jobs import launch
from tests.format.jobs import LAST_STEP, QUIET, STORED_STEP

BEST_STEP = 4
HYPERPARAMETERS = {"width": 4, "options": {"betas": (0.9, 0.95), "activation": "tanh"}}


class Trace(TypedDict):
    restored: str  # the digest of the weights and the optimizer's state before step STORED_STEP
    inputs: list  # of each forward pass: the step, the learning rate, the batch and a random number
    losses: list[float]  # of each forward pass
    best: str | None  # the digest of the weights that the Trainer loads at the end


def compute_digest(tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        digest.update(whole.detach().double().numpy().tobytes())
    return digest.hexdigest()


class Recorder:
    """Builds a `Trace`. With `interrupt`, it raises SIGTERM so that the job saves at STORED_STEP."""

    def __init__(self, interrupt, rank_count=1):
        self.trace = Trace(restored="", inputs=[], losses=[], best=None)
        self._signal_step = STORED_STEP - rank_count if interrupt else None  # two ranks take a step to agree

    def record_forward_pass(self, step, model, optimizer, batch, loss):
        if step == STORED_STEP and not self.trace["restored"]:
            moments = (
                state[key]
                for p in model.parameters()
                for state in [optimizer.state.get(p, {})]
                for key in sorted(state)
            )
            self.trace["restored"] = compute_digest([*model.parameters(), *moments])
        if step >= STORED_STEP:
            learning_rate = round(optimizer.param_groups[0]["lr"], 12)
            self.trace["inputs"].append([step, learning_rate, batch.tolist(), int(torch.randint(100, ()))])
            self.trace["losses"].append(loss.item())
        if step == self._signal_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return loss


def create_token_rows(count):
    return (
        torch.arange(count).view(-1, 1) + torch.arange(6) ** 2 * torch.arange(count).view(-1, 1) // 3
    ) % 16


class TokenStream(IterableDataset):
    def __iter__(self):
        return ({"input_ids": row, "labels": row} for row in create_token_rows(16))


def create_llama(seed, with_lora):
    import peft
    import transformers

    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=8,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    if not with_lora:
        return model
    for parameter in model.parameters():  # the base model is not stored, so it cannot depend on the seed
        parameter.data.view(-1).copy_(torch.arange(parameter.numel()) % 7 / 8 - 0.25)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def train_llama(uri, seed, interrupt, *, with_lora=False, rank_count=1):
    """The full model reads a list and ends with its best weights. The adapter reads a stream."""
    import transformers

    from cloudckpt.integrations.transformers import CloudCheckpoint, resume

    recorder = Recorder(interrupt, rank_count)

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, *arguments, **options):
            result = super().compute_loss(model, inputs, *arguments, **options)
            if model.training:
                step, batch = self.state.global_step, inputs["input_ids"]
                recorder.record_forward_pass(step, self.model, self.optimizer, batch, result)
            return result

        def _get_train_sampler(self, dataset):  # how the Trainer shuffles may change with its version
            return torch.utils.data.SequentialSampler(dataset)

    evaluation = {"eval_strategy": "steps", "eval_steps": BEST_STEP, "save_steps": BEST_STEP}
    evaluation |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=LAST_STEP,
        per_device_train_batch_size=2 // rank_count,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        weight_decay=0.1,
        warmup_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **({} if with_lora else evaluation),
    )
    with suppress(cloudckpt.Preempted), cloudckpt.Checkpointer(uri) as checkpointer:
        trainer = Trainer(
            create_llama(seed, with_lora),
            arguments,
            train_dataset=TokenStream() if with_lora else list(TokenStream()),
            eval_dataset=list(TokenStream())[:2],
            compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - BEST_STEP)},
            callbacks=[CloudCheckpoint(checkpointer)],
        )
        torch.manual_seed(seed + arguments.process_index)
        with resume(trainer) as directory:
            trainer.train(resume_from_checkpoint=directory)
        recorder.trace["best"] = None if with_lora else compute_digest(trainer.model.parameters())
    return recorder.trace


def define_lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, width, options):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(6, width)

        def training_step(self, batch):
            loss = self.layer(batch / 16).tanh().square().mean()
            self.log(
                "score", -abs(self.global_step - BEST_STEP), on_step=False, on_epoch=True, sync_dist=True
            )
            return self.recorder.record_forward_pass(
                self.global_step, self, self.optimizers(False), batch, loss
            )

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, self.hparams.options["betas"])

    return Module


def train_lightning(uri, seed, interrupt):
    """With DDP and hyperparameters. The stored state of EarlyStopping ends it after the third epoch."""
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping

    from cloudckpt.integrations.lightning import CloudCheckpoint

    torch.manual_seed(seed + int(os.environ["RANK"]))
    module = define_lightning_module()(**HYPERPARAMETERS)
    module.recorder = Recorder(interrupt, rank_count=2)
    with suppress(cloudckpt.Preempted), cloudckpt.Checkpointer(uri) as checkpointer:
        callbacks = [
            EarlyStopping("score", min_delta=2, patience=2, mode="max"),
            CloudCheckpoint(checkpointer),
        ]
        trainer = lightning.Trainer(
            max_epochs=9, accelerator="cpu", strategy="ddp", devices=2, callbacks=callbacks, **QUIET
        )
        trainer.fit(module, DataLoader(create_token_rows(16), batch_size=2))
    return module.recorder.trace


def train_sharded_dcp(uri, seed, interrupt):
    """FSDP2 through `torch.distributed.checkpoint`, which stores no random state."""
    torch.manual_seed(seed)
    model, recorder, start = nn.Linear(6, 3), Recorder(False), 0
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def get_state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    with cloudckpt.Checkpointer(uri) as checkpointer:
        reader = StorageReader(checkpointer)
        if reader.checkpoint:
            start, state = reader.checkpoint.step, get_state()
            dcp.load(state, storage_reader=reader)
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        for step in range(start, STORED_STEP if interrupt else LAST_STEP):
            torch.manual_seed(step)
            batch = create_token_rows(2 * LAST_STEP)[2 * step + int(os.environ["RANK"])]
            loss = model(batch / 16).square().mean()
            loss.backward()
            recorder.record_forward_pass(step, model, optimizer, batch, loss)
            optimizer.step()
            optimizer.zero_grad()
        dcp.save(get_state(), storage_writer=StorageWriter(checkpointer, step + 1, final=not interrupt))
    return recorder.trace


def run_alone(train, uri, seed, interrupt=False):
    return [train(uri, seed, interrupt)]


def run_on_two_ranks(train, uri, seed, interrupt=False):
    return launch(2, _run_rank, os.getcwd(), train, uri, seed, interrupt)


def _run_rank(rank, working_directory, train, *arguments):
    os.chdir(working_directory)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="9")  # the process group exists already
    return train(*arguments)


JOBS = {
    "llama": partial(run_alone, train_llama),
    "llama_lora": partial(run_alone, partial(train_llama, with_lora=True)),
    "llama_two_ranks": partial(run_on_two_ranks, partial(train_llama, rank_count=2)),
    "lightning_two_ranks": partial(run_on_two_ranks, train_lightning),
    "dcp_two_ranks": partial(run_on_two_ranks, train_sharded_dcp),
}
