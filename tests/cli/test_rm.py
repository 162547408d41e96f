"""`cloudckpt rm` and `cloudckpt.remove`."""

import errno
import io
import itertools
import os
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import cloudckpt
from cloudckpt import ConfigError, FencedError, NotFoundError, StorageError
from tests.cli.runs import at, contents, flip, job, steps_in, under
from tests.cli.sweeps import below, finished, plugin, state_at  # noqa: F401
from tests.stores.bodies import Bytes
from tests.support.locations import Location


@pytest.fixture
def hooks(plugin):  # noqa: F811
    return plugin


def old(place):
    """The same folder, through the plug-in."""
    return Location(f"old://{place.uri}")


def assert_whole(place, steps):
    assert steps_in(place) == steps
    for step in steps:
        torch.testing.assert_close(
            cloudckpt.load(place.uri, step, storage_options=place.options), state_at(step)
        )


def before_call(hooks, number, action):
    """Run `action` once, before that store call. The result lists the calls up to it."""
    calls = []

    def hook(name, *arguments):
        calls.append(name)
        if len(calls) == number + 1:
            hooks.remove(hook)
            action()

    hooks[:] = [hook]
    return calls


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def afresh(tmp_path):
    """`afresh(*folders)` yields 0, 1, 2 and so on, with the folders put back as they were before each."""

    def rounds(*places):
        for index, place in enumerate(places):
            shutil.copytree(place.uri, tmp_path / str(index))
        for number in itertools.count():
            for index, place in enumerate(places):
                shutil.rmtree(place.uri, ignore_errors=True)
                shutil.copytree(tmp_path / str(index), place.uri)
            yield number

    return rounds


def test_only_the_runs_own_files_go(location, new_location, cli):
    run, backup = below(location, "run"), new_location("local")
    for name in ("run-2", "run/data", "run/log", "run/marks"):
        finished(below(location, name))
    for key in ("notes.txt", "log/events.json", "data/000000000001-notes", "marks/mine"):
        run.put(key, b"mine")
    others = contents(location)
    finished(run, (1, 2), backup)
    cloudckpt.annotate(run.uri, 1, metrics={"score": 1}, storage_options=run.options)
    size = sum(len(data) for key, data in contents(location).items() if key not in others)

    assert cli("rm", *at(run, backup), "--dry-run", "--json").json["locations"][0]["freed_bytes"] == size
    assert [each["step"] for each in cli("rm", *at(run, backup), "--yes", "--json").json["removed"]] == [1, 2]
    assert contents(location) == others
    assert not Path(backup.uri).exists()
    assert "ls -r" in cli("rm", *at(run), "--yes", "--force", status=3).err
    assert contents(location) == others


def test_unfinished_uploads_go_too(s3, local):
    for place in (s3, local):
        finished(place)
        for key in ("data/000000000009-0123456789abcdef", "data/data/000000000009-0123456789abcdef"):
            upload = place.store().upload(key, Bytes(bytes(17 << 20 if place is s3 else 9)))
            if place is local:
                upload.send(0)
        cloudckpt.remove(place.uri, storage_options=place.options)
        left = []
        place.store().abort_uploads(lambda key, left=left: left.append(key) or True)
        assert left == [key]


@pytest.mark.parametrize(("answer", "status"), [(None, 2), ("", 2), ("n\n", 2), ("y\n", 0)])
def test_it_shows_what_goes_and_asks(local, cli, monkeypatch, answer, status):
    finished(local, (1, 2))
    before, stdin = contents(local), io.StringIO("y\n" if answer is None else answer)
    stdin.isatty = lambda: answer is not None
    monkeypatch.setattr("sys.stdin", stdin)
    result = cli("rm", local.uri, "--json", status=status)
    assert all(words in result.err for words in ("2 checkpoints", "step 1 (", local.uri))
    assert contents(local) == ({} if status == 0 else before)
    assert result.json["whole_run"] if status == 0 else not result.out
    assert ("--yes" in result.err) == (answer is None)


def test_a_run_that_may_be_live_or_has_tags_needs_force(local, cli, monkeypatch):
    live, quiet, tagged, damaged = (below(local, name) for name in "abcd")
    finished(live, final=False)
    finished(tagged)
    cloudckpt.tag(tagged.uri, 1, "paper")
    finished(damaged)
    flip(damaged, under(damaged, "log/")[-1])
    for place, reason in [(live, "may be live"), (tagged, "paper"), (damaged, "corrupted")]:
        before = contents(place)
        assert reason in cli("rm", place.uri, "--yes", status=2).err
        assert contents(place) == before
        assert reason in cli("rm", place.uri, "--yes", "--force").err
    finished(quiet, final=False)
    monkeypatch.setattr("cloudckpt._repository.runtime.Runtime.now", lambda self: time.time() + 8 * 86400)
    assert [each.step for each in cloudckpt.remove(quiet.uri)] == [1]
    assert under(local, "") == []


def test_a_run_of_the_first_release_is_listed_and_deleted(local):
    shutil.copytree(Path(__file__).parents[1] / "format/v1_jobs/transformers", local.uri)
    primary, backup = f"{local.uri}/primary", f"{local.uri}/backup"
    (run,) = cloudckpt.runs(primary, backup=backup)
    assert cloudckpt.remove(primary, backup=backup, force=True)[-1] == run.latest
    assert not os.path.exists(primary)
    assert not os.path.exists(backup)


def test_the_backup_of_another_run_is_never_deleted(local):
    finished(below(local, "a"))
    finished(below(local, "b"))
    before = contents(local)
    with pytest.raises(ConfigError, match="different run"):
        cloudckpt.remove(f"{local.uri}/a", backup=f"{local.uri}/b", force=True)
    assert contents(local) == before


def test_a_mistyped_backup_is_pointed_out(local, cli):
    finished(local)
    assert "typo holds nothing" in cli("rm", local.uri, "--backup", f"{local.uri}-typo", "--dry-run").err


def test_a_half_deleted_run_is_refused_until_it_is_gone(local, new_location, hooks, afresh, monkeypatch):
    monkeypatch.setattr("cloudckpt.stores._retry._DELETES_PER_TRY", 1)
    backup, refused = new_location("local"), 0
    finished(local, (1, 2), backup)
    cloudckpt.annotate(local.uri, 1, metrics={"score": 1}, backup=backup.uri)
    whole = under(local, ""), under(backup, "")
    for number in afresh(local, backup):
        before_call(hooks, number, interrupt)
        try:
            cloudckpt.remove(old(local).uri, backup=old(backup).uri)
            break
        except KeyboardInterrupt:
            if (under(local, ""), under(backup, "")) == whole:
                continue
        refused += 1
        for primary in (local, below(local, "new-machine")):
            with pytest.raises(ConfigError, match="being deleted"), job(primary, backup) as ckpt:
                ckpt.restore(state_at(0))
        cloudckpt.remove(local.uri, backup=backup.uri)
        assert under(local, "") == under(backup, "") == []
    assert refused > 20


def test_a_job_that_starts_before_the_answer_is_left_alone(local, new_location, cli, monkeypatch):
    backup = new_location("local")
    finished(local, (1,), backup)
    with job(local) as ckpt:
        stdin = io.StringIO()
        stdin.isatty, stdin.readline = lambda: True, lambda: ckpt.save(2, state_at(2)) and "y"
        monkeypatch.setattr("sys.stdin", stdin)
        assert "just written" in cli("rm", *at(local, backup), status=2).err
        ckpt.save(3, state_at(3))
    assert_whole(local, [1, 2, 3])
    assert_whole(backup, [1])


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_an_answer_is_not_about_a_run_that_began_after_the_question(local, cli, monkeypatch, flags):
    def answer():
        cloudckpt.remove(local.uri)
        finished(local, (9,), final=False)
        return "y"

    finished(local, (1, 2, 3))
    stdin = io.StringIO()
    stdin.isatty, stdin.readline = lambda: True, answer
    monkeypatch.setattr("sys.stdin", stdin)
    assert "replaced" in cli("rm", local.uri, *flags, status=2).err
    assert_whole(local, [9])


def test_a_stopped_run_is_live_again_once_a_job_rolls_it_back(local):
    with job(local, every=1) as ckpt:
        for step in ckpt.loop(state_at(0), 9):
            if step == 2:
                ckpt.stop()
    with job(local, resume=1) as ckpt:
        for _ in ckpt.loop(state_at(0), 2):
            with pytest.raises(ConfigError, match="may be live"):
                cloudckpt.remove(local.uri)


def test_a_committed_save_stands_if_the_look_for_a_deletion_fails(local, new_location, hooks):
    def refuse(name, *arguments):
        if (name, *arguments[:1]) == ("read", last_record):
            hooks.clear()
            raise StorageError("Access denied.")

    backup = new_location("local")
    with job(old(local), backup) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.wait()
        last_record = under(local, "log/")[-1]
        hooks.append(refuse)
        assert ckpt.save(2, state_at(2)).step == 2
        assert not hooks
    assert_whole(backup, [1, 2])


@pytest.mark.parametrize("replaced", [False, True])
def test_a_live_job_never_commits_a_broken_checkpoint(local, hooks, replaced):
    def remove():
        cloudckpt.remove(local.uri, force=True)
        if replaced:
            finished(local, (9,))

    fenced = 0
    for number in itertools.count():
        shutil.rmtree(local.uri, ignore_errors=True)
        with job(old(local), tuning=cloudckpt.Tuning(concurrency=1)) as ckpt:
            for step in (1, 2):
                ckpt.save(step, state_at(step))
            ckpt.wait()
            before_call(hooks, number, remove)
            try:
                ckpt.save(3, state_at(3))
            except (FencedError, StorageError):
                fenced += 1
                assert_whole(local, [9] if replaced else [])
            else:
                if hooks:
                    break
                assert_whole(local, [9] if replaced else [3])
    assert fenced > 1


@pytest.mark.parametrize("checkpoint", [None, 1])
def test_a_tag_that_returns_is_never_deleted(local, hooks, afresh, checkpoint):
    def succeeds(call, *arguments, **keywords):
        try:
            return bool(call(*arguments, **keywords))
        except (ConfigError, NotFoundError):
            return False

    def tag(place):
        outcome["tagged"] = succeeds(cloudckpt.tag, place.uri, 1, "keep")

    def remove(place):
        outcome["removed"] = succeeds(cloudckpt.remove, place.uri, checkpoint=checkpoint)

    finished(local, (1, 2))
    rounds, winners = afresh(local), set()
    for first, second in [(tag, remove), (remove, tag)]:
        for number, _ in enumerate(rounds):
            outcome = {}
            before_call(hooks, number, lambda second=second: second(local))
            first(old(local))
            if hooks:
                break
            assert outcome["tagged"] != outcome["removed"], (first, number)
            winners.add(outcome["tagged"])
            if outcome["tagged"]:
                assert_whole(local, [1, 2])
    assert winners == {True, False}


def test_without_the_right_to_delete_the_log_the_run_stays_usable(local, hooks):
    def refuse(name, *arguments):
        if name == "delete" and any(key.startswith("log/") for key in arguments[0]):
            raise StorageError("Access denied.")

    finished(local)
    hooks.append(refuse)
    with pytest.raises(StorageError, match="denied"):
        cloudckpt.remove(old(local).uri)
    assert_whole(local, [1])


@pytest.mark.parametrize("checkpoint", [None, 1])
def test_a_full_disk_does_not_stop_it(local, monkeypatch, checkpoint):
    def used():
        return sum(path.stat().st_size for path in Path(local.uri).glob("*/*"))

    def fsync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and used() > capacity:
            raise OSError(errno.ENOSPC, "full")

    finished(local, (1, 2))
    capacity = used()
    monkeypatch.setattr(os, "fsync", fsync)
    cloudckpt.remove(local.uri, checkpoint=checkpoint)
    assert_whole(local, [] if checkpoint is None else [2])


def test_one_checkpoint_goes_from_both_places_beside_a_live_job(location, new_location, cli):
    backup = new_location("local")
    with job(location, backup) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, state_at(step))
            ckpt.wait()
        data = under(location, "data/")
        result = cli("rm", *at(location, backup), "--checkpoint", 2, "--yes", "--json").json
        assert ([each["step"] for each in result["removed"]], result["freed_bytes"]) == ([2], 2 * 2000)
        assert len(under(location, "data/")) == len(data) - 1
        cli("rm", *at(location, backup), "--checkpoint", 1, "--yes")  # the others share its data
        ckpt.save(4, state_at(4))
    assert_whole(location, [3, 4])
    assert_whole(backup, [3, 4])
    cli("rm", *at(location, backup), "--checkpoint", 2, "--yes", status=3)


def test_which_checkpoints_are_refused(local, new_location, cli):
    backup = new_location("local")
    finished(local, (1, 2), backup, final=False)
    with job(local) as ckpt:
        for step in (3, 3, 4, 5):
            model = torch.nn.Linear(1, 1).requires_grad_(False)
            model.weight.fill_(float("nan" if step == 5 else step))
            ckpt.save(step, {"model": model})
    cloudckpt.tag(local.uri, 1, "paper")
    for which, flags, reason in [
        ("latest", ["--force"], "resume=STEP"),
        (2, ["--force", "--backup", backup.uri], "behind"),
        (3, ["--force"], "by its id"),
        (4, [], "NaN"),
        ("tag:paper", [], "tagged paper"),
    ]:
        assert reason in cli("rm", local.uri, "--checkpoint", which, "--yes", *flags, status=2).err
    cli("rm", local.uri, "--checkpoint", "tag:paper", "--yes", "--force")
    assert steps_in(local) == [2, 3, 3, 4, 5]
    assert under(local, "marks/") == []


def test_deleting_a_checkpoint_can_be_run_again(local, new_location, hooks, afresh):
    backup = new_location("local")
    finished(local, (1, 2, 3), backup)
    whole, outcomes = (under(local, ""), under(backup, "")), set()
    for number in afresh(local, backup):
        calls = before_call(hooks, number, interrupt)
        try:
            cloudckpt.remove(old(local).uri, checkpoint=2, backup=old(backup).uri)
        except KeyboardInterrupt:
            if "create" not in calls or calls[-1] not in ("create", "delete"):
                continue  # a read leaves what the next write would find
            with suppress(NotFoundError):  # it had finished
                cloudckpt.remove(local.uri, checkpoint=2, backup=backup.uri)
        outcomes.add((*under(local, ""), *under(backup, "")))
        if hooks:
            break
    assert [len(left) for left in outcomes] == [sum(map(len, whole)) - 4]  # a manifest and an object of each
    assert_whole(local, [1, 3])
    assert_whole(backup, [1, 3])


def test_deleting_the_best_again_never_takes_the_second_best(local, hooks, afresh):
    finished(local, (1, 2, 5), best_metric="loss")
    refused = 0
    for number in afresh(local):
        calls = before_call(hooks, number, interrupt)
        with suppress(KeyboardInterrupt):
            cloudckpt.remove(old(local).uri, checkpoint="best")
            break
        if calls[-1] == "delete":
            with pytest.raises(ConfigError, match=r"deletion of step 2 .* has not finished"):
                cloudckpt.remove(local.uri, checkpoint="best")
            refused += 1
            cloudckpt.remove(local.uri, checkpoint=2)
            assert_whole(local, [1, 5])
    assert refused > 1
