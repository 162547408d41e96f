import os
import secrets

import pytest

from tests.cli.runs import assert_loads, at, contents, job, state_at, steps_in, train
from tests.support.fault_proxy import reply, status
from tests.support.locations import Location


@pytest.fixture
def doctor(cli, monkeypatch):
    """Uses small test objects, and returns {name: (status, detail)} of the warnings and failures."""
    monkeypatch.setattr("cloudckpt._tools.doctor._CHUNK_BYTES", 1024)

    def run(place, status=0):
        checks = cli("doctor", *at(place), "--json", status=status).json["checks"]
        return {c["name"]: (c["status"], c["detail"]) for c in checks if c["status"] in ("warn", "fail")}

    return run


@pytest.fixture
def own_bucket(s3):
    """Bucket settings must not reach the other tests."""
    name, client = f"doctor-{secrets.token_hex(4)}", s3.store().adapter.client
    client.create_bucket(Bucket=name)
    return Location.of(f"s3://{name}/runs/one", s3.options), client, name


def test_it_leaves_nothing_behind_and_a_live_job_undisturbed(cli, location):
    with job(location) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.wait()
        before = contents(location)
        checks = cli("doctor", *at(location), "--json").json["checks"]
        assert contents(location) == before
        ckpt.save(2, state_at(2))
    assert {check["status"] for check in checks} == {"ok"}
    assert {"create-if-absent", "multipart", "throughput", "clean-up"} < {check["name"] for check in checks}
    assert steps_in(location) == [1, 2]


def test_no_folder_is_left_and_the_backup_is_examined_too(cli, doctor, tmp_path):
    (tmp_path / "file").touch()
    out = cli("doctor", tmp_path / "new/run", "--backup", tmp_path / "file/run", status=1).out
    assert "Move what is in the way" in out and "1 check failed" in out
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(
    ("kind", "method", "path", "check", "fix"),
    [
        ("s3", "*", "", "list", "s3:ListBucket"),
        ("s3", "read", "/run/", "read", "s3:GetObject"),
        ("s3", "write", "", "write", "s3:PutObject"),
        ("s3", "write", "log/", "write log", "s3:PutObject"),
        ("s3", "write", "data/", "multipart", "s3:PutObject"),
        ("s3", "delete", "", "delete", "s3:DeleteObject"),
        ("s3", "DELETE", "uploadId", "abort", "s3:AbortMultipartUpload"),
        ("s3", "GET", r"\?uploads", "abort", "s3:ListBucketMultipartUploads"),
        ("gcs", "*", "", "list", "storage.objects.list"),
        ("gcs", "read", "/download/", "read", "storage.objects.get"),
        ("gcs", "write", "", "write", "storage.objects.create"),
        ("gcs", "delete", "", "delete", "storage.objects.delete"),
    ],
)
def test_each_missing_permission_is_named(doctor, new_location, proxy_for, kind, method, path, check, fix):
    place = new_location(kind)
    proxy = proxy_for(place)
    proxy.on(method, path, status(403), times=None)
    verdict, detail = doctor(proxy.location, status=1)[check]
    assert verdict == "fail" and fix in detail
    assert place.keys() == []


def test_a_jobs_credentials_pass_and_leave_nothing_in_the_log(doctor, gcs, proxy_for):
    proxy = proxy_for(gcs)
    proxy.on("delete", "log/", status(403), times=None)
    proxy.on("GET", r"/b/bucket\?", status(403), times=None)
    findings = doctor(proxy.location)
    assert list(findings) == ["lifecycle", "retention"] and "storage.buckets.get" in findings["lifecycle"][1]
    assert gcs.keys() == []


def test_a_store_that_overwrites_is_a_warning(doctor, s3, proxy_for):
    proxy = proxy_for(s3)
    proxy.on("PUT", "manifests/", reply(200), skip=1)
    assert doctor(proxy.location)["create-if-absent"][0] == "warn"


def test_what_cannot_be_deleted_after_all_is_named(doctor, gcs, proxy_for):
    proxy = proxy_for(gcs)
    proxy.on("delete", "manifests/", status(403), skip=1, times=None)
    _, detail = doctor(proxy.location, status=1)["clean-up"]
    assert gcs.keys()[-1].removeprefix("manifests/") + "*" in detail


@pytest.mark.parametrize(
    ("rule", "harms"),
    [
        ({"Filter": {"Prefix": ""}, "Expiration": {"Days": 30}}, True),
        ({"Filter": {"Prefix": "runs/one/log/"}, "Expiration": {"Days": 30}}, True),
        ({"Filter": {"Prefix": "runs"}, "Transitions": [{"Days": 9, "StorageClass": "GLACIER"}]}, True),
        ({"Filter": {"Prefix": "runs"}, "Transitions": [{"Days": 30, "StorageClass": "STANDARD_IA"}]}, False),
        ({"Filter": {"Prefix": "runs/one/marks/"}, "Expiration": {"Days": 30}}, True),
        ({"Filter": {"Prefix": "runs/one/tmp/"}, "Expiration": {"Days": 30}}, False),
        ({"Filter": {"Tag": {"Key": "a", "Value": "b"}}, "Expiration": {"Days": 30}}, False),
        ({"Filter": {"Prefix": ""}, "Expiration": {"Days": 30}, "Status": "Disabled"}, False),
        ({"Filter": {"Prefix": ""}, "Expiration": {"ExpiredObjectDeleteMarker": True}}, False),
    ],
)
def test_s3_lifecycle_rules(doctor, own_bucket, rule, harms):
    place, client, name = own_bucket
    rules = {"Rules": [{"ID": "tidy", "Status": "Enabled", **rule}]}
    client.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration=rules)
    findings = doctor(place, status=int(harms))
    assert "'tidy'" in findings["lifecycle"][1] if harms else not findings


def test_a_versioned_bucket_is_warned_of_and_keeps_no_version(doctor, own_bucket):
    place, client, name = own_bucket
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    assert "pruning frees nothing" in doctor(place)["lifecycle"][1]
    assert not {"Versions", "DeleteMarkers"} & client.list_object_versions(Bucket=name).keys()


def versioned(own_bucket, expiration=None):
    _, client, name = own_bucket
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    if expiration:
        rule = {"ID": "tidy", "Status": "Enabled", "NoncurrentVersionExpiration": expiration}
        rules = {"Rules": [{**rule, "Filter": {"Prefix": ""}}]}
        client.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration=rules)


@pytest.mark.parametrize(
    ("scope", "count", "frees"),
    [
        ("<Prefix>runs/</Prefix>", "", True),
        ("<Prefix>runs/one/data/</Prefix>", "", True),
        ("<ObjectSizeGreaterThan>1024</ObjectSizeGreaterThan>", "", True),
        ("<Prefix/>", "<NewerNoncurrentVersions>1</NewerNoncurrentVersions>", False),
        ("<Prefix>runs/one/log/</Prefix>", "", False),
        ("<And><Prefix>runs/</Prefix><ObjectSizeLessThan>1024</ObjectSizeLessThan></And>", "", False),
        ("<ObjectSizeGreaterThan>1000000000</ObjectSizeGreaterThan>", "", False),
    ],
)
def test_which_s3_rules_free_what_is_pruned(doctor, own_bucket, proxy_for, scope, count, frees):
    versioned(own_bucket)
    proxy = proxy_for(own_bucket[0])  # moto forgets a rule's count and sizes
    when = f"<NoncurrentDays>1</NoncurrentDays>{count}"
    action = f"<NoncurrentVersionExpiration>{when}</NoncurrentVersionExpiration>"
    rule = f"<Rule><ID>tidy</ID><Status>Enabled</Status><Filter>{scope}</Filter>{action}</Rule>"
    proxy.on(
        "GET", "lifecycle", reply(200, f"<LifecycleConfiguration>{rule}</LifecycleConfiguration>".encode())
    )
    _, detail = doctor(proxy.location).get("lifecycle", ("ok", ""))
    assert ("pruning frees nothing" in detail) != frees
    assert ("'tidy' never applies" in detail) == bool(count)


@pytest.mark.parametrize(
    ("default", "verdict", "words"),
    [
        ("<Days>30</Days>", "warn", "for 30 days"),
        ("<Years>2</Years>", "warn", "for 730 days"),
        ("<DefaultEventHold><Days>1</Days></DefaultEventHold>", "fail", "a hold"),
    ],
)
def test_nothing_is_written_under_object_lock(doctor, own_bucket, proxy_for, default, verdict, words):
    versioned(own_bucket, {"NoncurrentDays": 1})
    proxy = proxy_for(own_bucket[0])
    rule = f"<Rule><DefaultRetention><Mode>COMPLIANCE</Mode>{default}</DefaultRetention></Rule>"
    proxy.on(
        "GET",
        "object-lock",
        reply(200, f"<ObjectLockConfiguration>{rule}</ObjectLockConfiguration>".encode()),
    )
    found, detail = doctor(proxy.location, status=int(verdict == "fail"))["retention"]
    assert found == verdict and words in detail
    assert proxy.seen("write|delete") == []


@pytest.mark.parametrize(
    ("hidden", "expiration", "large"),
    [
        ("^$", {"NoncurrentDays": 1}, True),
        ("^$", None, False),
        ("object-lock", {"NoncurrentDays": 1}, False),
        ("object-lock|versioning|lifecycle", {"NoncurrentDays": 1}, False),
    ],
)
def test_large_objects_are_written_only_if_they_will_go(
    doctor, own_bucket, proxy_for, hidden, expiration, large
):
    versioned(own_bucket, expiration)
    proxy = proxy_for(own_bucket[0])
    proxy.on("GET", hidden, status(403), times=None)
    proxy.on("DELETE", "versionId", status(403), times=None)
    findings = doctor(proxy.location)
    assert bool(proxy.seen("write", "data/")) == large == ("free space" not in findings)
    assert "s3:DeleteObjectVersion" in findings["clean-up"][1]


def test_a_jobs_credentials_test_a_plain_s3_bucket_in_full(doctor, s3, proxy_for):
    proxy = proxy_for(s3)
    proxy.on("GET", "object-lock|version|lifecycle", status(403), times=None)
    findings = doctor(proxy.location)
    assert list(findings) == ["lifecycle", "retention"] and proxy.seen("write", "data/")
    assert "s3:GetBucketObjectLockConfiguration" in findings["retention"][1]


@pytest.fixture
def gcs_with(gcs, gcs_server, proxy_for):
    """`gcs_with(settings)` is a proxy before a new bucket that has them."""

    def make(settings):
        name = f"doctor-{secrets.token_hex(4)}"
        gcs_server.buckets[name], gcs_server.settings[name] = {}, settings
        return proxy_for(Location.of(f"gs://{name}/runs/one", gcs.options))

    return make


VERSIONED = {"versioning": {"enabled": True}}
RETAINED = {"retentionPolicy": {"retentionPeriod": "864000"}}
HELD = {"defaultEventBasedHold": True}


@pytest.mark.parametrize(
    ("settings", "verdict", "words"),
    [
        (RETAINED, "fail", "for 10 days"),
        ({"retentionPolicy": {"retentionPeriod": "60", "isLocked": True}}, "fail", "is locked"),
        ({**RETAINED, **VERSIONED}, "warn", "--clear-retention-period"),
        (HELD, "fail", "--no-default-event-based-hold"),
        ({"locationType": "zone"}, "fail", "does not support zonal"),
    ],
)
def test_nothing_is_written_to_a_gcs_bucket_that_would_keep_it(doctor, gcs_with, settings, verdict, words):
    proxy = gcs_with(settings)
    *_, (found, detail) = doctor(proxy.location, status=int(verdict == "fail")).values()
    assert found == verdict and words in detail
    assert proxy.seen("write|delete") == []


@pytest.mark.parametrize(
    ("settings", "verdict"), [(RETAINED, "fail"), (HELD, "fail"), (HELD | VERSIONED, "warn")]
)
def test_a_lock_that_cannot_be_read_costs_only_a_few_bytes(doctor, gcs_with, settings, verdict):
    proxy = gcs_with(settings)
    proxy.on("GET", r"/b/[^/]*\?", status(403), times=None)
    found, detail = doctor(proxy.location, status=int(verdict == "fail"))["free space"]
    assert found == verdict and "retention policy or a hold" in detail
    assert proxy.seen("write", "data/") == []


@pytest.mark.parametrize("settings", [RETAINED, HELD])
def test_a_job_saves_and_resumes_where_deletes_are_refused(gcs_with, settings, caplog):
    place = gcs_with(settings).location
    for steps in ([1, 2], [3, 4]):
        train(place, steps, keep_last=1)
    assert_loads(place, 4)
    assert "A retention policy or a hold protects the object" in caplog.text


def test_a_versioned_gcs_bucket_keeps_no_test_object(doctor, gcs_with, gcs_server):
    proxy = gcs_with({**VERSIONED, **deleting(numNewerVersions=2)})
    assert "Rule 1 never applies" in doctor(proxy.location)["lifecycle"][1]
    assert proxy.seen("write", "data/")
    assert [key for key in gcs_server.noncurrent if key[0] in proxy.location.uri] == []


def deleting(**condition):
    return {"lifecycle": {"rule": [{"action": {"type": "Delete"}, "condition": condition}]}}


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        (deleting(age=30), "fail"),
        (deleting(age=30, matchesSuffix=[".json"]), "fail"),
        (deleting(age=30, matchesSuffix=[".tmp"]), None),
        (deleting(age=30, matchesPrefix=["other/"]), None),
        ({**deleting(daysSinceNoncurrentTime=0), "versioning": {"enabled": True}}, None),
        (deleting(age=1, isLive=False), None),
        (VERSIONED | deleting(age=1, isLive=False, matchesStorageClass=["STANDARD"]), None),
        (VERSIONED | deleting(age=1, isLive=False, matchesStorageClass=["ARCHIVE"]), "warn"),
        (VERSIONED | deleting(numNewerVersions=1, daysSinceNoncurrentTime=7), "warn"),
        (VERSIONED | deleting(noncurrentTimeBefore="2020-01-01"), "warn"),
        (VERSIONED | deleting(isLive=False, matchesSuffix=[".json"]), "warn"),
        (VERSIONED | deleting(isLive=False, matchesPrefix=["runs/one/log/"]), "warn"),
        (VERSIONED, "warn"),
        ({"softDeletePolicy": {"retentionDurationSeconds": "604800"}}, "warn"),
    ],
)
def test_gcs_bucket_settings(doctor, gcs_with, settings, verdict):
    findings = doctor(gcs_with(settings).location, status=int(verdict == "fail"))
    assert [found for found, _ in findings.values()] == ([verdict] if verdict else [])
