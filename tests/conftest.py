"""Keeps every test on loopback, and turns deprecation warnings from cloudckpt's own calls into errors.

This runs before any SDK is imported, and child processes inherit it.
"""

import os
import warnings

import pytest

# Set, it aims the contract suite at another endpoint with the caller's credentials, and runs nothing else.
_ELSEWHERE = bool(os.environ.get("CLOUDCKPT_TEST_URI"))

if not _ELSEWHERE:
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "STORAGE_EMULATOR"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing-secret",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        # A test that forgets its endpoint meets a closed loopback port, not the real service.
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    )
for name in ("CLOUDCKPT_URI", "CLOUDCKPT_BACKUP"):
    os.environ.pop(name, None)
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    CLOUDCKPT_PREEMPTION="signals",
    GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
    OMP_NUM_THREADS="1",
)

_DEPRECATION_CATEGORIES = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)
_MODULE_PATTERN = r"cloudckpt(\.|$)"
# For child processes. Python 3.15 reads /.../ as a regular expression. Before that, it matches no module.
os.environ["PYTHONWARNINGS"] = ",".join(
    f"error::{category.__name__}:/{_MODULE_PATTERN}/" for category in _DEPRECATION_CATEGORIES
)

pytest_plugins = ["tests.support.locations"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Runs after pytest has applied the `filterwarnings` marks, so these filters take precedence."""
    for category in _DEPRECATION_CATEGORIES:
        warnings.filterwarnings("error", category=category, module=_MODULE_PATTERN)
    return (yield)


def pytest_collection_modifyitems(items):
    if _ELSEWHERE:
        items[:] = [item for item in items if item.path.match("stores/test_contract.py")]
