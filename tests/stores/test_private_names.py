"""Reads take a short cut through private names of botocore and urllib3, and must work without them."""

import inspect

import pytest
import torch
from botocore.response import StreamingBody
from urllib3 import HTTPResponse

from cloudckpt import Checkpointer
from tests.support import fault_proxy as faults

OWNERS = {"_raw_stream": StreamingBody, "_fp": HTTPResponse}


def rename(monkeypatch, name):
    """Make the class call its attribute something else, as a later release might."""

    def renamed(words):
        return tuple("_renamed" if word == name else word for word in words)

    for member in vars(OWNERS[name]).values():
        function = inspect.unwrap(member.fget if isinstance(member, property) else member)
        if inspect.isfunction(function):
            code = function.__code__
            code = code.replace(co_names=renamed(code.co_names), co_consts=renamed(code.co_consts))
            monkeypatch.setattr(function, "__code__", code)


@pytest.mark.parametrize("cut", [False, True], ids=["whole", "cut"])
@pytest.mark.parametrize(
    ("kind", "gone"),
    [
        ("s3", []),
        ("s3", ["_raw_stream"]),
        ("s3", ["_fp"]),
        ("s3", ["_raw_stream", "_fp"]),
        ("gcs", []),
        ("gcs", ["_fp"]),
    ],
    ids=str,
)
def test_a_restore_takes_the_public_call_only_when_a_name_is_gone(
    new_location, proxy_for, monkeypatch, kind, gone, cut
):
    proxy = proxy_for(new_location(kind))
    uri, options = proxy.location.uri, proxy.location.options
    saved = torch.rand(900_001, generator=torch.Generator().manual_seed(0))
    with Checkpointer(uri, storage_options=options) as ckpt:
        ckpt.save(1, {"weights": saved})

    for name in gone:
        rename(monkeypatch, name)
    public_read, sizes = HTTPResponse.read, []

    def read(*arguments, **keywords):
        block = public_read(*arguments, **keywords)
        sizes.append(len(block))
        return block

    monkeypatch.setattr(HTTPResponse, "read", read)
    rule = proxy.on("read", "data/", faults.cut_reply if cut else faults.forward, times=2 if cut else 1)
    state = {"weights": torch.zeros_like(saved)}
    with Checkpointer(uri, storage_options=options) as ckpt:
        ckpt.restore(state)

    assert torch.equal(state["weights"], saved)
    assert rule.hits == rule.times
    assert (sum(sizes) >= saved.nbytes) == bool(gone)
