import importlib.metadata
import json
import os
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace

from cloudckpt._format.envelope import decode_envelope, encode_envelope
from cloudckpt._format.records import LogRecord, RetentionRules
from tests.cli.runs import HOSTILE, at, flip, job, manifest_of, train, under
from tests.support.fault_proxy import status

COMMANDS = ["ls", "status", "show", "diff", "verify", "prune", "copy", "export", "import", "doctor"]


def test_version_and_help(cli):
    assert cli("--version").out == f"cloudckpt {importlib.metadata.version('cloudckpt')}\n"
    for command in COMMANDS:
        assert f"\n  {command} " in cli().out
        assert {"--json", "--config", "--storage-option"} <= set(cli(command, "--help").out.split())


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["lss"], "No such command"),
        (["ls"], "Expected URI"),
        (["diff", "run", "1"], "Expected URI A B"),
        (["ls", "run", "--nope"], "--nope"),
        (["ls", "s3:/"], "no valid bucket"),
        (["ls", "run", "--backup", ""], "empty"),
        (["ls", "run", "--backup", "run"], "same location"),
        (["ls", "--config", "absent.yaml"], "cannot read"),
        (["ls", "run", "-o", "region=x"], "for a bucket"),
        (["ls", "s3://b/r", "-o", "hunter2"], "KEY=VALUE"),
        (["ls", "s3://b/r", "-o", "regoin=hunter2"], "'region'"),
        (["ls", "s3://b/r", "-o", "backup.region=hunter2"], "no location 'backup'"),
        (["copy", "s3://b/r", "gs://b/r", "-o", "kms_key=hunter2"], "src.kms_key or dst.kms_key"),
    ],
)
def test_a_wrong_request_is_one_line_and_status_2(cli, words, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli(*words, status=2)
    assert expected in result.err and result.err.count("\n") == 1 and "hunter2" not in result.err
    assert not result.out and not os.listdir()


@pytest.mark.parametrize(
    "words", [["ls"], ["show"], ["diff", "1", "2"], ["verify"], ["prune"], ["copy", "to"], ["export", "x.pt"]]
)
def test_a_place_without_a_run_is_status_3(cli, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no run at" in cli(words[0], "typo", *words[1:], status=3).err
    assert not os.listdir()


def test_a_folder_of_old_checkpoints_gets_the_import_command(cli, tmp_path):
    torch.save({}, tmp_path / "epoch-0001.pth")
    assert f"cloudckpt import {tmp_path}" in cli("ls", tmp_path, status=2).err


def test_a_refusing_store_is_status_4_and_its_words_are_text(cli, gcs, proxy_for):
    proxy = proxy_for(gcs)
    proxy.on("*", "", status(403, message=HOSTILE), times=None)
    error = cli("ls", *at(proxy.location), status=4).err
    assert "storage.objects.list" in error and "\\x1b[2J" in error and error[:-1].isprintable()


def test_an_option_without_a_place_goes_to_the_bucket(cli, local, s3):
    train(local, [1], backup=s3)
    option = f"endpoint-url={s3.options['endpoint_url']}"
    assert cli("ls", local.uri, "--backup", s3.uri, "-o", option, "--json").json["checkpoints"][0][
        "in_backup"
    ]


def test_a_config_gives_the_run_its_backup_and_their_options(cli, s3, gcs, local, tmp_path):
    train(s3, [1, 2], backup=gcs)
    settings = {"uri": s3.uri, "storage_options": s3.options, "keep_last": 1}
    settings.update(backup=gcs.uri, backup_storage_options=gcs.options)
    config = tmp_path / "train.json"
    config.write_text(json.dumps({"lr": 0.1, "checkpoint": settings}))
    assert [c["in_backup"] for c in cli("ls", "--config", config, "--json").json["checkpoints"]] == [True] * 2
    assert cli("diff", "--config", config, 1, 2, "--json").json["changes"]
    assert cli("prune", "--config", config, "--json").json["pruned"] == []  # the stored rules apply
    assert len(cli("copy", "--config", config, local.uri, "--json").json["written"]) == 2
    assert "beside --config" in cli("ls", s3.uri, "--config", config, status=2).err


def test_text_from_a_checkpoint_is_never_markup_or_escapes(cli, local, tmp_path):
    with job(local) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {HOSTILE: {HOSTILE: torch.ones(step), "note": HOSTILE * step}})
    for key in under(local, "log/"):  # `save` refuses such a metric, but another program may write one
        record = decode_envelope(local.get(key), LogRecord, key)
        if record.latest_commit:
            tip = replace(
                record.latest_commit, summary=replace(record.latest_commit.summary, metrics={HOSTILE: 1.0})
            )
            local.put(
                key,
                encode_envelope(
                    replace(record, latest_commit=tip, rules=RetentionRules(keep_last=5, best_metric=HOSTILE))
                ),
            )
    results = [
        cli("ls", local.uri),
        cli("ls", local.uri, "--json"),
        cli("show", local.uri),
        cli("diff", local.uri, 1, 2),
        cli("prune", local.uri),
        cli("show", local.uri, "--only", "other", status=2),
        cli("export", local.uri, tmp_path / "out.safetensors"),
    ]
    for result in results:
        text = result.out + result.err
        assert "[bold red]x[/nope]" in text and text.replace("\n", "").isprintable()
    assert len(results[0].out.splitlines()) == 3
    assert results[1].json["checkpoints"][0]["metrics"] == {HOSTILE: 1}


def test_log_lines_are_text_too(cli, local, new_location):
    folder = type(local)(local.uri + "\x9b2J")
    train(folder, [1], backup=(backup := new_location("local")))
    flip(folder, manifest_of(folder, 1))
    warning = cli("show", *at(folder, backup)).err
    assert warning.startswith("warning: ") and "\\x9b2J" in warning and warning[:-1].isprintable()


def test_commands_without_tensors_do_not_import_torch(local, tmp_path):
    train(local)
    run, copy = local.uri, str(tmp_path / "copy")
    calls = [["ls", run], ["show", run], ["diff", run, "1", "2"], ["verify", run, "--repair"]]
    calls += [["prune", run], ["copy", run, copy], ["doctor", run]]
    script = (
        "import sys; from cloudckpt._cli import main\n"
        f"assert not any(main(call) for call in {calls!r})\n"
        "assert not {'torch', 'numpy', 'boto3', 'google.auth'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_as_a_module_it_ends_quietly_when_its_pipe_closes(local):
    train(local, [1])
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "cloudckpt", "ls", local.uri]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
