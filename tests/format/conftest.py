import runpy
import shutil
import sys

import pytest

from tests.format.v1_values import RUN


@pytest.fixture
def run(tmp_path):
    """A copy of the stored run."""
    return shutil.copytree(RUN, tmp_path / "run")


@pytest.fixture
def verify(monkeypatch):
    def exit_status(*arguments):
        monkeypatch.setattr(sys, "argv", ["cloudckpt", "verify", *map(str, arguments)])
        with pytest.raises(SystemExit) as leaving:
            runpy.run_module("cloudckpt", run_name="__main__")
        return leaving.value.code

    return exit_status
