"""How often a blocking save copies a device's bytes. Strided CPU tensors take the same way, and stand in."""

import os
import signal
import sys
import tempfile
import threading

import psutil
import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

import cloudckpt
from cloudckpt._device import host_memory
from cloudckpt.stores._local import LocalStore
from tests.distributed.jobs import checkpointer, history, launch, load
from tests.distributed.models import grid
from tests.state.crossings import crossings, free_memory_of
from tests.state.support import exact
from tests.support.fault_proxy import status

MIB, GIB = 1 << 20, 1 << 30
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tmpfs and accounts of memory")
# With much free memory, and with none.
either_way = pytest.mark.parametrize(("free", "times"), [(1 << 40, 1), (0, 2)], ids=["room", "no room"])


def strided(count, dtype=torch.float32):
    return torch.randn(count, 2).to(dtype)[:, 0]


@either_way
def test_bytes_cross_once_if_a_copy_fits_and_else_twice(location, free, times):
    staged = [strided(3, torch.bfloat16), strided(4 * MIB + 5), strided(7, torch.float64)]
    state = {"x": [*staged, torch.randn(1000)]}
    with checkpointer(location) as ckpt, free_memory_of(free), crossings(*staged) as crossed:
        ckpt.save(1, state)
    assert crossed() == times
    assert exact(load(location)) == exact(state)


@either_way
def test_a_request_that_is_tried_again_copies_nothing_again(bucket, proxy_for, free, times):
    proxy, tensor = proxy_for(bucket), strided(1000)
    rule = proxy.on("PUT", "data/|upload_id", status(503), times=2)
    with checkpointer(proxy.location) as ckpt, free_memory_of(free), crossings(tensor) as crossed:
        ckpt.save(1, {"x": tensor})
    assert (rule.hits, crossed()) == (2, times)
    assert torch.equal(load(bucket)["x"], tensor)


@either_way
def test_unchanged_bytes_cross_once_and_are_reused(local, free, times):
    same, changing = strided(100_000), strided(100_000)
    state = {"same": same, "changing": changing}
    with checkpointer(local) as ckpt, free_memory_of(free):
        ckpt.save(1, state)
        changing += 1
        with crossings(same) as of_same, crossings(changing) as of_changing:
            saved = ckpt.save(2, state)
    assert (of_same(), of_changing(), saved.uploaded_bytes) == (1, times, changing.nbytes)
    assert exact(load(local)) == exact(state)


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_frozen_parameter_that_is_stored_crosses_again_only_if_it_has_been_lost(local, is_lost):
    model = torch.nn.ParameterList([torch.nn.Parameter(strided(100_000), requires_grad=False)])
    with checkpointer(local) as ckpt, free_memory_of(1 << 40):
        with crossings(model[0]) as at_first:
            ckpt.save(1, {"model": model})
        for key in local.keys() if is_lost else ():
            if key.startswith("data/"):
                local.remove(key)
        with crossings(model[0]) as later:
            ckpt.save(2, {"model": model})
    assert (at_first(), later()) == (1, 2 if is_lost else 1)
    assert torch.equal(load(local)["model"]["0"], model[0])


@either_way
def test_nan_is_found_without_another_crossing(local, free, times):
    model = torch.nn.ParameterList([strided(1000)])
    model[0].data[-1] = torch.nan
    with checkpointer(local) as ckpt, free_memory_of(free), crossings(model[0]) as crossed:
        assert ckpt.save(1, {"model": model}).finite is False
    assert crossed() == times


def test_a_preemption_save_goes_through_the_snapshot_that_fills_the_memory(local):
    tensor = strided(100_000)
    steps = checkpointer(local, every=1).loop({"x": tensor})
    next(steps), next(steps)  # a background save has taken the snapshot
    tensor += 1
    os.kill(os.getpid(), signal.SIGTERM)
    with free_memory_of(0), crossings(tensor) as crossed, pytest.raises(cloudckpt.Preempted):
        next(steps)
    assert crossed() == 1
    assert history(local)[-1].step == 2 and torch.equal(load(local)["x"], tensor)


def test_a_save_on_another_thread_leaves_the_snapshot_to_training(local):
    tensor = strided(1000)
    with checkpointer(local) as ckpt:
        ckpt.save_async(1, {"x": tensor}).result()
        tensor += 1
        with free_memory_of(0), crossings(tensor) as crossed:
            thread = threading.Thread(target=ckpt.save, args=(2, {"x": tensor}))
            thread.start()
            thread.join()
    assert crossed() == 2


def calling_first(change, method):
    return lambda *arguments, **options: (change(), method(*arguments, **options))[1]


def save_beside(change, ckpt, tensor, monkeypatch):
    """A blocking save of step 2, during which `change` is called once the tensor has been staged."""
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "upload", calling_first(change, LocalStore.upload))
        ckpt.save(2, {"x": tensor})


@pytest.mark.parametrize(
    ("first", "free"),
    [("save", 1 << 40), ("save", 0), ("save_async", 0)],
    ids=["room", "no room", "snapshot"],
)
@pytest.mark.parametrize("kind", ["ordinary", "inference", "shared"])
def test_a_change_once_the_bytes_are_staged_commits_nothing(local, monkeypatch, first, free, kind):
    with torch.inference_mode(kind == "inference"):
        tensor = strided(1000)
    # NumPy stands in for another process, whose writes torch does not count either.
    written = (
        tensor if kind == "ordinary" else (tensor.share_memory_() if kind == "shared" else tensor).numpy()
    )
    with checkpointer(local) as ckpt:
        getattr(ckpt, first)(1, {"x": strided(1000)})
        with free_memory_of(free), pytest.raises(cloudckpt.MismatchError, match="changed while"):
            save_beside(lambda: written.__iadd__(1), ckpt, tensor, monkeypatch)
        assert [checkpoint.step for checkpoint in history(local)] == [1]
        ckpt.save(2, {"x": tensor})
    assert torch.equal(load(local)["x"], tensor)


def test_a_write_that_leaves_the_saved_values_alone_fails_no_save(local, monkeypatch):
    saved, other = torch.randn(1000, 2).unbind(1)  # they share a count of writes
    with checkpointer(local) as ckpt:
        save_beside(other.zero_, ckpt, saved, monkeypatch)
    assert not other.any() and torch.equal(load(local)["x"], saved)


def test_an_uncounted_change_between_two_crossings_commits_nothing(local, monkeypatch):
    tensor, copy = strided(1000), torch.Tensor.copy_
    with checkpointer(local) as ckpt, free_memory_of(0):
        ckpt.save(1, {})
        with monkeypatch.context() as patch, pytest.raises(cloudckpt.MismatchError, match="changed while"):
            patch.setattr(torch.Tensor, "copy_", calling_first(lambda: tensor.data.add_(1), copy))
            ckpt.save(2, {"x": tensor})
    assert [checkpoint.step for checkpoint in history(local)] == [1]


def test_a_save_inside_a_save_has_a_buffer_of_its_own(new_location, monkeypatch):
    """A signal handler may save, at a moment when the thread's buffer is half full."""
    outer, inner = new_location("local"), new_location("local")
    state, copy = {"x": [strided(1000), strided(1000)]}, torch.Tensor.copy_

    def copy_and_save(target, source, **options):
        patch.undo()
        copy(target, source, **options)
        with checkpointer(inner) as ckpt:
            ckpt.save(1, {"x": strided(2000)})

    with checkpointer(outer) as ckpt, monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", copy_and_save)
        ckpt.save(1, state)
    assert history(inner) and exact(load(outer)) == exact(state)


@pytest.mark.parametrize(("at_first", "later"), [(100 * GIB, 19 * GIB), (2 * GIB, GIB)])
def test_the_copy_stops_growing_when_other_jobs_take_the_memory(local, monkeypatch, at_first, later):
    tensor, readings = strided(4 * MIB), iter([at_first])
    monkeypatch.setattr(host_memory, "_BLOCK_BYTES", tensor.nbytes // 4)
    monkeypatch.setattr(host_memory, "get_free_memory", lambda: next(readings, later))
    with checkpointer(local) as ckpt, free_memory_of(at_first), crossings(tensor) as crossed:
        ckpt.save(1, {"x": tensor})
    assert crossed() == 1.75
    assert torch.equal(load(local)["x"], tensor)


@linux_only
def test_a_folder_in_memory_is_left_all_the_room(tmp_path):
    tensor = strided(1000)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (tmp_path / "link").symlink_to(folder)
        with cloudckpt.Checkpointer(tmp_path / "link/run") as ckpt, crossings(tensor) as crossed:
            ckpt.save(1, {"x": tensor})
    assert crossed() == 2


@linux_only
def test_the_copy_is_given_back_while_the_error_of_a_failed_save_lives_on(local, monkeypatch):
    tensor, used = torch.randn(1024).expand(32 * 1024, -1), []

    def fail():
        used.append(psutil.Process().memory_info().rss)
        raise KeyboardInterrupt

    with checkpointer(local) as ckpt, free_memory_of(1 << 40), pytest.raises(KeyboardInterrupt) as raised:
        save_beside(fail, ckpt, tensor, monkeypatch)
    assert raised.tb and used[0] - psutil.Process().memory_info().rss > 0.9 * tensor.nbytes


def test_one_thread_stages_while_another_sends(local, monkeypatch):
    """Each of two objects is held back at its upload until the other has been staged too."""
    both = threading.Barrier(2, timeout=60)
    state = {"one": strided(1000), "other": strided(1000)}
    with checkpointer(local) as ckpt, free_memory_of(0):
        ckpt.save(0, {})
        monkeypatch.setattr(LocalStore, "upload", calling_first(both.wait, LocalStore.upload))
        ckpt.save(1, state)
    assert exact(load(local)) == exact(state)


def save_replicated(rank, location):
    state = {"x": [strided(100_000) for _ in range(4)]}
    host_memory._BLOCK_BYTES, readings = 2 * state["x"][0].nbytes, iter([1 << 40])
    host_memory.get_free_memory = lambda: next(readings, 0)  # there is room for one block, or half the state
    with checkpointer(location) as ckpt, free_memory_of(1 << 40), crossings(*state["x"]) as crossed:
        ckpt.save(1, state)
    return crossed()


def test_a_rank_needs_room_only_for_the_replicated_bytes_that_it_uploads(local):
    assert launch(2, save_replicated, local) == [1, 1]


def save_hybrid_shards(rank, location):
    """Two groups of two ranks each hold the whole state, and a shard has two chunks."""
    torch.manual_seed(rank % 2)
    mesh, shards = grid(), [strided(MIB + 1) for _ in range(2)]
    state = {"x": [DTensor.from_local(shard, mesh, [Replicate(), Shard(0)]) for shard in shards]}
    with checkpointer(location) as ckpt, free_memory_of(1 << 40), crossings(*shards) as crossed:
        ckpt.save(1, state)
    return crossed()


def test_a_rank_keeps_the_very_shards_that_it_uploads_for_its_replicas(local):
    assert launch(4, save_hybrid_shards, local) == [1] * 4
