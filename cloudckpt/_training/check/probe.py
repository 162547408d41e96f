"""Record the values after each step, and end the launch where the check's plan says.

Under a check, `Launch` uses the subclasses here. So a job outside a check runs no extra code in a step.
"""

import multiprocessing.util
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from cloudckpt._config.check import (
    CheckPlan,
    ObservedValue,
    RestoreRecord,
    StepRecord,
    StopRecord,
    TraceEvent,
    get_check_plan,
)
from cloudckpt._device.torch_compat import add_save_pre_hook
from cloudckpt._distributed.communicator import get_rank
from cloudckpt._engine.restore import RestoreExecutor, RestoreResult
from cloudckpt._engine.save import SaveExecutor, StateFactory
from cloudckpt._errors import Preempted
from cloudckpt._format.records import Checkpoint, Summary
from cloudckpt._state.encode import capture_state
from cloudckpt._state.gradients import list_stepped_optimizers
from cloudckpt._training.check.fingerprint import (
    VariableHasher,
    get_script_frames,
    get_script_variables,
    hash_state,
)
from cloudckpt._training.check.originals import install_write_hooks
from cloudckpt._training.frames import iter_frames
from cloudckpt._training.policy import StepDecision
from cloudckpt._training.preemption.main_thread import call_on_main_thread
from cloudckpt._training.step_controller import StepController

# Unless the plan has a `record_count`, a launch records this many steps, or this many explicit saves.
_DEFAULT_STEP_COUNT, _DEFAULT_SAVE_COUNT = 8, 3
# It then continues beyond the first epoch boundary, if that is within these limits.
_MAX_STEP_COUNT, _MAX_TRAINING_SECONDS = 500, 20
_STEPS_AFTER_BOUNDARY = 2


class CheckProbe:
    """Writes the trace of one process.

    It records one Checkpointer: the first whose loop ends a step or, without a loop, the first that saves.
    """

    def __init__(self, plan: CheckPlan) -> None:
        self.plan = plan
        self._record_time = time.perf_counter_ns()
        self._is_manual = plan.is_manual
        self._select_run(None)
        tempfile.tempdir = str(Path(plan.directory, "tmp"))  # a killed process cannot delete its own files
        multiprocessing.util.get_temp_dir()  # workers inherit this one, if it exists before they start
        # If the interpreter skipped the check's `sitecustomize`, the script may have imported `torch.save`.
        add_save_pre_hook(install_write_hooks(plan.directory))

    def _select_run(self, uri: str | None) -> None:
        self._uri, self._last_step = uri, self.plan.resumed_step
        self._record_count = self._boundary_count = 0
        self._epochs: list[str] = []
        self._started_at = time.monotonic()

    def select_if_first(self, uri: str, *, is_manual: bool) -> bool:
        """Return whether to record this step or save of the run at `uri`. A loop takes over from saves."""
        if self.plan.is_manual is None and (self._is_manual is None or (self._is_manual and not is_manual)):
            self._is_manual, self._uri = is_manual, None
        if self._uri is None and is_manual == self._is_manual:
            self._select_run(uri)
        return (uri, is_manual) == (self._uri, self._is_manual)

    def is_preemption_due(self, step: int) -> bool:
        """Whether the record of `step` will be the last of a launch that ends with a preemption."""
        is_last = step != self._last_step and self._record_count + 1 == self.plan.record_count
        return self.plan.preempts and is_last

    def record_restore(self, uri: str, summary: Summary | None) -> None:
        self._write_event(RestoreRecord(uri, summary.step if summary else None, list(get_script_variables())))

    def record_step(
        self, step: int, values: list[ObservedValue], hasher: VariableHasher | None, rank_count: int
    ) -> bool:
        """Write the state's `values` and the variables. Return whether the launch has enough records."""
        if step == self._last_step:
            return False
        optimizers, self._record_time = list_stepped_optimizers(self._record_time), time.perf_counter_ns()
        epochs = _find_epochs(values)
        starts_epoch = bool(self._record_count) and epochs != self._epochs
        self._last_step, self._epochs, self._record_count = step, epochs, self._record_count + 1
        if starts_epoch and not self._boundary_count:
            self._boundary_count = self._record_count
        values += hasher.hash_variables(optimizers) if hasher else []
        rebound_names, is_manual = hasher.find_rebound_names() if hasher else [], bool(self._is_manual)
        lines = [(os.path.abspath(frame.f_code.co_filename), frame.f_lineno) for frame in get_script_frames()]
        self._write_event(
            StepRecord(step, get_rank(), rank_count, is_manual, starts_epoch, values, rebound_names, lines)
        )
        return self._has_enough_records()

    def _has_enough_records(self) -> bool:
        count = self._record_count
        if self.plan.record_count or self._is_manual:
            return count >= (self.plan.record_count or _DEFAULT_SAVE_COUNT)
        if count < _DEFAULT_STEP_COUNT or not self._epochs:
            return count >= _DEFAULT_STEP_COUNT
        if self._boundary_count:
            return count >= self._boundary_count + _STEPS_AFTER_BOUNDARY
        return count >= _MAX_STEP_COUNT or time.monotonic() - self._started_at > _MAX_TRAINING_SECONDS

    def wait_until_killed(self) -> NoReturn:
        """Block, since any exit would run the script's `finally` blocks, and make a launcher restart it."""
        self._write_event(StopRecord())
        with suppress(OSError):
            while self.plan.launch_directory.exists():
                os.kill(self.plan.command_pid, 0)
                time.sleep(0.2)
        os._exit(1)  # `cloudckpt check` was killed itself

    def _write_event(self, event: TraceEvent) -> None:
        with (self.plan.launch_directory / f"{os.getpid()}.trace").open("ab") as file:
            file.write(msgspec.json.encode(event) + b"\n")


def _find_epochs(values: list[ObservedValue]) -> list[str]:
    """Loaders' positions and Lightning store an `epoch`. Other loops, like Transformers', have a variable."""
    if stored := [value.text for value in values if value.path[-1:] == ("epoch",) and value.text.isdigit()]:
        return stored
    variables = (frame.f_locals.get("epoch") for frame in iter_frames())
    return [str(epoch) for epoch in variables if type(epoch) is int][-1:]


@cache
def _get_probe() -> CheckProbe:
    plan = get_check_plan()
    assert plan is not None
    return CheckProbe(plan)


def select_launch_classes() -> tuple[type[SaveExecutor], type[RestoreExecutor], type[StepController]]:
    """Return the classes of a launch's collaborators. Under a check, this also starts the probe."""
    if get_check_plan() is None:
        return SaveExecutor, RestoreExecutor, StepController
    _get_probe()
    return CheckedSaver, CheckedRestorer, CheckedController


class CheckedRestorer(RestoreExecutor):
    """Records each restore."""

    def restore(self, *arguments: Any, **options: Any) -> RestoreResult:
        result = RestoreResult()
        try:
            result = super().restore(*arguments, **options)
        finally:
            _get_probe().record_restore(self._run.uri, result.summary)
        return result


class CheckedSaver(SaveExecutor):
    """Records the explicit saves of a script that has no loop of cloudckpt's.

    Such a script has no preemption handling, so its launch ends right after a commit.
    """

    def record_state(self, step: int, make_state: StateFactory) -> bool:
        """Hash the state without storing it. Return whether the launch has enough records."""
        self.finish()  # the ranks' save threads may use the process group, as a `state_dict` may
        state = make_state()
        captured = self._capture_state(state)
        values = hash_state(captured, self._run.tuning.concurrency)
        hasher = VariableHasher(state, captured)
        return _get_probe().record_step(step, values, hasher, self._ranks.communicator.size)

    def save_state(self, summary: Summary, make_state: StateFactory, **options: Any) -> "Future[Checkpoint]":
        with self._record_save(summary, partial(self.record_state, summary.step, make_state)):
            return super().save_state(summary, make_state, **options)

    def save_partitioned(self, summary: Summary, capture_nodes: Any, merge_nodes: Any) -> Checkpoint:
        def record_partition() -> bool:
            # `dcp.async_save` calls this on a thread while training goes on, so only its copy is stable.
            is_blocking = threading.current_thread() is threading.main_thread()
            captured = capture_state({}, with_rng=is_blocking)
            captured.tree = merge_nodes([capture_nodes(captured)])
            values = hash_state(captured, self._run.tuning.concurrency)
            hasher = VariableHasher({}, captured) if is_blocking else None
            return _get_probe().record_step(summary.step, values, hasher, self._ranks.communicator.size)

        with self._record_save(summary, record_partition):
            return super().save_partitioned(summary, capture_nodes, merge_nodes)

    @contextmanager
    def _record_save(self, summary: Summary, record: Callable[[], bool]) -> Iterator[None]:
        probe = _get_probe()
        is_last = probe.select_if_first(self._run.uri, is_manual=True) and (record() or summary.final)
        if is_last and not probe.plan.preempts:
            probe.wait_until_killed()  # each rank decides for itself, so no collective may follow
        yield
        if is_last:
            self.finish()
            probe.wait_until_killed()


class CheckedController(StepController):
    """Asks for a save after every step, so that each loop presents its state at a point where it can resume.

    That state is only hashed, unless the job's own settings or the planned preemption require the save.
    """

    _is_recorded = _must_save = False

    def decide_action(
        self, step: int, metrics: Mapping[str, Any], *, due: bool = False, **options: Any
    ) -> StepDecision:
        probe = _get_probe()
        self._is_recorded = probe.select_if_first(self._run.uri, is_manual=False)
        if not self._is_recorded:
            return super().decide_action(step, metrics, due=due, **options)
        if probe.is_preemption_due(step):
            if signal.SIGTERM in self._preemption.signals:
                signal.raise_signal(signal.SIGTERM)
                call_on_main_thread(lambda: None)  # wakes that thread, which runs the handler
            else:
                self._preemption.request_preemption()
            super().decide_action(step, metrics, **options)  # several ranks act on a signal one call later
        decision = super().decide_action(step, metrics, **options)  # a framework finds every step `due` now
        self._must_save = decision.save
        return decision._replace(save=True)

    def apply_decision(self, decision: StepDecision, make_state: StateFactory, **options: Any) -> None:
        if not (self._is_recorded and decision.save):
            super().apply_decision(decision, make_state, **options)
            return
        assert isinstance(self._saver, CheckedSaver)
        probe, make_state = _get_probe(), cache(make_state)
        self._deferred_step_count = 0
        self.wait_for_save()
        if self._saver.record_state(decision.step, make_state) or decision.final:
            if probe.plan.preempts:
                with suppress(Preempted):
                    super().apply_decision(decision._replace(save=self._must_save), make_state, **options)
            probe.wait_until_killed()
        if self._must_save or decision.best:
            super().apply_decision(decision, make_state, **options)

    def agree_on_exit(self) -> bool:
        """End the launch at a `break` out of the loop, so that the code after the loop does not run."""
        if self._is_recorded:
            _get_probe().wait_until_killed()
        return super().agree_on_exit()
