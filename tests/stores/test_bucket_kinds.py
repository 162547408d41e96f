"""Access points, S3 Express, zonal buckets, and the settings of the SDKs that a user's policy may demand."""

import hashlib
import json
import socket
import ssl

import google.auth
import pytest
from google.cloud.storage._http import Connection
from google.oauth2.credentials import Credentials

from cloudckpt._cli import main
from cloudckpt._errors import ConfigError, StorageError
from cloudckpt.stores._registry import normalize_uri
from tests.cli.runs import assert_loads, at, steps_in, train
from tests.stores.bodies import MIB, noise, put
from tests.support import fault_proxy as faults
from tests.support.credential_server import TlsProxy, confine_to_loopback, in_seconds, key_and_certificate
from tests.support.locations import BUCKET, Location

ARN = "arn:aws:s3:eu-west-1:123456789012:accesspoint"
EXPRESS = "fast--use1-az4--x-s3"


@pytest.mark.parametrize(
    ("typed", "prefix"),
    [
        (f"s3://{ARN}/team", ""),
        (f"s3://{ARN}/team/runs//a@b/", "/runs/a@b"),
        (f"s3a://{ARN}:team/run", "/run"),
        (f"s3:/{ARN}/team/run", "/run"),
    ],
)
def test_the_spellings_of_an_access_point_agree(typed, prefix):
    assert normalize_uri(typed) == f"s3://{ARN}:team{prefix}" == normalize_uri(normalize_uri(typed))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (f"{ARN}/team/run", "Write s3:// before"),
        (f"gs://{ARN}/team/run", "no valid bucket"),
        (f"s3://{ARN}/team/../run", "Spell the prefix out"),
        (f"s3://{ARN}", "accesspoint/NAME"),
        ("s3://arn:aws:s3:::bucket/run", "s3://bucket/prefix"),
        ("s3://arn:aws:s3::123456789012:accesspoint/abc.mrap/run", "Multi-Region"),
        ("s3://arn:aws:s3-object-lambda:eu-west-1:123456789012:accesspoint/a/run", "Object Lambda"),
        ("s3://arn:aws:s3-outposts:eu-west-1:123456789012:outpost/op-1/accesspoint/a/run", "Outposts"),
    ],
)
def test_other_arns_are_refused(typed, message):
    with pytest.raises(ConfigError, match=message):
        normalize_uri(typed)


@pytest.fixture
def access_point(s3, proxy_for, monkeypatch):
    """A proxy that serves the bucket as an access point, and the place as a user would name it."""
    proxy, look_up = proxy_for(s3), socket.getaddrinfo

    def on_loopback(host, *arguments, **keywords):
        # botocore puts the access point before the endpoint's host, and no resolver must be asked for that.
        if host not in ("127.0.0.1", "team-123456789012.127.0.0.1"):
            pytest.fail(f"The SDK was about to reach {host}.")
        return look_up("127.0.0.1", *arguments, **keywords)

    def serve(exchange):
        exchange.path = f"/{BUCKET}{exchange.path}"
        exchange.headers.replace_header("Host", proxy.upstream)
        faults.forward(exchange)

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    proxy.on("*", "", serve, times=None)
    return proxy, Location.of(s3.uri.replace(BUCKET, f"{ARN}/team"), proxy.location.options)


def test_a_run_lives_behind_an_access_point(access_point, s3):
    proxy, place = access_point
    train(place, keep_last=1)
    put(place.store(), "large", noise(17 * MIB))
    assert_loads(place, 3)
    assert steps_in(s3) == [3] and len(s3.get("large")) == 17 * MIB
    assert main(["verify", *at(place)]) == 0
    assert all("/eu-west-1/s3/" in request.headers["Authorization"] for request in proxy.requests)


def test_a_refusal_by_an_access_point_names_both_policies(access_point):
    proxy, place = access_point
    proxy.heal()
    proxy.on("*", "", faults.status(403), times=None)
    with pytest.raises(StorageError, match="policies of the access point and of its bucket"):
        steps_in(place)


def test_a_setting_that_rules_an_access_point_out_is_not_blamed_on_credentials(access_point, monkeypatch):
    monkeypatch.setenv("AWS_S3_USE_ARN_REGION", "false")
    with pytest.raises(StorageError, match=r"eu-west-1.*Check the URI and the storage options"):
        steps_in(access_point[1])


@pytest.fixture
def express(s3, proxy_for, monkeypatch):
    """A proxy that serves the bucket as a directory bucket, and the place in it."""
    confine_to_loopback(monkeypatch)
    proxy = proxy_for(s3)
    keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": "c", "Expiration": in_seconds(300)}
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
    session = f"<CreateSessionResult><Credentials>{fields}</Credentials></CreateSessionResult>"

    def serve(exchange):
        exchange.path = exchange.path.replace(EXPRESS, BUCKET)
        faults.forward(exchange)

    proxy.on("GET", r"\?session", faults.reply(200, session.encode()), times=None)
    proxy.on("*", "", serve, times=None)
    return proxy, Location.of(s3.uri.replace(BUCKET, EXPRESS), proxy.location.options)


def test_a_run_lives_in_a_directory_bucket(express, monkeypatch):
    proxy, place = express
    train(place, [1])
    assert_loads(place, 1)
    assert {request.headers["x-amz-s3session-token"] for request in proxy.seen("write")} == {"c"}
    monkeypatch.setattr("cloudckpt._tools.doctor._CHUNK_BYTES", 1024)
    assert main(["doctor", *at(place)]) == 0
    assert proxy.seen("GET", "versioning|object-lock") == []  # S3 has neither for such a bucket


@pytest.mark.parametrize(("method", "path", "mode"), [("GET", r"\?session", ""), ("write", "", "ReadWrite")])
def test_a_refusal_by_s3_express_names_its_one_permission(express, method, path, mode):
    proxy, place = express
    proxy.rules.insert(0, faults.Rule(method, path, faults.status(403), None, 0))
    with pytest.raises(StorageError, match=f"need s3express:CreateSession.*{mode}") as raised:
        train(place)
    assert "need s3:" not in str(raised.value)


@pytest.mark.parametrize("setting", ["true", "false"])
def test_payloads_are_signed_if_the_profile_says_so(s3, proxy_for, tmp_path, monkeypatch, setting):
    (tmp_path / "config").write_text(
        "[profile job]\naws_access_key_id = a\naws_secret_access_key = b\n"
        f"s3 =\n  payload_signing_enabled = {setting}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    proxy, data = proxy_for(s3), noise(17 * MIB)
    put(proxy.location.with_options(profile="job").store(), "data/a", data)
    hashes = {hashlib.sha256(part).hexdigest() for part in (data[: 16 * MIB], data[16 * MIB :])}
    sent = {request.headers["x-amz-content-sha256"] for request in proxy.seen("PUT")}
    assert sent == (hashes if setting == "true" else {"UNSIGNED-PAYLOAD"})
    assert s3.get("data/a") == data


@pytest.mark.parametrize(
    ("status", "message", "advice"),
    [
        (400, "This bucket requires appendable objects.", "does not support zonal"),
        (400, "Zonal buckets do not support resumable upload.", "does not support zonal"),
        (403, "job does not have serviceusage.services.use access to the project.", "the billed project"),
        (403, "Object 'a' is under active Event-Based hold and cannot be deleted, overwritten", "Release it"),
    ],
)
def test_gcs_refusals_that_no_storage_permission_mends(gcs, proxy_for, status, message, advice):
    proxy = proxy_for(gcs)
    proxy.on("write", "", faults.status(status, message=message))
    with pytest.raises(StorageError, match=advice):
        put(proxy.location.store(), "data/a", b"x")


@pytest.fixture
def mutual_tls(gcs, tmp_path):
    """Google's host for client certificates, on loopback. It accepts only the one in client.pem."""
    key, certificate = key_and_certificate()
    for name in ("server.pem", "client.pem"):
        (tmp_path / name).write_text(key + certificate)
    workload = {"cert_path": str(tmp_path / "client.pem"), "key_path": str(tmp_path / "client.pem")}
    (tmp_path / "config.json").write_text(json.dumps({"cert_configs": {"workload": workload}}))

    def serve(exchange):
        status, body, headers = exchange.ask()
        if "Location" in headers:
            headers["Location"] = headers["Location"].replace("http:", "https:")
        exchange.send(status, body, headers)

    with TlsProxy(gcs, tmp_path / "server.pem") as proxy, pytest.MonkeyPatch.context() as patch:
        proxy.context.verify_mode = ssl.CERT_REQUIRED
        proxy.context.load_verify_locations(cadata=certificate)
        proxy.on("POST", "", serve, times=None)
        confine_to_loopback(patch)
        patch.delenv("STORAGE_EMULATOR_HOST")
        patch.setattr(Connection, "DEFAULT_API_MTLS_ENDPOINT", proxy.url)
        patch.setattr(Connection, "DEFAULT_API_ENDPOINT", "https://storage.googleapis.com")
        patch.setattr(google.auth, "default", lambda **_: (Credentials("token"), None))
        patch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "server.pem"))
        patch.setenv("GOOGLE_API_CERTIFICATE_CONFIG", str(tmp_path / "config.json"))
        patch.setenv("GOOGLE_API_USE_CLIENT_CERTIFICATE", "true")
        yield Location.of(gcs.uri)


def test_a_client_certificate_is_shown_to_its_own_host(mutual_tls):
    train(mutual_tls, [1])
    assert_loads(mutual_tls, 1)


def test_a_renewed_client_certificate_is_read_again(mutual_tls, tmp_path):
    (tmp_path / "client.pem").write_text("".join(key_and_certificate()))
    store = mutual_tls.store(retry_for=0)
    with pytest.raises(StorageError) as raised:
        store.list("")
    (tmp_path / "client.pem").write_text((tmp_path / "server.pem").read_text())
    assert raised.value.transient and store.list("") == []


def test_a_broken_client_certificate_is_named(mutual_tls, tmp_path):
    (tmp_path / "client.pem").write_text("no certificate")
    with pytest.raises(StorageError, match=r"no usable client certificate.*GOOGLE_API_CERTIFICATE_CONFIG"):
        mutual_tls.store(retry_for=0).list("")
