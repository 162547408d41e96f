"""The suite fails on a deprecation warning that is attributed to a cloudckpt module. See conftest.py."""

import sys
import warnings

import pytest

import cloudckpt
from tests.distributed.jobs import launch
from tests.training.launcher import finish

pytestmark = pytest.mark.filterwarnings("ignore")
CATEGORIES = [DeprecationWarning, PendingDeprecationWarning, FutureWarning]


class Deprecated:
    def __init__(self, category, stacklevel):
        self.category, self.stacklevel = category, stacklevel

    def state_dict(self):
        warnings.warn("state_dict is deprecated", self.category, stacklevel=self.stacklevel)
        return {}

    def load_state_dict(self, state):
        pass


def assert_deprecations_raise(_, run_directory):
    checkpointer = cloudckpt.Checkpointer(run_directory)
    for category in CATEGORIES:
        with pytest.raises(category, match="state_dict is deprecated"):
            checkpointer.save(1, {"value": Deprecated(category, stacklevel=2)})


def test_a_deprecation_is_an_error_despite_an_ignore_mark(tmp_path):
    assert_deprecations_raise(None, tmp_path)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs regular expressions in PYTHONWARNINGS")
def test_a_deprecation_is_an_error_in_child_processes(tmp_path):
    launch(1, assert_deprecations_raise, tmp_path / "rank")
    finish(assert_deprecations_raise, tmp_path / "job")


@pytest.mark.parametrize("category", CATEGORIES)
def test_a_deprecation_attributed_to_another_module_is_not_an_error(tmp_path, category):
    checkpoint = cloudckpt.Checkpointer(tmp_path).save(1, {"value": Deprecated(category, stacklevel=1)})
    assert checkpoint.step == 1
