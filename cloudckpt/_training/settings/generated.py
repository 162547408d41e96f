"""Distinguishes a value that a script generates at each launch from one that its user has edited.

Both differ from the previous launch's. The launches' inputs decide where they can. If an input has changed
and does not contain the value, which may then derive from the edit, the value's key and form decide.
"""

import datetime
import math
import os
import re
import socket
import tempfile
import uuid
from collections.abc import Iterable
from functools import lru_cache
from numbers import Real
from pathlib import PurePath
from typing import Any

import torch

from cloudckpt._training.settings import inputs

MAX_EDITED_ITEMS = 16

_COUNT_KEY = re.compile(r"(.*_)?(steps|iters|iterations|updates|tokens|samples|size|length|every|interval)")
_GENERATED_TEXT = re.compile(
    r"^(cpu|cuda|mps|xpu|xla)(:\d+)?$"
    r"|\d{6}|\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d"  # a job number, a date or a time
    r"|(?<![a-z0-9])(?=[a-z0-9]{8})[a-z0-9]*\d[a-z]+\d"  # a random id, in which digits and letters alternate
    r"|(?<![a-z0-9])(?=[a-f]*\d)[a-f0-9]{6,}(?![a-z0-9])"  # a hexadecimal id
    r"|(^|/)tmp[a-z0-9_]{8}",  # a name from `tempfile`
    re.IGNORECASE,
)
_GENERATED_TYPES = (datetime.date, datetime.time, uuid.UUID, torch.device)
_COMMON_SEEDS = {*range(100), 123, 456, 1234, 1337, 3407}
_RESTART_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
_DECLARATION_WORDS = {"type", "default", "int", "float", "str"}


class LaunchContext:
    """How this launch differs from the one that stored `record`, which is None for release 1.1."""

    def __init__(self, record: str | None, is_new_job: bool, rank_ratio: float, step: int | None) -> None:
        self.rank_ratio = rank_ratio  # this launch's world size divided by the checkpoint's
        self.known_step = step  # the restored step, if the script has read the run before it built its state
        is_same_process = str(record).split()[:1] == inputs.create_record().split()[:1]
        self.is_unchanged = not (is_same_process or is_new_job) and inputs.is_unchanged(record or "")
        self.needs_literal = self.is_unchanged or not (record or is_new_job)  # no derived value applies
        files = [] if is_same_process else list(inputs.read_files().values())
        hashed, self._unhashed_variables = inputs.split_variables(files)
        # Each of these may have changed.
        self._variables = "" if self.is_unchanged else hashed
        self._files = "" if self.is_unchanged else "\0".join(files)

    def has_literal(self, key: Any, old: Any, new: Any) -> bool:
        """Whether an input that may have changed assigns `new` to `key`, or has `new` instead of `old`."""
        texts, unhashed = [self._files, self._variables], [self._unhashed_variables]
        if _is_wrapper_value(key, old, new):
            texts, unhashed = [self._files], []
        is_distinctive = len(str(new)) > 2 and not isinstance(new, bool | None)
        assignment = f"{key} {new}" if isinstance(key, str) and new != "" else ""
        is_assigned = _contains(texts + unhashed, assignment, prefixes=" _")
        return is_assigned or (is_distinctive and _contains(texts, new) and not _contains(texts, old))

    def is_generated(self, key: Any, old: Any, new: Any) -> bool:
        """Whether the change from `old` to `new` at `key` looks like one that the user has not made."""
        name = inputs.to_snake_case(key)
        if inputs.LAUNCH_KEY.fullmatch(name) or self.follows_step(old, new):
            return True
        if name.endswith(("seed", "seeds")) and type(old) is type(new) is int:
            is_listed = all(_contains(inputs.read_files().values(), seed) for seed in (old, new))
            is_derived = self.known_step is not None or _follows_restart_count(old, new)
            return is_derived or not (is_listed or _is_chosen_seed(old, new))
        if isinstance(old, list | tuple | set) and isinstance(new, list | tuple | set):
            is_shuffled = old != new and sorted(map(repr, old)) == sorted(map(repr, new))
            pairs = (pair for pair in zip(old, new, strict=False) if pair[0] != pair[1])
            is_data = min(len(old), len(new)) > MAX_EDITED_ITEMS
            return is_shuffled or is_data or any(self.is_generated(key, *pair) for pair in pairs)
        if isinstance(old, Real) and isinstance(new, Real):
            if any(isinstance(number, int) and number.bit_length() > 64 for number in (old, new)):
                return True  # it may not fit a float
            return self.is_generated_number(float(old), float(new), is_count=bool(_COUNT_KEY.fullmatch(name)))
        return _is_generated_value(old) or _is_generated_value(new)

    def is_generated_number(self, old: float, new: float, *, is_count: bool = False) -> bool:
        """Whether the number may derive from the world size, the restart count, a clock or a generator."""
        if self.rank_ratio != 1:
            factors = (self.rank_ratio**exponent for exponent in (1, -1, 0.5, -0.5))
            # A count may be any function of the world size, such as `total // world_size - warmup`.
            if min(old, new) >= 1 or _has_many_digits(new):
                return True
            if any(math.isclose(new, old * factor, rel_tol=0.02) for factor in factors):
                return True
        if _follows_restart_count(old, new):
            return True
        is_exact_count = is_count and new.is_integer() and abs(new) < 1e9
        return _has_many_digits(old) and _has_many_digits(new) and not is_exact_count

    def follows_step(self, old: Any, new: Any) -> bool:
        """Whether `new` may derive from the checkpoint, like `start_step`, `steps_left` or `best_loss`."""
        if self.known_step is None:
            return False
        if isinstance(old, int) and isinstance(new, int):
            is_remainder = old - new <= self.known_step + 1 or (old - new) % max(self.known_step, 1) == 0
            return abs(old) <= 1 or (new < old and is_remainder)
        if isinstance(old, float) and isinstance(new, float):
            return math.isinf(old) or _has_many_digits(new)
        return old is None or (isinstance(old, str | list) and not old)


def is_job_setting(key: Any, value: Any) -> bool:
    """Whether a change makes another job. A wrapper script may pass a new job id or date to each launch."""
    return not (inputs.LAUNCH_KEY.fullmatch(inputs.to_snake_case(key)) or _is_generated_value(value))


def _is_wrapper_value(key: Any, old: Any, new: Any) -> bool:
    """Whether a shell may have generated the value, as in `--seed $RANDOM` or `--run-id $(uuidgen)`."""
    name = inputs.to_snake_case(key)
    is_launch_key = bool(inputs.LAUNCH_KEY.fullmatch(name))
    if type(old) is type(new) is int:
        is_random = is_launch_key or (name.endswith("seed") and not _is_chosen_seed(old, new))
        return max(old, new) >= 1000 and (is_random or (new >= 1e9 and new % 1000 != 0))  # or a time
    return (is_launch_key or bool(inputs.OUTPUT_KEY.fullmatch(name))) and _is_generated_value(new)


def _is_chosen_seed(old: int, new: int) -> bool:
    return abs(new - old) <= 10 or {old, new} <= _COMMON_SEEDS


def _follows_restart_count(old: float, new: float) -> bool:
    texts = (os.environ.get(name, "") for name in _RESTART_VARIABLES)
    return new - old in range(1, max(int(text) if text.isdecimal() else 0 for text in texts) + 1)


def _is_generated_value(value: Any) -> bool:
    if isinstance(value, str | PurePath):
        text = str(value)
        has_host = re.search(rf"\b{re.escape(socket.gethostname())}\b", text)
        return bool(has_host or _GENERATED_TEXT.search(text)) or text.startswith(f"{tempfile.gettempdir()}/")
    return isinstance(value, _GENERATED_TYPES)


def _has_many_digits(number: float) -> bool:
    digits = f"{abs(number):.11e}".partition("e")[0].replace(".", "").rstrip("0")  # without rounding errors
    if number.is_integer():
        return len(digits) >= 5 and (number % 1024 != 0 or abs(number) > 2**30)
    return len(digits) >= 7


def _contains(texts: Iterable[str], value: Any, prefixes: str = " ") -> bool:
    literal = _normalize_text(str(value)).lstrip()
    return bool(literal) and any(p + literal in _normalize_text(text) for text in texts for p in prefixes)


@lru_cache(maxsize=4096)
def _normalize_text(text: str) -> str:
    """Return the tokens between spaces. `--max-lr=1e-2` and `max_lr: float = 0.01` end in the same ones."""
    tokens = re.findall(r"(-?\d[\d_]*+\.?\d*+(?:[eE][-+]?\d+)?)(?![\w./-])|([\w./-]+)", text)
    words = (inputs.to_snake_case(word) or repr(float(number.replace("_", ""))) for number, word in tokens)
    return f" {' '.join(word for word in words if word not in _DECLARATION_WORDS)} "
