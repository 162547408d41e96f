"""Real gloo jobs on loopback, forked from a server that has imported torch once."""

import multiprocessing
import os
import pickle
import runpy
import signal
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import cloudckpt
from tests.support.locations import Location

_PRELOAD = [
    *("pytest", "boto3", "cloudckpt._api.checkpointer", "torch._dynamo", "torch.distributed.checkpoint"),
    *("torch.distributed.fsdp", "torch.distributed.tensor.parallel", "tests.support.locations"),
]
_DEADLINE = 240
KILLED = "killed"
EXAMPLES = Path(__file__).parents[2] / "examples"


def launch(size, script, *arguments, backend="gloo"):
    """What `script(rank, *arguments)` returns on each rank, or KILLED. A rank that raises fails the test."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)
    arguments = [
        Location.of(a.uri, a.options) if isinstance(a, Location) else a for a in arguments
    ]  # no clients
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_main, args=(Path(folder), rank, size, backend, script, arguments))
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(_DEADLINE)
                assert process.exitcode is not None, "a rank hangs"
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        failures = [f"{path.stem}: {path.read_text()}" for path in sorted(Path(folder).glob("*.error"))]
        assert not failures, "\n".join(failures)
        assert {process.exitcode for process in processes} <= {0, -signal.SIGKILL}
        return [
            KILLED if process.exitcode else pickle.loads(Path(folder, f"{rank}.result").read_bytes())
            for rank, process in enumerate(processes)
        ]


def _main(folder, rank, size, backend, script, arguments):
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        dist.init_process_group(
            backend, f"file://{folder}/store", timedelta(seconds=_DEADLINE / 2), world_size=size, rank=rank
        )
        torch.manual_seed(0)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(script(rank, *arguments)))
    except BaseException:
        (folder / f"rank {rank}.error").write_text(traceback.format_exc())


def run_example(rank, name, location, *arguments):
    """As under torchrun, but on the process group that `launch` has made."""
    os.environ["AWS_ENDPOINT_URL"] = location.options.get("endpoint_url", os.environ["AWS_ENDPOINT_URL"])
    dist.init_process_group = lambda backend: None
    sys.argv = [name, location.uri, *arguments]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def checkpointer(location, **options):
    return cloudckpt.Checkpointer(location.uri, storage_options=location.options, **options)


def load(location, which="latest"):
    return cloudckpt.load(location.uri, which, storage_options=location.options)


def history(location):
    return cloudckpt.checkpoints(location.uri, storage_options=location.options)


def steps(location):
    return [checkpoint.step for checkpoint in history(location)]


def stored_bytes(location):
    """Of tensors, so without the ranks' parts of the manifests."""
    stored = (location.get(key) for key in location.keys() if key.startswith("data/"))  # noqa: SIM118
    return sum(len(data) for data in stored if not data.startswith(b'{"rank":'))


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)
