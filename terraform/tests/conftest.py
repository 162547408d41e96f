"""These tests need what terraform/check.sh sets up, and are run by it."""

import os
import subprocess
from pathlib import Path

import pytest

import tests.conftest  # noqa: F401  (keeps the SDKs on loopback)


@pytest.fixture(scope="session")
def terraform_copy():
    """check.sh's initialized copy of modules/ and examples/."""
    if "TERRAFORM_COPY" not in os.environ:
        pytest.exit("Run these tests with terraform/check.sh.")
    return Path(os.environ["TERRAFORM_COPY"])


@pytest.fixture(scope="session")
def terraform(terraform_copy):
    """Runs terraform in a directory of `terraform_copy`, and returns what it printed."""

    def run(directory, *args, **environment):
        done = subprocess.run(
            ["terraform", *args, "-no-color"],
            cwd=terraform_copy / directory,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
