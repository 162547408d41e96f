"""Jobs that a release left half done resume and go on, from their primary or their backup."""

import json
import shutil

import pytest

import cloudckpt
from tests.format.jobs import JOBS, LAST_STEP, STORED, STORED_STEP, V2_JOBS

pytestmark = pytest.mark.filterwarnings("ignore")
OTHER_SEED = 100  # not the stored launch's, so whatever agrees with that launch came from its checkpoint
RELEASES = {"v1_jobs": JOBS, "v2_jobs": V2_JOBS}


@pytest.mark.parametrize("wiped", [False, True], ids=["primary and backup", "backup alone"])
@pytest.mark.parametrize(("release", "name"), [(r, name) for r, jobs in RELEASES.items() for name in jobs])
def test_it_resumes_and_ends_as_an_unbroken_run(release, name, wiped, tmp_path, monkeypatch, verify):
    if (framework := name.partition("_")[0]) in ("lightning", "transformers", "accelerate"):
        pytest.importorskip(framework)
    monkeypatch.chdir(tmp_path)
    folder = STORED.with_name(release) / name
    primary, backup = tmp_path / "primary", shutil.copytree(folder / "backup", tmp_path / "backup")
    if wiped:
        primary.mkdir()
    else:
        shutil.copytree(folder / "primary", primary)
    (stored,) = cloudckpt.checkpoints(backup)
    assert (stored.step, stored.final) == (STORED_STEP, False)

    traces = RELEASES[release][name](primary, backup, OTHER_SEED)

    # A trace opens with the restored values and closes with the result.
    unbroken = json.loads((folder / "unbroken.json").read_text())
    assert [entry["step"] for entry in traces[0]] == list(range(STORED_STEP, LAST_STEP + 1))
    assert traces == [trace[STORED_STEP:] for trace in unbroken]
    last = cloudckpt.checkpoints(primary)[-1]
    assert (last.step, last.final) == (LAST_STEP, name != "compat")
    assert [checkpoint.id for checkpoint in cloudckpt.checkpoints(backup)] == [stored.id, last.id]
    assert verify(primary) == verify(backup) == verify(primary, "--backup", backup) == 0
