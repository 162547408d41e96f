"""One call of `Trainer.fit`: its resume, and the points in Lightning's loops where it saves."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from cloudckpt._device.subclasses import clone_tensor, is_composite
from cloudckpt._state import rng
from cloudckpt._state.encode import capture_state
from cloudckpt._state.gc_pause import pause_gc
from cloudckpt._state.markers import PerRank
from cloudckpt._state.values.traversal import iter_tensors
from cloudckpt._training.metrics import limit_metrics
from cloudckpt._training.session import TrainingSession
from cloudckpt.integrations._lightning import hyperparameters, layout
from cloudckpt.integrations._lightning.extra_state import (
    EpochTotals,
    LoaderTracker,
    ModuleFlags,
    PruningMasks,
    get_metric_states,
    restore_metric_states,
)


class FitSession:
    """One call of `fit`. Its constructor claims the run and restores. `cleanup` reverts its patches.

    No hook of a callback runs between all of one step (validation, schedulers, the end of an epoch) and
    whatever comes next, and only there is the state one that resumes exactly. So this wraps the two methods
    of Lightning's loops that begin an epoch and a batch.
    """

    def __init__(
        self, session: TrainingSession, trainer: Any, package: ModuleType, cleanup: ExitStack
    ) -> None:
        self._session, self._controller = session, session.controller
        self._trainer, self._package, self._cleanup = trainer, package, cleanup
        self._connector, self._model = trainer._checkpoint_connector, trainer.lightning_module
        self._devices = {torch.empty(0, device=trainer.strategy.root_device).device}
        self._pruning = PruningMasks(self._model, self._find_callbacks("ModelPruning"))
        self._totals = EpochTotals(trainer.fit_loop.epoch_loop._results)
        self._step: int | None = None  # at the last save point
        self._reported_metrics: dict[str, Any] = {}
        self._rng_at_epoch_start: dict[str, Any] | None = None
        # Restored values that are applied later. `_restored_rng` is set until the first batch.
        self._checkpoint: dict[str, Any] | None = None
        self._checkpoint_copy: dict[str, Any] | None = None
        self._restored_rng: dict[str, Any] | None = None
        self._data_position: Any = None
        self._extras: dict[str, Any] = {}

        # Lightning's SIGTERM handler starts a collective on one rank, and ends the job with status 0.
        self._wrap_method(trainer._signal_connector, "register_signal_handlers", lambda _: None)
        self._restore_checkpoint()

    def _restore_checkpoint(self) -> None:
        initial_rng = rng.get_rng_states(self._devices)
        receiver = _StateReceiver(self._model, self._trainer.datamodule, *self._trainer.callbacks)
        state: dict[Any, Any] = {}
        with pause_gc():
            fill_stored_keys = self._session.restorer.executor.fill_stored_keys
            restored = self._session.resume(partial(fill_stored_keys, state, {"trainer": receiver}))
        if restored.summary is None:
            return
        if "trainer" in state:
            state["trainer"] = receiver.state
        checkpoint = layout.to_checkpoint(state, f"checkpoint {restored.summary} of {self._session.uri}")
        migration = import_module(f"{self._package.__name__}.utilities.migration")
        checkpoint, _ = migration.migrate_checkpoint(checkpoint)
        self._checkpoint = self._connector._loaded_checkpoint = checkpoint
        self._trainer.should_stop = restored.stopped
        if layout.is_imported(state):
            return  # Lightning saved it from some hook, so its own rules for a restart apply

        self._restored_rng = rng.get_rng_states(self._devices)
        rng.set_rng_states(initial_rng, self._devices)  # so that a later random split is reproduced
        self._reported_metrics, self._data_position = state["logged"], state["batches"]
        self._extras = state.get("extras", {})  # the first release stored none
        self._wrap_method(self._trainer, "_run_sanity_check", lambda _: None)  # it may change the state
        if pruned := self._extras.get("pruning"):
            self._pruning.remove_masks(pruned, checkpoint["state_dict"])
        epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["total"]
        if epochs["started"] > epochs["processed"] and self._epoch_start_may_change_state():
            self._checkpoint_copy = _copy_checkpoint(checkpoint, self._trainer.strategy.root_device)

    def _epoch_start_may_change_state(self) -> bool:
        """Of Lightning's own hooks that a resume repeats, only one touches what a checkpoint holds."""
        hooks = (owner.on_train_epoch_start for owner in (self._model, *self._trainer.callbacks))
        packages = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
        return bool(
            packages - {"lightning", "pytorch_lightning"} or self._find_callbacks("StochasticWeightAveraging")
        )

    def _start_session(self, *, finished: bool) -> None:
        summary = self._session.restored.summary
        step = summary.step if summary else self._trainer.global_step
        self._session.start(step, lambda: self._trainer.optimizers, finished=finished)

    def end_fit(self) -> None:
        """For a run that had ended already, Lightning loads the checkpoint and never starts to train."""
        if not self._controller.has_started:
            self._apply_changed_settings()
            self._session.encoder.initial_settings.reject_changes_to_finished_run(self._session.restored.step)
            self._start_session(finished=self._session.restored.summary is not None)
            self._restore_model_extras()
            self._controller.finish_training()

    def start_fit(self) -> None:
        """Load the run's checkpoint again if a `ckpt_path` or a tuner has replaced it."""
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is not None and self._connector._loaded_checkpoint is not checkpoint:
            self._connector._loaded_checkpoint = checkpoint
            self._connector._restore_modules_and_callbacks()
        # Lightning restores the optimizers and schedulers next.
        self._session.encoder.initial_settings.record_before_restore(self._get_optimization_state())

    def _get_optimization_state(self) -> dict[str, Any]:
        """Return the objects whose changed settings apply after a restore."""
        schedulers = [config.scheduler for config in self._trainer.lr_scheduler_configs]
        return {"optimizers": list(self._trainer.optimizers), "lr_schedulers": schedulers}

    def _apply_changed_settings(self) -> None:
        settings = self._session.encoder.initial_settings
        settings.apply_changes(self._get_optimization_state(), self._session.restored)

    def start_training(self) -> None:
        self._apply_changed_settings()
        encoder, loop = self._session.encoder, self._trainer.fit_loop
        self._module_flags = ModuleFlags(self._model)
        self._module_flags.restore_flags(self._extras.get("switches", {}))
        sampler_seeds = self._extras.get("sampler_seeds", [])
        self._data_tracker = LoaderTracker(self._trainer, self._data_position, sampler_seeds)
        self._cleanup.callback(self._data_tracker.close)
        state = encoder.validate_before_training(self._build_savable_state)
        if self._trainer.is_global_zero:
            hyperparameters.warn_if_inexact(state["trainer"].value)
        self._start_session(finished=False)
        self._wrap_method(loop, "on_advance_start", self._begin_epoch)
        self._wrap_method(loop.epoch_loop, "advance", self._begin_batch)

    def _build_savable_state(self) -> dict[str, Any]:
        """Reject a state that cannot be saved now, rather than at the first save."""
        capture_state(state := self._build_state())
        return state

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        """A save comes before `on_train_epoch_start`, so that a resume runs that hook at its usual point."""
        # A loader whose state Lightning keeps resumes only in an epoch that has begun, so its save waits.
        if not self._data_tracker.is_tracked_by_lightning:
            self._save_if_stepped()
            if self._epoch_start_may_change_state():
                self._controller.wait_for_copy()
        loop = self._trainer.fit_loop
        if self._restored_rng is not None and loop.restarted_mid_epoch:
            begin()  # Lightning skips the hook for an epoch that had begun
            self._repeat_epoch_start()
            if self._trainer.is_global_zero:
                self._data_tracker.warn_if_position_is_lost()
            self._finish_resume()
            return
        if self._restored_rng is not None:
            if not loop.restarting or loop.epoch_loop._num_ready_batches_reached():
                self._end_restart()  # or Lightning would continue the finished epoch
            self._finish_resume()
        if not loop.epoch_loop.restarting:
            self._data_tracker.begin_epoch()
        self._totals.pending_totals = {}
        self._rng_at_epoch_start = rng.get_rng_states(self._devices)
        begin()

    def _repeat_epoch_start(self) -> None:
        """Run `on_train_epoch_start` again for a resume in mid-epoch, and then load the checkpoint again.

        What the hook sets up outside the checkpoint, such as a swapped scheduler, is then back. What it does
        to the state in the checkpoint is undone, and so has still happened only once.
        """
        trainer, connector = self._trainer, self._connector
        self._rng_at_epoch_start = self._extras.get("rng_at_epoch_start")
        if self._rng_at_epoch_start:
            rng.set_rng_states(self._rng_at_epoch_start, self._devices)
        # Fine-tuning would add its parameter groups twice, and all that it does is restored anyway.
        hooks, callbacks = import_module(f"{self._package.__name__}.trainer.call"), trainer.callbacks
        finetuning = self._find_callbacks("BaseFinetuning")
        trainer.callbacks = [callback for callback in callbacks if callback not in finetuning]
        try:
            hooks._call_callback_hooks(trainer, "on_train_epoch_start")
        finally:
            trainer.callbacks = callbacks
        hooks._call_lightning_module_hook(trainer, "on_train_epoch_start")

        if self._checkpoint_copy is not None:
            connector._loaded_checkpoint, self._checkpoint_copy = self._checkpoint_copy, None
            connector.restore_model()
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_optimizers_and_schedulers()
            self._apply_changed_settings()
            connector._loaded_checkpoint = {}
        self._module_flags.restore_flags(self._extras.get("switches", {}))
        if totals := self._extras.get("totals"):
            self._totals.pending_totals = totals
            self._wrap_method(self._totals.results, "update_metrics", self._totals.update_metrics)

    def _finish_resume(self) -> None:
        trainer = self._trainer
        self._restore_model_extras()
        trainer.callback_metrics.update(self._reported_metrics)  # a plateau scheduler may yet ask for them
        if self._extras:
            trainer.should_stop = trainer.should_stop or self._extras["stopping"]
            trainer.fit_loop._last_train_dl_reload_epoch = self._extras["loader_epoch"]
        rng.set_rng_states(self._restored_rng, self._devices)

    def _restore_model_extras(self) -> None:
        restore_metric_states(self._model, self._extras.pop("metrics", {}))
        if pruned := self._extras.pop("pruning", None):
            self._pruning.restore_masks(pruned)

    def _begin_batch(self, run_batch: Callable[[Any], None], fetcher: Any) -> None:
        if self._restored_rng is not None:
            self._restored_rng = None
            self._end_restart()
        self._save_if_stepped()
        self._data_tracker.begin_batch()
        run_batch(fetcher)
        # If the batch took no step: callbacks swap and prune weights around validation and between epochs.
        self._controller.wait_for_copy()

    def _end_restart(self) -> None:
        """Nothing was half done at the save. Lightning would redo or skip validation and schedulers."""
        loop = self._trainer.fit_loop
        for inner_loop in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            inner_loop.on_iteration_done()

    def _save_if_stepped(self) -> None:
        """A save is never made with gradients half accumulated."""
        previous_step, self._step = self._step, self._trainer.global_step
        if previous_step is not None and previous_step != self._step:
            self.end_step(last=False)

    def end_step(self, last: bool) -> None:
        # Lightning holds a metric until it is logged again. An old value says nothing about these weights.
        logged = dict(self._trainer.callback_metrics)
        updated = {
            name: value for name, value in logged.items() if value is not self._reported_metrics.get(name)
        }
        metrics, self._reported_metrics = limit_metrics(updated, self._controller.best_metric), logged
        stop = last and self._trainer.is_global_zero and self._is_stopping()
        decision = self._controller.decide_action(self._trainer.global_step, metrics, last=last, stop=stop)
        self._controller.apply_decision(decision, partial(self._build_state, decision.final))
        if decision.final:  # now, since the hooks that run before the session ends may take long
            self._controller.finish_training()

    def _is_stopping(self) -> bool:
        """Whether an early stop was requested. `max_time` is not one, since that limit can be raised."""
        times_left = (timer.time_remaining() for timer in self._find_callbacks("Timer"))
        return bool(self._trainer.should_stop) and all(left is None or left > 0 for left in times_left)

    def _build_state(self, final: bool = False) -> dict[str, Any]:
        checkpoint = self._connector.dump_checkpoint(weights_only=False)
        hyperparameters.make_storable(checkpoint, (self._model, self._trainer.datamodule))
        position = self._data_tracker.extract_position(checkpoint)
        extras = {
            "switches": self._module_flags.get_changed_flags(),
            "pruning": self._pruning.get_state(),
            "totals": self._totals.get_state(),
            "metrics": get_metric_states(self._model),
            "rng_at_epoch_start": self._rng_at_epoch_start,
            "sampler_seeds": [sampler.seed for sampler in self._data_tracker.samplers],
            "loader_epoch": self._trainer.fit_loop._last_train_dl_reload_epoch,
            "stopping": not final and self._is_stopping(),  # it waits for `min_epochs` or `min_steps`
        }
        logged, state = PerRank(self._reported_metrics), layout.to_state(checkpoint, self._model)
        return state | {"logged": logged, "batches": position, "extras": PerRank(extras)}

    def _find_callbacks(self, class_name: str) -> list[Any]:
        """The trainer's callbacks of one of Lightning's own classes."""
        callback_type = getattr(self._package.callbacks, class_name)
        return [callback for callback in self._trainer.callbacks if isinstance(callback, callback_type)]

    def _wrap_method(self, owner: object, method: str, wrapper: Callable[..., None]) -> None:
        """Until `fit` ends, have `wrapper` called instead, with the method as its first argument."""
        setattr(owner, method, partial(wrapper, getattr(owner, method)))
        self._cleanup.callback(vars(owner).pop, method)


class _StateReceiver:
    """Receives a stored state. A restore finds the classes of its enums and dataclasses in `owners`."""

    def __init__(self, *owners: object) -> None:
        self.owners = [(owner, dict(vars(type(owner)))) for owner in owners]  # with their class attributes
        self.state: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Any) -> None:
        self.state = state


def _copy_checkpoint(checkpoint: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """A copy that no hook can change. It shares the large tensors, where Lightning only reads from them."""
    read_only = [checkpoint["state_dict"]]
    if device.type != "cpu":  # on the CPU, an optimizer keeps the tensors that it is given
        read_only.append(checkpoint["optimizer_states"])
    memo = {id(tensor): tensor for tensor in iter_tensors(read_only) if tensor.ndim}
    for tensor in iter_tensors(checkpoint["optimizer_states"]):
        if is_composite(tensor) and id(tensor) not in memo:  # deepcopy may fail on it
            memo[id(tensor)] = clone_tensor(tensor)
    return copy.deepcopy(checkpoint, memo)
