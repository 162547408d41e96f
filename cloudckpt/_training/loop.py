"""The training loop: claim, restore, yield the remaining steps or epochs, save."""

import dis
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NoReturn

from cloudckpt._engine.monitoring import LaunchMonitor
from cloudckpt._engine.restore import RestoreResult
from cloudckpt._errors import CheckpointError, ConfigError
from cloudckpt._repository.log.catalog import CheckpointSelector
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._state import gradients
from cloudckpt._state.decode import SelectionSpec
from cloudckpt._training.break_monitor import BreakMonitor, LoopExit
from cloudckpt._training.epochs import EpochBatches, ErrorPropagator
from cloudckpt._training.frames import iter_frames
from cloudckpt._training.loop_state import ExitPoint, LoopStarted, LoopState
from cloudckpt._training.position import LoopPosition, attach_position, read_epoch
from cloudckpt._training.session import RestoreRunner, TrainingSession
from cloudckpt._training.step_controller import StepController

type LoopBody[T] = Callable[[LoopState, ErrorPropagator], Iterator[LoopStarted | T]]
type SessionFactory = Callable[[], AbstractContextManager[TrainingSession]]


@dataclass
class _SharedIteratorState:
    """The state that all copies of a `LoopIterator` share."""

    generator: Generator[Any, None, None]
    is_bounded: bool
    predict_length: Callable[[], int]
    controllers: list[StepController]  # holds the controller while the loop is active
    handle_exit: Callable[[LoopExit, list[type], bool], None]
    iterator_ids: set[int] = field(default_factory=set)  # of those that are alive
    has_started: bool = False
    length: int | None = None

    def report_exit(self, iterator_id: int, loop_exit: LoopExit, target_types: list[type]) -> None:
        self.handle_exit(loop_exit, target_types, self.iterator_ids <= {iterator_id})


class LoopIterator[T](Iterator[T]):
    """Iterates a loop, and detects its end even while a progress bar or a variable refers to it.

    Each `for` statement gets its own copy, which is finalized when that statement ends.
    """

    def __init__(self, shared: _SharedIteratorState, creating_operation: str | None = None) -> None:
        self._shared, self._creating_operation = shared, creating_operation  # only a copy has one
        self._break_monitor: BreakMonitor | None = None
        shared.iterator_ids.add(id(self))

    def __iter__(self) -> "LoopIterator[T]":
        caller = next(islice(iter_frames(), 1, None))
        return LoopIterator(self._shared, dis.opname[caller.f_code.co_code[caller.f_lasti]])

    def __next__(self) -> T:
        shared = self._shared
        if self._break_monitor is None:
            is_direct = self._creating_operation == "GET_ITER"
            self._break_monitor = BreakMonitor(partial(shared.report_exit, id(self)), is_direct)
            if not shared.has_started:
                shared.has_started = True
                shared.length = next(shared.generator).length
        self._break_monitor.has_entered_body = False
        item: T = next(shared.generator)
        return item

    def __len__(self) -> int:
        """Return the number of items for this launch. Before the first one, this only reads the run."""
        shared = self._shared
        if not shared.is_bounded:
            raise TypeError("A loop without an end has no length.")
        if shared.length is None:
            shared.length = shared.predict_length()
        return max(0, shared.length)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._shared.generator.close()

    def __del__(self) -> None:
        self._shared.iterator_ids.discard(id(self))
        if self._creating_operation and self._shared.controllers:
            self._shared.controllers[0].handle_loop_exit()
            if self._break_monitor:
                self._break_monitor.retain_if_fetching()


class LoopRunner:
    """Runs `loop` and `epochs`, and handles the calls that the user makes inside them."""

    def __init__(self, open_session: SessionFactory, restorer: RestoreRunner, monitor: LaunchMonitor) -> None:
        self._open_session, self._restorer, self._monitor = open_session, restorer, monitor
        self._loop_state: LoopState | None = None  # of the active loop
        self._get_position: Callable[[], LoopPosition] = dict  # outside a loop, the last known position
        self._generators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._restored_step: int | None = 0  # of a custom loop. None if it was in mid-accumulation
        self._accumulation_step = -1  # the restored step of a custom loop, if it was in mid-accumulation

    def create_iterator[T](
        self,
        body: LoopBody[T],
        state: MutableMapping[Any, Any],
        start: int,
        strict: bool,
        total: int | None,
        *,
        counts_epochs: bool = False,
    ) -> LoopIterator[T]:
        """`total` is the step, or the epoch if it `counts_epochs`, at which the loop ends."""
        controllers: list[StepController] = []

        def run_loop() -> Generator[LoopStarted | T, None, None]:
            if self._loop_state is not None:
                raise ConfigError(
                    "This Checkpointer is in a loop already. Let that one end, or call close() on what "
                    "loop() or epochs() returned."
                )
            with self._open_session() as session:
                loop_state = self._loop_state = LoopState(session, state, start, strict)
                controllers.append(session.controller)
                try:
                    # An exception ends it at a yield. So does a `break`, after `handle_exit`.
                    yield from body(loop_state, propagate_error)
                except GeneratorExit:
                    loop_state.warn_if_unsaved()
                    raise
                finally:
                    self._loop_state, self._get_position = None, loop_state.create_position_getter()
                    controllers.clear()
                    loop_state.close()

        def propagate_error(error: BaseException) -> NoReturn:
            if running := generator_ref():
                running.throw(error)
            raise error

        def handle_exit(loop_exit: LoopExit, target_types: list[type], is_abandoned: bool) -> None:
            if controllers and self._loop_state:
                reads_data = target_types != ([int, EpochBatches] if counts_epochs else [int])
                try:
                    self._loop_state.save_at_exit(loop_exit, reads_data, is_abandoned)
                except BaseException as error:
                    propagate_error(error)

        def predict_length() -> int:
            def count_remaining(reader: CheckpointReader) -> int:
                return (total or 0) - (read_epoch(reader) if counts_epochs else reader.commit.summary.step)

            try:
                remaining = self._restorer.executor.read_resume_checkpoint(count_remaining, if_stopped=0)
            except CheckpointError as error:  # the first iteration raises it on every rank
                raise TypeError(f"The length of the loop is unknown: {error}") from error
            return (total or 0) - start if remaining is None else remaining

        generator = run_loop()
        generator_ref = weakref.ref(generator)  # weak, since a `break` ends it only by dropping it
        self._generators.add(generator)
        is_bounded = total is not None
        return LoopIterator(
            _SharedIteratorState(generator, is_bounded, predict_length, controllers, handle_exit)
        )

    def close(self) -> None:
        """Close any loop that was exited but is still referenced, such as by a progress bar."""
        for generator in list(self._generators):
            with suppress(ValueError):  # it is running, and has called a signal handler that closes
                generator.close()
        self._get_position = dict  # it refers to the loader, and so to the dataset

    def require_active_loop(self, method: str) -> LoopState:
        if self._loop_state is None:
            raise ConfigError(
                f"{method}() works only inside loop() or epochs(). Elsewhere, pass metrics= or final= to "
                "save()."
            )
        return self._loop_state

    def restore(
        self,
        state: MutableMapping[Any, Any],
        which: CheckpointSelector | None,
        only: SelectionSpec,
        strict: bool,
    ) -> RestoreResult:
        """Run the user's explicit restore. Restoring the loop's whole state also rolls back the loop."""
        restored = self._restorer.restore_state(state, which, only=only, strict=strict)
        if only is not None:
            return restored
        if self._loop_state is None:
            self._get_position = restored.position.copy
            self._restored_step, self._accumulation_step = restored.step, -1
            if "gradients" in restored.position:
                self._restored_step, self._accumulation_step = None, restored.step
                gradients.stamp_restored_gradients(state)
            self._monitor.record_start(restored.summary, restored.step)
        elif restored.summary and self._loop_state.is_training_state(state):
            self._loop_state.roll_back(restored)
            self._monitor.resumed_summary = restored.summary
        return restored

    def reject_repeated_batch(self, state: Mapping[Any, Any], step: int) -> None:
        """Detect a custom loop that has rounded the restored step down to the start of its accumulation."""
        if step <= self._accumulation_step and gradients.has_added_to_restored_gradients(state):
            raise ConfigError(
                f"The restored gradients include the batches up to step {self._accumulation_step}, and the "
                f"loop has added a batch to them in step {step}. To repeat the accumulation, call "
                "zero_grad() after restore(). Otherwise, pass the number of finished batches as the step."
            )

    def get_state_to_save(self, state: Mapping[Any, Any], step: int) -> Mapping[Any, Any]:
        """Add the loop's position to the `state` of an explicit save, so that a loop can resume from it."""
        self.reject_repeated_batch(state, step)
        get_position = self._loop_state.create_position_getter() if self._loop_state else self._get_position
        position = get_position()
        start = None if self._loop_state or position else self._restored_step
        gradients.record_explicit_save(state, None if start is None else step - start)
        return attach_position(state, position)


def iterate_steps(total: int | None, loop_state: LoopState, _: object) -> Iterator[LoopStarted | int]:
    loop_state.get_exit_point = lambda has_trained: ExitPoint(
        loop_state.step + has_trained, None, is_last=loop_state.step + has_trained == total
    )
    is_finished = loop_state.restored.stopped or (total is not None and loop_state.step >= total)
    loop_state.start_training(finished=is_finished, is_at_end=loop_state.step == total)
    yield LoopStarted(0 if is_finished else (total or 0) - loop_state.step)
    while not is_finished:
        yield loop_state.step
        if not loop_state.is_rolled_back:
            loop_state.step += 1
        decision = loop_state.decide_action(last=total is not None and loop_state.step >= total)
        loop_state.apply_decision(decision)
        is_finished = decision.final


class Preemption:
    """Handles preemption in a custom loop. It is valid inside `with Checkpointer.preemption()`."""

    def __init__(self, controller: StepController, loop_runner: LoopRunner) -> None:
        self._controller, self._loop_runner = controller, loop_runner

    @property
    def requested(self) -> bool:
        """Whether this process has received a preemption signal or request. Other ranks may not have."""
        return self._controller.has_preemption_signal

    def check(self, step: int, state: Mapping[Any, Any]) -> None:
        """Save and exit if any rank is preempted. Call on every rank after each step.

        This also starts the save that `request_save` has requested, and applies `time_limit`.

        Args:
            step: The number of finished steps.
            state: The state to save.

        Raises:
            Preempted: The job was preempted. `state` is saved and the backup is flushed.
            CheckpointError: A save failed.
        """
        self._loop_runner.reject_repeated_batch(state, step)
        decision = self._controller.decide_action(step, {})
        if decision.save and not self._controller.defer_for_accumulation(state):
            self._controller.apply_decision(
                decision, lambda: self._loop_runner.get_state_to_save(state, decision.step)
            )
