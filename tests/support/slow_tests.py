"""A pytest plugin that marks the tests in tests/slow.txt as `slow`, which `make test` deselects."""

from pathlib import Path

import pytest

TESTS_DIRECTORY = Path(__file__).parents[1]


def read_entries():
    """The entries of tests/slow.txt: `path`, or `path::function`, with paths relative to tests/."""
    lines = (TESTS_DIRECTORY / "slow.txt").read_text().splitlines()
    return {line for line in lines if line and not line.startswith("#")}


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    entries = read_entries()
    for item in items:
        path, _, name = item.nodeid.removeprefix("tests/").partition("::")
        if path in entries or f"{path}::{name.partition('[')[0]}" in entries:
            item.add_marker(pytest.mark.slow)
