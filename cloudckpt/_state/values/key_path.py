"""The path of a value in the state, and its format in messages."""

from typing import Any

from cloudckpt._errors import UnsupportedValueError

type KeyPath = tuple[Any, ...]  # the keys and indices that lead from the state to a value


def format_key_path(path: KeyPath) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def make_unsupported_error(path: KeyPath, description: str, advice: str) -> UnsupportedValueError:
    return UnsupportedValueError(f"Cannot save {format_key_path(path)}: it is {description}. {advice}.")
