"""The manual's Kubernetes Job, in a PID namespace like the one that a container runtime makes."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import yaml

from cloudckpt import checkpoints

MANUAL = Path(__file__).parents[2] / "docs/deployment.md"
UNSHARE = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
# Stands in for a pod's pause process, and reports the command's status as Kubernetes would.
PAUSE = ["sh", "-c", '"$@"; exit $?', "pause"]
TRAIN = """
import sys

def reach(stage):
    if stage == sys.argv[1]:
        print("waiting", flush=True)
        sys.stdin.read()

reach("imports")
import cloudckpt

for step in cloudckpt.Checkpointer("run").loop({}, 3):
    reach("step")
    reach("break")
    if sys.argv[1] == "break":
        break
"""


@pytest.fixture
def pod():
    try:
        subprocess.run([*UNSHARE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("a PID namespace cannot be made here")
    (job,) = re.findall(r"```yaml\n(apiVersion: batch.*?)```", MANUAL.read_text(), re.DOTALL)
    return yaml.safe_load(job)["spec"]["template"]["spec"]


@contextmanager
def started(pod, folder, stage):
    (folder / "train.py").write_text(TRAIN)
    command = [sys.executable if word == "python" else word for word in pod["containers"][0]["command"]]
    command = [*UNSHARE, *(PAUSE if pod.get("shareProcessNamespace") else []), *command, stage]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as container:
        try:
            assert container.stdout.readline() == "waiting\n", container.stderr.read()
            yield container
        finally:
            container.kill()


def evict(pod, folder, stage):
    """The status and the log of a container whose command gets SIGTERM at this stage."""
    with started(pod, folder, stage) as container:
        psutil.Process(container.pid).children(recursive=True)[-1].terminate()
        _, log = container.communicate()
        return container.returncode, log


def test_an_eviction_before_the_loop_ends_the_example(pod, tmp_path):
    assert evict(pod, tmp_path, "imports")[0] == 143
    assert not (tmp_path / "run").exists()


def test_an_eviction_in_the_loop_saves(pod, tmp_path):
    status, log = evict(pod, tmp_path, "step")
    assert status == 143 and "process 1" not in log
    assert [saved.step for saved in checkpoints(tmp_path / "run")] == [1]


def test_process_1_misses_an_early_signal_and_is_warned(pod, tmp_path):
    status, log = evict(pod | {"shareProcessNamespace": False}, tmp_path, "imports")
    assert status == 0 and log.count("shareProcessNamespace") == 1


def test_process_1_still_ends_on_a_signal_that_a_loop_passes_on(pod, tmp_path):
    assert evict(pod | {"shareProcessNamespace": False}, tmp_path, "break")[0] == 143
