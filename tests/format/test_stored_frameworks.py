"""Runs that release 1.1.0 stored from real models and from two ranks still resume and export."""

import json
import shutil
from pathlib import Path

import pytest

import cloudckpt
from cloudckpt._cli import main
from tests.format import framework_jobs
from tests.format.framework_jobs import JOBS, compute_digest
from tests.format.jobs import STORED_STEP

STORED = Path(__file__).with_name("v2_frameworks")
OTHER_SEED = 100  # not the stored launch's, so whatever agrees with that launch came from its checkpoint


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_traces(name):
    return json.loads((STORED / name / "uninterrupted.json").read_text())


@pytest.mark.parametrize("name", JOBS)
def test_it_resumes_as_the_uninterrupted_job(name, tmp_path):
    run = shutil.copytree(STORED / name / "run", tmp_path / "run")
    for trace, expected in zip(JOBS[name](run, OTHER_SEED), read_traces(name), strict=True):
        assert expected["restored"] and expected["inputs"][0][0] == STORED_STEP
        assert trace == expected | {"losses": pytest.approx(expected["losses"], rel=1e-4)}
    assert cloudckpt.checkpoints(run)[-1].final
    assert main(["verify", str(run)]) == 0


@pytest.mark.parametrize("name", ["llama", "llama_two_ranks"])
def test_the_best_llama_exports_for_from_pretrained(name):
    from transformers import AutoModelForCausalLM

    assert (
        main(["export", str(STORED / name / "run"), "model/", "--checkpoint", "best", "--weights-only"]) == 0
    )
    model = AutoModelForCausalLM.from_pretrained("model")
    assert compute_digest(model.parameters()) == read_traces(name)[0]["best"]


def test_lightning_loads_the_stored_hyperparameters():
    assert main(["export", str(STORED / "lightning_two_ranks/run"), "last.ckpt"]) == 0
    module = framework_jobs.define_lightning_module().load_from_checkpoint("last.ckpt")
    assert dict(module.hparams) == framework_jobs.HYPERPARAMETERS
