import os
import re
from types import SimpleNamespace

import pytest

from cloudckpt._errors import ConfigError, StorageError
from tests.stores.bodies import MIB, begin, get, noise, put
from tests.support import fault_proxy as faults

GIB = 1024 * MIB
LARGE = noise(17 * MIB)


@pytest.fixture
def proxy(s3, proxy_for):
    return proxy_for(s3)


def test_parts_are_equal_checksummed_and_sent_plainly(proxy):
    put(proxy.location.store(), "data/a", noise(33 * MIB))
    parts = sorted(proxy.seen("PUT"), key=lambda request: re.search(r"partNumber=(\d+)", request.path)[1])
    assert [part.size for part in parts] == [16 * MIB, 16 * MIB, MIB]
    for part in parts:
        assert part.headers["x-amz-checksum-crc32"]
        assert part.headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
        assert not {"Expect", "Content-Encoding", "Transfer-Encoding"} & set(part.headers)


def test_a_small_object_is_one_request(proxy):
    put(proxy.location.store(), "data/a", b"x")
    assert len(proxy.requests) == 1


def test_a_second_try_waits_to_hear_a_refusal(proxy):
    proxy.on("PUT", "", faults.reset)
    put(proxy.location.store(), "data/a", b"x")
    assert [request.headers["Expect"] for request in proxy.requests] == [None, "100-continue"]


@pytest.mark.parametrize("size", [256 * MIB, 320_000 * MIB, 320_000 * MIB + 1, 5000 * GIB, 50_000 * GIB])
def test_parts_keep_within_the_limits_of_the_service(s3, size):
    def views(start, stop):
        raise LookupError(start, stop)

    upload = s3.store().upload("data/a", SimpleNamespace(size=size, views=views))
    spans = []
    for part in (0, upload.parts - 1):
        with pytest.raises(LookupError) as raised:
            upload.send(part)
        spans.append(raised.value.args)
    upload.abort()
    (_, part_size), (last_start, last_stop) = spans
    assert upload.parts <= 10_000
    assert 5 * MIB <= part_size <= 5 * GIB
    assert last_start == part_size * (upload.parts - 1) < last_stop == size


def test_an_object_beyond_the_limit_is_refused_before_any_request(proxy):
    with pytest.raises(StorageError, match="too much"):
        proxy.location.store().upload("data/a", SimpleNamespace(size=50_000 * GIB + 1))
    assert proxy.requests == []


def test_a_lost_reply_to_complete_is_recognised(proxy, s3):
    rule = proxy.on("POST", "uploadId", faults.lose_reply)
    put(proxy.location.store(), "data/a", LARGE)
    assert rule.hits == len(proxy.seen("HEAD")) == 1
    assert s3.get("data/a") == LARGE


def test_an_error_inside_a_200_is_tried_again(proxy, s3):
    proxy.on("POST", "uploadId", faults.status(200, "InternalError"))
    put(proxy.location.store(), "data/a", LARGE)
    assert s3.get("data/a") == LARGE


@pytest.mark.parametrize(
    ("method", "path", "field"), [("POST", "uploads", "UploadId"), ("PUT", "partNumber", "ETag")]
)
def test_a_reply_that_lacks_a_field_is_tried_again_and_then_named(proxy, s3, method, path, field):
    empty = faults.reply(200, b"<Result/>")
    proxy.on(method, path, empty)
    put(proxy.location.store(), "data/a", LARGE)
    assert s3.get("data/a") == LARGE
    proxy.on(method, path, empty, times=None)
    with pytest.raises(StorageError, match=f"data/b: the reply has no {field}"):
        put(proxy.location.store(retry_for=0), "data/b", LARGE)


@pytest.mark.parametrize("replace", [False, True])
def test_an_aborted_upload_does_not_pass_for_finished(s3, replace):
    store = s3.store()
    if replace:
        put(store, "data/a", bytes(len(LARGE)))
    upload = begin(store, "data/a", LARGE, replace=replace)
    store.abort_uploads(lambda key: True)
    with pytest.raises(StorageError, match="aborted the upload"):
        upload.finish()


def test_encryption_covers_everything_and_the_class_only_data(proxy):
    store = proxy.location.with_options(kms_key="alias/k", storage_class="standard_ia").store()
    store.create("log/1", b"x")
    for key, data in [("manifests/1", b"x"), ("data/small", b"x"), ("data/large", LARGE)]:
        put(store, key, data)
    sent = [request.headers for request in proxy.requests if "uploadId" not in request.path]
    assert [headers["x-amz-storage-class"] for headers in sent] == [None, None, "STANDARD_IA", "STANDARD_IA"]
    assert {headers["x-amz-server-side-encryption"] for headers in sent} == {"aws:kms"}
    assert {headers["x-amz-server-side-encryption-aws-kms-key-id"] for headers in sent} == {"alias/k"}


def test_md5_stands_in_for_crc32(proxy, s3):
    proxy.on("PUT", "", faults.flip_request)
    put(proxy.location.with_options(checksum="md5").store(), "data/a", LARGE)
    assert not [name for request in proxy.requests for name in request.headers if "checksum" in name.lower()]
    assert s3.get("data/a") == LARGE


def test_a_token_that_expires_between_parts_is_looked_up_again(proxy, s3, tmp_path, monkeypatch):
    def log_in(key):
        (tmp_path / "keys").write_text(f"[job]\naws_access_key_id={key}\naws_secret_access_key=secret\n")

    def expire(exchange):
        log_in("RENEWED")
        faults.status(400, "ExpiredToken")(exchange)

    log_in("FIRST")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    proxy.on("PUT", "partNumber=2", expire)
    upload = begin(proxy.location.with_options(profile="job", region="eu-west-3").store(), "data/a", LARGE)
    upload.finish()
    signed = [
        re.search(r"=(\w+)/\d+/([^/]+)", r.headers["Authorization"]) for r in proxy.seen("PUT", "ber=2")
    ]
    assert [match.groups() for match in signed] == [("FIRST", "eu-west-3"), ("RENEWED", "eu-west-3")]
    monkeypatch.undo()
    assert s3.get("data/a") == LARGE


def test_missing_credentials_are_explained_and_found_later(s3, monkeypatch):
    store = s3.store()
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.setenv("BOTO_CONFIG", os.devnull)
        with pytest.raises(StorageError, match="no usable AWS credentials"):
            store.list("")
    assert store.list("") == []


@pytest.mark.parametrize(
    "options",
    [
        {"profile": "absent"},
        {"region": "eu west"},
        {"ca_bundle": "absent.pem"},
        {"addressing_style": "paths"},
        {"storage_class": "GLACIER"},
        {"checksum": "sha1"},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(s3, options):
    with pytest.raises(ConfigError, match=next(iter(options.values()))):
        s3.with_options(**options).store().list("")


def test_a_service_without_conditional_writes_overwrites(proxy):
    def refuse_conditions(exchange):
        refused = "If-None-Match" in exchange.headers
        (faults.status(501, "NotImplemented") if refused else faults.forward)(exchange)

    proxy.on("PUT", "", refuse_conditions, times=None)
    store = proxy.location.store()
    assert [store.create("log/1", data) for data in (b"1", b"2")] == [True, True]
    assert get(store, "log/1") == b"2"


def test_deletes_go_in_batches_of_a_thousand(proxy):
    proxy.on("delete", "", faults.reply(200, b"<DeleteResult/>"), times=None)
    proxy.location.store().adapter.delete([f"data/{number}" for number in range(2001)])
    assert len(proxy.requests) == 3


@pytest.mark.parametrize(("code", "transient"), [("AccessDenied", False), ("InternalError", True)])
def test_one_key_that_stays_fails_the_batch(proxy, code, transient):
    body = f"<DeleteResult><Error><Key>run/data/b</Key><Code>{code}</Code></Error></DeleteResult>"
    proxy.on("delete", "", faults.reply(200, body.encode()))
    with pytest.raises(StorageError, match=f"data/b: {code}") as raised:
        proxy.location.store(retry_for=0).delete(["data/a", "data/b"])
    assert raised.value.transient is transient


def test_a_service_that_refuses_batches_gets_single_deletes(proxy, s3):
    rule = proxy.on("POST", "delete", faults.status(400, "MissingContentMD5"), times=None)
    store = proxy.location.store()
    for key in ("data/a", "data/b"):
        s3.put(key, b"x")
        store.delete([key, "data/missing"])
    assert s3.keys() == []
    assert rule.hits == 1


def test_short_pages_are_followed_and_folder_markers_skipped(proxy, s3):
    def shorten(exchange):
        exchange.path += "&max-keys=2"
        faults.forward(exchange)

    for name in ("", *"abcd"):
        s3.put(f"data/{name}", b"")
    proxy.on("list", "", shorten, times=None)
    assert [entry.key for entry in proxy.location.store().list("data/")] == [
        f"data/{name}" for name in "abcd"
    ]
    assert len(proxy.requests) == 3


def uploads_page(*keys, more=""):
    uploads = "".join(f"<Upload><Key>{key}</Key><UploadId>1</UploadId></Upload>" for key in keys)
    end = f"<IsTruncated>{str(bool(more)).lower()}</IsTruncated><NextKeyMarker>{more}</NextKeyMarker>"
    return faults.reply(
        200, f"<ListMultipartUploadsResult>{uploads}{end}</ListMultipartUploadsResult>".encode()
    )


def test_uploads_are_found_where_a_prefix_must_be_a_whole_key(proxy):
    store, asked = proxy.location.store(), []
    prefix = store.adapter.prefix
    proxy.on("list", "prefix=[^&]", uploads_page())
    proxy.on("list", "", uploads_page(f"{prefix}data/a", "other/data/a", more="next"))
    proxy.on("list", "key-marker=next", uploads_page(f"{prefix}data/b", f"{prefix[:-1]}-2/data/a"))
    store.abort_uploads(asked.append)
    assert asked == ["data/a", "data/b"]


def test_a_policy_may_forbid_listing_the_whole_bucket(proxy):
    rule = proxy.on("list", "prefix=(&|$)", faults.status(403))
    proxy.location.store().abort_uploads(lambda key: True)
    assert rule.hits == 1
