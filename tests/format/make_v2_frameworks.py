"""How the runs in v2_frameworks were made, by commit 77225ed. Never make the stored ones again.

With a checkout of that commit in RELEASE, and from a directory that holds only a copy of `tests`:
`PYTHONPATH=$PWD:RELEASE python -m tests.format.make_v2_frameworks RELEASE OUTPUT_DIRECTORY`.
"""

import json
import socket
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import cloudckpt
import tests.conftest  # noqa: F401 (keeps the jobs on loopback)
from tests.format.framework_jobs import JOBS
from tests.format.jobs import STORED_STEP
from tests.format.make_v1_jobs import SEED
from tests.format.v2_values import HOST

socket.gethostname = lambda: HOST  # at module level, so that it applies to the ranks too


def store_job(job, output_directory):
    """Store the run of an interrupted launch, and the traces of an uninterrupted one."""
    output_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        traces = job("run", SEED)
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        job(output_directory / "run", SEED, interrupt=True)
    assert cloudckpt.checkpoints(output_directory / "run")[-1].step == STORED_STEP
    (output_directory / "uninterrupted.json").write_text(json.dumps(traces) + "\n")


if __name__ == "__main__":
    release, output_directory = (Path(argument).resolve() for argument in sys.argv[1:])
    assert Path(cloudckpt.__file__).resolve().is_relative_to(release), cloudckpt.__file__
    for name, job in JOBS.items():
        store_job(job, output_directory / name)
