"""Parsing and formatting of single values: numbers, sizes, durations and choices."""

import difflib
import math
import numbers
import os
import re
import sys
from collections.abc import Collection, Iterable
from datetime import timedelta

from cloudckpt._errors import ConfigError, truncate_middle

type Duration = str | float | timedelta

_MAX_SECONDS = 1e9  # 31 years. The timers of locks, sockets and gloo overflow at 292.
_SECONDS_PER_UNIT = {
    name: seconds
    for names, seconds in [
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    ]
    for name in names.split()
}
_DURATION_TERM = r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]+)\s*"


def format_value(value: object) -> str:
    """Format an invalid value for a message. With YAML aliases, a container's repr can take gigabytes."""
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        return "a number that large"
    if isinstance(value, str | numbers.Number | timedelta | os.PathLike | None):
        return truncate_middle(repr(value), 200)
    return f"a {type(value).__name__}"


def _make_value_error(name: str, value: object, advice: str) -> ConfigError:
    return ConfigError(f"{name} cannot be {format_value(value)}. {advice}")


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def coerce_to_text(value: object) -> str:
    """Return `value` as a string, or a description if it is a container or a huge integer."""
    if isinstance(value, Collection | int) and not isinstance(value, str):
        return format_value(value)
    return str(value)


def format_suggestion(word: object, valid: Iterable[str]) -> str:
    """Return a sentence that lists the `valid` choices and suggests the one closest to `word`."""
    valid = sorted(valid)
    matches = difflib.get_close_matches(coerce_to_text(word).lower(), valid, n=1, cutoff=0.4)
    listed = f"Valid: {', '.join(valid)}." if valid else "There are none."
    return f"Did you mean {matches[0]!r}? {listed}" if matches else listed


def validate_keys(kind: str, keys: Iterable[object], valid: Collection[str]) -> None:
    for key in keys:
        if key not in valid:
            raise ConfigError(f"Unknown {kind} {format_value(key)}. {format_suggestion(key, valid)}")


def parse_choice(name: str, value: object, valid: Collection[str]) -> str:
    word = coerce_to_text(value).strip().lower()
    if word not in valid:
        raise _make_value_error(name, value, format_suggestion(value, valid))
    return word


def parse_boolean(name: str, value: object) -> bool:
    return parse_choice(name, value, ("true", "false", "yes", "no", "1", "0")) in ("true", "yes", "1")


def try_parse_number(value: object) -> float | None:
    """Return `value` as a finite float, or None if it is neither such a number nor its text."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def parse_count(name: str, value: object, minimum: int) -> int:
    number = try_parse_number(value)
    if number is None or not number.is_integer() or number < minimum:
        raise _make_value_error(name, value, f"Give a whole number, {minimum} or more.")
    if number >= 2**63:
        raise _make_value_error(name, value, "Give a number that fits in 63 bits.")
    return int(value) if isinstance(value, numbers.Integral) else int(number)


def parse_duration(name: str, value: object) -> float:
    """Parse a duration such as "90s", "10 min" or "1h30m". A bare number is seconds.

    Users write a huge value for "never", so the result is clamped to a length that every timer accepts.
    """
    return min(_parse_seconds(name, value), _MAX_SECONDS)


def parse_timeout(name: str, value: object) -> float:
    """Parse a positive duration, clamped as in `parse_duration`."""
    total = _parse_seconds(name, value)
    if not 0 < total <= 2**63:
        raise _make_value_error(name, value, "Give a duration such as '60s', above 0 and within 63 bits.")
    return min(total, _MAX_SECONDS)


def _parse_seconds(name: str, value: object) -> float:
    total = value.total_seconds() if isinstance(value, timedelta) else try_parse_number(value)
    text = value.strip().lower() if isinstance(value, str) else ""
    if total is None and re.fullmatch(f"(?:{_DURATION_TERM})+", text):
        total = 0.0
        for amount, unit in re.findall(_DURATION_TERM, text):
            if unit not in _SECONDS_PER_UNIT:
                raise ConfigError(
                    f"{name}={format_value(value)} has the unknown unit {format_value(unit)}. "
                    f"{format_suggestion(unit, _SECONDS_PER_UNIT)}"
                )
            total += float(amount) * _SECONDS_PER_UNIT[unit]
    if total is None or total < 0:
        raise _make_value_error(name, value, "Give a duration such as '90s', '10m' or '1h30m'.")
    return total


def parse_duration_with_unit(name: str, value: object) -> float:
    """Parse a duration that must have a unit, because a bare number could mean steps or days."""
    if try_parse_number(value) is not None:
        text = truncate_middle(str(value), 20)
        raise ConfigError(
            f"{name}={format_value(value)} has no unit. Give a duration such as '{text}h' or '{text}d'."
        )
    return parse_duration(name, value)
