"""Run one launch of the user's command, read its trace, and kill its processes."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil

from cloudckpt._config.check import PLAN_VARIABLE, CheckPlan, RestoreRecord, StepRecord, TraceEvent
from cloudckpt._errors import ConfigError

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 3
_OUTPUT_BYTES, _OUTPUT_LINES = 64 << 10, 40
# These helpers delete their job's shared memory once the job is dead, and then exit.
_CLEANUP_PROGRAMS = ("multiprocessing.resource_tracker", "torch_shm_manager")
# These start a command elsewhere, or without the environment that redirects its writes.
_ISOLATING_PROGRAMS = frozenset(
    {"docker", "docker-compose", "podman", "nerdctl", "kubectl", "ssh", "sudo", "su", "doas", "runuser"}
    | {"systemd-run", "tmux", "screen", "sbatch", "qsub", "bsub", "condor_submit", "sky", "modal"}
    | {"oarsub", "pjsub", "runai", "dstack"}
)
_decode_event = msgspec.json.Decoder(TraceEvent).decode


@dataclass
class _ProcessTrace:
    """The events that have been read from one process's file."""

    offset: int = 0
    records: list[StepRecord] = field(default_factory=list)
    has_stopped: bool = False


@dataclass
class LaunchTrace:
    """What the processes of one launch have recorded."""

    restores: list[RestoreRecord] = field(default_factory=list)
    exit_status: int | None = None  # None if the launch reached the end of its plan
    output: list[str] = field(default_factory=list)  # the last lines of stdout and stderr
    _processes: dict[Path, _ProcessTrace] = field(default_factory=dict)

    def read_new_events(self, directory: Path) -> None:
        for path in directory.glob("*.trace"):
            process = self._processes.setdefault(path, _ProcessTrace())
            with path.open("rb") as file:
                file.seek(process.offset)
                *lines, _ = file.read().split(b"\n")  # the last one is still being written
            for line in lines:
                process.offset += len(line) + 1
                match event := _decode_event(line):
                    case StepRecord() if process.records and process.records[0].is_manual != event.is_manual:
                        process.records = [event]
                    case StepRecord():
                        process.records.append(event)
                    case RestoreRecord():
                        self.restores.append(event)
                    case _:
                        process.has_stopped = True

    def _get_ranks(self) -> list[_ProcessTrace]:
        ranks = [process for process in self._processes.values() if process.records]
        return sorted(ranks, key=lambda process: process.records[0].rank)

    @property
    def steps(self) -> list[tuple[StepRecord, ...]]:
        """For each step that all ranks have recorded, their records."""
        return list(zip(*(process.records for process in self._get_ranks()), strict=False))

    @property
    def has_restarted(self) -> bool:
        """Whether several processes have trained as the same rank."""
        ranks = [process.records[0].rank for process in self._get_ranks()]
        return len(set(ranks)) < len(ranks)

    def is_complete(self, plan: CheckPlan) -> bool:
        ranks = self._get_ranks()
        if not ranks:  # a relaunch may end without a new step
            return any(process.has_stopped for process in self._processes.values())
        stopped = [len(process.records) for process in ranks if process.has_stopped]
        if not stopped or len(ranks) < ranks[0].records[0].rank_count:
            return False
        # Each rank has its own clock, so one may stop while the others wait for it in their next step.
        return len(stopped) == len(ranks) if plan.preempts else len(self.steps) >= min(stopped)


def run_launch(command: Sequence[str], plan: CheckPlan, on_step: Callable[[int], None]) -> LaunchTrace:
    """Run `command` until it has completed `plan` or exits. No process of it is left, even after an error."""
    shutil.rmtree(plan.launch_directory, ignore_errors=True)
    plan.launch_directory.mkdir()
    trace, log_path = LaunchTrace(), plan.launch_directory / "output.log"
    refusal_path = plan.launch_directory / "refusal"
    program = os.path.basename(command[0])
    if program in _ISOLATING_PROGRAMS:
        raise _make_isolation_error(program)
    if program == "env" and re.match(r"-$|-i|--ignore-env", "".join(command[1:2])):
        raise _make_isolation_error("env -i")
    with _start_job(command, plan, log_path, _shadow_isolating_programs(refusal_path)) as job:
        while trace.exit_status is None and not trace.has_restarted:
            time.sleep(_POLL_SECONDS)
            job.find_descendants()
            job.require_plan()
            exit_status = job.root.poll()
            trace.read_new_events(plan.launch_directory)
            if steps := trace.steps:
                on_step(steps[-1][0].step)
            if trace.is_complete(plan):
                break
            trace.exit_status = exit_status
    if refusal_path.exists() and not trace.steps:
        raise _make_isolation_error(refusal_path.read_text().strip())
    with log_path.open("rb") as log:
        log.seek(max(0, log_path.stat().st_size - _OUTPUT_BYTES))
        trace.output = log.read().decode(errors="replace").splitlines()[-_OUTPUT_LINES:]
    return trace


def _shadow_isolating_programs(refusal_path: Path) -> Path:
    """Return a directory for the start of PATH, so that a wrapper script cannot run these programs either."""
    directory = refusal_path.with_name("bin")
    directory.mkdir()
    for name in filter(shutil.which, _ISOLATING_PROGRAMS):
        (directory / name).write_text(f"#!/bin/sh\necho {name} >{shlex.quote(str(refusal_path))}\nexit 126\n")
        (directory / name).chmod(0o700)
    return directory


def _make_isolation_error(program: str) -> ConfigError:
    return ConfigError(
        f"The command starts `{program}`, where the job would lack {PLAN_VARIABLE} and train in its real "
        "run. Run the check inside that environment, directly around the training command, as in "
        "`docker run IMAGE cloudckpt check -- python train.py`."
    )


class _Job:
    """A command's processes. A process group cannot hold them, as torchrun gives each rank a session."""

    def __init__(self, root: "subprocess.Popen[bytes]") -> None:
        self.root = root
        self._processes = [psutil.Process(root.pid)]  # parents first. psutil detects a reused process id
        self._without_plan: set[psutil.Process] = set()

    def find_descendants(self) -> None:
        """Call this regularly, since a process that outlives its parent is no longer a descendant."""
        with suppress(psutil.Error):
            found = self._processes[0].children(recursive=True)
            self._processes += [process for process in found if process not in self._processes]

    def require_plan(self) -> None:
        """Raise for a Python process without the plan. That takes two polls, and importing torch far longer.

        One poll is no proof, since a process has no environment during its `exec` and its exit.
        """
        previous, self._without_plan = self._without_plan, set()
        for process in self._processes:
            with suppress(psutil.Error):
                program = os.path.basename("".join(process.cmdline()[:1]))
                if program.startswith("python") and PLAN_VARIABLE not in process.environ():
                    if process in previous:
                        raise _make_isolation_error(program)
                    self._without_plan.add(process)

    def kill(self) -> None:
        """Suspend all processes first, so that none restarts a child or handles the loss of a peer."""
        visited_count, workers = 0, []
        while visited_count < len(self._processes):
            for process in self._processes[visited_count:]:
                with suppress(psutil.Error):
                    if not any(name in " ".join(process.cmdline()) for name in _CLEANUP_PROGRAMS):
                        process.suspend()
                        workers.append(process)
            visited_count = len(self._processes)
            self.find_descendants()
        for processes in (workers, self._processes):
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            deadline = time.monotonic() + _EXIT_SECONDS
            while any(map(_is_alive, self._processes)) and time.monotonic() < deadline:
                time.sleep(0.01)
        with suppress(OSError):
            os.killpg(self.root.pid, signal.SIGKILL)  # those that were orphaned between two polls
        self.root.wait()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def _start_job(
    command: Sequence[str], plan: CheckPlan, log_path: Path, bin_directory: Path
) -> Iterator[_Job]:
    environment = {**os.environ, PLAN_VARIABLE: msgspec.json.encode(plan).decode(), "PYTHONUNBUFFERED": "1"}
    environment["PATH"] = os.pathsep.join([str(bin_directory), *os.get_exec_path()])
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [plan.directory, os.getenv("PYTHONPATH")]))
    environment.setdefault("PET_LOG_DIR", str(plan.launch_directory))  # torchrun never deletes its logs
    job = None
    try:
        with defer_interrupts(), log_path.open("wb") as log:
            try:
                root = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C must not reach the script, which might export its model
                )
            except OSError as error:
                raise ConfigError(
                    f"Cannot run {command[0]!r}: {error.strerror}. Give the command as you would type it, "
                    "such as `cloudckpt check -- python train.py`."
                ) from None
            job = _Job(root)
        yield job
    finally:
        if job:
            with defer_interrupts():
                job.kill()


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt only after the block. Unlike a signal mask, no child inherits this."""
    received: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM
    previous = [signal.signal(number, lambda number, _: received.append(number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt
