"""The interface between `cloudckpt check` and the job that it launches.

The command passes a `CheckPlan` in the environment. Each process of the job appends `TraceEvent`s to a file.
"""

import os
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct
from xxhash import xxh3_128_hexdigest

PLAN_VARIABLE = "CLOUDCKPT_CHECK"


class CheckPlan(Struct, frozen=True):
    """The instructions for one launch of a check."""

    directory: str  # the check's temporary directory
    command_pid: int  # of `cloudckpt check`
    is_control: bool = False  # whether it uses the runs of the uninterrupted launches
    record_count: int | None = None  # the launch ends after this many records; None lets the job choose
    preempts: bool = False  # whether it ends with a preemption
    resumed_step: int | None = None  # the step of the previous launch's preemption
    is_manual: bool | None = None  # whether to record explicit saves or the steps of a loop, once known
    source_uris: tuple[str, ...] = ()  # runs that the job only restores from

    @property
    def runs_directory(self) -> Path:
        return Path(self.directory, "control" if self.is_control else "interrupted")

    @property
    def launch_directory(self) -> Path:
        """It holds the traces and the redirected outputs, and is empty when a launch starts."""
        return Path(self.directory, "launch")


class ObservedValue(Struct, array_like=True, frozen=True):
    """The hash of one value after a step."""

    # "optimizer" is an optimizer that took a step, with its parameters, whether or not a variable names it.
    source: Literal["state", "generator", "variable", "optimizer"]
    path: tuple[str, ...]
    text: str  # never the contents or the hash of a string, which may be a secret
    digest: str
    kind: Literal["number", "tensor", "generator", "other"] = "other"
    element_count: int = 0  # of a variable's tensors


class StepRecord(Struct, tag=True):
    """The values of one rank after a step of a loop, or at an explicit save."""

    step: int
    rank: int
    rank_count: int
    is_manual: bool
    starts_epoch: bool  # whether the epoch differs from that of the launch's previous record
    values: list[ObservedValue]
    rebound_names: list[str]  # variables that have the name of a key of the state, and another value
    script_lines: list[tuple[str, int]]  # the file and the current line of each of the script's frames


class RestoreRecord(Struct, tag=True):
    """A Checkpointer's restore."""

    uri: str
    step: int | None  # None if there was nothing to resume
    variable_names: list[str]  # the script's variables that existed at that time


class StopRecord(Struct, tag=True):
    """The process has done what its plan requires, and waits to be killed."""


type TraceEvent = StepRecord | RestoreRecord | StopRecord


def get_check_plan() -> CheckPlan | None:
    """Return None unless this process was launched by `cloudckpt check`."""
    text = os.environ.get(PLAN_VARIABLE)
    return msgspec.json.decode(text, type=CheckPlan) if text else None


def hash_text(text: str) -> str:
    return xxh3_128_hexdigest(text.encode(errors="backslashreplace"))


def redirect_output(directory: Path) -> Path:
    """Return the directory to which cloudckpt writes the files of `directory`. Only a check changes it."""
    plan = get_check_plan()
    if plan is None or directory.is_relative_to(plan.directory):
        return directory
    return plan.launch_directory / hash_text(os.path.abspath(directory))
