"""How v2, v2_damaged and v2_jobs were made, by release 1.1.0. Never make the stored ones again.

With a checkout of release 1.0.0 (commit 448d8e0) in RELEASE: `python -m tests.format.make_v2 RELEASE FOLDER`.
"""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import cloudckpt
import tests.conftest  # noqa: F401 (keeps the jobs on loopback)
from cloudckpt.stores._local import LocalStore
from tests.distributed.jobs import launch
from tests.format import v2_values as values
from tests.format.jobs import V2_JOBS
from tests.format.make_v1_jobs import store
from tests.format.v2_values import small

socket.gethostname = lambda: values.HOST  # here, so that it holds for the ranks too

OLD_LAUNCH = """
import sys, torch, cloudckpt
release, primary, backup = sys.argv[1:]
assert cloudckpt.__file__.startswith(release), cloudckpt.__file__
with cloudckpt.Checkpointer(primary, backup=backup, best_metric="score", best_mode="max") as ckpt:
    for step in (10, 20):
        state = {"weight": torch.nn.Parameter(torch.full((3,), float(step))), "lr": 0.5}
        ckpt.save(step, state, metrics={"score": 1 / step})
        ckpt.wait()
"""


class Killed(BaseException):
    pass


@contextmanager
def killed_before_it_deletes_a_manifest(folder):
    def delete(store, keys, really=LocalStore.delete):
        if any((folder / key).exists() for key in keys if key.startswith("manifests/")):
            raise Killed
        really(store, keys)

    with mock.patch.object(LocalStore, "delete", delete), suppress(Killed):
        yield


@contextmanager
def job(primary, backup=None, **settings):
    with cloudckpt.Checkpointer(primary, backup=backup, metadata=values.METADATA, **settings) as ckpt:
        ckpt.restore(small(0))
        yield ckpt


def features(primary, backup):
    """Four launches on two disks, with marks in between."""
    with job(primary, backup, **values.RULES) as ckpt:
        assert ckpt.run_id
        ckpt.save(10, small(10), metrics={"score": 0.25, "norm": float("inf")}, best=True)

    # Another disk leaves the best in the backup alone. Its launch is preempted.
    with (
        tempfile.TemporaryDirectory() as disk,
        suppress(cloudckpt.Preempted),
        job(disk, backup, **values.RULES) as ckpt,
        ckpt.preemption() as preemption,
    ):
        ckpt.save(20, small(20), metrics={"score": 0.75})
        ckpt.wait()
        os.kill(os.getpid(), signal.SIGTERM)
        preemption.check(30, small("nan"))

    # A rollback that runs without the backup. So it takes the same launch number as that one, and the backup
    # gets its first saves after its last.
    with job(primary, resume=10, **values.RULES) as ckpt:
        for step in (11, 12, 13):
            ckpt.save(step, small(step), metrics={"score": 0.125})

    both = {"uri": primary, "backup": backup}
    cloudckpt.tag(**both, which=10, name="gone")
    cloudckpt.untag(**both, name="gone")
    cloudckpt.tag(**both, which=10, name="v1.0-rc_1")
    cloudckpt.tag(**both, which=11, name="v1.0-rc_1", move=True)
    cloudckpt.annotate(**both, which=11, metrics={"score": 0.5, "bleu": 1.0})
    cloudckpt.annotate(**both, which=11, metrics={"bleu": float("-inf")})
    launch(values.RANKS, save_together, str(primary), str(backup))
    cloudckpt.annotate(**both, which=40, metrics={"score": 1.0})  # no page of the index has this one
    with killed_before_it_deletes_a_manifest(primary):
        cloudckpt.remove(primary, checkpoint=12)  # this leaves a condemned copy


def save_together(rank, primary, backup):
    model = values.model()
    zero = ZeroRedundancyOptimizer(list(model.values()), torch.optim.SGD, lr=0.5, momentum=0.5)
    wrapper = values.Wrapper(model.values())
    for name, parameter in model.items():
        parameter.grad = values.gradient(name)
    zero.step()
    wrapper.state[model["a"]]["basis"] = values.column_major()
    wrapper.base.state[model["b"]]["momentum_buffer"] = values.gradient("b")
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [Shard(0), Shard(1)], [Replicate(), Shard(0)]
    with tempfile.TemporaryDirectory() as folder:
        for name, data in values.own_files(rank).items():
            Path(folder, name).write_bytes(data)
        state = {
            "standard": values.standard(),
            "records": values.records(),
            "quantized": values.Quantized(values.codes(), 0.25),
            "model": model,
            "zero": zero,
            "wrapper": wrapper,
            "sharded": [
                distribute_tensor(t, mesh, at) for t, at in zip(values.sharded(), layouts, strict=True)
            ],
            "own": cloudckpt.PerRank(values.own(rank)),
            "own files": cloudckpt.PerRank(cloudckpt.Folder(folder)),
        }
        with cloudckpt.Checkpointer(primary, backup=backup, metadata=values.METADATA, **values.RULES) as ckpt:
            for seed in (random.seed, np.random.seed, torch.manual_seed):
                seed(values.seed_of(rank))
            ckpt.save(40, state, final=True)


def save_in_an_outage(primary, *steps):
    with (
        tempfile.NamedTemporaryFile() as blocked,
        suppress(cloudckpt.StorageError),
        job(primary, blocked.name, tuning=cloudckpt.Tuning(backup_wait=1)) as ckpt,
    ):
        for step in steps:
            ckpt.save(step, small(step))


def fill_backup(primary, backup):
    with job(primary, backup) as ckpt:
        next(ckpt.loop(small(0)))


def overtaken(primary, backup, disk=None):
    """The backup's step 15 has a lower launch number than the disk's step 20, and is the latest."""
    with tempfile.TemporaryDirectory() as scratch:
        disk, earlier = disk or Path(scratch, "disk"), Path(scratch, "earlier")
        with job(disk, backup) as ckpt:
            ckpt.save(10, small(10))
        with job(primary, backup) as ckpt:
            next(ckpt.loop(small(0)))
            ckpt.wait()
            shutil.copytree(backup, earlier)
            ckpt.save(20, small(20))
        shutil.rmtree(backup)
        shutil.copytree(earlier, backup)  # as if that launch had died before it could ship
        save_in_an_outage(disk, 15)
        fill_backup(disk, backup)


def adopted(primary, backup):
    """The backup adopts steps 15 and 17, and then gets 20 and 16 as older ones. It still lacks step 18."""
    with tempfile.TemporaryDirectory() as scratch:
        other = Path(scratch, "other")
        overtaken(other, backup, disk=primary)
        fill_backup(other, backup)
    save_in_an_outage(primary, 16, 17)
    fill_backup(primary, backup)
    save_in_an_outage(primary, 18)


def upgraded(release, primary, backup):
    """Release 1.0.0 saves steps 10 and 20. This one tags the first, and goes on to step 30."""
    command = [sys.executable, "-c", OLD_LAUNCH, release, primary, backup]
    subprocess.run(command, cwd=release, env=os.environ | {"PYTHONPATH": str(release)}, check=True)
    cloudckpt.tag(primary, 10, "old", backup=backup)
    with job(primary, backup, best_metric="score", best_mode="max") as ckpt:
        ckpt.save(30, small(30) | {"same": small(20)["weight"]}, metrics={"score": 0.0})


def stopped(run):
    """Its earlier saves measure what one costs, and its last records that."""
    with cloudckpt.Checkpointer(run, every=1, keep_last=1) as ckpt:
        for step in ckpt.loop(small(1), 10):
            ckpt.wait()
            if step == 2:
                ckpt.stop()


def half_deleted(run):
    with job(run) as ckpt:
        ckpt.save(10, small(10), final=True)
    with killed_before_it_deletes_a_manifest(run):
        cloudckpt.remove(run)


def damaged_log(run):
    """The record of step 30 is emptied. The next launch claims the run, and ends before it saves."""
    with job(run) as ckpt:
        for step in (10, 20, 30):
            ckpt.save(step, small(step))
    max(run.glob("log/*")).write_bytes(b"")
    with job(run) as ckpt:
        next(ckpt.loop(small(0)))


def main(release, folder):
    runs = folder / "v2"
    features(runs / "features/primary", runs / "features/backup")
    overtaken(runs / "overtaken/primary", runs / "overtaken/backup")
    adopted(runs / "adopted/primary", runs / "adopted/backup")
    upgraded(release, runs / "upgraded/primary", runs / "upgraded/backup")
    stopped(runs / "stopped/primary")
    half_deleted(runs / "half_deleted/primary")
    damaged_log(folder / "v2_damaged")
    for name, train in V2_JOBS.items():
        store(train, folder / "v2_jobs" / name)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
