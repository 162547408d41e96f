"""A full disk never wedges a run."""

import errno
import os
import stat
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import cloudckpt
from cloudckpt import FencedError, StorageError
from cloudckpt._cli import main
from tests.run.states import job, keys_in, listed
from tests.support import fault_proxy as faults
from tests.training.jobs import wait_until

SIZE = 1_000_000  # of a checkpoint, beside which manifests and records are small


class Disk:
    """A folder that holds `capacity` bytes. A file that goes beyond that fails as it is flushed."""

    def __init__(self, location, monkeypatch):
        self.root, self.capacity, self.refusals, flush = Path(location.uri), 100 * SIZE, 0, os.fsync

        def fsync(descriptor):
            written, sizes = os.fstat(descriptor), self._sizes()
            is_ours = stat.S_ISREG(written.st_mode) and written.st_ino in sizes
            if is_ours and written.st_size and sum(sizes.values()) > self.capacity:
                self.refusals += 1
                raise OSError(errno.ENOSPC, "full")
            flush(descriptor)

        monkeypatch.setattr(os, "fsync", fsync)

    def _sizes(self):
        sizes = {}
        for path in self.root.glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                sizes[status.st_ino] = status.st_size
        return sizes

    def fill(self):
        self.capacity = sum(self._sizes().values())


@pytest.fixture
def disk(local, monkeypatch):
    return Disk(local, monkeypatch)


def state_at(step):
    return {"weights": torch.full([SIZE // 4], step, dtype=torch.int32)}


def launch(location, steps, backup=None, **settings):
    with job(location, backup, **settings) as ckpt:
        ckpt.restore(state_at(0))
        for step in steps:
            ckpt.save(step, state_at(step))


LEFTOVERS = {
    "unfinished": "data/.000000000002-0123456789abcdef.0123456789abcdef.tmp",
    "finished": "data/000000000002-0123456789abcdef",
    "half pruned": "data/000000000001-0123456789abcdef",
}


@pytest.mark.parametrize("leftover", LEFTOVERS)
def test_a_relaunch_after_a_kill_at_zero_free_bytes_goes_on(local, disk, leftover):
    launch(local, [1], keep_last=1)
    local.put(LEFTOVERS[leftover], bytes(2 * SIZE))
    disk.fill()
    with job(local, keep_last=1) as ckpt:
        assert list(ckpt.loop(state_at(0), 2)) == [1]
    assert disk.refusals and listed(local) == [2]
    assert main(["verify", local.uri]) == 0


def test_a_kill_while_a_claim_makes_room_does_not_wedge_the_run(local, disk):
    launch(local, [1], keep_last=1)
    local.put(LEFTOVERS["finished"], bytes(2 * SIZE))
    local.put("log/000000000002.json", b"")
    disk.fill()
    launch(local, [2, 3], keep_last=1)
    assert listed(local) == [3]


def test_making_room_spares_the_last_finite_checkpoint(local, disk):
    def weights(value):
        return {"weights": torch.nn.Parameter(torch.rand(SIZE // 4).index_fill(0, torch.tensor(0), value))}

    with job(local) as ckpt:
        for step, value in enumerate([1.0, 2.0, torch.nan, torch.nan], 1):
            ckpt.save(step, weights(value))
    disk.capacity = 4.5 * SIZE
    with job(local, keep_last=1) as ckpt:
        ckpt.restore(weights(0.0))
        ckpt.save(5, weights(torch.nan))
    assert disk.refusals and listed(local) == [2, 5]


def test_the_job_whose_data_made_room_for_a_claim_is_fenced(local, disk):
    with job(local) as old:
        old.save(1, state_at(1))
        old.wait()
        local.put(LEFTOVERS["finished"], bytes(2 * SIZE))
        disk.fill()
        with job(local) as new:
            next(new.loop(state_at(0)))
        with pytest.raises(FencedError):
            old.save(2, state_at(2))
    assert listed(local) == [1]


@pytest.mark.parametrize("free", [0, SIZE // 2])
def test_a_relaunch_with_a_lower_keep_last_goes_on_as_the_error_advises(local, disk, free):
    launch(local, [1, 2, 3], keep_last=5)
    disk.fill()
    disk.capacity += free
    with pytest.raises(StorageError, match="lower keep_last"):
        launch(local, [4], keep_last=5)
    assert listed(local) == [1, 2, 3]
    launch(local, [4, 5, 6], keep_last=1)
    assert listed(local) == [6]
    assert main(["verify", local.uri]) == 0


def test_making_room_spares_the_checkpoint_that_is_rolled_back_to(local, disk):
    launch(local, [1, 2, 3])
    disk.capacity = 3.5 * SIZE
    with pytest.raises(StorageError), job(local, keep_last=1, resume=1) as ckpt:
        ckpt.restore(state_at(0))
        ckpt.save(2, {"too much": torch.arange(SIZE)})
    assert listed(local) == [1, 3]


def test_a_slow_backup_fails_no_save_on_a_disk_that_suffices_without_one(local, disk, gcs, proxy_for):
    disk.capacity, proxy = 2.5 * SIZE, proxy_for(gcs)
    stuck = proxy.on("write", "data/", faults.stall)
    threading.Thread(target=lambda: (wait_until(lambda: disk.refusals), proxy.heal())).start()
    with job(local, proxy.location, keep_last=1) as ckpt:
        ckpt.save(1, state_at(1))
        wait_until(lambda: stuck.hits)
        for step in (2, 3, 4):
            ckpt.save(step, state_at(step))
    assert disk.refusals and listed(local) == listed(gcs) == [4]
    assert len(keys_in(gcs, "log/")) >= 3  # the copy that was in the way was finished, not cut off


def test_a_full_backup_recovers_with_a_lower_keep_last(local, disk, new_location):
    primary = new_location("local")
    launch(primary, [1, 2, 3], local)
    disk.capacity = 3.5 * SIZE
    launch(primary, [4], local, keep_last=2)
    assert listed(local) == [3, 4]
    assert cloudckpt.load(local.uri)["weights"][0] == 4
