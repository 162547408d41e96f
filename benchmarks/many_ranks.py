"""The metadata of Llama 3.1 405B with AdamW, sharded over 512 by 8 ranks as by FSDP2 over tensor parallel.

Ranks 0 and 1 are real processes that save and restore DTensors with a `Checkpointer`. This is synthesized:

- Each matrix has its real rows and only 64 columns. A rank has as many shards and chunks as at full size,
  and hashes and moves almost no data.
- torch's fake process group gives the mesh, and a pipe replaces gloo.
- The messages of the other ranks are made from those of rank 1, and rank 0 unpickles each. Their sums are
  chosen to add up. Each names a rank manifest, and as many data objects as its real bytes would fill on GCS,
  which has the smallest. Those are sparse files that pruning lists and deletes. They hold only the
  optimizer's steps.
"""

import math
import multiprocessing
import pickle
import secrets
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from xxhash import xxh3_128_hexdigest

import cloudckpt
from benchmarks.operations import Job, Metrics
from cloudckpt._distributed.communicator import Communicator
from cloudckpt._distributed.rendezvous import Rendezvous
from cloudckpt._engine.save_operation import RankReport, UploadResult
from cloudckpt._format import keys, manifest
from cloudckpt._repository.maintenance.garbage_collection import BackgroundPruner
from cloudckpt._repository.transfer import rank_manifests
from cloudckpt._state.save.rank_validation import ShardChecksums
from cloudckpt.stores._retry import RetryingStore

_LAYER_COUNT, _SHARD_COUNT, _TENSOR_PARALLEL, _COLUMNS = 126, 512, 8, 64
_WIDTH, _KEY_WIDTH, _HIDDEN_WIDTH, _VOCABULARY_SIZE = 16384, 1024, 53248, 128256
_OBJECT_SIZE = 64 << 20
_OBJECTS_PER_RANK = sum(math.ceil(copies * 405e9 * 4 / 4096 / _OBJECT_SIZE) for copies in (1, 2))
_OPTIMIZER_STEP = 1000.0


def relaunch_on_many_ranks(job: Job) -> Metrics:
    return measure_relaunch(
        job.address.uri, max(1, round(_LAYER_COUNT * job.scale)), max(2, round(_SHARD_COUNT * job.scale))
    )


def measure_relaunch(directory: str, layers: int, shards: int) -> Metrics:
    """After a first launch has saved, measure the restore, the save and the pruning of a second."""
    context = multiprocessing.get_context("spawn")
    connection, child_connection = context.Pipe()
    process = context.Process(target=_run_second_rank, args=(child_connection, directory, layers, shards))
    process.start()
    child_connection.close()
    try:
        metrics = _run_rank(0, connection, directory, layers, shards)
        metrics["MiB that rank 1 reads"] = connection.recv()["MiB read"]
    finally:
        connection.close()
        process.join()
    metrics["Manifest, MiB"] = max(Path(directory, keys.MANIFEST_PREFIX).iterdir()).stat().st_size / 2**20
    return metrics


def _run_second_rank(pipe: Connection, directory: str, layers: int, shards: int) -> None:
    pipe.send(_run_rank(1, pipe, directory, layers, shards))


def _run_rank(rank: int, pipe: Connection, directory: str, layers: int, shards: int) -> Metrics:
    size = shards * _TENSOR_PARALLEL
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    mesh = init_device_mesh("cpu", (shards, _TENSOR_PARALLEL))
    state, transport = _build_state(mesh, layers), _SimulatedTransport(rank, size, pipe, Path(directory))
    metrics: Metrics = {"Ranks": size}
    with (
        mock.patch.multiple(
            Rendezvous, __init__=lambda *_: None, negotiate_endpoint=mock.Mock(), connect_groups=lambda *_: {}
        ),
        mock.patch.multiple(
            Communicator, gather_object=transport.gather_object, broadcast_object=transport.broadcast_object
        ),
    ):
        saved = _fill_state(state, 1, rank)
        with cloudckpt.Checkpointer(directory, keep_last=1) as checkpointer:
            checkpointer.save(1, state)
        _fill_state(state, 2, rank)
        with cloudckpt.Checkpointer(directory, keep_last=1) as checkpointer:
            with (
                transport.measure_cpu_time(metrics, "Restore, CPU s"),
                transport.count_read_bytes(metrics, "MiB read"),
            ):
                checkpointer.restore(state)
            if not all(map(torch.equal, _get_local_tensors(state), saved)):
                raise SystemExit(f"Rank {rank} restored values that differ from the saved ones.")
            _fill_state(state, 3, rank)
            # Pruning would begin in the background, and be counted partly as the save.
            with (
                mock.patch.object(BackgroundPruner, "request_pruning", autospec=True) as request_pruning,
                transport.measure_cpu_time(metrics, "Save, CPU s"),
            ):
                checkpointer.save(2, state)
            with transport.measure_cpu_time(metrics, "Pruning, CPU s"):
                for call in request_pruning.call_args_list[-1:]:
                    BackgroundPruner.request_pruning(*call.args)
                checkpointer.wait()
            if rank == 0 and [checkpoint.step for checkpoint in cloudckpt.checkpoints(directory)] != [2]:
                raise SystemExit("The first checkpoint was not pruned.")
    dist.destroy_process_group()
    return metrics


def _build_state(mesh: DeviceMesh, layers: int) -> dict[str, Any]:
    def make_module(rows: int, *, is_norm: bool = False) -> nn.Module:
        shape = (rows,) if is_norm else (rows, _COLUMNS)
        local = torch.empty(math.ceil(rows / mesh.size(0)), *(n // _TENSOR_PARALLEL for n in shape[1:]))
        placements = [Shard(0), Replicate() if is_norm else Shard(1)]
        stride = (1,) if is_norm else (_COLUMNS, 1)
        module = nn.Module()
        module.weight = nn.Parameter(
            DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)
        )
        return module

    def make_layer() -> nn.Module:
        attention = {"q_proj": _WIDTH, "k_proj": _KEY_WIDTH, "v_proj": _KEY_WIDTH, "o_proj": _WIDTH}
        mlp = {"gate_proj": _HIDDEN_WIDTH, "up_proj": _HIDDEN_WIDTH, "down_proj": _WIDTH}
        blocks = {"self_attn": attention, "mlp": mlp}
        return nn.ModuleDict(
            {
                block: nn.ModuleDict({name: make_module(n) for name, n in rows.items()})
                for block, rows in blocks.items()
            }
            | {
                name: make_module(_WIDTH, is_norm=True)
                for name in ("input_layernorm", "post_attention_layernorm")
            }
        )

    body = {
        "embed_tokens": make_module(_VOCABULARY_SIZE),
        "layers": nn.ModuleList(make_layer() for _ in range(layers)),
    }
    body["norm"] = make_module(_WIDTH, is_norm=True)
    model = nn.ModuleDict({"model": nn.ModuleDict(body), "lm_head": make_module(_VOCABULARY_SIZE)})
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(_OPTIMIZER_STEP), **moments}
    return {"model": model, "optimizer": optimizer}


def _get_local_tensors(state: dict[str, Any]) -> list[torch.Tensor]:
    moments = state["optimizer"].state
    triples = ((p, moments[p]["exp_avg"], moments[p]["exp_avg_sq"]) for p in state["model"].parameters())
    with torch.no_grad():
        return [tensor.to_local() for triple in triples for tensor in triple]


def _fill_state(state: dict[str, Any], version: int, rank: int) -> list[torch.Tensor]:
    """Return a copy of the local tensors. The two ranks are replicas of each other in the norms."""
    norms, matrices = (torch.Generator().manual_seed(10 * version + n) for n in (2, rank))
    with torch.no_grad():
        return [
            t.uniform_(generator=norms if t.ndim == 1 else matrices).clone()
            for t in _get_local_tensors(state)
        ]


class _SimulatedTransport:
    """Passes messages between the two real ranks, and synthesizes those of the other ranks."""

    def __init__(self, rank: int, size: int, pipe: Connection, directory: Path) -> None:
        self._rank, self._size, self._pipe, self._directory = rank, size, pipe, directory
        self._last_broadcast: Any = None
        self._scalar_count = 0  # the optimizer's step counters
        self._broadcast_bytes = 0
        self._excluded_cpu_seconds = 0.0  # the work of the synthesized ranks

    def broadcast_object(self, value: object) -> Any:
        if self._rank == 0:
            self._pipe.send_bytes(pickle.dumps(value))
            self._last_broadcast = value
            return value
        data = self._pipe.recv_bytes()
        self._broadcast_bytes += len(data)
        return pickle.loads(data)

    def gather_object(self, message: Any) -> list[Any]:
        own = pickle.dumps(message)
        if self._rank:
            self._pipe.send_bytes(own)
            return []
        second, start = self._pipe.recv_bytes(), time.thread_time()
        purpose, value = pickle.loads(second)
        others = [
            pickle.dumps((purpose, other)) for other in self._synthesize_values(purpose, message[1], value)
        ]
        self._excluded_cpu_seconds += time.thread_time() - start
        return [pickle.loads(data) for data in (own, second, *others)]

    def _synthesize_values(self, purpose: str, first: Any, second: Any) -> list[Any]:
        count = self._size - 2
        if purpose == "compare" and isinstance(second, RankReport):
            unsharded = ShardChecksums()
            for name, tensor in self._last_broadcast[1].items():
                if not tensor.shards:
                    shard = manifest.StoredShard((0,) * len(tensor.shape), tensor.shape, [])
                    unsharded.add_shard(name, shard, 1, is_stored=True)
            terms = zip(unsharded.get_checksums(), first.shard_sums, second.shard_sums, strict=True)
            remainder = [total - zero - count * one for total, zero, one in terms]
            self._scalar_count = sum(not tensor.shape for tensor in self._last_broadcast[1].values())
            return [second._replace(shard_sums=remainder), *[second] * (count - 1)]
        if purpose == "commit" and type(second) is tuple:
            uploaded, finite = second
            return [
                (self._synthesize_upload(rank, uploaded.rank_manifest), finite)
                for rank in range(2, self._size)
            ]
        return [second] * count

    def _synthesize_upload(self, rank: int, template: manifest.RankManifestRef) -> UploadResult:
        """Each of the optimizer's steps is replicated, and is uploaded by another rank."""
        sequence_number = keys.parse_sequence_number(template.key, keys.DATA_PREFIX) or 0
        step = struct.pack("<f", _OPTIMIZER_STEP)

        def create_object(size: int, prefix: bytes = b"") -> str:
            key = keys.format_data_key(sequence_number, secrets.token_hex(8))
            with open(self._directory / key, "wb", buffering=0) as file:
                file.write(prefix)
                file.truncate(size)
            return key

        step_key = create_object(_OBJECT_SIZE, step if rank < self._scalar_count else b"")
        objects = dict.fromkeys(
            [step_key, *(create_object(_OBJECT_SIZE) for _ in range(_OBJECTS_PER_RANK - 1))], _OBJECT_SIZE
        )
        groups = template.groups if rank < _TENSOR_PARALLEL else [2**31 + rank // _TENSOR_PARALLEL]
        entry = manifest.RankManifestRef(
            create_object(template.size), template.size, secrets.token_hex(16), objects, groups
        )
        extent = manifest.Extent(xxh3_128_hexdigest(step), 0, len(step))
        shared = manifest.DataObject(step_key, _OBJECT_SIZE, time.time(), [extent])
        return UploadResult([shared] if rank < self._scalar_count else [], entry)

    @contextmanager
    def measure_cpu_time(self, metrics: Metrics, name: str) -> Iterator[None]:
        start = time.process_time() - self._excluded_cpu_seconds
        yield
        metrics[name] = time.process_time() - self._excluded_cpu_seconds - start

    @contextmanager
    def count_read_bytes(self, metrics: Metrics, name: str) -> Iterator[None]:
        """Count the bytes of broadcasts, of rank manifests, and of reads outside data/."""
        before = self._broadcast_bytes
        with (
            mock.patch.object(RetryingStore, "read", autospec=True, side_effect=RetryingStore.read) as read,
            mock.patch.object(
                rank_manifests, "_download_rank_manifest", side_effect=rank_manifests._download_rank_manifest
            ) as read_rank_manifest,
        ):
            yield
        files = [self._directory / call.args[1] for call in read.call_args_list]
        stored = sum(file.stat().st_size for file in files if file.parent.name != "data" and file.exists())
        stored += sum(call.args[1].size for call in read_rank_manifest.call_args_list)
        metrics[name] = (self._broadcast_bytes - before + stored) / 2**20
