"""The GCS API client: credentials, the authorized session, and error classification."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from urllib.parse import quote

import google.auth
import requests
from google.auth import exceptions
from google.auth.credentials import AnonymousCredentials
from google.auth.transport.requests import AuthorizedSession
from google.cloud.storage import Client

from cloudckpt._errors import ConfigError, StorageError
from cloudckpt.stores._adapter import translate_errors
from cloudckpt.stores._bucket import CORRUPTION_ADVICE, REQUESTER_PAYS_ADVICE, BucketClient
from cloudckpt.stores._gcs.credentials import LOGIN_ADVICE, GoogleCredentialMonitor, RecordingRequest
from cloudckpt.stores._http import make_network_error

_PERMISSIONS = {
    "write": "storage.objects.create",
    "replace": "storage.objects.create and storage.objects.delete",
    "read": "storage.objects.get",
    "list": "storage.objects.list",
    "delete": "storage.objects.delete",
}
ZONAL_BUCKET_ADVICE = (
    "cloudckpt does not support zonal (Rapid) buckets. Use a bucket in a region or in several."
)
# Advice for errors that only their message distinguishes from a missing permission or a bad request.
_ADVICE_BY_REASON = {
    r"requester pays bucket but no user project": (
        f"{REQUESTER_PAYS_ADVICE} The option project says who pays."
    ),
    r"serviceusage\.services\.use|[Uu]ser project (specified|billing)": (
        "Check that the billed project (the storage option project) exists and has billing, "
        "and that the credentials have serviceusage.services.use on it."
    ),
    r"requires appendable objects|Zonal (buckets|objects) ": ZONAL_BUCKET_ADVICE,
    r"cannot be deleted(,| or) overwritten": (
        "A retention policy or a hold protects the object. Release it, or use a bucket without one."
    ),
}


class _Connection(NamedTuple):
    client: Any
    session: Any
    endpoint: str
    anonymous: bool
    billed_project: str | None


def get_configured_endpoint() -> str | None:
    return os.environ.get("STORAGE_EMULATOR_HOST") or os.environ.get("API_ENDPOINT_OVERRIDE")


class GcsApiClient(BucketClient[_Connection]):
    """A client of the JSON API.

    The client library's transfers copy every byte and retry internally, so only its credentials and its
    endpoint selection are used.
    """

    service = "GCS"
    option_names = ("project",)

    def __init__(self, uri: str, options: Mapping[str, Any], timeout: float, pool_size: int) -> None:
        super().__init__(uri, options, timeout, pool_size)
        self.objects_path = f"/storage/v1/b/{self.bucket}/o"
        self._monitor = GoogleCredentialMonitor()

    def format_object_path(self, name: str) -> str:
        return f"{self.objects_path}/{quote(name, safe='')}"

    def _create_connection(self) -> _Connection:
        endpoint, emulator = self.options.get("endpoint_url"), os.environ.get("STORAGE_EMULATOR_HOST")
        emulated = endpoint.lower().startswith("http://") if endpoint else bool(emulator)
        anonymous = emulated or self._anonymous
        action, transport = f"open {self.uri}", RecordingRequest(self._monitor, self._timeout)
        with self._translate_errors(action):
            credentials, project = (
                (AnonymousCredentials(), None)
                if anonymous
                else google.auth.default(scopes=Client.SCOPE, request=transport)
            )
        with self._translate_errors(action):
            session = AuthorizedSession(credentials, max_refresh_attempts=0, auth_request=transport)
            for scheme in ("http://", "https://"):
                session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=self._pool_size))
            if not anonymous:
                session.configure_mtls_channel()  # a no-op unless a client certificate is configured
            client = Client(
                project=self.options.get("project", project),
                credentials=credentials,
                client_options={"api_endpoint": endpoint.rstrip("/")} if endpoint else None,
                _http=session,
            )
            address = client.api_endpoint
            if session.is_mtls:  # it uses a separate host, which the SDK exposes only through a private name
                address = client._connection.get_api_base_url_for_mtls()
        billed_project = None
        if self._requester_pays:
            billed_project = self.options.get("project", credentials.quota_project_id or project)
            if not billed_project:
                raise ConfigError(
                    f"Cannot {action}: requester_pays needs a project to bill, and the credentials name "
                    "none. Set the storage option project."
                )
        return _Connection(client, session, address, anonymous, billed_project)

    def __call__(
        self, verb: str, name: str, method: str, url: str, *, expect: Collection[int] = (), **arguments: Any
    ) -> requests.Response:
        """Return a 2xx response, or one with a status in `expect`. `verb` and `name` are for errors."""
        connection = self.get_connection()
        if url.startswith("/"):  # otherwise an upload session's URL, which keeps its original project
            url = connection.endpoint + url
            arguments["params"] = {**arguments.get("params", {}), "userProject": connection.billed_project}
        action = f"{verb} {self.uri}/{name}"
        with self._translate_errors(action):
            try:
                response: requests.Response = connection.session.request(
                    method, url, timeout=self._timeout, allow_redirects=False, **arguments
                )
            except requests.ConnectionError:
                if connection.session.is_mtls:  # the certificate may have been renewed since it was read
                    self._discard_connection(connection)
                raise
            if response.status_code // 100 == 2:
                self._has_succeeded = True
                return response
            reason = get_error_reason(response)  # reads the body, which frees the connection
        if response.status_code in expect:
            return response
        transient, advice = self._classify_error(response.status_code, reason, _PERMISSIONS[verb])
        text = f"HTTP {response.status_code} ({reason}). {advice}"
        if response.status_code == 401 and not connection.anonymous:
            self._discard_connection(connection)  # new credentials fetch a new token
            raise self._make_credential_error(action, "unknown", text)
        raise StorageError(f"Cannot {action}: {text}", transient=transient)

    def _classify_error(self, status: int, reason: str, permission: str) -> tuple[bool, str]:
        if status == 400 and re.search("crc32c|checksum", reason, re.IGNORECASE):
            return True, CORRUPTION_ADVICE
        denial_advice = LOGIN_ADVICE if status == 401 else f"The credentials need {permission}."
        transient, advice = self._classify_status(status, permission, denial_advice)
        for pattern, specific_advice in _ADVICE_BY_REASON.items():
            if not transient and re.search(pattern, reason):
                return False, specific_advice
        if status == 404:
            advice = "Check the bucket's name and the endpoint, or create the bucket."
        return transient, advice

    def _translate_errors(self, action: str) -> AbstractContextManager[None]:
        # A failure must not be attributed to the response of an earlier operation.
        self._monitor.url, self._monitor.response = "", None
        return translate_errors(lambda error: self._make_request_error(action, error))

    def _make_request_error(self, action: str, error: Exception) -> StorageError:
        """Return the error for a request that got no response from GCS."""
        if isinstance(error, requests.RequestException):  # google-auth wraps those of its own requests
            return make_network_error(action, error, "REQUESTS_CA_BUNDLE")
        if failure := self._monitor.diagnose_error(error):
            return self._make_credential_error(action, *failure)
        if isinstance(error, OSError | exceptions.GoogleAuthError):
            return make_network_error(action, error, "REQUESTS_CA_BUNDLE", self._monitor.last_host)
        kind = type(error).__name__  # the message can quote a token
        return StorageError(
            f"Cannot {action}: {kind}. Check the endpoint, the storage options and the credentials."
        )


def get_error_reason(response: requests.Response) -> str:
    try:
        reason = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        reason = response.text or response.reason
    # An upload id grants write access to the upload.
    return re.sub(r"upload_id=[^\s&\"]+", "upload_id=...", " ".join(reason.split()))[:400]
