"""The best and the last checkpoint after `fit`, and .ckpt files on their way into and out of a run."""

import dataclasses
import enum
import importlib
import shutil
import sys
import warnings
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

import cloudckpt
from cloudckpt._cli import main
from cloudckpt.integrations.lightning import CloudCheckpoint
from tests.distributed.jobs import assert_same, checkpointer
from tests.format.jobs import STORED, STORED_STEP

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Steps:
    """Two batches an epoch, and the second epoch is the best. Its weights count their steps."""

    cut = None

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.register_buffer("steps", torch.tensor(0.0))
        self.trained = 0

    def train_dataloader(self):
        return DataLoader(torch.tensor([[1.0], [2.0]]))

    def val_dataloader(self):
        return DataLoader(torch.ones(1, 1))

    test_dataloader = predict_dataloader = val_dataloader

    def training_step(self, batch):
        if self.global_step == self.cut:
            raise InterruptedError
        self.steps += 1
        self.trained += 1
        return self.layer(batch).square().sum()

    def validation_step(self, batch):
        self.log("val_loss", (self.steps - 4).abs() + 0.5)

    def test_step(self, batch):
        self.log("steps", self.steps)

    def predict_step(self, batch):
        return self.steps.item()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Model(Steps, lightning.LightningModule): ...


@pytest.fixture(autouse=True)
def empty_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer_of(*callbacks, package=lightning, **options):
    return package.Trainer(callbacks=list(callbacks), **{"max_epochs": 4, **QUIET, **options})


def fit(model, *callbacks, uri="run", datamodule=None, ckpt_path=None, **options):
    with suppress(InterruptedError), cloudckpt.Checkpointer(uri, every=1, best_metric="val_loss") as ckpt:
        trainer = trainer_of(CloudCheckpoint(ckpt), *callbacks, **options)
        trainer.fit(model, datamodule=datamodule, ckpt_path=ckpt_path)
    return model


def steps_tested(trainer, *model, **options):
    return trainer.test(*model, verbose=False, **options)[0]["steps"]


@pytest.mark.parametrize("package", [lightning, pytorch_lightning], ids=lambda package: package.__name__)
def test_best_and_last_are_found_after_fit_and_by_a_job_that_only_tests(s3, package):
    class Own(Steps, package.LightningModule): ...

    for trained in (8, 0):  # the second launch finds the run finished
        with checkpointer(s3, best_metric="val_loss", keep_last=1) as ckpt:
            trainer = trainer_of(callback := CloudCheckpoint(ckpt), package=package)
            trainer.fit(model := Own())
        assert (model.trained, trainer.checkpoint_callbacks) == (trained, [callback])
        assert steps_tested(trainer) == 4
        assert steps_tested(trainer, ckpt_path="last") == 8
        assert trainer.validate(ckpt_path="best", verbose=False) == [{"val_loss": 0.5}]
        assert trainer.predict(ckpt_path="last") == [8]
        assert callback.best_model_score.item() == 0.5
        assert Own.load_from_checkpoint(callback.best_model_path).steps == 4
        assert Own.load_from_checkpoint(callback.last_model_path).steps == 8
        shutil.rmtree("lightning_logs")

    stored = s3.keys()
    for which, steps in (("best", 4), ("last", 8)):
        trainer = trainer_of(CloudCheckpoint(checkpointer(s3)), package=package)
        assert steps_tested(trainer, Own(), ckpt_path=which) == steps
    assert s3.keys() == stored  # so a job that is training meanwhile is not fenced


@pytest.mark.parametrize(
    ("package", "missing"), [(lightning, "pytorch_lightning"), (pytorch_lightning, "lightning.pytorch")]
)
def test_one_of_the_two_packages_is_enough(monkeypatch, package, missing):
    class Own(Steps, package.LightningModule): ...

    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, "cloudckpt.integrations.lightning")
    monkeypatch.delattr(cloudckpt.integrations, "lightning")
    kind = importlib.import_module("cloudckpt.integrations.lightning").CloudCheckpoint
    for epochs in (1, 2):
        with cloudckpt.Checkpointer("run") as ckpt:
            trainer_of(kind(ckpt), package=package, max_epochs=epochs).fit(model := Own())
    assert (model.steps, model.trained) == (4, 2)


def test_without_a_metric_the_last_is_the_best_and_only_its_file_is_kept(tmp_path):
    with cloudckpt.Checkpointer("run") as ckpt:
        callback = CloudCheckpoint(ckpt, dirpath="files")
        assert (callback.best_model_path, callback.last_model_path) == ("", "")
        for epochs in (1, 2):
            trainer = trainer_of(callback, max_epochs=epochs)
            trainer.fit(Model())
            assert steps_tested(trainer) == 2 * epochs
    assert callback.best_model_score is None
    assert list((tmp_path / "files").iterdir()) == [Path(callback.last_model_path)]


def test_a_model_checkpoint_of_the_users_works_beside_it(tmp_path):
    for epochs in (2, 4):
        own = ModelCheckpoint("own", monitor="val_loss", save_last=True)
        trainer = fit(Model(), own, max_epochs=epochs).trainer
    assert Path(own.best_model_path).name == "epoch=1-step=4.ckpt"
    assert [steps_tested(trainer, ckpt_path=path) for path in (own.best_model_path, "best", "last")] == [
        4,
        4,
        8,
    ]


def test_a_model_that_brings_the_callback_leaves_the_trainers_model_checkpoint_in_place():
    class Bringing(Model):
        def configure_callbacks(self):
            return [CloudCheckpoint(ckpt)]

    with cloudckpt.Checkpointer("run") as ckpt:
        trainer_of(own := ModelCheckpoint("own"), max_epochs=1).fit(Bringing())
    assert Path(own.best_model_path).is_file()
    assert [saved.step for saved in cloudckpt.checkpoints("run")] == [2]


def test_a_subclass_keeps_its_state_when_the_best_metric_changes():
    class Counting(CloudCheckpoint):
        launches = 0

        def state_dict(self):
            return {"launches": self.launches + 1}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.launches = state["launches"]

    for epochs, metric in ((1, None), (2, "val_loss")):
        with cloudckpt.Checkpointer("run", best_metric=metric) as ckpt:
            trainer_of(callback := Counting(ckpt), max_epochs=epochs).fit(Model())
    assert callback.launches == 1


def test_fit_from_the_last_resumes_with_no_warning_that_there_is_none():
    fit(Model(), max_epochs=1)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert fit(Model(), max_epochs=2, ckpt_path="last").trained == 2
    assert not [warning for warning in seen if "no last checkpoint" in str(warning.message)]


def test_samplers_go_on_with_the_epoch_of_a_file():
    epochs = []

    class Sampler(SequentialSampler):
        set_epoch = epochs.append

    class Sampled(Model):
        def train_dataloader(self):
            return DataLoader(rows := torch.ones(2, 1), sampler=Sampler(rows))

    trainer_of(keeper := ModelCheckpoint("old"), max_epochs=2).fit(Model())
    fit(Sampled(), ckpt_path=keeper.best_model_path)
    assert epochs == [2, 3]


@pytest.mark.parametrize("backup", [None, "backup"])
def test_an_unwritable_dirpath_is_reported_as_the_only_cause(backup):
    fit(Model(), max_epochs=1)
    Path("taken").touch()
    with pytest.raises(cloudckpt.StorageError, match=r"Cannot write .*taken.*dirpath= to CloudCheckpoint\.$"):
        _ = CloudCheckpoint(cloudckpt.Checkpointer("run", backup=backup), dirpath="taken").best_model_path


@pytest.mark.parametrize("limit", [{}, {"max_steps": 8, "max_epochs": -1}], ids=str)
def test_lightning_alone_goes_on_from_an_exported_file(limit):
    whole = fit(Model(), **limit)
    assert main(["export", "run", "best.ckpt", "--checkpoint", "best"]) == 0
    assert Model.load_from_checkpoint("best.ckpt").steps == 4
    trainer_of(enable_checkpointing=False, **limit).fit(resumed := Model(), ckpt_path="best.ckpt")
    assert (resumed.trained, resumed.current_epoch) == (4, 4)
    assert_same(resumed.state_dict(), whole.state_dict())

    assert main(["export", "run", "small.ckpt", "--weights-only", "--dtype", "bfloat16"]) == 0
    small = torch.load("small.ckpt")
    assert not small.keys() & {"optimizer_states", "lr_schedulers", "callbacks"}
    assert small["state_dict"]["steps"].dtype == torch.bfloat16
    assert Model.load_from_checkpoint("small.ckpt").steps == 8


def test_a_run_of_the_first_release_is_exported():
    class Old(lightning.LightningModule):
        def load_state_dict(self, state_dict, strict):
            self.weights = state_dict
            return super().load_state_dict({})

    run = STORED / "lightning/primary"
    assert main(["export", str(run), "old.ckpt"]) == 0
    assert_same(Old.load_from_checkpoint("old.ckpt").weights, cloudckpt.load(run)["state_dict"])
    assert torch.load("old.ckpt")["global_step"] == STORED_STEP


def test_what_is_no_lightning_checkpoint_is_not_exported_as_one(capsys):
    with cloudckpt.Checkpointer("run") as ckpt:
        ckpt.save(1, {"model": nn.Linear(1, 1)})
    assert main(["export", "run", "out.ckpt"]) != 0
    assert "did not save it" in " ".join(capsys.readouterr().err.split())
    assert main(["export", "run", "out.ckpt", "--only", "model"]) != 0
    assert not Path("out.ckpt").exists()


class Compiled(Model):
    def __init__(self):
        super().__init__()
        self.layer = torch.compile(self.layer, backend="eager")

    def training_step(self, batch):
        with torch.compiler.set_stance("force_eager"):
            return super().training_step(batch)


@pytest.mark.parametrize("kind", [Model, Compiled])
def test_an_imported_file_resumes_under_the_callback(kind):
    keeper = ModelCheckpoint("old", monitor="val_loss")
    trainer_of(keeper, EarlyStopping("val_loss", patience=2), max_epochs=9).fit(whole := kind())
    assert main(["import", keeper.best_model_path, "run"]) == 0
    assert main(["export", "run", "again.ckpt"]) == 0
    assert kind.load_from_checkpoint("again.ckpt").steps == 4

    first = kind()
    first.cut = 7
    assert fit(first, EarlyStopping("val_loss", patience=2), max_epochs=9).trained == 3
    second = fit(kind(), EarlyStopping("val_loss", patience=2), max_epochs=9)
    assert second.trained == 1
    assert_same(second.state_dict(), whole.state_dict())


class Size(str, enum.Enum):  # noqa: UP042 (the mixin form is under test)
    SMALL = "small"


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Config:
    width: int
    size: Size
    folder: Path
    inner: Namespace


class Configured(Model):
    def __init__(self, config, settings, weights, activation=nn.ReLU, make=None, mode=None, part=None):
        super().__init__()
        self.save_hyperparameters()
        self.summary = config.width, config.size == Size.SMALL, config.inner.depth, settings.net.width
        self.activation = activation()


class Data(lightning.LightningDataModule):
    def __init__(self, transform):
        super().__init__()
        self.save_hyperparameters()

    train_dataloader, val_dataloader = Steps.train_dataloader, Steps.val_dataloader


def configured(**more):
    settings = OmegaConf.create({"width": 7, "net": {"width": "${width}"}, "token": "${oc.env:TOKEN}"})
    config = Config(3, Size.SMALL, Path("data"), Namespace(depth=np.int64(2)))
    return Configured(config, settings, np.ones(2), **more)


def test_hyperparameters_of_any_kind_stop_nothing_and_come_back_as_data(monkeypatch, caplog):
    monkeypatch.setenv("TOKEN", "very-secret")
    code = {"make": [partial(torch.optim.SGD, lr=1), lambda: 0], "mode": Mode.FAST, "part": nn.Linear(1, 1)}
    for epochs in (1, 2):
        model = fit(configured(**code), max_epochs=epochs, datamodule=Data(lambda x: x))
    assert (model.trained, model.hparams.config.size, model.hparams.mode) == (2, Size.SMALL, Mode.FAST)
    assert model.hparams.activation is nn.ReLU and model.hparams.settings.token == "very-secret"
    assert not any(b"very-secret" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert "mode=..., part=..., transform=..." in caplog.text

    path = model.trainer.checkpoint_callback.best_model_path
    assert (
        torch.load(path, weights_only=True)["hyper_parameters"]["part"]
        == "<torch.nn.modules.linear.Linear()>"
    )
    loaded = Configured.load_from_checkpoint(path)
    assert loaded.summary == (3, True, 2, 7)
    assert (loaded.hparams.config["folder"], loaded.hparams.weights.tolist()) == ("data", [1, 1])
    assert isinstance(loaded.activation, nn.ReLU)


def test_a_class_that_is_not_the_default_is_asked_for(capsys):
    fit(configured(activation=nn.GELU), max_epochs=1)
    capsys.readouterr()
    assert main(["export", "run", "out.ckpt"]) == 0
    assert "activation=..." in capsys.readouterr().err
    with pytest.raises(TypeError):  # and not a model with the wrong activation
        Configured.load_from_checkpoint("out.ckpt")
    assert Configured.load_from_checkpoint("out.ckpt", activation=nn.GELU).steps == 2


def test_a_config_that_is_all_the_hyperparameters_is_read_by_attribute():
    class Hydra(Model):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.widths = [layer.width for layer in config.net.layers]

    model = fit(
        Hydra(OmegaConf.create({"width": 7, "net": {"layers": [{"width": "${width}"}]}})), max_epochs=1
    )
    assert Hydra.load_from_checkpoint(model.trainer.checkpoint_callback.last_model_path).widths == [7]
