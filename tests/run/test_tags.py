"""Tags and late metrics keep checkpoints, name them and travel with them, and never disturb a job."""

import errno
import shutil
from pathlib import Path

import pytest

import cloudckpt
from cloudckpt import ConfigError, NotFoundError
from cloudckpt._cli import main
from cloudckpt._format.annotations import make_deletion_guard
from cloudckpt._repository.log.location import Location
from cloudckpt.stores._local import LocalStore
from tests.run.states import (
    blank,
    contents,
    job,
    keys_in,
    listed,
    loaded,
    resumed,
    save_steps,
    state_at,
    where,
)
from tests.support import fault_proxy as faults


def tag(location, which, name, backup=None, **settings):
    return cloudckpt.tag(which=which, name=name, **where(location, backup), **settings)


def untag(location, name, backup=None):
    cloudckpt.untag(name=name, **where(location, backup))


def annotate(location, which, backup=None, **metrics):
    return cloudckpt.annotate(which=which, metrics=metrics, **where(location, backup))


def run_without_backup(command, location, *arguments):
    assert main([command, location.uri, *arguments, "--no-backup"]) == 0


def tags(location, backup=None):
    return {c.step: c.tags for c in cloudckpt.checkpoints(**where(location, backup)) if c.tags}


def save(ckpt, *steps):
    for step in steps:
        ckpt.save(step, state_at(step))
        ckpt.wait()


@pytest.fixture
def backup(new_location):
    return new_location("local")


def before_first(monkeypatch, method, applies, action):
    """Run `action` just before the first call of a folder's `method` whose first argument `applies`."""
    original, pending = getattr(LocalStore, method), [action]

    def call(store, first, *rest):
        if pending and applies(first):
            pending.pop()()
        return original(store, first, *rest)

    monkeypatch.setattr(LocalStore, method, call)
    return pending


def refuse(*_):
    raise cloudckpt.StorageError("Access is denied.")


def before_first_gate(monkeypatch, action):
    monkeypatch.setattr(Location, "map_parallel", lambda self, call, items: [*map(call, items)])
    return before_first(monkeypatch, "create", lambda key: key.endswith(".gate"), action)


def test_a_tag_keeps_a_checkpoint_beside_a_live_job_until_it_is_removed(location):
    with job(location, keep_last=1) as ckpt:
        save(ckpt, 1)
        before = contents(location)
        assert tag(location, "latest", "Paper-v1.0").tags == ("Paper-v1.0",)
        assert {k: v for k, v in contents(location).items() if not k.startswith("marks/")} == before
        save(ckpt, 2, 3)
        assert (listed(location), loaded(location, "tag:Paper-v1.0")) == ([1, 3], 1)
        with pytest.raises(NotFoundError, match=r"Its newest tags are Paper-v1\.0"):
            loaded(location, "tag:paper-v1.0")
        untag(location, "Paper-v1.0")
        save(ckpt, 4)
    assert listed(location) == [4]
    assert [key.split(".")[1] for key in keys_in(location, "marks/")] == ["untag"]


def test_moving_is_explicit_and_one_name_leaves_no_trail(local):
    with job(local, keep_last=1) as ckpt:
        save(ckpt, 1)
        for _ in range(2):
            tag(local, 1, "held")
        for step in range(2, 7):
            save(ckpt, step)
            with pytest.raises(ConfigError, match=rf"is on step {step - 1} .* move=True"):
                tag(local, step, "held")
            tag(local, step, "held", move=True)
            assert tags(local) == {step: ("held",)}
        save(ckpt, 7)
    assert (listed(local), len(keys_in(local, "marks/"))) == ([6, 7], 3)
    untag(local, "held")
    with pytest.raises(NotFoundError, match="It has no tags"):
        untag(local, "held")
    assert tag(local, 6, "held").tags == ("held",)


def test_a_job_rolls_back_to_a_tag_once(local):
    save_steps(local, [1, 2, 3])
    tag(local, 2, "Good")
    annotate(local, "tag:Good", loss=0.5)
    with job(local, resume="tag:Good") as ckpt:
        restored = ckpt.restore(blank())
        assert (restored.step, restored.tags, restored.metrics) == (2, ("Good",), {"loss": 0.5})
        save(ckpt, 5)
    assert resumed(local, resume="tag:Good") == 5


def test_a_tag_that_comes_as_the_pruner_is_about_to_delete_saves_the_checkpoint(local, monkeypatch):
    save_steps(local, [1, 2, 3])
    pending = before_first_gate(monkeypatch, lambda: tag(local, 1, "a"))
    assert main(["prune", local.uri, "--keep-last", "1"]) == 0
    assert (pending, listed(local), loaded(local, "tag:a")) == ([], [1, 3], 1)


def test_what_a_dead_pruner_has_condemned_cannot_be_tagged_and_goes_at_the_next_launch(local, monkeypatch):
    save_steps(local, [1, 2])
    tag(local, 2, "held")

    def die():
        raise KeyboardInterrupt

    before_first(monkeypatch, "delete", bool, die)
    assert main(["prune", local.uri, "--keep-last", "1"]) == 130
    with pytest.raises(NotFoundError, match="has just been pruned"):
        tag(local, 1, "held", move=True)
    assert tags(local) == {2: ("held",)}
    save_steps(local, [3])
    assert listed(local) == [2, 3]


def test_a_role_that_may_not_overwrite_learns_that_the_pruner_has_taken_the_gate(local, monkeypatch):
    save_steps(local, [1, 2])

    def prune_first():
        closed = make_deletion_guard(Location.open(local.uri).read_record(1).latest_commit, 0)
        local.put(closed.key, closed.encode_body())
        refuse()

    before_first_gate(monkeypatch, prune_first)
    with pytest.raises(NotFoundError, match="has just been pruned"):
        tag(local, 1, "late")


def test_a_rollback_finds_a_checkpoint_that_a_pruner_has_failed_to_delete(local, monkeypatch):
    save_steps(local, [1, 2])
    before_first(monkeypatch, "delete", bool, refuse)
    assert main(["prune", local.uri, "--keep-last", "1"]) != 0
    with job(local, resume=1) as ckpt:
        ckpt._launch.run.claim()  # as a loop does before it restores
        ckpt.wait()
        assert ckpt.restore(blank()).step == 1
        save(ckpt, 3)


def test_a_score_that_came_too_late_for_its_checkpoint_does_not_cost_the_best(local, monkeypatch):
    save_steps(local, [1, 2, 3], losses=[1, 5, 9], best_metric="loss")
    prune = ["prune", local.uri, "--keep-last", "1"]

    def score_as_another_pruner_deletes():
        before_first(monkeypatch, "create", lambda key: key.endswith(".metrics.json"), lambda: main(prune))
        with pytest.raises(NotFoundError, match="has just been pruned"):
            annotate(local, 2, loss=0)

    pending = before_first(monkeypatch, "list", "marks/".__eq__, score_as_another_pruner_deletes)
    assert main(prune) == 0
    assert (pending, listed(local), loaded(local, "best")) == ([], [1, 3], 1)


def test_the_right_to_delete_is_enough_to_prune_only_a_run_without_marks(local, monkeypatch, capsys):
    def prune(keep):
        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "create", refuse)
            return main(["prune", local.uri, "--keep-last", keep])

    save_steps(local, [1, 2, 3])
    assert (prune("2"), listed(local)) == (0, [2, 3])
    assert "Pruning without deletion guards" in capsys.readouterr().err
    tag(local, 3, "a")
    assert prune("1") != 0
    assert listed(local) == [2, 3]


def test_a_disk_without_room_for_a_gate_is_still_pruned_and_keeps_what_is_tagged(local, monkeypatch):
    save_steps(local, [1, 2, 3])

    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    def take_the_last_room():
        tag(local, 1, "a")
        monkeypatch.setattr("cloudckpt.stores._local._write_new_file", full)

    before_first_gate(monkeypatch, take_the_last_room)
    assert main(["prune", local.uri, "--keep-last", "1"]) == 0
    assert listed(local) == [1, 3]


def test_nothing_is_pruned_while_the_marks_cannot_be_listed(s3, proxy_for):
    save_steps(s3, [1, 2])
    proxy = proxy_for(s3)
    proxy.on("GET", "prefix=.*marks", faults.status(403, "AccessDenied"), times=100)
    with job(proxy.location, keep_last=1, resume="none") as ckpt:
        save(ckpt, 3)
    assert listed(s3) == [1, 2, 3]


def test_late_metrics_choose_the_best_and_keep_it(location):
    with job(location, keep_last=2, best_metric="loss") as ckpt:
        ckpt.save(1, state_at(1), metrics={"loss": 2, "lr": 1})
        save(ckpt, 2)
        annotate(location, 2, loss=9, bleu=float("inf"))
        assert loaded(location, "best") == 1
        assert annotate(location, 2, loss=1).metrics == {"loss": 1, "bleu": float("inf")}
        save(ckpt, 3, 4, 5)
    assert (listed(location), loaded(location, "best")) == ([2, 4, 5], 2)


def test_a_live_job_must_beat_a_late_metric(local):
    with job(local, best_metric="loss", every=1000) as ckpt:
        for step in ckpt.loop(blank(), steps=5):
            if step == 2:
                ckpt.wait()
                annotate(local, 1, loss=3)
            ckpt.report(loss=[9, 10, 5, 2, 7][step])
    assert listed(local) == [1, 4, 5]


@pytest.mark.parametrize("named", ["primary", "backup"])
def test_marks_given_to_one_location_hold_in_both(local, backup, named):
    one = local if named == "primary" else backup
    with job(local, backup, keep_last=1, best_metric="loss") as ckpt:
        save(ckpt, 1)
        run_without_backup("tag", one, "1", "a")
        save(ckpt, 2)
        run_without_backup("annotate", one, "2", "loss=1")
        save(ckpt, 3, 4)
        for each in (local, backup):
            assert (listed(each), tags(each), loaded(each, "best")) == ([1, 2, 4], {1: ("a",)}, 2)
        run_without_backup("untag", one, "a")
        save(ckpt, 5)
    assert (listed(local), listed(backup)) == ([2, 5], [2, 5])


def test_an_untag_outlasts_its_checkpoint_for_the_other_locations_sake(local, backup):
    save_steps(local, [1, 2], backup)
    tag(local, 1, "a", backup)
    run_without_backup("untag", local, "a")
    run_without_backup("prune", local, "--keep-last", "1")
    assert (listed(local), tags(backup), tags(local, backup)) == ([2], {1: ("a",)}, {})
    save_steps(local, [3], backup)
    assert tags(backup) == {}


def test_a_tagged_checkpoint_reaches_a_backup_that_has_gone_past_it(local, backup):
    save_steps(local, [1, 2, 3])
    tag(local, 1, "a")
    save_steps(local, [4], backup, keep_last=1)
    local.clear()
    assert (listed(backup), tag(local, "tag:a", "b", backup).tags) == ([1, 4], ("a", "b"))
    save_steps(local, [5], backup, keep_last=1)
    assert (tags(backup), loaded(local, "tag:b", backup)) == ({1: ("a", "b")}, 1)


def test_a_version_1_run_takes_marks_with_a_warning(tmp_path, caplog):
    run = shutil.copytree(Path(__file__).parents[1] / "format/v1", tmp_path / "run")
    first = cloudckpt.checkpoints(run)[0]
    cloudckpt.tag(run, first.id, "old")
    assert "older release" in caplog.text
    assert cloudckpt.annotate(run, "tag:old", {"late": 1}).metrics == {**first.metrics, "late": 1}
    assert main(["prune", str(run), "--keep-last", "1", "--keep-best", "0"]) == 0
    assert cloudckpt.checkpoints(run)[0].tags == ("old",)


def test_the_calls_of_a_relaunch_for_marks_do_not_grow_with_the_tags(new_location, monkeypatch):
    counts = []
    for kept in (2, 8):
        location, calls = new_location("local"), []
        save_steps(location, range(kept))
        for step in range(kept):
            tag(location, step, f"t{step}")
        with monkeypatch.context() as patch:
            for method in ("create", "read"):
                before_first(patch, method, lambda key, calls=calls: calls.append(key), print)
            save_steps(location, [10, 11], keep_last=1, best_metric="loss")
        counts.append(sum(key.startswith("marks/") for key in calls))
    assert counts == [1, 1]  # the gate of step 10


@pytest.mark.parametrize("name", ["", "a/b", "..", "a b", "é", "a\n", "x" * 101, None, 3])
def test_a_bad_name_is_refused_before_any_request(local, name):
    with pytest.raises(ConfigError, match="cannot name a tag"):
        tag(local, "latest", name)


@pytest.mark.parametrize("metrics", [{}, None, [1], {"a": "1"}, {"a": [1, 2]}, {1: 1}])
def test_bad_metrics_are_refused(local, metrics):
    with pytest.raises(ConfigError, match="metric"):
        cloudckpt.annotate(local.uri, "latest", metrics)


def test_an_empty_run_is_not_written_to(local):
    with pytest.raises(NotFoundError, match="It is empty"):
        tag(local, "latest", "a")
    assert not contents(local)


def test_a_best_metric_that_only_an_evaluator_gives_is_not_called_missing(local, caplog):
    with job(local, best_metric="loss") as ckpt:
        save(ckpt, 1)
        annotate(local, 1, loss=1)
    assert "never been reported" not in caplog.text
