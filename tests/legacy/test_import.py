import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import cloudckpt
from cloudckpt._cli import main
from cloudckpt._repository.transfer import upload
from cloudckpt._tools.importers.importer import import_checkpoints
from tests.legacy.old_files import save_epoch
from tests.support.fault_proxy import status
from tests.support.loopback import Handler, LoopbackServer


def steps(run, **options):
    return [checkpoint.step for checkpoint in cloudckpt.checkpoints(run, **options)]


def files(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


def test_epochs_are_ordered_by_number_not_by_name_or_time(old, location):
    for epoch in (9999, 10000):
        os.utime(save_epoch(old, epoch), (0, 20_000 - epoch))
    before = files(old)
    import_checkpoints(old, location.uri, storage_options=location.options)
    assert steps(location.uri, storage_options=location.options) == [99_990, 100_000]
    assert files(old) == before


def test_a_file_that_changes_between_hash_and_upload_is_not_committed(old, run, monkeypatch):
    path, upload_objects = old / "model.safetensors", upload.upload_objects
    save_file({"weight": torch.ones(100_000)}, path)  # its tensors are read through a memory map

    def overwrite_and_upload(*arguments, **options):
        with path.open("r+b") as file:
            file.seek(-8, os.SEEK_END)
            file.write(bytes(8))
        upload_objects(*arguments, **options)

    monkeypatch.setattr(upload, "upload_objects", overwrite_and_upload)
    [failure] = import_checkpoints(old, run).failed
    assert "changed" in failure.cause and steps(run) == []


@pytest.mark.parametrize("global_steps", [(10, 20, 30), (0, 0, 0), (30, 20, 10)])
def test_importing_again_writes_only_what_is_newer(old, run, global_steps):
    save_epoch(old, 1, global_steps[0]), save_epoch(old, 2, global_steps[1])
    import_checkpoints(old, run)
    before = files(run)
    result = import_checkpoints(old, run)
    assert (result.imported, result.skipped) == ([], ["epoch-0001.pth", "epoch-0002.pth"])
    assert files(run) == before
    save_epoch(old, 3, global_steps[2])
    assert [item.file for item in import_checkpoints(old, run).imported] == ["epoch-0003.pth"]
    assert steps(run) == [*global_steps]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("epoch=3-step=400.ckpt", 400),
        ("resnet50_iter2000.pth", 2000),
        ("model-07-0.93.pt", 7),
        ("ckpt12.pth.tar", 12),
        ("sweep3_100.pt", 100),
        ("sweep_3_100.pt", 100),
        ("deep2_writer4_100.pt", 100),
        ("seed-1_ep5.pt", 5),
        ("modelep5_32.pt", 5),
        ("run_7.pt", 7),
        ("sweep3.pt", 0),
        ("run_7_best.pt", 0),
        ("vaeEp5_32.pt", 5),
        ("vaeiter50.pt", 50),
        ("epoch-3-of-10.pt", 3),
        ("resnet50.pth", 0),
        ("resnet20-12fca82f.th", 0),
    ],
)
def test_a_name_gives_the_step_that_the_contents_lack(old, run, name, step):
    torch.save({"w": torch.ones(2)}, old / name)
    import_checkpoints(old, run)
    assert steps(run) == [step]


def test_copies_named_best_or_last_only_mark_their_original(old, run):
    paths = [save_epoch(old, epoch) for epoch in (1, 2, 3)]
    shutil.copy(paths[2], old / "last.pth")
    torch.save(torch.load(paths[1])["state_dict"], old / "model_best.pth.tar")
    result = import_checkpoints(old, run)
    assert [(item.checkpoint.step, item.best) for item in result.imported] == [
        (10, False),
        (20, True),
        (30, False),
    ]
    assert cloudckpt.load(run, "best")["epoch"] == 2


def test_a_best_whose_epoch_file_is_gone_takes_its_place_in_the_order(old, run):
    save_epoch(old, 8, name="checkpoint.pth.tar"), save_epoch(old, 5, name="model_best.pth.tar")
    import_checkpoints(old, run)
    assert (cloudckpt.load(run, "best")["epoch"], cloudckpt.load(run)["epoch"]) == (5, 8)


def test_bare_weights_go_best_first_and_last_last(old, run):
    for value, name in enumerate(["a_last.pth", "z_best.pth"]):
        torch.save({"w": torch.full((1,), value)}, old / name)
    assert [item.file for item in import_checkpoints(old, run).imported] == ["z_best.pth", "a_last.pth"]


def test_two_different_files_of_one_step_are_not_mixed_into_one_run(old, run):
    for value, name in enumerate(["netD_5.pth", "netG_5.pth"]):
        torch.save({"w": torch.full((1,), value)}, old / name)
    [failure] = import_checkpoints(old, run).failed
    assert failure.file == "netG_5.pth"
    assert "netD_5.pth is step 5 too" in failure.cause


def test_whole_files_are_imported_beside_broken_ones_and_logs_are_passed_over(old, run):
    save_epoch(old, 1), save_epoch(old, 3, name="no-extension")
    broken = save_epoch(old, 2)
    broken.write_bytes(broken.read_bytes()[:-100])
    for name, data in {
        "log.txt": b"1\n2\n",
        "train.log.1": b"x",
        "events.out": bytes(9),
        "._x.pth": b"x",
    }.items():
        (old / name).write_bytes(data)
    with zipfile.ZipFile(old / "code.zip", "w") as archive:
        archive.writestr("train.py", "")
    assert [failure.file for failure in import_checkpoints(old, run).failed] == ["epoch-0002.pth"]
    assert steps(run) == [10, 30]


def test_a_trainers_run_needs_force_and_keeps_its_rules(old, run):
    with cloudckpt.Checkpointer(run, best_metric="loss") as job:
        job.save(15, {"w": torch.ones(1)}, metrics={"loss": 1})
        save_epoch(old, 1)
        assert import_checkpoints(old, run).skipped == ["epoch-0001.pth"]
        save_epoch(old, 2)
        with pytest.raises(cloudckpt.ConfigError, match="--force"):
            import_checkpoints(old, run)
        job.save(16, {"w": torch.ones(1)})
        import_checkpoints(old, run, force=True)
        with pytest.raises(cloudckpt.FencedError):
            job.save(17, {"w": torch.ones(1)})
    assert steps(run) == [15, 16, 20]
    assert cloudckpt.load(run, "best").keys() == {"w"}


def test_an_import_over_the_manifest_limit_claims_no_run(old, run, monkeypatch):
    monkeypatch.setattr("cloudckpt._format.manifest.MAX_MANIFEST_BYTES", 100_000)
    torch.save({"step": 20, "losses": [*range(30_000)], "model": {"w": torch.ones(1)}}, old / "large.pth")
    [failure] = import_checkpoints(old, run).failed
    assert "the limit is 100,000" in failure.cause and not files(Path(run))
    with cloudckpt.Checkpointer(run) as job:
        job.save(1, {"w": torch.ones(1)})
        assert import_checkpoints(old, run, force=True).failed == [failure]
        job.save(2, {"w": torch.ones(1)})
    save_epoch(old, 1), save_epoch(old, 3)  # the second follows a transaction that failed
    assert import_checkpoints(old, run, force=True).failed == [failure]
    assert steps(run) == [1, 2, 10, 30]


def test_restoring_an_import_leaves_the_random_state_alone(old, run):
    import_checkpoints(save_epoch(old, 1), run)
    torch.rand(1)
    before = torch.get_rng_state()
    with cloudckpt.Checkpointer(run) as checkpointer:
        assert checkpointer.restore({"model": {"w": torch.zeros(2, dtype=torch.int64)}}).step == 10
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["", "absent"])
def test_a_source_without_checkpoints_is_an_error(old, run, name):
    with pytest.raises(cloudckpt.NotFoundError, match=str(old)):
        import_checkpoints(old / name, run)


def test_a_bucket_gives_a_prefix_or_one_object(old, run, bucket):
    for epoch in (1, 2):
        bucket.put(f"epoch-{epoch}.pth", save_epoch(old, epoch).read_bytes())
    bucket.put("notes.txt", b"")
    for suffix, expected in [("/epoch-1.pth", [10]), ("", [10, 20])]:
        assert not import_checkpoints(bucket.uri + suffix, run, source_storage_options=bucket.options).failed
        assert steps(run) == expected
    with pytest.raises(cloudckpt.NotFoundError):
        import_checkpoints(bucket.uri + "/absent.pth", run, source_storage_options=bucket.options)


def test_the_configs_tuning_holds_for_the_source_and_the_destination(old, s3, proxy_for, tmp_path):
    """With the default tuning, each of the two failures would be tried again, and the import would pass."""
    proxy, config = proxy_for(s3), tmp_path / "config.json"
    s3.put("old/x.pth", save_epoch(old, 1).read_bytes())
    for source, uri, request in [
        (old, f"{s3.uri}/new", "write"),
        (f"{s3.uri}/old", tmp_path / "new", "read"),
    ]:
        config.write_text(json.dumps({"uri": str(uri), "tuning": {"retry_for": 0}}))
        proxy.on(request, "", status(503))
        options = [f"-o{key}={value}" for key, value in proxy.location.options.items()]
        assert main(["import", str(source), "--config", str(config), *options]) == 4


class Flaky(Handler):
    """Plays the server's `script`, whose last entry repeats: a status, or "cut" for half a body."""

    def answer(self):
        server = self.server
        action = server.script[min(len(server.ranges), len(server.script) - 1)]
        server.ranges.append(self.headers["Range"])
        if action not in (200, "cut"):
            return self.send(action)
        start, size = int(self.headers.get("Range", "bytes=0-")[6:-1]), len(server.data)
        body, headers = server.data[start:], {"Content-Length": size - start, **server.headers}
        if start:
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        self.close_connection = True
        return self.send(206 if start else 200, body[: len(body) // 2] if action == "cut" else body, headers)


@pytest.fixture
def web(old, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with LoopbackServer(Flaky) as server:
        server.data, server.headers, server.ranges = save_epoch(old, 4).read_bytes(), {}, []
        yield server


@pytest.mark.parametrize("etag", [False, True])
def test_a_download_is_tried_again_and_resumes_only_an_unchanged_file(web, imported, etag):
    web.script, web.headers = [503, "cut", 200], {"ETag": '"1"'} if etag else {}
    assert imported(f"{web.url}/my model.pth?signature=x")["model"]["w"].tolist() == [4, 4]
    assert web.ranges == [None, None, f"bytes={len(web.data) // 2}-" if etag else None]


@pytest.mark.parametrize(
    ("action", "error", "cause", "requests"),
    [
        ("cut", cloudckpt.StorageError, "ended after", 5),
        (403, cloudckpt.StorageError, "HTTP 403", 1),
        (404, cloudckpt.NotFoundError, "HTTP 404", 1),
    ],
)
def test_a_failed_download_is_an_error_that_hides_the_query(web, run, action, error, cause, requests):
    web.script = [action]
    with pytest.raises(error, match=cause) as raised:
        import_checkpoints(f"{web.url}/x.pth?signature=secret", run)
    assert "secret" not in str(raised.value)
    assert (len(web.ranges), run.exists()) == (requests, False)


@pytest.mark.parametrize("is_trainer_directory", [False, True])
def test_a_file_that_changes_during_its_upload_fails_with_advice_for_an_import(
    old, run, monkeypatch, is_trainer_directory
):
    path, fsync = old / "model.safetensors", os.fsync
    save_file({"w": torch.zeros(1 << 19)}, path)  # a smaller file is copied before the upload
    if is_trainer_directory:
        (old / "trainer_state.json").write_text('{"global_step": 2}')
        torch.save({}, old / "optimizer.pt")

    def overwrite_source(descriptor):
        if (Path(run) / "data").exists():
            with path.open("r+b") as file:
                file.seek(1000)
                file.write(os.urandom(8))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", overwrite_source)
    result = import_checkpoints(old, run)
    assert [failure.cause for failure in result.failed] == [
        "A file changed during the import. Stop the job that writes it, and import again."
    ]
    assert not result.imported and not cloudckpt.checkpoints(run)
