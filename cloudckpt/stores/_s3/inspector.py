"""Inspection of an S3 bucket's settings. botocore's errors share no base class but `Exception`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from cloudckpt._config.values import format_count
from cloudckpt._errors import StorageError
from cloudckpt.stores._inspector import DELETION_RULE_ADVICE, BucketInspector, CheckResult, get_error_code
from cloudckpt.stores._s3.client import is_directory_bucket
from cloudckpt.stores._s3.store import S3Store

_NOT_CONFIGURED_CODES = ("NoSuchLifecycleConfiguration", "ObjectLockConfigurationNotFoundError")
_SMALL_OBJECT_BYTES = 1 << 20  # a rule that exempts objects up to this size still frees nearly all space


class S3BucketInspector(BucketInspector[S3Store]):
    """Reads the lifecycle rules, the versioning and the Object Lock of an S3 bucket."""

    lists_uploads = True
    _version_deletion_advice = (
        "It takes s3:ListBucketVersions and s3:DeleteObjectVersion, and Object Lock prevents it."
    )
    _versioning: str | None = None  # "Enabled", "Suspended", "" if never enabled, or None if unknown

    def check_settings(self) -> list[CheckResult]:
        rules: list[Any] = []
        read_error = None
        try:
            may_version = not is_directory_bucket(self._store.bucket)
            versioning = self._read_configuration("get_bucket_versioning") if may_version else {}
            self._versioning = versioning.get("Status", "")
            self._may_keep_versions = bool(self._versioning)
        except Exception as error:
            read_error = error
        try:
            lifecycle = self._read_configuration("get_bucket_lifecycle_configuration")
            rules = [*filter(self._applies_to_run, lifecycle.get("Rules", ()))]
        except Exception as error:
            read_error = error
        results = [check for rule in rules for check in _check_lifecycle_rule(rule)]
        has_expiry_rule = any(map(self._expires_old_versions, rules))
        if read_error:
            advice = self._get_permission_advice()
            results = results or [self._make_unreadable_warning("lifecycle", read_error, advice)]
        elif self._versioning == "Enabled" and not has_expiry_rule:
            advice = (
                "Add a rule for the whole prefix that expires noncurrent versions by NoncurrentDays alone."
            )
            counting_rules = [_format_rule_name(rule) for rule in rules if _has_version_count(rule)]
            results.append(self._make_versioning_warning(advice, "NewerNoncurrentVersions", counting_rules))
        lock = self._check_object_lock()
        self.expires_versions = has_expiry_rule and lock.status == "ok"
        return [*(results or [self._RULES_OK]), lock]

    def _read_configuration(self, operation: str) -> Any:
        try:
            return getattr(self._store.client, operation)(Bucket=self._store.bucket)
        except Exception as error:
            if get_error_code(error) in _NOT_CONFIGURED_CODES:
                return {}
            raise

    def _get_permission_advice(self) -> str:
        bucket = self._store.bucket
        if bucket.startswith("arn:") or bucket.endswith(("-s3alias", "--xa-s3")):
            return "An access point does not show them. Run doctor with the bucket's own name"
        if is_directory_bucket(bucket):
            return "Allow s3express:GetLifecycleConfiguration"
        return "Allow s3:GetLifecycleConfiguration and s3:GetBucketVersioning"

    def _applies_to_run(self, rule: Any) -> bool:
        conditions = _get_rule_conditions(rule)
        has_tags = conditions.get("Tag") or conditions.get("Tags")  # cloudckpt sets none
        is_enabled = rule.get("Status") == "Enabled"
        return is_enabled and not has_tags and self._overlaps_run(conditions.get("Prefix", ""))

    def _expires_old_versions(self, rule: Any) -> bool:
        conditions = _get_rule_conditions(rule)
        return (
            "NoncurrentVersionExpiration" in rule
            and not _has_version_count(rule)
            and self._covers_data(conditions.get("Prefix", ""))
            and not conditions.get("ObjectSizeLessThan")
            and conditions.get("ObjectSizeGreaterThan", 0) <= _SMALL_OBJECT_BYTES
        )

    def _check_object_lock(self) -> CheckResult:
        try:
            # Only a versioned bucket can have Object Lock.
            may_lock = self._versioning in ("Enabled", None)
            lock = self._read_configuration("get_object_lock_configuration") if may_lock else {}
        except Exception as error:
            return self._make_unreadable_warning(
                "retention", error, "Allow s3:GetBucketObjectLockConfiguration"
            )
        default = lock.get("ObjectLockConfiguration", {}).get("Rule", {}).get("DefaultRetention")
        if not default:
            return self._RETENTION_OK
        self.allows_test_objects = False
        advice = "Remove the bucket's default retention, or use another bucket."
        days = default.get("Days") or 365 * default.get("Years", 0)
        if "DefaultEventHold" in default or not days:  # an older botocore drops the hold from the response
            detail = f"Object Lock puts a hold on every new object, so pruning frees nothing. {advice}"
            return CheckResult("retention", "fail", detail)
        detail = f"Object Lock keeps every object for {format_count(days, 'day')}"
        return CheckResult("retention", "warn", f"{detail}, and until then pruning frees nothing. {advice}")

    def detect_versioning(self, key: str) -> None:
        if self._versioning is None:
            with suppress(Exception):  # then it stays unknown, and `delete_versions` looks for versions
                head = self._store.client.head_object(Bucket=self._store.bucket, Key=self._store.prefix + key)
                self._may_keep_versions = head.get("VersionId", "null") != "null"

    def _delete_object_versions(self, name: str) -> None:
        client, bucket = self._store.client, self._store.bucket
        page = client.list_object_versions(Bucket=bucket, Prefix=name)
        for version in [*page.get("Versions", ()), *page.get("DeleteMarkers", ())]:
            client.delete_object(Bucket=bucket, Key=version["Key"], VersionId=version["VersionId"])

    def require_abort_permission(self, key: str) -> None:
        """Test the permission on a nonexistent upload, since a real one would remain if it is denied."""
        client, name = self._store.client, self._store.prefix + key
        try:
            client.abort_multipart_upload(Bucket=self._store.bucket, Key=name, UploadId="doctor")
        except Exception as error:
            code = get_error_code(error)
            if code not in ("NoSuchUpload", "InvalidArgument", "InvalidRequest", "404"):
                message = f"Cannot abort an upload: {code}. The credentials need s3:AbortMultipartUpload."
                raise StorageError(message) from None


def _check_lifecycle_rule(rule: Any) -> Iterator[CheckResult]:
    name = _format_rule_name(rule)
    if {"Days", "Date"} & rule.get("Expiration", {}).keys():
        yield CheckResult("lifecycle", "fail", f"{name} {DELETION_RULE_ADVICE}")
    if {"GLACIER", "DEEP_ARCHIVE"} & {entry.get("StorageClass") for entry in rule.get("Transitions", ())}:
        problem = f"{name} archives objects, which no job can then read."
        advice = "Exclude this prefix from the rule, or use GLACIER_IR."
        yield CheckResult("lifecycle", "fail", f"{problem} {advice}")


def _has_version_count(rule: Any) -> bool:
    return bool(rule.get("NoncurrentVersionExpiration", {}).get("NewerNoncurrentVersions"))


def _get_rule_conditions(rule: Any) -> dict[str, Any]:
    """Merge the rule's conditions from the three levels at which S3 allows them."""
    return {**rule, **rule.get("Filter", {}), **rule.get("Filter", {}).get("And", {})}


def _format_rule_name(rule: Any) -> str:
    return f"The rule {rule.get('ID', '')!r}"
