"""The benchmark's rows, each with a backend, a state, operations and peers to compare with.

To add a row, write its operations in a module of their own and add an entry to `ROWS`. An operation
takes an `operations.Job`, runs in a new process, and returns a dict of numbers. It becomes one table,
headed by the function's name, in which each key is a column's title, such as `{"MiB staged": 1424}`.
`operations.measure_resources` gives seconds, CPU time and memory. `job.scale` is below 1 in a quick run.

A table has a line for "cloudckpt" and one for each of the row's `peers`. An operation finds that name in
`job.implementation`. It needs an entry in `IMPLEMENTATIONS` only for `job.open_implementation`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from benchmarks import backends, many_ranks, operations, overlap, plain_values, relaunch, staging


@dataclass(frozen=True)
class Row:
    title: str
    backend: Callable[[], AbstractContextManager[backends.Backend]]
    state: str
    operations: tuple[Callable[[operations.Job], operations.Metrics], ...]
    peers: tuple[str, ...] = ()
    note: str = ""  # an explanation, printed above the tables
    check_version: int | None = None  # the version to restore and verify, if no restore is measured
    runs_once: bool = False
    runs_by_default: bool = True


_SAVE_RESTORE = (operations.save, operations.restore)
_CONNECTORS = ("torch+connector", "dcp+connector")
_S3_PEERS = ("bare-sockets", *_CONNECTORS, "torch+boto3", "torch+s3fs")
_LOCAL_PEERS = ("torch", "torch-mmap", "safetensors", "dcp", "torchsnapshot", "orbax")

ROWS = {
    "relay": Row(
        "GPT-2 small with AdamW, S3",
        backends.start_relayed_minio,
        "gpt2",
        _SAVE_RESTORE,
        _S3_PEERS,
        note="`bare-sockets` stores no checkpoint. It is the ceiling, which shows what this server can take.",
    ),
    "sink": Row(
        "GPT-2 small with AdamW, the client alone",
        backends.start_sink,
        "gpt2",
        (operations.save,),
        _S3_PEERS,
        note="It checks no checksum and copies nothing, so these figures show what each client costs.",
    ),
    "steady": Row(
        "GPT-2 small with AdamW, a save after the first",
        backends.start_relayed_minio,
        "gpt2",
        (operations.second_save,),
        _CONNECTORS,
        check_version=2,
        runs_by_default=False,
    ),
    "stall": Row(
        "A warm background save, and training during its upload",
        backends.start_relayed_minio,
        "gpt2",
        (overlap.save_async,),
        (overlap.NAME, "plain-copy", "dcp-async", "dcp-async-cached"),
        note="This is a job's second save, so the memory for cloudckpt's snapshot exists already. The "
        "seconds are the stall. The training step is that of one small transformer layer, on one thread.",
        check_version=2,
    ),
    "lora": Row(
        "Frozen GPT-2 small with rank-8 LoRA, a save after the first",
        backends.start_relayed_minio,
        "lora",
        (operations.second_save,),
        _CONNECTORS,
        check_version=2,
    ),
    "small": Row(
        "50,000 tensors of 4 KiB", backends.start_relayed_minio, "small", _SAVE_RESTORE, _CONNECTORS[:1]
    ),
    "small-joined": Row(
        "The bytes of the small tensors as one tensor",
        backends.start_relayed_minio,
        "small-joined",
        _SAVE_RESTORE,
        runs_once=True,
    ),
    "values": Row(
        "1,000,000 plain numbers",
        backends.create_tmpfs_directory,
        "tiny",
        (plain_values.save_values, plain_values.restore_values),
        note="Each column is one container that holds that many numbers, in all.",
    ),
    "local": Row(
        "A folder with fsync, page cache warm", backends.create_directory, "gpt2", _SAVE_RESTORE, _LOCAL_PEERS
    ),
    "local-cold": Row(
        "A folder with fsync, page cache dropped",
        backends.create_directory,
        "gpt2",
        (operations.save, operations.cold_restore),
        _LOCAL_PEERS,
        runs_by_default=False,
    ),
    "gcs": Row(
        "GPT-2 small with AdamW, GCS",
        backends.start_gcs_server,
        "gpt2",
        (operations.save,),
        ("torch+blob.open",),
        check_version=1,
    ),
    "staging": Row(
        "A blocking save of GPT-2 small with AdamW from a device",
        backends.start_relayed_minio,
        "gpt2",
        (
            staging.save_with_free_memory,
            staging.save_after_a_background_save,
            staging.save_with_no_free_memory,
        ),
        note="A crossing is a copy from the device to the host. Without a GPU, transposed matrices stand in "
        "for its tensors, so the times include transposing and say nothing about a GPU.",
        runs_once=True,
    ),
    "ranks": Row(
        "The metadata of 405B with Adam on 4,096 ranks",
        backends.create_tmpfs_directory,
        "tiny",
        (many_ranks.relaunch_on_many_ranks,),
        note="Ranks 0 and 1 are real, with tensors of few columns, and the others are synthesized as "
        "benchmarks/many_ranks.py describes. Times are CPU seconds of rank 0, and reads include broadcasts.",
        runs_once=True,
    ),
    "x10": Row(
        "Ten times the size",
        backends.create_directory,
        "gpt2-x10",
        (operations.save, operations.cold_restore),
        note="The state has ten times as many tensors.",
        runs_once=True,
    ),
    "latest": Row(
        "Finding the latest with keep_last=3",
        backends.create_tmpfs_directory,
        "tiny",
        (operations.find_latest,),
        note="The reads and listings of a restore are counted as a bucket would bill them.",
        runs_once=True,
    ),
    "relaunch": Row(
        "Store calls of a job that keeps 10,000 checkpoints",
        backends.create_tmpfs_directory,
        "tiny",
        (relaunch.relaunch,),
        ("keep_every", "backup"),
        note=relaunch.NOTE,
        runs_once=True,
    ),
    "loop": Row(
        "A step of loop with no save", backends.create_tmpfs_directory, "tiny", (operations.idle_loop,)
    ),
}
