"""The `preemption_signals` setting, and its default."""

import os
import signal
from collections.abc import Iterable, Mapping

from cloudckpt._config.values import coerce_to_text, format_value
from cloudckpt._errors import ConfigError

# No handler can defer these, or they report a fault or a child's exit.
_RESERVED_NAMES = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT", "SIGCHLD")


def _find_signal(value: object) -> int | None:
    """Return the number of the signal `value`, which is a number or a name such as "SIGTERM" or "term"."""
    text = coerce_to_text(value).strip().upper()
    by_number = {str(int(number)): number for number in signal.valid_signals()}
    return by_number.get(text) or signal.Signals.__members__.get("SIG" + text.removeprefix("SIG"))


def get_submitit_signal() -> int | None:
    """Return the signal on which submitit requeues this job, or None if submitit has not launched it."""
    name = os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")
    return _find_signal(name) if "SUBMITIT_EXECUTOR" in os.environ else None


def parse_preemption_signals(value: object) -> frozenset[int]:
    """Parse a list of signals, one signal, or a text with commas. None selects the default."""
    if value is None:
        return frozenset(filter(None, (signal.SIGTERM, signal.SIGUSR1, get_submitit_signal())))
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    numbers = set()
    for item in value if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes) else [value]:
        number = item if isinstance(item, signal.Signals) else _find_signal(item)
        if number is None or number in map(_find_signal, _RESERVED_NAMES):
            raise ConfigError(
                f"preemption_signals cannot include {format_value(item)}. Give names or numbers of signals, "
                f"such as ['SIGTERM', 'SIGUSR2'], other than {', '.join(_RESERVED_NAMES)}."
            )
        numbers.add(number)
    return frozenset(numbers)
