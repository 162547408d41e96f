"""Deleting a whole run, one checkpoint, or the checkpoints that retention does not keep.

A run's deletion first appends a `removing` record to each log, and deletes that record last. Until then every
reader and job rejects the run, so the remains of an interrupted deletion are never taken for a smaller run.
"""

import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from cloudckpt._errors import ConfigError, CorruptionError, NotFoundError, StoreFullError
from cloudckpt._format import keys
from cloudckpt._format.annotations import TAG_KIND
from cloudckpt._format.envelope import encode_envelope
from cloudckpt._format.records import Commit, RetentionRules, Summary
from cloudckpt._repository import retention
from cloudckpt._repository.log import discovery, full_disk
from cloudckpt._repository.log.annotations import AnnotationListing, AnnotationView
from cloudckpt._repository.log.catalog import Catalog, CheckpointSelector, LogHeads
from cloudckpt._repository.log.deletion_detection import is_record_deleted
from cloudckpt._repository.log.location import Location, LogHead
from cloudckpt._repository.log.stored_backup import get_role, require_backup
from cloudckpt._repository.log.writer import make_empty_claim
from cloudckpt._repository.maintenance.garbage_collection import DeletionPlan, GarbageCollector
from cloudckpt._repository.maintenance.verification import ReferenceInventory

_log = logging.getLogger("cloudckpt")
FORCE_ADVICE = "pass --force, or force=True in Python"
_INACTIVITY_TIMEOUT_SECONDS = 7 * 86400  # a job that has been inactive for this long is assumed to have ended


def prune_primary(
    catalog: Catalog, heads: LogHeads, rules: RetentionRules, *, automatic: bool, dry_run: bool = False
) -> DeletionPlan:
    """Prune by `rules` and the annotations of both locations. Return what is deleted."""
    collector = GarbageCollector(catalog.primary, automatic=automatic)
    backup_listings = [AnnotationListing(location) for location in catalog.locations[1:] if location in heads]
    plan = collector.plan_deletions(rules, other_listings=backup_listings)
    if plan.pruned and rules.best_metric:
        require_backup(catalog, "a late metric there could be missed, and the best checkpoint pruned")
        if len(heads) < len(catalog.locations):
            return prune_primary(
                catalog, catalog.read_all_heads(), rules, automatic=automatic, dry_run=dry_run
            )
    return plan if dry_run else collector.execute_plan(plan)


class RunRemoval:
    """The deletion of a run. The constructor only reads, and raises if it is not allowed."""

    def __init__(self, catalog: Catalog, *, force: bool) -> None:
        self._force = force
        # A reader needs only one location, but here an unreachable one is an error.
        heads = {location: location.read_head_unchecked() for location in catalog.locations}
        if len(run_ids := catalog.get_run_ids(heads)) == 2:
            raise ConfigError(
                f"The backup {catalog.locations[1].uri} belongs to a different run than "
                f"{catalog.primary.uri}. Check both URIs, and delete different runs one at a time."
            )
        self._run_id = run_ids.pop() if run_ids else catalog.primary.runtime.generate_id()
        stored = {location: discovery.list_run_objects(location) for location in heads}
        self._heads = {location: head for location, head in heads.items() if stored[location]}
        if not self._heads:
            raise discovery.make_missing_run_error(catalog)
        self.freed_bytes = {location: sum(size for _, size in stored[location]) for location in heads}
        usable = {location: head for location, head in heads.items() if not head.is_being_removed}
        self.checkpoints: list[Summary] = catalog.list_summaries(usable)
        active_jobs = [*filter(None, (_describe_active_job(*item) for item in usable.items()))]
        obstacles = active_jobs[:1] + _describe_tags(heads)
        if obstacles and not force:
            raise ConfigError(f"{' '.join(obstacles)} To delete the run all the same, {FORCE_ADVICE}.")
        self.warnings = obstacles
        if catalog.backup and not stored[catalog.backup]:
            self.warnings.append(f"{catalog.backup.uri} holds nothing. If the backup is elsewhere, it stays.")
        if catalog.backup is None:
            self.warnings += _describe_other_location(catalog.primary, heads[catalog.primary])

    def execute(self) -> None:
        for location, head in self._heads.items():
            # The confirmation prompt may have been open for long, and does not cover a run that began since.
            if head.record and is_record_deleted(location, head.record):
                raise ConfigError(
                    f"The run at {location.uri} is gone or has been replaced, so nothing was deleted. "
                    "Run the command again to see what is there now."
                )
            # A caller that may not delete under every prefix must fail now, before the run becomes unusable.
            generate_id = location.runtime.generate_id
            location.store.delete([f"{prefix}absent-{generate_id()}" for prefix in keys.RUN_PREFIXES])
        closed_at = self._close_logs()
        for location in self._heads:
            _delete_run_objects(location, closed_at[location])

    def _close_logs(self) -> dict[Location, int]:
        """Append the `removing` records, the shared backup's first, and return their sequence numbers."""
        closed_at = {at: head.sequence_number for at, head in self._heads.items() if head.is_being_removed}
        written: dict[Location, int] = {}
        try:
            for location, head in reversed(self._heads.items()):
                if location not in closed_at:
                    written[location] = self._close_log(location, head)
            # A tagger writes its tag and then checks for that record, so one of the two sees the other.
            if not self._force and (tagged := _describe_tags(self._heads)):
                raise ConfigError(f"{tagged[0]} Nothing was deleted.")
        except ConfigError:
            for location, sequence_number in written.items():
                location.store.delete([keys.format_record_key(sequence_number)])
            raise
        return closed_at | written

    def _close_log(self, location: Location, head: LogHead) -> int:
        while not head.is_being_removed:
            if _append_removal_record(location, head, self._run_id):
                return head.sequence_number + 1
            head = location.read_head_unchecked()
            if not (head.is_being_removed or self._force):
                raise ConfigError(
                    f"A job has just written to {location.uri}, so nothing was deleted. Stop that job first."
                )
        return head.sequence_number


def _append_removal_record(location: Location, head: LogHead, run_id: str) -> bool:
    record = replace(make_empty_claim(location, run_id, head.sequence_number + 1), removing=True)
    try:
        return location.store.create(keys.format_record_key(record.sequence_number), encode_envelope(record))
    except StoreFullError:
        # A run is often deleted because the disk is full. No checkpoint needs the previous record.
        previous_key = keys.format_record_key(max(head.sequence_number, 0))
        keys_to_delete = [*full_disk.find_uncommitted_keys(location, record), previous_key]
        return full_disk.claim_by_deleting(location, record, keys_to_delete)


def _delete_run_objects(location: Location, sequence_number: int) -> None:
    """Readers find the `removing` record from the newest manifest, so the log outlasts the manifests."""
    store, last = location.store, keys.format_record_key(sequence_number)
    store.abort_uploads(discovery.is_run_key)
    found = sorted(key for key, _ in discovery.list_run_objects(location) if key != last)
    # Records that a gap in the log hides would become its head once the manifests are gone.
    store.delete([key for key in found if key.startswith(keys.LOG_PREFIX) and key > last])
    for prefix in (*(prefix for prefix in keys.RUN_PREFIXES if prefix != keys.LOG_PREFIX), keys.LOG_PREFIX):
        store.delete([key for key in found if key.startswith(prefix)])
    store.delete([last])
    for prefix in (*keys.RUN_PREFIXES, ""):
        store.remove_if_empty(prefix)


def _describe_active_job(location: Location, head: LogHead) -> str | None:
    """Describe why a job may still use `location`, if one may. A preempted job counts as active."""
    record, commit = head.record, head.latest_commit
    if not head.is_intact:
        return f"The log of {location.uri} is corrupted, so it does not tell whether a job still runs."
    if record is None or not record.trained:
        return None
    saved = commit.summary if commit and commit.sequence_number > record.claim else None  # by the last launch
    if saved and saved.final:
        return None
    last_activity = saved.created if saved else record.claimant.time if record.claimant else None
    if last_activity is not None and location.runtime.now() - last_activity > _INACTIVITY_TIMEOUT_SECONDS:
        return None
    when = ""
    if last_activity is not None:
        when = f" at {datetime.fromtimestamp(last_activity, UTC):%Y-%m-%d %H:%M} UTC"
    if saved:
        reason = f"a job saved step {saved.step}{when}, and has not finished"
    else:
        reason = f"a job started on it{when}, and has saved nothing since"
    return f"The run at {location.uri} may be live: {reason}. Make sure that the job has ended."


def _describe_other_location(location: Location, head: LogHead) -> list[str]:
    """Name the run's other location, which a removal leaves unchanged unless the caller names it."""
    link = head.record.link if head.record else None
    role = link and get_role(location.uri, link)
    if link and role == "primary":
        return [f"The backup {link.backup} stays. To delete there too, name it with --backup."]
    if link and role == "backup":
        return [f"{location.uri} is a backup, which its job may fill again from {link.primary}."]
    return []


def _describe_tags(locations: Iterable[Location]) -> list[str]:
    """Describe the run's tags. This reads no log record, so it also works after the log is closed."""
    listings = [AnnotationListing(location) for location in locations]
    annotations, names = AnnotationView(*listings), set[str]()
    for listing in listings:
        manifests = listing.location.list_manifests()
        numbers = {keys.parse_sequence_number(key, keys.MANIFEST_PREFIX) for key in manifests}
        ids = {each.checkpoint_id for each in listing.annotations if each.sequence_number in numbers}
        names |= {tag.tag_name for each in ids for tag in annotations.get_annotations(each, TAG_KIND)}
    if not names:
        return []
    return [f"The run at {listings[0].location.uri} has tagged checkpoints: {', '.join(sorted(names))}."]


class CheckpointRemoval:
    """The deletion of a checkpoint. The constructor only reads, and raises if it is not allowed."""

    def __init__(self, catalog: Catalog, selector: CheckpointSelector, *, force: bool) -> None:
        self._catalog, self._force = catalog, force
        heads = discovery.read_existing_heads(catalog)
        # A reader needs only one location, but here an unreachable one is an error.
        heads = {location: heads.get(location) or location.read_head() for location in catalog.locations}
        named = {location: heads[location] for location in catalog.named_locations}
        history = catalog.list_summaries(heads)
        self._summary = summary = _resolve_checkpoint(catalog, heads, selector, history)
        for location, head in named.items():
            self._reject_latest_commit(location, head, is_latest=summary == history[-1])
        holders = [
            location for location, commit in catalog.list_copies(heads) if commit.summary.id == summary.id
        ]
        if holders and not named.keys() & holders:
            raise NotFoundError(f"Checkpoint {summary} is only in {holders[0].uri}. Name that with --backup.")
        obstacles = [f"Checkpoint {summary} is tagged {', '.join(summary.tags)}."] if summary.tags else []
        # Each location must be able to continue the run alone, even if it is behind the other one.
        histories = ([c.summary for c in at.read_history(head).commits] for at, head in named.items())
        if any(summary.id == s.id for each in histories for s in retention.get_recovery_checkpoints(each)):
            obstacles.append(f"Checkpoint {summary} is where a relaunch resumes after a NaN or a break.")
        if obstacles and not force:
            raise ConfigError(f"{' '.join(obstacles)} To delete it all the same, {FORCE_ADVICE}.")
        self.warnings = obstacles
        if summary == catalog.find_best(heads):
            self.warnings.append(f"Checkpoint {summary} is the run's best.")
        last = heads[catalog.primary].record
        self._has_other_copy = len(named) == 1 and bool(last and last.link)
        if self._has_other_copy:
            self.warnings += _describe_other_location(catalog.primary, heads[catalog.primary])
        elif last and last.trained and last.latest_commit and last.latest_commit.replicated_by:
            self.warnings.append(f"{catalog.primary.uri} is a backup, which its job may fill again.")
        self.checkpoints = [summary]
        self.freed_bytes = {location: _count_unshared_bytes(location, summary) for location in named}

    def execute(self) -> None:
        # The primary comes first, or a job would replicate the checkpoint again.
        for location in self._catalog.named_locations:
            head = location.read_head()
            self._reject_latest_commit(location, head, is_latest=False)
            for commit in location.read_history(head).commits:
                if commit.summary.id == self._summary.id:
                    self._tombstone_copy(location, commit)
                    location.store.delete([commit.manifest])
        for location in self._catalog.named_locations:
            if reason := GarbageCollector(location).collect(RetentionRules()).blocked_reason:
                _log.warning("The checkpoint is deleted, but corruption keeps its data in place. %s", reason)

    def _tombstone_copy(self, location: Location, commit: Commit) -> None:
        """Make `tag` fail on this copy from now on. An earlier tag stops a removal without `force`."""
        with suppress(StoreFullError):  # a store without space for a guard has none for a new tag either
            while True:
                listings = {at: AnnotationListing(at) for at in self._catalog.locations}
                annotations = AnnotationView(*listings.values())
                tags = annotations.get_annotations(commit.summary.id, TAG_KIND)
                if tags and not self._force:
                    raise ConfigError(
                        f"Checkpoint {commit.summary} has just been tagged {tags[0].tag_name}, so it stays "
                        f"in {location.uri}. To delete it all the same, {FORCE_ADVICE}."
                    )
                if self._has_other_copy:
                    annotations.preserve_late_metrics(location, commit.summary.id)
                if listings[location].try_tombstone(commit):
                    return
                current = AnnotationListing(location).get_annotations(commit)
                if current == listings[location].get_annotations(commit):
                    raise CorruptionError(
                        f"{location.uri} has lost an annotation of {commit.summary}. Run `cloudckpt verify`."
                    )

    def _reject_latest_commit(self, location: Location, head: LogHead, *, is_latest: bool) -> None:
        """The log references its latest commit permanently, and a job's next save reuses that one's data."""
        if not head.latest_commit or head.latest_commit.summary.id != self._summary.id:
            return
        advice = (
            "To go on from an earlier one, launch the job with resume=STEP, and delete this one after its "
            "first save. To delete the whole run, name no checkpoint."
            if is_latest
            else "That location is behind the other one. Delete it once a job has saved or copied there."
        )
        raise ConfigError(
            f"Checkpoint {self._summary} is the latest in {location.uri}, which cannot be deleted by itself. "
            f"{advice}"
        )


def _resolve_checkpoint(
    catalog: Catalog, heads: LogHeads, selector: CheckpointSelector, history: list[Summary]
) -> Summary:
    if len(same_step := [summary.id for summary in history if summary.step == selector]) > 1:
        raise ConfigError(
            f"Several checkpoints have step {selector}. Name one by its id: {', '.join(same_step)}."
        )
    unfinished = _find_tombstoned(catalog, heads)
    if unfinished and isinstance(selector, str) and not re.fullmatch("[0-9a-f]{16}", selector):
        # Otherwise repeating `rm --checkpoint best` would delete the second best too.
        raise ConfigError(
            f"The deletion of {unfinished[-1]} has not finished, so {selector!r} may have changed its "
            "meaning. Name the checkpoint by its step or its id."
        )
    try:
        summary = catalog.resolve_selector(selector, heads)
    except NotFoundError:
        for summary in unfinished:
            if selector in (summary.step, summary.id):
                return summary
        raise
    catalog.find_copies(summary, heads)  # raises for a best that only an unnamed backup holds
    return summary


def _find_tombstoned(catalog: Catalog, heads: LogHeads) -> list[Summary]:
    """Return the tombstoned checkpoints. A guard is deleted last, so it outlives the manifest."""
    records = (
        listing.location.find_record(sequence_number)
        for listing in catalog.read_annotations(heads).listings
        for sequence_number, _ in sorted(listing.tombstoned)
    )
    return [record.new_commit.summary for record in records if record and record.new_commit]


def _count_unshared_bytes(location: Location, summary: Summary) -> int:
    usages = ReferenceInventory(location).object_usage.values()
    return sum(u.size for u in usages if all(commit.summary.id == summary.id for commit, _ in u.references))
