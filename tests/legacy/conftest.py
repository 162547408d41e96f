import pytest

import cloudckpt
from cloudckpt._tools.importers.importer import import_checkpoints


@pytest.fixture
def old(tmp_path):
    """An empty folder for old files."""
    (tmp_path / "old").mkdir()
    return tmp_path / "old"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def imported(run):
    """`imported(source)` imports without a failure and loads the latest checkpoint."""

    def load(source, **options):
        assert import_checkpoints(source, run, **options).failed == []
        return cloudckpt.load(run)

    return load


@pytest.fixture
def refused(run):
    """`refused(path)` is the cause for which a file is not imported."""

    def cause(path, **options):
        [failure] = import_checkpoints(path, run, **options).failed
        assert failure.file == path.name
        assert not run.exists()
        return failure.cause

    return cause
