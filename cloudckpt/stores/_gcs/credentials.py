"""Classification of google-auth's failures to get a token."""

import json
import re
import subprocess
import threading
from typing import Any
from urllib.parse import urlsplit

from google.auth import exceptions
from google.auth.transport.requests import Request

from cloudckpt.stores._bucket import PUBLIC_BUCKET_ADVICE, RETRY_LATER_ADVICE, CredentialFailure
from cloudckpt.stores._http import TRANSIENT_STATUSES

LOGIN_ADVICE = (
    "Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, "
    f"or give the machine a service account. {PUBLIC_BUCKET_ADVICE}"
)
_CERTIFICATE_ADVICE = (
    "Check GOOGLE_API_CERTIFICATE_CONFIG and the files that it names, "
    "or set GOOGLE_API_USE_CLIENT_CERTIFICATE to false."
)
_TRANSIENT_CODES = ("temporarily_unavailable", "server_error", "internal_failure")


class GoogleCredentialMonitor(threading.local):
    """Records each thread's last request for credentials, and diagnoses a failure from its response.

    google-auth's errors omit the HTTP status, and for federation and impersonation they never indicate that a
    failure is retryable. Every credential type sends its requests through `RecordingRequest`, though.
    """

    url = ""
    response: Any = None  # None if there was no response

    @property
    def last_host(self) -> str | None:
        return urlsplit(self.url).hostname

    def diagnose_error(self, error: Exception) -> CredentialFailure | None:
        """Return None if `error` is unrelated to credentials, or is a connection failure."""
        response, kind = self.response, type(error).__name__
        is_retryable = isinstance(error, exceptions.GoogleAuthError) and error.retryable
        unusable = f"no usable Google credentials ({kind})."
        if isinstance(error, exceptions.MutualTLSChannelError):
            return "unknown", f"no usable client certificate ({kind}). {_CERTIFICATE_ADVICE}"
        if isinstance(error, exceptions.DefaultCredentialsError):
            if response is None or response.status not in TRANSIENT_STATUSES:
                return "missing", f"{unusable} {LOGIN_ADVICE}"
            if response.headers.get("Metadata-Flavor") != "Google":  # a proxy outside Google Cloud
                return "unknown", f"{unusable} {LOGIN_ADVICE}"
        if response is not None and response.status != 200:
            code = _parse_error_code(response.data)
            summary = f"the credential service at {self.last_host} answered HTTP {response.status}"
            summary += f" ({code})." if code else "."
            if response.status in TRANSIENT_STATUSES or code in _TRANSIENT_CODES or is_retryable:
                return "outage", f"{summary} {RETRY_LATER_ADVICE}"
            is_denied = response.status in (400, 401, 403)
            return "denied" if is_denied else "unknown", f"{summary} {_get_advice(self.url)}"
        if (self.url and response is None) or isinstance(error, exceptions.TransportError):
            return None
        if isinstance(error, OSError):
            text = f"the Google credentials need {error.filename} ({error.strerror}). Check that path."
            return ("unknown", text) if error.filename else None
        if response is not None or isinstance(error, exceptions.GoogleAuthError | subprocess.SubprocessError):
            advice = f"Check any token file or program that the credentials name. {LOGIN_ADVICE}"
            return "outage" if is_retryable else "unknown", f"{unusable} {advice}"
        return None


class RecordingRequest(Request):
    """A google-auth transport with its own connection pool, which reports each request to `monitor`."""

    def __init__(self, monitor: GoogleCredentialMonitor, timeout: float) -> None:
        super().__init__()
        self._monitor, self._default_timeout = monitor, timeout

    def __call__(self, url: str, *arguments: Any, **keywords: Any) -> Any:
        self._monitor.url, self._monitor.response = url, None
        keywords.setdefault("timeout", self._default_timeout)
        self._monitor.response = super().__call__(url, *arguments, **keywords)  # type: ignore[no-untyped-call]
        return self._monitor.response


def _parse_error_code(body: bytes) -> str:
    """Return a code such as invalid_grant or PERMISSION_DENIED. The rest of `body` may contain a token."""
    try:
        error = json.loads(body)["error"]
        code = error if isinstance(error, str) else error["status"]
        return code if re.fullmatch(r"[a-z_]{1,40}|[A-Z_]{1,40}", code) else ""
    except (ValueError, LookupError, TypeError):
        return ""


def _get_advice(url: str) -> str:
    if "/computeMetadata/" in url:
        return "Give the machine a service account, or on GKE check the pod's workload identity."
    if "/serviceAccounts/" in url:
        return (
            "Check the name of the impersonated service account, and that the caller has "
            "roles/iam.serviceAccountTokenCreator or roles/iam.workloadIdentityUser on it."
        )
    return (
        "Run `gcloud auth application-default login` again, or check the service account's key and this "
        "machine's clock, or the workload identity provider and the token that it is given."
    )
