import google.auth
import pytest
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError

from cloudckpt._errors import StorageError
from tests.stores.bodies import MIB, Bytes, get, noise, put
from tests.support import fault_proxy as faults
from tests.support.locations import BUCKET, Location

DATA = noise(2 * MIB + 5)


@pytest.fixture
def proxy(gcs, proxy_for):
    return proxy_for(gcs)


def ranges(proxy):
    return [request.headers["Content-Range"] for request in proxy.seen("PUT")]


def test_an_object_is_two_requests_and_must_be_new(proxy):
    put(proxy.location.store(), "data/a", DATA)
    begin, _ = proxy.requests
    assert "ifGenerationMatch=0" in begin.path


def test_a_broken_upload_goes_on_from_the_servers_offset(proxy, gcs):
    proxy.on("PUT", "", faults.cut_request)
    put(proxy.location.store(), "data/a", DATA)
    size = len(DATA)
    assert ranges(proxy) == [
        f"bytes 0-{size - 1}/{size}",
        f"bytes */{size}",
        f"bytes {MIB}-{size - 1}/{size}",
    ]
    assert gcs.get("data/a") == DATA


def test_a_lost_final_reply_sends_nothing_again(proxy):
    proxy.on("PUT", "", faults.lose_reply)
    put(proxy.location.store(), "data/a", DATA)
    assert [request.size for request in proxy.seen("PUT")] == [len(DATA), 0]


@pytest.mark.parametrize("fault", [faults.cut_request, faults.lose_reply])
def test_an_upload_that_the_server_forgot_starts_over(proxy, gcs, fault):
    proxy.on("PUT", "", fault)
    proxy.on("PUT", "", faults.status(410))
    put(proxy.location.store(), "data/a", DATA)
    assert len(proxy.seen("POST")) == 2
    assert gcs.get("data/a") == DATA


def test_other_bytes_under_the_name_are_kept(gcs):
    gcs.put("data/a", b"theirs")
    with pytest.raises(StorageError, match="412"):
        put(gcs.store(), "data/a", b"mine!!")
    assert gcs.get("data/a") == b"theirs"


def test_an_organizations_policy_is_not_an_existing_key(proxy):
    proxy.on("POST", "", faults.status(412, message="Violates 'constraints/gcp.restrictNonCmekServices'"))
    with pytest.raises(StorageError, match="policy"):
        proxy.location.store().create("log/1", b"x")


def test_abort_ends_the_session(proxy, gcs_server):
    proxy.on("PUT", "", faults.cut_request)
    upload = proxy.location.store(retry_for=0).upload("data/a", Bytes(DATA))
    with pytest.raises(StorageError):
        upload.send(0)
    upload_id = proxy.seen("PUT")[0].path.partition("upload_id=")[2]
    assert upload_id in gcs_server.sessions
    upload.abort()
    assert upload_id not in gcs_server.sessions


def test_encryption_covers_everything_and_the_class_only_data(gcs):
    store = gcs.with_options(kms_key="projects/p/k", storage_class="nearline", project="p").store()
    store.create("log/1", b"x")
    for key in ("manifests/1", "data/a"):
        put(store, key, b"x")
    blobs = store.adapter.client.list_blobs(BUCKET, prefix=store.adapter.prefix)
    assert [(blob.storage_class, blob.kms_key_name) for blob in blobs] == [
        (name, "projects/p/k") for name in ("NEARLINE", "STANDARD", "STANDARD")
    ]
    assert store.adapter.client.project == "p"


def test_a_long_delete_gets_past_scattered_failures(proxy, gcs):
    for _ in range(3):
        proxy.on("delete", "", faults.status(503), skip=40)
    gcs.put("data/149", b"x")
    proxy.location.store().delete([f"data/{number}" for number in range(150)])
    assert gcs.keys() == []


def test_a_rejected_token_is_replaced(proxy, gcs, monkeypatch):
    tokens = iter(["first", "second"])

    class Renewing(Credentials):
        def refresh(self, request):
            self.token = next(tokens)

    # The library's own override of the endpoint, unlike the option, keeps credentials on plain http.
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", proxy.url)
    monkeypatch.setattr(google.auth, "default", lambda **_: (Renewing(), None))
    store = Location.of(gcs.uri).store()
    assert store.adapter.client.api_endpoint == proxy.url
    proxy.on("PUT", "", faults.status(401))
    put(store, "data/a", DATA)
    sent = [request.headers["Authorization"] for request in proxy.requests]
    assert sent == ["Bearer first"] * 2 + ["Bearer second"] * 2
    assert gcs.get("data/a") == DATA


def test_the_emulator_variable_needs_no_credentials(proxy, gcs, monkeypatch):
    gcs.put("log/1", b"x")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.url)
    assert get(Location.of(gcs.uri).store(), "log/1") == b"x"
    assert "Authorization" not in proxy.requests[0].headers


def test_an_https_endpoint_needs_credentials(gcs, monkeypatch):
    def default(**_):
        raise DefaultCredentialsError("none")

    monkeypatch.setattr(google.auth, "default", default)
    with pytest.raises(StorageError, match="gcloud auth"):
        gcs.with_options(endpoint_url="https://127.0.0.1:9").store().list("")
