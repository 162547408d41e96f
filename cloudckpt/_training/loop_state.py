"""What `loop` and `epochs` share: the step count, and the actions at the end of each step."""

import logging
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

from torch.optim import Optimizer

from cloudckpt._config.check import get_check_plan
from cloudckpt._engine.restore import RestoreResult
from cloudckpt._state import gradients, rng
from cloudckpt._state.containers import contains_target
from cloudckpt._state.gc_pause import pause_gc
from cloudckpt._state.search import find_optimizers
from cloudckpt._state.values.key_path import KeyPath
from cloudckpt._state.values.traversal import get_children
from cloudckpt._training.break_monitor import LoopExit
from cloudckpt._training.data.variables import ScriptVariables
from cloudckpt._training.policy import StepDecision
from cloudckpt._training.position import LoopPosition, attach_position
from cloudckpt._training.session import TrainingSession
from cloudckpt._training.step_progress import StepProgress, contains_nan

_log = logging.getLogger("cloudckpt")


class LoopStarted(NamedTuple):
    """The first value that a loop's generator yields, after its restore: the number of items that follow."""

    length: int


class ExitPoint(NamedTuple):
    """The step and the position of the checkpoint at a loop's exit."""

    step: int
    position: LoopPosition | None  # None for the loop's current one
    is_last: bool = False


class LoopState:
    """The state of one active loop. Its constructor claims the run and restores the user's state."""

    def __init__(
        self, session: TrainingSession, state: MutableMapping[Any, Any], start: int, strict: bool
    ) -> None:
        self.session, self.controller, self.state, self.strict = session, session.controller, state, strict
        self.metrics: dict[str, Any] = {}
        self.stop_requested = False
        self.is_rolled_back = False  # the user has restored the state, and it has not been saved since
        self.get_epoch_position: Callable[[], LoopPosition] = dict
        self.on_rollback: Callable[[], None] | None = None
        self.get_exit_point: Callable[[bool], ExitPoint] | None = None  # takes whether the step has trained
        self._exit_step: int | None = None  # the step in which an exit was handled
        # Set by a `report` that may precede an update: whether one followed, and whether it took a snapshot.
        self._early_report: tuple[Callable[[], bool], bool] | None = None
        self._is_validated = False
        self._stateless_optimizers: dict[KeyPath, Optimizer] = {}  # validated without their state

        self.restored = session.resume_state(state, strict)
        self._save_before_restore = self.controller.last_summary
        self.step = self._first_step = self.restored.summary.step if self.restored.summary else start
        self.variables = ScriptVariables(session.ranks.communicator, strict)

    def create_position_getter(self) -> Callable[[], LoopPosition]:
        """Return a function for the position of an explicit save. It does not refer to the state."""
        return partial(self.variables.extend_position, self.get_epoch_position)

    def start_training(self, *, finished: bool, is_at_end: bool) -> None:
        """Call before the first step, even if the run is `finished` and there will be none.

        A relaunch that `is_at_end` finds exactly all steps done, and saves unless the checkpoint is final.
        """
        state, encoder = self.state, self.session.encoder
        if not finished:
            self.variables.start(
                state, None if self.restored.init_from_uri else self.restored.position, self.step
            )
            encoder.validate_before_training(encoder.create_dry_run(state).encode_state)
        elif self.strict and (is_at_end or (self.restored.summary and self.restored.summary.final)):
            # Otherwise the checkpoint is beyond this loop's end, and may be from a later loop of the script.
            encoder.initial_settings.reject_changes_to_finished_run(self.step)
        self.session.start(self.step, lambda: [o for _, o in find_optimizers(state)], finished=finished)
        self._progress = StepProgress(state)
        if is_at_end and not (self.restored.summary and self.restored.summary.final):
            decision = StepDecision(self.step, {}, save=True, final=True)
            self.controller.apply_decision(decision, lambda: attach_position(state, self.restored.position))

    def decide_action(self, *, last: bool = False) -> StepDecision:
        """Decide the action after the step that just ended. A save is deferred to an accumulation's end."""
        self._validate_step()
        decision = self.controller.decide_action(
            self.step, self.metrics, last=last, stop=self.stop_requested, due=self.is_rolled_back
        )
        is_evaluated = bool(self.metrics) and self.controller.best_metric in self.metrics
        if is_evaluated:
            self._resolve_report(decision.save)
        if decision.save and self.controller.defer_for_accumulation(self.state):
            # These saves need the current weights, so they include the partial gradients.
            return decision._replace(save=decision.final or self.is_rolled_back or is_evaluated)
        return decision

    def apply_decision(self, decision: StepDecision, position: LoopPosition | None = None) -> None:
        """Apply `decision` and begin the next step. `epochs` passes `position` if it has read ahead."""
        if decision.save:
            get_position = position.copy if position else self.get_epoch_position
            self.controller.apply_decision(
                decision, lambda: attach_position(self.state, self.variables.extend_position(get_position))
            )
        self.metrics, self.stop_requested, self.is_rolled_back = {}, False, False
        self._progress.begin_step()

    def report_metrics(self, metrics: Mapping[str, Any]) -> None:
        """If the step may still update the scored weights, hold a snapshot of them until it ends."""
        self.metrics.update(metrics)
        if self.controller.best_metric in metrics:
            self._discard_report()
            if self._progress.may_update:
                has_snapshot = self.controller.hold_snapshot(self.step, self.metrics, self._get_state_to_save)
                self._early_report = self._progress.create_update_check(), has_snapshot

    def _get_state_to_save(self) -> Mapping[Any, Any]:
        return attach_position(self.state, self.variables.extend_position(self.get_epoch_position))

    def _resolve_report(self, is_saving: bool) -> None:
        """If the weights changed after `report`, the score belongs to its snapshot and not to this step.

        A relaunch skips that snapshot, so the step's own save follows it.
        """
        was_updated, has_snapshot = self._early_report or (bool, False)
        is_outdated = was_updated()
        is_saved = not is_saving or self.controller.save_held_snapshot(
            self.metrics, is_outdated and has_snapshot
        )
        if not is_saved and self.session.ranks.communicator.size > 1:  # a single rank has saved at the report
            _log.warning(
                "A rank has no snapshot of the weights at report(), so the score is stored with the "
                "updated weights of step %d. Call report() after optimizer.step().",
                self.step,
            )
        elif is_outdated:
            del self.metrics[str(self.controller.best_metric)]
        self._discard_report()

    def _discard_report(self) -> None:
        self._early_report = None
        self.controller.discard_held_snapshot()

    def save_at_exit(self, loop_exit: LoopExit, reads_data: bool, is_abandoned: bool) -> None:
        """Save as a `for` statement over the loop ends. `step` is unchanged, since another may follow.

        A relaunch skips this save, unless the run has ended or a launch's limit has come between two steps.

        Args:
            loop_exit: Where in its body the statement ended.
            reads_data: Whether it also iterates something else, which may have read ahead or been exhausted.
            is_abandoned: Whether nothing else refers to the loop, so that no other statement can continue it.
        """
        assert self.get_exit_point is not None
        controller, communicator = self.controller, self.session.ranks.communicator
        has_trained = not self.is_rolled_back and self._progress.has_trained(loop_exit)
        point = self.get_exit_point(has_trained)
        if not loop_exit.is_break:
            if has_trained and not loop_exit.has_begun:
                return  # a generator has trained and then ended, perhaps by catching an exception
            # A loop that is read in slices must not save after each. Nor may one slice end a check, or wait
            # for ranks whose slices differ.
            skips_slice = self._exit_step is not None or communicator.size > 1 or get_check_plan()
            if self._exit_step == self.step or (skips_slice and not (is_abandoned or point.is_last)):
                return
        self._exit_step = self.step
        if not controller.agree_on_exit():
            _log.warning("Only some ranks left the loop in step %d, so nothing new is saved.", self.step)
            return
        if loop_exit.is_break:
            may_resume = loop_exit.is_launch_limit and (has_trained or not reads_data)
        else:
            may_resume = is_abandoned and (point.is_last or (loop_exit.is_launch_limit and not reads_data))
        is_boundary = loop_exit.has_ended if has_trained else not (loop_exit.has_begun or self.is_rolled_back)
        local = (
            has_trained,
            not has_trained,
            not (may_resume and is_boundary and point.position is None),
            contains_nan(self.state, gradients=not has_trained),
            self.stop_requested,
            controller.best_metric in self.metrics,
            controller.has_preemption_signal,
        )
        has_trained, is_untrained, must_skip, has_nan, stop, is_evaluated, is_preempted = (
            communicator.reduce_on_coordinator(
                "break", local, lambda by_rank: [max(values) for values in zip(*by_rank, strict=True)]
            )
        )
        point, latest = self.get_exit_point(has_trained), controller.last_summary or self.restored.summary
        if has_nan:
            _log.warning(
                "The loop was left in step %d with a NaN in the model, so nothing new is saved.", self.step
            )
            return
        mid_step = not stop and (must_skip or (has_trained and is_untrained))
        if has_trained and not (mid_step or stop):
            self._validate_step()
        if is_evaluated:
            self._resolve_report(True)
        has_progress = point.step > (latest.step if latest else self._first_step) or self.is_rolled_back
        if has_progress or stop or is_evaluated or point.position:
            is_final = stop or (point.is_last and not mid_step)
            decision = StepDecision(point.step, self.metrics, True, is_final, stop, is_preempted, mid_step)
            self.apply_decision(decision._replace(is_blocking=True), point.position)

    def warn_if_unsaved(self) -> None:
        """Call when the loop is abandoned, which is all that it sees of an exception."""
        if self._exit_step != self.step:
            _log.warning(
                "Step %d did not end, and is not saved. A break or return outside `except` would save it.",
                self.step,
            )

    def close(self) -> None:
        self.variables.close()
        self.get_exit_point = None  # it refers to this object, and the cycle would keep the state alive
        self._discard_report()

    def _validate_step(self) -> None:
        if not self._is_validated:
            self._validate_after_first_step()
        if self.variables.is_observing:
            self.variables.observe_step()
        if self._stateless_optimizers:
            self._validate_new_optimizer_state()

    def _validate_after_first_step(self) -> None:
        self.controller.wait_for_save()  # a save uses the same process group
        with pause_gc():
            state = attach_position(self.state, self.get_epoch_position())
            self.session.encoder.validate_after_first_step(state)
            optimizers = find_optimizers(self.state)
        self._stateless_optimizers = {path: o for path, o in optimizers if not _has_state(o)}
        self._is_validated = True

    def _validate_new_optimizer_state(self) -> None:
        for path in [path for path, optimizer in self._stateless_optimizers.items() if _has_state(optimizer)]:
            self.session.encoder.create_dry_run(self.state).encode(self._stateless_optimizers.pop(path), path)

    def is_training_state(self, state: Mapping[Any, Any]) -> bool:
        """Whether this is the loop's state, or another dict of the same objects."""
        return state is self.state or (
            state.keys() == self.state.keys() and _has_same_objects(state, self.state)
        )

    def roll_back(self, restored: RestoreResult) -> None:
        """Continue the loop from the step to which the user has restored its state."""
        assert restored.summary is not None
        if "gradients" not in restored.position:
            gradients.clear_gradients(self.state)  # discard the abandoned step's gradients
        self.restored, self.step, self.is_rolled_back = restored, restored.summary.step, True
        self._save_before_restore, self.metrics = self.controller.last_summary, {}
        self._discard_report()
        if self.on_rollback:
            self.on_rollback()

    def revert_state(self) -> None:
        """Revert the user's changes to the state since it was last restored or saved."""
        self.controller.wait_for_save()
        save = self.controller.last_summary
        latest = save if save is not self._save_before_restore else self.restored.summary
        assert latest is not None
        self.session.restorer.restore_state(self.state, latest.id, strict=self.strict)
        self.metrics = {}
        self._discard_report()
        self._progress = StepProgress(self.state)  # the restore is no update

    def create_undo_callback(self) -> Callable[[], None]:
        """Return a function that reverts later changes. The state must have just been restored or saved."""
        fingerprint, devices = self.session.encoder.compute_fingerprint(self.state)
        rng_states = rng.get_rng_states(devices)

        def undo_changes() -> None:
            self.controller.wait_for_save()  # a save uses the same process group
            if self.session.encoder.has_changed(self.state, fingerprint):
                self.revert_state()
            rng.set_rng_states(rng_states, devices)

        return undo_changes


def _has_state(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "state", None))


def _has_same_objects(first: Any, second: Any) -> bool:
    if first is second or not contains_target(first):
        return True
    first_children, second_children = dict(get_children(first)), dict(get_children(second))
    return bool(first_children) and all(
        _has_same_objects(value, second_children.get(key)) for key, value in first_children.items()
    )
