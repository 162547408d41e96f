"""How the runs in v1_jobs were made, by commit 448d8e0. Never make the stored ones again.

With a checkout of that commit in RELEASE, and from a folder that holds only a copy of `tests`:
`PYTHONPATH=$PWD:RELEASE python -m tests.format.make_v1_jobs RELEASE FOLDER`.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import cloudckpt
import tests.conftest  # noqa: F401 (keeps the jobs on loopback)
from tests.format.jobs import JOBS, STORED_STEP

SEED = 1


def store(job, folder):
    """The run of an interrupted launch, its backup, and the traces of a launch that was not interrupted."""
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        unbroken = job("primary", "backup", SEED)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        interrupted = job(folder / "primary", folder / "backup", SEED, interrupt=True)
    os.chdir(folder)
    assert interrupted == [trace[:STORED_STEP] for trace in unbroken]
    for location in ("primary", "backup"):
        assert [checkpoint.step for checkpoint in cloudckpt.checkpoints(location)] == [STORED_STEP]
    Path("unbroken.json").write_text(json.dumps(unbroken) + "\n")


def main(release, folder):
    assert Path(cloudckpt.__file__).resolve().is_relative_to(release), cloudckpt.__file__
    for name, job in JOBS.items():
        store(job, folder / name)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
