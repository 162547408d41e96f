"""On several ranks too, a torch that lacks a private name loses only the feature that needs it."""

import pytest
import torch
from torch.distributed.tensor import DTensor

import cloudckpt
from tests.distributed.jobs import checkpointer, launch, steps
from tests.distributed.models import noise, sharded


def lose_the_chunk_list(tensor):
    del DTensor.__create_chunk_list__


def lose_the_larger_mesh(tensor):
    del tensor.device_mesh._rank_map


def save_without(rank, location, lose):
    ckpt, tensor = checkpointer(location), sharded(noise(0, 4))
    lose(tensor)
    with pytest.raises(cloudckpt.ConfigError, match="a DTensor needs torch's") as caught:
        ckpt.save(1, {"weight": tensor})
    assert torch.__version__ in str(caught.value)
    ckpt.save(2, {"weight": noise(0, 4)})


@pytest.mark.parametrize("lose", [lose_the_chunk_list, lose_the_larger_mesh])
def test_without_a_dtensors_layout_replicas_are_still_saved(local, lose):
    launch(2, save_without, local, lose)
    assert steps(local) == [2]
