"""Lightning's own callbacks, and hooks like them, resume bit for bit after a cut at any step."""

import itertools
import os
import random
from contextlib import suppress

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import cloudckpt
from cloudckpt.integrations.lightning import CloudCheckpoint
from tests.distributed.jobs import assert_same, launch

pytestmark = pytest.mark.filterwarnings("ignore")


def points(count):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(count))


class Model(lightning.LightningModule):
    """Three batches an epoch. `trace` has all that each step depended on."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2))
        self.head = nn.Linear(4, 3)
        self.trace = []

    def train_dataloader(self):
        return DataLoader(points(12 * self.trainer.world_size), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(points(4), 4)

    def loss(self, batch):
        return (self.head(self.backbone(batch)) - batch).square().mean()

    def training_step(self, batch):
        loss = self.loss(batch)
        rates = [group["lr"] for group in self.trainer.optimizers[0].param_groups]
        self.trace.append((self.global_step, self.current_epoch, loss.item(), rates))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Normalized(Model):
    def __init__(self):
        super().__init__()
        self.backbone.append(nn.BatchNorm1d(4))


class OwnHook(Model):
    """Its hook changes what is saved, sets up what is not, draws random numbers and freezes a layer."""

    def on_train_epoch_start(self):
        self.head.weight.data *= 0.9
        for state in self.trainer.optimizers[0].state.values():
            state["exp_avg"] *= 0.5
        self.scale = 1 + torch.rand(()) + random.random()
        if self.current_epoch == 1:
            self.backbone.eval()
            self.head.bias.requires_grad = False

    def loss(self, batch):
        return getattr(self, "scale", 1) * super().loss(batch)


class WatchesItsEpochMean(Model):
    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("mean", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_start(self):
        self.last_mean = self.trainer.callback_metrics.get("mean", 1)

    def on_train_epoch_end(self):
        self.head.weight.data *= self.trainer.callback_metrics["mean"]


class WatchesItsMetrics(Model):
    """A collection whose metrics share totals, a metric that keeps lists, and one that is never reset."""

    def __init__(self):
        super().__init__()
        errors = {"square": torchmetrics.MeanSquaredError(), "root": torchmetrics.MeanSquaredError(False)}
        self.errors, self.losses = torchmetrics.MetricCollection(errors), torchmetrics.CatMetric()
        self.worst = torchmetrics.MaxMetric()

    def on_train_epoch_start(self):
        self.losses.reset()

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.errors.update(batch * loss.detach(), batch)
        self.log_dict(self.errors, on_step=False, on_epoch=True)
        self.losses.update(loss.detach())
        self.worst.update(loss.detach())
        return loss

    def on_train_epoch_end(self):
        logged = self.trainer.callback_metrics
        totals = logged["square"], logged["root"], self.losses.compute(), self.worst.compute()
        self.trace.append([total.tolist() for total in totals])


class TwoLoaders(Model):
    """The shorter one starts again within each epoch."""

    def train_dataloader(self):
        short = DataLoader(points(8 * self.trainer.world_size), 4, shuffle=True)
        return {"long": super().train_dataloader(), "short": short}

    def training_step(self, batch):
        return super().training_step(batch["long"] + batch["short"])


class Rows(IterableDataset):
    done = 0

    def __iter__(self):
        for row in points(12)[self.done :]:
            self.done += 1
            yield row
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class WithoutLength(Model):
    def train_dataloader(self):
        return StatefulDataLoader(Rows(), 4)


class Stream:
    """A loader with a state, whose position runs on from one epoch into the next."""

    position = 0

    def __len__(self):
        return 3

    def __iter__(self):
        for _ in range(3):
            self.position += 1
            yield points(4) * self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Streaming(Model):
    def train_dataloader(self):
        return Stream()


def averaging():
    return callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2)


def finetuning():
    return callbacks.BackboneFinetuning(1, train_bn=False)


def pruning(**options):
    return lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2, **options)


def moving_average():
    return callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7))


# Each has a model, a function that makes its callback, and options for the trainer.
JOBS = {
    "swa": (Model, averaging, {"max_epochs": 4}),
    "swa with batch norm": (Normalized, averaging, {}),
    "accumulation": (Model, lambda: callbacks.GradientAccumulationScheduler({1: 2}), {}),
    "finetuning": (Normalized, finetuning, {}),
    "lottery ticket": (Model, pruning(), {}),
    "lasting masks": (Model, pruning(make_pruning_permanent=False, use_global_unstructured=False), {}),
    "stop that waits": (Model, lambda: callbacks.EarlyStopping("val_loss", 9, 1), {"min_steps": 8}),
    "own hook": (OwnHook, callbacks.Timer, {"max_steps": 8}),
    "short epochs": (Model, callbacks.Timer, {"limit_train_batches": 2, "max_steps": 6}),
    "epoch mean": (WatchesItsEpochMean, callbacks.Timer, {}),
    "torchmetrics": (WatchesItsMetrics, callbacks.Timer, {"max_epochs": 2}),
    "two loaders": (TwoLoaders, callbacks.Timer, {"max_epochs": 2}),
    "stream without a length": (WithoutLength, callbacks.Timer, {"max_epochs": 2}),
    "loader with a state": (Streaming, averaging, {}),
    "ema": (Normalized, moving_average, {}),
}


class Cut(lightning.Callback):
    """Ends the launch once it has made one step."""

    def on_train_start(self, trainer, _):
        self.first = trainer.global_step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step > self.first:
            raise InterruptedError


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # seed_everything writes to it


def fit(uri, job, seed, *more, settings=(), **options):
    kind, make_callback, own_options = job
    lightning.seed_everything(seed, verbose=False)
    model = kind()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "accelerator": "cpu", **quiet, **own_options, **options}
    with suppress(InterruptedError), cloudckpt.Checkpointer(uri, every=1, **dict(settings)) as ckpt:
        lightning.Trainer(callbacks=[make_callback(), *more, CloudCheckpoint(ckpt)], **options).fit(model)
    return model


def assert_exact_when_cut_at_every_step(folder, job, **options):
    """Every relaunch has another seed, so only the checkpoint can make it agree."""
    unbroken, trace = fit(folder / "unbroken", job, 0, **options), []
    for seed in itertools.count():
        model = fit(folder / "cut", job, seed, Cut(), **options)
        trace += model.trace
        if not model.trace:
            break
    assert seed == unbroken.trainer.global_step
    assert trace == unbroken.trace
    assert_same(dict(model.named_parameters()), dict(unbroken.named_parameters()))
    assert_same(*(cloudckpt.load(folder / run)["state_dict"] for run in ("cut", "unbroken")))


@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_is_cut_at_every_step_ends_as_an_unbroken_one(tmp_path, name):
    assert_exact_when_cut_at_every_step(tmp_path, JOBS[name])


@pytest.mark.parametrize("name", ["swa", "finetuning", "lottery ticket"])
def test_one_resume_from_any_step_runs_on_exactly(tmp_path, name):
    unbroken = fit(tmp_path / "unbroken", JOBS[name], 0)
    for step in range(1, len(unbroken.trace)):
        settings = {"init_from": tmp_path / "unbroken", "resume": step}
        resumed = fit(tmp_path / str(step), JOBS[name], 1, settings=settings)
        assert resumed.trace == unbroken.trace[step:]
        assert_same(resumed.state_dict(), unbroken.state_dict())


def test_the_progress_bar_and_the_rate_monitor_go_on_in_mid_epoch(tmp_path):
    job = (Model, lambda: callbacks.LearningRateMonitor("step"), {"enable_progress_bar": True})
    options = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1, "max_epochs": 2}
    fit(tmp_path / "run", job, 0, Cut(), **options)
    resumed = fit(tmp_path / "run", job, 1, **options)
    assert resumed.trainer.callbacks[0].lrs == {"lr-Adam": [0.05] * 2 + [0.05 * 0.8] * 3}


def test_an_optimizer_with_quantized_state_resumes_in_mid_epoch(tmp_path):
    class Quantized(Model):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Linear(3, 1024), nn.Linear(1024, 4))  # small ones stay floats

        def on_train_epoch_start(self):
            self.head.weight.data *= 0.9

        def training_step(self, batch):
            self.trace.append(self.global_step)
            return self.loss(batch)

        def configure_optimizers(self):
            return pytest.importorskip("torchao.optim").AdamW8bit(self.parameters())

    with torch.compiler.set_stance("force_eager"):
        assert_exact_when_cut_at_every_step(tmp_path, (Quantized, callbacks.Timer, {"max_epochs": 1}))


def test_without_a_hook_for_the_start_of_an_epoch_the_checkpoint_is_loaded_once(tmp_path):
    class Counts(Model):
        loads = 0

        def on_load_checkpoint(self, checkpoint):
            self.loads += 1

    job = (Counts, callbacks.Timer, {})
    assert [fit(tmp_path, job, 0, Cut()).loads for _ in range(2)] == [0, 1]


def test_a_resume_that_starts_the_data_of_its_epoch_again_says_so(tmp_path, caplog):
    class Forgets(Model):
        def train_dataloader(self):
            return DataLoader(Rows(), 4)

    for kind, warnings in ((WithoutLength, 0), (Forgets, 1)):
        for _ in range(2):
            fit(tmp_path / kind.__name__, (kind, callbacks.Timer, {}), 0, Cut())
        assert caplog.text.count("from its start again") == warnings


def test_a_metric_that_was_changed_or_holds_odd_values_starts_anew(tmp_path):
    class Measured(Model):
        outputs = 3

        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanSquaredError(num_outputs=self.outputs)
            self.notes = torchmetrics.CatMetric()

        def on_train_batch_end(self, _, batch, __):
            self.error.update(batch[:, : self.outputs], batch[:, : self.outputs])
            self.notes.update(1.0)
            self.notes.value.append(torch.ones(1, 1).to_sparse())

    fit(tmp_path, (Measured, callbacks.Timer, {}), 0, Cut())
    Measured.outputs = 2
    resumed = fit(tmp_path, (Measured, callbacks.Timer, {}), 0, max_epochs=1)
    assert (resumed.error.update_count, resumed.notes.update_count) == (2, 2)


def test_a_relaunch_may_freeze_other_layers(tmp_path):
    class Frozen(Model):
        def on_fit_start(self):
            self.head.requires_grad_(False)

    fit(tmp_path, (Model, callbacks.Timer, {}), 0, Cut())
    resumed = fit(tmp_path, (Frozen, callbacks.Timer, {}), 0, max_epochs=1)
    assert_same(resumed.head.weight, cloudckpt.load(tmp_path, 1)["state_dict"]["head.weight"])


class DiffersByRank(TwoLoaders, WatchesItsMetrics, WatchesItsEpochMean):
    def on_train_epoch_end(self):
        WatchesItsMetrics.on_train_epoch_end(self)
        WatchesItsEpochMean.on_train_epoch_end(self)


def two_ranks(rank, folder):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="9")  # the group exists
    options = {"strategy": "ddp", "devices": 2}
    assert_exact_when_cut_at_every_step(folder / "swa", JOBS["swa with batch norm"], **options)
    for name in ("accumulation", "lottery ticket", "ema"):
        if name in JOBS:
            job = (DiffersByRank, JOBS[name][1], {"max_epochs": 2})
            assert_exact_when_cut_at_every_step(folder / name, job, **options)


def test_two_ranks_that_are_cut_at_every_step_end_as_unbroken_ones(tmp_path):
    launch(2, two_ranks, tmp_path)
