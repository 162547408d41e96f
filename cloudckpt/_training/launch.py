"""`Launch`, which wires the objects through which `Checkpointer` and every integration use a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cloudckpt._engine.monitoring import Event, LaunchMonitor
from cloudckpt._engine.ranks import RankGroup
from cloudckpt._engine.resume_policy import ResumePolicy
from cloudckpt._engine.run_handle import RunHandle
from cloudckpt._format.records import RetentionRules
from cloudckpt._training.check.probe import select_launch_classes
from cloudckpt._training.preemption.state import PreemptionState
from cloudckpt._training.schedule import Schedule
from cloudckpt._training.session import RestoreRunner, TrainingSession
from cloudckpt._training.shutdown import ShutdownHandler
from cloudckpt._training.state_encoder import StateEncoder


class Launch:
    """One launch of a training job on one rank, from its claim on the run to its exit.

    It only creates the collaborators, and none of them refers back to it.
    """

    def __init__(
        self,
        resume: ResumePolicy,
        rules: RetentionRules,
        backup_every: float,
        schedule: Schedule,
        distributed: bool,
        metadata: dict[str, Any],
        on_event: Callable[[Event], object] | None,
        signals: frozenset[int],
        time_limit: float | None,
    ) -> None:
        tuning, self._schedule = resume.catalog.primary.tuning, schedule
        preemption = self.preemption = PreemptionState(tuning.grace_period, signals, time_limit)
        monitor = self.monitor = LaunchMonitor(on_event)
        ranks = self.ranks = RankGroup(distributed, tuning.rank_timeout, monitor)
        run = self.run = RunHandle(resume, rules, backup_every, ranks, preemption, monitor)
        encoder = self._encoder = StateEncoder(ranks, tuning.concurrency, run.uri)
        saver_class, restorer_class, self._controller_class = select_launch_classes()
        saver = self.saver = saver_class(run, ranks, preemption, monitor, metadata, encoder.capture)
        shutdown = self.shutdown = ShutdownHandler(run, ranks, preemption, monitor, saver)
        executor = restorer_class(run, ranks, monitor)
        self.restorer = RestoreRunner(executor, run, ranks, encoder, saver, preemption, shutdown)
        for location in resume.locations:
            location.store.retry_limit = preemption.get_retry_limit

    @contextmanager
    def training_session(self, *, scheduled: bool = True) -> Iterator[TrainingSession]:
        """Listen for preemption. If `scheduled`, finish training at exit. Otherwise the caller saves.

        A preemption signal that no step has handled raises `Preempted` at exit, without another save.
        """
        run, ranks, monitor, restorer = self.run, self.ranks, self.monitor, self.restorer
        with self.shutdown.handle_preemption() as listener:
            communicator, schedule = ranks.communicator, self._schedule if scheduled else None
            controller = self._controller_class(
                run, communicator, self.preemption, monitor, self.saver, self.shutdown, listener, schedule
            )
            outer, restorer.controller = restorer.controller, controller
            try:
                yield TrainingSession(controller, restorer, self._encoder, ranks, monitor, run.uri)
                if scheduled:
                    controller.finish_training()
            finally:
                restorer.controller = outer
                controller.close()
