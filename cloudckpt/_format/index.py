"""Index pages, which repeat many log records, manifests and late metrics in one object (rule 11)."""

from collections.abc import Iterator
from itertools import chain, groupby

import msgspec
from msgspec import Struct

from cloudckpt._format import keys
from cloudckpt._format.envelope import SIDECAR_FORMAT_VERSION
from cloudckpt._format.records import Commit, Metrics, NonNegativeInt, require_numeric_metrics


class IndexEntry(Struct, frozen=True, kw_only=True):
    """The indexed content of one object: `commit` and `data` for a manifest, `metrics` for late metrics."""

    commit: Commit | None = None  # as stored in its log record
    data: tuple[str, ...] = ()  # the keys of the data objects that it needs, sorted
    metrics: Metrics = {}


type IndexEntries = dict[str, IndexEntry]  # by object key


class IndexPage(Struct, kw_only=True):
    """The stored form of index entries. Checkpoints share much of their data, so data keys are grouped."""

    version: int
    groups: list[tuple[str, ...]] = []
    checkpoints: list[tuple[Commit, list[NonNegativeInt]]] = []  # each with the indices of its groups
    late_metrics: dict[str, Metrics] = {}  # by annotation key

    def __post_init__(self) -> None:
        if any(number >= len(self.groups) for _, numbers in self.checkpoints for number in numbers):
            raise ValueError("a checkpoint names a group that is not there")
        for key, metrics in self.late_metrics.items():
            require_numeric_metrics(metrics)
            if not key.startswith(keys.ANNOTATION_PREFIX):
                raise ValueError(f"{key!r} is not the key of an annotation")

    def to_entries(self) -> IndexEntries:
        entries = {key: IndexEntry(metrics=metrics) for key, metrics in self.late_metrics.items()}
        for commit, numbers in self.checkpoints:
            data = tuple(chain.from_iterable(self.groups[number] for number in numbers))
            entries[commit.manifest] = IndexEntry(commit=commit, data=data)
        return entries


def split_into_pages(entries: IndexEntries, page_bytes: int) -> Iterator[IndexPage]:
    """Yield pages of about `page_bytes`. Each ends with the entry that reaches that size."""
    page, size, numbers = IndexPage(version=SIDECAR_FORMAT_VERSION), 0, dict[tuple[str, ...], int]()
    for key, entry in entries.items():
        if entry.commit:
            groups = [tuple(group) for _, group in groupby(entry.data, lambda key: key.partition("-")[0])]
            new = [group for group in groups if group not in numbers]
            numbers.update((group, number) for number, group in enumerate(new, len(page.groups)))
            page.groups.extend(new)
            page.checkpoints.append((entry.commit, [numbers[group] for group in groups]))
            size += len(msgspec.json.encode([page.checkpoints[-1], new]))
        else:
            page.late_metrics[key] = entry.metrics
            size += len(msgspec.json.encode([key, entry.metrics]))
        if size >= page_bytes:
            yield page
            page, size, numbers = IndexPage(version=SIDECAR_FORMAT_VERSION), 0, {}
    if size:
        yield page
