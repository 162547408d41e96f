"""Verifies and repairs the locations of a run, and gives advice for each corrupted object."""

from dataclasses import dataclass
from typing import NamedTuple

from cloudckpt._errors import CorruptionError
from cloudckpt._format import keys
from cloudckpt._format.records import Commit
from cloudckpt._repository.log.catalog import Catalog
from cloudckpt._repository.maintenance.repair import UnrecoverableChunksError, repair_object
from cloudckpt._repository.maintenance.verification import Corruption, ReferenceInventory
from cloudckpt._repository.transfer.fallback import read_with_fallback


@dataclass
class Finding:
    """One corrupted object of one location, and what the user can do about it."""

    inventory: ReferenceInventory
    corruption: Corruption
    advice: str
    repaired: bool = False


class LocationReport(NamedTuple):
    """How much was verified in one location."""

    uri: str
    checkpoint_count: int
    size: int


def verify_run(
    catalog: Catalog, checkpoint_id: str | None, *, repair: bool
) -> tuple[list[LocationReport], list[Finding]]:
    """Verify one checkpoint, or all if `checkpoint_id` is None. Raises if any location is unreachable."""
    inventories = [ReferenceInventory(location) for location in catalog.locations]
    findings = [
        Finding(inventory, corruption, _get_repair_advice(inventory, corruption, len(inventories) > 1))
        for inventory in inventories
        for corruption in inventory.find_corruptions(checkpoint_id)
    ]
    if repair:
        # Sorting puts data first, since a manifest is rebuilt from the other location's data.
        for finding in sorted(findings, key=lambda finding: finding.corruption.key):
            _repair_finding(finding, [other for other in inventories if other is not finding.inventory])
    reports = []
    for inventory, other in zip(inventories, reversed(inventories), strict=True):
        uri = inventory.location.uri
        if inventory.head.sequence_number < 0:
            advice = f"Check the URI, or fill it with `cloudckpt copy {other.location.uri} {uri}`."
            corruption = Corruption(keys.LOG_PREFIX, "is empty: there is no run here")
            findings.append(Finding(inventory, corruption, advice))
        count = sum(checkpoint_id in (None, commit.summary.id) for commit in inventory.commits)
        reports.append(LocationReport(uri, count, inventory.count_bytes(checkpoint_id)))
    if checkpoint_id and not any(report.checkpoint_count for report in reports):
        read_with_fallback(catalog, checkpoint_id, lambda reader: None)  # raises why no location has it
    return reports, findings


def _repair_finding(finding: Finding, sources: list[ReferenceInventory]) -> None:
    inventory, corruption = finding.inventory, finding.corruption
    try:
        repair_object(inventory, corruption, sources)
        finding.repaired, finding.advice = True, ""
    except CorruptionError as error:
        lost = (error if isinstance(error, UnrecoverableChunksError) else corruption).affected_commits
        finding.advice = f"Not repaired: {error}. {_get_recovery_advice(inventory, corruption.key, lost)}"


def _get_repair_advice(inventory: ReferenceInventory, corruption: Corruption, has_backup: bool) -> str:
    if not corruption.affected_commits and not corruption.key.startswith(keys.ANNOTATION_PREFIX):
        return f"This cannot be repaired. {_get_recovery_advice(inventory, corruption.key, [])}"
    return "Run this again with --repair" + ("." if has_backup else ", and --backup URI if the run has one.")


def _get_recovery_advice(inventory: ReferenceInventory, key: str, lost: list[Commit]) -> str:
    if key.startswith(keys.LOG_PREFIX):
        return "Readers skip it. For an intact log, `cloudckpt copy` the run to an empty location."
    if key.startswith(keys.ANNOTATION_PREFIX):
        return f"To give it up, delete {key} and run this again. Then tag or annotate the checkpoint anew."
    if inventory.head.latest_commit in lost:
        return "A job resumes from the newest intact checkpoint; once it has saved, run this again."
    manifests = ", ".join(commit.manifest for commit in lost) or key
    return f"If no other copy exists, give up what is lost: delete {manifests} and run this again."
