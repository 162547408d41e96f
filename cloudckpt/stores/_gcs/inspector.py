"""Inspection of a GCS bucket's settings. The SDK's errors share no base class but `Exception`."""

import re
from collections.abc import Sequence
from typing import Any

from cloudckpt.stores._gcs.client import ZONAL_BUCKET_ADVICE
from cloudckpt.stores._gcs.store import GcsStore
from cloudckpt.stores._inspector import DELETION_RULE_ADVICE, BucketInspector, CheckResult

_NONCURRENT_CONDITIONS = {"daysSinceNoncurrentTime", "noncurrentTimeBefore"}
_CUSTOM_TIME_CONDITIONS = {"customTimeBefore", "daysSinceCustomTime"}  # cloudckpt sets none
# The conditions that every noncurrent version eventually meets. A fixed date or a suffix excludes some.
_EXPIRY_CONDITIONS = {"age", "daysSinceNoncurrentTime", "isLive", "matchesPrefix", "matchesStorageClass"}


class GcsBucketInspector(BucketInspector[GcsStore]):
    """Reads the lifecycle rules, versioning, soft delete, retention policy and holds of a GCS bucket."""

    _version_deletion_advice = "A retention policy or a hold prevents it."

    def __init__(self, store: GcsStore, key_prefixes: Sequence[str], timeout: float) -> None:
        super().__init__(store, key_prefixes, timeout)
        self._bucket = store.client.bucket(
            store.bucket, user_project=store.api.get_connection().billed_project
        )
        self._request_options = {"timeout": timeout, "retry": None}

    def check_settings(self) -> list[CheckResult]:
        try:
            self._bucket.reload(**self._request_options)
        except Exception as error:
            advice = "Allow storage.buckets.get"
            return [self._make_unreadable_warning(name, error, advice) for name in ("lifecycle", "retention")]
        if self._bucket.location_type == "zone":
            self.allows_test_objects = False
            return [CheckResult("bucket", "fail", ZONAL_BUCKET_ADVICE)]
        self._may_keep_versions = bool(self._bucket.versioning_enabled)
        results = self._check_rules() or [self._RULES_OK]
        retention = self._check_retention()
        self.allows_test_objects = retention.status == "ok"
        return [*results, retention]

    def _check_rules(self) -> list[CheckResult]:
        rules = {
            f"Rule {number}": rule.get("condition", {})
            for number, rule in enumerate(self._bucket.lifecycle_rules, 1)
            if rule["action"]["type"] == "Delete" and self._applies_to_run(rule.get("condition", {}))
        }
        results = [
            CheckResult("lifecycle", "fail", f"{name} {DELETION_RULE_ADVICE}")
            for name in rules
            if _matches_current_versions(rules[name])
        ]
        self.expires_versions = any(map(self._expires_old_versions, rules.values()))
        if self._may_keep_versions and not self.expires_versions:
            advice = "Add a rule for the whole prefix that deletes by daysSinceNoncurrentTime alone."
            counting_rules = [name for name in rules if rules[name].get("numNewerVersions")]
            results.append(self._make_versioning_warning(advice, "numNewerVersions", counting_rules))
        if seconds := self._bucket.soft_delete_policy.retention_duration_seconds:
            detail = (
                f"Soft delete bills every pruned checkpoint for {seconds / 86400:g} more days. If that is "
                f"not wanted: gcloud storage buckets update gs://{self._store.bucket} --clear-soft-delete"
            )
            results.append(CheckResult("lifecycle", "warn", detail))
        return results

    def _applies_to_run(self, condition: Any) -> bool:
        prefixes, suffixes = condition.get("matchesPrefix") or [""], condition.get("matchesSuffix") or [""]
        return (
            not condition.keys() & _CUSTOM_TIME_CONDITIONS
            and any(map(self._overlaps_run, prefixes))
            and any(".json".endswith(end) or re.fullmatch(r"[0-9a-f]*(\.json)?", end) for end in suffixes)
        )

    def _expires_old_versions(self, condition: Any) -> bool:
        data_class = self._store.storage_class or self._bucket.storage_class or "STANDARD"
        return (
            {name for name, value in condition.items() if value} <= _EXPIRY_CONDITIONS
            and not condition.get("isLive")
            and data_class in (condition.get("matchesStorageClass") or [data_class])
            and any(map(self._covers_data, condition.get("matchesPrefix") or [""]))
        )

    def _check_retention(self) -> CheckResult:
        remedy = f"Use another bucket, or run: gcloud storage buckets update gs://{self._store.bucket}"
        if self._bucket.default_event_based_hold:
            detail = "The bucket puts a hold on every new object, so pruning frees nothing."
            return CheckResult("retention", "fail", f"{detail} {remedy} --no-default-event-based-hold")
        if seconds := self._bucket.retention_period:
            advice = f"{remedy} --clear-retention-period"
            if self._bucket.retention_policy_locked:
                advice = "The policy is locked. Use another bucket."
            detail = (
                f"The retention policy keeps every object for {seconds / 86400:.4g} days, and until then "
                f"pruning frees nothing. {advice}"
            )
            # With versioning, a deletion succeeds and leaves a noncurrent version. Without, it is rejected.
            return CheckResult("retention", "warn" if self._may_keep_versions else "fail", detail)
        return self._RETENTION_OK

    def _delete_object_versions(self, name: str) -> None:
        """An object does not reveal versioning, but listing its versions needs no further permission."""
        for version in self._bucket.list_blobs(prefix=name, versions=True, **self._request_options):
            version.delete(**self._request_options)


def _matches_current_versions(condition: Any) -> bool:
    noncurrent = condition.get("numNewerVersions") or condition.keys() & _NONCURRENT_CONDITIONS
    return condition.get("isLive") is not False and not noncurrent
