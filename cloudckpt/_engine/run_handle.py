"""A rank's handle on its run, and the claim that makes rank 0 the run's only writer."""

import atexit
import logging
import multiprocessing
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Protocol

from cloudckpt._engine.monitoring import LaunchMonitor
from cloudckpt._engine.ranks import RankGroup
from cloudckpt._engine.resume_policy import ResumePolicy
from cloudckpt._errors import ConfigError, FencedError, NotFoundError, StorageError
from cloudckpt._format.records import Claimant, LogRecord, RetentionRules
from cloudckpt._repository.log.catalog import CheckpointSelector, LogHeads
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.run_writer import RunWriter, SaveTarget, get_or_create_run_id
from cloudckpt._repository.runtime import PreemptionStatus
from cloudckpt._repository.transfer.fallback import read_exact_checkpoint
from cloudckpt._repository.transfer.reader import CheckpointReader

_log = logging.getLogger("cloudckpt")


class PreemptionFlag(PreemptionStatus, Protocol):
    """What the engine needs of the preemption handling in the layer above it."""

    def reset(self) -> None:
        """Clear the preemption of a training session that has ended."""

    def flush_at_exit(self, writer: RunWriter) -> None:
        """Finish the background work of a `writer` that was never closed."""


class RunHandle:
    """One rank's access to a run. Only rank 0 reads and writes the log, so only it ever has a `writer`."""

    def __init__(
        self,
        resume: ResumePolicy,
        rules: RetentionRules,
        backup_every: float,
        ranks: RankGroup,
        preemption: PreemptionFlag,
        monitor: LaunchMonitor,
    ) -> None:
        self.catalog, self.resume, self.rules = resume.catalog, resume, rules
        self.uri, self.tuning = self.catalog.primary.uri, self.catalog.primary.tuning
        self._ranks, self._preemption, self._monitor = ranks, preemption, monitor
        self._backup_every = backup_every
        self._shared_locations: set[bool] = set()  # `is_backup` of those that all ranks are known to share
        self.writer: RunWriter | None = None
        self.is_closed = False
        self._claim_record: LogRecord | None = None
        # Set only after a restore that succeeded, so that a save cannot restart the run after a failure.
        self.restored_heads: LogHeads | None = None
        self.restored_id: str | None = None
        self._exit_handler: Callable[[], None] | None = None

    @property
    def run_id(self) -> str:
        """This uses no collective, so a single rank may read it."""
        return self._claim_record.run if self._claim_record else get_or_create_run_id(self.catalog)

    def claim(self, first_step: int | None = None) -> None:
        """Claim the run on all ranks, once. A save passes `first_step`, in case no restore preceded it."""
        if self.is_closed:
            raise ConfigError(f"The Checkpointer of {self.uri} is closed. Make a new one.")
        if self._claim_record:
            return
        _reject_reimported_script(self.uri)
        self._ranks.require_unchanged_size(self.uri)
        communicator = self._ranks.communicator
        claim = partial(self._claim_on_coordinator, first_step)
        record, target = communicator.run_on_coordinator("claim", claim)
        with ExitStack() as cleanup:
            self.open_target(target, cleanup)
        self.rules = record.rules  # these inherit the run's best metric if this launch set none
        self._claim_record = record

    def _claim_on_coordinator(self, first_step: int | None) -> tuple[LogRecord, SaveTarget]:
        if self.writer is None:
            monitor, rank_count = self._monitor, self._ranks.communicator.size
            # A custom loop restores and trains before its first save claims the run.
            started_at = monitor.started_at or self.catalog.primary.runtime.now()
            heads = self.catalog.read_heads()
            if self.restored_heads is None:
                self.resume.reject_silent_restart(heads, first_step)
            self.writer = RunWriter(
                self.catalog,
                heads,
                self.rules,
                self._preemption,
                restored=self.restored_heads,
                rolls_back=self.resume.rollback_target is not None,
                claimant=Claimant(time=started_at, host=socket.gethostname(), ranks=rank_count),
                backup_every=self._backup_every,
                on_backed_up=lambda s, seconds: monitor.enqueue_event("backed_up", s.step, s, seconds),
            )
            if self.rules.keep_every and not self.rules.is_pruning_enabled:
                _log.warning("keep_every alone deletes nothing. To prune, set keep_last or keep_within too.")
            self._exit_handler = atexit.register(partial(self._preemption.flush_at_exit, self.writer))
        return self.writer.last_record, self.writer.save_target

    def open_target(self, target: SaveTarget, cleanup: ExitStack) -> Location:
        """Return this rank's access to the `target` that rank 0 has selected. All ranks must call this.

        Ranks that write to different locations would commit a checkpoint that none can restore, so the first
        use of a location raises unless every rank finds rank 0's record there.
        """
        location = self.catalog.locations[-1 if target.is_backup else 0]
        if self.writer:
            location = self.writer.target.location  # its transaction has set the timeout
        elif target.may_fail_over:
            location = location.fork()
            cleanup.enter_context(location.cancel_if_stalled())
        if target.is_backup not in self._shared_locations:
            with self._ranks.communicator.run_collective("find the claim"):
                if not self.writer:
                    _require_same_location(location, target)
            self._shared_locations.add(target.is_backup)
        return location

    def prepare_retry(self, error: StorageError | FencedError) -> bool:
        """Return on all ranks whether to attempt a failed save again. It may then have another target."""

        def prepare() -> bool:
            assert self.writer is not None
            return self.writer.prepare_retry(error)

        return self._ranks.communicator.run_on_coordinator("failed attempt", prepare)

    def read_locally[T](self, which: CheckpointSelector, consume: Callable[[CheckpointReader], T]) -> T:
        """`consume` a checkpoint on this rank only, without any effect on the launch."""
        return read_exact_checkpoint(self.catalog, which, consume)

    def reclaim_space(self) -> None:
        """Prune now, on rank 0. Until the first commit, a relaunch would need the restored checkpoint."""
        assert self.writer is not None
        spared_id = None if self.writer.has_committed else self.restored_id
        self.writer.reclaim_space({spared_id} if spared_id else ())

    def close(self) -> None:
        self.is_closed = True
        if self.writer and self._exit_handler:
            self.writer.close()
            atexit.unregister(self._exit_handler)


def _reject_reimported_script(uri: str) -> None:
    """Under spawn and forkserver, a child process imports the script. Its claim would fence its parent."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise ConfigError(
            f"A child process, such as a DataLoader worker, cannot train or save in {uri} while it imports "
            'the script. Move the training code under `if __name__ == "__main__":`.'
        )


def _require_same_location(location: Location, target: SaveTarget) -> None:
    with suppress(NotFoundError):
        if location.read_record(target.sequence_number).nonce == target.nonce:
            return
    problem = (
        f"{location.uri} is not the location that rank 0 writes to. Give every rank the same URI, of a "
        "bucket or of a directory that all machines share."
    )
    if target.is_backup:  # this is valid for replication, so the job may wait for its primary
        raise StorageError(f"The job cannot fail over to its backup: {problem}")
    raise ConfigError(problem)
