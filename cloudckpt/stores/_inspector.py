"""The base class of the backends' bucket diagnostics, which `cloudckpt doctor` runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from cloudckpt.stores._backend import DATA_PREFIX
from cloudckpt.stores._bucket import BucketStore

DELETION_RULE_ADVICE = (
    "deletes live objects, and a run needs its whole log and the old data that its checkpoints share. "
    "Exclude this prefix from the rule, and let keep_last do the deleting."
)


class CheckResult(NamedTuple):
    """The result of one of `doctor`'s checks."""

    name: str
    status: Literal["ok", "warn", "fail", "skip"]
    detail: str


class BucketInspector[S: BucketStore[Any]](ABC):
    """Inspects what the `Store` protocol does not expose: a bucket's lifecycle rules, versions and locks.

    Call `check_settings` first. It sets `allows_test_objects` and `expires_versions`.
    """

    allows_test_objects = True
    """False if the settings show that an object could not be written, or could not be deleted."""
    expires_versions = False
    """True if a rule is known to remove the noncurrent versions of the run's data, and nothing locks them."""
    lists_uploads = False
    """True if unfinished uploads remain until they are listed and aborted, which needs permissions."""
    _may_keep_versions = True  # until the settings or an object show otherwise
    _version_deletion_advice: str
    _RULES_OK = CheckResult("lifecycle", "ok", "No rule harms the run.")
    _RETENTION_OK = CheckResult("retention", "ok", "Nothing locks new objects.")

    def __init__(self, store: S, key_prefixes: Sequence[str], timeout: float) -> None:
        """`key_prefixes` are the run's directories in `store`. Some SDKs need `timeout` on every call."""
        self._store = store
        self._run_prefixes = [store.prefix + prefix for prefix in key_prefixes]

    @abstractmethod
    def check_settings(self) -> list[CheckResult]:
        """Report how the bucket's settings affect a run. Unreadable settings give a warning."""

    @abstractmethod
    def _delete_object_versions(self, name: str) -> None: ...

    def delete_versions(self, keys: Sequence[str]) -> str | None:
        """Delete the noncurrent versions of deleted `keys`. Return the reason if that fails."""
        try:
            for key in keys if self._may_keep_versions else ():
                self._delete_object_versions(self._store.prefix + key)
        except Exception as error:
            return f"Deleting a version failed with {get_error_code(error)}. {self._version_deletion_advice}"
        return None

    def detect_versioning(self, key: str) -> None:  # noqa: B027
        """If the settings were unreadable, and an object reveals versioning, detect it from `key`."""

    def require_abort_permission(self, key: str) -> None:  # noqa: B027
        """With `lists_uploads`, raise `StorageError` unless an upload of `key` may be aborted."""

    def _overlaps_run(self, rule_prefix: str) -> bool:
        """Whether a rule can apply to any object of the run."""
        return any(run.startswith(rule_prefix) or rule_prefix.startswith(run) for run in self._run_prefixes)

    def _covers_data(self, rule_prefix: str) -> bool:
        """Whether a rule applies to all of the run's data objects, which take nearly all of its space."""
        return (self._store.prefix + DATA_PREFIX).startswith(rule_prefix)

    def _make_versioning_warning(self, advice: str, count_setting: str, rules: Sequence[str]) -> CheckResult:
        """No rule removes what pruning deletes from a versioned bucket. `rules` set `count_setting`."""
        note = f"never applies, since it sets {count_setting} and a run writes each key only once."
        problem = "The bucket keeps old versions for ever, so pruning frees nothing."
        detail = " ".join([problem, *(f"{rule} {note}" for rule in rules), advice])
        return CheckResult("lifecycle", "warn", detail)

    def _make_unreadable_warning(self, name: str, error: Exception, advice: str) -> CheckResult:
        requirement = {
            "lifecycle": "no rule deletes or archives objects here, and that old versions expire",
            "retention": "nothing locks new objects",
        }[name]
        problem = f"The bucket's settings cannot be read ({get_error_code(error)})."
        return CheckResult(name, "warn", f"{problem} {advice}, or see for yourself that {requirement}.")


def get_error_code(error: Exception) -> str:
    """Return the error's code or class name. The SDK's message is not used, since it may contain a secret."""
    response = getattr(error, "response", None)
    code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
    return str(code or type(error).__name__)
