"""A snapshot takes little more than the state, and `close` gives it back. The last tests need a GPU."""

import gc
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import cloudckpt
from cloudckpt._device.host_memory import HostBuffer
from tests.state.support import exact, noise
from tests.training.late_copies import held_back

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def shared_mappings(pid="self"):
    """The size of each anonymous shared mapping, by its line in the process's map."""
    lines = [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/dev/zero" in line]
    spans = {line: line.split()[0].split("-") for line in lines}
    return {line: int(end, 16) - int(start, 16) for line, (start, end) in spans.items()}


def awkward(device, count):
    """Sizes just above a power of two, and tiny tensors of every alignment between them."""
    kinds = [(torch.float32, 65537), *[(torch.uint8, 1), (torch.complex128, 1), (torch.bfloat16, 3)] * 150]
    return {"tensors": [noise(dtype, size).to(device) for dtype, size in kinds * count]}


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("device", DEVICES)
def test_a_snapshot_follows_the_size_of_the_state_and_close_frees_it(uri, device, no_collector):
    states = [awkward(device, count) for count in (2, 4, 2)]
    with cloudckpt.Checkpointer(uri) as ckpt:
        before = shared_mappings()
        for step, state in enumerate(states):
            ckpt.save_async(step, state)
            ckpt.wait()
            slabs = {line: size for line, size in shared_mappings().items() if line not in before}
            size = sum(tensor.nbytes for tensor in state["tensors"])
            assert len(slabs) <= 2 and size <= sum(slabs.values()) <= 1.05 * size
    assert not slabs.keys() & shared_mappings().keys()
    assert exact(cloudckpt.load(uri, 1)) == exact(states[1])


EXIT_SCRIPT = """
import os, sys, torch, cloudckpt
checkpointer = cloudckpt.Checkpointer(sys.argv[1])
checkpointer.save_async(1, {"weight": torch.ones(1000)})
checkpointer.wait()
# The interpreter clears the modules that are still referenced, and `os` is among the last.
os.kept = checkpointer, list(sys.modules.values())
"""


def test_a_snapshot_that_outlives_its_module_is_freed_silently(uri):
    result = subprocess.run([sys.executable, "-c", EXIT_SCRIPT, uri], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_forked_worker_neither_keeps_a_slab_nor_frees_it():
    slab = HostBuffer.allocate(4096, None)
    slab[0] = 1
    if not (child := os.fork()):
        del slab
        os._exit(0)
    os.waitpid(child, 0)
    assert slab[0] == 1

    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.read(reading, 1)
        os._exit(slab[0])
    del slab
    os.write(writing, b"!")
    assert os.waitpid(child, 0)[1] == 0  # the page is gone there too
    os.close(reading), os.close(writing)


@pytest.mark.parametrize("error", [0, 2])
def test_what_was_pinned_is_unpinned_and_a_refusal_is_a_warning(monkeypatch, caplog, error):
    runtime = mock.Mock(**{"cudaHostRegister.return_value": error, "cudaHostUnregister.return_value": 0})
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    view = memoryview(HostBuffer.allocate(5000, torch.device("cpu")))
    address = torch.frombuffer(view, dtype=torch.uint8).data_ptr()
    assert runtime.mock_calls == [mock.call.cudaHostRegister(address, 5000, 1)]
    del view
    assert runtime.cudaHostUnregister.mock_calls == ([] if error else [mock.call(address)])
    assert ("Cannot pin" in caplog.text) == bool(error)


@needs_gpu
def test_a_slab_is_pinned():
    assert torch.frombuffer(
        HostBuffer.allocate(1 << 20, torch.device("cuda", 0)), dtype=torch.uint8
    ).is_pinned()


@needs_gpu
@pytest.mark.parametrize("holding", [held_back, nullcontext])
def test_an_overlapped_save_sees_kernels_queued_before_it_and_none_after(uri, holding):
    weight = nn.Parameter(torch.zeros(1 << 24, device="cuda"))
    weight.grad = -torch.ones_like(weight)
    state = {"weight": weight, "optimizer": torch.optim.SGD([weight], lr=1, fused=True)}
    torch.cuda.synchronize()
    ckpt = cloudckpt.Checkpointer(uri, every=1, tuning=cloudckpt.Tuning(overlap=True))
    with holding(), ckpt, torch.cuda.stream(torch.cuda.Stream()):
        for step in ckpt.loop(state, steps=4):
            torch.cuda._sleep(10**8 if step % 2 else 0)
            state["optimizer"].step()
    assert [cloudckpt.load(uri, step)["weight"].unique().tolist() for step in (1, 2, 3)] == [[1], [2], [3]]
