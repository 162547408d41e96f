"""Annotations: small objects stored beside the log. The key encodes everything except late metric values."""

import re
from dataclasses import dataclass

from msgspec import Struct

from cloudckpt._errors import ConfigError
from cloudckpt._format.envelope import SIDECAR_FORMAT_VERSION, encode_envelope
from cloudckpt._format.keys import ANNOTATION_PREFIX
from cloudckpt._format.records import Commit, Metrics, require_numeric_metrics

TAG_KIND, METRICS_KIND, UNTAG_KIND, GUARD_KIND = "tag", "metrics", "untag", "gate"
PERMANENT_SEQUENCE_NUMBER = 10**12 - 1  # no log reaches it, so no pruner collects its annotations

_TAG_NAME_PATTERN = r"(?P<name>[A-Za-z0-9][A-Za-z0-9._-]{0,99})"
_COPY_ID_PATTERN = r"(?P<sequence>[0-9]{12})-(?P<checkpoint>[0-9a-f]{16})"
_TIMESTAMP_PATTERN = r"(?P<number>[0-9]{18})"
_ANNOTATION_PATTERN = rf"{ANNOTATION_PREFIX}{_COPY_ID_PATTERN}\.{_TIMESTAMP_PATTERN}-[0-9a-f]{{16}}"
_KEY_PATTERNS = {
    TAG_KIND: re.compile(rf"{_ANNOTATION_PATTERN}\.tag\.{_TAG_NAME_PATTERN}\.json"),
    METRICS_KIND: re.compile(rf"{_ANNOTATION_PATTERN}\.metrics\.json"),
    UNTAG_KIND: re.compile(rf"{ANNOTATION_PREFIX}{_TIMESTAMP_PATTERN}\.untag\.{_TAG_NAME_PATTERN}\.json"),
    GUARD_KIND: re.compile(rf"{ANNOTATION_PREFIX}{_COPY_ID_PATTERN}\.(?P<number>0|[1-9][0-9]{{0,8}})\.gate"),
}


class AnnotationBody(Struct, frozen=True, kw_only=True):
    version: int
    label: str
    metrics: Metrics = {}

    def __post_init__(self) -> None:
        require_numeric_metrics(self.metrics)


@dataclass(frozen=True)
class Annotation:
    """A parsed annotation key. An untag refers to a tag name, and the other kinds to one checkpoint copy."""

    key: str
    kind: str
    number: int  # a deletion guard's index; otherwise a timestamp that orders annotations
    tag_name: str = ""
    sequence_number: int = -1
    checkpoint_id: str = ""

    @property
    def label(self) -> str:
        """The key without its prefix and sequence number, which is the same in every location."""
        rest = self.key.removeprefix(ANNOTATION_PREFIX)
        return rest if self.kind == UNTAG_KIND else rest.partition("-")[2]

    @property
    def copy_id(self) -> tuple[int, str]:
        return self.sequence_number, self.checkpoint_id

    @property
    def is_permanent(self) -> bool:
        """Whether this is a late metric that outlives the copies of its checkpoint."""
        return self.sequence_number == PERMANENT_SEQUENCE_NUMBER

    def with_sequence_number(self, sequence_number: int) -> "Annotation":
        """Return this annotation for the copy of the checkpoint at `sequence_number`."""
        return _parse_valid_key(f"{ANNOTATION_PREFIX}{sequence_number:012d}-{self.label}")

    def encode_body(self, metrics: Metrics | None = None) -> bytes:
        body = AnnotationBody(version=SIDECAR_FORMAT_VERSION, label=self.label, metrics=metrics or {})
        return encode_envelope(body)


def parse_annotation_key(key: str) -> Annotation | None:
    """Return None if `key` is not an annotation key."""
    for kind, pattern in _KEY_PATTERNS.items():
        if match := pattern.fullmatch(key):
            groups = match.groupdict()
            copy_id = int(groups.get("sequence", -1)), groups.get("checkpoint", "")
            return Annotation(key, kind, int(groups["number"]), groups.get("name", ""), *copy_id)
    return None


def make_annotation(commit: Commit, timestamp: int, nonce: str, tag: str | None) -> Annotation:
    """Return a tag named `tag`, or a late metrics annotation if `tag` is None."""
    suffix = f"{TAG_KIND}.{tag}" if tag else METRICS_KIND
    return _parse_valid_key(f"{_format_key_prefix(commit)}.{timestamp:018d}-{nonce}.{suffix}.json")


def make_untag(name: str, timestamp: int) -> Annotation:
    return _parse_valid_key(f"{ANNOTATION_PREFIX}{timestamp:018d}.{UNTAG_KIND}.{name}.json")


def make_deletion_guard(commit: Commit, index: int) -> Annotation:
    return _parse_valid_key(f"{_format_key_prefix(commit)}.{index}.{GUARD_KIND}")


def parse_tag_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(_TAG_NAME_PATTERN, name)):
        raise ConfigError(
            f"{name!r:.120} cannot name a tag. Use up to 100 ASCII letters, digits, dots, dashes and "
            "underscores, and begin with a letter or a digit."
        )
    return name


def _format_key_prefix(commit: Commit) -> str:
    return f"{ANNOTATION_PREFIX}{commit.sequence_number:012d}-{commit.summary.id}"


def _parse_valid_key(key: str) -> Annotation:
    annotation = parse_annotation_key(key)
    assert annotation is not None
    return annotation
