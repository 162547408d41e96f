"""Each rank stores a part of the manifest. What reads, copies or prunes a run follows them."""

import re
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard

import cloudckpt
from cloudckpt.integrations.dcp import StorageReader, StorageWriter
from tests.distributed.jobs import assert_same, launch
from tests.distributed.rank_parts import (
    RANKS,
    SAVED,
    SHAPES,
    expected,
    manifest,
    part,
    parts_read,
    sharded,
    state_of,
    whole,
)
from tests.format import reader


def test_at_the_same_layout_a_rank_reads_only_its_own_part_and_those_of_its_replicas(saved):
    for rank, (step, numbers) in enumerate(saved[1]):
        assert step == 2 and rank in numbers and set(numbers) <= {rank % 2, rank % 2 + 2}


def zero_job(order, steps):
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(3, 2) for _ in range(6))
    optimizer = ZeroRedundancyOptimizer([model[index] for index in order], torch.optim.Adam)
    return train({"model": model, "optimizer": optimizer}, steps)


def train(state, steps):
    for _ in range(steps):
        for parameter in state["model"]:
            parameter.grad = parameter.detach().sin()
        state["optimizer"].step()
    return state


def resume_zero(rank, run):
    ckpt, read = cloudckpt.Checkpointer(run), []
    ckpt.save(2, zero_job(range(6), 2))
    for order in (range(6), [1, 2, 3, 4, 5, 0]):  # in the second, each rank updates other parameters
        state = zero_job(order, 1)
        with parts_read(run) as numbers:
            ckpt.restore(state)
        assert_same(list(train(state, 2)["model"]), list(zero_job(range(6), 4)["model"]))
        read.append(numbers)
    return read


def test_a_zero_optimizer_reads_only_its_own_part_unless_its_parameters_have_moved(tmp_path):
    assert launch(3, resume_zero, tmp_path) == [[[rank], [0, 1, 2]] for rank in range(3)]


def resume_through_dcp_and_in_part(rank, folder):
    mesh, read = init_device_mesh("cpu", (2, 2)), []

    def layers(step):
        hybrid = {f"layer {n}": sharded(whole("rows", step + n), mesh, SAVED["hybrid"]) for n in range(4)}
        return hybrid | {"rows": sharded(whole("rows", step), mesh, SAVED["rows"])}

    with cloudckpt.Checkpointer(folder / "dcp") as ckpt, parts_read(folder / "dcp") as numbers:
        dcp.save(layers(1), storage_writer=StorageWriter(ckpt, 1))
        dcp.load(state := layers(0), storage_reader=StorageReader(ckpt))
    assert_same(*([tensor.to_local() for tensor in each.values()] for each in (state, layers(1))))
    read.append(numbers)

    with cloudckpt.Checkpointer(folder / "run") as ckpt:
        ckpt.save(1, state_of(rank, mesh, SAVED, 1))
        with parts_read(folder / "run") as numbers:
            ckpt.restore(state := state_of(rank, mesh, SAVED, 0), only=["own", "r*"])
    assert_same(state["own"].value, expected(1)["own"][rank])
    return [*read, numbers]


def test_dcp_finds_the_parts_of_replicas_and_only_reads_no_others(tmp_path):
    found = launch(RANKS, resume_through_dcp_and_in_part, tmp_path)
    assert found == [[[rank % 2, rank % 2 + 2], [rank]] for rank in range(RANKS)]


def test_what_is_replicated_is_described_once(places):
    run, _ = places
    names = [name for number in range(RANKS) for name in part(run, number)["tensors"]]
    assert [names.count(name) for name in ("rows", "hybrid", "small", "whole")] == [4, 2, 2, 0]
    assert [name for name, tensor in manifest(run)["content"]["tensors"].items() if tensor[2]] == ["whole"]


def test_both_locations_load_in_one_process_and_have_reused_unchanged_shards(places):
    for place in places:
        assert_same(cloudckpt.load(place), expected(2))
        first, second = cloudckpt.checkpoints(place)
        assert first.size == second.size == sum(whole(name, 1).nbytes for name in SHAPES) + RANKS * 12
        assert first.uploaded_bytes == first.size
        assert first.size - second.uploaded_bytes == whole("frozen", 1).nbytes + whole("hybrid", 1).nbytes


def test_the_independent_reader_reads_parts(places):
    def make_torch(_, dtype, shape, data):
        return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).view(shape)

    for place in places:
        checkpoint = reader.Checkpoint(place, reader.commits(place)[-1], make_torch)
        assert_same(checkpoint.value(checkpoint.content["tree"]), expected(2))


def test_show_diff_export_copy_and_prune(places, tmp_path, cli):
    run, copy = places[0], tmp_path / "copy"
    assert "float32 [8, 6]" in cli("show", run).out
    changes = cli("diff", run, 1, 2, "--json").json["changes"]
    assert {(entry["path"][0], entry["change"]) for entry in changes} == {
        (name, "changed") for name in ("rows", "small", "whole", "own")
    }
    cli("export", run, tmp_path / "rows.safetensors", "--only", "rows")
    assert (tmp_path / "rows.safetensors").read_bytes().endswith(whole("rows", 2).numpy().tobytes())
    cli("copy", run, copy)
    before = set(copy.glob("data/*"))
    cli("prune", copy, "--keep-last", 1)
    assert set(copy.glob("data/*")) < before
    cli("verify", copy)
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(copy)] == [2]
    assert_same(cloudckpt.load(copy), expected(2))


def refusals(rank, run):
    mesh, ckpt, messages = init_device_mesh("cpu", (2, 2)), cloudckpt.Checkpointer(run), []
    alone = [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [2, 3])][rank // 2]

    def local(value, *placements, on=mesh):
        return DTensor.from_local(torch.full((2,), float(value)), on, placements)

    def attempt(value):
        try:
            ckpt.save(1, {"fine": local(rank, Shard(0), Shard(0)), "x": value})
        except cloudckpt.CheckpointError as error:
            messages.append(f"{type(error).__name__}: {error}")

    attempt(local(rank == 3, Replicate(), Shard(0)))
    attempt(torch.tensor([rank == 2]))
    attempt(local(rank, Shard(0), on=alone))
    halves = local(1, Shard(0), Replicate())
    attempt(
        halves
        if rank != 2
        else DTensor.from_local(torch.ones(0), mesh, halves.placements, shape=(4,), stride=(1,))
    )
    with mock.patch("cloudckpt._format.manifest.MAX_MANIFEST_BYTES", 100_000):
        attempt(cloudckpt.PerRank([0.5] * 50_000 * (rank == 1)))
        attempt([0.5] * 50_000)
        attempt(list(torch.arange(1000.0)))
    stored = list(Path(run).glob("data/*"))
    ckpt.save(2, {"x": local(rank % 2, Shard(0), on=alone)})  # the two meshes do not know of each other
    return messages, stored


def test_ranks_that_differ_and_a_state_past_the_limit_are_refused_before_any_upload(tmp_path, cli):
    reasons = [
        "MismatchError.*The tensor 'x' differs between rank 3 and a lower one",
        "MismatchError.*The tensor 'x' differs between rank 2 and a lower one",
        "MismatchError.*The tensor 'x' differs between rank 2 and a lower one",
        "MismatchError.*tensor 'x' is not covered exactly",
        "UnsupportedValueError.*for plain values inside PerRank",
        r"UnsupportedValueError.*plain values under state\['x'\]",
        "UnsupportedValueError.*for 1,001 tensors in 1,000 chunks. Join",
    ]
    results = launch(RANKS, refusals, tmp_path)
    assert results[0][1] == []
    for messages, _ in results:
        for message, reason in zip(messages, reasons, strict=True):
            assert re.search(reason, message), message
    assert cloudckpt.load(tmp_path)["x"].tolist() == [0, 0, 1, 1]
    cli("verify", tmp_path)
