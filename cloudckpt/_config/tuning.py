"""Advanced options."""

from dataclasses import dataclass, fields

from cloudckpt._config import values

_MAX_CONCURRENCY = 65536  # the SDKs preallocate a pool entry for every connection


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Concurrency limits and timeouts. Each time is a number of seconds, or a duration such as "10m".

    Args:
        concurrency: The maximum number of concurrent requests of one transfer.
        request_timeout: How long a request may make no progress.
        retry_for: How long a failing request is retried.
        outage_limit: How long `loop` continues training while its saves fail.
        backup_wait: How long `wait`, `close` and the end of `loop` wait for the backup.
        rank_timeout: How long a rank waits for the other ranks.
        grace_period: The time from a preemption signal to termination, which bounds the last retries. 0
            selects the platform's default.
        reuse_for: The age at which unchanged data is uploaded again. 0 disables reuse.
        overlap: Whether to copy parameters and optimizer state during the next step. Only `optimizer.step`
            may then modify them.

    Raises:
        ConfigError: A value is invalid.
    """

    concurrency: int = 16
    request_timeout: float = 60
    retry_for: float = 120
    outage_limit: float = 1800
    backup_wait: float = 300
    rank_timeout: float = 600
    grace_period: float = 0
    reuse_for: float = 86400
    overlap: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is bool:
                parsed: object = values.parse_boolean(name, value)
            elif field.type is int:
                parsed = values.parse_count(name, value, 1)
            elif name.endswith("_timeout"):
                parsed = values.parse_timeout(name, value)
            else:
                parsed = values.parse_duration(name, value)
            object.__setattr__(self, name, parsed)
        object.__setattr__(self, "concurrency", min(self.concurrency, _MAX_CONCURRENCY))
