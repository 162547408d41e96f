"""The catalog of a run's checkpoints, across its primary and its backup."""

import bisect
import copy
import logging
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import starmap
from typing import Any

from cloudckpt._config.tuning import Tuning
from cloudckpt._config.uri import Uri
from cloudckpt._config.values import coerce_to_text, parse_choice, parse_count
from cloudckpt._errors import ConfigError, NotFoundError, StorageError
from cloudckpt._format.annotations import parse_tag_name
from cloudckpt._format.records import BackupLink, Commit, LogRecord, RetentionRules, Summary
from cloudckpt._repository import retention
from cloudckpt._repository.log import ordering
from cloudckpt._repository.log.annotations import AnnotationListing, AnnotationView
from cloudckpt._repository.log.location import Location, LogHead
from cloudckpt._repository.log.ordering import CheckpointCopy, CommitSequence
from cloudckpt.stores._registry import get_backend, get_configured_host

_log = logging.getLogger("cloudckpt")

type CheckpointSelector = str | int  # "latest", "best", "final", "finite", "tag:NAME", a step or an id
type LogHeads = dict[Location, LogHead]  # of the reachable locations, the primary first

# An unreachable backup must not block a job. It is retried in the background.
_BACKUP_RETRY_SECONDS = 10
_BACKUP_TIMEOUT_SECONDS = 12
_PROBE_TIMEOUT_SECONDS = 2  # for a primary whose retries a job has already spent
FOREIGN_FILE_PATTERN = re.compile(
    r".+\.(t7|th|net|pt|pth|pth?\.tar|ckpt|distcp|safetensors|final|ot|(ot|ckpt)\.\d+)|pytorch_model.*\.bin"
    r"|[^.]*(checkpoint|ckpt|model|weights)[^.]*\.(\d+|tar|pkl)",  # extensions that logs and data also have
    re.IGNORECASE,
)
_FOREIGN_DIRECTORY_PATTERN = re.compile(
    r"((checkpoint|ckpt|(global_)?step|epoch|iter)[-_=]?)?(\d+)/", re.IGNORECASE
)


def parse_checkpoint_selector(
    selector: object, setting_name: str = "The checkpoint", *more_names: str
) -> CheckpointSelector:
    text = coerce_to_text(selector).strip().lower()
    if isinstance(selector, str) and text.startswith("tag:"):
        return f"tag:{parse_tag_name(selector.strip().partition(':')[2])}"
    if isinstance(selector, str) and re.fullmatch(r"[0-9a-f]{16}", text):
        return text
    is_number = isinstance(selector, numbers.Real) or re.fullmatch(r"-?[\d_.]+", text)
    if is_number and not isinstance(selector, bool):
        return parse_count(setting_name, selector, 0)
    names = ("latest", "best", "final", "finite", *more_names)
    return parse_choice(f"{setting_name}, if not a step, an id or tag:NAME,", selector, names)


def strip_uri_parameters(uri: str) -> str:
    """Return a normalized `uri` as a log stores it. A plug-in's parameters may hold a credential."""
    uri = uri.encode(errors="backslashreplace").decode()  # a path need not be valid UTF-8, but JSON must be
    return uri if get_backend(uri) else re.split("[?#;]", uri)[0]


def _open_backup(primary: Location, uri: Uri, options: Mapping[str, Any] | None) -> Location:
    retry_for = min(primary.tuning.retry_for, _BACKUP_RETRY_SECONDS)
    return Location.open(uri, options, replace(primary.tuning, retry_for=retry_for))


class _CopyCache:
    """The checkpoint copies at some heads, indexed by id, since a caller may look up thousands in turn."""

    def __init__(self, heads: LogHeads, newest_first: list[CheckpointCopy]) -> None:
        self.heads, self.newest_first = dict(heads), newest_first
        self.by_id: dict[str, list[CheckpointCopy]] = {}
        for location, commit in newest_first:
            self.by_id.setdefault(commit.summary.id, []).append((location, commit))


# The runs that this process has read since it last restored them. A script may compute settings from one.
read_uris: set[str] = set()


class Catalog:
    """A run's primary and backup as one list of checkpoints, which resolves selectors such as "latest".

    If the primary fails, it continues with the backup alone. For a `trainer`, the failure must be an outage.
    """

    def __init__(self, primary: Location, backup: Location | None = None, *, trainer: bool = False) -> None:
        self.primary = primary
        self.backup = backup
        self.locations = [primary, backup] if backup else [primary]
        self.is_trainer = trainer
        self.named_locations = self.locations  # excludes a backup that only the log names (rule 15)
        self.unavailable_backup: str | None = None  # the URI of such a backup, if it cannot be read
        self._backup_needs_options = False
        self.is_primary_down = False  # as of a job's last attempt to use it
        self._backup_outage: tuple[StorageError, float] | None = None  # the error, and when to retry
        self._warned_superseded_ids: set[str] = set()
        self._listings: dict[Location, tuple[LogHead, AnnotationListing]] = {}
        self._annotation_view = AnnotationView()
        self._copy_cache = _CopyCache({}, [])

    @classmethod
    def open(
        cls,
        uri: Uri,
        options: Mapping[str, Any] | None = None,
        backup: Uri | None = None,
        backup_options: Mapping[str, Any] | None = None,
        tuning: Tuning | None = None,
        *,
        trainer: bool = False,
    ) -> "Catalog":
        primary = Location.open(uri, options, tuning)
        if not trainer:
            read_uris.add(primary.uri)
        if backup is None:
            return cls(primary, trainer=trainer)
        backup_location = _open_backup(primary, backup, backup_options)
        if backup_location.uri == primary.uri and dict(options or {}) == dict(backup_options or {}):
            raise make_same_location_error(primary)
        catalog = cls(primary, backup_location, trainer=trainer)
        catalog._backup_needs_options = bool(backup_options) or not get_backend(backup_location.uri)
        return catalog

    def create_link(self) -> BackupLink | None:
        """Return what a job's claims store about these locations. This accesses neither, as one may hang."""
        if self.backup is None:
            return None
        primary, backup = (strip_uri_parameters(location.uri) for location in self.locations)
        host = None if self._backup_needs_options else get_configured_host(backup)
        return BackupLink(primary=primary, backup=backup, needs_options=self._backup_needs_options, host=host)

    def open_stored_backup(self, link: BackupLink) -> "Catalog":
        """Return the primary with the backup of `link`. That is untrusted, so it gets no storage options."""
        # Without its options, the URI may name a bucket of another service. A plug-in's may name any host.
        if link.needs_options or not get_backend(link.backup):
            raise StorageError("Its job opened it with storage options or a plug-in.")
        if link.host != get_configured_host(link.backup):
            endpoint = link.host or "the default endpoint"
            raise StorageError(f"Its job used {endpoint}, and this environment configures another endpoint.")
        return Catalog(self.primary, _open_backup(self.primary, link.backup, None))

    def read_all_heads(self) -> LogHeads:
        """Like `read_heads`, but raise if either location is unreachable."""
        heads = self.read_heads()
        return {location: heads.get(location) or location.read_head() for location in self.locations}

    def read_heads(self) -> LogHeads:
        heads: LogHeads = {}
        failures: dict[Location, StorageError] = {}
        for location in self.locations:
            try:
                with self.limit_backup_wait() if location is self.backup else self.limit_primary_wait():
                    heads[location] = location.read_head()
            except StorageError as error:
                if self.backup is None:
                    raise
                failures[location] = error
        self.is_primary_down &= self.primary in failures
        for location, failure in failures.items():
            self.handle_unreachable(location, failure, heads)
        if len(self.get_run_ids(heads)) == 2 and heads[self.primary].latest_commit:
            raise ConfigError(
                f"The backup {self.locations[1].uri} belongs to a different run than {self.primary.uri}. "
                "Give each run a backup location of its own."
            )
        if len(heads) == 2:
            with suppress(StorageError), self.limit_backup_wait():  # a warning must not cause a failure
                self._warn_if_superseded(heads)
        return heads

    def get_run_ids(self, heads: LogHeads) -> set[str]:
        """Return the run ids in `heads`. Raise if the two locations are the same."""
        records = [head.record for head in heads.values() if head.record]
        if len(records) == 2 and records[0].nonce == records[1].nonce:
            raise make_same_location_error(self.primary)
        return {record.run for record in records}

    def limit_primary_wait(self) -> AbstractContextManager[None]:
        """Limit the requests of a job that can fail over, so that it waits for an outage only once."""
        if not (self.is_trainer and self.backup):
            return nullcontext()
        return self.primary.cancel_if_stalled(_PROBE_TIMEOUT_SECONDS if self.is_primary_down else math.inf)

    @contextmanager
    def limit_backup_wait(self) -> Iterator[None]:
        """Limit small requests to the backup. One that times out raises, as if the backup were unreachable.

        The backup is then skipped for as long as it took to fail, so that a start waits for it only once.
        """
        assert self.backup is not None
        uri, clock = self.backup.uri, self.backup.runtime.monotonic
        if self._backup_outage and clock() < self._backup_outage[1]:
            raise copy.copy(self._backup_outage[0])  # a traceback would keep the callers' frames alive

        def check_timeout(seconds: float) -> None:
            if seconds > _BACKUP_TIMEOUT_SECONDS:
                message = f"{uri} has not answered for {seconds:.0f} s. Check the network and the endpoint."
                raise StorageError(message, transient=True)

        start_time = clock()
        try:
            with self.backup.store.cancel_when(check_timeout):
                yield
        except StorageError as error:
            if (seconds := clock() - start_time) >= _BACKUP_RETRY_SECONDS / 2:
                self._backup_outage = copy.copy(error), clock() + seconds
            raise

    def _warn_if_superseded(self, heads: LogHeads) -> None:
        """Warn if one location's latest checkpoint is not an ancestor of the run's latest."""
        latest_commits = self.get_latest_commits(heads)
        if len(latest_commits) < 2:
            return
        (ahead, newer), (behind, older) = latest_commits.items()
        if older.summary.id in self._warned_superseded_ids:
            return
        history = CommitSequence.from_head(ahead, heads[ahead])
        if ordering.is_ancestor(older, newer, history, is_in_backup=behind is self.backup):
            return
        # The heads are read one after the other, so a job may have saved and replicated `newer` in between.
        if behind.read_head().latest_commit == heads[behind].latest_commit:
            self._warned_superseded_ids.add(older.summary.id)
            _log.warning(
                "The latest checkpoint is %s in %s, from a later launch. That launch never saw %s in %s, "
                'which is superseded. To go on from that one instead, set resume="%s" before it is pruned.',
                *(newer.summary, ahead.uri, older.summary, behind.uri, older.summary.id),
            )

    def handle_unreachable(self, location: Location, failure: StorageError, heads: LogHeads) -> None:
        """Warn that only the other location is read, or raise if that is not sufficient."""
        other = self.locations[location is self.primary]
        is_failover = location is self.primary and self.is_trainer
        if is_failover and not failure.transient:
            advice = f"To carry on from the backup, make {other.uri} the run's URI and name a new backup."
        elif other not in heads or not heads[other].latest_commit:
            advice = f"{other.uri} offers no checkpoint either, and {location.uri} may hold some: fix it."
        elif is_failover and not self.find_last_resumable({other: heads[other]}):
            advice = f"{other.uri} has no checkpoint to resume from, and {location.uri} may hold one: fix it."
        else:
            self.is_primary_down |= location is self.primary
            _log.warning("Reading %s alone, which may be behind. %s", other.uri, failure)
            return
        raise StorageError(f"{failure} {advice}", transient=failure.transient) from None

    def list_copies(self, heads: LogHeads) -> list[CheckpointCopy]:
        """Return every copy of every checkpoint: newest first, and the primary's before the backup's."""
        return list(self._get_copy_cache(heads).newest_first)

    def _get_copy_cache(self, heads: LogHeads) -> _CopyCache:
        cache = self._copy_cache
        if [*heads] != [*cache.heads] or any(head is not cache.heads[at] for at, head in heads.items()):
            histories = starmap(CommitSequence.read, heads.items())
            cache = self._copy_cache = _CopyCache(heads, ordering.merge_histories(*histories))
        return cache

    def get_latest_commits(self, heads: LogHeads) -> dict[Location, Commit]:
        """Return each location's latest commit, newest first, with sort keys that are comparable."""
        return dict(ordering.merge_histories(*starmap(CommitSequence.from_head, heads.items())))

    def find_copies(self, summary: Summary, heads: LogHeads) -> list[CheckpointCopy]:
        copies = list(self._get_copy_cache(heads).by_id.get(summary.id, ()))
        if not copies:
            advice = "Try again once that answers." if self.backup else "Name the backup too."
            raise NotFoundError(f"The best checkpoint, {summary}, is only in the backup. {advice}")
        return copies

    def read_annotations(self, heads: LogHeads) -> AnnotationView:
        """Return the tags and late metrics, which are listed once for each read of the heads."""
        for location, head in heads.items():
            if location not in self._listings or self._listings[location][0] is not head:
                self._listings[location] = head, AnnotationListing(location)
        listings = tuple(self._listings[location][1] for location in heads)
        if (annotations := self._annotation_view).listings != listings:
            annotations = self._annotation_view = AnnotationView(*listings)
        return annotations

    def annotate_summary(self, summary: Summary, heads: LogHeads) -> Summary:
        return self.read_annotations(heads).annotate_summaries([summary])[0]

    def find_tagged(self, name: str, heads: LogHeads) -> list[Summary]:
        """Return the checkpoints with the tag `name`, in the order of tagging. Only a race leaves several."""
        summaries = {summary.id: summary for summary in self._list_stored_summaries(heads)}
        tags = self.read_annotations(heads).find_tags(name)
        return [summaries[tag.checkpoint_id] for tag in tags if tag.checkpoint_id in summaries]

    def list_summaries(self, heads: LogHeads, *, metrics: bool = True) -> list[Summary]:
        """Return every checkpoint once, oldest first, with its tags and, if `metrics`, its late metrics."""
        annotations = self.read_annotations(heads)
        return annotations.annotate_summaries(self._list_stored_summaries(heads), metrics=metrics)

    def _list_stored_summaries(self, heads: LogHeads) -> list[Summary]:
        return [commit.summary for commit in ordering.deduplicate_copies(self.list_copies(heads))]

    def find_latest(self, heads: LogHeads) -> Summary | None:
        return next((commit.summary for commit in self.get_latest_commits(heads).values()), None)

    def get_latest_record(self, heads: LogHeads) -> LogRecord | None:
        """Return the head record of the location with the latest checkpoint. It represents the run."""
        records = (heads[location].record for location in self.get_latest_commits(heads))
        return next(filter(None, records), None)

    def get_identity_record(self, heads: LogHeads) -> LogRecord | None:
        """Return the record with the run's id and rules, even if the run has no checkpoint."""
        records = (head.record for head in reversed(heads.values()))
        return self.get_latest_record(heads) or next(filter(None, records), None)

    def list_best_candidates(self, heads: LogHeads, rules: RetentionRules) -> list[Summary]:
        """Return the history to select the best from. Without the backup, this includes `backup_best`."""
        record = self.get_latest_record(heads)
        history = self.list_summaries(heads, metrics=rules.best_metric is not None)
        if record and record.backup_best and self.backup not in heads:
            bisect.insort(history, record.backup_best, key=lambda summary: summary.sort_key)
        return history

    def find_best(self, heads: LogHeads) -> Summary | None:
        record = self.get_latest_record(heads)
        rules = record.rules if record else RetentionRules()
        return retention.select_best(self.list_best_candidates(heads, rules), rules)

    def find_last_resumable(self, heads: LogHeads) -> Summary | None:
        latest = self.find_latest(heads)
        if latest and latest.mid_step:
            return retention.select_last_resumable(self._list_stored_summaries(heads))
        return latest

    def find_last_finite(self, heads: LogHeads) -> Summary | None:
        found = retention.select_last_finite(self._list_stored_summaries(heads))
        return self.annotate_summary(found, heads) if found else None

    def resolve_selector(self, selector: CheckpointSelector, heads: LogHeads) -> Summary:
        if selector == "latest":
            found = self.find_latest(heads)
        elif selector == "best":
            found = self.find_best(heads)
        elif selector == "finite":
            found = self.find_last_finite(heads)
            if found and not found.finite:
                _log.warning("No checkpoint is known to be finite. Taking %s, the last that may be.", found)
        elif isinstance(selector, str) and selector.startswith("tag:"):
            found = next(reversed(self.find_tagged(selector.removeprefix("tag:"), heads)), None)
        elif isinstance(selector, str) and selector != "final":
            copies = self._get_copy_cache(heads).by_id.get(selector, ())
            found = next((commit.summary for _, commit in copies), None)
        else:
            history = self._list_stored_summaries(heads)
            matches = [s for s in history if (s.final if selector == "final" else s.step == selector)]
            found = retention.select_last_resumable(matches) or next(reversed(matches), None)
        if found is None:
            hint = self._format_not_found_hint(selector, heads)
            raise NotFoundError(f"{self.primary.uri} has no checkpoint {selector!r}. {hint}")
        return self.annotate_summary(found, heads)

    def _format_not_found_hint(self, missing: CheckpointSelector, heads: LogHeads) -> str:
        history = self.list_summaries(heads, metrics=False)
        if not history:
            return "It is empty: nothing has been saved there yet. If that is unexpected, check the URI."
        if missing == "best":
            return "Set best_metric and report that metric, or save with best=True."
        if str(missing).startswith("tag:"):
            tags = [name for summary in history for name in summary.tags or ()]
            return f"Its newest tags are {', '.join(tags[-10:])}." if tags else "It has no tags."
        newest = f"Its newest steps are {', '.join(str(summary.step) for summary in history[-10:])}."
        if missing == "finite":
            return f"None is known to have finite parameters, so name a step. {newest}"
        return newest

    def iter_read_candidates(self, selector: CheckpointSelector, heads: LogHeads) -> Iterator[CheckpointCopy]:
        """Yield the copies that `selector` may be read from, in the order in which to try them."""
        if selector == "latest":
            # The latest commit is found without the history, whose cost grows with the number of checkpoints.
            latest = self.find_latest(heads)
            if latest is None and self.is_empty(heads):
                self.resolve_selector(selector, heads)
            for location, head in heads.items():
                if head.latest_commit and latest and head.latest_commit.summary.id == latest.id:
                    yield location, head.latest_commit
            yield from self.list_copies(heads)
            return
        yield from self.find_copies(self.resolve_selector(selector, heads), heads)
        if selector == "finite":  # jobs resume from it as from "latest", so it also skips corruption
            yield from (item for item in self.list_copies(heads) if item[1].summary.finite)

    def is_empty(self, heads: LogHeads) -> bool:
        """Whether no checkpoint was ever committed, as opposed to none being readable."""
        return not any(
            head.latest_commit or location.read_history(head).unreadable_keys
            for location, head in heads.items()
        )

    def reject_foreign_checkpoints(self) -> None:
        """Raise if another tool's checkpoints are present: a fresh start would silently discard them."""
        for location in self.locations:
            names = (entry.key for entry in location.store.list(""))
            if foreign := sorted(filter(FOREIGN_FILE_PATTERN.fullmatch, names)):
                raise _make_foreign_error(location.uri, foreign[-1])

    def reject_foreign_directories(self, heads: LogHeads) -> None:
        """The same for numbered subdirectories. After a claim, they may be the job's own output."""
        if any(head.sequence_number >= 0 for head in heads.values()):
            return
        store, is_foreign = self.primary.store, FOREIGN_FILE_PATTERN.fullmatch
        matches = filter(None, map(_FOREIGN_DIRECTORY_PATTERN.fullmatch, store.folders("") or ()))
        # The newest ones may be incomplete.
        for _, name in sorted(((int(match[4]), match[0]) for match in matches), reverse=True)[:3]:
            if store.has_matching_key(name, lambda key: bool(is_foreign(key))):
                raise _make_foreign_error(self.primary.uri, name)


def _make_foreign_error(uri: str, name: str) -> ConfigError:
    return ConfigError(
        f"{uri} holds checkpoints in an old format, such as {name!r}. To carry on from them, run `cloudckpt "
        f"import {uri} {uri}-new` and use {uri}-new from now on. To start afresh, use an empty location."
    )


def make_same_location_error(primary: Location) -> ConfigError:
    return ConfigError(
        f"The backup is the same location as {primary.uri}, or a file-by-file copy of it. "
        "Name another directory, bucket or prefix; an empty one is filled by itself."
    )
