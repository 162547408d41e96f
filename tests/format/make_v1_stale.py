"""How v1_stale was made, by commit 448d8e0: a disk at step 50, and a backup that a later launch took to 900.

With a checkout of that commit in RELEASE, and from a folder that holds only a copy of `tests`:
`PYTHONPATH=$PWD:RELEASE python -m tests.format.make_v1_stale FOLDER`. Never make the stored one again.
"""

import sys
import tempfile

import cloudckpt


def launch(disk, backup, steps):
    with cloudckpt.Checkpointer(disk, backup=backup, keep_last=2) as ckpt:
        ckpt.restore({"step": None})
        for step in steps:
            ckpt.save(step, {"step": step})


if __name__ == "__main__":
    disk, backup = f"{sys.argv[1]}/disk", f"{sys.argv[1]}/backup"
    launch(disk, backup, [10])
    launch(disk, None, [20, 30, 40, 50])  # these never reach the backup
    with tempfile.TemporaryDirectory() as other_disk:
        launch(other_disk, backup, [900])
