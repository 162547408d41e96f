"""Writes the TorchScript files in `torchscript/`, which torch 2.16 can no longer create.

They were made with torch 2.10.0 on Python 3.12, from the repository root:

    python -m tests.legacy.make_torchscript

| File | Source |
|---|---|
| scripted.pt, traced.pt | `Scaled`, through `torch.jit.script` and `torch.jit.trace` |
| frozen.pt | A linear layer, through `torch.jit.freeze` |
"""

import io
import pickle
import zipfile
from pathlib import Path

import torch
from torch import nn

TORCHSCRIPT_DIRECTORY = Path(__file__).with_name("torchscript")
SCALE = torch.tensor([3.0, 1.0, 4.0])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)
        self.memory = nn.LSTM(3, 3)
        self.scale, self.table = SCALE, {"a": SCALE + 1}

    def forward(self, x):
        return self.memory(self.norm(x) * self.scale + self.table["a"])[0]


def make_source_module():
    """The module in scripted.pt and traced.pt. Its values are distinct, and depend on no random generator."""
    module = Scaled().eval()
    for index, tensor in enumerate(module.state_dict().values()):
        tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape) + 100 * (index + 1))
    return module


def save_without_source_paths(module, name):
    """Empties the `.debug_pkl` members, which hold the absolute paths of the source files."""
    torch.jit.save(module, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(TORCHSCRIPT_DIRECTORY / name, "w") as target:
        for member in source.infolist():
            data = source.read(member)
            target.writestr(member, pickle.dumps((), 2) if member.filename.endswith(".debug_pkl") else data)
    torch.jit.load(TORCHSCRIPT_DIRECTORY / name)


if __name__ == "__main__":
    torch.manual_seed(0)
    save_without_source_paths(torch.jit.script(make_source_module()), "scripted.pt")
    save_without_source_paths(torch.jit.trace(make_source_module(), torch.ones(2, 3)), "traced.pt")
    save_without_source_paths(torch.jit.freeze(torch.jit.script(nn.Linear(3, 2).eval())), "frozen.pt")
