"""`Checkpointer`, which validates its arguments and delegates to a `Launch`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from cloudckpt._config.check import get_check_plan
from cloudckpt._config.metadata import parse_metadata
from cloudckpt._config.settings import Config, read_settings
from cloudckpt._config.signals import parse_preemption_signals
from cloudckpt._config.tuning import Tuning
from cloudckpt._config.uri import Uri, get_scheme
from cloudckpt._config.values import (
    Duration,
    parse_boolean,
    parse_count,
    parse_duration_with_unit,
    parse_timeout,
)
from cloudckpt._engine.monitoring import Event
from cloudckpt._engine.resume_policy import ResumePolicy
from cloudckpt._errors import ConfigError
from cloudckpt._format.records import Checkpoint, Summary
from cloudckpt._repository.log.catalog import Catalog, parse_checkpoint_selector
from cloudckpt._repository.retention import parse_retention_rules
from cloudckpt._training.epochs import EpochBatches, EpochLoop
from cloudckpt._training.launch import Launch
from cloudckpt._training.loop import LoopIterator, LoopRunner, Preemption, iterate_steps
from cloudckpt._training.metrics import snapshot_metrics
from cloudckpt._training.schedule import Schedule
from cloudckpt._training.state_encoder import reject_state_dicts
from cloudckpt.stores._registry import normalize_uri
from cloudckpt.stores._sandbox import add_redirects


class Checkpointer:
    """Saves and resumes one training run. Its constructor makes no request.

    Use it from one thread, except for `request_save` and `request_preemption`. If a process group exists,
    `restore`, `save`, `save_async` and the loops are collective, unless `distributed` is False.
    docs/configuration.md has the details of each argument.

    Args:
        uri: The run's directory or bucket URI.
        backup: A second URI, to which checkpoints are replicated.
        backup_every: Replicate at most this often. A preemption, `wait` and `close` replicate at once.
        resume: The checkpoint to resume from, selected as in `load`, or "none" for a fresh start.
        init_from: Another run to start from, used only while this run is empty.
        every: How often a loop saves: a duration, a number of steps, "auto", or None for no periodic saves.
        time_limit: The time after this process's start by which a loop has saved and raised `Preempted`.
        preemption_signals: The signals that preempt a loop. None means SIGTERM, SIGUSR1 and submitit's.
        keep_last: How many of the newest checkpoints to keep. Without this or `keep_within`, all are kept.
        keep_best: How many of the best checkpoints to keep.
        keep_every: Keep the first checkpoint at or after each multiple of this many steps.
        keep_within: Keep every checkpoint that is at most this much older than the latest.
        best_metric: The metric that determines the best checkpoint.
        best_mode: "min" if a lower `best_metric` is better, or "max".
        storage_options: The options of the store at `uri`.
        backup_storage_options: The options of the store at `backup`.
        init_from_storage_options: The same for `init_from`. With the scheme of `uri`, `storage_options` is
            the default.
        distributed: Whether to use the process group, if there is one.
        tuning: Timeouts, concurrency and overlap.
        metadata: A small dict to store with each checkpoint.
        on_event: A function that rank 0 calls with each `Event`, on the training thread.

    Raises:
        ConfigError: An argument is invalid.
    """

    def __init__(
        self,
        uri: Uri,
        *,
        backup: Uri | None = None,
        backup_every: Duration | None = None,
        resume: str | int = "latest",
        init_from: Uri | None = None,
        every: int | Duration | None = "10m",
        time_limit: Duration | None = None,
        preemption_signals: Iterable[str | int] | None = None,
        keep_last: int | None = None,
        keep_best: int = 1,
        keep_every: int | None = None,
        keep_within: Duration | None = None,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        storage_options: Mapping[str, Any] | None = None,
        backup_storage_options: Mapping[str, Any] | None = None,
        init_from_storage_options: Mapping[str, Any] | None = None,
        distributed: bool = True,
        tuning: Tuning | None = None,
        metadata: Mapping[str, Any] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> None:
        if not (on_event is None or callable(on_event)):
            raise ConfigError(
                f"on_event is a {type(on_event).__name__}. Pass a function that takes an Event."
            )
        if not isinstance(tuning, Tuning | None):
            raise ConfigError(f"tuning is a {type(tuning).__name__}. Pass cloudckpt.Tuning(...).")
        rules = parse_retention_rules(keep_last, keep_best, keep_every, keep_within, best_metric, best_mode)
        signals = parse_preemption_signals(preemption_signals)
        time_limit = None if time_limit is None else parse_timeout("time_limit", time_limit)
        if backup_every is not None and backup is None:
            raise ConfigError("backup_every is set, but backup is not. Set backup to a second URI.")
        backup_seconds = 0 if backup_every is None else parse_duration_with_unit("backup_every", backup_every)
        if plan := get_check_plan():
            time_limit = None  # the check decides when each launch ends
            add_redirects(plan, [normalize_uri(item) for item in (uri, backup) if item is not None])
        catalog = Catalog.open(uri, storage_options, backup, backup_storage_options, tuning, trainer=True)
        origin = None
        if init_from is not None:
            has_same_scheme = get_scheme(normalize_uri(init_from)) == get_scheme(catalog.primary.uri)
            if init_from_storage_options is None and has_same_scheme:
                init_from_storage_options = storage_options
            origin = Catalog.open(init_from, init_from_storage_options, tuning=tuning, trainer=True)
        which = parse_checkpoint_selector(resume, "resume", "none")
        if origin and which == "none":
            raise ConfigError('resume="none" starts afresh, so init_from would be ignored. Drop one of them.')
        policy, schedule = ResumePolicy(catalog, which, origin), Schedule(every)
        distributed, metadata = parse_boolean("distributed", distributed), parse_metadata(metadata)
        launch = self._launch = Launch(
            policy, rules, backup_seconds, schedule, distributed, metadata, on_event, signals, time_limit
        )
        self._loop_runner = LoopRunner(launch.training_session, launch.restorer, launch.monitor)

    @classmethod
    def from_config(
        cls,
        config: Config,
        *,
        metadata: Mapping[str, Any] | None = None,
        on_event: Callable[[Event], object] | None = None,
    ) -> "Checkpointer":
        """Create a Checkpointer from settings, given at the top level or under a `checkpoint` key.

        Args:
            config: A mapping, a Namespace, or the path of a YAML, TOML or JSON file.
            metadata: Items to add to the metadata in `config`.
            on_event: As for the constructor.

        Returns:
            The new Checkpointer.

        Raises:
            ConfigError: `config` is unreadable, or has an invalid setting.
        """
        settings = read_settings(config)
        if metadata is not None:
            settings["metadata"] = parse_metadata(settings.get("metadata")) | parse_metadata(metadata)
        if on_event is not None:  # a subclass may not take it
            settings["on_event"] = on_event
        return cls(**settings)

    @property
    def run_id(self) -> str:
        """The run's id, which all launches share. Any rank may read it at any time, without a claim."""
        return self._launch.run.run_id

    @property
    def resumed(self) -> Checkpoint | None:
        """The checkpoint that the whole state was last restored from, or None."""
        summary = self._launch.monitor.resumed_summary
        return summary.to_checkpoint() if summary else None

    def restore(
        self,
        state: MutableMapping[Any, Any],
        which: str | int | None = None,
        *,
        only: str | Iterable[str] | None = None,
        strict: bool = True,
    ) -> Checkpoint | None:
        """Restore `state` in place.

        Args:
            state: The objects and values to restore, by key.
            which: The checkpoint, selected as in `load`. None follows the `resume` setting.
            only: The key paths to restore, such as "model.backbone.*", or None for all.
            strict: Whether a mismatch between `state` and the checkpoint is an error.

        Returns:
            The restored checkpoint, or None if there is nothing to resume.

        Raises:
            ConfigError: `state` is not a dict, or `which` is invalid.
            NotFoundError: The selected checkpoint does not exist.
            MismatchError: `state` does not match the checkpoint.
            CorruptionError: No intact copy is left to fall back to.
            StorageError: A store rejected a request or is unreachable.
            CheckpointError: The previous background save failed.
        """
        selector = None if which is None else parse_checkpoint_selector(which)
        summary = self._loop_runner.restore(state, selector, only, strict).summary
        return summary.to_checkpoint() if summary else None

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        best: bool = False,
        final: bool = False,
    ) -> Checkpoint:
        """Save `state`, and return once it is committed.

        Args:
            step: The number of finished steps.
            state: The objects and values to save, by key.
            metrics: Numbers to store with the checkpoint, by name.
            best: Whether to mark the checkpoint as the best.
            final: Whether training ends with this checkpoint.

        Returns:
            The committed checkpoint.

        Raises:
            ConfigError: An argument is invalid, the Checkpointer is closed, or the run is past `step` and
                this job has not restored.
            UnsupportedValueError: `state` holds a value that cannot be stored.
            MismatchError: The ranks disagree on `step` or `state`.
            FencedError: Another writer has claimed the run.
            StorageError: A store rejected a request or is unreachable.
            CheckpointError: The previous background save failed.
        """
        summary = self._launch.saver.create_summary(step, metrics, best, final)
        return self._save(summary, state, background=False).result()

    def save_async(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        best: bool = False,
        final: bool = False,
    ) -> "Future[Checkpoint]":
        """Take a snapshot of `state`, and save it in the background.

        Args:
            step: The number of finished steps.
            state: The objects and values to save, by key.
            metrics: Numbers to store with the checkpoint, by name.
            best: Whether to mark the checkpoint as the best.
            final: Whether training ends with this checkpoint.

        Returns:
            A future of the committed checkpoint. The next call, or `close`, also raises its failure.

        Raises:
            CheckpointError: The previous background save failed, or this one could not start.
        """
        summary = self._launch.saver.create_summary(step, metrics, best, final)
        return self._save(summary, state, background=True)

    def _save(self, summary: Summary, state: Mapping[Any, Any], *, background: bool) -> "Future[Checkpoint]":
        make_state = partial(self._loop_runner.get_state_to_save, state, summary.step)
        try:
            return self._launch.saver.save_state(summary, make_state, background=background)
        finally:
            self._launch.monitor.dispatch_events()

    def loop(
        self,
        state: MutableMapping[Any, Any],
        steps: int | None = None,
        *,
        start: int = 0,
        strict: bool = True,
    ) -> LoopIterator[int]:
        """Resume, iterate the remaining steps, and save on schedule and on preemption.

        Args:
            state: The objects and values to restore in place and to save, by key.
            steps: The step at which training ends, or None for no end.
            start: The first step of a fresh run.
            strict: Whether a mismatch between `state` and the checkpoint is an error.

        Returns:
            An iterator over the remaining step numbers.

        Raises:
            ConfigError: An argument is invalid, or `state` holds a state dict instead of its owner.
            Preempted: During iteration, the job was preempted.
            CheckpointError: During iteration, the restore or a save failed.
        """
        reject_state_dicts(state)
        total = None if steps is None else parse_count("steps", steps, 0)
        body, start = partial(iterate_steps, total), parse_count("start", start, 0)
        return self._loop_runner.create_iterator(body, state, start, strict, total)

    def epochs[T](
        self,
        state: MutableMapping[Any, Any],
        loader: Iterable[T],
        epochs: int | None = None,
        *,
        accumulate: int = 1,
        strict: bool = True,
    ) -> LoopIterator[tuple[int, EpochBatches[T]]]:
        """Like `loop`, but iterate the remaining epochs and their batches.

        Args:
            state: The objects and values to restore in place and to save, by key.
            loader: A `DataLoader`, or any iterable that can be iterated repeatedly.
            epochs: The total number of epochs, or None for no end.
            accumulate: The number of batches in a step.
            strict: Whether a mismatch between `state` and the checkpoint is an error.

        Returns:
            An iterator over pairs of an epoch number and its remaining batches.

        Raises:
            ConfigError: An argument is invalid, or `state` holds a state dict instead of its owner.
            Preempted: During iteration, the job was preempted.
            CheckpointError: During iteration, the restore or a save failed.
        """
        reject_state_dicts(state)
        total = None if epochs is None else parse_count("epochs", epochs, 0)
        body = EpochLoop(loader, total, parse_count("accumulate", accumulate, 1)).run
        return self._loop_runner.create_iterator(body, state, 0, strict, total, counts_epochs=True)

    def report(self, **metrics: Any) -> None:
        """Report the metrics of the current step. If they make it the best, the step is saved.

        Args:
            **metrics: Numbers or one-element tensors, by name.

        Raises:
            ConfigError: No loop is active, or a metric is invalid.
        """
        self._loop_runner.require_active_loop("report").report_metrics(snapshot_metrics(metrics))

    def stop(self) -> None:
        """Finish the current step, save it as final, and end the run permanently.

        Raises:
            ConfigError: No loop is active.
        """
        self._loop_runner.require_active_loop("stop").stop_requested = True

    def request_save(self) -> None:
        """Save at the end of the current step, and continue. Outside a loop, this applies to the next one.

        Any thread or signal handler may call this, on any one rank. It returns immediately.
        """
        self._launch.preemption.is_save_requested = True

    def request_preemption(self) -> None:
        """Act as a preemption signal: the loop finishes the current step, saves and raises `Preempted`.

        Any thread or signal handler may call this, on any one rank. It returns immediately. Outside a loop,
        the next loop raises `Preempted` before its first step.
        """
        self._launch.preemption.request_preemption()

    @contextmanager
    def preemption(self) -> Iterator[Preemption]:
        """Listen for preemption signals during a custom loop.

        Yields:
            A `Preemption`, whose `check` the loop must call after each step.

        Raises:
            Preempted: At exit and without another save, if no `check` has handled a preemption signal.
        """
        with self._launch.training_session(scheduled=False) as session:
            yield Preemption(session.controller, self._loop_runner)

    @property
    def backup_lag(self) -> int:
        """The number of checkpoints that the backup lacks. It is 0 except on rank 0 after the claim."""
        writer = self._launch.run.writer
        return writer.backup_lag if writer else 0

    def wait(self) -> None:
        """Wait for the background save, replication and pruning.

        Raises:
            CheckpointError: The background save or replication failed.
            Preempted: A preemption signal came during the wait.
        """
        self._launch.shutdown.flush()

    def close(self) -> None:
        """Call `wait`, then free the snapshot. No further save is possible.

        Raises:
            CheckpointError: The background save or replication failed.
            Preempted: A preemption signal came during the wait.
        """
        self._close(failing=False)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._close(failing=error is not None)

    def _close(self, failing: bool) -> None:
        try:
            self._loop_runner.close()
        finally:
            self._launch.shutdown.close(failing=failing)

    def __repr__(self) -> str:
        return f"Checkpointer({self._launch.run.uri!r})"


def get_launch(checkpointer: object, integration: str) -> Launch:
    """Return the launch of the `checkpointer` that was passed to `integration`."""
    if not isinstance(checkpointer, Checkpointer):
        raise ConfigError(
            f"{integration} takes a cloudckpt.Checkpointer, and got a {type(checkpointer).__name__}. "
            "Pass cloudckpt.Checkpointer(uri)."
        )
    return checkpointer._launch
