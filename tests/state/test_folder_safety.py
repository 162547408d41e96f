"""A `Folder` never harms local files: edits, open logs, links, modes, and runs inside the directory."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cloudckpt
from cloudckpt import Folder
from cloudckpt._state import directory_listing
from cloudckpt._state.save.rank_validation import require_same_tree
from tests.format.mutate import rewrite
from tests.state.support import restore, save
from tests.state.test_markers import read, write


@pytest.fixture
def root(tmp_path):
    previous_umask = os.umask(0o022)
    (tmp_path / "outputs").mkdir()
    yield tmp_path / "outputs"
    os.umask(previous_umask)


def save_files(uri, root, files=None, **options):
    save(uri, {"files": write(root, files or {})}, **options)


def restore_files(uri, root, **options):
    restore(uri, {"files": Folder(root)}, **options)


def read_backups(root):
    paths = root.parent.glob(f".cloudckpt-replaced-*/{root.name}/**/*")
    return sorted(path.read_bytes() for path in paths if path.is_file())


def get_mode(path):
    return path.stat().st_mode & 0o777


def drop_attributes(uri):
    """Give the checkpoint the tree that version 2 stored."""

    def edit(manifest):
        node = manifest["content"]["tree"]["dict"][0][1]
        node["folder"] = [entry for entry in node["folder"] if len(entry) == 2]

    rewrite(uri, edit)


def test_an_edit_is_backed_up_and_an_equal_file_is_not_touched(uri, root, caplog):
    save_files(uri, root, {"a/notes": b"saved", "same": b"1"})
    write(root, {"a/notes": b"edited"})
    before = (root / "same").stat()
    restore_files(uri, root)
    assert read(root) == {"a/notes": b"saved", "same": b"1"} and read_backups(root) == [b"edited"]
    assert (root / "same").stat().st_ctime_ns == before.st_ctime_ns
    assert "'a/notes'" in caplog.text and ".cloudckpt-replaced-" in caplog.text


@pytest.mark.parametrize("parent_mode", [0o700, 0o777], ids=["beside", "inside"])
def test_small_backups_are_never_pruned_and_never_stored(uri, root, parent_mode):
    root.parent.chmod(parent_mode)
    versions = [b"0 %d" % launch_index for launch_index in range(6)]
    save_files(uri, root, {"log": b"0"})
    for step, version in enumerate(versions, 2):
        write(root, {"log": version})
        restore_files(uri, root)
        save_files(uri, root, step=step, resume="none")
    assert sorted(data for name, data in read(root.parent).items() if "/log~/" in name) == versions
    assert cloudckpt.load(uri)["files"] == {"log": b"0"}


def test_each_edit_of_a_large_file_keeps_one_backup(uri, root):
    save_files(uri, root, {"weights": b"saved"})
    for edit in (b"1", b"2", b"3", b"1"):
        os.truncate(write(root, {"weights": edit}).path / "weights", 17 << 20)
        restore_files(uri, root)
    assert [backup[:1] for backup in read_backups(root)] == [b"1", b"2", b"3"]


def test_the_backups_of_a_large_log_hold_only_its_unsaved_lines(uri, root):
    saved = b"saved\n" * 20_000
    save_files(uri, root, {"log": saved})
    for line in (b"first\n", b"second\n", b"first\n"):
        write(root, {"log": saved + line})
        restore_files(uri, root)
    assert read(root) == {"log": saved} and read_backups(root) == [b"first\n", b"second\n"]
    assert len(list(root.parent.rglob(f"*-from-byte-{len(saved)}"))) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="open files are detected on Linux")
def test_an_open_log_behind_a_symlink_has_no_backup_if_it_only_grew(uri, root, tmp_path):
    (root / "log").symlink_to(tmp_path / "log")
    with (root / "log").open("ab", buffering=0) as log:
        log.write(b"saved ")
        save_files(uri, root)
        log.write(b"next")
        restore_files(uri, root)
    assert read(root) == {"log": b"saved next"} and read_backups(root) == []


@pytest.mark.parametrize("open_mode", ["ab", "wb", "w+b"])
@pytest.mark.parametrize("local", [b"", b"0\n", b"0\n1\n2\n", b"other\n"])
def test_an_open_log_continues_after_its_saved_lines(uri, root, open_mode, local):
    save_files(uri, root, {"log": b"0\n1\n"})
    (root / "log").unlink()
    with (root / "log").open(open_mode) as log:
        log.write(local)
        log.flush()
        restore_files(uri, root)
        log.write(b"next\n")
    assert read(root) == {"log": b"0\n1\nnext\n"}
    assert read_backups(root) == ([] if b"0\n1\n".startswith(local) else [local])


@pytest.mark.skipif(sys.platform != "linux", reason="open files are detected on Linux")
@pytest.mark.parametrize(
    ("open_mode", "expected", "backup"),
    [("ab", b"saved next", b"started "), ("wb", b"started next", b"saved ")],
)
def test_a_log_of_another_process_stays_attached(uri, root, open_mode, expected, backup):
    save_files(uri, root, {"log": b"saved "})
    (root / "log").unlink()
    with (root / "log").open(open_mode, buffering=0) as log:
        log.write(b"started ")
        process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
    with process:
        restore_files(uri, root)
        process.communicate(b"next")
    assert read(root) == {"log": expected} and read_backups(root) == [backup]


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
def test_a_linked_file_is_stored_and_its_target_is_never_written(uri, root, tmp_path, create_link):
    cache = write(tmp_path / "cache", {"same": b"1", "grown": b"2", "edited": b"3"}).path
    for path in cache.iterdir():
        create_link(path, root / path.name)
    save_files(uri, root)
    write(cache, {"grown": b"22", "edited": b"4"})
    restore_files(uri, root)
    assert read(root) == {"same": b"1", "grown": b"2", "edited": b"3"}
    assert read(cache) == {"same": b"1", "grown": b"22", "edited": b"4"}
    assert (root / "same").samefile(cache / "same")


@pytest.mark.parametrize("external", [{}, {"a": b"1", "b": b"edited"}, {"a": b"1", "b": b"2"}])
def test_nothing_is_written_through_a_directory_symlink(uri, root, tmp_path, external):
    save_files(uri, root, {"data/a": b"1", "data/b": b"2"})
    shutil.rmtree(root / "data")
    (tmp_path / "external").mkdir()
    (root / "data").symlink_to(write(tmp_path / "external", external).path)
    restore_files(uri, root)
    assert read(tmp_path / "external") == external and read(root / "data") == {"a": b"1", "b": b"2"}
    assert (root / "data").is_symlink() == (external.get("b") == b"2")


def test_a_replaced_directory_symlink_keeps_other_files_and_an_open_log_reachable(uri, root, tmp_path):
    external = write(tmp_path / "external", {"log": b"0", "a/edited": b"1"}).path
    (root / "logs").symlink_to(external)
    save_files(uri, root)
    write(external, {"a/edited": b"2", "a/later": b"3"})
    with (root / "logs/log").open("ab", buffering=0) as log:
        log.write(b"1")
        restore_files(uri, root)
        log.write(b"2")
    assert read(root / "logs") == {"log": b"012", "a/edited": b"1", "a/later": b"3"}
    assert read(external) == {"log": b"012", "a/edited": b"2", "a/later": b"3"}


def test_the_files_of_an_external_directory_reach_a_fresh_machine(uri, root, tmp_path):
    (root / "tokenizer").symlink_to(write(tmp_path / "tokenizer", {"config": b"1"}).path)
    (root / "tokenizer/nested").symlink_to(write(tmp_path / "vocabulary", {"words": b"2"}).path)
    (root / "tokenizer/nested/back").symlink_to(tmp_path / "tokenizer")
    save_files(uri, root)
    restore_files(uri, tmp_path / "fresh")
    assert read(tmp_path / "fresh") == {"tokenizer/config": b"1", "tokenizer/nested/words": b"2"}


def test_a_save_omits_cycles_and_special_files(uri, root, tmp_path, caplog):
    write(root, {"a/file": b"1"})
    for name, target in {"up": "..", "a/root": "..", "a/self": ".", "dangling": "x", "loop": "loop"}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "fifo")
    (root / "empty").mkdir()
    (root / "logs").symlink_to("empty")
    save_files(uri, root)
    assert cloudckpt.load(uri)["files"] == {"a/file": b"1"} and f"{root / 'up'} is not saved" in caplog.text
    restore_files(uri, fresh := tmp_path / "fresh")
    assert (fresh / "a/root").resolve() == fresh and (fresh / "a/self").resolve() == fresh / "a"
    assert os.listdir(fresh) == ["a"]


def test_directories_that_all_link_to_each_other_fail_the_save(uri, root, monkeypatch):
    monkeypatch.setattr(directory_listing, "_MAX_LINKED_ENTRIES", 1000)
    for source, target in itertools.permutations("abcdefghijkl", 2):
        (root / source).mkdir(exist_ok=True)
        (root / source / target).symlink_to(root / target)
    with pytest.raises(cloudckpt.StorageError, match="Remove the symlinks"):
        save_files(uri, root)


def test_a_large_external_directory_is_saved_with_one_warning(uri, root, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(directory_listing, "_LINKED_BYTES_WARNING_THRESHOLD", 1000)
    (root / "exports").symlink_to(write(tmp_path / "scratch", {"model": bytes(1001)}).path)
    for step in (1, 2):
        save_files(uri, root, step=step)
    assert cloudckpt.load(uri)["files"] == {"exports/model": bytes(1001)}
    assert caplog.text.count(f"through the symlink {root / 'exports'}") == 1


def test_only_a_symlink_to_an_external_directory_is_limited(uri, root, tmp_path, monkeypatch):
    monkeypatch.setattr(directory_listing, "_MAX_LINKED_ENTRIES", 10)
    files = {f"train/{index}": b"" for index in range(11)}
    (root / "latest").symlink_to(write(root / "step-1", files).path)
    save_files(uri, root)
    (root / "data").symlink_to(write(tmp_path / "dataset", files).path)
    with pytest.raises(cloudckpt.StorageError, match=r"such as .*outputs/data, .* a Folder of its own"):
        save_files(uri, root, step=2)
    save_files(uri, root / "data", step=3)
    assert cloudckpt.load(uri)["files"] == files


@pytest.mark.parametrize(
    "links",
    [
        {"a": "external"},
        {"a": ".", "a/b": "external"},
        {"a/b": "external", "a": "."},
        {"a": "c", "c": "a"},
        {"external/b": "."},
        {"a": "a/b"},
    ],
    ids=str,
)
def test_no_combination_of_links_in_a_manifest_writes_outside(uri, root, tmp_path, links):
    save_files(uri, tmp_path / "source", dict.fromkeys(["a/file", "a/b/file", "external/new"], b"saved"))
    (root / "external").symlink_to(write(tmp_path / "external", {"file": b"mine"}).path)
    entries = [[name, "link", target] for name, target in links.items()]
    rewrite(uri, lambda manifest: manifest["content"]["tree"]["dict"][0][1]["folder"].extend(entries))
    restore_files(uri, root)
    assert (root / "a/file").read_bytes() == (root / "a/b/file").read_bytes() == b"saved"
    assert os.listdir(tmp_path / "external") == ["file"] and read(tmp_path / "external") == {"file": b"mine"}


def test_an_internal_symlink_points_back_and_spares_its_later_target(uri, root, tmp_path):
    (root / "latest").symlink_to(root / "step-1")
    save_files(uri, root, {"step-1/weights": b"1"})
    write(root, {"step-1/weights": b"edited", "step-2/weights": b"2"})
    (root / "latest").unlink()
    (root / "latest").symlink_to("step-2")
    restore_files(uri, root)
    assert (root / "latest").readlink() == Path("step-1")
    assert read(root) == {"step-1/weights": b"1", "step-2/weights": b"2"}
    restore_files(uri, tmp_path / "subset", only="files.latest/weights")
    assert read(tmp_path / "subset") == {"latest/weights": b"1"}


def test_a_conflicting_file_or_fifo_is_backed_up_and_a_directory_fails_the_restore(uri, root, tmp_path):
    saved = {"a": b"1", "b/c": b"2", "d": b"3"}
    save_files(uri, tmp_path / "source", saved)
    write(root, {"a/inner": b"mine", "b": b"mine too"})
    os.mkfifo(root / "d")
    with pytest.raises(cloudckpt.StorageError, match="outputs/a: Is a directory"):
        restore_files(uri, root)
    assert read(root / "a") == {"inner": b"mine"}
    shutil.rmtree(root / "a")
    restore_files(uri, root)
    assert read(root) == saved and read_backups(root) == [b"mine too"]


def test_modes_reach_a_fresh_machine_a_selection_and_an_export(uri, root, tmp_path):
    write(root, {"token": b"1", "run.sh": b"2", "frozen": b"3", "private/key": b"4"})
    modes = {"token": 0o600, "run.sh": 0o755, "frozen": 0o444, "private": 0o700, "private/key": 0o644}
    for name, mode in modes.items():
        (root / name).chmod(mode)
    save_files(uri, root)
    restore_files(uri, tmp_path / "fresh")
    assert {name: get_mode(tmp_path / "fresh" / name) for name in modes} == modes
    restore_files(uri, tmp_path / "subset", only="files.token")
    assert get_mode(tmp_path / "subset/token") == 0o600
    command = [sys.executable, "-m", "cloudckpt", "export", uri, f"{tmp_path}/export/"]
    subprocess.run(command, check=True)
    exported = [get_mode(tmp_path / "export" / name) for name in ("token", "run.sh", "private/key")]
    assert exported == [0o600, 0o755, 0o600]


@pytest.mark.parametrize("local", [b"other", b"saved and more"])
@pytest.mark.parametrize(("saved_mode", "local_mode"), [(0o600, 0o644), (0o644, 0o600), (None, 0o600)])
def test_a_replaced_file_gets_the_narrower_mode(uri, root, saved_mode, local_mode, local):
    (write(root, {"token": b"saved"}).path / "token").chmod(saved_mode or 0o644)
    save_files(uri, root)
    if saved_mode is None:
        drop_attributes(uri)
    (write(root, {"token": local}).path / "token").chmod(local_mode)
    restore_files(uri, root)
    assert read(root) == {"token": b"saved"} and get_mode(root / "token") == 0o600


def test_ranks_may_differ_in_modes_but_not_in_files():
    expected = b'{"dict":[["x",{"folder":[["a","x/a"],["a","mode",420]]}]]}'
    require_same_tree(expected, {"dict": [["x", {"folder": [["a", "x/a"], ["a", "mode", 436]]}]]}, 1)
    with pytest.raises(cloudckpt.MismatchError, match=r"state\['x'\] differs"):
        require_same_tree(expected, {"dict": [["x", {"folder": [["b", "x/b"], ["b", "mode", 420]]}]]}, 1)


@pytest.mark.parametrize("primary", ["run", "."])
def test_the_primary_and_the_backup_inside_the_directory_are_not_stored(root, primary):
    files = {"data/train.csv": b"1", "metrics/log/000000000100.json": b"{}"}
    with cloudckpt.Checkpointer(root / primary, backup=root / "backup" if primary != "." else None) as ckpt:
        for step in range(3):
            ckpt.save(step, {"files": write(root, files)})
            cloudckpt.tag(root / primary, step, f"tag-{step}")
    save_files(root / primary, root, step=3)
    assert cloudckpt.load(root / primary)["files"] == files


def test_a_run_that_an_earlier_release_stored_is_not_written_back(uri, root, tmp_path, monkeypatch):
    save(root / "run", {})
    with monkeypatch.context() as patch:
        patch.setattr(directory_listing, "is_run_object", lambda *_: False)
        save_files(uri, root, {"notes": b"1"})
    assert len(cloudckpt.load(uri)["files"]) > 1
    restore_files(uri, tmp_path / "fresh")
    assert read(tmp_path / "fresh") == {"notes": b"1"}


def test_concurrent_restores_into_one_directory_keep_the_edit(uri, root):
    saved = {f"{index % 3}/{index}": b"%d" % index for index in range(30)}
    save_files(uri, root, saved)
    shutil.rmtree(root)
    write(root, {"0/0": b"edited"})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: restore_files(uri, root), range(4)))
    assert read(root) == saved and read_backups(root) == [b"edited"]


def test_versions_from_one_checkpoint_do_not_evict_an_edit(uri, root, tmp_path):
    """Ranks that share a directory may each have saved another version of a file."""
    save(uri, {rank: write(tmp_path / str(rank), {"status": b"%d" % rank}) for rank in range(5)})
    restore(uri, dict.fromkeys(range(5), write(root, {"status": b"edited"})))
    assert read_backups(root) == [b"0", b"1", b"2", b"3", b"edited"]


def test_a_subdirectory_may_be_a_mount_point(uri, root, monkeypatch):
    save_files(uri, root, {"mount/a": b"saved"})
    write(root, {"mount/a": b"edited"})
    real_replace = Path.replace

    def replace_within_directory(source, target):
        if Path(target).parent == root / "mount" != source.parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return real_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_within_directory)
    restore_files(uri, root)
    assert read(root) == {"mount/a": b"saved"} and read_backups(root) == [b"edited"]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_restore_that_is_killed_at_any_point_is_completed_by_the_next(uri, tmp_path):
    saved = {"edited": b"saved", "grown": b"0", "open": b"0 1", "new/file": b"new"}
    local = {"edited": b"mine", "grown": b"0 1 2", "open": b"started"}
    save_files(uri, tmp_path / "source", saved)
    restore_files(uri, tmp_path / "imports")

    def restore_until_killed(root, kill_index):
        counter = itertools.count()

        def kill_before_write(event, arguments):
            is_write = event in ("os.rename", "os.link", "os.mkdir", "os.chmod", "os.utime", "os.rmdir")
            if (is_write or (event == "open" and arguments[1] in ("r+", "w"))) and next(
                counter
            ) == kill_index:
                os.kill(os.getpid(), signal.SIGKILL)

        with (root / "open").open("ab"):
            sys.addaudithook(kill_before_write)
            restore_files(uri, root)

    for kill_index in itertools.count():
        root = write(tmp_path / str(kill_index), local).path
        if not (pid := os.fork()):
            try:
                restore_until_killed(root, kill_index)
                os._exit(0)
            finally:
                os._exit(1)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert exit_code in (0, -signal.SIGKILL)
        assert all((root / name).read_bytes() in (local[name], saved[name]) for name in local)
        restore_files(uri, root)
        assert read(root) == saved and read_backups(root) == sorted(local.values())
        assert not list(root.glob(".cloudckpt-*"))
        if exit_code == 0:
            break
    assert kill_index > 20
