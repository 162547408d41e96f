"""The exception classes, and the truncation and escaping of error and log messages."""

import logging
import re

_MAX_MESSAGE_LENGTH = 8000
# Control characters other than tab and newline, bidirectional formatting characters, and surrogates.
_UNSAFE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def truncate_middle(text: str, limit: int) -> str:
    """Omit the middle, since a message starts with the failure and ends with the advice."""
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-(limit // 2) :]}"


def sanitize_message(text: str) -> str:
    return _UNSAFE_CHARACTERS.sub(
        lambda match: ascii(match[0])[1:-1], truncate_middle(text, _MAX_MESSAGE_LENGTH)
    )


def _sanitize_log_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (safe := sanitize_message(message)) != message:
        record.msg, record.args = safe, ()
    return True


logging.getLogger("cloudckpt").addFilter(_sanitize_log_record)


class CheckpointError(Exception):
    """The base class of every cloudckpt error.

    Args:
        *args: As for `Exception`. Strings are truncated, and their control characters are escaped.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(sanitize_message(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(CheckpointError):
    """An argument or a setting is invalid, or the API is used incorrectly."""


class NotFoundError(CheckpointError):
    """The store responded, and the requested run, checkpoint or object does not exist."""


class CorruptionError(CheckpointError):
    """Stored data is missing, or differs from what was written."""


class MismatchError(CheckpointError):
    """The state does not match the checkpoint, or differs between ranks."""


class UnsupportedValueError(CheckpointError):
    """The state contains a value that cannot be stored without pickle."""


class StorageError(CheckpointError):
    """The store rejected a request or did not respond.

    Args:
        message: What failed, and how to fix it.
        transient: Whether a later retry may succeed. Also available as an attribute.
    """

    def __init__(self, message: str, *, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class StoreFullError(StorageError):
    """The store is out of space, so deleting something may help."""


class FencedError(CheckpointError):
    """Another writer has claimed the run, so this writer can never commit again."""


class Preempted(SystemExit):
    """The job was preempted and has saved. Exits with status 143, so that schedulers requeue it."""

    def __init__(self) -> None:
        super().__init__(143)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # process pools pickle what a worker raises


class PreemptedUnsaved(Preempted, StorageError):
    """The job received a preemption signal during an outage, and its last save failed.

    It has both base classes, since the scheduler must requeue the job and the caller must see the failure.
    """

    transient = True

    def __init__(self) -> None:
        SystemExit.__init__(self, 143)

    def __str__(self) -> str:
        return f"Preempted, and the last save or its backup failed. Relaunch the job. {self.__cause__}"


class Interrupted(CheckpointError):
    """A preemption signal has cancelled work that is no longer useful. Never propagates to the user."""
