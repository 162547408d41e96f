"""The example under the real launcher."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.distributed.jobs import EXAMPLES, assert_same, history, launch, load, run_example


def test_sigterm_to_torchrun_saves_and_the_relaunch_ends_like_an_unbroken_run(s3, local, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", EXAMPLES / "distributed.py", s3.uri, "--steps=100000"]
    environment = {**os.environ, "AWS_ENDPOINT_URL": s3.options["endpoint_url"]}
    with (
        open(tmp_path / "log", "w") as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as torchrun,
    ):
        try:
            assert any(line.startswith("step 10:") for line in torchrun.stdout), Path(log.name).read_text()
            family = psutil.Process(torchrun.pid).children(recursive=True)
        finally:
            torchrun.send_signal(signal.SIGTERM)
        torchrun.communicate()
    last = history(s3)[-1]
    output = (tmp_path / "log").read_text()
    assert f"Preempted at step {last.step}." in output and not last.final
    assert "SIGKILL" not in output and "terminate called" not in output
    assert len(family) >= 4  # two ranks, their loaders' workers, and any fork servers

    for location in (s3, local):
        launch(2, run_example, "distributed.py", location, f"--steps={last.step + 20}")
    resumed, unbroken = load(s3), load(local)
    assert_same(resumed["model"], unbroken["model"])
    assert_same(resumed["optimizer"]["state"], unbroken["optimizer"]["state"])
