"""A callback that saves the Trainer's checkpoint directories, and `resume`. See docs/transformers.md."""

import re
import secrets
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from numbers import Real
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from cloudckpt._api.checkpointer import Checkpointer, get_launch
from cloudckpt._config.check import get_check_plan, redirect_output
from cloudckpt._engine.restore import fill_from_rank
from cloudckpt._errors import ConfigError
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._state.markers import Folder, PerRank
from cloudckpt._training.metrics import limit_metrics
from cloudckpt._training.session import TrainingSession

try:
    import accelerate  # type: ignore[import-untyped]  # noqa: F401  (the Trainer needs it)
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback

    from cloudckpt.integrations._transformers_data import DataPositionTracker
except ImportError as error:
    raise ImportError(
        f"Cannot import Transformers ({error}). Install the extra from your copy of cloudckpt's source: "
        "pip install '/path/to/cloudckpt[transformers]'"
    ) from None

__all__ = ["CloudCheckpoint", "resume"]

_USAGE_HINT = "Write: with resume(trainer) as directory: trainer.train(resume_from_checkpoint=directory)"


class CloudCheckpoint(TrainerCallback):
    """Saves each checkpoint directory of the Trainer, and requests more as `checkpointer`'s settings require.

    Args:
        checkpointer: The run to save to.

    Raises:
        ConfigError: `checkpointer` is not a Checkpointer.
    """

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._open_session = get_launch(checkpointer, "CloudCheckpoint").training_session
        self._is_inside_resume = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not self._is_inside_resume:
            raise ConfigError(f"train() was called outside resume(), so it would start over. {_USAGE_HINT}")


@contextmanager
def resume(trainer: Trainer) -> Iterator[str | None]:
    """Wrap `trainer.train`: claim the run, download its checkpoint, and listen for preemption.

    Args:
        trainer: A Trainer with exactly one `CloudCheckpoint` callback.

    Yields:
        The value for `resume_from_checkpoint`: a directory, or None at the first launch.

    Raises:
        ConfigError: `trainer` does not have exactly one `CloudCheckpoint`, or sets `save_only_model`.
        CheckpointError: The claim, the restore or a save failed.
        Preempted: The job was preempted.
    """
    callbacks = list(trainer.callback_handler.callbacks)
    cloud_callbacks = [callback for callback in callbacks if isinstance(callback, CloudCheckpoint)]
    if len(cloud_callbacks) != 1:
        raise ConfigError(
            f"The Trainer has {len(cloud_callbacks)} CloudCheckpoint callbacks. Give it one, with "
            "callbacks=[CloudCheckpoint(checkpointer)]."
        )
    if trainer.args.save_only_model:
        raise ConfigError("With save_only_model, a resume would reset the optimizer. Turn it off.")
    (callback,) = cloud_callbacks
    for other in callbacks:
        if isinstance(other, JITCheckpointCallback):  # it saves in mid-step, and never calls on_save
            trainer.remove_callback(other)
            # This removes its SIGTERM handler.
            other.on_train_end(trainer.args, trainer.state, trainer.control)  # type: ignore[no-untyped-call]
    if get_check_plan():  # the Trainer will write a checkpoint directory after every step
        trainer.args.output_dir = str(redirect_output(Path(str(trainer.args.output_dir))))
        trainer.args.save_total_limit = 1
    if trainer.args.device == torch.device("cpu", 0):
        _register_cpu_0_deserializer()
    with callback._open_session() as session:
        hooks, callback._is_inside_resume = _TrainerSession(session, trainer), True
        trainer.add_callback(hooks)  # last, to see what the others have decided
        try:
            yield hooks.download_checkpoint()
        finally:
            callback._is_inside_resume = False
            trainer.remove_callback(hooks)
            hooks.patches.close()


@cache
def _register_cpu_0_deserializer() -> None:
    """On several CPU ranks, Transformers 5.17 passes map_location="cpu:0", which torch.load rejects."""
    torch.serialization.register_package(
        1000, lambda _: None, lambda storage, location: storage if location == "cpu:0" else None
    )


class _TrainerSession(TrainerCallback):
    """One call of `Trainer.train`. `_update_should_save` requests a save, and `on_save` runs it.

    A checkpoint holds the Trainer's directory and, for `load_best_model_at_end`, the best one. So it resumes
    completely whatever was pruned, and the best directory's bytes are referenced rather than uploaded again.
    """

    def __init__(self, session: TrainingSession, trainer: Trainer) -> None:
        self._session, self._controller, self._trainer = session, session.controller, trainer
        self._settings = session.encoder.initial_settings
        self._output_directory = Path(str(trainer.args.output_dir)).absolute()
        self._resume_directory: Path | None = None
        self._best_directory: Path | None = None
        self._data_tracker: DataPositionTracker | None = None
        self._is_save_due = False
        self._is_in_last_step = False  # from the last step of an epoch until on_epoch_end
        self._is_save_deferred = False  # whether the Trainer's own save waits for on_epoch_end
        self._eval_on_start = trainer.args.eval_on_start
        self._decided_at = time.monotonic()  # the Trainer writes its files after this time
        self._last_saved_step: int | None = None
        self._metrics: tuple[int, dict[str, Any]] = 0, {}
        self._has_saved_final = False  # whether the last save ended the training
        self.patches = ExitStack()  # reverts the patches to the Trainer
        self._is_active = False
        self._has_run_ended = False  # whether the run had ended before this launch

    def _get_checkpoint_directory(self, step: int) -> Path:
        return self._output_directory / f"checkpoint-{step}"

    def download_checkpoint(self) -> str | None:
        restored = self._session.resume(self._restore_directories)
        self._has_run_ended = restored.stopped
        if restored.summary:
            self._resume_directory = self._get_checkpoint_directory(restored.summary.step)
        load = partial(self._load_optimizer, self._trainer._load_optimizer_and_scheduler)
        self.patches.enter_context(patch.object(self._trainer, "_load_optimizer_and_scheduler", load))
        return str(self._resume_directory) if self._resume_directory else None

    def _load_optimizer(self, load: Callable[[Any], None], directory: Any) -> None:
        self._settings.record_before_restore(self._get_optimization_state())
        load(directory)
        self._settings.apply_changes(self._get_optimization_state(), self._session.restored)

    def _get_optimization_state(self) -> dict[str, Any]:
        """Return the objects whose changed settings apply after a restore."""
        return {"optimizer": self._trainer.optimizer, "lr_scheduler": self._trainer.lr_scheduler}

    def _restore_directories(self, reader: CheckpointReader) -> None:
        """Each disk gets every rank's files, so it does not matter which ranks use it this time."""
        args = self._trainer.args
        disk = socket.gethostname(), args.process_index - args.local_process_index, self._output_directory
        with self._session.restorer.executor.fetch_once_per_disk(disk) as is_first_on_disk:
            header: dict[str, Any] = {"best_step": None}
            fill_from_rank(reader, header, 0)
            step, best = reader.commit.summary.step, header["best_step"]
            self._best_directory = None if best is None else self._get_checkpoint_directory(int(best))
            state = {
                "checkpoint": Folder(self._get_checkpoint_directory(step)),
                "best": Folder(self._best_directory or self._output_directory),
            }
            for target in state.values():
                # The Trainer overwrites these directories itself, and push_to_hub would upload a backup.
                target._keeps_backups = False
            for rank in range(len(reader.manifest.content.ranks) if is_first_on_disk else 0):
                fill_from_rank(reader, state, rank)
            if is_first_on_disk and args.save_total_limit:
                self._rename_later_checkpoints(after=step)

    def _rename_later_checkpoints(self, after: int) -> None:
        """Rename later steps' directories to sort as the oldest, or the Trainer would delete the new ones."""
        for directory in list(self._output_directory.iterdir()):
            if (name := re.fullmatch(r"checkpoint-(\d+)", directory.name)) and int(name[1]) > after:
                with suppress(FileNotFoundError):  # another machine shares the disk
                    directory.rename(directory.parent / f"checkpoint-0-was-{name[1]}-{secrets.token_hex(4)}")

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        trainer, loader, summary = self._trainer, kwargs["train_dataloader"], self._session.restored.summary
        self.patches.close()  # with auto_find_batch_size, the Trainer may begin several times
        if summary:
            if state.global_step != summary.step:
                raise ConfigError(
                    f"The run is at step {summary.step}, and the Trainer starts at step "
                    f"{state.global_step}. {_USAGE_HINT}"
                )
            # `output_dir` may have changed.
            state.best_model_checkpoint = str(self._best_directory) if self._best_directory else None
            self._has_run_ended = self._has_run_ended or state.global_step >= state.max_steps
            # An evaluation now would be one too many for a callback that counts them.
            self.patches.callback(setattr, trainer.args, "eval_on_start", self._eval_on_start)
            trainer.args.eval_on_start = False
        if self._has_run_ended:  # the Trainer takes a step before it checks whether any remains
            self._settings.reject_changes_to_finished_run(state.global_step)
            control.should_training_stop = True
            self.patches.enter_context(patch.object(trainer, "get_batch_samples", lambda *_: ([], None)))
        elif DataPositionTracker.is_supported(trainer, loader):
            self._data_tracker = DataPositionTracker(trainer, loader, self._resume_directory, self.patches)
        if trainer.args.save_strategy == "best":
            determine_best = partial(self._determine_best_and_save, trainer._determine_best_metric)
            self.patches.enter_context(patch.object(trainer, "_determine_best_metric", determine_best))
        # A fresh start does not call `_load_optimizer`.
        self._settings.record_before_restore(self._get_optimization_state())
        self._session.start(state.global_step, finished=self._has_run_ended)
        self._is_active = True

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_active = False

    def on_epoch_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._trainer.args.eval_on_start = self._eval_on_start  # as it is to be saved in training_args.bin

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_save_due = self._controller.decide_action(state.global_step, {}).save
        self._is_in_last_step = not state.epoch % 1 or control.should_training_stop
        self._update_should_save(state, control)

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not self._is_active:
            return
        step, metrics = state.global_step, kwargs["metrics"]
        numbers = {name: value for name, value in metrics.items() if isinstance(value, Real)}
        if self._metrics[0] == step:  # each of several datasets is reported separately
            numbers = self._metrics[1] | numbers
        self._metrics = step, limit_metrics(numbers, self._controller.best_metric)
        self._is_save_due = self._controller.decide_action(step, self._metrics[1]).save
        self._update_should_save(state, control)

    def _update_should_save(self, state: TrainerState, control: TrainerControl) -> None:
        self._decided_at = time.monotonic()
        needs_final_save = control.should_training_stop and not self._has_saved_final
        if self._has_run_ended:
            control.should_save = False
        elif self._is_in_last_step:
            # A resume begins with the next epoch, so it would skip the end of this one and its evaluation.
            self._is_save_deferred, control.should_save = self._is_save_deferred or control.should_save, False
        elif self._is_save_deferred or self._is_save_due or needs_final_save:
            control.should_save = True

    def _determine_best_and_save(self, is_new_best: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """With save_strategy="best", the Trainer saves after an evaluation only if this returns True."""
        state, control = self._trainer.state, self._trainer.control
        control.should_save = is_new_best(*args, **kwargs)
        self._update_should_save(state, control)
        return control.should_save

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._data_tracker:
            self._data_tracker.end_epoch()
        self._is_in_last_step = False
        self._update_should_save(state, control)
        if self._has_run_ended:
            control.should_evaluate = False
        elif self._last_saved_step == state.global_step and (control.should_save or control.should_evaluate):
            self._controller.wait_for_save()  # the Trainer may write over files that are being uploaded

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._data_tracker:
            self._data_tracker.write_position(self._get_checkpoint_directory(state.global_step))
        write_seconds = time.monotonic() - self._decided_at
        step, final = state.global_step, control.should_training_stop
        metrics = self._metrics[1] if self._metrics[0] == step else {}
        best = state.best_global_step == step and self._controller.best_metric is None
        decision = self._controller.decide_action(
            step, metrics, last=final, stop=final and step < state.max_steps, due=True
        )
        # The Trainer's best is saved even in an outage. A save holds its files open, so the Trainer may
        # delete the directory during the save.
        with ExitStack() as cleanup:
            decision = decision._replace(save=decision.save or best, best=best)
            self._controller.apply_decision(
                decision, partial(self._link_files, state, cleanup), preparation_seconds=write_seconds
            )
        self._last_saved_step, self._has_saved_final = step, final
        self._is_save_due = self._is_save_deferred = False

    def _link_files(self, state: TrainerState, cleanup: ExitStack) -> dict[str, Any]:
        """Return the state to save, whose folders hold links to the files that are assigned to this rank."""
        links = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="cloudckpt-")))
        root, ranks = self._output_directory, self._session.ranks
        names = [f"checkpoint-{state.global_step}"]
        if self._trainer.args.load_best_model_at_end and state.best_model_checkpoint:
            names.append(f"checkpoint-{state.best_model_checkpoint.rpartition('-')[2]}")
        (current, *best), files = ranks.assign_files(root, names)
        if ranks.rank == 0 and Path(current, "trainer_state.json") not in files:
            raise ConfigError(
                f"The Trainer's checkpoint is not in {root / current}. Give each run an empty output_dir of "
                "its own, and do not use hyperparameter_search."
            )
        for key in ("checkpoint", "best"):
            (links / key).mkdir()
        for file in files:
            key = "checkpoint" if file.is_relative_to(current) else "best"
            if (key, file.name) != ("best", "optimizer.pt"):
                link = links.joinpath(key, *file.parts[1:])
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(root / file)
        linked = {key: PerRank(Folder(links / key)) for key in ("checkpoint", "best")}
        return {**linked, "best_step": int(best[0].rpartition("-")[2]) if best else None}
