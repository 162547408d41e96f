"""Every test here has both metadata addresses pointed at its own server on loopback."""

import threading
import time

import pytest
from torch.distributed.run import get_args_parser

from cloudckpt import Checkpointer, ConfigError, Preempted, Tuning, checkpoints
from cloudckpt._training.preemption import platforms
from tests.support.loopback import Handler, LoopbackServer
from tests.training.jobs import wait_until

SPOT = "/latest/meta-data/spot/instance-action"
REBALANCE = "/latest/meta-data/events/recommendations/rebalance"
TOKEN = "/latest/api/token"
GCE = "/computeMetadata/v1/instance/preempted"


class Metadata(Handler):
    def answer(self):
        server, token = self.server, self.headers["X-aws-ec2-metadata-token"]
        server.paths.append(self.path)
        if server.broken:
            self.send(503)
        elif self.path == GCE:
            allowed = self.headers["Metadata-Flavor"] == "Google"
            self.send(200 if allowed else 403, b"TRUE" if GCE in server.raised else b"FALSE")
        elif self.path == TOKEN and server.no_token == "silence":
            self.rfile.read()  # as with a hop limit of 1: the reply is lost, and the client hangs up
        elif self.path == TOKEN and server.no_token:
            self.send(server.no_token)
        elif (self.command, self.path) == ("PUT", TOKEN):
            allowed = 0 < int(self.headers.get("X-aws-ec2-metadata-token-ttl-seconds", 0)) <= 21600
            self.send(200 if allowed else 400, server.token.encode())
        elif token != server.token and not (token is None and server.allows_v1):
            self.send(401)
        else:
            self.send(200 if self.path in server.raised else 404, b"{}")


@pytest.fixture(autouse=True)
def metadata(monkeypatch, tmp_path_factory):
    with LoopbackServer(Metadata) as server:
        server.paths, server.raised, server.token, server.broken = [], set(), "first", False
        server.no_token, server.allows_v1 = None, False
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
        monkeypatch.setenv("GCE_METADATA_HOST", server.url.removeprefix("http://"))
        monkeypatch.setattr(platforms, "_DMI_DIRECTORY", tmp_path_factory.mktemp("dmi"))
        for cloud in (platforms.Ec2MetadataClient, platforms.GceMetadataClient):
            monkeypatch.setattr(cloud, "poll_seconds", 0.01)
        for name in ("KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"):
            monkeypatch.delenv(name, raising=False)
        yield server


@pytest.fixture
def machine(monkeypatch):
    def be(mode=None, **dmi):
        for name in ("CLOUDCKPT_PREEMPTION", "AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK"):
            monkeypatch.delenv(name)
        if mode:
            monkeypatch.setenv("CLOUDCKPT_PREEMPTION", mode)
        for field, text in dmi.items():
            (platforms._DMI_DIRECTORY / field).write_text(f"{text}\n")

    return be


def polled(metadata):
    """Wait until the watcher has been through at least one whole round."""
    seen = len(metadata.paths)
    wait_until(lambda: len(metadata.paths) > seen + 5)


@pytest.mark.parametrize(
    ("where", "notice"),
    [
        ({"mode": "ec2"}, SPOT),
        ({"mode": " GCE "}, GCE),
        ({"sys_vendor": "Amazon EC2"}, SPOT),
        ({"sys_vendor": "Xen", "bios_version": "4.11.amazon"}, SPOT),
        ({"sys_vendor": "Google", "product_name": "Google Compute Engine"}, GCE),
    ],
)
def test_a_clouds_notice_saves_and_leaves(tmp_path, metadata, machine, where, notice):
    machine(**where)
    with pytest.raises(Preempted):
        for step in Checkpointer(tmp_path).loop({}):
            if step == 0:
                polled(metadata)
            if step == 1:
                metadata.token = "the first has expired"
                metadata.raised.add(notice)
    assert [(saved.step, saved.final) for saved in checkpoints(tmp_path)] == [(step + 1, False)]
    assert step >= 1


def test_a_rebalance_hint_saves_once_and_goes_on(tmp_path, metadata, machine):
    machine("ec2")
    for step in Checkpointer(tmp_path).loop({}, 5):
        if step == 1:
            metadata.raised.add(REBALANCE)
        polled(metadata)
    assert [saved.step for saved in checkpoints(tmp_path)] == [2, 5]


@pytest.mark.parametrize(("mode", "notice"), [("ec2", SPOT), ("gce", GCE)])
def test_a_failing_service_is_no_notice_and_is_asked_again(tmp_path, metadata, machine, caplog, mode, notice):
    machine(mode)
    metadata.broken = True
    with pytest.raises(Preempted), Checkpointer(tmp_path).preemption() as preemption:
        polled(metadata)
        assert not preemption.requested
        metadata.broken, metadata.raised = False, {notice}
        wait_until(lambda: preemption.requested)
    assert caplog.text.count("Cannot ask") == 1


@pytest.fixture
def container(metadata, machine, monkeypatch):
    """On an instance with a hop limit of 1."""
    machine("ec2")
    monkeypatch.setattr(platforms, "_TIMEOUT_SECONDS", 0.5)
    metadata.no_token = "silence"


@pytest.mark.parametrize("answer", ["silence", 403, 404, 405])
def test_without_a_token_ec2_is_asked_as_the_sdks_ask_it(tmp_path, metadata, container, caplog, answer):
    caplog.set_level("INFO", "cloudckpt")
    metadata.no_token, metadata.allows_v1 = answer, True
    with pytest.raises(Preempted), Checkpointer(tmp_path).preemption() as preemption:
        polled(metadata)
        polled(metadata)
        metadata.raised.add(SPOT)
        wait_until(lambda: preemption.requested)
    assert metadata.paths.count(TOKEN) < metadata.paths.count(SPOT) / 2  # no time-out delays each poll
    assert ("hop limit of 2" in caplog.text) == (answer == "silence")


@pytest.mark.parametrize("forbidden_by", ["the instance", "the user"])
def test_a_token_that_is_needed_and_never_comes_gives_the_hint(
    tmp_path, metadata, container, caplog, monkeypatch, forbidden_by
):
    if forbidden_by == "the user":
        metadata.allows_v1 = True
        monkeypatch.setenv("AWS_EC2_METADATA_V1_DISABLED", "true")
    metadata.broken, metadata.raised = True, {SPOT}
    with pytest.raises(Preempted), Checkpointer(tmp_path).preemption() as preemption:
        wait_until(lambda: "503" in caplog.text)  # an earlier warning must not hide the hint
        metadata.broken = False
        wait_until(lambda: "hop limit of 2" in caplog.text)
        assert not preemption.requested
        metadata.no_token = None  # the user has followed it
        wait_until(lambda: preemption.requested)


def test_an_instance_that_comes_to_require_a_token_is_given_one(tmp_path, metadata, container):
    metadata.allows_v1 = True
    with pytest.raises(Preempted), Checkpointer(tmp_path).preemption() as preemption:
        polled(metadata)
        metadata.no_token, metadata.allows_v1 = None, False
        metadata.raised.add(SPOT)
        wait_until(lambda: preemption.requested)


@pytest.mark.parametrize(
    "where",
    [
        {},
        {"sys_vendor": "Dell Inc."},
        {"sys_vendor": "Google", "product_name": "Pixelbook"},
        {"mode": "signals", "sys_vendor": "Amazon EC2"},
        {"mode": "signals", "product_name": "Google Compute Engine"},
    ],
)
def test_no_watcher_starts_unless_the_machine_or_the_user_names_a_cloud(tmp_path, metadata, machine, where):
    machine(**where)
    before = set(threading.enumerate())
    for _ in Checkpointer(tmp_path).loop({}, 1):
        started = set(threading.enumerate()) - before
    assert started == set()  # a watcher would be running from before the first step
    assert metadata.paths == []


def test_a_misspelt_mode_names_the_nearest(tmp_path, machine):
    machine("signal")
    with pytest.raises(ConfigError, match=r"CLOUDCKPT_PREEMPTION.*'signals'"):
        next(Checkpointer(tmp_path).loop({}))


@pytest.mark.parametrize("every", ["10h", 1000])
@pytest.mark.parametrize(("grace", "warnings"), [(0, 1), ("1h", 0)])
def test_a_step_and_save_too_slow_for_the_warning_are_told_early(
    tmp_path, monkeypatch, caplog, every, grace, warnings
):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    real, skipped = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped[0])
    with Checkpointer(tmp_path, every=every, tuning=Tuning(grace_period=grace)) as ckpt:
        for step in ckpt.loop({}):
            ckpt.wait()
            skipped[0] += 40
            if step == 5:
                break
    assert caplog.text.count("will not fit the 30 s of warning (Slurm)") == warnings


def test_a_longer_shutdown_timeout_counts_only_if_torchrun_knows_it(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "120")
    is_known = "--shutdown-timeout" in get_args_parser().format_help()
    assert platforms.get_shortest_grace_period(None) == (120 if is_known else 30, "torchrun")
