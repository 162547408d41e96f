"""Jobs of Lightning and Transformers that run into NaN keep their last finite checkpoint."""

import math
from contextlib import suppress

import pytest
from transformers import TrainerCallback

from cloudckpt.integrations.lightning import CloudCheckpoint
from tests.distributed.jobs import assert_same, checkpointer, history
from tests.integrations.test_lightning_files import Model, trainer_of
from tests.integrations.trainers import During, assert_as_unbroken, crash, train

pytestmark = pytest.mark.filterwarnings("ignore")


class Diverging(Model):
    def training_step(self, batch):
        return super().training_step(batch) * (math.nan if self.global_step == 3 else 1)


def test_lightning_goes_back_to_its_last_finite_checkpoint(local, tmp_path):
    def fit(model, **settings):
        with checkpointer(local, every=1, keep_last=1, **settings) as ckpt:
            trainer_of(CloudCheckpoint(ckpt), default_root_dir=tmp_path).fit(model)
        return model

    diverging, unbroken = Diverging(), Model()
    unbroken.load_state_dict(diverging.state_dict())
    fit(diverging)
    assert [(c.step, c.finite) for c in history(local)] == [(3, True), (8, False)]
    trainer_of(enable_checkpointing=False).fit(unbroken)
    assert_same(fit(Model(), resume="finite").state_dict(), unbroken.state_dict())


class Poison(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == 5:
            next(model.parameters()).data.fill_(math.nan)


def test_a_trainer_goes_back_to_its_last_finite_checkpoint(local):
    with suppress(ZeroDivisionError):
        train(local, Poison(), During(9, crash), settings={"keep_last": 1}, save_steps=2)
    assert [(c.step, c.finite) for c in history(local)] == [(4, True), (8, False)]
    assert_as_unbroken(train(local, During(4, crash), settings={"resume": "finite"}, save_steps=2))
