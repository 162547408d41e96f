"""The keys of a run's objects."""

import re

LOG_PREFIX, MANIFEST_PREFIX, DATA_PREFIX, INDEX_PREFIX = "log/", "manifests/", "data/", "index/"
ANNOTATION_PREFIX = "marks/"  # `annotations.py` defines the keys under this prefix
RUN_PREFIXES = LOG_PREFIX, MANIFEST_PREFIX, DATA_PREFIX, ANNOTATION_PREFIX, INDEX_PREFIX

_KEY_PATTERNS = {
    LOG_PREFIX: re.compile(r"log/([0-9]{12})\.json"),
    MANIFEST_PREFIX: re.compile(r"manifests/([0-9]{12})-[0-9a-f]{16}\.json"),
    DATA_PREFIX: re.compile(r"data/([0-9]{12})-[0-9a-f]{16}"),
    INDEX_PREFIX: re.compile(r"index/([0-9]{12})-[0-9a-f]{16}\.json"),
}


def format_record_key(sequence_number: int) -> str:
    return f"{LOG_PREFIX}{sequence_number:012d}.json"


def format_manifest_key(sequence_number: int, unique_id: str) -> str:
    return f"{MANIFEST_PREFIX}{sequence_number:012d}-{unique_id}.json"


def format_data_key(sequence_number: int, unique_id: str) -> str:
    return f"{DATA_PREFIX}{sequence_number:012d}-{unique_id}"


def format_index_key(sequence_number: int, unique_id: str) -> str:
    return f"{INDEX_PREFIX}{sequence_number:012d}-{unique_id}.json"


def parse_sequence_number(key: str, prefix: str) -> int | None:
    """Return the sequence number in `key`, or None if it is not a valid key under `prefix`."""
    match = _KEY_PATTERNS[prefix].fullmatch(key)
    return int(match[1]) if match else None


def is_valid_key(key: str, prefix: str) -> bool:
    return parse_sequence_number(key, prefix) is not None


def is_at_or_before(key: str, last_sequence_number: int) -> bool:
    """Whether `key` is a run key up to `last_sequence_number`. Later keys belong to a save in progress."""
    numbers = (parse_sequence_number(key, prefix) for prefix in _KEY_PATTERNS)
    return any(number is not None and number <= last_sequence_number for number in numbers)
