"""What only a GPU can show."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import cloudckpt
from tests.state.crossings import crossings, free_memory_of
from tests.state.support import exact, noise, restore, save

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def tensors():
    return {
        "large": noise(torch.float32, 3_000_001).cuda(),
        "permuted": noise(torch.bfloat16, 131, 197, 211).cuda().permute(2, 0, 1),
        "float8": noise(torch.float8_e4m3fn, 9, 5).cuda().t(),
        "0-d": noise(torch.int64).cuda(),
        "empty": torch.empty(0, 2, device="cuda"),
        "sparse": torch.randn(3, 3, device="cuda").to_sparse_csr(),
    }


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_tensors_keep_their_bits_and_their_device(uri, method):
    state = tensors()
    with cloudckpt.Checkpointer(uri) as checkpointer:
        getattr(checkpointer, method)(1, state)
    loaded, live = cloudckpt.load(uri), restore(uri, tensors())
    assert exact(loaded) == exact(live) == exact(state)
    assert all(t.is_cpu for t in loaded.values()) and all(t.is_cuda for t in live.values())


@pytest.mark.parametrize("method", ["save", "save_async"])
def test_a_save_sees_kernels_queued_before_it_and_none_after(uri, method):
    tensor = torch.zeros(1 << 24, device="cuda")
    with cloudckpt.Checkpointer(uri) as checkpointer, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for step in (1, 2):
            torch.cuda._sleep(10**8)
            tensor.fill_(step)
            getattr(checkpointer, method)(step, {"x": tensor})
            tensor.fill_(-1)
    assert [cloudckpt.load(uri, step)["x"].unique().tolist() for step in (1, 2)] == [[1], [2]]


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}, {"capturable": True}], ids=str)
def test_adam_resumes_exactly_with_modules_on_two_devices(uri, options):
    def make():
        gpu, cpu = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).cuda(), nn.Linear(8, 1)
        optimizers = [torch.optim.Adam(gpu.parameters(), **options), torch.optim.Adam(cpu.parameters())]
        return {"optimizers": optimizers, "gpu": gpu, "cpu": cpu}

    def train(state):
        for _ in range(3):
            state["cpu"](state["gpu"](torch.randn(4, 8, device="cuda")).cpu()).sum().backward()
            for optimizer in state["optimizers"]:
                optimizer.step()
                optimizer.zero_grad()
        devices = [t.device for o in state["optimizers"] for s in o.state.values() for t in s.values()]
        return devices, exact([state["gpu"].state_dict(), state["cpu"].state_dict()])

    state = make()
    train(state)
    save(uri, state)
    unbroken = train(state)
    assert train(restore(uri, make())) == unbroken


def test_a_checkpoint_moves_between_a_gpu_and_the_cpu(uri):
    def make(device):
        model = nn.Linear(4, 4, device=device)
        return {
            "model": model,
            "optimizer": torch.optim.Adam(model.parameters(), capturable=device == "cuda"),
        }

    for step, device in enumerate(["cuda", "cpu", "cuda"], 1):
        state = restore(uri, make(device)) if step > 1 else make(device)
        state["model"](torch.ones(4, device=device)).sum().backward()
        state["optimizer"].step()
        save(uri, state, step)
    assert cloudckpt.load(uri)["optimizer"]["state"][0]["step"] == 3


def test_a_restore_makes_no_second_copy_on_the_gpu(uri):
    def make():
        model = nn.Linear(4096, 8192, bias=False, device="cuda")
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    state, fresh = make(), make()
    state["model"].weight.grad = torch.randn_like(state["model"].weight)
    state["optimizer"].step()
    save(uri, state)
    for live, moments in [(state, 0), (fresh, 2 * state["model"].weight.nbytes)]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        restore(uri, live)
        assert torch.cuda.max_memory_allocated() - before <= moments + (8 << 20)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_no_other_gpu_is_touched(uri):
    script = """
import sys, torch, cloudckpt
torch.cuda.set_device(1)
state = {"x": torch.randn(1 << 24, device="cuda")}
with cloudckpt.Checkpointer(sys.argv[1]) as checkpointer:
    checkpointer.save(1, state)
    checkpointer.save_async(2, state)
    checkpointer.restore(state)
assert not torch._C._cuda_hasPrimaryContext(0)
"""
    subprocess.run([sys.executable, "-c", script, uri], check=True)


def test_a_metric_is_taken_when_it_is_reported_without_waiting_for_the_gpu(uri):
    total = torch.full((), 3.0, device="cuda")
    with cloudckpt.Checkpointer(uri) as checkpointer:
        for _ in checkpointer.loop({}, 1):
            torch.cuda.set_sync_debug_mode("error")
            try:
                checkpointer.report(loss=total)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            total.zero_()
    assert cloudckpt.checkpoints(uri)[-1].metrics == {"loss": 3}


@pytest.mark.parametrize(("free", "times"), [(1 << 40, 1), (0, 2)], ids=["room", "no room"])
def test_a_blocking_save_crosses_once_if_a_copy_fits_and_else_twice(uri, free, times):
    # More buffers' worth than threads, so that each is filled again while others are being read.
    on_gpu = [torch.randn(3_000_001, device="cuda") for _ in range(12)]
    on_gpu += [torch.randn(3, 5, device="cuda").half().t(), torch.randn((), device="cuda").double()]
    state = {"x": [*on_gpu, torch.randn(3, 5).t(), torch.randn(7)]}
    checkpointer = cloudckpt.Checkpointer(uri, tuning=cloudckpt.Tuning(concurrency=3))
    with checkpointer, free_memory_of(free), crossings(*on_gpu) as crossed:
        checkpointer.save(1, state)
    assert crossed() == times
    live = restore(uri, {"x": [torch.zeros_like(tensor) for tensor in state["x"]]})
    assert exact(cloudckpt.load(uri)) == exact(live) == exact(state)


def test_a_blocking_save_pins_one_buffer_for_each_thread(uri, monkeypatch):
    pinned, empty = {}, torch.empty

    def noting(*arguments, **options):
        tensor = empty(*arguments, **options)
        if options.get("pin_memory"):
            pinned[threading.current_thread()] = pinned.get(threading.current_thread(), 0) + tensor.nbytes
        return tensor

    state = {"x": torch.randn(1 << 26, device="cuda")}
    monkeypatch.setattr(torch, "empty", noting)
    with cloudckpt.Checkpointer(uri, tuning=cloudckpt.Tuning(concurrency=2)) as checkpointer:
        thread = threading.Thread(target=checkpointer.save, args=(1, state))  # it has no buffer yet
        thread.start()
        thread.join()
    assert len(pinned) <= 2 and set(pinned.values()) == {16 << 20}
    assert exact(cloudckpt.load(uri)) == exact(state)


def test_a_blocking_save_gathers_only_chunks_on_the_gpu_even_if_it_has_a_snapshot(uri):
    state = {"x": torch.randn(8192, 8192, device="cuda").t()}
    with cloudckpt.Checkpointer(uri, tuning=cloudckpt.Tuning(concurrency=2)) as checkpointer:
        checkpointer.save_async(1, state).result()
        state["x"] += 1
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        checkpointer.save(2, state)
        assert torch.cuda.max_memory_allocated() - before <= 16 << 20
    assert exact(cloudckpt.load(uri)) == exact(state)


def test_a_change_during_a_blocking_save_commits_nothing(uri, monkeypatch):
    tensor, fsync = torch.zeros(1000, device="cuda"), os.fsync
    with cloudckpt.Checkpointer(uri) as checkpointer:
        checkpointer.save(1, {})
        with monkeypatch.context() as patch, pytest.raises(cloudckpt.MismatchError, match="changed while"):
            patch.setattr(os, "fsync", lambda file: (tensor.add_(1), torch.cuda.synchronize(), fsync(file)))
            checkpointer.save(2, {"x": tensor})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_of_two_gpus_share_a_buffer(uri):
    state = {"x": [torch.randn(1000, device=f"cuda:{index % 2}") for index in range(4)]}
    save(uri, state)
    assert exact(cloudckpt.load(uri)) == exact(state)


def test_tensor_that_training_added_returns_to_its_device(tmp_path):
    state = {"weight": torch.ones(1).cuda()}
    for _ in cloudckpt.Checkpointer(tmp_path).loop(state, steps=1):
        state.update(average=torch.ones(1).cuda(), best=torch.ones(1))
    restored = {"weight": torch.ones(1).cuda()}
    cloudckpt.Checkpointer(tmp_path).restore(restored)
    assert (restored["average"].is_cuda, restored["best"].is_cuda) == (True, False)
