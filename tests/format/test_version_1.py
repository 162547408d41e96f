"""The stored run opens for ever, and docs/format*.md describe both it and what is written today."""

import random
import re
from pathlib import Path

import numpy as np
import torch

import cloudckpt
from cloudckpt._format.manifest import ITEM_SIZES
from tests.format import reader, v3_values
from tests.format import v1_values as values
from tests.format.v1_values import RUN
from tests.state.support import every_value, exact, restore, save


def make_torch(tag, *parts):
    match tag, parts:
        case "tensor", (dtype, shape, data):
            dtype = getattr(torch, dtype)
            return (
                torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
            ).view(shape)
        case "sparse", ("sparse_coo", shape, coalesced, parts):
            return torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, check_invariants=True)
        case "sparse", (layout, shape, _, parts):
            return torch.sparse_compressed_tensor(
                *parts, shape, layout=getattr(torch, layout), check_invariants=True
            )
        case "dtype" | "torch_constant", (name,):
            return getattr(torch, name)
        case "tensor_subclass", (name, dtype, shape, _, tensors, context):
            outer = {"class": name.replace(":", "."), "dtype": getattr(torch, dtype), "shape": tuple(shape)}
            return outer | {"tensors": tensors, "context": context}
    return {"parameter": torch.nn.Parameter, "size": torch.Size, "device": torch.device}[tag](*parts)


def read_independently(run):
    checkpoint = reader.Checkpoint(run, reader.commits(run)[-1], make_torch)
    return checkpoint.value(checkpoint.content["tree"])


def test_it_lists_its_checkpoints():
    first, last = cloudckpt.checkpoints(RUN)
    assert (first.step, first.metrics, first.final, first.size) == (10, {"loss": 0.5}, False, 2800)
    assert (last.step, str(last.metrics), last.final) == (20, "{'loss': nan, 'norm': inf}", True)
    assert [tip["summary"]["id"] for tip in reader.commits(RUN)] == [first.id, last.id]


def test_it_loads_with_exactly_the_expected_values(run):
    loaded = cloudckpt.load(run)
    assert exact(loaded) == exact(cloudckpt.load(run, "final")) == exact(values.loaded())
    assert loaded["data"]["parameters"][0] is loaded["data"]["parameters"][1]
    assert exact(cloudckpt.load(run, "best")) == exact({"frozen": values.frozen()})


def test_it_restores_with_exactly_the_expected_values(run, tmp_path):
    state, expected = restore(run, values.blank(tmp_path)), values.loaded()
    for key in ("frozen", "data", "sharded"):
        assert exact(state[key]) == exact(expected[key])
    assert exact(dict(state["model"].state_dict())) == exact(dict(expected["model"]))
    optimizer = state["optimizer"].state_dict()
    assert exact(optimizer["state"]) == exact(expected["optimizer"]["state"])
    assert optimizer["param_groups"][0].items() >= expected["optimizer"]["param_groups"][0].items()
    assert exact(state["own"].value) == exact(values.own(0))
    assert {name: (tmp_path / name).read_bytes() for name in values.FILES} == values.FILES
    seed = values.SEEDS[0]
    assert random.random() == random.Random(seed).random()
    assert np.random.rand() == np.random.RandomState(seed).rand()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(seed))


def test_a_copy_of_it_can_be_saved_to(run, tmp_path):
    state = values.blank(tmp_path / "files")
    with cloudckpt.Checkpointer(run, keep_last=1, best_metric="loss") as checkpointer:
        checkpointer.restore(state)
        state["frozen"] += 1
        checkpointer.save(30, state)
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(run)] == [10, 20, 30]  # best, final, last
    assert exact(cloudckpt.load(run, 20)) == exact(values.loaded())
    assert exact(cloudckpt.load(run)["frozen"]) == exact(values.frozen() + 1)


def test_another_reader_finds_the_same_in_it(run):
    assert exact(read_independently(run)) == exact(values.loaded())
    checkpoint = reader.Checkpoint(RUN, reader.commits(RUN)[-1])
    for rank, seed in zip(checkpoint.content["ranks"], values.SEEDS, strict=True):
        rng = checkpoint.value(rank["rng"])
        assert list(rng) == ["python", "numpy", "torch", "devices"]
        assert rng["python"] == random.Random(seed).getstate()


def test_another_reader_reads_what_is_written_today(tmp_path):
    save(tmp_path, {"older": 1})
    state = every_value() | {"many chunks": torch.arange(3_000_000, dtype=torch.int32)}
    save(tmp_path, state, step=2)
    assert exact(read_independently(tmp_path)) == exact(state)


def tags_in(node):
    if isinstance(node, dict):
        return set(node) | tags_in(list(node.values()))
    return set().union(*map(tags_in, node)) if isinstance(node, list) else set()


def test_it_uses_all_that_is_documented():
    manifest = reader.unseal(RUN / reader.commits(RUN)[-1]["manifest"])
    page = (Path(__file__).parents[2] / "docs/format-values.md").read_text()
    rows = page.partition("| Tag |")[2].partition("\n\n")[0].splitlines()[2:]
    documented = {tag for row in rows for tag in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert tags_in(manifest["content"]["tree"]) == documented
    tensors = manifest["content"]["tensors"].values()
    assert {dtype for dtype, _, _ in tensors} == set(ITEM_SIZES) - set(v3_values.DTYPES)
    assert [len(shards) for _, _, shards in tensors if len(shards) > 1] == [2, 2]
    assert {int(data["key"][5:17]) for data in manifest["objects"]} == {1, manifest["slot"]}  # some is reused
