"""The S3 API client: the boto3 client, its options, and error classification."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

import boto3
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.parsers import ResponseParserError

from cloudckpt._config.values import parse_choice
from cloudckpt._errors import CheckpointError, ConfigError, StorageError, StoreFullError
from cloudckpt.stores._adapter import STORE_FULL_ADVICE, translate_errors
from cloudckpt.stores._bucket import (
    BUSY_ADVICE,
    CORRUPTION_ADVICE,
    PUBLIC_BUCKET_ADVICE,
    REQUESTER_PAYS_ADVICE,
    BucketClient,
)
from cloudckpt.stores._http import RequestBody, make_network_error
from cloudckpt.stores._s3.credentials import (
    CREDENTIAL_LOOKUP_ERRORS,
    CREDENTIAL_OPERATIONS,
    AwsCredentialMonitor,
)

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# operation: (verb, permission)
_OPERATIONS = {
    "put_object": ("write", "s3:PutObject"),
    "create_multipart_upload": ("write", "s3:PutObject"),
    "upload_part": ("write", "s3:PutObject"),
    "complete_multipart_upload": ("write", "s3:PutObject"),
    "get_object": ("read", "s3:GetObject and s3:ListBucket"),
    "head_object": ("read", "s3:GetObject and s3:ListBucket"),
    "list_objects_v2": ("list", "s3:ListBucket"),
    "delete_object": ("delete", "s3:DeleteObject"),
    "delete_objects": ("delete in", "s3:DeleteObject"),
    "list_multipart_uploads": ("list unfinished uploads in", "s3:ListBucketMultipartUploads"),
    "abort_multipart_upload": ("abort the upload of", "s3:AbortMultipartUpload"),
}
# The response fields that an upload needs. botocore accepts any response with status 200 as complete.
_REQUIRED_RESPONSE_FIELDS = {"create_multipart_upload": "UploadId", "upload_part": "ETag"}
_EXPIRED_CODES = "ExpiredToken ExpiredTokenException TokenRefreshRequired RequestExpired"
# code: (transient, advice)
_ERROR_CODES = {
    code: (transient, advice)
    for codes, transient, advice in [
        (_EXPIRED_CODES, True, "Renew the credentials, or use a role or profile, which renews itself."),
        (
            "BadDigest XAmzContentChecksumMismatch XAmzContentSHA256Mismatch IncompleteBody",
            True,
            CORRUPTION_ADVICE,
        ),
        ("SlowDown InternalError ServiceUnavailable RequestTimeout ThrottlingException", True, BUSY_ADVICE),
        ("ConditionalRequestConflict OperationAborted", True, BUSY_ADVICE),
        ("KMS.ThrottlingException KMS.KeyUnavailableException", True, BUSY_ADVICE),
        ("KMS.KMSInternalException KMS.DependencyTimeoutException", True, BUSY_ADVICE),
        ("KMS.DisabledException KMS.KMSInvalidStateException", False, "Enable the KMS key, or name another."),
        ("KMS.NotFoundException", False, "Check the KMS key's name, and that it is in the bucket's region."),
        ("RequestTimeTooSkewed", True, "Set this machine's clock."),
        ("NoSuchBucket", False, "Check the bucket's name and the endpoint, or create the bucket."),
        ("NoSuchUpload", False, "Another job or a lifecycle rule aborted the upload. Save again."),
        ("InvalidAccessKeyId SignatureDoesNotMatch InvalidToken", False, "Check the credentials."),
        ("PermanentRedirect AuthorizationHeaderMalformed", False, "Set the storage option region."),
        ("InvalidObjectState", False, "The object is archived. Restore it from the archive first."),
        ("XMinioStorageFull QuotaExceeded", False, STORE_FULL_ADVICE),
    ]
    for code in codes.split()
}
_NETWORK_ERRORS = (exceptions.ConnectionError, exceptions.HTTPClientError, ResponseParserError, OSError)
# botocore raises these before it sends a request, for example for an access point with path addressing.
_VALIDATION_ERRORS = (
    exceptions.ParamValidationError,
    exceptions.EndpointProviderError,
    exceptions.UnsupportedS3AccesspointConfigurationError,
    exceptions.UnsupportedS3ConfigurationError,
)


class S3Error(StorageError):
    """An error response from S3."""

    code = ""
    status = 0


class _S3FullError(S3Error, StoreFullError):
    """The bucket is full, as MinIO and services with quotas can report."""


class ExpectContinueBody(RequestBody):
    """The body of a retry, which is sent only after `100 Continue`.

    A server that rejects a request may close the connection during the body, which loses its error response.
    """


def get_configured_endpoint() -> str | None:
    """Return the endpoint of the environment or the AWS config, without looking up credentials."""
    session = botocore.session.Session()
    try:
        if session.get_config_variable("ignore_configured_endpoint_urls"):
            return None
        provider = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
        return cast(str | None, provider.provide())
    except exceptions.BotoCoreError:
        return None  # the first request reports the invalid config


class S3ApiClient(BucketClient["S3Client"]):
    service = "S3"
    option_names = ("region", "profile", "ca_bundle", "addressing_style", "checksum")

    def __init__(self, uri: str, options: Mapping[str, Any], timeout: float, pool_size: int) -> None:
        super().__init__(uri, options, timeout, pool_size)
        self._addressing: dict[str, str] = {}
        if style := self.options.get("addressing_style"):
            styles = ("auto", "path", "virtual")
            self._addressing["addressing_style"] = parse_choice("addressing_style", style, styles)
        self._ca_bundle = os.path.expanduser(self.options.get("ca_bundle", "")) or None
        if self._ca_bundle and not os.path.isfile(self._ca_bundle):
            raise ConfigError(f"ca_bundle {self._ca_bundle} is not a file. Name a PEM file of certificates.")
        self.checksum = parse_choice("checksum", self.options.get("checksum", "crc32"), ("crc32", "md5"))
        self._monitor = AwsCredentialMonitor()

    def _create_connection(self) -> "S3Client":
        with translate_errors(self._make_setup_error):
            session = botocore.session.Session()
            no_retries: Any = {"mode": "standard", "total_max_attempts": 1}
            defaults = Config(retries=no_retries, connect_timeout=self._timeout, read_timeout=self._timeout)
            session.set_default_client_config(defaults)  # also for the STS and SSO clients
            self._monitor.register_session(session)
            factory = boto3.Session(botocore_session=session, profile_name=self.options.get("profile"))
            # Every upload carries a checksum, so its body is signed only if the user's AWS config says so.
            signed = (session.get_config_variable("s3") or {}).get("payload_signing_enabled", False)
            s3: Any = {"payload_signing_enabled": signed, **self._addressing}
            config = Config(
                max_pool_connections=self._pool_size,
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
                signature_version=UNSIGNED if self._anonymous else None,
                s3=s3,
            )
            endpoint, region = self.options.get("endpoint_url"), self.options.get("region")
            client = factory.client(
                "s3", region, endpoint_url=endpoint, verify=self._ca_bundle, config=config
            )
        client.meta.events.register_last("before-call.s3", self._adjust_headers)
        return client

    def _adjust_headers(self, params: dict[str, Any], **_: object) -> None:
        if self._requester_pays:
            params["headers"]["x-amz-request-payer"] = "requester"
        if not isinstance(params.get("body"), ExpectContinueBody):
            params["headers"].pop("Expect", None)  # botocore would spend a round trip before each body

    def _make_setup_error(self, error: Exception) -> CheckpointError:
        # If the options have worked before, then a credentials file is being rewritten, or the like.
        if isinstance(error, _NETWORK_ERRORS + CREDENTIAL_LOOKUP_ERRORS) or self._has_succeeded:
            return self._make_request_error(f"open {self.uri}", error)
        reason = error if isinstance(error, exceptions.BotoCoreError) else type(error).__name__
        return ConfigError(
            f"Cannot open {self.uri}: {reason}. Check the storage options and the AWS configuration."
        )

    def __call__(self, operation: str, name: str, **arguments: Any) -> Any:
        """Call `operation` with `name` as its Key, or as its Prefix if it is a listing."""
        client, action = self.get_connection(), self._format_action(operation, name)
        if operation != "delete_objects":
            arguments["Prefix" if operation.startswith("list_") else "Key"] = name

        def translate_error(error: Exception) -> StorageError:
            if not isinstance(error, exceptions.ClientError) or error.operation_name in CREDENTIAL_OPERATIONS:
                failure = self._make_request_error(action, error)
                renewable = failure.transient and _is_credential_error(error)
                if renewable or isinstance(error, exceptions.NoCredentialsError):
                    self._discard_connection(client)  # a client caches the absence of credentials
                return failure
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            s3_error = self.make_response_error(operation, name, error.response.get("Error", {}), status)
            if s3_error.code in _EXPIRED_CODES.split():
                self._discard_connection(client)
            return s3_error

        with translate_errors(translate_error):
            response = getattr(client, operation)(Bucket=self.bucket, **arguments)
        if (field := _REQUIRED_RESPONSE_FIELDS.get(operation)) and not response.get(field):
            advice = "Check the endpoint, and any proxy in front of it."
            raise StorageError(f"Cannot {action}: the reply has no {field}. {advice}", transient=True)
        self._has_succeeded = True
        return response

    def _make_request_error(self, action: str, error: Exception) -> StorageError:
        """Return the error for a request that got no response from S3."""
        if _is_credential_error(error):
            return self._make_credential_error(action, *self._monitor.diagnose_error(error))
        if isinstance(error, _VALIDATION_ERRORS):
            return StorageError(f"Cannot {action}: {error}. Check the URI and the storage options.")
        host = urlsplit(getattr(error, "kwargs", {}).get("endpoint_url") or "").hostname
        return make_network_error(action, error, "the storage option ca_bundle", host)

    def make_response_error(self, operation: str, name: str, error: Any, status: int = 0) -> S3Error:
        code, message = error.get("Code") or str(status), error.get("Message") or "no reason given"
        verb, permission = _OPERATIONS[operation]
        transient, advice = _ERROR_CODES.get(code) or self._classify_status(
            403 if code == "AccessDenied" else status, permission, self._get_denial_advice(verb, permission)
        )
        text = f"Cannot {self._format_action(operation, name)}: {code} ({message[:400]}). {advice}"
        s3_error = (_S3FullError if advice == STORE_FULL_ADVICE else S3Error)(text, transient=transient)
        s3_error.code, s3_error.status = code, status
        return s3_error

    def _get_denial_advice(self, verb: str, permission: str) -> str:
        kms = ", and kms:GenerateDataKey and kms:Decrypt" if "kms_key" in self.options else ""
        # One permission covers every action; the s3: ones have no effect.
        if is_directory_bucket(self.bucket):
            mode = "" if verb in ("read", "list") else " with the session mode ReadWrite"
            return f"The credentials need s3express:CreateSession{mode}{kms}."
        advice = [f"The credentials need {permission}{kms}."]
        if self.bucket.startswith("arn:"):
            advice.append("The policies of the access point and of its bucket must both allow that.")
        # S3 returns the same error for these causes. They affect the first request, if any.
        if not (self._has_succeeded or self._requester_pays):
            advice.append(REQUESTER_PAYS_ADVICE)
            if verb in ("read", "list"):
                advice.append(PUBLIC_BUCKET_ADVICE)
        return " ".join(advice)

    def _format_action(self, operation: str, name: str) -> str:
        return f"{_OPERATIONS[operation][0]} {self.uri}/{name}"


def is_directory_bucket(bucket: str) -> bool:
    """Whether `bucket` names an S3 Express bucket, or an access point to one."""
    return bucket.endswith(("--x-s3", "--xa-s3"))


def _is_credential_error(error: Exception) -> bool:
    """Classify an error that is not an S3 response. Credential providers raise errors of every type."""
    if isinstance(error, OSError) and error.filename:
        return True  # a token file or a credential process
    return not isinstance(error, _NETWORK_ERRORS + _VALIDATION_ERRORS)
