import copy
import enum
import importlib
import multiprocessing
import os
import runpy
import signal
import sys
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import cloudckpt
from cloudckpt._cli import main
from cloudckpt._distributed.communicator import Communicator
from cloudckpt.integrations.lightning import CloudCheckpoint
from tests.distributed.jobs import assert_same, checkpointer, history, launch, load, steps
from tests.integrations.reports import assert_each_launch_is_reported
from tests.support.fault_proxy import status

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLE = Path(__file__).parents[2] / "examples/lightning_trainer.py"


class Noisy(Dataset):
    def __init__(self, size):
        self.points = torch.randn(size, 4)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] + 0.1 * torch.randn(4)


class Model(lightning.LightningModule):
    """Has all that a resume can get wrong. Five batches an epoch, and its third validation is the best."""

    workers = 0

    def __init__(self, setting=None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 4))
        self.register_buffer("validations", torch.tensor(0))
        self.trained = 0

    def train_dataloader(self):
        return DataLoader(Noisy(20 * self.trainer.world_size), 4, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(Noisy(4), 4)

    def training_step(self, batch):
        self.trained += 1
        return (self.layers(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.validations += not self.trainer.sanity_checking
        self.log("val_loss", (self.validations - 3.0).abs() + 1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.5)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [
            {"scheduler": plateau, "monitor": "val_loss"},
            {"scheduler": decay, "interval": "step"},
        ]


class During(lightning.Callback):
    """Acts in the given batch of this launch, counted from 1."""

    def __init__(self, batch, action):
        self.left, self.action = batch, action

    def on_train_batch_start(self, *_):
        self.left -= 1
        if not self.left:
            self.action()


def signal_in(batch, number=signal.SIGTERM):
    return During(batch, lambda: signal.raise_signal(number))


def crash():
    raise ZeroDivisionError


def fit(location, *callbacks, kind=Model, setting=None, settings=(), ckpt_path=None, **options):
    torch.manual_seed(0)
    model = kind(setting)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with checkpointer(location, **dict(settings)) as ckpt:
        callbacks = [CloudCheckpoint(ckpt), *callbacks]
        options = {"max_epochs": 4, "accelerator": "cpu", **quiet, **options}
        lightning.Trainer(callbacks=callbacks, **options).fit(model, ckpt_path=ckpt_path)
    return model


def preempt(location, *callbacks, **options):
    with pytest.raises(cloudckpt.Preempted) as leaving:
        fit(location, *callbacks, **options)
    assert leaving.value.code == 143


@pytest.fixture(autouse=True)
def empty_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_requests_and_time_limit_save_and_preempt_a_fit(local, new_location):
    torch.manual_seed(0)
    model = Model()
    with pytest.raises(cloudckpt.Preempted), checkpointer(local) as ckpt:
        callbacks = [CloudCheckpoint(ckpt), During(2, ckpt.request_save), During(4, ckpt.request_preemption)]
        lightning.Trainer(callbacks=callbacks, max_epochs=4, accelerator="cpu", logger=False).fit(model)
    preempt(local, settings={"time_limit": "1ms"})
    assert steps(local) == [2, 4, 5]
    assert_same(fit(local).state_dict(), fit(new_location("local")).state_dict())


def test_preempted_twice_and_resumed_from_s3_ends_as_an_unbroken_run(s3, local, tmp_path):
    settings = {"best_metric": "val_loss", "keep_last": 1}
    handler = signal.getsignal(signal.SIGTERM)
    preempt(s3, signal_in(7), settings=settings)
    preempt(s3, signal_in(9, signal.SIGUSR1), settings=settings)
    assert steps(s3)[-2:] == [15, 16]  # a preempted job leaves its pruning to the next
    resumed = fit(s3, settings=settings)

    assert resumed.trained == 4
    assert_same(resumed.state_dict(), fit(local).state_dict())
    assert [(c.step, c.metrics, c.final) for c in history(s3)] == [
        (15, {"val_loss": 1}, False),
        (20, {"val_loss": 2}, True),
    ]
    assert load(s3, "best")["state_dict"]["validations"] == 3
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) == handler
    assert isinstance(resumed.trainer.train_dataloader, DataLoader)


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 2}, {"val_check_interval": 2}, {"max_steps": 13, "max_epochs": -1}],
    ids=str,
)
def test_resume_is_exact_at_every_step(new_location, options):
    location, launches = new_location("local"), 0
    options = {"max_epochs": 3, **options}
    while not any(checkpoint.final for checkpoint in history(location)):
        preempt(location, signal_in(1), **options)
        launches += 1
    assert launches >= 8
    unbroken = fit(new_location("local"), **options)
    assert_same(load(location)["state_dict"], unbroken.state_dict())
    assert_same(load(location)["optimizer_states"][0]["state"], unbroken.optimizers().state_dict()["state"])


class ByHand(Model):
    automatic_optimization = False

    def training_step(self, batch):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch))
            self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class KeepsItsPosition(Model):
    def train_dataloader(self):
        return StatefulDataLoader(Noisy(20), 4, shuffle=True)


@pytest.mark.parametrize("kind", [ByHand, KeepsItsPosition])
def test_resume_is_exact_with_manual_optimization_or_a_stateful_loader(local, new_location, kind):
    for batch in (3, 2):
        preempt(local, signal_in(batch), kind=kind)
    assert_same(fit(local, kind=kind).state_dict(), fit(new_location("local"), kind=kind).state_dict())


@pytest.mark.parametrize("is_relaunch", [False, True])
def test_no_collective_follows_the_end_of_training(local, monkeypatch, is_relaunch):
    """A later hook may destroy the process group, or keep rank 0 busy for longer than `rank_timeout`."""

    class DisableCollectives(Model):
        def on_fit_end(self):
            monkeypatch.setattr(Communicator, "run_collective", lambda _, purpose: pytest.fail(purpose))

    if is_relaunch:
        fit(local, max_epochs=1)
    fit(local, kind=DisableCollectives, max_epochs=1)
    assert [(checkpoint.step, checkpoint.final) for checkpoint in history(local)] == [(5, True)]


def test_a_save_in_flight_is_finished_before_the_restore(gcs, proxy_for):
    proxy = proxy_for(gcs)
    proxy.on("write", "manifests/", status(403))
    with checkpointer(proxy.location) as ckpt:
        saving = ckpt.save_async(0, {})
        with pytest.raises(cloudckpt.StorageError) as raised:
            lightning.Trainer(callbacks=[CloudCheckpoint(ckpt)], max_epochs=1, logger=False).fit(Model())
        assert raised.value is saving.exception()


def test_a_crash_resumes_from_the_last_scheduled_save_also_with_workers(local, new_location):
    class Parallel(Model):
        workers = 1

    others = set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError):
        fit(local, During(9, crash), kind=Parallel, settings={"every": 4}, max_epochs=2)
    assert steps(local) == [4, 8]
    unbroken = fit(new_location("local"), kind=Parallel, max_epochs=2)
    assert_same(fit(local, kind=Parallel, max_epochs=2).state_dict(), unbroken.state_dict())
    assert set(multiprocessing.active_children()) <= others  # no worker outlives its fit


@pytest.mark.parametrize(("limit", "first", "second"), [("max_epochs", 2, 4), ("max_steps", 10, 20)])
def test_a_finished_run_trains_no_more_until_its_limit_is_raised(local, new_location, limit, first, second):
    finished = fit(local, **{limit: first})
    again = fit(local, **{limit: first})
    assert (again.trained, steps(local)) == (0, [10])
    assert_same(again.state_dict(), finished.state_dict())
    assert_same(fit(local, **{limit: second}).state_dict(), fit(new_location("local")).state_dict())


def test_each_launch_says_how_it_starts_and_sends_its_events(local, caplog):
    def cut(location, **options):
        preempt(location, signal_in(2), max_epochs=1, **options)

    assert_each_launch_is_reported(local, caplog, cut, partial(fit, max_epochs=1))


def test_a_search_for_the_learning_rate_leaves_the_run_fresh(local, caplog):
    class Tuned(Model):
        lr = 0.01

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    caplog.set_level("INFO", "cloudckpt")
    with checkpointer(local) as ckpt:
        trainer = lightning.Trainer(callbacks=[CloudCheckpoint(ckpt)], max_epochs=1, logger=False)
        Tuner(trainer).lr_find(model := Tuned(), num_training=3, update_attr=False)
        assert not steps(local) and "finished already" not in caplog.text
        trainer.fit(model)
    assert steps(local) == [5]


def test_early_stopping_keeps_its_count_and_ends_the_run_for_good(local):
    preempt(local, EarlyStopping("val_loss", patience=2), signal_in(22), max_epochs=9)
    assert fit(local, EarlyStopping("val_loss", patience=2), max_epochs=9).trained == 3
    assert fit(local, EarlyStopping("val_loss", patience=2), max_epochs=9).trained == 0


def test_an_old_metric_is_not_saved_with_newer_weights(local):
    fit(local, settings={"every": 3}, max_epochs=2)
    assert {c.step: c.metrics for c in history(local)} == {3: {}, 6: {}, 9: {}, 10: {"val_loss": 2}}


def test_ckpt_path_serves_the_first_launch_only(local, new_location):
    fit(new_location("local"), max_epochs=1).trainer.save_checkpoint("old.ckpt")
    preempt(local, signal_in(7), ckpt_path="old.ckpt")
    assert steps(local) == [12]
    resumed = fit(local, ckpt_path="old.ckpt")
    assert (resumed.trained, resumed.validations) == (8, 4)


def test_a_shortened_epoch_resumes_at_its_batch_and_the_next_begins_anew(local):
    seen = []

    class InOrder(Model):
        def train_dataloader(self):
            return DataLoader(torch.arange(10.0).repeat(4, 1).T, 2)

        def on_train_batch_start(self, batch, _):
            seen.append(batch[0, 0].item())

    preempt(local, signal_in(4), kind=InOrder, limit_train_batches=3)
    assert fit(local, kind=InOrder, limit_train_batches=3).trained == 8
    assert seen == [0, 2, 4] * 4


def test_hyperparameters_come_back_with_their_types(local):
    setting = {"betas": (0.9, 0.99), "root": Path("data"), "dtype": torch.bfloat16, 3: None}
    fit(local, setting=setting, max_epochs=1)
    assert load(local)["trainer"]["hyper_parameters"] == {"setting": setting}


def test_callback_state_that_would_not_come_back_is_refused(local):
    class Holder(lightning.Callback):
        def state_dict(self):
            return {"generator": torch.Generator()}

    with pytest.raises(cloudckpt.UnsupportedValueError, match=r"\['callbacks'\].*\['generator'\]"):
        fit(local, Holder())


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


def test_callback_state_comes_back_with_the_classes_that_the_callback_holds(local):
    class Phases(lightning.Callback):
        phase = Phase.WARM

        def on_train_batch_end(self, *_):
            self.phase = Phase.COLD

        def state_dict(self):
            return {"phase": self.phase}

        def load_state_dict(self, state):
            self.phase = state["phase"]

    fit(local, Phases(), max_epochs=1)
    assert fit(local, phases := Phases(), max_epochs=1).trained == 0
    assert phases.phase is Phase.COLD


def test_a_run_of_the_plain_loop_is_refused(local):
    with checkpointer(local) as ckpt:
        ckpt.save(1, {"model": nn.Linear(1, 1)})
    with pytest.raises(cloudckpt.MismatchError, match=r"CloudCheckpoint did not save it.*'model'"):
        fit(local)


def test_a_second_job_fences_the_first(local):
    with pytest.raises(cloudckpt.FencedError):
        fit(local, During(2, lambda: fit(local, max_epochs=1)))
    assert steps(local) == [5]


def test_a_failure_after_the_signal_still_exits_as_preempted(local):
    preempt(local, signal_in(3), During(3, crash), settings={"every": 2})
    assert steps(local) == [2]


def test_fast_dev_run_leaves_the_run_alone(local):
    assert fit(local, fast_dev_run=True).trained == 1
    assert not local.keys()


def test_what_cannot_work_is_refused(local):
    class OwnFiles(SingleDeviceStrategy):
        def save_checkpoint(self, *arguments, **options): ...

    with pytest.raises(cloudckpt.ConfigError, match="OwnFiles"):
        fit(local, strategy=OwnFiles())
    with pytest.raises(cloudckpt.ConfigError, match=r"Checkpointer\(uri\)"):
        CloudCheckpoint(local.uri)
    with pytest.raises(cloudckpt.ConfigError, match="local directory"):
        CloudCheckpoint(checkpointer(local), dirpath="s3://bucket/files")
    with pytest.raises(cloudckpt.ConfigError, match="ddp_spawn"):
        copy.deepcopy(CloudCheckpoint(checkpointer(local)))


def two_ranks(rank, s3, local, folder):
    os.chdir(folder)
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="9")  # the group exists
    options = {"strategy": "ddp", "devices": 2, "settings": {"best_metric": "val_loss"}}
    preempt(s3, Timer(), *[signal_in(7)] * rank, **options)
    resumed = fit(s3, Timer(), **options)
    unbroken = fit(local, Timer(), **options)
    assert_same(dict(resumed.named_parameters()), dict(unbroken.named_parameters()))
    assert resumed.trainer.validate(ckpt_path="best", verbose=False) == [{"val_loss": 2}]  # its fourth
    return resumed.trained, unbroken.state_dict()


def test_two_ranks_stop_together_when_one_is_signalled_and_resume_exactly(s3, local, tmp_path):
    (trained, weights), _ = launch(2, two_ranks, s3, local, tmp_path)
    assert trained == 12
    assert_same(load(s3)["state_dict"], weights)
    assert main(["export", local.uri, "last.ckpt"]) == 0
    assert_same(Model.load_from_checkpoint("last.ckpt").state_dict(), weights)


def test_the_example_runs_and_resumes(local, monkeypatch):
    for epochs in "12":
        monkeypatch.setattr(sys, "argv", ["", "--uri", local.uri, "--epochs", epochs])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert steps(local) == [16, 32]


def test_without_lightning_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    monkeypatch.setitem(sys.modules, "pytorch_lightning", None)
    monkeypatch.delitem(sys.modules, "cloudckpt.integrations.lightning")
    with pytest.raises(ImportError, match=r"pip install '/path/to/cloudckpt\[lightning\]'"):
        importlib.import_module("cloudckpt.integrations.lightning")


def test_a_run_that_reached_max_time_goes_on_once_that_is_raised(local):
    timer = Timer({"hours": 1})
    use_up = During(2, lambda: timer.load_state_dict({"time_elapsed": {"train": 3600}}))
    assert fit(local, timer, use_up).trained == 2
    assert fit(local, Timer({"hours": 2})).trained == 15  # Lightning counts the cut epoch as done
