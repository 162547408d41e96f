"""What the stored run of version 3 holds. Neither it nor these values may ever change.

It was made on Python 3.15 with torch 2.16, by `python -m tests.format.v3_values DIRECTORY`.
"""

import signal
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import cloudckpt
from cloudckpt._format.manifest import RankState

RUN = Path(__file__).with_name("v3")
DTYPES = ("bcomplex32", "float8_e5m3fnu")


def make_bits():
    return torch.arange(256, dtype=torch.uint8)


def make_mappings(make_value, make_key):
    """The two functions build a frozendict, or what stands for one as a value and inside a key."""
    return {
        "config": make_value({"width": 3, "inner": make_value({"weight": torch.arange(3.0)})}),
        "empty": make_value({}),
        "keys": {make_key({"a": 1, "b": make_key({"c": (2,)})}): "nested", make_key({"a": 2}): "flat"},
        "members": {make_key({"a": 1})},
    }


def store_accumulation_run(directory):
    """Made the run in `v3_accumulation`, on a CPU, so a mock filled `device_keys`."""
    weight = torch.nn.Parameter(torch.ones(2))
    state = {"weight": weight, "optimizer": torch.optim.SGD([weight]), "losses": torch.zeros(0), "rate": 0.5}
    with (
        mock.patch("socket.gethostname", return_value="host"),
        mock.patch("cloudckpt._state.encode.RankState", partial(RankState, device_keys=["'losses'"])),
        cloudckpt.Checkpointer(directory) as ckpt,
    ):
        for _ in ckpt.loop(state, steps=1):
            weight.grad, state["losses"] = torch.tensor([2.0, 3.0]), torch.tensor([4.0])


def store_run(directory):
    state = make_mappings(frozendict, frozendict)  # noqa: F821
    state |= {name: make_bits().view(getattr(torch, name)) for name in DTYPES}
    state |= {"factory": defaultdict(frozendict), "marker": sentinel("UNSET")}  # noqa: F821
    with mock.patch("socket.gethostname", return_value="host"), cloudckpt.Checkpointer(directory) as ckpt:
        ckpt.save(10, {"older": 1})
        ckpt.save(20, state)


def store_folder_run(directory):
    """Made the run in `v3_folder`."""
    with tempfile.TemporaryDirectory() as source, mock.patch("socket.gethostname", return_value="host"):
        Path(source, "private").mkdir(0o700)
        Path(source, "private/run.sh").write_bytes(b"true")
        Path(source, "private/run.sh").chmod(0o500)
        Path(source, "latest").symlink_to("private")
        with cloudckpt.Checkpointer(directory) as ckpt:
            ckpt.save(1, {"files": cloudckpt.Folder(source)})


if __name__ == "__main__":
    store_run(sys.argv[1])


def save_break_run(uri):
    """Made the run in `v3_break`. Its summaries also have every older field, since they gain new ones."""
    state = {"weight": torch.nn.Parameter(torch.zeros(1))}
    with cloudckpt.Checkpointer(uri, metadata={"seed": 1}) as checkpointer:
        checkpointer.save(0, {"weight": torch.nn.Parameter(torch.tensor([float("nan")]))})
        checkpointer.save(1, state, metrics={"loss": 1}, best=True)
        for _ in checkpointer.loop(state):
            checkpointer.stop()
    with suppress(cloudckpt.Preempted):
        for _ in cloudckpt.Checkpointer(uri, resume=2).loop(state):
            state["weight"].detach().add_(1)
            signal.raise_signal(signal.SIGTERM)
            break
