"""Runs each example's real start-up script in a directory, with stubs for cloud and systemd commands."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time

import psutil
import pytest

import cloudckpt

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the start-up script is for Linux")

RECORD = 'echo "${0##*/} $*" >>"$HOME/events"'
STUBS = {
    "systemctl": RECORD,
    "journalctl": "echo the journal",
    "curl": f"""[[ $* == *"Metadata-Flavor: Google"*/service-accounts/default/token ]] &&
        exec printf %s '{{"access_token":"ya29.a-b_c","expires_in":3599,"token_type":"Bearer"}}'
        [[ $(cat) == "Authorization: Bearer ya29.a-b_c" ]] && {RECORD}; [[ ! -e "$HOME/outage" ]]""",
    "nvidia-smi": 'echo probed >>"$HOME/events"; [[ -e "$HOME/driver" ]]',
    "aws": f'{RECORD}; [[ ! -e "$HOME/outage" ]]',
    # Time passes at once, unless a test holds it.
    "sleep": f"""(( ${{1%.*}} > 120 )) && echo waiting >>"$HOME/events"
        while (( ${{1%.*}} >= 10 )) && [[ -e "$HOME/hold" ]]; do {shutil.which("sleep")} 0.05; done
        exec {shutil.which("sleep")} 0.05""",
}
EXAMPLES = {
    "aws-spot": {
        "uris": "s3://ckpt/training unset",
        "log": r"aws s3 cp .* \S+-(\w+)\.log s3://ckpt/training/job-logs/",
        "release": r"aws autoscaling set-desired-capacity .*-group-name training --desired-capacity 0",
    },
    "gcp-spot": {
        "uris": "gs://ckpt/training gs://ckpt-backup/training",
        "log": r"curl .* -T \S+ https://storage.googleapis.com/ckpt/training/job-logs/\w+-(\w+)\.log",
        "release": r"curl .*/example/zones/us-central1-a/instanceGroupManagers/training/resize\?size=0",
    },
}

TRAIN = """
import os, time, cloudckpt
state = {"steps": []}
first_boot = not os.path.exists(os.environ["CLOUDCKPT_URI"])
with cloudckpt.Checkpointer.from_config({}) as ckpt, open(os.environ["HOME"] + "/events", "a", 1) as events:
    for step in ckpt.loop(state, steps=10**6):
        state["steps"].append(step)
        print("step", step, file=events)
        time.sleep(0.05)
        if not first_boot:
            ckpt.stop()
"""
RANK = """
import os, time, cloudckpt, torch.distributed as dist
dist.init_process_group("gloo")
with cloudckpt.Checkpointer.from_config({}) as ckpt, open(os.environ["HOME"] + "/events", "a", 1) as events:
    for step in ckpt.loop({}):
        events.write(f"rank {os.getpid()} of {os.getppid()} at {step}\\n")
        time.sleep(0.2)
"""


class Machine:
    def __init__(self, root, example, script):
        self.root, self.expected, self.service = root, EXAMPLES[example], None
        self.unit = root / "etc/systemd/system/cloudckpt-job.service"
        (root / "bin").mkdir()
        for name, body in STUBS.items():
            (root / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
            (root / "bin" / name).chmod(0o755)
        self.env = {"PATH": f"{root}/bin:{os.defpath}", "HOME": str(root), "DESTDIR": str(root)}
        subprocess.run(["bash", "-c", script], env=self.env, check=True)

    def boot(self, train):
        (self.root / "train").write_text(f'echo started >>"$HOME/events"\n{train}')
        # Not as a login shell, which would take the stubs off PATH.
        path, *args = re.search(r"ExecStart=/bin/bash --login /(.*)", self.unit.read_text())[1].split()
        self.service = subprocess.Popen(["bash", self.root / path, *args], env=self.env)

    def add_gpu(self):
        (device := self.root / "sys/bus/pci/devices/0000:00:03.0").mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n")

    def shut_down(self):
        self.service.terminate()
        assert self.service.wait(60) == 0

    def cut_power(self):
        if self.service and self.service.poll() is None:
            service = psutil.Process(self.service.pid)
            service.suspend()
            for process in [*service.children(recursive=True), service]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self.service.wait()

    def events(self, pattern):
        pattern = self.expected.get(pattern, pattern)
        return re.findall(f"^{pattern}$", (self.root / "events").read_text(), re.MULTILINE)

    def wait_for(self, pattern, times=1):
        deadline = time.monotonic() + 60
        while len(self.events(pattern)) < times:
            assert time.monotonic() < deadline, self.events(".+")
            time.sleep(0.02)


def deploy(terraform, example):
    """The resources, by type, of a new deployment on mock providers."""
    lines = terraform(f"examples/{example}", "test", "-json", "-verbose").splitlines()
    state = next(message["test_state"] for message in map(json.loads, lines) if "test_state" in message)
    return {resource["type"]: resource["values"] for resource in state["root_module"]["resources"]}


def test_a_new_deployment_does_not_reuse_the_id_of_a_deleted_role(terraform):
    ids = {deploy(terraform, "gcp-spot")["google_project_iam_custom_role"]["role_id"] for _ in range(2)}
    assert len(ids) == 2 and all(re.fullmatch(r"[\w.]{3,64}", role_id) for role_id in ids)


@pytest.fixture(scope="module", params=EXAMPLES)
def startup(request, terraform):
    resources = deploy(terraform, request.param)
    if request.param == "aws-spot":
        return request.param, base64.b64decode(resources["aws_launch_template"]["user_data"]).decode()
    return request.param, resources["google_compute_instance_template"]["metadata"]["startup-script"]


@pytest.fixture
def machine(startup, tmp_path):
    machine = Machine(tmp_path, *startup)
    yield machine
    machine.cut_power()


def test_the_script_installs_and_starts_a_valid_service(machine):
    assert machine.events("systemctl enable --now .*cloudckpt-job.service")
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    done = subprocess.run(["systemd-analyze", "verify", machine.unit], capture_output=True, text=True)
    assert done.returncode == 0 and machine.unit.name not in done.stderr, done.stderr


def test_a_finished_job_keeps_its_log_and_releases_the_machine(machine):
    machine.boot('echo "saw $CLOUDCKPT_URI ${CLOUDCKPT_BACKUP-unset} $NOTE" >>"$HOME/events"')
    machine.wait_for("release")
    assert machine.events("saw (.*)") == [f"{machine.expected['uris']} it's $HOME `id`"]
    assert machine.events("log") == ["finished"]


@pytest.mark.parametrize("status", [1, 143])
def test_a_job_that_keeps_failing_is_given_up(machine, status):
    machine.boot(f"exit {status}")
    machine.wait_for("release")
    assert len(machine.events("started")) == 3
    assert machine.events("log") == ["failed"]


def test_a_job_that_fails_once_starts_again_in_an_empty_folder(machine):
    machine.boot('mkdir clone || exit 1; [[ -e "$HOME/again" ]] && exit 0; touch "$HOME/again"; exit 1')
    machine.wait_for("release")
    assert len(machine.events("started")) == 2
    assert machine.events("log") == ["finished"]


def test_a_job_that_keeps_crashing_the_machine_is_given_up(machine):
    for attempt in (1, 2, 3):
        machine.boot("exec tail -f /dev/null")
        machine.wait_for("started", attempt)
        machine.cut_power()
    machine.boot("exit 0")
    machine.wait_for("release")
    assert len(machine.events("started")) == 3


def test_shutdown_waits_for_the_last_save_and_costs_no_attempt(machine):
    # Two shells stand between the supervisor and the trap, and both die at once.
    train = """(
        trap 'sleep 1; sleep 1; echo saved >>"$HOME/events"; exit 143' TERM
        echo training >>"$HOME/events"
        while true; do sleep 1; done
    ); true"""
    for boots in (1, 2, 3, 4):
        machine.boot(train)
        machine.wait_for("training", boots)
        machine.shut_down()
        assert len(machine.events("saved")) == boots
    assert not machine.events("release")


def test_a_preempted_training_loop_resumes_at_its_next_step(machine):
    (machine.root / "train.py").write_text(TRAIN)
    train = f"""export CLOUDCKPT_URI=$HOME/run CLOUDCKPT_BACKUP=$HOME/backup CLOUDCKPT_PREEMPTION=signals
        '{sys.executable}' "$HOME/train.py"; exit $?"""
    machine.boot(train)
    machine.wait_for("step 3")
    machine.shut_down()
    done = len(machine.events("step .*"))
    machine.boot(train)
    machine.wait_for("release")
    assert machine.events("step (.*)") == [str(step) for step in range(done + 1)]
    assert machine.events("log") == ["finished"]


@pytest.mark.parametrize("status", [143, 1, 0])
def test_a_job_that_exits_on_the_notice_leaves_the_group_to_replace_the_machine(machine, status):
    (machine.root / "hold").touch()
    machine.boot(f"exit {status}")
    machine.wait_for("waiting")
    machine.shut_down()
    assert len(machine.events("started")) == 1
    assert not machine.events("release")


@pytest.fixture
def torchrun(machine):
    """Starts two real ranks, and returns their launcher and them. Only the first attempt trains."""
    (machine.root / "rank.py").write_text(RANK)
    ranks = []

    def start(afterwards=""):
        machine.boot(f"""[[ -e $HOME/run ]] && exit 0
            export CLOUDCKPT_URI=$HOME/run CLOUDCKPT_PREEMPTION=signals GLOO_SOCKET_IFNAME=lo
            export PYTHONPATH='{os.path.dirname(cloudckpt.__path__[0])}'
            unset CLOUDCKPT_BACKUP
            '{sys.executable}' -m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 \\
                --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 "$HOME/rank.py" {afterwards}""")
        machine.wait_for("rank .* at 1", times=2)
        ranks.extend(psutil.Process(int(pid)) for pid in machine.events(r"rank (\d+) .* at 1"))
        assert all(os.getpgid(rank.pid) == rank.pid for rank in ranks)  # outside the command's group
        return ranks[0].parent(), ranks

    yield start
    for rank in filter(is_alive, ranks):
        rank.kill()


def is_alive(process):
    """One that has exited shows as running while the kernel frees its memory, but has no command line."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and bool(process.cmdline())
    return False


one_example = pytest.mark.parametrize("startup", ["aws-spot"], indirect=True)  # they share the supervisor


@one_example
def test_ranks_that_outlive_torchrun_are_gone_before_the_next_attempt(machine, torchrun):
    launcher, ranks = torchrun()
    launcher.kill()
    machine.wait_for("started", 2)
    assert not any(map(is_alive, ranks))


@one_example
@pytest.mark.parametrize("launcher_has_died", [False, True])
def test_shutdown_waits_for_the_last_save_of_torchruns_ranks(machine, torchrun, launcher_has_died):
    launcher, ranks = torchrun(afterwards="|| tail -f /dev/null")
    if launcher_has_died:
        launcher.kill()
    machine.shut_down()
    assert not any(map(is_alive, ranks))
    done = len(machine.events("rank .*")) // 2
    assert [saved.step for saved in cloudckpt.checkpoints(machine.root / "run")] == [done]


@one_example
def test_the_variable_decides_which_processes_outside_the_group_are_stopped(machine):
    machine.boot("""setsid tail -f /dev/null & echo "pid $!" >>"$HOME/events"
        env -u CLOUDCKPT_JOB setsid tail -f /dev/null & echo "pid $!" >>"$HOME/events"
        wait""")
    machine.wait_for("pid .*", 2)
    inheritor, daemon = (psutil.Process(int(pid)) for pid in machine.events(r"pid (\d+)"))
    try:
        while {inheritor.name(), daemon.name()} != {"tail"}:
            time.sleep(0.02)
        machine.shut_down()
        assert not is_alive(inheritor) and is_alive(daemon)
    finally:
        for process in filter(is_alive, (inheritor, daemon)):
            process.kill()


@one_example
def test_the_job_waits_for_the_gpu_driver_through_a_reboot(machine):
    machine.add_gpu()
    (machine.root / "hold").touch()
    for boots in (1, 2, 3, 4):  # more than it has attempts
        machine.boot("exit 0")
        machine.wait_for("probed", boots)
        if boots < 4:
            machine.shut_down()
    assert not machine.events("started")
    (machine.root / "driver").touch()
    (machine.root / "hold").unlink()
    machine.wait_for("release")
    assert machine.events("log") == ["finished"]


def test_a_gpu_that_gets_no_driver_is_given_back_unused(machine):
    machine.add_gpu()
    machine.boot("exit 0")
    machine.wait_for("release")
    assert len(machine.events("probed")) == 7  # every 10 s for the one minute that the example is given
    assert machine.events("log") == ["failed"] and not machine.events("started")


@one_example
def test_a_command_that_installs_the_driver_itself_is_not_kept_waiting(machine):
    machine.add_gpu()
    machine.unit.write_text(machine.unit.read_text().replace("supervise 3 1", "supervise 3 0"))
    machine.boot("exit 0")
    machine.wait_for("release")
    assert machine.events("log") == ["finished"] and not machine.events("probed")


def test_the_release_outlasts_an_outage(machine):
    (machine.root / "outage").touch()
    machine.boot("exit 0")
    machine.wait_for("release", times=3)
    assert len(machine.events("started")) == 1
