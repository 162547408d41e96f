"""The import contracts cannot see a communicator that is reached through an attribute."""

import re
from pathlib import Path

import cloudckpt.integrations


def test_no_integration_runs_a_collective_of_its_own():
    pattern = re.compile(
        r"\.(communicator|deduplicate_items)\b|import torch\.distributed\b|from torch import distributed"
    )
    paths = list(Path(cloudckpt.integrations.__file__).parent.rglob("*.py"))
    assert paths and not [path.name for path in paths if pattern.search(path.read_text())]
