"""The ranks agree on the location of each save, and all of them learn of a fence."""

import pytest
import torch
import torch.distributed as dist

import cloudckpt
from tests.distributed.jobs import checkpointer, launch
from tests.support import fault_proxy as faults


def save_during_outage(rank, locations, backups):
    """Return the error of a save, for which only rank 1 cannot write to the primary."""
    ckpt = cloudckpt.Checkpointer(
        locations[rank][0],
        storage_options=locations[rank][1],
        backup=backups[rank],
        tuning=cloudckpt.Tuning(retry_for=0),
    )
    with ckpt:
        try:
            ckpt.save(1, {"own": cloudckpt.PerRank(torch.full((3,), float(rank)))})
        except cloudckpt.StorageError as error:
            return error.transient
        restored = {"own": cloudckpt.PerRank(torch.full((3,), -1.0))}
        ckpt.restore(restored)
        return restored["own"].value.tolist()


@pytest.mark.parametrize("is_shared", [True, False])
def test_ranks_fail_over_only_to_a_backup_that_all_can_see(gcs, proxy_for, tmp_path, is_shared):
    proxy = proxy_for(gcs)
    proxy.on("write", "", faults.status(503), times=None)
    locations = [(each.uri, each.options) for each in (gcs, proxy.location)]
    backups = [tmp_path / "backup", tmp_path / ("backup" if is_shared else "other")]
    results = launch(2, save_during_outage, locations, backups)
    assert results == ([[0.0] * 3, [1.0] * 3] if is_shared else [True, True])
    assert [each.step for each in cloudckpt.checkpoints(backups[0])] == ([1] if is_shared else [])


def train_until_fenced(rank, location, directory):
    ckpt = checkpointer(location, backup=directory / "backup", every=None)
    with pytest.raises(cloudckpt.FencedError):
        for step in ckpt.loop(state := {"weight": torch.ones(3)}):
            dist.all_reduce(torch.ones(1))
            if step == 0:
                ckpt.save(0, state)
                ckpt.wait()
                if rank == 0:
                    other = cloudckpt.Checkpointer(
                        directory / "disk", backup=directory / "backup", distributed=False
                    )
                    with other:
                        other.restore({"weight": torch.ones(3)})
                        other.save(5, state)
                ckpt.save(1, state)  # it commits to the primary, and its replication finds the fence
    return step


def test_a_fence_found_between_saves_raises_on_every_rank(local, tmp_path):
    first, second = launch(2, train_until_fenced, local, tmp_path)
    assert first == second
