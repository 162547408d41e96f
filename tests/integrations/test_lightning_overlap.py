"""Lightning's saves overlap with the closure of the next step, and with none of its hooks that write."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import cloudckpt
from cloudckpt.integrations.lightning import CloudCheckpoint
from tests.distributed.jobs import assert_same
from tests.training.late_copies import held_back

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self, held):
        super().__init__()
        self.net, self.beside, self.held = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), [], held

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)

    def training_step(self, batch):
        self.beside += [self.global_step] if self.held.is_holding else []
        return (self.net(batch) - batch).square().mean()

    def on_train_epoch_start(self):
        self.net[0].weight.data.add_(1)


def test_checkpoints_are_those_of_a_run_without_overlap(tmp_path):
    for overlap in (False, True):
        torch.manual_seed(0)
        ckpt = cloudckpt.Checkpointer(
            tmp_path / str(overlap), every=2, tuning=cloudckpt.Tuning(overlap=overlap)
        )
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        with held_back() as held, ckpt:
            trainer = lightning.Trainer(
                accelerator="cpu",
                max_epochs=2,
                default_root_dir=tmp_path,
                callbacks=[CloudCheckpoint(ckpt)],
                **quiet,
            )
            trainer.fit(model := Model(held), DataLoader(torch.randn(16, 3), 4))
    assert model.beside == [2, 6]  # step 4 begins an epoch
    for step in (2, 4, 6):
        plain, overlapped = (cloudckpt.load(tmp_path / str(overlap), step) for overlap in (False, True))
        assert_same(overlapped["state_dict"], plain["state_dict"])
        assert_same(overlapped["optimizer_states"][0]["state"], plain["optimizer_states"][0]["state"])
