"""Records are stored alike by every rank, and DCP takes those of registered classes."""

import pytest
import torch.distributed.checkpoint as dcp

import cloudckpt
from cloudckpt.integrations.dcp import StorageReader, StorageWriter
from tests.distributed.jobs import checkpointer, launch
from tests.state.records import Best, Config, Phase, Shape, every_record, whole


def save_and_restore(rank, location):
    def state(n):
        return {"shared": every_record(n), "own": cloudckpt.PerRank(Best(n * (rank + 1)))}

    ckpt = checkpointer(location)
    ckpt.save(1, state(2))
    ckpt.restore(live := state(1))
    assert whole([live["shared"], live["own"].value]) == whole([every_record(2), Best(2 * (rank + 1))])
    with pytest.raises(cloudckpt.MismatchError, match=r"state\['config'\]\['shape'\]\['width'\] differs"):
        ckpt.save(2, {"config": Config(0.1, Shape(rank))})

    saved = {"job": {"config": Config(0.1, Shape(2), best=Best(1.0)), "phases": [Phase.DECAY]}}
    with pytest.raises(dcp.CheckpointException, match=r"register\(Config\)"):
        dcp.save(saved, storage_writer=StorageWriter(ckpt, 3))
    cloudckpt.register(Config)
    cloudckpt.register(Phase)
    dcp.save(saved, storage_writer=StorageWriter(ckpt, 3))
    live = {"job": {"config": Config(0.5, Shape(1)), "phases": [Phase.WARMUP]}}
    dcp.load(live, storage_reader=StorageReader(ckpt))
    assert whole(live) == whole(saved)


def test_ranks_agree_on_records(local):
    launch(2, save_and_restore, local)
