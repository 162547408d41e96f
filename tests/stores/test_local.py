import errno
import os
from pathlib import Path

import pytest

from cloudckpt._errors import NotFoundError, StorageError
from cloudckpt.stores._local import LocalStore
from tests.stores.bodies import begin, get, put


def failing(number, after=lambda *arguments: None):
    def call(*arguments):
        after(*arguments)
        raise OSError(number, os.strerror(number))

    return call


def test_reading_creates_nothing(local):
    store = local.store()
    assert store.list("log/") == []
    with pytest.raises(NotFoundError):
        get(store, "log/1")
    store.delete(["log/1"])
    store.abort_uploads(lambda key: True)
    assert not os.path.exists(local.uri)


def test_a_file_in_place_of_the_folder_is_not_an_empty_run(local):
    Path(local.uri).touch()
    store = local.store()
    for call in (lambda: store.list("log/"), lambda: get(store, "log/1"), lambda: store.create("log/1", b"")):
        with pytest.raises(StorageError, match="in the way"):
            call()


def test_a_forbidden_folder_is_not_an_empty_run(local, monkeypatch):
    monkeypatch.setattr(os, "scandir", failing(errno.EACCES))  # root would get past chmod
    with pytest.raises(StorageError, match="permissions") as raised:
        local.store(retry_for=0).list("log/")
    assert not raised.value.transient


@pytest.mark.parametrize(
    "write", [put, lambda store, key, data: store.create(key, data)], ids=["put", "create"]
)
def test_bytes_are_durable_before_their_name_and_the_name_after(local, monkeypatch, write):
    root, synced, fsync = Path(local.uri), [], os.fsync
    path = root / "data/a"

    def note(descriptor):
        synced.append((os.fstat(descriptor).st_ino, path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    write(local.store(), "data/a", b"x")
    expected = [(root.parent, False), (root, False), (path, False), (path.parent, True)]
    assert synced == [(each.stat().st_ino, named) for each, named in expected]


@pytest.mark.parametrize(
    "link",
    [*map(failing, (errno.EPERM, errno.ENOSYS, errno.ENOTSUP)), failing(errno.EEXIST, after=os.link)],
    ids=["EPERM", "ENOSYS", "ENOTSUP", "NFS reports a false failure"],
)
def test_odd_mounts_keep_create_exclusive(local, monkeypatch, link):
    monkeypatch.setattr(os, "link", link)
    store = local.store()
    assert [store.create("log/1", data) for data in (b"1", b"2")] == [True, False]
    put(store, "data/a", b"a")
    assert {key: local.get(key) for key in local.keys()} == {"data/a": b"a", "log/1": b"1"}  # noqa: SIM118


def test_a_rename_that_fails_after_it_worked_counts(local, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(os, "replace", failing(errno.ENOENT, after=os.replace))
    put(local.store(), "data/a", b"a")
    assert local.get("data/a") == b"a"


def test_a_full_disk_is_final_and_leaves_no_file(local, monkeypatch):
    store = local.store(retry_for=0)
    store.create("log/1", b"x")
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    for write in (lambda: store.create("log/2", b"x"), lambda: put(store, "log/2", b"x")):
        with pytest.raises(StorageError, match=r"log/2.*Free some space") as raised:
            write()
        assert not raised.value.transient
        assert local.keys() == ["log/1"]


def test_a_full_disk_without_hard_links_leaves_no_file(local, monkeypatch):
    def fill_the_disk(*arguments):
        monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))

    monkeypatch.setattr(os, "link", failing(errno.EPERM, after=fill_the_disk))
    with pytest.raises(StorageError, match="Free some space"):
        local.store().create("log/1", b"x")
    assert local.keys() == []


def test_a_mount_without_fsync_still_works(local, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    put(local.store(), "data/a", b"a")
    assert local.get("data/a") == b"a"


def test_other_bytes_under_the_name_are_kept(local):
    local.put("data/a", b"theirs")
    with pytest.raises(StorageError):
        put(local.store(), "data/a", b"mine!!")
    assert local.get("data/a") == b"theirs"


def test_an_aborted_upload_does_not_pass_for_finished(local):
    store = local.store()
    local.put("data/a", b"old")
    upload = begin(store, "data/a", b"new", replace=True)
    store.abort_uploads(lambda key: True)
    with pytest.raises(StorageError, match="another job"):
        upload.finish()


def test_files_of_others_are_not_unfinished_uploads(local):
    for key in ("data/.a.tmp", "notes.tmp"):
        local.put(key, b"")
    local.store().abort_uploads(lambda key: True)
    assert local.keys() == ["data/.a.tmp", "notes.tmp"]


def test_a_create_that_a_collector_clears_away_may_be_tried_again(local, monkeypatch):
    store, link = local.store(), os.link

    def clear_first(*paths):
        monkeypatch.setattr(os, "link", link)
        store.abort_uploads(lambda key: True)
        link(*paths)

    monkeypatch.setattr(os, "link", clear_first)
    with pytest.raises(StorageError) as raised:
        LocalStore(local.uri, {}, timeout=1, connections=1).create("marks/gate", b"")
    assert raised.value.transient
    assert store.create("marks/gate", b"")
