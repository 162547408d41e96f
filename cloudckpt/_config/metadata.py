"""Validation of the user's metadata, which is stored with each checkpoint."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import date, time
from typing import Any

from cloudckpt._config.settings import IntegerText
from cloudckpt._config.values import format_value
from cloudckpt._errors import ConfigError

_MAX_BYTES = 16 << 10  # every record of the log repeats it
_MAX_DEPTH = 16
_ADVICE = "Put anything else in the state."


def parse_metadata(metadata: object) -> dict[str, Any]:
    """Return a copy as JSON values, so that later changes to the caller's dict have no effect."""
    if metadata is None:
        return {}
    if not isinstance(metadata, Mapping):
        raise ConfigError(f"metadata is a {type(metadata).__name__}. Give a dict, such as {{'git': sha}}.")
    remaining_bytes = _MAX_BYTES  # decremented during traversal, since YAML aliases can expand without bound
    size_error = ConfigError(f"metadata may take {_MAX_BYTES} bytes as JSON, {_MAX_DEPTH} deep. {_ADVICE}")

    def convert(value: object, path: str, depth: int) -> Any:
        nonlocal remaining_bytes
        remaining_bytes -= 1 + (len(value) if isinstance(value, str) else 0)
        if remaining_bytes < 0 or depth > _MAX_DEPTH:
            raise size_error
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, date | time):  # TOML has these types, where YAML and JSON give text
            return value.isoformat()
        if isinstance(value, IntegerText) and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value):
            return int(value)
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            remaining_bytes -= sum(map(len, value))
            return {
                key: convert(item, f"{path}[{format_value(key)}]", depth + 1) for key, item in value.items()
            }
        if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
            return [convert(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
        raise ConfigError(
            f"{path} is a {type(value).__name__} that JSON cannot hold. Give text, numbers, lists, or dicts "
            "whose keys are text."
        )

    try:
        text = json.dumps(convert(metadata, "metadata", 0), ensure_ascii=False, allow_nan=False).encode()
    except ValueError as error:
        raise ConfigError(f"metadata cannot be written as JSON: {error}. {_ADVICE}") from None
    if len(text) > _MAX_BYTES:
        raise size_error
    parsed: dict[str, Any] = json.loads(text)
    return parsed
