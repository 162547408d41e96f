"""A `Folder` with more files than may be open, and with files that grow, change or vanish."""

import os
import resource
import shutil
import tempfile
import threading
from contextlib import closing
from itertools import count

import psutil
import pytest
import safetensors.torch
import torch

import cloudckpt
from cloudckpt import Folder
from cloudckpt._state.files import OpenFile
from tests.state.support import restore, save
from tests.state.test_markers import read, write
from tests.state.test_races import held_back  # noqa: F401  (a fixture)

LARGE = (1 << 20) + 1


@pytest.fixture
def limit_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda limit: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def save_while(uri, held_back):  # noqa: F811
    """Begin a background save of the folder, call `change`, and only then let the save read its files."""

    def save(folder, change):
        with cloudckpt.Checkpointer(uri) as checkpointer:
            checkpointer.save(0, {})
            with held_back():
                checkpointer.save_async(1, {"files": folder})
                change()
        return cloudckpt.load(uri)["files"]

    return save


def test_twenty_thousand_files_need_few_descriptors(uri, tmp_path, limit_open_files, save_while):
    files = {f"{number % 10}/{number}": b"%d" % number for number in range(20_000)}
    folder = write(tmp_path / "from", files)
    limit_open_files(1024)
    assert save_while(folder, lambda: shutil.rmtree(folder.path)) == files
    restore(uri, {"files": Folder(tmp_path / "to")})
    assert read(tmp_path / "to") == files


def test_more_large_files_than_may_be_open_can_be_rotated_away(tmp_path, limit_open_files, save_while):
    files = {str(number): bytes([number]) * LARGE for number in range(150)}
    real, links = write(tmp_path / "real", files).path, tmp_path / "links"
    links.mkdir()
    for name in files:
        (links / name).symlink_to(real / name)
    limit_open_files(psutil.Process().num_fds() + 100)
    assert save_while(Folder(links), lambda: (shutil.rmtree(links), shutil.rmtree(real))) == files


def test_copies_that_have_no_room_name_the_way_out(uri, tmp_path, monkeypatch):
    folder = write(tmp_path / "files", {str(number): bytes(1 << 20) for number in range(70)})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(cloudckpt.StorageError, match="Set TMPDIR"):
        save(uri, {"files": folder})


@pytest.mark.parametrize("size", [0, 100, 9 << 20])
def test_a_file_that_grows_is_stored_as_far_as_it_went(tmp_path, save_while, size):
    files = {"log": os.urandom(size)}
    folder = write(tmp_path / "files", files)
    with (folder.path / "log").open("ab", buffering=0) as log:
        assert save_while(folder, lambda: log.write(b"more")) == files


def test_a_log_may_be_written_and_files_may_come_and_go_throughout_a_save(uri, tmp_path):
    folder, done = write(tmp_path / "files", {"log": os.urandom(LARGE)}), threading.Event()

    def keep_writing():
        with (folder.path / "log").open("ab", buffering=0) as log:
            while not done.is_set():
                log.write(os.urandom(8))
                write(folder.path / "scratch", {"file": b"x"})
                shutil.rmtree(folder.path / "scratch")

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        with cloudckpt.Checkpointer(uri) as checkpointer:
            for step in range(5):
                checkpointer.save(step, {"files": folder})
    finally:
        done.set()
        writer.join()
    stored = cloudckpt.load(uri)["files"]["log"]
    assert len(stored) >= LARGE and (folder.path / "log").read_bytes().startswith(stored)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda old: old[:-1],
        lambda old: b"\1" * (len(old) + 1),
        lambda old: old[: 5 << 20] + b"\1" + old[(5 << 20) + 1 :] + b"more",
    ],
    ids=["shorter", "longer", "longer, with one byte changed"],
)
def test_a_rewritten_file_fails_the_save(uri, tmp_path, save_while, rewrite):
    folder = write(tmp_path / "files", {"model": bytes(9 << 20)})
    with pytest.raises(cloudckpt.MismatchError, match="model changed"):
        save_while(folder, lambda: write(folder.path, {"model": rewrite(bytes(9 << 20))}))
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(uri)] == [0]


@pytest.mark.parametrize("edited_offset", [0, 1 << 19], ids=["first block", "inner block"])
def test_a_block_that_changes_after_it_was_read_fails_the_next_read(tmp_path, edited_offset):
    """As when a database updates two pages and adds one."""
    path = write(tmp_path / "files", {"base": bytes(3 << 20)}).path / "base"
    with closing(OpenFile(path)) as held, path.open("r+b", buffering=0) as file:
        held.read(0, 1 << 20)
        for offset in (edited_offset, 1 << 20, 3 << 20):
            os.pwrite(file.fileno(), b"new", offset)
        with pytest.raises(cloudckpt.MismatchError, match="base changed"):
            held.read(1 << 20, 2 << 20)


def test_an_edit_after_an_append_fails_the_read_of_its_block(tmp_path):
    path = write(tmp_path / "files", {"base": bytes(3 << 20)}).path / "base"
    with closing(OpenFile(path)) as held, path.open("r+b", buffering=0) as file:
        os.pwrite(file.fileno(), b"appended", 3 << 20)
        assert held.read(0, 1 << 20) == bytes(1 << 20)
        os.pwrite(file.fileno(), b"new", 1 << 20)
        with pytest.raises(cloudckpt.MismatchError, match="base changed"):
            held.read(1 << 20, 2 << 20)


def test_a_large_idle_file_may_grow(tmp_path, save_while):
    path = write(tmp_path / "files", {"tokens.bin": b""}).path / "tokens.bin"
    os.truncate(path, 80 << 20)
    os.utime(path, (0, 0))
    stored = save_while(Folder(path.parent), lambda: os.truncate(path, (80 << 20) + 1))
    assert stored == {"tokens.bin": bytes(80 << 20)}


def test_a_large_file_that_grows_and_is_edited_in_one_inner_block_fails_the_save(tmp_path, save_while):
    path = write(tmp_path / "files", {"database": b""}).path / "database"
    os.truncate(path, 200 << 20)

    def edit_and_append():
        with path.open("r+b", buffering=0) as file:
            for offset in (256 << 10, 200 << 20):
                os.pwrite(file.fileno(), b"new", offset)

    with pytest.raises(cloudckpt.MismatchError, match="database changed"):
        save_while(Folder(path.parent), edit_and_append)


@pytest.fixture(params=["model.pt", "model.safetensors"])
def archive_path(request, tmp_path):
    path = write(tmp_path / "files", {request.param: b""}).path / request.param
    save_file = torch.save if path.suffix == ".pt" else safetensors.torch.save_file
    save_file({"weight": torch.zeros(4 << 20)}, path)
    return path


def test_training_does_not_wait_for_a_read_of_an_archive(archive_path, save_while, monkeypatch):
    real_pread, read_sizes = os.pread, []
    monkeypatch.setattr(os, "pread", lambda *args: (read_sizes.append(args[1]), real_pread(*args))[1])

    def require_short_read():
        assert sum(read_sizes) <= 4 << 20

    stored = save_while(Folder(archive_path.parent), require_short_read)
    assert stored == {archive_path.name: archive_path.read_bytes()}


def test_an_archive_that_changes_fails_the_save(archive_path, save_while):
    with pytest.raises(cloudckpt.MismatchError, match=f"{archive_path.name} changed"):
        save_while(Folder(archive_path.parent), lambda: os.truncate(archive_path, 17 << 20))


def test_an_archive_that_is_rewritten_within_one_coarse_mtime_fails_the_save(archive_path, save_while):
    mtime = int(archive_path.stat().st_mtime) + 3600  # in the future, so that it stays recent
    os.utime(archive_path, (mtime, mtime))

    def rewrite_block():
        with archive_path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), b"new", 8 << 20)
        os.utime(archive_path, (mtime, mtime))

    with pytest.raises(cloudckpt.MismatchError, match=f"{archive_path.name} changed"):
        save_while(Folder(archive_path.parent), rewrite_block)


def test_an_archive_that_is_still_being_written_may_grow(archive_path, save_while):
    os.truncate(archive_path, 8 << 20)
    expected = {archive_path.name: archive_path.read_bytes()}
    assert save_while(Folder(archive_path.parent), lambda: os.truncate(archive_path, 9 << 20)) == expected


@pytest.mark.parametrize("read_index", [0, 1, 2])
def test_a_small_file_that_is_rewritten_during_its_copy_is_stored_whole(
    uri, tmp_path, monkeypatch, read_index
):
    versions = b"a" * 300_000, b"b" * 400_000
    folder, real_pread, counter = write(tmp_path / "files", {"status": versions[0]}), os.pread, count()

    def rewrite_and_read(*arguments):
        if next(counter) == read_index:
            write(folder.path, {"status": versions[1]})
        return real_pread(*arguments)

    monkeypatch.setattr(os, "pread", rewrite_and_read)
    save(uri, {"files": folder})
    assert cloudckpt.load(uri)["files"]["status"] == versions[1]


def test_a_file_that_vanishes_before_it_is_opened_is_left_out(uri, tmp_path, monkeypatch):
    folder, real_open = write(tmp_path / "files", {"a": b"1", "b": b"2", "c": bytes(LARGE)}), os.open

    def open_and_delete_the_others(path, *arguments, **options):
        if path == folder.path / "a":
            for name in "bc":
                (folder.path / name).unlink()
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", open_and_delete_the_others)
    save(uri, {"files": folder})
    assert cloudckpt.load(uri) == {"files": {"a": b"1"}}
