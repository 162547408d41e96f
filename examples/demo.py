"""Preempt and then kill train.py, relaunch it each time, and compare it with an uninterrupted run."""

import argparse
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import cloudckpt

TRAIN_COMMAND = [sys.executable, str(Path(__file__).with_name("train.py")), "--steps", "240"]


def start_job(uri: str) -> subprocess.Popen[str]:
    """Start train.py in a process group of its own, as a scheduler would."""
    return subprocess.Popen(
        [*TRAIN_COMMAND, "--uri", uri],
        env={**os.environ, "OMP_NUM_THREADS": "1"},  # two jobs share this machine
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def run_job(
    uri: str, expected_status: int, stop_signal: signal.Signals | None = None, at_step: int = 0
) -> None:
    with start_job(uri) as job:
        try:
            for line in job.stdout or ():
                print(f"    {line}", end="", flush=True)
                if stop_signal and line.startswith(f"step {at_step}:"):
                    print(f"  Sending {stop_signal.name}.", flush=True)
                    os.killpg(job.pid, stop_signal)
            job.wait()
        finally:
            job.kill()
    if job.returncode != expected_status:
        sys.exit(f"The job ended with status {job.returncode}, not {expected_status}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uri", default="runs/demo", help="each demo makes a new run under this one")
    uri = f"{parser.parse_args().uri.rstrip('/ ')}/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"

    with tempfile.TemporaryDirectory() as reference_uri, start_job(reference_uri) as reference_job:
        try:
            print("1. Train, until the machine is preempted. The job saves, and exits with status 143.")
            run_job(uri, expected_status=143, stop_signal=signal.SIGTERM, at_step=60)
            print("2. Run the same command, until the machine dies without warning.")
            run_job(uri, expected_status=-signal.SIGKILL, stop_signal=signal.SIGKILL, at_step=140)
            print("3. Run the same command, to the end.")
            run_job(uri, expected_status=0)
            output, _ = reference_job.communicate()
        finally:
            reference_job.kill()
        if reference_job.returncode:
            sys.exit(f"The uninterrupted run failed:\n{output}")
        expected = cloudckpt.load(reference_uri, "final", only="model")["model"]

    weights = cloudckpt.load(uri, "final", only="model")["model"]
    if mismatched_names := [name for name in expected if not torch.equal(weights[name], expected[name])]:
        sys.exit(f"The final weights differ from an uninterrupted run's: {', '.join(mismatched_names)}")
    print(f"The final weights equal an uninterrupted run's, bit for bit, in all {len(expected)} tensors.")
    print(f"See the checkpoints with: cloudckpt ls {uri}")


if __name__ == "__main__":
    main()
