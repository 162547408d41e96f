"""Log records: the writer of a location, its retention rules, and its latest commit with its metrics."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from cloudckpt._errors import ConfigError
from cloudckpt._format import keys

MAX_RECORD_BYTES = 1 << 20

type NonNegativeInt = Annotated[int, Meta(ge=0, le=2**63 - 1)]
type PositiveInt = Annotated[int, Meta(ge=1, le=2**63 - 1)]
type UnixTime = Annotated[float, Meta(ge=0, le=2e11)]  # Unix seconds, within the years that datetime knows
type Seconds = Annotated[float, Meta(ge=0, le=1e15)]
type HexId = Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
type Metric = float | str  # a string for what JSON lacks: "nan", "inf" or "-inf"
type Metrics = dict[str, Metric]

_MAX_METRICS, _MAX_NAME_BYTES = 500, 256  # metrics are stored in log records, which must stay small


def require_numeric_metrics(metrics: Metrics) -> None:
    if any(type(value) is str and value not in ("nan", "inf", "-inf") for value in metrics.values()):
        raise ValueError("a metric is not a number")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """One committed checkpoint.

    Attributes:
        id: 16 hexadecimal digits, which are the same in every copy of the checkpoint.
        step: The step at which it was saved.
        metrics: The metrics that were saved with it or added later.
        created: When it was saved, in UTC.
        final: Whether it was saved at the end of the run.
        size: The bytes of its tensors.
        uploaded_bytes: The bytes that its save uploaded. The rest was reused.
        finite: Whether its parameters are free of NaN and inf, or None if that is unknown.
        metadata: The metadata that was saved with it.
        tags: The names of its tags.
    """

    id: str
    step: int
    metrics: Mapping[str, float] = field(hash=False)
    created: datetime
    final: bool
    size: int
    uploaded_bytes: int
    finite: bool | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)
    tags: tuple[str, ...] = field(default=(), hash=False)


class FailureStatistics(Struct, frozen=True, kw_only=True):
    """Totals over all launches up to one save, from which `every="auto"` computes its interval."""

    uptime: Seconds = 0.0
    crashes: NonNegativeInt = 0  # launches that ended with neither a final save nor one on preemption
    save_cost: Seconds | None = None  # the training time that one save costs


class Claimant(Struct, frozen=True, kw_only=True):
    """The launch that claims a run. Its claims and its checkpoints all store this, which links them."""

    time: UnixTime
    host: str
    ranks: PositiveInt


class Timings(Struct, frozen=True, kw_only=True):
    """One launch's measurements up to a save. They are cumulative, so a lost save loses none."""

    first_step: NonNegativeInt | None = None  # the step at which its training began, if known
    restore: Seconds = 0.0
    saves: NonNegativeInt = 0  # started so far, including this one
    stall: Seconds = 0.0  # the total time for which saves blocked training
    save: Seconds = 0.0  # the duration of this save, up to its commit


class Summary(Struct, frozen=True, kw_only=True):
    """A checkpoint's metadata, without its content. Copies differ only in `uploaded_bytes`."""

    id: HexId
    step: NonNegativeInt
    launch: NonNegativeInt = 0  # 0 in format version 1, which did not number launches
    generation: PositiveInt
    created: UnixTime
    metrics: dict[str, Metric] = {}
    final: bool = False
    stopped: bool = False  # by `stop()`: a relaunch has nothing to do
    best: bool = False  # saved with `best=True`
    resume: str | None = None  # the rollback that led here, which a relaunch must not repeat
    preempted: bool = False  # saved after a preemption signal, so the job lost no later work
    finite: bool | None = None  # whether the parameters are free of NaN and inf, if that is known
    has_nan: bool | None = None  # whether they hold NaN, if that is known. Inf alone may be deliberate
    mid_step: bool = False  # saved inside a step, at a loop's exit or a `report`, so a relaunch skips it
    metadata: dict[str, Any] = {}
    claimant: Claimant | None = None
    timings: Timings | None = None
    failure_statistics: FailureStatistics | None = msgspec.field(default=None, name="experience")
    size: NonNegativeInt = 0
    uploaded_bytes: NonNegativeInt = 0
    tags: tuple[str, ...] | UnsetType = UNSET  # never stored: `AnnotationView` fills it in

    def __post_init__(self) -> None:
        require_numeric_metrics(self.metrics)

    def __str__(self) -> str:
        return f"step {self.step} ({self.id})"

    @property
    def sort_key(self) -> tuple[int, int, float]:
        """Orders by the checkpoint's own numbers. A later launch is newer, however few saves it has made.

        The creation time decides only between two jobs that never saw each other's checkpoints.
        """
        return self.launch, self.generation, self.created

    def to_checkpoint(self) -> Checkpoint:
        return Checkpoint(
            id=self.id,
            step=self.step,
            metrics={name: float(value) for name, value in self.metrics.items()},
            created=datetime.fromtimestamp(self.created, UTC),
            final=self.final,
            size=self.size,
            uploaded_bytes=self.uploaded_bytes,
            finite=self.finite,
            metadata=copy.deepcopy(self.metadata),
            tags=self.tags or (),
        )


class Commit(Struct, frozen=True):
    """The copy of a checkpoint in one location."""

    manifest: str
    summary: Summary
    # The launch that made this commit, or an ancestor of it, the latest commit of a backup.
    replicated_by: NonNegativeInt = msgspec.field(default=0, name="shipped_by")

    def __post_init__(self) -> None:
        if not keys.is_valid_key(self.manifest, keys.MANIFEST_PREFIX):
            raise ValueError(f"{self.manifest!r} is not the key of a manifest")

    @property
    def sequence_number(self) -> int:
        return keys.parse_sequence_number(self.manifest, keys.MANIFEST_PREFIX) or 0

    @property
    def copy_id(self) -> tuple[int, str]:
        return self.sequence_number, self.summary.id

    @property
    def effective_launch(self) -> int:
        """The launch number by which it is ordered (rule 8)."""
        return max(self.summary.launch, self.replicated_by)

    @property
    def is_adopted(self) -> bool:
        """Whether it is ordered under a later launch than the one in its summary."""
        return self.replicated_by > self.summary.launch

    @property
    def sort_key(self) -> tuple[int, int, int, float]:
        """Orders the commits of one location. Adopted commits precede the adopting launch's own saves."""
        return self.effective_launch, *self.summary.sort_key

    def with_min_launch(self, launch: int) -> "Commit":
        """Return this commit with an effective launch of at least `launch`."""
        return Commit(self.manifest, self.summary, launch) if launch > self.effective_launch else self


class RetentionRules(Struct, frozen=True, kw_only=True):
    """Which checkpoints are retained, and how the best one is selected."""

    keep_last: PositiveInt | None = None
    keep_best: NonNegativeInt = 1
    keep_every: PositiveInt | None = None
    keep_within: Annotated[float, Meta(ge=0)] | None = None
    best_metric: str | None = None
    best_mode: Literal["min", "max"] = "min"

    @property
    def is_pruning_enabled(self) -> bool:
        return self.keep_last is not None or self.keep_within is not None


class BackupLink(Struct, frozen=True, kw_only=True):
    """The two locations of a job. Both logs store this, so each shows which of the two it is (rule 15)."""

    primary: str
    backup: str
    needs_options: bool = False  # the URI alone does not open the backup
    host: str | None = None  # of the backup's endpoint, if the job's environment configured one


class LogRecord(Struct, frozen=True, kw_only=True):
    """One log entry: a claim if `claim == sequence_number`, otherwise the commit of `new_commit`."""

    version: int
    run: HexId
    sequence_number: NonNegativeInt = msgspec.field(name="slot")
    claim: NonNegativeInt  # the sequence number of the claim of this record's writer
    launch: NonNegativeInt = 1  # the highest launch number seen in this location; version 1 counts as one
    nonce: HexId
    latest_commit: Commit | None = msgspec.field(name="tip")
    added: Commit | None = None  # an older checkpoint, which leaves `latest_commit` unchanged
    rules: RetentionRules
    trained: bool  # a training job has written here, and may still be running
    claimant: Claimant | None = None  # if this record's writer is a training job
    guessed: bool = False  # `latest_commit` came from a corrupted log, so its data may be being collected
    removing: bool = False  # `cloudckpt rm` is deleting the run, so its remains must not be used
    backup_best: Summary | None = None  # the run's best, while only the backup holds it
    link: BackupLink | None = None  # of the last training job, if that had a backup

    @property
    def is_run_id_only(self) -> bool:
        """Whether `get_or_create_run_id` wrote this first record. It has no writer, so it fences nobody."""
        return self.sequence_number == self.launch == 0 and not self.trained

    @property
    def new_commit(self) -> Commit | None:
        """The checkpoint that this record commits."""
        return None if self.claim == self.sequence_number else self.added or self.latest_commit


def parse_metrics(metrics: Mapping[str, Any]) -> Metrics:
    validate_metric_count(metrics)
    parsed: Metrics = {}
    for name, value in metrics.items():
        validate_metric_name(name)
        try:
            if isinstance(value, str | bytes):
                raise TypeError
            number = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise make_non_numeric_error(name, value) from None
        parsed[name] = number if math.isfinite(number) else str(number)
    return parsed


def validate_metric_count(metrics: Mapping[str, Any]) -> None:
    if len(metrics) > _MAX_METRICS:
        raise ConfigError(f"A save takes at most {_MAX_METRICS} metrics. Put the others in the state.")


def is_valid_metric_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and len(name.encode()) <= _MAX_NAME_BYTES


def validate_metric_name(name: object) -> None:
    if not is_valid_metric_name(name):
        raise ConfigError(
            f"{name!r} cannot name a metric. Use printable text of up to {_MAX_NAME_BYTES} bytes."
        )


def make_non_numeric_error(name: str, value: object) -> ConfigError:
    return ConfigError(
        f"The metric {name!r} is a {type(value).__name__}. Give one number, or a tensor with one."
    )
