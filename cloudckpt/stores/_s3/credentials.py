"""Classification of botocore's failures to get credentials."""

import json
import os
import re
from typing import Any

import botocore.session
import urllib3
from botocore import exceptions
from botocore.utils import IMDSFetcher, resolve_imds_endpoint_mode

from cloudckpt.stores._bucket import PUBLIC_BUCKET_ADVICE, RETRY_LATER_ADVICE, CredentialFailure, FailureCause
from cloudckpt.stores._http import TRANSIENT_STATUSES

# Raised during client creation, when botocore queries the providers that it does not refresh lazily.
CREDENTIAL_LOOKUP_ERRORS = (
    exceptions.CredentialRetrievalError,
    exceptions.MetadataRetrievalError,
    json.JSONDecodeError,
    KeyError,
)

_LOGIN_ADVICE = (
    "Log in again, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, name a profile, "
    f"or give the machine a role. {PUBLIC_BUCKET_ADVICE}"
)
_SSO = "IAM Identity Center"
# The operations that botocore calls to get credentials: (service, advice if the request is denied)
CREDENTIAL_OPERATIONS = {
    "AssumeRole": (
        "STS",
        "Check role_arn, the role's trust policy, and that the source credentials are valid and "
        "have sts:AssumeRole.",
    ),
    "AssumeRoleWithWebIdentity": (
        "STS",
        "Check the role's ARN, the token file, and that the role's trust policy allows "
        "sts:AssumeRoleWithWebIdentity for the token's issuer and subject.",
    ),
    "GetRoleCredentials": (_SSO, "Check sso_account_id and sso_role_name, and run `aws sso login`."),
    "CreateOAuth2Token": ("AWS Sign-In", "Run `aws login`."),
}
_TRANSIENT_CODES = {
    *("Throttling", "ThrottlingException", "RequestLimitExceeded", "SlowDownException"),
    "IDPCommunicationError",
}
# A token file or a source profile may be just about to be renewed.
_EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "RequestExpired"}


class AwsCredentialMonitor:
    """Diagnoses the credential failures of one store, with the details that botocore's errors omit."""

    _sso_is_down = False

    def register_session(self, session: botocore.session.Session) -> None:
        """Call this with each new session, before it creates a client."""
        self._session = session
        session.register("needs-retry.sso-oidc", self._record_sso_renewal)

    def _record_sso_renewal(self, response: Any = None, **_: object) -> None:
        # botocore raises the same error whether this request was denied or the service was down.
        if response is None or "Error" in response[1]:
            self._sso_is_down = response is None or _is_transient_response(response[1])

    def diagnose_error(self, error: Exception) -> CredentialFailure:
        kind = type(error).__name__
        unusable = f"no usable AWS credentials ({kind})."
        provider = getattr(error, "kwargs", {}).get("provider")
        if isinstance(error, exceptions.ClientError):
            return _diagnose_service_error(error)
        if isinstance(error, exceptions.TokenRetrievalError) and self._sso_is_down:
            return "outage", f"{_SSO} did not renew the session. {RETRY_LATER_ADVICE}"
        if isinstance(error, exceptions.TokenRetrievalError | exceptions.SSOError):
            return "denied", f"no valid session of {_SSO} ({kind}). Run `aws sso login`."
        if kind.startswith("Login"):  # by name, because older releases of botocore lack these classes
            return "denied", f"no valid session of AWS Sign-In ({kind}). Run `aws login`."
        if isinstance(error, exceptions.RefreshWithMFAUnsupportedError):
            return "denied", "the role's session needs a new MFA code. Start the job again."
        if provider == "container-role":
            return _diagnose_container_error(error)
        if provider == "custom-process" or isinstance(error, json.JSONDecodeError):
            return "unknown", f"{unusable} Run the profile's credential_process to see why."
        if isinstance(error, OSError):
            message = f"the AWS credentials need {error.filename} ({error.strerror}). Check that path."
            return "unknown", message
        cause: FailureCause = "unknown"
        is_missing = isinstance(error, exceptions.NoCredentialsError | exceptions.MetadataRetrievalError)
        if is_missing or provider in ("iam-role", "Ec2InstanceMetadata"):
            cause = self._query_instance_metadata()
        if cause == "outage":
            return cause, f"the instance metadata service gave no credentials. {RETRY_LATER_ADVICE}"
        return cause, f"{unusable} {_LOGIN_ADVICE}"

    def _query_instance_metadata(self) -> FailureCause:
        """Repeat the lookup, because botocore reports a busy service and a missing role identically."""
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            return "missing"
        get_setting = self._session.get_config_variable
        address = {
            "ec2_metadata_service_endpoint": get_setting("ec2_metadata_service_endpoint"),
            "ec2_metadata_service_endpoint_mode": resolve_imds_endpoint_mode(self._session),
        }
        root = IMDSFetcher(config=address).get_base_url().rstrip("/")
        try:
            with urllib3.PoolManager(retries=False, timeout=get_setting("metadata_service_timeout")) as http:
                return _query_instance_role(http, root)
        except (urllib3.exceptions.HTTPError, ValueError):
            return "unknown"  # outside AWS there is no response either


def _is_transient_response(response: Any) -> bool:
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status in TRANSIENT_STATUSES or response.get("Error", {}).get("Code") in _TRANSIENT_CODES


def _diagnose_service_error(error: exceptions.ClientError) -> CredentialFailure:
    service, advice = CREDENTIAL_OPERATIONS[error.operation_name]
    details = error.response.get("Error", {})
    code = details.get("Code") or "an error"
    summary = f"{service} answered {error.operation_name} with {code}."
    if _is_transient_response(error.response):
        return "outage", f"{summary} {RETRY_LATER_ADVICE}"
    # STS also reports an invalid token when it cannot fetch the issuer's key, which may be transient.
    is_ambiguous = code in _EXPIRED_CODES or "retrieve verification key" in (details.get("Message") or "")
    return "unknown" if is_ambiguous else "denied", f"{summary} {advice}"


def _diagnose_container_error(error: Exception) -> CredentialFailure:
    status = re.search(r"non 200 response \(?(\d{3})", str(error))  # botocore keeps it only in the text
    if status and int(status[1]) not in TRANSIENT_STATUSES:
        return "denied", (
            f"the container's credential service answered HTTP {status[1]}. "
            "Check the task's role or the pod's identity association, and the role's trust policy."
        )
    return "outage", f"the container's credential service gave no credentials. {RETRY_LATER_ADVICE}"


def _query_instance_role(http: urllib3.PoolManager, root: str) -> FailureCause:
    lifetime = {"x-aws-ec2-metadata-token-ttl-seconds": "60"}
    token = http.request("PUT", f"{root}/latest/api/token", headers=lifetime)
    if token.status in TRANSIENT_STATUSES:
        return "outage"
    headers = {"x-aws-ec2-metadata-token": token.data.decode()} if token.status == 200 else {}
    roles = f"{root}/latest/meta-data/iam/security-credentials/"
    role = http.request("GET", roles, headers=headers)
    if role.status != 200:
        return "outage" if role.status in TRANSIENT_STATUSES else "missing"
    keys = http.request("GET", roles + role.data.decode(), headers=headers)
    # If this succeeds, either an outage has just ended, or a proxy intercepts botocore's requests.
    return "outage" if keys.status in TRANSIENT_STATUSES else "unknown"
