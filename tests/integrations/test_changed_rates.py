"""A relaunch under Lightning or Transformers trains with the learning rate that it has changed."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from cloudckpt import MismatchError
from cloudckpt.integrations.lightning import CloudCheckpoint
from tests.distributed.jobs import checkpointer
from tests.integrations.test_lightning_files import Model, trainer_of
from tests.integrations.trainers import train

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(location, steps, rate):
    class Decaying(Model):
        def on_train_epoch_start(self):
            """With this hook, a resume in mid-epoch loads the checkpoint a second time."""

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), rate)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    with checkpointer(location) as ckpt:
        trainer = trainer_of(CloudCheckpoint(ckpt), max_steps=steps)
        trainer.fit(Decaying())
    assert trainer.optimizers[0].param_groups[0]["lr"] == rate * 0.5**steps


def train_for(location, steps, rate):
    rates = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
    ):
        train(location, max_steps=steps, learning_rate=rate, warmup_steps=0, lr_scheduler_type="linear")
    assert rates in ([], [pytest.approx(rate / steps)])  # the last step of the linear decay


@pytest.mark.parametrize("run", [fit, train_for])
def test_changed_learning_rate_applies_unless_the_run_is_finished(local, tmp_path, monkeypatch, caplog, run):
    monkeypatch.chdir(tmp_path)
    run(local, 1, 0.1)
    run(local, 2, 0.1)
    assert "These settings differ" not in caplog.text
    run(local, 3, 0.2)
    assert "['param_groups'][0]['initial_lr'] was 0.1 and is now 0.2" in caplog.text
    with pytest.raises(MismatchError, match=r"no step left(.|\n)*was 0.2 and is now 0.4"):
        run(local, 3, 0.4)
    run(local, 3, 0.2)
