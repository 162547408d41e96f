"""A NaN counts on whichever rank it lies."""

import math

import torch
from torch import nn

import cloudckpt
from tests.distributed.jobs import checkpointer, launch
from tests.distributed.models import noise, sharded


def save_with_nan_on_rank_1(rank, location):
    model = nn.Module()
    model.weight = nn.Parameter(sharded(noise(0, 4)))
    own = cloudckpt.PerRank(nn.Parameter(torch.ones(2)) if rank else torch.tensor(math.inf))
    verdicts = []
    with checkpointer(location) as ckpt:
        for state, local in [({"model": model}, model.weight.detach().to_local()), ({"own": own}, own.value)]:
            verdicts.append(ckpt.save(1, state).finite)
            if rank:
                local.data[0] = math.nan
            verdicts.append(ckpt.save_async(2, state).result().finite)
    return verdicts


def test_sharded_and_per_rank_parameters_count(local):
    assert launch(2, save_with_nan_on_rank_1, local) == [[True, False, True, False]] * 2
