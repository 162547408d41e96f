"""Public and requester-pays buckets, from Python, a config and the command line."""

import json
import re

import google.auth
import pytest
import torch
from google.oauth2.credentials import Credentials

import cloudckpt
from cloudckpt._cli import main
from cloudckpt._errors import ConfigError, StorageError
from tests.cli.runs import assert_loads, at, job, options, state_at, steps_in, train
from tests.stores.bodies import MIB, begin, get, noise, put
from tests.support import fault_proxy as faults
from tests.support.credential_server import confine_to_loopback
from tests.support.locations import Location


def public(exchange):
    """Anybody may read, and nobody write. moto wants some key for an object that has no ACL."""
    if exchange.command not in ("GET", "HEAD") or "Authorization" in exchange.headers:
        return faults.status(403)(exchange)
    exchange.headers["Authorization"] = "AWS4-HMAC-SHA256 Credential=any/1/us-east-1/s3/aws4_request"
    return faults.forward(exchange)


def requester_pays(exchange):
    if exchange.server.location.kind == "s3":
        paid = "x-amz-request-payer" in exchange.headers["Authorization"]  # it must be signed too
        paid &= exchange.headers["x-amz-request-payer"] == "requester"
        refusal = faults.status(403, message="Access Denied")
    else:
        paid = re.search("userProject=payer|upload_id=", exchange.path)
        refusal = faults.status(
            400, message="Bucket is a requester pays bucket but no user project provided."
        )
    (faults.forward if paid else refusal)(exchange)


@pytest.fixture
def guarded(bucket, proxy_for):
    """`guarded(policy)` is a proxy that holds every request to the policy."""

    def guard(policy):
        proxy = proxy_for(bucket)
        proxy.on("*", "", policy, times=None)
        return proxy

    return guard


@pytest.fixture(params=[public, requester_pays])
def shared(request, guarded):
    """Somebody else's bucket, with the options that it takes."""
    place = guarded(request.param).location
    return place.with_options(anonymous=True) if request.param is public else paying(place)


def paying(place):
    return place.with_options(requester_pays=True, **({"project": "payer"} if place.kind == "gcs" else {}))


@pytest.fixture
def google_login(monkeypatch):
    """`google_login(proxy, default)` sends the proxy what `default` finds, as `endpoint_url` would not."""

    def log_in(proxy, default):
        confine_to_loopback(monkeypatch)
        monkeypatch.delenv("STORAGE_EMULATOR_HOST")
        monkeypatch.setenv("API_ENDPOINT_OVERRIDE", proxy.url)
        monkeypatch.setattr(google.auth, "default", default)
        return Location.of(proxy.location.uri)

    return log_in


def test_a_shared_run_is_read_from_python_and_copied(bucket, shared, local):
    train(bucket, [1])
    assert_loads(shared, 1)
    assert main(["copy", shared.uri, local.uri, *options(src=shared)]) == 0
    assert_loads(local, 1)


def test_a_shared_file_is_imported(bucket, shared, local, tmp_path):
    torch.save(state_at(7), tmp_path / "file")
    bucket.put("model_7.pt", (tmp_path / "file").read_bytes())
    assert main(["import", f"{shared.uri}/model_7.pt", local.uri, *options(src=shared)]) == 0
    assert len(steps_in(local)) == 1


def test_a_config_names_a_shared_backup(bucket, shared, local, tmp_path):
    train(bucket, [1])
    config = {"uri": local.uri, "backup": shared.uri, "backup_storage_options": shared.options}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["show", "--config", str(tmp_path / "config.json")]) == 0


def test_a_job_starts_from_a_shared_run_and_saves_with_its_own_options(bucket, shared, new_location):
    train(bucket, [4])
    own, state = new_location(bucket.kind), state_at(0)
    with job(own, init_from=shared.uri, init_from_storage_options=shared.options) as ckpt:
        ckpt.restore(state)
        ckpt.save(5, state)
    torch.testing.assert_close(state, state_at(4))
    assert steps_in(own) == [5]


def test_a_job_pays_for_its_backup(guarded, bucket, local):
    train(local, backup=paying(guarded(requester_pays).location), keep_last=1)
    assert_loads(bucket, 3)


def test_every_kind_of_request_is_paid_for(guarded, bucket):
    proxy = guarded(requester_pays)
    proxy.rules.insert(0, faults.Rule("POST", "uploadId", faults.lose_reply, 1, 0))  # leads to a HEAD
    store, large = paying(proxy.location).store(), noise(17 * MIB)
    assert store.create("log/1", b"x")
    put(store, "data/a", large)
    begin(store, "data/b", large).abort()
    store.abort_uploads(lambda key: True)
    assert get(store, "data/a", 5, 9) == large[5:9]
    assert store.folders("") == ["data/", "log/"]
    store.delete([entry.key for entry in store.walk()])
    assert bucket.keys() == []


def test_doctor_pays_too(guarded, capsys, monkeypatch):
    monkeypatch.setattr("cloudckpt._tools.doctor._CHUNK_BYTES", 1024)
    assert main(["doctor", *at(paying(guarded(requester_pays).location)), "--json"]) == 0
    assert {check["status"] for check in json.loads(capsys.readouterr().out)["checks"]} == {"ok"}


def test_a_bucket_that_wants_payment_names_the_option(guarded):
    with pytest.raises(StorageError, match="set the storage option requester_pays"):
        steps_in(guarded(requester_pays).location)


def test_a_refused_write_blames_anonymous(guarded):
    with pytest.raises(StorageError, match=r"anonymous sends no credentials.*(PutObject|objects.create)"):
        train(guarded(public).location.with_options(anonymous="yes"))


def test_without_aws_credentials_the_option_is_named_and_works(s3, proxy_for, monkeypatch):
    train(s3, [1])
    proxy = proxy_for(s3)
    proxy.on("*", "", public, times=None)
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.setenv("BOTO_CONFIG", "/dev/null")
        with pytest.raises(StorageError, match="set the storage option anonymous"):
            steps_in(proxy.location)
        assert_loads(proxy.location.with_options(anonymous=True), 1)


def test_without_google_credentials_the_option_is_named_and_works(gcs, proxy_for, google_login):
    def default(**_):
        raise google.auth.exceptions.DefaultCredentialsError("none")

    train(gcs, [1])
    place = google_login(proxy_for(gcs), default)
    with pytest.raises(StorageError, match="set the storage option anonymous"):
        steps_in(place)
    assert_loads(place.with_options(anonymous=True), 1)


@pytest.mark.parametrize(
    ("option", "quota", "own", "billed"),
    [("a", "b", "c", "a"), (None, "b", "c", "b"), (None, None, "c", "c")],
)
def test_which_google_project_is_billed(gcs, proxy_for, google_login, option, quota, own, billed):
    proxy = proxy_for(gcs)
    place = google_login(proxy, lambda **_: (Credentials("token", quota_project_id=quota), own))
    for pays in (False, True):
        place.with_options(requester_pays=pays, project=option).store().list("")
    assert [re.findall(r"userProject=(\w+)", request.path) for request in proxy.requests] == [[], [billed]]


def test_requester_pays_needs_a_google_project(gcs):
    with pytest.raises(ConfigError, match="Set the storage option project"):
        steps_in(gcs.with_options(requester_pays=True))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"anonymous": "hunter2"}, r"anonymous must be true or false\.$"),
        ({"requester_pays": ["x"]}, "requester_pays must be true or false"),
        ({"anonymous": True, "requester_pays": "true"}, "Remove one"),
        ({"anon": True}, "Did you mean 'anonymous'"),
    ],
)
def test_wrong_options_are_refused(bucket, wrong, message):
    with pytest.raises(ConfigError, match=message):
        cloudckpt.Checkpointer(bucket.uri, storage_options={**bucket.options, **wrong})


def test_options_must_be_a_mapping(bucket):
    with pytest.raises(ConfigError, match=r"are a str\. Give a dict"):
        cloudckpt.Checkpointer(bucket.uri, storage_options="anonymous=true")
