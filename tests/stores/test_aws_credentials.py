"""Each of botocore's sources of credentials, through outages and refusals."""

import hashlib
import json
import os
import re
import sys

import pytest
from botocore.credentials import SSOProvider
from botocore.tokens import SSOTokenProvider
from botocore.utils import ContainerMetadataFetcher

from cloudckpt.stores import _bucket
from tests.stores.credential_checks import failed_save, opened, steps, train
from tests.support import fault_proxy as faults
from tests.support.credential_server import SECRET, CredentialServer, confine_to_loopback, in_seconds

ROLE = "role_arn = arn:aws:iam::123456789012:role/job"
ROLES = "security-credentials/$"


def sts_error(status, code, message=""):
    error = f"<Error><Code>{code}</Code><Message>{message} {SECRET}</Message></Error>"
    return faults.reply(status, f"<ErrorResponse>{error}</ErrorResponse>".encode())


def json_error(status, code):
    return faults.reply(status, json.dumps({"message": SECRET}).encode(), {"x-amzn-ErrorType": code})


def plain(status):
    return faults.reply(status, SECRET.encode())


def store_expired_sso_token(folder):
    session = {"accessToken": SECRET, "expiresAt": in_seconds(-60), "refreshToken": SECRET}
    session |= {"clientId": "client", "clientSecret": SECRET, "registrationExpiresAt": in_seconds(3600)}
    (folder / f"{hashlib.sha1(b'work').hexdigest()}.json").write_text(json.dumps(session))


@pytest.fixture
def proxy(s3, proxy_for):
    return proxy_for(s3)


@pytest.fixture
def server():
    with CredentialServer() as server:
        yield server


@pytest.fixture
def services(server, proxy_for):
    return proxy_for(server.location())


@pytest.fixture
def use(proxy, services, tmp_path):
    """`use(source)` leaves botocore that one source of credentials, and aims it at `services`."""
    (tmp_path / "token").write_text(SECRET)
    (tmp_path / "helper.py").write_text(
        "import json, urllib.request\n"
        f"granted = json.load(urllib.request.urlopen('{services.url}/container'))\n"
        "print(json.dumps({'Version': 1, **granted}))"
    )
    store_expired_sso_token(tmp_path)
    profiles = {
        "assume role": f"{ROLE}\nsource_profile = base\n"
        f"[profile base]\naws_access_key_id = base\naws_secret_access_key = {SECRET}",
        "web identity": f"{ROLE}\nweb_identity_token_file = {tmp_path / 'token'}",
        "instance, then role": f"{ROLE}\ncredential_source = Ec2InstanceMetadata",
        "instance, v2 only": "ec2_metadata_v1_disabled = true",
        "process": f"credential_process = {sys.executable} -S {tmp_path / 'helper.py'}",
        "sso": "sso_session = work\nsso_account_id = 1\nsso_role_name = job\n"
        f"[sso-session work]\nsso_region = us-east-1\nsso_start_url = {services.url}",
    }

    def use(source):
        (tmp_path / "config").write_text(f"[default]\n{profiles.get(source, '')}\n")
        if source == "container":
            patch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{services.url}/container")
        if source.startswith("instance"):
            patch.delenv("AWS_EC2_METADATA_DISABLED")

    with pytest.MonkeyPatch.context() as patch:  # ends before the bucket is emptied with the usual keys
        confine_to_loopback(patch)
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        patch.setenv("BOTO_CONFIG", os.devnull)
        patch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", services.url)
        patch.setenv("AWS_ENDPOINT_URL_STS", f"{services.url}/aws-sts")
        patch.setenv("AWS_ENDPOINT_URL_SSO", services.url)
        patch.setenv("AWS_ENDPOINT_URL_SSO_OIDC", f"{services.url}/oidc")
        patch.setattr(SSOProvider, "_SSO_TOKEN_CACHE_DIR", str(tmp_path))
        patch.setattr(SSOTokenProvider, "_SSO_TOKEN_CACHE_DIR", str(tmp_path))
        patch.setattr(ContainerMetadataFetcher, "SLEEP_TIME", 0)
        yield use


@pytest.fixture
def no_grace(monkeypatch):
    """An unclear failure at launch is final at once, so only a failure that is understood is transient."""
    monkeypatch.setattr(_bucket, "_CREDENTIAL_GRACE_SECONDS", 0)


def expire(proxy):
    proxy.on("*", "", faults.status(400, "ExpiredToken"))


# name: (source, path, fault, what the message says)
OUTAGES = {
    "instance 503": ("instance", "", plain(503), "instance metadata"),
    "instance throttled": ("instance", "/role$", plain(429), "instance metadata"),
    "instance token 500": ("instance, v2 only", "api/token", plain(500), "instance metadata"),
    "instance as a source": ("instance, then role", ROLES, plain(503), "instance metadata"),
    "container 500": ("container", "", plain(500), "container"),
    "container reset": ("container", "", faults.reset, "container"),
    "STS throttles": ("assume role", "", sts_error(400, "Throttling"), "STS"),
    "STS 503": ("assume role", "", sts_error(503, "ServiceUnavailable"), "STS"),
    "STS reset": ("assume role", "", faults.reset, "connection to 127.0.0.1"),
    "STS misses the IdP": ("web identity", "", sts_error(400, "IDPCommunicationError"), "STS"),
    "SSO throttles": ("sso", "federation", json_error(429, "TooManyRequestsException"), "Identity Center"),
    "SSO renewal 500": ("sso", "oidc", json_error(500, "InternalServerException"), "Identity Center"),
    "SSO renewal reset": ("sso", "oidc", faults.reset, "Identity Center"),
}
REFUSALS = {
    "assume role": ("assume role", "", sts_error(403, "AccessDenied"), "STS.*AccessDenied.*trust policy"),
    "web identity": ("web identity", "", sts_error(403, "AccessDenied"), "STS.*trust policy"),
    "bad token": ("web identity", "", sts_error(400, "InvalidIdentityToken"), "STS.*token file"),
    "container": ("container", "", plain(403), "container.*HTTP 403"),
    "SSO role": ("sso", "federation", json_error(403, "ForbiddenException"), "Identity Center.*sso_role"),
    "SSO token": ("sso", "federation", json_error(401, "UnauthorizedException"), "aws sso login"),
    "SSO renewal": ("sso", "oidc", json_error(400, "InvalidGrantException"), "aws sso login"),
}
NO_KEY = sts_error(400, "InvalidIdentityToken", "Couldn't retrieve verification key from your provider")
UNCLEAR = {
    "instance out of reach": ("instance", "", faults.reset, "AWS_ACCESS_KEY_ID"),
    "process fails": ("process", "", plain(503), "credential_process"),
    "STS gets no key": ("web identity", "", NO_KEY, "STS"),
    "token expired": ("web identity", "", sts_error(400, "ExpiredTokenException"), "STS"),
}


def cases(table):
    return pytest.mark.parametrize(("source", "path", "fault", "message"), table.values(), ids=table)


@cases(OUTAGES)
def test_an_outage_at_launch_is_transient(use, proxy, services, no_grace, source, path, fault, message):
    use(source)
    services.on("*", path, fault, times=None)
    with opened(proxy.location, retry_for=0) as ckpt:
        error = failed_save(ckpt)
        assert error.transient
        assert message in str(error)
        services.heal()
        ckpt.save(2, {"epoch": 2})
    assert steps(proxy.location) == [2]


@cases(OUTAGES | UNCLEAR)
def test_a_loop_outlasts_a_failed_renewal(
    use, proxy, services, tmp_path, no_grace, source, path, fault, message
):
    rules = []

    def break_down():
        rules.append(services.on("*", path, fault, times=4))
        store_expired_sso_token(tmp_path)
        expire(proxy)

    use(source)
    assert train(proxy.location, break_down) == 2
    assert rules[0].hits == 4


@pytest.mark.parametrize("source", ["instance", "container", "web identity"])
def test_a_loop_outlasts_a_failed_renewal_ahead_of_expiry(use, proxy, server, services, no_grace, source):
    server.lifetime = 50  # so short that botocore renews at every request
    use(source)
    assert train(proxy.location, lambda: services.on("*", "", plain(503))) == 2
    assert services.rules[0].hits == 1


@cases(UNCLEAR | {"one missed lookup": ("instance", ROLES, plain(503), "")})
def test_a_loop_outlasts_a_blip_at_launch(use, proxy, services, source, path, fault, message):
    use(source)
    rule = services.on("*", path, fault, times=2 if fault is faults.reset else 1)
    assert train(proxy.location) == 2
    assert rule.hits == rule.times


@cases(UNCLEAR)
def test_an_unclear_failure_at_launch_soon_becomes_final(
    use, proxy, services, monkeypatch, source, path, fault, message
):
    monkeypatch.setattr(_bucket, "_CREDENTIAL_GRACE_SECONDS", 0.2)
    use(source)
    services.on("*", path, fault, times=None)
    with opened(proxy.location) as ckpt:
        error = failed_save(ckpt)
    assert not error.transient
    assert message in str(error)


@pytest.mark.parametrize("mid_run", [False, True], ids=["launch", "mid-run"])
@cases(REFUSALS)
def test_a_refusal_is_final_and_names_who_refused(
    use, proxy, services, tmp_path, mid_run, source, path, fault, message
):
    use(source)
    with opened(proxy.location, retry_for=5) as ckpt:
        if mid_run:
            ckpt.save(1, {"epoch": 1})
            ckpt.wait()
            store_expired_sso_token(tmp_path)
            expire(proxy)
        services.on("*", path, fault, times=None)
        error = failed_save(ckpt)
        services.heal()
    assert not error.transient
    assert re.search(message, str(error))
    assert "s3:List" not in str(error)


@pytest.mark.parametrize("source", ["nothing", "instance"])
def test_no_credentials_at_all_is_final_at_the_first_try(use, proxy, services, source):
    use(source)
    services.on("GET", ROLES, plain(404), times=None)  # a machine that has no role
    with opened(proxy.location, retry_for=0) as ckpt:
        error = failed_save(ckpt)
    assert not error.transient
    assert "AWS_ACCESS_KEY_ID" in str(error)
    assert bool(services.requests) == (source == "instance")


def test_a_missing_token_file_is_named(use, proxy, tmp_path, no_grace):
    use("web identity")
    (tmp_path / "token").unlink()
    with opened(proxy.location, retry_for=0) as ckpt:
        error = failed_save(ckpt)
    assert not error.transient
    assert str(tmp_path / "token") in str(error)


def test_a_helper_that_prints_no_json_is_named(use, proxy, tmp_path, no_grace):
    use("process")
    (tmp_path / "helper.py").write_text(f"print('{SECRET}')")
    with opened(proxy.location, retry_for=0) as ckpt:
        assert "credential_process" in str(failed_save(ckpt))


def test_sts_is_asked_once_a_try_and_within_the_request_timeout(use, proxy, services):
    use("web identity")
    services.on("*", "", faults.stall, times=None)
    with opened(proxy.location, retry_for=0, request_timeout=0.2) as ckpt:
        assert failed_save(ckpt).transient
    assert len(services.requests) == 1


@pytest.mark.parametrize("name", ["KeyUnavailable", "KMSInternal", "DependencyTimeout", "Throttling"])
@pytest.mark.parametrize("kind", ["read|list", "write"])
def test_a_loop_outlasts_a_blip_in_kms(proxy, name, kind):
    rule = proxy.on(kind, "", faults.status(400, f"KMS.{name}Exception"), times=2)
    assert train(proxy.location) == 2
    assert rule.hits == 2


def test_a_disabled_kms_key_is_final(proxy):
    proxy.on("write", "", faults.status(400, "KMS.DisabledException"), times=None)
    with opened(proxy.location, retry_for=0) as ckpt:
        error = failed_save(ckpt)
    assert not error.transient
    assert "KMS key" in str(error)
