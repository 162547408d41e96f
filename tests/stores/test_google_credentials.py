"""Each of google-auth's sources of credentials, through outages and refusals."""

import json
import re
import sys
from types import SimpleNamespace

import google.auth._exponential_backoff
import google.auth.external_account
import google.oauth2.credentials
import pytest
from google.auth.compute_engine import _metadata

from cloudckpt.stores import _bucket
from tests.stores.credential_checks import failed_save, opened, steps, train
from tests.support import fault_proxy as faults
from tests.support.credential_server import (
    SECRET,
    CredentialServer,
    TlsProxy,
    confine_to_loopback,
    key_and_certificate,
)
from tests.support.locations import Location

IAM = "generateAccessToken"


def oauth_error(status, code):
    return faults.reply(status, json.dumps({"error": code, "error_description": SECRET}).encode())


def api_error(status, name):
    error = {"code": status, "status": name, "message": SECRET}
    return faults.reply(status, json.dumps({"error": error}).encode())


def plain(status, headers=()):
    return faults.reply(status, SECRET.encode(), headers)


@pytest.fixture(scope="module")
def pems():
    return key_and_certificate()


@pytest.fixture
def proxy(gcs, proxy_for):
    return proxy_for(gcs)


@pytest.fixture
def server():
    with CredentialServer() as server:
        yield server


@pytest.fixture
def use(proxy, proxy_for, server, pems, tmp_path):
    """`use(source)` leaves google-auth that one source. It returns the proxy in front of its services."""
    key, certificate = pems
    (tmp_path / "server.pem").write_text(key + certificate)
    (tmp_path / "trusted.pem").write_text(certificate)
    (tmp_path / "token").write_text(SECRET)
    metadata = proxy_for(server.location())
    granted = {"version": 1, "success": True, "id_token": SECRET}
    granted["token_type"] = "urn:ietf:params:oauth:token-type:jwt"
    (tmp_path / "helper.py").write_text(
        f"import urllib.request\nurllib.request.urlopen('{metadata.url}/subject')\n"
        f"print({json.dumps(granted)!r})"
    )

    def use(source):
        iam = f"{services.url}/v1/projects/-/serviceAccounts/job@example.com:{IAM}"
        user = {
            "type": "authorized_user",
            "client_id": "me",
            "client_secret": SECRET,
            "refresh_token": SECRET,
        }
        federated = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/a",
            "subject_token_type": granted["token_type"],
            "token_url": f"{services.url}/google-sts",
            "credential_source": {"file": str(tmp_path / "token")},
        }
        command = f"{sys.executable} -S {tmp_path / 'helper.py'}"
        files = {
            "user": user,
            "key": {
                "type": "service_account",
                "client_email": "job@example.com",
                "private_key": key,
                "token_uri": f"{services.url}/oauth",
            },
            "impersonated": {
                "type": "impersonated_service_account",
                "source_credentials": user,
                "service_account_impersonation_url": iam,
            },
            "federated": federated,
            "federated, impersonated": federated | {"service_account_impersonation_url": iam},
            "federated by URL": federated | {"credential_source": {"url": f"{services.url}/subject"}},
            "federated by program": federated | {"credential_source": {"executable": {"command": command}}},
        }
        if source in files:
            (tmp_path / "credentials.json").write_text(json.dumps(files[source]))
            patch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
        if source == "metadata":
            patch.setattr(_metadata, "_NO_GCE_CHECK", False)
        return metadata if source in ("metadata", "federated by program") else services

    with (
        TlsProxy(server.location(), tmp_path / "server.pem") as services,
        pytest.MonkeyPatch.context() as patch,
    ):
        confine_to_loopback(patch)
        # The library's own override of the endpoint, unlike the option, keeps credentials on plain http.
        patch.setenv("API_ENDPOINT_OVERRIDE", proxy.url)
        patch.delenv("STORAGE_EMULATOR_HOST")
        patch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
        patch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "trusted.pem"))
        patch.setenv("GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES", "1")
        patch.setenv("GCE_METADATA_IP", metadata.url.removeprefix("http://"))
        patch.setattr(_metadata, "_GCE_METADATA_HOST", metadata.url.removeprefix("http://"))
        patch.setattr(_metadata, "_GCE_PRODUCT_NAME_FILE", str(tmp_path / "absent"))
        patch.setattr(google.oauth2.credentials, "_GOOGLE_OAUTH2_TOKEN_ENDPOINT", f"{services.url}/oauth")
        patch.setattr(google.auth.external_account, "_CLOUD_RESOURCE_MANAGER", f"{services.url}/projects/")
        patch.setattr(google.auth._exponential_backoff, "time", SimpleNamespace(sleep=lambda seconds: None))
        yield use


@pytest.fixture
def run(gcs):
    return Location.of(gcs.uri)


@pytest.fixture
def no_grace(monkeypatch):
    """An unclear failure at launch is final at once, so only a failure that is understood is transient."""
    monkeypatch.setattr(_bucket, "_CREDENTIAL_GRACE_SECONDS", 0)


# name: (source, path, fault, what the message says)
OUTAGES = {
    "federated 503": ("federated", "sts", plain(503), "HTTP 503"),
    "federated quota": ("federated", "sts", oauth_error(429, "quota_exceeded"), "quota_exceeded"),
    "federated unavailable": ("federated", "sts", oauth_error(400, "temporarily_unavailable"), "HTTP 400"),
    "federated reset": ("federated", "sts", faults.reset, "connection to 127.0.0.1"),
    "subject token 500": ("federated by URL", "subject", plain(500), "HTTP 500"),
    "federated, IAM 503": ("federated, impersonated", IAM, api_error(503, "UNAVAILABLE"), "UNAVAILABLE"),
    "IAM 503": ("impersonated", IAM, api_error(503, "UNAVAILABLE"), "UNAVAILABLE"),
    "user 502": ("user", "oauth", plain(502), "HTTP 502"),
    "key 503": ("key", "oauth", plain(503), "HTTP 503"),
    "metadata 503": ("metadata", "/token", plain(503), "HTTP 503"),
    "metadata starting": ("metadata", "", plain(503, {"Metadata-Flavor": "Google"}), "HTTP 503"),
}
REFUSALS = {
    "user": ("user", "oauth", oauth_error(400, "invalid_grant"), "invalid_grant.*gcloud auth"),
    "key": ("key", "oauth", oauth_error(400, "invalid_grant"), "invalid_grant.*key"),
    "federated": ("federated", "sts", oauth_error(400, "invalid_grant"), "invalid_grant.*workload identity"),
    "IAM": ("impersonated", IAM, api_error(403, "PERMISSION_DENIED"), "serviceAccountTokenCreator"),
    "metadata": ("metadata", "service-accounts", plain(403), "HTTP 403.*workload identity"),
}
UNCLEAR = {
    "program fails": ("federated by program", "subject", plain(503), "program"),
    "a web page": ("federated", "sts", plain(200), "no usable Google credentials"),
    "no service account": ("metadata", "service-accounts", plain(404), "Give the machine a service account"),
    "a proxy answers": ("metadata", "", plain(503), "gcloud auth"),
}


def cases(table):
    return pytest.mark.parametrize(("source", "path", "fault", "message"), table.values(), ids=table)


@cases(OUTAGES)
def test_an_outage_at_launch_is_transient(use, run, proxy, no_grace, source, path, fault, message):
    services = use(source)
    services.on("*", path, fault, times=None)
    with opened(run, retry_for=0) as ckpt:
        error = failed_save(ckpt)
        assert error.transient
        assert message in str(error)
        services.heal()
        ckpt.save(2, {"epoch": 2})
    assert steps(run) == [2]
    assert proxy.requests[0].headers["Authorization"] == f"Bearer {SECRET}"


@cases(OUTAGES | UNCLEAR)
def test_a_loop_outlasts_a_failed_renewal(use, run, proxy, server, no_grace, source, path, fault, message):
    times = 6 if source == "metadata" else 4  # more than google-auth tries by itself

    def break_down():
        services.on("*", path, fault, times=times)
        if source == "federated by program":
            proxy.on("*", "", faults.status(401))

    if source != "federated by program":  # starting a program at every request would be slow
        server.lifetime = 60  # so short that google-auth renews at every request
    services = use(source)
    assert train(run, break_down) == 2
    assert services.rules[0].hits == times


def test_a_metadata_server_that_vanishes_in_mid_run_is_an_outage(use, run, proxy, no_grace):
    def break_down():
        proxy.on("*", "", faults.status(401))  # which makes the store look for credentials afresh
        services.on("*", "", faults.reset, times=6)

    services = use("metadata")
    assert train(run, break_down) == 2
    assert services.rules[0].hits == 6


@cases(UNCLEAR)
def test_a_loop_outlasts_a_blip_at_launch(use, run, source, path, fault, message):
    rule = use(source).on("*", path, fault)
    assert train(run) == 2
    assert rule.hits == 1


@cases(UNCLEAR)
def test_an_unclear_failure_at_launch_soon_becomes_final(use, run, monkeypatch, source, path, fault, message):
    monkeypatch.setattr(_bucket, "_CREDENTIAL_GRACE_SECONDS", 0.2)
    use(source).on("*", path, fault, times=None)
    with opened(run) as ckpt:
        error = failed_save(ckpt)
    assert not error.transient
    assert message in str(error)


@pytest.mark.parametrize("mid_run", [False, True], ids=["launch", "mid-run"])
@cases(REFUSALS)
def test_a_refusal_is_final_and_says_what_to_check(use, run, server, mid_run, source, path, fault, message):
    server.lifetime = 60
    services = use(source)
    with opened(run, retry_for=0) as ckpt:
        if mid_run:
            ckpt.save(1, {"epoch": 1})
            ckpt.wait()
        services.on("*", path, fault, times=None)
        error = failed_save(ckpt)
        services.heal()
    assert not error.transient
    assert re.search(message, str(error))


@pytest.mark.parametrize("source", ["nothing", "metadata"])
def test_no_credentials_at_all_is_final_at_the_first_try(use, run, source):
    use(source).on("*", "", faults.reset, times=None)  # a machine outside Google Cloud
    with opened(run, retry_for=0) as ckpt:
        error = failed_save(ckpt)
    assert not error.transient
    assert "gcloud auth" in str(error)


def test_tokens_that_gcs_never_accepts_soon_become_final(use, run, proxy, monkeypatch):
    monkeypatch.setattr(_bucket, "_CREDENTIAL_GRACE_SECONDS", 0.2)
    use("key")
    proxy.on("*", "", faults.status(401), times=None)
    with opened(run, retry_for=5) as ckpt:
        assert not failed_save(ckpt).transient


def test_a_failed_look_up_of_the_project_stops_nothing(use, run):
    rule = use("federated").on("GET", "/projects/1", api_error(503, "UNAVAILABLE"), times=None)
    assert train(run, retry_for=0) == 2
    assert rule.hits


def test_an_untrusted_token_service_is_final(use, run, monkeypatch):
    use("user")
    with monkeypatch.context() as patch, opened(run, retry_for=0) as ckpt:
        patch.setenv("REQUESTS_CA_BUNDLE", "")
        error = failed_save(ckpt)
    assert not error.transient
    assert "certificate" in str(error)
