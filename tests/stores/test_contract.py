"""What every store promises. CLOUDCKPT_TEST_URI and CLOUDCKPT_TEST_OPTIONS aim it at another endpoint."""

import errno
import json
import multiprocessing
import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cloudckpt._config.tuning import Tuning
from cloudckpt._errors import ConfigError, CorruptionError, NotFoundError, StorageError
from cloudckpt.stores._registry import open_store
from tests.stores.bodies import MIB, Bytes, begin, get, noise, put
from tests.support.locations import KINDS

ELSEWHERE = os.environ.get("CLOUDCKPT_TEST_URI")
LARGE = 17 * MIB + 3  # more than one part on S3


@pytest.fixture(params=["elsewhere"] if ELSEWHERE else KINDS)
def open_at(request, new_location):
    """Opens stores under an empty prefix, with no retries to hide a failure."""
    if ELSEWHERE:
        uri = f"{ELSEWHERE.rstrip('/')}/{secrets.token_hex(6)}/run"
        options = json.loads(os.environ.get("CLOUDCKPT_TEST_OPTIONS", "{}"))
    else:
        location = new_location(request.param)
        uri, options = location.uri, location.options
    opened = []

    def open_at(suffix="", **more):
        opened.append(open_store(uri + suffix, {**options, **more}, Tuning(retry_for=0)))
        return opened[-1]

    yield open_at
    for store in opened:
        store.abort_uploads(lambda key: True)
        store.delete(
            [entry.key for folder in ("", "log/", "data/", "data/sub/") for entry in store.list(folder)]
        )


@pytest.fixture
def store(open_at):
    return open_at()


def unfinished(store):
    keys = []
    store.abort_uploads(keys.append)
    return sorted(keys)


def test_create_writes_once(store):
    assert store.create("log/1.json", b"first") is True
    assert store.create("log/1.json", b"second") is False
    assert get(store, "log/1.json") == b"first"


def test_one_of_many_racing_creators_wins(store):
    barrier = threading.Barrier(8)

    def race(key, number):
        barrier.wait()
        while True:
            try:
                return store.create(key, b"%d" % number)
            except StorageError as error:  # a service may answer a race with "try again"
                if not error.transient:
                    raise

    with ThreadPoolExecutor(8) as pool:
        for key in ("log/1", "log/2", "log/3"):
            won = list(pool.map(race, [key] * 8, range(8)))
            assert won.count(True) == 1
            assert get(store, key) == b"%d" % won.index(True)


@pytest.mark.parametrize("size", [0, 1, 256 * 1024, 16 * MIB, LARGE])
def test_an_upload_comes_back_whole(store, size):
    data = noise(size)
    put(store, "data/a", data)
    assert store.list("data/") == [("data/a", size)]
    assert get(store, "data/a") == data


def test_thousands_of_tiny_views_make_one_object(store):
    put(store, "data/a", Bytes(noise(20_000), step=7))
    assert get(store, "data/a") == noise(20_000)


@pytest.mark.parametrize("size", [10, LARGE])
def test_sending_and_finishing_can_be_repeated(store, size):
    upload = begin(store, "data/a", noise(size))
    upload.send(0)
    upload.finish()
    upload.finish()
    assert get(store, "data/a") == noise(size)
    assert unfinished(store) == []


@pytest.mark.parametrize("size", [10, LARGE])
def test_replace_puts_other_bytes_under_a_name(store, size):
    put(store, "data/a", b"damaged")
    put(store, "data/a", noise(size), replace=True)
    assert get(store, "data/a") == noise(size)


@pytest.mark.parametrize("size", [10, LARGE])
def test_abort_spares_a_finished_object(store, size):
    upload = begin(store, "data/a", noise(size))
    upload.finish()
    upload.abort()
    assert store.list("data/") == [("data/a", size)]


class Failing(Bytes):
    """Fails half way through the `nth` reading of its last bytes."""

    def __init__(self, error, nth):
        super().__init__(noise(LARGE), step=MIB // 2)
        self.error, self.nth = error, nth

    def views(self, start, stop):
        self.nth -= stop == self.size
        for number, view in enumerate(super().views(start, stop)):
            if stop == self.size and self.nth <= 0 and number == 2:
                raise self.error
            yield view


@pytest.mark.parametrize("during", ["checksum", "transfer"])
@pytest.mark.parametrize(
    "error",
    [CorruptionError("source"), BrokenPipeError(errno.EPIPE, "source"), RuntimeError("CUDA")],
    ids=repr,
)
def test_a_failing_body_raises_its_own_error_and_leaves_nothing(store, error, during):
    has_checksum = "://" in store.uri
    upload = store.upload("data/a", Failing(error, 2 if during == "transfer" and has_checksum else 1))
    with pytest.raises(type(error)) as raised:
        for part in range(upload.parts):
            upload.send(part)
    assert raised.value is error
    assert store.list("data/") == []
    upload.abort()
    assert unfinished(store) == []


@pytest.mark.parametrize("stated", [9, 11])
def test_a_body_of_another_size_than_it_states_is_refused(store, stated):
    body = Bytes(bytes(stated))
    body.views = lambda start, stop: iter([memoryview(bytes(10))])
    with pytest.raises(StorageError, match=f"{stated} bytes"):
        put(store, "data/a", body)
    assert store.list("data/") == []


def test_ranges_end_where_the_object_does(store):
    data = noise(1000)
    store.create("data/a", data)
    for start, stop in [(0, 1), (1, 999), (500, None), (990, 2000), (1000, None), (3000, 4000), (5, 5)]:
        assert get(store, "data/a", start, stop) == data[start:stop]
    store.create("data/empty", b"")
    assert get(store, "data/empty") == get(store, "data/empty", 0, 10) == b""


def test_many_threads_read_into_one_buffer(store):
    data = noise(4 * MIB)
    put(store, "data/a", data)
    target, step = memoryview(bytearray(len(data))), MIB // 4

    def fill(start):
        with store.read("data/a", start, start + step) as file:
            return file.readinto(target[start : start + step])

    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(fill, range(0, len(data), step))) == {step}
    assert target == data


def test_a_read_left_half_way_does_not_disturb_the_next(store):
    data = noise(MIB)
    put(store, "data/a", data)
    for start in range(3):
        with store.read("data/a", start) as file:
            assert file.read(10) == data[start : start + 10]


def test_a_missing_key_is_not_found(store):
    for key in ("log/1", "log/2"):  # before and after anything exists
        with pytest.raises(NotFoundError, match=key):
            get(store, key)
        store.create(key, b"")


def test_a_listing_holds_only_its_own_folder(store, open_at):
    assert store.list("") == store.list("data/") == []
    for key in ("top", "data/a", "data/sub/b", "log/1"):
        store.create(key, key.encode())
    open_at("-2").create("data/neighbour", b"")
    assert store.list("") == [("top", 3)]
    assert store.list("data/") == [("data/a", 6)]


def test_folders_are_listed_one_level_at_a_time(store, open_at):
    if store.folders("") is None:
        pytest.skip("this store does not list folders")
    assert store.folders("") == []
    for key in ("top", "a b+é/x", "b/1", "b/2", "b/sub/deep/3", "c/4", "d/5"):
        store.create(key, b"")
    open_at("-2").create("neighbour/x", b"")
    assert store.folders("") == ["a b+é/", "b/", "c/", "d/"]
    assert store.folders("b/") == ["b/sub/"]
    assert sorted(store.with_prefix("b/").list("")) == [("1", 0), ("2", 0)]


def test_names_need_no_escaping(open_at):
    store, key = open_at("/lr=0.1 é+&%41#"), "data/a b+c%2F&é"
    put(store, key, b"x")
    assert store.list("data/") == [(key, 1)]
    assert get(store, key) == b"x"
    store.delete([key])
    assert store.list("data/") == []


def test_many_keys_are_listed_and_deleted(store):
    keys = [f"log/{number:03}" for number in range(110)]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda key: store.create(key, b""), keys))
    assert sorted(entry.key for entry in store.list("log/")) == keys
    store.delete(["data/missing", *keys[1:]])
    assert store.list("log/") == [(keys[0], 0)]


def test_only_picked_uploads_of_this_run_are_aborted(store, open_at):
    if store.uri.startswith("gs://"):
        pytest.skip("GCS does not list unfinished uploads")
    neighbour, data = open_at("-2"), noise(LARGE)
    begin(store, "data/doomed", data)
    spared = [begin(store, "data/spared", data), begin(neighbour, "data/doomed", data)]
    assert store.list("data/") == []
    assert unfinished(store) == ["data/doomed", "data/spared"]
    store.abort_uploads(lambda key: key.endswith("doomed"))
    assert unfinished(store) == ["data/spared"]
    for upload in spared:
        upload.finish()
    assert store.list("data/") == [("data/spared", LARGE)]
    assert neighbour.list("data/") == [("data/doomed", LARGE)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_works_on_connections_of_its_own(store):
    store.create("log/parent", b"parent")
    inherited = getattr(store.adapter, "client", None)

    def child():
        assert getattr(store.adapter, "client", store) is not inherited
        store.create("log/child", get(store, "log/parent"))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert get(store, "log/child") == b"parent"
    assert getattr(store.adapter, "client", None) is inherited


def test_an_unknown_option_is_refused(open_at):
    with pytest.raises(ConfigError, match="endpont"):
        open_at(endpont="x")
