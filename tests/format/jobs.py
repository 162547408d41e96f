"""The training jobs whose runs are stored in v1_jobs and v2_jobs. They use only the public API.

Each job trains from wherever its run stands and returns, for each rank, a trace of what it saw. All the
arithmetic is on small integers and their halves, so a trace is the same on every CPU.
"""

import os
import random
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, DistributedSampler

import cloudckpt
from cloudckpt import compat
from cloudckpt.integrations.dcp import StorageReader, StorageWriter
from tests.distributed.jobs import launch

STORED = Path(__file__).with_name("v1_jobs")
# An epoch and a period of the schedule are both four steps, so the runs stop in the middle of the second.
PERIOD, STORED_STEP, LAST_STEP = 4, 6, 13
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}  # for Lightning


def rows(count):
    return torch.arange(count * 3, dtype=torch.float64).view(count, 3)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, batch, noise=0):
        self.calls += 1
        return (self.weight * (batch + noise)).sum()


class Learner:
    """A model and its optimizer, and the trace: their values before each step, and at the end."""

    def __init__(self, seed, interrupt, signal_in=STORED_STEP - 1):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        self.model = Model()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.5)
        self.trace, self._signal_in = [], signal_in if interrupt else None

    def scheduler(self):
        return torch.optim.lr_scheduler.StepLR(self.optimizer, PERIOD, gamma=0.5)

    def note(self, step, **more):
        momentum = self.optimizer.state.get(self.model.weight, {}).get("momentum_buffer")
        values = {
            "weight": self.model.weight.tolist(),
            "calls": self.model.calls.item(),
            "momentum": None if momentum is None else momentum.tolist(),
            "lr": self.optimizer.param_groups[0]["lr"],
        }
        self.trace.append({"step": step, **values, **more})

    def loss(self, step, batch, model=None, **more):
        """With noise from each global generator. An interrupted job gets its SIGTERM here, in mid-step."""
        draws = [random.randrange(100), int(np.random.randint(100)), int(torch.randint(100, ()))]
        self.note(step, batch=batch.tolist(), draws=draws, **more)
        if step == self._signal_in:
            os.kill(os.getpid(), signal.SIGTERM)
        return (model or self.model)(batch, sum(draws))

    def update(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def plain_step(self, step):
        """For the APIs that restore no generator, scheduler or data position."""
        self.note(step)
        self.update(self.model(rows(LAST_STEP)[step]))
        if (step + 1) % PERIOD == 0:
            self.optimizer.param_groups[0]["lr"] /= 2


def loop_job(primary, backup, seed, interrupt=False):
    learner = Learner(seed, interrupt)
    scheduler = learner.scheduler()
    batches = cloudckpt.Batches(DataLoader(rows(2 * PERIOD), batch_size=2, shuffle=True))
    state = {"model": learner.model, "optimizer": learner.optimizer, "scheduler": scheduler, "data": batches}
    with suppress(cloudckpt.Preempted), cloudckpt.Checkpointer(primary, backup=backup) as ckpt:
        for step in ckpt.loop(state, LAST_STEP):
            learner.update(learner.loss(step, next(batches), epoch=batches.epoch))
            scheduler.step()
        learner.note(step + 1)
    return [learner.trace]


class Passes:
    """A loader of five batches that keeps its own position, and has other rows in each pass."""

    def __init__(self):
        self.passes, self.taken = 0, 0

    def __iter__(self):
        while self.taken < 5:
            self.taken += 1
            yield rows(5)[self.taken - 1] + self.passes
        self.passes, self.taken = self.passes + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def epochs_job(primary, backup, seed, interrupt=False):
    """An epoch is three steps, and its last leaves a gradient behind. The run is stored between two."""
    learner = Learner(seed, interrupt)
    state = {"model": learner.model, "optimizer": learner.optimizer, "step": 0}
    with suppress(cloudckpt.Preempted), cloudckpt.Checkpointer(primary, backup=backup) as ckpt:
        for epoch, batches in ckpt.epochs(state, Passes(), accumulate=2):
            for index, batch in enumerate(batches, batches.start):
                if index % 2:
                    learner.update(learner.model(batch))
                else:
                    learner.loss(state["step"], batch, epoch=epoch).backward()
                    state["step"] += 1
                if state["step"] == LAST_STEP:
                    ckpt.stop()
        learner.note(state["step"])
    return [learner.trace]


def accelerate_job(primary, backup, seed, interrupt=False):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    learner, accelerator = Learner(seed, interrupt), Accelerator(cpu=True)
    loader = DataLoader(rows(2 * PERIOD), batch_size=2, shuffle=True)
    objects = learner.model, learner.optimizer, learner.scheduler(), loader
    model, optimizer, scheduler, loader = accelerator.prepare(*objects)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "accelerator": accelerator}
    try:
        with suppress(cloudckpt.Preempted), cloudckpt.Checkpointer(primary, backup=backup) as ckpt:
            for epoch, batches in ckpt.epochs(state, loader):
                for step, batch in enumerate(batches, epoch * PERIOD + batches.start):
                    with accelerator.accumulate(model):
                        learner.update(learner.loss(step, batch, model, accumulated=accelerator.step))
                        scheduler.step()
                    if step + 1 == LAST_STEP:
                        ckpt.stop()
            learner.note(step + 1)
    finally:  # Accelerate keeps these for the whole process
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    return [learner.trace]


def two_ranks_job(primary, backup, seed, interrupt=False):
    return launch(2, _one_rank, os.path.abspath(primary), os.path.abspath(backup), seed, interrupt)


def _one_rank(rank, primary, backup, seed, interrupt):
    learner = Learner(seed + rank, interrupt, signal_in=STORED_STEP - 2)  # ranks take a step to agree
    model, scheduler = nn.parallel.DistributedDataParallel(learner.model), learner.scheduler()
    data, seen = rows(4 * PERIOD), torch.zeros(3, dtype=torch.float64)
    batches = cloudckpt.Batches(DataLoader(data, batch_size=2, sampler=DistributedSampler(data)))
    state = {"model": model, "optimizer": learner.optimizer, "scheduler": scheduler, "data": batches}
    state["seen"] = cloudckpt.PerRank(seen)
    with suppress(cloudckpt.Preempted), cloudckpt.Checkpointer(primary, backup=backup) as ckpt:
        for step in ckpt.loop(state, LAST_STEP):
            batch = next(batches)
            learner.update(learner.loss(step, batch, model, seen=seen.tolist()))
            scheduler.step()
            seen += batch.sum(dim=0)
        learner.note(step + 1, seen=seen.tolist())
    return learner.trace


def compat_job(primary, backup, seed, interrupt=False):
    """An epoch is two steps here, and the script saves at the end of the launch."""
    learner, first_epoch, step = Learner(seed, interrupt), 0, 0
    objects = learner.model, learner.optimizer
    if name := compat.get_last_checkpoint_file_name(primary, backup):
        first_epoch, step = compat.load_checkpoint(name, *objects)
    for epoch in range(first_epoch, LAST_STEP // 2 + 1):
        for _ in range(min(2, LAST_STEP - step)):
            learner.plain_step(step)
            learner.trace[-1]["epoch"] = epoch
            step += 1
        if interrupt and step == STORED_STEP:
            break
    else:
        learner.note(step)
    compat.save_checkpoint(primary, epoch, step, *objects, backup=backup)
    return [learner.trace]


def dcp_job(primary, backup, seed, interrupt=False):
    learner, start = Learner(seed, interrupt), 0
    objects = learner.model, learner.optimizer

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(*objects), strict=True))

    with cloudckpt.Checkpointer(primary, backup=backup) as ckpt:
        reader = StorageReader(ckpt)
        if reader.checkpoint:
            start, loaded = reader.checkpoint.step, state()
            dcp.load(loaded, storage_reader=reader)
            set_state_dict(*objects, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        for step in range(start, STORED_STEP if interrupt else LAST_STEP):
            learner.plain_step(step)
        dcp.save(state(), storage_writer=StorageWriter(ckpt, step + 1, final=not interrupt))
    if not interrupt:
        learner.note(step + 1)
    return [learner.trace]


def lightning_job(primary, backup, seed, interrupt=False, extras=False):
    """With `extras`, the trace also shows what Lightning's own checkpoint leaves out."""
    import lightning
    import torchmetrics

    from cloudckpt.integrations.lightning import CloudCheckpoint

    learner = Learner(seed, interrupt)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = learner.model

        def training_step(self, batch):
            loss = learner.loss(self.global_step, batch, epoch=self.current_epoch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return [learner.optimizer], [{"scheduler": learner.scheduler(), "interval": "step"}]

    class WithExtras(Module):
        def __init__(self):
            super().__init__()
            self.total = torchmetrics.SumMetric()

        def training_step(self, batch):
            loss = super().training_step(batch)
            self.total.update(batch.sum())
            self.log("rows", batch.sum(), on_step=False, on_epoch=True, reduce_fx="sum")
            if self.global_step == 1:
                self.model.eval()
            learner.trace[-1].update(total=self.total.compute().item(), training=self.model.training)
            return loss

        def on_train_epoch_end(self):
            learner.trace[-1]["rows"] = self.trainer.callback_metrics["rows"].item()

    module = WithExtras() if extras else Module()
    with suppress(cloudckpt.Preempted), cloudckpt.Checkpointer(primary, backup=backup) as ckpt:
        trainer = lightning.Trainer(
            max_steps=LAST_STEP, accelerator="cpu", callbacks=[CloudCheckpoint(ckpt)], **QUIET
        )
        trainer.fit(module, DataLoader(rows(2 * PERIOD), batch_size=2, shuffle=True))
        learner.note(trainer.global_step)
    return [learner.trace]


def pruned_lightning_job(primary, backup, seed, interrupt=False):
    """It reads two loaders, and each epoch prunes one more weight of a layer that the seed has filled."""
    import lightning
    from lightning.pytorch.callbacks import ModelPruning

    from cloudckpt.integrations.lightning import CloudCheckpoint

    learner = Learner(seed, interrupt)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.layer = learner.model, nn.Linear(5, 1, bias=False)
            self.layer.weight.data.copy_(torch.randperm(5) + 1)

        def training_step(self, batch):
            return learner.loss(self.global_step, sum(batch), pruned=self.layer(torch.eye(5)).tolist())

        def configure_optimizers(self):
            return learner.optimizer

    loaders = [DataLoader(rows(2 * PERIOD) * scale, batch_size=2, shuffle=True) for scale in (1, 100)]
    with suppress(cloudckpt.Preempted), cloudckpt.Checkpointer(primary, backup=backup) as ckpt:
        module = Module()
        callbacks = [
            ModelPruning("l1_unstructured", [(module.layer, "weight")], amount=1),
            CloudCheckpoint(ckpt),
        ]
        trainer = lightning.Trainer(max_steps=LAST_STEP, accelerator="cpu", callbacks=callbacks, **QUIET)
        trainer.fit(module, loaders)
        learner.note(trainer.global_step)
    return [learner.trace]


def transformers_job(primary, backup, seed, interrupt=False):
    """Writes to `output` in the current folder. The Trainer stores that path, so it is relative."""
    import transformers

    from cloudckpt.integrations.transformers import CloudCheckpoint, resume

    learner = Learner(seed, interrupt)

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return learner.loss(self.state.global_step, inputs["batch"], model)

        def _get_train_sampler(self, dataset):  # how the Trainer shuffles may change with its version
            return torch.utils.data.SequentialSampler(dataset)

    arguments = transformers.TrainingArguments(
        "output",
        max_steps=LAST_STEP,
        per_device_train_batch_size=2,
        max_grad_norm=0,  # clipping is not exact
        seed=seed,
        use_cpu=True,
        disable_tqdm=True,
    )
    with suppress(cloudckpt.Preempted), cloudckpt.Checkpointer(primary, backup=backup) as ckpt:
        trainer = Trainer(
            learner.model,
            arguments,
            train_dataset=[{"batch": row} for row in rows(2 * PERIOD)],
            optimizers=(learner.optimizer, learner.scheduler()),
            callbacks=[CloudCheckpoint(ckpt)],
        )
        with resume(trainer) as folder:
            trainer.train(resume_from_checkpoint=folder)
        learner.note(trainer.state.global_step)
    return [learner.trace]


JOBS = {
    "loop": loop_job,
    "two_ranks": two_ranks_job,
    "compat": compat_job,
    "dcp": dcp_job,
    "lightning": lightning_job,
    "transformers": transformers_job,
}
V2_JOBS = JOBS | {
    "epochs": epochs_job,
    "accelerate": accelerate_job,
    "lightning": partial(lightning_job, extras=True),
    "lightning_pruned": pruned_lightning_job,
}
