"""What a launch asks of the store does not grow with the run, and the index that sees to it loses nothing."""

import errno
import os
import threading
from collections import Counter

import pytest

import cloudckpt
from cloudckpt._cli import main
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.maintenance import indexer
from cloudckpt.stores._local import LocalStore
from tests.run.states import (
    blank,
    contents,
    flip,
    job,
    keys_in,
    listed,
    loaded,
    save_steps,
    state_at,
    stored_bytes,
    where,
)

_SLACK = 14  # calls: up to a batch waits for the index, a page may be due, and background passes may merge


@pytest.fixture
def calls(monkeypatch):
    """The calls that any thread makes of any folder, by method. A listing of any length is one."""
    made = []

    def count(name):
        method = getattr(LocalStore, name)

        def counted(store, *args, **options):
            made.append(name)
            return method(store, *args, **options)

        monkeypatch.setattr(LocalStore, name, counted)

    for name in ("create", "upload", "read", "list", "delete", "abort_uploads"):
        count(name)

    def since_last_asked():
        found = Counter(made)
        made.clear()
        return found

    return since_last_asked


def let_housekeeping_end():
    """Unlike `wait`, this asks for no work that has been put off."""
    while busy := [t for t in threading.enumerate() if t.name in ("cloudckpt-prune", "cloudckpt-backup")]:
        busy[0].join()


KINDS = {
    "no pruning": {},
    "backup": {"backup": True},
    "late metrics": {"best_metric": "loss", "marks": True},
    "keep_every": {"keep_last": 1, "keep_every": 1},
    "everything": {"backup": True, "best_metric": "loss", "marks": True, "keep_last": 1, "keep_every": 1},
}


@pytest.mark.parametrize("kind", KINDS)
def test_calls_do_not_grow_with_the_run(local, new_location, calls, kind):
    settings = dict(KINDS[kind])
    backup = new_location("local") if settings.pop("backup", False) else None
    marks, step = settings.pop("marks", False), 0

    def save(ckpt):
        nonlocal step
        step += 1
        ckpt.save(step, state_at(step))

    def costs_at(length):
        with job(local, backup, **settings) as ckpt:
            ckpt.restore(blank())
            while step < length:
                if marks and step:
                    cloudckpt.annotate(local.uri, step, metrics={"loss": 1 / step})
                    cloudckpt.tag(local.uri, step, f"step-{step}")
                save(ckpt)
        calls()
        with job(local, backup, **settings) as ckpt:
            ckpt.restore(blank())
            save(ckpt)
            ckpt.wait()
            relaunch = calls()
            for _ in range(4):
                save(ckpt)
                ckpt.wait()
            later = calls()
        return relaunch, later, calls()

    short, long = costs_at(10), costs_at(50)
    places = 2 if backup else 1
    for few, many in zip(short, long, strict=True):
        assert many["read"] <= few["read"] + places * _SLACK
    assert long[0].total() - long[0]["list"] < 50 * places
    assert long[1]["list"] <= 2 * short[1]["list"]
    assert listed(local) == listed(backup or local) == [*range(1, step + 1)]


def test_long_listings_are_spread_over_many_saves_and_close_finishes_pruning(
    local, new_location, monkeypatch
):
    monkeypatch.setattr(Location, "listing_page_size", 2)  # so that 20 checkpoints are ten pages
    backup, rules, listings, real = new_location("local"), {"keep_last": 20}, [], LocalStore.list
    save_steps(local, range(20), backup, **rules)
    monkeypatch.setattr(
        LocalStore, "list", lambda store, folder: listings.append(folder) or real(store, folder)
    )
    with job(local, backup, **rules) as ckpt:
        ckpt.restore(blank())
        ckpt.save(20, state_at(20))
        ckpt.wait()
        listings.clear()
        for step in range(21, 26):
            ckpt.save(step, state_at(step))
            let_housekeeping_end()
        assert {*listings} == {"marks/"}
        assert loaded(backup) == 25
    assert listed(local) == listed(backup) == [*range(6, 26)]


@pytest.mark.parametrize("cause", ["a failed copy", "a tag on a lost copy"])
def test_a_backup_does_not_wait_for_its_next_listing_after(local, new_location, monkeypatch, cause):
    monkeypatch.setattr(Location, "listing_page_size", 1)
    backup, create = new_location("local"), LocalStore.create

    def refuse_in_backup(store, key, data):
        if str(store._root) == backup.uri:
            raise cloudckpt.StorageError("refused")
        return create(store, key, data)

    save_steps(local, range(6), backup)
    with job(local, backup) as ckpt:
        ckpt.restore(blank())
        ckpt.save(6, state_at(6))
        ckpt.wait()
        if cause == "a failed copy":
            with monkeypatch.context() as patch:
                patch.setattr(LocalStore, "create", refuse_in_backup)
                ckpt.save(7, state_at(7))
                with pytest.raises(cloudckpt.StorageError, match="refused"):
                    ckpt.wait()
        else:
            backup.remove(keys_in(backup, "manifests/")[0])
            cloudckpt.tag(local.uri, min({*range(6)} - {*listed(backup)}), "wanted")
            ckpt.save(7, state_at(7))
            ckpt.wait()
        ckpt.save(8, state_at(8))
    assert listed(backup) == [*range(9)]


def test_a_run_without_an_index_pays_in_full_once(local, calls):
    save_steps(local, range(40))
    for key in keys_in(local, "index/"):
        local.remove(key)
    calls()
    save_steps(local, [40])
    assert calls()["read"] > 80
    save_steps(local, [41])
    assert calls()["read"] < 25


def test_a_short_run_has_no_index(local):
    save_steps(local, range(12), keep_last=3)
    assert not keys_in(local, "index/")


def test_leftovers_go_and_shared_data_stays_though_no_old_manifest_is_read(local):
    save_steps(local, range(20))
    with job(local) as ckpt:  # from here on, only indexed checkpoints need the first `base`
        ckpt.restore(blank())
        ckpt.save(20, {**state_at(20), "base": state_at(21)["weights"]})
    before = stored_bytes(local)
    remains = [f"data/{slot:012d}-0123456789abcdef" for slot in (3, 23)]
    remains += [f"manifests/{slot:012d}-0123456789abcdef.json" for slot in (3, 23)]
    for key in remains:
        local.put(key, b"x")
    with job(local) as ckpt:
        next(ckpt.loop(blank(), 99))
    assert not {*remains} & {*local.keys()}
    assert stored_bytes(local) == before
    save_steps(local, [22], keep_last=1, keep_every=10)
    assert listed(local) == [0, 10, 20, 22]
    assert [loaded(local, step) for step in (0, 10, 22)] == [0, 10, 22]


def test_the_index_shrinks_with_the_run_and_goes_with_it(local):
    save_steps(local, range(20))
    before = sum(len(local.get(key)) for key in keys_in(local, "index/"))
    assert main(["prune", local.uri, "--keep-last", "2"]) == 0
    assert listed(local) == [18, 19]
    assert sum(len(local.get(key)) for key in keys_in(local, "index/")) < before / 4
    assert main(["rm", local.uri, "--force", "--yes"]) == 0
    assert not local.keys()


def test_a_bucket_keeps_an_index_that_pruning_relies_on(bucket):
    save_steps(bucket, range(12), losses=[5, 1, *range(2, 12)], best_metric="loss")
    first = keys_in(bucket, "index/")
    assert first
    # Only a job that takes old checkpoints from the index can do without these two objects.
    hidden = {key: bucket.get(key) for key in (keys_in(bucket, "log/")[2], keys_in(bucket, "manifests/")[1])}
    for key in hidden:
        flip(bucket, key)
    save_steps(bucket, [12], keep_last=2)
    for key, data in hidden.items():
        bucket.put(key, data)
    assert listed(bucket) == [1, 11, 12]
    assert [loaded(bucket, which) for which in ("best", 11, "latest")] == [1, 11, 12]
    assert len(keys_in(bucket, "data/")) <= 4
    assert not {*first} & {*bucket.keys()}
    assert cloudckpt.status(**where(bucket)).stored_bytes == sum(map(len, contents(bucket).values()))
    cloudckpt.remove(**where(bucket), force=True)
    assert not bucket.keys()


def test_a_damaged_page_of_a_short_run_goes_too(local):
    save_steps(local, range(5))
    local.put("index/000000000003-0123456789abcdef.json", b"damaged")
    save_steps(local, [5])
    assert "index/000000000003-0123456789abcdef.json" not in keys_in(local, "index/")


def test_a_damaged_page_is_stepped_past_and_replaced(local, caplog):
    save_steps(local, range(12))
    pages = keys_in(local, "index/")
    for key in pages:
        flip(local, key)
    assert listed(local) == [*range(12)]
    assert f"{pages[0]} does not match its own hash" in caplog.text
    save_steps(local, [12])
    assert keys_in(local, "index/")
    assert not {*pages} & {*local.keys()}
    assert [loaded(local, step) for step in range(13)] == [*range(13)]


def test_a_manifest_that_was_rebuilt_after_it_was_indexed_keeps_its_new_data(local, new_location):
    backup = new_location("local")
    save_steps(local, range(12), backup)
    flip(local, keys_in(local, "manifests/")[2])
    assert main(["verify", local.uri, "--backup", backup.uri]) == 1  # the index hides no damage from it
    assert main(["verify", local.uri, "--backup", backup.uri, "--repair"]) == 0
    for step in (12, 13):
        save_steps(local, [step])
        assert main(["verify", local.uri]) == 0


def test_an_index_that_cannot_be_written_stops_neither_saves_nor_pruning(local, monkeypatch, caplog):
    link = os.link

    def refuse_index(source, target):
        if "/index/" in str(target):
            raise OSError(errno.EACCES, "refused")
        link(source, target)

    monkeypatch.setattr(os, "link", refuse_index)
    save_steps(local, range(14), keep_last=10)
    assert listed(local) == [*range(4, 14)]
    assert caplog.text.count("The index was not updated") == 1


def test_a_large_index_is_cut_into_pages_that_are_not_rewritten(local, monkeypatch, calls):
    monkeypatch.setattr(indexer, "_PAGE_BYTES", 4000)
    save_steps(local, range(30))
    full = {key for key in keys_in(local, "index/") if len(local.get(key)) > 2000}
    assert len(full) > 2
    save_steps(local, range(30, 40))
    assert full < {*keys_in(local, "index/")}
    calls()
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(**where(local))] == [*range(40)]
    assert calls()["read"] < 20


@pytest.mark.parametrize("obstacle", ["a file called index", "a page that may not be read"])
def test_a_run_opens_and_goes_on_where_the_index_is_refused(local, monkeypatch, caplog, obstacle):
    read = LocalStore.read

    def refuse_index(store, key, *span):
        if key.startswith("index/"):
            raise cloudckpt.StorageError("refused")
        return read(store, key, *span)

    if obstacle == "a file called index":
        local.put("index", b"the user's own")
    save_steps(local, range(12))
    if obstacle == "a page that may not be read":
        monkeypatch.setattr(LocalStore, "read", refuse_index)
    assert listed(local) == [*range(12)]
    save_steps(local, [12], keep_last=10)
    assert listed(local) == [*range(3, 13)]
    assert "Going on without the index" in caplog.text
    assert "Pruning failed" not in caplog.text


def test_a_damaged_manifest_that_is_indexed_keeps_its_data_while_pruning_goes_on(local):
    save_steps(local, range(12))
    key = keys_in(local, "manifests/")[4]
    whole = local.get(key)
    flip(local, key)
    before = stored_bytes(local)
    save_steps(local, [12], keep_last=1, keep_every=4)
    assert stored_bytes(local) < before / 2
    local.put(key, whole)
    assert [loaded(local, step) for step in listed(local)] == [0, 4, 8, 12]


def test_the_pages_of_another_run_change_nothing_and_go(local, new_location):
    other = new_location("local")
    save_steps(other, range(100, 112), losses=range(-12, 0), best_metric="loss")
    for key in keys_in(other, "index/"):
        local.put(key, other.get(key))
    save_steps(local, range(12), losses=[5, 1, *range(2, 12)], best_metric="loss", keep_last=9)
    assert [loaded(local, step) for step in listed(local)] == [1, *range(3, 12)]
    assert (loaded(local), loaded(local, "best")) == (11, 1)
    assert not {*keys_in(other, "index/")} & {*local.keys()}


@pytest.mark.parametrize("successor", ["a new run", "a copy of the same run"])
def test_a_job_that_outlives_its_run_deletes_nothing_of_the_next(local, new_location, monkeypatch, successor):
    monkeypatch.setattr(Location, "listing_page_size", 1)  # so that `close` has a collection left to do
    with job(local, keep_last=99) as old:
        old.restore(blank())
        for step in range(3):
            old.save(step, state_at(step))
            old.wait()
        old.save(3, state_at(3))
        elsewhere, steps = new_location("local"), [*range(4, 14)]
        if successor == "a copy of the same run":
            assert main(["copy", local.uri, elsewhere.uri]) == 0
            steps = [*range(14)]
        save_steps(elsewhere, range(4, 14))
        assert main(["rm", local.uri, "--force", "--yes"]) == 0
        assert main(["copy", elsewhere.uri, local.uri]) == 0
        for key in keys_in(local, "index/"):
            local.remove(key)
    assert [loaded(local, step) for step in listed(local)] == steps
