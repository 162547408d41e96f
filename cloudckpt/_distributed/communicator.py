"""Collectives between the ranks of a job, over cloudckpt's own gloo groups: per save, and per step."""

import logging
import os
import pickle  # between the ranks of one job only, as in torch's own object collectives
import socket
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from cloudckpt._distributed.rendezvous import WARNING_TIMEOUT_FRACTION, Rendezvous
from cloudckpt._errors import CheckpointError, ConfigError, StorageError, StoreFullError

_log = logging.getLogger("cloudckpt")

_SINGLE_RANK_HINT = "If only one rank uses this Checkpointer, pass distributed=False."
_EXIT_TIMEOUT_SECONDS = 30
_inherited_groups: list[object] = []  # in a forked child: the parent's groups, which it must never free

# Plain ints, since enum.Flag would cost more than all the rest of a step without a save.
PREEMPT, SAVE, STOP, EVALUATED, SAVE_FAILED, _NOT_URGENT, _CONTINUES, _EXITS = (1 << bit for bit in range(8))


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


class Communicator:
    """Runs collectives among the ranks that save together. Without a process group there is one rank."""

    def __init__(self, distributed: bool, timeout: float) -> None:
        self.rank, self.size = (get_rank(), get_world_size()) if distributed else (0, 1)
        self.local_size = 1
        self.timeout = timeout
        self._disconnect_message: str | None = None
        self._has_warned = False
        self.groups: dict[str, Any] = {}  # gloo groups, by name
        if self.size > 1:
            weakref.finalize(self, _release_groups, self.groups, os.getpid())
            rendezvous = Rendezvous(self.rank, self.size, timeout)
            with self.guard_connection(), self._warn_if_slow():
                endpoint = rendezvous.negotiate_endpoint()
            self.groups.update(rendezvous.connect_groups(endpoint))
            hostname = socket.gethostname()
            self.local_size = self.reduce_on_coordinator("start", hostname, Counter)[hostname]

    @property
    def is_disconnected(self) -> bool:
        return self._disconnect_message is not None

    @contextmanager
    def guard_connection(self) -> Iterator[None]:
        """Wrap a gloo call. After one fails, the ranks are permanently out of sync, so later ones raise."""
        if self._disconnect_message:
            raise CheckpointError(self._disconnect_message)
        try:
            with torch.inference_mode(False):  # gloo's threads cannot write to an inference tensor
                yield
        except BaseException as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            self._disconnect_message = (
                f"Rank {self.rank} lost the other ranks: one has died, or did not make the same call within "
                f"rank_timeout ({self.timeout:g} s). Relaunch the job. {_SINGLE_RANK_HINT} ({cause})"
            )
            if isinstance(error, RuntimeError):
                raise CheckpointError(self._disconnect_message) from None
            raise

    @contextmanager
    def run_collective(self, purpose: str) -> Iterator["Collective"]:
        """Wrap a block that every rank runs. If it raises on one rank, it raises on all.

        Inside it, the ranks may `gather` one value each, and rank 0 may call `set_result` to broadcast one.
        """
        collective = Collective(self, purpose)
        if self.size == 1:
            yield collective
            return
        own_error = failure = None
        try:
            try:
                yield collective
            except _RankFailedError:
                raise
            except Exception as error:
                own_error, failure = error, _make_failure(self.rank, error)
            if not collective.has_gathered:
                collective.gather(failure)
            outcome = failure or collective.result
        except _RankFailedError as failed:
            outcome = failed.args[0]
        outcome = self.broadcast_object(outcome if self.rank == 0 else None)
        if isinstance(outcome, _RankFailure) and outcome.rank != self.rank:
            raise outcome.error from own_error
        if own_error is not None:
            raise own_error
        if isinstance(outcome, _RankFailure):
            raise outcome.error
        collective.set_result(outcome)

    def run_on_coordinator[Result](self, purpose: str, call: Callable[[], Result]) -> Result:
        """Run `call` on rank 0 after a barrier. Every rank gets its result or its error."""
        return self.reduce_on_coordinator(purpose, None, lambda _: call())

    def reduce_on_coordinator[Each, Result](
        self, purpose: str, value: Each, merge: Callable[[list[Each]], Result]
    ) -> Result:
        """Rank 0 merges the values of all ranks, and every rank gets the result."""
        with self.run_collective(purpose) as collective:
            if values := collective.gather(value):
                collective.set_result(merge(values))
        result: Result = collective.result
        return result

    def reduce_any(self, purpose: str, flag: bool) -> bool:
        """Return on every rank whether `flag` is set on any."""
        return self.reduce_on_coordinator(purpose, flag, any)

    def gather_object(self, value: object) -> list[Any]:
        """Return every rank's `value` on rank 0, and an empty list on the others."""
        with self.guard_connection():
            group, data = self.groups["saves"], pickle.dumps(value)
            max_length = torch.tensor([len(data)], device="cpu")
            with self._warn_if_slow():
                group.allreduce(max_length, dist.ReduceOp.MAX).wait()
            message = _bytes_to_tensor(data, int(max_length))
            received = [torch.empty_like(message) for _ in range(self.size if self.rank == 0 else 0)]
            options = dist.GatherOptions()
            options.rootRank = 0
            group.gather([received] if received else [], [message], options).wait()
            return [pickle.loads(tensor.numpy().data) for tensor in received]  # pickle ignores the padding

    def broadcast_object(self, value: object) -> Any:
        """Return rank 0's `value` on every rank."""
        with self.guard_connection():
            group, data = self.groups["saves"], pickle.dumps(value)
            length = torch.tensor([len(data)], device="cpu")
            group.broadcast(length, 0).wait()
            tensor = _bytes_to_tensor(data, int(length))
            group.broadcast(tensor, 0).wait()
            return value if self.rank == 0 else pickle.loads(tensor.numpy().data)

    @contextmanager
    def _warn_if_slow(self) -> Iterator[None]:
        def log_warning() -> None:
            self._has_warned = True
            _log.warning("Rank 0 has waited %g s for the other ranks. %s", warning_timeout, _SINGLE_RANK_HINT)

        warning_timeout = WARNING_TIMEOUT_FRACTION * self.timeout
        timer = threading.Timer(warning_timeout, log_warning)
        if self.rank == 0 and not self._has_warned:
            with suppress(RuntimeError):  # the interpreter is exiting
                timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()


class Collective:
    """The messages of one `run_collective` block. After the block, every rank has rank 0's `result`."""

    def __init__(self, communicator: Communicator, purpose: str) -> None:
        self._communicator, self._purpose = communicator, purpose
        self.has_gathered = False
        self.result: Any = None

    def gather[Each](self, value: Each) -> list[Each]:
        """Return every rank's `value` on rank 0, and an empty list on the others."""
        self.has_gathered = True
        if self._communicator.size == 1:
            return [value]
        messages = self._communicator.gather_object((self._purpose, value))
        for rank, (purpose, _) in enumerate(messages):
            if purpose != self._purpose:
                mismatch = ConfigError(
                    f"Rank 0 is at '{self._purpose}' and rank {rank} at '{purpose}'. Every rank must "
                    f"make the same calls in the same order. {_SINGLE_RANK_HINT}"
                )
                raise _RankFailedError(_make_failure(0, mismatch))
        values = [value for _, value in messages]
        for value in values:
            if isinstance(value, _RankFailure):
                raise _RankFailedError(value)
        return values

    def wait_for_all(self) -> bool:
        """A barrier for a block in which only rank 0 has work. It returns True on rank 0 only."""
        return bool(self.gather(None))

    def set_result(self, value: object) -> None:
        self.result = value


class _RankFailure(NamedTuple):
    """A rank's error, in a form that can be sent to the other ranks."""

    rank: int
    error: CheckpointError


class _RankFailedError(Exception):
    """Aborts rank 0's block. Its argument is the `_RankFailure`."""


def _release_groups(groups: dict[str, Any], owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        groups.clear()
    else:
        _inherited_groups.append(groups)  # freeing them would join threads that the child does not have


def _bytes_to_tensor(data: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)


def _make_failure(rank: int, error: Exception) -> _RankFailure:
    is_checkpoint_error = isinstance(error, CheckpointError)
    message = str(error) if is_checkpoint_error else f"{error!r}. That rank has the traceback."
    if not message.startswith("On rank "):  # otherwise it is being forwarded
        message = f"On rank {rank}: {message}"
    if isinstance(error, StorageError):
        error_type = StoreFullError if isinstance(error, StoreFullError) else StorageError
        return _RankFailure(rank, error_type(message, transient=error.transient))
    # A subclass of the user's or a plugin's may take other arguments, or may not be picklable.
    library_types = (base for base in type(error).__mro__ if base.__module__.startswith("cloudckpt."))
    return _RankFailure(rank, (next(library_types) if is_checkpoint_error else CheckpointError)(message))


class FlagReducer:
    """ORs the ranks' flags after each step without a barrier, so that a flag of any rank applies to all.

    A step's flags are reduced while the next step runs, and take effect at its end. They take effect
    immediately only if every rank passes `urgent`. EVALUATED means that the step reported `best_metric`. Such
    a step must be urgent, since the next step changes the evaluated weights. SAVE_FAILED means that a rank
    has seen the background save fail.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._in_flight: tuple[Any, torch.Tensor] | None = None

    def reduce_flags(self, flags: int, urgent: bool) -> int:
        """Send this rank's flags for the step, and return the flags that all ranks act on now."""
        if self._communicator.size == 1:
            return flags
        previous = self._wait_for_result()
        urgent = urgent or bool(previous & (PREEMPT | STOP))  # every rank knows that no step follows
        flags |= _CONTINUES if urgent else _CONTINUES | _NOT_URGENT
        with self._communicator.guard_connection():
            tensor = torch.tensor([flags], device="cpu")
            self._in_flight = self._communicator.groups["flags"].allreduce(tensor, dist.ReduceOp.BOR), tensor
        if urgent and not (current := self._wait_for_result()) & _NOT_URGENT:
            self._in_flight = None
            return previous | current
        return previous

    def agree_on_exit(self) -> bool:
        """Call in place of `reduce_flags` at a `break`. Return whether every rank does so in this step.

        A rank that continues may be blocked in the script's own collective, so the wait for it is short.
        """
        communicator = self._communicator
        if communicator.size == 1:
            return True
        with suppress(CheckpointError):
            if not self._wait_for_result() & _EXITS:
                with communicator.guard_connection():
                    tensor, options = torch.tensor([_EXITS], device="cpu"), dist.AllreduceOptions()
                    options.reduceOp = dist.ReduceOp.BOR
                    options.timeout = timedelta(seconds=min(communicator.timeout, _EXIT_TIMEOUT_SECONDS))
                    communicator.groups["flags"].allreduce([tensor], options).wait()
                self._in_flight = None
                return not int(tensor) & _CONTINUES
        return False

    def wait_for_last_reduction(self) -> None:
        """Wait for the last reduction, which every rank has joined, so that none stays in flight."""
        self._wait_for_result()
        self._in_flight = None

    def _wait_for_result(self) -> int:
        if self._in_flight is None:
            return 0
        work, tensor = self._in_flight
        with self._communicator.guard_connection():
            work.wait()
        flags = int(tensor)
        if flags & EVALUATED and flags & _NOT_URGENT:
            raise ConfigError(
                "Only some ranks reported best_metric in this step. Call report() with it on every rank; "
                "rank 0's value decides."
            )
        return flags
