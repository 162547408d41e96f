"""A loop over epochs, with an inner loop over batches."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn

from cloudckpt._errors import ConfigError, MismatchError
from cloudckpt._training.data.batches import Batches, LoaderProxy, create_cursor
from cloudckpt._training.data.reader import END_OF_EPOCH, get_known_length
from cloudckpt._training.loop_state import ExitPoint, LoopStarted, LoopState
from cloudckpt._training.policy import StepDecision

_log = logging.getLogger("cloudckpt")

type ErrorPropagator = Callable[[BaseException], NoReturn]


class EpochBatches[T](LoaderProxy):
    """The remaining batches of one epoch. It has the loader's length and attributes.

    `start` is the index of its first batch in the epoch, which is 0 unless the epoch was resumed.
    """

    def __init__(self, loader: Any, start: int, read_batches: Callable[[], Iterator[T]]) -> None:
        self.start = start
        self.is_consumed = False  # exhausted, or the loop has advanced to another epoch
        self._loader, self._read_batches = loader, read_batches  # from here on, new attributes go to `loader`

    def __iter__(self) -> Iterator[T]:
        if self.is_consumed:
            raise ConfigError(
                "The batches of an epoch can be read once, before the next epoch is taken. For another pass, "
                "use the loader."
            )
        return self._iterate_batches()

    def _iterate_batches(self) -> Iterator[T]:
        yield from self._read_batches()
        self.is_consumed = True


class EpochLoop:
    """Runs `Checkpointer.epochs`.

    A step ends when the caller asks for the batch after it. The last step of an epoch ends only when the
    caller asks for the next epoch, so its save includes the code after the inner loop.
    """

    def __init__(self, loader: Iterable[Any], epoch_count: int | None, accumulate: int) -> None:
        if isinstance(loader, Batches):
            raise ConfigError(
                "epochs() keeps the position in the loader itself. Pass the loader without Batches, and "
                "leave it out of the state."
            )
        self._loader, self._epoch_count, self._batches_per_step = loader, epoch_count, accumulate
        self._cursor = create_cursor(loader)
        self._loop_state: LoopState | None = None
        self._active_epoch: int | None = None  # the epoch whose batches may still be read
        self._is_in_step = False  # whether batches were yielded since the last step was counted
        self._has_partial_accumulation = False  # whether the last epoch ended inside an accumulation
        self._is_after_inner_loop = False
        self._undo_prologue: Callable[[], None] | None = None
        self._must_undo_epilogue = False

    def run(
        self, loop_state: LoopState, propagate_error: ErrorPropagator
    ) -> Iterator[LoopStarted | tuple[int, EpochBatches[Any]]]:
        """`propagate_error` throws an error of the inner loop into the outer one, so that both end."""
        cursor = self._cursor
        self._load_position(loop_state)
        self._loop_state = loop_state
        loop_state.get_epoch_position, loop_state.on_rollback = self._get_position, self._roll_back
        loop_state.get_exit_point = partial(self._get_exit_point, loop_state)
        try:
            is_finished = loop_state.restored.stopped or self._is_done()
            is_at_end = cursor.epoch == self._epoch_count and not cursor.index
            loop_state.start_training(finished=is_finished, is_at_end=is_at_end)
            yield LoopStarted(0 if is_finished else (self._epoch_count or 0) - cursor.epoch)
            while not is_finished:
                self._active_epoch, self._is_after_inner_loop = cursor.epoch, False
                # In a resumed epoch, the code before the inner loop has run once already.
                self._undo_prologue = loop_state.create_undo_callback() if cursor.index else None
                batches = EpochBatches(
                    self._loader, cursor.index, partial(self._read_batches, cursor.epoch, propagate_error)
                )
                yield cursor.epoch, batches
                batches.is_consumed = True

                if self._must_undo_epilogue:
                    loop_state.revert_state()
                elif not loop_state.is_rolled_back:
                    self._end_epoch(loop_state)
                self._active_epoch, self._must_undo_epilogue = None, False
                decision = loop_state.decide_action(last=self._is_done())
                loop_state.apply_decision(decision)
                is_finished = decision.final
        finally:
            self._loop_state = self._undo_prologue = None
            cursor.stop_workers()  # the caller's `batches` would keep them running

    def _is_done(self) -> bool:
        return self._epoch_count is not None and self._cursor.epoch >= self._epoch_count

    def _get_position(self) -> dict[str, Any]:
        return {
            "batches": self._cursor.state_dict(),
            "length": get_known_length(self._loader),
            "has_leftover": self._has_partial_accumulation,
        }

    def _load_position(self, loop_state: LoopState) -> None:
        summary, position = loop_state.restored.summary, loop_state.restored.position
        if "batches" in position:
            self._cursor.load_state_dict(position["batches"], strict=loop_state.strict)
            self._has_partial_accumulation = position["has_leftover"]
            length = get_known_length(self._loader)
            if 0 < length <= self._cursor.index and length != position["length"]:
                self._cursor.seek(length - 1)  # the epoch has become shorter, and must not be empty
        elif summary:
            uri = loop_state.session.uri
            problem = f"Checkpoint {summary} was not saved by epochs(), so {uri} has no epoch for it"
            if loop_state.strict:
                raise MismatchError(f"{problem}. Pass strict=False to go on as epoch {self._cursor.epoch}.")
            _log.warning("%s. It goes on as epoch %d.", problem, self._cursor.epoch)

    def _read_batches(self, epoch: int, propagate_error: ErrorPropagator) -> Iterator[Any]:
        try:
            while self._loop_state and self._active_epoch == epoch:
                self._is_after_inner_loop = False
                if (batch := self._next_batch(self._loop_state, propagate_error)) is not END_OF_EPOCH:
                    yield batch
        finally:
            self._is_after_inner_loop = True

    def _next_batch(self, loop_state: LoopState, propagate_error: ErrorPropagator) -> Any:
        """End the previous step if it is complete, and return the next batch."""
        try:
            decision = self._end_step(loop_state)
            # If only reading ahead shows whether the epoch has another batch, the save waits for it.
            position = copy.deepcopy(self._get_position()) if decision and decision.save else None
        except BaseException as error:
            propagate_error(error)
        if self._active_epoch is None:
            return END_OF_EPOCH
        batch = self._cursor.next_batch()  # a loader's error reaches the user without ending the loops
        try:
            if batch is END_OF_EPOCH:
                self._end_epoch(loop_state)  # a pending save is made after the epoch
                return END_OF_EPOCH
            if decision:
                loop_state.apply_decision(decision, position)
        except BaseException as error:
            propagate_error(error)
        self._is_in_step, self._has_partial_accumulation = True, False
        return batch

    def _end_step(self, loop_state: LoopState) -> StepDecision | None:
        """Return the decision that remains to be applied if the epoch has another batch."""
        cursor = self._cursor
        if self._undo_prologue:
            self._undo_prologue()
            self._undo_prologue = None
        is_step_complete = self._is_in_step and cursor.index % self._batches_per_step == 0
        if not (is_step_complete or loop_state.is_rolled_back):
            return None
        self._increment_step(loop_state)
        decision = loop_state.decide_action()
        is_in_same_epoch = cursor.epoch == self._active_epoch and cursor.index > 0
        if loop_state.is_rolled_back and (decision.final or not is_in_same_epoch):
            # The restored epoch must restart. This save keeps the user's changes since the restore.
            if not decision.final:
                loop_state.apply_decision(decision)
            self._active_epoch = None
            return None
        self._must_undo_epilogue = False
        if decision.final:
            self._end_epoch(loop_state)
        elif loop_state.is_rolled_back or (decision.save and cursor.is_known_to_have_more):
            loop_state.apply_decision(decision)
        else:
            return decision
        return None

    def _get_exit_point(self, loop_state: LoopState, has_trained: bool) -> ExitPoint:
        if not self._is_in_step:
            return ExitPoint(loop_state.step, None, is_last=self._is_done())
        is_accumulating = self._cursor.index % self._batches_per_step != 0
        step = loop_state.step + (has_trained and not is_accumulating)
        position = self._get_position() | {"has_leftover": is_accumulating}
        return ExitPoint(step, position)

    def _increment_step(self, loop_state: LoopState) -> None:
        loop_state.step += self._is_in_step
        self._is_in_step = False

    def _end_epoch(self, loop_state: LoopState) -> None:
        """Advance the epoch once the inner loop has ended by exhaustion, `stop()` or `break`."""
        if self._active_epoch is not None:
            self._increment_step(loop_state)
            self._has_partial_accumulation = self._cursor.index % self._batches_per_step != 0
            self._cursor.advance_epoch()
            self._active_epoch = None

    def _roll_back(self) -> None:
        assert self._loop_state is not None
        self._load_position(self._loop_state)
        self._is_in_step, self._undo_prologue = False, None
        # The user's code after the inner loop will run before the restored epoch begins.
        self._must_undo_epilogue = not self._is_after_inner_loop
