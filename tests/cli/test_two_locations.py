"""Commands on a run that has a backup keep its order and its best checkpoint, with or without --backup."""

import json
import os
import shutil
from contextlib import suppress

import pytest
import torch

import cloudckpt
from cloudckpt._format.records import RetentionRules
from cloudckpt._repository.log import catalog
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.maintenance import copy
from cloudckpt._repository.maintenance.garbage_collection import GarbageCollector
from cloudckpt.stores._local import LocalStore


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def other_disk(tmp_path):
    return tmp_path / "other-disk"


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


def create_state(value):
    return {"model": {"weight": torch.nn.Parameter(torch.full((2,), float(value)))}}


def train(uri, losses, **settings):
    """Save each step of `losses`, with its loss as the weight and as the metric."""
    with cloudckpt.Checkpointer(uri, **settings) as checkpointer:
        checkpointer.restore(create_state(0))
        for step, loss in losses.items():
            checkpointer.save(step, create_state(loss), metrics={"loss": loss})
            checkpointer.wait()


def is_store_of(store, directory):
    return str(directory) in map(str, vars(store).values())


def train_without_replication(uri, losses, backup):
    """Claim `backup`, and then fail every upload to it."""
    upload = LocalStore.upload

    def reject_backup_upload(store, key, body, **options):
        if is_store_of(store, backup):
            raise cloudckpt.StorageError("The upload is rejected.")
        return upload(store, key, body, **options)

    with pytest.MonkeyPatch.context() as patch, suppress(cloudckpt.StorageError):
        patch.setattr(LocalStore, "upload", reject_backup_upload)
        with cloudckpt.Checkpointer(uri, backup=backup) as checkpointer:
            checkpointer.restore(create_state(0))
            for step, loss in losses.items():
                checkpointer.save(step, create_state(loss))


def relaunch_without_saving(uri, backup):
    with cloudckpt.Checkpointer(uri, backup=backup) as checkpointer:
        for _ in checkpointer.loop(create_state(0)):
            break


def list_steps(uri, backup=None):
    return [checkpoint.step for checkpoint in cloudckpt.checkpoints(uri, backup=backup)]


def load_weight(uri, which="latest", backup=None):
    return cloudckpt.load(uri, which, backup=backup)["model"]["weight"][0].item()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_last_record(directory):
    return json.loads(max((directory / "log").iterdir()).read_bytes())["body"]


def make_unreadable(directory):
    shutil.rmtree(directory)
    directory.touch()


@pytest.mark.parametrize("is_copied_twice", [False, True])
def test_a_moved_backup_does_not_issue_a_launch_number_again(cli, disk, other_disk, backup, is_copied_twice):
    moved = backup.with_name("moved")
    train(disk, {1: 1}, backup=backup)
    if is_copied_twice:  # the second copy has no checkpoint to write
        cli("copy", backup, moved)
    relaunch_without_saving(disk, backup)
    train_without_replication(disk, {3: -1}, backup)
    cli("copy", backup, moved)
    train(other_disk, {2: 7}, backup=moved)
    assert load_weight(disk, backup=moved) == 7


def test_a_forced_copy_keeps_the_rules_of_a_trained_destination(cli, disk, other_disk):
    train(disk, {1: 5}, keep_last=1)
    cli("copy", disk, other_disk)
    train(other_disk, {2: 1, 3: 4}, best_metric="loss", keep_last=2)
    train(disk, {2: 8}, keep_last=1)
    train(disk, {4: 9}, keep_last=1)
    cli("copy", disk, other_disk, "--force")
    cli("prune", other_disk, "--keep-last", 1)
    assert (list_steps(other_disk), load_weight(other_disk, "best")) == ([2, 4], 1)


@pytest.mark.parametrize("is_source_a_copy", [False, True])
def test_a_copy_between_disks_is_ordered_by_their_backup(cli, disk, other_disk, backup, is_source_a_copy):
    train(disk, {1: 1}, backup=backup)
    train_without_replication(disk, {2: 2}, backup)
    train_without_replication(other_disk, {2: -2}, backup)
    source = other_disk.with_name("copy") if is_source_a_copy else other_disk
    cli("copy", other_disk, source)
    relaunch_without_saving(disk, backup)
    cli("copy", source, disk, "--force")
    assert load_weight(disk) == load_weight(disk, backup=backup) == 2

    make_unreadable(backup)
    assert "--no-backup" in cli("copy", source, disk, "--force", status=2).err


@pytest.mark.parametrize(("save_count", "status", "expected_steps"), [(1, 0, [2]), (9, 1, [])])
def test_a_copy_starts_over_if_the_latest_is_pruned(
    cli, disk, other_disk, monkeypatch, save_count, status, expected_steps
):
    steps, read = iter(range(2, 2 + save_count)), copy.read_with_fallback

    def save_and_read(*arguments):
        if step := next(steps, None):
            train(disk, {step: step}, keep_last=1)
        return read(*arguments)

    train(disk, {1: 1}, keep_last=1)
    monkeypatch.setattr(copy, "read_with_fallback", save_and_read)
    cli("copy", disk, other_disk, status=status)
    assert list_steps(other_disk) == expected_steps


def test_a_forced_copy_does_not_supersede_a_save_that_precedes_its_claim(cli, disk, other_disk, monkeypatch):
    train(disk, {1: 1})
    cli("copy", disk, other_disk)
    train(disk, {2: -2, 3: -3})
    claim = copy.claim_idle_location
    with cloudckpt.Checkpointer(other_disk) as checkpointer:

        def save_and_claim(*arguments, **options):
            for step in (3, 4):
                checkpointer.save(step, create_state(step))
            checkpointer.wait()
            return claim(*arguments, **options)

        checkpointer.restore(create_state(0))
        checkpointer.save(2, create_state(2))
        monkeypatch.setattr(copy, "claim_idle_location", save_and_claim)
        cli("copy", disk, other_disk, "--force")
    assert load_weight(other_disk) == 4


def test_a_failed_upload_is_not_taken_for_pruning_in_the_source(cli, disk, other_disk, backup, monkeypatch):
    train(disk, {1: 3.0, 2: 2.0, 3: 1.0}, backup=backup)
    cli("rm", backup, "--checkpoint", 1, "--yes")
    upload, failures = LocalStore.upload, [cloudckpt.StorageError("The upload is rejected.")]

    def reject_first_upload(store, key, body, **options):
        if failures and is_store_of(store, other_disk):
            raise failures.pop()
        return upload(store, key, body, **options)

    monkeypatch.setattr(LocalStore, "upload", reject_first_upload)
    assert "pruned" not in cli("copy", disk, other_disk, status=4).err
    cli("copy", disk, other_disk)
    assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(other_disk)] == [1, 2, 3]


def test_a_copy_into_the_files_of_its_source_is_refused(cli, disk):
    train(disk, {1: 1})
    before = read_files(disk)
    assert "inside" in cli("copy", disk, disk / "manifests" / "copy", status=2).err
    assert read_files(disk) == before


@pytest.mark.parametrize("command", [("prune", "--keep-last", 1), ("rm", "--checkpoint", 1, "--yes")])
def test_a_worse_score_outlives_the_copy_that_carried_it(cli, disk, other_disk, backup, command):
    train(disk, {1: 1, 2: 2, 3: 3}, backup=backup, best_metric="loss")
    cli("copy", disk, other_disk)
    cli("annotate", disk, 1, "loss=9", "--no-backup")
    cli(command[0], disk, *command[1:])
    assert (list_steps(disk), load_weight(disk, "best", backup)) == ([2, 3], 2)
    train(disk, {4: 4}, backup=backup, keep_last=1)
    assert (list_steps(backup), load_weight(other_disk, "best", backup)) == ([2, 4], 2)
    cli("verify", disk, "--backup", backup)


def test_a_plan_from_before_a_worse_score_does_not_delete_the_new_best(cli, disk, monkeypatch):
    train(disk, {1: 1, 2: 2, 3: 9}, best_metric="loss")
    create, is_pending = LocalStore.create, [True]

    def demote_and_create(store, key, data):
        if key.endswith(".gate") and is_pending and is_pending.pop():
            cli("annotate", disk, 1, "loss=3")
            cli("prune", disk, "--keep-last", 1)
        return create(store, key, data)

    monkeypatch.setattr(LocalStore, "create", demote_and_create)
    GarbageCollector(Location.open(disk)).collect(RetentionRules(keep_last=1, best_metric="loss"))
    assert list_steps(disk) == [2, 3]


def test_prune_obeys_the_scores_in_the_backup_or_refuses(cli, disk, backup):
    train(disk, {1: 1, 2: 2, 3: 3}, backup=backup, best_metric="loss")
    cloudckpt.annotate(backup, 1, {"loss": 9})
    pruned = cli("prune", disk, "--keep-last", 1, "--dry-run", "--json").json["pruned"]
    assert [checkpoint["step"] for checkpoint in pruned] == [1]
    make_unreadable(backup)
    assert "--no-backup" in cli("prune", disk, "--keep-last", 1, status=2).err
    cli("prune", disk, "--keep-last", 1, "--backup", backup, status=4)
    cli("prune", disk, "--keep-last", 1, "--no-backup")
    assert list_steps(disk) == [1, 3]


def test_an_import_becomes_the_latest_of_the_whole_run_or_is_refused(cli, disk, other_disk, backup, tmp_path):
    train(disk, {1: 1}, backup=backup)
    train(other_disk, {2: 2, 3: 3}, backup=backup)
    for step in (2, 50):
        torch.save({"weight": torch.full((2,), float(step))}, tmp_path / f"model_{step}.pt")
    assert str(other_disk) in cli("import", tmp_path / "model_50.pt", backup, "--force", status=2).err
    assert cli("import", tmp_path / "model_2.pt", disk, "--force", "--json").json["skipped"]
    cli("import", tmp_path / "model_50.pt", disk, "--force")
    assert load_weight(disk, backup=backup) == 50
    make_unreadable(backup)
    assert "--no-backup" in cli("import", tmp_path / "model_50.pt", other_disk, "--force", status=2).err


def test_rm_keeps_the_last_finite_checkpoint_of_a_lagging_backup(cli, disk, backup):
    train(disk, {1: 1, 2: float("nan")}, backup=backup)
    train_without_replication(disk, {3: 3}, backup)
    assert "--force" in cli("rm", disk, "--backup", backup, "--checkpoint", 1, "--yes", status=2).err
    assert list_steps(backup) == [1, 2]


def test_rm_deletes_only_from_named_locations(cli, disk, backup):
    train(disk, {1: 1, 2: 2, 3: 3}, backup=backup)
    cloudckpt.tag(backup, 2, "paper")
    before = read_files(backup)
    assert "tagged" in cli("rm", disk, "--checkpoint", 2, "--yes", status=2).err
    assert f"{backup} stays" in cli("rm", disk, "--checkpoint", 1, "--yes").err
    assert "--backup" in cli("rm", disk, "--checkpoint", 1, "--yes", status=3).err
    assert f"{backup} stays" in cli("rm", disk, "--force", "--yes").err
    assert read_files(backup) == before


def test_commands_find_a_relative_backup_from_another_directory(cli, disk, backup, monkeypatch):
    monkeypatch.chdir(backup.parent)
    train(disk, {1: 1}, backup=backup.name)
    monkeypatch.chdir(disk)
    assert cli("status", ".", "--json").json["backup_lag"] == cloudckpt.status(".").backup_lag == 0
    assert cloudckpt.tag(".", 1, "paper").tags == cloudckpt.checkpoints(backup)[0].tags == ("paper",)
    next((disk / "data").iterdir()).write_bytes(b"corrupted")
    cli("verify", ".", "--repair")
    assert load_weight(disk) == 1


@pytest.mark.parametrize("change", ["copied by file", "copied", "replaced", "dropped"])
def test_a_location_that_is_not_the_backup_of_this_run_is_not_used(cli, disk, other_disk, backup, change):
    train(disk, {1: 1, 2: 2}, backup=backup)
    run = other_disk if change.startswith("copied") else disk
    if change == "copied by file":
        shutil.copytree(disk, run)
    elif change == "copied":
        cli("copy", disk, run)
    elif change == "replaced":
        shutil.rmtree(backup)
        train(other_disk, {1: 5}, backup=backup)
    else:
        train(disk, {2: 3})
    before = read_files(backup)
    cli("tag", run, 1, "paper")
    cli("untag", run, "paper")
    cli("prune", run, "--keep-last", 1)
    assert cli("status", run, "--json").json["backup_lag"] is None
    assert (read_files(backup), list_steps(run)) == (before, [2])


def test_a_backup_that_needs_options_is_stored_without_them_and_is_not_opened(cli, disk, s3, monkeypatch):
    train(disk, {1: 1}, backup=s3.uri, backup_storage_options=s3.options)
    expected = {"primary": str(disk), "backup": s3.uri, "needs_options": True, "host": None}
    assert read_last_record(disk)["link"] == expected
    monkeypatch.setattr(catalog, "_open_backup", lambda *arguments: pytest.fail("The backup was opened."))
    assert "storage options" in cli("status", disk).err


@pytest.mark.parametrize(
    ("kind", "variable"), [("s3", "AWS_ENDPOINT_URL_S3"), ("gcs", "STORAGE_EMULATOR_HOST")]
)
def test_a_backup_is_opened_only_at_the_endpoint_of_its_job(
    cli, disk, new_location, monkeypatch, kind, variable
):
    bucket = new_location(kind)
    with monkeypatch.context() as patch:
        patch.setenv(variable, bucket.options["endpoint_url"])
        train(disk, {1: 1}, backup=bucket.uri)
        assert cli("status", disk, "--json").json["backup_lag"] == 0
    monkeypatch.setattr(catalog, "_open_backup", lambda *arguments: pytest.fail("The backup was opened."))
    assert "another endpoint" in cli("status", disk).err


def test_only_the_host_of_an_endpoint_in_the_aws_config_is_stored(tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[default]\nendpoint_url = http://user:secret@127.0.0.1:9/path?token=1\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert (
        catalog.Catalog.open(tmp_path / "run", backup="s3://bucket/run").create_link().host == "127.0.0.1:9"
    )


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="Other file systems require UTF-8 names.")
def test_a_job_resumes_in_directories_whose_names_are_not_utf8(tmp_path):
    disk, backup = (tmp_path / os.fsdecode(name) for name in (b"disk\xff", b"backup\xff"))
    train(disk, {1: 1}, backup=backup)
    train(disk, {2: 2}, backup=backup)
    assert list_steps(backup) == [1, 2]


def test_readers_do_not_open_the_stored_backup(cli, disk, backup, tmp_path, monkeypatch):
    train(disk, {1: 1, 2: 2}, backup=backup)
    monkeypatch.setattr(catalog, "_open_backup", lambda *arguments: pytest.fail("The backup was opened."))
    for command, *arguments in [
        ["ls"],
        ["show"],
        ["diff", 1, 2],
        ["verify"],
        ["export", tmp_path / "out.pt"],
    ]:
        assert "backup" not in cli(command, disk, *arguments).err


def test_a_launch_does_not_resolve_the_path_of_its_backup(cli, disk, backup, tmp_path, monkeypatch):
    """That would block on a mount that hangs. Commands still recognize a location behind a symlink."""
    alias, resolved_paths, realpath = tmp_path / "alias", [], os.path.realpath
    alias.symlink_to(tmp_path)

    def record_path(path, **options):
        resolved_paths.append(str(path))
        return realpath(path, **options)

    monkeypatch.setattr(os.path, "realpath", record_path)
    train(alias / disk.name, {1: 1}, backup=alias / backup.name)
    assert str(alias / backup.name) not in resolved_paths
    assert cli("status", disk, "--json").json["backup_lag"] == 0


@pytest.mark.parametrize("change", ["primary moved", "backup moved", "backup unmounted"])
def test_a_moved_or_unmounted_location_does_not_make_a_command_unsafe(cli, disk, backup, tmp_path, change):
    train(disk, {1: 1, 2: 2, 3: 3}, backup=backup, best_metric="loss")
    torch.save({"weight": torch.ones(2)}, tmp_path / "model_50.pt")
    moved = (disk if change == "primary moved" else backup).rename(tmp_path / "moved")
    run = disk if change == "backup unmounted" else moved
    assert "--no-backup" in cli("import", tmp_path / "model_50.pt", run, "--force", status=2).err
    assert "--no-backup" in cli("prune", run, "--keep-last", 1, status=2).err
    cli("prune", run, "--keep-last", 1, "--no-backup")
    assert list_steps(run) == [1, 3]


def test_a_finished_import_can_be_repeated_without_the_backup(cli, disk, backup, tmp_path):
    torch.save(create_state(1), tmp_path / "model_1.pt")
    train(disk, {1: 1, 2: 2}, backup=backup)
    make_unreadable(backup)
    for options in ([], ["--backup", backup]):
        assert cli("import", tmp_path / "model_1.pt", disk, "--json", *options).json["skipped"]
    torch.save(create_state(1), tmp_path / "model_50.pt")
    cli("import", tmp_path / "model_50.pt", disk, "--force", "--backup", backup, status=4)
    assert list_steps(disk) == [1, 2]


def test_remove_in_python_has_the_checks_and_warnings_of_rm(disk, backup, caplog):
    train(disk, {1: 1, 2: 2}, backup=backup)
    cloudckpt.tag(backup, 1, "paper")
    with pytest.raises(cloudckpt.ConfigError, match="tagged"):
        cloudckpt.remove(disk, checkpoint=1)
    cloudckpt.remove(disk, force=True)
    assert f"{backup} stays" in caplog.text
    assert list_steps(backup) == [1, 2]


def test_the_parameters_of_a_plugin_uri_are_not_stored():
    assert catalog.strip_uri_parameters("blob://account/run?signature=secret") == "blob://account/run"


def test_a_tag_needs_no_write_access_to_a_backup_that_is_not_named(disk, backup, monkeypatch):
    train(disk, {1: 1}, backup=backup)
    create = LocalStore.create

    def create_outside_backup(store, key, data):
        if is_store_of(store, backup):
            raise cloudckpt.StorageError("Access is denied.")
        return create(store, key, data)

    monkeypatch.setattr(LocalStore, "create", create_outside_backup)
    assert cloudckpt.tag(disk, 1, "paper").tags == ("paper",)
    with pytest.raises(cloudckpt.StorageError, match="denied"):
        cloudckpt.tag(disk, 1, "final", backup=backup)


def test_a_reader_does_not_warn_if_a_job_advances_between_its_two_reads(disk, backup, monkeypatch, caplog):
    train(disk, {1: 1}, backup=backup)
    train_without_replication(disk, {2: 2}, backup)
    read_head, is_pending = Location.read_head, [True]

    def advance_and_read_head(location):
        if location.uri == str(backup) and is_pending and is_pending.pop():
            train_without_replication(disk, {3: 3}, backup)
            relaunch_without_saving(disk, backup)
        return read_head(location)

    monkeypatch.setattr(Location, "read_head", advance_and_read_head)
    assert list_steps(disk, backup) == [1, 2, 3]
    assert "superseded" not in caplog.text
